//! How each value of a graph lies across the ranks that split the model.
//!
//! A graph always describes the whole model, and its parallel operators change no value. They only say where values lie,
//! and this pass works out the rest. It does not depend on the number of ranks, so it runs at `build()`.

use super::rules::{self, Axes};
use crate::error::{bail, ensure};
use crate::graph::construct::Construct;
use crate::graph::{GraphData, Node, SourceKind, ValueId};
use crate::ops::{Reduce, Repartition, Replicate};
use crate::task::operator::GraphRule;
use crate::task::{Linearity, Role};
use crate::{Error, ErrorKind, Result};

/// How a value lies across the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Spread {
    /// Each has the value and its gradient.
    Whole,
    /// Each has the value, and a term of its gradient.
    Replica,
    /// Each has a run of positions along `axis`, of the value and of its gradient.
    Split { axis: usize, cut: Cut },
    /// Each has a term of the value, and its gradient.
    Partial,
}

/// Values with the same cut are split at the same places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cut(usize);

pub(crate) struct Spreads<'g> {
    graph: &'g GraphData,
    /// By value.
    pub values: Vec<Spread>,
    /// By node: how it takes each of its operands.
    pub operands: Vec<Vec<Spread>>,
    /// By value: whether a gradient can flow from it to a weight.
    pub has_gradient: Vec<bool>,
    /// Why the model runs only where one rank has all of it, if that is so.
    pub obstacle: Option<Error>,
    /// By value: whether it follows from no input, as a weight does.
    is_parameter: Vec<bool>,
    /// By cut: the one that it has been joined to, or itself; and the number of equal pieces that the ranks share out.
    cuts: Vec<(Cut, usize)>,
}

/// Fails if a graph uses values that lie across ranks in a way that would not compute what it says.
pub(super) const RULE: GraphRule = GraphRule {
    name: "spread",
    check: |graph| Spreads::of(graph.downcast_ref().expect("a rule is given a graph's data")).map(drop),
};

pub(crate) fn is_parallel(node: &Node) -> bool {
    node.operator.0.graph_rule().is_some_and(|rule| rule.name == RULE.name)
}

/// By value: whether it follows from no input, as a weight does.
pub(crate) fn parameters(graph: &GraphData) -> Vec<bool> {
    let given = Vec::from_iter(graph.sources.iter().map(|source| !matches!(source.kind, SourceKind::Input)));
    let mut is_parameter = graph.computable(&given);
    // A weight that is repeated along a variable axis takes only a size from the inputs.
    for node in &graph.nodes {
        let is = node.reads().all(|value| is_parameter[value]);
        node.outputs().for_each(|value| is_parameter[value] = is);
    }
    is_parameter
}

pub(crate) fn common_divisor(first: usize, second: usize) -> usize {
    if second == 0 { first } else { common_divisor(second, first % second) }
}

const PARTIAL: &str = "is a partial sum, of which each rank has one term: call `reduction()` on it first";

impl<'g> Spreads<'g> {
    pub fn of(graph: &'g GraphData) -> Result<Self> {
        let is_weight = |source: usize| matches!(graph.sources[source].kind, SourceKind::Weight(_));
        let mut spreads = Self {
            graph,
            values: vec![Spread::Whole; graph.values.len()],
            operands: Vec::new(),
            has_gradient: graph.depending(is_weight),
            obstacle: None,
            is_parameter: parameters(graph),
            cuts: Vec::new(),
        };
        for node in &graph.nodes {
            let all = spreads.follow(node).map_err(|error| node.blame(error))?;
            spreads.operands.push(Vec::new());
            for ((slot, value), spread) in node.bindings().zip(all) {
                match slot.role() {
                    Role::Output => spreads.values[value] = spread,
                    _ => spreads.operands[node.id].push(spread),
                }
            }
        }
        for (name, value) in graph.outputs.iter().filter(|(_, value)| spreads.values[*value] == Spread::Partial) {
            let error = Error::new(ErrorKind::Graph, format!("the output `{name}` {PARTIAL}"));
            graph.producer(*value).map_or(Ok(()), |node| Err(error.at(&node.origin)))?;
        }
        Ok(spreads)
    }

    /// The cut that stands for all that have been joined with this one.
    pub fn root(&self, mut cut: Cut) -> Cut {
        while self.cuts[cut.0].0 != cut {
            cut = self.cuts[cut.0].0;
        }
        cut
    }

    /// The number of equal pieces that the ranks share out. An axis of 4 heads of 8 features has 4, not 32.
    pub fn pieces(&self, cut: Cut) -> usize {
        self.cuts[self.root(cut).0].1
    }

    /// Has the two be split at the same places from now on.
    pub fn join(&mut self, cut: Cut, other: Cut) {
        let (root, other) = (self.root(cut), self.root(other));
        self.divide(root, self.pieces(other));
        self.cuts[other.0].0 = root;
    }

    /// Makes the pieces coarse enough to divide an axis of this size.
    fn divide(&mut self, cut: Cut, size: usize) {
        let root = self.root(cut);
        self.cuts[root.0].1 = common_divisor(self.pieces(cut), size);
    }

    fn new_cut(&mut self, value: ValueId, axis: usize) -> Cut {
        let cut = Cut(self.cuts.len());
        self.cuts.push((cut, self.graph.values[value].largest.axes()[axis].size()));
        cut
    }

