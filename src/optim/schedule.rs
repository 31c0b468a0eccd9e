//! Learning-rate schedules.

use std::f64::consts::PI;
use std::fmt;
use std::sync::Arc;

/// The factor by which the learning rates are multiplied, as a function of the number of steps completed.
///
/// ```
/// use slotgrad::optim::Schedule;
/// // Up to the full rate in 100 steps, then down to a tenth of it in 1,900 more.
/// let schedule = Schedule::cosine(1900, 0.1).after_warm_up(100);
/// assert_eq!([0, 99, 100, 2000].map(|step| schedule.factor(step)), [0.01, 1.0, 1.0, 0.1]);
/// ```
#[derive(Clone)]
pub struct Schedule(Arc<dyn Fn(u64) -> f32 + Send + Sync>);

impl Schedule {
    /// Any function of the step, which is 0 for the first update.
    pub fn from_fn(factor: impl Fn(u64) -> f32 + Send + Sync + 'static) -> Self {
        Self(Arc::new(factor))
    }

    /// Always 1.
    pub fn constant() -> Self {
        Self::from_fn(|_| 1.0)
    }

    /// Multiplies by `decay` after each `period` steps. A period of 0 counts as 1.
    pub fn step(period: u64, decay: f32) -> Self {
        Self::from_fn(move |step| f64::from(decay).powf((step / period.max(1)) as f64) as f32)
    }

    /// Goes from 1 to `last` in a straight line over `steps`, and stays there.
    pub fn linear(steps: u64, last: f32) -> Self {
        Self::from_fn(move |step| (1.0 + (f64::from(last) - 1.0) * progress(step as f64, steps as f64)) as f32)
    }

    /// Goes from 1 to `last` along half a cosine over `steps`, and stays there.
    pub fn cosine(steps: u64, last: f32) -> Self {
        Self::from_fn(move |step| cosine(1.0, last.into(), progress(step as f64, steps as f64)))
    }

    /// The rates of PyTorch's `OneCycleLR`: up from 1/25 to 1 over the first 30% of `steps`, then down to 1/250,000,
    /// each along half a cosine. The momentum is left alone.
    pub fn one_cycle(steps: u64) -> Self {
        let (first, peak, end) = (1.0 / 25.0, 0.3 * steps as f64 - 1.0, steps as f64 - 1.0);
        Self::from_fn(move |step| match step as f64 {
            step if step <= peak => cosine(first, 1.0, progress(step, peak)),
            step => cosine(1.0, first / 1e4, progress(step - peak, end - peak)),
        })
    }

    /// Rises in a straight line to this schedule's first factor over `steps`, and then starts it.
    #[must_use]
    pub fn after_warm_up(self, steps: u64) -> Self {
        Self::from_fn(move |step| match step.checked_sub(steps) {
            Some(later) => self.factor(later),
            None => self.factor(0) * ((step + 1) as f64 / steps as f64) as f32,
        })
    }

    /// The factor of the update that follows `step` others.
    pub fn factor(&self, step: u64) -> f32 {
        self.0(step)
    }
}

fn progress(step: f64, steps: f64) -> f64 {
    if step >= steps { 1.0 } else { step / steps }
}

fn cosine(from: f64, to: f64, progress: f64) -> f32 {
    (to + (from - to) * (1.0 + (PI * progress).cos()) / 2.0) as f32
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Schedule").finish_non_exhaustive()
    }
}
