//! The settings of a session.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::options::Options;
use super::phase::rule::{HasGradient, HasLoss, HasUpdateRule, Optimizes, Scalar};
use super::phase::{Given, Gradient, Inference, Kind, Missing, Training, UpdateInBackward};
use super::warnings::Reviewed;
use super::{Built, MemoryReport, Session, Weights};
use crate::device::Watch;
use crate::distributed::{Parallel, Strategy};
use crate::engine::Group;
use crate::error::Origin;
use crate::graph::names::chooses;
use crate::optim::{Optimizer, Schedule};
use crate::plan::Placement;
use crate::task::Mode;
use crate::{Axis, Device, Graph, Optimization, Output, Precision, Result};

/// The settings of a [`Session`] of the kind `K`. `L` and `O` say whether it has its loss and its optimizer.
///
/// A clone builds a session with weights of its own, unless a store was given with [`weights`](Self::weights).
#[must_use = "call `build()` to get the session"]
pub struct SessionBuilder<K, L = Given, O = Given>(pub(crate) Box<Options>, PhantomData<(K, L, O)>);

impl Session<Training> {
    /// Starts a training session. It needs a [`loss`](SessionBuilder::loss) and an
    /// [`optimizer`](SessionBuilder::optimizer).
    pub fn builder(graph: Graph) -> SessionBuilder<Training, Missing, Missing> {
        SessionBuilder::new(graph, true)
    }
}

impl Session<Gradient> {
    /// Starts a session that gives the gradients of weights and inputs, from a seed for each output.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Feature);
    /// let g = GraphBuilder::new();
    /// let (input, x) = g.input("x", (Feature.of(2),));
    /// let square = (x * x).output();
    /// let mut session = Session::gradient(g.build()?).build()?;
    /// let step = session.forward(&Feed::new().with(input, &[3.0, -1.0]))?;
    /// let step = step.backward_from(&Seeds::new().with(square, &[1.0, 1.0]))?;
    /// assert_eq!(step.input_gradient(input)?, [6.0, -2.0]);
    /// # Result::<()>::Ok(())
    /// ```
    pub fn gradient(graph: Graph) -> SessionBuilder<Gradient> {
        SessionBuilder::new(graph, true)
    }
}

impl Session<Inference> {
    /// Starts a session that only evaluates. It has no gradients, no optimizer state and no saved activations.
    pub fn inference(graph: Graph) -> SessionBuilder<Inference> {
        SessionBuilder::new(graph, false)
    }
}

impl<K, L, O> SessionBuilder<K, L, O> {
    pub(crate) fn new(graph: Graph, has_backward: bool) -> Self {
        Self(Box::new(Options::new(graph, has_backward)), PhantomData)
    }

    pub(crate) fn with<NewK, NewL, NewO>(
        mut self,
        change: impl FnOnce(&mut Options),
    ) -> SessionBuilder<NewK, NewL, NewO> {
        change(&mut self.0);
        SessionBuilder(self.0, PhantomData)
    }

    /// The output to minimize. Any scalar expression will do.
    #[track_caller]
    pub fn loss<S: Scalar, E: HasGradient>(self, loss: Output<S, E>) -> SessionBuilder<K, Given, O>
    where
        K: Optimizes + Kind,
    {
        let origin = Origin::caller();
        self.with(|options| options.loss = Some((loss.0, origin)))
    }

    /// The optimizer of every weight that is in no [`group`](Self::group).
    #[track_caller]
    pub fn optimizer(self, optimizer: impl Optimizer) -> SessionBuilder<K, L, Given>
    where
        K: Optimizes,
    {
        let origin = Origin::caller();
        self.with(|options| {
            options.warnings.optimizer_line = origin.clone();
            options.groups.retain(|group| group.selector.is_some());
            options.groups.insert(0, Group { selector: None, optimizer: Arc::new(optimizer), origin });
        })
    }

