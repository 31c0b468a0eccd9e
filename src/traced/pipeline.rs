//! Hands the passes of traced steps to the device's queue, and brings their results and errors back.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::worker::{BatchId, Worker};
use crate::device::promise::Promise;
use crate::device::queue::{Ticket, WhenFull};
use crate::engine::{Engine, Figures, Value};
use crate::error::lock;
use crate::manager::Priority;
use crate::weights::Settle;
use crate::{Device, Error, Result};

/// How many jobs may still be queued when a new trace begins. With two, one runs and one is planned while the next is
/// recorded.
const MOST_IN_FLIGHT: usize = 2;

/// A traced session's jobs on the device's queue. It has nothing to do with pipeline parallelism.
pub(super) struct Pipeline {
    device: Device,
    worker: Arc<Mutex<Worker>>,
    in_flight: VecDeque<Queued>,
    /// The job that was submitted last. A reader of the weights waits for it.
    latest: Arc<Mutex<Option<Queued>>>,
    failures: Failures,
}

/// The errors of passes that ran after their call had returned.
#[derive(Default)]
struct PendingErrors {
    /// The errors that no call has returned yet, each with the ticket of its pass.
    errors: Vec<(Ticket, Error)>,
    /// How many errors have been returned to the caller.
    heard: u64,
}

type Failures = Arc<Mutex<PendingErrors>>;

/// A job on the queue: a backward pass, an update, or both.
#[derive(Clone)]
pub(super) struct Queued {
    device: Device,
    ticket: Ticket,
    done: Arc<Done>,
    failures: Failures,
}

/// The result of a queued pass, and the signal that it is there.
#[derive(Default)]
struct Done {
    outcome: OnceLock<Result<Outcome>>,
    signal: Promise<()>,
}

/// The outputs that a backward pass has kept, and the figures of an update.
#[derive(Default)]
pub(super) struct Outcome {
    pub outputs: Vec<Value>,
    pub figures: Option<Figures>,
}

impl Pipeline {
    pub fn new(engine: Engine) -> Self {
        Self {
            device: engine.device().clone(),
            worker: Arc::new(Mutex::new(Worker::new(engine))),
            in_flight: VecDeque::new(),
            latest: Arc::default(),
            failures: Failures::default(),
        }
    }

    /// Queues a job that calls `part` with the engine, as a part of the step that `batch` belongs to.
    pub fn submit(
        &mut self,
        batch: BatchId,
        part: impl FnOnce(&mut Engine) -> Result<Outcome> + Send + 'static,
    ) -> Result<Queued> {
        let (worker, done, failures) = (Arc::clone(&self.worker), Arc::<Done>::default(), Arc::clone(&self.failures));
        let (result, span, heard) = (Arc::clone(&done), tracing::Span::current(), lock(&failures).heard);
        // Nobody else has the ticket, so the job is never cancelled.
        let job = move |ticket, _| {
            let _span = tracing::debug_span!(parent: &span, "traced step").entered();
            let outcome = lock(&worker).attempt(batch, heard, part);
            // Whoever waits for this job may drop the session next, and expect its memory to be free.
            drop(worker);
            if let Err((error, true)) = &outcome {
                lock(&failures).errors.push((ticket, error.clone()));
            }
            _ = result.outcome.set(outcome.map_err(|(error, _)| error));
            result.signal.keep(());
        };
        let ticket = self.device.submit(Priority::Normal as i32, WhenFull::Wait, Box::new(job))?;
        let queued = Queued { device: self.device.clone(), ticket, done, failures: Arc::clone(&self.failures) };
        self.in_flight.push_back(queued.clone());
        *lock(&self.latest) = Some(queued.clone());
        Ok(queued)
    }

    /// A callback for the store of weights to call before they are read. It waits for the queued jobs, and returns
    /// their errors.
    pub fn settle(&self) -> Settle {
        let latest = Arc::downgrade(&self.latest);
        Arc::new(move || {
            let latest = latest.upgrade().and_then(|latest| lock(&latest).clone());
            latest.map_or(Ok(()), |queued| {
                queued.finish();
                report(&queued.failures, None)
            })
        })
    }

    /// Waits until there is room for another pass, and gives the errors of those that it waited for.
    pub fn make_room(&mut self) -> Result<()> {
        let surplus = self.in_flight.len().saturating_sub(MOST_IN_FLIGHT);
        let last = surplus.checked_sub(1).map(|last| self.in_flight[last].ticket);
        self.in_flight.drain(..surplus).for_each(|queued| queued.finish());
        last.map_or(Ok(()), |last| report(&self.failures, Some(last)))
    }

    /// Waits for all queued jobs, and locks the worker. Their errors are left for a later call to return.
    pub fn idle(&mut self) -> MutexGuard<'_, Worker> {
        self.in_flight.back().into_iter().for_each(Queued::finish);
        lock(&self.worker)
    }

    /// Waits for all that is queued, and gives its errors.
    pub fn drain(&mut self) -> Result<()> {
        drop(self.idle());
        report(&self.failures, None)
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        if let Err(error) = self.drain() {
            // A drop cannot return it, and a program that has lost steps must not end as if all were well.
            _ = writeln!(
                std::io::stderr(),
                "error: a traced step failed, and the steps after it were discarded: {error}"
            );
        }
    }
}

impl Queued {
    fn finish(&self) {
        self.device.queue().help(self.ticket);
        self.done.signal.wait();
    }

    pub fn is_done(&self) -> bool {
        self.done.outcome.get().is_some()
    }

    /// Waits for the job, and returns its own result. The errors of earlier jobs are left for a later call to return.
    pub fn outcome(&self) -> Result<&Outcome> {
        self.finish();
        self.done.outcome.wait().as_ref().map_err(Clone::clone)
    }

    /// Waits for the job, and gives its error or those of earlier ones.
    pub fn read(&self) -> Result<&Outcome> {
        self.finish();
        report(&self.failures, Some(self.ticket)).and_then(|()| self.outcome())
    }
}

/// Removes and returns the unreported errors of the jobs up to the ticket `last`, or of all jobs if that is `None`.
fn report(failures: &Failures, last: Option<Ticket>) -> Result<()> {
    let mut failures = lock(failures);
    let count = failures.errors.partition_point(|(ticket, _)| last.is_none_or(|last| *ticket <= last));
    failures.heard += count as u64;
    Error::gather(failures.errors.drain(..count).map(|(_, error)| error))
}
