//! What a pass is to compute, and the plans that compute it.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::objective::Objective;
use super::settings::Settings;
use crate::batching::Pooled;
use crate::device::Arenas;
use crate::error::lock;
use crate::graph::{GraphData, ValueId};
use crate::plan::{Budget, Goal, Placement, Plan, space};
use crate::task::Mode;
use crate::task::layout::ByAxis;
use crate::{Error, Graph, Optimization, Result};

/// A [`Goal`] that owns its parts, so that its plan can be made later or on another thread.
pub(crate) struct PassGoal {
    pub graph: Graph,
    pub mode: Mode,
    pub variables: Vec<usize>,
    pub outputs: Vec<ValueId>,
    pub spare_outputs: Vec<ValueId>,
    pub external_outputs: bool,
    pub lent: Vec<ValueId>,
    /// The values from which backward starts, and the loss if that is the only one.
    pub seeds: Vec<ValueId>,
    pub objective: Option<Arc<Objective>>,
    /// This field and the next four have one entry for each source, as in `Goal`. `by_rows` and `steady` may be empty.
    pub available: Vec<bool>,
    pub differentiated: Vec<bool>,
    pub frozen: Vec<bool>,
    pub by_rows: Vec<bool>,
    pub steady: Vec<bool>,
    /// The sorted sources of the weights that a prediction reads. Before it runs, the engine checks that their values
    /// have been decided, and are not merely provisional.
    pub predicts_from: Vec<usize>,
    pub transient_gradients: bool,
    pub is_inspected: bool,
    pub optimizations: Vec<Optimization>,
    /// Two memory budgets: a smaller one that is tried first, and the real one, which must be met.
    pub budgets: [Option<Budget>; 2],
    pub ample_bytes: usize,
}

/// A goal and its plans. Whichever thread first needs a plan makes it.
pub(crate) struct Executable {
    pub goal: PassGoal,
    settings: Arc<Settings>,
    first: OnceLock<Result<Compiled>>,
    /// For a pooled loss (see `batching`), the plan of each round after the first. Only the last of these has a
    /// backward.
    pooled: OnceLock<Result<Vec<Compiled>>>,
}

/// A plan, with the facts about it that can be read without its lock.
pub(crate) struct Compiled {
    plan: Mutex<Plan>,
    /// What constant folding has computed, once its tasks have run.
    pub folded: Mutex<Option<Arenas>>,
    pub forward: Range<usize>,
    pub backward: Range<usize>,
    /// The loss in the plan's own graph.
    pub loss: Option<ValueId>,
    /// The sizes of each of the plan's outputs.
    pub output_sizes: Vec<ByAxis>,
    gradient_ends: OnceLock<Vec<usize>>,
    host_bytes: usize,
}

impl PassGoal {
    /// A goal in which every source is available, and that has no outputs, no backward and no optimizations yet.
    pub fn new(graph: Graph, mode: Mode) -> Self {
        let flags = |flag| vec![flag; graph.0.sources.len()];
        Self {
            mode,
            variables: Vec::new(),
            outputs: Vec::new(),
            spare_outputs: Vec::new(),
            external_outputs: false,
            lent: Vec::new(),
            seeds: Vec::new(),
            objective: None,
            available: flags(true),
            differentiated: flags(false),
            frozen: flags(false),
            by_rows: Vec::new(),
            steady: Vec::new(),
            predicts_from: Vec::new(),
            transient_gradients: false,
            is_inspected: false,
            optimizations: Vec::new(),
            budgets: [None; 2],
            ample_bytes: 0,
            graph,
        }
    }
}

impl Executable {
    pub fn new(goal: PassGoal, settings: &Arc<Settings>) -> Self {
        Self { goal, settings: Arc::clone(settings), first: OnceLock::new(), pooled: OnceLock::new() }
    }

    /// The plan of a round, which is 0 unless the loss is pooled.
    pub fn compile(&self, round: usize) -> Result<&Compiled> {
        let compiled = match round {
            0 => self.first.get_or_init(|| Error::catching(|| self.plan_first())).as_ref(),
            _ => self.pooled.get_or_init(|| self.plan_pooled()).as_ref().map(|plans| &plans[round - 1]),
        };
        compiled.map_err(Clone::clone)
    }

    pub fn has_failed(&self) -> bool {
        self.first.get().is_some_and(Result::is_err)
    }

