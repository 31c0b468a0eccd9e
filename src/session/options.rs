//! What a session's builder has been told, and the engine and the model that follow from it.

use std::sync::Arc;

use crate::device::{AnyOwnMemory, Watch};
use crate::distributed::{self, Parallel, Ranks, Search, Share, Strategy};
use crate::engine::{Backward, Engine, Freezing, Group, Model, Objective, Optimizers, Passes, Settings};
use crate::error::{Origin, ensure};
use crate::graph::keys::Key;
use crate::inspect::MemoryReport;
use crate::lora::Adaptation;
use crate::ops::BatchNorm;
use crate::optim::Schedule;
use crate::optim::average::Averaged;
use crate::plan::Placement;
use crate::ranks::Tag;
use crate::review::Policy;
use crate::task::Mode;
use crate::weights::{Initialisation, Provenance, Start};
use crate::{Compression, Device, Graph, Optimization, Precision, Result, Weights};

pub(crate) const ALONE: &str = "a session that is `parallel` cannot be served by a manager, be partitioned or \
                                `update_in_backward`: leave one of the two out";

#[derive(Clone)]
pub(crate) struct Options {
    pub graph: Graph,
    pub has_backward: bool,
    pub loss: Option<(Key, Origin)>,
    /// The default comes first.
    pub groups: Vec<Group>,
    pub schedule: Schedule,
    pub frozen: Vec<(String, Origin)>,
    /// If there are any, only the weights that these patterns choose learn.
    pub trained: Vec<(String, Origin)>,
    /// The record of the LoRA adapters that were added to `graph`, if any, or the error that adding them gave.
    pub adaptation: Result<Option<Arc<Adaptation>>>,
    /// The sources of the initial weights, which are loaded in this order.
    pub starts: Vec<Arc<dyn Start>>,
    pub compression: Option<Compression>,
    /// The tensors that are kept in the caller's memory, by name.
    pub lent: Vec<(String, Arc<dyn AnyOwnMemory>)>,
    /// The decay of the weights' moving average, if one is kept.
    pub average: Option<f32>,
    /// The settings that the user has given so far. The list of devices may still be empty.
    pub settings: Settings,
    /// The store of weights to share. With `None`, the session gets a new store when it is built, so that clones of the
    /// builder do not share one.
    pub weights: Option<Weights>,
    /// `None` unless the user has given one.
    pub seed: Option<u64>,
    pub mode: Mode,
    pub precision: Precision,
    pub cached_plans: usize,
    pub cached_bytes: usize,
    pub transient_gradients: bool,
    pub parallel: Option<Parallel>,
    /// How each layer is spread across ranks. If this is set, `parallel` is only a placeholder until `arrange` has run.
    pub strategy: Option<Strategy>,
    pub warnings: Policy,
    /// Whether users' kernels are checked at their first use.
    pub tries_kernels: bool,
}

impl Options {
    pub fn new(graph: Graph, has_backward: bool) -> Self {
        Self {
            graph,
            has_backward,
            loss: None,
            groups: Vec::new(),
            schedule: Schedule::constant(),
            frozen: Vec::new(),
            trained: Vec::new(),
            adaptation: Ok(None),
            starts: Vec::new(),
            compression: None,
            lent: Vec::new(),
            average: None,
            settings: Settings::on(Vec::new()),
            weights: None,
            seed: None,
            mode: Mode::Training,
            precision: Precision::F32,
            cached_plans: 32,
            cached_bytes: usize::MAX,
            transient_gradients: false,
            parallel: None,
            strategy: None,
            warnings: Policy::default(),
            tries_kernels: cfg!(debug_assertions),
        }
    }

    pub fn place(&mut self, devices: Vec<Device>, placement: Placement) {
        (self.settings.devices, self.settings.placement) = (devices, placement);
    }

    pub fn follow(&mut self, strategy: Strategy) {
        self.parallel = Some(Parallel { search: None, ..self.parallel.unwrap_or(Parallel::data()) });
        self.strategy = Some(strategy);
    }

    pub fn freezing(&self) -> Freezing {
        if self.trained.is_empty() {
            return Freezing::of(self.frozen.iter().map(|(pattern, _)| pattern));
        }
        let rules =
            self.trained.iter().map(|(own, _)| (own, false)).chain(self.frozen.iter().map(|(own, _)| (own, true)));
        rules.fold(Freezing::default().with("", true), |freezing, (pattern, frozen)| freezing.with(pattern, frozen))
    }

