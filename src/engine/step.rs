//! The course of a step: its micro-batches, their gradients, the update and the commit.
//!
//! Nothing that a step does lasts before its commit, so one that fails or is dropped needs no undoing.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use super::deferred::Deferred;
use super::executor::{Executor, Given};
use super::feed::Feed;
use super::figures::{Figures, LazyFigures};
use super::observer::{Observer, Progress};
use super::optimizers::{Clipping, Optimizers};
use super::parameters::Parameters;
use super::pass::Pass;
use super::reduce::{PendingBackward, Reducer};
use super::replay::{KeptBatches, Replay};
use super::settings::{RandomKey, Settings};
use crate::batching::{Tally, Totals};
use crate::device::{Buffer, RunContext, nan};
use crate::error::ensure;
use crate::graph::SourceKind;
use crate::plan::space;
use crate::ranks::Tag;
use crate::weights::{Table, Weights};
use crate::{Device, Result};

const ONLY_TRAINING: &str = "only a session with an optimizer comes here";

pub(crate) struct Engine {
    pub executor: Executor,
    pub weights: Weights,
    pub optimizers: Option<Optimizers>,
    /// Sums gradients over ranks. `None` unless the session trains and shares its batch with other ranks.
    pub reducer: Option<Box<dyn Reducer>>,
    /// Follows the steps, to warn of likely mistakes. `None` unless this is a user's training session.
    pub observer: Option<Arc<dyn Observer>>,
    pub counts: Counts,
    pub step: OpenStep,
    /// `kept`, `totals` and `reached` also belong to the open step, but live here so that their memory is reused from
    /// step to step. The micro-batches are kept if the loss is pooled or a backward is put off.
    pub kept: KeptBatches,
    totals: Totals,
    reached: Vec<usize>,
}

/// The counters from which a session derives its random streams.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    /// The steps completed, and the evaluations made.
    pub steps: u64,
    pub evaluations: u64,
    /// How many training steps were begun and not completed since the last completed one. If `is_unfinished` is true,
    /// the latest step is also incomplete, but is not counted here yet.
    pub discards: u64,
    pub is_unfinished: bool,
    /// How often an accelerator has discarded steps that had been counted.
    pub setbacks: u64,
}

#[derive(Default)]
pub(crate) struct OpenStep {
    /// The number of the present micro-batch, and whether earlier ones have left gradients.
    pub batch: u64,
    accumulates: bool,
    /// The host need not wait for the present micro-batch.
    pub is_deferred: bool,
    deferred: Option<Deferred>,
    pub tally: Tally,
    pub clipping: Clipping,
    /// The seed of the backward that has been put off.
    put_off: Option<f32>,
    is_reduced: bool,
    /// The gradients of a pooled loss and their tally, once one has been read before the update.
    beside: OnceCell<Result<Box<(Executor, Tally)>>>,
}

impl Engine {
    pub fn new(settings: Settings, weights: Weights, optimizers: Option<Optimizers>) -> Self {
        let (executor, (reducer, counts, step, kept, totals, reached)) =
            (Executor::new(settings, Parameters::default()), Default::default());
        Self { executor, weights, optimizers, reducer, observer: None, counts, step, kept, totals, reached }
    }

    pub fn settings(&self) -> &Settings {
        &self.executor.settings
    }

    pub fn device(&self) -> &Device {
        self.executor.device()
    }

    pub fn optimizers(&self) -> &Optimizers {
        self.optimizers.as_ref().expect(ONLY_TRAINING)
    }

    pub fn optimizers_mut(&mut self) -> &mut Optimizers {
        self.optimizers.as_mut().expect(ONLY_TRAINING)
    }

    /// Tells the observer how far the caller has taken the step.
    pub fn reach(&self, progress: Progress) {
        self.observer.iter().for_each(|observer| observer.reach(progress));
    }

