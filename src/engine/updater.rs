//! The update as a graph of its own: it checks the gradients, works out their scale, and calls the optimizers.

use std::cell::Cell;
use std::ops::Range;

use foldhash::HashMap;

use super::parameters::{Parameters, pick};
use super::settings::Settings;
use crate::device::{self, Arenas, RunContext, Watch};
use crate::graph::rewrite::Rewrite;
use crate::graph::{GraphData, Node, Source, SourceKind, ValueId};
use crate::ops::exchange::{Summed, Sums};
use crate::ops::{Cast, ReadState};
use crate::optim::clipping::{ClipScale, GradientNorm};
use crate::optim::{Optimizer, TAME, Update};
use crate::plan::{Goal, Placement, Plan, space};
use crate::ranks::{Part, Tag};
use crate::task::frame::{Memory, SpaceTable};
use crate::task::span::Span;
use crate::task::{Mixing, Mode, Slot, View};
use crate::weights::Table;
use crate::{ElementType, Error, ErrorKind, Graph, GraphBuilder, Init, Optimization, Result};

/// The numbers that change from one update to the next. They are inputs, so one plan serves every step.
pub(crate) struct Controls(Vec<f32>);

impl Controls {
    const SCALE: usize = 0;
    const MAX_NORM: usize = 1;
    const LIMIT: usize = 2;
    const LARGEST: usize = 3;
    const RATES: usize = 4;

    pub fn new(groups: usize) -> Self {
        Self(vec![0.0; Self::RATES + groups])
    }

    pub fn set(&mut self, scale: f32, max_norm: f32, limit: f32) {
        (self.0[Self::SCALE], self.0[Self::MAX_NORM], self.0[Self::LIMIT]) = (scale, max_norm, limit);
    }

    pub fn rates(&self) -> &[f32] {
        &self.0[Self::RATES..]
    }

    pub fn rates_mut(&mut self) -> &mut [f32] {
        &mut self.0[Self::RATES..]
    }
}

/// A weight that is to be updated.
pub(crate) struct Trained<'a> {
    /// The id of its parameter.
    pub id: usize,
    pub name: &'a str,
    pub sizes: Vec<usize>,
    pub device: usize,
    /// The group whose optimizer changes it. `None` if that is another rank's to do, so that it only counts in the norm.
    pub group: Option<usize>,
    /// This rank's part of the weight, if it is split across ranks. The gradients of the other parts count in the norm
    /// too.
    pub part: Option<&'a Part>,
    /// If the gradient holds only the rows that were looked up: how many rows it has room for.
    pub capacity: Option<usize>,
}

/// What a source of the update graph stands for. `Control` holds an index into the controls. `Weight`, `Gradient` and
/// `RowNumbers` hold the id of a parameter.
#[derive(Clone, Copy, PartialEq)]
enum UpdateSource {
    Control(usize),
    Weight(usize),
    Gradient(usize),
    /// The row numbers of a gradient that is kept as rows. The second field is the byte of its buffer at which they
    /// start.
    RowNumbers(usize, usize),
    /// The optimizer's state, or a constant.
    Own,
}

/// Updates some weights together.
pub(crate) struct Updater {
    /// The parameter ids of the weights.
    pub weights: Vec<usize>,
    /// The ids of those whose gradients go by rows, each with the room that it was planned for.
    pub capacities: Vec<(usize, usize)>,
    pub graph: Graph,
    pub plan: Plan,
    /// What each source of the update graph stands for.
    meanings: Vec<UpdateSource>,
    placement: Placement,
    /// The id of the weight that each source (first list) and each node (second list) of the update graph belongs to.
    owners: [Vec<Option<usize>>; 2],
    /// The first task that changes anything. Those before it check the gradients.
    pub first_change: usize,
    /// By group: the rate below which its update cannot overflow. It is 0 for an optimizer that is not built in.
    safe_rates: Vec<f32>,
    /// The *rehearsal*: the same update, run on copies of the weights and states, which fails unless all its results
    /// are finite. It is planned when it is first needed.
    rehearsal: Option<Plan>,
    /// What the update changes in the table of weights (first list) and in that of optimizer states (second list):
    /// sorted pairs of a table entry and the update graph's source for it.
    targets: [Vec<(usize, usize)>; 2],
    table: SpaceTable,
}

