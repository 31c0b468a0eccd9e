//! Norms.

use super::padding::PadValue;
use super::support::*;
use crate::onnx::import::patterns::Norm;
use crate::ops::{BatchNorm, GroupNorm};
use crate::task::Mode;

pub(super) const RULES: Rules = &[
    ("LayerNormalization", Many(|n| layer_norm(n, true))),
    ("RMSNormalization", Many(|n| layer_norm(n, false))),
    ("BatchNormalization", Many(batch_norm)),
    ("InstanceNormalization", One(|n| n.ranked(0, 2..).and_then(|x| group_norm(n, x, n.ranked(1, 1..=1)?.fixed(0)?)))),
    ("GroupNormalization", One(|n| group_norm(n, n.ranked(0, 2..)?, n.count("num_groups", None)?))),
    ("MeanVarianceNormalization", One(standardize)),
    ("LpNormalization", One(normalize)),
    ("LRN", One(local_response)),
];

fn eps(n: &Node<'_, '_>) -> f32 {
    // Statistics are always computed in f32.
    n.ignore(&["stash_type"]);
    n.float("epsilon", 1e-5)
}

fn layer_norm<'g>(n: &Node<'_, 'g>, is_centered: bool) -> Result<Vec<Value<'g>>> {
    let (x, weight, bias) = (n.input(0)?, n.input(1)?, n.optional(2)?);
    let (axis, eps) = (n.axis(-1, x.rank())?, eps(n));
    let features = x.shape()[axis..].to_vec();
    let flat = |own: Value<'g>| own.expand(features.clone()).merge(0..features.len());
    let norm = Norm { x: x.merge(axis..x.rank()), eps, is_centered, weight: None };
    let y = match bias.iter().chain([&weight]).all(|own| own.rank() <= features.len()) {
        true => Norm { weight: Some(flat(weight)), ..norm }.apply(bias.map(flat)).reshape(x.shape()),
        false => bias.into_iter().fold(norm.apply(None).reshape(x.shape()) * weight, |y, bias| y + bias),
    };
    if !n.wants(1) && !n.wants(2) {
        return Ok(vec![y.of_kind(weight.kind())]);
    }
    let (mean, variance) = moments(x, &Vec::from_iter(axis..x.rank()));
    Ok(vec![y, mean.of_kind(Kind::FLOAT), variance.map(|own| (own + eps).rsqrt()).of_kind(Kind::FLOAT)])
}

/// The mean and the variance, with the axes kept.
fn moments<'g>(x: Value<'g>, axes: &[usize]) -> (Value<'g>, Value<'g>) {
    (x.mean(axes), x.reduced(axes, x.floats().variance_over(axes, 0)))
}

/// Unless the file has it in training mode, it keeps to its running statistics in training too, as the file says.
fn batch_norm<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    n.ignore(&["is_test"]);
    let (x, eps, momentum) = (n.ranked(0, 2..)?, eps(n), n.float("momentum", 0.9));
    ensure!(n.int("spatial", 1) == 1, Unsupported, "it has statistics for each element, and not for each channel");
    let [weight, bias, mean, variance] = [n.input(1)?, n.input(2)?, n.input(3)?, n.input(4)?];
    let normalized = |mean: Value<'g>, variance: Value<'g>| {
        (x - mean.along(1, x)) * (variance.map(|own| (own + eps).rsqrt()) * weight).along(1, x) + bias.along(1, x)
    };
    if n.flag("training_mode") {
        let (own, spread) = moments(x, &Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1)));
        let [own, spread] = [own, spread].map(|each| each.merge(0..each.rank()));
        let blend = |old: Value<'g>, new: Value<'g>| old.scaled(momentum) + new.scaled(1.0 - momentum);
        return Ok(vec![normalized(own, spread), blend(mean, own), blend(variance, spread)]);
    }
    let (Producer::Statistic(means), Producer::Statistic(variances)) = (mean.made(), variance.made()) else {
        return Ok(vec![normalized(mean, variance)]);
    };
    n.context.require(&x.size(1), &mean.size(0));
    let call = x.tensor().apply(BatchNorm { eps, mode: Some(Mode::Evaluation), ..BatchNorm::default() });
    let call = call.bind("weight", weight.tensor()).bind("bias", bias.tensor());
    Ok(vec![x.like(call.bind("running_mean", means).bind("running_variance", variances).first())])
}

fn group_norm<'g>(n: &Node<'_, 'g>, x: Value<'g>, groups: usize) -> Result<Value<'g>> {
    // Before opset 21, a group norm has a weight and a bias for each group.
    let of_channels = |slot| {
        let own = n.ranked(slot, 1..=1)?;
        let is_grouped = own.size(0).number() == Some(groups as i64) && groups > 0;
        Ok::<_, crate::Error>(if is_grouped {
            own.spread(vec![0], vec![own.size(0), x.size(1).over(groups as i64)]).merge(0..2)
        } else {
            own
        })
    };
    let call = x.tensor().apply(GroupNorm { axis: 1, groups, eps: eps(n) });
    Ok(x.like(call.bind("weight", of_channels(1)?.tensor()).bind("bias", of_channels(2)?.tensor()).first()))
}

fn standardize<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.input(0)?;
    let (mean, variance) = moments(x, &positions(&n.list(1, "axes")?.unwrap_or(vec![0, 2, 3]), x.rank())?);
    Ok((x - mean) / variance.power(0.5).shifted(n.float("epsilon", 1e-9)))
}

fn normalize<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.input(0)?;
    let axes = [n.axis(-1, x.rank())?];
    Ok(x / x
        .reduced(&axes, x.floats().norm_over(&axes, n.int("p", 2) as f32))
        .map(|own| own.equal(0.0).select(1.0, own)))
}

fn local_response<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, size) = (n.ranked(0, 2..)?, n.count("size", None)?);
    let squares = x.power(2.0).pad(
        1,
        [(size - 1) / 2, size / 2].map(|own| (own as i64).into()),
        PadValue::Constant(x.number(0.0)),
    );
    let means = x.like(squares.tensor().windows(1, n.context.dim(&x.size(1)), [size, 1, 1]).floats().mean_over(&[2]));
    Ok(x * means.scaled(n.float("alpha", 1e-4)).shifted(n.float("bias", 1.0)).power(-n.float("beta", 0.75)))
}
