//! Reads the values that a graph has for the batch of the first step. Values that must be computed are computed in a
//! separate model that shares the weights, so the session is not affected.

use std::sync::Arc;

use super::facts::same;
use crate::engine::feed::Feed;
use crate::engine::{Backward, Engine, Freezing, Model, PassKind, Passes, Settings};
use crate::graph::keys::Key;
use crate::graph::{Definition, GraphData, Literal, Source, SourceKind, ValueId};
use crate::task::TensorType;
use crate::weights::{Initialisation, Provenance};
use crate::{Device, ElementType, Graph, Result, Weights};

pub(crate) struct Probe<'a> {
    graph: &'a GraphData,
    feed: &'a Feed<'a>,
    /// The size of each variable in the feed.
    variables: Vec<usize>,
    settings: &'a Settings,
    pub(super) weights: Weights,
}

/// The elements of a value, in row-major order.
pub(super) struct Numbers {
    pub values: Vec<f32>,
    pub sizes: Vec<usize>,
}

impl<'a> Probe<'a> {
    /// `None` if the feed does not fit the graph, which the step will report. A trace has an empty feed.
    pub fn new(graph: &'a GraphData, feed: &'a Feed<'a>, settings: &'a Settings, weights: &Weights) -> Option<Self> {
        let mut variables = Vec::new();
        feed.resolve(graph, &mut Vec::new(), &mut variables).ok()?;
        Some(Self { graph, feed, variables, settings, weights: weights.store() })
    }

    fn has_whole_weights(&self) -> bool {
        self.settings.mesh.model.count() == 1 && self.weights.read().entries.iter().all(|entry| entry.part.is_none())
    }

    /// The values of a weight, unless it is split across ranks or is too large to be worth a copy.
    pub(super) fn weight(&self, weight: &Source) -> Option<Vec<f32>> {
        const LARGEST: usize = 1 << 22;
        let is_wanted = self.has_whole_weights() && self.graph.type_of(weight).count() <= LARGEST;
        is_wanted.then(|| self.weights.get(&weight.name).ok())?
    }

    /// The elements of a value, in evaluation mode. `None` if they cannot be had.
    pub(super) fn values(&self, value: ValueId) -> Option<Numbers> {
        self.graph.values.get(value)?;
        let source = self.graph.source_of(same(self.graph, value));
        let Some(source) = source.filter(|source| !source.is_stored()) else {
            return self.compute(&[value], None)?.pop();
        };
        let wanted = self.graph.ancestors([value], true);
        let wanted = Vec::from_iter(self.graph.nodes.iter().map(|node| node.outputs().any(|own| wanted[own])));
        let tensor: &TensorType = &self.graph.types_at(&self.variables, &wanted).ok()?[value];
        Some(Numbers::new(tensor.element(), self.bytes(source)?, &tensor.sizes()))
    }

    /// The data of an input or a constant.
    pub(super) fn bytes(&self, source: &'a Source) -> Option<&'a [u8]> {
        data(self.graph, source, self.feed)
    }

    /// Computes the `wanted` values. `changed` may name a source, and the data to use in place of its own.
    pub(super) fn compute(&self, wanted: &[ValueId], changed: Option<(ValueId, &Literal)>) -> Option<Vec<Numbers>> {
        let is_possible = self.has_whole_weights() && wanted.iter().all(|&own| own < self.graph.values.len());
        is_possible.then(|| self.evaluate(wanted, changed).ok())?
    }

    fn evaluate(&self, wanted: &[ValueId], changed: Option<(ValueId, &Literal)>) -> Result<Vec<Numbers>> {
        let (mut graph, mut feed) = (self.graph.clone(), self.feed.replacing(None, &[]));
        graph.outputs = wanted.iter().map(|&value| (value.to_string(), value)).collect();
        if let Some((&Definition::Source(source), data)) =
            changed.map(|(own, data)| (&self.graph.values[own].definition, data))
        {
            match &mut graph.sources[source].kind {
                SourceKind::Constant(literal) => literal.clone_from(data),
                _ => {
                    feed = self
                        .feed
                        .replacing(self.feed.entries.iter().position(|(key, _)| key.index == source), data.bytes())
                }
            }
        }
        let settings = Settings {
            placement: self.settings.placement.clone(),
            drawing: Initialisation { provenance: Provenance::Nobody, adds: false, ..self.settings.drawing },
            ..Settings::on(self.settings.devices.iter().map(Device::unlimited).collect())
        };
        let keys = Vec::from_iter((0..wanted.len()).map(|index| Key { graph: graph.id, index }));
        let graph = Graph(Arc::new(graph));
        let passes = Passes::new(graph.clone(), Backward::None, &settings, 1);
        let mut model =
            Model::new(graph, passes, Engine::new(settings, self.weights.store(), None), Freezing::default());
        model.passes.select(&feed, PassKind::Evaluation, keys.iter().copied())?;
        model.evaluate(&feed, keys.iter().copied(), None)?;
        let read = |(&key, &value): (&Key, &ValueId)| {
            let (bytes, sizes) = model.output(key)?;
            Ok(Numbers::new(self.graph.values[value].largest.element(), bytes, sizes))
        };
        keys.iter().zip(wanted).map(read).collect()
    }
}

impl Numbers {
    fn new(element: ElementType, bytes: &[u8], sizes: &[usize]) -> Self {
        Self { values: elements(element, bytes).collect(), sizes: sizes.to_vec() }
    }

    /// The runs along the last axis.
    pub fn rows(&self) -> std::slice::Chunks<'_, f32> {
        self.values.chunks(self.sizes.last().map_or(1, |&width| width.max(1)))
    }
}

/// The bytes of a constant, or those that `feed` has on the host for an input.
pub(super) fn data<'a>(graph: &GraphData, source: &'a Source, feed: &Feed<'a>) -> Option<&'a [u8]> {
    if let SourceKind::Constant(literal) = &source.kind {
        return Some(literal.bytes());
    }
    let is_own = |key: &Key| key.graph == graph.id && graph.sources[key.index].value == source.value;
    feed.entries.iter().find(|(key, _)| is_own(key))?.1.host()
}

pub(super) fn elements(element: ElementType, bytes: &[u8]) -> impl Iterator<Item = f32> + Clone {
    bytes.chunks_exact(element.bytes()).map(move |each| element.read_as_f32(each))
}

/// The root of the mean square: how large some numbers typically are. It is NaN for none.
pub(super) fn typical(values: impl IntoIterator<Item = f32>) -> f32 {
    let (squares, count) =
        values.into_iter().fold((0.0, 0.0), |(sum, count), own| (sum + f64::from(own).powi(2), count + 1.0));
    (squares / count).sqrt() as f32
}
