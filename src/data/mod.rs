//! Reading data sets, and cutting them into batches.

mod idx;
mod images;

pub use images::{ImageBatch, LabelledImages};