    /// How the node takes or makes each value in its slots.
    fn follow(&mut self, node: &Node) -> Result<Vec<Spread>> {
        let bindings = Vec::from_iter(node.bindings());
        let spreads = Vec::from_iter(bindings.iter().map(|&(_, value)| self.values[value]));
        let first = |wanted: fn(&Spread) -> bool| spreads.iter().position(wanted);
        if is_parallel(node) {
            return Ok(vec![self.change(node, bindings[0].1)?; 2]);
        }
        if node.construct() == Some(&Construct::Gradient) {
            let mut between = self.graph.between(&node.slots[2], &node.slots[0]).into_iter();
            if between.any(|value| self.values[value] != Spread::Whole) {
                let message = "a gradient inside a model cannot flow through layers that ranks split: keep those \
                               layers whole, or use `Parallel::data()`";
                self.obstacle.get_or_insert(node.blame(Error::new(ErrorKind::Graph, message)));
            }
        }
        if let Some(partial) = first(|spread| *spread == Spread::Partial) {
            let are_all = node.reads().all(|value| self.values[value] == Spread::Partial);
            ensure!(
                are_all && self.graph.linearity(node) == Linearity::Sum,
                Graph,
                "`{}` {PARTIAL}",
                bindings[partial].0.name()
            );
            let each = |role| if role == Role::Size { Spread::Whole } else { Spread::Partial };
            return Ok(bindings.iter().map(|(slot, _)| each(slot.role())).collect());
        }
        let split = spreads.iter().enumerate().find_map(|(binding, spread)| match *spread {
            Spread::Split { axis, cut } => Some((binding, axis, cut)),
            _ => None,
        });
        if first(|spread| *spread != Spread::Whole).is_none() {
            return Ok(spreads);
        }
        ensure!(
            node.construct().is_none(),
            Graph,
            "a gradient inside a model, or a scan, needs whole tensors: `combine()` them first"
        );
        // A layer on a replica shares out its outputs, since there would be no point in every rank computing them all.
        let derived = || {
            let weight = rules::layer_weight(node).filter(|&weight| spreads[weight] == Spread::Whole)?;
            Some((weight, 0, self.new_cut(bindings[weight].1, 0)))
        };
        let Some((binding, axis, cut)) = split.or_else(derived) else {
            return self.take(node, &Axes::none(node), None);
        };
        match rules::along(self.graph, node, binding, axis) {
            Some(axes) => self.take(node, &axes, Some(cut)),
            None => {
                let (slot, value) = bindings[binding];
                let (name, axis) = (slot.name(), &self.graph.values[value].largest.axes()[axis]);
                bail!(
                    Graph,
                    "`{name}` is split across ranks along {axis}, which this needs whole: `combine()` it first"
                )
            }
        }
    }

    /// What a parallel operator makes of `value`.
    fn change(&mut self, node: &Node, value: ValueId) -> Result<Spread> {
        let (spread, operator) = (self.values[value], &node.operator);
        let is_reduction = operator.downcast::<Reduce>().is_some();
        ensure!(spread != Spread::Partial || is_reduction, Graph, "`x` {PARTIAL}");
        if let Some(&Repartition { axis }) = operator.downcast() {
            ensure!(!matches!(spread, Spread::Split { .. }), Graph, "`x` is split already: `combine()` it first");
            return Ok(Spread::Split { axis, cut: self.new_cut(value, axis) });
        }
        let is_replicate = operator.downcast::<Replicate>().is_some();
        match spread {
            Spread::Split { .. } if is_reduction || is_replicate => {
                bail!(Graph, "`x` is split across ranks, so each has only a part of it: call `combine()` on it")
            }
            Spread::Replica if !is_replicate => {
                bail!(Graph, "`x` is a replica, which no layer has split: use the tensor that it was replicated from")
            }
            _ => Ok(if is_replicate { Spread::Replica } else { Spread::Whole }),
        }
    }

    /// Has each rank run the node on its own part along `axes`, or on replicas if there is no cut.
    fn take(&mut self, node: &Node, axes: &Axes, cut: Option<Cut>) -> Result<Vec<Spread>> {
        let is_summed = cut.is_some()
            && node.bindings().zip(&axes.0).any(|((slot, _), axis)| slot.role() == Role::Output && axis.is_none());
        let each = |((slot, value), &axis): ((&crate::task::Slot, ValueId), &Option<usize>)| {
            let (name, tensor, has) = (slot.name(), &self.graph.values[value].largest, self.values[value]);
            let wanted = match axis.zip(cut) {
                Some((axis, cut)) => {
                    self.divide(cut, tensor.axes()[axis].size());
                    Spread::Split { axis, cut }
                }
                None if matches!(slot.role(), Role::Size | Role::State) => Spread::Whole,
                None if is_summed => Spread::Partial,
                None => Spread::Replica,
            };
            // Weights follow the data, and what has no gradient can be cut or copied without a word between ranks.
            let is_free = self.is_parameter[value] || !self.has_gradient[value] || !node.has_gradient(slot);
            match (has, wanted) {
                _ if !slot.role().is_read() => {}
                (Spread::Split { axis: own, cut: other }, Spread::Split { axis, cut }) if own == axis => {
                    self.join(cut, other)
                }
                (Spread::Split { axis, .. }, _) => bail!(
                    Graph,
                    "`{name}` is split across ranks along {}, and another operand along another axis: `combine()` one",
                    tensor.axes()[axis]
                ),
                (Spread::Replica, Spread::Partial) => {
                    bail!(Graph, "`{name}` is added to a partial sum: do not replicate it")
                }
                (Spread::Whole, Spread::Split { axis, .. }) if !is_free => bail!(
                    Graph,
                    "`{name}` is whole, but another operand is split across ranks: call `repartition` on its {}",
                    tensor.axes()[axis]
                ),
                (Spread::Whole, Spread::Replica) if !is_free => bail!(
                    Graph,
                    "each rank would have only a partial sum of the gradient of `{name}`: call `replicate()` on it"
                ),
                _ => {}
            }
            Ok(wanted)
        };
        node.bindings().zip(&axes.0).map(each).collect()
    }
}
