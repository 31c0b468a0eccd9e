//! Keeps the micro-batches of a step, and runs them again once the totals that a pooled loss needs are known.

use std::ops::Range;

use super::executor::{Executor, Given};
use super::feed::Feed;
use super::pass::Pass;
use super::settings::RandomKey;
use crate::Result;
use crate::batching::{Pooling, Share, Tally, Totals};
use crate::device::RunContext;
use crate::graph::keys::Key;
use crate::ranks::Tag;
use crate::task::span::Span;
use crate::weights::Table;

/// The passes of a step's micro-batches, with copies of their feeds. It keeps its memory from step to step.
#[derive(Default)]
pub(crate) struct KeptBatches {
    passes: Vec<Pass>,
    /// The feed of each pass. Entries beyond the last pass are kept only so that their memory can be reused.
    feeds: Vec<KeptFeed>,
    /// The most words that a feed can have, so that a copy never grows.
    room: usize,
}

#[derive(Default)]
struct KeptFeed {
    /// Where each input lies among the bytes of the `words`.
    inputs: Vec<(Key, Range<usize>)>,
    words: Vec<u64>,
    sizes: super::feed::StatedSizes,
}

/// What the open step gives its micro-batches when they run again.
pub(super) struct Replay {
    pub step: u64,
    pub discards: u64,
    /// What each backward is seeded with.
    pub loss_factor: f32,
    /// Other ranks take part in each pass, so one without samples runs too.
    pub runs_empty: bool,
}

impl KeptBatches {
    /// Makes room for the first feed, whose inputs have at most so many `bytes`.
    pub fn reserve(&mut self, bytes: &[usize]) {
        self.room = bytes.iter().map(|bytes| bytes.div_ceil(size_of::<u64>())).sum();
        self.feeds = vec![KeptFeed { words: Vec::with_capacity(self.room), ..KeptFeed::default() }];
    }

    pub fn clear(&mut self) {
        self.passes.clear();
    }

    pub fn push(&mut self, pass: &Pass, feed: &Feed<'_>) {
        self.feeds.resize_with(self.feeds.len().max(self.passes.len() + 1), KeptFeed::default);
        let KeptFeed { inputs, words, sizes } = &mut self.feeds[self.passes.len()];
        self.passes.push(pass.clone());
        sizes.clone_from(&feed.sizes);
        inputs.clear();
        words.clear();
        words.reserve_exact(self.room);
        // What lies on an accelerator was uploaded for a manager's network, whose steps are never run again.
        for (key, bytes) in feed.entries.iter().filter_map(|(key, fed)| Some((*key, fed.host()?))) {
            let place = size_of_val(&words[..])..size_of_val(&words[..]) + bytes.len();
            words.resize(place.end.div_ceil(size_of::<u64>()), 0);
            bytemuck::cast_slice_mut(words)[place.clone()].copy_from_slice(bytes);
            inputs.push((key, place));
        }
    }

    /// The pass and the feed of the latest micro-batch.
    pub fn latest(&self) -> Option<(&Pass, Feed<'_>)> {
        self.passes.last().map(|pass| (pass, self.feeds[self.passes.len() - 1].feed()))
    }

    /// Runs the kept micro-batches through the remaining rounds of the pooled loss. This leaves the rank's gradients in
    /// `executor`, and returns their tally. `totals` must hold the statistics of the first round.
    pub(super) fn replay(
        &self,
        replay: Replay,
        executor: &mut Executor,
        totals: &mut Totals,
        weights: &Table,
    ) -> Result<Tally> {
        let is_empty = |pass: &Pass| pass.objective().loss().is_empty(&pass.compiled().plan());
        let (first, ranks) = (pooling(&self.passes[0]), executor.settings.mesh.data.clone());
        let mut counts = [self.passes.iter().filter(|pass| !is_empty(pass)).count() as f64, self.passes.len() as f64];
        ranks.sum_wide(Tag::Weighing, 2, &mut counts)?;
        let (batches, mut tally) = (counts[usize::from(replay.runs_empty)], Tally::default());
        // A rank without samples has the same scale as the others, and a step without any the denominator 0.
        tally.set_unit(1.0);
        tally.add(0.0, Share { weight: 0.0, ..Share::EQUAL });
        for round in (1..=first.rounds()).filter(|_| counts[0] > 0.0) {
            totals.close(first, round - 1, |sums| ranks.sum_wide(Tag::Weighing, 2 + round, sums))?;
            executor.parameters.reset();
            for (batch, (pass, kept)) in self.passes.iter().zip(&self.feeds).enumerate() {
                let (is_empty, pass) = (is_empty(pass), &Pass { round, ..pass.clone() });
                executor.prepare(pass)?;
                executor.parameters.load(pass, weights, &executor.settings.devices)?;
                if !is_empty || replay.runs_empty {
                    let (compiled, graph, mut feed) = (pass.compiled(), &pass.goal().graph.0, kept.feed());
                    let inputs = totals.inputs(pooling(pass), &compiled.plan().counts, (batch, batches));
                    for (index, bytes) in (graph.sources.len()..).zip(inputs) {
                        feed.entries.push((Key { graph: graph.id, index }, bytes.into()));
                    }
                    let key = RandomKey::Training { batch: batch as u64, discards: replay.discards };
                    let context =
                        RunContext { accumulate: tally.has_samples(), ..executor.settings.context(replay.step, key) };
                    let (tasks, seeds) =
                        (compiled.forward.start..compiled.backward.end, [bytemuck::bytes_of(&replay.loss_factor)]);
                    executor.run(pass, tasks, weights, Given::new(&feed, &seeds), context)?;
                    if let Some(loss) = compiled.loss {
                        tally.add(executor.results(pass, |results| results.scalar(loss))?, Share::EQUAL);
                    }
                }
                executor.results(pass, |results| totals.add(pooling(pass), round, results, is_empty))?;
            }
        }
        Ok(tally)
    }
}

impl KeptFeed {
    fn feed(&self) -> Feed<'_> {
        let (mut feed, bytes) = (Feed { sizes: self.sizes.clone(), ..Feed::new() }, bytemuck::cast_slice(&self.words));
        self.inputs.iter().for_each(|(key, place)| feed.entries.push((*key, Span::Host(&bytes[place.clone()]))));
        feed
    }
}

fn pooling(pass: &Pass) -> &Pooling {
    pass.objective().loss().pooling().expect("only a pooled loss is run again")
}
