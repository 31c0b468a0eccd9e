//! A static graph on the engine. All that its steps need is planned and allocated before the first.

use std::sync::{Arc, MutexGuard};

use smallvec::SmallVec;

use super::feed::{Feed, Seeds};
use super::freezing::Freezing;
use super::parameters::Parameter;
use super::passes::{PassKind, Passes};
use super::pipeline::Pipeline;
use super::step::Engine;
use crate::device::Watch;
use crate::error::{bail, ensure, listed};
use crate::graph::keys::Key;
use crate::graph::names::check_pattern;
use crate::graph::{GraphData, Node, SourceKind, ValueId};
use crate::plan::Plan;
use crate::weights::{Table, WIDEN};
use crate::{ElementType, Error, ErrorKind, Graph, Result};

pub(crate) struct Model {
    /// The whole model, of which this rank may run a part.
    pub whole: Graph,
    pub passes: Passes,
    pub engine: Engine,
    pub freezing: Freezing,
    /// `None` unless the feed is cut into micro-batches, or the model into stages.
    pub pipeline: Option<Box<Pipeline>>,
    /// The buffers do not match the current plans, because they have not been allocated yet or allocation has failed.
    is_unallocated: bool,
    is_linked: bool,
}

impl Model {
    /// Creates the model without planning or allocating anything.
    pub fn new(whole: Graph, passes: Passes, mut engine: Engine, freezing: Freezing) -> Self {
        let graph = &passes.graph.0;
        for (index, source) in graph.sources.iter().enumerate() {
            let device = engine.settings().placement.source(index);
            engine.executor.parameters.push(Parameter::new(&source.name, &graph.held_type(source), device, index));
        }
        let mut model = Self {
            whole,
            passes,
            engine,
            freezing: Freezing::default(),
            pipeline: None,
            is_unallocated: true,
            is_linked: false,
        };
        model.mark_frozen(freezing);
        model
    }

    /// This rank's own graph.
    pub fn graph(&self) -> &GraphData {
        &self.passes.graph.0
    }

