//! A quick estimate of a strategy's time and memory, which makes no plan for that strategy. It takes the plan of the
//! whole model at the size of one micro-batch, scales each node's tasks by the share that falls to one rank, and adds
//! the collectives.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use crate::Result;
use crate::cost::Machine;
use crate::cost::price::time_by_rates;
use crate::cost::timeline::{Collective, StageCost, StageDevices, play};
use crate::distributed::choices::Choices;
use crate::distributed::outline::Outline;
use crate::distributed::splitting::{Change, Splitter};
use crate::distributed::{Split, sharded_axis};
use crate::engine::Model;
use crate::engine::pipeline::in_flight;
use crate::graph::{SourceKind, ValueId};
use crate::ops::BatchNorm;
use crate::plan::Purpose;

/// What the whole model costs on one rank, for one size of micro-batch. `forward`, `backward`, `kept` and `working`
/// have an entry for each node, and the first two are in seconds.
struct Reference {
    forward: Vec<f64>,
    backward: Vec<f64>,
    /// `kept` has the bytes that a node keeps for backward, and `working` the most that one of its tasks needs beside
    /// those.
    kept: Vec<usize>,
    working: Vec<usize>,
    /// The bytes of each value.
    bytes: Vec<usize>,
    /// For each block: the bytes of each value that enters it, and whether a gradient goes back for that value.
    entering: Vec<Vec<(usize, bool)>>,
}

/// A weight or a state of the whole model.
struct Stored {
    value: ValueId,
    block: usize,
    /// The bytes of its gradient, and of the optimizer's state.
    gradient: usize,
    state: usize,
    /// The bytes of its gradient, if that is kept only for the rows that were looked up.
    rows: Option<usize>,
    /// Each node that reads it, with its position among that node's bindings.
    uses: Vec<(usize, usize)>,
}

/// What one block costs a rank, once its layers' splits are settled.
#[derive(Clone, Default)]
struct BlockCost {
    forward: f64,
    backward: f64,
    waiting: f64,
    kept: f64,
    working: f64,
    /// The weights that cannot be sharded, and those that can.
    weights: [WeightCost; 2],
    norms: usize,
}

#[derive(Clone, Copy, Default)]
struct WeightCost {
    count: usize,
    values: f64,
    gradients: f64,
    states: f64,
    update: f64,
}

/// What decides the costs of the blocks: the grid, the micro-batches and the splits.
type Settled = ([usize; 4], Vec<Split>);

pub(super) struct Estimator<'a> {
    outline: &'a Outline,
    splitter: &'a Splitter<'a>,
    machine: &'a Machine,
    bucket_bytes: usize,
    /// The whole model on one rank, which is planned again for each size.
    model: Box<Model>,
    stored: Vec<Stored>,
    references: HashMap<usize, Rc<Reference>>,
    sites: HashMap<[usize; 3], Rc<Vec<StageDevices>>>,
    latest: Option<(Settled, Rc<Vec<BlockCost>>)>,
}

impl<'a> Estimator<'a> {
    pub fn new(
        outline: &'a Outline,
        splitter: &'a Splitter<'a>,
        machine: &'a Machine,
        model: Box<Model>,
        bucket_bytes: usize,
    ) -> Self {
        let (graph, parameters) = (&*outline.graph.0, &model.engine.executor.parameters);
        let (mut states, mut uses) = (vec![0; graph.sources.len()], HashMap::<_, Vec<_>>::default());
        model
            .engine
            .optimizers()
            .state_bytes()
            .for_each(|(bytes, owner)| owner.iter().for_each(|&own| states[own] += bytes));
        for node in &graph.nodes {
            node.bindings().enumerate().for_each(|(at, (_, value))| uses.entry(value).or_default().push((node.id, at)));
        }
        let stored =
            graph.sources.iter().enumerate().filter(|(_, source)| source.is_stored()).map(|(index, source)| {
                let (uses, learns) =
                    (uses.remove(&source.value).unwrap_or_default(), model.passes.differentiated[index]);
                let is_copied = learns || matches!(source.kind, SourceKind::State(_));
                Stored {
                    value: source.value,
                    block: uses.first().map_or(0, |&(node, _)| outline.block_of(node)),
                    gradient: usize::from(is_copied) * graph.type_of(source).bytes(),
                    state: states[index],
                    rows: parameters[index].rows.as_ref().map(|_| parameters[index].gradient_bytes()),
                    uses,
                }
            });
        let (stored, (references, sites, latest)) = (stored.collect(), Default::default());
        Self { outline, splitter, machine, bucket_bytes, model, stored, references, sites, latest }
    }

