//! Runs one graph: finds the plan for a feed, and lends it the weights, the data and the arena.

use std::ops::Range;

use slotgrad_kernels::random::Stream;

use super::feed::Feed;
use super::weights::{Table, Weights};
use crate::device::{Buffer, Request};
use crate::error::{bail, ensure, listed};
use crate::graph::keys::Key;
use crate::graph::{GraphData, SourceKind, ValueId};
use crate::plan::cache::Cache;
use crate::plan::{Budget, Goal, Plan, space};
use crate::task::Mode;
use crate::task::frame::{Memory, Region, SpaceTable};
use crate::{Device, ElementType, Graph, Optimization, Result};

/// What stays the same for all plans of a session.
pub(super) struct Settings {
    pub device: Device,
    pub seed: u64,
    pub optimizations: Vec<Optimization>,
    pub budget: Option<usize>,
    /// The mode of the passes that have a backward.
    pub mode: Mode,
    pub objective: Objective,
    /// Each gradient lives only until its weight has been updated.
    pub transient_gradients: bool,
}

/// Where backward starts.
pub(super) enum Objective {
    /// At a loss. Its denominator, if that is a tensor, must be readable too.
    Loss {
        loss: ValueId,
        denominator: Option<ValueId>,
    },
    /// At every output that has a gradient.
    Outputs,
    None,
}

/// What tells the plans of a session apart.
#[derive(Clone, Default, PartialEq)]
struct PlanKey {
    variables: Vec<usize>,
    available: Vec<bool>,
    /// Positions among the graph's outputs. A pass with a backward computes all that it can.
    outputs: Vec<usize>,
    kind: PassKind,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum PassKind {
    #[default]
    WithBackward,
    Evaluation,
    /// An evaluation that writes its output to the caller's buffer.
    IntoBuffer,
}

pub(super) struct Prepared {
    pub plan: Plan,
    /// For a gradient session: the position among the graph's outputs of each seed.
    pub seeds: Vec<usize>,
    /// `None` until the folded tasks have run.
    folded: Option<Buffer>,
}

/// What a run borrows from the caller, beyond the feed.
pub(super) enum Given<'a> {
    Seeds(&'a [&'a [u8]]),
    Output(&'a mut [u8]),
}

/// The run-time values of a pass.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub step: u64,
    pub stream: Stream,
    pub accumulate: bool,
    pub audit: bool,
}

pub(super) struct Runner {
    pub graph: Graph,
    pub settings: Settings,
    /// By source: whether its gradient is wanted.
    pub differentiated: Vec<bool>,
    pub weights: Weights,
    /// By source: its entry among the weights.
    pub links: Vec<Option<usize>>,
    /// By source. Kernels change a copy of each state, so that a step that fails or is dropped leaves no trace.
    states: Vec<Buffer>,
    /// By source: the version from which that copy was taken.
    state_versions: Vec<Option<u64>>,
    /// By source.
    pub gradients: Vec<Buffer>,
    pub arena: Buffer,
    /// The transient memory that is neither the plan's nor this runner's.
    pub other_bytes: usize,
    /// What the plan for the largest sizes needs.
    planned_bytes: usize,
    cache: Cache<PlanKey, Prepared>,
    key: PlanKey,
    table: SpaceTable,
}

impl Runner {
    /// Allocates nothing on the device yet.
    pub fn new(graph: Graph, settings: Settings, weights: Weights, cached_plans: usize) -> Self {
        let count = graph.0.sources.len();
        let buffers = || (0..count).map(|_| Buffer::default()).collect();
        Self {
            graph,
            settings,
            differentiated: vec![false; count],
            weights,
            links: Vec::new(),
            states: buffers(),
            state_versions: vec![None; count],
            gradients: buffers(),
            arena: Buffer::default(),
            other_bytes: 0,
            planned_bytes: 0,
            cache: Cache::new(cached_plans),
            key: PlanKey::default(),
            table: SpaceTable::default(),
        }
    }

