//! Low-rank adaptation (Hu et al., 2021), as a pass over a graph.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use crate::axis::AnyShape;
use crate::builder::copying::GraphCopy;
use crate::error::ensure;
use crate::graph::names::{check_pattern, chooses};
use crate::graph::{GraphData, Node, Source, SourceKind, ValueId};
use crate::lint::Lint;
use crate::ops::{Add, Cast, Conv2d, Linear};
use crate::task::DynOperator;
use crate::weights::Start;
use crate::{AnyTensor, ElementType, Graph, Init, Result};

/// The pattern that chooses the weights of all adapters.
pub(crate) const ADAPTERS: &str = "*.lora_A|*.lora_B";

/// Fine-tunes a model without changing its weights. Each chosen layer gets an adapter: two small matrices `A` and `B`, with
/// which it computes `(W + scale B A) x` in place of `W x`. `B` starts as zeros, so the model starts as it was.
///
/// Give it to a session's builder, with [`lora`](crate::session::SessionBuilder::lora).
#[derive(Clone)]
#[must_use]
pub struct Lora {
    pub(crate) layers: String,
    pub(crate) rank: usize,
    pub(crate) alpha: f32,
    pub(crate) dropout: f32,
    /// The patterns of the other weights that learn.
    pub(crate) trained: Vec<String>,
    /// The values of an adapter that was read from a folder.
    pub(crate) saved: Option<Arc<dyn Start>>,
}

/// What the pass has done to a session's graph.
pub(crate) struct Adaptation {
    pub lora: Lora,
    /// The graph without adapters.
    pub base: Graph,
    pub layers: BTreeSet<String>,
}

impl Lora {
    /// Adapters of this `rank` for the linear layers and the `conv2d` layers that the pattern `layers` chooses, such as
    /// `*.q_proj|*.v_proj`. A layer whose weight is tied to an embedding gets none, and nor does one with groups.
    pub fn new(layers: impl Into<String>, rank: usize) -> Self {
        Self { layers: layers.into(), rank, alpha: rank as f32, dropout: 0.0, trained: Vec::new(), saved: None }
    }

    /// Makes the scale `alpha / rank`. By default it is 1.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// In training, drops each input of an adapter with this chance.
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// The weights that `pattern` chooses learn too, as those of a new last layer must. They are saved with the adapters.
    pub fn also_train(mut self, pattern: impl Into<String>) -> Self {
        self.trained.push(pattern.into());
        self
    }

    pub(crate) fn scale(&self) -> f32 {
        self.alpha / self.rank as f32
    }

    /// The graph with adapters, and what has been done to it.
    pub(crate) fn apply(&self, graph: &Graph) -> Result<(Graph, Adaptation)> {
        let Self { rank, alpha, .. } = *self;
        ensure!(rank > 0, Setting, "the rank of an adapter is 0: give at least 1");
        ensure!(alpha.is_finite() && alpha > 0.0, Setting, "an adapter's alpha is {alpha}, but must be above 0");
        let fix = "use the graph without them, and one `Lora`";
        ensure!(!has_adapters(graph), Setting, "the model has adapters already: {fix}");
        let all = adaptable_layers(&graph.0);
        check_pattern(&self.layers, "layer that can have an adapter", all.iter().copied())?;
        let layers = all.into_iter().filter(|layer| chooses(&self.layers, layer)).map(str::to_owned).collect();
        let adaptation = Adaptation { lora: self.clone(), base: graph.clone(), layers };
        Ok((adaptation.apply(graph)?, adaptation))
    }

