//! Turns what a trace has recorded into passes that the engine can run.
//!
//! A traced step goes through three stages, which overlap from step to step. This is the first, and runs on the
//! caller's thread. The second makes the plan (`planner.rs`), and the third runs it on the device's queue
//! (`worker.rs`). A *read* is a call such as `value()`, which computes one tensor in the middle of a trace and waits
//! for it.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use super::cache::Plans;
use super::declarations::Declarations;
use super::fragment::Fragment;
use super::goal::{SourceFlags, complete};
use super::pipeline::{Outcome, Pipeline, Queued};
use super::planner::PlannerThread;
use super::recording::Recording;
use super::worker::{BatchId, run_batch};
use crate::builder::Tracing;
use crate::device::Buffer;
use crate::distributed::Parallel;
use crate::engine::{Bindings, Engine, Executable, Freezing, LazyFigures, Pass, PassGoal, Progress, Settings, Value};
use crate::error::{bail, ensure, listed};
use crate::graph::draft::check_rules;
use crate::graph::{Definition, GraphData, Node, SourceKind, ValueId};
use crate::optim::Schedule;
use crate::plan::space;
use crate::review::Review;
use crate::session::options::Options;
use crate::task::Mode;
use crate::task::signature::Argument;
use crate::weights::{Initialisation, Provenance};
use crate::{Graph, Result, Weights};

pub(crate) struct Tracer {
    pub(super) settings: Arc<Settings>,
    pub(super) store: Weights,
    /// The checks that warn of likely mistakes. `None` without an optimizer.
    pub review: Option<Arc<Review>>,
    /// `None` unless other ranks share each batch.
    parallel: Option<Parallel>,
    pub(super) pipeline: Pipeline,
    pub(super) plans: Plans,
    planner: PlannerThread,
    pub declarations: Declarations,
    /// The nodes of the first trace that was recorded only to declare the weights, and how many it declared.
    pub declared_model: Option<(Vec<Node>, usize)>,
    /// The learning rates that the next update is sent with. The list is empty without an optimizer.
    pub rates: Vec<f32>,
    pub(super) schedule: Schedule,
    pub evaluations: u64,
    /// `is_seeded` says whether the user has given a seed, and `has_checked_groups` whether each optimizer group has
    /// been seen to choose a weight.
    is_seeded: bool,
    has_checked_groups: bool,
    batch: BatchId,
    pub(super) step: Recording,
}

/// The results that a fragment's plan is asked for, as values of the trace. The `outputs` must be computed. The
/// `spare_outputs` are kept for later reads if the plan computes them anyway.
#[derive(Default)]
struct Wanted<'a> {
    outputs: &'a [ValueId],
    spare_outputs: &'a [ValueId],
    loss: Option<ValueId>,
}

impl Tracing for RefCell<Tracer> {
    fn end_scope(&self, values: Range<ValueId>) {
        self.borrow_mut().step.end_scope(values);
    }
}

impl Tracer {
    pub(super) fn new(engine: Engine, options: &Options, review: Option<Arc<Review>>) -> Self {
        Self {
            review,
            settings: Arc::new(engine.settings().clone()),
            store: engine.weights.store(),
            parallel: options.parallel.filter(|_| engine.reducer.is_some()),
            plans: Plans::new(options.cached_plans, options.cached_bytes),
            planner: PlannerThread::default(),
            declarations: Declarations::new(options.frozen.clone()),
            declared_model: None,
            rates: engine.optimizers.as_ref().map_or(Vec::new(), |optimizers| optimizers.rates.clone()),
            schedule: options.schedule.clone(),
            evaluations: 0,
            is_seeded: options.seed.is_some(),
            has_checked_groups: false,
            batch: BatchId { trace: 0, number: 0, mode: Mode::Training },
            step: Recording::default(),
            pipeline: Pipeline::new(engine),
        }
    }

    /// How many traces have been begun.
    pub fn traces(&self) -> u64 {
        self.batch.trace
    }

