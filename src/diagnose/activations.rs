//! Which activations are dead or saturated?
//!
//! An activation is any operator that maps each element by itself and is not linear. Its slope is measured by running it
//! alone, on the values that it got and on a grid.

use super::anatomy::ModelParts;
use super::first_step::FirstStep;
use super::subject::Subject;
use super::{Diagnosis, Symptom};
use crate::graph::{Node, ValueId};
use crate::session::phase::Inference;
use crate::task::Linearity;
use crate::{Array, ElementType, Feed, GraphBuilder, Session, Weights};

/// An activation counts as saturated, or as dead, where its slope is below this share of its steepest between -1 and 1.
const SATURATED: f32 = 0.05;
const DEAD: f32 = 0.005;

/// The input, and its negative, at which an activation's two ends are examined.
const FAR: f32 = 30.0;

/// How much of one layer's activation has no slope.
#[derive(Clone)]
pub(super) struct Flatness {
    pub layer: String,
    pub units: usize,
    /// The units that are flat for every sample.
    pub dead: usize,
    /// The share of the elements that lie on a flat end, for an activation that is flat at both ends.
    pub saturated: f32,
}

pub(super) fn check(subject: &Subject, anatomy: &ModelParts<'_>, first: &FirstStep, diagnosis: &mut Diagnosis) {
    let graph = subject.data();
    let predicted = graph.ancestors(anatomy.predictions.iter().map(|prediction| prediction.value), false);
    let (reached, learns) = (graph.reaching(&[subject.loss]), graph.depending(|source| subject.is_trained[source]));
    for node in graph.nodes.iter().filter(|node| !node.operator.0.is_view()) {
        let ([x], [y]) = (&Vec::from_iter(node.operands())[..], &Vec::from_iter(node.outputs())[..]) else { continue };
        // A trained model may well be sure of its output.
        let matters = anatomy.is_hidden[*y] || (predicted[*y] && subject.is_untrained);
        let is_candidate = matters && reached[*y] && learns[*y] && node.operator.0.linearity() == Linearity::Unknown;
        let (Some(inputs), Some(outputs), true) = (&first.values[*x], &first.values[*y], is_candidate) else {
            continue;
        };
        let Some(flatness) = measure(subject, node, inputs, outputs, unit_axis(anatomy, *x)) else { continue };

        let Flatness { units, dead, saturated, .. } = flatness;
        let source = graph.producer(*x).map_or(String::new(), |own| format!(" from `{}`", subject.names[own.id]));
        // Half of the units of a healthy layer may be off for a whole batch, with the spread of as many coin tosses.
        let is_beyond_chance =
            dead as f32 >= (0.75 * units as f32).max(0.5 * units as f32 + 1.75 * (units as f32).sqrt());
        let found = if saturated > 0.5 {
            let advice = "scale the inputs, start with smaller weights, or put a norm before it";
            let share = 100.0 * saturated;
            Some((
                Symptom::Saturated,
                format!(
                    "{share:.0}% of the values{source} lie where it is flat, and pass on almost no gradient: {advice}"
                ),
            ))
        } else if is_beyond_chance || (dead == units && inputs.len() >= 16) {
            let advice = "check the bias and the scale of its input, lower the rate, or use an activation that leaks";
            Some((
                Symptom::DeadUnits,
                format!("{dead} of the {units} units{source} are dead: no sample gives them a gradient; {advice}"),
            ))
        } else {
            None
        };
        if let Some((symptom, message)) =
            found.filter(|(own, _)| diagnosis.findings.iter().all(|other| other.symptom != *own))
        {
            diagnosis.findings.push(subject.finding(symptom, node, message));
        }
        diagnosis.activations.push(flatness);
    }
    let most =
        |share: fn(&Flatness) -> f32| diagnosis.activations.iter().map(share).reduce(f32::max).map(|own| 100.0 * own);
    if let Some((dead, saturated)) = most(|own| own.dead as f32 / own.units as f32).zip(most(|own| own.saturated)) {
        diagnosis.facts.push(format!(
            "At most {dead:.0}% of an activation's units are dead, and {saturated:.0}% of its values saturated."
        ));
    }
}

