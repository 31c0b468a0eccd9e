//! A softmax, a norm or a layer that works along the samples, so that one sample's result depends on the rest of its batch.

use crate::batching::BATCH;
use crate::graph::{Node, Source};
use crate::lint::Lint;
use crate::review::facts::{Facts, name};
use crate::review::log::Log;
use crate::task::signature::Flag;
use crate::task::{Mixing, Role};

pub(super) fn check(facts: &Facts<'_>, log: &mut Log) {
    let (graph, names) = (&facts.graph, sample_axes(facts));
    // For each value, a bit for each axis that the samples lie along. A table of pairs of samples has two bits set.
    let mut samples = vec![0u8; graph.values.len()];
    for source in data(facts) {
        let axes = graph.type_of(source).axes().iter().enumerate();
        let own = axes.filter(|(_, axis)| axis.name().is_some_and(|name| names.contains(&name)));
        samples[source.value] = own.fold(0, |bits, (position, _)| bits | 1 << position);
    }
    for node in facts.nodes() {
        for x in node.reads() {
            let bits = samples[x];
            for axis in (0..facts.tensor(x).rank()).filter(|axis| bits >> axis & 1 == 1) {
                for y in node.outputs() {
                    samples[y] |= facts.carried(node, (x, axis), y).map_or(0, |place| 1 << place);
                }
                let along = &facts.tensor(x).axes()[axis];
                let is_first = node.reads().next() == Some(x);
                if is_first
                    && bits.count_ones() == 1
                    && is_per_sample(facts, node)
                    && mixes(facts.mixing(node, x, axis))
                {
                    let (operator, along) = (name(node), along.name().unwrap_or("the first axis"));
                    let message = format_args!(
                        "`{operator}` works along {along}, which counts the samples, so each one's result depends on \
                         the others in its batch: name an axis of features or classes"
                    );
                    log.warn(Lint::MixedSamples, &[&node.origin], message);
                }
            }
        }
    }
}

fn data<'a>(facts: &'a Facts<'_>) -> impl Iterator<Item = &'a Source> {
    facts.graph.sources.iter().filter(|source| (facts.subject.is_data)(source))
}

/// The axes that surely count samples: those that the user has named, else `Batch`, else the one that all data starts with.
fn sample_axes<'a>(facts: &'a Facts<'_>) -> Vec<&'a str> {
    let names = |source: &'a Source| facts.graph.type_of(source).axes().iter().map(|axis| axis.name());
    if !facts.subject.sample_axes.is_empty() {
        return facts.subject.sample_axes.to_vec();
    } else if data(facts).flat_map(names).any(|name| name == Some(BATCH)) {
        return vec![BATCH];
    }
    let firsts = Vec::from_iter(data(facts).filter_map(|source| names(source).next()));
    let is_shared = firsts.len() > 1 && firsts.iter().all(|first| *first == firsts[0]);
    firsts.into_iter().take(usize::from(is_shared)).flatten().collect()
}

/// Whether a node is of a kind that is meant to work within each sample: it normalises, or it is a layer with weights.
fn is_per_sample(facts: &Facts<'_>, node: &Node) -> bool {
    let normalises = [Flag::Probabilities, Flag::LogProbabilities, Flag::Normalised];
    node.bindings().any(|(slot, value)| match slot.role() {
        Role::Output => normalises.iter().any(|flag| slot.has(flag)),
        Role::Weight => facts.weight_behind(value).is_some(),
        _ => false,
    })
}

fn mixes(mixing: Mixing) -> bool {
    matches!(mixing, Mixing::Mixed | Mixing::Summed)
}
