//! Runs one stage of a pipeline: it cuts a feed into micro-batches, and passes their values and gradients between the stages.
//!
//! When the caller asks for forward in training, the whole feed runs, backward included. That is safe because a step
//! has no lasting effect before its update. A pipeline may also have a single stage, in which case it only cuts the
//! feed into micro-batches to save memory.

mod outputs;
mod route;
mod schedule;

use std::mem::take;
use std::sync::Arc;

use outputs::Joined;
pub(crate) use outputs::Joining;
use route::RouteKey;
pub(crate) use route::{Route, StageTransfer};
pub(crate) use schedule::{Action, in_flight, schedule};

use super::executor::SpareArena;
use super::feed::Feed;
use super::pass::Pass;
use super::passes::Passes;
use super::step::Engine;
use crate::device::Buffer;
use crate::error::ensure;
use crate::graph::keys::Key;
use crate::graph::{SizeRef, ValueId};
use crate::plan::cache::Cache;
use crate::plan::space;
use crate::ranks::{Exchange, Ranks, Tag};
use crate::task::span::Span;
use crate::{Device, Graph, Result};

/// This rank's place in a pipeline.
pub(crate) struct Stage {
    /// The graph of all stages. The stage's own has the same values, and more inputs after its sources.
    pub uncut: Graph,
    /// `incoming` lists the values that the stage may receive, each with the input that replaces it in the stage's
    /// graph. `outgoing` lists the values that the stage may send.
    pub incoming: Vec<(ValueId, usize)>,
    pub outgoing: Vec<ValueId>,
    pub stages: Ranks,
    pub micro_batches: usize,
    /// The variable that counts samples. It is the first axis of every input that has it.
    pub samples: Option<usize>,
    /// For each output of the graph, how it is put together from the micro-batches.
    pub joinings: Vec<Joining>,
}

impl Stage {
    fn is_last(&self) -> bool {
        self.stages.rank() + 1 == self.stages.count()
    }

    /// How many micro-batches it holds at once.
    pub fn slots(&self) -> usize {
        in_flight(self.stages.rank(), self.stages.count(), self.micro_batches)
    }
}

pub(crate) struct Pipeline {
    pub stage: Stage,
    /// The route of a micro-batch at the largest sizes, once that has been planned.
    largest: Option<Arc<Route>>,
    routes: Cache<RouteKey, Arc<Route>>,
    key: RouteKey,
    /// For each micro-batch of the current feed, its route and the index of its first sample.
    batches: Vec<(Arc<Route>, usize)>,
    slots: Vec<Slot>,
    /// `seeds` holds the gradient of each outgoing value, received from the next stage. `gradients` holds the gradient
    /// of each incoming value, to be sent to the previous stage.
    seeds: Vec<Buffer>,
    gradients: Vec<Buffer>,
    outputs: Vec<Joined>,
}

/// What a micro-batch keeps from its forward to its backward.
#[derive(Default)]
struct Slot {
    /// The slot's arena. The first slot leaves this empty and uses the executor's own arena.
    arena: SpareArena,
    /// A buffer for each value that is received from the previous stage.
    inputs: Vec<Buffer>,
    /// What the loss is seeded with. `None` if the micro-batch has no weight.
    seed: Option<f32>,
}

fn defaults<T: Default>(count: usize) -> Vec<T> {
    (0..count).map(|_| T::default()).collect()
}

fn grow(device: &Device, buffer: &mut Buffer, bytes: usize) -> Result<()> {
    device.resize(buffer, bytes.max(buffer.len()), "what passes between two stages")
}

impl Pipeline {
    pub fn new(stage: Stage, cached_routes: usize) -> Self {
        let slot = |_| Slot { inputs: defaults(stage.incoming.len()), ..Slot::default() };
        Self {
            largest: None,
            routes: Cache::new(cached_routes),
            key: RouteKey::default(),
            batches: Vec::with_capacity(stage.micro_batches),
            slots: (0..stage.slots()).map(slot).collect(),
            seeds: defaults(stage.outgoing.len()),
            gradients: defaults(stage.incoming.len()),
            outputs: defaults(stage.uncut.0.outputs.len()),
            stage,
        }
    }

