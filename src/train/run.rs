//! One call of `fit`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::goal::Goal;
use super::history::LOSS;
use super::logs::Logs;
use super::progress::Progress;
use super::resuming::resume;
use super::signals::Listener;
use super::state::{Data, State};
use super::trainable::{Bookmark, SessionKind, Trainable};
use super::trainer::Length;
use super::{Outcome, Stop, Trainer};
use crate::checkpoint::{Checkpoints, WeightFile};
use crate::data::{Dataset, Loader};
use crate::engine::{Figures, LazyFigures};
use crate::error::{bail, ensure, listed};
use crate::metrics::Scores;
use crate::ranks::{Ranks, Tag};
use crate::session::Report;
use crate::{Error, ErrorKind, Result};

/// The longest time without a checkpoint, and so the most work that a crash can cost.
const UNSAVED: Duration = Duration::from_secs(600);
const UNDRAWN: Duration = Duration::from_secs(5);

/// The state of a call of `fit`.
pub(super) struct Run<'r, 'a, K: SessionKind> {
    trainer: Trainer<'a, K>,
    session: &'r mut K::Session,
    world: Ranks,
    /// The state of the run after the last step whose report has been read. The `unread` steps follow it, all in the
    /// same epoch.
    state: State,
    unread: VecDeque<PendingBatch>,
    total: u64,
    progress: Progress,
    logs: Option<Logs>,
    /// The best weights and states, if they are wanted and no checkpoint has them.
    best: BTreeMap<String, Vec<u8>>,
    /// The step of the latest checkpoint, and when it was made.
    saved: (u64, Instant),
    printed: Instant,
    drawn: Instant,
}

/// A batch whose step has been started, and whose report has not been read.
struct PendingBatch {
    figures: Result<LazyFigures>,
    samples: usize,
    /// The session before the step, and after it.
    bookmarks: [Bookmark; 2],
}

impl<'r, 'a, K: SessionKind<Session = S>, S: Trainable<K>> Run<'r, 'a, K> {
    pub fn start<D: Dataset>(mut trainer: Trainer<'a, K>, session: &'r mut S, loader: &Loader<D>) -> Result<Self> {
        let (batch, seed) = loader.settings();
        let fingerprint =
            (trainer.checkpoints.is_some() && session.mesh().world.is_chief()).then(|| loader.fingerprint());
        let fingerprint = session.mesh().world.value_of(Tag::Training, 0, fingerprint.flatten())?;
        let data = Data { samples: loader.samples(), batch, seed, fingerprint };
        let total = match trainer.length {
            Length::Epochs(epochs) => epochs.saturating_mul(loader.batches() as u64),
            Length::Steps(steps) => steps,
        };
        let world = session.mesh().world.clone();
        let Trainer { validate_every, ref goal, patience, checkpoint_every, tolerated, restores_best, .. } = trainer;
        let (validates, saves) = (trainer.validation.is_some(), trainer.checkpoints.is_some());
        let settings = [
            format!("{total} steps on {}", data.describe()),
            format!("validation: {validates}, every {validate_every:?}, by {goal:?}"),
            format!("patience: {patience:?}, restore_best: {restores_best}, skip_non_finite: {tolerated}"),
            format!("checkpoints: {saves}, every {checkpoint_every:?}"),
        ];
        world.compare(Tag::Training, "runs", &settings)?;
        let (resumed, notes) = resume(&mut trainer, session, data, total)?;
        let state = resumed.unwrap_or(State { data, ..State::default() });
        let logs = trainer.logs.as_ref().filter(|_| world.is_chief()).map(|folder| Logs::start(folder, &state.history));
        let logs = world.agree(Tag::Training, logs.transpose())?;
        let (mut progress, now) =
            (Progress::new(state.step, total, trainer.is_quiet || !world.is_chief()), Instant::now());
        if state.step > 0 {
            progress.line(&format!("resumed after step {} of {total}", state.step));
            notes.iter().for_each(|note| progress.line(note));
        }
        let saved = (state.step, now);
        Ok(Self {
            trainer,
            session,
            world,
            state,
            unread: VecDeque::new(),
            total,
            progress,
            logs,
            best: BTreeMap::new(),
            saved,
            printed: now,
            drawn: now,
        })
    }

