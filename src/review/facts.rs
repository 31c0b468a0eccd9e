//! What the checks know of a graph: who reads each value, what kind of numbers it holds, and where the losses are.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::Subject;
use crate::graph::axes::{label, labelled, viewed_axis};
use crate::graph::{GraphData, Node, Source, SourceKind, ValueId};
use crate::task::signature::{Argument, Flag};
use crate::task::{Linearity, Mixing, Reduced, Role, Slot, TensorType, View};

/// The flags that say what kind of numbers an output holds.
const KINDS: [Flag; 5] =
    [Flag::Probabilities, Flag::LogProbabilities, Flag::NonNegative, Flag::Bounded, Flag::Normalised];

/// What is worked out once for all the checks of a graph.
pub(super) struct Facts<'a> {
    pub subject: Subject<'a>,
    /// The subject's graph, in which each operator that has no kernel and declares nothing about itself is replaced by
    /// its definition.
    pub graph: Cow<'a, GraphData>,
    /// Three flags for each value. `is_in_loss`: the loss is computed from it. `has_weights`: it is computed from a
    /// weight or a state. `learns`: a gradient can flow from it to a weight that is trained.
    pub is_in_loss: Vec<bool>,
    pub has_weights: Vec<bool>,
    pub learns: Vec<bool>,
    /// For each value, the nodes that read it.
    readers: Vec<SmallVec<[usize; 2]>>,
}

/// A node that compares a prediction with a target: one with a slot that is flagged `target`.
pub(super) struct Comparison<'a> {
    pub node: &'a Node,
    /// The slot of the prediction.
    pub slot: &'static Slot,
    pub prediction: ValueId,
    pub target: ValueId,
}

/// A value of a known kind, and the node that has made it so.
pub(super) struct Kind<'a> {
    pub flag: &'static Flag,
    pub node: &'a Node,
    pub value: ValueId,
}

impl<'a> Comparison<'a> {
    pub fn of(node: &'a Node) -> Option<Self> {
        let (_, target) = node.bindings().find(|(slot, _)| slot.has(&Flag::Target))?;
        let (slot, prediction) = node.bindings().find(|(slot, _)| slot.role().is_read() && !slot.has(&Flag::Target))?;
        Some(Self { node, slot, prediction, target })
    }

    /// Whether its prediction is of classes, and not just any number.
    pub fn classifies(&self) -> bool {
        [Flag::Logits, Flag::Probabilities, Flag::LogProbabilities].iter().any(|flag| self.slot.has(flag))
    }
}

impl<'a> Facts<'a> {
    pub fn of(subject: Subject<'a>) -> Self {
        let declares = |node: &Node| {
            let flags = || node.signature().slots().iter().flat_map(|slot| &slot.flags);
            flags().any(|flag| KINDS.contains(flag) || matches!(flag, Flag::Target | Flag::Logits | Flag::Positive))
                || node.operator.0.linearity() != Linearity::Unknown
                || node.operator.0.doubt().is_some()
        };
        let graph = subject.graph.inlined(declares);
        let is_weight = |source: &Source| matches!(source.kind, SourceKind::Weight(_));
        let mut has_weights = vec![false; graph.values.len()];
        graph.sources.iter().for_each(|source| has_weights[source.value] = source.is_stored());
        let mut readers = vec![SmallVec::new(); graph.values.len()];
        for node in &graph.nodes {
            let has_any = node.operands().any(|value| has_weights[value]);
            node.outputs().for_each(|value| has_weights[value] = has_any);
            node.reads().for_each(|value| readers[value].push(node.id));
        }
        let is_trained = |source: &Source| is_weight(source) && !(subject.is_frozen)(&source.name);
        let learns = graph.depending(|source| is_trained(&graph.sources[source]));
        Self { subject, is_in_loss: graph.ancestors([subject.loss], false), has_weights, learns, readers, graph }
    }

    pub fn tensor(&self, value: ValueId) -> &TensorType {
        &self.graph.values[value].largest
    }

