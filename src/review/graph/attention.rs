//! Attention that is written out, as a product of queries and keys, a softmax, and a product with values.

use crate::graph::{Node, ValueId};
use crate::lint::Lint;
use crate::review::facts::{Facts, name};
use crate::review::log::Log;
use crate::task::signature::Flag;
use crate::task::{Linearity, Mixing};

/// From this depth on, the scores of unit queries and keys saturate a softmax unless they are scaled.
const DEEP: usize = 32;

pub(super) fn check(facts: &Facts<'_>, log: &mut Log) {
    for product in facts.nodes().filter(|node| depth(facts, node).is_some()) {
        for weights in product.reads() {
            let Some(kind) = facts.kind(weights).filter(|kind| *kind.flag == Flag::Probabilities) else { continue };
            let Some(scores) = kind.node.reads().next() else { continue };
            let Some(axis) = facts.axes_where(kind.node, scores, Mixing::Mixed).next() else { continue };
            let Some((scoring, is_scaled)) = scoring(facts, scores) else { continue };
            let (places, operator) = ([&kind.node.origin, &product.origin, &scoring.origin], name(kind.node));
            let is_summed = |place| facts.mixing(product, weights, place) == Mixing::Summed;
            if place_in(facts, (kind.value, axis), weights).is_some_and(|place| !is_summed(place)) {
                let along = facts.tensor(scores).axes()[axis].name().unwrap_or("the queries");
                let message = format_args!(
                    "`{operator}` works along {along}, but the values are summed along another axis, so a query's \
                     weights do not add up to 1: take it along the keys"
                );
                log.warn(Lint::SoftmaxAlongQueries, &places, message);
            }
            let is_projected = scoring.reads().all(|operand| facts.layer_before(operand).is_some());
            if let Some(depth) = depth(facts, scoring).filter(|&depth| depth >= DEEP && is_projected && !is_scaled) {
                let message = format_args!(
                    "these scores are sums over {depth} features, and so large that `{operator}` passes little \
                     gradient: divide them by the root of {depth}"
                );
                log.warn(Lint::UnscaledAttention, &places, message);
            }
        }
    }
}

/// The size of the axis over which a node sums the products of two tensors that are no weights, if it does that.
fn depth(facts: &Facts<'_>, node: &Node) -> Option<usize> {
    let is_product = facts.graph.linearity(node) == Linearity::Product
        && node.reads().all(|value| facts.weight_behind(value).is_none());
    let first = node.reads().next().filter(|_| is_product)?;
    facts.axes_where(node, first, Mixing::Summed).next().map(|axis| facts.tensor(first).axes()[axis].size())
}

/// Goes back from `scores`, through masks, biases and factors, to the product that they come from. Also says whether
/// they may have been scaled on the way.
fn scoring<'a>(facts: &'a Facts<'_>, mut scores: ValueId) -> Option<(&'a Node, bool)> {
    let mut is_scaled = false;
    loop {
        let node = facts.maker(scores).filter(|node| facts.layer(node).is_none())?;
        if depth(facts, node).is_some() {
            return Some((node, is_scaled));
        }
        let linearity = Some(facts.graph.linearity(node)).filter(|own| *own != Linearity::Unknown)?;
        is_scaled |= linearity != Linearity::Sum || node.reads().count() == 1;
        scores = node.reads().find(|&value| facts.has_weights[value] && facts.tensor(value).element().is_float())?;
    }
}

/// Where an axis of one value is in a `later` one that it has been passed on to.
fn place_in(facts: &Facts<'_>, (value, axis): (ValueId, usize), later: ValueId) -> Option<usize> {
    let path = Vec::from_iter(facts.earlier(later));
    (path.last() == Some(&value)).then_some(())?;
    let mut steps = path.windows(2).rev();
    steps.try_fold(axis, |axis, step| facts.carried(facts.graph.producer(step[0])?, (step[1], axis), step[0]))
}
