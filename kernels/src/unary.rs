//! Functions of one tensor, element by element.

mod reference;
mod tuned;

use crate::lengths::assert_lengths;
use crate::{Engine, Target};

/// A function of one number. NaN gives NaN, except to the power 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    /// `max(x, 0)`
    Relu,
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `e` to the power `x`.
    Exp,
    /// The natural logarithm.
    Log,
    /// The square root.
    Sqrt,
    /// `1 / sqrt(x)`
    Rsqrt,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The magnitude. Its derivative at 0 is 0.
    Abs,
    /// `-x`
    Neg,
    /// `x Φ(x)`, where `Φ` is the normal distribution function.
    Gelu,
    /// `x (1 + tanh(sqrt(2 / π) (x + 0.044715 x³))) / 2`
    GeluTanh,
    /// `x sigmoid(x)`
    Silu,
    /// `x` if it is positive, else `alpha (exp(x) - 1)`.
    Elu {
        /// The negative of the limit at minus infinity.
        alpha: f32,
    },
    /// `x` if it is positive, else `slope x`.
    LeakyRelu {
        /// The slope left of 0.
        slope: f32,
    },
    /// `log(1 + exp(beta x)) / beta`
    Softplus {
        /// The sharpness of the bend.
        beta: f32,
        /// Where `beta x` exceeds this, the result is `x`.
        threshold: f32,
    },
    /// `min(max(x, min), max)`. The gradient passes at the bounds too.
    Clamp {
        /// The lower bound, or minus infinity.
        min: f32,
        /// The upper bound, or infinity.
        max: f32,
    },
    /// `x` plus a constant.
    Add(f32),
    /// `x` minus a constant.
    Sub(f32),
    /// `x` times a constant.
    Mul(f32),
    /// `x` divided by a constant.
    Div(f32),
    /// `x` to a constant power.
    Pow(f32),
}

/// What the derivative of a function is computed from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    /// The function's argument.
    Input,
    /// The function's result.
    Output,
    /// The derivative is a constant.
    Nothing,
}

/// The constants of [`Unary::GeluTanh`]: `sqrt(2 / π)` and the weight of the cube.
pub(crate) const GELU_TANH: (f64, f64) = (0.797_884_560_802_865_4, 0.044_715);

impl Unary {
    /// Whether the function is a multiple of its argument.
    pub fn is_linear(self) -> bool {
        matches!(self, Self::Neg | Self::Mul(_) | Self::Div(_))
    }

    /// Whether the function and its slope are finite and tame everywhere.
    pub fn is_total(self) -> bool {
        !matches!(self, Self::Exp | Self::Log | Self::Sqrt | Self::Rsqrt | Self::Sin | Self::Cos | Self::Pow(_))
    }

    /// What [`backward`](Self::backward) takes as `saved`.
    pub fn reads(self) -> Reads {
        match self {
            Self::Relu | Self::Sigmoid | Self::Tanh | Self::Exp | Self::Sqrt | Self::Rsqrt => Reads::Output,
            Self::Neg | Self::Add(_) | Self::Sub(_) | Self::Mul(_) | Self::Div(_) => Reads::Nothing,
            _ => Reads::Input,
        }
    }

    /// `y = f(x)`. Without `x`, `y` holds the input.
    pub fn forward(self, engine: &Engine, x: Option<&[f32]>, y: &mut [f32]) {
        assert_lengths!(y.len() => x);
        if engine.is_reference() { reference::forward(self, x, y) } else { tuned::forward(engine, self, x, y) }
    }

    /// `dx = dy f'(x)`. `saved` is what [`reads`](Self::reads) names, and is ignored if that is nothing.
    ///
    /// Without `dy`, `dx` holds the output's gradient, which is replaced or added to as its `store` says.
    pub fn backward(self, engine: &Engine, saved: &[f32], dy: Option<&[f32]>, dx: Target) {
        let saved = (self.reads() != Reads::Nothing).then_some(saved);
        assert_lengths!(dx.values.len() => saved, dy);
        if engine.is_reference() {
            reference::backward(self, saved, dy, dx)
        } else {
            tuned::backward(engine, self, saved, dy, dx)
        }
    }
}
