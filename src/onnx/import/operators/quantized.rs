//! Integers that stand for floats. Products of them are computed in `f32`, which is exact while a sum stays below 2^24.

use super::convolution::convolve;
use super::support::*;

pub(super) const RULES: Rules = &[
    ("QuantizeLinear", One(quantize)),
    ("DequantizeLinear", One(dequantize)),
    ("DynamicQuantizeLinear", Many(dynamic)),
    ("MatMulInteger", One(|n| Ok(integer_product(n, [0, 2], [1, 3])?.cast(Kind::INT32)))),
    ("ConvInteger", One(|n| Ok(integer_convolution(n, [0, 2], [1, 3], None)?.cast(Kind::INT32)))),
    ("QLinearMatMul", One(|n| requantized(n, integer_product(n, [0, 2], [3, 5])? * of_rows(n, 1)? * n.input(4)?))),
    ("QLinearConv", One(linear_convolution)),
];

fn floats(x: Value<'_>) -> Value<'_> {
    if x.is_float() { x } else { x.cast(Kind::FLOAT) }
}

fn saturated(x: Value<'_>, kind: Kind) -> Result<Value<'_>> {
    ensure!(kind.held.is_integer(), Unsupported, "slotgrad quantizes only to integers, not to {}", kind.code);
    let [low, high] = kind.range().map(|end| end as f32);
    Ok(x.map(|x| x.clamp(low, high)).cast(Kind::INT64).of_kind(kind))
}

fn quantized<'g>(x: Value<'g>, scale: Value<'g>, zero: Option<Value<'g>>, kind: Kind) -> Result<Value<'g>> {
    let steps = (floats(x) / scale).map(|own| own.round());
    saturated(zero.map_or(steps, |zero| steps + floats(zero)), kind)
}

/// The scale or the zero point in a slot, for each element of `x`.
fn for_each<'g>(n: &Node<'_, 'g>, slot: usize, x: Value<'g>) -> Result<Option<Value<'g>>> {
    let (axis, block) = (n.int("axis", 1), bounded("block_size", n.int("block_size", 0), 0)?);
    let Some(own) = n.optional(slot)? else { return Ok(None) };
    Ok(Some(match product(&own.shape()).number() {
        Some(1) => own.reshape(Vec::new()),
        _ if block == 0 => own.along(position(axis, x.rank())?, x),
        _ => {
            let axis = position(axis, x.rank().min(own.rank()))?;
            own.select(axis, n.context.range(&x.size(axis)) / n.context.integer(block as i64))
        }
    }))
}

fn scale<'g>(n: &Node<'_, 'g>, x: Value<'g>) -> Result<Value<'g>> {
    for_each(n, 1, x)?.map_or_else(|| n.input(1), Ok)
}

fn quantize<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    n.ignore(&["saturate", "precision"]);
    let (x, stated) = (n.input(0)?, n.kind("output_dtype")?);
    let zero = for_each(n, 2, x)?;
    quantized(x, scale(n, x)?, zero, zero.map(Value::kind).or(stated).unwrap_or(Kind::UINT8))
}

fn dequantize<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.input(0)?;
    let (steps, scale) = (floats(for_each(n, 2, x)?.map_or(x, |zero| x - zero)), scale(n, x)?);
    Ok((steps * scale).of_kind(n.kind("output_dtype")?.filter(|own| own.held.is_float()).unwrap_or(scale.kind())))
}

fn dynamic<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let x = n.input(0)?;
    let [low, high] = [Merge::Min, Merge::Max]
        .map(|end| x.merge(0..x.rank()).fold(&[0], end).without_axis(0).extreme(x.number(0.0), end));
    let scale = (high - low).map(|span| span.equal(0.0).select(1.0, span / 255.0));
    let zero = saturated((low / scale).map(|own| (-own).round()), Kind::UINT8)?;
    Ok(vec![quantized(x, scale, Some(zero), Kind::UINT8)?, scale, zero])
}

/// An input that has one number, or one for each row.
fn of_rows<'g>(n: &Node<'_, 'g>, slot: usize) -> Result<Value<'g>> {
    n.input(slot).map(|own| if own.rank() == 1 { own.with_axis(1) } else { own })
}

/// The product of two operands, each given by its slot and that of its zero point.
fn integer_product<'g>(n: &Node<'_, 'g>, [a, a_zero]: [usize; 2], [b, b_zero]: [usize; 2]) -> Result<Value<'g>> {
    let (a, b) = (floats(n.ranked(a, 2..)?), floats(n.ranked(b, 2..)?));
    let a = if n.optional(a_zero)?.is_some() { a - floats(of_rows(n, a_zero)?) } else { a };
    Ok(a.matmul(n.optional(b_zero)?.map_or(b, |zero| b - floats(zero))))
}

/// An input that has one number, or one for each position along `axis` of `x`.
fn along<'g>(own: Value<'g>, axis: usize, x: Value<'g>) -> Value<'g> {
    if own.rank() == 1 { floats(own).along(axis, x) } else { floats(own) }
}

fn integer_convolution<'g>(
    n: &Node<'_, 'g>,
    x: [usize; 2],
    weight: [usize; 2],
    bias: Option<Value<'g>>,
) -> Result<Value<'g>> {
    let centered = |[slot, zero]: [usize; 2]| {
        let own = floats(n.ranked(slot, 3..=5)?);
        Ok::<_, crate::Error>(n.optional(zero)?.map_or(own, |zero| own - along(zero, 0, own)))
    };
    convolve(n, centered(x)?, centered(weight)?, bias.map(floats))
}

fn linear_convolution<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let sums = integer_convolution(n, [0, 2], [3, 5], n.optional(8)?)?;
    requantized(n, sums * n.input(1)? * along(n.input(4)?, 1, sums))
}

fn requantized<'g>(n: &Node<'_, 'g>, y: Value<'g>) -> Result<Value<'g>> {
    let zero = n.input(7)?;
    quantized(y, n.input(6)?, Some(zero), zero.kind())
}
