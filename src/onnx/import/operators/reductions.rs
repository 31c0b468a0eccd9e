//! Reductions, running sums, softmax and losses.

use super::support::*;
use crate::ops::Reduction;
use crate::ops::cross_entropy::likelihood::Likelihood;
use crate::ops::extreme::{ArgMax, ArgMin};
use crate::ops::positional::Floats;

pub(super) const RULES: Rules = &[
    ("ReduceSum", One(|n| reduce(n, |x, axes| x.fold(axes, Merge::Sum).wrapped()))),
    ("ReduceProd", One(|n| reduce(n, |x, axes| x.fold(axes, Merge::Product).wrapped()))),
    ("ReduceSumSquare", One(|n| reduce(n, |x, axes| (x * x).fold(axes, Merge::Sum).wrapped()))),
    ("ReduceMax", One(|n| reduce(n, |x, axes| extreme(x, axes, Merge::Max)))),
    ("ReduceMin", One(|n| reduce(n, |x, axes| extreme(x, axes, Merge::Min)))),
    ("ReduceMean", One(|n| reduce(n, mean))),
    ("ReduceL1", One(|n| reduce(n, |x, axes| magnitude(x).fold(axes, Merge::Sum).wrapped()))),
    ("ReduceL2", One(|n| reduce(n, |x, axes| in_floats(x, axes, |x| x.norm_over(axes, 2.0))))),
    ("ReduceLogSum", One(|n| reduce(n, |x, axes| in_floats(x, axes, |x| x.sum_over(axes).log())))),
    ("ReduceLogSumExp", One(|n| reduce(n, log_sum_exp))),
    ("ArgMax", One(|n| position_of(n, Merge::Max))),
    ("ArgMin", One(|n| position_of(n, Merge::Min))),
    ("CumSum", One(|n| running(n, Merge::Sum))),
    ("CumProd", One(|n| running(n, Merge::Product))),
    ("Softmax", One(|n| along_rows(n, Value::softmax))),
    ("LogSoftmax", One(|n| along_rows(n, Value::log_softmax))),
    (
        "Hardmax",
        One(|n| along_rows(n, |x, axis| x.positions(axis).equal(first_extreme(x, axis, Merge::Max)).cast(x.kind()))),
    ),
    ("NegativeLogLikelihoodLoss", One(|n| loss(n, n.ranked(0, 2..)?))),
    (
        "SoftmaxCrossEntropyLoss",
        Many(|n| n.ranked(0, 2..).map(|x| x.log_softmax(1)).and_then(|logs| Ok(vec![loss(n, logs)?, logs]))),
    ),
];

fn kept_or_not<'g>(n: &Node<'_, 'g>, reduced: Value<'g>, axes: &[usize]) -> Value<'g> {
    let left = (0..reduced.rank()).filter(|axis| n.int("keepdims", 1) != 0 || !axes.contains(axis));
    n.ignore(&["keepdims"]);
    reduced.reshape(left.map(|axis| reduced.size(axis)).collect())
}

/// `function` keeps the axes.
fn reduce<'g>(n: &Node<'_, 'g>, function: impl FnOnce(Value<'g>, &[usize]) -> Value<'g>) -> Result<Value<'g>> {
    let (x, spares_all) = (n.input(0)?, n.flag("noop_with_empty_axes"));
    let mut axes = n
        .axes(1, x.rank())?
        .filter(|axes| !axes.is_empty())
        .unwrap_or((0..if spares_all { 0 } else { x.rank() }).collect());
    axes.sort_unstable();
    Ok(kept_or_not(n, function(x, &axes), &axes))
}

fn in_floats<'g>(x: Value<'g>, axes: &[usize], function: impl FnOnce(Floats<'g>) -> Floats<'g>) -> Value<'g> {
    x.reduced(axes, function(x.floats())).cast(x.kind())
}

fn magnitude(x: Value<'_>) -> Value<'_> {
    if x.is_float() { x.map(|x| x.abs()) } else { x.like(x.integers().abs()) }
}

fn mean<'g>(x: Value<'g>, axes: &[usize]) -> Value<'g> {
    let count = product(&Vec::from_iter(axes.iter().map(|&axis| x.size(axis))));
    if x.is_float() { x.mean(axes) } else { x.fold(axes, Merge::Sum) / x.context.integer(count) }
}

