//! What the loss would be with other predictions than the model's: with a guess, and with the best possible ones.
//!
//! A loss need not declare what it gives at chance. Instead, the model is cut off at its predictions, and the rest of
//! the graph is minimized over them.

use std::sync::Arc;

use super::anatomy::{ModelParts, Prediction};
use super::batch::Batch;
use super::root_mean_square;
use super::subject::Subject;
use crate::error::Origin;
use crate::graph::SourceKind;
use crate::graph::construct::Construct;
use crate::graph::keys::Key;
use crate::graph::rewrite::Rewrite;
use crate::session::options::Options;
use crate::session::phase::Gradient;
use crate::task::Mode;
use crate::{Feed, Graph, Input, Output, Result, Seeds, Session};

/// The steps of one minimization.
const STEPS: usize = 60;

#[derive(Clone, Copy)]
pub(super) struct Baseline {
    /// The loss with all logits equal. `None` unless all predictions are logits.
    pub uniform: Option<f32>,
    /// The least loss of a prediction that is the same for all samples, as that of a model which ignores its input is.
    pub constant: f32,
    /// The least loss of any prediction. Label smoothing and penalties keep it above 0.
    pub floor: f32,
}

impl Baseline {
    /// `None` for a loss without predictions or without a floor, or whose predictions cannot take any value.
    pub fn of(batch: &Batch, subject: &Subject, anatomy: &ModelParts<'_>) -> Option<Self> {
        // A loss that takes the slope of a prediction needs more of the model than the prediction's values.
        let slopes = subject.data().nodes.iter().filter(|node| node.construct() == Some(&Construct::Gradient));
        let is_differentiated = subject.data().ancestors(slopes.flat_map(|node| node.slots[0].iter().copied()), false);
        if anatomy.predictions.is_empty() || anatomy.predictions.iter().any(|own| is_differentiated[own.value]) {
            return None;
        }
        let mut cut = CutModel::new(batch, subject, anatomy).ok()?;
        let counts = anatomy.predictions.iter().map(|prediction| anatomy.tensor(prediction.value).count());
        let mut values = Vec::from_iter(counts.map(|count| vec![0.0; count]));
        let at_start = cut.loss_and_gradients(&values).ok()?.0;
        // Each class, or each target of a regression, has one number.
        let widths = anatomy.predictions.iter().map(|prediction| {
            let (tensor, samples) = (anatomy.tensor(prediction.value), anatomy.sample_axis(prediction.value));
            if tensor.rank() < 2 || samples == Some(tensor.rank() - 1) {
                1
            } else {
                tensor.axes()[tensor.rank() - 1].size()
            }
        });
        let constant = cut.minimize(&mut values, &Vec::from_iter(widths)).ok()?;
        let counts = Vec::from_iter(values.iter().map(Vec::len));
        let floor = cut.minimize(&mut values, &counts).ok()?;
        let uniform = anatomy.predictions.iter().all(|prediction| prediction.is_logits).then_some(at_start);
        (at_start.is_finite() && floor > -1e-4 * at_start.abs()).then_some(Self { uniform, constant, floor })
    }

    /// Whether there is anything to learn beyond a constant, which there is not if all targets are the same.
    pub fn has_spread(self) -> bool {
        self.constant - self.floor > 1e-2 * self.uniform.unwrap_or(self.constant).abs() + 1e-12
    }

    /// The loss at which this `share` of the way from the best constant down to the floor is still left.
    pub fn level(self, share: f32) -> f32 {
        self.floor + share * (self.constant - self.floor)
    }
}

/// The loss as a function of the predictions.
struct CutModel {
    session: Session<Gradient>,
    inputs: Vec<Input>,
    loss: Output,
}

impl CutModel {
    fn new(batch: &Batch, subject: &Subject, anatomy: &ModelParts<'_>) -> Result<Self> {
        let graph = subject.data();
        let mut cut = Rewrite::of(graph, graph.values.iter().map(|value| value.largest.clone()).collect());
        batch.0.iter().for_each(|(source, data)| cut.graph.sources[*source].kind = SourceKind::Constant(data.clone()));
        let free = Vec::from_iter(anatomy.predictions.iter().map(|prediction| cut.floats_like(prediction.value)));
        for node in &graph.nodes {
            let is_at = |own: &Prediction<'_>, value| own.reader.id == node.id && own.value == value;
            let position = |value| anatomy.predictions.iter().position(|own| is_at(own, value));
            cut.keep(node, |value| position(value).map_or(value, |position| free[position]));
        }
        let id = cut.graph.id;
        let inputs = (graph.sources.len()..cut.graph.sources.len()).map(|index| Input::new(Key { graph: id, index }));
        let inputs = inputs.collect();
        // A completed step writes the states back, so this session has a store of its own.
        let weights = subject.weights.snapshot(subject.device())?;
        let options = Options {
            mode: Mode::Evaluation,
            frozen: vec![(String::new(), Origin::default())],
            ..subject.options(Graph(Arc::new(cut.graph)), &weights, true)
        };
        Ok(Self { session: Session::trial(options)?, inputs, loss: Output::new(Key { graph: id, index: 0 }) })
    }

    fn loss_and_gradients(&mut self, values: &[Vec<f32>]) -> Result<(f32, Vec<Vec<f32>>)> {
        let feed = self.inputs.iter().zip(values).fold(Feed::new(), |feed, (&input, values)| feed.with(input, values));
        // The same random draws each time.
        self.session.built.model.engine.counts = Default::default();
        let step = self.session.forward(&feed)?;
        let loss = step.scalar(self.loss)?;
        let step = step.backward_from(&Seeds::new().with(self.loss, &[1.0]))?;
        Ok((loss, self.inputs.iter().map(|&input| step.input_gradient(input)).collect::<Result<_>>()?))
    }

    /// Moves the `values` downhill, and gives the least loss on the way. Elements that lie a multiple of their prediction's
    /// width apart move together.
    ///
    /// This is Rprop, which needs no rate: a step grows while its gradient keeps its sign, and shrinks when that turns.
    fn minimize(&mut self, values: &mut [Vec<f32>], widths: &[usize]) -> Result<f32> {
        let first_step = |values: &Vec<f32>| 0.1 * (root_mean_square(values.iter().copied()) as f32).max(1.0);
        // For each number that is free: its step, and the sign of its last gradient.
        let mut moves =
            Vec::from_iter(values.iter().zip(widths).map(|(own, &width)| vec![(first_step(own), 0f32); width]));
        let mut least = f32::INFINITY;
        for _ in 0..STEPS {
            let (loss, gradients) = self.loss_and_gradients(values)?;
            least = least.min(loss);
            for ((values, gradient), moves) in values.iter_mut().zip(gradients).zip(&mut moves) {
                let width = moves.len();
                for (free, (step, sign)) in moves.iter_mut().enumerate() {
                    let slope: f32 = gradient[free..].iter().step_by(width).sum();
                    let new = f32::from(slope > 0.0) - f32::from(slope < 0.0);
                    (*step, *sign) = match new * *sign {
                        1.0 => (*step * 1.6, new),
                        -1.0 => (*step * 0.4, 0.0),
                        _ => (*step, new),
                    };
                    values[free..].iter_mut().step_by(width).for_each(|value| *value -= *sign * *step);
                }
            }
        }
        Ok(least)
    }
}