/// What an update changes, and works in.
pub(crate) struct Stores<'a> {
    pub weights: &'a mut Table,
    pub states: &'a mut Table,
    pub arenas: &'a mut Arenas,
    pub controls: &'a mut Controls,
}

impl Updater {
    pub fn new(settings: &Settings, weights: &[Trained<'_>], optimizers: &[&dyn Optimizer]) -> Result<Self> {
        let builder = GraphBuilder::new();
        let g = &builder;
        let controls =
            Vec::from_iter((0..Controls::RATES + optimizers.len()).map(|index| g.input(format!("#{index}"), ()).1));
        let mut meanings = Vec::from_iter((0..controls.len()).map(UpdateSource::Control));
        let (mut placement, mut owners) = (
            Placement { nodes: Vec::new(), sources: vec![0; meanings.len()] },
            [vec![None; meanings.len()], Vec::new()],
        );
        let mut claim = |weight: Option<&Trained<'_>>| {
            let ((sources, nodes), device) = (g.counts(), weight.map_or(0, |weight| weight.device));
            placement.sources.resize(sources, device);
            placement.nodes.resize(nodes, device);
            owners
                .iter_mut()
                .zip([sources, nodes])
                .for_each(|(owners, count)| owners.resize(count, weight.map(|weight| weight.id)));
            nodes
        };
        let (mut tensors, mut norms, mut split) = (Vec::new(), Vec::new(), Vec::new());
        for trained in weights {
            let (_scope, sizes) = (g.enter(trained.name), &trained.sizes[..]);
            let weight = trained.group.map(|group| (group, g.state("#weight", sizes, Init::zeros())));
            let gradient_sizes = trained.capacity.map_or(sizes.to_vec(), |capacity| vec![capacity, sizes[1]]);
            let (_, gradient) = g.input("#gradient", &gradient_sizes[..]);
            meanings.extend(
                weight
                    .map(|_| UpdateSource::Weight(trained.id))
                    .into_iter()
                    .chain([UpdateSource::Gradient(trained.id)]),
            );
            let rows = trained.capacity.map(|capacity| g.index_input("#rows", &[capacity][..]).1);
            meanings.extend(rows.map(|_| {
                UpdateSource::RowNumbers(trained.id, gradient_sizes.iter().product::<usize>() * size_of::<f32>())
            }));
            match trained.part {
                Some(part) if part.is_first_copy(&settings.mesh) => split.push((gradient * gradient).sum_all()),
                Some(_) => {}
                None => norms.push(GradientNorm::OfGradient.call(g).gradient(gradient).finish()),
            }
            tensors.extend(weight.map(|(group, weight)| (trained, group, weight, gradient, rows)));
            claim(Some(trained));
        }
        // The parts are checked only together, so that all ranks find a NaN that one has.
        if weights.iter().any(|weight| weight.part.is_some()) {
            let _scope = g.enter("a weight that is split across ranks");
            let squares = split.into_iter().fold(g.constant((), &[0f32]), |sum, squares| sum + squares);
            let sum = Sums { summed: Summed::Value, place: usize::MAX, ranks: settings.mesh.world.clone() };
            let squares = g.collectively(|| sum.call(g).x(squares).finish());
            norms.push(GradientNorm::OfGradient.call(g).gradient(squares.sqrt()).finish());
        }
        let clip =
            ClipScale.call(g).norms(norms).scale(controls[Controls::SCALE]).max_norm(controls[Controls::MAX_NORM]);
        let (scale, norm) = clip.largest(controls[Controls::LARGEST]).finish();
        norm.output();
        let (checks, mut safe_rates) = (claim(None), vec![f32::INFINITY; optimizers.len()]);
        for (trained, group, weight, gradient, rows) in tensors {
            let (name, sizes) = (trained.name, &trained.sizes[..]);
            let (_scope, rate, limit) = (g.enter(name), controls[Controls::RATES + group], controls[Controls::LIMIT]);
            let (before, built_in) = (g.counts().1, &Cell::new((0, safe_rates[group])));
            optimizers[group].update(&Update { name, sizes, weight, gradient, rows, rate, scale, limit, built_in });
            let (calls, safe_rate) = built_in.get();
            safe_rates[group] = if claim(Some(trained)) == before + calls { safe_rate } else { 0.0 };
        }

        let graph = builder.build()?;
        // Rows of a table are updated by the built-in optimizers, which treat its columns alike.
        let is_cut = |weight: &&Trained<'_>| weight.part.is_some_and(Part::is_cut) && weight.capacity.is_none();
        let cut = foldhash::HashSet::from_iter(weights.iter().filter(is_cut).map(|weight| weight.id));
        let of_parts =
            graph.0.nodes[checks..].iter().filter(|node| owners[1][node.id].is_some_and(|id| cut.contains(&id)));
        of_parts.into_iter().try_for_each(|node| check_elementwise(&graph.0, node))?;
        meanings.resize(graph.0.sources.len(), UpdateSource::Own);
        let plan = plan(settings, &graph.0, &meanings, &[graph.0.outputs[0].1], &placement, false)?;
        let changes = |task: &crate::plan::Task| task.node.is_some_and(|node| plan.nodes[node].id >= checks);
        let first_change = plan.tasks.iter().position(changes).unwrap_or(plan.tasks.len());
        let (rehearsal, targets, table) = Default::default();
        let capacities = weights.iter().filter_map(|weight| Some((weight.id, weight.capacity?))).collect();
        let weights = weights.iter().map(|weight| weight.id).collect();
        let mut updater = Self {
            weights,
            capacities,
            graph,
            plan,
            meanings,
            placement,
            owners,
            first_change,
            safe_rates,
            rehearsal,
            targets,
            table,
        };
        if updater.safe_rates.contains(&0.0) {
            updater.plan_rehearsal(settings)?;
        }
        Ok(updater)
    }

