//! Arithmetic on values, which broadcasts as NumPy's does. Each result remembers how it was made, for the patterns.

use std::ops;

use super::context::Context;
use super::patterns::Producer;
use super::value::Value;
use crate::ops::Linear;
use crate::ops::arithmetic::{Add, Div, Mul, Pow, Sub};
use crate::ops::compare::{And, Equal, Less, Or};
use crate::ops::contract::matrix_product;
use crate::ops::exact::Exact;
use crate::ops::fold::Merge;
use crate::ops::softmax::{LogSoftmax, Softmax};
use crate::task::DynOperator;
use crate::{AnyTensor, ElementType};

impl<'g> Value<'g> {
    /// Applies a function to this value and another, with their common shape.
    pub fn zip(self, other: Self, function: impl FnOnce(AnyTensor<'g>, AnyTensor<'g>) -> AnyTensor<'g>) -> Self {
        let shape = Context::common(&[self.shape(), other.shape()]);
        let [a, b] = [self, other].map(|own| own.expand(shape.clone()).tensor());
        self.shaped(function(a, b), shape)
    }

    pub fn with(self, operator: impl Into<DynOperator>, other: Self) -> Self {
        self.zip(other, |a, b| a.with(operator, b))
    }

    /// The number that `other` is, if that is a known float which leaves this value's shape as it is.
    fn beside(self, other: Self) -> Option<f32> {
        other.known_float().filter(|_| self.is_float() && other.rank() <= self.rank())
    }

    /// Integers as a narrower kind holds them, which wraps around.
    pub fn wrapped(self) -> Self {
        let kind = self.kind();
        match kind.held {
            element if !element.is_integer() || kind.bits() == 64 => self,
            element if element.bytes() * 8 == kind.bits() => {
                self.like(self.tensor().converted(element).converted(ElementType::I64))
            }
            _ => {
                let [low, high] = kind.range();
                self.like((self.integers() - low).bitwise_and(high - low) + low)
            }
        }
    }

    pub fn scaled(self, factor: f32) -> Self {
        match self.made() {
            _ if factor == 1.0 => self,
            // A power of two scales exactly.
            Producer::Scaled(x, first) if first * factor == 1.0 && factor.abs().log2().fract() == 0.0 => x,
            _ => self.map(|x| x * factor).made_as(Producer::Scaled(self, factor)),
        }
    }

    pub fn shifted(self, term: f32) -> Self {
        self.map(|x| x + term).made_as(Producer::Shifted(self, term))
    }

    pub fn power(self, exponent: f32) -> Self {
        let power = match exponent {
            1.0 => return self,
            2.0 => self.map(|x| x.square()),
            0.5 => self.map(|x| x.sqrt()),
            _ => self.map(|x| x.pow(exponent)),
        };
        power.made_as(Producer::Power(self, exponent))
    }

    pub fn pow(self, exponent: Self) -> Self {
        self.beside(exponent).map_or_else(|| self.with(Pow, exponent), |exponent| self.power(exponent))
    }

    pub fn less(self, other: Self) -> Self {
        self.with(Less, other)
    }

    pub fn equal(self, other: Self) -> Self {
        let [a, b] = [self, other].map(|own| if own.is_mask() { own.like(own.integers()) } else { own });
        a.with(Equal, b)
    }

    /// Takes `a` where this mask is true, and `b` elsewhere.
    pub fn choose(self, a: Self, b: Self) -> Self {
        let shape = Context::common(&[self.shape(), a.shape(), b.shape()]);
        let [mask, first, second] = [self, a, b].map(|own| own.expand(shape.clone()));
        a.shaped(mask.flags().choose(first.tensor(), second.tensor()), shape).made_as(Producer::Choice(self, a, b))
    }

    pub fn extreme(self, other: Self, which: Merge) -> Self {
        match (self.is_float(), which) {
            (true, Merge::Max) => self.zip(other, |a, b| a.floats().maximum(b.floats()).erase()),
            (true, _) => self.zip(other, |a, b| a.floats().minimum(b.floats()).erase()),
            (false, _) => self.zip(other, |a, b| which.apply(a, b)),
        }
    }

    pub fn clamp(self, low: Self, high: Self) -> Self {
        self.extreme(low, Merge::Max).extreme(high, Merge::Min)
    }

    /// The remainder with the sign of the divisor.
    pub fn modulo(self, divisor: Self) -> Self {
        self.zip(divisor, AnyTensor::floored_remainder)
    }

