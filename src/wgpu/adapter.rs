//! Finds the adapters, and opens each once for all devices that use it in the same way.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use wgpu::{DeviceType, Features, Limits};

use super::driver::Temporaries;
use super::heap::Heap;
use super::pipelines::Pipelines;
use super::products::Tile;
use super::queue::Commands;
use crate::error::{bail, ensure, lock};
use crate::{Error, ErrorKind, Result};

/// A word's offset in a buffer then has 28 bits, which leaves four for the number of its binding.
const MOST_BINDING_BYTES: usize = 1 << 30;
const LEAST_BINDING_BYTES: usize = 1 << 16;
/// The last of the sixteen numbers means a missing tensor.
const MOST_BINDINGS: u32 = 15;

/// A GPU, or a program that plays one, as a graphics driver offers it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adapter {
    /// Its make and model.
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub backend: &'static str,
    /// Whether it runs on the CPU, as lavapipe and WARP do.
    pub is_software: bool,
}

fn describe(adapter: &wgpu::Adapter) -> Adapter {
    let wgpu::AdapterInfo { name, backend, device_type, .. } = adapter.get_info();
    Adapter { name, backend: backend.to_str(), is_software: device_type == DeviceType::Cpu }
}

/// The adapters of this machine: GPUs with memory of their own, then integrated ones, and software last.
pub fn adapters() -> Vec<Adapter> {
    find().iter().map(describe).collect()
}

fn find() -> Vec<wgpu::Adapter> {
    static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
        let settings = wgpu::InstanceDescriptor {
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        };
        wgpu::Instance::new(settings.with_env())
    });
    let mut all = pollster::block_on(INSTANCE.enumerate_adapters(wgpu::Backends::PRIMARY));
    // Windows offers each GPU through two interfaces.
    let mut first = BTreeMap::new();
    all.retain(|own| {
        let Adapter { name, backend, .. } = describe(own);
        *first.entry(name).or_insert(backend) == backend
    });
    let kinds = [
        DeviceType::DiscreteGpu,
        DeviceType::IntegratedGpu,
        DeviceType::VirtualGpu,
        DeviceType::Other,
        DeviceType::Cpu,
    ];
    all.sort_by_key(|own| kinds.iter().position(|&kind| kind == own.get_info().device_type));
    all
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Choice {
    pub ordinal: usize,
    pub is_portable: bool,
    pub binding_bytes: usize,
}

/// An open adapter.
pub(super) struct Context {
    pub adapter: Adapter,
    /// What tells its driver and its settings from others.
    pub signature: String,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The most bytes of a buffer, which is a power of two, and the most buffers of a dispatch.
    pub chunk_bytes: usize,
    pub bindings: usize,
    pub has_subgroups: bool,
    /// The fewest and the most threads that a subgroup may have.
    pub subgroup_sizes: [usize; 2],
    pub has_f16: bool,
    pub heap: Mutex<Heap>,
    pub commands: Mutex<Commands>,
    pub pipelines: Mutex<Pipelines>,
    /// Whoever holds this lock may put several dispatches in a row.
    pub temporaries: Mutex<Temporaries>,
    pub tile: OnceLock<Tile>,
    /// What wgpu has reported by itself. Nothing works after it.
    failure: Arc<OnceLock<String>>,
}

