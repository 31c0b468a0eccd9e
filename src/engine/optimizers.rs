//! The optimizers of a session: their rates, their state, and the planned updates.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::executor::Executor;
use super::freezing::Freezing;
use super::scaling::LossScale;
use super::settings::Settings;
use super::updater::{Controls, Stores, Trained, Updater};
use crate::device::{Arenas, RunContext};
use crate::error::{Origin, ensure, listed};
use crate::optim::{Optimizer, Schedule, Update};
use crate::ranks::Part;
use crate::task::span::Span;
use crate::weights::Table;
use crate::{Error, ErrorKind, Graph, GraphBuilder, Init, Precision, Result};

/// For how many sets of weights a traced session keeps the planned update.
const CACHED_UPDATES: usize = 16;

/// Chooses weights by their name and sizes.
type Selector = Arc<dyn Fn(&str, &[usize]) -> bool + Send + Sync>;

/// An optimizer, and the weights that it updates: `None` for all that no other group has chosen.
#[derive(Clone)]
pub(crate) struct Group {
    pub selector: Option<Selector>,
    pub optimizer: Arc<dyn Optimizer>,
    /// The user's line that added this group.
    pub origin: Origin,
}

impl Group {
    fn chooses(&self, name: &str, sizes: &[usize]) -> bool {
        self.selector.as_ref().is_some_and(|selects| selects(name, sizes))
    }

    /// A sample graph in which the group's optimizer updates a 2 × 2 matrix. `None` if the optimizer cannot handle a
    /// weight of those sizes.
    pub fn sample_update(&self) -> Option<Graph> {
        let build = || {
            let (g, sizes, built_in) = (GraphBuilder::new(), &[2, 2][..], &Cell::default());
            let [rate, scale, limit] = ["rate", "scale", "limit"].map(|name| g.input(format!("#{name}"), ()).1);
            let (weight, gradient) = (g.state("#weight", sizes, Init::zeros()), g.input("#gradient", sizes).1);
            self.optimizer.update(&Update {
                name: "weight",
                sizes,
                weight,
                gradient,
                rows: None,
                rate,
                scale,
                limit,
                built_in,
            });
            g.build()
        };
        Error::catching(build).ok()
    }
}

/// How the gradients of a step are clipped. Infinity, which is the default, stands for not at all.
#[derive(Clone, Copy)]
pub(crate) struct Clipping {
    pub max_norm: f32,
    pub limit: f32,
}

impl Default for Clipping {
    fn default() -> Self {
        Self { max_norm: f32::INFINITY, limit: f32::INFINITY }
    }
}

/// The settings that a run can change on its way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AdjustableSettings {
    pub rates: Vec<f32>,
    pub freezing: Freezing,
}

pub(crate) struct Optimizers {
    /// The default comes first.
    pub groups: Vec<Group>,
    /// The learning rate of each group, before the schedule's factor is applied.
    pub rates: Vec<f32>,
    pub schedule: Schedule,
    /// The settings that the program gave this run to start with.
    pub start: AdjustableSettings,
    pub loss_scale: Option<LossScale>,
    /// What the optimizers keep, by names such as `fc1.weight.mean`.
    pub states: Table,
    /// The current update comes first. With transient gradients there is one for each weight, by rising id.
    pub updaters: Vec<Updater>,
    /// Whether the updaters were planned ahead for all steps, as a static model's are.
    is_planned: bool,
    controls: Controls,
    arenas: Arenas,
}

impl Optimizers {
    pub fn new(groups: Vec<Group>, schedule: Schedule, precision: Precision, freezing: Freezing) -> Result<Self> {
        let rates = Vec::from_iter(groups.iter().map(|group| group.optimizer.rate()));
        rates.iter().try_for_each(|&rate| check_rate(rate))?;
        Ok(Self {
            controls: Controls::new(groups.len()),
            start: AdjustableSettings { rates: rates.clone(), freezing },
            groups,
            rates,
            schedule,
            loss_scale: (precision == Precision::F16).then_some(LossScale::FIRST),
            states: Table::default(),
            updaters: Vec::new(),
            is_planned: false,
            arenas: Arenas::default(),
        })
    }

    pub fn group_of(&self, name: &str, sizes: &[usize]) -> usize {
        self.groups.iter().position(|group| group.chooses(name, sizes)).unwrap_or(0)
    }

