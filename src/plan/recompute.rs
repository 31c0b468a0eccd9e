//! Decides which values backward computes again, so that forward need not keep them. Running a forward node again
//! during backward is called a *replay*.

use crate::graph::{Node, SourceKind, ValueId};
use crate::task::{Role, Slot};
use crate::transform::{Optimization, Program, Settled};

/// A cheap value smaller than this is kept: it would save little, and fits in a core's cache.
const SMALLEST_CHEAP_BYTES: usize = 256 << 10;

pub(super) struct Recomputation {
    /// For each node, the recomputed block that it belongs to, if any. Only a block's inputs are kept for backward.
    blocks: Vec<Option<usize>>,
    /// For each node, whether it is cheap enough to replay for the backward of the nodes that read its outputs. Its own
    /// backward needs no replay.
    cheap: Vec<bool>,
    producers: Vec<Option<usize>>,
    /// For each node, the [unit](crate::graph::Marks::unit) that its replays serve.
    units: Vec<Option<usize>>,
}

impl Recomputation {
    /// The blocks that the user marked. A plan that is inspected keeps every value anyway.
    pub fn marked(program: &Program<'_>) -> Self {
        Self::new(
            program,
            program.nodes.iter().map(|node| node.marks.block.filter(|_| !program.goal.is_inspected)).collect(),
        )
    }

    pub fn new(program: &Program<'_>, mut blocks: Vec<Option<usize>>) -> Self {
        let Settled { needs_gradient, producers, constant } = &program.settled;
        let can_replay = |position: usize| {
            let node = &program.nodes[position];
            position < program.backward && !constant[position] && !node.is_gradient() && !node.marks.is_collective
        };
        for (position, block) in blocks.iter_mut().enumerate() {
            *block = block.filter(|_| can_replay(position) && !program.seeds.is_empty());
        }
        let mut read_in_backward = vec![false; program.types.len()];
        let forward = &program.nodes[..program.backward];
        for node in forward.iter().rev() {
            let has_backward = node.outputs().any(|value| needs_gradient[value]);
            let is_read_through = node.operator.0.is_view() && node.outputs().any(|value| read_in_backward[value]);
            for (slot, value) in node.bindings().filter(|(slot, _)| slot.role().is_read()) {
                read_in_backward[value] |= is_read_through || (has_backward && node.keeps(slot, needs_gradient));
            }
        }
        let is_worth_it = program.goal.budget.is_some() || program.processors.iter().all(|own| own.recomputes_freely());
        let mut cheap = vec![false; program.nodes.len()];
        for (position, node) in forward.iter().enumerate().filter(|(position, _)| blocks[*position].is_none()) {
            cheap[position] = if node.marks.is_collective {
                node.marks.gathers_again
            } else if node.operator.0.is_view() {
                node.reads().take(1).any(|value| producers[value].is_some_and(|producer| cheap[producer]))
                    || (program.goal.allows(Optimization::CheapRecomputation) && converts_a_weight(program, node))
            } else {
                program.goal.allows(Optimization::CheapRecomputation)
                    && is_worth_it
                    && node.outputs().any(|value| read_in_backward[value] && !program.outputs.contains(&value))
                    && costs_no_memory(program, node, needs_gradient)
            };
        }
        let units = program.nodes.iter().map(|node| node.marks.unit).collect();
        Self { blocks, cheap, producers: producers.clone(), units }
    }

    pub fn is_in_block(&self, node: usize) -> bool {
        self.blocks[node].is_some()
    }

    pub fn may_replay(&self, node: usize) -> bool {
        self.is_in_block(node) || self.cheap[node]
    }

    /// Whether, in backward, the node `reader` gets `value` from a replay of its producer.
    pub fn is_replayed_for(&self, value: ValueId, reader: usize) -> bool {
        self.producers[value].filter(|&producer| self.units[producer] == self.units[reader]).is_some_and(|producer| {
            self.cheap[producer] || (self.is_in_block(producer) && self.blocks[producer] == self.blocks[reader])
        })
    }
}

/// Whether `node` is cheap, large enough to matter, and can be replayed from what its own backward keeps anyway.
fn costs_no_memory(program: &Program<'_>, node: &Node, needs_gradient: &[bool]) -> bool {
    let is_kept = |(slot, value): (&Slot, ValueId)| match slot.role() {
        Role::Output => !node.keeps(slot, needs_gradient),
        role => !role.is_read() || node.keeps(slot, needs_gradient) || !program.is_computed(value),
    };
    // Judge by the largest size, so that a smaller batch never keeps more than the largest one.
    let is_large =
        |value: ValueId| program.goal.graph.values[program.namesake(value)].largest.bytes() >= SMALLEST_CHEAP_BYTES;
    node.operator.0.is_cheap()
        && node.outputs().any(|value| needs_gradient[value] && is_large(value))
        && node.bindings().all(is_kept)
}

/// Whether `view` casts a weight to another element type. Keeping the result would hold the weight twice.
fn converts_a_weight(program: &Program<'_>, view: &Node) -> bool {
    let Some((input, output)) = view.reads().next().zip(view.outputs().next()) else { return false };
    program
        .source_of(input)
        .is_some_and(|source| matches!(program.goal.graph.sources[source].kind, SourceKind::Weight(_)))
        && program.types[input].element() != program.types[output].element()
}
