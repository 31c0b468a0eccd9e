//! The compute-bound kernels against their reference loops, and the engine that they run on.

mod attention;
mod conv;
mod engine;
#[path = "../common/engines.rs"]
mod engines;
mod linear;
mod matmul;
mod recurrent;
mod support;
