//! The numeric kernels of slotgrad: slices in, slices out, and no knowledge of graphs.
//!
//! Each public module describes one family of problems. Its methods check the lengths of their slices once, then run
//! either the plain loops in `reference` or the tuned code in `cpu`, as the `Engine` says.

mod cpu;
mod engine;
mod isa;
mod reference;
mod target;

pub use engine::{Engine, EngineError};
pub use isa::Isa;
pub use target::{Store, Target};