/// The result of a reduction over no elements, if there are none.
fn of_nothing<'g>(x: Value<'g>, axes: &[usize], result: Value<'g>) -> Option<Value<'g>> {
    let shape = (0..x.rank()).map(|axis| if axes.contains(&axis) { 1.into() } else { x.size(axis) });
    axes.iter().any(|&axis| x.size(axis).number() == Some(0)).then(|| result.expand(shape.collect()))
}

fn extreme<'g>(x: Value<'g>, axes: &[usize], which: Merge) -> Value<'g> {
    let is_max = which == Merge::Max;
    let neutral = match x.kind() {
        Kind::BOOL => x.number(if is_max { 0.0 } else { 1.0 }),
        _ if x.is_float() => x.number(if is_max { f32::NEG_INFINITY } else { f32::INFINITY }),
        kind => x.context.integer(kind.range()[usize::from(!is_max)]).of_kind(kind),
    };
    let numbers = if x.is_mask() { x.cast(Kind::FLOAT) } else { x };
    of_nothing(x, axes, neutral).unwrap_or_else(|| numbers.fold(axes, which).cast(x.kind()))
}

fn log_sum_exp<'g>(x: Value<'g>, axes: &[usize]) -> Value<'g> {
    of_nothing(x, axes, x.number(f32::NEG_INFINITY)).unwrap_or_else(|| in_floats(x, axes, |x| x.log_sum_exp_over(axes)))
}

/// The position of the first largest or smallest element, with the axis kept.
pub(super) fn first_extreme(x: Value<'_>, axis: usize, which: Merge) -> Value<'_> {
    let ranked = x.tensor().ranked_for(axis, which);
    let call = if which == Merge::Max { ranked.apply(ArgMax::new(axis)) } else { ranked.apply(ArgMin::new(axis)) };
    x.reduced(&[axis], call.first()).of_kind(Kind::INT64)
}

pub(super) fn reversed(x: Value<'_>, axis: usize) -> Value<'_> {
    x.like(x.tensor().apply(crate::ops::pad::Reverse::new(vec![axis])).first())
}

fn position_of<'g>(n: &Node<'_, 'g>, which: Merge) -> Result<Value<'g>> {
    let x = n.input(0)?;
    let axis = n.axis(0, x.rank())?;
    let found = match n.flag("select_last_index") {
        true => n.context.integer(x.size(axis) - 1) - first_extreme(reversed(x, axis), axis, which),
        false => first_extreme(x, axis, which),
    };
    Ok(kept_or_not(n, found, &[axis]))
}

fn running<'g>(n: &Node<'_, 'g>, merge: Merge) -> Result<Value<'g>> {
    let (x, is_reversed) = (n.input(0)?, n.flag("reverse"));
    let axis = position(n.input(1)?.scalar()?.known_integers()?[0], x.rank())?;
    let turned = |x| if is_reversed { reversed(x, axis) } else { x };
    let start = x.number(if merge == Merge::Sum { 0.0 } else { 1.0 }).expand(x.shape_with(axis..axis + 1, [1.into()]));
    let terms = if n.flag("exclusive") {
        Value::concat(&[start, turned(x)], axis).slice(axis, 0, x.size(axis), 1)
    } else {
        turned(x)
    };
    Ok(turned(x.like(terms.tensor().accumulated(axis, merge)).wrapped()))
}

/// Before opset 13, these operators work over all axes from `axis` on.
fn along_rows<'g>(n: &Node<'_, 'g>, function: impl FnOnce(Value<'g>, usize) -> Value<'g>) -> Result<Value<'g>> {
    let x = n.input(0)?;
    let axis = n.axis(if n.opset < 13 { 1 } else { -1 }, x.rank())?;
    Ok(if n.opset < 13 { function(x.merge(axis..x.rank()), axis).reshape(x.shape()) } else { function(x, axis) })
}

fn loss<'g>(n: &Node<'_, 'g>, logs: Value<'g>) -> Result<Value<'g>> {
    let (labels, weights) = (n.input(1)?, n.optional(2)?.map(Value::floats));
    let likelihood =
        Likelihood::new((logs.floats(), 1), labels.integers(), n.maybe_int("ignore_index"), weights, |own| own);
    Ok(match n.word("reduction", &["mean", "sum", "none"])? {
        "none" => logs.shaped(likelihood.loss(Reduction::None), labels.shape()),
        "sum" => logs.shaped(likelihood.loss(Reduction::Sum), Vec::new()),
        // Unlike ours, this mean is NaN if no sample counts.
        _ => logs.shaped(likelihood.weights.sum_all(), Vec::new()).map(|total| likelihood.loss(Reduction::Sum) / total),
    })
}
