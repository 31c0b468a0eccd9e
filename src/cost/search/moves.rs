//! The changes that the search tries, and the descent that takes those which help.

use crate::distributed::choices::Choices;
use crate::distributed::outline::Outline;
use crate::distributed::splitting::Splitter;
use crate::distributed::{Split, without_numbers};

const SPLITS: [Split; 3] = [Split::Whole, Split::Outputs, Split::Inputs];
/// How many kinds of layer a coarse move splits at once. Attention gains from a split only if its four linear layers
/// are all split in the right way.
const TOGETHER: usize = 4;

/// One thing to decide, for some layers or blocks at once.
#[derive(Clone)]
pub(super) enum Decision {
    Split(Vec<usize>),
    Shard(Vec<usize>),
    Recompute(Vec<usize>),
    /// Whether the boundary of this number between two stages stays, or moves one possible block earlier or later.
    Cut(usize),
    /// Which of these numbers of micro-batches to use.
    MicroBatches(Vec<usize>),
}

/// Decisions whose options are tried in every combination.
pub(super) type Move = Vec<Decision>;

/// How good some choices are: first the bytes by which they exceed the memory, and then the seconds of a step. Less is
/// better.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) struct Score(pub f64, pub f64);

impl Score {
    pub const WORST: Self = Self(f64::INFINITY, f64::INFINITY);

    pub fn of(seconds: f64, memory: &[usize], room: f64) -> Self {
        Self(memory.iter().map(|&bytes| (bytes as f64 - room).max(0.0)).sum(), seconds)
    }

    pub fn fits(self) -> bool {
        self.0 == 0.0
    }
}

/// Lists the changes to a strategy that are worth trying.
pub(super) struct Moves<'a> {
    pub outline: &'a Outline,
    pub splitter: &'a Splitter<'a>,
}

/// Groups the `items` that have the same `key`. The groups are in the order of their first items.
fn kinds<K: PartialEq>(items: impl Iterator<Item = usize>, key: impl Fn(usize) -> K) -> Vec<Vec<usize>> {
    let mut kinds = Vec::<(K, Vec<usize>)>::new();
    for (key, item) in items.map(|item| (key(item), item)) {
        match kinds.iter_mut().find(|(own, _)| *own == key) {
            Some((_, items)) => items.push(item),
            None => kinds.push((key, vec![item])),
        }
    }
    kinds.into_iter().map(|(_, items)| items).collect()
}

fn windows(decisions: &[Decision], width: usize) -> impl Iterator<Item = Move> {
    decisions.windows(width.min(decisions.len()).max(1)).map(<[_]>::to_vec)
}

