//! How large is each update beside its weight?

use super::subject::Subject;
use super::training::TrialSession;
use super::{Diagnosis, Finding, Symptom, number, root_mean_square};
use crate::Result;
use crate::graph::Source;

/// The most that one update may change a weight, as a multiple of the weight's own size.
const LARGEST: f32 = 3.0;

/// A smaller weight counts as having this size, since one that starts near 0 is meant to grow.
const LEAST_SIZE: f64 = 0.01;

/// A layer that starts at 0 holds back the gradient of those before it, but only for a step. This many let them all move.
const STEPS: usize = 5;

#[derive(Clone)]
pub(super) struct Update {
    pub weight: String,
    /// The root mean square of the update, over that of the weight.
    pub share: f32,
}

pub(super) fn check(subject: &Subject, trainee: &mut TrialSession<'_>, diagnosis: &mut Diagnosis) -> Result<()> {
    let graph = subject.data();
    let trained =
        Vec::from_iter(graph.sources.iter().zip(&subject.is_trained).filter(|(_, is)| **is).map(|(own, _)| own));
    let shares = |trainee: &TrialSession<'_>| {
        let share = |source: &&Source| {
            let (old, new) = (subject.weights.get(&source.name)?, trainee.session.weights().get(&source.name)?);
            let change = root_mean_square(old.iter().zip(new).map(|(old, new)| new - old));
            Ok((change / root_mean_square(old).max(LEAST_SIZE)) as f32)
        };
        trained.iter().map(share).collect::<Result<Vec<_>>>()
    };
    trainee.reset(if trainee.is_stopped { 0.0 } else { 1.0 })?;
    if trainee.step(&subject.batch)?.is_none() {
        return Ok(());
    }
    let (first, mut has_diverged) = (shares(trainee)?, false);
    for _ in 1..STEPS {
        has_diverged = has_diverged || trainee.step(&subject.batch)?.is_none();
    }
    let later = shares(trainee)?;

    // A bias may start at 0, or be cancelled by a norm, so only matrices are judged.
    let matrices = Vec::from_iter((0..trained.len()).filter(|&weight| graph.type_of(trained[weight]).rank() > 1));
    let mut report = |symptom, weight: usize, message| {
        let Source { name, origin, .. } = trained[weight];
        diagnosis.findings.push(Finding { symptom, layer: Some(name.clone()), location: origin.location, message });
    };
    let largest = matrices.iter().copied().max_by(|&one, &other| first[one].total_cmp(&first[other]));
    if let Some(weight) = largest.filter(|&weight| first[weight] > LARGEST) {
        let message =
            format!("one update changes this weight by {} times its size: lower its rate", number(first[weight]));
        report(Symptom::LargeUpdate, weight, message);
    }
    // At a tiny rate, it is rounding that keeps some weights where they are.
    let others_move = later.iter().any(|&share| share > 1e-4) && !has_diverged;
    if let Some(&weight) = matrices.iter().find(|&&weight| later[weight] == 0.0 && others_move) {
        let advice = "its gradient is 0, or so is the rate of its group; freeze it if that is meant";
        report(Symptom::NoUpdate, weight, format!("{STEPS} steps leave this weight exactly as it was: {advice}"));
    }

    let judged =
        || (0..trained.len()).filter(|own| matrices.is_empty() || matrices.contains(own)).map(|own| first[own]);
    if let Some((least, most)) = judged().reduce(f32::min).zip(judged().reduce(f32::max)) {
        diagnosis.facts.push(format!(
            "An update changes a weight by {} to {} of its size.",
            number(least),
            number(most)
        ));
    }
    diagnosis.updates =
        trained.iter().zip(first).map(|(own, share)| Update { weight: own.name.clone(), share }).collect();
    Ok(())
}
