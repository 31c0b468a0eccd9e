//! Pooling along one axis and over three, composed of that over two. A window can be pooled one axis after the other.

use super::{AdaptiveAvgPool2d, AdaptiveMaxPool2d};
use crate::ops::support::*;
use crate::ops::window::{Signals, Volumes, Window};
use crate::task::DynOperator;

/// A pooling of images, and the size of its result if it must be told that.
pub(crate) struct Pooling(pub DynOperator, pub Option<[AnyDim; 2]>);

impl Pooling {
    pub fn over_images(self, x: AnyTensor<'_>) -> AnyTensor<'_> {
        let call = x.apply(self.0);
        match self.1 {
            Some(to) => call.bind_sizes("to", AnyDims(to.map(AnyDim::unnamed).into())).first(),
            None => call.first(),
        }
    }

    /// A signal is an image of one row.
    pub fn over_signals(self, x: AnyTensor<'_>) -> AnyTensor<'_> {
        self.over_images(x.merged(2..2)).merged(2..4)
    }

    /// Pools each slice with this, and then the depth with `row`, which works along the width of an image of one row.
    pub fn over_volumes(self, row: Self, x: AnyTensor<'_>) -> AnyTensor<'_> {
        let slices = self.over_images(x.merged(1..3));
        let lines = slices.reshaped(slices.dims_with(1..2, [x.dim_at(1), x.dim_at(2)])).moved(2, 4);
        let pooled = row.over_signals(lines.merged(1..4));
        pooled.reshaped(lines.dims_with(4..5, [pooled.dim_at(2)])).moved(4, 2)
    }
}

macro_rules! sliding {
    ($($what:literal $line:ident $volume:ident = $operator:ident, $settings:expr, $of_line:literal $of_volume:literal;)*) => {$(
        #[doc = concat!("The ", $what, " each window along one axis.")]
        #[doc = concat!(sample!("Time.of(4)"), "let y = x.", stringify!($line), "(Window::new((Time,), 2));", outcome!($of_line))]
        #[track_caller]
        pub fn $line<L: Axis>(self, window: Window<(L,)>) -> Self
        where
            S: Signals<L>,
            E: Float,
        {
            window.admit(self, &$settings).composed(|x| Pooling(window.row(true).$operator().into(), None).over_signals(x))
        }

        #[doc = concat!("The ", $what, " each window over three axes.")]
        #[doc = concat!(
            sample!("Time.of(2), Height.of(1), Width.of(2)"),
            "let y = x.", stringify!($volume), "(Window::new((Time, Height, Width), [2, 1, 1]));", outcome!($of_volume)
        )]
        #[track_caller]
        pub fn $volume<D: Axis, H: Axis, W: Axis>(self, window: Window<(D, H, W)>) -> Self
        where
            S: Volumes<D, H, W>,
            E: Float,
        {
            let [plane, row] = [window.plane(), window.row(false)].map(|own| Pooling(own.$operator().into(), None));
            window.admit(self, &$settings).composed(|x| plane.over_volumes(row, x))
        }
    )*};
}

macro_rules! adaptive {
    ($($what:literal $line:ident $volume:ident = $operator:ident, $of_line:literal $of_volume:literal;)*) => {$(
        #[doc = concat!("The ", $what, " each of as many windows along one axis as `to` says.")]
        #[doc = concat!(sample!("Time.of(4)"), "let y = x.", stringify!($line), "(Time.of(2));", outcome!($of_line))]
        #[track_caller]
        pub fn $line<L: Axis>(self, to: Dim<L>) -> Self
        where
            S: Signals<L>,
            E: Float,
        {
            self.composed(|x| Pooling($operator.into(), Some([1.into(), to.erase()])).over_signals(x))
        }

        #[doc = concat!("The ", $what, " each of as many windows over three axes as `to` says.")]
        #[doc = concat!(
            sample!("Time.of(2), Height.of(1), Width.of(2)"),
            "let y = x.", stringify!($volume), "((Time.of(1), Height.of(1), Width.of(2)));", outcome!($of_volume)
        )]
        #[track_caller]
        pub fn $volume<D: Axis, H: Axis, W: Axis>(self, to: (Dim<D>, Dim<H>, Dim<W>)) -> Self
        where
            S: Volumes<D, H, W>,
            E: Float,
        {
            let [plane, row] = [[to.1.erase(), to.2.erase()], [1.into(), to.0.erase()]].map(|to| Pooling($operator.into(), Some(to)));
            self.composed(|x| plane.over_volumes(row, x))
        }
    )*};
}

/// How each example here starts, given the axes after the channels.
macro_rules! sample {
    ($axes:literal) => {
        concat!(
            "\n```\n# use slotgrad::prelude::*;\n# axes!(Batch, Channel, Time, Height, Width);\n# let g = GraphBuilder::new();\n",
            concat!("let x = g.constant((Batch.of(1), Channel.of(1), ", $axes, "), &[1f32, 3., 5., 9.]);\n")
        )
    };
}

/// How it ends, given the values of `y`.
macro_rules! outcome {
    ($values:literal) => {
        concat!(
            "\n# let y = y.output();\n# let mut session = Session::inference(g.build()?).build()?;\n",
            concat!("assert_eq!(*session.predict(&Feed::new(), y)?, ", $values, ");\n# Result::<()>::Ok(())\n```")
        )
    };
}

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    sliding! {
        "largest value in" max_pool1d max_pool3d = max_pool, ["dilation", "ceil_mode"], "[3., 9.]" "[5., 9.]";
        "mean of" avg_pool1d avg_pool3d = avg_pool, ["ceil_mode", "count_padding"], "[2., 7.]" "[3., 6.]";
    }

    adaptive! {
        "largest value in" adaptive_max_pool1d adaptive_max_pool3d = AdaptiveMaxPool2d, "[3., 9.]" "[5., 9.]";
        "mean of" adaptive_avg_pool1d adaptive_avg_pool3d = AdaptiveAvgPool2d, "[2., 7.]" "[3., 6.]";
    }
}
