//! Sessions: a graph, its weights and a device, stepped in an order that the compiler checks.

mod builder;
mod lending;
pub(crate) mod options;
pub mod phase;
mod report;
mod starting;
mod step;
mod trial;
pub(crate) mod unchecked;
mod walk;
mod warnings;

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;

pub use builder::SessionBuilder;
use phase::rule::{HasSteps, Optimizes, SessionBackward, SessionUpdate};
use phase::{Evaluated, Inference, Kind, Training};
pub use report::Report;
pub use starting::Compression;
pub use step::{Step, Values};
pub use walk::{UpdateWalk, Walk};

use crate::distributed::Strategy;
pub use crate::engine::feed::{Feed, Seeds};
use crate::engine::{Freezing, Model, Progress, check_group_rate};
use crate::error::ensure;
use crate::graph::keys::Key;
pub use crate::inspect::{Cost, Iterations, Layer, LayerCost, MemoryReport, PlannedTensor, Profile, Stage};
use crate::optim::Schedule;
use crate::optim::average::{AVERAGE, STARTED};
use crate::ranks::Ranks;
pub use crate::weights::Weights;
use crate::{Device, Element, Graph, Number, Output, Result};

/// Runs a graph on a device. `K` is what the session is for: training unless it says otherwise.
///
/// Make one with [`Session::builder`], [`Session::gradient`] or [`Session::inference`]. It plans and allocates when it
/// is built; after that a step allocates nothing, except to plan for sizes that it has not seen.
pub struct Session<K = Training> {
    pub(crate) built: Box<Built>,
    kind: PhantomData<K>,
}

/// What a session holds, whatever its kind.
pub(crate) struct Built {
    pub model: Box<Model>,
    report: MemoryReport,
    /// `None` unless the session trains.
    pub reviewed: Option<warnings::Reviewed>,
    adaptation: Option<std::sync::Arc<crate::lora::Adaptation>>,
    strategy: Option<Strategy>,
}

impl Built {
    fn evaluate(
        &mut self,
        feed: &Feed<'_>,
        outputs: impl IntoIterator<Item = Key>,
        buffer: Option<&mut [u8]>,
    ) -> Result<()> {
        self.model.evaluate(feed, outputs, buffer)?;
        self.reviewed.iter().try_for_each(|reviewed| reviewed.evaluate_on(&self.model, feed))
    }
}

impl<K: Kind> Session<K> {
    /// Starts a step: runs the graph on `feed`, and keeps what backward needs.
    #[track_caller]
    pub fn forward<'s, 'f>(&'s mut self, feed: &Feed<'f>) -> Result<Step<'s, 'f, K::Forwarded>>
    where
        K: HasSteps,
    {
        let (Built { model, reviewed, .. }, line) = (&mut *self.built, Location::caller());
        reviewed.iter().try_for_each(|reviewed| reviewed.begin_step(model, feed, line))?;
        model.forward(feed)?;
        model.engine.reach(Progress::Forwarded);
        Ok(Step::new(model, feed.clone()))
    }

    /// Computes `outputs`, which is one output, a tuple or a slice, in evaluation mode. Only what they depend on runs,
    /// and only that needs feeding.
    pub fn evaluate(&mut self, feed: &Feed<'_>, outputs: impl Outputs) -> Result<Step<'_, 'static, Evaluated>> {
        self.built.evaluate(feed, outputs.keys(), None)?;
        Ok(Step::new(&mut self.built.model, Feed::new()))
    }

