//! The passes of a static graph: one for each set of sizes, inputs and outputs that a caller has asked for.

use std::sync::Arc;

use super::executable::{Executable, PassGoal};
use super::feed::Feed;
use super::objective::Objective;
use super::pass::{Bindings, Pass, Value};
use super::settings::Settings;
use crate::graph::keys::Key;
use crate::graph::{SourceKind, ValueId};
use crate::plan::Budget;
use crate::plan::cache::Cache;
use crate::task::Mode;
use crate::{Graph, Optimization, Result};

/// Where backward starts.
#[derive(Clone)]
pub(crate) enum Backward {
    FromLoss(Arc<Objective>),
    /// At every output that has a gradient, after a forward pass in this mode.
    FromOutputs(Mode),
    None,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PassKind {
    #[default]
    WithBackward,
    Evaluation,
    /// An evaluation that writes its output to the caller's buffer.
    IntoBuffer,
    /// A pass with a backward that fuses, reuses and leaves out nothing.
    LayerByLayer,
}

/// What tells the passes of a graph apart.
#[derive(Clone, Default, PartialEq)]
struct PassKey {
    variables: Vec<usize>,
    available: Vec<bool>,
    /// Positions among the graph's outputs. A pass with a backward computes all that it can.
    outputs: Vec<usize>,
    kind: PassKind,
}

/// What a stage of a pipeline is to compute for a micro-batch.
pub(crate) struct StageGoal {
    pub variables: Vec<usize>,
    /// `available` and `differentiated` have one entry for each source, as in `Goal`.
    pub available: Vec<bool>,
    pub differentiated: Vec<bool>,
    pub outputs: Vec<ValueId>,
    /// The values from which backward starts: the loss if the stage `has_loss`, and else some that it sends.
    pub seeds: Vec<ValueId>,
    pub trains: bool,
    pub has_loss: bool,
}

pub(crate) struct Passes {
    /// This rank's own graph.
    pub graph: Graph,
    pub backward: Backward,
    /// The sizes of the variables that memory is planned for. A rank's share of a batch may be below the graph's limit.
    pub largest: Vec<usize>,
    /// The values that the caller keeps in memory of its own.
    pub lent: Vec<ValueId>,
    /// Each gradient lives only until its weight has been updated.
    pub transient_gradients: bool,
    /// For each source: `differentiated` says whether its gradient is wanted, and `frozen` whether it is a running
    /// statistic in a frozen scope.
    pub differentiated: Vec<bool>,
    pub frozen: Vec<bool>,
    /// For each source: `by_rows` says whether its gradient holds only the rows that were looked up, and `steady`
    /// whether kernels may cache data derived from it.
    pub by_rows: Vec<bool>,
    pub steady: Vec<bool>,
    settings: Arc<Settings>,
    bindings: Arc<Bindings>,
    /// Each pass, with the position among the graph's outputs of each seed that a caller must give.
    cache: Cache<PassKey, (Pass, Vec<usize>)>,
    key: PassKey,
    /// The transient memory outside the plans, and what the plan for the largest sizes needs.
    fixed_bytes: usize,
    planned_bytes: usize,
}

impl Passes {
    /// In a gradient session, every input of floats starts out as differentiated. Weights are marked later, by
    /// `Model::mark_frozen`.
    pub fn new(graph: Graph, backward: Backward, settings: &Settings, capacity: usize) -> Self {
        let (mut bindings, mut differentiated) = (Bindings::default(), Vec::new());
        for (index, source) in graph.0.sources.iter().enumerate() {
            match &source.kind {
                SourceKind::Constant(literal) => bindings.values.push((index, Value::Constant(literal.clone()))),
                _ => bindings.parameters.push((index, index)),
            }
            let is_input = matches!((&backward, &source.kind), (Backward::FromOutputs(_), SourceKind::Input));
            differentiated.push(is_input && graph.0.type_of(source).element().is_float());
        }
        Self {
            frozen: vec![false; differentiated.len()],
            by_rows: Vec::new(),
            steady: Vec::new(),
            lent: Vec::new(),
            largest: graph.0.variables.iter().map(|variable| variable.max).collect(),
            graph,
            backward,
            transient_gradients: false,
            differentiated,
            settings: Arc::new(settings.clone()),
            bindings: Arc::new(bindings),
            cache: Cache::new(capacity),
            key: PassKey::default(),
            fixed_bytes: 0,
            planned_bytes: 0,
        }
    }

