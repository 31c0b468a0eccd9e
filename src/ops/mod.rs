//! The built-in operators, and the options of the layers that use them.
//!
//! Models call the methods of [`Tensor`](crate::Tensor). The types here are for calling an operator by its slots, as
//! in `Linear.call(&g).x(x).weight(w).finish()`, and for recognising one in a fusion rule.

mod fused;
mod support;

use crate::{Registry, Result};

/// Declares each module, exports its operators and its other `+ items`, and registers the operators.
macro_rules! operators {
    ($($module:ident: $($operator:ident),* $(+ $($item:ident),+)?;)*) => {
        $(mod $module; pub use $module::{$($operator,)* $($($item),+)?};)*

        fn register(registry: &mut Registry) -> Result<()> {
            $($(registry.register::<$operator>()?;)*)*
            crate::optim::register(registry)
        }
    };
}

operators! {
    arithmetic: Add, Sub, Mul, Div, Maximum, Minimum, Pow;
    broadcast: Broadcast;
    cast: Cast, Detach, Rename;
    conv: Conv2d + Filters;
    cross_entropy: CrossEntropy + Reduction;
    extreme: ArgMax;
    linear: Linear + Dense;
    permute: Permute;
    pool: MaxPool2d;
    relu: Relu;
    reshape: Reshape, Flatten, Unflatten;
    slice: Slice, Split;
    state: ReadState, AssignState;
    unary: Sigmoid, Tanh, Exp, Log, Sqrt, Rsqrt, Sin, Cos, Abs, Neg, Gelu, GeluTanh, Silu, Elu, LeakyRelu, Softplus,
        Clamp, AddScalar, SubScalar, MulScalar, DivScalar, PowScalar;
    window: + Window, Images, PerAxis;
}

impl Registry {
    /// A registry of all built-in operators, to which others can be added.
    pub fn builtin() -> Self {
        let mut registry = Self::empty();
        register(&mut registry).expect("the built-in operators have different names");
        registry
    }
}
