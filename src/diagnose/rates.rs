//! Trains on the batch at a ladder of rates. Is the session's own far too high, or far too low?

use super::baseline::Baseline;
use super::overfit::{ENOUGH, FITTED, HALF_WAY};
use super::subject::Subject;
use super::training::{Trial, TrialSession};
use super::{Diagnosis, Finding, Symptom, number};
use crate::Result;

/// The steps of a trial.
pub(super) const STEPS: usize = 100;

/// How many powers of ten above and below the session's rate are tried at most.
const DECADES: i32 = 8;

pub(super) fn check(
    subject: &Subject,
    baseline: Option<Baseline>,
    trainee: &mut TrialSession<'_>,
    diagnosis: &mut Diagnosis,
) -> Result<()> {
    let (first, baseline) = (diagnosis.first_loss, baseline.filter(|baseline| baseline.has_spread()));
    diagnosis.trials = sweep(subject, baseline, trainee, first)?;
    let (trials, best) = (&diagnosis.trials, best(&diagnosis.trials));
    let own = trials.iter().find(|trial| trial.factor == 1.0).expect("the session's rate is tried first");
    let outcome = |trial: &Trial| match trial.last.is_finite() {
        true => format!("goes from {} to {}", number(first), number(trial.last)),
        false => "diverges".to_owned(),
    };
    let compared = |other: &Trial| {
        let (rate, better) = (number(own.rate), number(other.rate));
        format!("at the rate {rate} the loss of this batch {}, but at {better} it {}", outcome(own), outcome(other))
    };
    let found = if trainee.is_stopped {
        Some((
            Symptom::RateTooLow,
            format!(
                "the rate is 0 from now on, so nothing is learned: set one such as {}, or another schedule",
                number(best.rate)
            ),
        ))
    } else if let Some(better) = lower_and_better(trials, own, first, baseline) {
        Some((Symptom::RateTooHigh, format!("{}: lower the rate", compared(better))))
    } else {
        higher_and_better(trials, own, first, baseline)
            .map(|better| (Symptom::RateTooLow, format!("{}: raise the rate", compared(better))))
    };
    diagnosis.findings.extend(found.map(|(symptom, message)| Finding::general(symptom, message)));
    Ok(())
}

/// The trial that ends with the least loss.
pub(super) fn best(trials: &[Trial]) -> &Trial {
    trials.iter().min_by(|one, other| one.last.total_cmp(&other.last)).expect("a sweep has a trial")
}

/// Goes up and down from the session's rate by powers of ten, until there is nothing more to learn in that direction.
fn sweep(
    subject: &Subject,
    baseline: Option<Baseline>,
    trainee: &mut TrialSession<'_>,
    first: f32,
) -> Result<Vec<Trial>> {
    let level = |share| baseline.map_or(f32::NEG_INFINITY, |baseline| baseline.level(share));
    let mut run = |factor: f32| trainee.trial(&subject.batch, factor, STEPS, level(ENOUGH));
    let mut trials = vec![run(1.0)?];
    for direction in [-1, 1] {
        let mut latest = 0;
        for decade in 1..=DECADES {
            let Trial { losses, last, .. } = &trials[latest];
            let is_past_the_best = *last > level(FITTED)
                && trials
                    .iter()
                    .any(|own| own.last <= level(FITTED) && (own.factor < trials[latest].factor) == (direction > 0));
            let is_at_the_end = match direction > 0 {
                true => *last > first + 10.0 * first.abs(),
                false => losses.iter().chain([last]).all(|loss| (loss - first).abs() <= 0.01 * first.abs()),
            };
            if is_past_the_best || is_at_the_end {
                break;
            }
            latest = trials.len();
            trials.push(run(10f32.powi(direction * decade))?);
        }
    }
    // A narrow range of good rates can lie between two powers of ten.
    if let Some(factor) = Some(best(&trials)).filter(|best| best.last > level(FITTED)).map(|best| best.factor) {
        trials.extend([run(factor * 0.3)?, run(factor * 3.0)?]);
    }
    trials.sort_by(|one, other| one.factor.total_cmp(&other.factor));
    Ok(trials)
}

/// A trial at a lower rate that goes well, if the session's `own` goes badly.
fn lower_and_better<'t>(trials: &'t [Trial], own: &Trial, first: f32, baseline: Option<Baseline>) -> Option<&'t Trial> {
    let lower =
        trials.iter().filter(|trial| trial.factor < 1.0).min_by(|one, other| one.last.total_cmp(&other.last))?;
    let bad = match baseline.filter(|baseline| lower.last < baseline.level(HALF_WAY)) {
        Some(baseline) => (baseline.constant + lower.last) / 2.0,
        None => first + first.abs(),
    };
    // One spike at the very end does not make a run bad.
    let late = &own.losses[own.losses.len().saturating_sub(STEPS / 5)..];
    let stays_bad = own.last > bad && 2 * late.iter().filter(|&&loss| loss > bad).count() >= late.len();
    // A run that blows up may come back some of the way, with many of its units dead.
    let blows_up = own.losses.iter().any(|&loss| loss > first + 100.0 * first.abs())
        && baseline.is_some_and(|baseline| lower.last <= baseline.level(FITTED) && own.last > baseline.level(FITTED));
    (lower.last < bad && (stays_bad || blows_up || !own.last.is_finite())).then_some(lower)
}

/// The trial at the lowest rate that makes good progress, if that rate is far above the session's `own`, which makes none.
fn higher_and_better<'t>(
    trials: &'t [Trial],
    own: &Trial,
    first: f32,
    baseline: Option<Baseline>,
) -> Option<&'t Trial> {
    // A loss without a floor can fall without end, so only so much of the fall counts.
    let (scale, most) = baseline.map_or((first.abs(), first.abs()), |own| (own.constant - own.floor, f32::INFINITY));
    let possible = (first - best(trials).last).min(most);
    let good = trials.iter().find(|trial| first - trial.last >= possible / 2.0)?;
    (possible > 0.1 * scale && (first - own.last).abs() < 0.02 * possible && good.factor > 99.0).then_some(good)
}
