//! Along which axes a rank can run an operator on its own part of the tensors.
//!
//! The operators' own [`Mixing`] rules decide that. An operator without one needs whole tensors.

use crate::graph::axes::{label, labelled, viewed_axis};
use crate::graph::{GraphData, Node};
use crate::task::{Mixing, Reduced, Role, Slot, TensorType, View};

/// For each value in a node's slots, the position of the axis that is split, if it has that axis. An output without it
/// is summed over it.
pub(crate) struct Axes(pub Vec<Option<usize>>);

impl Axes {
    pub fn none(node: &Node) -> Self {
        Self(node.bindings().map(|_| None).collect())
    }
}

/// The position among the node's values of a weight whose first axis is that of a layer's outputs.
pub(super) fn layer_weight(node: &Node) -> Option<usize> {
    let name = node.operator.0.shared_out()?;
    node.bindings().position(|(slot, _)| slot.name() == name)
}

/// What is split if the value at position `binding` is split along `axis`. `None` if the node needs that axis whole.
pub(crate) fn along(graph: &GraphData, node: &Node, binding: usize, axis: usize) -> Option<Axes> {
    let bindings = Vec::from_iter(node.bindings().map(|(slot, value)| (slot, &graph.values[value].largest)));
    if node.operator.0.is_view() {
        return through_view(graph, node, &bindings, axis);
    }
    // Each rank would change its own part of a state, or divide by its own part of a denominator.
    let mut outputs = bindings.iter().filter(|(slot, _)| slot.role() == Role::Output);
    let (Some(&(output, result)), None, false) = (outputs.next(), outputs.next(), node.has_state()) else {
        return None;
    };
    // Axes are split together if they end up in the same place of the output, or are summed over under the same label.
    let destination = |&(slot, tensor): &(&'static Slot, &TensorType), axis: usize| {
        let own = label(slot, tensor.rank(), axis);
        match graph.mixing(node, slot, tensor, axis) {
            Mixing::Apart => labelled(output, result.rank(), own).map(Ok),
            Mixing::ApartAt(position) => Some(Ok(position)),
            Mixing::Summed if node.operator.0.reduction().is_none_or(|own| own == Reduced::Sum) => Some(Err(own)),
            _ => None,
        }
    };
    let split = destination(&bindings[binding], axis)?;
    let find = |binding @ (slot, tensor): &(&'static Slot, &TensorType)| match slot.role() {
        Role::Output => split.ok(),
        _ => (0..tensor.rank()).find(|&axis| destination(binding, axis) == Some(split)),
    };
    Some(Axes(bindings.iter().map(find).collect()))
}

fn through_view(
    graph: &GraphData,
    node: &Node,
    bindings: &[(&'static Slot, &TensorType)],
    axis: usize,
) -> Option<Axes> {
    let (from, to) = (bindings[0].1, bindings.last()?.1);
    let view = node.operator.0.view(from, 0)?;
    let moved = viewed_axis(&view, from, to, axis)?;
    // A rank's run of positions stays one run only in an axis that starts where this one does.
    let before = |tensor: &TensorType, axis: usize| tensor.by_axis()[..axis].iter().product::<usize>();
    let is_cut = matches!(view, View::Slice { axis: cut, .. } if cut == axis);
    if is_cut || (view == View::Reshape && before(from, axis) != before(to, moved)) {
        return None;
    }
    // An axis of a size slot is split if it is the output's, by the signature or by the operator's rule.
    let tied = label(bindings.last()?.0, to.rank(), moved);
    let each = |&(slot, tensor): &(&'static Slot, &TensorType)| match slot.role() {
        Role::Output => Some(moved),
        Role::Size => labelled(slot, tensor.rank(), tied).or_else(|| {
            (0..tensor.rank()).find(|&own| graph.mixing(node, slot, tensor, own) == Mixing::ApartAt(moved))
        }),
        _ => Some(axis),
    };
    Some(Axes(bindings.iter().map(each).collect()))
}
