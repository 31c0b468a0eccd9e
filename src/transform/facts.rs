//! What is known of a node's meaning, from its operator's rules or else from its definition.

use super::expand::{Recorded, record, seen_type};
use crate::graph::axes::{Label, label, labelled, viewed_axis};
use crate::graph::structure::Structure;
use crate::graph::{GraphData, Node, SourceKind, ValueId};
use crate::task::{Extent, Linearity, Mixing, Mode, Role, Slot, SlotAxis, TensorType, View};

impl GraphData {
    /// What a node that is no view does along `axis` of the `tensor` in `slot`.
    pub fn mixing(&self, node: &Node, slot: &'static Slot, tensor: &TensorType, axis: usize) -> Mixing {
        let size = |tensor: &TensorType| tensor.axes().get(axis).map(Extent::size);
        let is_same_in_all = node.bindings().all(|(_, value)| size(&self.values[value].largest) == size(tensor));
        let asked = SlotAxis { slot: slot.name(), position: axis, rank: tensor.rank(), is_same_in_all };
        match node.operator.0.mixing(asked) {
            Mixing::Unknown if self.definition_keeps_apart(node, label(slot, tensor.rank(), axis)) == Some(true) => {
                Mixing::Apart
            }
            stated => stated,
        }
    }

    /// In which operands a node is linear. A view is, unless it rounds to integers or has a gradient of its own.
    pub fn linearity(&self, node: &Node) -> Linearity {
        if !node.operator.0.is_view() || node.construct().is_some() {
            return node.operator.0.linearity();
        }
        let element = |role: Role| {
            node.bindings().find(|(slot, _)| slot.role() == role).map(|(_, value)| self.values[value].largest.element())
        };
        let (from, to) = (element(Role::Input), element(Role::Output));
        if from == to || to.is_some_and(|to| to.is_float()) { Linearity::Sum } else { Linearity::Unknown }
    }

    /// Whether the definition of a node computes each position along the `wanted` axis alone, and in the same way at any size.
    fn definition_keeps_apart(&self, node: &Node, wanted: Label) -> Option<bool> {
        let definition = node.operator.0.definition()?;
        let [recorded, doubled] = [1, 2].map(|factor| {
            let resized = |(slot, value): (&'static Slot, ValueId)| {
                let mut tensor = self.values[value].largest.clone();
                labelled(slot, tensor.rank(), wanted).into_iter().for_each(|axis| tensor.axes[axis].size *= factor);
                (value, tensor)
            };
            let types = foldhash::HashMap::from_iter(node.bindings().map(resized));
            record(node, definition, |value| &types[&value], Mode::Training, None).ok()
        });
        let Recorded { graph, slots, results, .. } = &recorded?;
        // Where a definition sees that axis of a tensor: at the front, if leading axes have been merged.
        let seen_at = |(slot, value): (&'static Slot, ValueId)| {
            let tensor = &self.values[value].largest;
            let axis = labelled(slot, tensor.rank(), wanted)?;
            Some((axis + seen_type(node.signature(), slot, tensor).rank()).saturating_sub(tensor.rank()))
        };
        let mut places = vec![None; graph.0.values.len()];
        let operands = node.bindings().filter(|(slot, _)| slot.role().is_bound());
        slots.iter().flatten().zip(operands).for_each(|(&stand_in, operand)| places[stand_in] = seen_at(operand));
        graph.0.nodes.iter().try_for_each(|inner| graph.0.follow(inner, &mut places))?;
        let mut outputs = node.bindings().filter(|(slot, _)| slot.role() == Role::Output).zip(results);
        let is_apart = outputs.all(|(output, &result)| places[result].is_some() && places[result] == seen_at(output));
        Some(is_apart && graph.0.attributes_and_constants()? == doubled?.graph.0.attributes_and_constants()?)
    }

    /// Tracks one axis through `node`. `places` holds that axis's position in each value, and this fills it in for the
    /// node's outputs. Returns `None` if the node may mix different positions along the axis.
    fn follow(&self, node: &Node, places: &mut [Option<usize>]) -> Option<()> {
        let tensor = |value: ValueId| &self.values[value].largest;
        let Some((slot, input, axis)) = node.bindings().find_map(|(slot, value)| Some((slot, value, places[value]?)))
        else {
            return Some(());
        };
        let own = label(slot, tensor(input).rank(), axis);
        // An operand that has the axis but does not follow from it could tell the positions apart, unless it is repeated along it.
        let is_repeated = |value: ValueId, axis: usize| {
            let view = self.producer(value).and_then(|node| node.operator.0.view(tensor(node.reads().next()?), 0));
            matches!(view, Some(View::Broadcast(places)) if !places.contains(&axis))
        };
        let mut operands = node.bindings().filter(|(slot, _)| slot.role().is_read());
        let agree = operands.all(|(slot, value)| match (labelled(slot, tensor(value).rank(), own), places[value]) {
            (Some(axis), None) => is_repeated(value, axis),
            (tied, place) => tied == place,
        });
        let outputs = node.bindings().filter(|(slot, _)| slot.role() == Role::Output);
        for (index, (output_slot, output)) in outputs.enumerate() {
            places[output] = Some(match node.operator.0.view(tensor(input), index) {
                _ if !agree || node.construct().is_some() => return None,
                Some(view) => viewed_axis(&view, tensor(input), tensor(output), axis)
                    .filter(|&place| tensor(output).axes()[place].size() == tensor(input).axes()[axis].size())?,
                None => match self.mixing(node, slot, tensor(input), axis) {
                    Mixing::Apart => labelled(output_slot, tensor(output).rank(), own)?,
                    Mixing::ApartAt(place) => place,
                    _ => return None,
                },
            });
        }
        Some(())
    }

    /// A description of the graph's operators, attributes and constants that ignores the sizes of its tensors.
    fn attributes_and_constants(&self) -> Option<Structure> {
        let mut structure = Structure::default();
        for source in &self.sources {
            if let SourceKind::Constant(literal) = &source.kind {
                structure.list(literal.bytes().iter().map(|&byte| byte.into()));
            }
        }
        self.nodes.iter().all(|node| structure.operator(&node.operator)).then_some(structure)
    }
}
