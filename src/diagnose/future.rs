//! Does the output at one position of a sequence depend on a later position?
//!
//! That is how a bidirectional encoder works. It is a mistake if the labels are those later positions.

use super::anatomy::{ModelParts, Prediction};
use super::first_step::FirstStep;
use super::influence::{Effect, Influence, culprit};
use super::subject::Subject;
use super::{Diagnosis, Symptom};
use crate::Array;
use crate::graph::Node;

pub(super) fn check(
    subject: &Subject,
    anatomy: &ModelParts<'_>,
    first: &FirstStep,
    influence: &mut Influence<'_>,
    diagnosis: &mut Diagnosis,
) {
    let graph = subject.data();
    for prediction in &anatomy.predictions {
        let before = graph.ancestors([prediction.value], false);
        for &(source, _) in subject.batch.0.iter().filter(|(source, _)| before[graph.sources[*source].value]) {
            let input = &graph.sources[source];
            let tensor = anatomy.tensor(input.value);
            for (axis, extent) in tensor.axes().iter().enumerate() {
                let is_sequence = extent.size() > 1 && anatomy.sample_axis(input.value) != Some(axis);
                let Some(name) = extent.name().filter(|_| is_sequence) else { continue };
                let arrays = prediction.target.and_then(|target| first.values[target].as_ref());
                let arrays = arrays.zip(first.values[input.value].as_ref());
                let predicts_next = arrays.is_some_and(|(labels, input)| are_next(labels, input, axis));
                // Tokens are a sequence whatever the labels are. Floats may as well be pixels or features.
                if !predicts_next && !tensor.element().is_integer() {
                    continue;
                }
                let Some(leak) = look_ahead(subject, anatomy, influence, prediction, (source, axis, name)) else {
                    continue;
                };
                diagnosis.sees_later_positions = Some(leak.is_some() || diagnosis.sees_later_positions == Some(true));
                let fact = match leak {
                    Some(node) => {
                        format!("Positions along {name} see later ones, from `{}` on.", subject.names[node.id])
                    }
                    None => format!("No position along {name} sees a later one of `{}`.", input.name),
                };
                if !diagnosis.facts.contains(&fact) {
                    diagnosis.facts.push(fact);
                }
                if let Some(node) = leak.filter(|_| predicts_next) {
                    let message = format!(
                        "from here on, a position along {name} depends on later ones, and the labels are the next values of \
                         `{}`, so the model can copy its answers: make this operator causal",
                        input.name
                    );
                    return diagnosis.findings.push(subject.finding(Symptom::SeesFuture, node, message));
                }
            }
        }
    }
}

/// Changes the later positions along one axis of an input. Gives the node through which that reaches earlier positions of
/// the prediction, if any does, or `None` if it cannot be tried.
fn look_ahead<'s>(
    subject: &'s Subject,
    anatomy: &ModelParts<'_>,
    influence: &mut Influence<'_>,
    prediction: &Prediction<'_>,
    (source, axis, name): (usize, usize, &str),
) -> Option<Option<&'s Node>> {
    let graph = subject.data();
    // A prediction for the whole sequence has no positions, so the last value that has them stands in.
    let before = graph.ancestors([prediction.value], false);
    let has_positions = |&value: &usize| anatomy.is_learned[value] && anatomy.axis_named(value, name).is_some();
    let last = (0..before.len()).filter(|&value| before[value] && anatomy.is_fed[value]).rfind(has_positions)?;
    let (length, mut is_tried) = (graph.type_of(&graph.sources[source]).axes()[axis].size(), false);
    let axes = anatomy.follow(name);
    for spared in [1, length / 2, length - 1] {
        let changed = subject.batch.rearranged(graph, |own| (own == source).then_some(axis), |at| at.min(spared - 1));
        let effects = influence.effects(&changed, &axes, |at| at < spared);
        is_tried |= effects.is_some();
        if let Some(effects) = effects.filter(|effects| effects[last] == Effect::Leaked) {
            return Some(Some(culprit(graph, &effects, last)));
        }
    }
    is_tried.then_some(None)
}

/// Whether the label at each position along `axis` is the input at the next one. The labels may lack the last position.
fn are_next(labels: &Array, input: &Array, axis: usize) -> bool {
    let sizes = input.sizes();
    let (outer, length, inner) = (sizes[..axis].iter().product(), sizes[axis], sizes[axis + 1..].iter().product());
    let Some(labelled) = [length, length - 1].into_iter().find(|own| outer * own * inner == labels.len()) else {
        return false;
    };
    // Only a position after which the input changes can tell the next value from the present one.
    let (mut telling, mut matching) = (0, 0);
    for (row, at, each) in (0..outer)
        .flat_map(|row: usize| (0..length - 1).flat_map(move |at| (0..inner).map(move |each: usize| (row, at, each))))
    {
        let [now, next] = [at, at + 1].map(|at| input[(row * length + at) * inner + each]);
        let label = labels[(row * labelled + at) * inner + each];
        let is_ignored = label < 0.0 && label.fract() == 0.0 && next >= 0.0;
        if now != next && !is_ignored {
            (telling, matching) = (telling + 1, matching + usize::from(label == next));
        }
    }
    matching >= 6 && 10 * matching >= 9 * telling
}
