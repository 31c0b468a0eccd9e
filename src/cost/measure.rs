//! Times one task of a plan by itself, on made-up data.

use std::fmt::Write;
use std::ops::Range;
use std::time::{Duration, Instant};

use slotgrad_kernels::random::Stream;

use crate::device::{self, Buffer, RunContext, Watch};
use crate::engine::Rows;
use crate::inspect::median;
use crate::optim::rows::RowUpdate;
use crate::plan::{PlacedLookup, Plan, Task, Work, space};
use crate::task::erased::Pass;
use crate::task::frame::{Memory, Operand, Operands, Part, Region, SpaceTable};
use crate::{Device, ElementType, Result, bf16, f16};

/// A task is timed at least `LEAST_ROUNDS` times, and then until `LEAST_TIME` has passed or `MOST_ROUNDS` are done.
const LEAST_TIME: Duration = Duration::from_millis(20);
const LEAST_ROUNDS: usize = 5;
const MOST_ROUNDS: usize = 50;
/// The bytes that each thread writes before each round. In a step other tasks run in between, so a task does not find
/// its tensors in the nearest caches.
const BETWEEN_TASKS: usize = 1 << 20;

/// The key under which a task's measurement is cached. It describes all that the time depends on, except the device.
/// `None` if the operator's attributes cannot be serialised.
pub(super) fn key(plan: &Plan, task: usize) -> Option<String> {
    let Task { node, work, operands, .. } = &plan.tasks[task];
    let mut key = match (work, node) {
        (Work::Kernel(_, pass), Some(node)) => {
            let (operator, signature) = (&plan.nodes[*node].operator, plan.nodes[*node].signature());
            let attributes = serde_json::to_string(&operator.0.attributes().ok()?).ok()?;
            format!("{} v{} {attributes} {pass:?} in {:?}", signature.name(), signature.version(), plan.modes[*node])
        }
        (Work::Copy(_), _) => "copy".to_owned(),
        _ => "zero".to_owned(),
    };
    for Operand { slot, element, sizes, value, gradient } in operands.list() {
        write!(key, "; {slot}: {element} {sizes:?}").ok()?;
        for (part, name) in [(value, "value"), (gradient, "grad")] {
            part.iter().try_for_each(|part| write!(key, " {name} {:?} {:?}", part.access, part.layout.strides)).ok()?;
        }
    }
    Some(key)
}

/// The mean time of a task on `device`, in memory that does not count toward the device's limit.
pub(super) fn task(plan: &mut Plan, task: usize, device: &Device) -> Result<Duration> {
    let mut alone = IsolatedTask::new(plan, task, device.unlimited())?;
    if let Work::Kernel(kernel, Pass::Backward) = plan.tasks[task].work {
        // A backward may rely on what its forward has stashed and saved.
        let is_forward = |other: &Task| matches!(other.work, Work::Kernel(own, Pass::Forward) if own == kernel);
        if let Some(forward) = plan.tasks.iter().position(is_forward) {
            let mut before = IsolatedTask::new(plan, forward, alone.device.clone())?;
            before.run(plan)?;
            alone.take_values(&before)?;
        }
    }
    alone.run(plan)?;
    let (mut times, mut others, started) = (Vec::new(), vec![0u8; device.threads() * BETWEEN_TASKS], Instant::now());
    while times.len() < LEAST_ROUNDS || (times.len() < MOST_ROUNDS && started.elapsed() < LEAST_TIME) {
        device.host().parallel_chunks(&mut others, BETWEEN_TASKS, |_, bytes| bytes.fill(times.len() as u8));
        times.push(alone.run(plan)?);
    }
    // The result is a mean, because a step is a sum of tasks, and a sum of medians would fall short of it. The slowest
    // round is left out, since it may have been interrupted.
    times.sort_unstable();
    times.pop();
    Ok(times.iter().sum::<Duration>() / times.len() as u32)
}

/// A task with memory of its own.
struct IsolatedTask {
    task: usize,
    device: Device,
    operands: Operands,
    buffer: Buffer,
    table: SpaceTable,
}

impl IsolatedTask {
    fn new(plan: &Plan, task: usize, device: Device) -> Result<Self> {
        let mut end = 0usize;
        let mut moved = |part: &Part| {
            // An odd number of cache lines between tensors keeps them from meeting in the same sets of the caches.
            let start = end.next_multiple_of(128) + 64;
            end = start + part.region.len;
            Part::new(
                Region { space: space::arena(0), start, len: part.region.len },
                part.access,
                part.element,
                part.layout.clone(),
            )
        };
        let operands =
            plan.tasks[task].operands.list().iter().map(|Operand { slot, element, sizes, value, gradient }| {
                let (value, gradient) = (value.as_ref().map(&mut moved), gradient.as_ref().map(&mut moved));
                Operand { slot: *slot, element: *element, sizes: sizes.clone(), value, gradient }
            });
        let operands = Operands::new(operands.collect())?;
        let mut buffer = device.allocate(end, "measuring a task")?;
        buffer.edit(|bytes| {
            operands.parts().for_each(|part| fill(&mut bytes[part.region.start..][..part.region.len], part.element));
            if let Some((ids, rows)) = row_numbers(plan, task, operands.list()) {
                let ids = &mut bytes[ids.region.start..][..ids.region.len];
                bytemuck::cast_slice_mut(ids).iter_mut().zip(scattered(rows)).for_each(|(id, row)| *id = row);
            }
        })?;
        Ok(Self { task, device, operands, buffer, table: SpaceTable::default() })
    }

