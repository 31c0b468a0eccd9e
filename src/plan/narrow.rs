//! Chooses the values that are stored as `bf16`, with their gradients.
//!
//! They are the large activations that pass between [total](crate::task::Rules::is_total) operators. What a logarithm, a division
//! or a loss reads stays `f32`, and so do sums, probabilities, outputs and all that no weight has a part in, such as angles.

use crate::graph::{SourceKind, ValueId};
use crate::task::erased::NarrowStorage;
use crate::task::signature::Flag;
use crate::task::{ElementType, Role};
use crate::transform::nodes::Backward;
use crate::transform::{Optimization, Program};

/// A smaller tensor saves less than its conversions cost.
const FEWEST_ELEMENTS: usize = 1 << 14;

pub(super) fn choose(program: &Program<'_>) -> Vec<bool> {
    let (goal, count, forward) = (program.goal, program.types.len(), &program.nodes[..program.backward]);
    let narrows = program.processors.iter().all(|processor| processor.narrow_storage() != NarrowStorage::None);
    // Nothing is narrowed if the model computes gradients in forward, since those are ordinary values.
    if !narrows || !goal.allows(Optimization::NarrowStorage) || forward.iter().any(|node| Backward::of(node).is_some())
    {
        return vec![false; count];
    }
    let is_weight = |value| {
        program.source_of(value).is_some_and(|own| matches!(goal.graph.sources[own].kind, SourceKind::Weight(_)))
    };
    let is_wide = |value: ValueId| program.types[value].element() == ElementType::F32;
    // A view shares the storage of its base, the value that it is a view of, so both get the same type.
    let (mut bases, mut is_learned) = (Vec::from_iter(0..count), Vec::from_iter((0..count).map(is_weight)));
    let mut narrow = vec![false; count];
    for node in forward {
        let (operator, follows) = (&node.operator.0, node.reads().any(|value| is_learned[value]));
        node.outputs().for_each(|value| is_learned[value] = follows && program.is_float(value));
        if let Some(input) = node.reads().next().filter(|_| operator.is_view() && node.outputs().all(is_wide)) {
            node.outputs().for_each(|value| bases[value] = bases[input]);
            continue;
        }
        for (slot, value) in node.bindings() {
            let is_exact = !operator.is_total()
                || [Flag::Logits, Flag::Probabilities, Flag::Target].iter().any(|flag| slot.has(flag));
            if slot.role() == Role::Output {
                // Judge by the largest size, so that a smaller batch never needs more memory than the largest one.
                let is_large = goal.graph.values[program.namesake(value)].largest.count() >= FEWEST_ELEMENTS;
                narrow[value] = follows && is_wide(value) && is_large && !is_exact && operator.reduction().is_none();
            } else if is_exact && slot.role().is_read() {
                narrow[bases[value]] = false;
            }
        }
    }
    program.outputs.iter().chain(&program.seeds).for_each(|&value| narrow[bases[value]] = false);
    bases.into_iter().map(|base| narrow[base]).collect()
}
