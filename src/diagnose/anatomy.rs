//! The parts of a model, told apart by what they depend on: its layers, its predictions and the axis of its samples.

use super::subject::Subject;
use crate::ElementType;
use crate::batching::{BATCH, SampleAxes};
use crate::graph::axes::{label, labelled, viewed_axis};
use crate::graph::{GraphData, Node, Source, SourceKind, ValueId};
use crate::task::signature::Flag;
use crate::task::{Role, Slot, TensorType};

/// A model's layers, its predictions and the axis of its samples.
pub(super) struct ModelParts<'s> {
    graph: &'s GraphData,
    /// For each value: `is_fed` says whether it depends on the batch, and `is_learned` whether it depends on a weight.
    pub is_fed: Vec<bool>,
    pub is_learned: Vec<bool>,
    /// For each value, whether a layer reads it or something that is computed from it.
    pub is_hidden: Vec<bool>,
    /// The nodes on the way to the loss at which the batch meets a weight that is more than one number.
    pub layers: Vec<&'s Node>,
    pub predictions: Vec<Prediction<'s>>,
    pub samples: Option<Samples<'s>>,
}

/// An output of the model proper, at the place where the loss takes it over.
pub(super) struct Prediction<'s> {
    pub value: ValueId,
    pub reader: &'s Node,
    pub is_logits: bool,
    /// What it is compared with.
    pub target: Option<ValueId>,
}

/// The axis that counts samples.
pub(super) struct Samples<'s> {
    pub name: &'s str,
    pub count: usize,
    /// Whether the axis surely counts samples. If it is merely the first axis of some input, it might count something
    /// else, such as the nodes of a graph network.
    pub is_certain: bool,
}

impl<'s> ModelParts<'s> {
    pub fn of(subject: &'s Subject) -> Self {
        let graph = subject.data();
        let is_weight = |source: &Source| matches!(source.kind, SourceKind::Weight(_));
        // A model without inputs has its data in constants.
        let is_fed = following(graph, |source| match source.kind {
            SourceKind::Constant(_) => subject.batch.0.is_empty() && graph.type_of(source).rank() > 0,
            _ => !source.is_stored(),
        });
        let has_tensor = following(graph, |source| is_weight(source) && graph.type_of(source).count() > 1);
        let reached = graph.reaching(&[subject.loss]);
        let on_path = Vec::from_iter(graph.nodes.iter().filter(|node| node.outputs().any(|value| reached[value])));
        // A penalty is computed from weights too, but it is one number.
        let is_weight_of_a_layer =
            |value: ValueId| has_tensor[value] && !is_fed[value] && graph.values[value].largest.count() > 1;
        let layers = Vec::from_iter(
            on_path
                .iter()
                .copied()
                .filter(|node| node.reads().any(|value| is_fed[value]) && node.reads().any(is_weight_of_a_layer)),
        );
        let is_hidden = graph.ancestors(layers.iter().flat_map(|node| node.reads()), false);
        let (is_learned, samples) = (following(graph, is_weight), samples(subject));
        let mut anatomy = Self { graph, is_fed, is_learned, is_hidden, layers, predictions: Vec::new(), samples };
        anatomy.predictions = anatomy.find_predictions(&on_path);
        anatomy
    }

