//! A copy of the session that trains on one batch, again and again from the same start.

use super::batch::Batch;
use super::subject::Subject;
use crate::device::Watch;
use crate::error::Origin;
use crate::graph::keys::Key;
use crate::optim::Schedule;
use crate::session::options::Options;
use crate::weights::Table;
use crate::{Error, ErrorKind, Result, Session};

/// The steps in which a trial reaches its rate, if the session's schedule has a warm-up still to come.
const WARM_UP: u64 = 20;

/// The rate around which others are tried if the session's own is 0.
const USUAL_RATE: f32 = 1e-3;

/// A copy of the session that can be put back to its start.
pub(super) struct TrialSession<'s> {
    subject: &'s Subject,
    pub session: Session,
    /// The optimizers' state at the start.
    states: Table,
    /// The rate of each group at the highest point that the schedule has yet to reach, and whether that is still ahead.
    rates: Vec<f32>,
    warms_up: bool,
    /// Whether all those rates are 0 in the session, so that others stand in for them here.
    pub is_stopped: bool,
}

/// A run on one batch at one rate.
#[derive(Clone)]
pub(super) struct Trial {
    /// The rate of the default optimizer in this trial. `factor` is its ratio to the session's own.
    pub rate: f32,
    pub factor: f32,
    pub losses: Vec<f32>,
    /// The loss afterwards, with the random draws of the first step. It is infinite if the run has diverged.
    pub last: f32,
}

impl<'s> TrialSession<'s> {
    pub fn of(subject: &'s Subject) -> Result<Self> {
        Self::watched(subject, Watch::Nothing)
    }

    pub fn watched(subject: &'s Subject, watch: Watch) -> Result<Self> {
        let weights = subject.weights.snapshot(subject.device())?;
        let mut options = Options {
            loss: Some((Key { graph: subject.data().id, index: 0 }, Origin::default())),
            groups: subject.groups.clone(),
            frozen: subject.frozen.iter().map(|name| (name.clone(), Origin::default())).collect(),
            ..subject.options(subject.graph.clone(), &weights, true)
        };
        options.settings.watch = watch;
        let session = Session::trial(options)?;
        let mut states = session.built.model.engine.optimizers().states.duplicate(subject.device())?;
        copy_states(&subject.optimizer_states, &mut states)?;

        // A schedule is any function, so its peak is looked for at steps that lie ever further apart.
        let factor = |later: u64| subject.schedule.factor(subject.counts.steps.saturating_add(later));
        let later =
            std::iter::successors(Some(0u64), |later| Some(later + 1 + later / 16)).take_while(|&own| own < 1 << 20);
        let peak = later.map(factor).filter(|factor| factor.is_finite()).fold(0.0, f32::max);
        let mut rates = Vec::from_iter(subject.rates.iter().map(|rate| rate * peak));
        let is_stopped = rates.iter().all(|&rate| rate == 0.0);
        if is_stopped {
            rates.fill(USUAL_RATE);
        }
        Ok(Self { subject, session, states, rates, warms_up: factor(0) < peak / 2.0, is_stopped })
    }

    /// Goes back to the start, with the rates multiplied by `factor`.
    pub fn reset(&mut self, factor: f32) -> Result<()> {
        self.session.weights().copy_from(&self.subject.weights)?;
        let engine = &mut self.session.built.model.engine;
        engine.counts = self.subject.counts;
        let (optimizers, rates) =
            (engine.optimizers_mut(), self.rates.iter().map(|rate| (rate * factor).min(f32::MAX)));
        optimizers.set_rates(&Vec::from_iter(rates), &Schedule::constant());
        copy_states(&self.states, &mut optimizers.states)
    }

    /// Takes a step, and gives its loss. `None` if training has diverged.
    pub fn step(&mut self, batch: &Batch) -> Result<Option<f32>> {
        unless_diverged(self.try_step(batch))
    }

    pub fn try_step(&mut self, batch: &Batch) -> Result<f32> {
        self.session.forward(&batch.feed(&self.subject.graph))?.backward()?.update()?.loss()
    }

    /// Trains from the start for so many `steps` at `factor` times the session's rates, or until the loss is below `enough`.
    pub fn trial(&mut self, batch: &Batch, factor: f32, steps: usize, enough: f32) -> Result<Trial> {
        self.reset(factor)?;
        if self.warms_up {
            let start = self.subject.counts.steps;
            let ramp = move |step: u64| (step.saturating_sub(start) + 1).min(WARM_UP) as f32 / WARM_UP as f32;
            self.session.set_schedule(Schedule::from_fn(ramp));
        }
        let rate = self.rates.iter().find(|rate| **rate > 0.0).map_or(0.0, |rate| rate * factor);
        let mut trial = Trial { rate, factor, losses: Vec::new(), last: f32::INFINITY };
        // Several losses in a row must be low, so that a run which only passes through does not count.
        while trial.losses.len() < steps && trial.losses.iter().rev().take_while(|&&loss| loss < enough).count() < 5 {
            let Some(loss) = self.step(batch)? else { return Ok(trial) };
            trial.losses.push(loss);
        }
        self.session.built.model.engine.counts = self.subject.counts;
        let last = self.session.forward(&batch.feed(&self.subject.graph)).and_then(|step| step.loss());
        trial.last = unless_diverged(last)?.filter(|last| last.is_finite()).unwrap_or(f32::INFINITY);
        Ok(trial)
    }
}

fn unless_diverged(loss: Result<f32>) -> Result<Option<f32>> {
    let has_diverged = |error: &Error| matches!(error.kind(), ErrorKind::NonFinite | ErrorKind::Domain);
    loss.map(Some).or_else(|error| if has_diverged(&error) { Ok(None) } else { Err(error) })
}

/// Overwrites each state of `to` that `from` has too.
fn copy_states(from: &Table, to: &mut Table) -> Result<()> {
    for entry in &mut to.entries {
        if let Some(other) = from.entry(&entry.name) {
            entry.buffer.copy_from(&other.buffer)?;
            (entry.version, entry.is_extreme) = (entry.version + 1, other.is_extreme);
        }
    }
    Ok(())
}
