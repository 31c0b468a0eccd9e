//! Tensors that are made from nothing, or from sizes.

use super::support::*;
use crate::Init;
use crate::onnx::import::number::Number;
use crate::ops::rounding::Rounding;

pub(super) const RULES: Rules = &[
    ("Constant", One(constant)),
    ("ConstantOfShape", One(constant_of_shape)),
    ("Shape", One(shape)),
    ("Size", One(|n| Ok(n.context.integer(product(&n.input(0)?.shape()))))),
    ("Range", One(range)),
    ("EyeLike", One(eye)),
    ("RandomNormal", One(|n| random(n, None, normal(n)))),
    ("RandomUniform", One(|n| random(n, None, uniform(n)))),
    ("RandomNormalLike", One(|n| random(n, Some(n.input(0)?), normal(n)))),
    ("RandomUniformLike", One(|n| random(n, Some(n.input(0)?), uniform(n)))),
];

fn constant<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let context = n.context;
    let plain = [
        n.maybe_float("value_float").map(|value| context.float(value)),
        n.maybe_int("value_int").map(|value| context.integer(value)),
        n.attribute("value_floats").map(|own| context.floats(&[own.floats.len()], &own.floats)),
        n.attribute("value_ints")
            .map(|own| context.integers(&Vec::from_iter(own.ints.iter().map(|&value| value.into())))),
    ];
    match (value(n)?, plain.into_iter().flatten().next()) {
        (Some(value), _) | (_, Some(value)) => Ok(value),
        _ => bail!(Unsupported, "it holds text or a sparse tensor, which slotgrad has not"),
    }
}

fn value<'g>(n: &Node<'_, 'g>) -> Result<Option<Value<'g>>> {
    n.attribute("value").and_then(|own| own.t.as_ref()).map(|tensor| n.scope.constant(tensor)).transpose()
}

fn constant_of_shape<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    Ok(value(n)?.map_or(Ok(n.context.float(0.0)), Value::scalar)?.expand(n.input(0)?.shape_in()?))
}

fn shape<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (shape, rank) = n.input(0).map(|x| (x.shape(), x.rank() as i64))?;
    let [start, end] =
        [n.int("start", 0), n.int("end", rank)].map(|at| if at < 0 { at + rank } else { at }.clamp(0, rank) as usize);
    Ok(n.context.integers(&shape[start..end.max(start)]))
}

fn range<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    n.ignore(&["stash_type"]);
    let [start, limit, step] = [n.input(0)?.scalar()?, n.input(1)?.scalar()?, n.input(2)?.scalar()?];
    let [first, last, by] =
        [start.must_be_known()?, limit.must_be_known()?, step.must_be_known()?].map(|own| own[0].clone());
    let length = match (last.sub(&first), &by) {
        (Some(Number::Whole(span)), Number::Whole(by)) => match by.number() {
            Some(0 | i64::MIN) => None,
            Some(by) => Some((span * by.signum()).over_up(by.abs())),
            None => by.is_never_negative().then(|| (span + by - 1).over(by)),
        },
        (span, _) => span
            .and_then(|span| span.div(&by)?.round(Rounding::Ceil)?.convert(crate::ElementType::I64)?.whole().cloned()),
    };
    let Some(length) = length else { bail!(Unsupported, "its step is 0, or its length is no formula of the sizes") };
    let positions = n.context.range(&length.at_least(0));
    let positions = if start.is_float() { positions.cast(Kind::FLOAT) } else { positions }.of_kind(start.kind());
    let steps = if by == Number::Whole(1.into()) { positions } else { positions * step };
    Ok(if first == Number::Whole(0.into()) { steps } else { steps + start })
}

fn eye<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.ranked(0, 2..=2)?;
    Ok((x.positions(1) - x.positions(0))
        .equal(n.context.integer(n.int("k", 0)))
        .cast(n.kind("dtype")?.unwrap_or(x.kind())))
}

fn normal(n: &Node<'_, '_>) -> Init {
    Init::normal(n.float("mean", 0.0), n.float("scale", 1.0))
}

fn uniform(n: &Node<'_, '_>) -> Init {
    Init::uniform(n.float("low", 0.0), n.float("high", 1.0))
}

fn random<'g>(n: &Node<'_, 'g>, like: Option<Value<'g>>, distribution: Init) -> Result<Value<'g>> {
    let stated = n.attribute("shape").map(|own| Vec::from_iter(own.ints.iter().map(|&size| size.into())));
    let shape = like.map(Value::shape).or(stated).unwrap_or_default();
    let kind = n.kind("dtype")?.or(like.map(Value::kind)).unwrap_or(Kind::FLOAT);
    // The attribute `seed` stays unread, which is an error: slotgrad draws from the seed of the session.
    Ok(n.context.value(
        n.context.builder.random(n.context.dims(&shape), distribution).erase(),
        shape,
        Kind::of_interface(kind.code)?,
    ))
}
