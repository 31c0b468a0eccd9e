//! A step: a guard that borrows the session, and whose type says what may come next.

use std::fmt;
use std::ops::Deref;

use super::phase::rule::{
    BeforeBackward, FusedBackward, HasGradient, HasGradients, HasInputGradients, HasOptimizer, InTraining,
    PlainBackward, ReadyToAccumulate, ReadyToClip, ReadyToReduce, ReadyToUpdate, SeededBackward, SingleValue,
};
use super::phase::{Backwarded, Differentiated, Forwarded, Phase};
use super::report::Report;
use crate::engine::feed::{Feed, Seeds};
use crate::engine::{Model, Progress};
use crate::error::{bail, ensure};
use crate::graph::keys::Key;
use crate::{Element, Input, Output, Result};

/// A step in the phase `P`. It borrows its session for `'s`, and the data that backward still needs for `'f`.
///
/// Nothing that a training step does lasts until `update`. One that fails, is dropped or is forgotten is discarded,
/// and the session goes on.
#[must_use = "a step that is dropped without `update` is discarded, and the model learns nothing from it"]
pub struct Step<'s, 'f, P: Phase> {
    model: &'s mut Model,
    feed: Feed<'f>,
    _guard: P::Guard<'s>,
}

impl<'s, 'f, P: Phase> Step<'s, 'f, P> {
    pub(crate) fn new(model: &'s mut Model, feed: Feed<'f>) -> Self {
        Self { model, feed, _guard: Default::default() }
    }

    /// Runs `work`, and tells the observer that the step has reached `to`. A step that fails is reported as closed, so
    /// that it causes no warning about a dropped step.
    fn advance<T>(&mut self, to: Progress, work: impl FnOnce(&mut Model, &Feed<'f>) -> Result<T>) -> Result<T> {
        let result = work(self.model, &self.feed);
        self.model.engine.reach(if result.is_ok() { to } else { Progress::Closed });
        result
    }

    /// The values of an output, from the latest forward pass. A training step has every output that its feed allows.
    pub fn get<S, E: Element>(&self, output: Output<S, E>) -> Result<Values<'_, E>> {
        Values::read(self.model, output.0)
    }

    /// The value of an output that has no axes.
    pub fn scalar<S: SingleValue, E: Element>(&self, output: Output<S, E>) -> Result<E> {
        match *self.get(output)? {
            [value] => Ok(value),
            ref values => bail!(Size, "the output has {} values, not one: read it with `get`", values.len()),
        }
    }

    /// The loss of the latest forward pass.
    pub fn loss(&self) -> Result<f32> {
        self.model.loss()
    }

    /// Computes the gradients of the loss. A loss that is NaN or infinite is an error.
    ///
    /// Ranks that share a batch put the work off until the next call, which tells whether the gradients are to be sent.
    /// Its errors then come from that call, and a loss that is not finite is one on all ranks, from `update`.
    pub fn backward(mut self) -> Result<Step<'s, 'static, Backwarded>>
    where
        P: InTraining + BeforeBackward + PlainBackward,
    {
        self.advance(Progress::Backwarded, |model, feed| model.backward(feed))?;
        Ok(Step::new(self.model, Feed::new()))
    }

    /// In a gradient session: computes the gradients of the sum, over the outputs, of output times seed. Each output
    /// that has a gradient needs a seed. This completes the step, so states such as running statistics move on.
    pub fn backward_from(self, seeds: &Seeds<'_>) -> Result<Step<'s, 'static, Differentiated>>
    where
        P: InTraining + BeforeBackward + SeededBackward,
    {
        self.model.backward_from(&self.feed, seeds)?;
        Ok(Step::new(self.model, Feed::new()))
    }

    /// Updates each weight as soon as its gradient is complete, so that the gradients never exist all at once.
    ///
    /// That gives up accumulation, clipping and reading gradients. It also gives up the promise that a failed step
    /// changes nothing: a gradient that is NaN or infinite never reaches its own weight, but the weights of later
    /// layers have been updated by then.
    pub fn backward_and_update(mut self) -> Result<Report>
    where
        P: InTraining + BeforeBackward + FusedBackward,
    {
        self.advance(Progress::Updated, |model, feed| model.engine.backward_and_update(model.passes.current(), feed))
            .map(Report)
    }

    /// Runs forward on another micro-batch, whose `backward` adds to the gradients.
    ///
    /// The step has the loss and the gradients of one large batch, even if the micro-batches' sizes differ or some labels
    /// are ignored. A loss for which that cannot be had, such as a contrastive one, is an error unless the session is to
    /// [`average_losses`](super::SessionBuilder::average_losses).
    pub fn accumulate<'n>(mut self, feed: &Feed<'n>) -> Result<Step<'s, 'n, Forwarded>>
    where
        P: InTraining + HasOptimizer + ReadyToAccumulate,
    {
        self.advance(Progress::Backwarded, |model, _| model.accumulate(feed))?;
        Ok(Step::new(self.model, feed.clone()))
    }

