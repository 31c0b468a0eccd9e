//! Gives each buffer of a schedule its address, which makes the plan.

use slotgrad_kernels::copy::Transfer;

use super::arena::{self, ALIGNMENT, Block};
use super::schedule::{self, Lifetime, Schedule, Tensor, Use};
use super::{
    Completion, Footprint, Optimization, PlacedBuffer, PlacedLookup, PlacedOutput, PlacedTensor, Plan, Program, Task,
    Work, space,
};
use crate::Result;
use crate::graph::Literal;
use crate::task::Bags;
use crate::task::frame::{Access, Operand, Operands, Part, Region};

/// A lower bound on the total size of the arenas, on all `devices`, that can hold the schedule's buffers.
pub(super) fn lower_bound(schedule: &Schedule, devices: usize) -> usize {
    let lifetimes = schedule.lifetimes();
    (0..devices).map(|device| arena::lower_bound(&blocks(schedule, &lifetimes, device, false).1)).sum()
}

/// The buffers of a device's arena, or else its `folded` ones, and their blocks. A buffer that a folded task writes and
/// a step reads must outlast the step, so it cannot be in the arena.
fn blocks(
    schedule: &Schedule,
    lifetimes: &[Option<Lifetime>],
    device: usize,
    folded: bool,
) -> (Vec<usize>, Vec<Block>) {
    let live = lifetimes.iter().zip(&schedule.buffers).enumerate().filter_map(|(index, (lifetime, buffer))| {
        let Lifetime { first, last } = lifetime.filter(|_| buffer.external.is_none() && buffer.device == device)?;
        let block = Block { bytes: buffer.bytes.next_multiple_of(ALIGNMENT), first, last };
        (folded == (first < schedule.forward && last >= schedule.forward)).then_some((index, block))
    });
    live.unzip()
}

/// Assigns the addresses. The plan's `nodes` are left empty, for `Plan::with_nodes` to fill in.
pub(super) fn place(program: &Program<'_>, schedule: Schedule) -> Result<Plan> {
    let (goal, devices) = (program.goal, program.processors.len());
    let mut addresses = Vec::from_iter(
        schedule.buffers.iter().map(|buffer| (buffer.external.unwrap_or(space::arena(buffer.device)), 0)),
    );
    let (lifetimes, mut footprints, mut placed) = (schedule.lifetimes(), Vec::new(), Vec::new());
    for device in 0..devices {
        let (buffers, blocks) = self::blocks(&schedule, &lifetimes, device, true);
        let (offsets, folded) = arena::stack(&blocks);
        buffers.iter().zip(offsets).for_each(|(&buffer, offset)| addresses[buffer] = (space::folded(device), offset));
        let (buffers, blocks) = self::blocks(&schedule, &lifetimes, device, false);
        let lower_bound = arena::lower_bound(&blocks);
        let (offsets, arena) = match goal.allows(Optimization::Liveness) {
            true => arena::pack(&blocks, lower_bound, goal.ample_bytes),
            false => arena::stack(&blocks),
        };
        placed.reserve_exact(buffers.len());
        for ((buffer, Block { bytes, first, last }), offset) in buffers.into_iter().zip(blocks).zip(offsets) {
            let schedule::Buffer { purpose, owner, .. } = schedule.buffers[buffer];
            addresses[buffer].1 = offset;
            placed.push(PlacedBuffer { owner, purpose, device, offset, bytes, first, last });
        }
        footprints.push(Footprint { arena, folded, lower_bound });
    }

    let region = |tensor: &Tensor| {
        let ((space, base), element) = (addresses[tensor.buffer], tensor.element);
        Region { space, start: base + element.bytes_of(tensor.offset), len: element.bytes_of(tensor.layout.span()) }
    };
    let pairs = schedule.outputs[program.outputs.len()..].as_chunks().0;
    let lookups = Vec::from_iter(program.lookups.iter().zip(pairs).map(|(lookup, [ids, gradient])| PlacedLookup {
        source: lookup.source,
        bag_len: ids.layout.sizes.last().filter(|_| lookup.bags != Bags::Single).map_or(1, |&len| len),
        is_mean: lookup.bags == Bags::Mean,
        ids: region(ids),
        gradient: region(gradient),
    }));
    let outputs = goal.outputs.iter().chain(&program.spare_outputs).zip(&schedule.outputs);
    let outputs = outputs.map(|(&value, tensor)| PlacedOutput {
        value,
        element: tensor.element,
        region: region(tensor),
        sizes: tensor.layout.sizes.clone(),
    });
    let mut completions = Vec::from_iter(schedule.transient_gradients.iter().map(|(source, _, gradient)| {
        let end = lifetimes[gradient.buffer].map_or(schedule.tasks.len(), |lifetime| lifetime.last + 1);
        Completion { end, source: *source, region: region(gradient) }
    }));
    completions.sort_by_key(|completion| completion.end);
    let (forward, backward, count) = (schedule.forward, schedule.backward, schedule.tasks.len());
    let (outputs, tensors) = (outputs.collect(), inspected(&schedule, region));
    let mut tasks = Vec::with_capacity(count);
    for each in schedule.tasks {
        tasks.push(task(each, region)?);
    }
    Ok(Plan {
        tasks,
        kernels: schedule.kernels,
        nodes: Vec::new(),
        constants: Literal::new(&schedule.constants),
        modes: Vec::new(),
        folded: 0..forward,
        forward: forward..backward,
        backward: backward..count,
        outputs,
        lookups,
        kept: schedule.kept,
        completions,
        counts: program.types.iter().map(|tensor| tensor.count()).collect(),
        footprints,
        buffers: placed,
        tensors,
        init_times: schedule.init_times,
        times: Vec::new(),
        launches: Vec::new(),
        infinities: Default::default(),
        untried: Vec::new(),
        resident: None,
    })
}

