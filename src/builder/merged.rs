//! The named axes that lie inside a merged one, and the check that a reshape does not scramble any of them.
//!
//! In row-major order an axis is a digit of an element's position: it has a size, and a stride by which one step along
//! it moves the position. A reshape keeps every position. So an axis that keeps its name must still be the same digit,
//! or a part of it, or have it as a part.

use foldhash::HashMap;

use super::AnyTensor;
use crate::ErrorKind;
use crate::graph::axes::{label, labelled};
use crate::graph::{GraphData, Node, ValueId};
use crate::task::tensor_type::Axes;
use crate::task::{TensorType, View};

/// An axis of a value, by its position.
type ValueAxis = (ValueId, usize);

/// An axis as a digit of the row-major position: `low` is its stride, and `high` is its stride times its size.
#[derive(Clone, Copy, PartialEq)]
struct Digit {
    low: usize,
    high: usize,
}

impl Digit {
    fn size(self) -> usize {
        self.high / self.low
    }

    fn contains(self, part: Self) -> bool {
        part.low.is_multiple_of(self.low) && self.high.is_multiple_of(part.high)
    }

    /// What the two have in common, if that is a whole part of each.
    fn shared(self, other: Self) -> Option<Self> {
        let (low, high) = (self.low.max(other.low), self.high.min(other.high));
        let part = Self { low, high };
        (low < high && high.is_multiple_of(low) && self.contains(part) && other.contains(part)).then_some(part)
    }

    /// The digit with both of its strides multiplied by `to / from`.
    fn rescaled(self, from: usize, to: usize) -> Self {
        Self { low: self.low / from * to, high: self.high / from * to }
    }
}

/// The position, the name and the digit of each axis of a tensor that has elements. An axis of size 1 is no digit.
fn digits(tensor: &TensorType) -> Vec<(usize, &str, Digit)> {
    let mut high = tensor.count();
    let each = tensor.axes().iter().enumerate().filter(|(_, axis)| axis.size() > 1).map(|(position, axis)| {
        let digit = Digit { low: high / axis.size(), high };
        high = digit.low;
        (position, &*axis.name, digit)
    });
    each.collect()
}

/// For each axis that has been asked about, the result of the reshape that it comes from, if there is one. Without
/// this, every reshape in a long graph would search all of it.
#[derive(Default)]
pub(super) struct Merges(HashMap<ValueAxis, Option<ValueAxis>>);

impl Merges {
    /// Follows an axis back, through the operators that hand it on, to the reshape that made it.
    fn made_at(&mut self, graph: &GraphData, start: ValueAxis) -> Option<ValueAxis> {
        let mut pending = vec![start];
        while let Some(&(value, axis)) = pending.last() {
            let found = match graph.producer(value) {
                _ if self.0.contains_key(&(value, axis)) => self.0[&(value, axis)],
                None => None,
                Some(node) if reshaped(graph, node).is_some() => Some((value, axis)),
                Some(node) => {
                    let earlier = handed_on(graph, node, (value, axis));
                    if let Some(&unknown) = earlier.iter().find(|earlier| !self.0.contains_key(earlier)) {
                        pending.push(unknown);
                        continue;
                    }
                    earlier.iter().find_map(|earlier| self.0[earlier])
                }
            };
            self.0.insert((value, axis), found);
            pending.pop();
        }
        self.0[&start]
    }

    /// The name and the digit of each axis of `value`, and of those that were merged into one that `is_divided`.
    fn named_digits<'a>(
        &mut self,
        graph: &'a GraphData,
        value: ValueId,
        is_divided: impl Fn(Digit) -> bool,
    ) -> Vec<(&'a str, Digit)> {
        let own = digits(&graph.values[value].largest);
        let mut named = Vec::from_iter(own.iter().map(|&(_, name, digit)| (name, digit)));
        // An earlier axis, the stride within it of a part that has come down to `value`, and that part's digit there.
        let mut pending = Vec::from_iter(own.iter().map(|&(axis, _, digit)| ((value, axis), 1, digit)));
        while let Some((axis, stride, digit)) = pending.pop() {
            let Some((result, position)) = is_divided(digit).then(|| self.made_at(graph, axis)).flatten() else {
                continue;
            };
            let Some(source) = graph.producer(result).and_then(|node| reshaped(graph, node)) else { continue };
            let inner: usize = graph.values[result].largest.sizes()[position + 1..].iter().product();
            let then = digit.rescaled(digit.low, inner * stride);
            for (position, name, whole) in digits(&graph.values[source].largest) {
                let Some(part) = whole.shared(then) else { continue };
                let now = part.rescaled(then.low, digit.low);
                if part == whole && part != then {
                    named.push((name, now));
                }
                pending.push(((source, position), part.low / whole.low, now));
            }
        }
        named
    }
}

