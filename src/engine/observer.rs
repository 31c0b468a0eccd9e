//! Lets the checks that warn of likely mistakes follow a session's steps.

use super::figures::Figures;
use super::optimizers::{Clipping, Optimizers};
use crate::Result;

/// How far the caller has taken a training step.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Progress {
    /// There is no step, or the latest one has failed or has been started for its gradients.
    #[default]
    Closed,
    Forwarded,
    Backwarded,
    Updated,
}

pub(crate) trait Observer: Send + Sync {
    fn reach(&self, progress: Progress);

    /// Called once the rates of an update have been set. An error discards the step.
    fn before_update(&self, optimizers: &Optimizers, clipping: Clipping) -> Result<()>;

    /// Called after an update. It is not called for a deferred step, which the host does not wait for.
    fn after_update(&self, figures: &Figures);
}