    /// [`evaluate`](Self::evaluate) for one output, whose values it gives at once.
    pub fn predict<S, E: Element>(&mut self, feed: &Feed<'_>, output: Output<S, E>) -> Result<Values<'_, E>> {
        self.built.evaluate(feed, [output.0], None)?;
        Values::read(&self.built.model, output.0)
    }

    /// [`predict`](Self::predict) into the caller's buffer, which the last kernel writes directly.
    pub fn predict_into<S, E: Number>(
        &mut self,
        feed: &Feed<'_>,
        output: Output<S, E>,
        values: &mut [E],
    ) -> Result<()> {
        self.built.evaluate(feed, [output.0], Some(E::to_bytes_mut(values)))
    }

    /// The weights and states, to read them or to share them with another session.
    pub fn weights(&self) -> &Weights {
        &self.built.model.engine.weights
    }

    /// Replaces the values of a weight or a state, given in row-major order.
    pub fn set_weight(&mut self, name: &str, values: &[f32]) -> Result<()> {
        self.weights().set(name, values)
    }

    /// Freezes the weights that a [pattern](SessionBuilder::freeze) chooses, and frees their gradients and optimizer state.
    /// The batch norms in such a scope keep their running statistics from then on, and use them.
    pub fn freeze(&mut self, prefix: &str) -> Result<()>
    where
        K: HasSteps,
    {
        self.set_frozen(prefix, true)
    }

    /// Undoes [`freeze`](Self::freeze). The optimizer starts afresh for these weights, and goes on for the others.
    pub fn unfreeze(&mut self, prefix: &str) -> Result<()>
    where
        K: HasSteps,
    {
        self.set_frozen(prefix, false)
    }

    fn set_frozen(&mut self, prefix: &str, frozen: bool) -> Result<()> {
        self.built
            .model
            .check_prefix(prefix)
            .and_then(|()| self.set_freezing(self.built.model.freezing.with(prefix, frozen)))
    }

    pub(crate) fn set_freezing(&mut self, freezing: Freezing) -> Result<()> {
        if freezing != self.built.model.freezing {
            self.built.model.set_freezing(freezing)?;
            self.built.report = MemoryReport::of(&self.built.model);
        }
        Ok(())
    }

    /// Changes the rate of the default optimizer. The schedule still multiplies it, and no plan is made again.
    pub fn set_rate(&mut self, rate: f32) -> Result<()>
    where
        K: Optimizes,
    {
        self.set_group_rate(0, rate)
    }

    /// [`set_rate`](Self::set_rate) for a [group](SessionBuilder::group). The default optimizer is number 0.
    pub fn set_group_rate(&mut self, group: usize, rate: f32) -> Result<()>
    where
        K: Optimizes,
    {
        let rates = &mut self.built.model.engine.optimizers_mut().rates;
        check_group_rate(group, rates.len(), rate).map(|()| rates[group] = rate)
    }

    /// The rate of each optimizer in the next update, with the schedule's factor. The default optimizer's comes first, and
    /// those of the [groups](SessionBuilder::group) follow.
    pub fn rates(&self) -> Vec<f32>
    where
        K: Optimizes,
    {
        let optimizers = self.built.model.engine.optimizers();
        optimizers.rates.iter().map(|rate| rate * optimizers.schedule.factor(self.steps())).collect()
    }

    /// A copy of the weights and states, in which each weight that learns is its moving
    /// [average](SessionBuilder::average_weights). Share it with an inference session, to predict with it or to save it.
    pub fn averaged_weights(&self) -> Result<Weights>
    where
        K: Optimizes,
    {
        let engine = &self.built.model.engine;
        let is_sharded = engine.executor.parameters.iter().any(|parameter| parameter.owner.is_some());
        ensure!(!is_sharded, Setting, "with a sharded optimizer no rank has all averages: do not shard it");
        let (weights, mut has_average) = (self.weights().snapshot(self.device())?, false);
        for entry in &mut weights.write().entries {
            let state = |name: &str| engine.optimizers().states.entry(&format!("{}.{name}", entry.name));
            let Some((average, started)) = state(AVERAGE).zip(state(STARTED)) else { continue };
            has_average = true;
            if started.buffer.floats()? != [0.0] {
                entry.buffer.copy_from(&average.buffer)?;
            }
        }
        ensure!(has_average, Setting, "this session keeps no average: call `average_weights` on its builder");
        Ok(weights)
    }

    /// Replaces the schedule. It sees the steps counted from the session's first.
    pub fn set_schedule(&mut self, schedule: Schedule)
    where
        K: Optimizes,
    {
        self.built.model.engine.optimizers_mut().schedule = schedule;
    }

    /// How many steps have been completed.
    pub fn steps(&self) -> u64 {
        self.built.model.engine.counts.steps
    }

    /// The graph.
    pub fn graph(&self) -> &Graph {
        &self.built.model.whole
    }

    /// The ranks that share each batch, this one among them. It is alone unless the session is
    /// [`parallel`](SessionBuilder::parallel), and ranks that split the model see the same samples, so they count as one.
    pub fn ranks(&self) -> &Ranks {
        &self.built.model.engine.settings().mesh.data
    }

    /// The strategy that it was given, or that [`Parallel::auto`](crate::distributed::Parallel::auto) has found.
    pub fn strategy(&self) -> Option<&Strategy> {
        self.built.strategy.as_ref()
    }

    /// The device: the first, if the graph is partitioned.
    pub fn device(&self) -> &Device {
        self.built.model.engine.device()
    }

    /// The memory of a step at the largest sizes.
    pub fn memory_report(&self) -> &MemoryReport {
        &self.built.report
    }

    /// Times each layer in steps on `feed`, and gives the medians. An inference session evaluates all outputs that the
    /// feed allows, and a gradient session seeds them with ones.
    ///
    /// The steps run on copies of the weights and the optimizers' state, which the device's limit does not count. So those, the running
    /// statistics, the count of steps and the random streams stay as they are.
    pub fn profile(&mut self, feed: &Feed<'_>, iterations: Iterations) -> Result<Profile> {
        crate::inspect::profile(&mut self.built.model, feed, iterations)
    }

    #[doc(hidden)]
    pub fn backward<'s>(&'s mut self) -> Result<Step<'s, 'static, phase::Backwarded>>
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

impl Session<Inference> {
    /// Forgets what earlier calls did to the states, such as a key-value cache, which an inference session carries
    /// from one call to the next.
    pub fn reset_state(&mut self) {
        self.built.model.engine.executor.parameters.reset();
    }
}

impl<K> fmt::Debug for Session<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Session");
        fields
            .field("device", self.built.model.engine.device())
            .field("steps", &self.built.model.engine.counts.steps)
            .finish_non_exhaustive()
    }
}