    /// The number of samples in the largest micro-batch of these choices. It is 0 if no variable counts the samples.
    fn samples(&self, choices: &Choices) -> usize {
        let limit = self.outline.samples.map_or(0, |own| self.outline.graph.0.variables[own].max);
        limit.div_ceil(choices.data).div_ceil(choices.micro_batches)
    }

    fn reference(&mut self, samples: usize) -> Result<Rc<Reference>> {
        if let Some(known) = self.references.get(&samples) {
            return Ok(known.clone());
        }
        let (Outline { graph, blocks, spans, .. }, passes) = (self.outline, &mut self.model.passes);
        self.outline.samples.iter().for_each(|&own| passes.largest[own] = samples);
        passes.plan_largest(0, None)?;
        let (count, mut plan) = (graph.0.nodes.len(), self.model.plan());
        time_by_rates(&mut plan, &self.machine.device);
        let node =
            |task: usize| plan.tasks.get(task).and_then(|own| own.node).map_or(count - 1, |own| plan.nodes[own].id);
        let (mut times, mut kept, mut born) =
            ([vec![0.0; count], vec![0.0; count]], vec![0; count], vec![0; plan.tasks.len() + 1]);
        for (task, time) in plan.times.iter().enumerate() {
            times[usize::from(task >= plan.backward.start)][node(task)] += time.as_secs_f64();
        }
        for buffer in &plan.buffers {
            match buffer.first < plan.backward.start
                && buffer.last >= plan.backward.start
                && buffer.purpose != Purpose::Scratch
            {
                true => kept[node(buffer.first)] += buffer.bytes,
                false => [buffer.first, buffer.last].into_iter().for_each(|task| born[task] += buffer.bytes),
            }
        }
        let mut working = vec![0; count];
        born.into_iter().enumerate().for_each(|(task, bytes)| working[node(task)] = working[node(task)].max(bytes));
        let each = graph.0.values.iter().zip(&plan.counts);
        let bytes = Vec::from_iter(each.map(|(value, &count)| value.largest.element().bytes_of(count)));
        let entering = blocks.iter().map(|block| {
            let needed = spans.crossing(block.nodes.start).filter(|(_, span)| span.last >= block.nodes.start);
            needed.map(|(value, _)| (bytes[value], self.splitter.has_gradient[value])).collect()
        });
        let (entering, [forward, backward]) = (entering.collect(), times);
        let reference = Rc::new(Reference { forward, backward, kept, working, bytes, entering });
        Ok(self.references.entry(samples).or_insert(reference).clone())
    }