fn inspected(schedule: &Schedule, region: impl Fn(&Tensor) -> Region) -> Vec<[Option<PlacedTensor>; 2]> {
    if schedule.inspected.is_empty() {
        return Vec::new();
    }
    let mut whole_at = vec![0; schedule.buffers.len()];
    for (time, task) in schedule.tasks.iter().enumerate() {
        task.uses().filter(|used| used.access != Access::Read).for_each(|used| whole_at[used.tensor.buffer] = time + 1);
    }
    let placed = |tensor: &Option<Tensor>| {
        let tensor @ Tensor { buffer, element, layout, .. } = tensor.as_ref()?;
        let (element, layout) = (*element, layout.clone());
        Some(PlacedTensor { region: region(tensor), element, layout, whole_at: whole_at[*buffer] })
    };
    schedule.inspected.iter().map(|pair| pair.each_ref().map(placed)).collect()
}

fn task(task: schedule::Task, region: impl Fn(&Tensor) -> Region) -> Result<Task> {
    let work = match task.work {
        schedule::Work::Kernel(kernel, pass) => Work::Kernel(kernel, pass),
        schedule::Work::Zero => Work::Zero,
        schedule::Work::Nothing => Work::Nothing,
        schedule::Work::Copy => {
            let [from, to] = [0, 1].map(|side| &task.uses().nth(side).expect("a copy has two sides").tensor);
            let (source, destination) = (&from.layout.strides[..], &to.layout.strides[..]);
            let transfer =
                Transfer::new(&from.layout.sizes, (from.element.into(), source), (to.element.into(), destination));
            Work::Copy(Box::new(transfer))
        }
    };
    let part = |used: Use| Part::new(region(&used.tensor), used.access, used.tensor.element, used.tensor.layout);
    let operand = |schedule::Operand { slot, element, sizes, value, gradient }| Operand {
        slot,
        element,
        sizes,
        value: value.map(part),
        gradient: gradient.map(part),
    };
    let operands = Operands::new(task.operands.into_iter().map(operand).collect())?;
    Ok(Task { node: task.node, device: task.device, work, operands })
}
