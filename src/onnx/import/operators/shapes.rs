//! Other shapes and orders of a tensor's elements.

use super::support::*;
use crate::task::tensor_type::{MAX_ELEMENTS, MAX_RANK};

pub(super) const RULES: Rules = &[
    ("Identity", Items(|n| Ok(n.inputs.iter().flatten().cloned().collect()))),
    ("Reshape", One(reshape)),
    ("Flatten", One(flatten)),
    ("Squeeze", One(squeeze)),
    ("Unsqueeze", One(unsqueeze)),
    ("Transpose", One(transpose)),
    ("Expand", One(|n| n.input(0).and_then(|x| Ok(x.expand(Context::common(&[x.shape(), n.input(1)?.shape_in()?])))))),
    ("Tile", One(tile)),
    ("Concat", One(|n| Ok(Value::concat(&n.all()?, n.axis(0, n.input(0)?.rank())?)))),
    ("Split", Many(split)),
    ("Slice", One(slice)),
    ("DepthToSpace", One(depth_to_space)),
    ("SpaceToDepth", One(space_to_depth)),
];

impl Value<'_> {
    /// The shape that this tensor holds.
    pub fn shape_in(self) -> Result<Shape> {
        let shape = self.formulas()?;
        ensure!(
            shape.len() <= MAX_RANK,
            Unsupported,
            "it would have {} axes, and the limit is {MAX_RANK}",
            shape.len()
        );
        Ok(shape)
    }

    /// Consecutive parts of these lengths, which must cover the axis.
    pub fn parts(self, axis: usize, lengths: &[Formula]) -> Result<Vec<Self>> {
        let mut start = Formula::from(0);
        let parts = Vec::from_iter(lengths.iter().map(|length| {
            let next = &start + length;
            self.slice(axis, std::mem::replace(&mut start, next), length, 1)
        }));
        let covers = self.context.is_zero_at_limits(&(start - self.size(axis)))?;
        ensure!(covers, Size, "its parts do not add up to axis {axis} of {:?}", self.tensor());
        Ok(parts)
    }
}

fn reshape<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, mut shape, keeps_zeros) = (n.input(0)?, n.input(1)?.shape_in()?, n.flag("allowzero"));
    for (axis, size) in shape.iter_mut().enumerate().filter(|(_, size)| !keeps_zeros && size.number() == Some(0)) {
        *size = x.size(position(axis as i64, x.rank())?);
    }
    if let Some(open) = shape.iter().position(|size| size.number() == Some(-1)) {
        shape[open] = 1.into();
        // Sizes that both shapes have cancel, whatever their formulas are.
        let (mut own, mut others) = (x.shape(), shape.clone());
        others.retain(|size| {
            own.iter().position(|own| own == size && size.number().is_none()).map(|at| own.remove(at)).is_none()
        });
        shape[open] = product(&own).over(product(&others));
    }
    Ok(x.reshape(shape))
}

fn flatten<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, axis) = (n.input(0)?, n.int("axis", 1));
    let axis = if axis == x.rank() as i64 { x.rank() } else { position(axis, x.rank())? };
    Ok(x.merge(axis..x.rank()).merge(0..axis))
}

/// Without `axes`, a variable axis stays, even when its size is 1.
fn squeeze<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.input(0)?;
    let axes = n.axes(1, x.rank())?.filter(|axes| !axes.is_empty());
    let goes = |axis: &usize| axes.as_ref().map_or(x.size(*axis).number() == Some(1), |axes| axes.contains(axis));
    Ok(x.reshape((0..x.rank()).filter(|axis| !goes(axis)).map(|axis| x.size(axis)).collect()))
}

fn unsqueeze<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, axes) = (n.input(0)?, n.list(1, "axes")?.unwrap_or_default());
    let rank = x.rank() + axes.len();
    ensure!(rank <= MAX_RANK, Unsupported, "it would have {rank} axes, and the limit is {MAX_RANK}");
    let (axes, mut own) = (positions(&axes, rank)?, x.shape().into_iter());
    Ok(x.reshape(
        (0..rank)
            .map(|axis| own.by_ref().take(usize::from(!axes.contains(&axis))).next().unwrap_or(1.into()))
            .collect(),
    ))
}

fn transpose<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.input(0)?;
    let order = n.attribute("perm").map_or(Ok((0..x.rank()).rev().collect()), |own| positions(&own.ints, x.rank()))?;
    ensure!(order.len() == x.rank(), Size, "its order {order:?} must list each of the {} axes", x.rank());
    Ok(x.permute(&order))
}

