//! Where do activations and gradients explode or vanish?

use super::anatomy::ModelParts;
use super::first_step::FirstStep;
use super::subject::Subject;
use super::{Diagnosis, Symptom, number, root_mean_square};
use crate::task::Linearity;

/// The bounds on the root mean square of a layer's output. Training may take it far from where it should start.
const LARGEST_AT_START: f64 = 100.0;
const LARGEST: f64 = 1e4;
const SMALLEST: f64 = 1e-6;

/// How many times larger or smaller than at the last layer the gradient may be.
const GRADIENT_RANGE: f64 = 1e4;

#[derive(Clone)]
pub(super) struct LayerScale {
    node: usize,
    pub layer: String,
    /// The root mean square of its output.
    pub output: f64,
    /// The norm of that output's gradient. `None` if no trained weight needs it.
    pub gradient: Option<f64>,
}

pub(super) fn check(subject: &Subject, anatomy: &ModelParts<'_>, first: &FirstStep, diagnosis: &mut Diagnosis) {
    let graph = subject.data();
    let learns = graph.depending(|source| subject.is_trained[source]);
    // A sum has the scale of its terms, and one of them may be a mask of huge numbers.
    let layers = anatomy.layers.iter().filter(|layer| layer.operator.0.linearity() != Linearity::Sum);
    let layers = Vec::from_iter(layers.filter_map(|node| {
        let value = node.outputs().next()?;
        let output = root_mean_square(first.values[value].as_ref()?.iter().copied());
        let gradient = first.gradient_norms[value].filter(|_| learns[value]);
        Some(LayerScale { node: node.id, layer: subject.names[node.id].clone(), output, gradient })
    }));
    let is_hidden = |layer: &&LayerScale| graph.nodes[layer.node].outputs().any(|value| anatomy.is_hidden[value]);
    let mut report = |symptom, layer: &LayerScale, message| {
        diagnosis.findings.push(subject.finding(symptom, &graph.nodes[layer.node], message));
    };

    let largest = if subject.is_untrained { LARGEST_AT_START } else { LARGEST };
    if let Some(layer) = layers.iter().find(|own| own.output > largest && (subject.is_untrained || is_hidden(own))) {
        let advice = "scale the inputs, and start this layer and those before it with smaller weights";
        report(
            Symptom::ExplodingActivations,
            layer,
            format!("its outputs have grown to a size of {}: {advice}", number(layer.output)),
        );
    }
    // Exactly 0 is a layer that was meant to start at 0.
    if let Some(layer) = layers.iter().filter(is_hidden).find(|own| own.output > 0.0 && own.output < SMALLEST) {
        let advice = "scale the inputs, and start this layer and those before it with larger weights";
        report(
            Symptom::VanishingActivations,
            layer,
            format!("its outputs have shrunk to a size of {}: {advice}", number(layer.output)),
        );
    }

    let at_end = layers.iter().filter(|own| !is_hidden(own)).filter_map(|own| own.gradient).fold(0.0, f64::max);
    let shares =
        Vec::from_iter(layers.iter().filter_map(|own| Some((own, own.gradient? / at_end)).filter(|_| at_end > 0.0)));
    if let Some((layer, share)) = shares.iter().rfind(|(_, share)| *share > GRADIENT_RANGE) {
        let advice = "start the layers after it with smaller weights, or add norms";
        report(
            Symptom::ExplodingGradients,
            layer,
            format!("the gradient here is {} times that at the last layer: {advice}", number(*share)),
        );
    }
    // A side branch may have a small gradient. It has vanished only if all the layers before it lack one too.
    let starved = shares.iter().take_while(|(_, share)| *share < 1.0 / GRADIENT_RANGE);
    if let Some((layer, share)) = starved.filter(|(_, share)| *share > 0.0).last() {
        let advice = "start the layers after it with larger weights, or add norms or residual connections";
        let message = format!(
            "the gradient here is {} of that at the last layer, and no earlier layer gets much more: {advice}",
            number(*share)
        );
        report(Symptom::VanishingGradients, layer, message);
    }

    let outputs = || layers.iter().map(|layer| layer.output);
    if let Some((least, most)) = outputs().reduce(f64::min).zip(outputs().reduce(f64::max)) {
        let gradient = shares
            .first()
            .map(|(_, share)| format!(" The first gets {} times the gradient of the last.", number(*share)));
        let (least, most, gradient) = (number(least), number(most), gradient.unwrap_or_default());
        diagnosis.facts.push(format!("The layers' outputs have sizes from {least} to {most}.{gradient}"));
    }
    diagnosis.layers = layers;
}
