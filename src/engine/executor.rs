//! Runs the tasks of a pass: it lends them the weights, the data and the arena, and submits them to the device.

use std::ops::Range;

use super::feed::Feed;
use super::kept::KeptMemory;
use super::parameters::{Parameters, pick};
use super::pass::Pass;
use super::settings::{RandomKey, Settings};
use crate::batching::Results;
use crate::device::{self, Arenas, Buffer, RunContext, Watch};
use crate::error::lock;
use crate::graph::SourceKind;
use crate::plan::space;
use crate::task::frame::{Memory, SpaceTable};
use crate::weights::Table;
use crate::{Device, Result};

/// The memory that all passes of a session share.
pub(crate) struct Executor {
    pub settings: Settings,
    pub parameters: Parameters,
    pub arenas: Arenas,
    /// For each device, the largest arena that any plan has needed so far.
    arena_bytes: Vec<usize>,
    /// Pairs of a space number and a buffer. In every run, the buffer overrides whatever else is bound to that space.
    pub lent: Vec<(usize, Buffer)>,
    kept: KeptMemory,
    table: SpaceTable,
}

/// An arena that an executor can work in while its own holds another micro-batch.
#[derive(Default)]
pub(crate) struct SpareArena(Arenas, Vec<usize>);

/// What a run borrows from its caller.
#[derive(Default)]
pub(crate) struct Given<'a> {
    pub feed: Option<&'a Feed<'a>>,
    pub seeds: &'a [&'a [u8]],
    /// Where the plan's one external output goes.
    pub output: Option<&'a mut [u8]>,
    /// Pairs of a space number and a buffer. In this run, the buffer overrides whatever else is bound to that space.
    pub buffers: &'a mut [(usize, Buffer)],
}

impl<'a> Given<'a> {
    pub fn new(feed: &'a Feed<'a>, seeds: &'a [&'a [u8]]) -> Self {
        Self { feed: Some(feed), seeds, ..Self::default() }
    }
}

impl Executor {
    pub fn new(settings: Settings, parameters: Parameters) -> Self {
        let arena_bytes = vec![0; settings.devices.len()];
        Self {
            settings,
            parameters,
            arenas: Arenas::default(),
            arena_bytes,
            lent: Vec::new(),
            kept: KeptMemory::default(),
            table: SpaceTable::default(),
        }
    }

    /// Another executor on the same weights, whose memory does not count toward the devices' limits.
    pub fn beside(&self) -> Result<Self> {
        let devices = self.settings.devices.iter().map(Device::unlimited).collect();
        let mut other = Self::new(Settings { devices, ..self.settings.clone() }, self.parameters.without_buffers());
        for (position, lent) in self.arenas.all().iter().enumerate().skip(self.settings.devices.len()) {
            other.arenas.set(position, other.device().allocate(lent.len(), "a value that the caller keeps")?);
        }
        Ok(other)
    }

    /// The first device, which is the only one if it is an accelerator.
    pub fn device(&self) -> &Device {
        &self.settings.devices[0]
    }

    /// Lets the arena shrink to what the next pass needs, and frees what kernels have kept.
    pub fn forget_sizes(&mut self) {
        self.kept.clear();
        self.arena_bytes.fill(0);
    }

    pub fn exchange_arena(&mut self, SpareArena(arenas, bytes): &mut SpareArena) {
        bytes.resize(self.arena_bytes.len(), 0);
        std::mem::swap(&mut self.arenas, arenas);
        std::mem::swap(&mut self.arena_bytes, bytes);
    }