    /// The plan of the latest pass, or the one for the largest sizes before the first.
    pub fn plan(&self) -> MutexGuard<'_, Plan> {
        self.passes.current().compiled().plan()
    }

    /// Fails unless `pattern` chooses a weight or a running statistic.
    pub fn check_prefix(&self, pattern: &str) -> Result<()> {
        let graph = &self.whole;
        let statistics = graph.0.nodes.iter().flat_map(Node::statistics).filter_map(|value| graph.0.source_of(value));
        check_pattern(
            pattern,
            "weight",
            graph.weights().map(|(name, _)| name).chain(statistics.map(|source| &*source.name)),
        )
    }

    fn mark_frozen(&mut self, freezing: Freezing) {
        let (learns, Passes { graph, frozen, differentiated, .. }) = (self.passes.has_backward(), &mut self.passes);
        let statistics = foldhash::HashSet::from_iter(graph.0.nodes.iter().flat_map(Node::statistics));
        for (index, source) in graph.0.sources.iter().enumerate() {
            frozen[index] = statistics.contains(&source.value) && freezing.has(&source.name);
            if matches!(source.kind, SourceKind::Weight(_)) {
                differentiated[index] = learns && !freezing.has(&source.name);
            }
        }
        self.freezing = freezing;
    }

    /// Changes which weights are frozen, in a model that has been allocated. If that fails, the old choice stays.
    pub fn set_freezing(&mut self, freezing: Freezing) -> Result<()> {
        let before = self.freezing.clone();
        self.engine.weights.settle()?;
        self.mark_frozen(freezing);
        self.plan_largest().and_then(|()| self.allocate()).or_else(|error| {
            self.mark_frozen(before);
            self.plan_largest().and(Err(error))
        })
    }

    /// Plans the update, and the pass at the largest sizes.
    pub fn plan_largest(&mut self) -> Result<()> {
        self.is_unallocated = true;
        self.mark_usage();
        if let (Some(optimizers), Some(objective)) = (&mut self.engine.optimizers, self.passes.objective()) {
            let Passes { graph, differentiated, transient_gradients, .. } = &self.passes;
            let trained = Vec::from_iter((0..differentiated.len()).filter(|&source| differentiated[source]));
            let cause = "the graph has no weight, or all are frozen";
            ensure!(!trained.is_empty(), Graph, "there is nothing to train: {cause}");
            if let Some((source, element)) =
                trained.iter().map(|&own| &graph.0.sources[own]).find_map(|own| Some((own, own.held?.element)))
            {
                bail!(Setting, "`{}` is held as {element}, so it cannot learn: {WIDEN}", source.name);
            }
            let uncut = self.pipeline.as_ref().map_or(graph, |pipeline| &pipeline.stage.uncut);
            check_reached(&uncut.0, objective.value, &trained)?;
            optimizers.check_groups(&Vec::from_iter(self.whole.weights().map(|(name, own)| (name, own.sizes()))))?;
            optimizers
                .plan(&self.engine.executor, trained.chunks(if *transient_gradients { 1 } else { trained.len() }))?;
        }
        self.plan_largest_pass()?;
        if self.has_room_to_pack() {
            return Ok(());
        }
        self.passes.steady.fill(false);
        self.plan_largest_pass()
    }

    fn plan_largest_pass(&mut self) -> Result<()> {
        let fixed_bytes = self.fixed_bytes();
        let route = self.pipeline.as_mut().map(|pipeline| pipeline.route_largest(&self.passes)).transpose()?;
        self.passes.plan_largest(fixed_bytes, route.map(|route| &route.goal))
    }

    /// What a pipeline needs beside the plan's own memory. The current plan must be the largest.
    pub fn pipeline_bytes(&self) -> usize {
        self.pipeline.as_ref().map_or(0, |pipeline| pipeline.bytes(self.plan().footprints[0].arena))
    }

    /// Packed copies only save time, so they yield to any limit that the user has set, and may take no more than half of what
    /// would be left of the machine's memory.
    fn has_room_to_pack(&self) -> bool {
        let (totals, settings) = (self.bytes_by_device(), self.engine.settings());
        settings.devices.iter().zip(totals).enumerate().all(|(index, (device, total))| {
            let kept = self.plan().kept_bytes(index);
            kept == 0
                || (settings.budget.is_none()
                    && !device.is_rationed()
                    && total.saturating_add(kept) <= device.memory().available)
        })
    }

    /// The bytes of the gradient buffer of a source.
    pub fn gradient_bytes(&self, source: usize) -> usize {
        let is_kept = self.passes.differentiated[source] && !self.passes.transient_gradients;
        usize::from(is_kept) * self.engine.executor.parameters[source].gradient_bytes()
    }

    /// The bytes of the working copies of a source. An inference session also has a backup of each state.
    pub fn state_bytes(&self, source: usize) -> usize {
        let is_state = matches!(self.graph().sources[source].kind, SourceKind::State(_));
        let own = &self.engine.executor.parameters[source];
        usize::from(is_state)
            * own.tensor.bytes()
            * if self.passes.has_backward() || own.state.is_appended { 1 } else { 2 }
    }

    /// The bytes of each input that `backward` copies, for passes that come after the caller has taken the feed back.
    fn kept_inputs(&self) -> Vec<usize> {
        let is_pooled = self.passes.objective().is_some_and(|objective| objective.loss().pooling().is_some());
        let keeps = self.pipeline.is_none()
            && (self.engine.reducer.is_some() || (is_pooled && !self.passes.transient_gradients));
        self.passes.graph.inputs().filter(|_| keeps).map(|(_, input)| input.bytes()).collect()
    }

    /// The transient memory outside the plan.
    pub fn fixed_bytes(&self) -> usize {
        let (Engine { optimizers, reducer, .. }, settings) = (&self.engine, self.engine.settings());
        let own: usize =
            (0..self.graph().sources.len()).map(|source| self.gradient_bytes(source) + self.state_bytes(source)).sum();
        let update = |device| optimizers.as_ref().map_or(0, |optimizers| optimizers.arena_bytes(device));
        let parameters = self.engine.executor.parameters.iter().enumerate();
        let summed: usize = parameters.filter(|(_, own)| own.is_sharded()).map(|(id, _)| self.gradient_bytes(id)).sum();
        own + reducer.as_ref().map_or(0, |reducer| reducer.host_bytes(self.engine.device(), own - summed))
            + self.kept_inputs().iter().sum::<usize>()
            + (0..settings.devices.len()).map(update).sum::<usize>()
            + settings.workspace_bytes()
    }

    /// What counts toward the limit of each device. The current plan must be the largest.
    pub fn bytes_by_device(&self) -> Vec<usize> {
        let (optimizers, parameters) = (&self.engine.optimizers, &self.engine.executor.parameters);
        let (pipeline_bytes, plan) = (self.pipeline_bytes(), self.plan());
        let mut bytes = Vec::from_iter(plan.footprints.iter().enumerate().map(|(device, footprint)| {
            footprint.arena
                + footprint.folded
                + plan.kept_bytes(device)
                + optimizers.as_ref().map_or(0, |own| own.arena_bytes(device))
        }));
        bytes[0] += pipeline_bytes;
        for (state, weight) in optimizers.iter().flat_map(|optimizers| optimizers.state_bytes()) {
            bytes[weight.map_or(0, |weight| parameters[weight].device)] += state;
        }
        for (index, (source, parameter)) in self.graph().sources.iter().zip(parameters.iter()).enumerate() {
            let stored = if source.is_stored() { parameter.tensor.bytes() } else { 0 };
            bytes[parameter.device] += stored + self.gradient_bytes(index) + self.state_bytes(index);
        }
        bytes
    }

    /// Allocates what is missing since a change of the frozen weights.
    pub fn allocate(&mut self) -> Result<()> {
        if self.is_unallocated {
            self.allocate_own()?;
            self.link(&mut self.engine.weights.store().write())?;
        }
        Ok(())
    }

    /// Allocates all but the weights, which come last since other sessions may see them.
    pub fn allocate_own(&mut self) -> Result<()> {
        for index in 0..self.graph().sources.len() {
            let (gradient, is_state) = (self.gradient_bytes(index), self.state_bytes(index) > 0);
            let (devices, own) = (&self.engine.executor.settings.devices, &mut self.engine.executor.parameters[index]);
            own.allocate_gradient(devices, gradient)?;
            is_state.then(|| own.allocate_state(devices, !self.passes.has_backward())).transpose()?;
        }
        self.engine.kept.reserve(&self.kept_inputs());
        let Engine { executor, optimizers, .. } = &mut self.engine;
        executor.forget_sizes();
        executor.prepare(self.passes.current())?;
        optimizers.iter_mut().try_for_each(|optimizers| optimizers.allocate(&executor.settings))?;
        self.pipeline.iter_mut().try_for_each(|pipeline| pipeline.allocate(&mut self.engine, self.passes.current()))
    }

    /// Finds or makes the weights and states in the store, whose `table` this is.
    pub fn link(&mut self, table: &mut Table) -> Result<()> {
        let (Engine { executor, optimizers, weights, .. }, graph) = (&mut self.engine, &self.passes.graph.0);
        let (settings, parameters, known) = (&executor.settings, &mut executor.parameters, table.entries.len());
        if !self.is_linked {
            // An inference session adds no state to a store that it shares.
            let keeps_apart = !settings.drawing.adds && known > 0;
            for (own, source) in parameters.iter_mut().zip(&graph.sources) {
                own.is_private =
                    keeps_apart && matches!(source.kind, SourceKind::State(_)) && table.find(&own.name).is_none();
            }
            let home = |is_private| {
                let parameters = &*parameters;
                move |source: usize| (parameters[source].is_private == is_private).then(|| settings.home(source))
            };
            let private = parameters.private.write().link(graph, home(true), settings.drawing)?;
            let shared = table.link(graph, home(false), settings.drawing)?;
            for (index, (own, source)) in parameters.iter_mut().zip(&graph.sources).enumerate() {
                own.entry = private[index].or(shared[index]);
                if let (SourceKind::Weight(init) | SourceKind::State(init), Some(entry), Some(part)) =
                    (&source.kind, shared[index], &own.part)
                {
                    let engine = &settings.devices[0].host().engine;
                    table.entries[entry].split(part, (entry >= known).then_some(init), engine, settings.drawing)?;
                }
            }
            if keeps_apart {
                weights.set_private(parameters.private.store());
            }
            if let Some(accelerator) = settings.devices[0].shared_accelerator().filter(|_| optimizers.is_some()) {
                weights.set_settle(Arc::new(move || accelerator.completed(0).map(drop)));
            }
        }
        optimizers.iter_mut().flat_map(|own| &mut own.updaters).for_each(|updater| updater.link_weights(parameters));
        (self.is_linked, self.is_unallocated) = (true, false);
        Ok(())
    }

    /// Starts a step, and runs nothing yet.
    pub fn open(&mut self, feed: &Feed<'_>, kind: PassKind) -> Result<()> {
        self.engine.begin().and_then(|()| self.allocate())?;
        self.passes.select(feed, kind, [])?;
        self.engine.load(self.passes.current())
    }

    /// The forward pass of a step's first micro-batch.
    pub fn forward(&mut self, feed: &Feed<'_>) -> Result<()> {
        if self.pipeline.is_some() {
            self.engine.begin().and_then(|()| self.allocate())?;
            self.engine.counts.is_unfinished = true;
            return self.pipeline.iter_mut().try_for_each(|own| own.train(&mut self.engine, &self.passes, feed));
        }
        self.open(feed, PassKind::WithBackward)?;
        let (engine, settings) = (&self.engine, self.engine.settings());
        // The host must wait for the step if it uses loss scaling, which has to know of an overflow before the next
        // step, or if there are several ranks, which need each other's losses.
        self.engine.step.is_deferred = engine.device().accelerator().is_some()
            && settings.watch == Watch::Nothing
            && !self.passes.transient_gradients
            && settings.mesh.world.count() == 1
            && engine.optimizers.as_ref().is_some_and(|optimizers| optimizers.loss_scale.is_none());
        self.engine.counts.is_unfinished = self.engine.optimizers.is_some();
        self.engine.forward(self.passes.current(), feed)
    }

    /// The forward pass of a later micro-batch.
    pub fn accumulate(&mut self, feed: &Feed<'_>) -> Result<()> {
        self.passes.objective().iter().try_for_each(|objective| objective.check_splittable(self.engine.device()))?;
        self.engine.next_batch()?;
        if let Some(pipeline) = &mut self.pipeline {
            return pipeline.train(&mut self.engine, &self.passes, feed);
        }
        self.passes.select(feed, PassKind::WithBackward, [])?;
        self.engine.load(self.passes.current()).and_then(|()| self.engine.forward(self.passes.current(), feed))
    }

    pub fn backward(&mut self, feed: &Feed<'_>) -> Result<()> {
        match (&self.pipeline, &self.engine.reducer) {
            (None, _) => self.engine.backward(self.passes.current(), feed),
            // A pipeline has run backward already.
            (Some(_), None) => self.engine.step.tally.check_loss(),
            (Some(_), Some(_)) => Ok(()),
        }
    }

    pub fn backward_from(&mut self, feed: &Feed<'_>, seeds: &Seeds<'_>) -> Result<()> {
        let graph = self.graph();
        seeds.0.iter().try_for_each(|(key, _)| key.within(graph, "output").map(drop))?;
        let find = |&output: &usize| {
            let ((name, value), mut given) =
                (&graph.outputs[output], seeds.0.iter().filter(|(key, _)| key.index == output));
            let (Some((_, bytes)), None) = (given.next(), given.next()) else {
                bail!(Feed, "the output `{name}` needs one seed: add it with `with`, or `detach()` it in the graph")
            };
            let (needed, count) = (self.plan().counts[*value], bytes.len() / size_of::<f32>());
            ensure!(needed == count, Feed, "the seed of the output `{name}` needs {needed} values, but has {count}");
            Ok(*bytes)
        };
        let ordered = self.passes.seeded_outputs().iter().map(find).collect::<Result<SmallVec<[_; 8]>>>()?;
        self.engine.backward_from(self.passes.current(), feed, &ordered)
    }

    /// Sums the gradients over the ranks that share the batch, if there are any.
    pub fn reduce(&mut self) -> Result<()> {
        if self.engine.reducer.is_some() {
            self.engine.reduce()?;
            // A pooled loss has run again, so the arena holds the outputs of its last round.
            let pooling = self.passes.objective().and_then(|objective| objective.loss().pooling());
            let rounds = pooling.filter(|_| self.engine.step.tally.has_samples()).map_or(0, |own| own.rounds());
            self.passes.set_round(rounds);
        }
        Ok(())
    }

    /// Computes `outputs` in evaluation mode: into the arena, or the one of them into `buffer`.
    pub fn evaluate(
        &mut self,
        feed: &Feed<'_>,
        outputs: impl IntoIterator<Item = Key>,
        buffer: Option<&mut [u8]>,
    ) -> Result<()> {
        self.engine.recover().and_then(|()| self.allocate())?;
        if let Some(pipeline) = &mut self.pipeline {
            let outputs = SmallVec::<[_; 8]>::from_iter(outputs);
            pipeline.evaluate(&mut self.engine, &self.passes, feed, outputs.iter().copied())?;
            let Some(buffer) = buffer else { return Ok(()) };
            let ((bytes, sizes), value) = (self.output(outputs[0])?, self.graph().outputs[outputs[0].index].1);
            let element = self.graph().values[value].largest.element();
            return check_buffer(buffer, element, sizes).map(|()| buffer.copy_from_slice(bytes));
        }
        self.passes.select(
            feed,
            if buffer.is_some() { PassKind::IntoBuffer } else { PassKind::Evaluation },
            outputs,
        )?;
        if let (Some(buffer), [output]) = (&buffer, &self.plan().outputs[..]) {
            check_buffer(buffer, output.element, &output.sizes)?;
        }
        self.engine.evaluate(self.passes.current(), feed, buffer, !self.passes.has_backward())
    }

    /// The bytes and the sizes of a value, if the latest pass has computed it as an output.
    fn read(&self, value: ValueId) -> Result<Option<(&[u8], &[usize])>> {
        if let Some(pipeline) = &self.pipeline {
            return pipeline.output(value);
        }
        let (compiled, plan) = (self.passes.current().compiled(), self.plan());
        let Some(position) = plan.outputs.iter().position(|output| output.value == value) else { return Ok(None) };
        self.engine.device().wait()?;
        Ok(Some((self.engine.executor.arenas.read(plan.outputs[position].region)?, &compiled.output_sizes[position])))
    }

    /// The bytes and the sizes of an output of the latest pass.
    pub fn output(&self, output: Key) -> Result<(&[u8], &[usize])> {
        let (name, value) = &self.graph().outputs[output.within(self.graph(), "output")?];
        let fix = "feed the inputs that it needs, and name it in `evaluate`";
        self.read(*value)?.map_or_else(|| bail!(Feed, "the output `{name}` was not computed: {fix}"), Ok)
    }

    /// The loss of the latest pass.
    pub fn loss(&self) -> Result<f32> {
        let Some(objective) = self.passes.objective() else {
            bail!(Graph, "this session has no loss: read an output with `get`")
        };
        match self.read(objective.value)? {
            Some((bytes, _)) => Ok(self.graph().values[objective.value].largest.element().read_as_f32(bytes)),
            None => bail!(Graph, "the loss was not computed: name it among the outputs of `evaluate`"),
        }
    }

    /// A copy of the gradient of the weight `name`, which is 0 in a step without samples.
    pub fn gradient(&self, name: &str) -> Result<Vec<f32>> {
        let mut sources = self.graph().sources.iter();
        let found = sources.position(|source| source.name == name && matches!(source.kind, SourceKind::Weight(_)));
        let Some(source) = found else {
            bail!(Name, "there is no weight `{name}`: there are {}", listed(self.whole.weights().map(|(name, _)| name)))
        };
        ensure!(self.passes.differentiated[source], Name, "`{name}` is frozen, so it has no gradient");
        let zeros = || vec![0.0; self.whole.0.type_of(&self.whole.0.sources[source]).count()];
        Ok(self.engine.gradient(source)?.unwrap_or_else(zeros))
    }
}

fn check_buffer(buffer: &[u8], element: ElementType, sizes: &[usize]) -> Result<()> {
    let (needed, given) = (sizes.iter().product::<usize>(), buffer.len() / element.bytes());
    ensure!(needed == given, Feed, "the output has {needed} values, for {sizes:?}, but its buffer has {given}");
    Ok(())
}

fn check_reached(graph: &GraphData, loss: ValueId, trained: &[usize]) -> Result<()> {
    let reached = graph.reaching(&[loss]);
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
