//! Functions of one tensor, element by element, that have kernels. They all share the kernel here.
//!
//! A new function needs none of this: a definition is enough, as `erf` shows.

mod activation;
mod composed;
mod elementary;
mod scalar;

use std::marker::PhantomData;

pub use activation::{Clamp, Elu, Gelu, GeluTanh, LeakyRelu, Sigmoid, Silu, Softplus, Tanh};
pub use elementary::{Abs, Cos, Exp, Log, Neg, Rsqrt, Sin, Sqrt};
pub use scalar::{AddScalar, DivScalar, MulScalar, PowScalar, SubScalar};
use slotgrad_kernels::unary::Unary;

/// An operator that the kernels know as one of their functions.
pub(crate) trait Function {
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
            init(op, s, _) -> Map {
                let map = Map::unary(op.function(), s.y.count());
                as_stored([s.x, s.y]);
                share_order([s.x, s.y]);
                map
            }
            forward(map, t, cuda) {
                let y = t.y.out();
                map.forward(cuda, &[t.x.floats().or(y)], y)
            }
            backward(map, t, cuda) {
                let dx = t.x.grad_out();
                map.backward(cuda, &[$(t.$saved.floats())?], t.y.grad_floats().or(dx), &[dx])
            }
        });

        wgpu_kernel!([$operator] {
            init(op, s, _) -> Map {
                share_order([s.x, s.y]);
                Map::unary(op.function())
            }
            forward(map, t, wgpu) {
                let y = t.y.out();
                map.forward(wgpu, &[t.x.values().or(y)], y)
            }
            backward(map, t, wgpu) {
                let dx = t.x.grad_out();
                map.backward(wgpu, &[$(t.$saved.values())?], t.y.seeds().or(dx), &[dx])
            }
        });
    }};
}

use unary;
