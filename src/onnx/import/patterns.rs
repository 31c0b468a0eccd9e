//! Recognises what exporters make of norms, activations, biases, softmax and attention, and gives our own operator for it.
//!
//! A pattern is tried at its last operation. The pieces that it replaces stay in the graph until the end, so other readers of
//! them are not affected.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::context::Context;
use super::value::{Value, product};
use crate::AnyTensor;
use crate::ops::attention::Attention;
use crate::ops::formula::Formula;
use crate::ops::{LayerNorm, RmsNorm};

/// How a value was made. Operands are as they were before broadcasting.
#[derive(Clone)]
pub(super) enum Producer<'g> {
    Otherwise,
    /// It is read from this state.
    Statistic(AnyTensor<'g>),
    /// The integers from 0 on.
    Range,
    Reshaped(Value<'g>),
    /// It repeats a value, whose axes stand at these places.
    Spread(Value<'g>, Vec<usize>),
    /// It joins these along the last axis.
    Joined(Vec<Value<'g>>),
    Permuted(Value<'g>, Vec<usize>),
    Scaled(Value<'g>, f32),
    Shifted(Value<'g>, f32),
    Power(Value<'g>, f32),
    Sum(Value<'g>, Value<'g>),
    Difference(Value<'g>, Value<'g>),
    Product(Value<'g>, Value<'g>),
    Choice(Value<'g>, Value<'g>, Value<'g>),
    Exp(Value<'g>),
    Log(Value<'g>),
    Erf(Value<'g>),
    Tanh(Value<'g>),
    Sigmoid(Value<'g>),
    IsNan(Value<'g>),
    /// The sum over one axis, which it keeps.
    SumOver(Value<'g>, usize),
    /// The mean over the last axis, which it keeps.
    MeanOfLast(Value<'g>),
    /// Over the last axis.
    Softmax(Value<'g>),
    /// A product of matrices, whose operands have its batch.
    Matrices(Value<'g>, Value<'g>),
    /// A linear layer without a bias, and its weight.
    Linear(Value<'g>, Value<'g>),
    /// A norm without a bias.
    Norm(Norm<'g>),
}

/// A layer norm or an RMS norm over the last axis.
#[derive(Clone, Copy)]
pub(super) struct Norm<'g> {
    pub x: Value<'g>,
    pub eps: f32,
    pub is_centered: bool,
    pub weight: Option<Value<'g>>,
}

impl<'g> Norm<'g> {
    pub fn apply(self, bias: Option<Value<'g>>) -> Value<'g> {
        let (x, eps) = (self.x.tensor(), self.eps);
        let call = if self.is_centered {
            x.apply(LayerNorm { eps }).bind_all("bias", bias.map(Value::tensor))
        } else {
            x.apply(RmsNorm { eps })
        };
        let y = self.x.like(call.bind_all("weight", self.weight.map(Value::tensor)).first());
        if bias.is_none() { y.made_as(Producer::Norm(self)) } else { y }
    }
}

/// Exporters write constants with a few digits.
fn is_about(number: f32, wanted: f32) -> bool {
    (number - wanted).abs() <= 2e-6 * wanted.abs().max(1.0)
}

/// A score plus this is this, so it hides a key whether it is added or put in the score's place.
const ABSORBING: f32 = -1e30;

impl<'g> Value<'g> {
    /// This value as a vector, if it has a number for each position along the last axis of `x`.
    fn as_features_of(self, x: Self) -> Option<Self> {
        let features = x.shape().pop().filter(|size| size.number().is_some())?;
        let fits = self.is_float() && (1..=x.rank()).contains(&self.rank()) && self.size(self.rank() - 1) == features;
        (fits && product(&self.shape()) == features).then(|| self.reshape(vec![features]))
    }

    /// This value without the numbers that it has been multiplied by, and their product.
    fn unscaled(self) -> (Self, f32) {
        let (mut value, mut factor) = (self, 1.0);
        while let Producer::Scaled(x, own) = value.made() {
            (value, factor) = (x, factor * own);
        }
        (value, factor)
    }

    /// `self + bias`, as the bias of a linear layer or of a layer norm.
    pub fn with_bias(self, bias: Self) -> Option<Self> {
        match self.made() {
            Producer::Linear(x, weight) => Some(x.linear(weight, Some(bias.as_features_of(self)?))),
            Producer::Norm(norm) if norm.is_centered => Some(norm.apply(Some(bias.as_features_of(self)?))),
            _ => None,
        }
    }

    /// `self * other`, as a norm, as the weight of one, or as an activation that gates its own input.
    pub fn as_fused_product(self, other: Self) -> Option<Self> {
        match (self.made(), other.made()) {
            (_, Producer::Sigmoid(x)) if x == self => Some(self.map(|x| x.silu())),
            (Producer::Norm(norm @ Norm { weight: None, .. }), _) => {
                Some(Norm { weight: Some(other.as_features_of(self)?), ..norm }.apply(None))
            }
            _ => self.as_norm(other, -0.5).or_else(|| self.as_gelu(other)),
        }
    }

    /// `self` times or over `scale`, if that is the mean of its squares, plus a little, to this `power`.
    pub fn as_norm(self, mut scale: Self, power: f32) -> Option<Self> {
        let mut found = 1.0;
        while let Producer::Power(base, exponent) = scale.made() {
            (scale, found) = (base, found * exponent);
        }
        let Producer::Shifted(mean, eps @ 0.0..=1.0) = scale.made() else { return None };
        let Producer::MeanOfLast(squares) = mean.made() else { return None };
        let Producer::Power(deviations, 2.0) = squares.made() else { return None };
        // Some exporters subtract the mean twice.
        let centered = |value: Self| match value.made() {
            Producer::Difference(x, mean) if matches!(mean.made(), Producer::MeanOfLast(own) if own == x) => Some(x),
            _ => None,
        };
        let x = centered(self).filter(|&x| centered(deviations) == Some(x));
        (found == power && (x.is_some() || deviations == self))
            .then(|| Norm { x: x.unwrap_or(self), eps, is_centered: x.is_some(), weight: None }.apply(None))
    }

    /// `self / total`, if that is a softmax.
    pub fn as_softmax(self, total: Self) -> Option<Self> {
        let (Producer::Exp(x), Producer::SumOver(powers, axis)) = (self.made(), total.made()) else { return None };
        (powers == self).then(|| x.softmax(axis))
    }

    /// `self - log_total`, if that is the logarithm of a softmax.
    pub fn as_log_softmax(self, log_total: Self) -> Option<Self> {
        let Producer::Log(total) = log_total.made() else { return None };
        let Producer::SumOver(powers, axis) = total.made() else { return None };
        matches!(powers.made(), Producer::Exp(x) if x == self).then(|| self.log_softmax(axis))
    }

    /// `self * gate`, if that is `x (1 + erf(x / √2))` or its approximation by `tanh`, up to a factor.
    fn as_gelu(self, gate: Self) -> Option<Self> {
        let (gate, factor) = gate.unscaled();
        let Producer::Shifted(curve, 1.0) = gate.made() else { return None };
        let (Producer::Erf(inner) | Producer::Tanh(inner)) = curve.made() else { return None };
        let Producer::Scaled(argument, scale) = inner.made() else { return None };
        let (x, is_exact) = match (curve.made(), argument.made()) {
            (Producer::Erf(_), _) if is_about(scale, FRAC_1_SQRT_2) => (argument, true),
            (Producer::Tanh(_), Producer::Sum(a, b)) if is_about(scale, FRAC_2_PI.sqrt()) => {
                let is_cubic = |&(x, term): &(Self, Self)| {
                    is_about(term.unscaled().1, 0.044715) && term.unscaled().0.is_cube_of(x)
                };
                ([(a, b), (b, a)].into_iter().find(is_cubic)?.0, false)
            }
            _ => return None,
        };
        let own = match self.made() {
            _ if self == x => 1.0,
            Producer::Scaled(source, own) if source == x => own,
            _ => return None,
        };
        Some(x.map(|x| if is_exact { x.gelu() } else { x.gelu_tanh() }).scaled(2.0 * factor * own))
    }

    fn is_cube_of(self, x: Self) -> bool {
        let is_power = |value: Self, exponent: f32| matches!(value.made(), Producer::Power(base, own) if base == x && own == exponent);
        is_power(self, 3.0)
            || matches!(self.made(), Producer::Product(a, b) if (a == x && is_power(b, 2.0)) || (b == x && is_power(a, 2.0)))
    }

    /// The reshape of this value to `shape`, if it only undoes the merging of batch axes around a transpose. Without the
    /// merging, the keys of an attention need no copy.
    pub fn as_batch_of_transposes(self, shape: &[Formula]) -> Option<Self> {
        let Producer::Permuted(merged, order) = self.made() else { return None };
        let Producer::Reshaped(source) = merged.made() else { return None };
        let (rank, own) = (source.rank(), source.shape());
        let fits = order == [0, 2, 1] && rank > 3 && own[rank - 2..] == merged.shape()[1..];
        (fits && shape == [&own[..rank - 2], &[own[rank - 1].clone(), own[rank - 2].clone()]].concat())
            .then(|| source.transposed())
    }

    /// The product of this value and `values`, if this is the softmax of scaled and masked products of queries and keys.
    pub fn as_attention(self, values: Self) -> Option<Self> {
        // PyTorch gives zeros to a query that sees no key, as our attention does.
        let probabilities = match self.made() {
            Producer::Choice(test, zero, own)
                if zero.known_float() == Some(0.0) && matches!(test.made(), Producer::IsNan(x) if x == own) =>
            {
                own
            }
            _ => self,
        };
        let Producer::Softmax(scores) = probabilities.made() else { return None };
        let found = scores.as_scores(4)?;
        let (rank, shape) = (scores.rank(), scores.shape());
        let batch = &shape[..rank.checked_sub(2).filter(|&count| count > 0 && values.rank() == rank)?];
        let fixed = |shape: &[Formula]| Vec::from_iter(shape.iter().map(Formula::number));
        let is_within =
            |other: &[Formula], own: &[Formula]| fixed(&Context::common(&[other.to_vec(), own.to_vec()])) == fixed(own);
        if !found.scale.is_finite() || !is_within(&values.shape()[..rank - 2], batch) || found.q.rank() != rank {
            return None;
        }
        let batch = Context::common(&[values.shape()[..rank - 2].to_vec(), batch.to_vec()]);
        // A variable length that is 1 could still be broadcast against a mask, which the graph then refuses.
        let pairs = [&batch[..], &[found.q.size(rank - 2), found.k.size(rank - 2)]].concat();
        if fixed(&pairs) != fixed(&shape) {
            return None;
        }
        let as_heads = |own: Self| if rank == 3 { own.with_axis(1) } else { own.merge(0..rank - 3) };
        let [q, k, v] =
            [found.q, found.k, values].map(|own| as_heads(own.expand(own.shape_with(0..rank - 2, batch.clone()))));
        let [mask, bias] = [found.mask, found.bias].map(|own| own.map(|own| as_heads(own.expand(pairs.clone()))));
        let y = q.attention([k, v], [mask, bias], Attention { scale: Some(found.scale), ..Attention::default() });
        Some(y.reshape([&pairs[..rank - 1], &[values.size(rank - 1)]].concat()))
    }

    /// The parts of an attention that these scores are made of, within so many more steps.
    fn as_scores(self, steps: usize) -> Option<Scores<'g>> {
        let inner = |value: Self| value.as_scores(steps.checked_sub(1)?);
        match self.made() {
            Producer::Matrices(q, keys) if q.is_float() => {
                let ((q, first), (keys, second)) = (q.unscaled(), keys.unscaled());
                let (k, third) = keys.transposed().unscaled();
                Some(Scores { q, k, scale: first * second * third, mask: None, bias: None })
            }
            Producer::Scaled(x, factor) => inner(x)
                .filter(|own| own.mask.is_none() && own.bias.is_none())
                .map(|own| Scores { scale: own.scale * factor, ..own }),
            Producer::Sum(a, b) => inner(a).map(|own| own.plus(b)).or_else(|| inner(b).map(|own| own.plus(a))),
            Producer::Choice(mask, a, b) => {
                let is_hidden = |value: Self| value.known_float().is_some_and(|own| own <= ABSORBING);
                let zero = self.number(0.0);
                match (is_hidden(a), is_hidden(b)) {
                    (false, true) => {
                        inner(a).filter(|own| own.bias.is_none()).map(|own| own.plus(mask.choose(zero, b)))
                    }
                    (true, false) => {
                        inner(b).filter(|own| own.bias.is_none()).map(|own| own.plus(mask.choose(a, zero)))
                    }
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// Our attention. All operands have four axes, and the mask and the bias have the shape of the scores.
    pub fn attention(self, [k, v]: [Self; 2], [mask, bias]: [Option<Self>; 2], operator: Attention) -> Self {
        let call = self.tensor().apply(operator).bind("k", k.tensor()).bind("v", v.tensor());
        let y = call.bind_all("mask", mask.map(Self::tensor)).bind_all("bias", bias.map(Self::tensor)).first();
        self.shaped(y, self.shape_with(3..4, [v.size(3)]))
    }
}

/// `scale q · kᵀ + bias`, where the mask is true.
#[derive(Clone, Copy)]
struct Scores<'g> {
    q: Value<'g>,
    k: Value<'g>,
    scale: f32,
    mask: Option<Value<'g>>,
    bias: Option<Value<'g>>,
}

impl<'g> Scores<'g> {
    fn plus(self, term: Value<'g>) -> Self {
        let seen = match term.made() {
            Producer::Choice(mask, a, b) => match (a.known_float(), b.known_float()) {
                (Some(0.0), Some(f32::NEG_INFINITY)) => Some(mask),
                (Some(f32::NEG_INFINITY), Some(0.0)) => Some(!mask),
                _ => None,
            },
            _ => None,
        };
        match seen {
            Some(seen) => Self { mask: Some(self.mask.map_or(seen, |first| first & seen)), ..self },
            None => Self { bias: Some(self.bias.map_or(term, |first| first + term)), ..self },
        }
    }
}
