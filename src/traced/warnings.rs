//! How a traced session shows its traces to the checks that warn of likely mistakes.

use super::TracedSession;
use super::tracer::Tracer;
use crate::engine::{Observer, Progress};
use crate::graph::{GraphData, Source, ValueId};
use crate::lint::Warning;
use crate::review::{Probe, Roles, Subject};
use crate::task::Mode;
use crate::{Feed, Result};

impl TracedSession {
    /// The [warnings](crate::lint) that the session has found so far, once the steps that are queued have run.
    pub fn warnings(&self) -> Vec<Warning> {
        let mut tracer = self.tracer();
        drop(tracer.pipeline.idle());
        tracer.review.as_ref().map_or(Vec::new(), |review| review.warnings())
    }
}

impl Tracer {
    pub(super) fn reach(&self, progress: Progress) {
        self.review.iter().for_each(|review| review.reach(progress));
    }

    /// Runs the checks on the first micro-batch of a step. The graph itself is checked only in the session's first
    /// step.
    pub(super) fn review_step(&self, trace: &GraphData, loss: ValueId) -> Result<()> {
        let Some(review) = self.review.as_ref().filter(|_| self.step.first_loss.is_none()) else { return Ok(()) };
        let (is_data, feed) = (&|source: &Source| self.is_data(source), &Feed::new());
        if review.awaits_first_step() {
            let is_frozen = &|name: &str| self.declarations.freezing.has(name);
            let sample_axes = &self.settings.batching.axes;
            let scalars = self
                .step
                .kept
                .iter()
                .filter(|(value, (_, was_read))| *was_read && trace.values[**value].largest.rank() == 0);
            let read_scalars = &Vec::from_iter(scalars.filter_map(|(&value, (held, _))| {
                Some((value, trace.values[value].largest.element().read_as_f32(held.bytes().ok()?)))
            }));
            let subject = Subject { graph: trace, loss, is_data, is_frozen, sample_axes, is_trace: true, read_scalars };
            review.check_graph(subject)?;
            let probe = Probe::new(trace, feed, &self.settings, &self.store);
            probe.iter().try_for_each(|probe| review.check_first_step(subject, probe))?;
        }
        review.train_on(|| Roles::of(trace, is_data).batch(trace, feed))
    }

    /// Tells the checks of the first read of a trace that has data, unless the step has had a `backward`. An evaluation
    /// then has its data checked, and a training trace counts from then on as a step that has run forward.
    pub(super) fn review_read(&mut self, trace: &GraphData, mode: Mode) -> Result<()> {
        let is_first = !self.step.data.is_empty()
            && !std::mem::replace(&mut self.step.has_been_read, true)
            && self.step.first_loss.is_none();
        match (self.review.as_ref().filter(|_| is_first), mode) {
            (Some(review), Mode::Training) => review.reach(Progress::Forwarded),
            (Some(review), _) => {
                review.evaluate_on(|| Roles::of(trace, &|source| self.is_data(source)).batch(trace, &Feed::new()))?
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn is_data(&self, source: &Source) -> bool {
        self.step.data.binary_search(&source.value).is_ok()
    }
}
