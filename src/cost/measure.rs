//! Times one task of a plan by itself, on made-up data.

use std::fmt::Write;
use std::time::{Duration, Instant};

use slotgrad_kernels::random::Stream;

use crate::device::{self, Buffer, RunContext, Watch};
use crate::plan::{Plan, Task, Work, space};
use crate::task::erased::Pass;
use crate::task::frame::{Memory, Operand, Operands, Part, Region, SpaceTable};
use crate::{Device, ElementType, Result, bf16, f16};

/// A task runs for at least this long and this often, and at most that often.
const LEAST_TIME: Duration = Duration::from_millis(20);
const LEAST_ROUNDS: usize = 5;
const MOST_ROUNDS: usize = 50;
/// The bytes that each thread writes before each round. In a step other tasks run in between, so a task does not find
/// its tensors in the nearest caches.
const BETWEEN_TASKS: usize = 1 << 20;

/// All that the task's time depends on, but for its device. `None` if its attributes cannot be serialised.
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
    let mut alone = Alone::new(plan, task, device.unlimited())?;
    if let Work::Kernel(kernel, Pass::Backward) = plan.tasks[task].work {
        // A backward may rely on what its forward has stashed and saved.
        let is_forward = |other: &Task| matches!(other.work, Work::Kernel(own, Pass::Forward) if own == kernel);
        if let Some(forward) = plan.tasks.iter().position(is_forward) {
            let mut before = Alone::new(plan, forward, alone.device.clone())?;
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
    // A step is a sum of tasks, and a sum of medians would fall short of it. The slowest round may have been interrupted.
    times.sort_unstable();
    times.pop();
    Ok(times.iter().sum::<Duration>() / times.len() as u32)
}

/// A task with memory of its own.
struct Alone {
    task: usize,
    device: Device,
    operands: Operands,
    buffer: Buffer,
    table: SpaceTable,
}

impl Alone {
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
        })?;
        Ok(Self { task, device, operands, buffer, table: SpaceTable::default() })
    }

    /// Copies each value that `other`, a task of the same node, has in the same place.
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
