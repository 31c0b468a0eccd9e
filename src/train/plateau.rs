//! Lowering the learning rates when a score stops getting better.

use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::session::phase::Kind;
use crate::session::phase::rule::Optimizes;
use crate::{Result, Session};

/// A score counts as better only if it is so by this share of the best.
const THRESHOLD: f64 = 1e-4;

/// Multiplies all learning rates by a factor when a score has stopped falling, as PyTorch's `ReduceLROnPlateau` does.
///
/// Give it to a [`Trainer`](super::Trainer::plateau), or call [`observe`](Self::observe) in a loop of your own and save it
/// with your checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[must_use]
pub struct Plateau {
    factor: f32,
    patience: u64,
    pub(super) seen: Seen,
}

/// How the score has gone so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Seen {
    best: Option<f64>,
    /// The scores since the best, or since the rates were last lowered.
    stale: u64,
}

impl Plateau {
    /// Multiplies the rates by `factor` once more than `patience` scores in a row have been no better than the best.
    pub fn new(factor: f32, patience: u64) -> Self {
        Self { factor, patience, seen: Seen::default() }
    }

    /// Takes the next `loss`, lowers the session's rates if that is due, and says whether it was. Negate a score that is
    /// better the higher it is.
    pub fn observe<K: Kind + Optimizes>(&mut self, session: &mut Session<K>, loss: impl Into<f64>) -> Result<bool> {
        let Some(factor) = self.next(loss.into())? else { return Ok(false) };
        session.built.model.engine.optimizers_mut().rates.iter_mut().for_each(|rate| *rate *= factor);
        Ok(true)
    }

    /// The factor, if the rates are due to be lowered after this loss.
    pub(super) fn next(&mut self, loss: f64) -> Result<Option<f32>> {
        let (factor, seen) = (self.factor, &mut self.seen);
        ensure!(factor > 0.0 && factor < 1.0, Setting, "a plateau's factor is {factor}, but must lie between 0 and 1");
        seen.stale += 1;
        if loss.is_finite() && seen.best.is_none_or(|best| loss < best - THRESHOLD * best.abs()) {
            *seen = Seen { best: Some(loss), stale: 0 };
        }
        let is_due = seen.stale > self.patience;
        if is_due {
            seen.stale = 0;
        }
        Ok(is_due.then_some(factor))
    }
}