    /// Plans the update on copies of the states, with a check of each after the last node that has it.
    fn plan_rehearsal(&mut self, settings: &Settings) -> Result<()> {
        let graph = &*self.graph.0;
        let states = |node: &Node| Vec::from_iter(node.operands().filter(|&value| graph.must_stay_finite(value)));
        let last_uses = HashMap::from_iter(
            graph.nodes.iter().flat_map(|node| states(node).into_iter().map(|state| (state, node.id))),
        );
        let mut rewrite = Rewrite::of(graph, graph.values.iter().map(|value| value.largest.clone()).collect());
        let mut norms = Vec::new();
        for node in &graph.nodes {
            rewrite.keep(node, |value| value);
            for state in states(node).into_iter().filter(|state| last_uses[state] == node.id) {
                let values = rewrite.add(node, ReadState, &[state])?;
                let floats = rewrite.add(node, Cast::new(ElementType::F32), &[values])?;
                norms.push(rewrite.add(node, GradientNorm::OfResult, &[floats])?);
            }
        }
        let placement = self.placement.following(&rewrite.origins);
        self.rehearsal = Some(plan(settings, &rewrite.graph, &self.meanings, &norms, &placement, true)?);
        Ok(())
    }

    /// The bytes of the arena that it needs on a device.
    pub fn arena_bytes(&self, device: usize) -> usize {
        self.rehearsal.iter().chain([&self.plan]).map(|plan| plan.footprints[device].arena).max().unwrap_or(0)
    }

    /// The id of the weight that a task is about.
    pub fn owner(&self, task: usize) -> Option<usize> {
        self.owners[1][self.plan.nodes[self.plan.tasks[task].node?].id]
    }

