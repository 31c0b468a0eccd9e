//! Changes a part of the batch, and sees where other parts of the model's values change with it.
//!
//! It runs in evaluation mode, where a batch norm keeps samples apart and dropout draws nothing.

use std::sync::Arc;

use super::anatomy::ModelParts;
use super::batch::Batch;
use super::first_step::FirstStep;
use super::root_mean_square;
use super::subject::Subject;
use crate::graph::keys::Key;
use crate::graph::{GraphData, Node, ValueId};
use crate::session::phase::Inference;
use crate::{Graph, Result, Session};

/// A change below this share of a tensor's size may be rounding, as in a kernel that sums in no fixed order.
const ROUNDING: f64 = 1e-4;

/// Runs the model on changed batches, and compares some of its values.
pub(super) struct Influence<'s> {
    subject: &'s Subject,
    /// A session whose outputs are the values in `taps`.
    session: Session<Inference>,
    taps: Vec<ValueId>,
    /// The elements of those values for the subject's unchanged batch.
    plain: Vec<Vec<f32>>,
}

/// What a change of the batch has done to a value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    /// The value is unchanged at the positions that the change of the batch has spared.
    Contained,
    /// The value has changed at a position that was spared.
    Leaked,
    /// The value has changed, but lacks the axis, so there is no telling at which positions.
    Untracked,
}

impl<'s> Influence<'s> {
    pub fn new(subject: &'s Subject, anatomy: &ModelParts<'_>, first: &FirstStep) -> Result<Self> {
        let graph = subject.data();
        let is_tapped = |&value: &ValueId| first.values[value].is_some() && graph.producer(value).is_some();
        let is_float = |&value: &ValueId| anatomy.tensor(value).element().is_float();
        let taps = Vec::from_iter((0..graph.values.len()).filter(is_tapped).filter(is_float));
        let outputs = taps.iter().map(|&value| (value.to_string(), value)).collect();
        let tapped = Graph(Arc::new(GraphData { outputs, ..graph.clone() }));
        let session = Session::trial(subject.options(tapped, &subject.weights, false))?;
        let mut influence = Self { subject, session, taps, plain: Vec::new() };
        influence.plain = influence.run(&subject.batch)?;
        Ok(influence)
    }

    fn run(&mut self, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        // Each run starts from the same states, and draws the same numbers.
        self.session.reset_state();
        let (model, graph) = (&mut self.session.built.model, self.subject.data());
        model.engine.counts = Default::default();
        let keys = (0..self.taps.len()).map(|index| Key { graph: graph.id, index });
        model.evaluate(&batch.feed(&self.subject.graph), keys.clone(), None)?;
        let read = |(key, &value): (Key, &ValueId)| {
            let element = graph.values[value].largest.element();
            Ok(model.output(key)?.0.chunks_exact(element.bytes()).map(|each| element.read_as_f32(each)).collect())
        };
        keys.zip(&self.taps).map(read).collect()
    }

    /// The effect on each value of feeding `changed`, in which some positions along an axis are spared. `axes` has that axis
    /// for each value. It is `None` if that batch is the same as the subject's, or if the model refuses it.
    pub fn effects(
        &mut self,
        changed: &Batch,
        axes: &[Option<usize>],
        is_spared: impl Fn(usize) -> bool,
    ) -> Option<Vec<Effect>> {
        let graph = self.subject.data();
        let moved = self.run(Some(changed).filter(|changed| !changed.is_same_as(&self.subject.batch))?).ok()?;
        let mut effects = vec![Effect::Contained; graph.values.len()];
        for ((&value, plain), moved) in self.taps.iter().zip(&self.plain).zip(moved) {
            let (sizes, margin) =
                (graph.values[value].largest.sizes(), ROUNDING * root_mean_square(plain.iter().copied()));
            let mut changes = (0..plain.len()).filter(|&at| f64::from((plain[at] - moved[at]).abs()) > margin);
            match axes[value] {
                Some(axis) => {
                    let stride: usize = sizes[axis + 1..].iter().product();
                    if changes.any(|at| is_spared(at / stride % sizes[axis])) {
                        effects[value] = Effect::Leaked;
                    }
                }
                None if changes.next().is_some() => effects[value] = Effect::Untracked,
                None => {}
            }
        }
        Some(effects)
    }
}

/// The node at which the leak starts that has reached `value`.
pub(super) fn culprit<'g>(graph: &'g GraphData, effects: &[Effect], mut value: ValueId) -> &'g Node {
    loop {
        let node = graph.producer(value).expect("only the result of a node can leak");
        // Look for an earlier leak, also behind values without the axis. If there is none, a node that has reduced the
        // axis away is to blame, rather than the one that spreads the result again.
        let (mut pending, mut seen, mut reducing, mut earlier) = (vec![node], Vec::new(), None, None);
        while let Some(reader) = pending.pop().filter(|_| earlier.is_none()) {
            earlier = reader.reads().find(|&read| effects[read] == Effect::Leaked);
            let untracked = Vec::from_iter(reader.reads().filter(|&read| effects[read] == Effect::Untracked));
            if untracked.is_empty() && !reader.operator.0.is_view() {
                reducing = reducing.or(Some(reader));
            }
            for producer in untracked.into_iter().filter_map(|read| graph.producer(read)) {
                if !seen.contains(&producer.id) {
                    seen.push(producer.id);
                    pending.push(producer);
                }
            }
        }
        match earlier {
            Some(earlier) => value = earlier,
            None => return reducing.unwrap_or(node),
        }
    }
}
