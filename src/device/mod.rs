//! Devices: they own memory, and run a plan's tasks on it.

pub(crate) mod audit;
mod buffer;
mod execute;

use std::fmt;
use std::num::NonZero;
use std::sync::{Arc, OnceLock};

pub(crate) use buffer::Buffer;
pub use buffer::{Allocation, Allocator};
pub(crate) use execute::Request;
use slotgrad_kernels::Engine;
pub use slotgrad_kernels::Isa as InstructionSet;

use crate::task::Cpu;
use crate::{Error, ErrorKind, Result};

/// Where a session's tensors live and its kernels run. Clones share the device.
///
/// ```
/// use slotgrad::Device;
/// let two_threads = Device::builder().threads(2).build()?;
/// let reference = Device::interpreter();
/// # slotgrad::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Host>);

struct Host {
    cpu: Cpu,
    allocator: Option<Box<dyn Allocator>>,
}

impl Device {
    /// The tuned CPU with default settings. Sessions that name no device share this one.
    pub fn cpu() -> Result<Self> {
        static SHARED: OnceLock<Result<Device>> = OnceLock::new();
        SHARED.get_or_init(|| Self::builder().build()).clone()
    }

    /// The reference: plain loops with `f64` sums, on the caller's thread. It fills memory with NaN before a kernel
    /// gets it, so that an element that is left out shows.
    pub fn interpreter() -> Self {
        Self(Arc::new(Host { cpu: Cpu { engine: Engine::reference() }, allocator: None }))
    }

    /// Starts a tuned CPU device with settings and threads of its own.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder { threads: None, instruction_set: None, allocator: None }
    }

    /// How many threads share the work, the caller's included.
    pub fn threads(&self) -> usize {
        self.host().threads()
    }

    pub(crate) fn host(&self) -> &Cpu {
        &self.0.cpu
    }

    /// The memory that the device holds for its kernels, whatever runs on it.
    pub(crate) fn workspace_bytes(&self) -> usize {
        self.host().engine.workspace_bytes()
    }

    /// `bytes` of memory, for what `purpose` names. Their contents are arbitrary.
    pub(crate) fn allocate(&self, bytes: usize, purpose: impl fmt::Display) -> Result<Buffer> {
        Buffer::new(bytes, self.0.allocator.as_deref()).ok_or_else(|| {
            let fix = "use a smaller batch or model, or a memory budget; `memory_report()` shows what is needed";
            Error::new(ErrorKind::Memory, format!("{bytes} bytes for {purpose} could not be allocated: {fix}"))
        })
    }

    /// Replaces `buffer` unless it has this size already. The old memory is freed first, so if there is no new memory
    /// the buffer is left empty.
    pub(crate) fn resize(&self, buffer: &mut Buffer, bytes: usize, purpose: impl fmt::Display) -> Result<()> {
        if buffer.len() != bytes {
            *buffer = Buffer::default();
            *buffer = self.allocate(bytes, purpose)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.host().fmt(f)
    }
}

/// The settings of a tuned CPU [`Device`].
#[must_use = "call `build()` to get the device"]
pub struct DeviceBuilder {
    threads: Option<usize>,
    instruction_set: Option<InstructionSet>,
    allocator: Option<Box<dyn Allocator>>,
}

impl DeviceBuilder {
    /// How many threads share the work, the caller's included. The default is the number of cores that the process
    /// may use, by its affinity and its cgroup's quota.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Which kernels to use. The default is the one that the environment variable `SLOTGRAD_ISA` names (`avx512`,
    /// `avx2`, `neon` or `portable`), or else the processor's fastest.
    pub fn instruction_set(self, instruction_set: InstructionSet) -> Self {
        Self { instruction_set: Some(instruction_set), ..self }
    }

    /// Where the memory of weights, gradients, optimizer state and arenas comes from.
    pub fn allocator(self, allocator: impl Allocator) -> Self {
        Self { allocator: Some(Box::new(allocator)), ..self }
    }

    /// Starts the threads.
    pub fn build(self) -> Result<Device> {
        let refused = |cause: slotgrad_kernels::EngineError| Error::new(ErrorKind::Device, cause.to_string());
        let instruction_set = match (self.instruction_set, std::env::var_os("SLOTGRAD_ISA")) {
            (Some(chosen), _) => chosen,
            (None, Some(name)) => {
                name.to_string_lossy().parse().map_err(|cause| refused(cause).within("SLOTGRAD_ISA"))?
            }
            (None, None) => InstructionSet::detect(),
        };
        let threads = self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        let engine = Engine::tuned(threads, instruction_set).map_err(refused)?;
        Ok(Device(Arc::new(Host { cpu: Cpu { engine }, allocator: self.allocator })))
    }
}

impl fmt::Debug for DeviceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("DeviceBuilder");
        fields.field("threads", &self.threads).field("instruction_set", &self.instruction_set).finish_non_exhaustive()
    }
}
