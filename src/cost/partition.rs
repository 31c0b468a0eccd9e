//! Cuts a graph into consecutive parts, one for each device, that fit and take the least time together.
//!
//! A dynamic programme chooses the cuts from measured times and estimated memory. The choice is then really planned,
//! which gives the exact memory; a device that this overfills is given less room, and the choice is made again.

use std::ops::Range;

use super::CostModel;
use crate::engine::Model;
use crate::engine::allocation::new_bytes;
use crate::error::ensure;
use crate::graph::GraphData;
use crate::plan::{Placement, Plan};
use crate::session::SessionBuilder;
use crate::session::options::ALONE;
use crate::session::phase::Kind;
use crate::session::phase::rule::{HasLoss, HasUpdateRule};
use crate::{Device, Error, Result};

/// The most places that are considered for a cut. A graph with more is divided into this many stretches, and only the
/// place in each that the fewest bytes cross is considered.
const MOST_PLACES: usize = 512;
const MOST_ATTEMPTS: usize = 200;

/// Prefix sums of the nodes' costs on one device: entry `i` is the total of the nodes before node `i`.
struct Sums {
    seconds: Vec<f64>,
    bytes: Vec<usize>,
}

impl CostModel {
    /// Places the session's graph on `devices`, in their order, so that each part fits in the memory that its device has
    /// available now and a step takes the least time. A device that would not help gets nothing.
    ///
    /// The planner inserts the transfers. The parts run one after the other, with the same results as on one device.
    pub fn partition<K: Kind, L: HasLoss, O: HasUpdateRule>(
        &mut self,
        session: SessionBuilder<K, L, O>,
        devices: &[Device],
    ) -> Result<SessionBuilder<K, L, O>> {
        ensure!(!devices.is_empty(), Setting, "there is no device to partition over: give at least one");
        ensure!(session.0.parallel.is_none(), Setting, "{ALONE}");
        for (position, device) in devices.iter().enumerate() {
            let fix = "to use several GPUs, run a process for each";
            ensure!(device.accelerator().is_none(), Device, "only CPU devices can share a partitioned graph: {fix}");
            let is_new = !devices[..position].iter().any(|other| other.is(device));
            ensure!(is_new, Setting, "the device `{}` is given twice: build one device for each part", device.name());
        }
        let placed =
            |devices: &[Device], placement| session.clone().with(|options| options.place(devices.to_vec(), placement));
        let (graph, mut sums, mut needed, mut trips) = (&session.0.graph.0, Vec::new(), 0, 1);
        let mut parts_fusion = vec![false; graph.nodes.len() + 1];
        for device in devices {
            let alone: SessionBuilder<K, L, O> = placed(std::slice::from_ref(device), Placement::default());
            let mut model = alone.0.plan()?;
            self.time(&mut model)?;
            (needed, trips) =
                (new_bytes(&model, &mut Default::default())[0], if model.plan().backward.is_empty() { 1 } else { 2 });
            sums.push(Sums::of(&model));
            mark_fusions(graph, &model.plan(), &mut parts_fusion);
            // A session that trains can also predict, and then fuses other operators, such as a layer and its batch norm.
            if model.passes.has_backward() {
                mark_fusions(graph, &model.passes.plan_evaluation()?.compiled().plan(), &mut parts_fusion);
            }
        }
        let (crossing, mut links) = (crossing(graph), Vec::new());
        for (position, device) in devices.iter().enumerate() {
            links.push(position.checked_sub(1).map(|before| self.link(&devices[before], device)).transpose()?);
        }
        let transfer = |device: usize, place: usize| {
            links[device]
                .filter(|_| place > 0)
                .map_or(0.0, |link| f64::from(trips) * link.time(crossing[place]).as_secs_f64())
        };

        let available = Vec::from_iter(devices.iter().map(|device| device.memory().available));
        // A cut between operators that would be fused costs time and changes the rounding, so such places are tried
        // last.
        for places in [places(&crossing, |place| !parts_fusion[place]), places(&crossing, |_| true)] {
            let mut room = available.clone();
            for _ in 0..MOST_ATTEMPTS {
                let Some(parts) = cheapest(&places, &sums, &room, transfer) else { break };
                let used = Vec::from_iter(
                    (0..devices.len())
                        .filter(|&device| !parts[device].is_empty() || (device == 0 && graph.nodes.is_empty())),
                );
                let nodes = used
                    .iter()
                    .enumerate()
                    .flat_map(|(position, &device)| parts[device].clone().map(move |_| position));
                let chosen = Vec::from_iter(used.iter().map(|&device| devices[device].clone()));
                let candidate: SessionBuilder<K, L, O> = placed(&chosen, Placement::of_nodes(graph, nodes.collect()));
                let exact = new_bytes(&*candidate.0.clone().plan()?, &mut Default::default());
                let overfull =
                    Vec::from_iter(used.iter().zip(exact).filter(|(device, bytes)| *bytes > available[**device]));
                if overfull.is_empty() {
                    return Ok(candidate);
                }
                for (&device, bytes) in overfull {
                    let estimate = sums[device].bytes[parts[device].end] - sums[device].bytes[parts[device].start];
                    room[device] = estimate.saturating_sub((bytes - available[device]) / 8);
                }
            }
        }
        let total = available.iter().fold(0, |sum: usize, bytes| sum.saturating_add(*bytes));
        let message = format!(
            "no way was found to cut the graph into parts that fit: it needs {needed} bytes on one device, and the devices \
             have {available:?} available; add a device, raise a limit, or use a smaller batch. No layer can be split"
        );
        Err(Error::out_of_memory(needed, total, message))
    }
}