    pub fn of(&self, name: &str, sizes: &[usize]) -> &dyn Optimizer {
        &*self.groups[self.group_of(name, sizes)].optimizer
    }

    /// Fails if a group chooses none of the `weights`, which are given by their names and sizes.
    pub fn check_groups(&self, weights: &[(&str, Vec<usize>)]) -> Result<()> {
        for (index, group) in self.groups.iter().enumerate().skip(1) {
            let names = || listed(weights.iter().map(|(name, _)| name));
            let is_used = weights.iter().any(|(name, sizes)| group.chooses(name, sizes));
            ensure!(is_used, Name, "optimizer group {index} chooses none of the weights, which are {}", names());
        }
        Ok(())
    }

    /// Plans the joint update of the parameters `ids`, each by the optimizer of its group. It is this rank's share of the
    /// update, or with `is_whole` the update that a single process would make.
    pub fn updater(&self, executor: &Executor, ids: &[usize], is_whole: bool) -> Result<Updater> {
        let rank = executor.settings.mesh.data.rank();
        let weights = ids.iter().map(|&id| {
            let own = &executor.parameters[id];
            let whole = own.part.as_ref().map_or(&own.tensor, |part| &part.whole).sizes();
            let part = own.part.as_ref().filter(|_| !is_whole);
            let is_mine = is_whole || (own.owner.is_none_or(|owner| owner == rank) && part.is_none_or(Part::is_here));
            let group = is_mine.then(|| self.group_of(&own.name, &whole));
            let sizes = if part.is_some() { own.tensor.sizes() } else { whole };
            Trained {
                id,
                name: &own.name,
                sizes,
                device: own.device,
                group,
                part,
                capacity: own.rows.as_ref().map(|rows| rows.capacity),
            }
        });
        let optimizers = Vec::from_iter(self.groups.iter().map(|group| &*group.optimizer));
        Updater::new(&executor.settings, &Vec::from_iter(weights), &optimizers)
    }