/// The operand of a node that gives the same elements other sizes.
fn reshaped(graph: &GraphData, node: &Node) -> Option<ValueId> {
    let (x, y) = (node.reads().next()?, node.outputs().next()?);
    let [from, to] = [x, y].map(|value| &graph.values[value].largest);
    (matches!(node.operator.0.view(from, 0), Some(View::Reshape)) && from.by_axis() != to.by_axis()).then_some(x)
}

/// The axes of a node's operands that the node passes on, position for position, to this axis of its result.
fn handed_on(graph: &GraphData, node: &Node, (value, axis): ValueAxis) -> Vec<ValueAxis> {
    let tensor = |value: ValueId| &graph.values[value].largest;
    let own = &tensor(value).axes()[axis];
    let mut earlier = match node.reads().next().and_then(|x| Some((x, node.operator.0.view(tensor(x), 0)?))) {
        Some((x, View::Permute(order))) => vec![(x, order[axis])],
        Some((x, View::Broadcast(places))) => {
            Vec::from_iter(places.iter().position(|&at| at == axis).map(|at| (x, at)))
        }
        Some((x, View::Reshape | View::Slice { .. })) => vec![(x, axis)],
        None => {
            let (slot, _) = node.bindings().find(|&(_, bound)| bound == value).expect("the node has made the value");
            let wanted = label(slot, tensor(value).rank(), axis);
            let operands = || node.bindings().filter(|(slot, _)| slot.role().is_read());
            let tied =
                Vec::from_iter(operands().filter_map(|(slot, x)| Some((x, labelled(slot, tensor(x).rank(), wanted)?))));
            // A reduction's signature does not tie the axes that it leaves, but they keep their names.
            let is_namesake = |other: &crate::task::Extent| !own.name.is_empty() && other.name == own.name;
            let namesakes = operands().filter_map(|(_, x)| Some((x, tensor(x).axes().iter().position(is_namesake)?)));
            if tied.is_empty() { namesakes.collect() } else { tied }
        }
    };
    earlier.retain(|&(x, at)| tensor(x).axes()[at].size() == own.size());
    earlier
}

/// Finds an axis name that occurs in both `old` and `new`, but for digits that do not correspond.
fn scrambled<'a>(old: &[(&'a str, Digit)], new: &[(&str, Digit)]) -> Option<&'a str> {
    old.iter().map(|&(name, _)| name).filter(|name| !name.is_empty()).find(|&name| {
        let of_name =
            |digits: &[(&str, Digit)]| Vec::from_iter(digits.iter().filter(|own| own.0 == name).map(|own| own.1));
        let (old, new) = (of_name(old), of_name(new));
        // A merged axis may have the name of one of its parts. The size then tells which of the two is meant.
        let is_kept = |new: &Digit| match old.iter().any(|old| old.size() == new.size()) {
            true => old.contains(new),
            false => old.iter().any(|old| old.contains(*new) || new.contains(*old)),
        };
        !new.is_empty() && !new.iter().any(is_kept)
    })
}

impl AnyTensor<'_> {
    /// Checks `self`, which is the result of reshaping `x` by the method named `method`. If the reshape scrambles a
    /// named axis, this records a mistake and returns a poisoned tensor. Otherwise it returns `self`.
    #[track_caller]
    pub(crate) fn unless_scrambled(self, x: Self, method: &str) -> Self {
        let Some((from, to)) = x.value.zip(self.value) else { return self };
        let message = {
            let building = &mut *self.graph.0.borrow_mut();
            let graph = &building.draft.graph;
            let [before, after] = [from, to].map(|value| &graph.values[value].largest);
            if after.count() == 0 {
                return self;
            }
            let new = Vec::from_iter(digits(after).into_iter().map(|(_, name, digit)| (name, digit)));
            let is_divided = |old: Digit| new.iter().any(|(_, new)| old.low < new.low && new.low < old.high);
            let mut old = building.merges.named_digits(graph, from, is_divided);
            let Some(name) = scrambled(&old, &new) else { return self };
            // The order of the finest axes that are known, which is how the elements lie.
            let all = old.clone();
            old.retain(|&(own, digit)| {
                !own.is_empty() && !all.iter().any(|&(_, part)| part != digit && digit.contains(part))
            });
            old.sort_by_key(|(_, digit)| std::cmp::Reverse(digit.low));
            let order = Vec::from_iter(old.iter().map(|&(name, _)| name)).join(", ");
            format!(
                "{method}: making {} of {} would scramble {name}, since the elements stay in the order ({order}): \
                 keep that order here, and change it with `permute`",
                Axes(after.axes()),
                Axes(before.axes())
            )
        };
        self.fail(ErrorKind::Size, message)
    }
}
