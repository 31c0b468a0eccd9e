//! Functions of each element.

use super::support::*;
use crate::ops::compare::{Greater, GreaterOrEqual, LessOrEqual};
use crate::ops::exact::Exact;
use crate::ops::positional::{Floats, Integers};

pub(super) const RULES: Rules = &[
    ("Add", One(|n| Ok((n.input(0)? + n.input(1)?).wrapped()))),
    ("Sub", One(|n| Ok((n.input(0)? - n.input(1)?).wrapped()))),
    ("Mul", One(|n| Ok((n.input(0)? * n.input(1)?).wrapped()))),
    ("Div", One(|n| Ok((n.input(0)? / n.input(1)?).wrapped()))),
    ("Mod", One(modulo)),
    ("Pow", One(power)),
    ("Sum", One(|n| fold(n, |a, b| a + b))),
    ("Mean", One(|n| Ok(fold(n, |a, b| a + b)?.map(|sum| sum / n.inputs.len())))),
    ("Max", One(|n| fold(n, |a, b| a.extreme(b, Merge::Max)))),
    ("Min", One(|n| fold(n, |a, b| a.extreme(b, Merge::Min)))),
    ("Clip", One(clip)),
    ("Neg", One(|n| numbers(n, |x| -x, |x| -x))),
    ("Abs", One(|n| numbers(n, |x| x.abs(), |x| x.abs()))),
    ("Sign", One(|n| numbers(n, |x| x.sign(), |x| x.sign()))),
    ("Relu", One(|n| numbers(n, |x| x.relu(), |x| x.maximum(0)))),
    ("Sqrt", One(|n| Ok(n.input(0)?.power(0.5)))),
    ("Reciprocal", One(|n| Ok(n.input(0)?.power(-1.0)))),
    ("Erf", One(|n| Ok(map(n, |x| x.erf())?.made_as(Producer::Erf(n.input(0)?))))),
    ("Tanh", One(|n| Ok(map(n, |x| x.tanh())?.made_as(Producer::Tanh(n.input(0)?))))),
    ("Sigmoid", One(|n| Ok(map(n, |x| x.sigmoid())?.made_as(Producer::Sigmoid(n.input(0)?))))),
    ("Exp", One(|n| Ok(map(n, |x| x.exp())?.made_as(Producer::Exp(n.input(0)?))))),
    ("Expm1", One(|n| map(n, |x| x.expm1()))),
    ("Log", One(|n| Ok(map(n, |x| x.log())?.made_as(Producer::Log(n.input(0)?))))),
    ("Log1p", One(|n| map(n, |x| x.log1p()))),
    ("Sin", One(|n| map(n, |x| x.sin()))),
    ("Cos", One(|n| map(n, |x| x.cos()))),
    ("Tan", One(|n| map(n, |x| x.tan()))),
    ("Asin", One(|n| map(n, |x| x.asin()))),
    ("Acos", One(|n| map(n, |x| x.acos()))),
    ("Atan", One(|n| map(n, |x| x.atan()))),
    ("Sinh", One(|n| map(n, |x| x.sinh()))),
    ("Cosh", One(|n| map(n, |x| x.cosh()))),
    ("Asinh", One(|n| map(n, |x| x.asinh()))),
    ("Acosh", One(|n| map(n, |x| x.acosh()))),
    ("Atanh", One(|n| map(n, |x| x.atanh()))),
    ("Floor", One(|n| map(n, |x| x.floor()))),
    ("Ceil", One(|n| map(n, |x| x.ceil()))),
    ("Round", One(|n| map(n, |x| x.round()))),
    ("Elu", One(|n| map(n, |x| x.elu(n.float("alpha", 1.0))))),
    ("Celu", One(|n| map(n, |x| x.celu(n.float("alpha", 1.0))))),
    ("Selu", One(|n| map(n, |x| x.elu(n.float("alpha", 1.673_263_2)) * n.float("gamma", 1.050_701)))),
    ("LeakyRelu", One(|n| map(n, |x| x.leaky_relu(n.float("alpha", 0.01))))),
    ("ThresholdedRelu", One(|n| map(n, |x| x.threshold(n.float("alpha", 1.0), 0.0)))),
    ("HardSigmoid", One(|n| map(n, |x| (x * n.float("alpha", 0.2) + n.float("beta", 0.5)).clamp(0.0, 1.0)))),
    ("HardSwish", One(|n| map(n, |x| x.hard_swish()))),
    ("Softplus", One(|n| map(n, |x| x.greater(20.0).select(x, x.minimum(20.0).exp().log1p())))),
    ("Softsign", One(|n| map(n, |x| x.softsign()))),
    ("Mish", One(|n| map(n, |x| x.mish()))),
    (
        "Shrink",
        One(|n| map(n, |x| x.abs().greater(n.float("lambd", 0.5)).select(x - x.sign() * n.float("bias", 0.0), 0.0))),
    ),
    ("Gelu", One(gelu)),
    ("GeGLU", One(|n| Ok(gelu(n)? * n.input(1)?))),
    ("Swish", One(swish)),
    ("SwiGLU", One(|n| Ok(swish(n)? * n.input(1)?))),
    ("PRelu", One(|n| n.input(0).and_then(|x| Ok(x.less(x.number(0.0)).choose(x * n.input(1)?, x))))),
    ("IsNaN", One(|n| n.input(0).map(|x| x.like(x.floats().is_nan()).made_as(Producer::IsNan(x))))),
    ("IsInf", One(is_infinite)),
    ("Equal", One(|n| Ok(n.input(0)?.equal(n.input(1)?)))),
    ("Less", One(|n| Ok(n.input(0)?.less(n.input(1)?)))),
    ("Greater", One(|n| Ok(n.input(0)?.with(Greater, n.input(1)?)))),
    ("LessOrEqual", One(|n| Ok(n.input(0)?.with(LessOrEqual, n.input(1)?)))),
    ("GreaterOrEqual", One(|n| Ok(n.input(0)?.with(GreaterOrEqual, n.input(1)?)))),
    ("Not", One(|n| Ok(!n.input(0)?))),
    ("And", One(|n| Ok(n.input(0)? & n.input(1)?))),
    ("Or", One(|n| Ok(n.input(0)? | n.input(1)?))),
    ("Xor", One(|n| Ok(!n.input(0)?.equal(n.input(1)?)))),
    ("Where", One(|n| Ok(n.input(0)?.choose(n.input(1)?, n.input(2)?)))),
    ("BitwiseAnd", One(|n| Ok(n.input(0)?.with(Exact::And, n.input(1)?)))),
    ("BitwiseOr", One(|n| Ok(n.input(0)?.with(Exact::Or, n.input(1)?)))),
    ("BitwiseXor", One(|n| Ok(n.input(0)?.with(Exact::Xor, n.input(1)?)))),
    ("BitwiseNot", One(|n| n.input(0).map(|x| x.with(Exact::Xor, x.number(-1.0)).wrapped()))),
    ("BitShift", One(shift)),
    ("Cast", One(|n| cast(n, n.kind("to")?))),
    ("CastLike", One(|n| cast(n, Some(n.input(1)?.kind())))),
    ("Dropout", Many(dropout)),
];