    /// Plans an update for each of these `sets` of parameters, in place of any others, and allocates nothing yet.
    pub fn plan<'a>(&mut self, executor: &Executor, sets: impl Iterator<Item = &'a [usize]>) -> Result<()> {
        self.updaters = sets.map(|ids| self.updater(executor, ids, false)).collect::<Result<_>>()?;
        self.is_planned = true;
        Ok(())
    }

    /// The parameters that every step updates, if that is known ahead.
    pub fn planned_weights(&self) -> Option<&[usize]> {
        self.is_planned.then(|| &self.updaters[0].weights[..])
    }

    /// Makes the states that the planned updates need, keeps those that go on, and frees the others.
    pub fn allocate(&mut self, settings: &Settings) -> Result<()> {
        let states = self.updaters.iter().flat_map(Updater::states);
        let wanted = foldhash::HashSet::from_iter(states.map(|(source, _)| source.name.clone()));
        let allocate = |own: &mut Self| {
            own.updaters.iter_mut().try_for_each(|updater| updater.allocate(settings, &mut own.states, &mut own.arenas))
        };
        // Nothing is freed before all is there, so that a failure loses no state.
        allocate(self)?;
        if self.states.entries.len() > wanted.len() {
            self.states.retain(|_, entry| wanted.contains(&entry.name));
            allocate(self)?;
        }
        Ok(())
    }

    /// Makes the update of the parameters `ids` the current one. If it is new, it is planned and given its states.
    pub fn select(&mut self, executor: &Executor, ids: &[usize]) -> Result<()> {
        // A gradient that goes by rows may have outgrown the update that was planned for it.
        let fits = |&(id, capacity): &(usize, usize)| {
            executor.parameters[id].rows.as_ref().is_some_and(|rows| rows.capacity == capacity)
        };
        let is_outgrown = self.updaters.first().is_some_and(|updater| !updater.capacities.iter().all(fits));
        if let Some(position) = self.updaters.iter().position(|updater| updater.weights == ids && !is_outgrown) {
            self.updaters[..=position].rotate_right(1);
            return Ok(());
        }
        let cause = "the loss depends on no weight, or only on frozen ones";
        ensure!(!ids.is_empty(), Graph, "there is nothing to train: {cause}");
        let mut updater = self.updater(executor, ids, false)?;
        updater.allocate(&executor.settings, &mut self.states, &mut self.arenas)?;
        updater.link_weights(&executor.parameters);
        self.updaters.truncate(if is_outgrown { 0 } else { CACHED_UPDATES - 1 });
        self.updaters.insert(0, updater);
        Ok(())
    }

    /// The bytes of the arena that the updates need on a device.
    pub fn arena_bytes(&self, device: usize) -> usize {
        self.updaters.iter().map(|updater| updater.arena_bytes(device)).max().unwrap_or(0)
    }

    /// The bytes of each tensor that the planned updates keep, and the id of its weight.
    pub fn state_bytes(&self) -> impl Iterator<Item = (usize, Option<usize>)> {
        self.updaters.iter().flat_map(|updater| {
            updater.states().map(|(source, owner)| (updater.graph.0.type_of(source).bytes(), owner))
        })
    }

    pub fn set_rates(&mut self, rates: &[f32], schedule: &Schedule) {
        self.rates.copy_from_slice(rates);
        self.schedule.clone_from(schedule);
    }

    /// What the loss is multiplied by before backward.
    pub fn loss_factor(&self) -> f32 {
        self.loss_scale.map_or(1.0, |scale| scale.factor)
    }

    /// Sets the rates and the clipping for the next update. `step` is the number of earlier steps, and `scale` is what
    /// the summed gradients must be multiplied by.
    pub fn set_controls(&mut self, step: u64, scale: f32, Clipping { max_norm, limit }: Clipping) -> Result<()> {
        for bound in [max_norm, limit] {
            ensure!(bound >= 0.0, Setting, "gradients cannot be clipped to {bound}: give a bound of 0 or more");
        }
        self.controls.set(scale / self.loss_factor(), max_norm, limit);
        let factor = self.schedule.factor(step);
        for (scheduled, rate) in self.controls.rates_mut().iter_mut().zip(&self.rates) {
            *scheduled = rate * factor;
            check_rate(*scheduled).map_err(|error| error.within(format_args!("the schedule, at step {step}")))?;
        }
        Ok(())
    }

    /// Runs some `tasks` of an updater, with the `gradient` of each id. Returns `false` if the scaled gradients have
    /// overflowed, which only makes this a skipped step.
    pub fn run<'a>(
        &mut self,
        (updater, tasks): (usize, Range<usize>),
        settings: &Settings,
        weights: &mut Table,
        gradient: impl Fn(usize) -> Span<'a>,
        context: RunContext,
    ) -> Result<bool> {
        let stores =
            &mut Stores { weights, states: &mut self.states, arenas: &mut self.arenas, controls: &mut self.controls };
        match self.updaters[updater].run(settings, stores, gradient, tasks, context) {
            Err(error)
                if error.kind() == ErrorKind::NonFinite && self.loss_scale.as_mut().is_some_and(LossScale::shrink) =>
            {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    /// The joint norm of an updater's scaled gradients before clipping, once all its tasks have run.
    pub fn norm(&self, updater: usize) -> Result<f32> {
        self.arenas.read(self.updaters[updater].plan.outputs[0].region).map(bytemuck::pod_read_unaligned)
    }

    /// Where the current update leaves that norm.
    pub fn norm_span(&self) -> Span<'_> {
        self.arenas.span(self.updaters[0].plan.outputs[0].region)
    }

    /// The rate of each group in the latest update, after the schedule.
    pub fn scheduled_rates(&self) -> &[f32] {
        self.controls.rates()
    }

    /// The default optimizer's rate in the latest update.
    pub fn rate(&self) -> f32 {
        self.scheduled_rates()[0]
    }
}

/// Checks a new rate for one of `count` optimizer groups.
pub(crate) fn check_group_rate(group: usize, count: usize, rate: f32) -> Result<()> {
    ensure!(group < count, Setting, "there is no optimizer group {group}: the last is {}", count - 1);
    check_rate(rate)
}

pub(crate) fn check_rate(rate: f32) -> Result<()> {
    ensure!(
        rate.is_finite() && rate >= 0.0,
        Setting,
        "the learning rate is {rate}, but must be finite and not negative"
    );
    Ok(())
}
