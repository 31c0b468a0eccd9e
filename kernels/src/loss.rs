//! Losses and their gradients.
//!
//! A loss has one element per item with [`Reduction::None`], and otherwise one in all. So has its gradient. An item
//! whose loss has the gradient 0 has been masked out, and gets gradients of 0 even if it is NaN.

mod cross_entropy;
mod pointwise;

use crate::lengths::assert_lengths;
use crate::{Engine, IndexError, Target};

/// How the losses of the items are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    /// Each is kept.
    None,
    /// They are summed.
    Sum,
    /// Their sum is divided by the loss's denominator. If that is 0, the loss and its gradients are 0.
    Mean,
}

impl Reduction {
    /// The length of the loss of `items` items.
    pub fn loss_len(self, items: usize) -> usize {
        if self == Self::None { items } else { 1 }
    }

    /// The factor by which each item's loss enters the result.
    pub fn factor(self, denominator: f64) -> f64 {
        match self {
            Self::Mean if denominator == 0.0 => 0.0,
            Self::Mean => 1.0 / denominator,
            Self::None | Self::Sum => 1.0,
        }
    }

    /// Runs a kernel that writes the items' losses if it is given room, and returns their sum.
    fn reduce(self, denominator: f64, loss: &mut [f32], kernel: impl FnOnce(Option<&mut [f32]>) -> f64) {
        if self == Self::None {
            kernel(Some(loss));
        } else {
            loss[0] = (kernel(None) * self.factor(denominator)) as f32;
        }
    }

    fn seed(self, denominator: f64, dloss: &[f32]) -> Seed<'_> {
        match self {
            Self::None => Seed::Each(dloss),
            _ => Seed::All((f64::from(dloss[0]) * self.factor(denominator)) as f32),
        }
    }
}

/// The gradient of the items' losses.
#[derive(Clone, Copy)]
pub(crate) enum Seed<'a> {
    Each(&'a [f32]),
    All(f32),
}

impl Seed<'_> {
    #[inline]
    pub(crate) fn of(self, item: usize) -> f32 {
        match self {
            Self::Each(seeds) => seeds[item],
            Self::All(seed) => seed,
        }
    }
}

/// The right answers of a classification.
#[derive(Clone, Copy, Debug)]
pub enum Truth<'a> {
    /// A class for each row. The mean's denominator is the total weight of the labels that are not ignored.
    Labels(&'a [i64]),
    /// A probability for each row and class. The mean's denominator is the number of rows.
    Probabilities(&'a [f32]),
}

/// What a cross-entropy is computed from.
#[derive(Clone, Copy, Debug)]
pub struct Classification<'a> {
    /// The scores, `(rows, classes)`.
    pub logits: &'a [f32],
    /// The right answers.
    pub truth: Truth<'a>,
    /// A weight for each class, or 1 for all.
    pub weights: Option<&'a [f32]>,
}

impl Classification<'_> {
    #[inline]
    pub(crate) fn weight(&self, class: usize) -> f32 {
        self.weights.map_or(1.0, |weights| weights[class])
    }
}

/// The cross-entropy of each row: `-Σ weight target log_softmax(logits)`, with
/// `target = (1 - smoothing) truth + smoothing / classes`.
///
/// A class whose target is 0 adds nothing, even if its logit is minus infinity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CrossEntropy {
    /// The number of samples.
    pub rows: usize,
    /// The number of logits of a sample.
    pub classes: usize,
    /// A label whose rows have no loss and no gradient.
    pub ignored: Option<i64>,
    /// The share of the target that is spread evenly over the classes.
    pub smoothing: f32,
    /// How the rows' losses are combined.
    pub reduction: Reduction,
}

impl CrossEntropy {
    /// The length of the stash: for each row its largest logit `m`, and `log Σ exp(logit - m)`.
    ///
    /// Their sum would lose the second to rounding when the logits are large.
    pub fn stash_len(&self) -> usize {
        2 * self.rows
    }

    /// Writes the loss, and returns the mean's denominator whatever the reduction.
    pub fn forward(
        &self,
        engine: &Engine,
        inputs: Classification,
        loss: &mut [f32],
        stash: &mut [f32],
    ) -> Result<f32, IndexError> {
        assert_lengths!(self.reduction.loss_len(self.rows) => loss);
        assert_lengths!(self.stash_len() => stash);
        let denominator = self.denominator(inputs)?;
        self.reduction.reduce(denominator, loss, |each| cross_entropy::forward(engine, self, inputs, each, stash));
        Ok(denominator as f32)
    }