    pub fn finish<D: Dataset>(
        mut self,
        loader: &Loader<D>,
        step: impl FnMut(&mut S, &D::Batch) -> Result<Report>,
    ) -> Result<Outcome> {
        // The listener catches signals until the last checkpoint has been written.
        let listener = self.trainer.stop_flag.is_none().then(Listener::new).transpose()?;
        let flag = listener.as_ref().map(Listener::flag).or(self.trainer.stop_flag.clone()).unwrap_or_default();
        let stop = self.train(loader, step, &flag);
        // Steps may still be under way, and the error of one comes before whatever has ended the loop.
        let stop = self.read_reports(true).and(stop);
        // The logs are written even after an error, since the curve helps to explain it.
        let history = &self.state.history;
        let drawn = self.logs.iter_mut().try_for_each(|logs| logs.append(history).and_then(|()| logs.draw(history)));
        let stop = stop.map_err(|error| self.rescue(error))?;
        self.save().and(drawn)?;

        let State { step, best, .. } = self.state;
        match stop {
            Stop::Finished => {}
            Stop::Early => self.progress.line(&format!("stopped early, after step {step}")),
            Stop::Interrupted => {
                let advice = if self.trainer.checkpoints.is_some() { ": run again to resume" } else { "" };
                self.progress.line(&format!("interrupted after step {step}{advice}"));
            }
        }
        if let Some((best, _)) =
            best.filter(|&(at, _)| self.trainer.restores_best && at != step && stop != Stop::Interrupted)
        {
            self.restore_best()?;
            self.progress.line(&format!("restored the best weights, of step {best}"));
        }
        Ok(Outcome { stop, steps: step, best, history: self.state.history })
    }

    /// Saves the steps before an error. Ranks can do that only after an error that they have all had.
    fn rescue(&mut self, error: Error) -> Error {
        let can_save = self.world.count() == 1 || error.kind() == ErrorKind::NonFinite;
        // The session has counted a step that it discarded, so even the step of the latest checkpoint is saved again.
        let saved = (can_save && self.state.step > 0)
            .then(|| self.save_as(|all, session, state| all.save(session, state).map(drop)));
        match saved {
            Some(Err(cause)) => {
                Error::new(error.kind(), format!("{error}\nthe steps before that could not be saved: {cause}"))
            }
            _ => error,
        }
    }

    fn train<D: Dataset>(
        &mut self,
        loader: &Loader<D>,
        mut step: impl FnMut(&mut S, &D::Batch) -> Result<Report>,
        flag: &AtomicBool,
    ) -> Result<Stop> {
        if self.state.is_validating {
            self.end_period()?;
            self.save_as(|all, session, state| all.save(session, state).map(drop))?;
        }
        // With `skip_non_finite`, or with a state of the user's to save, each step's outcome must be known before the
        // next one starts.
        let Trainer { tolerated, own, ref checkpoints, .. } = self.trainer;
        let waits_always = tolerated > 0 || (own.is_some() && checkpoints.is_some());
        let mut batches = loader.epoch_after(self.state.epoch, self.state.samples);
        loop {
            let started = self.state.step + self.unread.len() as u64;
            if self.trainer.patience.is_some_and(|patience| self.state.stale >= patience) {
                return Ok(Stop::Early);
            } else if started == self.total {
                return Ok(Stop::Finished);
            }
            // Signals and clocks differ from rank to rank, so the ranks vote on whether to stop and whether to save.
            // One vote is enough.
            let mut votes = [flag.load(Ordering::SeqCst), self.saved.1.elapsed() > UNSAVED].map(f64::from);
            self.world.sum_wide(Tag::Training, started as usize, &mut votes)?;
            if votes[0] > 0.0 {
                return Ok(Stop::Interrupted);
            } else if votes[1] > 0.0 {
                self.read_reports(true).and_then(|()| self.save())?;
            }
            let Some((batch, samples)) = batches.next_counted() else {
                batches = loader.epoch(self.state.epoch);
                continue;
            };
            let before = self.session.bookmark();
            let figures = batch.and_then(|batch| step(self.session, &batch)).map(|report| report.0);
            let has_failed = figures.is_err();
            self.unread.push_back(PendingBatch { figures, samples, bookmarks: [before, self.session.bookmark()] });

            let done = self.state.samples + self.unread.iter().map(|unread| unread.samples).sum::<usize>();
            let (number, ends_epoch) = (started + 1, done == self.state.data.samples);
            let is_asked = self.trainer.checkpoint_every.is_some_and(|every| number.is_multiple_of(every));
            let saves = ends_epoch || is_asked || self.validates_after(number, ends_epoch);
            self.read_reports(saves || has_failed || waits_always)?;
            if self.state.is_validating {
                self.end_period()?;
            }
            self.write_logs()?;
            saves.then(|| self.save()).transpose()?;
        }
    }

