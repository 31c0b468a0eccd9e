//! Finds the rows whose results nobody reads, so that linear layers can leave them out.
//!
//! The analysis goes from the last node to the first, and notes which elements of each value are needed. An operator
//! with a mask needs its operand only where the mask allows, and a slice needs only the part that it keeps. An operator
//! that computes each position independently passes the needs of its outputs on to its operands. Such an operator gets
//! zeros in the rows that a layer has skipped, so it must be [total](crate::task::Rules::is_total). Dropping a
//! condition only makes more rows needed, so it is always safe.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::program::{Added, Program, unnamed};
use super::row_mask::{Condition, RowMask, Terms, Test};
use super::{Optimization, scan::Loop};
use crate::graph::axes::{label, labelled};
use crate::graph::{Node, SourceKind, ValueId};
use crate::task::layout::{ByAxis, Layout};
use crate::task::{DynOperator, ElementType, Mask, Mixing, Role, Slot, SlotAxis, View};

/// If describing the needed elements of a value takes more terms than this, the whole value counts as needed.
const MOST_TERMS: usize = 6;
/// A layer with fewer rows or multiply-adds gains less than its mask costs.
const FEWEST_ROWS: usize = 16;
const LEAST_WORK: usize = 1 << 20;
/// How far back a mask is followed to the tensor that it is a view of.
const MOST_VIEWS: usize = 8;

/// For each value, which of its elements are needed. Here, `Test::Unless` refers to its tensor by `ValueId`.
#[derive(Default)]
pub(super) struct Needs(Vec<Terms>);

fn is_everywhere(terms: &Terms) -> bool {
    terms.iter().any(Vec::is_empty)
}

/// Restates `condition` for another tensor, whose axis `i` corresponds to the axis `axes[i]` of the original one.
/// Returns `None` if the condition depends on an axis that `axes` does not list.
fn moved(condition: &Condition, axes: &[Option<usize>]) -> Option<Condition> {
    let is_covered =
        condition.strides.iter().enumerate().all(|(axis, &stride)| stride == 0 || axes.contains(&Some(axis)));
    let strides = axes.iter().map(|axis| axis.map_or(0, |axis| condition.strides[axis])).collect();
    is_covered.then(|| Condition { strides, ..condition.clone() })
}

fn each_condition(terms: &Terms, change: impl Fn(&Condition) -> Option<Condition>) -> Terms {
    terms.iter().map(|term| term.iter().filter_map(&change).collect()).collect()
}

impl Needs {
    pub fn of(program: &Program<'_>) -> Self {
        let is_plain = |node: &Node| node.construct().is_none() && Loop::of(node).is_none();
        let may_gain = program.goal.allows(Optimization::NeededRows)
            && program.nodes.iter().any(|node| program.is_worth_a_mask(node));
        if !may_gain || !program.nodes.iter().all(is_plain) {
            return Self::default();
        }
        let (mut needs, producers) = (Self(vec![Vec::new(); program.types.len()]), program.producers());
        program
            .roots()
            .chain(program.goal.spare_outputs.iter().copied())
            .for_each(|value| needs.add(value, vec![Vec::new()]));
        for node in program.nodes.iter().rev() {
            for (slot, value) in
                node.bindings().filter(|(slot, value)| slot.role().is_read() && producers[*value].is_some())
            {
                let terms = match node.operator.0.is_view() {
                    true => needs.through_views(program, node, value),
                    false => needs.through_kernel(program, &producers, node, (slot, value)),
                };
                needs.add(value, terms);
            }
        }
        needs
    }

    fn add(&mut self, value: ValueId, terms: Terms) {
        let own = &mut self.0[value];
        for term in terms {
            let is_implied =
                |narrower: &[Condition], wider: &[Condition]| wider.iter().all(|each| narrower.contains(each));
            if !own.iter().any(|known| is_implied(&term, known)) {
                own.retain(|known| !is_implied(known, &term));
                own.push(term);
            }
        }
        if own.len() > MOST_TERMS {
            *own = vec![Vec::new()];
        }
    }

