//! Predicts with a saved model whose input is `features` and whose output is `logits`.

use std::cell::RefCell;

use slotgrad::checkpoint::WeightFile;
use slotgrad::prelude::*;

thread_local! {
    /// What JavaScript reads and writes.
    static SHARED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

fn predicted(model: &[u8], features: &[f32]) -> Result<Vec<f32>> {
    let file = WeightFile::from_bytes(model)?;
    let graph = file.graph(&slotgrad::Registry::builtin())?;
    let (input, logits) = (graph.input::<f32>("features")?, graph.output::<f32>("logits")?);
    Ok(Session::inference(graph).load(&file).build()?.predict(&Feed::new().with(input, features), logits)?.to_vec())
}

/// Makes the shared bytes so many, and gives their address.
// SAFETY: nothing else in the module has this name.
#[unsafe(no_mangle)]
pub extern "C" fn shared_bytes(count: usize) -> *mut u8 {
    SHARED.with_borrow_mut(|bytes| {
        bytes.resize(count, 0);
        bytes.as_mut_ptr()
    })
}

/// The shared bytes hold a model of this length, and then the features. They become the logits, or the error, as text. It gives the
/// length of that.
// SAFETY: nothing else in the module has this name.
#[unsafe(no_mangle)]
pub extern "C" fn predict_shared(model_length: usize) -> usize {
    SHARED.with_borrow_mut(|bytes| {
        let (model, features) = bytes.split_at(model_length);
        let features = Vec::from_iter(features.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)));
        *bytes = predicted(model, &features)
            .map_or_else(|error| error.to_string(), |logits| format!("{logits:?}"))
            .into_bytes();
        bytes.len()
    })
}
