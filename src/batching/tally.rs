//! The weights of the micro-batches of a step.

use crate::{Error, Result};

/// What a micro-batch counts for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    /// The denominator of its loss, or 1 if that has none. It is 0 for a micro-batch without samples.
    pub weight: f64,
    /// The micro-batches' losses add, and are not averaged.
    pub adds: bool,
    /// The weight is a count of samples, by which the losses of different steps can be averaged too.
    pub is_count: bool,
}

impl Share {
    /// The share of each micro-batch when they all count the same.
    pub const EQUAL: Self = Self { weight: 1.0, adds: false, is_count: false };
}

/// The micro-batches of a step so far.
///
/// With weights `d` and losses `L`, the step's gradient is `Σ d ∇L / Σ d`. Each backward is seeded with its `d` over the
/// first `d`, so that a step of one batch is seeded with exactly 1, and the update applies what is left.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub batches: u64,
    /// The weight that is seeded with 1, or 0 while there is none.
    unit: f64,
    /// `Σ d L`, `Σ d`, and how many micro-batches have a weight.
    sums: [f64; 3],
    latest: Option<Share>,
}

impl Tally {
    /// Counts a micro-batch, and returns the seed of its backward. One without a weight needs none.
    pub fn add(&mut self, loss: f32, share: Share) -> Option<f32> {
        (self.batches, self.latest) = (self.batches + 1, Some(share));
        // The loss of a micro-batch without weight is 0 or NaN, and is ignored. An infinity, though, means that a
        // nonzero sum was divided by zero, so it is kept and makes the step fail.
        if share.weight == 0.0 {
            self.sums[0] += if loss.is_infinite() { loss.into() } else { 0.0 };
            return None;
        }
        if self.unit == 0.0 {
            self.unit = share.weight;
        }
        let terms = [share.weight * f64::from(loss), share.weight, 1.0];
        self.sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        Some((share.weight / self.unit) as f32)
    }

    /// Sets the weight that is seeded with 1. All ranks that share a batch must use the same `unit`.
    pub fn set_unit(&mut self, unit: f64) {
        self.unit = if unit == 0.0 { 1.0 } else { unit };
    }

    /// Makes this the tally of all ranks, given a `sum` over them.
    pub fn merge(&mut self, sum: impl FnOnce(&mut [f64]) -> Result<()>) -> Result<()> {
        sum(&mut self.sums)
    }

    /// Makes this the tally that `broadcast` sends, which is that of the stage with the loss.
    pub fn share(&mut self, broadcast: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let Share { weight, adds, is_count } = self.latest.unwrap_or(Share::EQUAL);
        let [first, second, third] = self.sums;
        let mut all = [self.batches as f64, self.unit, first, second, third, weight, adds.into(), is_count.into()];
        broadcast(bytemuck::cast_slice_mut(&mut all))?;
        let [batches, unit, sums @ .., weight, adds, is_count] = all;
        let latest = Some(Share { weight, adds: adds != 0.0, is_count: is_count != 0.0 });
        *self = Self { batches: batches as u64, unit, sums, latest };
        Ok(())
    }

    /// Whether any micro-batch so far has a weight.
    pub fn has_samples(&self) -> bool {
        self.sums[2] > 0.0
    }

    fn divisor(&self) -> f64 {
        if self.latest.is_some_and(|share| share.adds) || !self.has_samples() { 1.0 } else { self.sums[1] }
    }

    /// What the summed gradients must be multiplied by.
    pub fn scale(&self) -> f32 {
        if self.has_samples() { (self.unit / self.divisor()) as f32 } else { 1.0 }
    }

    /// The loss of all micro-batches as one.
    pub fn loss(&self) -> f32 {
        (self.sums[0] / self.divisor()) as f32
    }

    /// Fails unless the combined loss is finite.
    pub fn check_loss(&self) -> Result<()> {
        if self.loss().is_finite() { Ok(()) } else { Err(Error::non_finite_loss(self.loss())) }
    }

    /// The denominator of the combined loss, if that is a mean over samples or the step has no samples.
    pub fn denominator(&self) -> Option<f64> {
        self.latest.filter(|share| share.is_count || !self.has_samples()).map(|_| self.sums[1])
    }
}