    fn through_views(&self, program: &Program<'_>, node: &Node, input: ValueId) -> Terms {
        let from = program.types[input].by_axis();
        let each = node.outputs().enumerate().flat_map(|(index, output)| {
            let (terms, to) = (&self.0[output], program.types[output].by_axis());
            let by_axes = |axis: &dyn Fn(usize) -> Option<usize>| {
                each_condition(terms, |own| moved(own, &SmallVec::<[_; 4]>::from_iter((0..from.len()).map(axis))))
            };
            match node.operator.0.view(&program.types[input], index).expect("it is a view") {
                View::Permute(order) => by_axes(&|axis| order.iter().position(|&own| own == axis)),
                View::Broadcast(places) => by_axes(&|axis| Some(places[axis]).filter(|&place| to[place] == from[axis])),
                View::Reshape => each_condition(terms, |own| {
                    let (layout, _) =
                        Layout { sizes: to.clone(), strides: own.strides.clone() }.viewed(&View::Reshape, &from)?;
                    let strides =
                        layout.strides.iter().zip(&from).map(|(&stride, &size)| if size > 1 { stride } else { 0 });
                    Some(Condition { strides: strides.collect(), ..own.clone() })
                }),
                // No layer leaves out a part of a row.
                View::Slice { axis, .. } if axis + 1 == from.len() => {
                    by_axes(&|own| Some(own).filter(|&own| own != axis))
                }
                View::Slice { axis, start } => {
                    let strides = (0..from.len()).map(|own| usize::from(own == axis)).collect();
                    let kept = Condition { test: Test::Within(start..start + to[axis]), offset: 0, strides };
                    let shifted = |own: &Condition| {
                        Some(Condition { offset: own.offset - (start * own.strides[axis]) as isize, ..own.clone() })
                    };
                    let mut terms = each_condition(terms, shifted);
                    terms.iter_mut().filter(|_| to[axis] < from[axis]).for_each(|term| term.push(kept.clone()));
                    terms
                }
            }
        });
        each.collect()
    }

    fn through_kernel(
        &self,
        program: &Program<'_>,
        producers: &[Option<usize>],
        node: &Node,
        (slot, value): (&'static Slot, ValueId),
    ) -> Terms {
        if !node.operator.0.is_total() || node.has_state() || node.marks.is_collective {
            return vec![Vec::new()];
        }
        let (need, sizes) = (node.operator.0.need(slot.name()), program.types[value].by_axis());
        let mut terms = Terms::new();
        for (its_slot, output) in node.bindings().filter(|(slot, _)| slot.role() == Role::Output) {
            let to = program.types[output].by_axis();
            let place = |axis: usize| {
                let is_same_in_all =
                    node.bindings().all(|(_, other)| program.types[other].by_axis().get(axis) == sizes.get(axis));
                let place = match node.operator.0.mixing(SlotAxis {
                    slot: slot.name(),
                    position: axis,
                    rank: sizes.len(),
                    is_same_in_all,
                }) {
                    _ if need.apart == Some(axis) => axis,
                    Mixing::Apart => labelled(its_slot, to.len(), label(slot, sizes.len(), axis))?,
                    Mixing::ApartAt(place) => place,
                    _ => return None,
                };
                (to.get(place) == sizes.get(axis)).then_some(place)
            };
            terms.extend(each_condition(&self.0[output], |own| {
                moved(own, &SmallVec::<[_; 4]>::from_iter((0..sizes.len()).map(place)))
            }));
        }
        if let Some(condition) = need.mask.and_then(|mask| program.condition_of(producers, node, mask, sizes.len())) {
            terms.iter_mut().filter(|term| !term.contains(&condition)).for_each(|term| term.push(condition.clone()));
        }
        terms
    }

    /// Gives a mask to each node that can skip rows, and has some to skip.
    pub fn add_row_masks(self, program: &mut Program<'_>) {
        if self.0.is_empty() {
            return;
        }
        let mut is_ready = Vec::from_iter((0..program.types.len()).map(|value| !program.is_computed(value)));
        let mut known = Vec::<(RowMask, ValueId)>::new();
        for node in std::mem::take(&mut program.nodes) {
            if let Some(y) = node.outputs().next().filter(|_| program.is_worth_a_mask(&node)) {
                let sizes = ByAxis::from_slice(program.types[y].by_axis().split_last().map_or(&[], |(_, rows)| rows));
                let rows = Vec::from_iter((0..sizes.len()).map(Some));
                let is_usable = |own: &&Condition| !matches!(own.test, Test::Unless { of, .. } if !is_ready[of]);
                let mask = RowMask {
                    terms: each_condition(&self.0[y], |own| moved(Some(own).filter(is_usable)?, &rows)),
                    sizes,
                };
                if !is_everywhere(&mask.terms) {
                    let earlier = known.iter().find(|(other, _)| *other == mask).map(|&(_, value)| value);
                    let value = earlier.or_else(|| program.add_row_mask(&node, mask.clone(), y));
                    known.extend(value.filter(|_| earlier.is_none()).map(|value| (mask, value)));
                    program.row_masks.extend(value.map(|value| (y, value)));
                }
            }
            node.outputs().for_each(|value| is_ready[value] = true);
            program.nodes.push(node);
        }
    }
}

impl Program<'_> {
    fn is_worth_a_mask(&self, node: &Node) -> bool {
        node.operator.0.skips_rows() && {
            let (x, weight) = (&self.types[node.slots[0][0]], &self.types[node.slots[1][0]]);
            let rows = x.count() / x.by_axis().last().map_or(1, |&width| width.max(1));
            rows >= FEWEST_ROWS && rows.saturating_mul(weight.count()) >= LEAST_WORK
        }
    }