    /// The bytes of the gradient buffer of a source.
    pub fn gradient_bytes(&self, source: usize) -> usize {
        let is_kept = self.differentiated[source] && !self.settings.transient_gradients;
        usize::from(is_kept) * self.graph.0.type_of(&self.graph.0.sources[source]).count() * size_of::<f32>()
    }

    /// The bytes of the working copy of a source.
    pub fn state_bytes(&self, source: usize) -> usize {
        let source = &self.graph.0.sources[source];
        if matches!(source.kind, SourceKind::State(_)) { self.graph.0.type_of(source).bytes() } else { 0 }
    }

    /// The transient memory outside the plan.
    pub fn fixed_bytes(&self) -> usize {
        let own: usize =
            (0..self.states.len()).map(|source| self.gradient_bytes(source) + self.state_bytes(source)).sum();
        own + self.other_bytes + self.settings.device.workspace_bytes()
    }

    /// Forgets all plans, and makes the one for the largest sizes with every input fed.
    pub fn plan_largest(&mut self) -> Result<()> {
        let graph = &self.graph.0;
        let has_backward = !matches!(self.settings.objective, Objective::None);
        self.key = PlanKey {
            variables: graph.variables.iter().map(|variable| variable.max).collect(),
            available: vec![true; graph.sources.len()],
            outputs: if has_backward { Vec::new() } else { (0..graph.outputs.len()).collect() },
            kind: if has_backward { PassKind::WithBackward } else { PassKind::Evaluation },
        };
        let largest = self.make_plan(self.settings.budget)?;
        self.planned_bytes = largest.plan.bytes();
        self.cache.clear();
        self.cache.insert(self.key.clone(), largest);
        Ok(())
    }

    /// Gives each buffer the size that the present plan and gradients need.
    pub fn allocate(&mut self) -> Result<()> {
        let (graph, device) = (&self.graph.0, &self.settings.device);
        for (index, source) in graph.sources.iter().enumerate() {
            let (gradient, state, name) = (self.gradient_bytes(index), self.state_bytes(index), &source.name);
            device.resize(&mut self.gradients[index], gradient, format_args!("the gradient of `{name}`"))?;
            device.resize(&mut self.states[index], state, format_args!("the working copy of `{name}`"))?;
        }
        device.resize(&mut self.arena, self.cache.current().plan.arena_bytes, "the arena")?;
        if self.links.is_empty() {
            let learns = !matches!(self.settings.objective, Objective::None);
            self.links = self.weights.link(graph, device, self.settings.seed, learns)?;
        }
        Ok(())
    }

    /// Makes the plan for this feed the current one.
    pub fn select(&mut self, feed: &Feed<'_>, kind: PassKind, outputs: impl IntoIterator<Item = Key>) -> Result<()> {
        feed.resolve(&self.graph.0, &mut self.key.available, &mut self.key.variables)?;
        self.key.kind = kind;
        self.key.outputs.clear();
        for output in outputs {
            self.key.outputs.push(output.within(&self.graph.0, "output")?);
        }
        if !self.cache.touch(&self.key) {
            // Under a budget, a smaller batch recomputes as much as keeps it within the arena that there is.
            let present = self.settings.budget.map(|_| self.fixed_bytes() + self.planned_bytes);
            let prepared = self.make_plan(present).or_else(|_| self.make_plan(self.settings.budget))?;
            self.cache.insert(self.key.clone(), prepared);
        }
        let (device, prepared) = (&self.settings.device, self.cache.current_mut());
        if prepared.plan.arena_bytes > self.arena.len() {
            device.resize(&mut self.arena, prepared.plan.arena_bytes, "the arena")?;
        }
        if prepared.folded.is_none() {
            prepared.folded = Some(device.allocate(prepared.plan.folded_bytes, "the folded constants")?);
            let (tasks, stream) = (prepared.plan.folded.clone(), Stream::new(0));
            let folded =
                self.run(tasks, feed, Given::Seeds(&[]), Moment { step: 0, stream, accumulate: false, audit: false });
            folded.inspect_err(|_| self.cache.current_mut().folded = None)?;
        }
        Ok(())
    }

