//! Searches for the strategy with the shortest step that fits a machine's memory.
//!
//! 1. For each grid of the devices and each number of micro-batches, a descent under a quick [`estimate`] settles the splits, the
//!    stages, the sharding and the recomputation. It first treats layers of one kind alike, and then each by itself.
//! 2. The best result of each promising grid is really planned and priced. If the estimate of its memory was wrong, the descent runs
//!    again with the room corrected.
//! 3. The descent goes on under the real prices, for as long as planning is cheap.
//!
//! All limits count work and not time, so the same prices give the same strategy.

mod estimate;
mod moves;

use std::any::Any;

use estimate::Estimator;
use foldhash::HashMap;
use moves::{Decision, Moves, Score};

use super::{CostModel, Machine};
use crate::distributed::choices::{BlockChoice, Choices};
use crate::distributed::outline::{Outline, without_parallel_operators};
use crate::distributed::splitting::Splitter;
use crate::distributed::{Parallel, Ranks, Search, Split, Strategy, joinings};
use crate::engine::pipeline::Joining;
use crate::engine::{Backward, Model};
use crate::error::ensure;
use crate::graph::SourceKind;
use crate::ops::BatchNorm;
use crate::ranks::Tag;
use crate::session::SessionBuilder;
use crate::session::options::Options;
use crate::session::phase::Training;
use crate::{Error, Result};

/// Limits the work of one descent: the number of estimates that it makes, times the nodes of the graph.
const ESTIMATED_NODES: usize = 4_000_000;
/// The last step of the search may price `PRICES` further strategies in all. A graph of at most `FEW_LAYERS` layers
/// plans so fast that each finalist may have `PRICES_OF_FEW`, unless its tasks must be measured.
const PRICES: usize = 8;
const FEW_LAYERS: usize = 4;
const PRICES_OF_FEW: usize = 400;
/// Once a strategy that fits is known, a grid is planned only if it is among the `FINALISTS` best, and its estimated
/// time is below `PROMISING` times that of the best.
const FINALISTS: usize = 5;
const PROMISING: f64 = 2.0;
const MOST_MICRO_BATCHES: usize = 256;
const CORRECTIONS: usize = 4;

impl Parallel {
    /// Has `build()` measure the machine and [search](CostModel::search) for the fastest strategy that fits in each device's memory.
    /// The model needs no change, and gives the results of one process within rounding, but for its random draws.
    ///
    /// The graph's limit on the batch is that of all ranks together. [`Session::ranks`](crate::Session::ranks) tells which of them
    /// share a batch, and [`Session::strategy`](crate::Session::strategy) what was found. All ranks must make the same calls.
    pub fn auto() -> Self {
        Self { search: Some(Search(search_here)), ..Self::data() }
    }
}

fn search_here(options: &dyn Any, world: &Ranks) -> Result<Strategy> {
    let options: &Options = options.downcast_ref().expect("a session gives its options");
    let fix = "give it a `Parallel::data()`, or an inference session a `strategy`";
    ensure!(options.loss.is_some(), Setting, "`Parallel::auto()` is for a session that trains a graph: {fix}");
    let (device, mut costs) = (world.agree(Tag::Building, options.device())?, CostModel::new());
    if world.count() == 1 && !device.is_rationed() {
        return Ok(Strategy::new());
    }
    let machine = costs.machine(world, &device)?;
    // All ranks search, so that each measures its tasks beside busy neighbours, as in a real step. The first rank's
    // result is used.
    let found = costs.search_with(options, &machine);
    let found = world.agree(Tag::Building, if world.rank() == 0 { found } else { Ok(Strategy::new()) })?;
    world.value_of(Tag::Building, 0, found)
}

impl CostModel {
    /// Finds the strategy with the shortest predicted step on `machine` that fits in each device's memory. It weighs data, tensor,
    /// sharded and pipeline splits, layer by layer, with recomputation. No weight is allocated, and the machine need not exist.
    ///
    /// It keeps to strategies that give one process's results. So it shares a batch only along an axis declared with `up_to`, and
    /// cuts no micro-batches for a model with a batch norm or another state.
    pub fn search(&mut self, session: &SessionBuilder<Training>, machine: &Machine) -> Result<Strategy> {
        machine.check().and_then(|()| self.search_with(&session.0, machine))
    }

