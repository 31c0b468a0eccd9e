//! A graph as a strategy sees it: its layers, and the blocks that they form.
//!
//! A *layer* is a node that computes with a weight. A *block* is a run of consecutive nodes, such as one residual
//! branch, that lies in one stage of a pipeline and is sharded or recomputed as a whole. Blocks start at the layers
//! where few activations are alive.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::spans::Spans;
use crate::Graph;
use crate::batching::{Batching, SampleAxes};
use crate::graph::construct::Construct;
use crate::graph::rewrite::Rewrite;
use crate::graph::{Definition, GraphData, Node, SizeRef, SourceKind, ValueId};
use crate::ops::spread;

/// A layer starts a new block unless places with fewer live activations lie both before it and after it, within this
/// many layers.
const NEARBY: usize = 8;

/// A graph's layers and blocks.
pub(crate) struct Outline {
    pub graph: Graph,
    pub layers: Vec<Layer>,
    /// The blocks, in order. Together they cover all nodes, and there is always at least one.
    pub blocks: Vec<Block>,
    pub spans: Spans,
    /// For each value, whether it depends on no input of the graph, as a weight does.
    pub is_parameter: Vec<bool>,
    /// The smallest range of nodes that covers every loop and every gradient inside the model. No block starts within
    /// it, and none of its nodes is split.
    pub nested: Range<usize>,
    /// The variable that counts the samples, if all inputs with an axis of samples use the same one.
    pub samples: Option<usize>,
}

/// A node that computes with weights.
pub(crate) struct Layer {
    pub name: String,
    pub node: usize,
    /// The position of the node's largest weight among the node's bindings.
    pub weight: usize,
}

pub(crate) struct Block {
    pub nodes: Range<usize>,
    pub layers: Range<usize>,
    pub can_start_stage: bool,
}

impl Outline {
    pub fn of(model: Graph, batching: &Batching) -> Self {
        let graph = &*model.0;
        let (spans, is_parameter, nested) = (Spans::of(graph, &[], &[]), spread::parameters(graph), nested(graph));
        let layers = layers(graph, &spans, &is_parameter);
        let is_activation = |value: ValueId| !is_parameter[value] && graph.values[value].largest.count() > 1;
        let alive = |layer: &Layer| spans.crossing(layer.node).filter(|&(value, _)| is_activation(value)).count();
        let alive = Vec::from_iter(layers.iter().map(alive));
        let starts_block = |&layer: &usize| {
            let has_fewer = |others: &[usize]| others.iter().any(|&other| other < alive[layer]);
            let (before, after) = (layer.saturating_sub(NEARBY)..layer, layer..alive.len().min(layer + NEARBY + 1));
            let is_nested = nested.start < layers[layer].node && layers[layer].node < nested.end;
            !(is_nested || has_fewer(&alive[before]) && has_fewer(&alive[after]))
        };
        let mut starts = vec![(0, 0)];
        starts.extend((1..layers.len()).filter(starts_block).map(|layer| (layers[layer].node, layer)));
        starts.push((graph.nodes.len(), layers.len()));
        let block = |ends: &[(usize, usize)]| Block {
            nodes: ends[0].0..ends[1].0,
            layers: ends[0].1..ends[1].1,
            can_start_stage: spans.crossing(ends[0].0).all(|(value, _)| spans.as_input(graph, value).is_some()),
        };
        let (blocks, samples) = (starts.windows(2).map(block).collect(), sample_variable(graph, batching));
        Self { graph: model, layers, blocks, spans, is_parameter, nested, samples }
    }

    /// The variable along which a feed can be cut into micro-batches. That is the one which counts the samples,
    /// provided that no source has it on any axis but the first.
    pub fn rows(&self) -> Option<usize> {
        let mut later = self.graph.0.sources.iter().flat_map(|source| source.sizes.iter().skip(1));
        self.samples.filter(|&samples| later.all(|size| *size != SizeRef::Variable(samples)))
    }

    /// The block that a node is in.
    pub fn block_of(&self, node: usize) -> usize {
        self.blocks.partition_point(|block| block.nodes.start <= node) - 1
    }

    /// The name of a block, which is that of its first layer.
    pub fn name_of(&self, block: usize) -> &str {
        self.layers.get(self.blocks[block].layers.start).map_or("", |layer| &layer.name)
    }
}

fn layers(graph: &GraphData, spans: &Spans, is_parameter: &[bool]) -> Vec<Layer> {
    let mut uses = HashMap::<ValueId, usize>::default();
    let layer = |node: &Node| {
        let as_weight = |(position, (_, value)): (usize, (_, ValueId))| {
            graph.source_of(value).filter(|own| matches!(own.kind, SourceKind::Weight(_))).map(|own| (position, own))
        };
        let weights = Vec::from_iter(node.bindings().enumerate().filter_map(as_weight));
        let (weight, _) = *weights.iter().rev().max_by_key(|(_, source)| graph.type_of(source).count())?;
        let first = weights[0].1;
        // A later node that reads the weight and no activation, as a penalty does, is not a layer of its own.
        let is_new = spans.values[first.value].is_some_and(|span| span.first == node.id);
        (is_new || node.reads().any(|value| !is_parameter[value])).then(|| {
            let count = uses.entry(first.value).and_modify(|count| *count += 1).or_insert(1);
            let name = if *count == 1 { first.name.clone() } else { format!("{}#{count}", first.name) };
            Layer { name, node: node.id, weight }
        })
    };
    graph.nodes.iter().filter_map(layer).collect()
}

fn nested(graph: &GraphData) -> Range<usize> {
    let constructs = || graph.nodes.iter().filter(|node| node.construct().is_some());
    // A gradient may differentiate any of the nodes before it, so its range starts at the first node.
    let start = |node: &Node| if node.construct() == Some(&Construct::Gradient) { 0 } else { node.id };
    constructs().map(start).min().unwrap_or(0)..constructs().next_back().map_or(0, |node| node.id + 1)
}

fn sample_variable(graph: &GraphData, batching: &Batching) -> Option<usize> {
    let axes = SampleAxes::of(graph, &batching.axes);
    let mut sizes = graph.sources.iter().filter_map(|own| Some(own.sizes[axes.find(own, graph.type_of(own))?]));
    let first @ SizeRef::Variable(variable) = sizes.next()? else { return None };
    sizes.all(|size| size == first).then_some(variable)
}

/// The model without the parallel operators that were placed by hand. Those change no value, so the result computes the
/// same.
pub(crate) fn without_parallel_operators(model: &Graph) -> Graph {
    if !model.0.nodes.iter().any(spread::is_parallel) {
        return model.clone();
    }
    let (mut rewrite, mut same) = (Rewrite::like(&model.0), Vec::from_iter(0..model.0.values.len()));
    for node in &model.0.nodes {
        match node.reads().zip(node.outputs()).next().filter(|_| spread::is_parallel(node)) {
            Some((input, output)) => {
                same[output] = same[input];
                rewrite.graph.values[output].definition = Definition::Sizes(Vec::new());
            }
            None => rewrite.keep(node, |value| same[value]),
        }
    }
    rewrite.resize_references(|value, axis| SizeRef::Of(same[value], axis));
    rewrite.graph.outputs.iter_mut().for_each(|(_, value)| *value = same[*value]);
    Graph(Arc::new(rewrite.graph))
}
