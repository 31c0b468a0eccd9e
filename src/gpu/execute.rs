//! Starts a plan's tasks, after uploading what they read of the host's memory.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use slotgrad_kernels::random::Stream;

use super::{Backend, Driver, Gpu, Pass, STREAM_BYTES, Start, made_up_address};
use crate::device::accelerator::RemoteMemory;
use crate::device::execute::TaskRunner;
use crate::device::{RunContext, Watch, nan};
use crate::error::lock;
use crate::plan::{Plan, Work};
use crate::task::frame::{Access, Memory, SpaceTable};
use crate::task::signature::Argument;
use crate::task::span::{Remote, Span, SpanMut};
use crate::{Error, Result};

/// The size of the values that kernels are given at run time: the random stream, and the count of steps.
const MOMENT_BYTES: usize = STREAM_BYTES + size_of::<u64>();
/// Uploads up to this size are compared with the one before, and left out if nothing has changed.
const COMPARED: usize = 1 << 10;

/// What a plan keeps on the GPU.
#[derive(Default)]
struct Resident<R> {
    /// The key is the range of tasks, whether they accumulate gradients, and whether they are watched.
    recordings: HashMap<(Range<usize>, bool, bool), Recording<R>>,
    mirrors: Mirrors,
    table: SpaceTable,
}

/// The copies on the GPU of the plan's spaces that lie in the host's memory.
#[derive(Default)]
struct Mirrors {
    constants: HashMap<usize, Box<dyn RemoteMemory>>,
    /// The latest copy of each space. Unless it is a constant, it lies in the `block` of the recording that uses it
    /// first.
    latest: HashMap<usize, Remote>,
}

/// What is kept from one run to the next of a range of consecutive tasks: their uploads and their recorded launches.
#[derive(Default)]
struct Recording<R> {
    spaces: Vec<Use>,
    takes_moment: bool,
    /// The memory that uploads go to. It has the run-time values, and after them the host's spaces that no earlier task
    /// uses.
    block: Option<Box<dyn RemoteMemory>>,
    sent: Vec<u8>,
    pass: Pass,
    launches: R,
}

/// One task's use of a space.
struct Use {
    space: usize,
    is_first: bool,
    is_written: bool,
}

impl<R: Default> Recording<R> {
    fn new(plan: &Plan, tasks: &Range<usize>) -> Self {
        let parts = |tasks: Range<usize>| plan.tasks[tasks].iter().flat_map(|task| task.operands.parts());
        let used = |tasks| parts(tasks).filter(|part| part.region.len > 0);
        let earlier =
            HashSet::from_iter(used(plan.forward.start.min(tasks.start)..tasks.start).map(|part| part.region.space));
        let mut written = std::collections::BTreeMap::<usize, bool>::new();
        used(tasks.clone())
            .for_each(|part| *written.entry(part.region.space).or_default() |= part.access != Access::Read);
        let spaces = written.into_iter().map(|(space, is_written)| Use {
            space,
            is_first: !earlier.contains(&space),
            is_written,
        });
        let kernels = plan.tasks[tasks.clone()].iter().filter(|task| matches!(task.work, Work::Kernel(..)));
        let mut signatures = kernels.filter_map(|task| Some(plan.nodes[task.node?].signature()));
        let takes_moment = signatures.any(|own| own.takes(Argument::Random) || own.takes(Argument::StepCount));
        Self { spaces: spaces.collect(), takes_moment, ..Self::default() }
    }

