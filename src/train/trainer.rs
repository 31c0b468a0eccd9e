//! The trainer's settings.

use std::cell::RefCell;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::goal::Goal;
use super::run::Run;
use super::trainable::{SessionKind, Trainable};
use super::{History, Plateau};
use crate::checkpoint::Checkpoints;
use crate::data::{Dataset, Loader};
use crate::error::{bail, ensure};
use crate::metrics::Scores;
use crate::session::Report;
use crate::session::phase::{Traced, Training};
use crate::traced::TracedSession;
use crate::{Graph, Result, Session};

type Validation<'a, S> = Box<dyn FnMut(&mut S) -> Result<Scores> + 'a>;

/// A state of the user's, as JSON.
pub(super) trait OwnState {
    fn save(&self) -> Result<String>;
    /// Parses `text`, and returns a function that replaces the state with the result.
    fn read(&self, text: &str) -> Result<Box<dyn FnOnce() + '_>>;
}

impl<T: Serialize + DeserializeOwned> OwnState for RefCell<T> {
    fn save(&self) -> Result<String> {
        let Ok(state) = self.try_borrow() else {
            bail!(Setting, "the trainer's `state` is borrowed: release it between steps")
        };
        Graph::encode_value(&*state)
    }

    fn read(&self, text: &str) -> Result<Box<dyn FnOnce() + '_>> {
        ensure!(self.try_borrow_mut().is_ok(), Setting, "the trainer's `state` is borrowed: release it before `fit`");
        let state = Graph::decode_value(text).map_err(|error| error.within("the trainer's `state`"))?;
        Ok(Box::new(move || *self.borrow_mut() = state))
    }
}

/// The loop around a training step. The step itself stays yours, so moving to a loop of your own changes nothing in it.
///
/// ```
/// # use slotgrad::prelude::*;
/// use slotgrad::data::{StoredArray, Dataset, Loader};
/// use slotgrad::train::Trainer;
///
/// # axes!(Batch, Feature);
/// # let g = GraphBuilder::new();
/// # let (inputs, x) = g.input("x", (Batch.up_to(2), Feature.of(1)));
/// # let (targets, y) = g.input("y", (Batch.up_to(2), Feature.of(1)));
/// # let loss = x.linear("fc", Feature.of(1)).mse_loss(y).output();
/// # let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
/// let [x, y] = [vec![0f32, 1.0, 2.0], vec![1.0, 3.0, 5.0]].map(|values| StoredArray::from(values).rows::<f32>());
/// let loader = Loader::new(x.zip(y)?, 2).shuffle(0);
/// let outcome = Trainer::for_epochs(50).fit(&mut session, &loader, |session, (x, y)| {
///     session.forward(&Feed::new().with(inputs, x).with(targets, y))?.backward()?.update()
/// })?;
/// assert!(outcome.history.last("train/loss").unwrap() < 1e-3);
/// # Result::<()>::Ok(())
/// ```
#[must_use = "call `fit` to train"]
pub struct Trainer<'a, K: SessionKind = Training> {
    pub(super) length: Length,
    pub(super) validation: Option<Validation<'a, K::Session>>,
    pub(super) validate_every: Option<u64>,
    pub(super) goal: Option<Goal>,
    pub(super) own: Option<&'a dyn OwnState>,
    pub(super) patience: Option<u64>,
    pub(super) plateau: Option<Plateau>,
    pub(super) restores_best: bool,
    pub(super) checkpoints: Option<Checkpoints>,
    pub(super) checkpoint_every: Option<u64>,
    pub(super) logs: Option<PathBuf>,
    pub(super) log_every: u64,
    pub(super) tolerated: u64,
    pub(super) stop_flag: Option<Arc<AtomicBool>>,
    pub(super) is_quiet: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Length {
    Epochs(u64),
    Steps(u64),
}

impl<'a, K: SessionKind> Trainer<'a, K> {
    /// Goes through the data this many times, counting those before a resumed checkpoint.
    pub fn for_epochs(epochs: u64) -> Self {
        Self::new(Length::Epochs(epochs))
    }

    /// Takes this many steps, in as many epochs as that needs.
    pub fn for_steps(steps: u64) -> Self {
        Self::new(Length::Steps(steps))
    }

    fn new(length: Length) -> Self {
        Self {
            length,
            validation: None,
            validate_every: None,
            goal: None,
            own: None,
            patience: None,
            plateau: None,
            restores_best: false,
            checkpoints: None,
            checkpoint_every: None,
            logs: None,
            log_every: 20,
            tolerated: 0,
            stop_flag: None,
            is_quiet: false,
        }
    }

