//! Define-by-run: the model is written inside the step, with ordinary control flow on its values.
//!
//! ```
//! use slotgrad::prelude::*;
//!
//! axes!(Batch, Feature);
//! let mut session = Session::traced().optimizer(Sgd::new(0.1)).build()?;
//! let step = session.trace()?;
//! let mut x = step.data((Batch.of(1), Feature.of(2)), &[3.0, -4.0]).linear("fc", Feature.of(2));
//! while (x * x).sum_all().scalar()? > 0.01 {
//!     x = x * 0.5;
//! }
//! let report = step.backward((x * x).sum_all())?.update()?;
//! assert!(report.loss()? <= 0.01);
//! # Result::<()>::Ok(())
//! ```

mod aside;
mod cache;
mod declarations;
mod fragment;
mod goal;
mod pipeline;
mod planner;
mod recording;
pub(crate) mod trace;
mod tracer;
mod values;
mod warnings;
mod worker;

use std::any::Any;
use std::cell::{RefCell, RefMut};
use std::fmt;
use std::marker::PhantomData;

pub(crate) use aside::Recorded;
pub use cache::CacheStats;
pub use trace::Trace;
use tracer::Tracer;

use crate::distributed::{self, Parallel, Ranks};
use crate::engine::check_group_rate;
use crate::error::{bail, ensure};
use crate::optim::Schedule;
use crate::ranks::{Mesh, Tag};
use crate::session::phase::rule::{HasUpdateRule, SessionBackward, SessionUpdate};
use crate::session::phase::{Backwarded, Evaluated, Forwarded, Given, Missing, Traced};
use crate::session::{Report, SessionBuilder};
use crate::task::Mode;
use crate::{Device, Graph, GraphBuilder, Result, Session, Weights};

const DEFAULT_CACHED_PLANS: usize = 256;
const DEFAULT_CACHED_BYTES: usize = 64 << 20;

/// Runs models that are written inside their steps. `O` says whether it has an optimizer.
///
/// Make one with [`Session::traced`]. It creates each weight when a step first declares it. Dropping it waits for the
/// steps that are queued.
pub struct TracedSession<O = Given> {
    /// The builder that records each trace. It also holds the [`Tracer`], so that a tensor can reach the tracer through
    /// its builder.
    graph: GraphBuilder,
    weights: Weights,
    device: Device,
    pub(crate) mesh: Mesh,
    optimizer: PhantomData<fn() -> O>,
}

impl Session {
    /// Starts a session for define-by-run. To train, it needs an [`optimizer`](SessionBuilder::optimizer).
    pub fn traced() -> SessionBuilder<Traced, Given, Missing> {
        let empty = crate::graph::draft::Draft::new().finish();
        SessionBuilder::<Traced, Given, Missing>::new(empty, true)
            .cached_plans(DEFAULT_CACHED_PLANS)
            .cached_bytes(DEFAULT_CACHED_BYTES)
    }
}

impl<O> SessionBuilder<Traced, Given, O> {
    /// The most memory that the cached plans may take on the host. The default is 64 MiB, for at most 256 plans.
    pub fn cached_bytes(self, bytes: usize) -> Self {
        self.with(|options| options.cached_bytes = bytes)
    }

    /// Makes the session. It has no weights of its own yet.
    pub fn build(mut self) -> Result<TracedSession<O>> {
        let options = &mut *self.0;
        let mut engine = options.join()?.agree(Tag::Building, options.engine())?;
        options.parallel.iter().try_for_each(|&parallel| distributed::start_traced(&mut engine, parallel))?;
        let (mut weights, device, mesh) =
            (engine.weights.store(), engine.device().clone(), engine.settings().mesh.clone());
        let review = options.review()?;
        engine.observer = review.clone().map(|review| review as _);
        let tracer = Tracer::new(engine, options, review);
        weights.set_settle(tracer.pipeline.settle());
        let graph = GraphBuilder::traced(Box::new(RefCell::new(tracer)));
        Ok(TracedSession { graph, weights, device, mesh, optimizer: PhantomData })
    }

    /// Trains together with the other ranks of the job, which must all build the same session and take the same steps.
    /// Their traces count as one batch, and may differ in their graphs and in the weights that they reach.
    pub fn parallel(self, parallel: Parallel) -> Self {
        self.with(|options| options.parallel = Some(parallel))
    }
}

