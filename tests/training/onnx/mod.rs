//! ONNX files in and out. `tests/onnx` compares the numbers with ONNX's own tests and with ONNX Runtime.

mod damaged;
mod exporting;
mod files;
mod importing;

use slotgrad::onnx::Imported;
use slotgrad::prelude::*;

/// The output `y` for the input `x`.
fn predict(imported: &Imported, x: &[f32]) -> Result<Vec<f32>> {
    let mut session = Session::inference(imported.graph.clone()).load(&imported.weights).build()?;
    let feed = Feed::new().with(imported.graph.input("x")?, x);
    Ok(session.predict(&feed, imported.graph.output::<f32>("y")?)?.to_vec())
}
