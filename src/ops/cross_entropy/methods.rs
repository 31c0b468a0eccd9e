//! The cross-entropy as models call it, with its options.

use super::{CrossEntropy, SoftCrossEntropy};
use crate::ops::Reduction;
use crate::ops::rows::Others;
use crate::ops::support::*;

/// The options of a cross-entropy whose classes lie along `A`. The bare axis gives the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Classes<'g, A: Axis> {
    pub(super) ignored: Option<i64>,
    pub(super) smoothing: f32,
    pub(super) weights: Option<Tensor<'g, (A,)>>,
}

impl<'g, A: Axis> Classes<'g, A> {
    /// Classes along `axis` that all count the same.
    pub fn new(_axis: A) -> Self {
        Self { ignored: None, smoothing: 0.0, weights: None }
    }

    /// Samples with this label have no loss, and do not count toward the mean.
    pub fn ignore(self, label: i64) -> Self {
        Self { ignored: Some(label), ..self }
    }

    /// Spreads this share of each target evenly over the classes.
    pub fn smoothing(self, smoothing: f32) -> Self {
        Self { smoothing, ..self }
    }

    /// A weight of 0 or more for each class. The mean over labels then divides by their total weight.
    pub fn weights(self, weights: Tensor<'g, (A,)>) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// The labels hold integers of any type, which the bound [`Labels`] has checked.
    #[track_caller]
    fn against_labels<R: Shape, E: Float>(
        self,
        logits: Tensor<'g, Rows<A>, E>,
        labels: AnyTensor<'g>,
        reduction: Reduction,
    ) -> Tensor<'g, R> {
        let call = CrossEntropy { ignored: self.ignored, smoothing: self.smoothing, reduction }.call(logits.graph());
        call.logits(logits).labels(Tensor::<Others, i64>::assume(labels)).maybe_class_weights(self.weights).finish().0
    }

    #[track_caller]
    fn against_probabilities<R: Shape, E: Float>(
        self,
        [mut logits, target]: [Tensor<'g, Rows<A>, E>; 2],
        reduction: Reduction,
    ) -> Tensor<'g, R> {
        if self.ignored.is_some() {
            logits =
                logits.fail(ErrorKind::Setting, "probabilities have no label to ignore: leave `ignore` out".into());
        }
        let call = SoftCrossEntropy { smoothing: self.smoothing, reduction }.call(logits.graph());
        call.logits(logits).probabilities(target).maybe_class_weights(self.weights).finish().0
    }
}

impl<A: Axis> From<A> for Classes<'_, A> {
    fn from(axis: A) -> Self {
        Self::new(axis)
    }
}

/// The shape `Expected` itself, if `I` is an integer type. As one bound, it gives one message for a tensor that is no
/// labels at all.
#[diagnostic::on_unimplemented(
    message = "the labels must be integers with the axes `{Expected}`, but are `{I}` with `{Self}`",
    label = "not one class index for each sample",
    note = "declare labels with `g.index_input(..)`; for probabilities or one-hot rows, use `soft_cross_entropy`"
)]
pub trait Labels<Expected, I>: Shape {}

#[diagnostic::do_not_recommend]
impl<S: Shape, I: Integer> Labels<S, I> for S {}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The mean cross-entropy of these logits against a label for each sample. `classes` is their axis, or [`Classes`].
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Class);
    /// # let g = GraphBuilder::new();
    /// let logits = g.constant((Batch.of(1), Class.of(2)), &[3.0, 3.0]);
    /// let loss = logits.cross_entropy(Class, g.constant((Batch.of(1),), &[1])).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert!((session.predict(&Feed::new(), loss)?[0] - 2f32.ln()).abs() < 1e-6);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn cross_entropy<A: Axis, T, I: Element, Place>(
        self,
        classes: impl Into<Classes<'g, A>>,
        labels: Tensor<'g, T, I>,
    ) -> Tensor<'g, ()>
    where
        S: Has<A, Place> + Unambiguous<A>,
        T: Labels<S::Without, I>,
        E: Float,
    {
        classes.into().against_labels(self.rows_along(), labels.into(), Reduction::Mean)
    }

    /// The [`cross_entropy`](Self::cross_entropy) of each sample, to be weighted or summed.
    #[track_caller]
    pub fn cross_entropy_each<A: Axis, T, I: Element, Place>(
        self,
        classes: impl Into<Classes<'g, A>>,
        labels: Tensor<'g, T, I>,
    ) -> Tensor<'g, S::Without>
    where
        S: Has<A, Place> + Unambiguous<A>,
        T: Labels<S::Without, I>,
        E: Float,
    {
        classes.into().against_labels(self.rows_along(), labels.into(), Reduction::None)
    }

    /// The mean cross-entropy of these logits against a probability for each sample and class.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Class);
    /// # let g = GraphBuilder::new();
    /// let (logits, target) = (g.constant((Class.of(2),), &[3f32, 3.]), g.constant((Class.of(2),), &[0.2f32, 0.8]));
    /// let loss = logits.soft_cross_entropy(Class, target).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert!((session.predict(&Feed::new(), loss)?[0] - 2f32.ln()).abs() < 1e-6);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn soft_cross_entropy<A: Axis, T: SameAxes<S>, F: SameElement<E>, Place>(
        self,
        classes: impl Into<Classes<'g, A>>,
        probabilities: Tensor<'g, T, F>,
    ) -> Tensor<'g, ()>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        classes
            .into()
            .against_probabilities([self.rows_along(), probabilities.same::<S, E>().rows_along()], Reduction::Mean)
    }

    /// The [`soft_cross_entropy`](Self::soft_cross_entropy) of each sample, to be weighted or summed.
    #[track_caller]
    pub fn soft_cross_entropy_each<A: Axis, T: SameAxes<S>, F: SameElement<E>, Place>(
        self,
        classes: impl Into<Classes<'g, A>>,
        probabilities: Tensor<'g, T, F>,
    ) -> Tensor<'g, S::Without>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        classes
            .into()
            .against_probabilities([self.rows_along(), probabilities.same::<S, E>().rows_along()], Reduction::None)
    }
}
