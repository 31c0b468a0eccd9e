//! The update as a graph of its own: it checks the gradients, works out their scale, and calls the optimizers.

use std::collections::HashMap;

use slotgrad_kernels::random::Stream;

use super::core::UPDATE_STREAM;
use super::runner::Runner;
use super::weights::{Table, initialised};
use crate::device::{Buffer, Request};
use crate::graph::{Source, SourceKind};
use crate::optim::clipping::{ClipScale, GradientNorm};
use crate::optim::{Optimizer, Update};
use crate::plan::{Goal, Plan, space};
use crate::task::Mode;
use crate::task::frame::{Memory, SpaceTable};
use crate::{Graph, GraphBuilder, Init, Optimization, Result};

/// The numbers that change from one update to the next. They are inputs, so one plan serves every step.
pub(super) struct Controls(Vec<f32>);

impl Controls {
    const SCALE: usize = 0;
    const MAX_NORM: usize = 1;
    const LIMIT: usize = 2;
    const RATES: usize = 3;

    pub fn new(groups: usize) -> Self {
        Self(vec![0.0; Self::RATES + groups])
    }

    pub fn set(&mut self, scale: f32, max_norm: f32, limit: f32) {
        (self.0[Self::SCALE], self.0[Self::MAX_NORM], self.0[Self::LIMIT]) = (scale, max_norm, limit);
    }

    pub fn rates(&mut self) -> &mut [f32] {
        &mut self.0[Self::RATES..]
    }
}

/// What a source of the update graph is.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    Control(usize),
    /// Of this source of the model.
    Weight(usize),
    Gradient(usize),
    /// The optimizer's state, or a constant.
    Own,
}

/// Updates some weights together.
pub(super) struct Updater {
    graph: Graph,
    plan: Plan,
    meanings: Vec<Meaning>,
    /// By source of the update graph.
    states: Vec<Buffer>,
    /// By entry of the weights: the source of the update graph that it is.
    targets: Vec<Option<usize>>,
    table: SpaceTable,
}

impl Updater {
    /// Plans the update of each source of the model in `weights` by the optimizer of its group.
    pub fn new(runner: &Runner, weights: &[(usize, usize)], optimizers: &[&dyn Optimizer]) -> Result<Self> {
        let (model, builder) = (&runner.graph.0, GraphBuilder::new());
        let g = &builder;
        let anonymous = g.anonymously();
        let controls =
            Vec::from_iter((0..Controls::RATES + optimizers.len()).map(|index| g.input(format!("#{index}"), ()).1));
        let mut meanings = Vec::from_iter((0..controls.len()).map(Meaning::Control));
        let (mut tensors, mut norms) = (Vec::new(), Vec::new());
        for &(source, _) in weights {
            let (_scope, sizes) = (g.enter(&model.sources[source].name), model.type_of(&model.sources[source]).sizes());
            let (weight, (_, gradient)) = (g.state("#weight", &sizes[..], Init::zeros()), g.input("#gradient", sizes));
            meanings.extend([Meaning::Weight(source), Meaning::Gradient(source)]);
            norms.push(GradientNorm.call(g).gradient(gradient).finish());
            tensors.push((weight, gradient));
        }
        let clip =
            ClipScale.call(g).norms(norms).scale(controls[Controls::SCALE]).max_norm(controls[Controls::MAX_NORM]);
        let (scale, norm) = clip.finish();
        norm.output();
        drop(anonymous);
        for (&(source, group), (weight, gradient)) in weights.iter().zip(tensors) {
            let (name, sizes) = (&model.sources[source].name, model.type_of(&model.sources[source]).sizes());
            let (_scope, rate, limit) = (g.enter(name), controls[Controls::RATES + group], controls[Controls::LIMIT]);
            optimizers[group].update(&Update { name, sizes, weight, gradient, rate, scale, limit });
        }

        let graph = builder.build()?;
        meanings.resize(graph.0.sources.len(), Meaning::Own);
        let is_there = |(source, meaning): (&Source, &Meaning)| {
            *meaning != Meaning::Own || !matches!(source.kind, SourceKind::Input)
        };
        let optimizations = Vec::from_iter(
            runner.settings.optimizations.iter().copied().filter(|each| *each != Optimization::ConstantFolding),
        );
        let goal = Goal {
            graph: &graph.0,
            variables: &Vec::from_iter(graph.0.variables.iter().map(|variable| variable.max)),
            available: &Vec::from_iter(graph.0.sources.iter().zip(&meanings).map(is_there)),
            outputs: &[graph.0.outputs[0].1],
            external_outputs: false,
            seeds: &[],
            differentiated: &vec![false; meanings.len()],
            transient_gradients: false,
            mode: Mode::Training,
            optimizations: &optimizations,
            budget: None,
        };
        let plan = Plan::new(&goal, runner.settings.device.host())?;
        Ok(Self { graph, plan, meanings, states: Vec::new(), targets: Vec::new(), table: SpaceTable::default() })
    }