    fn blocks(
        &self,
        choices: &Choices,
        reference: &Reference,
        site: &StageDevices,
        is_pipeline: bool,
    ) -> Vec<BlockCost> {
        let (Self { outline, splitter, .. }, device) = (self, &self.machine.device);
        let (graph, flow) = (&*outline.graph.0, splitter.follow(&choices.splits, choices.tensor));
        let (mut blocks, mut is_split) = (vec![BlockCost::default(); outline.blocks.len()], HashSet::default());
        for stored in &self.stored {
            let axis = |&(node, at): &(usize, usize)| flow.nodes[node].as_ref().and_then(|(way, _)| way.axes[at]);
            let first = stored
                .uses
                .first()
                .filter(|first| axis(first).is_some() && stored.uses.iter().all(|own| axis(own) == axis(first)));
            is_split.extend(first.map(|_| stored.value));
            let (share, tensor) =
                (first.map_or(1.0, |&(node, _)| flow.share(node, choices.tensor)), &graph.values[stored.value].largest);
            let by_rows = stored.rows.filter(|_| choices.data == 1 && !is_pipeline);
            let (gradient, state) = (by_rows.unwrap_or(stored.gradient) as f64 * share, stored.state as f64 * share);
            // The update reads the gradient twice, and reads and writes the weight and each state.
            let touched = gradient * (4.0 + 2.0 * stored.state as f64 / tensor.bytes().max(1) as f64);
            let cost =
                &mut blocks[stored.block].weights[usize::from(sharded_axis(&tensor.by_axis(), choices.data).is_some())];
            cost.count += 1;
            cost.values += tensor.bytes() as f64 * share;
            (cost.gradients, cost.states) = (cost.gradients + gradient, cost.states + state);
            cost.update += if gradient > 0.0 { device.seconds(0, touched as usize) } else { 0.0 };
        }
        let mut changed = HashSet::default();
        for (block, cost) in outline.blocks.iter().zip(&mut blocks) {
            for node in &graph.nodes[block.nodes.clone()] {
                let (share, launch) = (flow.share(node.id, choices.tensor), device.launch.as_secs_f64());
                let part = |seconds: f64| seconds.min(launch) + (seconds - launch).max(0.0) * share;
                cost.forward += part(reference.forward[node.id]);
                cost.backward += part(reference.backward[node.id]);
                let sums = flow.nodes[node.id].as_ref().is_some_and(|(way, _)| way.sums);
                cost.kept += reference.kept[node.id] as f64 * if sums { 1.0 } else { share };
                cost.working = cost.working.max(reference.working[node.id] as f64 * if sums { 1.0 } else { share });
                cost.norms += usize::from(node.operator.downcast::<BatchNorm>().is_some());
                let changes = (choices.tensor > 1).then(|| splitter.changes(node, &flow)).into_iter().flatten();
                for (value, change) in
                    changes.flat_map(|(value, own)| own.into_iter().flatten().map(move |own| (value, own)))
                {
                    if !is_split.contains(&value) && changed.insert((value, change)) {
                        let kind = if matches!(change, Change::Replicate | Change::Reduce) {
                            Collective::SUM
                        } else {
                            Collective::GATHER
                        };
                        let (waiting, copying) = (
                            site.tensor.seconds(kind, reference.bytes[value]),
                            device.seconds(0, reference.bytes[value]),
                        );
                        *if matches!(change, Change::Combine | Change::Reduce) {
                            &mut cost.forward
                        } else {
                            &mut cost.backward
                        } += waiting;
                        (cost.forward, cost.backward) = (cost.forward + copying, cost.backward + copying);
                        cost.waiting += waiting;
                    }
                }
            }
        }
        let last = blocks.last_mut().expect("there is a block");
        for (_, value) in
            graph.outputs.iter().filter(|(_, value)| flow.is_split(*value) && changed.insert((*value, Change::Combine)))
        {
            last.forward += site.tensor.seconds(Collective::GATHER, reference.bytes[*value]);
        }
        blocks
    }

