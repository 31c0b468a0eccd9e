//! What is known about the open trace beyond its graph. That is above all the values which reads have computed, and
//! which are kept so that later reads need not compute them again.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::fragment::{Fragment, StateHistory};
use super::pipeline::Queued;
use crate::device::Buffer;
use crate::engine::{Clipping, Objective, Pass, Value};
use crate::graph::construct::Construct;
use crate::graph::{GraphData, Node, SourceKind, ValueId};
use crate::task::Role;

/// How many versions of each state are kept from earlier reads. A read in a loop may need the state of a round or two
/// before.
const KEPT_STATES: usize = 4;

#[derive(Default)]
pub(super) struct Recording {
    /// The first node and the first output of the present micro-batch.
    pub first_node: usize,
    pub first_output: usize,
    /// The constants that were given with `Trace::data`, in ascending order.
    pub data: Vec<ValueId>,
    /// The values that have been computed, each with whether the user has asked for it, or it was only computed on the
    /// way.
    pub kept: BTreeMap<ValueId, (Value, bool)>,
    /// The range of values of each outermost scope that has ended, in order.
    ended: Vec<Range<ValueId>>,
    pub history: StateHistory,
    /// How many of the trace's nodes have been entered in `history`.
    scanned: usize,
    /// For each state, the values that the latest reads have left in it, newest first. Each comes with the last node
    /// that had touched the state by then.
    kept_states: BTreeMap<ValueId, VecDeque<(usize, Buffer)>>,
    /// The loss of the step's first micro-batch.
    pub first_loss: Option<Arc<Objective>>,
    /// The latest backward pass is in `unsent` until it is queued, and its job is in `sent` afterwards. `results` lists
    /// the values that the pass keeps.
    pub unsent: Option<Pass>,
    pub results: Vec<ValueId>,
    pub sent: Option<Queued>,
    pub clipping: Clipping,
    pub has_been_read: bool,
    /// Whether the step has ended. The weights and the random streams may then have changed, so a value that depends on
    /// them cannot be computed again.
    pub is_over: bool,
}

impl Recording {
    /// Starts another micro-batch of the same step, after all that `trace` has so far.
    pub fn next_batch(&mut self, trace: &GraphData) {
        let (Self { data, clipping, first_loss, .. }, first_node) = (std::mem::take(self), trace.nodes.len());
        let (first_output, scanned) = (trace.outputs.len(), first_node);
        *self = Self { first_node, first_output, scanned, data, clipping, first_loss, ..Self::default() };
    }

    /// Adds the nodes that have been recorded since the last call to the history of the states.
    pub fn scan(&mut self, trace: &GraphData) {
        for node in &trace.nodes[std::mem::replace(&mut self.scanned, trace.nodes.len())..] {
            let states = node.bindings().filter(|(slot, _)| slot.role() == Role::State);
            states.for_each(|(_, state)| self.history.entry(state).or_default().push(node.id));
        }
    }

    /// Releases what was kept of the `values` of a scope that has ended.
    pub fn end_scope(&mut self, values: Range<ValueId>) {
        self.kept.split_off(&values.start);
        self.ended.truncate(self.ended.partition_point(|inner| inner.start < values.start));
        self.ended.push(values);
    }

    /// The bytes of a value that is data or has been kept.
    pub fn held(&self, trace: &GraphData, value: ValueId) -> Option<Value> {
        match trace.source_of(value).map(|source| &source.kind) {
            Some(SourceKind::Constant(literal)) => Some(Value::Host(literal.clone())),
            _ => self.kept.get(&value).map(|(held, _)| held.clone()),
        }
    }

    /// Whether later passes must use the value that a read has kept, and not compute it again. That holds for a value
    /// without a gradient: computed again with other rounding, it might decide a comparison or a draw another way.
    pub fn is_settled(&self, trace: &GraphData, value: ValueId) -> bool {
        let has_no_gradient =
            |node: &Node| node.marks.stops_gradient || !trace.values[value].largest.element().is_float();
        trace.producer(value).is_some_and(has_no_gradient) && self.kept.contains_key(&value)
    }

    /// The fragment that a read of `value` runs. It starts from the values that have been kept, except those that a
    /// gradient inside the trace may flow through, which are computed again.
    pub fn fragment_for<'t>(&self, trace: &'t GraphData, value: ValueId) -> Fragment<'t> {
        // `oldest` is the earliest tensor with respect to which the fragment takes a gradient. No value before it can
        // depend on such a tensor, so those may still be cut.
        let mut oldest = usize::MAX;
        loop {
            let is_cut = |value| (value <= oldest && self.kept.contains_key(&value)) || self.is_settled(trace, value);
            let is_known = |state, after| self.kept_state(state, after).is_some();
            let fragment = Fragment::new(trace, &[value], [], is_cut, &self.history, is_known);
            let gradients = fragment.nodes.iter().filter(|node| node.construct() == Some(&Construct::Gradient));
            match gradients.flat_map(|node| node.slots[2].iter().copied()).min().filter(|&x| x < oldest) {
                Some(x) => oldest = x,
                None => return fragment,
            }
        }
    }

    /// The values of `state` after the node `after`, if a read has left them.
    pub fn kept_state(&self, state: ValueId, after: usize) -> Option<&Buffer> {
        self.kept_states.get(&state)?.iter().find(|(node, _)| *node == after).map(|(_, values)| values)
    }

    /// Keeps the `values` that the read of `fragment` has left a state with.
    pub fn keep_state(&mut self, fragment: &Fragment<'_>, state: ValueId, values: Buffer) {
        if let Some(last) = fragment.nodes.iter().rfind(|node| node.operands().any(|value| value == state)) {
            let kept = self.kept_states.entry(state).or_default();
            kept.truncate(KEPT_STATES - 1);
            kept.push_front((last.id, values));
        }
    }

    /// The values of `fragment` that later reads may need. Those are the values outside every scope that has ended, and
    /// the values of such a scope that a node outside it reads.
    pub fn worth_keeping(&self, fragment: &Fragment<'_>) -> Vec<ValueId> {
        let scope = |value: ValueId| {
            self.ended
                .get(self.ended.partition_point(|scope| scope.end <= value))
                .filter(|scope| scope.contains(&value))
        };
        let mut values = Vec::new();
        for node in &fragment.nodes {
            let inside = node.outputs().next().and_then(scope);
            values.extend(node.outputs().filter(|_| inside.is_none() && !node.operator.0.is_view()));
            values.extend(node.reads().filter(|&value| scope(value).is_some_and(|own| Some(own) != inside)));
        }
        values.sort_unstable();
        values.dedup();
        values.retain(|value| fragment.trace.producer(*value).is_some() && !self.kept.contains_key(value));
        values
    }
}
