//! Tuned kernels: vectorised, threaded, and free of allocation.

pub(crate) mod disjoint;
pub(crate) mod float_mode;
pub(crate) mod pool;
pub(crate) mod simd;
