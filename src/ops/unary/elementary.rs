//! The elementary functions.

use super::{Function, Unary, UnaryKernel, unary};
use crate::ops::support::*;

/// `e` to the power `x`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exp;

unary!(Exp, "exp", derived, |_| Unary::Exp, saved = y, non_negative);

impl Derive for Exp {
    fn derive<'g>(&self, Change { dt, y, .. }: Change<'g, Self>) -> Results<'g, Self> {
        dt.x * y
    }
}

/// The natural logarithm.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Log;

unary!(Log, "log", derived, |_| Unary::Log, saved = x, positive);

impl Derive for Log {
    fn derive<'g>(&self, Change { t, dt, .. }: Change<'g, Self>) -> Results<'g, Self> {
        dt.x / t.x
    }
}

/// The square root.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sqrt;

unary!(Sqrt, "sqrt", derived, |_| Unary::Sqrt, saved = y);

impl Derive for Sqrt {
    fn derive<'g>(&self, Change { dt, y, .. }: Change<'g, Self>) -> Results<'g, Self> {
        dt.x / y * 0.5
    }
}

/// `1 / sqrt(x)`
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rsqrt;

unary!(Rsqrt, "rsqrt", defined, |_| Unary::Rsqrt, saved = y);

impl Define for Rsqrt {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x.sqrt().pow_scalar(-1.0)
    }
}

/// The sine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sin;

unary!(Sin, "sin", derived, |_| Unary::Sin, saved = x);

impl Derive for Sin {
    fn derive<'g>(&self, Change { t, dt, .. }: Change<'g, Self>) -> Results<'g, Self> {
        dt.x * t.x.cos()
    }
}

/// The cosine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cos;

unary!(Cos, "cos", derived, |_| Unary::Cos, saved = x);

impl Derive for Cos {
    fn derive<'g>(&self, Change { t, dt, .. }: Change<'g, Self>) -> Results<'g, Self> {
        -dt.x * t.x.sin()
    }
}

/// The magnitude. Its derivative at 0 is 0.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Abs;

unary!(Abs, "abs", defined, |_| Unary::Abs, saved = x);

impl Define for Abs {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let sign = t.x.greater(0.0).to_f32() - t.x.less(0.0).to_f32();
        t.x * sign
    }
}

/// `-x`
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Neg;

unary!(Neg, "neg", defined, |_| Unary::Neg);

impl Define for Neg {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x * -1.0
    }
}

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// `e` to the power `x`.
    #[doc = example!(1.0, exp(), 2.71828)]
    #[track_caller]
    pub fn exp(self) -> Self
    where
        E: Float,
    {
        Exp.call(self.graph()).x(self).finish()
    }

    /// The natural logarithm.
    #[doc = example!(2.0, log(), 0.69315)]
    #[track_caller]
    pub fn log(self) -> Self
    where
        E: Float,
    {
        Log.call(self.graph()).x(self).finish()
    }

    /// The square root.
    #[doc = example!(9.0, sqrt(), 3.0)]
    #[track_caller]
    pub fn sqrt(self) -> Self
    where
        E: Float,
    {
        Sqrt.call(self.graph()).x(self).finish()
    }

    /// `1 / sqrt(x)`
    #[doc = example!(4.0, rsqrt(), 0.5)]
    #[track_caller]
    pub fn rsqrt(self) -> Self
    where
        E: Float,
    {
        Rsqrt.call(self.graph()).x(self).finish()
    }

    /// The sine.
    #[doc = example!(1.0, sin(), 0.84147)]
    #[track_caller]
    pub fn sin(self) -> Self
    where
        E: Float,
    {
        Sin.call(self.graph()).x(self).finish()
    }

    /// The cosine.
    #[doc = example!(1.0, cos(), 0.54030)]
    #[track_caller]
    pub fn cos(self) -> Self
    where
        E: Float,
    {
        Cos.call(self.graph()).x(self).finish()
    }

    /// The magnitude. Its derivative at 0 is 0.
    #[doc = example!(-2.0, abs(), 2.0)]
    #[track_caller]
    pub fn abs(self) -> Self
    where
        E: Number,
    {
        if E::TYPE.is_float() { self.apply(Abs).typed() } else { self * self.sign() }
    }

    /// `-x`
    #[doc = example!(-2.0, neg(), 2.0)]
    #[track_caller]
    #[allow(clippy::should_implement_trait)]
    pub fn neg(self) -> Self
    where
        E: Number,
    {
        // Integers wrap around, and a `u8` has no -1 to multiply by.
        if E::TYPE.is_float() { self.apply(Neg).typed() } else { self - self * 2 }
    }

    /// `x * x`
    #[track_caller]
    pub fn square(self) -> Self
    where
        E: Float,
    {
        self * self
    }
}

impl<S: Shape, E: Number> std::ops::Neg for Tensor<'_, S, E> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        Tensor::neg(self)
    }
}
