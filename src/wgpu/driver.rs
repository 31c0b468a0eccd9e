//! An adapter as one session has it. Tasks make their dispatches once, and those are replayed for as long as their addresses stay.

use std::cell::{RefCell, RefMut};
use std::fmt;
use std::sync::MutexGuard;

use foldhash::HashMap;
use slotgrad_kernels::copy::Element;

use super::adapter::Context;
use super::bound::Bound;
use super::heap::Memory;
use super::jobs::Batch;
use super::queue::{Command, ReadbackBuffer};
use crate::device::accelerator::RemoteMemory;
use crate::error::{ensure, lock};
use crate::gpu::faults::Inbox;
use crate::gpu::{self, Pass, Start, launch_in_init};
use crate::plan::Launch;
use crate::ranks::Ranks;
use crate::task::erased::NarrowStorage;
use crate::task::span::Remote;
use crate::{Precision, Result};

/// A static session makes the same few dispatches outside its plans in each step. A traced one has new ones all the time.
const KEPT_ALONE: usize = 64;
/// Enough for the partial sums of all but very large tensors.
const LEAST_TEMPORARY: usize = 4 << 20;

/// A piece of memory that a task may use until it ends. There are several, since the user of one may call that of another.
#[derive(Clone, Copy)]
pub(crate) enum Temporary {
    /// A kernel's own.
    Kernel,
    /// Partial sums, which go back and forth between two.
    Sums,
    OtherSums,
}

#[derive(Default)]
pub(super) struct Temporaries {
    memory: [Option<Memory>; 3],
    reserved: [usize; 3],
}

impl Temporaries {
    fn planned(&self, context: &Context) -> [usize; 3] {
        self.reserved.map(|bytes| bytes.max(LEAST_TEMPORARY.min(context.chunk_bytes / 4)))
    }

    /// It moves only when it grows.
    fn get(&mut self, context: &'static Context, which: usize, bytes: usize) -> Result<u64> {
        self.reserved[which] = self.reserved[which].max(bytes);
        let (planned, place) = (self.planned(context)[which], &mut self.memory[which]);
        place.take_if(|memory| memory.remote().len < bytes);
        Ok(match place {
            Some(memory) => memory.remote().address,
            none => none.insert(Memory::own(context, planned)?).remote().address,
        })
    }
}

/// What is kept of some dispatches.
#[derive(Default)]
pub(crate) struct Recorded {
    /// Every address that `commands` depend on.
    addresses: Vec<u64>,
    pub(super) commands: Vec<Command>,
    /// By their contents.
    tables: HashMap<Vec<u32>, Memory>,
    /// Outside a plan: each dispatch by its pipeline, its chunks and its numbers.
    pub(super) known: HashMap<(wgpu::ComputePipeline, Vec<u64>, Vec<u32>), Command>,
}

/// An adapter, as a [`Kernel`](crate::task::Kernel) sees it. `forward` and `backward` call [`dispatch`](Self::dispatch).
pub struct Wgpu {
    pub(super) driver: Driver,
    /// `None` in `init`.
    run: Option<RefCell<Run>>,
}

/// The state of the tasks that are being started.
pub(super) struct Run {
    temporaries: MutexGuard<'static, Temporaries>,
    pub how: Start,
    pub pass: Pass,
    pub recorded: Recorded,
    pub batch: Option<Batch>,
    /// What has been noted, if dispatches are only listed.
    pub listed: Vec<Launch>,
}