    /// The result of a reduction of this value over `axes`, which it keeps with the size 1.
    pub fn reduced(self, axes: &[usize], result: impl Into<AnyTensor<'g>>) -> Self {
        let kept = self.shape().into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis)).map(|(_, size)| size);
        let all =
            self.shape().into_iter().enumerate().map(|(axis, size)| if axes.contains(&axis) { 1.into() } else { size });
        self.shaped(result, kept.collect()).reshape(all.collect())
    }

    pub fn fold(self, axes: &[usize], merge: Merge) -> Self {
        let folded = self.reduced(axes, self.tensor().folded(axes.to_vec(), merge));
        if let (&[axis], Merge::Sum) = (axes, merge) { folded.made_as(Producer::SumOver(self, axis)) } else { folded }
    }

    pub fn mean(self, axes: &[usize]) -> Self {
        let mean = self.reduced(axes, self.floats().mean_over(axes));
        if axes == [self.rank().wrapping_sub(1)] { mean.made_as(Producer::MeanOfLast(self)) } else { mean }
    }

    pub fn softmax(self, axis: usize) -> Self {
        let softmax = self.like(self.tensor().apply(Softmax::new(axis)).first());
        if axis + 1 == self.rank() { softmax.made_as(Producer::Softmax(self)) } else { softmax }
    }

    pub fn log_softmax(self, axis: usize) -> Self {
        self.like(self.tensor().apply(LogSoftmax::new(axis)).first())
    }

    /// `x · weightᵀ + bias`
    pub fn linear(self, weight: Self, bias: Option<Self>) -> Self {
        let last = self.rank() - 1;
        self.context.require(&self.size(last), &weight.size(1));
        let y = self
            .tensor()
            .apply(Linear)
            .bind("weight", weight.tensor())
            .bind_all("bias", bias.map(Self::tensor))
            .first();
        let y = self.shaped(y, self.shape_with(last..last + 1, [weight.size(0)]));
        if bias.is_none() { y.made_as(Producer::Linear(self, weight)) } else { y }
    }

    /// NumPy's product of two tensors that have at least one axis.
    pub fn matmul(self, other: Self) -> Self {
        let without = |product: Self, from_end: usize| product.without_axis(product.rank() - from_end);
        match (self.rank(), other.rank()) {
            (_, 1) => return without(self.matmul(other.with_axis(1)), 1),
            (1, _) => return without(self.with_axis(0).matmul(other), 2),
            _ => {}
        }
        if let Some(attention) = self.as_attention(other) {
            return attention;
        }
        if other.rank() == 2 && self.is_float() && other.shape().iter().all(|size| size.number().is_some()) {
            return self.linear(other.transposed(), None);
        }
        let batch = Context::common(&[self, other].map(|own| own.shape()[..own.rank() - 2].to_vec()));
        let [a, b] = [self, other].map(|own| own.expand(own.shape_with(0..own.rank() - 2, batch.clone())));
        let shape = a.shape_with(a.rank() - 1..a.rank(), [b.size(b.rank() - 1)]);
        self.shaped(matrix_product(a.tensor(), b.tensor()), shape).made_as(Producer::Matrices(a, b))
    }
}

impl ops::Add for Value<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let either = |(a, b): (Self, Self)| a.with_bias(b).or_else(|| a.beside(b).map(|term| a.shifted(term)));
        either((self, other))
            .or_else(|| either((other, self)))
            .unwrap_or_else(|| self.with(Add, other).made_as(Producer::Sum(self, other)))
    }
}

impl ops::Sub for Value<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        match self.beside(other) {
            Some(term) => self.shifted(-term),
            None => self
                .as_log_softmax(other)
                .unwrap_or_else(|| self.with(Sub, other).made_as(Producer::Difference(self, other))),
        }
    }
}

impl ops::Mul for Value<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        if self == other && self.is_float() {
            return self.power(2.0);
        }
        let either =
            |(a, b): (Self, Self)| a.as_fused_product(b).or_else(|| a.beside(b).map(|factor| a.scaled(factor)));
        either((self, other))
            .or_else(|| either((other, self)))
            .unwrap_or_else(|| self.with(Mul, other).made_as(Producer::Product(self, other)))
    }
}

/// The quotient of integers is rounded toward 0.
impl ops::Div for Value<'_> {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        match (self.beside(other), other.beside(self)) {
            _ if !self.is_float() => self.zip(other, |a, b| a.with(Exact::Quotient, b.as_divisor())),
            (Some(divisor), _) => self.map(|x| x / divisor).made_as(Producer::Scaled(self, divisor.recip())),
            (_, Some(1.0)) => other.power(-1.0),
            _ => self.as_norm(other, 0.5).or_else(|| self.as_softmax(other)).unwrap_or_else(|| self.with(Div, other)),
        }
    }
}

impl ops::BitAnd for Value<'_> {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.with(And, other)
    }
}

impl ops::BitOr for Value<'_> {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.with(Or, other)
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.like(!self.flags())
    }
}
