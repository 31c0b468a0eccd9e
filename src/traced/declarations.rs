//! The weights and states that a session's traces have declared, and which of them are frozen.

use std::ops::Range;

use super::pipeline::Pipeline;
use crate::distributed::{Parallel, share_declarations};
use crate::engine::{Engine, Freezing, Parameter};
use crate::error::Origin;
use crate::graph::draft::Draft;
use crate::graph::names::check_pattern;
use crate::graph::{Graph, GraphData, SizeRef, Source, SourceKind};
use crate::weights::Initialisation;
use crate::{Error, Result, Weights};

pub(crate) struct Declarations {
    /// A graph of nothing but sources. The position of each is the id of its parameter in the engine.
    all: Draft,
    /// Whether each parameter is frozen, by its id.
    frozen: Vec<bool>,
    pub freezing: Freezing,
    /// The prefixes that the session's builder has frozen. They stay here until each has been seen to name a weight.
    unchecked: Vec<(String, Origin)>,
    /// For each source of the open trace that has been linked so far, the id of its parameter, if it is a weight or a
    /// state.
    ids: Vec<Option<usize>>,
    /// How many of the declarations the other ranks know of.
    shared: usize,
    /// How many declarations there were when the run started, with its first step or by resuming. `None` until it has
    /// started with at least one.
    initial: Option<usize>,
}

impl Declarations {
    pub(super) fn new(frozen: Vec<(String, Origin)>) -> Self {
        let (freezing, all) = (Freezing::of(frozen.iter().map(|(prefix, _)| prefix)), Draft::new());
        Self { all, frozen: Vec::new(), freezing, unchecked: frozen, ids: Vec::new(), shared: 0, initial: None }
    }

    pub fn count(&self) -> usize {
        self.all.graph.sources.len()
    }

    pub(super) fn forget_trace(&mut self) {
        self.ids.clear();
    }

    /// The id of a weight or a state of the open trace.
    pub(super) fn id(&self, source: usize) -> usize {
        self.ids[source].expect("the source has been linked")
    }

    pub(super) fn named(&self, name: &str) -> Option<usize> {
        self.all.source_named(name).map(|source| source.value)
    }

    fn find(&self, graph: &GraphData, source: &Source) -> Option<usize> {
        let id = self.named(&source.name).filter(|_| source.is_stored())?;
        self.all.graph.values[id].largest.is_like(graph.type_of(source)).then_some(id)
    }

    /// Finds or creates the parameters of the trace's sources that are new since the last call. It waits for the queued
    /// steps only if it meets a weight or a state that no trace has declared before.
    pub(super) fn link(&mut self, trace: &GraphData, pipeline: &mut Pipeline, drawing: Initialisation) -> Result<()> {
        let first = self.ids.len();
        for source in &trace.sources[first..] {
            let mut id = self.find(trace, source);
            if id.is_none() && source.is_stored() {
                id = self.declare(&mut pipeline.idle().engine, trace, drawing).map(|()| self.find(trace, source))?;
            }
            self.ids.push(id);
        }
        Ok(())
    }

    /// Finds or makes each new weight and state of `graph` in the store, and gives it a parameter in the engine.
    pub fn declare(&mut self, engine: &mut Engine, graph: &GraphData, drawing: Initialisation) -> Result<()> {
        let home = |source: usize| self.find(graph, &graph.sources[source]).is_none().then(|| engine.device());
        let entries = engine.weights.write().link(graph, home, drawing)?;
        for (source, entry) in graph.sources.iter().zip(entries).filter(|(_, entry)| entry.is_some()) {
            let mut parameter = Parameter::new(&source.name, graph.type_of(source), 0, self.count());
            parameter.entry = entry;
            copy_source(graph, source, &mut self.all)?;
            engine.executor.parameters.push(parameter);
            self.frozen.push(self.freezing.has(&source.name));
        }
        Ok(())
    }

    /// Has all ranks know what any of them has declared.
    pub(super) fn share(&mut self, engine: &mut Engine, parallel: Parallel) -> Result<()> {
        let new = (self.shared < self.count()).then(|| self.graph(self.shared..self.count())).transpose()?;
        share_declarations(engine, parallel, (self.shared, new), |engine, graph| {
            self.declare(engine, graph, engine.settings().drawing)?;
            Ok(graph.sources.iter().filter_map(|source| self.find(graph, source)).collect())
        })?;
        self.shared = self.count();
        Ok(())
    }

    /// A graph that declares these weights and states, and does nothing else.
    pub fn graph(&self, ids: Range<usize>) -> Result<Graph> {
        let (all, mut draft) = (&self.all.graph, Draft::new());
        all.sources[ids].iter().try_for_each(|source| copy_source(all, source, &mut draft)).map(|()| draft.finish())
    }

    /// Notes that the run has started, unless it has already. Returns the ids of what has been declared since its
    /// start.
    pub fn start_run(&mut self) -> Range<usize> {
        self.initial = self.initial.or(Some(self.count()).filter(|&count| count > 0));
        self.initial.unwrap_or(0)..self.count()
    }

    /// The name and the sizes of each weight.
    pub(super) fn weights(&self) -> Vec<(&str, Vec<usize>)> {
        let weights = self.all.graph.sources.iter().filter(|source| matches!(source.kind, SourceKind::Weight(_)));
        weights.map(|source| (&*source.name, self.all.graph.type_of(source).sizes())).collect()
    }

    pub(super) fn is_frozen(&self, id: usize) -> bool {
        self.frozen[id]
    }

    /// Whether it is a weight that is not frozen.
    pub fn is_trained(&self, id: usize) -> bool {
        matches!(self.all.graph.sources[id].kind, SourceKind::Weight(_)) && !self.frozen[id]
    }

    pub(super) fn set_freezing(&mut self, freezing: Freezing) {
        self.frozen = self.all.graph.sources.iter().map(|source| freezing.has(&source.name)).collect();
        self.freezing = freezing;
    }

    /// Fails if the session's builder has frozen a prefix that names no weight so far.
    pub(super) fn check_frozen(&mut self, store: &Weights) -> Result<()> {
        let check =
            |(prefix, origin): &(String, Origin)| self.check_prefix(prefix, store).map_err(|error| error.at(origin));
        self.unchecked.iter().try_for_each(check).map(|()| self.unchecked.clear())
    }

    pub(super) fn check_prefix(&self, prefix: &str, store: &Weights) -> Result<()> {
        let (stored, declared) = (store.names(), self.all.graph.sources.iter().map(|source| &*source.name));
        let names = std::collections::BTreeSet::from_iter(declared.chain(stored.iter().map(String::as_str)));
        check_pattern(prefix, "weight", names)
            .map_err(|error| Error::new(error.kind(), format!("{error}; `declare_weights` adds those of a trace")))
    }
}

fn copy_source(graph: &GraphData, source: &Source, to: &mut Draft) -> Result<()> {
    let tensor = graph.type_of(source);
    let axes = tensor.axes().iter().map(|axis| (axis.name.clone(), SizeRef::Fixed(axis.size())));
    to.add_source(source.name.clone(), source.kind.clone(), tensor.element(), axes.collect(), Origin::default())
        .map(drop)
}
