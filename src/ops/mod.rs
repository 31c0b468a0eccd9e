//! The built-in operators, and the options of the layers that use them.
//!
//! Models call the methods of [`Tensor`](crate::Tensor). [`Linear`], [`Relu`] and [`ReadState`] can also be called by
//! their slots, as in `Linear.call(&g).x(x).weight(w).finish()`. Any other operator is found by its name, with
//! [`Registry::operator`](crate::Registry::operator).

mod arithmetic;
mod attend;
mod attention;
mod broadcast;
mod cache;
mod cached_attention;
mod cast;
mod channel_norm;
mod compare;
mod concat;
mod conv;
mod conv_transpose;
mod cross_entropy;
mod cumulative_sum;
mod domain;
mod dropout;
mod embedding;
mod erf;
mod extreme;
mod fused;
mod gather;
#[cfg(feature = "cuda")]
pub(crate) mod gpu;
mod gradient;
mod layer_norm;
mod linear;
mod loss;
mod matmul;
mod multi_head;
mod pad;
mod parallel;
mod penalty;
mod permute;
mod pointwise_loss;
mod pool;
mod positional;
mod product;
mod random;
mod range;
mod recurrent;
mod reduce;
mod relu;
mod reshape;
mod rotary;
mod rows;
mod scan;
mod slice;
mod softmax;
mod state;
pub(crate) mod support;
mod syntax;
mod unary;
mod window;

pub use attend::Attend;
pub use cache::Cache;
pub use channel_norm::RunningNorm;
pub use compare::Alike;
pub use conv::Filters;
pub use cross_entropy::{Classes, Labels};
pub use layer_norm::Norm;
pub use linear::{Activation, Dense, Linear};
pub use matmul::Multiplies;
pub use multi_head::MultiHead;
pub use pad::Padding;
pub use recurrent::{Recurrence, Sequences};
pub use relu::Relu;
pub use state::ReadState;
pub use syntax::TensorOrNumber;
pub use window::{Images, PerAxis, Signals, Window};

// The operators that other modules of the library name.
pub(crate) use arithmetic::{Add, Mul};
pub(crate) use broadcast::Broadcast;
pub(crate) use cast::Cast;
pub(crate) use channel_norm::{BatchNorm, GroupNorm};
pub(crate) use concat::Concat;
pub(crate) use conv::Conv2d;
pub(crate) use cross_entropy::CrossEntropy;
pub(crate) use extreme::Max;
pub(crate) use gather::Gather;
pub(crate) use layer_norm::{LayerNorm, RmsNorm};
pub(crate) use loss::Reduction;
pub(crate) use pad::Pad;
pub(crate) use parallel::{Reduce, Repartition, Replicate, batch_norm, exchange, spread};
pub(crate) use pool::MaxPool2d;
pub(crate) use reduce::{Mean, Sum};
pub(crate) use reshape::{Flatten, Reshape};
pub(crate) use slice::{Slice, Split};
pub(crate) use softmax::{LogSoftmax, Softmax};
pub(crate) use unary::{
    Abs, AddScalar, Clamp, Cos, DivScalar, Elu, Exp, Gelu, GeluTanh, LeakyRelu, Log, MulScalar, Neg, PowScalar, Rsqrt,
    Sigmoid, Silu, Sin, Softplus, Sqrt, SubScalar, Tanh,
};