    pub fn has_backward(&self) -> bool {
        !matches!(self.backward, Backward::None)
    }

    pub fn objective(&self) -> Option<&Objective> {
        if let Backward::FromLoss(objective) = &self.backward { Some(objective) } else { None }
    }

    /// The pass that was selected last.
    pub fn current(&self) -> &Pass {
        &self.cache.current().0
    }

    /// The outputs whose seeds the current pass needs, as positions among the graph's.
    pub fn seeded_outputs(&self) -> &[usize] {
        &self.cache.current().1
    }

    /// Sets which round of a pooled loss the current pass runs.
    pub fn set_round(&mut self, round: usize) {
        self.cache.current_mut().0.round = round;
    }

    /// Forgets all passes, and plans the one for the largest sizes with every input fed, or that of a `stage`.
    pub fn plan_largest(&mut self, fixed_bytes: usize, stage: Option<&StageGoal>) -> Result<()> {
        let (graph, has_backward) = (&self.graph.0, self.has_backward());
        self.key = PassKey {
            variables: self.largest.clone(),
            available: vec![true; graph.sources.len()],
            outputs: if has_backward { Vec::new() } else { (0..graph.outputs.len()).collect() },
            kind: if has_backward { PassKind::WithBackward } else { PassKind::Evaluation },
        };
        self.fixed_bytes = fixed_bytes;
        let largest = match stage {
            Some(stage) => (self.plan_stage(stage)?, Vec::new()),
            None => self.plan([None, self.settings.budget])?,
        };
        self.planned_bytes = largest.0.compiled().plan().bytes();
        // No later plan may keep more than this one does, whose memory has been reported.
        self.steady.fill(false);
        largest
            .0
            .compiled()
            .plan()
            .kept
            .iter()
            .flat_map(|kept| &kept.sources)
            .for_each(|&source| self.steady[source] = true);
        self.cache.clear();
        self.cache.insert(self.key.clone(), largest);
        Ok(())
    }

    /// Makes the pass for this feed the current one.
    pub fn select(&mut self, feed: &Feed<'_>, kind: PassKind, outputs: impl IntoIterator<Item = Key>) -> Result<()> {
        feed.resolve(&self.graph.0, &mut self.key.available, &mut self.key.variables)?;
        feed.check_same(&self.settings.mesh.model)?;
        self.key.kind = kind;
        self.key.outputs.clear();
        for output in outputs {
            self.key.outputs.push(output.within(&self.graph.0, "output")?);
        }
        if !self.cache.touch(&self.key) {
            // Under a budget, a smaller batch first tries to recompute enough to fit in the arena that already exists.
            let planned =
                self.plan([self.settings.budget.map(|_| self.fixed_bytes + self.planned_bytes), self.settings.budget])?;
            self.cache.insert(self.key.clone(), planned);
        }
        self.set_round(0);
        Ok(())
    }

    /// The outputs that can be computed from `feed`; or all, if none can, so that the error names what it lacks.
    pub fn possible_outputs(&mut self, feed: &Feed<'_>) -> Result<Vec<Key>> {
        let graph = &self.graph.0;
        feed.resolve(graph, &mut self.key.available, &mut self.key.variables)?;
        let computable = graph.computable(&self.key.available);
        let is_any = graph.outputs.iter().any(|(_, value)| computable[*value]);
        let possible = (0..graph.outputs.len()).filter(|&index| !is_any || computable[graph.outputs[index].1]);
        Ok(possible.map(|index| Key { graph: graph.id, index }).collect())
    }

    /// What all passes for these sizes and inputs have in common.
    fn goal(&self, variables: &[usize], available: &[bool], budgets: [Option<usize>; 2]) -> PassGoal {
        PassGoal {
            variables: variables.to_vec(),
            available: available.to_vec(),
            frozen: self.frozen.clone(),
            by_rows: self.by_rows.clone(),
            steady: self.steady.clone(),
            transient_gradients: self.transient_gradients,
            optimizations: self.settings.optimizations.clone(),
            budgets: budgets.map(|total| total.map(|total| Budget { total, taken: self.fixed_bytes })),
            ..PassGoal::new(self.graph.clone(), Mode::Evaluation)
        }
    }

