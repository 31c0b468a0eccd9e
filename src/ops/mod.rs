//! The built-in operators, and the options of the layers that use them.
//!
//! Models call the methods of [`Tensor`](crate::Tensor). [`Linear`], [`Relu`] and [`ReadState`] can also be called by
//! their slots, as in `Linear.call(&g).x(x).weight(w).finish()`. Any other operator is found by its name, with
//! [`Registry::operator`](crate::Registry::operator).

pub(crate) mod arithmetic;
pub(crate) mod arrange;
pub(crate) mod attend;
pub(crate) mod attention;
pub(crate) mod broadcast;
pub(crate) mod cache;
pub(crate) mod cached_attention;
pub(crate) mod cast;
pub(crate) mod channel_norm;
pub(crate) mod cholesky;
pub(crate) mod compare;
pub(crate) mod computed;
pub(crate) mod concat;
pub(crate) mod contract;
pub(crate) mod conv;
pub(crate) mod conv_other_ranks;
pub(crate) mod conv_transpose;
pub(crate) mod cross_entropy;
pub(crate) mod ctc;
pub(crate) mod cumulative_sum;
pub(crate) mod domain;
pub(crate) mod dropout;
pub(crate) mod embedding;
pub(crate) mod erf;
pub(crate) mod exact;
pub(crate) mod extreme;
pub(crate) mod fold;
pub(crate) mod formula;
pub(crate) mod fourier;
pub(crate) mod fused;
pub(crate) mod gather;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod gpu;
pub(crate) mod gradient;
pub(crate) mod grid_sample;
pub(crate) mod index_select;
pub(crate) mod layer_norm;
pub(crate) mod linear;
pub(crate) mod loss;
pub(crate) mod matmul;
pub(crate) mod multi_head;
pub(crate) mod pad;
pub(crate) mod parallel;
pub(crate) mod penalty;
pub(crate) mod permute;
pub(crate) mod pointwise_loss;
pub(crate) mod pool;
pub(crate) mod positional;
pub(crate) mod product;
pub(crate) mod random;
pub(crate) mod range;
pub(crate) mod recurrent;
pub(crate) mod reduce;
pub(crate) mod relu;
pub(crate) mod reshape;
pub(crate) mod rotary;
pub(crate) mod rounding;
pub(crate) mod rows;
pub(crate) mod scan;
pub(crate) mod scatter;
pub(crate) mod slice;
pub(crate) mod softmax;
pub(crate) mod sort;
pub(crate) mod special;
pub(crate) mod state;
pub(crate) mod statistics;
pub(crate) mod support;
pub(crate) mod syntax;
pub(crate) mod triangle;
pub(crate) mod unary;
pub(crate) mod window;

pub use attend::Attend;
pub use cache::Cache;
pub use channel_norm::RunningNorm;
pub use cholesky::RightSide;
pub use compare::Alike;
pub use conv::Filters;
pub use cross_entropy::{Classes, Labels};
pub use fold::Summable;
pub use grid_sample::{Interpolation, Outside, Sampling};
pub use layer_norm::Norm;
pub use linear::{Activation, Dense, Linear};
pub use matmul::Multiplies;
pub use multi_head::MultiHead;
pub use pad::Padding;
pub use recurrent::{Recurrence, Sequences};
pub use relu::Relu;
pub use scatter::Combine;
pub use state::ReadState;
pub use syntax::TensorOrNumber;
pub use window::{Images, PerAxis, Signals, Volumes, Window};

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
