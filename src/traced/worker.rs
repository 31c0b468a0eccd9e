//! The third stage of a traced step: runs the queued jobs on the engine, and skips those that follow a failure.

use crate::engine::feed::Feed;
use crate::engine::{Engine, Pass, RandomKey, Value};
use crate::graph::Literal;
use crate::task::Mode;
use crate::{Error, Result};

/// The micro-batch or the evaluation that a job belongs to.
#[derive(Clone, Copy)]
pub(super) struct BatchId {
    /// Counts the session's traces from 1, the dropped ones included.
    pub trace: u64,
    /// The number of the micro-batch, or else that of the evaluation.
    pub number: u64,
    pub mode: Mode,
}

pub(super) struct Worker {
    pub engine: Engine,
    /// The trace whose step is open in the engine, and its error if it has failed.
    trace: u64,
    failure: Option<Error>,
    /// How many steps have failed, and the error of the latest.
    failures: u64,
    latest_failure: Option<Error>,
    /// The latest trace whose step has been completed.
    pub completed: u64,
}

impl Worker {
    pub fn new(engine: Engine) -> Self {
        Self { engine, trace: 0, failure: None, failures: 0, latest_failure: None, completed: 0 }
    }

    /// Brings the engine to this `batch`, and gives the key of its random numbers. An earlier step that is still open is
    /// discarded.
    pub fn turn_to(&mut self, batch: BatchId) -> Result<RandomKey> {
        let (engine, is_training) = (&mut self.engine, batch.mode == Mode::Training);
        if self.trace != batch.trace {
            (self.trace, self.failure) = (batch.trace, None);
            engine.begin()?;
            engine.counts.is_unfinished = is_training;
        }
        if !is_training {
            return Ok(RandomKey::Evaluation(batch.number));
        }
        if engine.step.batch < batch.number && self.failure.is_none() {
            engine.next_batch()?;
            // The reads of a micro-batch start from the states before it, even after its own pass has changed them.
            engine.executor.parameters.back_up(&engine.executor.settings.devices)?;
        }
        Ok(RandomKey::Training { batch: batch.number, discards: engine.counts.discards })
    }

    /// Runs one `part` of a step. `heard` is the number of failures that had been returned to the caller when it queued
    /// this part. An error comes with `true` if it is new, and with `false` if it only repeats an earlier one.
    ///
    /// A part does not run after a failure that the caller had not heard of, since a loop that stops at its first error
    /// would never have queued it.
    pub fn attempt<T>(
        &mut self,
        batch: BatchId,
        heard: u64,
        part: impl FnOnce(&mut Engine) -> Result<T>,
    ) -> Result<T, (Error, bool)> {
        if let Some(failure) = self.failure.as_ref().filter(|_| self.trace == batch.trace) {
            return Err((failure.clone(), false));
        }
        if let Some(earlier) = self.latest_failure.clone().filter(|_| heard < self.failures) {
            let failure = earlier.within("this step was discarded, since an earlier one had failed");
            (self.trace, self.failure) = (batch.trace, Some(failure.clone()));
            return Err((self.engine.begin().err().unwrap_or(failure), false));
        }
        let steps = self.engine.counts.steps;
        let outcome = Error::catching(|| self.turn_to(batch).and_then(|_| part(&mut self.engine)));
        if self.engine.counts.steps > steps {
            self.completed = batch.trace;
        }
        outcome.map_err(|error| {
            (self.failures, self.latest_failure) = (self.failures + 1, Some(error.clone()));
            (self.failure.insert(error).clone(), true)
        })
    }
}

/// Runs forward and backward on a micro-batch, and gives the first `kept` outputs. Without an optimizer, that completes
/// the step.
pub(super) fn run_batch(engine: &mut Engine, pass: &Pass, kept: usize) -> Result<Vec<Value>> {
    let feed = &Feed::new();
    engine.load(pass).and_then(|()| engine.forward(pass, feed))?;
    match engine.optimizers {
        Some(_) => engine.backward(pass, feed)?,
        None => engine.backward_from(pass, feed, &[bytemuck::bytes_of(&1f32)])?,
    }
    engine.executor.results(pass, |results| {
        let outputs = results.plan.outputs[..kept].iter();
        outputs.map(|output| Ok(Value::Host(Literal::new(results.arenas.read(output.region)?)))).collect()
    })
}