    /// Sums the gradients over the ranks that share the batch, which `update` otherwise does. Only reading a
    /// [`gradient`](Self::gradient) needs this. No micro-batch can follow it.
    pub fn reduce(self) -> Result<Self>
    where
        P: InTraining + HasOptimizer + ReadyToReduce,
    {
        self.model.reduce().map(|()| self)
    }

    /// Has `update` scale the gradients down so that their joint norm is `max_norm` at most.
    pub fn clip_norm(self, max_norm: f32) -> Self
    where
        P: InTraining + HasOptimizer + ReadyToClip,
    {
        self.model.engine.step.clipping.max_norm = max_norm;
        self
    }

    /// Has `update` clamp each element of the gradients to `-limit..=limit`, after any clipping by norm.
    pub fn clip_value(self, limit: f32) -> Self
    where
        P: InTraining + HasOptimizer + ReadyToClip,
    {
        self.model.engine.step.clipping.limit = limit;
        self
    }

    /// Changes the weights, and ends the step. If a gradient is NaN or infinite, or if a weight, a running statistic or an
    /// optimizer's state would become so, nothing changes and that is an error. A step without samples changes nothing.
    pub fn update(mut self) -> Result<Report>
    where
        P: InTraining + HasOptimizer + ReadyToUpdate,
    {
        self.advance(Progress::Updated, |model, _| model.engine.update()).map(Report)
    }

    /// A copy of the gradient of a weight, over all micro-batches so far and before any clipping. Ranks that share a
    /// batch must [`reduce`](Self::reduce) first, and ranks that split the weight must all ask for it.
    pub fn gradient(&self, weight: &str) -> Result<Vec<f32>>
    where
        P: InTraining + HasGradients,
    {
        self.model.engine.reach(Progress::Closed);
        self.model.gradient(weight)
    }

    /// In a gradient session: a copy of the gradient of an input.
    pub fn input_gradient<E: HasGradient>(&self, input: Input<E>) -> Result<Vec<f32>>
    where
        P: InTraining + HasGradients + HasInputGradients,
    {
        let index = input.0.within(self.model.graph(), "input")?;
        let (source, is_fed) =
            (&self.model.graph().sources[index], self.model.passes.current().goal().available[index]);
        ensure!(is_fed, Feed, "the input `{}` was not fed, so it has no gradient", source.name);
        let gradient = self.model.engine.executor.parameters[index].gradient.floats()?;
        Ok(gradient[..self.model.plan().counts[source.value]].to_vec())
    }
}

impl<P: Phase> fmt::Debug for Step<'_, '_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("number", &self.model.engine.counts.steps).finish_non_exhaustive()
    }
}

/// The values of an output, in row-major order: a slice that borrows the session's memory, and its sizes.
#[derive(Clone, Copy, Debug)]
pub struct Values<'a, E> {
    values: &'a [E],
    sizes: &'a [usize],
}

impl<'a, E: Element> Values<'a, E> {
    pub(crate) fn read(model: &'a Model, output: Key) -> Result<Self> {
        let (bytes, sizes) = model.output(output)?;
        Self::new(&model.graph().outputs[output.index].0, bytes, sizes)
    }

    pub(crate) fn new(name: &str, bytes: &'a [u8], sizes: &'a [usize]) -> Result<Self> {
        let Some(values) = E::from_bytes(bytes) else {
            bail!(Kernel, "the output `{name}` holds a byte that is no `bool`: its kernel must write 0 or 1 everywhere")
        };
        Ok(Self { values, sizes })
    }

    /// The size of each axis.
    pub fn sizes(&self) -> &'a [usize] {
        self.sizes
    }
}

impl<E> Deref for Values<'_, E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        self.values
    }
}

impl<'a, E> IntoIterator for Values<'a, E> {
    type Item = &'a E;
    type IntoIter = std::slice::Iter<'a, E>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.iter()
    }
}