    /// Copies the values of the operands that `other`, a task of the same node, has in the same slots.
    fn take_values(&mut self, other: &Self) -> Result<()> {
        for own in self.operands.list().chunk_by(|first, second| first.slot == second.slot) {
            let theirs = other.operands.list().iter().filter(|operand| operand.slot == own[0].slot);
            for (to, from) in
                own.iter().zip(theirs).filter_map(|(own, theirs)| own.value.as_ref().zip(theirs.value.as_ref()))
            {
                let len = to.region.len.min(from.region.len);
                let values = other.buffer.read(from.region.start..from.region.start + len)?;
                self.buffer.edit(|bytes| bytes[to.region.start..][..len].copy_from_slice(values))?;
            }
        }
        Ok(())
    }

    fn run(&mut self, plan: &mut Plan) -> Result<Duration> {
        let (task, mut device) = (self.task, 0);
        let mut exchange = |plan: &mut Plan| {
            std::mem::swap(&mut plan.tasks[task].operands, &mut self.operands);
            std::mem::swap(&mut plan.tasks[task].device, &mut device);
        };
        let mut memory = Memory::new(&mut self.table);
        memory.lend_mut(space::arena(0), &mut self.buffer);
        let context =
            RunContext { step: 0, stream: Stream::new(0), accumulate: false, watch: Watch::Time, is_deferred: false };
        exchange(plan);
        let result = device::run(std::slice::from_ref(&self.device), plan, task..task + 1, &mut memory, context);
        exchange(plan);
        result.map(|()| plan.times[task])
    }
}

/// If the task looks up or updates rows of a table: the `i64` operand that chooses the rows, and the range of numbers
/// that are valid in it.
fn row_numbers<'a>(plan: &Plan, task: usize, operands: &'a [Operand]) -> Option<(&'a Part, Range<usize>)> {
    let Task { node: Some(node), work: Work::Kernel(..), .. } = plan.tasks[task] else { return None };
    let operator = &plan.nodes[node].operator;
    let (table, first) = operator.0.looks_up().map(|_| (1, 0)).or(operator.downcast::<RowUpdate>().map(|_| (0, 1)))?;
    let rows = *operands.iter().find(|operand| operand.slot == table)?.sizes.first()?;
    let ids = operands.iter().filter(|operand| operand.element == ElementType::I64 && !operand.sizes.is_empty());
    Some((ids.filter_map(|operand| operand.value.as_ref()).next()?, first..first + rows))
}

/// The numbers of `range` in a scattered order, like real token ids. No number repeats before all have appeared.
fn scattered(range: Range<usize>) -> impl Iterator<Item = i64> {
    const PRIME: u128 = 2_654_435_761;
    (0..).map_while(move |index| {
        (index * PRIME).checked_rem(range.len() as u128).map(|own| range.start as i64 + own as i64)
    })
}

/// Measures how long the host takes to add the results of these `lookups` in backward to a gradient that is kept by
/// `rows`.
pub(super) fn lookups(rows: &Rows, table_rows: usize, lookups: &[&PlacedLookup], device: &Device) -> Duration {
    let (mut rows, engine, mut numbers) = (rows.clone(), &device.host().engine, scattered(0..table_rows));
    let given = Vec::from_iter(lookups.iter().map(|&lookup| {
        let ids = Vec::from_iter(numbers.by_ref().take(lookup.ids.len / size_of::<i64>()));
        (lookup, ids, vec![0.5f32; lookup.gradient.len / size_of::<f32>()])
    }));
    let mut buffer = vec![0u64; rows.bytes().div_ceil(size_of::<u64>())];
    let once = |_| {
        let started = Instant::now();
        buffer.fill(0);
        rows.clear();
        for (lookup, ids, gradient) in &given {
            rows.place(ids);
            engine.enter(|| rows.add(engine, lookup, (ids, gradient), bytemuck::cast_slice_mut(&mut buffer)));
        }
        started.elapsed()
    };
    median((0..LEAST_ROUNDS).map(once).collect())
}

/// Values that every operator accepts: floats well inside `(0, 1)`, the index 0, and `true`.
fn fill(bytes: &mut [u8], element: ElementType) {
    fn each<T: bytemuck::Pod>(bytes: &mut [u8], convert: fn(f32) -> T) {
        let spread = |index: u32| 0.05 + 0.9 * (index.wrapping_mul(0x9e37_79b9) >> 8) as f32 / (1 << 24) as f32;
        bytemuck::cast_slice_mut(bytes)
            .iter_mut()
            .enumerate()
            .for_each(|(index, value)| *value = convert(spread(index as u32)));
    }
    match element {
        ElementType::F32 => each(bytes, |value| value),
        ElementType::Bf16 => each(bytes, bf16::from_f32),
        ElementType::F16 => each(bytes, f16::from_f32),
        ElementType::Bool => bytes.fill(1),
        ElementType::I64 | ElementType::I32 | ElementType::U8 | ElementType::Blocks(_) => bytes.fill(0),
    }
}