impl Sums {
    /// A node's bytes are those of the sources that it is the first to use, and what it keeps for backward.
    fn of(model: &Model) -> Self {
        let (graph, plan, count) = (model.graph(), &*model.plan(), model.graph().nodes.len());
        let (mut seconds, mut bytes) = (vec![0.0; count + 2], vec![0; count + 2]);
        let after = |plan: &Plan, task: usize| plan.tasks[task].node.map_or(count, |node| plan.nodes[node].id + 1);
        let users = Placement::of_nodes(graph, (1..=count).collect());
        (0..plan.tasks.len()).for_each(|task| seconds[after(plan, task)] += plan.times[task].as_secs_f64());
        for buffer in
            plan.buffers.iter().filter(|buffer| (buffer.first..buffer.last).contains(&(plan.forward.end.max(1) - 1)))
        {
            bytes[after(plan, buffer.first)] += buffer.bytes;
        }
        for (index, source) in graph.sources.iter().enumerate() {
            let is_new = source.is_stored() && model.engine.weights.read().find(&source.name).is_none();
            let stored = if is_new { graph.type_of(source).bytes() } else { 0 };
            bytes[users.source(index).max(1)] += stored + model.gradient_bytes(index) + model.state_bytes(index);
        }
        for updater in model.engine.optimizers.iter().flat_map(|optimizers| &optimizers.updaters) {
            for (task, source) in (0..updater.plan.tasks.len()).filter_map(|task| Some((task, updater.owner(task)?))) {
                seconds[users.source(source).max(1)] += updater.plan.times[task].as_secs_f64();
            }
            for (state, source) in updater.states().filter_map(|(state, home)| Some((state, home?))) {
                bytes[users.source(source).max(1)] += updater.graph.0.type_of(state).bytes();
            }
        }
        for place in 1..=count {
            (seconds[place], bytes[place]) = (seconds[place] + seconds[place - 1], bytes[place] + bytes[place - 1]);
        }
        Self { seconds, bytes }
    }
}

/// For each place between nodes, the bytes that nodes after it take from nodes or sources before it.
fn crossing(graph: &GraphData) -> Vec<usize> {
    let mut spans = vec![None::<Range<usize>>; graph.values.len()];
    for node in &graph.nodes {
        let tensors = node.bindings().filter(|(slot, _)| slot.role() != crate::task::Role::Size);
        tensors.for_each(|(_, value)| spans[value].get_or_insert(node.id..node.id).end = node.id);
    }
    let (mut born, mut dead) = (vec![0; graph.nodes.len() + 1], vec![0; graph.nodes.len() + 1]);
    for (span, value) in spans.iter().zip(&graph.values).filter_map(|(span, value)| Some((span.as_ref()?, value))) {
        born[span.start + 1] += value.largest.bytes();
        dead[span.end + 1] += value.largest.bytes();
    }
    born.iter().zip(dead).scan(0, |live, (born, dead)| Some(*live + born - dead).inspect(|now| *live = *now)).collect()
}

/// Marks each place that is crossed by a value which `plan` has fused away.
fn mark_fusions(graph: &GraphData, plan: &Plan, places: &mut [bool]) {
    let mut is_kept = vec![false; plan.counts.len()];
    plan.nodes.iter().flat_map(|node| node.outputs()).for_each(|value| is_kept[value] = true);
    for node in &graph.nodes {
        let producers = node.reads().filter(|&value| !is_kept[value]).filter_map(|value| graph.producer(value));
        producers.for_each(|producer| places[producer.id + 1..=node.id].fill(true));
    }
}

/// The places at which a part may begin or end, in order.
fn places(crossing: &[usize], is_allowed: impl Fn(usize) -> bool) -> Vec<usize> {
    let inner = Vec::from_iter((1..crossing.len() - 1).filter(|&place| is_allowed(place)));
    let best = inner.chunks(inner.len().div_ceil(MOST_PLACES).max(1));
    let best = best.filter_map(|stretch| stretch.iter().copied().min_by_key(|&place| crossing[place]));
    [0].into_iter().chain(best).chain([crossing.len() - 1]).collect()
}

/// Finds the fastest partition in which each device's estimated bytes stay below its `room`, and returns the nodes of
/// each device.
fn cheapest(
    places: &[usize],
    sums: &[Sums],
    room: &[usize],
    transfer: impl Fn(usize, usize) -> f64,
) -> Option<Vec<Range<usize>>> {
    // For each number of devices and each place: the least time up to there, and where the last device's part begins.
    let mut best = vec![Vec::from_iter((0..places.len()).map(|end| (end == 0).then_some((0.0, 0))))];
    for (device, Sums { seconds, bytes }) in sums.iter().enumerate() {
        let part = |start: usize, end: usize| {
            let (before, (from, to)) = (best[device][start]?.0, (places[start], places[end]));
            let time = if start == end { 0.0 } else { seconds[to] - seconds[from] + transfer(device, from) };
            (start == end || bytes[to] - bytes[from] < room[device]).then_some((before + time, start))
        };
        let least =
            |end: usize| (0..=end).rev().filter_map(|start| part(start, end)).min_by(|a, b| a.0.total_cmp(&b.0));
        best.push((0..places.len()).map(least).collect());
    }
    let (mut parts, mut end) = (vec![0..0; sums.len()], places.len() - 1);
    for device in (0..sums.len()).rev() {
        let (_, start) = best[device + 1][end]?;
        (parts[device], end) = (places[start]..places[end], start);
    }
    Some(parts)
}