    fn validates_after(&self, step: u64, ends_epoch: bool) -> bool {
        step == self.total || self.trainer.validate_every.map_or(ends_epoch, |every| step.is_multiple_of(every))
    }

    /// Counts the steps whose reports are there, in order. If it `waits`, that is all of them.
    fn read_reports(&mut self, waits: bool) -> Result<()> {
        while let Some(oldest) = self.unread.front() {
            let figures = oldest.figures.as_ref().map_err(Clone::clone).and_then(|figures| figures.get(waits));
            let Some(figures) = figures.transpose() else { break };
            let PendingBatch { samples, bookmarks: [before, after], .. } =
                self.unread.pop_front().expect("it is the oldest");
            let (step, epoch) = (self.state.step + 1, self.state.epoch + 1);
            match figures {
                Ok(figures) => self.record(Some(figures), samples),
                Err(error) if error.kind() == ErrorKind::NonFinite && self.state.skipped < self.trainer.tolerated => {
                    self.progress.line(&format!("step {step} is passed over: {error}"));
                    self.record(None, samples);
                }
                Err(error) => {
                    // The session has discarded the steps behind this one, and the rates that they set go with them.
                    self.unread.clear();
                    self.session.reset_rates(&after)?;
                    // A batch that has reached the weights before the error must not reach them again.
                    if self.session.has_stepped_since(&before) {
                        self.count(samples);
                    }
                    return Err(error.within(format_args!("step {step}, in epoch {epoch}")));
                }
            }
        }
        Ok(())
    }

    fn count(&mut self, samples: usize) {
        let state = &mut self.state;
        (state.step, state.samples) = (state.step + 1, state.samples + samples);
        let ends_epoch = state.samples == state.data.samples;
        if ends_epoch {
            (state.epoch, state.samples) = (state.epoch + 1, 0);
        }
        self.state.is_validating = self.validates_after(self.state.step, ends_epoch);
    }

    /// Counts a batch, and adds its `figures` to the history unless it was passed over.
    fn record(&mut self, figures: Option<Figures>, samples: usize) {
        self.count(samples);
        let (place, state) = (self.state.place(), &mut self.state);
        state.skipped = if figures.is_some() { 0 } else { state.skipped + 1 };
        let Some(figures @ Figures { loss, denominator, rate, .. }) = figures else { return };
        state.recent.add(loss, samples, denominator);
        state.period.add(loss, samples, denominator);
        self.progress.step(state.step, loss, rate);
        let is_logged = state.is_validating || state.step.is_multiple_of(self.trainer.log_every);
        if let Some(mean) = is_logged.then(|| std::mem::take(&mut state.recent).value()).flatten() {
            state.history.add(LOSS, place, mean);
            state.history.add("train/rate", place, rate.into());
            state.history.add("train/gradient_norm", place, figures.norm().into());
        }
    }

    /// Appends the new points to the logs, and redraws the loss curve if the last drawing is old enough.
    fn write_logs(&mut self) -> Result<()> {
        let Some(logs) = &mut self.logs else { return Ok(()) };
        logs.append(&self.state.history)?;
        if self.drawn.elapsed() > UNDRAWN {
            logs.draw(&self.state.history)?;
            self.drawn = Instant::now();
        }
        Ok(())
    }

    /// Validates, and prints a line.
    fn end_period(&mut self) -> Result<()> {
        let (loss, seconds) = (self.state.period, self.printed.elapsed().as_secs_f64());
        let title = match (self.trainer.length, self.trainer.validate_every) {
            (Length::Epochs(epochs), None) => format!("epoch {}/{epochs}", self.state.epoch),
            _ => format!("step {}/{}", self.state.step, self.total),
        };
        let (mean, samples) = (loss.value().unwrap_or(f64::NAN), loss.samples);
        let mut line = format!("{title}: loss {mean:.4} over {samples} samples in {seconds:.2} s");
        let mut is_best = false;
        if let Some(validation) = &mut self.trainer.validation {
            let scores = self.session.review().validating(|| validation(self.session));
            let scores = scores.map_err(|error| error.within("validation"))?;
            let scores = Scores(self.world.value_of(Tag::Training, 0, scores.0)?);
            is_best = self.judge(&scores)?;
            let place = self.state.place();
            scores.iter().for_each(|(name, value)| self.state.history.add(&format!("validation/{name}"), place, value));
            line += &format!("; validation {scores}");
        }
        (self.state.period, self.state.is_validating) = Default::default();
        if is_best {
            self.keep_best()?;
        }
        self.progress.line(&line);
        self.printed = Instant::now();
        Ok(())
    }

