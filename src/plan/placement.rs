//! Gives each buffer of a schedule its address, which makes the plan.

use slotgrad_kernels::copy::Transfer;

use super::arena::{self, ALIGNMENT, Block};
use super::program::Program;
use super::schedule::{self, Lifetime, Owner, Schedule, Tensor, Use};
use super::{Completion, Optimization, PlacedBuffer, PlacedOutput, Plan, Purpose, Task, Work, space};
use crate::Result;
use crate::graph::Node;
use crate::task::frame::{Operand, Operands, Part, Region};

/// The least arena that could hold the schedule's buffers.
pub(super) fn lower_bound(schedule: &Schedule) -> usize {
    arena::lower_bound(&blocks(schedule, &schedule.lifetimes(), false).1)
}

/// The buffers of the arena, or else the `folded` ones, and their blocks. A buffer that a folded task writes and a step reads must outlast the step, so it cannot be in the arena.
fn blocks(schedule: &Schedule, lifetimes: &[Option<Lifetime>], folded: bool) -> (Vec<usize>, Vec<Block>) {
    let live = lifetimes.iter().zip(&schedule.buffers).enumerate().filter_map(|(index, (lifetime, buffer))| {
        let Lifetime { first, last } = lifetime.filter(|_| buffer.external.is_none())?;
        let block = Block { bytes: buffer.bytes.next_multiple_of(ALIGNMENT), first, last };
        (folded == (first < schedule.forward && last >= schedule.forward)).then_some((index, block))
    });
    live.unzip()
}

pub(super) fn place(program: &Program<'_>, schedule: Schedule) -> Result<Plan> {
    let goal = program.goal;
    let mut addresses =
        Vec::from_iter(schedule.buffers.iter().map(|buffer| (buffer.external.unwrap_or(space::ARENA), 0)));
    let lifetimes = schedule.lifetimes();
    let (folded_buffers, folded_blocks) = blocks(&schedule, &lifetimes, true);
    let (folded_offsets, folded_bytes) = arena::stack(&folded_blocks);
    folded_buffers.iter().zip(folded_offsets).for_each(|(&buffer, offset)| addresses[buffer] = (space::FOLDED, offset));
    let (buffers, blocks) = blocks(&schedule, &lifetimes, false);
    let (offsets, arena_bytes) =
        if goal.allows(Optimization::Liveness) { arena::pack(&blocks) } else { arena::stack(&blocks) };
    buffers.iter().zip(&offsets).for_each(|(&buffer, &offset)| addresses[buffer].1 = offset);

    let region = |tensor: &Tensor| {
        let ((space, base), bytes) = (addresses[tensor.buffer], tensor.element.bytes());
        Region { space, start: base + tensor.offset * bytes, len: tensor.layout.span() * bytes }
    };
    let outputs = goal.outputs.iter().zip(&schedule.outputs);
    let outputs = outputs.map(|(&value, tensor)| PlacedOutput {
        value,
        region: region(tensor),
        sizes: tensor.layout.sizes.to_vec(),
    });
    let mut completions = Vec::from_iter(schedule.transient_gradients.iter().map(|(source, _, gradient)| {
        let end = lifetimes[gradient.buffer].map_or(schedule.tasks.len(), |lifetime| lifetime.last + 1);
        Completion { end, source: *source, region: region(gradient) }
    }));
    completions.sort_by_key(|completion| completion.end);
    let buffers = buffers.iter().zip(&blocks).zip(offsets).map(|((&buffer, &Block { bytes, first, last }), offset)| {
        let schedule::Buffer { purpose, owner, .. } = schedule.buffers[buffer];
        PlacedBuffer { name: name(program, owner, purpose), purpose, offset, bytes, first, last }
    });
    Ok(Plan {
        outputs: outputs.collect(),
        completions,
        buffers: buffers.collect(),
        nodes: program.nodes.clone(),
        mode: goal.mode,
        folded: 0..schedule.forward,
        forward: schedule.forward..schedule.backward,
        backward: schedule.backward..schedule.tasks.len(),
        counts: program.types.iter().map(|tensor| tensor.count()).collect(),
        arena_bytes,
        folded_bytes,
        lower_bound: arena::lower_bound(&blocks),
        tasks: schedule.tasks.into_iter().map(|each| task(each, region)).collect::<Result<_>>()?,
        kernels: schedule.kernels,
    })
}

fn task(task: schedule::Task, region: impl Fn(&Tensor) -> Region) -> Result<Task> {
    let work = match task.work {
        schedule::Work::Kernel(kernel, pass) => Work::Kernel(kernel, pass),
        schedule::Work::Zero => Work::Zero,
        schedule::Work::Nothing => Work::Nothing,
        schedule::Work::Copy => {
            let [from, to] = [0, 1].map(|side| &task.uses().nth(side).expect("a copy has two sides").tensor);
            let side = |tensor: &'_ Tensor| (tensor.element.into(), tensor.layout.strides.clone());
            let (source, destination) = (side(from), side(to));
            Work::Copy(Transfer::new(&from.layout.sizes, (source.0, &source.1), (destination.0, &destination.1)))
        }
    };
    let part = |used: Use| Part::new(region(&used.tensor), used.access, used.tensor.layout);
    let operand = |schedule::Operand { element, sizes, value, gradient }| Operand {
        element,
        sizes,
        value: value.map(part),
        gradient: gradient.map(part),
    };
    let slots = task.slots.into_iter().map(|operands| operands.into_iter().map(operand).collect());
    Ok(Task { node: task.node, work, operands: Operands::new(slots.collect())? })
}

/// Such as `h0.up/linear.y` or `h0.up/linear.y.grad`.
fn name(program: &Program<'_>, owner: Owner, purpose: Purpose) -> String {
    let graph = program.goal.graph;
    let slot_of = |node: &Node, slot: &str| {
        let separator = if node.origin.scope.is_empty() { "" } else { "/" };
        format!("{}{separator}{}.{slot}", node.origin.scope, node.signature().name())
    };
    let name = match owner {
        Owner::Slot { node, slot } => {
            slot_of(&program.nodes[node], program.nodes[node].signature().slots()[slot].name())
        }
        Owner::Value(value) => match (graph.producer(value), graph.source_of(value)) {
            (Some(node), _) => {
                slot_of(node, node.bindings().find(|(_, own)| *own == value).map_or("", |(slot, _)| slot.name()))
            }
            (_, Some(source)) if !source.name.is_empty() => source.name.clone(),
            _ => "constant".to_owned(),
        },
    };
    if purpose == Purpose::Gradient { name + ".grad" } else { name }
}
