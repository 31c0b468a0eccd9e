//! Follows one axis of an operand through a node, by the operator's signature or its view.

use crate::task::pattern::TermKind;
use crate::task::{Slot, TensorType, View};

/// Identifies an axis across the slots of one signature: the name of the signature's parameter that covers the axis,
/// and the axis's position within that parameter. The position is 0 unless the parameter is a whole shape.
pub(crate) type Label = (&'static str, usize);

/// The label of an axis of a tensor with `rank` axes.
pub(crate) fn label(slot: &'static Slot, rank: usize, axis: usize) -> Label {
    let singles = slot.axes.iter().filter(|term| term.kind != TermKind::Shape).count();
    let mut all = slot.axes.iter().flat_map(|term| {
        (0..if term.kind == TermKind::Shape { rank - singles } else { 1 }).map(|offset| (&*term.name, offset))
    });
    all.nth(axis).expect("the tensor fits its slot")
}

/// The position of the axis with this label in a tensor with `rank` axes.
pub(crate) fn labelled(slot: &'static Slot, rank: usize, wanted: Label) -> Option<usize> {
    (0..rank).find(|&axis| label(slot, rank, axis) == wanted)
}

/// The position that `axis` of the tensor `from` has in the view's result `to`, or `None` if the view slices or repeats
/// that axis. If a reshape splits the axis into several, this is the position of the outermost one.
pub(crate) fn viewed_axis(view: &View, from: &TensorType, to: &TensorType, axis: usize) -> Option<usize> {
    let (from, to) = (from.by_axis(), to.by_axis());
    match view {
        View::Permute(order) => order.iter().position(|&own| own == axis),
        View::Slice { axis: cut, .. } => (axis != *cut || from == to).then_some(axis),
        View::Broadcast(places) => Some(places[axis]).filter(|&place| to[place] == from[axis]),
        View::Reshape if from == to => Some(axis),
        View::Reshape => {
            let stride = |sizes: &[usize], axis: usize| sizes[axis + 1..].iter().product::<usize>();
            let (step, span) = (stride(&from, axis), stride(&from, axis) * from[axis]);
            (0..to.len()).find(|&own| stride(&to, own) <= step || stride(&to, own) < span)
        }
    }
}