fn tile<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, times) = (n.input(0)?, n.input(1)?.formulas()?);
    ensure!(times.len() == x.rank(), Size, "it repeats {} axes, but there are {}", times.len(), x.rank());
    let repeated = times.into_iter().enumerate().filter(|(_, times)| times.number() != Some(1));
    Ok(repeated.fold(x, |x, (axis, times)| {
        x.shaped(
            x.tensor().repeated(axis, n.context.dim(&times), true),
            x.shape_with(axis..axis + 1, [x.size(axis) * times]),
        )
    }))
}

fn split<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    n.ignore(&["num_outputs"]);
    let (x, count) = (n.input(0)?, n.output_count().max(1) as i64);
    let (axis, stated) =
        (n.axis(0, x.rank())?, n.attribute("split").map(|own| own.ints.iter().map(|&size| size.into()).collect()));
    let lengths = n.optional(1)?.map(Value::formulas).transpose()?.or(stated).unwrap_or_else(|| {
        let each = x.size(axis).over_up(count);
        (1..count).map(|_| each.clone()).chain([x.size(axis) - &each * (count - 1)]).collect()
    });
    x.parts(axis, &lengths)
}

fn slice<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let ends = |slot, name| match n.attribute(name) {
        Some(own) => Ok(own.ints.iter().map(|&at| at.into()).collect()),
        None => n.input(slot)?.formulas(),
    };
    let (x, starts, ends): (_, Shape, Shape) = (n.input(0)?, ends(1, "starts")?, ends(2, "ends")?);
    let axes = n.axes(3, x.rank())?.map_or_else(|| positions(&Vec::from_iter(0..starts.len() as i64), x.rank()), Ok)?;
    let steps = n.list(4, "steps")?.unwrap_or(vec![1; starts.len()]);
    ensure!([ends.len(), axes.len(), steps.len()] == [starts.len(); 3], Format, "its lists differ in length");
    ensure!(!steps.contains(&0), Size, "one of its steps is 0");
    let far = MAX_ELEMENTS as i64;
    Ok(axes.into_iter().enumerate().fold(x, |x, (at, axis)| {
        let (size, step) = (x.size(axis), steps[at].clamp(-far, far));
        // A position counts from the end if it is negative, and lies between `low` and `size + high`.
        let place = |position: &Formula, low: i64, high: i64| match position.number() {
            Some(number) if number >= far => &size + high,
            Some(number) if number <= -far => low.into(),
            Some(0) if step > 0 => 0.into(),
            _ => (position + &size * (-position.clone()).at_least(0).at_most(1)).at_most(&size + high).at_least(low),
        };
        if step < 0 {
            let (start, end) = (place(&starts[at], 0, -1), place(&ends[at], -1, -1));
            return x.slice(axis, &start, (&start - end).over_up(-step).at_least(0).at_most(&size), step);
        }
        let (start, end) = (place(&starts[at], 0, 0), place(&ends[at], 0, 0));
        // A fixed start makes a view. An axis that varies has at least one position, unless it is a cache that is still empty.
        let start = if starts[at].number() == Some(1) && size.number().is_none() { 1.into() } else { start };
        let length =
            if start.number() == Some(0) && step == 1 { end } else { (end - &start).over_up(step).at_least(0) };
        x.slice(axis, start, length, step)
    }))
}

/// The side of a block, and whether its positions are the outer part of the channels.
fn blocks(n: &Node<'_, '_>) -> Result<(usize, bool)> {
    Ok((n.count("blocksize", None)?, n.word("mode", &["DCR", "CRD"])? == "DCR"))
}

fn depth_to_space<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, (side, is_outer)) = (n.ranked(0, 4..=4)?, blocks(n)?);
    let (channels, block) = (x.size(1).over((side * side) as i64), Formula::from(side as i64));
    let blocks = match is_outer {
        true => x.reshape(x.shape_with(1..2, [block.clone(), block, channels])).permute(&[0, 3, 4, 1, 5, 2]),
        false => x.reshape(x.shape_with(1..2, [channels, block.clone(), block])).permute(&[0, 1, 4, 2, 5, 3]),
    };
    Ok(blocks.merge(4..6).merge(2..4))
}

fn space_to_depth<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, (side, is_outer)) = (n.ranked(0, 4..=4)?, blocks(n)?);
    let sides = [2, 3].into_iter().flat_map(|axis| [x.size(axis).over(side as i64), (side as i64).into()]);
    Ok(x.reshape(x.shape_with(2..4, sides))
        .permute(if is_outer { &[0, 3, 5, 1, 2, 4] } else { &[0, 1, 3, 5, 2, 4] })
        .merge(1..4))
}