    /// Joins the other ranks if the session is `parallel`, and returns the group of all ranks that build the session.
    pub fn join(&mut self) -> Result<Ranks> {
        let Some(parallel) = self.parallel else { return Ok(Ranks::default()) };
        let world = distributed::join(&mut self.seed, &mut self.settings.devices)?;
        if let Some(Search(search)) = parallel.search {
            self.strategy = Some(search(self, &world)?);
        }
        self.arrange(&world).map(|()| world)
    }

    /// Arranges the options for planning this rank's share, without communicating with the other ranks.
    pub fn pretending(self) -> Result<Self> {
        let Some(world) = self.parallel.map(|_| Ranks::world()).transpose()? else { return Ok(self) };
        self.pretending_to_be(&Ranks::pretended(world.rank(), world.count()))
    }

    /// Like `pretending`, but for a given `rank` of a group that need not exist.
    pub fn pretending_to_be(mut self, rank: &Ranks) -> Result<Self> {
        ensure!(
            self.parallel.is_none_or(|parallel| parallel.search.is_none()),
            Setting,
            "`Parallel::auto()` has no plan until it is built: ask `CostModel::search` for a strategy, and give the builder that"
        );
        self.arrange(rank).map(|()| self)
    }

    /// The first device, as a session would have it.
    pub fn device(&self) -> Result<Device> {
        self.settings().map(|mut settings| settings.devices.swap_remove(0))
    }

    /// Whether the model has a batch norm that takes its statistics from the batch.
    pub fn has_batch_norm(&self) -> bool {
        let mut norms = self.graph.0.nodes.iter().filter_map(|node| node.operator.downcast::<BatchNorm>());
        self.has_backward && norms.any(|norm| norm.mode != Some(Mode::Evaluation))
    }

    /// Adapts the options to this rank of `world`, and arranges the ranks in the grid that `parallel` or `strategy`
    /// asks for.
    fn arrange(&mut self, world: &Ranks) -> Result<()> {
        let mut parallel = self.parallel.unwrap_or(Parallel::data());
        if let Some(strategy) = &self.strategy {
            let (needed, count) = (strategy.ranks(), world.count());
            let fits = strategy.check().and_then(|()| {
                ensure!(
                    needed == count,
                    Setting,
                    "the strategy is for {needed} ranks, but there are {count}: start that many"
                );
                Ok(())
            });
            world.agree(Tag::Building, fits)?;
            parallel = parallel.following(strategy, self.has_batch_norm());
        }
        self.settings.mesh = world.mesh(parallel.tensor_ranks, parallel.stages)?;
        self.settings.batching.runs_empty = parallel.talks_in_passes() && self.settings.mesh.data.count() > 1;
        self.parallel = Some(parallel);
        Ok(())
    }

    /// An engine with no parameters yet. It waits for the steps that another session has queued on its store.
    pub fn engine(&self) -> Result<Engine> {
        let settings = self.settings()?;
        ensure!(
            !self.transient_gradients || self.precision != Precision::F16,
            Setting,
            "a step that overflows in f16 must be skipped whole, which `update_in_backward` cannot do: use bf16"
        );
        let has_default = self.groups.first().is_some_and(|group| group.selector.is_none());
        let mut groups = self.groups.clone();
        for (group, decay) in groups.iter_mut().zip(self.average.into_iter().cycle()) {
            group.optimizer = Arc::new(Averaged::new(group.optimizer.clone(), decay)?);
        }
        let optimizers = || Optimizers::new(groups, self.schedule.clone(), self.precision, self.freezing());
        let optimizers = has_default.then(optimizers).transpose()?;
        let store = self.weights.as_ref().map_or(Ok(Weights::new()), |shared| shared.settle().map(|()| shared.store()));
        Ok(Engine::new(settings, store?, optimizers))
    }