    /// Uploads what is new of the host's spaces and of the run-time values.
    fn stage(
        &mut self,
        driver: &impl Driver,
        mirrors: &mut Mirrors,
        memory: &Memory<'_>,
        context: RunContext,
    ) -> Result<()> {
        let mut values = [0; MOMENT_BYTES];
        values[..STREAM_BYTES].copy_from_slice(bytemuck::cast_slice(&context.stream.words()));
        values[STREAM_BYTES..].copy_from_slice(&context.step.to_ne_bytes());
        let (mut pieces, mut len) = (Vec::new(), 0usize);
        let mut place = |space: Option<usize>, bytes| {
            let start = len.next_multiple_of(if <[u8]>::len(bytes) < 256 { 16 } else { 256 });
            len = start + bytes.len();
            pieces.push((space, start, bytes));
        };
        if self.takes_moment {
            place(None, &values);
        }
        for &Use { space, is_first, .. } in &self.spaces {
            match memory.span(memory.whole(space)) {
                Span::Constant(bytes) if !mirrors.constants.contains_key(&space) => {
                    let mut copy = driver.own_memory(bytes.len())?;
                    copy.upload(bytes)?;
                    mirrors.latest.insert(space, copy.remote());
                    mirrors.constants.insert(space, copy);
                }
                Span::Host(bytes) if is_first || !mirrors.latest.contains_key(&space) => place(Some(space), bytes),
                _ => {}
            }
        }
        if pieces.is_empty() {
            return Ok(());
        }
        if self.block.as_ref().is_none_or(|block| block.remote().len != len) {
            // The old block may hold what later tasks still refer to, but they run only after these have.
            (self.block, self.sent) = (Some(driver.own_memory(len)?), Vec::new());
        }
        let block = self.block.as_mut().expect("it has just been made");
        for &(space, start, bytes) in &pieces {
            mirrors.latest.extend(space.map(|space| (space, block.remote().part(start..start + bytes.len()))));
        }
        let is_written = |own: &Use| own.is_written && pieces.iter().any(|(space, ..)| *space == Some(own.space));
        let mut content = Vec::new();
        if len <= COMPARED && !self.spaces.iter().any(is_written) {
            content.resize(len, 0);
            pieces.iter().for_each(|&(_, start, bytes)| content[start..][..bytes.len()].copy_from_slice(bytes));
        }
        if content.is_empty() || content != std::mem::take(&mut self.sent) {
            driver.send(&mut **block, &Vec::from_iter(pieces.iter().map(|&(_, start, bytes)| (start, bytes))))?;
        }
        self.sent = content;
        Ok(())
    }
}

pub(super) fn run<D: Driver>(
    backend: &Backend<D>,
    plan: &mut Plan,
    tasks: Range<usize>,
    memory: &mut Memory<'_>,
    context: RunContext,
) -> Result<()> {
    let mut resident =
        plan.resident.take().and_then(|own| own.downcast::<Resident<D::Recorded>>().ok()).unwrap_or_default();
    let result = resident.run(backend, plan, tasks, memory, context);
    plan.resident = Some(resident);
    result
}

impl<R: Default> Resident<R> {
    fn run(
        &mut self,
        backend: &Backend<impl Driver<Recorded = R>>,
        plan: &mut Plan,
        tasks: Range<usize>,
        memory: &mut Memory<'_>,
        context: RunContext,
    ) -> Result<()> {
        let is_watched = matches!(context.watch, Watch::Nan | Watch::Time);
        let key = (tasks.clone(), context.accumulate, is_watched);
        let recording = self.recordings.entry(key).or_insert_with(|| Recording::new(plan, &tasks));
        recording.stage(&backend.driver, &mut self.mirrors, memory, context)?;

        let Recording { spaces, block, pass, launches, .. } = recording;
        (pass.values, pass.record) = (block.as_ref().map_or(0, |block| block.remote().address), backend.record()?);
        let (mut remote, mut addresses) = (Memory::new(&mut self.table), Vec::with_capacity(spaces.len() + 5));
        for &mut Use { space, is_written, .. } in &mut *spaces {
            let whole = memory.whole(space);
            let place = if let Span::Remote(own) = memory.span(whole) { own } else { self.mirrors.latest[&space] };
            addresses.push(place.address);
            if is_written {
                // This checks the right to write.
                memory.span_mut(whole);
                remote.lend_mut(space, SpanMut::Remote(place));
            } else {
                remote.lend(space, Span::Remote(place));
            }
        }
        addresses.extend([pass.values, pass.record]);
        let how = if is_watched { Start::Watched } else { Start::Repeated(addresses) };
        let started =
            backend.driver.start(how, launches, pass, |gpu| start_tasks(gpu, plan, tasks, &mut remote, context));

        let mut ledger = lock(&backend.ledger);
        ledger.is_unsure |= !pass.sites.is_empty();
        if !context.is_deferred {
            for (&(task, _), site) in &pass.sites {
                *lock(&site.node) = plan.tasks[task].node.map(|node| plan.nodes[node].clone());
            }
        }
        if !context.is_deferred || started.is_err() {
            // A fault on the GPU is reported first, since any error that the host has found belongs to a later task.
            ledger.check().or_else(|error| ledger.forget().and(Err(error)))?;
        }
        started?;
        for own in spaces.iter().filter(|own| own.is_written) {
            if let Some(bytes) = memory.span_mut(memory.whole(own.space)).host() {
                backend.driver.download(self.mirrors.latest[&own.space], bytes)?;
            }
        }
        Ok(())
    }
}