    /// If an earlier step has failed on the accelerator and its error has not been reported yet, returns that error and
    /// takes the step back out of the count.
    pub fn recover(&mut self) -> Result<()> {
        let (started, counts) = (self.counts.steps, &mut self.counts);
        let recovered = self.executor.device().accelerator().map_or(Ok(()), |own| own.recover(&mut counts.steps));
        if counts.steps < started {
            counts.setbacks += 1;
            counts.discards = counts.setbacks;
        }
        recovered
    }

    /// Starts a step, and discards the one that was open.
    pub fn begin(&mut self) -> Result<()> {
        self.step = OpenStep::default();
        self.kept.clear();
        self.totals.clear();
        self.executor.parameters.reset();
        self.executor.parameters.iter_mut().for_each(|parameter| parameter.state.has_backup = false);
        self.counts.discards += u64::from(std::mem::take(&mut self.counts.is_unfinished));
        self.recover()
    }

    /// Ends the current micro-batch so that another can follow. A deferred loss is fetched now, because the weight of
    /// the next micro-batch depends on it.
    pub fn next_batch(&mut self) -> Result<()> {
        let fix = "call `reduce` only after the last micro-batch";
        ensure!(!self.step.is_reduced, Ranks, "the gradients have been summed over the ranks already: {fix}");
        if let Some(deferred) = self.step.deferred.take() {
            self.count(&deferred.pass)?;
        }
        self.run_put_off()?;
        (self.step.batch, self.step.is_deferred, self.step.beside) = (self.step.batch + 1, false, OnceCell::new());
        Ok(())
    }

    /// Gives the pass of the present micro-batch its memory and its states, and runs nothing yet.
    pub fn load(&mut self, pass: &Pass) -> Result<()> {
        self.executor.prepare(pass)?;
        let (Executor { parameters, settings, .. }, weights) = (&mut self.executor, self.weights.read());
        self.step.accumulates = parameters.has_gradients();
        parameters.check_unchanged(&weights).and_then(|()| parameters.load(pass, &weights, &settings.devices))
    }

    /// Runs some tasks of the pass that has been loaded.
    pub fn run(&mut self, pass: &Pass, tasks: Range<usize>, feed: &Feed<'_>, seeds: &[&[u8]]) -> Result<()> {
        let (context, weights) = (self.context(), self.weights.read());
        self.executor.parameters.check_unchanged(&weights)?;
        self.executor.run(pass, tasks, &weights, Given::new(feed, seeds), context)
    }

    fn context(&self) -> RunContext {
        let key = RandomKey::Training { batch: self.step.batch, discards: self.counts.discards };
        let context = self.settings().context(self.counts.steps, key);
        RunContext { accumulate: self.step.accumulates, is_deferred: self.step.is_deferred, ..context }
    }

    /// Runs the forward tasks of the pass that has been loaded.
    pub fn forward(&mut self, pass: &Pass, feed: &Feed<'_>) -> Result<()> {
        self.run(pass, pass.compiled().forward.clone(), feed, &[])
    }

    /// Adds the gradients of the micro-batch whose forward has just run, unless that must wait.
    pub fn backward(&mut self, pass: &Pass, feed: &Feed<'_>) -> Result<()> {
        let is_pooled = pass.objective().loss().pooling().is_some();
        if !is_pooled {
            self.kept.clear();
        }
        if is_pooled || self.reducer.is_some() {
            self.kept.push(pass, feed);
        }
        if self.step.is_deferred {
            self.step.deferred = Deferred::start(&self.executor, pass)?;
        }
        match if self.step.deferred.is_some() { Some(1.0) } else { self.count(pass)? } {
            Some(seed) if self.reducer.is_none() => {
                self.run(pass, pass.compiled().backward.clone(), feed, &[bytemuck::bytes_of(&seed)])
            }
            seed => {
                self.step.put_off = seed;
                Ok(())
            }
        }
    }

    /// Without an optimizer: runs backward from these `seeds`, and completes the step.
    pub fn backward_from(&mut self, pass: &Pass, feed: &Feed<'_>, seeds: &[&[u8]]) -> Result<()> {
        self.run(pass, pass.compiled().backward.clone(), feed, seeds)?;
        self.executor.parameters.check_states(self.device(), false)?;
        self.commit(&mut self.weights.store().write(), true)
    }