    /// The nodes that the loss is computed from.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.graph.nodes.iter().filter(|node| node.outputs().any(|value| self.is_in_loss[value]))
    }

    pub fn comparisons(&self) -> impl Iterator<Item = Comparison<'_>> {
        self.nodes().filter_map(Comparison::of)
    }

    pub fn readers(&self, value: ValueId) -> impl Iterator<Item = &Node> {
        self.readers[value].iter().map(|&node| &self.graph.nodes[node])
    }

    /// The node that reads `value`, if there is just one and the value is no output of the graph.
    pub fn only_reader(&self, value: ValueId) -> Option<&Node> {
        let &[node] = &self.readers[value][..] else { return None };
        self.graph.outputs.iter().all(|(_, output)| *output != value).then(|| &self.graph.nodes[node])
    }

    /// The value that `value` is a view of, through any number of views.
    pub fn behind(&self, value: ValueId) -> ValueId {
        behind(&self.graph, value, |_, _| true)
    }

    /// The first value with the same elements in the same order.
    pub fn same(&self, value: ValueId) -> ValueId {
        same(&self.graph, value)
    }

    /// The source of data that `value` is a view of.
    pub fn data_behind(&self, value: ValueId) -> Option<&Source> {
        self.graph.source_of(self.behind(value)).filter(|source| (self.subject.is_data)(source))
    }

    /// The operand of `node`, if the node merely passes it on, as a view or with noise such as dropout's.
    pub fn passed(&self, node: &Node) -> Option<ValueId> {
        let is_view = node.operator.0.is_view() && self.graph.linearity(node) == Linearity::Sum;
        node.reads().next().filter(|_| is_view || is_noise(node))
    }

    /// Goes back from `value` through the nodes that merely pass their operand on, and yields each value on the way,
    /// starting with `value` itself.
    pub fn earlier(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        std::iter::successors(Some(value), |&value| self.passed(self.graph.producer(value)?))
    }

    /// The node that has computed `value`, looking through views and noise.
    pub fn maker(&self, value: ValueId) -> Option<&Node> {
        self.graph.producer(self.earlier(value).last()?)
    }

    /// What kind of numbers `value` holds, if a signature says. A mean of probabilities is one too.
    pub fn kind(&self, mut value: ValueId) -> Option<Kind<'_>> {
        let mut is_mean = false;
        loop {
            value = self.earlier(value).last()?;
            let node = self.graph.producer(value)?;
            let (slot, _) = node.bindings().find(|&(slot, own)| own == value && slot.role() == Role::Output)?;
            if let Some(flag) = slot.flags.iter().find(|flag| KINDS.contains(flag)) {
                return (!is_mean || *flag == Flag::Probabilities).then_some(Kind { flag, node, value });
            }
            is_mean =
                node.operator.0.reduction() == Some(Reduced::Mean) && self.graph.linearity(node) == Linearity::Sum;
            value = node.reads().next().filter(|_| is_mean)?;
        }
    }

    /// How `node`, which must not be a view, combines the positions along an axis of its operand `value`.
    pub fn mixing(&self, node: &Node, value: ValueId, axis: usize) -> Mixing {
        match node.bindings().find(|&(_, own)| own == value).filter(|_| node.construct().is_none()) {
            Some((slot, _)) => self.graph.mixing(node, slot, self.tensor(value), axis),
            None => Mixing::Unknown,
        }
    }

    /// The axes of the operand `value` that `node` treats as `mixing` says.
    pub fn axes_where(&self, node: &Node, value: ValueId, mixing: Mixing) -> impl Iterator<Item = usize> {
        (0..self.tensor(value).rank()).filter(move |&axis| self.mixing(node, value, axis) == mixing)
    }

    /// Where an axis of the operand `from` is in the output `to` of the same node, if it is still there.
    pub fn carried(&self, node: &Node, (from, axis): (ValueId, usize), to: ValueId) -> Option<usize> {
        let (before, after) = (self.tensor(from), self.tensor(to));
        let place = match node.operator.0.view(before, node.outputs().position(|own| own == to)?) {
            _ if node.construct().is_some() => None,
            Some(View::Slice { .. }) => Some(axis),
            Some(view) => viewed_axis(&view, before, after, axis),
            None => match self.mixing(node, from, axis) {
                Mixing::ApartAt(place) => Some(place),
                Mixing::Summed => None,
                _ => {
                    let slot = |value| node.bindings().find(|&(_, own)| own == value).map(|(slot, _)| slot);
                    labelled(slot(to)?, after.rank(), label(slot(from)?, before.rank(), axis))
                }
            },
        };
        place.filter(|&place| place < after.rank())
    }
}

/// The name by which the user has called a node.
pub(super) fn name(node: &Node) -> &'static str {
    node.origin.defining.unwrap_or(node.signature().name())
}

/// Whether a node disturbs its one operand at random while training, as dropout does.
pub(super) fn is_noise(node: &Node) -> bool {
    node.signature().takes(Argument::Mode) && node.signature().takes(Argument::Random) && node.reads().count() == 1
}

/// The first value with the same elements as `value`, in the same order.
pub(super) fn same(graph: &GraphData, value: ValueId) -> ValueId {
    behind(graph, value, |view, [from, to]| {
        let keeps_order = if let View::Permute(order) = view { order.is_sorted() } else { true };
        keeps_order && from.count() == to.count() && from.element() == to.element()
    })
}

/// Goes back from `value` through the views that are `wanted`, given the types before and after each.
pub(super) fn behind(graph: &GraphData, value: ValueId, wanted: fn(&View, [&TensorType; 2]) -> bool) -> ValueId {
    let viewed = |&value: &ValueId| {
        let node = graph.producer(value).filter(|node| node.construct().is_none())?;
        let (x, position) = (node.reads().next()?, node.outputs().position(|own| own == value)?);
        let [from, to] = [x, value].map(|own| &graph.values[own].largest);
        wanted(&node.operator.0.view(from, position)?, [from, to]).then_some(x)
    };
    std::iter::successors(Some(value), viewed).last().unwrap_or(value)
}
