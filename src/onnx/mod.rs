#![doc = include_str!("../../docs/onnx.md")]

mod export;
mod file;
mod import;
mod model;
mod tensor;

pub use export::Export;
pub use model::{Dimension, Imported, Model};