/// A function of floats. Integers come back as such.
fn map<'g>(n: &Node<'_, 'g>, function: impl FnOnce(Floats<'g>) -> Floats<'g>) -> Result<Value<'g>> {
    n.input(0).map(|x| x.map(function).cast(x.kind()))
}

fn numbers<'g>(
    n: &Node<'_, 'g>,
    of_floats: impl FnOnce(Floats<'g>) -> Floats<'g>,
    of_integers: impl FnOnce(Integers<'g>) -> Integers<'g>,
) -> Result<Value<'g>> {
    n.input(0).map(|x| if x.is_float() { x.map(of_floats) } else { x.like(of_integers(x.integers())).wrapped() })
}

fn fold<'g>(n: &Node<'_, 'g>, pair: impl Fn(Value<'g>, Value<'g>) -> Value<'g>) -> Result<Value<'g>> {
    Ok(n.all()?.into_iter().reduce(pair).expect("there is an input"))
}

fn modulo<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (a, b) = (n.input(0)?, n.input(1)?);
    Ok(if n.flag("fmod") { a.zip(b, AnyTensor::truncated_remainder) } else { a.modulo(b) })
}

fn power<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (base, exponent) = (n.input(0)?, n.input(1)?);
    if base.is_float() || exponent.is_float() {
        let power = if base.is_float() { base } else { base.cast(Kind::FLOAT) }.pow(exponent.cast(Kind::FLOAT));
        // A power that is a whole number must not be rounded down to the one before it.
        let nearest = |own: Floats<'g>| (own - own.round()).abs().less(own.abs() * 1e-6).select(own.round(), own);
        return Ok(if base.is_float() { power } else { power.map(nearest).cast(base.kind()) });
    }
    // By squaring, for the bits of any exponent that does not overflow.
    let (one, bit) = (base.number(1.0), |place: u32| {
        !exponent.with(Exact::And, n.context.integer(1 << place)).equal(exponent.number(0.0))
    });
    let (power, _) =
        (0..6).fold((one, base), |(power, square), place| (bit(place).choose(power * square, power), square * square));
    let is_fraction = exponent.less(exponent.number(0.0)) & !(base * base).equal(one);
    Ok(is_fraction.choose(base.number(0.0), power).wrapped())
}

