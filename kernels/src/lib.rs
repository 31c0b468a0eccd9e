//! The numeric kernels of slotgrad: slices in, slices out, and no knowledge of graphs.
//!
//! Each public module describes one family of problems. Its methods check the lengths of their slices once, and then run
//! its tuned code. The simple families also have plain loops in a module `reference`, which the reference `Engine` runs
//! instead. The others are specified by the definitions of their operators in slotgrad.

mod allowed;
pub mod attention;
mod axis;
pub mod binary;
mod cache_folder;
mod ceiling;
pub mod conv;
pub mod copy;
#[cfg(feature = "cuda")]
pub mod cuda;
mod engine;
mod engine_error;
mod extent;
mod floats;
pub mod gate;
pub mod index;
mod index_error;
mod isa;
mod lengths;
pub mod linear;
pub mod loss;
pub mod matmul;
pub mod norm;
pub mod optimizer;
mod pages;
pub mod pool;
mod precision;
mod product;
pub mod random;
pub mod recurrent;
pub mod reduce;
pub mod relu;
pub mod rows;
mod simd;
pub mod softmax;
mod special;
mod split;
mod strips;
mod target;
mod threads;
mod totals;
pub mod unary;

pub use allowed::Allowed;
pub use axis::{Axis, MAX_RANK};
pub use cache_folder::cache_folder;
pub use engine::Engine;
pub use engine_error::EngineError;
pub use floats::{AnyTarget, BlockType, Floats};
pub use index_error::IndexError;
pub use isa::Isa;
pub use pages::prefer_huge_pages;
pub use precision::Precision;
pub use product::Packing;
pub use target::{Store, Target};

/// Whether this crate was compiled with any optimisation. Without, its kernels are about a hundred times slower.
pub const IS_OPTIMISED: bool = !matches!(env!("OPT_LEVEL").as_bytes(), b"0");