    /// The seconds of a step, and the bytes that a rank of each stage needs.
    pub fn estimate(&mut self, choices: &Choices) -> Result<(f64, Vec<usize>)> {
        let count = 1 + choices.blocks.iter().filter(|block| block.starts_stage).count();
        let (grid, batches) = ([choices.data, choices.tensor, count], choices.micro_batches);
        let sites = self.sites.entry(grid).or_insert_with(|| Rc::new(StageDevices::all(self.machine, grid))).clone();
        let (reference, key) = (self.reference(self.samples(choices))?, [choices.data, choices.tensor, count, batches]);
        let known = self.latest.as_ref().filter(|((own, splits), _)| *own == key && *splits == choices.splits);
        let blocks = known.map(|(_, blocks)| blocks.clone()).unwrap_or_else(|| {
            let blocks = Rc::new(self.blocks(choices, &reference, &sites[0], count > 1 || batches > 1));
            self.latest.insert(((key, choices.splits.clone()), blocks)).1.clone()
        });
        let mut starts = Vec::from_iter((0..blocks.len()).filter(|&own| own == 0 || choices.blocks[own].starts_stage));
        starts.push(blocks.len());
        let stage = |(stage, ends): (usize, &[usize])| {
            let slots = in_flight(stage, count, batches);
            self.stage(choices, &blocks, ends[0]..ends[1], &reference, &sites[stage], slots)
        };
        let stages = Vec::from_iter(starts.windows(2).enumerate().map(stage));
        Ok((play(&stages, batches, self.machine.overlap), stages.iter().map(|stage| stage.memory).collect()))
    }

    /// The cost of the stage that has the blocks in `range`. `slots` is the number of micro-batches that it holds at
    /// once.
    fn stage(
        &self,
        choices: &Choices,
        blocks: &[BlockCost],
        range: std::ops::Range<usize>,
        reference: &Reference,
        site: &StageDevices,
        slots: usize,
    ) -> StageCost {
        let mut cost = StageCost { closing: site.bookkeeping(), ..StageCost::default() };
        let entering = |block: usize| reference.entering.get(block).into_iter().flatten();
        let (mut lasting, mut kept, mut working, mut filled) = (0.0, 0.0, 0f64, 0.0);
        for index in range.clone().rev() {
            let (block, choice, data) = (&blocks[index], choices.blocks[index], choices.data as f64);
            let norms = block.norms as f64 * site.data.seconds(Collective::SUM, 1 << 10);
            (cost.forward, cost.backward) =
                (cost.forward + block.forward + norms, cost.backward + block.backward + norms);
            cost.waiting += block.waiting + 2.0 * norms;
            let mut own_working = block.working;
            if choice.recomputes {
                cost.backward += block.forward - block.waiting / 2.0;
                kept += entering(index).map(|&(bytes, _)| bytes as f64).sum::<f64>().min(block.kept);
                own_working += block.kept;
            } else {
                kept += block.kept;
            }
            for (weights, is_sharded) in block.weights.iter().zip([false, choice.is_sharded]) {
                let share = if is_sharded { 1.0 / data } else { 1.0 };
                lasting += (weights.values + weights.gradients + weights.states) * share;
                cost.update += weights.update * share;
                if is_sharded && weights.count > 0 {
                    let each = |bytes: f64| {
                        let bytes = bytes as usize / weights.count;
                        weights.count as f64
                            * (site.data.seconds(Collective::GATHER, bytes) + self.machine.device.seconds(0, bytes))
                    };
                    cost.forward += each(weights.values);
                    cost.backward += each(weights.values) + each(weights.gradients);
                    own_working += weights.values + weights.gradients;
                } else {
                    filled += weights.gradients;
                }
            }
            working = working.max(own_working);
            if filled > 0.0 && (filled >= self.bucket_bytes as f64 || index == range.start) {
                cost.buckets
                    .push((cost.backward, site.data.seconds(Collective::SUM, std::mem::take(&mut filled) as usize)));
            }
        }
        for &(bytes, has_gradient) in entering(range.end) {
            let seconds = site.next.seconds(Collective::BROADCAST, bytes);
            (cost.sending, cost.returning) =
                (cost.sending + seconds, cost.returning + f64::from(u8::from(has_gradient)) * seconds);
        }
        let [received, sent] =
            [range.start, range.end].map(|end| entering(end).map(|&(bytes, _)| bytes as f64).sum::<f64>());
        cost.memory = (lasting + slots as f64 * (kept + working + received + sent) + received + sent) as usize;
        cost
    }
}
