//! What stays the same for all plans of a session.

use slotgrad_kernels::random::Stream;

use crate::batching::Batching;
use crate::device::{RunContext, Watch};
use crate::plan::{Goal, Placement, Plan};
use crate::ranks::Mesh;
use crate::weights::{Initialisation, Provenance};
use crate::{Device, Optimization, Result};

#[derive(Clone)]
pub(crate) struct Settings {
    /// One, unless the graph is partitioned.
    pub devices: Vec<Device>,
    pub placement: Placement,
    pub drawing: Initialisation,
    pub batching: Batching,
    pub optimizations: Vec<Optimization>,
    pub budget: Option<usize>,
    pub watch: Watch,
    pub mesh: Mesh,
}

/// Selects the random stream of a pass.
#[derive(Clone, Copy)]
pub(crate) enum RandomKey {
    /// A training pass: the number of its micro-batch, and how many attempts at the same step have been discarded. The
    /// attempts are counted so that a step that failed on an unlucky draw gets other random numbers when it is tried
    /// again.
    Training {
        batch: u64,
        discards: u64,
    },
    /// The evaluation of this number.
    Evaluation(u64),
    Update,
}

impl Settings {
    /// The defaults of a session on these devices.
    pub fn on(devices: Vec<Device>) -> Self {
        Self {
            devices,
            placement: Placement::default(),
            drawing: Initialisation { seed: 0, provenance: Provenance::Provisional, adds: true },
            batching: Batching::default(),
            optimizations: Optimization::ALL.to_vec(),
            budget: None,
            watch: Watch::Nothing,
            mesh: Mesh::default(),
        }
    }

    pub fn plan(&self, goal: &Goal<'_>) -> Result<Plan> {
        Plan::new(goal, &Vec::from_iter(self.devices.iter().map(Device::processor)))
    }

    pub fn optimizations_without(&self, unwanted: &[Optimization]) -> Vec<Optimization> {
        self.optimizations.iter().copied().filter(|each| !unwanted.contains(each)).collect()
    }

    /// The memory that the devices hold for their kernels.
    pub fn workspace_bytes(&self) -> usize {
        self.devices.iter().map(Device::workspace_bytes).sum()
    }

    /// The device that holds a source of the session's graph.
    pub fn home(&self, source: usize) -> &Device {
        &self.devices[self.placement.source(source)]
    }

    /// The run-time values of a pass after `step` updates.
    pub fn context(&self, step: u64, key: RandomKey) -> RunContext {
        let root = Stream::new(self.drawing.seed);
        let stream = match key {
            RandomKey::Training { batch, discards } => root.fork(0).fork(step).fork(batch.wrapping_add(discards << 32)),
            RandomKey::Evaluation(number) => root.fork(1).fork(number),
            RandomKey::Update => root.fork(2).fork(step),
        };
        // Ranks that see other samples draw other numbers for them, but must all make the same update.
        let stream = match (self.mesh.data.rank(), key) {
            (0, _) | (_, RandomKey::Update) => stream,
            (rank, _) => stream.named("rank").fork(rank as u64),
        };
        // The gradient checker's audit is of the model's kernels.
        let watch =
            if self.watch == Watch::Duties && matches!(key, RandomKey::Update) { Watch::Nothing } else { self.watch };
        RunContext { step, stream, accumulate: false, watch, is_deferred: false }
    }
}
