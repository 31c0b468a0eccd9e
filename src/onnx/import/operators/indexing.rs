//! Elements read and written at indices. A negative index counts from the end.

use super::support::*;
use crate::ops::embedding::Embedding;

pub(super) const RULES: Rules = &[
    ("Gather", One(gather)),
    ("GatherElements", One(|n| elements(n).map(|(x, axis, indices)| x.gather(axis, indices)))),
    ("GatherND", One(gather_nd)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(scatter_nd)),
    ("TensorScatter", One(tensor_scatter)),
    ("OneHot", One(one_hot)),
    ("Trilu", One(triangle)),
    ("ReverseSequence", One(reverse_sequence)),
    ("TopK", Many(top_k)),
];

impl<'g> Value<'g> {
    /// These indices along an axis of this `size`, counted from the start.
    fn counted_in(self, size: Formula) -> Self {
        self.less(self.context.integer(0)).choose(self + self.context.integer(size), self)
    }

    fn scatter(self, axis: usize, indices: Self, values: Self, merge: Merge) -> Self {
        self.like(self.tensor().scattered(axis, indices.integers(), values.tensor(), merge)).wrapped()
    }
}

fn gather<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, indices) = (n.input(0)?, n.input(1)?);
    let axis = n.axis(0, x.rank())?;
    let shape = x.shape_with(axis..axis + 1, indices.shape());
    let one = (product(&indices.shape()).number() == Some(1)).then(|| indices.known()?[0].whole()?.number()).flatten();
    if let Some(index) = one {
        return Ok(x.slice(axis, if index < 0 { x.size(axis) + index } else { index.into() }, 1, 1).reshape(shape));
    }
    if let Some(reshaped) = x.read_in_order(axis, &[indices]) {
        return Ok(reshaped);
    }
    let indices = indices.counted_in(x.size(axis));
    match (axis, x.rank()) {
        (0, 2) if x.is_float() => {
            Ok(x.shaped(indices.tensor().apply(Embedding).bind("table", x.tensor()).first(), shape))
        }
        _ => Ok(x.select(axis, indices)),
    }
}

/// The tensor, the axis and the indices of an operator that has an index for each element.
fn elements<'g>(n: &Node<'_, 'g>) -> Result<(Value<'g>, usize, Value<'g>)> {
    let x = n.input(0)?;
    let axis = n.axis(0, x.rank())?;
    Ok((x, axis, n.ranked(1, x.rank()..=x.rank())?.counted_in(x.size(axis))))
}

fn merge(n: &Node<'_, '_>) -> Result<Merge> {
    Ok(match n.word("reduction", &["none", "add", "mul", "max", "min"])? {
        "none" => Merge::Last,
        "add" => Merge::Sum,
        "mul" => Merge::Product,
        "max" => Merge::Max,
        _ => Merge::Min,
    })
}

fn scatter_elements<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, axis, indices) = elements(n)?;
    Ok(x.scatter(axis, indices, n.input(2)?, merge(n)?))
}

/// `x` with the axes that the `indices` choose along merged into the first, and the indices along that. Both have `batch` axes
/// in common. An index that is out of range along its own axis stays so.
fn flat_indices<'g>(x: Value<'g>, indices: Value<'g>, batch: usize) -> Result<(Value<'g>, Value<'g>)> {
    let (context, last) = (x.context, indices.rank() - 1);
    let depth = indices.fixed(last)?;
    ensure!(
        batch <= last && batch + depth <= x.rank(),
        Size,
        "{:?} has no {depth} axes to index after {batch}",
        x.tensor()
    );
    let points = context.integer(0).expand(indices.shape()[..last].to_vec());
    let flat = (0..batch + depth).fold(points, |flat, axis| {
        let size = context.integer(x.size(axis));
        let own = if axis < batch {
            points.positions(axis)
        } else {
            indices.at(last, (axis - batch) as i64).counted_in(x.size(axis))
        };
        let is_outside = flat.less(context.integer(0)) | own.less(context.integer(0)) | !own.less(size);
        is_outside.choose(context.integer(-1), flat * size + own)
    });
    Ok((x.merge(0..batch + depth), flat))
}