    fn search_with(&mut self, options: &Options, machine: &Machine) -> Result<Strategy> {
        let parallel = Parallel { search: None, ..options.parallel.unwrap_or(Parallel::data()) };
        let outline = Outline::of(without_parallel_operators(&options.graph), &options.settings.batching);
        let mut alone = Options { graph: outline.graph.clone(), parallel: None, strategy: None, ..options.clone() };
        (alone.settings.mesh, alone.settings.budget) = Default::default();
        let model = alone.plan()?;
        let (freedom, splitter) = (AllowedSplits::of(&model, &outline, options), Splitter::new(&outline));
        let mut search = Searcher {
            is_cheap: model.engine.device().model() != machine.device.name && outline.layers.len() <= FEW_LAYERS,
            estimator: Estimator::new(&outline, &splitter, machine, model, parallel.bucket_bytes),
            moves: Moves { outline: &outline, splitter: &splitter },
            options: Options { parallel: Some(parallel), ..options.clone() },
            costs: self,
            prices: HashMap::default(),
            failure: None,
            machine,
            freedom,
        };
        search.run().map(|choices| choices.to_strategy(&outline))
    }
}

/// The kinds of parallelism that a model allows without a change in its results.
struct AllowedSplits {
    /// The most groups that can share a batch.
    groups: usize,
    has_stages: bool,
    has_micro_batches: bool,
}

impl AllowedSplits {
    fn of(model: &Model, outline: &Outline, options: &Options) -> Self {
        let Backward::FromLoss(loss) = &model.passes.backward else { unreachable!("a training session has a loss") };
        let (graph, device, batching) = (&outline.graph, model.engine.device(), &options.settings.batching);
        // With `average_losses`, the loss depends on how the batch is cut, so the batch is not shared.
        let samples = outline.samples.filter(|_| !batching.averages && loss.check_splittable(device).is_ok());
        let joinings = joinings(graph, Some(loss), batching, device).ok().filter(|_| options.settings.budget.is_none());
        let are_joinable =
            joinings.as_ref().is_some_and(|all| all.iter().all(|own| !matches!(own, Joining::Impossible)));
        let has_state = graph.0.sources.iter().any(|source| matches!(source.kind, SourceKind::State(_)));
        // Ranks synchronise a batch norm's statistics, but any other state would follow the first rank's share alone.
        let has_other_state =
            graph.0.nodes.iter().any(|node| node.has_state() && node.operator.downcast::<BatchNorm>().is_none());
        Self {
            groups: samples.filter(|_| !has_other_state).map_or(1, |own| graph.0.variables[own].max),
            has_stages: joinings.is_some(),
            has_micro_batches: are_joinable && !has_state && outline.rows().is_some(),
        }
    }

    /// The numbers of micro-batches that are tried when so many groups share the batch.
    fn micro_batches(&self, data: usize) -> Vec<usize> {
        let most = if self.has_micro_batches { self.groups.div_ceil(data).min(MOST_MICRO_BATCHES) } else { 1 };
        let mut counts = Vec::from_iter((0..).map(|power| 1 << power).take_while(|&count| count < most));
        counts.push(most);
        counts
    }
}

struct Searcher<'a> {
    costs: &'a mut CostModel,
    options: Options,
    machine: &'a Machine,
    freedom: AllowedSplits,
    /// Whether a real price takes hardly longer than an estimate.
    is_cheap: bool,
    estimator: Estimator<'a>,
    moves: Moves<'a>,
    /// For each choice that has been planned: the seconds of a step and the bytes of each stage, or `None` if planning
    /// failed. `failure` keeps the first such error.
    prices: HashMap<Choices, Option<(f64, Vec<usize>)>>,
    failure: Option<Error>,
}

