//! Tuned kernels: vectorised, threaded, and free of allocation.

pub(crate) mod binary;
pub(crate) mod conv;
pub(crate) mod disjoint;
pub(crate) mod float_mode;
pub(crate) mod math;
pub(crate) mod matmul;
pub(crate) mod optimizer;
pub(crate) mod pool;
pub(crate) mod product;
pub(crate) mod simd;
pub(crate) mod split;
pub(crate) mod sweep;
pub(crate) mod unary;
pub(crate) mod workspace;
