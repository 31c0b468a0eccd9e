//! Fills in what the planner needs to know about a fragment of a trace.

use std::sync::Arc;

use crate::Optimization;
use crate::engine::{Objective, PassGoal, Settings};
use crate::plan::Budget;
use crate::task::Mode;

/// An arena this small is not worth packing tightly, for a graph that may never come again.
const AMPLE_BYTES: usize = 1 << 20;

/// The facts about a source, beyond its type, that a plan depends on.
#[derive(Default)]
pub(super) struct SourceFlags {
    /// Its gradient is wanted, if one reaches it.
    pub is_learned: bool,
    /// It is a running statistic in a frozen scope.
    pub is_frozen: bool,
    /// It stands for a value that a read has computed.
    pub was_read: bool,
}

impl SourceFlags {
    pub fn bits(&self) -> usize {
        4 * usize::from(self.is_learned) + 2 * usize::from(self.is_frozen) + usize::from(self.was_read)
    }
}

/// Fills in the rest of a fragment's `goal`, whose outputs and seeds are set already. `flags` has an entry for each
/// source.
pub(super) fn complete(mut goal: PassGoal, flags: &[SourceFlags], settings: &Settings) -> PassGoal {
    let (graph, reached) = (&goal.graph.0, goal.graph.0.reaching(&goal.seeds));
    goal.differentiated =
        graph.sources.iter().zip(flags).map(|(own, flags)| flags.is_learned && reached[own.value]).collect();
    goal.frozen = flags.iter().map(|flags| flags.is_frozen).collect();
    // A trace's constants are data: they may differ when the plan is used again.
    goal.optimizations = settings.optimizations_without(&[Optimization::ConstantFolding]);
    goal.ample_bytes = if settings.budget.is_some() { 0 } else { AMPLE_BYTES };
    if let [loss] = goal.seeds[..] {
        let gradients = graph.sources.iter().zip(&goal.differentiated).filter(|(_, is)| **is);
        let taken = gradients.map(|(source, _)| graph.type_of(source).count() * size_of::<f32>()).sum::<usize>();
        goal.budgets[1] = settings.budget.map(|total| Budget { total, taken: taken + settings.workspace_bytes() });
        let was_read = flags.iter().map(|flags| flags.was_read).collect();
        goal.objective = Some(Arc::new(Objective::new(goal.graph.clone(), loss, settings.batching.clone(), was_read)));
    } else {
        goal.external_outputs = true;
        goal.predicts_from.extend((0..graph.sources.len()).filter(|_| goal.mode == Mode::Evaluation));
    }
    goal
}