    /// Each tensor that the optimizers keep, and the id of its weight.
    pub fn states(&self) -> impl Iterator<Item = (&Source, Option<usize>)> {
        let sources = self.graph.0.sources.iter().zip(&self.meanings).zip(&self.owners[0]);
        let own = sources.filter(|((source, meaning), _)| **meaning == UpdateSource::Own && source.is_stored());
        own.map(|((source, _), &owner)| (source, owner))
    }

    /// Makes room in the `arenas`, and finds or makes the optimizers' `states`.
    pub fn allocate(&mut self, settings: &Settings, states: &mut Table, arenas: &mut Arenas) -> Result<()> {
        arenas.grow(&settings.devices, |device| self.arena_bytes(device), "the update's arena")?;
        let home = |source: usize| {
            (self.meanings[source] == UpdateSource::Own).then(|| &settings.devices[self.placement.source(source)])
        };
        let links = states.link(&self.graph.0, home, settings.drawing)?;
        self.targets[1] = links.into_iter().enumerate().filter_map(|(source, link)| Some((link?, source))).collect();
        self.targets[1].sort_unstable();
        Ok(())
    }

    /// Learns where the store has each weight.
    pub fn link_weights(&mut self, parameters: &Parameters) {
        let weights = self.meanings.iter().enumerate().filter_map(|(source, meaning)| match meaning {
            UpdateSource::Weight(id) => Some((parameters[*id].entry?, source)),
            _ => None,
        });
        self.targets[0] = weights.collect();
        self.targets[0].sort_unstable();
    }

    /// Runs a range of the plan's tasks, with the `gradient` of each parameter id. If the range starts at 0, it
    /// includes the checks, and then nothing is changed unless the whole update will leave every weight and state
    /// finite.
    ///
    /// That is certain for a built-in optimizer with ordinary settings, weights and gradients. Any other update is
    /// rehearsed first.
    pub fn run<'a>(
        &mut self,
        settings: &Settings,
        stores: &mut Stores<'_>,
        gradient: impl Fn(usize) -> Span<'a>,
        tasks: Range<usize>,
        context: RunContext,
    ) -> Result<()> {
        if tasks.start > 0 {
            return self.run_plan(settings, stores, &gradient, Some(tasks), context);
        }
        if self.is_tame(settings, stores)? {
            stores.controls.0[Controls::LARGEST] = TAME;
            match self.run_plan(settings, stores, &gradient, Some(tasks.clone()), context) {
                Err(error) if error.kind() == ErrorKind::NonFinite && !context.is_deferred => {}
                outcome => return outcome,
            }
        }
        stores.controls.0[Controls::LARGEST] = f32::INFINITY;
        if self.rehearsal.is_none() {
            self.plan_rehearsal(settings)?;
        }
        stores.arenas.grow(&settings.devices, |device| self.arena_bytes(device), "a rehearsal of the update")?;
        let rehearsed = self.run_plan(
            settings,
            stores,
            &gradient,
            None,
            RunContext { watch: Watch::Nothing, is_deferred: false, ..context },
        );
        settings.mesh.world.agree_on_kind(Tag::Updating, rehearsed)?;
        for (table, targets) in [&mut *stores.weights, &mut *stores.states].into_iter().zip(&self.targets) {
            pick(&mut table.entries, targets).for_each(|(entry, _)| entry.is_extreme = true);
        }
        self.run_plan(settings, stores, &gradient, Some(tasks), context)
    }

    /// Whether gradients that are [`TAME`] cannot make the update overflow, on any rank.
    fn is_tame(&self, settings: &Settings, stores: &mut Stores<'_>) -> Result<bool> {
        let mut tables = [&*stores.weights, &*stores.states].into_iter().zip(&self.targets);
        let is_extreme =
            tables.any(|(table, targets)| targets.iter().any(|&(entry, _)| table.entries[entry].is_extreme));
        let is_fast = stores.controls.rates().iter().zip(&self.safe_rates).any(|(rate, safe)| rate >= safe);
        let mut objections = [f64::from(is_extreme || is_fast)];
        settings.mesh.world.sum_wide(Tag::Updating, 0, &mut objections)?;
        Ok(objections[0] == 0.0)
    }

    /// Runs these `tasks` of the update, or the whole rehearsal if `tasks` is `None`.
    fn run_plan<'a>(
        &mut self,
        settings: &Settings,
        stores: &mut Stores<'_>,
        gradient: &impl Fn(usize) -> Span<'a>,
        tasks: Option<Range<usize>>,
        context: RunContext,
    ) -> Result<()> {
        let mut memory = Memory::new(&mut self.table);
        stores.arenas.lend(&mut memory, space::arena);
        for (index, (source, meaning)) in self.graph.0.sources.iter().zip(&self.meanings).enumerate() {
            match (meaning, &source.kind) {
                (&UpdateSource::Control(control), _) => {
                    memory.lend(space::source(index), bytemuck::bytes_of(&stores.controls.0[control]))
                }
                (&UpdateSource::Gradient(id), _) => memory.lend(space::source(index), gradient(id)),
                (&UpdateSource::RowNumbers(id, start), _) => {
                    memory.lend(space::source(index), &gradient(id).host().expect("only the host has rows")[start..])
                }
                (_, SourceKind::Constant(literal)) => {
                    memory.lend(space::source(index), Span::Constant(literal.bytes()))
                }
                _ => {}
            }
        }
        for (table, targets) in [&mut *stores.weights, &mut *stores.states].into_iter().zip(&self.targets) {
            for (entry, source) in pick(&mut table.entries, targets) {
                entry.version += 1;
                memory.lend_mut(space::source(source), &mut entry.buffer);
            }
        }
        let (plan, tasks) = match (tasks, &mut self.rehearsal) {
            (Some(tasks), _) => (&mut self.plan, tasks),
            (None, rehearsal) => {
                let rehearsal = rehearsal.as_mut().expect("it has been planned");
                let tasks = rehearsal.forward.clone();
                (rehearsal, tasks)
            }
        };
        device::run(&settings.devices, plan, tasks, &mut memory, context)
    }
}

