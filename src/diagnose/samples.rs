//! Does one sample's output depend on another sample?

use super::anatomy::{ModelParts, Samples};
use super::influence::{Effect, Influence, culprit};
use super::subject::Subject;
use super::{Diagnosis, Symptom};
use crate::graph::ValueId;

pub(super) fn check(
    subject: &Subject,
    anatomy: &ModelParts<'_>,
    influence: &mut Influence<'_>,
    diagnosis: &mut Diagnosis,
) {
    let untried =
        "Whether samples stay apart was not tried: that takes a batch of different samples along a named axis.";
    let (graph, Some(samples @ Samples { name, count, .. })) = (subject.data(), &anatomy.samples) else {
        return diagnosis.facts.push(untried.to_owned());
    };
    // Samples may meet in the loss, but not before a layer or in a prediction.
    let predicted = anatomy.predictions.iter().map(|own| own.value).filter(|&own| !has_pairs(anatomy, samples, own));
    let watched = Vec::from_iter(anatomy.layers.iter().flat_map(|layer| layer.reads()).chain(predicted));
    // In a batch that has been joined to another, a position is no longer one sample.
    let mut axes = anatomy.follow(name);
    (0..axes.len())
        .for_each(|value| axes[value] = axes[value].filter(|&own| anatomy.tensor(value).axes()[own].size() == *count));
    let mut is_tried = false;
    for spared in [0, count.saturating_sub(1)] {
        let copies =
            subject.batch.rearranged(graph, |source| anatomy.sample_axis(graph.sources[source].value), |_| spared);
        let Some(effects) = influence.effects(&copies, &axes, |at| at == spared) else {
            continue;
        };
        is_tried = true;
        let Some(&leaked) = watched.iter().find(|&&value| effects[value] == Effect::Leaked) else { continue };
        let node = culprit(graph, &effects, leaked);
        diagnosis.facts.push(format!("Samples along {name} meet at `{}`.", subject.names[node.id]));
        if samples.is_certain && !subject.settings.batching.averages {
            let message = format!(
                "from here on, a sample's result depends on the other samples along {name}, so a prediction changes with \
                 its batch: check the axes of this operator, or name the axis that counts samples with `samples`"
            );
            diagnosis.findings.push(subject.finding(Symptom::MixesSamples, node, message));
        }
        return;
    }
    diagnosis.facts.push(if is_tried {
        format!("Samples along {name} stay apart up to the loss.")
    } else {
        untried.to_owned()
    });
}

/// Whether a value has an entry for each pair of samples, as the logits of a contrastive loss do. Its second axis of that
/// size is then none that a layer has made.
fn has_pairs(anatomy: &ModelParts<'_>, samples: &Samples<'_>, value: ValueId) -> bool {
    let is_of_a_weight = |axis| anatomy.weights().any(|weight| weight.axes().contains(axis));
    let axes = anatomy.tensor(value).axes().iter();
    axes.filter(|axis| axis.size().is_multiple_of(samples.count) && !is_of_a_weight(*axis)).count() > 1
}
