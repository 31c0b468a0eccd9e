//! Opens a GPU, or says what is missing.

use std::collections::{BTreeMap, HashMap};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::error::{call, require, text};
use super::memory::Pool;
use super::sources::Source;
use super::{Installation, Module, Result, Stream};

const OLDEST_ARCHITECTURE: u32 = 75;

/// One GPU, with its primary context. It stays open for as long as the process lives.
pub struct Gpu {
    pub(super) context: Context,
    pool: Pool,
    /// The make and model.
    pub name: String,
    /// The compute capability, such as 80 for 8.0.
    pub architecture: u32,
    /// The number of multiprocessors.
    pub processors: usize,
    /// On which all work is ordered.
    pub stream: Stream,
    /// On which uploads overlap that work.
    pub uploads: Stream,
    /// On which graphs are captured, so that other threads can go on using `stream`.
    pub recording: Stream,
    /// By their source, and the built-in ones by their name and definitions too.
    modules: Mutex<HashMap<String, &'static Module>>,
}

/// A primary context that is never released.
#[derive(Clone, Copy)]
pub(super) struct Context(sys::CUcontext);

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Makes it the calling thread's. Every call but the first few needs that, and other code may have changed it.
    pub fn enter(self) -> Result<()> {
        // SAFETY: the context is alive.
        unsafe { call!(sys::cuCtxSetCurrent(self.0)) }
    }
}

impl Gpu {
    /// How many GPUs the driver shows.
    pub fn count() -> Result<usize> {
        let mut count = 0;
        Installation::get()?;
        // SAFETY: it writes one integer.
        unsafe { call!(sys::cuDeviceGetCount(&mut count)) }.map(|()| count as usize)
    }

    /// The GPU with this number.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static Gpu>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        let count = Self::count()?;
        require!(ordinal < count, "there is no GPU {ordinal}: the driver shows {count}, counted from 0");
        let gpu = Self::new(ordinal as i32)?;
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(gpu))))
    }

    fn new(ordinal: i32) -> Result<Self> {
        let (mut device, mut name, mut context) = (0, [0; 256], ptr::null_mut());
        // SAFETY: each call writes one value, or fewer bytes than `name` has, whose last stays 0.
        let name = unsafe {
            call!(sys::cuDeviceGet(&mut device, ordinal))?;
            call!(sys::cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            text(name.as_ptr())
        };
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            unsafe { call!(sys::cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
        };
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        require!(architecture >= OLDEST_ARCHITECTURE, "{name} is sm_{architecture}, but sm_75 or later is needed");
        let has_pools = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        require!(has_pools, "the driver of {name} has no stream-ordered allocator, which is needed");
        // SAFETY: it writes one handle.
        unsafe { call!(sys::cuDevicePrimaryCtxRetain(&mut context, device))? };
        let context = Context(context);
        Ok(Self {
            context,
            name,
            architecture,
            processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            pool: Pool::of(context, device)?,
            stream: Stream::new(context)?,
            uploads: Stream::new(context)?,
            recording: Stream::new(context)?,
            modules: Mutex::default(),
        })
    }

    /// The kernels of a source, which is compiled at most once for this architecture on this machine.
    pub fn module(&self, name: &str, source: &str) -> Result<&'static Module> {
        if let Some(module) = self.modules().get(source) {
            return Ok(module);
        }
        let module = Module::load(self.context, super::cache::compiled(name, source, self.architecture)?)?;
        Ok(self.modules().entry(source.to_owned()).or_insert_with(|| Box::leak(Box::new(module))))
    }

    /// The kernels of a built-in file, compiled after some `#define` lines.
    pub fn builtin(&self, source: &Source, definitions: &str) -> Result<&'static Module> {
        let key = [source.name, definitions].concat();
        if let Some(module) = self.modules().get(&key) {
            return Ok(module);
        }
        self.module(source.name, &[definitions, source.text].concat())
            .inspect(|module| _ = self.modules().insert(key, module))
    }

    /// The bytes that this process could still allocate.
    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // Memory that has been dropped is free once the stream has come that far.
        self.stream.synchronize()?;
        // SAFETY: it writes two sizes.
        unsafe { call!(sys::cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free + self.pool.idle()?)
    }

    /// Gives the memory that is not in use back to the driver, for other programs.
    pub fn release_idle_memory(&self) -> Result<()> {
        self.stream.synchronize().and_then(|()| self.pool.trim())
    }

    fn modules(&self) -> MutexGuard<'_, HashMap<String, &'static Module>> {
        self.modules.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn enter(&self) -> Result<()> {
        self.context.enter()
    }
}