    /// Adds the latest micro-batch to the tally. Returns the seed of its backward, or `None` if it needs none now.
    pub fn count(&mut self, pass: &Pass) -> Result<Option<f32>> {
        let ((value, seed), loss, tally) = (self.weigh(pass)?, pass.objective().loss(), &self.step.tally);
        match (&self.reducer, loss.pooling()) {
            // A loss that is not finite stays in the tally, so that all ranks find it there together.
            (Some(_), None) => Ok(seed),
            (Some(_), Some(_)) => Ok(None),
            (None, None) => tally
                .check_loss()
                .map(|()| seed)
                .map_err(|error| nan::blame_infinite_loss(&pass.compiled().plan(), loss.value).unwrap_or(error)),
            // Finite statistics may give a finite loss together where a micro-batch's own do not, as with an empty mask.
            (None, Some(_)) => {
                (!self.totals.are_finite()).then(|| tally.check_loss()).transpose()?;
                Ok(seed.filter(|_| tally.batches == 1 && value.is_finite()))
            }
        }
    }

    /// Adds the latest micro-batch to the tally, and checks nothing. Returns its loss, and its seed if it has a weight or must
    /// run all the same.
    pub(super) fn weigh(&mut self, pass: &Pass) -> Result<(f32, Option<f32>)> {
        self.device().wait()?;
        let (loss, factor, tally) = (pass.objective().loss(), self.optimizers().loss_factor(), &mut self.step.tally);
        let (value, share) = self.executor.results(pass, |results| {
            let (value, share) = (results.scalar(loss.value)?, loss.share(results)?);
            loss.pooling().iter().try_for_each(|own| self.totals.add(own, 0, results, share.weight == 0.0))?;
            Result::<_>::Ok((value, share))
        })?;
        // The ranks' seeds must be in one unit. With this one, a step of one batch is seeded as on a single rank.
        if self.reducer.is_some() && tally.batches == 0 {
            let mut total = [share.weight];
            self.executor.settings.mesh.data.sum_wide(Tag::Weighing, share.adds.into(), &mut total)?;
            tally.set_unit(if share.adds { 1.0 } else { total[0] });
        }
        let runs_empty = self.executor.settings.batching.runs_empty;
        Ok((value, tally.add(value, share).map(|seed| seed * factor).or(runs_empty.then_some(0.0))))
    }

    /// Runs the backward that has been put off, if there is one, without sending its gradients.
    fn run_put_off(&mut self) -> Result<()> {
        let (Some(seed), Some((pass, feed))) = (self.step.put_off.take(), self.kept.latest()) else { return Ok(()) };
        let (context, weights) = (self.context(), &self.weights.read());
        self.executor.parameters.check_unchanged(weights)?;
        PendingBackward { pass, feed, seed, weights, context }.run(&mut self.executor, pass.compiled().backward.clone())
    }

    /// The settings for running the micro-batches again. That is needed only if the loss is pooled and the gradients so
    /// far are not yet those of the whole batch. Otherwise this is `None`.
    fn replay(&self) -> Option<Replay> {
        let is_due = self.step.tally.batches > 1 || self.reducer.is_some();
        self.kept.latest().filter(|_| is_due && !self.step.is_reduced)?.0.objective().loss().pooling()?;
        let (step, discards, loss_factor) = (self.counts.steps, self.counts.discards, self.optimizers().loss_factor());
        Some(Replay { step, discards, loss_factor, runs_empty: self.settings().batching.runs_empty })
    }

    /// Makes the gradients, the tally and the states those of the whole batch, over all micro-batches and ranks.
    pub fn reduce(&mut self) -> Result<()> {
        // The other ranks are waiting for the rest of the buckets, and those that have left may never come back.
        let abandons = self.reducer.is_some();
        self.pool_and_sum()
            .map_err(|error| if abandons { self.settings().mesh.world.abandon(error) } else { error })?;
        self.step.tally.check_loss()
    }

