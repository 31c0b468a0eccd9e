//! Which gradients travel together, and which rank updates which weight.

use std::cmp::Reverse;

use crate::engine::Parameters;
use crate::graph::GraphData;

/// For each source of `graph`, the position of the first node that uses it.
pub(crate) fn first_uses(graph: &GraphData) -> Vec<usize> {
    let mut first = vec![0; graph.values.len()];
    for node in graph.nodes.iter().rev() {
        node.operands().for_each(|value| first[value] = node.id);
    }
    graph.sources.iter().map(|source| first[source.value]).collect()
}

/// Groups the `trained` parameters into *buckets*, whose gradients are summed over the ranks together. The buckets are
/// in the order in which backward finishes them. Each has at most `limit` bytes, or else one larger gradient. Sharded
/// weights are left out, because backward itself sums their gradients.
///
/// The order comes from the graph's `first_uses`, or, in a traced session, from the order of declaration. It cannot
/// come from a plan, since ranks with shares of different sizes have different plans.
pub(crate) fn buckets(
    parameters: &Parameters,
    trained: &[usize],
    first_uses: &[usize],
    limit: usize,
) -> Vec<Vec<usize>> {
    let mut ids = Vec::from_iter(trained.iter().copied().filter(|&id| !parameters[id].is_sharded()));
    ids.sort_by_key(|&id| Reverse(first_uses.get(id).copied().unwrap_or(parameters[id].position)));
    let (mut buckets, mut filled) = (Vec::<Vec<usize>>::new(), 0);
    for id in ids {
        let bytes = parameters[id].tensor.bytes();
        match buckets.last_mut().filter(|_| filled + bytes <= limit) {
            Some(bucket) => bucket.push(id),
            None => {
                buckets.push(vec![id]);
                filled = 0;
            }
        }
        filled += bytes;
    }
    buckets
}

/// Chooses the rank that updates each of the parameters `ids`. The largest parameters are assigned first, each to the
/// rank with the least load. `loads` holds the number of elements that each rank updates so far.
pub(super) fn assign_owners(parameters: &mut Parameters, mut ids: Vec<usize>, loads: &mut [usize]) {
    ids.sort_by_key(|&id| Reverse(parameters[id].tensor.count()));
    for id in ids {
        let owner = (0..loads.len()).min_by_key(|&rank| loads[rank]).unwrap_or(0);
        loads[owner] += parameters[id].tensor.count();
        parameters[id].owner = Some(owner);
    }
}
