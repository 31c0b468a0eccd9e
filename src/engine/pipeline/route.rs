//! What a stage computes for one kind of micro-batch, and what it exchanges with its neighbours.

use std::sync::OnceLock;

use super::{Joining, Stage};
use crate::Result;
use crate::engine::pass::Pass;
use crate::engine::passes::{Passes, StageGoal};
use crate::error::{bail, listed};
use crate::graph::{GraphData, Node, SourceKind, ValueId};
use crate::task::layout::ByAxis;

/// The key under which a route is cached. All stages have the same key for a given micro-batch.
#[derive(Clone, Default, PartialEq)]
pub(super) struct RouteKey {
    pub variables: Vec<usize>,
    /// By source of the uncut graph.
    pub available: Vec<bool>,
    /// Positions among the graph's outputs. A route that `trains` computes all that it can.
    pub outputs: Vec<usize>,
    pub trains: bool,
}

pub(crate) struct Route {
    pub goal: StageGoal,
    pub incoming: Vec<StageTransfer>,
    pub outgoing: Vec<StageTransfer>,
    /// The position and the sizes of each output that is computed.
    pub outputs: Vec<(usize, ByAxis)>,
    /// By slot. A kernel may keep something in itself from forward to backward, so each slot has a plan of its own.
    passes: Vec<OnceLock<Result<Pass>>>,
}

/// A value that passes from one stage to the next.
#[derive(Clone, Copy)]
pub(crate) struct StageTransfer {
    /// Its position in the stage's list.
    pub position: usize,
    pub value: ValueId,
    pub bytes: usize,
    /// The bytes of the gradient that comes back, if one does.
    pub gradient: Option<usize>,
}

impl Route {
    pub(super) fn new(stage: &Stage, key: &RouteKey, passes: &Passes) -> Result<Self> {
        let (graph, loss) = (&*stage.uncut.0, passes.objective().filter(|_| key.trains).map(|own| own.value));
        let computable = graph.computable(&key.available);
        let can_be_had = |own: usize| stage.micro_batches == 1 || !matches!(stage.joinings[own], Joining::Impossible);
        let possible =
            (0..graph.outputs.len()).filter(|&own| key.trains && computable[graph.outputs[own].1] && can_be_had(own));
        let outputs = Vec::from_iter(key.outputs.iter().copied().chain(possible));
        let divisors = outputs.iter().filter_map(|&output| match &stage.joinings[output] {
            Joining::Weighted(objective) => objective.loss().form().divisor(),
            _ => None,
        });
        let results = Vec::from_iter(outputs.iter().map(|&own| graph.outputs[own].1).chain(divisors).chain(loss));
        check_fed(graph, &results, &computable, &key.available)?;

        let is_effect = |node: &&Node| node.is_effect() && node.operands().all(|own| computable[own]);
        let roots = || results.iter().copied().chain(graph.nodes.iter().filter(is_effect).flat_map(Node::operands));
        let (is_needed, is_sized) = (graph.ancestors(roots(), false), graph.ancestors(roots(), true));
        let runs = Vec::from_iter(graph.nodes.iter().map(|node| node.outputs().any(|value| is_sized[value])));
        let types = graph.types_at(&key.variables, &runs)?;
        let (depends, reaches) =
            (graph.depending(|source| passes.differentiated[source]), graph.reaching(loss.as_slice()));
        let crossing = |(position, value): (usize, ValueId)| {
            let gradient = (depends[value] && reaches[value]).then(|| types[value].count() * size_of::<f32>());
            is_needed[value].then(|| StageTransfer { position, value, bytes: types[value].bytes(), gradient })
        };
        let incoming = Vec::from_iter(stage.incoming.iter().map(|&(value, _)| value).enumerate().filter_map(crossing));
        let outgoing = Vec::from_iter(stage.outgoing.iter().copied().enumerate().filter_map(crossing));

        let mut goal = StageGoal {
            variables: key.variables.clone(),
            available: key.available.clone(),
            differentiated: passes.differentiated.clone(),
            outputs: if stage.is_last() { results } else { outgoing.iter().map(|own| own.value).collect() },
            seeds: outgoing.iter().filter(|own| own.gradient.is_some()).map(|own| own.value).collect(),
            trains: key.trains,
            has_loss: key.trains && stage.is_last(),
        };
        goal.seeds.extend(loss.filter(|_| stage.is_last()));
        goal.available.resize(passes.graph.0.sources.len(), false);
        for own in &incoming {
            let source = stage.incoming[own.position].1;
            (goal.available[source], goal.differentiated[source]) = (true, own.gradient.is_some());
        }
        if goal.seeds.is_empty() {
            goal.differentiated.fill(false);
        }
        let outputs = outputs.into_iter().map(|own| (own, types[graph.outputs[own].1].by_axis())).collect();
        Ok(Self { goal, incoming, outgoing, outputs, passes: (0..stage.slots()).map(|_| OnceLock::new()).collect() })
    }

    /// The pass of a slot, which is planned now unless it has been.
    pub(super) fn pass(&self, slot: usize, passes: &Passes) -> Result<&Pass> {
        self.passes[slot].get_or_init(|| passes.plan_stage(&self.goal)).as_ref().map_err(Clone::clone)
    }
}

fn check_fed(graph: &GraphData, results: &[ValueId], computable: &[bool], available: &[bool]) -> Result<()> {
    if results.iter().all(|&value| computable[value]) {
        return Ok(());
    }
    let is_needed = graph.ancestors(results.iter().copied(), true);
    let sources = graph.sources.iter().zip(available);
    let lacking =
        sources.filter(|(own, is_fed)| matches!(own.kind, SourceKind::Input) && is_needed[own.value] && !**is_fed);
    bail!(Feed, "the feed lacks {}: add each with `with`", listed(lacking.map(|(source, _)| &source.name)))
}