    /// Gives the weights that `selector` chooses, by their name and sizes, an optimizer of their own. A weight belongs
    /// to the first group that chooses it. Groups are numbered from 1, and one that chooses nothing is an error.
    #[track_caller]
    pub fn group(
        self,
        selector: impl Fn(&str, &[usize]) -> bool + Send + Sync + 'static,
        optimizer: impl Optimizer,
    ) -> Self
    where
        K: Optimizes,
    {
        let group =
            Group { selector: Some(Arc::new(selector)), optimizer: Arc::new(optimizer), origin: Origin::caller() };
        self.with(|options| options.groups.push(group))
    }

    /// [`group`](Self::group) for the weights that a [pattern](Self::freeze) chooses.
    #[track_caller]
    pub fn group_of(self, pattern: impl Into<String>, optimizer: impl Optimizer) -> Self
    where
        K: Optimizes,
    {
        let pattern = pattern.into();
        self.group(move |name, _| chooses(&pattern, name), optimizer)
    }

    /// Multiplies every optimizer's rate by a factor that depends on the step.
    #[track_caller]
    pub fn schedule(self, schedule: Schedule) -> Self
    where
        K: Optimizes,
    {
        let line = Some(Origin::caller());
        self.with(|options| (options.schedule, options.warnings.schedule_line) = (schedule, line))
    }

    /// Names an axis that counts samples, along which a batch is cut into micro-batches and shared among ranks. Call it
    /// once for each such axis. Without it that is `Batch`, or else the first axis of each input.
    pub fn samples<A: Axis>(self, _axis: A) -> Self
    where
        K: Optimizes,
    {
        self.with(|options| options.settings.batching.axes.push(A::NAME))
    }

    /// Trains on the plain mean of the micro-batches' and the ranks' own losses, in place of the loss of one large batch.
    /// A loss in which samples meet each other, as in a contrastive one, needs this for accumulation or data parallelism.
    pub fn average_losses(self) -> Self
    where
        K: Optimizes,
    {
        self.with(|options| options.settings.batching.averages = true)
    }

    /// Freezes the weights that a pattern chooses: they get no gradient and no optimizer state, and nothing is saved for
    /// them. The batch norms among them keep their running statistics, and use them.
    ///
    /// A pattern chooses the weight of its name, or all in the scope of that name. In it, `*` stands for any characters,
    /// and `|` separates alternatives, as in `embeddings|*.bias`.
    #[track_caller]
    pub fn freeze(self, prefix: impl Into<String>) -> Self {
        let origin = Origin::caller();
        self.with(|options| options.frozen.push((prefix.into(), origin)))
    }

    /// Where to run. The default is [`Device::cpu`].
    pub fn device(self, device: Device) -> Self {
        self.with(|options| options.place(vec![device], Placement::default()))
    }

    /// Mixed precision: matrix products, convolutions, attention and recurrences round their operands to `precision`.
    /// With [`Precision::Bf16`] a CPU also stores large activations and their gradients so. Sums, weights and outputs stay `f32`.
    ///
    /// With [`Precision::F16`] a training session scales the loss, so that small gradients survive. A step whose
    /// gradients overflow is [skipped](super::Report::is_skipped), and the scale is halved.
    pub fn precision(self, precision: Precision) -> Self {
        self.with(|options| options.precision = precision)
    }

    /// Checks what each operator writes, and makes the first NaN an error that names its operator and source line.
    /// If that NaN comes from an infinity, or a loss or a gradient is infinite, it names the operator that made the infinity.
    /// Nothing is then fused or computed in place, so this is for finding a fault.
    pub fn locate_nan(self) -> Self {
        self.with(|options| options.settings.watch = Watch::Nan)
    }

    /// Decides the first values of the weights, and every random draw. The default is 0, but an inference session
    /// predicts from random weights only if it is given a seed.
    pub fn seed(self, seed: u64) -> Self {
        self.with(|options| options.seed = Some(seed))
    }

    /// Shares each weight and state that `weights` has by name, and adds the others to it. An inference session adds
    /// nothing to a filled store: a weight that it lacks is an error, and such a state stays the session's own.
    pub fn weights(self, weights: &Weights) -> Self {
        self.with(|options| options.weights = Some(weights.clone()))
    }

    /// The passes that the planner may use. The default is [`Optimization::ALL`].
    pub fn optimizations(self, optimizations: &[Optimization]) -> Self {
        self.with(|options| options.settings.optimizations = optimizations.to_vec())
    }