    /// Waits for the queued steps, and tells whether a trace after the first `traces` has completed its step. The
    /// errors of those steps are dropped, and no later call returns them.
    pub fn has_stepped_after(&mut self, traces: u64) -> bool {
        _ = self.pipeline.drain();
        self.pipeline.idle().completed > traces
    }

    /// Forgets the last trace, and waits until the pipeline has room for another.
    pub(super) fn begin(&mut self, mode: Mode) -> Result<()> {
        let number = if mode == Mode::Training { 0 } else { self.evaluations };
        self.evaluations += u64::from(mode == Mode::Evaluation);
        (self.batch, self.step) = (BatchId { trace: self.batch.trace + 1, number, mode }, Recording::default());
        self.declarations.forget_trace();
        self.plans.trim();
        self.pipeline.make_room()
    }

    /// Takes note of the nodes, weights and states that have been recorded since the last call.
    pub(super) fn catch_up(&mut self, trace: &GraphData) -> Result<()> {
        self.step.scan(trace);
        ensure!(trace.variables.is_empty(), Size, "a trace has no variable axes: give `of` the size that the data has");
        // A session with no optimizer and no seed that evaluates is treated like an inference session: nobody has
        // chosen the initial values of the weights that it creates.
        let is_nobody = self.rates.is_empty() && !self.is_seeded && self.batch.mode == Mode::Evaluation;
        let provenance = if is_nobody { Provenance::Nobody } else { self.settings.drawing.provenance };
        self.declarations.link(trace, &mut self.pipeline, Initialisation { provenance, ..self.settings.drawing })
    }

    /// Waits for the steps that are queued, and gives their errors.
    pub(super) fn wait(&mut self) -> Result<()> {
        self.flush().and_then(|()| self.pipeline.drain())
    }

    /// Waits for the queued steps, and if they have succeeded, calls `work` with the engine. The engine has the
    /// caller's latest rates and schedule by then. In a parallel session, all ranks must call this.
    pub fn with_engine<T>(&mut self, work: impl FnOnce(&mut Engine, &mut Declarations) -> Result<T>) -> Result<T> {
        self.pipeline.drain()?;
        let engine = &mut self.pipeline.idle().engine;
        self.parallel.iter().try_for_each(|&parallel| self.declarations.share(engine, parallel))?;
        engine.counts.evaluations = self.evaluations;
        engine.optimizers_mut().set_rates(&self.rates, &self.schedule);
        work(engine, &mut self.declarations)
    }

    /// Computes `value` and returns its bytes. Values that earlier reads have kept are not computed again.
    pub(super) fn read(&mut self, trace: &GraphData, value: ValueId) -> Result<Value> {
        self.catch_up(trace)?;
        self.review_read(trace, self.batch.mode)?;
        self.collect_results()?;
        if let Some(held) = self.step.held(trace, value) {
            self.step.kept.entry(value).and_modify(|(_, was_read)| *was_read = true);
            return Ok(held);
        }
        let fragment = self.step.fragment_for(trace, value);
        let mut spare_outputs = self.step.worth_keeping(&fragment);
        spare_outputs.retain(|&spare| spare != value);
        let pass = self.pass(&fragment, Wanted { outputs: &[value], spare_outputs: &spare_outputs, loss: None })?;
        let of_source = |source: usize| fragment.value(pass.goal().graph.0.sources[source].value);
        let start = |source: usize| {
            let &(state, after) = fragment.starts.iter().find(|(state, _)| *state == of_source(source))?;
            self.step.kept_state(state, after)
        };
        let mut worker = self.pipeline.idle();
        let mut buffers = worker.turn_to(self.batch).and_then(|key| worker.engine.read(&pass, key, start))?.into_iter();
        let mut asked = None;
        for (output, (_, buffer)) in pass.compiled().plan().outputs.iter().zip(&mut buffers) {
            let (value, held) = (fragment.value(output.value), Value::Device(Arc::new(buffer)));
            // A weight is not kept, since it changes.
            self.step.kept.extend(trace.producer(value).map(|_| (value, (held.clone(), asked.is_none()))));
            asked.get_or_insert(held);
        }
        buffers.for_each(|(place, state)| self.step.keep_state(&fragment, of_source(space::index(place)), state));
        self.plans.trim();
        Ok(asked.expect("the plan's first output is the one that was asked for"))
    }