/// Fails unless a node gives the same on a rank's part of a weight as it would on the whole.
fn check_elementwise(graph: &GraphData, node: &Node) -> Result<()> {
    let is_apart = |(slot, value): (&'static Slot, ValueId)| {
        let tensor = &graph.values[value].largest;
        let view = node.operator.0.view(tensor, 0);
        let is_apart = |axis| match &view {
            Some(view) => !matches!(view, View::Slice { .. }),
            None => graph.mixing(node, slot, tensor, axis) == Mixing::Apart,
        };
        !slot.role().is_bound() || (0..tensor.rank()).all(is_apart)
    };
    let message = "an optimizer has only one rank's part of a split weight, so it must work element by element: choose \
                   another for this weight, or if it does, have its operator's `Rules::mixing` give `Mixing::Apart`";
    if node.bindings().all(is_apart) { Ok(()) } else { Err(node.blame(Error::new(ErrorKind::Graph, message))) }
}

fn plan(
    settings: &Settings,
    graph: &GraphData,
    meanings: &[UpdateSource],
    outputs: &[ValueId],
    placement: &Placement,
    is_rehearsal: bool,
) -> Result<Plan> {
    let is_there = |(source, meaning): (&Source, &UpdateSource)| {
        *meaning != UpdateSource::Own || !matches!(source.kind, SourceKind::Input)
    };
    let variables = Vec::from_iter(graph.variables.iter().map(|variable| variable.max));
    let available = Vec::from_iter(graph.sources.iter().zip(meanings).map(is_there));
    let optimizations = &settings.optimizations_without(&[Optimization::ConstantFolding]);
    settings.plan(&Goal {
        outputs,
        optimizations,
        placement,
        is_rehearsal,
        ..Goal::new(graph, &variables, &available, Mode::Training)
    })
}
