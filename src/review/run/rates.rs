//! Learning rates with which nothing is learned.

use crate::engine::{Clipping, Optimizers};
use crate::error::Origin;
use crate::lint::Lint;
use crate::review::log::{Log, Policy};

/// Below this share of its highest value, a rate has as good as stopped. Three tenfold decays stay above it.
const IDLE: f32 = 5e-4;

pub(in crate::review) struct Rates {
    schedule_line: Origin,
    updates: u64,
    /// Two counts of the latest updates in a row: `stopped` of those whose settings let them change nothing, and `idle`
    /// of those whose rate was below the share `IDLE` of its peak.
    stopped: u64,
    idle: u64,
    /// The highest rate so far, the highest factor of the schedule, and whether the latest factor was higher than all before.
    peak: f32,
    peak_factor: f32,
    is_rising: bool,
}

impl Rates {
    pub fn new(policy: &Policy) -> Self {
        Self {
            schedule_line: policy.schedule_line.clone().unwrap_or_else(|| policy.optimizer_line.clone()),
            updates: 0,
            stopped: 0,
            idle: 0,
            peak: 0.0,
            is_rising: false,
            peak_factor: 0.0,
        }
    }

    pub fn add(&mut self, optimizers: &Optimizers, clipping: Clipping, log: &mut Log) {
        let highest = |rates: &[f32]| rates.iter().copied().fold(0.0, f32::max);
        let (given, rate) = (highest(&optimizers.rates), highest(optimizers.scheduled_rates()));
        // A rate of 1 may be meant to be scaled down by the schedule. So the settings are judged only once the
        // schedule's factor has reached one half.
        let factor = if given > 0.0 { rate / given } else { 0.0 };
        if self.peak_factor < 0.5 && factor >= 0.5 {
            Self::ask_optimizers(optimizers, log);
        }
        self.is_rising = factor > self.peak_factor;
        (self.peak, self.peak_factor) = (self.peak.max(rate), self.peak_factor.max(factor));
        self.updates += 1;
        self.stopped = if given == 0.0 || clipping.max_norm.min(clipping.limit) == 0.0 { self.stopped + 1 } else { 0 };
        self.idle = if given > 0.0 && rate <= IDLE * self.peak { self.idle + 1 } else { 0 };

        // The first step of a warm-up may have the rate 0.
        if self.stopped == 2 {
            let cause = if given == 0.0 { "the learning rate is 0" } else { "the gradients are clipped to 0" };
            let message = format_args!("{cause}, so the steps change nothing: give a positive number");
            log.warn(Lint::ZeroRate, &[&log.optimizer_line.clone()], message);
        }
        let (idle, active) = (self.idle, self.updates - self.idle);
        if idle >= 8 && idle * 2 >= active {
            let message = format_args!(
                "the learning rate has fallen to {rate:.1e} after {active} steps, and {idle} more have been taken to no \
                 effect: a schedule counts steps and not epochs, so give it the length of the whole run"
            );
            log.warn(Lint::IdleSchedule, &[&self.schedule_line], message);
        }
    }

    fn ask_optimizers(optimizers: &Optimizers, log: &mut Log) {
        for (group, &rate) in optimizers.groups.iter().zip(&optimizers.rates) {
            if let Some(doubt) = (rate > 0.0).then(|| group.optimizer.doubt(rate)).flatten() {
                log.warn(Lint::DoubtfulSetting, &[&group.origin], format_args!("{doubt}"));
            }
        }
    }

    /// Makes the checks that are possible only when the run is over.
    pub fn end(&self, log: &mut Log) {
        let is_warming_up = self.is_rising && self.peak_factor < 0.1;
        if self.updates >= 20 && is_warming_up {
            let message = format_args!(
                "the run has ended after {} steps, in a warm-up that had reached only {:.1}% of the learning rate: make \
                 the warm-up a small part of the run",
                self.updates,
                100.0 * self.peak_factor
            );
            log.warn(Lint::IdleSchedule, &[&self.schedule_line], message);
        }
    }
}