fn clip<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.input(0)?;
    let bound = |slot, name| {
        Ok::<_, crate::Error>(
            n.maybe_float(name).map(|own| x.number(own)).or(n.optional(slot)?.map(Value::scalar).transpose()?),
        )
    };
    let (low, high) = (bound(1, "min")?, bound(2, "max")?);
    let known = |bound: Option<Value<'g>>, default| bound.map_or(Some(default), Value::known_float);
    match known(low, f32::NEG_INFINITY).zip(known(high, f32::INFINITY)) {
        Some((low, high)) if x.is_float() && low <= high => Ok(x.map(|x| x.clamp(low, high))),
        _ => {
            let raised = low.map_or(x, |low| x.extreme(low, Merge::Max));
            Ok(high.map_or(raised, |high| raised.extreme(high, Merge::Min)))
        }
    }
}

fn gelu<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let is_exact = n.word("approximate", &["none", "tanh"])? == "none";
    map(n, |x| if is_exact { x.gelu() } else { x.gelu_tanh() })
}

fn swish<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let alpha = n.float("alpha", 1.0);
    map(n, |x| if alpha == 1.0 { x.silu() } else { x * (x * alpha).sigmoid() })
}

fn is_infinite<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.input(0)?;
    // Nothing equals NaN.
    let end = |name, end| x.equal(x.number(if n.int(name, 1) != 0 { end } else { f32::NAN }));
    Ok(end("detect_positive", f32::INFINITY) | end("detect_negative", f32::NEG_INFINITY))
}

/// A shift by less than 0, or by all the bits or more, leaves only the sign that a shift to the right brings in.
fn shift<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, distance, context) = (n.input(0)?, n.input(1)?, n.context);
    let is_within = !distance.less(context.integer(0)) & distance.less(context.integer(x.kind().bits() as i64));
    let powers = context.integers(&Vec::from_iter((0..64).map(|place| Formula::from(1i64 << place))));
    let power = |last: i64| {
        powers.select(0, is_within.choose(distance, context.integer(0)).extreme(context.integer(last), Merge::Min))
    };
    if n.word("direction", &["LEFT", "RIGHT"])? == "LEFT" {
        return Ok(is_within.choose(x * power(63), x.number(0.0)).wrapped());
    }
    let sign = x.less(x.number(0.0)).choose(x.number(-1.0), x.number(0.0));
    Ok((is_within & distance.less(context.integer(63))).choose(x.zip(power(62), AnyTensor::floored_quotient), sign))
}

fn cast<'g>(n: &Node<'_, 'g>, kind: Option<Kind>) -> Result<Value<'g>> {
    // These concern only floats of 8 bits.
    n.ignore(&["saturate", "round_mode"]);
    let Some(kind) = kind else { bail!(Format, "it lacks its `to`") };
    Ok(n.input(0)?.cast(kind))
}

/// A dropout that the file has in training mode drops in training sessions, and not in prediction.
fn dropout<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    n.ignore(&["ratio", "is_test"]);
    let (x, seed) = (n.input(0)?, n.attribute("seed"));
    let is_training = n.optional(2)?.map(Value::known_integers).transpose()?.is_some_and(|mode| mode != [0]);
    let ratio = if is_training {
        n.optional(1)?.map_or(Ok(0.5), |own| own.scalar()?.known_floats().map(|own| own[0]))?
    } else {
        0.0
    };
    if ratio == 0.0 {
        return Ok(vec![x, x.like(x.floats().filled(true))]);
    }
    ensure!(seed.is_none(), Unsupported, "it has a `seed`, but slotgrad draws from the seed of the session");
    let factors = x.like(x.floats().filled(1.0).dropout(ratio));
    Ok(vec![
        x.zip(factors, |x, factors| (x.floats() * factors.floats()).erase()),
        x.like(factors.floats().not_equal(0.0)),
    ])
}