    /// Forgets all routes, and finds that of the largest micro-batch with every input fed.
    pub fn route_largest(&mut self, passes: &Passes) -> Result<&Route> {
        let (graph, trains) = (&self.stage.uncut.0, passes.has_backward());
        let outputs = if trains { Vec::new() } else { (0..graph.outputs.len()).collect() };
        let mut variables = passes.largest.clone();
        self.stage.samples.iter().for_each(|&own| variables[own] = variables[own].div_ceil(self.stage.micro_batches));
        let key = RouteKey { variables, available: vec![true; graph.sources.len()], outputs, trains };
        self.routes.clear();
        Ok(self.largest.insert(Arc::new(Route::new(&self.stage, &key, passes)?)))
    }

    pub fn largest(&self) -> &Route {
        self.largest.as_ref().expect("a model is planned before it is used")
    }

    /// The bytes of each output that the last stage gives the others, at the largest sizes.
    pub fn output_bytes(&self) -> impl Iterator<Item = usize> {
        let Stage { uncut, joinings, micro_batches, .. } = &self.stage;
        self.largest().outputs.iter().map(move |(output, sizes)| {
            let bytes = uncut.0.values[uncut.0.outputs[*output].1].largest.element().bytes_of(sizes.iter().product());
            if matches!(joinings[*output], Joining::Rows) { bytes * micro_batches } else { bytes }
        })
    }

    /// How many slots are in use. Without backward, a micro-batch is finished after its forward, so one slot is enough.
    fn used_slots(&self) -> usize {
        if self.largest().goal.trains { self.slots.len() } else { 1 }
    }

    /// The bytes that the pipeline needs in addition to the plan's own memory. `arena` is the size of the plan's arena.
    pub fn bytes(&self, arena: usize) -> usize {
        let (Route { incoming, outgoing, .. }, slots) = (self.largest(), self.used_slots());
        let gradients: usize = incoming.iter().chain(outgoing).filter_map(|own| own.gradient).sum();
        (slots - 1) * arena + slots * incoming.iter().map(|own| own.bytes).sum::<usize>() + gradients
    }

    /// Allocates the memory that `bytes` counts. `pass` must be the pass for the largest sizes.
    pub fn allocate(&mut self, engine: &mut Engine, pass: &Pass) -> Result<()> {
        let (route, device) = (self.largest.clone().expect("it has been planned"), engine.device().clone());
        for index in 0..self.used_slots() {
            self.in_slot(index, engine, |_, engine| engine.executor.prepare(pass))?;
            let inputs = &mut self.slots[index].inputs;
            route.incoming.iter().try_for_each(|own| grow(&device, &mut inputs[own.position], own.bytes))?;
        }
        self.grow_gradients(&route, &device)
    }

    fn grow_gradients(&mut self, route: &Route, device: &Device) -> Result<()> {
        for (crossings, buffers) in [(&route.incoming, &mut self.gradients), (&route.outgoing, &mut self.seeds)] {
            crossings.iter().try_for_each(|own| grow(device, &mut buffers[own.position], own.gradient.unwrap_or(0)))?;
        }
        Ok(())
    }

    /// The bytes and the sizes of an output of the latest feed, if that has it.
    pub fn output(&self, value: ValueId) -> Result<Option<(&[u8], &[usize])>> {
        let Some(index) = self.stage.uncut.0.outputs.iter().position(|(_, own)| *own == value) else { return Ok(None) };
        ensure!(
            self.batches.len() < 2 || !matches!(self.stage.joinings[index], Joining::Impossible),
            Graph,
            "the output `{}` cannot be put together from micro-batches, since it is no sum, no mean and no row for each \
             sample: compute it with `evaluate`",
            self.stage.uncut.0.outputs[index].0
        );
        let mut same = self.outputs.iter().zip(&self.stage.uncut.0.outputs).filter(|(_, (_, own))| *own == value);
        Ok(same.find_map(|(joined, _)| Some((joined.bytes(), &**joined.sizes.as_ref()?))))
    }

