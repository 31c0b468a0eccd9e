//! The compute-bound kernels against their reference loops, and the engine that they run on.

mod conv;
mod engine;
mod matmul;
mod support;