impl Wgpu {
    pub(super) fn context(&self) -> &'static Context {
        self.driver.context
    }

    pub(super) fn run(&self) -> Result<RefMut<'_, Run>> {
        self.run.as_ref().map(RefCell::borrow_mut).ok_or_else(launch_in_init)
    }

    /// In `init`: announces a later call of [`temporary`](Self::temporary), which the memory report then has.
    pub(crate) fn reserve(&self, which: Temporary, bytes: usize) {
        let reserved = &mut lock(&self.context().temporaries).reserved[which as usize];
        *reserved = bytes.max(*reserved);
    }

    /// So many elements that are the task's until it ends.
    pub(crate) fn temporary(&self, which: Temporary, element: Element, count: usize) -> Result<Bound> {
        // A batch that waits may be about to use it.
        self.flush_jobs()?;
        let (run, len) = (&mut *self.run()?, element.bytes_of(count));
        let address =
            if run.how == Start::Listed { 1 } else { run.temporaries.get(self.context(), which as usize, len)? };
        Ok(Bound::new(Remote { address, len }, element))
    }

    /// A copy of `words` that lasts for as long as the dispatches that read it are kept.
    pub(super) fn table(&self, words: Vec<u32>) -> Result<Bound> {
        let (run, len) = (&mut *self.run()?, size_of_val(&words[..]));
        let address = match run.recorded.tables.get(&words) {
            Some(known) => known.remote().address,
            None if run.how == Start::Listed => 1,
            None => {
                let mut memory = Memory::own(self.context(), len)?;
                memory.upload(bytemuck::cast_slice(&words))?;
                run.recorded.tables.entry(words).or_insert(memory).remote().address
            }
        };
        Ok(Bound::new(Remote { address, len }, Element::I32))
    }

    fn launch(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let (context, mut run) = (self.context(), self.run()?);
        let Run { how, temporaries, recorded, .. } = &mut *run;
        let mut addresses = Vec::new();
        if let Start::Repeated(given) = how {
            addresses = std::mem::take(given);
            (0..3).try_for_each(|which| temporaries.get(context, which, 0).map(|address| addresses.push(address)))?;
            if addresses == recorded.addresses {
                context.dispatch(&recorded.commands);
                return context.check();
            }
        }
        if *how != Start::Alone || recorded.known.len() > KEPT_ALONE {
            *recorded = Recorded::default();
        }
        drop(run);
        work(self)?;
        self.run()?.recorded.addresses = addresses;
        context.check()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Driver {
    pub context: &'static Context,
    pub precision: Precision,
}

impl Driver {
    pub fn new(context: &'static Context) -> Self {
        Self { context, precision: Precision::F32 }
    }
}

impl gpu::Driver for Driver {
    type Gpu = Wgpu;
    type Recorded = Recorded;
    const MODULE: &str = "wgpu";

    fn for_session(&self, precision: Precision) -> Self {
        Self { precision, ..*self }
    }

    fn planning(&self) -> Wgpu {
        Wgpu { driver: *self, run: None }
    }

    /// A thread can write less than a word only by atomics.
    fn narrow_storage(&self) -> NarrowStorage {
        NarrowStorage::None
    }

    fn identity(&self) -> usize {
        self.context.identity()
    }

    fn processor(&self) -> (String, String) {
        (self.context.adapter.name.clone(), self.context.adapter.backend.to_owned())
    }

    fn workspace_bytes(&self) -> usize {
        lock(&self.context.temporaries).planned(self.context).iter().sum()
    }

    fn connect(&self, ranks: &Ranks) -> Result<()> {
        ensure!(
            ranks.count() == 1,
            Device,
            "ranks cannot exchange tensors through wgpu: use CPU or CUDA devices, or one rank"
        );
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Box<dyn RemoteMemory>>> {
        Ok(Memory::new(self.context, bytes)?.map(|memory| Box::new(memory) as _))
    }

    fn send(&self, to: &mut dyn RemoteMemory, pieces: &[(usize, &[u8])]) -> Result<()> {
        self.context.send(to.remote(), pieces)
    }

    fn download(&self, from: Remote, to: &mut [u8]) -> Result<()> {
        self.context.download(from, to)
    }

    fn inbox(&self, bytes: usize) -> Result<Box<dyn Inbox>> {
        Ok(Box::new(ReadbackBuffer::new(self.context, bytes)?))
    }

    fn start(
        &self,
        how: Start,
        recorded: &mut Recorded,
        pass: &mut Pass,
        work: impl FnOnce(&Wgpu) -> Result<()>,
    ) -> Result<()> {
        let run = Run {
            temporaries: lock(&self.context.temporaries),
            how,
            pass: std::mem::take(pass),
            recorded: std::mem::take(recorded),
            batch: None,
            listed: Vec::new(),
        };
        let wgpu = Wgpu { driver: *self, run: Some(RefCell::new(run)) };
        let result = wgpu.launch(work);
        wgpu.run.map(RefCell::into_inner).into_iter().for_each(|run| (*pass, *recorded) = (run.pass, run.recorded));
        result
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Context { adapter, has_subgroups, has_f16, .. }, with) =
            (self.context, |is_on: &bool, name| if *is_on { name } else { "" });
        write!(
            f,
            "wgpu ({}, {}{}{})",
            adapter.name,
            adapter.backend,
            with(has_subgroups, ", subgroups"),
            with(has_f16, ", f16")
        )
    }
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.driver.fmt(f)
    }
}
