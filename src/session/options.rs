//! The settings of a session.

use std::fmt;
use std::marker::PhantomData;

use super::core::Core;
use super::phase::rule::{HasGradient, HasLoss, HasUpdateRule, Optimizes, Scalar};
use super::phase::{Given, Gradient, Inference, Kind, Missing, Training, UpdateInBackward};
use super::runner::{Objective, Runner, Settings};
use super::trainer::{Group, Trainer};
use super::{MemoryReport, Session, Weights};
use crate::error::{Origin, ensure};
use crate::graph::SourceKind;
use crate::graph::keys::Key;
use crate::optim::{Optimizer, Schedule};
use crate::task::Mode;
use crate::{Device, Graph, Optimization, Output, Result};

/// The settings of a [`Session`] of the kind `K`. `L` and `O` say whether it has its loss and its optimizer.
#[must_use = "call `build()` to get the session"]
pub struct SessionBuilder<K, L = Given, O = Given>(Box<Options>, PhantomData<(K, L, O)>);

struct Options {
    graph: Graph,
    has_backward: bool,
    loss: Option<(Key, Origin)>,
    /// The default comes first.
    groups: Vec<Group>,
    schedule: Schedule,
    frozen: Vec<(String, Origin)>,
    device: Option<Device>,
    weights: Weights,
    seed: u64,
    mode: Mode,
    optimizations: Vec<Optimization>,
    budget: Option<usize>,
    cached_plans: usize,
    transient_gradients: bool,
}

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

impl<K: Kind, L, O> SessionBuilder<K, L, O> {
    fn new(graph: Graph, has_backward: bool) -> Self {
        let options = Options {
            graph,
            has_backward,
            loss: None,
            groups: Vec::new(),
            schedule: Schedule::constant(),
            frozen: Vec::new(),
            device: None,
            weights: Weights::new(),
            seed: 0,
            mode: Mode::Training,
            optimizations: Optimization::ALL.to_vec(),
            budget: None,
            cached_plans: 32,
            transient_gradients: false,
        };
        Self(Box::new(options), PhantomData)
    }

    fn with<NewK, NewL, NewO>(mut self, change: impl FnOnce(&mut Options)) -> SessionBuilder<NewK, NewL, NewO> {
        change(&mut self.0);
        SessionBuilder(self.0, PhantomData)
    }

    /// The output to minimise. Any scalar expression will do.
    #[track_caller]
    pub fn loss<S: Scalar, E: HasGradient>(self, loss: Output<S, E>) -> SessionBuilder<K, Given, O>
    where
        K: Optimizes,
    {
        let origin = Origin::caller();
        self.with(|options| options.loss = Some((loss.0, origin)))
    }

    /// The optimizer of every weight that is in no [`group`](Self::group).
    pub fn optimizer(self, optimizer: impl Optimizer) -> SessionBuilder<K, L, Given>
    where
        K: Optimizes,
    {
        self.with(|options| {
            options.groups.retain(|group| group.selector.is_some());
            options.groups.insert(0, Group { selector: None, rate: optimizer.rate(), optimizer: Box::new(optimizer) });
        })
    }

    /// Gives the weights that `selector` chooses, by their name and sizes, an optimizer of their own. A weight belongs
    /// to the first group that chooses it. Groups are numbered from 1, and one that chooses nothing is an error.
    pub fn group(
        self,
        selector: impl Fn(&str, &[usize]) -> bool + Send + Sync + 'static,
        optimizer: impl Optimizer,
    ) -> Self
    where
        K: Optimizes,
    {
        let group =
            Group { selector: Some(Box::new(selector)), rate: optimizer.rate(), optimizer: Box::new(optimizer) };
        self.with(|options| options.groups.push(group))
    }

    /// Multiplies every optimizer's rate by a factor that depends on the step.
    pub fn schedule(self, schedule: Schedule) -> Self
    where
        K: Optimizes,
    {
        self.with(|options| options.schedule = schedule)
    }

    /// Freezes the weight of this name, or all in the scope of this name: they get no gradient and no optimizer state,
    /// and nothing is saved for them.
    #[track_caller]
    pub fn freeze(self, prefix: impl Into<String>) -> Self {
        let origin = Origin::caller();
        self.with(|options| options.frozen.push((prefix.into(), origin)))
    }

