//! Targets that the model's output cannot reach, or only after a very long way.

use crate::lint::Lint;
use crate::review::facts::{Comparison, Facts, name};
use crate::review::log::Log;
use crate::review::probe::{Numbers, Probe, typical};
use crate::task::Mixing;
use crate::task::signature::Flag;

/// Targets of this typical size are too far away: a new layer, whose outputs are near 1, needs thousands of usual steps
/// to reach them.
const FAR: f32 = 100.0;

/// How far a target may lie outside a range, by rounding or by noise.
const MARGIN: f32 = 0.1;

pub(super) fn check(facts: &Facts<'_>, probe: &Probe<'_>, log: &mut Log) {
    for loss in super::against_data(facts).filter(|loss| facts.tensor(loss.target).element().is_float()) {
        let Some(targets) = probe.values(loss.target) else { continue };
        check_range(facts, &loss, &targets, log);
        check_sums(facts, &loss, &targets, log);
        let size = typical(targets.values.iter().copied());
        let falls_short = || probe.values(loss.prediction).is_some_and(|own| typical(own.values) * 10.0 < size);
        if !loss.classifies() && size > FAR && facts.layer_before(loss.prediction).is_some() && falls_short() {
            let message = format_args!(
                "the targets are about {size:.0} in size, far beyond the model's outputs, so training is slow or \
                 diverges: standardise them, and give predictions their units back with `Standardizer::undo`"
            );
            log.warn(Lint::TargetScale, &[&loss.node.origin], message);
        }
    }
}

fn check_range(facts: &Facts<'_>, loss: &Comparison<'_>, targets: &Numbers, log: &mut Log) {
    let Some(kind) = facts.kind(loss.prediction).filter(|_| !loss.classifies()) else { return };
    let (low, high, words) = match kind.flag {
        Flag::Probabilities => (0.0, 1.0, "between 0 and 1"),
        Flag::NonNegative => (0.0, f32::INFINITY, "of 0 or more"),
        Flag::Bounded => (-1.0, 1.0, "between -1 and 1"),
        _ => return,
    };
    let outside = targets.values.iter().filter(|&&value| value < low - MARGIN || value > high + MARGIN).count();
    if outside * 20 > targets.values.len() {
        let message = format_args!(
            "this `{}` gives only values {words}, but {outside} of the {} targets lie outside: remove it from the last \
             layer, or scale the targets",
            name(kind.node),
            targets.values.len()
        );
        log.warn(Lint::UnreachableTargets, &[&kind.node.origin, &loss.node.origin], message);
    }
}

/// Probabilities that add up to 1 cannot match targets that give a sample several classes.
fn check_sums(facts: &Facts<'_>, loss: &Comparison<'_>, targets: &Numbers, log: &mut Log) {
    let squash =
        facts.kind(loss.prediction).filter(|kind| matches!(kind.flag, Flag::Probabilities | Flag::LogProbabilities));
    let (node, logits) = match squash.filter(|kind| facts.same(loss.prediction) == kind.value) {
        Some(kind) => (kind.node, kind.node.reads().next().unwrap_or(loss.prediction)),
        None if loss.slot.has(&Flag::Logits) => (loss.node, loss.prediction),
        None => return,
    };
    let last = facts.tensor(logits).rank().wrapping_sub(1);
    let several = targets.rows().filter(|row| row.iter().sum::<f32>() > 1.0 + MARGIN).count();
    if facts.axes_where(node, logits, Mixing::Mixed).eq([last]) && several * 20 > targets.rows().len() {
        let message = format_args!(
            "`{}` makes probabilities that add up to 1, but the targets of {several} of {} samples add up to more: for \
             several labels in each sample, use `binary_cross_entropy_with_logits`",
            name(node),
            targets.rows().len()
        );
        log.warn(Lint::UnreachableTargets, &[&node.origin, &loss.node.origin], message);
    }
}
