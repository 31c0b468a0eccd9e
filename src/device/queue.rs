//! A device's bounded queue of jobs, which run one at a time.
//!
//! This file and `promise.rs` use nothing of the crate but `super::sync`, so that a test can run them under a scheduler
//! that explores their interleavings.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};

use super::sync::{Condvar, Mutex, MutexGuard, thread};

/// A job's place in the queue: those of a higher priority come first, and then the older ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(Reverse<i32>, pub u64);

/// Why a job is called. One that has been accepted is called exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Run,
    Cancelled,
}

pub type Job = Box<dyn FnOnce(Ticket, Turn) + Send>;

/// Why a job was not accepted. It is dropped without being called.
#[derive(Debug)]
pub enum Refusal {
    Full,
    NoThread(io::Error),
}

/// What `submit` does while the queue is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    Refuse,
    Wait,
}

/// A bounded queue of jobs. Its thread starts with the first job, and ends once the queue has been dropped and is
/// empty.
pub struct Queue(Arc<Shared>);

struct Shared {
    capacity: usize,
    state: Mutex<State>,
    /// Wakes the queue's own thread.
    work: Condvar,
    /// Wakes those who wait for room.
    room: Condvar,
}

#[derive(Default)]
struct State {
    waiting: BTreeMap<Ticket, Job>,
    issued: u64,
    /// The thread that is running a job.
    runner: Option<thread::ThreadId>,
    has_thread: bool,
    is_closed: bool,
    /// How many wait for room.
    blocked: usize,
}

type Locked<'a> = MutexGuard<'a, State>;

impl Queue {
    /// `capacity` is at least 1, and does not count the job that runs.
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Shared { capacity, state: Mutex::default(), work: Condvar::new(), room: Condvar::new() }))
    }

    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    pub fn submit(&self, priority: i32, when_full: WhenFull, job: Job) -> Result<Ticket, Refusal> {
        let mut state = self.0.lock();
        while state.waiting.len() >= self.0.capacity {
            if when_full == WhenFull::Refuse {
                return Err(Refusal::Full);
            } else if state.is_run_by_caller() {
                state = self.0.run_first(state);
            } else {
                state.blocked += 1;
                state = self.0.room.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.blocked -= 1;
            }
        }
        if !state.has_thread {
            let (shared, builder) = (Arc::clone(&self.0), thread::Builder::new().name("slotgrad-queue".to_owned()));
            builder.spawn(move || shared.serve()).map_err(Refusal::NoThread)?;
            state.has_thread = true;
        }
        let ticket = Ticket(Reverse(priority), state.issued);
        state.issued += 1;
        state.waiting.insert(ticket, job);
        let is_idle = state.runner.is_none();
        drop(state);
        if is_idle {
            self.0.work.notify_one();
        }
        Ok(ticket)
    }

    /// Takes a job out unless it has begun, and tells it so. Returns whether it did.
    pub fn cancel(&self, ticket: Ticket) -> bool {
        let job = self.0.take(&mut self.0.lock(), ticket);
        job.map(|job| call(job, ticket, Turn::Cancelled)).is_some()
    }

    /// To be called before waiting for a job. If the device is idle and that job is next, it runs on this thread, which
    /// saves two switches between threads. A caller that is itself inside a job would wait for ever, so it runs all up to
    /// its own.
    pub fn help(&self, ticket: Ticket) {
        let mut state = self.0.lock();
        while state.waiting.contains_key(&ticket) {
            let is_next = state.runner.is_none() && state.waiting.keys().next() == Some(&ticket);
            if !is_next && !state.is_run_by_caller() {
                return;
            }
            state = self.0.run_first(state);
            if state.runner.is_none() && !state.waiting.is_empty() {
                self.0.work.notify_one();
            }
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.work.notify_one();
    }
}

impl State {
    fn is_run_by_caller(&self) -> bool {
        self.runner == Some(thread::current().id())
    }
}

impl Shared {
    fn lock(&self) -> Locked<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let mut state = self.lock();
        while !(state.is_closed && state.waiting.is_empty()) {
            state = match state.runner.is_none() && !state.waiting.is_empty() {
                true => self.run_first(state),
                false => self.work.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }

    fn take(&self, state: &mut State, ticket: Ticket) -> Option<Job> {
        if state.blocked > 0 {
            self.room.notify_all();
        }
        state.waiting.remove(&ticket)
    }

    fn run_first<'a>(&'a self, mut state: Locked<'a>) -> Locked<'a> {
        let first = state.waiting.keys().next().copied();
        let Some((ticket, job)) = first.and_then(|ticket| Some((ticket, self.take(&mut state, ticket)?))) else {
            return state;
        };
        let outer = state.runner.replace(thread::current().id());
        drop(state);
        call(job, ticket, Turn::Run);
        let mut state = self.lock();
        state.runner = outer;
        state
    }
}

/// Calls a job, and ignores a panic. A job delivers its own failures, so a panic that gets this far comes from a
/// callback, and the panic hook has already reported it.
fn call(job: Job, ticket: Ticket, turn: Turn) {
    _ = catch_unwind(AssertUnwindSafe(|| job(ticket, turn)));
}