fn start_tasks<G: Gpu>(
    gpu: &G,
    plan: &mut Plan,
    tasks: Range<usize>,
    memory: &mut Memory<'_>,
    context: RunContext,
) -> Result<()> {
    let mark = || (context.watch == Watch::Time).then(|| gpu.mark()).transpose();
    let mut marks = Vec::from_iter(mark()?);
    for index in tasks.clone() {
        start_task(gpu, plan, index, memory, context)?;
        marks.extend(mark()?);
    }
    for (task, pair) in tasks.zip(marks.windows(2)) {
        plan.times[task] = G::elapsed(&pair[0], &pair[1])?;
    }
    gpu.flush()
}

fn start_task(
    gpu: &impl Gpu,
    plan: &mut Plan,
    index: usize,
    memory: &mut Memory<'_>,
    context: RunContext,
) -> Result<()> {
    let node = plan.tasks[index].node.map(|node| plan.nodes[node].clone());
    gpu.pass()?.task = (index, node.clone());
    let run = |plan: &mut Plan, memory: &mut Memory<'_>| {
        TaskRunner::new(gpu, plan, index, context).run_as_planned(memory, context.accumulate)?;
        gpu.pass()?.failure.take().map_or(Ok(()), Err)
    };
    let started = Error::catching(|| match context.watch {
        Watch::Nan => nan::watch(gpu, plan, index, memory, context.accumulate, run),
        _ => run(plan, memory),
    });
    started.map_err(|error| node.iter().fold(error, |error, node| node.blame(error)))
}

/// Fills in the plan's `launches`. Its tasks run as they always do, but on made-up addresses, and each launch is only noted.
pub(super) fn list(driver: &impl Driver, plan: &mut Plan) -> Result<()> {
    let (mut table, mut all) = (SpaceTable::default(), vec![Vec::new(); plan.tasks.len()]);
    let mut memory = Memory::new(&mut table);
    for space in
        BTreeSet::from_iter(plan.tasks.iter().flat_map(|task| task.operands.parts()).map(|part| part.region.space))
    {
        memory.lend_mut(space, SpanMut::Remote(Remote { address: made_up_address(space), len: usize::MAX >> 24 }));
    }
    let context =
        RunContext { step: 0, stream: Stream::new(0), accumulate: false, watch: Watch::Nothing, is_deferred: true };
    driver.start(Start::Listed, &mut Default::default(), &mut Pass::default(), |gpu| {
        for (index, launches) in all.iter_mut().enumerate().skip(plan.forward.start) {
            start_task(gpu, plan, index, &mut memory, context)?;
            if index + 1 == plan.tasks.len() {
                gpu.flush()?;
            }
            *launches = gpu.take_launches(&plan.tasks[index], plan.flops(&plan.tasks[index]))?;
        }
        Ok(())
    })?;
    plan.launches = all;
    Ok(())
}
