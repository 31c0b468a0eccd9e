//! The interface through which the engine sums gradients over ranks that share a batch. `distributed` implements it.
//!
//! Gradients are reduced once for each update, while the last backward goes on. Only the next call tells whether a
//! backward is the last, so the engine puts it off: another micro-batch runs it plainly, and the update hands it to the
//! reducer. Nothing is underway between two calls, so a step that is dropped or forgotten leaves nothing behind.

use std::ops::Range;

use super::executor::{Executor, Given};
use super::feed::Feed;
use super::pass::Pass;
use crate::batching::Tally;
use crate::device::RunContext;
use crate::weights::Table;
use crate::{Device, Result};

pub(crate) trait Reducer: Send {
    /// The host's memory that it needs to send so many `bytes` of gradients and states.
    fn host_bytes(&self, device: &Device, bytes: usize) -> usize;

    /// Runs the `last` backward, and combines the gradients, the states and the tally of all ranks. `place` is a hash
    /// of the step count and the learning rates, which must be the same on all ranks. `trained` lists the trained
    /// parameters of a static model, and is `None` for a traced one.
    fn reduce(
        &mut self,
        executor: &mut Executor,
        last: Option<PendingBackward<'_>>,
        trained: Option<&[usize]>,
        tally: &mut Tally,
        place: usize,
    ) -> Result<()>;

    /// Has the rank that updated each weight give it to the others, if the optimizer is sharded.
    fn share_weights(&mut self, weights: &mut Table) -> Result<()>;
}

/// A backward that has been put off.
pub(crate) struct PendingBackward<'a> {
    pub pass: &'a Pass,
    pub feed: Feed<'a>,
    pub seed: f32,
    pub weights: &'a Table,
    pub context: RunContext,
}

impl PendingBackward<'_> {
    pub fn run(&self, executor: &mut Executor, tasks: Range<usize>) -> Result<()> {
        let seeds = [bytemuck::bytes_of(&self.seed)];
        executor.run(self.pass, tasks, self.weights, Given::new(&self.feed, &seeds), self.context)
    }
}