/// The axis of a value's units: the last that some weight has first, as a layer's outputs are, or else the very last.
fn unit_axis(anatomy: &ModelParts<'_>, value: ValueId) -> Option<usize> {
    let axes = anatomy.tensor(value).axes();
    let is_of_a_layer = |&axis: &usize| anatomy.weights().any(|weight| weight.axes().first() == Some(&axes[axis]));
    let others = || (0..axes.len()).filter(|&axis| anatomy.sample_axis(value) != Some(axis));
    others().rfind(is_of_a_layer).or_else(|| others().next_back())
}

/// `None` unless the node is an activation that is defined everywhere and has no more than a linear growth.
fn measure(
    subject: &Subject,
    node: &Node,
    inputs: &Array,
    outputs: &Array,
    unit_axis: Option<usize>,
) -> Option<Flatness> {
    if inputs.is_empty() || inputs.sizes() != outputs.sizes() {
        return None;
    }
    let grid = (-10..=10).map(|tenth| tenth as f32 / 10.0);
    let points = Vec::from_iter(inputs.iter().copied().chain([-FAR, FAR]).chain(grid));
    let step = |x: f32| 1e-3 * x.abs().max(1.0);
    let moved = [0.0, -1.0, 1.0].into_iter().flat_map(|side| points.iter().map(move |&x| x + side * step(x)));
    let results = apply(subject, node, &Vec::from_iter(moved))?;
    let [same, below, above] = [0, 1, 2].map(|part| &results[part * points.len()..][..points.len()]);
    // The elements now have other neighbours. If their results have changed, the operator does not map each by itself.
    if same.iter().zip(outputs.iter()).any(|(new, old)| (new - old).abs() > 1e-2 * old.abs() + 1e-6) {
        return None;
    }
    let slopes = Vec::from_iter((0..points.len()).map(|at| ((above[at] - below[at]) / (2.0 * step(points[at]))).abs()));
    let (slopes, rest) = slopes.split_at(inputs.len());
    let (ends, steepest) = (rest[0].max(rest[1]), rest[2..].iter().copied().fold(0.0, f32::max));
    if rest.iter().any(|slope| !slope.is_finite()) || steepest == 0.0 || ends > 2.0 * steepest {
        return None;
    }
    let is_far_and_flat = |at: usize, share: f32| inputs[at].abs() > 1.0 && slopes[at] < share * steepest;
    let saturated =
        (0..inputs.len()).filter(|&at| ends < SATURATED * steepest && is_far_and_flat(at, SATURATED)).count();

    let sizes = inputs.sizes();
    let (units, stride) = unit_axis.map_or((1, 1), |axis| (sizes[axis], sizes[axis + 1..].iter().product()));
    let mut is_dead = vec![true; units];
    (0..inputs.len()).for_each(|at| is_dead[at / stride % units] &= slopes[at] == 0.0 || is_far_and_flat(at, DEAD));
    Some(Flatness {
        layer: subject.names[node.id].clone(),
        units,
        dead: is_dead.iter().filter(|is_dead| **is_dead).count(),
        saturated: saturated as f32 / inputs.len() as f32,
    })
}

/// The node's operator on a vector. `None` if it does not take one, or refuses these values.
fn apply(subject: &Subject, node: &Node, values: &[f32]) -> Option<Vec<f32>> {
    let (builder, (slot, _)) = (GraphBuilder::new(), node.bindings().find(|(slot, _)| slot.role().is_bound())?);
    let x = builder.any_input("x", ElementType::F32, &[values.len()]);
    builder.apply(node.operator.clone()).bind(slot.name(), x).first().mark_output(Some("y"));
    let graph = builder.build().ok()?;
    let (input, output) = (graph.input::<f32>("x").ok()?, graph.output::<f32>("y").ok()?);
    let mut session = Session::<Inference>::trial(subject.options(graph, &Weights::new(), false)).ok()?;
    let results = session.predict(&Feed::new().with(input, values), output).ok()?.to_vec();
    Some(results).filter(|results| results.len() == values.len())
}