    /// Prepares the backward pass of the present micro-batch, and has its plan made. The pass is queued later, in one
    /// job with whatever follows it, such as the update. Without an optimizer it is queued at once.
    pub(super) fn backward(&mut self, trace: &GraphData, loss: ValueId) -> Result<()> {
        self.reach(Progress::Closed);
        self.catch_up(trace)?;
        self.declarations.start_run();
        self.declarations.check_frozen(&self.store)?;
        self.check_groups()?;
        check_rules(trace)?;
        self.review_step(trace, loss)?;
        let step = &self.step;
        let marked = trace.outputs[step.first_output..].iter().map(|(_, value)| *value);
        let outputs = Vec::from_iter([loss].into_iter().chain(marked.filter(|&value| value != loss)));
        let mut effects = Vec::from_iter(step.history.values().filter_map(|nodes| nodes.last().copied()));
        effects.sort_unstable();
        let fragment =
            Fragment::new(trace, &outputs, effects, |value| step.is_settled(trace, value), &step.history, |_, _| false);
        let pass = self.pass(&fragment, Wanted { outputs: &outputs, loss: Some(loss), ..Wanted::default() })?;
        if self.step.first_loss.is_some() || self.parallel.is_some() {
            pass.objective().check_splittable(&self.settings.devices[0])?;
        }
        match &self.step.first_loss {
            Some(first) => pass.objective().loss().check_fits(first.loss())?,
            None => self.step.first_loss.clone_from(&pass.goal().objective),
        }
        self.step.kept.retain(|_, (_, was_read)| *was_read);
        (self.step.unsent, self.step.results, self.step.sent) = (Some(pass), outputs, None);
        self.step.is_over |= self.rates.is_empty();
        self.reach(Progress::Backwarded);
        if self.rates.is_empty() { self.flush() } else { Ok(()) }
    }

    /// Fails if an optimizer group chooses none of the weights declared so far. After its first success it checks no
    /// more.
    fn check_groups(&mut self) -> Result<()> {
        if !self.has_checked_groups {
            let optimizers = &self.pipeline.idle().engine.optimizers;
            let checked = optimizers.iter().try_for_each(|own| own.check_groups(&self.declarations.weights()));
            checked.map_err(|error| error.within("of the weights that traces have declared so far"))?;
            self.has_checked_groups = true;
        }
        Ok(())
    }

    /// Starts another micro-batch.
    pub(super) fn accumulate(&mut self, trace: &GraphData) -> Result<()> {
        self.step.first_loss.iter().try_for_each(|first| first.check_splittable(&self.settings.devices[0]))?;
        self.flush()?;
        self.step.next_batch(trace);
        self.batch.number += 1;
        self.plans.trim();
        self.pipeline.make_room()
    }

    /// Sums the gradients over the ranks that share the batch, if there are any.
    pub(super) fn reduce(&mut self) -> Result<()> {
        let Some(parallel) = self.parallel else { return Ok(()) };
        self.flush()?;
        self.declarations.share(&mut self.pipeline.idle().engine, parallel)?;
        let (rates, schedule) = (self.rates.clone(), self.schedule.clone());
        let queued = self.submit(move |engine, _| {
            engine.optimizers_mut().set_rates(&rates, &schedule);
            engine.reduce()
        });
        queued.map(drop)
    }