    /// Runs forward and backward on `feed`, and adds to the open step's gradients and tally.
    pub fn train(&mut self, engine: &mut Engine, passes: &Passes, feed: &Feed<'_>) -> Result<()> {
        self.cut(engine, passes, feed, [], true)?;
        let (stages, first) = (self.stage.stages.clone(), engine.step.batch);
        let mut actions = schedule(stages.rank(), stages.count(), self.batches.len());
        self.together(engine, |this, engine| {
            actions.try_for_each(|(action, batch)| {
                // A micro-batch draws the same random numbers in both directions and on all stages.
                engine.step.batch = first + batch as u64;
                this.act(engine, passes, feed, action, batch)
            })?;
            engine.step.tally.share(|bytes| stages.broadcast(Tag::Tallying, stages.count() - 1, bytes))
        })?;
        let Engine { executor, .. } = engine;
        let mut trained = executor.parameters.iter_mut().zip(&passes.differentiated).filter(|(_, learns)| **learns);
        trained.try_for_each(|(own, _)| own.reach(&executor.settings.devices, true))
    }

    /// Computes `outputs` in evaluation mode.
    pub fn evaluate(
        &mut self,
        engine: &mut Engine,
        passes: &Passes,
        feed: &Feed<'_>,
        outputs: impl IntoIterator<Item = Key>,
    ) -> Result<()> {
        self.cut(engine, passes, feed, outputs, false)?;
        let each = |batch| [Action::Receive, Action::Forward, Action::Send].map(|action| (action, batch));
        let mut actions = (0..self.batches.len()).flat_map(each);
        self.together(engine, |this, engine| {
            actions.try_for_each(|(action, batch)| this.act(engine, passes, feed, action, batch))
        })
    }

    /// Runs `work`, and then broadcasts the outputs from the last stage to the others. A failure would leave the other
    /// stages waiting, so it abandons the whole job.
    fn together(&mut self, engine: &mut Engine, work: impl FnOnce(&mut Self, &mut Engine) -> Result<()>) -> Result<()> {
        let done = work(self, engine).and_then(|()| {
            let (stages, mut outputs) = (&self.stage.stages, self.outputs.iter_mut().filter(|own| own.sizes.is_some()));
            outputs.try_for_each(|own| stages.broadcast(Tag::Gathering, stages.count() - 1, own.bytes_mut()))
        });
        done.map_err(|error| engine.settings().mesh.world.abandon(error))
    }

    /// Checks the feed, and finds the routes of its micro-batches.
    fn cut(
        &mut self,
        engine: &Engine,
        passes: &Passes,
        feed: &Feed<'_>,
        outputs: impl IntoIterator<Item = Key>,
        trains: bool,
    ) -> Result<()> {
        let Self { stage, key, routes, batches, .. } = self;
        let graph = &*stage.uncut.0;
        batches.clear();
        self.outputs.iter_mut().for_each(|own| own.sizes = None);
        feed.resolve(graph, &mut key.available, &mut key.variables)?;
        feed.check_same(&engine.settings().mesh.model)?;
        key.trains = trains;
        key.outputs.clear();
        outputs.into_iter().try_for_each(|own| own.within(graph, "output").map(|own| key.outputs.push(own)))?;
        let is_joinable = |output: usize| !matches!(stage.joinings[output], Joining::Impossible);
        let count = if key.outputs.iter().all(|&own| is_joinable(own)) { stage.micro_batches } else { 1 };
        let all = stage.samples.map_or(0, |own| key.variables[own]);
        for batch in 0..count {
            let samples = crate::ranks::share_of(batch, count, all);
            stage.samples.iter().for_each(|&own| key.variables[own] = samples.len());
            if !routes.touch(key) {
                routes.insert(key.clone(), Arc::new(Route::new(stage, key, passes)?));
            }
            batches.push((routes.current().clone(), samples.start));
        }
        for (output, sizes) in &batches[0].0.outputs {
            let mut sizes = sizes.clone();
            if count > 1 && matches!(stage.joinings[*output], Joining::Rows) {
                sizes[0] = all;
            }
            self.outputs[*output].start(&graph.values[graph.outputs[*output].1].largest, sizes);
        }
        Ok(())
    }