    fn make_plan(&self, budget: Option<usize>) -> Result<Prepared> {
        let (graph, settings, key) = (&*self.graph.0, &self.settings, &self.key);
        let has_backward = key.kind == PassKind::WithBackward;
        let differentiated =
            self.differentiated.iter().zip(&key.available).map(|(&wanted, &there)| wanted && there && has_backward);
        let differentiated = Vec::from_iter(differentiated);
        let computable = graph.computable(&key.available);
        let value = |&output: &usize| graph.outputs[output].1;
        let mut chosen = key.outputs.clone();
        if has_backward {
            chosen.extend((0..graph.outputs.len()).filter(|output| computable[value(output)]));
        }
        let (mut outputs, mut seeded, mut seeds) = (Vec::from_iter(chosen.iter().map(value)), Vec::new(), Vec::new());
        match settings.objective {
            Objective::Loss { loss, denominator } if has_backward => {
                outputs.extend(denominator);
                seeds.push(loss);
            }
            Objective::Outputs if has_backward => {
                // With no output to compute, ask for all, so that the error names what the feed lacks.
                outputs.extend(graph.outputs.iter().map(|(_, value)| value).filter(|_| chosen.is_empty()));
                let depends = graph.depending(&graph.nodes, |source| differentiated[source]);
                seeded.extend(chosen.iter().filter(|output| depends[value(output)]));
                seeds.extend(seeded.iter().map(value));
            }
            _ => {}
        }
        let goal = Goal {
            graph,
            variables: &key.variables,
            available: &key.available,
            outputs: &outputs,
            external_outputs: key.kind == PassKind::IntoBuffer,
            seeds: &seeds,
            differentiated: &differentiated,
            transient_gradients: settings.transient_gradients,
            mode: if has_backward { settings.mode } else { Mode::Evaluation },
            optimizations: &settings.optimizations,
            budget: budget.map(|total| Budget { total, taken: self.fixed_bytes() }),
        };
        Ok(Prepared { plan: Plan::new(&goal, settings.device.host())?, seeds: seeded, folded: None })
    }

    pub fn prepared(&self) -> &Prepared {
        self.cache.current()
    }

    pub fn plan(&self) -> &Plan {
        &self.prepared().plan
    }

    /// Runs some tasks of the current plan, with the weights as they are now.
    pub fn run(&mut self, tasks: Range<usize>, feed: &Feed<'_>, given: Given<'_>, moment: Moment) -> Result<()> {
        let weights = self.weights.clone();
        self.run_on(&weights.read(), tasks, feed, given, moment)
    }

    /// [`run`](Self::run), for a caller that holds the lock on the weights.
    pub fn run_on(
        &mut self,
        weights: &Table,
        tasks: Range<usize>,
        feed: &Feed<'_>,
        given: Given<'_>,
        moment: Moment,
    ) -> Result<()> {
        let (graph, prepared) = (&*self.graph.0, self.cache.current_mut());
        let mut memory = Memory::new(&mut self.table, space::given(graph, graph.outputs.len()));
        memory.lend_mut(space::ARENA, self.arena.bytes_mut());
        prepared.folded.iter_mut().for_each(|folded| memory.lend_mut(space::FOLDED, folded.bytes_mut()));
        let own = self.states.iter_mut().zip(&mut self.gradients).zip(&self.links);
        for (index, (source, ((state, gradient), link))) in graph.sources.iter().zip(own).enumerate() {
            match (&source.kind, link) {
                (SourceKind::Constant(literal), _) => memory.lend(space::source(index), literal.bytes()),
                (SourceKind::State(_), _) => memory.lend_mut(space::source(index), state.bytes_mut()),
                (_, Some(link)) => memory.lend(space::source(index), weights.entries[*link].buffer.bytes()),
                _ => {}
            }
            memory.lend_mut(space::gradient(index), gradient.bytes_mut());
        }
        feed.entries.iter().for_each(|(key, bytes)| memory.lend(space::source(key.index), bytes));
        match given {
            Given::Seeds(seeds) => {
                (0..).zip(seeds).for_each(|(position, seed)| memory.lend(space::given(graph, position), seed))
            }
            Given::Output(bytes) => memory.lend_mut(space::given(graph, 0), bytes),
        }
        let Moment { step, stream, accumulate, audit } = moment;
        self.settings.device.run(&mut prepared.plan, &mut memory, Request { tasks, step, stream, accumulate, audit })
    }