    fn settings(&self) -> Result<Settings> {
        ensure!(
            self.cached_plans > 0,
            Setting,
            "`cached_plans(0)` leaves no room for the plan in use: give at least 1"
        );
        let mut settings = self.settings.clone();
        settings.devices.extend(settings.devices.is_empty().then(Device::cpu).transpose()?);
        settings.devices.iter_mut().for_each(|device| *device = device.for_session(self.precision));
        settings.devices.iter_mut().filter(|_| self.tries_kernels).for_each(Device::try_kernels);
        if settings.watch == Watch::Nan {
            let hiding = [
                Optimization::Fusion,
                Optimization::InPlace,
                Optimization::ConstantFolding,
                Optimization::NeededRows,
                Optimization::Packing,
                Optimization::NarrowStorage,
            ];
            settings.optimizations = settings.optimizations_without(&hiding);
        }
        let provenance = match (self.groups.is_empty(), self.seed.is_some() || self.has_backward) {
            (false, _) => Provenance::Settled,
            (true, true) => Provenance::Provisional,
            (true, false) => Provenance::Nobody,
        };
        Ok(Settings {
            drawing: Initialisation { seed: self.seed.unwrap_or(0), provenance, adds: self.has_backward },
            ..settings
        })
    }

    /// Plans a static model, and allocates nothing.
    pub fn plan(&self) -> Result<Box<Model>> {
        ensure!(
            self.parallel.is_none() || (self.settings.devices.len() < 2 && !self.transient_gradients),
            Setting,
            "{ALONE}"
        );
        self.adaptation.clone()?;
        let (engine, whole) = (self.engine()?, self.held_graph()?);
        let loss = self.loss.as_ref().and_then(|(key, _)| key.within(&self.graph.0, "loss").ok());
        let objective = |graph: &Graph| {
            let each = |(key, origin): &(Key, Origin)| self.objective(graph, *key).map_err(|error| error.at(origin));
            self.loss.as_ref().map(each).transpose()
        };
        let share =
            |parallel| Share::of(&self.graph, engine.settings(), (parallel, self.strategy.as_ref()), loss, objective);
        let share = self.parallel.map(share).transpose()?;
        let graph = share.as_ref().map_or(&whole, |share| &share.graph).clone();
        let fix = "call `output()` on what it computes";
        ensure!(graph.outputs().next().is_some(), Graph, "the graph has no output: {fix}");
        let backward = match share.as_ref().map_or_else(|| objective(&graph), |share| Ok(share.objective.clone()))? {
            Some(objective) => Backward::FromLoss(objective),
            None if self.has_backward => Backward::FromOutputs(self.mode),
            None => Backward::None,
        };
        let mut passes = Passes::new(graph, backward, engine.settings(), self.cached_plans);
        (passes.transient_gradients, passes.lent) = (self.transient_gradients, self.lent_values(&passes.graph.0)?);
        let mut model = Box::new(Model::new(whole, passes, engine, self.freezing()));
        for (prefix, origin) in self.frozen.iter().chain(&self.trained) {
            model.check_prefix(prefix).map_err(|error| error.at(origin))?;
        }
        if let Some((parallel, share)) = self.parallel.zip(share) {
            distributed::divide(&mut model, parallel, share, self.cached_plans);
        }
        model.plan_largest()?;
        let shared = model.passes.objective().filter(|_| model.engine.reducer.is_some());
        shared.map(|objective| objective.check_splittable(model.engine.device())).transpose().map(|_| model)
    }

    fn objective(&self, graph: &Graph, loss: Key) -> Result<Arc<Objective>> {
        let value = graph.0.outputs[loss.within(&graph.0, "loss")?].1;
        let tensor = &graph.0.values[value].largest;
        ensure!(tensor.rank() == 0, Size, "a loss must be a scalar, but this is {tensor}: reduce it with `mean_all()`");
        Ok(Arc::new(Objective::new(graph.clone(), value, self.settings.batching.clone(), Vec::new())))
    }

    /// Plans and allocates a static model, on all ranks or on none.
    pub fn build(&mut self) -> Result<(Box<Model>, MemoryReport)> {
        let mut model = self.join()?.agree(Tag::Building, self.plan())?;
        let report = MemoryReport::of(&model);
        match self.parallel {
            Some(parallel) => distributed::start_static(&mut model, parallel, self.strategy.as_ref())?,
            None => Self::allocate([&*self].into_iter(), std::slice::from_mut(&mut model), "this session")?,
        }
        if self.has_start() {
            model.engine.settings().mesh.world.agree(Tag::Building, self.fill(&model))?;
        }
        Ok((model, report))
    }
}