    /// After the last layer, a prediction is what goes into a slot for logits or beside one for a target. In a loss that
    /// is written by hand, it is what first meets the data again.
    fn find_predictions(&self, on_path: &[&'s Node]) -> Vec<Prediction<'s>> {
        let graph = self.graph;
        let tail =
            Vec::from_iter(on_path.iter().copied().filter(|node| node.outputs().all(|own| !self.is_hidden[own])));
        let may_predict = |value: ValueId| self.is_learned[value] && self.tensor(value).element() == ElementType::F32;
        let target = |node: &Node| node.reads().find(|&value| self.is_fed[value] && !self.is_learned[value]);
        let mut predictions = Vec::new();
        for &reader in &tail {
            let declared = reader.bindings().find(|(slot, _)| slot.has(&Flag::Target)).map(|(_, value)| value);
            let mut operands = reader.bindings().filter(|&(slot, value)| slot.role().is_read() && may_predict(value));
            let found =
                operands.find(|(slot, _)| slot.has(&Flag::Logits) || (declared.is_some() && !slot.has(&Flag::Target)));
            predictions.extend(found.map(|(slot, value)| {
                let (is_logits, target) = (slot.has(&Flag::Logits), declared.or_else(|| target(reader)));
                self.logits_behind(Prediction { value, reader, is_logits, target })
            }));
        }
        // By value: whether it lies before a prediction, or after one.
        let before = graph.ancestors(predictions.iter().map(|prediction| prediction.value), false);
        let mut after = vec![false; graph.values.len()];
        for &reader in &tail {
            let is_taken = predictions.iter().any(|prediction| prediction.reader.id == reader.id);
            let mut is_after = is_taken || reader.reads().any(|value| after[value]);
            let is_layer = self.layers.iter().any(|layer| layer.id == reader.id);
            if !is_after && !is_layer && reader.outputs().all(|value| !before[value]) {
                let mut operands = reader.differentiable(Role::is_read);
                let value = operands.find(|&value| may_predict(value) && self.is_fed[value]);
                if let Some((value, target)) = value.zip(target(reader)) {
                    predictions.push(self.logits_behind(Prediction {
                        value,
                        reader,
                        is_logits: false,
                        target: Some(target),
                    }));
                    is_after = true;
                }
            }
            reader.outputs().for_each(|value| after[value] = is_after);
        }
        predictions
    }

    /// A prediction of probabilities, or of their logarithms, as the logits that they were made from, which can take any value.
    fn logits_behind(&self, prediction: Prediction<'s>) -> Prediction<'s> {
        let mut node = self.graph.producer(prediction.value);
        while let Some(view) = node.filter(|node| node.operator.0.is_view()) {
            node = view.reads().next().and_then(|value| self.graph.producer(value));
        }
        let is_made = |slot: &Slot| {
            slot.role() == Role::Output && (slot.has(&Flag::Probabilities) || slot.has(&Flag::LogProbabilities))
        };
        let reader = node.filter(|node| !prediction.is_logits && node.bindings().any(|(slot, _)| is_made(slot)));
        match reader.zip(reader.and_then(|reader| reader.reads().next())) {
            Some((reader, value)) => Prediction { value, reader, is_logits: true, ..prediction },
            None => prediction,
        }
    }

    pub fn tensor(&self, value: ValueId) -> &'s TensorType {
        &self.graph.values[value].largest
    }

    /// The position of the first axis of this name in a value.
    pub fn axis_named(&self, value: ValueId, name: &str) -> Option<usize> {
        self.tensor(value).axes().iter().position(|axis| axis.name() == Some(name))
    }

    /// For each value, the position of the axis of this name, or of the one that it has been renamed to on the way.
    pub fn follow(&self, name: &str) -> Vec<Option<usize>> {
        let mut axes = Vec::from_iter((0..self.graph.values.len()).map(|value| self.axis_named(value, name)));
        for node in &self.graph.nodes {
            let outputs = node.bindings().filter(|(slot, _)| slot.role() == Role::Output);
            for (position, (slot, output)) in outputs.enumerate() {
                let to = self.tensor(output);
                let tied = node.bindings().filter(|(slot, _)| slot.role().is_read()).find_map(|(own, input)| {
                    let (from, axis) = (self.tensor(input), axes[input].filter(|_| node.construct().is_none())?);
                    let tied = match node.operator.0.view(from, position) {
                        Some(view) => viewed_axis(&view, from, to, axis),
                        None => labelled(slot, to.rank(), label(own, from.rank(), axis)),
                    };
                    tied.filter(|&tied| to.axes()[tied].size() == from.axes()[axis].size())
                });
                axes[output] = axes[output].or(tied);
            }
        }
        axes
    }

    /// The position of the samples in a value.
    pub fn sample_axis(&self, value: ValueId) -> Option<usize> {
        let samples = self.samples.as_ref()?;
        self.axis_named(value, samples.name).filter(|&axis| self.tensor(value).axes()[axis].size() == samples.count)
    }

    /// The types of the weights.
    pub fn weights(&self) -> impl Iterator<Item = &'s TensorType> {
        let weights = self.graph.sources.iter().filter(|source| matches!(source.kind, SourceKind::Weight(_)));
        weights.map(|source| self.graph.type_of(source))
    }
}

/// For each value, whether it is computed from a source that passes the test.
fn following(graph: &GraphData, test: impl Fn(&Source) -> bool) -> Vec<bool> {
    let mut follows = vec![false; graph.values.len()];
    graph.sources.iter().for_each(|source| follows[source.value] = test(source));
    for node in &graph.nodes {
        let any = node.reads().any(|value| follows[value]);
        node.outputs().for_each(|value| follows[value] = any);
    }
    follows
}

fn samples(subject: &Subject) -> Option<Samples<'_>> {
    let (graph, named) = (subject.data(), &subject.settings.batching.axes);
    let (axes, inputs) =
        (SampleAxes::of(graph, named), || subject.batch.0.iter().map(|(index, _)| &graph.sources[*index]));
    let axis = inputs().find_map(|input| graph.type_of(input).axes().iter().find(|axis| axes.has(axis)))?;
    let is_in_all = inputs().all(|input| graph.type_of(input).axes().iter().filter(|own| *own == axis).count() == 1);
    let name = axis.name()?;
    Some(Samples { name, count: axis.size(), is_certain: name == BATCH || !named.is_empty() || is_in_all })
}
