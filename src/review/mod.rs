//! Looks for likely mistakes in a training session, and warns of them. `docs/warnings.md` lists what is found.
//!
//! The checks come in three groups, by what they need. Those in `graph` need only the graph. Those in `first_step` also
//! need the first batch and the weights. Those in `run` follow the steps. None knows an operator by its name: they read
//! [`Facts`](facts::Facts), which come from signatures, rules and definitions.

mod facts;
mod first_step;
mod graph;
mod layers;
mod log;
mod probe;
mod run;

use std::panic::Location;
use std::sync::Mutex;

pub(crate) use log::Policy;
pub(crate) use probe::Probe;
pub(crate) use run::{Batch, Roles};

use self::facts::Facts;
use self::log::Log;
use self::run::{Evaluations, Rates, SortedLabels, Steps, Trend};
use crate::Result;
use crate::engine::{Clipping, Figures, Observer, Optimizers, Progress};
use crate::error::{Origin, lock};
use crate::graph::{GraphData, Source, ValueId};
use crate::lint::Warning;

/// The checks of one session. A traced session calls them from two threads.
pub(crate) struct Review(Mutex<Checks>);

struct Checks {
    log: Log,
    has_seen_first_step: bool,
    steps: Steps,
    rates: Rates,
    trend: Trend,
    labels: SortedLabels,
    evaluations: Evaluations,
}

/// What the checks are told about a training session: its graph, its loss, and how its sources are used.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub graph: &'a GraphData,
    pub loss: ValueId,
    /// Whether a source holds the data of a batch: an input, or in a trace what `data` has given.
    pub is_data: &'a dyn Fn(&Source) -> bool,
    pub is_frozen: &'a dyn Fn(&str) -> bool,
    /// The axes that the user has said count samples.
    pub sample_axes: &'a [&'static str],
    /// Whether the graph is a trace. A trace may go on after its loss, and need not mark what it reads as an output.
    pub is_trace: bool,
    /// The scalars that a trace has read, and their values.
    pub read_scalars: &'a [(ValueId, f32)],
}

impl Review {
    /// Only a session that `prints` writes its warnings to standard error.
    pub fn new(policy: &Policy, prints: bool) -> Result<Self> {
        Ok(Self(Mutex::new(Checks {
            log: Log::new(policy, prints)?,
            has_seen_first_step: false,
            steps: Steps::default(),
            rates: Rates::new(policy),
            trend: Trend::default(),
            labels: SortedLabels::default(),
            evaluations: Evaluations::default(),
        })))
    }

    /// Runs some checks, and fails if they have found something that is denied.
    fn check(&self, check: impl FnOnce(&mut Checks)) -> Result<()> {
        let checks = &mut *lock(&self.0);
        check(checks);
        checks.log.verdict()
    }

    pub fn check_graph(&self, subject: Subject<'_>) -> Result<()> {
        self.check(|checks| graph::check(&Facts::of(subject), &mut checks.log))
    }

    pub fn awaits_first_step(&self) -> bool {
        !lock(&self.0).has_seen_first_step
    }

    pub fn check_first_step(&self, subject: Subject<'_>, probe: &Probe<'_>) -> Result<()> {
        self.check(|checks| {
            let facts = Facts::of(subject);
            checks.has_seen_first_step = true;
            checks.steps.prepare(&facts);
            checks.trend.prepare(&facts);
            checks.labels.prepare();
            checks.evaluations.prepare(subject.graph);
            first_step::check(&facts, probe, &mut checks.log);
        })
    }

    /// A training step is about to be started by the call at `line`.
    pub fn begin_step(&self, line: &'static Location<'static>) -> Result<()> {
        self.check(|checks| checks.steps.begin(line, &mut checks.log))
    }

    /// Looks at the batch of a training step. `batch` is called only while some check still wants to see batches.
    pub fn train_on<'a>(&self, batch: impl FnOnce() -> Batch<'a>) -> Result<()> {
        self.check(|Checks { log, labels, evaluations, .. }| {
            if labels.is_watching() || evaluations.wants_training() {
                let batch = batch();
                labels.add(&batch, log);
                evaluations.train_on(&batch, log);
            }
        })
    }

    /// Looks at the batch of an evaluation. `batch` is called only while some check still wants to see batches.
    pub fn evaluate_on<'a>(&self, batch: impl FnOnce() -> Batch<'a>) -> Result<()> {
        self.check(|Checks { log, steps, evaluations, .. }| {
            steps.settle(log);
            if evaluations.wants_evaluation() {
                evaluations.evaluate_on(&batch(), log);
            }
        })
    }

    /// Runs a trainer's validation, whose evaluations are meant to be of samples that training has not seen.
    pub fn validating<T>(&self, validation: impl FnOnce() -> Result<T>) -> Result<T> {
        lock(&self.0).evaluations.begin_validation();
        let scores = validation();
        let verdict = self.check(|checks| checks.evaluations.end_validation(&mut checks.log));
        scores.and_then(|scores| verdict.map(|()| scores))
    }

    /// All warnings so far. It must not be called while a step is open, since that step would count as abandoned.
    pub fn warnings(&self) -> Vec<Warning> {
        let Checks { log, steps, .. } = &mut *lock(&self.0);
        steps.settle(log);
        log.warnings().to_vec()
    }
}

impl Observer for Review {
    fn reach(&self, progress: Progress) {
        lock(&self.0).steps.reach(progress);
    }

    fn before_update(&self, optimizers: &Optimizers, clipping: Clipping) -> Result<()> {
        self.check(|Checks { log, rates, trend, .. }| {
            rates.add(optimizers, clipping, log);
            trend.judge(log);
        })
    }

    fn after_update(&self, figures: &Figures) {
        lock(&self.0).trend.add(figures);
    }
}

/// Some mistakes show only when the run has ended.
impl Drop for Review {
    fn drop(&mut self) {
        let Checks { log, steps, rates, trend, .. } = &mut *lock(&self.0);
        if !std::thread::panicking() {
            steps.settle(log);
            trend.judge(log);
            rates.end(log);
            log.print_denied();
        }
    }
}

/// The origin of a call that `#[track_caller]` has reported.
fn at_line(line: Option<&'static Location<'static>>) -> Origin {
    Origin { location: line, ..Origin::default() }
}
