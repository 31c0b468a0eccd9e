//! Cross-entropy, a row at a time.
//!
//! A class's *mass* is its smoothed target times its weight. A row's loss is `-Σ mass log_probability`, and the
//! gradient of a logit is `probability Σ mass - mass`. A label's own mass is a single number, handled on its own.

use super::{Classification, CrossEntropy, Seed, Truth};
use crate::simd::math::exp;
use crate::simd::sweep::{Lanes, sums, sweep};
use crate::simd::{Simd, Vector, dispatch};
use crate::softmax::tuned::{log_normaliser, row_cost};
use crate::split::Pieces;
use crate::{Engine, Target};

/// The inputs of one row that is not ignored.
#[derive(Clone, Copy)]
struct Row<'a> {
    logits: &'a [f32],
    weights: Option<&'a [f32]>,
    probabilities: Option<&'a [f32]>,
    /// The label and its mass, without what smoothing spreads.
    label: Option<(usize, f32)>,
    /// `1 - smoothing`
    kept: f32,
    /// `smoothing / classes`
    spread: f32,
}

impl<'a> Row<'a> {
    #[inline(always)]
    fn new(loss: &CrossEntropy, inputs: Classification<'a>, row: usize) -> Self {
        let (range, kept) = (row * loss.classes..(row + 1) * loss.classes, 1.0 - loss.smoothing);
        let (probabilities, label) = match inputs.truth {
            Truth::Probabilities(all) => (Some(&all[range.clone()]), None),
            Truth::Labels(labels) => (None, Some((labels[row] as usize, kept * inputs.weight(labels[row] as usize)))),
        };
        let spread = loss.smoothing / loss.classes as f32;
        Self { logits: &inputs.logits[range], weights: inputs.weights, probabilities, label, kept, spread }
    }

    /// Whether there is mass apart from the label's.
    #[inline(always)]
    fn is_spread(self) -> bool {
        self.probabilities.is_some() || self.spread != 0.0
    }

    #[inline(always)]
    fn mass<S: Simd>(self, simd: S, at: Lanes<S>) -> S::Vector {
        at.load_or(self.probabilities, 0.0).mul_add(simd.splat(self.kept), simd.splat(self.spread))
            * at.load_or(self.weights, 1.0)
    }

    #[inline(always)]
    fn log_probability<S: Simd>(self, simd: S, at: Lanes<S>, [max, log_sum]: [f32; 2]) -> S::Vector {
        at.load(self.logits) - simd.splat(max) - simd.splat(log_sum)
    }

    #[inline(always)]
    fn loss<S: Simd>(self, simd: S, normaliser: [f32; 2]) -> f64 {
        let mut loss = match self.label {
            Some((label, mass)) if mass != 0.0 => {
                f64::from(mass * (normaliser[0] - self.logits[label] + normaliser[1]))
            }
            _ => 0.0,
        };
        if self.is_spread() {
            loss -= sums!(simd, self.logits.len(), |at| {
                let mass = self.mass(simd, at);
                [Vector::select(mass.equal(simd.zero()), mass, mass * self.log_probability(simd, at, normaliser))]
            })[0];
        }
        loss
    }

    /// A row without logits has them in `dlogits`.
    #[inline(always)]
    fn logits_gradient<S: Simd>(self, simd: S, [max, log_sum]: [f32; 2], seed: f32, mut dlogits: Target) {
        let (mut total, classes) = (self.label.map_or(0.0, |(_, mass)| mass), dlogits.values.len());
        if self.is_spread() {
            total += sums!(simd, classes, |at| [self.mass(simd, at)])[0] as f32;
        }
        sweep!(simd, classes, |at| {
            let logits = at.load(if self.logits.is_empty() { dlogits.values } else { self.logits });
            let expected = exp(simd, logits - simd.splat(max) - simd.splat(log_sum)) * simd.splat(total);
            let excess = if self.is_spread() { expected - self.mass(simd, at) } else { expected };
            at.put(&mut dlogits, excess * simd.splat(seed));
        });
        if let Some((label, mass)) = self.label {
            dlogits.values[label] -= mass * seed;
        }
    }

