//! The numbers that tell what an update did.

use std::sync::Arc;

use crate::Result;
use crate::batching::Tally;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Figures {
    pub loss: f32,
    /// What the loss is a mean over, if it is one. It is 0 for a step without samples.
    pub denominator: Option<f64>,
    /// `None` if the step was skipped.
    pub gradient_norm: Option<f32>,
    pub rate: f32,
}

/// The figures of a step that may still be running.
#[derive(Clone)]
pub(crate) enum LazyFigures {
    Ready(Figures),
    /// The step is queued on a device. The closure implements [`get`](Self::get), and takes the same argument.
    Queued(Arc<dyn Fn(bool) -> Result<Option<Figures>> + Send + Sync>),
}

impl Figures {
    pub fn new(tally: &Tally, gradient_norm: Option<f32>, rate: f32) -> Self {
        Self { loss: tally.loss(), denominator: tally.denominator(), gradient_norm, rate }
    }

    /// The joint norm of the gradients. It is infinite if they overflowed, and 0 without samples.
    pub fn norm(&self) -> f32 {
        self.gradient_norm.unwrap_or(if self.denominator == Some(0.0) { 0.0 } else { f32::INFINITY })
    }
}

impl LazyFigures {
    /// The figures, or the step's error. Unless it `waits`, a step that is not known to have ended gives `None`.
    pub fn get(&self, waits: bool) -> Result<Option<Figures>> {
        match self {
            Self::Ready(figures) => Ok(Some(*figures)),
            Self::Queued(get) => get(waits),
        }
    }

    pub fn wait(&self) -> Result<Figures> {
        Ok(self.get(true)?.expect("it has waited for them"))
    }
}