impl Moves<'_> {
    fn splittable(&self, choices: &Choices) -> impl Iterator<Item = usize> {
        let can_split =
            move |&layer: &usize| SPLITS.iter().any(|&own| self.splitter.layer(layer, own, choices.tensor).is_some());
        (0..self.outline.layers.len()).filter(can_split)
    }

    pub fn cuts(choices: &Choices) -> impl Iterator<Item = Decision> + use<> {
        (0..choices.blocks.iter().filter(|block| block.starts_stage).count()).map(Decision::Cut)
    }

    /// What can be decided for these blocks together.
    fn of_blocks(choices: &Choices, blocks: Vec<usize>) -> Move {
        let shard = (choices.data > 1).then(|| Decision::Shard(blocks.clone()));
        shard.into_iter().chain([Decision::Recompute(blocks)]).collect()
    }

    /// Moves that treat alike the layers which differ only in the numbers in their names.
    pub fn coarse(&self, choices: &Choices) -> Vec<Move> {
        let (Outline { layers, blocks, graph, .. }, name) =
            (self.outline, |block| without_numbers(self.outline.name_of(block)));
        let kind = |layer: usize| {
            let (_, weight) =
                graph.0.nodes[layers[layer].node].bindings().nth(layers[layer].weight).expect("it has one");
            (without_numbers(&layers[layer].name), graph.0.values[weight].largest.sizes())
        };
        let splits = Vec::from_iter(kinds(self.splittable(choices), kind).into_iter().map(Decision::Split));
        let blocks = [Vec::from_iter(0..blocks.len())].into_iter().chain(kinds(0..blocks.len(), name));
        let moves = windows(&splits, TOGETHER).chain(blocks.map(|blocks| Self::of_blocks(choices, blocks)));
        moves.chain(Self::cuts(choices).map(|cut| vec![cut])).collect()
    }

    /// Moves of single layers and blocks, and of neighbours. Where they are few, any two or three are tried together.
    pub fn fine(&self, choices: &Choices, micro_batches: &[usize]) -> Vec<Move> {
        let splits = Vec::from_iter(self.splittable(choices).map(|layer| Decision::Split(vec![layer])));
        let blocks = (0..self.outline.blocks.len()).flat_map(|block| Self::of_blocks(choices, vec![block]));
        let others =
            Vec::from_iter(Self::cuts(choices).chain([Decision::MicroBatches(micro_batches.to_vec())]).chain(blocks));
        let mut moves = Vec::from_iter(others.iter().map(|own| vec![own.clone()]).chain(windows(&splits, 2)));
        let all = [others, splits].concat();
        let pairs = |end: usize| (0..end).flat_map(|second| (0..second).map(move |first| [first, second]));
        if all.len() <= 32 {
            moves.extend(pairs(all.len()).map(|pair| pair.map(|own| all[own].clone()).to_vec()));
        }
        if all.len() <= 12 {
            let triples =
                (0..all.len()).flat_map(|third| pairs(third).map(move |[first, second]| [first, second, third]));
            moves.extend(triples.map(|triple| triple.map(|own| all[own].clone()).to_vec()));
        }
        moves
    }

    fn options(decision: &Decision) -> usize {
        match decision {
            Decision::Split(_) | Decision::Cut(_) => 3,
            Decision::Shard(_) | Decision::Recompute(_) => 2,
            Decision::MicroBatches(counts) => counts.len(),
        }
    }

    /// Changes `choices` to take this `option` of a `decision`. Returns `None` if that option is not possible.
    fn apply(&self, choices: &mut Choices, decision: &Decision, option: usize) -> Option<()> {
        match decision {
            Decision::Split(layers) => {
                for &layer in layers {
                    (option == 0 || self.splitter.layer(layer, SPLITS[option], choices.tensor).is_some())
                        .then_some(())?;
                    choices.splits[layer] = SPLITS[option];
                }
            }
            Decision::Shard(blocks) => blocks.iter().for_each(|&own| choices.blocks[own].is_sharded = option == 1),
            Decision::Recompute(blocks) => blocks.iter().for_each(|&own| choices.blocks[own].recomputes = option == 1),
            Decision::MicroBatches(counts) => choices.micro_batches = counts[option],
            Decision::Cut(_) if option == 0 => {}
            Decision::Cut(stage) => {
                let (blocks, can_start) =
                    (&mut choices.blocks, |&own: &usize| self.outline.blocks[own].can_start_stage);
                let start = (0..blocks.len()).filter(|&own| blocks[own].starts_stage).nth(*stage)?;
                let other =
                    if option == 1 { (1..start).rfind(can_start) } else { (start + 1..blocks.len()).find(can_start) };
                let other = other.filter(|&own| !blocks[own].starts_stage)?;
                (blocks[start].starts_stage, blocks[other].starts_stage) = (false, true);
            }
        }
        Some(())
    }

    /// Improves `best` by going round the `moves`, and taking the best combination of each one's options. It stops when
    /// no move helps, or when `score` returns `None` because its allowance is spent.
    pub fn descend(
        &self,
        mut best: (Score, Choices),
        moves: &[Move],
        mut score: impl FnMut(&Choices) -> Option<Score>,
    ) -> (Score, Choices) {
        // Counts the moves that have been tried since the last one that helped.
        let mut fruitless = 0;
        for decisions in moves.iter().cycle() {
            if fruitless == moves.len() {
                break;
            }
            let start = best.1.clone();
            for mut combination in 0..decisions.iter().map(Self::options).product() {
                let mut choices = start.clone();
                let applied = decisions.iter().try_for_each(|decision| {
                    let option = combination % Self::options(decision);
                    combination /= Self::options(decision);
                    self.apply(&mut choices, decision, option)
                });
                if applied.is_some() && choices != start {
                    let Some(found) = score(&choices) else { return best };
                    // A gain that is within rounding does not count.
                    if Score(found.0, found.1 * (1.0 + 1e-9)) < best.0 {
                        best = (found, choices);
                    }
                }
            }
            fruitless = if best.1 == start { fruitless + 1 } else { 0 };
        }
        best
    }
}
