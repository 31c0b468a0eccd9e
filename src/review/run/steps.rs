//! Training steps that are started and never updated.

use std::panic::Location;

use crate::engine::Progress;
use crate::graph::Node;
use crate::lint::Lint;
use crate::review::at_line;
use crate::review::facts::{Facts, is_noise, name};
use crate::review::log::Log;

#[derive(Default)]
pub(in crate::review) struct Steps {
    /// How far the latest step has come, and the line that has started it.
    progress: Progress,
    line: Option<&'static Location<'static>>,
    updated: u64,
    /// The steps that were dropped after `forward`, and after `backward`.
    forwarded: u64,
    backwarded: u64,
    /// The name of an operator that does something else in training than in evaluation, if the model has one.
    has_modes: Option<&'static str>,
}

impl Steps {
    pub fn prepare(&mut self, facts: &Facts<'_>) {
        let differs = |node: &&Node| is_noise(node) || node.statistics().next().is_some();
        self.has_modes = facts.nodes().find(differs).map(name);
    }

    pub fn begin(&mut self, line: &'static Location<'static>, log: &mut Log) {
        self.settle(log);
        self.line = Some(line);
    }

    pub fn reach(&mut self, progress: Progress) {
        self.progress = progress;
        self.updated += u64::from(progress == Progress::Updated);
    }

    /// Counts the latest step, which the caller has left.
    pub fn settle(&mut self, log: &mut Log) {
        let progress = std::mem::take(&mut self.progress);
        self.forwarded += u64::from(progress == Progress::Forwarded);
        self.backwarded += u64::from(progress == Progress::Backwarded);
        let Self { forwarded, backwarded, updated, .. } = *self;
        let origin = || at_line(self.line);
        match (progress, self.has_modes) {
            (Progress::Backwarded, _) if backwarded >= 3 && backwarded >= updated => {
                let message = format_args!(
                    "{backwarded} steps have been dropped after `backward`, and their gradients with them: end each \
                     with `update()`, or add another batch to it with `accumulate`"
                );
                log.warn(Lint::DroppedSteps, &[&origin()], message);
            }
            (Progress::Forwarded, Some(operator)) if updated > 0 => {
                let message = format_args!(
                    "this step is not updated, so it seems to be an evaluation, but it runs `{operator}` as in training: \
                     use `evaluate`, `predict` or `trace_evaluation`"
                );
                log.warn(Lint::EvaluationByForward, &[&origin()], message);
            }
            (Progress::Forwarded, _) if forwarded >= 5 && forwarded > updated => {
                let message = format_args!(
                    "{forwarded} steps have been started and only {updated} updated, and the others teach the model \
                     nothing: end each with `backward` and `update`, or use `evaluate`"
                );
                log.warn(Lint::DroppedSteps, &[&origin()], message);
            }
            _ => {}
        }
    }
}
