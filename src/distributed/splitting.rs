//! Places the parallel operators in an unchanged model, from a choice of how each layer is split.
//!
//! What a split layer makes stays split for as long as the operators after it allow, and is gathered where one needs it whole. So
//! a layer that splits its outputs, followed by one that splits its inputs, costs just one sum in each direction.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::choices::Choices;
use super::outline::Outline;
use super::strategy::Split;
use crate::graph::rewrite::Rewrite;
use crate::graph::{GraphData, Marks, Node, SizeRef, SourceKind, ValueId};
use crate::ops::parallel::rules::{Axes, along};
use crate::ops::parallel::{Combine, Reduce, Repartition, Replicate};
use crate::ops::spread::common_divisor;
use crate::task::{DynOperator, Role};
use crate::{Graph, Result};

/// A parallel operator that is put before a node or after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Change {
    Combine,
    Repartition(usize),
    Replicate,
    Reduce,
}

/// How a node runs when each rank has only a part of its tensors.
pub(crate) struct SplitRule {
    /// For each value in the node's slots, the axis that is split, if one is.
    pub axes: Vec<Option<usize>>,
    /// Whether the node's output is a partial sum, of which each rank has one term.
    pub sums: bool,
    /// Into how many equal pieces all those axes can be cut.
    pub pieces: usize,
}

/// Works out which nodes and values of a graph are split, given the splits of its layers. It caches the operators'
/// answers, since the search tries many choices on one graph.
pub(crate) struct Splitter<'o> {
    outline: &'o Outline,
    pub has_gradient: Vec<bool>,
    /// For each node, its position among the layers, if it is a layer.
    layers: Vec<Option<usize>>,
    ways: RefCell<HashMap<[usize; 3], Option<Rc<SplitRule>>>>,
}

/// Which nodes and values are split, for one choice of the layers' splits.
///
/// Values that meet in a node must be divided among the ranks at the same positions. Such a set of values shares a
/// *cut*.
pub(crate) struct Flow {
    /// For each node that is split: how it runs, and the index of its cut.
    pub nodes: Vec<Option<(Rc<SplitRule>, usize)>>,
    /// For each value that is split as its node computes it: the axis, and the index of its cut.
    values: Vec<Option<(usize, usize)>>,
    /// A union-find forest of the cuts. Each entry has the index of its parent, or its own if it is a root, and the
    /// number of equal pieces that its axes can be cut into.
    cuts: Vec<(usize, usize)>,
}

impl Flow {
    fn root(&self, mut cut: usize) -> usize {
        while self.cuts[cut].0 != cut {
            cut = self.cuts[cut].0;
        }
        cut
    }

    /// The part of a node's work that falls to the busiest of so many `ranks`.
    pub fn share(&self, node: usize, ranks: usize) -> f64 {
        let pieces = self.nodes[node].as_ref().map_or(1, |&(_, cut)| self.cuts[self.root(cut)].1);
        pieces.div_ceil(ranks) as f64 / pieces as f64
    }

    pub fn is_split(&self, value: ValueId) -> bool {
        self.values[value].is_some()
    }
}

impl<'o> Splitter<'o> {
    pub fn new(outline: &'o Outline) -> Self {
        let (graph, mut layers) = (&outline.graph.0, vec![None; outline.graph.0.nodes.len()]);
        outline.layers.iter().enumerate().for_each(|(index, layer)| layers[layer.node] = Some(index));
        let has_gradient = graph.depending(|source| matches!(graph.sources[source].kind, SourceKind::Weight(_)));
        Self { outline, has_gradient, layers, ways: RefCell::default() }
    }