    pub(super) fn update(&mut self) -> Result<LazyFigures> {
        self.step.is_over = true;
        self.reach(Progress::Updated);
        self.reduce()?;
        let (clipping, rates, schedule) = (self.step.clipping, self.rates.clone(), self.schedule.clone());
        let queued = self.submit(move |engine, outcome| {
            engine.optimizers_mut().set_rates(&rates, &schedule);
            engine.step.clipping = clipping;
            engine.update()?.wait().map(|figures| outcome.figures = Some(figures))
        })?;
        let get = move |waits| if waits || queued.is_done() { Ok(queued.read()?.figures) } else { Ok(None) };
        Ok(LazyFigures::Queued(Arc::new(get)))
    }

    /// Freezes or unfreezes the weights that `prefix` names.
    pub(super) fn set_frozen(&mut self, prefix: &str, frozen: bool) -> Result<()> {
        self.declarations.check_prefix(prefix, &self.store)?;
        self.set_freezing(self.declarations.freezing.with(prefix, frozen))
    }

    /// Freezes these weights for the steps that follow, and frees their gradients and optimizer state.
    pub fn set_freezing(&mut self, freezing: Freezing) -> Result<()> {
        self.pipeline.drain()?;
        let Engine { executor, optimizers, .. } = &mut self.pipeline.idle().engine;
        let frozen = executor.parameters.iter_mut().filter(|parameter| freezing.has(&parameter.name));
        frozen.for_each(|parameter| parameter.gradient = Buffer::default());
        if let Some(optimizers) = optimizers {
            optimizers.states.retain(|_, entry| !freezing.has(&entry.name));
            optimizers.updaters.clear();
        }
        self.declarations.set_freezing(freezing);
        Ok(())
    }

    /// The gradient of a weight over the micro-batches so far. `None` if none has reached it.
    pub(super) fn gradient(&mut self, weight: &str) -> Result<Option<Vec<f32>>> {
        self.reach(Progress::Closed);
        self.wait()?;
        let is_stored = self.store.read().find(weight).is_some();
        ensure!(is_stored, Name, "there is no weight `{weight}`: there are {}", listed(self.store.names()));
        self.collect_results()?;
        self.declarations.named(weight).map_or(Ok(None), |id| self.pipeline.idle().engine.gradient(id))
    }

    /// Sends the backward pass that has been prepared, if there is one.
    fn flush(&mut self) -> Result<()> {
        if self.step.unsent.is_some() { self.submit(|_, _| Ok(())).map(drop) } else { Ok(()) }
    }

    /// Queues one job that runs the prepared backward pass, if there is one, and calls `then`. In a parallel session
    /// this also waits for the job, since its collectives must keep their order with the caller's.
    fn submit(
        &mut self,
        then: impl FnOnce(&mut Engine, &mut Outcome) -> Result<()> + Send + 'static,
    ) -> Result<Queued> {
        let (pass, kept) = (self.step.unsent.take(), self.step.results.len());
        let has_pass = pass.is_some();
        let queued = self.pipeline.submit(self.batch, move |engine| {
            let outputs = pass.map_or(Ok(Vec::new()), |pass| run_batch(engine, &pass, kept))?;
            let mut outcome = Outcome { outputs, figures: None };
            then(engine, &mut outcome).map(|()| outcome)
        })?;
        if has_pass {
            self.step.sent = Some(queued.clone());
        }
        self.parallel.map(|_| queued.read()).transpose()?;
        Ok(queued)
    }

    /// Waits for the backward pass of the present micro-batch, if it has had one, and keeps its outputs.
    fn collect_results(&mut self) -> Result<()> {
        self.flush()?;
        if let Some(sent) = &self.step.sent {
            let outputs = sent.outcome()?.outputs.iter().map(|held| (held.clone(), true));
            self.step.kept.extend(std::mem::take(&mut self.step.results).into_iter().zip(outputs));
        }
        Ok(())
    }

