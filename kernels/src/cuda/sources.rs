//! The sources in `cuda/`. Each is compiled by itself, after the headers that it needs.

/// What any kernel may use, users' too.
pub const PRELUDE: &str = include_str!("../../cuda/prelude.cuh");

/// A file of kernels.
#[derive(Debug)]
pub struct Source {
    /// Its name.
    pub name: &'static str,
    /// Its text, after its headers'.
    pub text: &'static str,
}

macro_rules! sources {
    ($($constant:ident = $file:literal $(after $header:literal)?;)*) => {
        $(
            #[doc = concat!("`", $file, "`")]
            pub static $constant: Source = Source {
                name: $file,
                text: concat!(
                    include_str!("../../cuda/prelude.cuh"),
                    include_str!("../../cuda/common.cuh"),
                    include_str!("../../cuda/floats.cuh"),
                    $(include_str!(concat!("../../cuda/", $header)),)?
                    "#line 1\n",
                    include_str!(concat!("../../cuda/", $file)),
                ),
            };
        )*

        /// All of them.
        pub static ALL: &[&Source] = &[$(&$constant),*];
    };
}

sources! {
    ATTENTION = "attention.cu";
    CHANNEL_NORM = "channel_norm.cu" after "statistics.cuh";
    CONV = "conv.cu";
    COPY = "copy.cu";
    DEVICE = "device.cu";
    DOMAIN = "domain.cu";
    ELEMENTWISE = "elementwise.cu" after "functions.cuh";
    INDEX = "index.cu";
    LAYER_NORM = "layer_norm.cu" after "statistics.cuh";
    LINES = "lines.cu";
    LOSS = "loss.cu";
    MAP = "map.cu" after "functions.cuh";
    OPTIMIZER = "optimizer.cu";
    POOL = "pool.cu";
    PRODUCT = "product.cu";
    RANDOM = "random.cu";
    RECURRENT = "recurrent.cu";
    SORT = "sort.cu";
    SYNC_NORM = "sync_norm.cu";
}