fn gather_nd<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, indices, batch) = (n.input(0)?, n.ranked(1, 1..)?, bounded("batch_dims", n.int("batch_dims", 0), 0)?);
    let last = indices.rank() - 1;
    if let (0, Producer::Joined(parts)) = (batch, indices.made())
        && parts.iter().all(|own| own.rank() == indices.rank() && own.size(last).number() == Some(1))
        && let Some(reshaped) = x.read_in_order(0, &Vec::from_iter(parts.iter().map(|own| own.without_axis(last))))
    {
        return Ok(reshaped);
    }
    let (rows, indices) = flat_indices(x, indices, batch)?;
    Ok(rows.select(0, indices))
}

fn scatter_nd<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, context, merge) = (n.input(0)?, n.context, merge(n)?);
    let (rows, indices) = flat_indices(x, n.ranked(1, 1..)?, 0)?;
    let (rows, indices) = (rows.merge(1..rows.rank()), indices.merge(0..indices.rank()));
    let values = n.input(2)?.reshape(vec![indices.size(0), rows.size(1)]);
    if merge != Merge::Last || indices.size(0).number() == Some(0) {
        return Ok(rows.scatter(0, indices.along(0, values), values, merge).reshape(x.shape()));
    }
    // Only the number of each row is scattered, and the rows are then looked up.
    let winners = context.integer(-1).expand(vec![rows.size(0)]).scatter(0, indices, indices.positions(0), merge);
    let stays = winners.less(context.integer(0));
    Ok(stays.with_axis(1).choose(rows, values.select(0, stays.choose(context.integer(0), winners))).reshape(x.shape()))
}

fn tensor_scatter<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (cache, context) = (n.ranked(0, 2..)?, n.context);
    let (axis, update) = (n.axis(-2, cache.rank())?, n.ranked(1, cache.rank()..=cache.rank())?);
    let places = n.optional(2)?.map_or(context.integer(0), |starts| starts.along(0, update)) + update.positions(axis);
    let is_circular = n.word("mode", &["linear", "circular"])? == "circular";
    let places = if is_circular { places.modulo(context.integer(cache.size(axis))) } else { places };
    Ok(cache.scatter(axis, places.expand(update.shape()), update, Merge::Last))
}

fn one_hot<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (indices, values) = (n.input(0)?.cast(Kind::INT64), n.ranked(2, 1..=1)?);
    let (axis, depth) =
        (n.axis(-1, indices.rank() + 1)?, n.input(1)?.scalar()?.cast(Kind::INT64).formulas()?.remove(0));
    let indices = indices.counted_in(depth.clone()).with_axis(axis);
    let all = indices.expand(indices.shape_with(axis..axis + 1, [depth]));
    Ok(all.equal(all.positions(axis)).choose(values.at(0, 1), values.at(0, 0)))
}

fn triangle<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, offset) = (n.ranked(0, 2..)?, n.optional(1)?.map_or(Ok(n.context.integer(0)), Value::scalar)?);
    let offset = crate::Tensor::assume(offset.integers().erase());
    Ok(x.like(x.tensor().triangle([x.rank() - 2, x.rank() - 1], offset, n.int("upper", 1) != 0)))
}

impl<'g> Value<'g> {
    /// Reverses the first `lengths` positions of each sequence along `time`.
    pub(super) fn reverse_within(self, lengths: Self, time: usize, batch: usize) -> Self {
        let (lengths, steps) = (lengths.along(batch, self), self.positions(time));
        self.gather(time, steps.less(lengths).choose(lengths - steps - self.context.integer(1), steps))
    }
}

fn reverse_sequence<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, axes) = (n.ranked(0, 2..)?, positions(&[n.int("time_axis", 0), n.int("batch_axis", 1)], 2)?);
    Ok(x.reverse_within(n.ranked(1, 1..=1)?, axes[0], axes[1]))
}

fn top_k<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    n.ignore(&["sorted"]);
    let x = n.input(0)?;
    let (axis, is_smallest) = (n.axis(-1, x.rank())?, n.int("largest", 1) == 0);
    let count = n
        .maybe_int("k")
        .map_or_else(|| n.input(1)?.scalar()?.formulas().map(|mut own| own.remove(0)), |count| Ok(count.into()))?;
    let order = x.tensor().order(axis, n.context.dim(&count), is_smallest);
    let order = n.context.value(order.erase(), x.shape_with(axis..axis + 1, [count]), Kind::INT64);
    Ok(vec![x.gather(axis, order), order])
}
