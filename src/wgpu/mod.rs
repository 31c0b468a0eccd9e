#![doc = include_str!("../../docs/wgpu.md")]

mod adapter;
mod bound;
mod copies;
mod dispatch;
mod driver;
mod duties;
mod heap;
mod jobs;
mod library;
mod pipelines;
mod products;
mod queue;
mod reduce;
mod source;
mod tuning;

use std::fmt;
use std::sync::Arc;

pub use adapter::{Adapter, adapters};
pub use bound::{Readable, Writable};
pub use dispatch::Dispatch;
pub use driver::Wgpu;

use crate::device::DeviceBuilder;
use crate::gpu::Backend;
pub use crate::gpu::{Random, Slice, SliceMut, StepCount, Target};
use crate::{Device, Registry, Result};

/// What the built-in kernels are made of.
pub(crate) mod parts {
    pub(crate) use super::bound::Bound;
    pub(crate) use super::driver::Temporary;
    pub(crate) use super::products::{Digit, Digits, Epilogue, Image, Product, Side};
    pub(crate) use super::reduce::Total;
}

/// The settings of a wgpu device, for [`DeviceBuilder::build_wgpu`].
#[derive(Clone)]
#[must_use]
pub struct Options {
    choice: adapter::Choice,
    registry: Registry,
}

impl Options {
    /// The adapter at this position among [`adapters`].
    pub fn new(ordinal: usize) -> Self {
        Self {
            choice: adapter::Choice { ordinal, is_portable: false, binding_bytes: usize::MAX },
            registry: Registry::builtin(),
        }
    }

    /// Whether to keep to WebGPU's default limits, and to use no optional feature. By default the device uses all that its adapter has.
    pub fn portable(mut self, portable: bool) -> Self {
        self.choice.is_portable = portable;
        self
    }

    /// The most bytes in one buffer, if that is below the adapter's limit. It must be 65,536 or more. Larger tensors lie in several.
    pub fn binding_bytes(mut self, bytes: usize) -> Self {
        self.choice.binding_bytes = bytes;
        self
    }

    /// The kernels that the device has. The default is [`Registry::builtin`].
    pub fn registry(self, registry: Registry) -> Self {
        Self { registry, ..self }
    }

    /// Destroys what all devices with these settings share, as a reset of the driver would. It is for tests.
    #[doc(hidden)]
    pub fn lose_device(&self) -> Result<()> {
        adapter::Context::open(self.choice).map(|context| context.device.destroy())
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let adapter::Choice { ordinal, is_portable, .. } = self.choice;
        f.debug_struct("Options").field("ordinal", &ordinal).field("portable", &is_portable).finish_non_exhaustive()
    }
}

impl Device {
    /// The adapter at this position among [`wgpu::adapters`](adapters), with default settings. The fastest kind comes first.
    pub fn wgpu(ordinal: usize) -> Result<Self> {
        Self::builder().build_wgpu(Options::new(ordinal))
    }
}

impl DeviceBuilder {
    /// Makes a device of an adapter. Its default name is `wgpu:` and its number. No adapter tells how much memory it has, so the
    /// default limit is the host's. The threads only draw the first weights.
    pub fn build_wgpu(self, Options { choice, registry }: Options) -> Result<Device> {
        let driver = driver::Driver::new(adapter::Context::open(choice)?);
        self.build_beside(Arc::new(Backend::new(driver, Arc::new(registry))), format!("wgpu:{}", choice.ordinal), None)
    }
}
