//! Devices: they own memory, keep its account, and run a plan's tasks on it, at once or from a queue.

pub(crate) mod accelerator;
mod account;
pub(crate) mod audit;
mod buffer;
mod build_profile;
mod description;
pub(crate) mod execute;
pub(crate) mod finite;
pub(crate) mod first_use;
mod machine;
pub(crate) mod nan;
mod own;
pub(crate) mod promise;
pub(crate) mod queue;

/// What the queue is built on.
mod sync {
    pub use std::sync::{Condvar, Mutex, MutexGuard};
    pub use std::thread;
}

use std::fmt;
use std::num::NonZero;
use std::sync::{Arc, OnceLock};

use accelerator::Accelerator;
use account::Account;
pub use account::MemoryUse;
pub use buffer::{Allocation, Allocator};
pub(crate) use buffer::{Arenas, Buffer};
pub use description::Description;
pub(crate) use execute::{RunContext, Watch, run};
pub(crate) use own::AnyOwnMemory;
pub use own::OwnMemory;
use queue::{Job, Queue, Refusal, Ticket, WhenFull};
use slotgrad_kernels::Engine;
pub use slotgrad_kernels::{Isa as InstructionSet, Precision};

use crate::error::{bail, ensure};
use crate::task::Cpu;
use crate::task::erased::Processor;
use crate::{Error, ErrorKind, Result};

const DEFAULT_QUEUE_CAPACITY: usize = 256;

/// Where a session's tensors live and its kernels run. Clones share the device.
///
/// ```
/// use slotgrad::Device;
/// let small = Device::builder().name("small").threads(2).memory_limit(64 << 20).build()?;
/// assert_eq!(small.memory().available, 64 << 20);
/// let reference = Device::interpreter();
/// # slotgrad::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Device {
    /// The host's processor. On a device with an accelerator, it computes the initial weights.
    cpu: Cpu,
    accelerator: Option<Arc<dyn Accelerator>>,
    shared: Arc<Shared>,
}

struct Shared {
    account: Arc<Account>,
    allocator: Option<Box<dyn Allocator>>,
    queue: Queue,
    /// Operations and bytes a second, once they have been measured.
    ceilings: OnceLock<Result<(f64, f64)>>,
}

impl Device {
    /// The tuned CPU with default settings. Sessions that name no device share this one.
    pub fn cpu() -> Result<Self> {
        static SHARED: OnceLock<Result<Device>> = OnceLock::new();
        SHARED.get_or_init(|| Self::builder().build()).clone()
    }

    /// The reference, on one thread: plain loops with `f64` sums for the simple operators, and definitions in place of the
    /// tuned kernels of the others. It fills memory with NaN before a kernel gets it, so that an element that is left out shows.
    pub fn interpreter() -> Self {
        Self::builder().name("interpreter").on(Engine::reference())
    }

    /// The interpreter, but with every definition in the place of its kernel.
    pub(crate) fn of_definitions() -> Self {
        let mut device = Self::interpreter();
        device.cpu.prefers_definitions = true;
        device
    }

