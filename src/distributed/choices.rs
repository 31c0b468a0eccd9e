//! A strategy as it applies to one graph: a choice for each layer and each block.

use super::Parallel;
use super::outline::Outline;
use super::splitting::Splitter;
use super::strategy::{Split, Strategy};
use crate::Result;
use crate::error::{bail, ensure, listed};
use crate::graph::names::{check_pattern, chooses};
use crate::task::Linearity;

/// A strategy with its patterns resolved against one `Outline`. The search changes these, and the passes follow them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Choices {
    pub data: usize,
    pub tensor: usize,
    pub micro_batches: usize,
    /// How each layer of the outline is split.
    pub splits: Vec<Split>,
    pub blocks: Vec<BlockChoice>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct BlockChoice {
    pub starts_stage: bool,
    pub is_sharded: bool,
    pub recomputes: bool,
}

impl Choices {
    /// One stage, with nothing split, sharded or recomputed.
    pub fn plain(outline: &Outline, data: usize, tensor: usize, micro_batches: usize) -> Self {
        let (splits, blocks) =
            (vec![Split::Whole; outline.layers.len()], vec![BlockChoice::default(); outline.blocks.len()]);
        Self { data, tensor, micro_batches, splits, blocks }
    }

    pub fn of_parallel(outline: &Outline, parallel: Parallel, data: usize, stages: usize) -> Result<Self> {
        let mut choices = Self::plain(outline, data, 1, parallel.micro_batches);
        choices.blocks.iter_mut().for_each(|block| block.is_sharded = parallel.shards_weights);
        ensure!(
            choices.cut_evenly(outline, stages),
            Setting,
            "the model can be cut into only {} stages, and not {stages}: use fewer in `Parallel::pipeline`",
            outline.blocks.iter().filter(|block| block.can_start_stage).count()
        );
        Ok(choices)
    }

    pub fn of_strategy(outline: &Outline, strategy: &Strategy) -> Result<Self> {
        let mut choices = Self::plain(outline, strategy.data, strategy.tensor, strategy.micro_batches);
        let (names, splitter) = (|| outline.layers.iter().map(|layer| &*layer.name), Splitter::new(outline));
        // A pattern that is exactly a layer's name chooses only that layer, even if it is also the scope of others.
        let chosen = |pattern: &str| match names().position(|name| name == pattern) {
            Some(layer) => Ok(vec![layer]),
            None => check_pattern(pattern, "layer", names()).map(|()| {
                Vec::from_iter((0..).zip(names()).filter(|(_, name)| chooses(pattern, name)).map(|(own, _)| own))
            }),
        };
        let block = |layer: usize| outline.block_of(outline.layers[layer].node);
        for (pattern, split) in &strategy.splits {
            let mut layers = chosen(pattern)?;
            layers.retain(|&layer| *split == Split::Whole || splitter.layer(layer, *split, strategy.tensor).is_some());
            ensure!(
                !layers.is_empty(),
                Setting,
                "no layer of `{pattern}` can have its {} split among {} ranks: a linear layer, a convolution or an \
                 embedding can, if `tensor` is at least 2 and at most its number of features",
                if *split == Split::Inputs { "inputs" } else { "outputs" },
                strategy.tensor
            );
            layers.into_iter().for_each(|layer| choices.splits[layer] = *split);
        }
        for pattern in &strategy.sharded {
            chosen(pattern)?.into_iter().for_each(|layer| choices.blocks[block(layer)].is_sharded = true);
        }
        for pattern in &strategy.recomputed {
            chosen(pattern)?.into_iter().for_each(|layer| choices.blocks[block(layer)].recomputes = true);
        }
        let mut latest = 0;
        for pattern in &strategy.stage_starts {
            let start = block(chosen(pattern)?[0]);
            if start <= latest || !outline.blocks[start].can_start_stage {
                let later = (latest + 1..outline.blocks.len()).filter(|&own| outline.blocks[own].can_start_stage);
                let later = listed(later.map(|block| outline.name_of(block)));
                bail!(
                    Setting,
                    "a stage cannot start at `{pattern}`: after the stage before it, one can start at {later}"
                );
            }
            (choices.blocks[start].starts_stage, latest) = (true, start);
        }
        Ok(choices)
    }

    pub fn to_strategy(&self, outline: &Outline) -> Strategy {
        let names = |is_wanted: fn(&BlockChoice) -> bool| {
            let blocks = self.blocks.iter().enumerate().filter(|(_, block)| is_wanted(block));
            Vec::from_iter(blocks.map(|(block, _)| outline.name_of(block).to_owned()))
        };
        let splits = outline.layers.iter().zip(&self.splits).filter(|(_, split)| **split != Split::Whole);
        Strategy {
            data: self.data,
            tensor: self.tensor,
            stage_starts: names(|block| block.starts_stage),
            micro_batches: self.micro_batches,
            splits: splits.map(|(layer, split)| (layer.name.clone(), *split)).collect(),
            sharded: names(|block| block.is_sharded),
            recomputed: names(|block| block.recomputes),
        }
    }

    /// The stage of each block.
    pub fn stages(&self) -> Vec<usize> {
        let next = |stage: &mut usize, block: &BlockChoice| {
            *stage += usize::from(block.starts_stage);
            Some(*stage)
        };
        self.blocks.iter().scan(0, next).collect()
    }

    /// Cuts the blocks into `stages` of about equal work. Returns `false`, and changes nothing, if there are too few
    /// places where a stage can start.
    pub fn cut_evenly(&mut self, outline: &Outline, stages: usize) -> bool {
        let work = arithmetic(outline);
        let places = Vec::from_iter((1..work.len()).filter(|&block| outline.blocks[block].can_start_stage));
        if places.len() + 1 < stages {
            return false;
        }
        let (before, mut first) = (|block: usize| work[..block].iter().sum::<f64>(), 0);
        self.blocks.iter_mut().for_each(|block| block.starts_stage = false);
        for stage in 1..stages {
            let distance =
                |place: usize| (before(places[place]) - before(work.len()) * stage as f64 / stages as f64).abs();
            let possible = first..=places.len() - (stages - stage);
            let best =
                possible.min_by(|&one, &other| distance(one).total_cmp(&distance(other))).expect("there is room");
            (self.blocks[places[best]].starts_stage, first) = (true, best + 1);
        }
        true
    }
}

/// A rough count of the operations in each block, from the sizes of its tensors alone.
fn arithmetic(outline: &Outline) -> Vec<f64> {
    /// An element that goes to memory takes about as long as this many multiplications.
    const MOVING: f64 = 20.0;
    let graph = &*outline.graph.0;
    let count = |value: usize| graph.values[value].largest.count() as f64;
    let mut work = vec![0.0; outline.blocks.len()];
    for node in graph.nodes.iter().filter(|node| !node.operator.0.is_view()) {
        let weight = node.reads().nth(1).filter(|_| graph.linearity(node) == Linearity::Affine);
        let each =
            weight.map_or(0.0, |own| graph.values[own].largest.by_axis().iter().skip(1).product::<usize>() as f64);
        work[outline.block_of(node.id)] += node.outputs().map(count).sum::<f64>() * (each + MOVING);
    }
    work
}