    /// Limits the [transient memory](MemoryReport::transient) of a step. The planner recomputes as little as will meet
    /// the limit; one that cannot be met is an error, which states the least that can.
    pub fn memory_budget(self, bytes: usize) -> Self {
        self.with(|options| options.settings.budget = Some(bytes))
    }

    /// How many plans to keep, each for its own sizes and outputs. All share one arena. The default is 32.
    pub fn cached_plans(self, count: usize) -> Self {
        self.with(|options| options.cached_plans = count)
    }
}

impl<K: Kind, L, O> SessionBuilder<K, L, O> {
    /// Keeps a moving average of each weight that learns (EMA), which [`Session::averaged_weights`] gives. It starts
    /// as the weight after the first update. After each later one it becomes `decay × average + (1 - decay) × weight`.
    /// It is part of the optimizer's state, so checkpoints have it.
    pub fn average_weights(self, decay: f32) -> Self
    where
        K: Optimizes,
    {
        self.with(|options| options.average = Some(decay))
    }

    /// Plans a step at the largest sizes, and says what memory it needs, without allocating any of it.
    pub fn memory_report(self) -> Result<MemoryReport>
    where
        L: HasLoss,
        O: HasUpdateRule,
    {
        self.0.pretending()?.plan().map(|model| MemoryReport::of(&model))
    }

    /// Plans a step at the largest sizes, allocates all that it needs, and fills the weights. A model that does not fit its
    /// device is refused before anything is allocated.
    pub fn build(self) -> Result<Session<K>>
    where
        L: HasLoss,
        O: HasUpdateRule,
    {
        let (adaptation, reviewed) = (self.0.adaptation.clone()?, Reviewed::start(&self.0)?);
        let mut options = self.0;
        let (mut model, report) = options.build()?;
        model.engine.observer = reviewed.as_ref().map(|own| own.review.clone() as _);
        Ok(Session {
            built: Box::new(Built { model, report, reviewed, adaptation, strategy: options.strategy }),
            kind: PhantomData,
        })
    }
}

impl SessionBuilder<Inference> {
    /// Serves a model that is split across the ranks of the job. All of them must build the session, and the ranks that
    /// split the model must then make the same calls on the same data.
    pub fn parallel(self, parallel: Parallel) -> Self {
        self.with(|options| (options.parallel, options.strategy) = (Some(parallel), None))
    }

    /// Like [`parallel`](Self::parallel), but spreads each layer as `strategy` says. The job must have its number of ranks.
    ///
    /// Of an earlier call of `parallel`, `shard_optimizer` and `bucket_bytes` still hold.
    pub fn strategy(self, strategy: Strategy) -> Self {
        self.with(|options| options.follow(strategy))
    }
}

impl<L, O> SessionBuilder<Training, L, O> {
    /// Trains together with the other ranks of the job, which must all build the same session and take the same steps.
    /// Their feeds count as one batch. All ranks get the first one's seed and weights.
    pub fn parallel(self, parallel: Parallel) -> Self {
        self.with(|options| (options.parallel, options.strategy) = (Some(parallel), None))
    }

    /// Like [`parallel`](Self::parallel), but spreads each layer as `strategy` says. The job must have its number of ranks.
    ///
    /// Of an earlier call of `parallel`, `shard_optimizer` and `bucket_bytes` still hold.
    pub fn strategy(self, strategy: Strategy) -> Self {
        self.with(|options| options.follow(strategy))
    }

    /// Plans for [`backward_and_update`](super::Step::backward_and_update), in place of `backward` and `update`.
    pub fn update_in_backward(self) -> SessionBuilder<UpdateInBackward, L, O> {
        self.with(|options| options.transient_gradients = true)
    }
}

impl SessionBuilder<Gradient> {
    /// The mode in which `forward` runs. The default is [`Mode::Training`].
    pub fn mode(self, mode: Mode) -> Self {
        self.with(|options| options.mode = mode)
    }
}

impl<K, L, O> Clone for SessionBuilder<K, L, O> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<K, L, O> fmt::Debug for SessionBuilder<K, L, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionBuilder").field("seed", &self.0.seed).finish_non_exhaustive()
    }
}
