//! The time and the memory of a step on ranks that need not exist, from the very plans that they would run.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::timeline::{Collective, Group, StageCost, StageDevices, play};
use super::{CostModel, DeviceView, Hardware, Link, Machine, measure};
use crate::Result;
use crate::distributed::{Ranks, buckets, first_uses};
use crate::engine::Model;
use crate::error::ensure;
use crate::inspect::each_plan;
use crate::ops::batch_norm::SyncBatchNorm;
use crate::ops::exchange::{Parts, Summed, Sums};
use crate::plan::{Plan, Task, Work, names};
use crate::session::options::Options;
use crate::session::phase::Training;
use crate::session::{MemoryReport, SessionBuilder};
use crate::task::erased::Pass;

/// What [`CostModel::predict`] expects of one rank's training step. In a pipeline, each figure is the largest of any stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The whole step.
    pub step: Duration,
    /// The rank's own tasks. The rest of the step is communication that backward does not hide, and waiting for other stages.
    pub compute: Duration,
    /// All its communication, hidden or not.
    pub communication: Duration,
    /// The bytes that the rank needs.
    pub memory: usize,
}

/// What [`CostModel::price`] expects of a training step on a machine. `Display` prints it as a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Price {
    /// The step as a whole.
    pub prediction: Prediction,
    /// By stage: the bytes that count toward the limit of each of its devices.
    pub device_memory: Vec<usize>,
    /// The operators of all stages, in the order of forward.
    pub operators: Vec<PlacedOperator>,
}

/// An operator of a plan, where it runs, and what its forward and backward cost in a step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PlacedOperator {
    /// Its scope and operator, such as `fc1/linear`. What passes to the next stage is under `(send)`.
    pub name: String,
    /// Its devices.
    pub devices: DeviceView,
    /// The time of its tasks on one of them.
    pub compute: Duration,
    /// The time for which it waits for a link.
    pub communication: Duration,
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

impl CostModel {
    /// Predicts a training step on so many `ranks`, which need not exist, with `link` between any two. A session without
    /// [`parallel`](SessionBuilder::parallel) is data parallel, and each rank then takes a batch of the graph's largest size.
    ///
    /// This is [`price`](Self::price) for a machine with one of the session's own devices on each node.
    pub fn predict(&mut self, session: &SessionBuilder<Training>, ranks: usize, link: Link) -> Result<Prediction> {
        ensure!((1..=1 << 20).contains(&ranks), Setting, "a job of {ranks} ranks cannot be predicted: give 1 to 2^20");
        ensure!(link.bandwidth > 0.0, Setting, "the link's bandwidth is {}, but must be positive", link.bandwidth);
        let hardware = Hardware::new(session.0.device()?.model(), usize::MAX, 1.0, 1.0);
        self.price(session, &Machine::new(ranks, 1, hardware, link, link)).map(|price| price.prediction)
    }

    /// Predicts a training step with one rank on each device of `machine`, as the session's [`strategy`](SessionBuilder::strategy)
    /// or [`parallel`](SessionBuilder::parallel) says. The first rank of each stage is planned, and nothing is allocated.
    ///
    /// If the machine has the session's own kind of device, its tasks are measured here, as by [`estimate`](Self::estimate).
    /// Otherwise each takes what the device's rates allow.
    pub fn price(&mut self, session: &SessionBuilder<Training>, machine: &Machine) -> Result<Price> {
        machine.check().and_then(|()| self.price_of(&session.0, machine))
    }