    /// Binds each source of a fragment to a parameter, or to the bytes that it has in this trace.
    fn bind(&self, fragment: &Fragment<'_>) -> Result<Bindings> {
        let (trace, step) = (fragment.trace, &self.step);
        if let Some(early) = fragment.nodes.first().filter(|node| node.id < step.first_node) {
            let message =
                "its result belongs to an earlier micro-batch: read it before `accumulate`, and pass it on as data";
            return Err(early.blame(crate::Error::new(crate::ErrorKind::Graph, message)));
        }
        let origins = fragment.nodes.iter().map(|node| node.origin.clone()).collect();
        let mut bindings = Bindings { origins, ..Bindings::default() };
        for (index, value) in fragment.sources().enumerate() {
            match (&trace.values[value].definition, step.held(trace, value)) {
                (&Definition::Source(source), _) if trace.sources[source].is_stored() => {
                    bindings.parameters.push((self.declarations.id(source), index))
                }
                (_, Some(held)) => bindings.values.push((index, held)),
                _ => bail!(Feed, "a trace has no feed, so it cannot use `input`: give it the values with `data`"),
            }
        }
        bindings.parameters.sort_unstable();
        let has_moved = |node: &&Node| node.draws() || node.signature().takes(Argument::StepCount);
        ensure!(
            !step.is_over || (bindings.parameters.is_empty() && !fragment.nodes.iter().any(has_moved)),
            Graph,
            "this step is over, so what it has not kept cannot be computed again: call `output()` on the tensor before `backward`"
        );
        Ok(bindings)
    }

    /// Finds the plan of a fragment in the cache, or has a new one made, and binds it to this trace.
    fn pass(&mut self, fragment: &Fragment<'_>, wanted: Wanted<'_>) -> Result<Pass> {
        let (bindings, trace, step, mode) = (self.bind(fragment)?, fragment.trace, &self.step, self.batch.mode);
        let has_data = fragment.sources().any(|value| step.data.binary_search(&value).is_ok());
        let is_input = |value: ValueId| match trace.source_of(value) {
            Some(source) if source.is_stored() => false,
            Some(source) => step.data.binary_search(&value).is_ok() || (!has_data && trace.type_of(source).rank() > 0),
            None => true,
        };
        let has_backward = wanted.loss.is_some();
        let flags = |value: ValueId| {
            let Definition::Source(source) = trace.values[value].definition else {
                return SourceFlags { was_read: has_backward, ..SourceFlags::default() };
            };
            let is_frozen = || self.declarations.is_frozen(self.declarations.id(source));
            let is_statistic = || fragment.nodes.iter().flat_map(|node| node.statistics()).any(|own| own == value);
            let kind = &trace.sources[source].kind;
            SourceFlags {
                is_learned: has_backward && matches!(kind, SourceKind::Weight(_)) && !is_frozen(),
                is_frozen: matches!(kind, SourceKind::State(_)) && is_frozen() && is_statistic(),
                was_read: false,
            }
        };
        let flags = Vec::from_iter(fragment.sources().map(flags));
        let numbers = |values: &[ValueId]| Vec::from_iter(values.iter().filter_map(|&value| fragment.number(value)));
        let outputs = [numbers(wanted.outputs), fragment.effects.clone()].concat();
        let (spare_outputs, seeds) = (numbers(wanted.spare_outputs), numbers(wanted.loss.as_slice()));
        let structure = fragment.structure(is_input, &self.settings.batching.axes).map(|mut structure| {
            [&outputs, &spare_outputs, &seeds].iter().for_each(|values| structure.list(values.iter().copied()));
            structure.list(flags.iter().map(SourceFlags::bits));
            structure.number(usize::from(mode == Mode::Training));
            structure
        });
        let (executable, is_new) = self.plans.find(structure, || {
            let graph = Graph(Arc::new(fragment.graph(is_input)));
            let goal = PassGoal { outputs, spare_outputs, seeds, ..PassGoal::new(graph, mode) };
            Executable::new(complete(goal, &flags, &self.settings), &self.settings)
        });
        // A read must wait for its plan anyway, so it plans on the caller's thread. Only a backward pass is planned
        // ahead.
        if is_new && has_backward {
            self.planner.start(&executable);
        }
        Ok(Pass::new(executable, Arc::new(bindings)))
    }
}