    /// Has `score` judge the model after each epoch and after the last step.
    ///
    /// The best weights are chosen by the first score whose name says which way is better, such as `loss`, `rmse`,
    /// `accuracy` or `f1`. For any other, call [`minimize`](Self::minimize) or [`maximize`](Self::maximize).
    pub fn validate(self, score: impl FnMut(&mut Session<K>) -> Result<Scores> + 'a) -> Self
    where
        K: SessionKind<Session = Session<K>>,
    {
        Self { validation: Some(Box::new(score)), ..self }
    }

    /// Validates after each so many steps, in place of each epoch.
    pub fn validate_every(self, steps: u64) -> Self {
        Self { validate_every: Some(steps), ..self }
    }

    /// The best weights are those for which this score is lowest.
    pub fn minimize(self, score: impl Into<String>) -> Self {
        Self { goal: Some(Goal { score: score.into(), maximizes: false }), ..self }
    }

    /// The best weights are those for which this score is highest.
    pub fn maximize(self, score: impl Into<String>) -> Self {
        Self { goal: Some(Goal { score: score.into(), maximizes: true }), ..self }
    }

    /// Stops early, after this many validations in a row that are no better than the best.
    pub fn patience(self, validations: u64) -> Self {
        Self { patience: Some(validations), ..self }
    }

    /// Lowers all learning rates when the score that chooses the best weights stops getting better.
    pub fn plateau(self, plateau: Plateau) -> Self {
        Self { plateau: Some(plateau), ..self }
    }

    /// Ends with the best weights in the session, in place of the last, unless the run is interrupted.
    pub fn restore_best(self) -> Self {
        Self { restores_best: true, ..self }
    }

    /// Resumes from the latest of these checkpoints, if there is one. Saves one after each epoch and each validation,
    /// every ten minutes, and on stopping, also for an error; and keeps the best.
    pub fn checkpoints(self, checkpoints: Checkpoints) -> Self {
        Self { checkpoints: Some(checkpoints), ..self }
    }

    /// Saves a state of your own with each checkpoint, and puts it back into the cell on resuming. The step and the
    /// validation can borrow the same cell. The trainer then waits for each step, so that the state never runs ahead.
    pub fn state<T: Serialize + DeserializeOwned>(self, state: &'a RefCell<T>) -> Self {
        Self { own: Some(state), ..self }
    }

    /// Also saves a checkpoint after each so many steps.
    pub fn checkpoint_every(self, steps: u64) -> Self {
        Self { checkpoint_every: Some(steps), ..self }
    }

    /// Writes `metrics.csv`, TensorBoard's events and `loss.svg` into this folder.
    pub fn logs(self, folder: impl Into<PathBuf>) -> Self {
        Self { logs: Some(folder.into()), ..self }
    }

    /// Records the mean loss of each so many steps. The default is 20.
    pub fn log_every(self, steps: u64) -> Self {
        Self { log_every: steps, ..self }
    }

    /// Passes over up to this many batches in a row whose loss or gradient is not finite. The default is none: such a
    /// batch ends the run with an error. Either way it does not reach the weights. The trainer then waits for each step.
    pub fn skip_non_finite(self, batches: u64) -> Self {
        Self { tolerated: batches, ..self }
    }

    /// Stops when `flag` is set, and leaves signals alone. Without this, Ctrl-C or SIGTERM stops the run after its
    /// present step, and another signal, half a second or more later, ends the program.
    pub fn stop_flag(self, flag: Arc<AtomicBool>) -> Self {
        Self { stop_flag: Some(flag), ..self }
    }

    /// Prints nothing. Progress otherwise goes to standard error.
    pub fn quiet(self) -> Self {
        Self { is_quiet: true, ..self }
    }

    pub(super) fn needs_best(&self) -> bool {
        self.patience.is_some() || self.plateau.is_some() || self.restores_best
    }

    /// Trains: calls `step` for each batch, which is to take one step of the session, static or traced.
    ///
    /// It does not wait for a step's report until it validates, saves or ends an epoch. So on a GPU or in a traced session,
    /// `step` may be called for a few more batches after one that fails. None of those changes the weights.
    ///
    /// If the session is [`parallel`](crate::session::SessionBuilder::parallel), each rank gets its share of each batch.
    /// Only the first prints and logs, its scores count for all, and all stop when one is asked to.
    // Only the library's sessions can be trained, so the bound is its own.
    #[allow(private_bounds)]
    pub fn fit<D: Dataset, S: Trainable<K>>(
        self,
        session: &mut S,
        loader: &Loader<D>,
        step: impl FnMut(&mut S, &D::Batch) -> Result<Report>,
    ) -> Result<Outcome>
    where
        K: SessionKind<Session = S>,
    {
        let counts = [
            ("validate_every", self.validate_every),
            ("patience", self.patience),
            ("checkpoint_every", self.checkpoint_every),
            ("log_every", Some(self.log_every)),
        ];
        for (name, count) in counts {
            ensure!(count != Some(0), Setting, "`{name}` is 0: give at least 1");
        }
        ensure!(
            self.validation.is_some() || (self.goal.is_none() && !self.needs_best()),
            Setting,
            "without validation no weights are the best: call `validate`"
        );
        ensure!(
            self.checkpoints.is_some() || self.checkpoint_every.is_none(),
            Setting,
            "`checkpoint_every` needs a folder: call `checkpoints`"
        );
        ensure!(loader.batches() > 0, Size, "the loader has no batch: it has no samples, or drops its only one");
        let loader = &loader.among(&session.mesh().data)?;
        Run::start(self, session, loader)?.finish(loader, step)
    }
}

impl<'a> Trainer<'a, Traced> {
    /// [`validate`](Self::validate) for a traced session.
    pub fn validate_traced(self, score: impl FnMut(&mut TracedSession) -> Result<Scores> + 'a) -> Self {
        Self { validation: Some(Box::new(score)), ..self }
    }
}

impl<K: SessionKind> fmt::Debug for Trainer<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer").field("length", &self.length).finish_non_exhaustive()
    }
}

/// How a run went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// Why it ended.
    pub stop: Stop,
    /// How many batches it took, with those before a resumed checkpoint.
    pub steps: u64,
    /// The step and the score of the best validation.
    pub best: Option<(u64, f64)>,
    /// All that it measured.
    pub history: History,
}

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// It took all its steps.
    Finished,
    /// Its [`patience`](Trainer::patience) ran out.
    Early,
    /// Ctrl-C, SIGTERM or its [`stop_flag`](Trainer::stop_flag) asked it to.
    Interrupted,
}