    /// The bytes and the sizes of a value that the current plan has computed as an output.
    pub fn read(&self, value: ValueId) -> Option<(&[u8], &[usize])> {
        let output = self.plan().outputs.iter().find(|output| output.value == value)?;
        Some((self.arena_region(output.region), &output.sizes))
    }

    /// The one element of a value that the current plan has computed as an output.
    pub fn scalar(&self, value: ValueId) -> Option<f32> {
        let (bytes, _) = self.read(value)?;
        Some(match self.graph.0.values[value].largest.element() {
            ElementType::F32 => bytemuck::pod_read_unaligned(bytes),
            ElementType::Bf16 => bytemuck::pod_read_unaligned::<half::bf16>(bytes).to_f32(),
            ElementType::F16 => bytemuck::pod_read_unaligned::<half::f16>(bytes).to_f32(),
            ElementType::I64 => bytemuck::pod_read_unaligned::<i64>(bytes) as f32,
            ElementType::I32 => bytemuck::pod_read_unaligned::<i32>(bytes) as f32,
            ElementType::U8 | ElementType::Bool => bytes[0].into(),
        })
    }

    pub fn arena_region(&self, region: Region) -> &[u8] {
        let start = if region.len == 0 { 0 } else { region.start };
        &self.arena.bytes()[start..][..region.len]
    }

    /// Refreshes the working copy of each state: always, or only if the weights have a newer one.
    pub fn load_states(&mut self, weights: &Table, always: bool) {
        for ((copy, seen), link) in self.states.iter_mut().zip(&mut self.state_versions).zip(&self.links) {
            let entry = link
                .map(|link| &weights.entries[link])
                .filter(|entry| copy.len() > 0 && (always || *seen != Some(entry.version)));
            if let Some(entry) = entry {
                copy.bytes_mut().copy_from_slice(entry.buffer.bytes());
                *seen = Some(entry.version);
            }
        }
    }

    /// Makes the working copy of each state the one that lasts.
    pub fn commit_states(&self, weights: &mut Table) {
        for (copy, link) in self.states.iter().zip(&self.links).filter(|(copy, _)| copy.len() > 0) {
            if let Some(entry) =
                link.map(|link| &mut weights.entries[link]).filter(|entry| entry.buffer.bytes() != copy.bytes())
            {
                entry.buffer.bytes_mut().copy_from_slice(copy.bytes());
                entry.version += 1;
            }
        }
    }

    /// A number that changes whenever one of this graph's weights or states does.
    pub fn version(&self, weights: &Table) -> u64 {
        self.links.iter().flatten().map(|&link| weights.entries[link].version).sum()
    }

    /// The source of the weight `name`, if its gradient is computed.
    pub fn differentiated_weight(&self, name: &str) -> Result<usize> {
        let graph: &GraphData = &self.graph.0;
        let found =
            graph.sources.iter().position(|source| source.name == name && matches!(source.kind, SourceKind::Weight(_)));
        let Some(source) = found else {
            bail!(Name, "there is no weight `{name}`: there are {}", listed(self.graph.weights().map(|(name, _)| name)))
        };
        ensure!(self.differentiated[source], Name, "`{name}` is frozen, so it has no gradient");
        Ok(source)
    }

    /// Whether the last feed had this source.
    pub fn was_fed(&self, source: usize) -> bool {
        self.key.available[source]
    }
}