impl Searcher<'_> {
    fn run(&mut self) -> Result<Choices> {
        let (devices, room) = (self.machine.devices(), self.machine.device.memory as f64);
        let divisors = |of: usize| (1..=of).filter(move |own| of.is_multiple_of(*own));
        let grids = divisors(devices).flat_map(|tensor| {
            divisors(devices / tensor).map(move |stages| [devices / tensor / stages, tensor, stages])
        });
        let mut found = Vec::<(Score, Choices)>::new();
        for grid in grids {
            let latest = found.last().map(|(_, choices)| choices).filter(|own| own.tensor == grid[1]);
            found.extend(self.best_in(grid, latest.cloned(), room));
        }
        let by_score =
            |one: &(Score, _), other: &(Score, _)| one.0.0.total_cmp(&other.0.0).then(one.0.1.total_cmp(&other.0.1));
        found.sort_by(by_score);
        let (shortest, mut finalists) = (found[0].0.1, Vec::<(Score, Choices)>::new());
        for (place, (score, choices)) in found.into_iter().enumerate() {
            let is_promising = place < FINALISTS && (self.is_cheap || score.1 < PROMISING * shortest);
            if is_promising || (place < 4 * FINALISTS && !finalists.iter().any(|(score, _)| score.fits())) {
                finalists.push(self.corrected(choices));
            }
        }
        // An optimizer that needs whole weights cannot be planned with those that are split or sharded.
        if self.failure.is_some() {
            let whole = |own: &Choices| {
                let blocks = own.blocks.iter().map(|&block| BlockChoice { is_sharded: false, ..block }).collect();
                Choices { splits: vec![Split::Whole; own.splits.len()], blocks, ..own.clone() }
            };
            let others = Vec::from_iter(finalists.iter().map(|(_, choices)| whole(choices)));
            finalists.extend(Vec::from_iter(others.into_iter().map(|choices| (self.real_score(&choices), choices))));
        }
        finalists.sort_by(by_score);
        let mut allowance = PRICES;
        let polished = finalists.into_iter().map(|finalist| {
            allowance = if self.is_cheap { PRICES_OF_FEW } else { allowance };
            self.polished(finalist, &mut allowance)
        });
        let (score, choices) = polished.min_by(by_score).expect("all devices can always be one tensor-parallel group");
        match self.price(&choices) {
            Some(_) if score.fits() => Ok(choices),
            Some((_, memory)) => {
                let (needed, given) = (memory.into_iter().max().unwrap_or(0), self.machine.device.memory);
                let message = format!(
                    "no strategy was found that fits the model on {devices} devices of {given} bytes: the best needs {needed} on \
                     one, so use more ranks, raise their limit, or use a smaller batch"
                );
                Err(Error::out_of_memory(needed, given, message))
            }
            None => Err(self.failure.take().expect("a strategy without a price has failed")),
        }
    }

    /// Improves `choices` by the `moves`, as judged by the quick estimate, with `room` bytes on each device.
    fn estimated(&mut self, choices: Choices, moves: &[moves::Move], room: f64) -> (Score, Choices) {
        let mut left = ESTIMATED_NODES / self.moves.outline.graph.0.nodes.len().max(200);
        let mut score = |choices: &Choices| {
            left = left.checked_sub(1)?;
            Some(
                self.estimator
                    .estimate(choices)
                    .map_or(Score::WORST, |(seconds, memory)| Score::of(seconds, &memory, room)),
            )
        };
        self.moves.descend((score(&choices).unwrap_or(Score::WORST), choices), moves, score)
    }

    /// The best choices that the coarse moves find on one grid, or `None` if the model does not allow that grid. The
    /// descent starts from the splits of `similar`, the result of a grid with as many tensor ranks, if there is one.
    fn best_in(
        &mut self,
        [data, tensor, stages]: [usize; 3],
        similar: Option<Choices>,
        room: f64,
    ) -> Option<(Score, Choices)> {
        let (outline, is_possible) =
            (self.moves.outline, data <= self.freedom.groups && (stages == 1 || self.freedom.has_stages));
        let mut start = Choices::plain(outline, data, tensor, 1);
        (is_possible && start.cut_evenly(outline, stages)).then_some(())?;
        let (moves, counts) = (self.moves.coarse(&start), self.freedom.micro_batches(data));
        start.splits = match similar {
            Some(similar) => similar.splits,
            None => self.estimated(start.clone(), &moves, f64::INFINITY).1.splits,
        };
        // Splits are costly to try, so they are held fixed for each number of micro-batches, and revisited only for the
        // best.
        let others = Vec::from_iter(moves.iter().filter(|own| !matches!(own[0], Decision::Split(_))).cloned());
        let each = counts
            .into_iter()
            .map(|micro_batches| self.estimated(Choices { micro_batches, ..start.clone() }, &others, room));
        let (_, best) = each.reduce(|best, next| if next.0 < best.0 { next } else { best })?;
        Some(self.estimated(best, &moves, room))
    }

    fn price(&mut self, choices: &Choices) -> Option<(f64, Vec<usize>)> {
        if !self.prices.contains_key(choices) {
            self.options.strategy = Some(choices.to_strategy(self.moves.outline));
            let price =
                self.costs.price_of(&self.options, self.machine).map_err(|error| _ = self.failure.get_or_insert(error));
            self.prices
                .insert(choices.clone(), price.ok().map(|own| (own.prediction.step.as_secs_f64(), own.device_memory)));
        }
        self.prices[choices].clone()
    }

    fn real_score(&mut self, choices: &Choices) -> Score {
        let room = self.machine.device.memory as f64;
        self.price(choices).map_or(Score::WORST, |(seconds, memory)| Score::of(seconds, &memory, room))
    }

    /// Refines a grid's result under the estimate, and prices it. If the real plans need more or less memory than was
    /// estimated, it scales the room that the estimate may use, and descends again.
    fn corrected(&mut self, mut choices: Choices) -> (Score, Choices) {
        let (limit, counts) = (self.machine.device.memory as f64, self.freedom.micro_batches(choices.data));
        let moves = [self.moves.coarse(&choices), self.moves.fine(&choices, &counts)].concat();
        let (mut best, mut room) = ((Score::WORST, choices.clone()), limit);
        for attempt in 0..CORRECTIONS {
            choices = self.estimated(choices, &moves, room).1;
            let score = self.real_score(&choices);
            if score < best.0 {
                best = (score, choices.clone());
            }
            let both = self.price(&choices).zip(self.estimator.estimate(&choices).ok());
            let Some(((_, real), (_, estimated))) = both else { break };
            let ratios = estimated.iter().zip(real).map(|(&estimated, real)| estimated as f64 / real.max(1) as f64);
            let fitting = limit * ratios.fold(f64::INFINITY, f64::min) * (1.0 - 0.02 * attempt as f64);
            if score.fits() && (attempt > 0 || fitting < 1.05 * room) {
                break;
            }
            room = fitting;
        }
        best
    }

    /// Improves a finalist under the real prices. Each strategy that must be planned takes one from `allowance`, and
    /// the descent stops when that is spent.
    fn polished(&mut self, start: (Score, Choices), allowance: &mut usize) -> (Score, Choices) {
        let choices = &start.1;
        let counts = self.freedom.micro_batches(choices.data);
        let moves = if self.is_cheap {
            self.moves.fine(choices, &counts)
        } else {
            // The balance of a pipeline is what the estimate gets most wrong.
            let near =
                counts.into_iter().filter(|own| (choices.micro_batches / 2..=choices.micro_batches * 2).contains(own));
            let near = Moves::cuts(choices).next().map(|_| Decision::MicroBatches(near.collect()));
            Vec::from_iter(near.into_iter().chain(Moves::cuts(choices)).map(|own| vec![own]))
        };
        Moves { ..self.moves }.descend(start, &moves, |choices| {
            *allowance = allowance.checked_sub(usize::from(!self.prices.contains_key(choices)))?;
            Some(self.real_score(choices))
        })
    }
}
