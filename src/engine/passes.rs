//! The passes of a static graph: one for each set of sizes, inputs and outputs that a caller has asked for.

use std::sync::Arc;

use super::executable::{Executable, PassGoal};
use super::feed::Feed;
use super::objective::Objective;
use super::pass::{Bindings, Pass, Value};
use super::settings::Settings;
use crate::graph::SourceKind;
use crate::graph::keys::Key;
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

pub(crate) struct Passes {
    /// This rank's own graph.
    pub graph: Graph,
    pub backward: Backward,
    /// Each gradient lives only until its weight has been updated.
    pub transient_gradients: bool,
    /// By source: whether its gradient is wanted, and whether it is a running statistic in a frozen scope.
    pub differentiated: Vec<bool>,
    pub frozen: Vec<bool>,
    /// By source too: whether its gradient goes by rows, and whether kernels may keep what they make of it.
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
    /// A gradient session differentiates each input of floats, and any session each weight that is marked later.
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

    /// Has the current pass be this round of a pooled loss.
    pub fn set_round(&mut self, round: usize) {
        self.cache.current_mut().0.round = round;
    }

    /// Forgets all passes, and plans the one for the largest sizes with every input fed.
    pub fn plan_largest(&mut self, fixed_bytes: usize) -> Result<()> {
        let (graph, has_backward) = (&self.graph.0, self.has_backward());
        self.key = PassKey {
            variables: graph.variables.iter().map(|variable| variable.max).collect(),
            available: vec![true; graph.sources.len()],
            outputs: if has_backward { Vec::new() } else { (0..graph.outputs.len()).collect() },
            kind: if has_backward { PassKind::WithBackward } else { PassKind::Evaluation },
        };
        self.fixed_bytes = fixed_bytes;
        let largest = self.plan([None, self.settings.budget])?;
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
        feed.check_same(&self.settings.mesh.tensor)?;
        self.key.kind = kind;
        self.key.outputs.clear();
        for output in outputs {
            self.key.outputs.push(output.within(&self.graph.0, "output")?);
        }
        if !self.cache.touch(&self.key) {
            // Under a budget, a smaller batch recomputes as much as keeps it within the arena that there is.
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

    /// Plans the pass of the present key.
    fn plan(&self, budgets: [Option<usize>; 2]) -> Result<(Pass, Vec<usize>)> {
        let (graph, PassKey { variables, available, kind, .. }) = (&*self.graph.0, &self.key);
        let (is_inspected, value) = (*kind == PassKind::LayerByLayer, |&output: &usize| graph.outputs[output].1);
        let backward = if is_inspected || *kind == PassKind::WithBackward { &self.backward } else { &Backward::None };
        let mut goal = PassGoal {
            variables: variables.clone(),
            available: available.clone(),
            frozen: self.frozen.clone(),
            by_rows: self.by_rows.clone(),
            steady: self.steady.clone(),
            external_outputs: *kind == PassKind::IntoBuffer,
            transient_gradients: self.transient_gradients,
            is_inspected,
            optimizations: if is_inspected { vec![Optimization::Layout] } else { self.settings.optimizations.clone() },
            budgets: budgets
                .map(|total| total.filter(|_| !is_inspected).map(|total| Budget { total, taken: self.fixed_bytes })),
            ..PassGoal::new(self.graph.clone(), Mode::Evaluation)
        };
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
        let pass = Pass::new(Arc::new(Executable::new(goal, &self.settings)), Arc::clone(&self.bindings));
        pass.compile()?;
        Ok((pass, seeded))
    }
}
