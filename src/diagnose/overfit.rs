//! Can the model learn one batch by heart, and at which rates?
//!
//! Progress is the share that is left of the way from the best constant prediction down to the least possible loss.

use super::anatomy::ModelParts;
use super::baseline::Baseline;
use super::rates::{STEPS, best};
use super::subject::Subject;
use super::training::TrialSession;
use super::{Diagnosis, Finding, Symptom, number};
use crate::Result;

/// Thresholds on the share that is left. At the first a trial may stop, at the second the batch counts as overfitted,
/// and at the third the model counts as able to learn.
pub(super) const ENOUGH: f32 = 0.02;
pub(super) const FITTED: f32 = 0.25;
pub(super) const HALF_WAY: f32 = 0.5;

/// A model that is too small or too slow for the whole batch gets a longer try on this many of its samples.
const FEW: usize = 8;
const MORE_STEPS: usize = 4 * STEPS;

pub(super) fn check(
    subject: &Subject,
    anatomy: &ModelParts<'_>,
    baseline: Option<Baseline>,
    trainee: &mut TrialSession<'_>,
    diagnosis: &mut Diagnosis,
) -> Result<()> {
    let best = best(&diagnosis.trials);
    let reached =
        format!("{STEPS} steps bring the loss to {} at best, at the rate {}", number(best.last), number(best.rate));
    let Some(whole) = baseline.filter(|baseline| baseline.has_spread()) else {
        diagnosis.facts.push(format!("{reached}."));
        return Ok(());
    };
    let fitting = || diagnosis.trials.iter().filter(|trial| trial.last <= whole.level(FITTED)).map(|trial| trial.rate);
    diagnosis.fitting_rates = fitting().next().zip(fitting().next_back()).map(|(lowest, highest)| lowest..=highest);
    diagnosis.facts.push(
        match diagnosis.fitting_rates.as_ref().map(|rates| (number(*rates.start()), number(*rates.end()))) {
            Some((lowest, highest)) if lowest == highest => {
                format!("{STEPS} steps overfit the batch at the rate {lowest}.")
            }
            Some((lowest, highest)) => format!("{STEPS} steps overfit the batch at rates from {lowest} to {highest}."),
            None => format!("The batch is not overfitted: {reached}."),
        },
    );
    if best.last <= whole.level(HALF_WAY) {
        return Ok(());
    }

    // The few samples are repeated to fill the batch, whose size may be fixed.
    let graph = subject.data();
    let few = subject.batch.rearranged(graph, |source| anatomy.sample_axis(graph.sources[source].value), |at| at % FEW);
    let Some(baseline) = Baseline::of(&few, subject, anatomy).filter(|baseline| baseline.has_spread()) else {
        return Ok(());
    };
    let mut least = f32::INFINITY;
    for factor in [1.0, 0.3, 3.0, 0.1].map(|factor| factor * best.factor) {
        least = least.min(trainee.trial(&few, factor, MORE_STEPS, baseline.level(FITTED))?.last);
        if least <= baseline.level(HALF_WAY) {
            diagnosis.facts.push(format!("The model does learn up to {FEW} of the samples in {MORE_STEPS} steps."));
            return Ok(());
        }
    }
    let message = format!(
        "the model cannot learn even a few samples by heart: their loss stays at {}, where one that ignores its input gets \
         {}; check that the inputs reach the prediction, that each has its own label, and that the model is not too small",
        number(least),
        number(baseline.constant)
    );
    diagnosis.findings.push(Finding::general(Symptom::CannotOverfit, message));
    Ok(())
}