    fn compile(&self, goal: PassGoal) -> Result<Pass> {
        let pass = Pass::new(Arc::new(Executable::new(goal, &self.settings)), Arc::clone(&self.bindings));
        pass.compile().map(drop).map(|()| pass)
    }

    /// Plans a pass that no cache keeps.
    pub fn plan_stage(&self, stage: &StageGoal) -> Result<Pass> {
        let predicts_from = if stage.trains { Vec::new() } else { self.graph.0.weights_behind(&stage.outputs) };
        let objective = if let Backward::FromLoss(objective) = &self.backward { Some(objective) } else { None };
        self.compile(PassGoal {
            mode: if stage.trains { Mode::Training } else { Mode::Evaluation },
            outputs: stage.outputs.clone(),
            seeds: stage.seeds.clone(),
            objective: objective.filter(|_| stage.has_loss).cloned(),
            differentiated: stage.differentiated.clone(),
            predicts_from,
            ..self.goal(&stage.variables, &stage.available, [None, self.settings.budget])
        })
    }

    /// Plans the evaluation of all outputs at the largest sizes, as a pass that no cache keeps.
    pub fn plan_evaluation(&self) -> Result<Pass> {
        let goal = self.goal(&self.largest, &vec![true; self.graph.0.sources.len()], [None; 2]);
        self.compile(PassGoal { outputs: self.graph.0.outputs.iter().map(|(_, value)| *value).collect(), ..goal })
    }

    /// Plans the pass of the present key.
    fn plan(&self, budgets: [Option<usize>; 2]) -> Result<(Pass, Vec<usize>)> {
        let (graph, PassKey { variables, available, kind, .. }) = (&*self.graph.0, &self.key);
        let (is_inspected, value) = (*kind == PassKind::LayerByLayer, |&output: &usize| graph.outputs[output].1);
        let backward = if is_inspected || *kind == PassKind::WithBackward { &self.backward } else { &Backward::None };
        let mut goal = self.goal(variables, available, if is_inspected { [None; 2] } else { budgets });
        (goal.external_outputs, goal.is_inspected) = (*kind == PassKind::IntoBuffer, is_inspected);
        if is_inspected {
            goal.optimizations = vec![Optimization::Layout];
        }
        let (mut chosen, mut seeded) = (self.key.outputs.clone(), Vec::new());
        if !matches!(backward, Backward::None) {
            let computable = graph.computable(available);
            chosen.extend((0..graph.outputs.len()).filter(|output| computable[value(output)]));
            goal.differentiated = self.differentiated.iter().zip(available).map(|(&own, &fed)| own && fed).collect();
        }
        goal.outputs = chosen.iter().map(value).collect();
        match backward {
            Backward::FromLoss(objective) => {
                (goal.mode, goal.seeds, goal.objective) =
                    (Mode::Training, vec![objective.value], Some(objective.clone()))
            }
            Backward::FromOutputs(mode) => {
                // With no output to compute, ask for all, so that the error names what the feed lacks.
                goal.outputs.extend(graph.outputs.iter().map(|(_, value)| value).filter(|_| chosen.is_empty()));
                let depends = graph.depending(|source| goal.differentiated[source]);
                seeded.extend(chosen.iter().filter(|output| depends[value(output)]));
                (goal.mode, goal.seeds) = (*mode, seeded.iter().map(value).collect());
            }
            Backward::None => goal.predicts_from = graph.weights_behind(&goal.outputs),
        }
        if !self.lent.is_empty() && !is_inspected && !goal.external_outputs {
            let is_computed = graph.ancestors(goal.outputs.iter().copied(), false);
            goal.outputs.extend(self.lent.iter().filter(|&&value| is_computed[value]));
            goal.lent.clone_from(&self.lent);
        }
        Ok((self.compile(goal)?, seeded))
    }
}