    /// The gradients of the logits and of a truth that is [`Truth::Probabilities`].
    pub fn backward(
        &self,
        engine: &Engine,
        inputs: Classification,
        stash: &[f32],
        dloss: &[f32],
        dlogits: Option<Target>,
        dtruth: Option<Target>,
    ) -> Result<(), IndexError> {
        assert_lengths!(self.reduction.loss_len(self.rows) => dloss);
        assert_lengths!(self.stash_len() => stash);
        assert_lengths!(self.rows * self.classes => dlogits, dtruth);
        assert!(dtruth.is_none() || matches!(inputs.truth, Truth::Probabilities(_)), "labels have no gradient");
        let seed = self.reduction.seed(self.denominator(inputs)?, dloss);
        cross_entropy::backward(engine, self, inputs, stash, seed, dlogits, dtruth);
        Ok(())
    }

    /// Checks the inputs, and returns the mean's denominator.
    fn denominator(&self, inputs: Classification) -> Result<f64, IndexError> {
        assert_lengths!(self.rows * self.classes => inputs.logits);
        assert_lengths!(self.classes => inputs.weights);
        match inputs.truth {
            Truth::Probabilities(probabilities) => {
                assert_lengths!(self.rows * self.classes => probabilities);
                Ok(self.rows as f64)
            }
            Truth::Labels(labels) => self.total_weight(labels, inputs.weights),
        }
    }

    /// Checks the labels, and returns the mean's denominator.
    pub fn total_weight(&self, labels: &[i64], weights: Option<&[f32]>) -> Result<f64, IndexError> {
        assert_lengths!(self.rows => labels);
        IndexError::check(labels, self.classes, self.ignored)?;
        let counted = labels.iter().filter(|&&label| Some(label) != self.ignored);
        Ok(counted.fold(0.0, |sum, &label| sum + weights.map_or(1.0, |weights| f64::from(weights[label as usize]))))
    }

    /// Writes the loss of `each` row, and returns their sum, whatever the reduction. If it `differentiates`, the logits of each
    /// row that is not ignored become the gradient of its loss. Panics on labels that [`Self::total_weight`] refuses.
    pub fn in_place(
        &self,
        engine: &Engine,
        logits: &mut [f32],
        (labels, weights): (&[i64], Option<&[f32]>),
        differentiates: bool,
        each: &mut [f32],
    ) -> f64 {
        assert_lengths!(self.rows * self.classes => logits);
        assert_lengths!(self.rows => labels, each);
        assert_lengths!(self.classes => weights);
        cross_entropy::in_place(engine, self, logits, (labels, weights), differentiates, each)
    }

    #[inline]
    pub(crate) fn ignores(&self, truth: Truth, row: usize) -> bool {
        matches!(truth, Truth::Labels(labels) if Some(labels[row]) == self.ignored)
    }
}

/// The loss of one prediction `x` against its target `t`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pointwise {
    /// `(x - t)²`
    Squared,
    /// `|x - t|`
    Absolute,
    /// `(x - t)² / 2` near the target, continued by straight lines.
    Huber {
        /// The distance at which the parabola ends.
        delta: f32,
    },
    /// [`BinaryCrossEntropy`](Self::BinaryCrossEntropy) of `sigmoid(x)`, without its clamping.
    BinaryCrossEntropyWithLogits,
    /// `-t log(x) - (1 - t) log(1 - x)`, each logarithm being at least -100. `x` is clamped to `0..=1`.
    BinaryCrossEntropy,
    /// `t (log(t) - x)`, where `x` is a log-probability. Where `t` is 0 or less, the loss and its gradient
    /// by `t` are 0.
    KlDivergence,
}

/// The floor of the logarithms of [`Pointwise::BinaryCrossEntropy`].
pub const LEAST_LOG: f32 = -100.0;
/// The floor of `x (1 - x)`, by which its gradient divides.
pub const LEAST_VARIANCE: f32 = 1e-12;

/// A loss that compares two tensors element by element. The mean's denominator is their length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PointwiseLoss {
    /// The loss of one element.
    pub function: Pointwise,
    /// How the elements' losses are combined.
    pub reduction: Reduction,
}

impl PointwiseLoss {
    /// Writes the loss, and returns the mean's denominator whatever the reduction.
    pub fn forward(&self, engine: &Engine, x: &[f32], truth: &[f32], loss: &mut [f32]) -> f32 {
        assert_lengths!(x.len() => truth);
        assert_lengths!(self.reduction.loss_len(x.len()) => loss);
        self.reduction.reduce(x.len() as f64, loss, |each| pointwise::forward(engine, self.function, x, truth, each));
        x.len() as f32
    }

    /// The gradients of both arguments.
    pub fn backward(
        &self,
        engine: &Engine,
        x: &[f32],
        truth: &[f32],
        dloss: &[f32],
        dx: Option<Target>,
        dtruth: Option<Target>,
    ) {
        assert_lengths!(x.len() => truth, dx, dtruth);
        assert_lengths!(self.reduction.loss_len(x.len()) => dloss);
        let seed = self.reduction.seed(x.len() as f64, dloss);
        pointwise::backward(engine, self.function, x, truth, seed, dx, dtruth)
    }
}
