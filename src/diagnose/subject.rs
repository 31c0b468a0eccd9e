//! A copy of all that a session's next step depends on. Every check starts from it, and none touches the session.

use std::sync::Arc;

use super::batch::Batch;
use super::{Finding, Symptom};
use crate::engine::{Counts, Engine, Freezing, Group, Model, Settings};
use crate::error::ensure;
use crate::graph::rewrite::Rewrite;
use crate::graph::{GraphData, Literal, Node, SourceKind, ValueId};
use crate::optim::Schedule;
use crate::plan::names;
use crate::session::options::Options;
use crate::traced::Recorded;
use crate::weights::{Provenance, Table};
use crate::{Device, Feed, Graph, Result, Weights};

/// The model, the batch and the weights under examination.
pub(super) struct Subject {
    /// The model at the sizes of the batch. Its one output is the loss.
    pub graph: Graph,
    pub loss: ValueId,
    pub batch: Batch,
    /// The name of each node as a layer.
    pub names: Vec<String>,
    /// For each source, whether it is a weight that the step changes.
    pub is_trained: Vec<bool>,
    /// The names of the other weights, and of the running statistics that are frozen.
    pub frozen: Vec<String>,
    /// Nothing has trained, loaded or set a weight since it was drawn.
    pub is_untrained: bool,
    pub weights: Weights,
    pub groups: Vec<Group>,
    pub rates: Vec<f32>,
    pub schedule: Schedule,
    pub optimizer_states: Table,
    pub counts: Counts,
    /// The session's settings, but with one device, whose limit does not count the copies.
    pub settings: Settings,
}

impl Subject {
    pub fn of_model(model: &Model, feed: &Feed<'_>) -> Result<Self> {
        let (graph, mut available, mut variables) = (model.graph(), Vec::new(), Vec::new());
        feed.resolve(graph, &mut available, &mut variables)?;
        let computable = graph.computable(&available);
        let runs = Vec::from_iter(graph.nodes.iter().map(|node| node.operands().all(|value| computable[value])));
        let mut fixed = Rewrite::of(graph, graph.types_at(&variables, &runs)?);
        graph.nodes.iter().for_each(|node| fixed.keep(node, |value| value));
        let data = feed.entries.iter().map(|(key, bytes)| (key.index, Literal::new(bytes.host().unwrap_or(&[]))));
        let loss = model.passes.objective().expect("a session with an optimizer has a loss").value;
        Self::new(fixed.graph, loss, Batch(data.collect()), &model.engine, &model.freezing)
    }

    /// The subject for a recorded trace. A trace holds its data as constants, which become inputs here.
    pub fn of_trace(Recorded { trace, loss, data, engine, freezing }: Recorded<'_>) -> Result<Self> {
        let (mut graph, mut batch) = (trace.clone(), Vec::new());
        for (index, source) in graph.sources.iter_mut().enumerate().filter(|(_, source)| data.contains(&source.value)) {
            if let SourceKind::Constant(literal) = std::mem::replace(&mut source.kind, SourceKind::Input) {
                source.name = format!("data {}", batch.len() + 1);
                batch.push((index, literal));
            }
        }
        Self::new(graph, loss, Batch(batch), engine, freezing)
    }

    fn new(mut graph: GraphData, loss: ValueId, batch: Batch, engine: &Engine, freezing: &Freezing) -> Result<Self> {
        let (own, optimizers) = (engine.settings(), engine.optimizers());
        let fix = "diagnose a session that is not `parallel`";
        ensure!(own.mesh.world.count() == 1, Setting, "several ranks cannot diagnose a model together: {fix}");
        let is_empty = !batch.0.is_empty() && batch.0.iter().all(|(_, data)| data.bytes().is_empty());
        ensure!(!is_empty, Feed, "a batch without samples cannot be diagnosed: feed one of ordinary data");

        let device = engine.device().unlimited();
        let weights = engine.weights.snapshot(&device)?;
        // Drawing a weight is its first change.
        let is_untrained = weights.read().entries.iter().all(|entry| !entry.is_weight || entry.version <= 1);
        weights.write().entries.iter_mut().for_each(|entry| entry.provenance = Provenance::Settled);

        let reached = graph.reaching(&[loss]);
        let statistics = Vec::from_iter(graph.nodes.iter().flat_map(Node::statistics));
        let (mut is_trained, mut frozen) = (Vec::new(), Vec::new());
        for source in &graph.sources {
            let (is_weight, is_frozen) = (matches!(source.kind, SourceKind::Weight(_)), freezing.has(&source.name));
            let learns = is_weight && !is_frozen && reached[source.value];
            if (is_weight && !learns) || (is_frozen && statistics.contains(&source.value)) {
                frozen.push(source.name.clone());
            }
            is_trained.push(learns);
        }
        graph.outputs = vec![("loss".to_owned(), loss)];
        let discards = engine.counts.discards + u64::from(engine.counts.is_unfinished);
        Ok(Self {
            names: names::distinct(&graph.nodes),
            graph: Graph(Arc::new(graph)),
            loss,
            batch,
            is_trained,
            frozen,
            is_untrained: is_untrained && engine.counts.steps == 0,
            weights,
            groups: optimizers.groups.clone(),
            rates: optimizers.rates.clone(),
            schedule: optimizers.schedule.clone(),
            optimizer_states: optimizers.states.duplicate(&device)?,
            counts: Counts { discards, is_unfinished: false, ..engine.counts },
            settings: Settings {
                batching: own.batching.clone(),
                optimizations: own.optimizations.clone(),
                drawing: own.drawing,
                ..Settings::on(vec![device])
            },
        })
    }

    pub fn data(&self) -> &GraphData {
        &self.graph.0
    }

    pub fn device(&self) -> &Device {
        &self.settings.devices[0]
    }

    /// The options of a session that runs `graph` on `weights`, with the session's seed.
    pub fn options(&self, graph: Graph, weights: &Weights, has_backward: bool) -> Options {
        Options {
            settings: self.settings.clone(),
            weights: Some(weights.clone()),
            seed: Some(self.settings.drawing.seed),
            ..Options::new(graph, has_backward)
        }
    }

    /// A finding at a layer.
    pub fn finding(&self, symptom: Symptom, node: &Node, message: String) -> Finding {
        Finding { symptom, layer: Some(self.names[node.id].clone()), location: node.origin.location, message }
    }
}