    pub(super) fn price_of(&mut self, options: &Options, machine: &Machine) -> Result<Price> {
        let rank = |rank| options.clone().pretending_to_be(&Ranks::pretended(rank, machine.devices()));
        let mesh = rank(0)?.settings.mesh;
        let sites = StageDevices::all(machine, [&mesh.data, &mesh.tensor, &mesh.stages].map(Ranks::count));
        let (mut stages, mut operators, mut memory, mut micro_batches) = (Vec::new(), Vec::new(), 0, 1);
        for site in &sites {
            let options = rank(site.view.first)?;
            let mut model = options.plan()?;
            let measures = model.engine.device().model() == machine.device.name;
            match measures {
                true => self.time(&mut model)?,
                false => _ = each_plan(&mut model, |plan| time_by_rates(plan, &machine.device)),
            }
            micro_batches = model.pipeline.as_ref().map_or(1, |pipeline| pipeline.stage.micro_batches);
            let bucket_bytes = options.parallel.expect("it has been arranged").bucket_bytes;
            let mut cost = stage_cost(&model, site, bucket_bytes, micro_batches, &mut operators);
            cost.backward += adding_lookups(&model, (!measures).then_some(&machine.device));
            stages.push(cost);
            memory = memory.max(MemoryReport::of(&model).total);
        }
        let largest =
            |each: fn(&StageCost, usize) -> f64| stages.iter().map(|own| each(own, micro_batches)).fold(0.0, f64::max);
        let (compute, communication) =
            (duration(largest(StageCost::compute)), duration(largest(StageCost::communication)));
        let step = duration(play(&stages, micro_batches, machine.overlap)).max(compute);
        let device_memory = stages.iter().map(|stage| stage.memory).collect();
        Ok(Price { prediction: Prediction { step, compute, communication, memory }, device_memory, operators })
    }
}

pub(super) fn time_by_rates(plan: &mut Plan, hardware: &Hardware) {
    let time = |(index, task): (usize, &Task)| match task.work {
        _ if index < plan.forward.start => Duration::ZERO,
        Work::Nothing => Duration::ZERO,
        _ => duration(hardware.seconds(plan.flops(task), task.traffic())),
    };
    plan.times = plan.tasks.iter().enumerate().map(time).collect();
}

/// The seconds that it takes, after backward, to add up the gradients that are kept only for the rows that were looked
/// up, as an embedding's may be. They are computed from `rates` if those are given, and measured otherwise.
fn adding_lookups(model: &Model, rates: Option<&Hardware>) -> f64 {
    let (plan, parameters) = (model.plan(), model.engine.executor.parameters.iter().enumerate());
    let seconds = parameters.filter_map(|(source, parameter)| {
        let (rows, own) =
            (parameter.rows.as_ref()?, Vec::from_iter(plan.lookups.iter().filter(|own| own.source == source)));
        let measured =
            || measure::lookups(rows, parameter.tensor.by_axis()[0], &own, model.engine.device()).as_secs_f64();
        Some(rates.map_or_else(measured, |rates| rates.seconds(0, 3 * rows.bytes())))
    });
    seconds.sum()
}