    /// `y + scale B A x`, for a layer whose weight has these sizes.
    fn adapted<'g>(&self, layer: &DynOperator, sizes: &[usize], x: AnyTensor<'g>, y: AnyTensor<'g>) -> AnyTensor<'g> {
        let (g, element) = (x.graph(), y.tensor_type().map_or(ElementType::F32, |own| own.element()));
        let cast = |x: AnyTensor<'g>, to| if element == ElementType::F32 { x } else { x.apply(Cast::new(to)).first() };
        // After a convolution, `B` is one with a window of 1×1.
        let second = if sizes.len() == 2 { Linear.into() } else { DynOperator::from(Conv2d::default()) };
        let first_sizes = [&[self.rank], &sizes[1..]].concat();
        let second_sizes = [vec![sizes[0], self.rank], vec![1; sizes.len() - 2]].concat();

        let x = cast(x, ElementType::F32).typed::<AnyShape, f32>().scope("lora_dropout", |x| x.dropout(self.dropout));
        let narrow = g.scope("lora_A", || {
            let weight = g.weight("weight", first_sizes, Init::layer_default(sizes[1..].iter().product()));
            x.apply(layer.clone()).bind("weight", weight).first()
        });
        let narrow = narrow.typed::<AnyShape, f32>() * self.scale();
        let change = g.scope("lora_B", || {
            let weight = g.weight("weight", second_sizes, Init::zeros());
            narrow.apply(second).bind("weight", weight).first()
        });
        y.apply(Add).bind("b", cast(change, element)).first()
    }
}

impl Adaptation {
    /// Gives their adapters to those of the layers that `graph` has.
    pub fn apply(&self, graph: &Graph) -> Result<Graph> {
        let mut copying = GraphCopy::start(&graph.0, |_, limit| limit)?;
        for node in &graph.0.nodes {
            copying.node(node)?;
            if let Some((layer, weight)) = layer_of(&graph.0, node).filter(|(layer, _)| self.layers.contains(*layer)) {
                let (x, sizes) = (bound(node, "x").expect("a layer has an input"), graph.0.type_of(weight).sizes());
                copying.follow((node, x), layer, |x, y| {
                    // Two linear layers in a row, of which one is all zeros, are what an adapter is.
                    let adapted = || self.lora.adapted(&node.operator, &sizes, x, y);
                    x.graph().allow(Lint::StackedLinear, || x.graph().allow(Lint::EqualUnits, adapted))
                })?;
            }
        }
        copying.finish()
    }
}

pub(crate) fn has_adapters(graph: &Graph) -> bool {
    graph.weights().any(|(name, _)| chooses(ADAPTERS, name))
}

fn bound(node: &Node, slot: &str) -> Option<ValueId> {
    node.bindings().find(|(own, _)| own.name() == slot).map(|(_, value)| value)
}

/// The name and the weight of a linear layer, or of a convolution without groups. The name is the weight's, less a `.weight`.
fn layer_of<'a>(graph: &'a GraphData, node: &Node) -> Option<(&'a str, &'a Source)> {
    let operator = node.operator.as_any();
    let is_product = operator.is::<Linear>() || operator.downcast_ref::<Conv2d>().is_some_and(|conv| conv.groups == 1);
    let weight = bound(node, "weight").filter(|_| is_product)?;
    let cast = graph.producer(weight).filter(|node| node.operator.as_any().is::<Cast>());
    let source = graph.source_of(cast.and_then(|cast| cast.reads().next()).unwrap_or(weight))?;
    let name = source.name.strip_suffix(".weight").unwrap_or(&source.name);
    matches!(source.kind, SourceKind::Weight(_)).then_some((name, source))
}

/// The layers whose adapter can be merged into their weight, because nothing else reads that.
fn adaptable_layers(graph: &GraphData) -> BTreeSet<&str> {
    let others =
        graph.nodes.iter().filter(|node| layer_of(graph, node).is_none() && !node.operator.as_any().is::<Cast>());
    let read_elsewhere: HashSet<ValueId> = others.flat_map(Node::reads).collect();
    let layers = graph.nodes.iter().filter_map(|node| layer_of(graph, node));
    layers.filter(|(_, weight)| !read_elsewhere.contains(&weight.value)).map(|(layer, _)| layer).collect()
}

impl fmt::Debug for Lora {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lora").field("layers", &self.layers).field("rank", &self.rank).finish_non_exhaustive()
    }
}
