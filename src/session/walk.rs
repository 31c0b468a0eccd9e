//! A training step that is taken one layer at a time, as guards whose types say what may come next.

use std::fmt;
use std::marker::PhantomData;

use super::phase::rule::{BeforeBackward, HasGradients, ReadyToUpdate};
use super::phase::{Backwarded, Forwarded, Phase, Training};
use super::{Feed, Report, Session};
use crate::inspect::{Cursor, Layer};
use crate::{Array, Result};

/// A training step in the phase `P` that runs one layer at a time, and keeps every value and gradient to be read in
/// between. Like any step, it is discarded if it is dropped before `update`. See [`Session::walk`].
#[must_use = "a step that is dropped without `update` is discarded, and the model learns nothing from it"]
pub struct Walk<'s, 'f, P: Phase>(pub(crate) Cursor<'s, 'f>, PhantomData<P>);

/// The update of a [`Walk`], one layer at a time. The gradients have been checked, so it is bound to be made: dropping
/// it updates the remaining layers. Until then, other sessions on the same weights see some updated and some not.
pub struct UpdateWalk<'s, 'f> {
    cursor: Cursor<'s, 'f>,
    has_ended: bool,
}

impl Session<Training> {
    /// Starts a step that runs one layer at a time. It prepares every layer's kernel, since the memory plan follows from
    /// all of them, and runs none yet.
    ///
    /// Nothing is fused, reused or left out, so the step needs more memory than an ordinary one, until the next.
    pub fn walk<'s, 'f>(&'s mut self, feed: &Feed<'f>) -> Result<Walk<'s, 'f, Forwarded>> {
        Ok(Walk(Cursor::new(&mut self.built.model, feed)?, PhantomData))
    }
}

impl<'s, 'f, P: Phase> Walk<'s, 'f, P> {
    /// Runs the next layer of this phase. `None` if all have run. A view, such as a reshape, may have nothing to run.
    pub fn next_layer(&mut self) -> Result<Option<Layer>> {
        self.0.next_layer(P::HAS_GRADIENTS)
    }

    /// Runs the forward of the [`Layer`] with this name, or after [`backward`](Self::backward) its backward. The name of a scope
    /// with one layer will do. Layers may run in any order in which each has what it needs; otherwise the error names the layer
    /// that must run first, and the step can go on.
    pub fn run_layer(&mut self, name: &str) -> Result<Layer> {
        self.0.run_layer(name, P::HAS_GRADIENTS)
    }

    /// A value that has been computed, as `f32`. `name` is that of an input, a weight, an output or a [`Layer`]; or a
    /// layer's followed by a slot, as in `rnn/lstm.hidden`; or a scope, for the last value in it.
    pub fn value(&self, name: &str) -> Result<Array> {
        self.0.read(name, false)
    }

    /// The gradient of a [`value`](Self::value), once every layer that uses the value has had its backward.
    pub fn gradient(&self, name: &str) -> Result<Array>
    where
        P: HasGradients,
    {
        self.0.read(name, true)
    }

    /// Runs what is left of forward, and turns to backward. A loss that is NaN or infinite is an error.
    pub fn backward(mut self) -> Result<Walk<'s, 'f, Backwarded>>
    where
        P: BeforeBackward,
    {
        self.0.start_backward().map(|()| Walk(self.0, PhantomData))
    }

    /// Runs what is left of backward, checks the gradients, and turns to the update.
    pub fn update(mut self) -> Result<UpdateWalk<'s, 'f>>
    where
        P: ReadyToUpdate,
    {
        self.0.start_update().map(|()| UpdateWalk { cursor: self.0, has_ended: false })
    }
}

impl UpdateWalk<'_, '_> {
    /// Updates the weights of the next layer. `None` if all have been.
    pub fn next_layer(&mut self) -> Result<Option<Layer>> {
        self.cursor.update_next_layer()
    }

    /// Updates the weights of the layer with this name. Layers may be updated in any order.
    pub fn run_layer(&mut self, name: &str) -> Result<Layer> {
        self.cursor.update_layer(name)
    }

    /// See [`Walk::value`]. A weight has its new values once its layer has been updated.
    pub fn value(&self, name: &str) -> Result<Array> {
        self.cursor.read(name, false)
    }

    /// See [`Walk::gradient`].
    pub fn gradient(&self, name: &str) -> Result<Array> {
        self.cursor.read(name, true)
    }

    /// Updates the remaining layers, and ends the step.
    pub fn finish(mut self) -> Result<Report> {
        self.has_ended = true;
        self.cursor.finish_update().map(Report)
    }
}

impl Drop for UpdateWalk<'_, '_> {
    fn drop(&mut self) {
        if !self.has_ended {
            _ = self.cursor.finish_update();
        }
    }
}

impl<P: Phase> fmt::Debug for Walk<'_, '_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Walk").field("task", &self.0.task).finish_non_exhaustive()
    }
}

impl fmt::Debug for UpdateWalk<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UpdateWalk").field("task", &self.cursor.update_task).finish_non_exhaustive()
    }
}