    #[inline(always)]
    fn truth_gradient<S: Simd>(self, simd: S, normaliser: [f32; 2], seed: f32, mut dtruth: Target) {
        sweep!(simd, self.logits.len(), |at| {
            let factor = at.load_or(self.weights, 1.0) * simd.splat(-seed * self.kept);
            at.put(&mut dtruth, factor * self.log_probability(simd, at, normaliser));
        });
    }
}

/// Returns the sum of the rows' losses.
pub fn forward(
    engine: &Engine,
    loss: &CrossEntropy,
    inputs: Classification,
    each: Option<&mut [f32]>,
    stash: &mut [f32],
) -> f64 {
    Pieces::new(engine, loss.rows, row_cost(loss.classes)).sum((each, stash), |rows, (mut each, stash)| {
        dispatch!(engine.isa(), |simd| {
            let mut total = 0.0;
            for (index, normaliser) in stash.as_chunks_mut().0.iter_mut().enumerate() {
                let mut value = 0.0;
                *normaliser = [0.0; 2];
                if !loss.ignores(inputs.truth, rows.start + index) {
                    let row = Row::new(loss, inputs, rows.start + index);
                    *normaliser = log_normaliser(simd, row.logits);
                    value = row.loss(simd, *normaliser);
                }
                if let Some(each) = &mut each {
                    each[index] = value as f32;
                }
                total += value;
            }
            total
        })
    })
}

pub fn in_place(
    engine: &Engine,
    loss: &CrossEntropy,
    logits: &mut [f32],
    (labels, weights): (&[i64], Option<&[f32]>),
    differentiates: bool,
    each: &mut [f32],
) -> f64 {
    Pieces::new(engine, loss.rows, row_cost(loss.classes)).sum((logits, labels, each), |_, (logits, labels, each)| {
        dispatch!(engine.isa(), |simd| {
            let mut total = 0.0;
            for ((logits, labels), each) in logits.chunks_exact_mut(loss.classes).zip(labels.chunks(1)).zip(each) {
                *each = 0.0;
                if loss.ignores(Truth::Labels(labels), 0) {
                    continue;
                }
                let row = Row::new(loss, Classification { logits, truth: Truth::Labels(labels), weights }, 0);
                let normaliser = log_normaliser(simd, logits);
                let value = row.loss(simd, normaliser);
                (*each, total) = (value as f32, total + value);
                if differentiates {
                    let Row { label, kept, spread, .. } = row;
                    let row = Row { logits: &[], weights, probabilities: None, label, kept, spread };
                    row.logits_gradient(simd, normaliser, 1.0, Target::overwrite(logits));
                }
            }
            total
        })
    })
}

pub fn backward(
    engine: &Engine,
    loss: &CrossEntropy,
    inputs: Classification,
    stash: &[f32],
    seed: Seed,
    dlogits: Option<Target>,
    dtruth: Option<Target>,
) {
    let pieces = Pieces::new(engine, loss.rows, row_cost(loss.classes));
    pieces.run((stash, dlogits, dtruth), |rows, (stash, mut dlogits, mut dtruth)| {
        dispatch!(engine.isa(), |simd| {
            for (index, &normaliser) in stash.as_chunks().0.iter().enumerate() {
                let (number, range) = (rows.start + index, index * loss.classes..(index + 1) * loss.classes);
                let dlogits = dlogits.as_mut().map(|dlogits| dlogits.part(range.clone()));
                let dtruth = dtruth.as_mut().map(|dtruth| dtruth.part(range));
                if seed.of(number) == 0.0 || loss.ignores(inputs.truth, number) {
                    [dlogits, dtruth].into_iter().flatten().for_each(|gradient| _ = gradient.into_sum());
                    continue;
                }
                let row = Row::new(loss, inputs, number);
                if let Some(dlogits) = dlogits {
                    row.logits_gradient(simd, normaliser, seed.of(number), dlogits);
                }
                if let Some(dtruth) = dtruth {
                    row.truth_gradient(simd, normaliser, seed.of(number), dtruth);
                }
            }
        })
    });
}