/// Adds up what one rank of a stage spends in a step, from a model whose tasks have been timed. It also appends the
/// stage's operators to `operators`.
fn stage_cost(
    model: &Model,
    site: &StageDevices,
    bucket_bytes: usize,
    micro_batches: usize,
    operators: &mut Vec<PlacedOperator>,
) -> StageCost {
    let (parameters, updater) = (&model.engine.executor.parameters, &model.engine.optimizers().updaters[0]);
    let mut cost =
        StageCost { memory: model.bytes_by_device()[0], closing: site.bookkeeping(), ..StageCost::default() };
    let buckets = buckets(parameters, &updater.weights, &first_uses(model.graph()), bucket_bytes);
    let departures = Vec::from_iter(buckets.iter().map(|bucket| model.passes.current().gradients_end(bucket)));
    let (plan, mut elapsed) = (&*model.plan(), vec![0.0]);
    let mut spent = vec![[0.0; 2]; plan.nodes.len()];
    for index in plan.forward.start..plan.backward.end {
        let (task, working) = (&plan.tasks[index], plan.times[index].as_secs_f64());
        let waiting = collective(plan, task, site).map_or(0.0, |(kind, bytes, group)| group.seconds(kind, bytes));
        *if index < plan.forward.end { &mut cost.forward } else { &mut cost.backward } += working + waiting;
        cost.waiting += waiting;
        elapsed.extend((index >= plan.backward.start).then_some(cost.backward));
        task.node.into_iter().for_each(|node| spent[node] = [spent[node][0] + working, spent[node][1] + waiting]);
    }
    let summed = buckets.iter().zip(departures).map(|(bucket, departure)| {
        let bytes = bucket.iter().map(|&source| model.gradient_bytes(source)).sum();
        (elapsed[departure - plan.backward.start], site.data.seconds(Collective::SUM, bytes))
    });
    cost.buckets = summed.collect();
    if let Some(pooling) = model.passes.objective().and_then(|own| own.loss().pooling()).filter(|_| site.data.ranks > 1)
    {
        cost.forward *= (1 + pooling.rounds()) as f64;
    }
    if let Some(pipeline) = &model.pipeline {
        let send = |bytes| site.next.seconds(Collective::BROADCAST, bytes);
        let route = pipeline.largest();
        cost.sending = route.outgoing.iter().map(|own| send(own.bytes)).sum();
        cost.returning = route.outgoing.iter().filter_map(|own| own.gradient).map(send).sum();
        cost.closing +=
            pipeline.output_bytes().map(|bytes| site.stages.seconds(Collective::BROADCAST, bytes)).sum::<f64>();
    }

    // Small tensors are packed into one call, and a large one takes a call of its own.
    let broadcast = |sizes: &mut dyn Iterator<Item = usize>| {
        let (count, bytes) =
            sizes.filter(|&size| size > 0).fold((0, 0), |(count, bytes), size| (count + 1, bytes + size));
        let calls = bytes.div_ceil(bucket_bytes.max(1)).min(count);
        calls as f64 * site.data.seconds(Collective::BROADCAST, bytes / calls.max(1))
    };
    cost.closing += broadcast(&mut (0..parameters.len()).map(|source| model.state_bytes(source)));
    let mut owned = Vec::from_iter(updater.weights.iter().filter_map(|&id| Some((parameters[id].owner?, id))));
    owned.sort_unstable();
    for same in owned.chunk_by(|first, second| first.0 == second.0) {
        cost.closing += broadcast(&mut same.iter().map(|&(_, source)| model.gradient_bytes(source)));
    }
    let has_parts = parameters.iter().any(|parameter| parameter.part.is_some());
    cost.closing += if has_parts { site.world.seconds(Collective::SUM, size_of::<f32>()) } else { 0.0 };
    cost.update = updater.plan.times.iter().sum::<Duration>().as_secs_f64();

    let sent = ("(send)".to_owned(), [0.0, cost.sending + cost.returning]);
    for (name, seconds) in names::distinct(&plan.nodes).into_iter().zip(spent).chain([sent]) {
        let [compute, communication] = seconds.map(|own| duration(own * micro_batches as f64));
        operators.extend((seconds != [0.0; 2]).then_some(PlacedOperator {
            name,
            devices: site.view,
            compute,
            communication,
        }));
    }
    cost
}

/// The collective that a task runs, if any, with its bytes and its ranks.
fn collective(plan: &Plan, task: &Task, site: &StageDevices) -> Option<(Collective, usize, Group)> {
    let (Work::Kernel(_, pass), node) = (&task.work, &plan.nodes[task.node?]) else { return None };
    let (is_forward, operator) = (*pass == Pass::Forward, &node.operator);
    let floats = node.reads().chain(node.outputs()).map(|value| plan.counts[value]).max()? * size_of::<f32>();
    match (operator.downcast(), operator.downcast()) {
        (Some(Parts { sums_gradient: true, .. }), _) => Some((Collective::GATHER, floats, site.data)),
        (Some(Parts { combines, .. }), _) => {
            (*combines == is_forward).then_some((Collective::GATHER, floats, site.tensor))
        }
        (_, Some(Sums { summed, .. })) => {
            let wanted = if is_forward { Summed::Value } else { Summed::Gradient };
            (*summed == wanted).then_some((Collective::SUM, floats, site.tensor))
        }
        _ => {
            let SyncBatchNorm { norm, .. } = operator.downcast()?;
            Some((Collective::SUM, 2 * task.operands.list()[0].sizes[norm.axis] * size_of::<f64>(), site.data))
        }
    }
}

impl fmt::Display for Price {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ms, Prediction { step, compute, communication, .. }) =
            (|time: Duration| 1e3 * time.as_secs_f64(), self.prediction);
        writeln!(f, "{:>12}{:>12}  {:<20}operator", "compute ms", "link ms", "devices")?;
        for PlacedOperator { name, devices, compute, communication } in &self.operators {
            writeln!(f, "{:>12.3}{:>12.3}  {devices:<20}{}", ms(*compute), ms(*communication), name.escape_debug())?;
        }
        let mib = self.device_memory.iter().max().map_or(0.0, |&bytes| bytes as f64 / f64::from(1 << 20));
        let (step, compute, communication) = (ms(step), ms(compute), ms(communication));
        write!(
            f,
            "{compute:>12.3}{communication:>12.3}  predicted: a step of {step:.3} ms, and {mib:.1} MiB on a device"
        )
    }
}