impl<O> TracedSession<O> {
    /// Starts a step in training mode.
    ///
    /// When this returns, at most two earlier steps are still queued or running. If it had to wait for a step that
    /// failed, and no other call has returned that error, it returns the error. The steps that were queued behind the
    /// failed one are discarded.
    #[track_caller]
    pub fn trace(&mut self) -> Result<Trace<'_, Forwarded, O>> {
        let line = std::panic::Location::caller();
        self.tracer().review.iter().try_for_each(|review| review.begin_step(line))?;
        self.begin(Mode::Training).map(Trace::new)
    }

    /// Starts a trace in evaluation mode. It has values and gradients to read, but no `backward`, and changes nothing.
    pub fn trace_evaluation(&mut self) -> Result<Trace<'_, Evaluated, O>> {
        self.begin(Mode::Evaluation).map(Trace::new)
    }

    fn begin(&mut self, mode: Mode) -> Result<&GraphBuilder> {
        self.graph.clear();
        self.tracer().begin(mode).map(|()| &self.graph)
    }

    /// Waits for the steps that are queued, and gives the errors that no read has returned.
    pub fn wait(&mut self) -> Result<()> {
        self.tracer().pipeline.drain()
    }

    /// The weights and states, once the steps that are queued have run. Reading or saving them gives those steps' errors.
    pub fn weights(&self) -> &Weights {
        drop(self.tracer().pipeline.idle());
        &self.weights
    }

    /// Replaces the values of a weight or a state that exists, given in row-major order.
    pub fn set_weight(&mut self, name: &str, values: &[f32]) -> Result<()> {
        self.weights().set(name, values)
    }

    /// Freezes the weight of this name, or all in the scope of this name, later ones included, and frees their gradients
    /// and optimizer state. At least one must exist.
    pub fn freeze(&mut self, prefix: &str) -> Result<()> {
        self.tracer().set_frozen(prefix, true)
    }

    /// Undoes [`freeze`](Self::freeze).
    pub fn unfreeze(&mut self, prefix: &str) -> Result<()> {
        self.tracer().set_frozen(prefix, false)
    }

    /// Changes the rate of the default optimizer, for the steps that follow.
    pub fn set_rate(&mut self, rate: f32) -> Result<()>
    where
        O: HasUpdateRule,
    {
        self.set_group_rate(0, rate)
    }

    /// [`set_rate`](Self::set_rate) for a [group](SessionBuilder::group). The default optimizer is number 0.
    pub fn set_group_rate(&mut self, group: usize, rate: f32) -> Result<()>
    where
        O: HasUpdateRule,
    {
        let rates = &mut self.tracer().rates;
        check_group_rate(group, rates.len(), rate).map(|()| rates[group] = rate)
    }

    /// See [`Session::rates`]. It waits for the steps that are queued.
    pub fn rates(&self) -> Vec<f32>
    where
        O: HasUpdateRule,
    {
        let (steps, tracer) = (self.steps(), self.tracer());
        tracer.rates.iter().map(|rate| rate * tracer.schedule.factor(steps)).collect()
    }

    /// Replaces the schedule. It sees the steps counted from the session's first.
    pub fn set_schedule(&mut self, schedule: Schedule)
    where
        O: HasUpdateRule,
    {
        self.tracer().schedule = schedule;
    }

    /// How many steps have been completed, once those that are queued have run.
    pub fn steps(&self) -> u64 {
        self.tracer().pipeline.idle().engine.counts.steps
    }

    /// The ranks that share each batch, this one among them. It is alone unless the session is `parallel`.
    pub fn ranks(&self) -> &Ranks {
        &self.mesh.data
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The state of the cache of plans, once the steps that are queued have run.
    pub fn cache(&self) -> CacheStats {
        let mut tracer = self.tracer();
        drop(tracer.pipeline.idle());
        tracer.plans.trim()
    }

    /// Drops every cached plan. The counts of hits and misses go on.
    pub fn clear_cache(&mut self) {
        self.tracer().plans.clear();
    }

    /// A graph that declares the weights and states of its traces so far.
    pub(crate) fn declared(&self) -> Result<Graph> {
        let (declarations, fix) = (&self.tracer().declarations, "record the model once, and call `declare_weights`");
        ensure!(declarations.count() > 0, Graph, "this session has no weights yet: {fix}");
        declarations.graph(0..declarations.count())
    }

    pub(crate) fn tracer(&self) -> RefMut<'_, Tracer> {
        tracer_of(&self.graph).expect("a traced session's builder has its tracer").borrow_mut()
    }

    #[doc(hidden)]
    pub fn backward<'s, T>(&'s mut self, _loss: T) -> Result<Trace<'s, Backwarded, O>>
    where
        &'s mut Self: SessionBackward,
    {
        unreachable!("nothing meets the bound")
    }

    #[doc(hidden)]
    pub fn update<'s>(&'s mut self) -> Result<Report>
    where
        &'s mut Self: SessionUpdate,
    {
        unreachable!("nothing meets the bound")
    }
}

impl<O> fmt::Debug for TracedSession<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TracedSession").field("device", &self.device).finish_non_exhaustive()
    }
}

fn tracer_of(graph: &GraphBuilder) -> Result<&RefCell<Tracer>> {
    match graph.tracing().and_then(|tracing| (tracing as &dyn Any).downcast_ref()) {
        Some(tracer) => Ok(tracer),
        None => bail!(
            Graph,
            "a static graph has no values while it is built: mark the tensor with `output()`, or use `Session::traced`"
        ),
    }
}
