//! Computes equal operators on equal tensors once.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::program::{Program, is_pure};
use crate::graph::structure::Structure;
use crate::graph::{Node, ValueId};
use crate::task::{Role, TensorType, View};

pub(super) fn merge(program: &mut Program<'_>) {
    let mut twins = Vec::from_iter(0..program.types.len());
    let mut sizes = HashMap::default();
    for value in (0..twins.len()).filter(|&value| program.is_sizes(value)) {
        twins[value] = *sizes.entry(&program.types[value]).or_insert(value);
    }
    let mut uses = vec![0usize; twins.len()];
    program.nodes.iter().flat_map(Node::operands).for_each(|value| uses[twins[value]] += 1);
    let (goal, mut seen) = (program.goal, HashMap::<_, SmallVec<[ValueId; 2]>>::default());
    // Whether a value has several readers, or will have once it has absorbed its twins.
    let mut is_common = Vec::from_iter(uses.iter().map(|&uses| uses > 1));
    // A value that a `gradient` node differentiates by is never merged with an equal value (a twin), because its
    // gradient must not count the paths through the twin.
    let targets = HashSet::from_iter(program.gradient_nodes().flat_map(|node| node.slots[2].iter().copied()));
    program.nodes.retain_mut(|node| {
        node.replace(Role::is_bound, |value| twins[value]);
        if node.outputs().any(|value| targets.contains(&value)) {
            return true;
        }
        if let Some((x, y)) = unchanged(node, &program.types) {
            (twins[y], is_common[x]) = (x, is_common[x] || is_common[y]);
            return false;
        }
        let mut structure = Structure::default();
        if !node.operands().all(|value| is_common[value]) || !is_pure(node) || !structure.operator(&node.operator) {
            return true;
        }
        node.outputs().for_each(|value| is_common[value] = true);
        let bound = node.signature().slots().iter().zip(&node.slots).filter(|(slot, _)| slot.role().is_bound());
        bound.for_each(|(_, values)| structure.list(values.iter().copied()));
        match seen.entry((structure, node.marks, goal.device_of(node))) {
            Entry::Vacant(vacant) => {
                vacant.insert(node.outputs().collect());
                true
            }
            Entry::Occupied(first) => {
                node.outputs().zip(first.get()).for_each(|(value, &twin)| twins[value] = twin);
                false
            }
        }
    });
    program.outputs.iter_mut().chain(&mut program.seeds).for_each(|value| *value = twins[*value]);
}

/// The operand and the result of a broadcast that repeats nothing at these sizes. It would keep its neighbours from fusing.
fn unchanged(node: &Node, types: &[TensorType]) -> Option<(ValueId, ValueId)> {
    let (x, y) = (node.reads().next()?, node.outputs().next()?);
    let is_idle = matches!(node.operator.0.view(&types[x], 0)?, View::Broadcast(places) if places.is_sorted());
    (is_idle && types[x] == types[y] && node.differentiable(|_| true).count() == 2 && node.marks.block.is_none())
        .then_some((x, y))
}
