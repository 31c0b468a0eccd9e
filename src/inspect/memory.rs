//! What memory a session needs, known from its plan.

use std::fmt;
use std::ops::RangeInclusive;

use serde::Serialize;

use crate::engine::Model;
use crate::plan::{Plan, Purpose};

/// The memory of a step at the largest sizes, in bytes. `Display` prints it as a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryReport {
    /// Weights, and states such as running statistics.
    pub weights: usize,
    /// The [packed](crate::Optimization::Packing) copies of weights that do not learn.
    pub packed_weights: usize,
    /// What the optimizers keep from step to step.
    pub optimizer_state: usize,
    /// The gradients of weights and inputs, unless each lives only briefly in the arena.
    pub gradients: usize,
    /// The values, stashes and intermediate gradients that are live when the arena is fullest.
    pub activations: usize,
    /// The kernels' scratch at that moment, and the device's buffers for packing matrices.
    pub scratch: usize,
    /// The one block that holds activations and scratch.
    pub arena: usize,
    /// The largest sum of tensors that are live together. No arena can be smaller.
    pub lower_bound: usize,
    /// All that a step needs beyond weights and optimizer state: the arena, the gradients, the device's buffers,
    /// folded constants and the working copies of states; and in a pipeline, the other micro-batches that the stage holds.
    pub transient: usize,
    /// About what the host needs to hold the plans, the graph of the update and this report.
    pub bookkeeping: usize,
    /// Everything.
    pub total: usize,
    /// What counts toward the [limit](crate::device::DeviceBuilder::memory_limit) of each of the session's devices: all
    /// but the bookkeeping and the devices' own buffers. It counts shared weights too, though those that exist stay where they are.
    pub by_device: Vec<usize>,
    /// The tensors of the arena, the largest first.
    pub tensors: Vec<PlannedTensor>,
}

/// A tensor's place in the arena.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PlannedTensor {
    /// Its scope, operator and slot, such as `fc1/linear.y`, with `.grad` for a gradient.
    pub name: String,
    /// The position of its device among the session's.
    pub device: usize,
    /// Where it starts in that device's arena.
    pub offset: usize,
    /// Its size, rounded up to a cache line.
    pub bytes: usize,
    /// The first and the last task of the step that use it.
    pub lifetime: RangeInclusive<usize>,
}

impl MemoryReport {
    /// The report of `model`, whose current plan must be its largest.
    pub(crate) fn of(model: &Model) -> Self {
        let (by_device, pipeline_bytes, optimizers) =
            (model.bytes_by_device(), model.pipeline_bytes(), &model.engine.optimizers);
        let (graph, plan) = (model.graph(), &*model.plan());
        let stored = graph.sources.iter().filter(|source| source.is_stored());
        let weights: usize = stored.map(|source| graph.held_type(source).bytes()).sum();
        let optimizer_state: usize = optimizers.iter().flat_map(|own| own.state_bytes()).map(|(bytes, _)| bytes).sum();
        let scratch: usize = (0..plan.footprints.len()).map(|device| scratch_at_peak(plan, device)).sum();
        let packed_weights = plan.kept.iter().map(|kept| kept.bytes).sum();
        let transient = plan.bytes() + model.fixed_bytes() + pipeline_bytes;
        let lower_bound: usize = plan.footprints.iter().map(|footprint| footprint.lower_bound).sum();
        let mut tensors =
            Vec::from_iter(plan.buffers.iter().filter(|buffer| buffer.bytes > 0).map(|buffer| PlannedTensor {
                name: plan.name_of(graph, buffer),
                device: buffer.device,
                offset: buffer.offset,
                bytes: buffer.bytes,
                lifetime: buffer.first..=buffer.last,
            }));
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.bytes));
        let updaters = optimizers.iter().flat_map(|optimizers| &optimizers.updaters);
        let bookkeeping = plan.bookkeeping_bytes()
            + updaters.map(|own| own.plan.bookkeeping_bytes() + own.graph.0.bookkeeping_bytes()).sum::<usize>()
            + tensors.iter().map(|tensor| size_of::<PlannedTensor>() + tensor.name.len()).sum::<usize>();
        Self {
            weights,
            packed_weights,
            optimizer_state,
            gradients: (0..graph.sources.len()).map(|source| model.gradient_bytes(source)).sum(),
            activations: lower_bound - scratch,
            scratch: scratch + model.engine.settings().workspace_bytes(),
            arena: plan.footprints.iter().map(|footprint| footprint.arena).sum(),
            lower_bound,
            transient,
            bookkeeping,
            total: weights + packed_weights + optimizer_state + transient + bookkeeping,
            by_device,
            tensors,
        }
    }
}

fn scratch_at_peak(plan: &Plan, device: usize) -> usize {
    let times = plan.tasks.len() + 2;
    let (mut born, mut dead, mut scratch) = (vec![0; times], vec![0; times], vec![0; times]);
    for buffer in plan.buffers.iter().filter(|buffer| buffer.device == device) {
        born[buffer.first] += buffer.bytes;
        dead[buffer.last + 1] += buffer.bytes;
        scratch[buffer.first] += if buffer.purpose == Purpose::Scratch { buffer.bytes } else { 0 };
    }
    let mut live = 0;
    let peak = (0..times).find(|&time| {
        live = live + born[time] - dead[time];
        live == plan.footprints[device].lower_bound
    });
    peak.map_or(0, |time| scratch[time])
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LARGEST: usize = 5;
        let totals = [
            ("weights", self.weights),
            ("packed weights", self.packed_weights),
            ("optimizer state", self.optimizer_state),
            ("transient", self.transient),
            ("  gradients", self.gradients),
            ("  activations", self.activations),
            ("  scratch", self.scratch),
            ("bookkeeping", self.bookkeeping),
            ("total", self.total),
            ("arena", self.arena),
            ("  its lower bound", self.lower_bound),
        ];
        let largest = self.tensors.iter().take(LARGEST).map(|tensor| (format!("  {}", tensor.name), tensor.bytes));
        let totals = totals.into_iter().filter(|&row| row != ("packed weights", 0));
        let mut rows = totals.map(|(name, bytes)| (name.to_owned(), bytes)).chain(largest);
        rows.try_for_each(|(name, bytes)| writeln!(f, "{:>10.2} MiB  {name}", bytes as f64 / f64::from(1 << 20)))
    }
}