    fn graph(&self) -> &'o GraphData {
        &self.outline.graph.0
    }

    /// How a node runs if the value at position `binding` is split along `axis`. `None` if it cannot.
    fn way(&self, node: &Node, binding: usize, axis: usize) -> Option<Rc<SplitRule>> {
        let find = || {
            let Axes(axes) =
                along(self.graph(), node, binding, axis).filter(|_| !self.outline.nested.contains(&node.id))?;
            let (mut pieces, mut sums) = (0, false);
            for ((slot, value), axis) in node.bindings().zip(&axes) {
                match axis.map(|axis| self.outline.spans.size(value, axis)) {
                    Some(Some(SizeRef::Fixed(size))) => pieces = common_divisor(pieces, size),
                    Some(_) => return None,
                    None => sums |= slot.role() == Role::Output,
                }
            }
            Some(Rc::new(SplitRule { axes, sums, pieces }))
        };
        self.ways.borrow_mut().entry([node.id, binding, axis]).or_insert_with(find).clone()
    }

    /// How a layer runs if so many `ranks` split it in this way. `None` if they cannot.
    pub fn layer(&self, layer: usize, split: Split, ranks: usize) -> Option<Rc<SplitRule>> {
        let (node, weight) = (&self.graph().nodes[self.outline.layers[layer].node], self.outline.layers[layer].weight);
        let rank = self.graph().values[node.bindings().nth(weight)?.1].largest.rank();
        let is_possible = split != Split::Whole && ranks > 1 && rank > 1 && !node.operator.0.is_view();
        let mut ways = (0..2).filter(|_| is_possible).filter_map(|axis| self.way(node, weight, axis));
        ways.find(|way| way.sums == (split == Split::Inputs) && way.pieces >= ranks)
    }

    /// Whether a split node can take this whole operand with no parallel operator placed before it. That holds if the
    /// operand gets no gradient here, or if it depends on no input, as a weight does.
    fn is_free(&self, node: &Node, slot: &crate::task::Slot, value: ValueId) -> bool {
        self.outline.is_parameter[value] || !self.has_gradient[value] || !node.has_gradient(slot)
    }

    /// Follows the splits through the graph, for a group of so many `ranks`. `splits` has an entry for each layer.
    pub fn follow(&self, splits: &[Split], ranks: usize) -> Flow {
        let graph = self.graph();
        let mut flow =
            Flow { nodes: vec![None; graph.nodes.len()], values: vec![None; graph.values.len()], cuts: Vec::new() };
        for node in &graph.nodes {
            let chosen = self.layers[node.id].and_then(|layer| self.layer(layer, splits[layer], ranks));
            let Some(way) = chosen.or_else(|| self.passing(node, &flow)) else { continue };
            let (cut, mut pieces) = (flow.cuts.len(), way.pieces);
            let joined = node.bindings().zip(&way.axes).filter_map(|((_, value), axis)| {
                flow.values[value].filter(|(own, _)| Some(*own) == *axis).map(|(_, cut)| flow.root(cut))
            });
            let joined = smallvec::SmallVec::<[_; 4]>::from_iter(joined);
            joined.iter().for_each(|&other| pieces = common_divisor(pieces, flow.cuts[other].1));
            if pieces < ranks {
                continue;
            }
            flow.cuts.push((cut, pieces));
            joined.into_iter().for_each(|other| flow.cuts[other].0 = cut);
            for ((_, value), axis) in
                node.bindings().zip(&way.axes).filter(|((slot, _), _)| slot.role() == Role::Output)
            {
                flow.values[value] = axis.map(|axis| (axis, cut));
            }
            flow.nodes[node.id] = Some((way, cut));
        }
        flow
    }

    /// How a node runs if it keeps split what reaches it split. `None` if no operand is split, or if the ranks would
    /// have to communicate.
    fn passing(&self, node: &Node, flow: &Flow) -> Option<Rc<SplitRule>> {
        let (binding, (axis, _)) =
            node.bindings().enumerate().find_map(|(at, (_, value))| Some((at, flow.values[value]?)))?;
        let way = self.way(node, binding, axis).filter(|way| !way.sums)?;
        let mut operands = node.bindings().zip(&way.axes).filter(|((slot, _), _)| slot.role().is_read());
        let fits = operands.all(|((slot, value), wanted)| match flow.values[value] {
            Some((axis, _)) => *wanted == Some(axis),
            None => self.is_free(node, slot, value) && (wanted.is_some() || !self.has_gradient[value]),
        });
        fits.then_some(way)
    }

    /// The parallel operators that each value in a node's slots goes through: an operand before the node, and an output
    /// after it.
    pub fn changes<'a>(
        &'a self,
        node: &'a Node,
        flow: &'a Flow,
    ) -> impl Iterator<Item = (ValueId, [Option<Change>; 2])> + 'a {
        let way = flow.nodes[node.id].as_ref().map(|(way, _)| &**way);
        let weight = self.layers[node.id].map(|layer| self.outline.layers[layer].weight);
        node.bindings().enumerate().map(move |(position, (slot, value))| {
            let (has, wanted) = (flow.values[value].map(|(axis, _)| axis), way.and_then(|way| way.axes[position]));
            if !slot.role().is_read() {
                let is_partial = slot.role() == Role::Output && way.is_some_and(|way| way.sums);
                return (value, [None, is_partial.then_some(Change::Reduce)]);
            }
            let then = match (way, wanted) {
                _ if has.is_some() && has == wanted => return (value, [None; 2]),
                // The weight is always repartitioned, since it may be the only operand that shows that the layer is
                // split.
                (_, Some(axis)) if weight == Some(position) => Some(Change::Repartition(axis)),
                _ if self.is_free(node, slot, value) => None,
                (_, Some(axis)) => Some(Change::Repartition(axis)),
                (Some(way), None) if !way.sums => Some(Change::Replicate),
                _ => None,
            };
            (value, [has.map(|_| Change::Combine), then])
        })
    }
}

