//! Computes equal operators on equal tensors once.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::program::{Program, is_pure};
use crate::graph::ValueId;
use crate::task::Role;

pub(super) fn merge(program: &mut Program<'_>) {
    let mut twins = Vec::from_iter(0..program.types.len());
    let mut sizes = HashMap::new();
    for value in (0..twins.len()).filter(|&value| program.is_sizes(value)) {
        twins[value] = *sizes.entry(&program.types[value]).or_insert(value);
    }
    let mut seen = HashMap::<_, Vec<ValueId>>::new();
    program.nodes.retain_mut(|node| {
        let slots =
            node.signature().slots().iter().zip(&mut node.slots).filter(|(slot, _)| slot.role() != Role::Output);
        slots.flat_map(|(_, values)| values).for_each(|value| *value = twins[*value]);
        let Some(Ok(attributes)) = is_pure(node).then(|| node.operator.0.attributes()) else { return true };
        // The text tells 0.0 from -0.0, and takes NaN to equal itself.
        let attributes = format!("{attributes:?}");
        let operands = Vec::from_iter(
            node.bindings().filter(|(slot, _)| slot.role().is_bound()).map(|(slot, value)| (slot.name(), value)),
        );
        let operator = (&*node.operator.0 as &dyn Any).type_id();
        match seen.entry((operator, attributes, operands, node.block)) {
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