    fn pool_and_sum(&mut self) -> Result<()> {
        let (replay, context) = (self.replay(), self.context());
        if self.step.is_reduced || (replay.is_none() && self.reducer.is_none()) {
            return Ok(());
        }
        let (step, weights) = (&mut self.step, &self.weights.read());
        self.executor.parameters.check_unchanged(weights)?;
        if let Some(replay) = replay {
            step.beside.take();
            step.tally = self.kept.replay(replay, &mut self.executor, &mut self.totals, weights)?;
        }
        if let (Some(reducer), Some(optimizers)) = (&mut self.reducer, &self.optimizers) {
            let last = step.put_off.take().zip(self.kept.latest());
            let last = last.map(|(seed, (pass, feed))| PendingBackward { pass, feed, seed, weights, context });
            // Ranks whose rates differ, as after a change that follows a rank's own loss, would drift apart unseen.
            let mix = |mixed: usize, rate: &f32| mixed.rotate_left(21) ^ rate.to_bits() as usize;
            let place = optimizers.rates.iter().fold(self.counts.steps as usize, mix);
            reducer.reduce(&mut self.executor, last, optimizers.planned_weights(), &mut step.tally, place)?;
        }
        step.is_reduced = true;
        Ok(())
    }

    /// A copy of the gradient of a parameter over the micro-batches so far. `None` if it has none.
    pub fn gradient(&self, id: usize) -> Result<Option<Vec<f32>>> {
        let (is_whole, fix) =
            (self.reducer.is_none() || self.step.is_reduced, "call `reduce()` on the step first, on every rank");
        ensure!(is_whole, Ranks, "the gradients of ranks that share a batch are not summed yet: {fix}");
        self.device().wait()?;
        // The step is still open, so a pooled loss runs again in other memory.
        let pool = |replay| {
            let (mut executor, weights) = (self.executor.beside()?, self.weights.read());
            self.executor.parameters.check_unchanged(&weights)?;
            let tally = self.kept.replay(replay, &mut executor, &mut self.totals.clone(), &weights)?;
            Ok(Box::new((executor, tally)))
        };
        let beside = self.replay().map(|replay| self.step.beside.get_or_init(|| pool(replay)).as_deref());
        let beside = beside.transpose().map_err(Clone::clone)?;
        let (executor, tally) =
            beside.map_or((&self.executor, &self.step.tally), |(executor, tally)| (executor, tally));
        tally.check_loss()?;
        let (has_samples, scale) = match (&self.step.deferred, &self.optimizers) {
            (Some(Deferred { pass, .. }), _) => {
                (executor.results(pass, |results| pass.objective().loss().share(results))?.weight != 0.0, 1.0)
            }
            (None, Some(optimizers)) => (tally.has_samples(), tally.scale() / optimizers.loss_factor()),
            (None, None) => (true, 1.0),
        };
        let Some(parameter) = Some(&executor.parameters[id]).filter(|own| has_samples && own.is_reached) else {
            return Ok(None);
        };
        let own = &*parameter.dense_gradient()?;
        let whole = self.executor.parameters[id].part.as_ref().map(|part| part.gather(own)).transpose()?;
        let values = whole.as_deref().unwrap_or(own).chunks_exact(size_of::<f32>());
        Ok(Some(values.map(|bytes| bytemuck::pod_read_unaligned::<f32>(bytes) * scale).collect()))
    }

    /// Updates the weights that the step's gradients have reached, and no others, and ends the step.
    pub fn update(&mut self) -> Result<LazyFigures> {
        self.reduce()?;
        if !self.prepare_update()? {
            return Ok(self.pass_over());
        }
        self.executor.parameters.list(&mut self.reached, |parameter| parameter.is_reached);
        self.optimizers.as_mut().expect(ONLY_TRAINING).select(&self.executor, &self.reached)?;
        let (store, tasks) = (self.weights.store(), self.optimizers().updaters[0].plan.forward.clone());
        let mut weights = store.write();
        self.executor.parameters.check_unchanged(&weights)?;
        let is_applied = self.run_update(&mut weights, tasks)?;
        if let Some(reducer) = self.reducer.as_mut().filter(|_| is_applied) {
            reducer.share_weights(&mut weights)?;
        }
        self.complete(&mut weights, is_applied)
    }