    /// Starts a device with settings, threads and an account of its own. Several can share a machine.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder {
            name: None,
            threads: None,
            instruction_set: None,
            allocator: None,
            memory_limit: None,
            queue_capacity: DEFAULT_QUEUE_CAPACITY,
        }
    }

    /// The name by which errors, metrics and spans call it.
    pub fn name(&self) -> &str {
        &self.shared.account.name
    }

    /// How many threads share the work, the caller's included.
    pub fn threads(&self) -> usize {
        self.cpu.threads()
    }

    /// How much of its memory is in use.
    pub fn memory(&self) -> MemoryUse {
        self.shared.account.memory()
    }

    /// The most that [`memory`](Self::memory) has ever had in use, in bytes.
    pub fn peak_memory(&self) -> usize {
        self.shared.account.peak.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub(crate) fn networks(&self) -> &std::sync::atomic::AtomicIsize {
        &self.shared.account.networks
    }

    pub(crate) fn is_rationed(&self) -> bool {
        self.shared.account.is_rationed
    }

    pub(crate) fn host(&self) -> &Cpu {
        &self.cpu
    }

    pub(crate) fn accelerator(&self) -> Option<&dyn Accelerator> {
        self.accelerator.as_deref()
    }

    pub(crate) fn shared_accelerator(&self) -> Option<Arc<dyn Accelerator>> {
        self.accelerator.clone()
    }

    pub(crate) fn processor(&self) -> &dyn Processor {
        self.accelerator().map_or(&self.cpu, |accelerator| accelerator)
    }

    /// A handle of this device for one session, whose matrix products round their operands to `precision`.
    pub(crate) fn for_session(&self, precision: Precision) -> Self {
        let accelerator = self.accelerator().map(|accelerator| accelerator.for_session(precision));
        Self { cpu: self.cpu.with_precision(precision), accelerator, shared: Arc::clone(&self.shared) }
    }

    /// Turns on the check of each user-written kernel at its first run on this device.
    pub(crate) fn try_kernels(&mut self) {
        self.cpu.tried = Some(Arc::default());
    }

    /// The same processor, with an account of its own and the default allocator.
    pub(crate) fn unlimited(&self) -> Self {
        let Self { cpu, accelerator, .. } = self.for_session(self.cpu.engine.precision());
        let builder = Self::builder().name(format!("beside {}", self.name()));
        let builder = if accelerator.is_some() { builder.memory_limit(usize::MAX) } else { builder };
        Self { accelerator, ..builder.on(cpu.engine) }
    }

    /// Waits for the work that has been queued on the accelerator, if there is one, and returns any error from it.
    pub(crate) fn wait(&self) -> Result<()> {
        self.accelerator().map_or(Ok(()), Accelerator::wait)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// The name, as the label of a metric.
    pub(crate) fn label(&self) -> Arc<str> {
        Arc::clone(&self.shared.account.name)
    }

    /// The memory that the device holds for its kernels, whatever runs on it.
    pub(crate) fn workspace_bytes(&self) -> usize {
        self.accelerator().map_or_else(|| self.cpu.engine.workspace_bytes(), Accelerator::workspace_bytes)
    }

    /// `bytes` of memory, for what `purpose` names. Their contents are arbitrary.
    pub(crate) fn allocate(&self, bytes: usize, purpose: impl fmt::Display) -> Result<Buffer> {
        if bytes == 0 {
            return Ok(Buffer::default());
        }
        let charge =
            self.shared.account.charge(bytes).map_err(|available| self.shortage(bytes, available, &purpose))?;
        let buffer = match self.accelerator() {
            Some(accelerator) => accelerator.allocate(bytes)?.map(|memory| Buffer::remote(memory, charge)),
            None => Buffer::on_host(bytes, self.shared.allocator.as_deref(), charge),
        };
        buffer.ok_or_else(|| {
            Error::out_of_memory(bytes, 0, format!("{bytes} bytes for {purpose} could not be allocated: {LESS_MEMORY}"))
        })
    }

    /// A copy of `bytes` in the device's memory.
    pub(crate) fn upload(&self, bytes: &[u8], purpose: impl fmt::Display) -> Result<Buffer> {
        let mut buffer = self.allocate(bytes.len(), purpose)?;
        buffer.write(bytes).map(|()| buffer)
    }

    /// A copy here of a buffer on any device.
    pub(crate) fn duplicate(&self, other: &Buffer, purpose: impl fmt::Display) -> Result<Buffer> {
        let mut buffer = self.allocate(other.len(), purpose)?;
        buffer.copy_from(other).map(|()| buffer)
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

    /// Fails unless `bytes` are available now.
    pub(crate) fn check_room(&self, bytes: usize, purpose: impl fmt::Display) -> Result<()> {
        let available = self.memory().available;
        if bytes <= available { Ok(()) } else { Err(self.shortage(bytes, available, purpose)) }
    }

    fn shortage(&self, needed: usize, available: usize, purpose: impl fmt::Display) -> Error {
        let (name, limit) = (self.name(), self.memory().maximum);
        let cause = format!(
            "{needed} bytes are needed for {purpose}, but the device `{name}` has {available} of its {limit} available"
        );
        Error::out_of_memory(needed, available, format!("{cause}: {LESS_MEMORY}"))
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.shared.queue
    }

    pub(crate) fn submit(&self, priority: i32, when_full: WhenFull, job: Job) -> Result<Ticket> {
        self.queue().submit(priority, when_full, job).or_else(|refusal| match refusal {
            Refusal::Full => bail!(
                QueueFull,
                "the queue of the device `{}` is full, with {} requests: wait for one, or raise its `queue_capacity`",
                self.name(),
                self.queue().capacity()
            ),
            Refusal::NoThread(cause) => {
                bail!(Device, "the device `{}` cannot start its queue's thread: {cause}", self.name())
            }
        })
    }
}

const LESS_MEMORY: &str =
    "use a smaller batch or model, a memory budget, or several devices; `memory_report()` shows what is needed";

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.accelerator {
            Some(accelerator) => accelerator.fmt(f),
            None => self.cpu.fmt(f),
        }
    }
}

