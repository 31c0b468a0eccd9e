//! Labels that are the input's tokens: as they are, or shifted by one for a model that can look ahead.

use crate::graph::{Literal, ValueId};
use crate::lint::Lint;
use crate::review::facts::{Comparison, Facts};
use crate::review::graph::warn_of_own_labels;
use crate::review::log::Log;
use crate::review::probe::{Numbers, Probe};

/// With fewer labels, they may match the tokens by chance.
const LEAST_LABELS: usize = 6;

pub(super) fn check(facts: &Facts<'_>, probe: &Probe<'_>, log: &mut Log) {
    for loss in super::against_data(facts).filter(|loss| facts.tensor(loss.target).element().is_integer()) {
        let is_alike = |ids: &ValueId| {
            facts.data_behind(*ids).is_some() && facts.tensor(*ids).count() == facts.tensor(loss.target).count()
        };
        let inputs =
            Vec::from_iter(facts.lookups().filter(is_alike).take(4).filter_map(|ids| Some((ids, probe.values(ids)?))));
        let Some(labels) = inputs.first().and_then(|_| probe.values(loss.target)) else { continue };
        // Where each sample starts one token after the one before, the labels are the next tokens along two axes.
        let shifted = Vec::from_iter(inputs.iter().flat_map(|(ids, tokens)| {
            let axes = (0..tokens.sizes.len()).filter(|&axis| are_next(&labels.values, tokens, axis));
            axes.map(move |axis| (*ids, tokens, axis))
        }));
        let is_copy = |tokens: &Numbers| tokens.values == labels.values && tokens.values.len() >= LEAST_LABELS;
        if shifted.iter().any(|&along| sees_ahead(facts, probe, &loss, along) == Some(true)) {
            let message = format_args!(
                "the labels are the next tokens, and a position's output changes with the token after it, so the \
                 model reads its answer and cannot generate: make attention `causal`, and pad convolutions at the \
                 start only"
            );
            log.warn(Lint::SeesNextToken, &[&loss.node.origin], message);
        } else if shifted.is_empty() && inputs.iter().all(|(_, tokens)| is_copy(tokens)) {
            warn_of_own_labels(&loss.node.origin, log);
        }
    }
}

fn stride(sizes: &[usize], axis: usize) -> usize {
    sizes[axis + 1..].iter().product()
}

/// Whether nearly each label is the token that follows along `axis`. Repeated tokens and ignored labels say nothing.
fn are_next(labels: &[f32], Numbers { values, sizes }: &Numbers, axis: usize) -> bool {
    let step = stride(sizes, axis);
    let has_next = |&at: &usize| at / step % sizes[axis] + 1 < sizes[axis];
    let telling = (0..values.len().min(labels.len()))
        .filter(has_next)
        .filter(|&at| labels[at] >= 0.0 && values[at] != values[at + step]);
    let (all, equal) =
        telling.fold((0, 0), |(all, equal), at| (all + 1, equal + usize::from(labels[at] == values[at + step])));
    all >= LEAST_LABELS && equal * 10 >= all * 9
}

/// Changes one token, and looks whether the output at the position before it changes.
fn sees_ahead(
    facts: &Facts<'_>,
    probe: &Probe<'_>,
    loss: &Comparison<'_>,
    (ids, tokens, axis): (ValueId, &Numbers, usize),
) -> Option<bool> {
    let (source, step) = (facts.subject.graph.source_of(facts.behind(ids))?, stride(&tokens.sizes, axis));
    let (mut bytes, width) = (probe.bytes(source)?.to_vec(), facts.tensor(source.value).element().bytes());
    // The third position is inside nearly any sequence, however it is padded at its end.
    let at = (tokens.sizes[axis] - 1).min(2) * step * width;
    let own = bytes.get(at..at + width)?;
    let other = bytes.chunks_exact(width).position(|token| token != own)? * width;
    bytes.copy_within(other..other + width, at);

    // The last layer's input tells as much as its output does, and is far smaller.
    let rows = facts.tensor(ids).count();
    let last = facts.graph.producer(facts.same(loss.prediction)).and_then(|node| facts.layer(node));
    let hidden = last.filter(|layer| facts.tensor(layer.input).count() == rows * layer.fan_in);
    let output = hidden.map_or(loss.prediction, |layer| facts.same(layer.input));
    let before = probe.compute(&[output], None)?.pop()?;
    let after = probe.compute(&[ids, output], Some((source.value, &Literal::new(&bytes))))?;
    let changed = tokens.values.iter().zip(&after[0].values).position(|(old, new)| old != new)?;
    let earlier = changed.checked_sub(step).filter(|_| changed / step % tokens.sizes[axis] > 0)?;
    let size = before.values.len() / tokens.values.len();
    let [old, new] = [&before, &after[1]].map(|own| &own.values[earlier * size..][..size]);
    // A device that sums in no fixed order may round another way.
    let rounding = 1e-5 * old.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
    Some(old.iter().zip(new).any(|(old, new)| (old - new).abs() > rounding))
}