    /// Makes the plan of `pass` if it is new, gives it room in the arena, and computes its constants.
    pub fn prepare(&mut self, pass: &Pass) -> Result<()> {
        let (compiled, devices, origins) = (pass.compile()?, &self.settings.devices, &pass.bindings.origins);
        let mut plan = compiled.plan();
        if pass.round == 0 && !origins.is_empty() {
            plan.nodes.iter_mut().for_each(|node| node.origin.clone_from(&origins[node.id]));
        }
        self.arenas.resize(
            devices,
            |device| self.arena_bytes[device].max(plan.footprints[device].arena),
            "the arena",
        )?;
        // The arena keeps its new size, unless the plan is an inspected one, which keeps every value.
        if !pass.goal().is_inspected {
            let each = self.arena_bytes.iter_mut().zip(&plan.footprints);
            each.for_each(|(bytes, footprint)| *bytes = footprint.arena.max(*bytes));
        }
        self.kept.refresh(&plan, &self.parameters, devices)?;
        if plan.folded.is_empty() || lock(&compiled.folded).is_some() {
            return Ok(());
        }
        let (mut folded, tasks) = (Arenas::default(), plan.folded.clone());
        folded.resize(devices, |device| plan.footprints[device].folded, "the folded constants")?;
        drop(plan);
        *lock(&compiled.folded) = Some(folded);
        let context = RunContext { watch: Watch::Nothing, ..self.settings.context(0, RandomKey::Evaluation(0)) };
        let ran = self.run(pass, tasks, &Table::default(), Given::default(), context);
        ran.inspect_err(|_| *lock(&compiled.folded) = None)
    }

    /// Runs some tasks of a pass that has been prepared.
    pub fn run(
        &mut self,
        pass: &Pass,
        tasks: Range<usize>,
        weights: &Table,
        given: Given<'_>,
        context: RunContext,
    ) -> Result<()> {
        let (compiled, goal, devices) = (pass.compiled(), pass.goal(), &self.settings.devices);
        if tasks.end > compiled.backward.start && !goal.transient_gradients {
            self.parameters.reach(pass, devices, context.accumulate)?;
        }
        let (mut plan, ends_backward) = (compiled.plan(), !tasks.is_empty() && tasks.end == compiled.backward.end);
        self.kept.refresh(&plan, &self.parameters, devices)?;
        let (mut folded, mut memory) = (lock(&compiled.folded), Memory::new(&mut self.table));
        self.kept.lend(&mut memory);
        self.arenas.lend(&mut memory, space::arena);
        folded.iter_mut().for_each(|folded| folded.lend(&mut memory, space::folded));
        for (parameter, source) in pick(&mut self.parameters, &pass.bindings.parameters) {
            // Constants are folded without any weights.
            match (&goal.graph.0.sources[source].kind, parameter.entry.and_then(|entry| weights.entries.get(entry))) {
                (SourceKind::State(_), _) => memory.lend_mut(space::source(source), &mut parameter.state.working),
                (_, Some(entry)) => memory.lend(space::source(source), &entry.buffer),
                _ => {}
            }
            memory.lend_mut(space::gradient(source), &mut parameter.gradient);
        }
        pass.bindings.values.iter().for_each(|(source, value)| memory.lend(space::source(*source), value.span()));
        let fed = given.feed.iter().flat_map(|feed| feed.entries.iter());
        fed.for_each(|(key, bytes)| memory.lend(space::source(key.index), *bytes));
        (0..).zip(given.seeds).for_each(|(position, seed)| memory.lend(space::given(position), *seed));
        given.output.into_iter().for_each(|bytes| memory.lend_mut(space::given(0), bytes));
        self.lent.iter_mut().chain(given.buffers).for_each(|(space, buffer)| memory.lend_mut(*space, buffer));
        device::run(devices, &mut plan, tasks, &mut memory, context)?;
        let mut lookups = plan.lookups.iter().filter(|_| ends_backward);
        lookups.try_for_each(|lookup| self.parameters[lookup.source].add_lookup(lookup, &self.arenas, devices))
    }

    /// Calls `read` with what the latest run, which was one of `pass`, has left in its outputs.
    pub fn results<T>(&self, pass: &Pass, read: impl FnOnce(Results<'_>) -> T) -> T {
        read(Results { plan: &pass.compiled().plan(), arenas: &self.arenas })
    }
}