    /// Checks the loss and the states, and sets the rates. `false` if the step has no samples, and so no update.
    pub fn prepare_update(&mut self) -> Result<bool> {
        let OpenStep { tally, clipping, deferred, .. } = &self.step;
        tally.check_loss()?;
        self.optimizers.as_mut().expect(ONLY_TRAINING).set_controls(self.counts.steps, tally.scale(), *clipping)?;
        self.observer.iter().try_for_each(|observer| observer.before_update(self.optimizers(), *clipping))?;
        deferred.iter().try_for_each(|deferred| deferred.skip_if_empty(&self.executor))?;
        let has_samples = deferred.is_some() || tally.has_samples();
        let check = || self.executor.parameters.check_states(self.device(), deferred.is_some());
        has_samples.then(check).transpose().map(|_| has_samples)
    }

    /// Ends a step without samples, which changes nothing.
    pub fn pass_over(&mut self) -> LazyFigures {
        self.counts.is_unfinished = false;
        self.report(None)
    }

    /// Runs some tasks of the prepared update. `false` if the step is to be skipped.
    pub fn run_update(&mut self, weights: &mut Table, tasks: Range<usize>) -> Result<bool> {
        let Executor { settings, parameters, .. } = &self.executor;
        let context = settings.context(self.counts.steps, RandomKey::Update);
        let context = RunContext { is_deferred: self.step.deferred.is_some(), ..context };
        let optimizers = self.optimizers.as_mut().expect(ONLY_TRAINING);
        optimizers.run((0, tasks), settings, weights, |id| (&parameters[id].gradient).into(), context)
    }

    /// Ends a step whose update has been started, or has been skipped.
    pub fn complete(&mut self, weights: &mut Table, is_applied: bool) -> Result<LazyFigures> {
        let Some(deferred) = self.step.deferred.take() else {
            let norm = is_applied.then(|| self.optimizers().norm(0)).transpose()?;
            return self.commit(weights, is_applied).map(|()| self.report(norm));
        };
        // The fetch comes last, since it ends what the accelerator skips of a step without samples.
        self.executor.parameters.commit_states(weights, self.device())?;
        let optimizers = self.optimizers();
        let figures = deferred.fetch(&self.executor, optimizers.norm_span(), optimizers.rate(), self.counts.steps)?;
        self.commit(weights, false).map(|()| figures)
    }

    /// Updates each weight as soon as its gradient is complete, and ends the step.
    pub fn backward_and_update(&mut self, pass: &Pass, feed: &Feed<'_>) -> Result<LazyFigures> {
        let (Some(seed), true) = (self.count(pass)?, self.prepare_update()?) else { return Ok(self.pass_over()) };
        let (store, compiled, seeds) = (self.weights.store(), pass.compiled(), [bytemuck::bytes_of(&seed)]);
        let (mut weights, context) = (store.write(), self.context());
        self.executor.parameters.check_unchanged(&weights)?;
        let (executor, optimizers) = (&mut self.executor, self.optimizers.as_mut().expect(ONLY_TRAINING));
        let update = executor.settings.context(self.counts.steps, RandomKey::Update);
        let (mut start, mut squares, count) = (compiled.backward.start, 0.0, compiled.plan().completions.len());
        for completion in 0..count {
            let crate::plan::Completion { end, source, region } = compiled.plan().completions[completion];
            executor.run(pass, start..end, &weights, Given::new(feed, &seeds), context)?;
            let updater = optimizers.updaters.partition_point(|own| own.weights[0] < source);
            let tasks = optimizers.updaters[updater].plan.forward.clone();
            optimizers.run(
                (updater, tasks),
                &executor.settings,
                &mut weights,
                |_| executor.arenas.span(region),
                update,
            )?;
            (start, squares) = (end, squares + f64::from(optimizers.norm(updater)?).powi(2));
        }
        self.commit(&mut weights, true).map(|()| self.report(Some(squares.sqrt() as f32)))
    }