/// The outputs that [`Session::evaluate`] is asked for: one, a tuple of up to six, or a slice.
#[diagnostic::on_unimplemented(
    message = "`evaluate` takes the keys of outputs, but this is a `{Self}`",
    note = "call `output()` on a tensor before `build()`, and pass that key, or a tuple of such keys"
)]
pub trait Outputs: sealed::Keys {}

mod sealed {
    pub trait Keys {
        fn keys(self) -> impl IntoIterator<Item = super::Key>;
    }
}

macro_rules! outputs {
    ($([$($generics:tt)*] $type:ty, |$this:ident| $keys:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Outputs for $type {}

        impl<$($generics)*> sealed::Keys for $type {
            fn keys(self) -> impl IntoIterator<Item = Key> {
                let $this = self;
                $keys
            }
        }
    )*};
    (tuples $([$($shape:ident $element:ident $index:tt)+])*) => {
        outputs! { $([$($shape, $element),+] ($(Output<$shape, $element>,)+), |this| [$(this.$index.0),+];)* }
    };
}

outputs! {
    [S, E] Output<S, E>, |this| [this.0];
    [S, E] &[Output<S, E>], |this| this.iter().map(|output| output.0);
}

outputs! { tuples
    [S0 E0 0 S1 E1 1]
    [S0 E0 0 S1 E1 1 S2 E2 2]
    [S0 E0 0 S1 E1 1 S2 E2 2 S3 E3 3]
    [S0 E0 0 S1 E1 1 S2 E2 2 S3 E3 3 S4 E4 4]
    [S0 E0 0 S1 E1 1 S2 E2 2 S3 E3 3 S4 E4 4 S5 E5 5]
}