    /// Compares a validation with the best so far, and says whether it takes its place.
    fn judge(&mut self, scores: &Scores) -> Result<bool> {
        let names = || listed(scores.iter().map(|(name, _)| name));
        let Some(goal) = self.trainer.goal.clone().or_else(|| Goal::guess(scores)) else {
            let needs_best = self.trainer.needs_best();
            let fix = "call `minimize` or `maximize` with the one that chooses the best weights";
            ensure!(
                !needs_best,
                Setting,
                "of the validation's scores, {}, none says which way is better: {fix}",
                names()
            );
            return Ok(false);
        };
        let Some(score) = scores.get(&goal.score) else {
            bail!(
                Name,
                "validation gives no score `{}` to choose the best weights by: its scores are {}",
                goal.score,
                names()
            )
        };
        // A best score that was chosen by another goal cannot be compared with this one.
        let best = self.state.best.filter(|_| self.state.goal.as_ref().is_none_or(|earlier| *earlier == goal));
        let is_best = !score.is_nan() && best.is_none_or(|(_, best)| goal.is_better(score, best));
        if let Some(mut plateau) = self.trainer.plateau {
            plateau.seen = if best.is_some() { self.state.plateau } else { Default::default() };
            if let Some(factor) = plateau.next(if goal.maximizes { -score } else { score })? {
                self.session.reset_rates(&self.session.bookmark().scaled(factor))?;
            }
            self.state.plateau = plateau.seen;
        }
        self.state.stale += 1;
        if is_best {
            (self.state.best, self.state.goal, self.state.stale) = (Some((self.state.step, score)), Some(goal), 0);
        }
        Ok(is_best)
    }

    /// Keeps the present weights as the best. This comes before the step's own checkpoint, so a run that is killed
    /// between the two does both again.
    fn keep_best(&mut self) -> Result<()> {
        if self.trainer.restores_best && self.trainer.checkpoints.is_none() {
            let (weights, graph) = self.session.model()?;
            self.best = weights
                .inspect(&graph, |all| Ok(all.iter().map(|&(name, _, bytes)| (name.into(), bytes.into())).collect()))?;
        }
        self.save_as(|all, session, state| all.save_best(session, state))
    }

    fn restore_best(&mut self) -> Result<()> {
        let (weights, graph) = self.session.model()?;
        let later = match &self.trainer.checkpoints {
            Some(checkpoints) => WeightFile::open(checkpoints.best())?.load_matching(&weights, &graph)?.missing,
            None => {
                let names = Vec::from_iter(self.best.keys().map(String::as_str));
                weights.replace(&names, |name, _, bytes| bytes.copy_from_slice(&self.best[name]))?;
                graph.stored().map(|(name, _)| name.to_owned()).filter(|name| !self.best.contains_key(name)).collect()
            }
        };
        // A weight that a traced model declared only after its best step goes back to its initial values.
        self.session
            .inspect(|engine| weights.write().redraw(&graph.0, &later, engine.device(), engine.settings().drawing))
    }

    fn save(&mut self) -> Result<()> {
        if self.saved.0 != self.state.step {
            self.save_as(|all, session, state| all.save(session, state).map(drop))?;
        }
        self.saved = (self.state.step, Instant::now());
        Ok(())
    }

    /// Brings the state and the journal up to date, and has `save` write a checkpoint, if there is a folder for them.
    fn save_as(&mut self, save: impl FnOnce(&mut Checkpoints, &S, &State) -> Result<()>) -> Result<()> {
        let (Some(checkpoints), state) = (&mut self.trainer.checkpoints, &mut self.state) else { return Ok(()) };
        let mut update = || {
            state.own = self.trainer.own.map(|own| own.save()).transpose()?;
            if self.world.is_chief() {
                state.journal = state.journal.extend(checkpoints.folder(), &state.history)?;
            }
            Ok(())
        };
        self.world.agree(Tag::Checkpoint, update())?;
        save(checkpoints, self.session, state)
    }
}