    /// The host's memory that the plan and its graph take, as far as that is known yet.
    pub fn host_bytes(&self) -> usize {
        self.first.get().and_then(|first| first.as_ref().ok()).map_or(0, |first| first.host_bytes)
    }

    /// Makes a new plan of the first round.
    pub fn plan_first(&self) -> Result<Compiled> {
        let PassGoal { graph, outputs, seeds, objective, .. } = &self.goal;
        let statistics = objective.iter().flat_map(|objective| objective.loss().outputs());
        self.plan(&graph.0, &self.settings.placement, &Vec::from_iter(outputs.iter().copied().chain(statistics)), seeds)
    }

    fn plan_pooled(&self) -> Result<Vec<Compiled>> {
        let (PassGoal { variables, available, outputs, objective, .. }, graph) = (&self.goal, &*self.goal.graph.0);
        let loss = objective.as_ref().expect("only a loss is pooled").loss();
        let (pooling, computable) = (loss.pooling().expect("the loss is pooled"), graph.computable(available));
        let runs = Vec::from_iter(graph.nodes.iter().map(|node| node.operands().all(|value| computable[value])));
        let Pooled { rewrite, loss } = pooling.graph(graph, graph.types_at(variables, &runs)?, loss.value)?;
        let placement = self.settings.placement.following(&rewrite.origins);
        let plan = |outputs: &[ValueId], seeds: &[ValueId]| self.plan(&rewrite.graph, &placement, outputs, seeds);
        let earlier = (1..pooling.rounds()).map(|round| plan(&pooling.outputs(round), &[]));
        earlier.chain([plan(&[&outputs[..], &[loss]].concat(), &[loss])]).collect()
    }

    /// Plans `graph`, which is the goal's graph or a rewrite of it with extra inputs after the original sources.
    fn plan(
        &self,
        graph: &GraphData,
        placement: &Placement,
        outputs: &[ValueId],
        seeds: &[ValueId],
    ) -> Result<Compiled> {
        let own = &self.goal;
        let (mut available, mut differentiated) = (own.available.clone(), own.differentiated.clone());
        available.resize(graph.sources.len(), true);
        // The early rounds of a pooled loss have no backward.
        differentiated.retain(|_| !seeds.is_empty() || own.objective.is_none());
        differentiated.resize(graph.sources.len(), false);
        let goal = Goal {
            outputs,
            spare_outputs: &own.spare_outputs,
            external_outputs: own.external_outputs,
            lent: &own.lent,
            seeds,
            differentiated: &differentiated,
            frozen: &own.frozen,
            by_rows: &own.by_rows,
            steady: &own.steady,
            transient_gradients: own.transient_gradients,
            optimizations: &own.optimizations,
            ample_bytes: own.ample_bytes,
            placement,
            is_inspected: own.is_inspected,
            ..Goal::new(graph, &own.variables[..graph.variables.len()], &available, own.mode)
        };
        let [smaller, budget] = own.budgets.map(|budget| Goal { budget, ..goal });
        let fitted = smaller.budget.and_then(|_| self.settings.plan(&smaller).ok());
        let plan = fitted.map_or_else(|| self.settings.plan(&budget), Ok)?;
        Ok(Compiled {
            folded: Mutex::default(),
            forward: plan.forward.clone(),
            backward: plan.backward.clone(),
            loss: own.objective.as_ref().and(seeds.first().copied()),
            output_sizes: plan.outputs.iter().map(|output| output.sizes.clone()).collect(),
            gradient_ends: OnceLock::new(),
            host_bytes: plan.bookkeeping_bytes() + graph.bookkeeping_bytes(),
            plan: Mutex::new(plan),
        })
    }
}

impl Compiled {
    /// Locks the plan. Running a pass takes the same lock, so drop the guard before that.
    pub fn plan(&self) -> MutexGuard<'_, Plan> {
        lock(&self.plan)
    }

    /// The task from which on backward no longer touches the gradient of `source`.
    pub(super) fn gradient_end(&self, source: usize) -> usize {
        let ends = self.gradient_ends.get_or_init(|| {
            let (plan, mut ends) = (self.plan(), Vec::new());
            for task in self.backward.clone() {
                for touched in plan.tasks[task].operands.parts().map(|part| part.region.space) {
                    let source = space::index(touched);
                    if touched == space::gradient(source) {
                        ends.resize(ends.len().max(source + 1), self.backward.start);
                        ends[source] = task + 1;
                    }
                }
            }
            ends
        });
        ends.get(source).copied().unwrap_or(self.backward.start)
    }
}