    /// Where to run. The default is [`Device::cpu`].
    pub fn device(self, device: Device) -> Self {
        self.with(|options| options.device = Some(device))
    }

    /// Decides the first values of the weights, and every random draw. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        self.with(|options| options.seed = seed)
    }

    /// Shares each weight and state that `weights` has by name, and adds the others to it. For an inference
    /// session, a weight that a filled store lacks is an error.
    pub fn weights(self, weights: &Weights) -> Self {
        self.with(|options| options.weights = weights.clone())
    }

    /// The passes that the planner may use. The default is [`Optimization::ALL`].
    pub fn optimizations(self, optimizations: &[Optimization]) -> Self {
        self.with(|options| options.optimizations = optimizations.to_vec())
    }

    /// Limits the [transient memory](MemoryReport::transient) of a step. The planner recomputes as little as will meet
    /// the limit; one that cannot be met is an error, which states the least that can.
    pub fn memory_budget(self, bytes: usize) -> Self {
        self.with(|options| options.budget = Some(bytes))
    }

    /// How many plans to keep, each for its own sizes and outputs. All share one arena. The default is 32.
    pub fn cached_plans(self, count: usize) -> Self {
        self.with(|options| options.cached_plans = count)
    }

    /// Plans a step at the largest sizes, and says what memory it needs, without allocating any of it.
    pub fn memory_report(self) -> Result<MemoryReport>
    where
        L: HasLoss,
        O: HasUpdateRule,
    {
        self.0.plan().map(|core| core.report().clone())
    }

    /// Plans a step at the largest sizes, allocates all that it needs, and fills the weights.
    pub fn build(self) -> Result<Session<K>>
    where
        L: HasLoss,
        O: HasUpdateRule,
    {
        self.0.build().map(|core| Session { core, kind: PhantomData })
    }
}

impl<L, O> SessionBuilder<Training, L, O> {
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

impl Options {
    fn plan(self) -> Result<Core> {
        let Self { graph, has_backward, seed, mode, optimizations, budget, transient_gradients, .. } = self;
        ensure!(
            self.cached_plans > 0,
            Setting,
            "`cached_plans(0)` leaves no room for the plan in use: give at least 1"
        );
        ensure!(
            graph.outputs().next().is_some(),
            Graph,
            "the graph has no output: call `output()` on what it computes"
        );
        let loss = |(key, origin): (Key, Origin)| {
            let checked = key.within(&graph.0, "loss").and_then(|index| {
                let value = graph.0.outputs[index].1;
                let tensor = &graph.0.values[value].largest;
                ensure!(
                    tensor.rank() == 0,
                    Size,
                    "a loss must be a scalar, but this is {tensor}: reduce it with `mean_all()`"
                );
                Ok(value)
            });
            checked.map_err(|error| error.at(&origin))
        };
        let trainer =
            self.loss.map(loss).transpose()?.map(|loss| Trainer::new(&graph.0, loss, self.groups, self.schedule));
        let objective = match &trainer {
            Some(trainer) => Objective::Loss { loss: trainer.loss, denominator: trainer.denominator.tensor() },
            None if has_backward => Objective::Outputs,
            None => Objective::None,
        };
        let differentiated = graph.0.sources.iter().map(|source| match source.kind {
            SourceKind::Weight(_) => has_backward,
            SourceKind::Input => {
                matches!(objective, Objective::Outputs) && graph.0.type_of(source).element().is_float()
            }
            _ => false,
        });
        let differentiated = differentiated.collect();
        let device = self.device.map_or_else(Device::cpu, Ok)?;
        let settings = Settings { device, seed, optimizations, budget, mode, objective, transient_gradients };
        let mut core = Core::new(Runner::new(graph, settings, self.weights, self.cached_plans), trainer);
        core.runner.differentiated = differentiated;
        for (prefix, origin) in &self.frozen {
            core.mark_frozen(prefix, true).map_err(|error| error.at(origin))?;
        }
        core.plan().map(|()| core)
    }

    fn build(self) -> Result<Box<Core>> {
        let mut core = Box::new(self.plan()?);
        core.allocate().map(|()| core)
    }
}

impl<K, L, O> fmt::Debug for SessionBuilder<K, L, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionBuilder").field("seed", &self.0.seed).finish_non_exhaustive()
    }
}
