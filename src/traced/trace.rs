//! A traced step: a guard that records the model, and whose type says what may come next.

use std::fmt;
use std::marker::PhantomData;

use super::tracer_of;
use crate::session::Report;
use crate::session::phase::rule::{
    BeforeBackward, HasGradient, HasGradients, HasUpdateRule, InTraining, ReadyToAccumulate, ReadyToClip,
    ReadyToReduce, ReadyToUpdate, Scalar,
};
use crate::session::phase::{Backwarded, Forwarded, Given, Phase};
use crate::session::unchecked::{Unwrapped, decoys};
use crate::{Dims, Element, GraphBuilder, Result, Shape, Tensor};

/// A traced step in the phase `P`. `O` says whether its session has an optimizer.
///
/// Its tensors borrow the session, not the step, so they can be passed
/// to [`backward`](Self::backward) and read after it. A step that is dropped before `update` is discarded.
#[must_use = "a step that is dropped without `update` is discarded, and the model learns nothing from it"]
pub struct Trace<'s, P: Phase = Forwarded, O = Given>(&'s GraphBuilder, PhantomData<fn() -> (P, O)>);

impl<'s, P: Phase, O> Trace<'s, P, O> {
    pub(super) fn new(graph: &'s GraphBuilder) -> Self {
        Self(graph, PhantomData)
    }

    /// The builder that records the step: for weights, scopes, and model functions that take one.
    pub fn graph(&self) -> &'s GraphBuilder {
        self.0
    }

    /// A tensor with a copy of these values, in row-major order. Its first axis counts samples, as an input's does.
    #[track_caller]
    pub fn data<E: Element, D: Dims>(&self, dims: D, values: &[E]) -> Tensor<'s, D::Shape, E> {
        let tensor = self.0.constant(dims, values);
        if let (Ok(tracer), Some(value)) = (tracer_of(self.0), tensor.erase().value_id()) {
            tracer.borrow_mut().step.data.push(value);
        }
        tensor
    }

    /// Creates the weights and states that have been recorded, so that they can be set, loaded or frozen, and runs nothing.
    ///
    /// A checkpoint identifies the model by the layers of the first trace that ends with this call.
    pub fn declare_weights(self) -> Result<()> {
        self.0.recorded(|trace| {
            let tracer = &mut *tracer_of(self.0)?.borrow_mut();
            tracer.catch_up(trace)?;
            tracer.declared_model.get_or_insert_with(|| (trace.nodes.clone(), tracer.declarations.count()));
            Ok(())
        })
    }

    /// Orders the gradients of `loss` for every weight that it depends on, and returns without waiting for them. Every
    /// change of state that has been recorded is part of this pass, and so is every tensor marked as an `output()`.
    ///
    /// In a session without an optimizer, this completes the step.
    #[track_caller]
    pub fn backward<S: Scalar + Shape, E: HasGradient + Element>(
        self,
        loss: Tensor<'s, S, E>,
    ) -> Result<Trace<'s, Backwarded, O>>
    where
        P: InTraining + BeforeBackward,
    {
        self.0.check_penalties();
        super::values::with_scalar(self.0, loss.erase(), "a loss", |tracer, trace, loss| tracer.backward(trace, loss))?;
        Ok(Trace::new(self.0))
    }

    /// Starts another micro-batch, whose graph may have any shape, and whose `backward` adds to the gradients. They are
    /// weighted as in [`Step::accumulate`](crate::session::Step::accumulate).
    pub fn accumulate(self) -> Result<Trace<'s, Forwarded, O>>
    where
        P: InTraining + ReadyToAccumulate,
        O: HasUpdateRule,
    {
        self.0.recorded(|trace| tracer_of(self.0)?.borrow_mut().accumulate(trace))?;
        self.0.start_over();
        Ok(Trace::new(self.0))
    }

    /// See [`Step::reduce`](crate::session::Step::reduce).
    pub fn reduce(self) -> Result<Self>
    where
        P: InTraining + ReadyToReduce,
        O: HasUpdateRule,
    {
        tracer_of(self.0)?.borrow_mut().reduce().map(|()| self)
    }

    /// See [`Step::clip_norm`](crate::session::Step::clip_norm).
    pub fn clip_norm(self, max_norm: f32) -> Self
    where
        P: InTraining + ReadyToClip,
        O: HasUpdateRule,
    {
        tracer_of(self.0).iter().for_each(|tracer| tracer.borrow_mut().step.clipping.max_norm = max_norm);
        self
    }

    /// See [`Step::clip_value`](crate::session::Step::clip_value).
    pub fn clip_value(self, limit: f32) -> Self
    where
        P: InTraining + ReadyToClip,
        O: HasUpdateRule,
    {
        tracer_of(self.0).iter().for_each(|tracer| tracer.borrow_mut().step.clipping.limit = limit);
        self
    }

    /// Queues the update of the weights that have a gradient, and returns without waiting for it. The others keep their
    /// values and their optimizer's state. If the step fails, nothing changes, and the next read gives the error.
    ///
    /// Ranks that share a batch wait for the update, of the weights that have a gradient on any of them.
    pub fn update(self) -> Result<Report>
    where
        P: InTraining + ReadyToUpdate,
        O: HasUpdateRule,
    {
        tracer_of(self.0)?.borrow_mut().update().map(Report)
    }

    /// A copy of the gradient of a weight, over all micro-batches so far and before any clipping. It is `None` if the
    /// weight is frozen, or if no loss of this step depends on it. Ranks that share a batch must
    /// [`reduce`](Self::reduce) first.
    pub fn gradient(&self, weight: &str) -> Result<Option<Vec<f32>>>
    where
        P: InTraining + HasGradients,
    {
        tracer_of(self.0)?.borrow_mut().gradient(weight)
    }
}

decoys! {
    UncheckedTrace<'s; O> for Trace<'s, P, O> {
        fn backward[Loss](Loss) -> Result<Trace<'s, Backwarded, O>>;
        fn accumulate[]() -> Result<Trace<'s, Forwarded, O>>;
        fn reduce[]() -> Result<Trace<'s, P, O>>;
        fn clip_norm[](f32) -> Trace<'s, P, O>;
        fn clip_value[](f32) -> Trace<'s, P, O>;
        fn update[]() -> Result<Report>;
        fn gradient[](&str) -> Result<Option<Vec<f32>>>;
    }
}

impl<P: Phase, O> fmt::Debug for Trace<'_, P, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("nodes", &self.0.counts().1).finish_non_exhaustive()
    }
}