    /// What the `mask` of a node says of an operand with `rank` axes.
    fn condition_of(&self, producers: &[Option<usize>], node: &Node, mask: Mask, rank: usize) -> Option<Condition> {
        let (_, mut root) = node.bindings().find(|(slot, _)| slot.name() == mask.slot)?;
        let mut views = Vec::new();
        while let Some(view) = producers[root]
            .map(|own| &self.nodes[own])
            .filter(|own| own.operator.0.is_view() && views.len() < MOST_VIEWS)
        {
            let (input, index) = (view.reads().next()?, view.outputs().position(|own| own == root)?);
            if ![self.types[root].element(), ElementType::Bool].contains(&self.types[input].element()) {
                break;
            }
            views.push((view.operator.0.view(&self.types[input], index)?, root));
            root = input;
        }
        // The gradient of a mask would need what it hides.
        let is_fed = |source: usize| {
            matches!(self.goal.graph.sources[source].kind, SourceKind::Input) && !self.goal.wants_gradient(source)
        };
        if self.is_float(root) && !self.source_of(root).is_some_and(is_fed) {
            return None;
        }
        let (mut layout, mut offset) = (Layout::row_major(&self.types[root].by_axis()), 0);
        for (view, value) in views.into_iter().rev() {
            let (viewed, shift) = layout.viewed(&view, &self.types[value].by_axis())?;
            (layout, offset) = (viewed, offset + shift);
        }
        let strides = layout
            .strides
            .iter()
            .zip(&layout.sizes)
            .map(|(&stride, &size)| if size > 1 { stride } else { 0 })
            .collect();
        let condition =
            Condition { test: Test::Unless { of: root, value: mask.unless }, offset: offset as isize, strides };
        let leading = Vec::from_iter((0..rank).map(|axis| Some(axis).filter(|&axis| axis < layout.sizes.len())));
        moved(&condition, mask.axes.unwrap_or(&leading))
    }

    /// Adds the node that computes `mask`, unless the device cannot.
    fn add_row_mask(&mut self, beside: &Node, mut mask: RowMask, namesake: ValueId) -> Option<ValueId> {
        let mut tensors = SmallVec::new();
        for condition in mask.terms.iter_mut().flatten() {
            if let Test::Unless { of, .. } = &mut condition.test {
                tensors.push(std::mem::replace(of, tensors.len()));
            }
        }
        let (tensor, operator) = (unnamed(ElementType::Bool, mask.sizes.clone()), DynOperator(Arc::new(mask)));
        self.processors[self.goal.device_of(beside)].has_kernel(&operator).then(|| {
            let value = self.add_value(Added::Computed, tensor, namesake);
            self.add_node(beside, operator, vec![tensors, smallvec![value]]);
            value
        })
    }
}