    /// The data of a micro-batch, which starts at the sample `start` of `feed`.
    fn part<'f>(&self, feed: &Feed<'f>, route: &Route, start: usize) -> Feed<'f> {
        let (graph, variables, mut part) = (&self.stage.uncut.0, &route.goal.variables, Feed::new());
        for &(key, data) in feed.entries.iter() {
            let source = &graph.sources[key.index];
            let samples = self.stage.samples.filter(|&own| source.sizes.first() == Some(&SizeRef::Variable(own)));
            let rows = samples.zip(data.host()).map(|(samples, bytes)| {
                let size = |size: &SizeRef| match *size {
                    SizeRef::Variable(variable) => variables[variable],
                    SizeRef::Fixed(size) => size,
                    SizeRef::Of(..) => unreachable!("an input takes no size from another value"),
                };
                let row = graph.type_of(source).element().bytes_of(source.sizes[1..].iter().map(size).product());
                Span::Host(&bytes[start * row..][..variables[samples] * row])
            });
            part.entries.push((key, rows.unwrap_or(data)));
        }
        part
    }

    /// Calls `work` while the executor has the arena of a slot.
    fn in_slot<T>(&mut self, slot: usize, engine: &mut Engine, work: impl FnOnce(&mut Self, &mut Engine) -> T) -> T {
        let exchange = |this: &mut Self, engine: &mut Engine| {
            if slot > 0 {
                engine.executor.exchange_arena(&mut this.slots[slot].arena);
            }
        };
        exchange(self, engine);
        let result = work(self, engine);
        exchange(self, engine);
        result
    }

    fn act(
        &mut self,
        engine: &mut Engine,
        passes: &Passes,
        feed: &Feed<'_>,
        action: Action,
        batch: usize,
    ) -> Result<()> {
        let (route, start) = self.batches[batch].clone();
        let slot = if route.goal.trains { batch % self.slots.len() } else { 0 };
        let (pass, device) = (route.pass(slot, passes)?, engine.device().clone());
        let [before, after] = engine.settings().mesh.neighbours.clone();
        // The earlier stage of a pair is its rank 0.
        let (forward, back) = (Exchange::Broadcast(0), Exchange::Broadcast(1));
        let exchange_gradients = |crossings: &[StageTransfer], buffers: &mut [Buffer], ranks: &Ranks| {
            crossings
                .iter()
                .try_for_each(|own| buffers[own.position].exchange(0..own.gradient.unwrap_or(0), ranks, back))
        };
        match action {
            Action::Receive => route.incoming.iter().try_for_each(|own| {
                let buffer = &mut self.slots[slot].inputs[own.position];
                grow(&device, buffer, own.bytes).and_then(|()| buffer.exchange(0..own.bytes, &before, forward))
            }),
            Action::Send => self.in_slot(slot, engine, |_, engine| {
                route.outgoing.iter().try_for_each(|own| {
                    let region = pass.compiled().plan().output(own.value).expect("it was asked for").region;
                    let range = region.start..region.start + region.len;
                    engine.executor.arenas.first().exchange(range, &after, forward)
                })
            }),
            Action::ReceiveGradients => {
                self.grow_gradients(&route, &device)?;
                exchange_gradients(&route.outgoing, &mut self.seeds, &after)
            }
            Action::SendGradients => exchange_gradients(&route.incoming, &mut self.gradients, &before),
            Action::Forward | Action::Backward => {
                let part = self.part(feed, &route, start);
                self.in_slot(slot, engine, |this, engine| match action {
                    Action::Forward => this.forward(engine, &route, (slot, pass), &part, !passes.has_backward()),
                    _ => this.backward(engine, &route, (slot, pass), &part),
                })
            }
        }
    }

    /// Runs forward for one micro-batch. `carries` is true for an inference session, whose states carry over from call
    /// to call.
    fn forward(
        &mut self,
        engine: &mut Engine,
        route: &Route,
        (slot, pass): (usize, &Pass),
        feed: &Feed<'_>,
        carries: bool,
    ) -> Result<()> {
        self.lending(engine, route, slot, |engine| match route.goal.trains {
            true => engine.load(pass).and_then(|()| engine.forward(pass, feed)),
            false => engine.evaluate(pass, feed, None, carries),
        })?;
        if !self.stage.is_last() {
            return Ok(());
        }
        if route.goal.trains {
            self.slots[slot].seed = engine.weigh(pass)?.1;
        }
        engine.device().wait()?;
        let wanted = self.outputs.iter_mut().zip(&self.stage.joinings).zip(&self.stage.uncut.0.outputs);
        let is_cut = self.batches.len() > 1;
        wanted.filter(|((own, _), _)| own.sizes.is_some()).try_for_each(|((own, joining), (_, value))| {
            let joining = if is_cut { joining } else { &Joining::Rows };
            engine.executor.results(pass, |results| own.add(joining, *value, results))
        })
    }

    fn backward(
        &mut self,
        engine: &mut Engine,
        route: &Route,
        (slot, pass): (usize, &Pass),
        feed: &Feed<'_>,
    ) -> Result<()> {
        // Clear the gradients of the incoming values. A pass that accumulates the weights' gradients also adds to
        // these, and a pass that is skipped must send zeros.
        self.gradients.iter_mut().try_for_each(Buffer::clear)?;
        let (is_last, seed) = (self.stage.is_last(), self.slots[slot].seed);
        if route.goal.seeds.is_empty() || (is_last && seed.is_none()) {
            return Ok(());
        }
        let seed = seed.as_ref().map(bytemuck::bytes_of);
        self.lending(engine, route, slot, |engine| {
            engine.load(pass).and_then(|()| engine.run(pass, pass.compiled().backward.clone(), feed, seed.as_slice()))
        })?;
        self.stage.incoming.iter().for_each(|&(_, source)| engine.executor.parameters[source].is_reached = false);
        Ok(())
    }

    /// Lends the executor the buffers of the values and gradients that pass between stages, each under its space number
    /// in the plan, and takes them back after calling `run`.
    fn lending(
        &mut self,
        engine: &mut Engine,
        route: &Route,
        slot: usize,
        run: impl FnOnce(&mut Engine) -> Result<()>,
    ) -> Result<()> {
        let mut each = |visit: &mut dyn FnMut(usize, &mut Buffer)| {
            for own in &route.incoming {
                let source = self.stage.incoming[own.position].1;
                visit(space::source(source), &mut self.slots[slot].inputs[own.position]);
                visit(space::gradient(source), &mut self.gradients[own.position]);
            }
            let seeded = route.outgoing.iter().filter(|own| own.gradient.is_some());
            seeded.enumerate().for_each(|(seed, own)| visit(space::given(seed), &mut self.seeds[own.position]));
        };
        each(&mut |space, buffer| engine.executor.lent.push((space, take(buffer))));
        let result = run(engine);
        let mut lent = engine.executor.lent.drain(..);
        each(&mut |_, buffer| *buffer = lent.next().expect("each was lent").1);
        result
    }
}