    pub fn arena_bytes(&self) -> usize {
        self.plan.arena_bytes
    }

    /// Each tensor that the optimizers keep: its source, and how it starts.
    fn own_states(&self) -> impl Iterator<Item = (usize, Init)> {
        let sources =
            self.graph.0.sources.iter().enumerate().filter(|(index, _)| self.meanings[*index] == Meaning::Own);
        sources.filter_map(|(index, source)| match &source.kind {
            SourceKind::State(init) | SourceKind::Weight(init) => Some((index, *init)),
            _ => None,
        })
    }

    pub fn state_bytes(&self) -> usize {
        self.own_states().map(|(index, _)| self.graph.0.type_of(&self.graph.0.sources[index]).bytes()).sum()
    }

    /// Takes the optimizers' states from `kept` where it has them by name, and makes the others.
    pub fn allocate(&mut self, runner: &Runner, kept: &mut HashMap<String, Buffer>) -> Result<()> {
        let (graph, settings) = (&self.graph.0, &runner.settings);
        self.states.resize_with(graph.sources.len(), Buffer::default);
        // One that is there already comes from an attempt that failed part of the way.
        for (index, init) in Vec::from_iter(self.own_states().filter(|(index, _)| self.states[*index].len() == 0)) {
            let (name, tensor) = (&graph.sources[index].name, graph.type_of(&graph.sources[index]));
            self.states[index] = match kept.remove(name) {
                Some(state) => state,
                None => initialised(&settings.device, name, tensor, &init, settings.seed)?,
            };
        }
        self.targets = vec![None; runner.links.iter().flatten().max().map_or(0, |last| last + 1)];
        for (index, meaning) in self.meanings.iter().enumerate() {
            if let Some(link) = if let Meaning::Weight(source) = meaning { runner.links[*source] } else { None } {
                self.targets[link] = Some(index);
            }
        }
        Ok(())
    }

    /// Gives up the optimizers' states, by name.
    pub fn into_states(self) -> impl Iterator<Item = (String, Buffer)> {
        let names = Vec::from_iter(self.graph.0.sources.iter().map(|source| source.name.clone()));
        names.into_iter().zip(self.states).filter(|(_, state)| state.len() > 0)
    }

    /// Updates the weights from `gradient(source)`, and returns the norm of the scaled gradients before clipping.
    pub fn run<'a>(
        &mut self,
        runner: &Runner,
        weights: &mut Table,
        gradient: impl Fn(usize) -> &'a [u8],
        (controls, arena): (&Controls, &mut Buffer),
        step: u64,
    ) -> Result<f32> {
        let graph = &*self.graph.0;
        let mut memory = Memory::new(&mut self.table, space::given(graph, 0));
        memory.lend_mut(space::ARENA, arena.bytes_mut());
        for (index, ((source, meaning), state)) in
            graph.sources.iter().zip(&self.meanings).zip(&mut self.states).enumerate()
        {
            match (meaning, &source.kind) {
                (&Meaning::Control(control), _) => {
                    memory.lend(space::source(index), bytemuck::bytes_of(&controls.0[control]))
                }
                (&Meaning::Gradient(source), _) => memory.lend(space::source(index), gradient(source)),
                (_, SourceKind::Constant(literal)) => memory.lend(space::source(index), literal.bytes()),
                _ => memory.lend_mut(space::source(index), state.bytes_mut()),
            }
        }
        for (entry, target) in weights.entries.iter_mut().zip(&self.targets) {
            if let Some(target) = target {
                entry.version += 1;
                memory.lend_mut(space::source(*target), entry.buffer.bytes_mut());
            }
        }
        let stream = Stream::new(runner.settings.seed).fork(UPDATE_STREAM).fork(step);
        let request = Request { tasks: self.plan.forward.clone(), step, stream, accumulate: false, audit: false };
        runner.settings.device.run(&mut self.plan, &mut memory, request)?;
        Ok(bytemuck::pod_read_unaligned(memory.read(self.plan.outputs[0].region)))
    }
}
