#![doc = include_str!("../../docs/cuda.md")]

mod arguments;
mod batch;
mod ceilings;
mod collectives;
mod convolution;
mod dnn;
mod driver;
mod duties;
mod elements;
mod launcher;
mod products;
mod resources;
mod staging;
mod tally;
mod transfer;

use std::fmt;
use std::sync::Arc;

pub use arguments::{Argument, Fault};
use elements::Elements;
use launcher::Raw;
pub use launcher::{Cuda, Function, Grid};
pub use products::Matrices;
pub use slotgrad_kernels::cuda::Library;
use slotgrad_kernels::cuda::{Failure, Gpu, Installation};

use crate::device::DeviceBuilder;
use crate::error::lock;
use crate::gpu::Backend;
pub use crate::gpu::{Random, Slice, SliceMut, StepCount, Target};
use crate::{Device, Error, ErrorKind, Registry, Result};

/// What the built-in CUDA kernels are made of, for a kernel that needs more than [`Cuda::launch`]. Start at [`Cuda::raw`].
///
/// Like the crate `slotgrad-kernels`, it may change from one release to the next.
pub mod raw {
    pub use slotgrad_kernels::cuda::dnn::ConvPass;
    pub use slotgrad_kernels::cuda::{Activation, Matrix};

    pub use super::arguments::{Out, Pointer};
    pub use super::batch::JobKind;
    pub use super::convolution::Convolver;
    pub(crate) use super::dnn::workspace_bytes;
    pub use super::elements::Elements;
    pub(crate) use super::elements::are_packed;
    pub(crate) use super::launcher::launch;
    pub use super::launcher::{Raw, floats, joined, words};
    pub use super::products::{Epilogue, offset, rows, transposed};
    pub use super::resources::{ScratchLayout, Temporary};
    pub(crate) use super::tally::Started;
    pub use super::transfer::axes;
}

/// The most that is left out of the default memory limit, for the code of kernels and for captured graphs.
const MOST_RESERVED: usize = 512 << 20;

/// The settings of a CUDA device, for [`DeviceBuilder::build_cuda`].
#[derive(Clone)]
#[must_use]
pub struct Options {
    ordinal: usize,
    tf32: bool,
    cudnn: bool,
    registry: Registry,
}

impl Options {
    /// The GPU of this number, among those that `CUDA_VISIBLE_DEVICES` leaves.
    ///
    /// A launcher may leave each rank only the GPUs that are its own, as Slurm's `--gpus-per-task` does. The rank's
    /// local number then means one of those.
    pub fn new(ordinal: usize) -> Self {
        Self { ordinal, tf32: false, cudnn: true, registry: Registry::builtin() }
    }

    /// Whether `f32` products and convolutions may round their operands to 10 bits for the tensor cores. By default
    /// they may not.
    pub fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Whether convolutions and attention use cuDNN if one that fits is installed, which is the default.
    pub fn cudnn(self, cudnn: bool) -> Self {
        Self { cudnn, ..self }
    }

    /// The kernels that the device has. The default is [`Registry::builtin`].
    pub fn registry(self, registry: Registry) -> Self {
        Self { registry, ..self }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ordinal, tf32, cudnn, .. } = self;
        f.debug_struct("Options")
            .field("ordinal", ordinal)
            .field("tf32", tf32)
            .field("cudnn", cudnn)
            .finish_non_exhaustive()
    }
}

impl Device {
    /// The NVIDIA GPU of this number, with default settings. If it cannot be used, the error says what is missing.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::builder().build_cuda(Options::new(ordinal))
    }
}

impl DeviceBuilder {
    /// Makes a device of a GPU. Its default name is `cuda:` and its number. Its default limit is the memory that is free on the GPU
    /// now, less a sixteenth or 512 MiB for the driver. The threads only draw the first weights.
    pub fn build_cuda(self, options: Options) -> Result<Device> {
        let (gpu, name) = (open(options.ordinal)?, format!("cuda:{}", options.ordinal));
        let backend = Backend::new(driver::Driver::new(gpu, &options), Arc::new(options.registry));
        let free = gpu.free_memory().on_device()?;
        self.build_beside(Arc::new(backend), name, Some(free - MOST_RESERVED.min(free / 16)))
    }
}

fn open(ordinal: usize) -> Result<&'static Gpu> {
    let has_own = || std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() && crate::ranks::is_local_rank(ordinal);
    let own = |count: usize| if count > 0 && has_own() { ordinal % count } else { ordinal };
    Gpu::count().map(own).and_then(Gpu::open).map_err(|cause| failed(cause).within("CUDA cannot be used"))
}

/// NVIDIA's libraries that every GPU needs, as they have been loaded: the driver, NVRTC and cuBLAS.
pub fn libraries() -> Result<Vec<Library>> {
    Installation::get().and_then(Installation::libraries).map(Vec::from).on_device()
}

/// The cuDNN that the GPU of this number uses, or an error that says why it has none.
pub fn cudnn(ordinal: usize) -> Result<Library> {
    lock(resources::Resources::of(open(ordinal)?)).dnn().map(|dnn| dnn.library())
}

/// How many GPUs can be used.
pub(crate) fn count() -> Result<usize> {
    Gpu::count().map_err(failed)
}

fn failed(cause: Failure) -> Error {
    Error::new(ErrorKind::Device, cause.to_string())
}

/// Turns the driver's results into the library's.
pub(crate) trait OnDevice<T> {
    fn on_device(self) -> Result<T>;
}

impl<T> OnDevice<T> for Result<T, Failure> {
    fn on_device(self) -> Result<T> {
        self.map_err(failed)
    }
}
