//! Spreads weights over the ranks that share a batch, so that each rank stores only a slice of a weight, its *shard*. A
//! block gathers its weights before its forward and again before its backward. Backward leaves each rank the summed
//! gradient of its own shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::choices::BlockChoice;
use crate::graph::rewrite::Rewrite;
use crate::graph::{GraphData, Marks, Node, SizeRef, SourceKind, ValueId};
use crate::ops::exchange::Parts;
use crate::ranks::{Partition, Ranks};
use crate::task::TensorType;
use crate::{Graph, Result};

/// A weight with one axis and fewer elements than this, such as a bias, is not worth a collective of its own.
const SMALLEST_VECTOR: usize = 1 << 12;

/// The axis along which so many `ranks` shard a weight of these `sizes`, or `None` if it stays whole. The first axis is
/// preferred, because its shards can be joined with no change of layout.
pub(crate) fn sharded_axis(sizes: &[usize], ranks: usize) -> Option<usize> {
    let fits_first = sizes.first().is_some_and(|first| first.is_multiple_of(ranks) || *first >= 4 * ranks);
    let axis = if fits_first { 0 } else { (0..sizes.len()).max_by_key(|&axis| sizes[axis])? };
    (ranks > 1 && sizes[axis] >= ranks && (sizes.len() > 1 || sizes[0] >= SMALLEST_VECTOR)).then_some(axis)
}

/// Shards each weight whose first use is in a sharded block. Returns the new graph and, for each source, how it is cut.
pub(super) fn shard(
    graph: &GraphData,
    blocks: &[BlockChoice],
    ranks: &Ranks,
) -> Result<(Graph, Vec<Option<Partition>>)> {
    let (mut rewrite, mut shards) = (Rewrite::like(graph), vec![None; graph.sources.len()]);
    let mut users = HashMap::<ValueId, Vec<&Node>>::default();
    graph.nodes.iter().for_each(|node| node.reads().for_each(|value| users.entry(value).or_default().push(node)));
    // For each block, by its `unit` mark: the sharded weights that it uses, and whether its backward may read each.
    let mut gathered = HashMap::<Option<usize>, BTreeMap<usize, bool>>::default();
    for (index, source) in graph.sources.iter().enumerate().filter(|(_, own)| matches!(own.kind, SourceKind::Weight(_)))
    {
        let (whole, users) = (graph.type_of(source).clone(), users.get(&source.value).map_or(&[][..], |own| own));
        let is_chosen = users.first().and_then(|node| node.marks.unit).is_some_and(|unit| blocks[unit].is_sharded);
        let is_output = graph.outputs.iter().any(|(_, value)| *value == source.value);
        let Some(axis) = sharded_axis(&whole.sizes(), ranks.count()).filter(|_| is_chosen && !is_output) else {
            continue;
        };
        let partition = Partition { pieces: whole.axes()[axis].size(), whole, axis, ranks: ranks.clone() };
        let own = partition.positions(ranks.rank()).len();
        rewrite.graph.sources[index].sizes[axis] = SizeRef::Fixed(own);
        let TensorType { axes, .. } = &mut rewrite.graph.values[source.value].largest;
        axes[axis] = axes[axis].resized(own);
        shards[index] = Some(partition);
        for node in users {
            let is_read_again = node.operator.0.looks_up().is_none() || node.marks.block.is_some();
            *gathered.entry(node.marks.unit).or_default().entry(index).or_default() |= is_read_again;
        }
    }
    rewrite.resize_references(|value, axis| match graph.source_of(value).filter(|source| source.is_stored()) {
        Some(source) => source.sizes[axis],
        None => SizeRef::Of(value, axis),
    });
    let mut present = HashMap::default();
    for node in &graph.nodes {
        for (source, gathers_again) in gathered.remove(&node.marks.unit).into_iter().flatten() {
            let (Partition { axis, pieces, .. }, weight) =
                (shards[source].as_ref().expect("it is sharded"), graph.sources[source].value);
            let place = graph.values.len() + rewrite.graph.nodes.len();
            let gather = Parts {
                combines: true,
                sums_gradient: true,
                axis: *axis,
                pieces: *pieces,
                place,
                ranks: ranks.clone(),
            };
            let marks = Marks { is_collective: true, unit: node.marks.unit, gathers_again, ..Marks::default() };
            present.insert(weight, rewrite.convert(node, gather, weight, marks)?);
        }
        rewrite.keep(node, |value| present.get(&value).copied().unwrap_or(value));
    }
    Ok((Graph(Arc::new(rewrite.graph)), shards))
}