/// The model with the `choices` written into it. The parallel operators are placed, each node has the number of its
/// block as its `unit` mark, and the blocks to be recomputed are marked.
pub(super) fn annotate(outline: &Outline, choices: &Choices) -> Result<Graph> {
    let (graph, splitter) = (&*outline.graph.0, Splitter::new(outline));
    let (flow, mut rewrite) = (splitter.follow(&choices.splits, choices.tensor), Rewrite::like(graph));
    let users_blocks = graph.nodes.iter().filter_map(|node| node.marks.block).max().map_or(0, |block| block + 1);
    let (mut made, mut changed) = (Vec::from_iter(0..graph.values.len()), HashMap::default());
    for node in &graph.nodes {
        let unit = outline.block_of(node.id);
        let block = choices.blocks[unit].recomputes.then_some(users_blocks + unit).or(node.marks.block);
        let mut new = Node { marks: Marks { unit: Some(unit), block, ..node.marks }, ..node.clone() };
        let mut change = |rewrite: &mut Rewrite, value: ValueId, change: Change| {
            if let Some(&known) = changed.get(&(value, change)) {
                return Ok(known);
            }
            let operator: DynOperator = match change {
                Change::Combine => Combine.into(),
                Change::Repartition(axis) => Repartition::new(axis).into(),
                Change::Replicate => Replicate.into(),
                Change::Reduce => Reduce.into(),
            };
            let marks = Marks { unit: Some(unit), block, ..Marks::default() };
            rewrite.convert(node, operator, value, marks).inspect(|&own| _ = changed.insert((value, change), own))
        };
        let changes = Vec::from_iter(splitter.changes(node, &flow));
        let places = new.slots.iter_mut().flatten().zip(node.bindings()).zip(&changes);
        for ((place, _), (value, changes)) in places.filter(|((_, (slot, _)), _)| slot.role().is_read()) {
            *place = changes.iter().flatten().try_fold(made[*value], |value, &own| change(&mut rewrite, value, own))?;
        }
        rewrite.push(new, node.id);
        for &(value, _) in changes.iter().filter(|(_, changes)| changes[1] == Some(Change::Reduce)) {
            made[value] = change(&mut rewrite, value, Change::Reduce)?;
        }
    }
    rewrite.graph.outputs.iter_mut().for_each(|(_, value)| *value = made[*value]);
    Ok(Graph(Arc::new(rewrite.graph)))
}
