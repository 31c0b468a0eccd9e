//! What a training session has beyond its graph: the loss, the optimizers and their state.

use std::collections::HashMap;

use super::loss::{Denominator, Tally};
use super::runner::Runner;
use super::updater::{Controls, Updater};
use super::weights::Table;
use crate::device::Buffer;
use crate::error::{ensure, listed};
use crate::graph::{GraphData, ValueId};
use crate::optim::{Optimizer, Schedule};
use crate::{Error, ErrorKind, Result};

/// Chooses weights by their name and sizes.
pub(super) type Selector = Box<dyn Fn(&str, &[usize]) -> bool + Send + Sync>;

/// An optimizer, and the weights that it updates: `None` for all that no other group has chosen.
pub(super) struct Group {
    pub selector: Option<Selector>,
    pub optimizer: Box<dyn Optimizer>,
    pub rate: f32,
}

/// How the gradients of a step are clipped. Infinity stands for not at all.
#[derive(Clone, Copy)]
pub(super) struct Clipping {
    pub max_norm: f32,
    pub limit: f32,
}

impl Clipping {
    pub const NONE: Self = Self { max_norm: f32::INFINITY, limit: f32::INFINITY };
}

pub(super) struct Trainer {
    pub loss: ValueId,
    pub denominator: Denominator,
    /// The default comes first.
    pub groups: Vec<Group>,
    pub schedule: Schedule,
    pub tally: Tally,
    pub clipping: Clipping,
    /// One for all weights; or, with transient gradients, one for each, with its source.
    updaters: Vec<(usize, Updater)>,
    controls: Controls,
    arena: Buffer,
    /// The optimizer states of updaters that have been replaced, until the new ones take them.
    kept: HashMap<String, Buffer>,
}

impl Trainer {
    pub fn new(graph: &GraphData, loss: ValueId, groups: Vec<Group>, schedule: Schedule) -> Self {
        Self {
            loss,
            denominator: Denominator::of(graph, loss),
            controls: Controls::new(groups.len()),
            groups,
            schedule,
            tally: Tally::default(),
            clipping: Clipping::NONE,
            updaters: Vec::new(),
            arena: Buffer::default(),
            kept: HashMap::new(),
        }
    }

    /// Plans the update of the weights that `runner` differentiates.
    pub fn plan(&mut self, runner: &mut Runner) -> Result<()> {
        let graph = &runner.graph.0;
        let trained = Vec::from_iter((0..graph.sources.len()).filter(|&source| runner.differentiated[source]));
        ensure!(!trained.is_empty(), Graph, "there is nothing to train: the graph has no weight, or all are frozen");
        self.check_reached(graph, &trained)?;
        self.groups.iter().try_for_each(|group| check_rate(group.rate))?;
        let chooses = |group: &Group, name: &str, sizes: &[usize]| {
            group.selector.as_ref().is_some_and(|selects| selects(name, sizes))
        };
        for (index, group) in self.groups.iter().enumerate().skip(1) {
            let names = || listed(runner.graph.weights().map(|(name, _)| name));
            let is_used = runner.graph.weights().any(|(name, tensor)| chooses(group, name, &tensor.sizes()));
            ensure!(is_used, Name, "optimizer group {index} chooses none of the weights, which are {}", names());
        }
        let weights = Vec::from_iter(trained.iter().map(|&index| {
            let (name, sizes) = (&graph.sources[index].name, graph.type_of(&graph.sources[index]).sizes());
            (index, self.groups.iter().position(|group| chooses(group, name, &sizes)).unwrap_or(0))
        }));
        let optimizers = Vec::from_iter(self.groups.iter().map(|group| &*group.optimizer));
        let together = weights.chunks(if runner.settings.transient_gradients { 1 } else { weights.len() });
        let updaters = together.map(|weights| Ok((weights[0].0, Updater::new(runner, weights, &optimizers)?)));
        let updaters = updaters.collect::<Result<_>>()?;
        let replaced = std::mem::replace(&mut self.updaters, updaters);
        self.kept.extend(replaced.into_iter().flat_map(|(_, updater)| updater.into_states()));
        runner.other_bytes = self.arena_bytes();
        Ok(())
    }

    fn check_reached(&self, graph: &GraphData, trained: &[usize]) -> Result<()> {
        let reached = graph.reaching(&graph.nodes, &[self.loss]);
        let mut lost =
            Vec::from_iter(trained.iter().map(|&index| &graph.sources[index]).filter(|source| !reached[source.value]));
        lost.dedup_by_key(|source| source.origin.location.ok_or(&source.name));
        Error::gather(lost.into_iter().map(|source| {
            let (name, scope) =
                (&source.name, if source.origin.scope.is_empty() { &*source.name } else { &source.origin.scope });
            let message = format!(
                "no gradient of the loss reaches the weight `{name}`, so it would never learn: connect it to the loss \
                 (not through `detach` or `argmax`), or call `freeze(\"{scope}\")` on the session's builder"
            );
            Error::new(ErrorKind::Graph, message).at(&source.origin)
        }))
    }

    pub fn allocate(&mut self, runner: &Runner) -> Result<()> {
        runner.settings.device.resize(&mut self.arena, runner.other_bytes, "the update's arena")?;
        self.updaters.iter_mut().try_for_each(|(_, updater)| updater.allocate(runner, &mut self.kept))?;
        self.kept.clear();
        Ok(())
    }

    fn arena_bytes(&self) -> usize {
        self.updaters.iter().map(|(_, updater)| updater.arena_bytes()).max().unwrap_or(0)
    }

    pub fn state_bytes(&self) -> usize {
        self.updaters.iter().map(|(_, updater)| updater.state_bytes()).sum()
    }

    /// The default optimizer's rate in the update that was prepared last.
    pub fn rate(&mut self) -> f32 {
        self.controls.rates()[0]
    }

    /// Sets the rates, the scale and the clipping for the update after `step` others.
    pub fn prepare_update(&mut self, step: u64) -> Result<()> {
        let Clipping { max_norm, limit } = self.clipping;
        for bound in [max_norm, limit] {
            ensure!(bound >= 0.0, Setting, "gradients cannot be clipped to {bound}: give a bound of 0 or more");
        }
        self.controls.set(self.tally.scale(), max_norm, limit);
        let factor = self.schedule.factor(step);
        for (rate, group) in self.controls.rates().iter_mut().zip(&self.groups) {
            *rate = group.rate * factor;
            check_rate(*rate).map_err(|error| error.within(format_args!("the schedule, at step {step}")))?;
        }
        Ok(())
    }

    /// Updates all weights, and returns the norm of their gradients.
    pub fn update(&mut self, runner: &Runner, weights: &mut Table, step: u64) -> Result<f32> {
        let gradient = |source: usize| runner.gradients[source].bytes();
        self.updaters[0].1.run(runner, weights, gradient, (&self.controls, &mut self.arena), step)
    }

    /// Updates the one weight whose transient gradient is complete, and returns that gradient's norm.
    pub fn update_one(&mut self, runner: &Runner, weights: &mut Table, completion: usize, step: u64) -> Result<f32> {
        let completion = &runner.plan().completions[completion];
        let position = self.updaters.partition_point(|(source, _)| *source < completion.source);
        let gradient = |_| runner.arena_region(completion.region);
        self.updaters[position].1.run(runner, weights, gradient, (&self.controls, &mut self.arena), step)
    }
}

pub(super) fn check_rate(rate: f32) -> Result<()> {
    ensure!(
        rate.is_finite() && rate >= 0.0,
        Setting,
        "the learning rate is {rate}, but must be finite and not negative"
    );
    Ok(())
}