    /// Counts the step as completed. If `keeps_states` is true, it also writes the changed states to the store.
    fn commit(&mut self, weights: &mut Table, keeps_states: bool) -> Result<()> {
        keeps_states.then(|| self.executor.parameters.commit_states(weights, self.device())).transpose()?;
        self.counts = Counts { steps: self.counts.steps + 1, discards: 0, is_unfinished: false, ..self.counts };
        Ok(())
    }

    /// The figures of a step whose gradients had this joint norm, unless it was skipped.
    fn report(&mut self, gradient_norm: Option<f32>) -> LazyFigures {
        let optimizers = self.optimizers.as_mut().expect(ONLY_TRAINING);
        optimizers.loss_scale.iter_mut().filter(|_| gradient_norm.is_some()).for_each(|scale| scale.succeed());
        let figures = Figures::new(&self.step.tally, gradient_norm, optimizers.rate());
        self.observer.iter().for_each(|observer| observer.after_update(&figures));
        LazyFigures::Ready(figures)
    }

    /// Runs a forward pass outside any step. If `carries` is true, the states continue from the previous call, and are
    /// restored if this call fails. Otherwise the pass starts from the stored states, and its changes to them are
    /// discarded.
    pub fn evaluate(&mut self, pass: &Pass, feed: &Feed<'_>, output: Option<&mut [u8]>, carries: bool) -> Result<()> {
        let (executor, weights) = (&mut self.executor, self.weights.read());
        executor.prepare(pass)?;
        executor.parameters.check_decided(pass, &weights)?;
        if !carries {
            executor.parameters.reset();
        }
        executor.parameters.load(pass, &weights, &executor.settings.devices)?;
        carries.then(|| executor.parameters.back_up(&executor.settings.devices)).transpose()?;
        let context = executor.settings.context(self.counts.steps, RandomKey::Evaluation(self.counts.evaluations));
        self.counts.evaluations += 1;
        let given = Given { output: output.map(|bytes| &mut *bytes), ..Given::new(feed, &[]) };
        let ran = executor.run(pass, pass.compiled().forward.clone(), &weights, given, context);
        if !carries {
            return ran;
        }
        let Executor { parameters, settings: Settings { devices, .. }, .. } = executor;
        let checked = ran.and_then(|()| parameters.check_states(&devices[0], false));
        checked.or_else(|error| parameters.restore(&devices[0]).and(Err(error)))
    }

    /// Computes values that a trace reads, by a forward pass whose outputs and states go to new buffers. Each state
    /// starts from `start(source)` if that gives a buffer, and otherwise from its value before the current micro-batch.
    /// Returns the outputs in the plan's order and then the states, each with its space number.
    pub fn read<'a>(
        &mut self,
        pass: &Pass,
        key: RandomKey,
        start: impl Fn(usize) -> Option<&'a Buffer>,
    ) -> Result<Vec<(usize, Buffer)>> {
        // The read is about to overwrite what a backward that was put off needs of the arena.
        self.run_put_off()?;
        let (executor, weights, mut buffers) = (&mut self.executor, self.weights.read(), Vec::new());
        executor.prepare(pass)?;
        executor.parameters.check_decided(pass, &weights)?;
        for (position, output) in pass.compiled().plan().outputs.iter().enumerate() {
            buffers
                .push((space::given(position), executor.device().allocate(output.region.len, "a value that is read")?));
        }
        for &(id, source) in &pass.bindings.parameters {
            let own = &executor.parameters[id];
            if let (SourceKind::State(_), Some(entry)) = (&pass.goal().graph.0.sources[source].kind, own.entry) {
                let before = if own.state.has_backup { &own.state.backup } else { &weights.entries[entry].buffer };
                let purpose = format_args!("the working copy of `{}`", own.name);
                let copy = executor.device().duplicate(start(source).unwrap_or(before), purpose)?;
                buffers.push((space::source(source), copy));
            }
        }
        let context = executor.settings.context(self.counts.steps, key);
        let given = Given { buffers: &mut buffers, ..Given::default() };
        executor.run(pass, pass.compiled().forward.clone(), &weights, given, context).map(|()| buffers)
    }
}
