//! Deferred steps, which an accelerator runs while the host goes on without waiting for them.
//!
//! A step of one batch is seeded with 1 whatever its loss is, so the host need not wait for that. The device checks the
//! loss itself, and the report fetches the figures. Where the graph computes the loss's denominator, such as the number of
//! labels that are not ignored, the device also skips the update of a step that has none.

use std::sync::Arc;

use super::executor::Executor;
use super::figures::{Figures, LazyFigures};
use super::pass::Pass;
use crate::batching::{Share, Tally};
use crate::device::accelerator::{Accelerator, Scalar};
use crate::graph::ValueId;
use crate::task::span::Span;
use crate::{ElementType, Result};

const ONLY_DEFERRED: &str = "only an accelerator's steps are deferred";

/// The one batch of a step, which is not in the tally since the host has not waited for its loss.
pub(super) struct Deferred {
    pub pass: Pass,
    /// The batch's share of the step. If the device computes the denominator, the weight here is a placeholder of 1.
    share: Share,
    loss: Scalar,
    denominator: Option<Scalar>,
}

impl Deferred {
    /// Has the accelerator check the loss that `pass` is computing. `None` if the batch is known to have no samples.
    pub fn start(executor: &Executor, pass: &Pass) -> Result<Option<Self>> {
        let objective = pass.objective().loss();
        let deferred = executor.results(pass, |results| {
            let remote = |value: ValueId| {
                let output = results.plan.output(value)?;
                let Span::Remote(remote) = results.arenas.span(output.region) else { return None };
                Some((remote, output.element))
            };
            let denominator = objective.form().divisor().and_then(remote);
            let is_known = denominator.is_none() || objective.is_empty(results.plan);
            let share = if is_known { objective.share(results) } else { Ok(objective.share_of(1.0)) };
            let loss = remote(objective.value).expect(ONLY_DEFERRED);
            share.map(|share| share.weight.is_normal().then(|| Self { pass: pass.clone(), share, loss, denominator }))
        })?;
        deferred.iter().try_for_each(|own| accelerator(executor).check_loss(own.loss, own.denominator))?;
        Ok(deferred)
    }

    /// Has the accelerator leave out the update that follows, if it finds that the step has no samples.
    pub fn skip_if_empty(&self, executor: &Executor) -> Result<()> {
        self.denominator.map_or(Ok(()), |denominator| accelerator(executor).skip_if_empty(denominator))
    }

    /// Starts fetching the figures of the step from the device. `step` is the number of earlier steps, and `norm` is
    /// where the update leaves the norm of the gradients.
    pub fn fetch(&self, executor: &Executor, norm: Span<'_>, rate: f32, step: u64) -> Result<LazyFigures> {
        let (Span::Remote(norm), &Self { share, loss, denominator, .. }) = (norm, self) else {
            unreachable!("{ONLY_DEFERRED}")
        };
        let fetched =
            accelerator(executor).fetch([loss, (norm, ElementType::F32), denominator.unwrap_or(loss)], step)?;
        let figures = move |[loss, norm, weight]: [f32; 3]| {
            let mut tally = Tally::default();
            tally.add(loss, Share { weight: denominator.map_or(share.weight, |_| weight.into()), ..share });
            Figures::new(&tally, tally.has_samples().then_some(norm), rate)
        };
        Ok(LazyFigures::Queued(Arc::new(move |waits| Ok(fetched(waits)?.map(figures)))))
    }
}

fn accelerator(executor: &Executor) -> &dyn Accelerator {
    executor.device().accelerator().expect(ONLY_DEFERRED)
}
