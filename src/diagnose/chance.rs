//! Is the first loss what a guess would give?

use super::anatomy::ModelParts;
use super::baseline::Baseline;
use super::subject::Subject;
use super::{Diagnosis, Symptom, number};

/// A model that predicts logits may start with at most this multiple of the loss of equal logits.
const MOST_FOR_LOGITS: f32 = 2.0;

/// For other predictions, the most that the first loss may be as a multiple of the best constant's. It is larger
/// because that constant knows the mean of the targets, which a new model cannot.
const MOST_FOR_OTHERS: f32 = 30.0;

pub(super) fn check(
    subject: &Subject,
    anatomy: &ModelParts<'_>,
    baseline: Option<Baseline>,
    diagnosis: &mut Diagnosis,
) {
    let (first, known) = (diagnosis.first_loss, baseline.filter(|own| own.uniform.is_some() || own.has_spread()));
    let Some(baseline) = known else {
        diagnosis.facts.push(format!("The first loss is {}. What a guess would give is not known.", number(first)));
        return;
    };
    let chance = baseline.uniform.unwrap_or(baseline.constant);
    diagnosis.chance_loss = Some(chance);
    diagnosis.facts.push(format!("The first loss is {}, and a guess would give {}.", number(first), number(chance)));

    let compared = format!("the first loss is {}, where a guess would give {}", number(first), number(chance));
    let is_lucky = anatomy.samples.as_ref().is_none_or(|samples| samples.count < 8);
    let (symptom, advice) = match baseline.uniform {
        Some(_) if first > MOST_FOR_LOGITS * chance => (
            Symptom::LossAboveChance,
            "the model is sure of wrong answers, so start the last layer with smaller weights, and scale the inputs",
        ),
        None if first > MOST_FOR_OTHERS * chance => (
            Symptom::LossAboveChance,
            "the predictions and the targets differ in scale, so standardize the targets and the inputs",
        ),
        _ if subject.is_untrained && !is_lucky && baseline.has_spread() && first < baseline.level(0.3) => (
            Symptom::LossBelowChance,
            "the model knows the answers before it has learned anything, so look for the targets among its inputs",
        ),
        _ => return,
    };
    let prediction = &anatomy.predictions[0];
    let node = subject.data().producer(prediction.value).unwrap_or(prediction.reader);
    diagnosis.findings.push(subject.finding(symptom, node, format!("{compared}: {advice}")));
}
