//! Looking into a static model's step: its memory, its time, and its values layer by layer.

mod cursor;
mod memory;
mod needs;
mod profile;
mod timing;

pub(crate) use cursor::Cursor;
pub use cursor::{Layer, Stage};
pub use memory::{MemoryReport, PlannedTensor};
pub use profile::{Cost, LayerCost, Profile};
pub use timing::Iterations;
pub(crate) use timing::{each_plan, median, profile};
