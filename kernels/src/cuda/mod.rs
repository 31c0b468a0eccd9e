//! NVIDIA's driver, compiler and libraries behind checked calls, and the sources of the GPU's kernels.
//!
//! Device memory is named by plain addresses here, so whatever takes one is `unsafe`.

mod blas;
mod cache;
mod compile;
pub mod dnn;
mod error;
mod gpu;
mod launch;
mod library;
mod memory;
mod nccl;
pub mod sources;
mod stream;

pub use blas::{Activation, Blas, Gemm, Matrix};
pub use compile::{Compiled, Parameter, compile};
pub use error::{Failure, Result};
pub use gpu::Gpu;
pub use launch::{Function, Grid, Module, Value};
pub use library::{Installation, Library};
pub use memory::{Memory, Pinned};
pub use nccl::{Collective, Nccl};
pub use stream::{Event, Graph, Stream};