impl Context {
    pub fn open(choice: Choice) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<Choice, &'static Context>> = Mutex::new(BTreeMap::new());
        let mut open = lock(&OPEN);
        if let Some(known) = open.get(&choice).filter(|known| known.wait(None).is_ok()) {
            return Ok(known);
        }
        let new = Box::leak(Box::new(Self::new(choice).map_err(|error| error.within("wgpu cannot be used"))?));
        open.insert(choice, new);
        Ok(new)
    }

    fn new(Choice { ordinal, is_portable, binding_bytes }: Choice) -> Result<Self> {
        ensure!(
            binding_bytes >= LEAST_BINDING_BYTES,
            Setting,
            "`binding_bytes({binding_bytes})` is too few: give {LEAST_BINDING_BYTES} or more"
        );
        let all = find();
        ensure!(
            !all.is_empty(),
            Device,
            "no adapter was found: install your GPU's driver for Vulkan, Metal or DirectX 12"
        );
        let Some(found) = all.get(ordinal) else {
            let names = Vec::from_iter(
                all.iter().enumerate().map(|(ordinal, own)| format!("{ordinal} ({})", describe(own).name)),
            );
            bail!(Device, "there is no adapter {ordinal}: choose among {}", names.join(", "))
        };
        let (info, adapter) = (found.get_info(), describe(found));
        let (features, limits) = match is_portable {
            true => (Features::empty(), Limits::default()),
            false => (found.features() & (Features::SUBGROUP | Features::SHADER_F16), found.limits()),
        };
        let largest = limits
            .max_storage_buffer_binding_size
            .min(limits.max_buffer_size)
            .min(binding_bytes.min(MOST_BINDING_BYTES) as u64);
        let (chunk_bytes, bindings) =
            (1 << largest.ilog2(), limits.max_storage_buffers_per_shader_stage.min(MOST_BINDINGS) as usize);
        let settings = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let refused = |cause| Error::new(ErrorKind::Device, format!("{} does not open: {cause}", adapter.name));
        let (device, queue) = pollster::block_on(found.request_device(&settings)).map_err(refused)?;

        let failure = Arc::new(OnceLock::new());
        let [lost, failed] = [0; 2].map(|_| Arc::clone(&failure));
        device.set_device_lost_callback(move |reason, detail| {
            _ = lost.set(format!("has been lost ({reason:?}. {detail})"))
        });
        device.on_uncaptured_error(Arc::new(move |cause: wgpu::Error| _ = failed.set(format!("has failed ({cause})"))));
        Ok(Self {
            signature: format!("{} {} {} {} {is_portable}", info.name, info.backend, info.driver, info.driver_info),
            adapter,
            device,
            queue,
            chunk_bytes,
            bindings,
            has_subgroups: features.contains(Features::SUBGROUP),
            subgroup_sizes: [info.subgroup_min_size, info.subgroup_max_size].map(|size| size as usize),
            has_f16: features.contains(Features::SHADER_F16),
            heap: Mutex::default(),
            commands: Mutex::default(),
            pipelines: Mutex::default(),
            temporaries: Mutex::default(),
            tile: OnceLock::new(),
            failure,
        })
    }

    pub fn identity(&'static self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// About how many threads keep it busy.
    pub fn width(&self) -> usize {
        if self.adapter.is_software { 1 << 10 } else { 1 << 16 }
    }

    /// Fails if the device has been lost.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |what| Err(self.failed(what)))
    }

    pub fn failed(&self, what: &str) -> Error {
        // wgpu tells of a loss only once the queue is empty.
        _ = Error::catching(|| Ok(self.device.poll(wgpu::PollType::wait_indefinitely())));
        let what = self.failure.get().map_or(what, String::as_str);
        Error::new(
            ErrorKind::Device,
            format!("the GPU {} {what}: make a new device, and resume from the last checkpoint", self.adapter.name),
        )
    }

    /// Waits for a submission. Without one, it only takes note of what has ended.
    pub fn wait(&self, submission: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let how = submission
            .map_or(wgpu::PollType::Poll, |own| wgpu::PollType::Wait { submission_index: Some(own), timeout: None });
        // Some losses of the device make wgpu panic here.
        let polled =
            Error::catching(|| self.device.poll(how).map_err(|cause| Error::new(ErrorKind::Device, cause.to_string())));
        polled.map_err(|cause| self.failed(&format!("has been lost ({cause})"))).and_then(|_| self.check())
    }

    /// What `make` gives, or the error that wgpu has found in it.
    pub fn trying<T>(&self, make: impl FnOnce(&wgpu::Device) -> T) -> Result<T, wgpu::Error> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let made = make(&self.device);
        let errors = Vec::from_iter(scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())));
        errors.into_iter().next().map_or(Ok(made), Err)
    }

    /// `None` if there is no room.
    pub fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages, is_mapped: bool) -> Result<Option<wgpu::Buffer>> {
        count("buffers");
        let settings = wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: is_mapped };
        let made = self.trying(|device| device.create_buffer(&settings));
        self.check()?;
        match made {
            Ok(buffer) => Ok(Some(buffer)),
            Err(wgpu::Error::OutOfMemory { .. }) => Ok(None),
            Err(cause) => Err(self.failed(&format!("has failed ({cause})"))),
        }
    }

    /// A buffer for the device's own use.
    pub fn own_buffer(&self, bytes: usize, usage: wgpu::BufferUsages, is_mapped: bool) -> Result<wgpu::Buffer> {
        self.buffer(bytes, usage, is_mapped)?.ok_or_else(|| crate::gpu::no_room(&self.adapter.name, bytes))
    }
}

/// Adds one to a metric.
pub(super) fn count(what: &'static str) {
    ::metrics::counter!("slotgrad_wgpu_calls_total", "what" => what).increment(1);
}