/// The settings of a [`Device`].
#[must_use = "call `build()` to get the device"]
pub struct DeviceBuilder {
    name: Option<String>,
    threads: Option<usize>,
    instruction_set: Option<InstructionSet>,
    allocator: Option<Box<dyn Allocator>>,
    memory_limit: Option<usize>,
    queue_capacity: usize,
}

impl DeviceBuilder {
    /// The name by which errors, metrics and spans call the device. The default is `cpu`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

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

    /// The most bytes that the device's tensors may hold together. The default is the machine's memory, or its
    /// cgroup's, plus swap; with an [`allocator`](Self::allocator) there is no default limit.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// How many requests may wait in the device's queue. The default is 256.
    pub fn queue_capacity(self, requests: usize) -> Self {
        Self { queue_capacity: requests, ..self }
    }

    /// Makes a tuned CPU device, and starts its threads.
    pub fn build(self) -> Result<Device> {
        ensure!(self.queue_capacity > 0, Setting, "`queue_capacity(0)` leaves no room for a request: give at least 1");
        let refused = |cause: slotgrad_kernels::EngineError| Error::new(ErrorKind::Device, cause.to_string());
        let instruction_set = match (self.instruction_set, std::env::var_os("SLOTGRAD_ISA")) {
            (Some(chosen), _) => chosen,
            (None, Some(name)) => {
                name.to_string_lossy().parse().map_err(|cause| refused(cause).within("SLOTGRAD_ISA"))?
            }
            (None, None) => InstructionSet::detect(),
        };
        let threads = self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        build_profile::advise();
        Ok(self.on(Engine::tuned(threads, instruction_set).map_err(refused)?))
    }

    /// Builds a device for an accelerator. `name` and `memory` apply unless the builder was given a name or a memory
    /// limit.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(crate) fn build_beside(
        self,
        accelerator: Arc<dyn Accelerator>,
        name: String,
        memory: Option<usize>,
    ) -> Result<Device> {
        ensure!(self.allocator.is_none(), Setting, "an `allocator` lends the host's memory, which a GPU cannot use");
        let host = Self { name: self.name.or(Some(name)), memory_limit: self.memory_limit.or(memory), ..self };
        Ok(Device { accelerator: Some(accelerator), ..host.build()? })
    }

    fn on(self, engine: Engine) -> Device {
        let default = || if self.allocator.is_some() { usize::MAX } else { machine::memory() };
        let account = Arc::new(Account::new(
            self.name.as_deref().unwrap_or("cpu"),
            self.memory_limit.unwrap_or_else(default),
            self.memory_limit.is_some(),
        ));
        let (allocator, queue) = (self.allocator, Queue::new(self.queue_capacity));
        Device {
            cpu: Cpu::new(engine),
            accelerator: None,
            shared: Arc::new(Shared { account, allocator, queue, ceilings: OnceLock::new() }),
        }
    }
}

impl fmt::Debug for DeviceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuilder")
            .field("name", &self.name)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}
