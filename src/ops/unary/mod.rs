//! Functions of one tensor, element by element, that have kernels. They all share the kernel here.
//!
//! A new function needs none of this: a definition is enough, as `erf` shows.

mod activation;
mod elementary;
mod scalar;

use std::marker::PhantomData;

pub use activation::{Clamp, Elu, Gelu, GeluTanh, LeakyRelu, Sigmoid, Silu, Softplus, Tanh};
pub use elementary::{Abs, Cos, Exp, Log, Neg, Rsqrt, Sin, Sqrt};
pub use scalar::{AddScalar, DivScalar, MulScalar, PowScalar, SubScalar};
use slotgrad_kernels::unary::Unary;

/// An operator that the kernels know as one of their functions.
pub(super) trait Function {
    fn function(&self) -> Unary;
}

/// The kernel of the function `O`.
struct UnaryKernel<O>(Unary, PhantomData<O>);

/// Declares the signature, the rules and the kernels of a function that is `defined` or `derived`. Backward keeps only
/// the slot that the derivative reads, if any: `saved = x` or `saved = y`.
macro_rules! unary {
    ($operator:ident, $name:literal, $meaning:ident, $function:expr) => {
        unary!(@all $operator, $name, $meaning, $function, [] []);
    };
    ($operator:ident, $name:literal, $meaning:ident, $function:expr, saved = x $(, $flag:ident)?) => {
        unary!(@all $operator, $name, $meaning, $function, [saved, $($flag)?] [] x);
    };
    ($operator:ident, $name:literal, $meaning:ident, $function:expr, saved = y $(, $flag:ident)?) => {
        unary!(@all $operator, $name, $meaning, $function, [] [saved, $($flag)?] y);
    };
    (@all $operator:ident, $name:literal, $meaning:ident, $function:expr, [$($x:tt)*] [$($y:tt)*] $($saved:ident)?) => { paste::paste! {
        builtin!($operator);

        #[operator($operator, name = $name, kernel = UnaryKernel<$operator>, rules, $meaning)]
        pub struct [<$operator Call>]<S: Shape, E: Float> {
            #[input($($x)*)]
            x: Tensor<S, E>,
            #[output(in_place = x, grad_in_place = x, $($y)*)]
            y: Tensor<S, E>,
        }

        impl Function for $operator {
            fn function(&self) -> Unary {
                let of: fn(&Self) -> Unary = $function;
                of(self)
            }
        }

        impl Rules for $operator {
            fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
                crate::ops::fused::elementwise(pair)
            }

            fn is_cheap(&self) -> bool {
                true
            }

    fn is_total(&self) -> bool {
        self.function().is_total()
    }

            fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
                Mixing::Apart
            }

            fn linearity(&self) -> Linearity {
                if self.function().is_linear() { Linearity::Sum } else { Linearity::Unknown }
            }
        }

        impl Kernel for UnaryKernel<$operator> {
            type Op = $operator;
            type Device = Cpu;

            fn init(op: &$operator, s: Setup<Self>, _: &Cpu) -> Result<Self> {
                share_order([s.x, s.y]);
                Ok(Self(op.function(), std::marker::PhantomData))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                self.0.forward(cpu.engine(), t.x.read(), t.y.overwrite());
                Ok(())
            }
        }

        impl BackwardKernel for UnaryKernel<$operator> {
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                let saved: Option<&[f32]> = None$(.or(t.$saved.read().into()))?;
                if let Some(dx) = t.x.grad_target() {
                    self.0.backward(cpu.engine(), saved.unwrap_or_default(), t.y.grad(), dx);
                }
                Ok(())
            }
        }

        cuda_kernel!([$operator] {
            init(op, s, _) -> Unary { share_order([s.x, s.y]); op.function() }
            forward(&function, t, cuda) { super::cuda::apply(cuda, function, t.x.read(), t.y.overwrite()) }
            backward(&function, t, cuda) {
                let saved = 0 $(+ t.$saved.read().at())?;
                super::cuda::pass_back(cuda, function, saved, t.y.grad(), t.x.grad_target())
            }
        });
    }};
}

use unary;

#[cfg(feature = "cuda")]
pub(super) mod cuda {
    use super::Unary;
    use crate::Result;
    use crate::ops::gpu::*;

    /// The kernels' `UnaryCode`, and the function's constants.
    pub fn coded(function: Unary) -> (u64, f32, f32) {
        let plain = |code| (code, 0.0, 0.0);
        match function {
            Unary::Relu => plain(0),
            Unary::Sigmoid => plain(1),
            Unary::Tanh => plain(2),
            Unary::Exp => plain(3),
            Unary::Log => plain(4),
            Unary::Sqrt => plain(5),
            Unary::Rsqrt => plain(6),
            Unary::Sin => plain(7),
            Unary::Cos => plain(8),
            Unary::Abs => plain(9),
            Unary::Neg => plain(10),
            Unary::Gelu => plain(11),
            Unary::GeluTanh => plain(12),
            Unary::Silu => plain(13),
            Unary::Elu { alpha } => (14, alpha, 0.0),
            Unary::LeakyRelu { slope } => (15, slope, 0.0),
            Unary::Softplus { beta, threshold } => (16, beta, threshold),
            Unary::Clamp { min, max } => (17, min, max),
            Unary::Add(term) => (18, term, 0.0),
            Unary::Sub(term) => (18, -term, 0.0),
            Unary::Mul(factor) => (19, factor, 0.0),
            Unary::Div(divisor) => (20, divisor, 0.0),
            Unary::Pow(exponent) => (21, exponent, 0.0),
        }
    }

    /// The kernels' `Unary`.
    pub fn packed(function: Unary) -> [u64; 2] {
        let (code, first, second) = coded(function);
        [code, floats(first, second)]
    }

    /// Without `x`, `y` holds the input.
    pub fn apply(cuda: &Raw, function: Unary, x: impl Pointer, y: SliceMut<'_, f32>) -> Result<()> {
        launch!(cuda, ELEMENTWISE.unary_forward, cuda.quads(y.count()); packed(function), x.at(), y, y.count())
    }

    pub fn pass_back(
        cuda: &Raw,
        function: Unary,
        saved: u64,
        dy: impl Pointer,
        dx: Option<crate::cuda::Target<'_>>,
    ) -> Result<()> {
        let count = dx.as_ref().map_or(0, |dx| dx.values.count());
        launch!(cuda, ELEMENTWISE.unary_backward, cuda.quads(count); packed(function), saved, dy.at(), dx, Out::default(), count)
    }
}
