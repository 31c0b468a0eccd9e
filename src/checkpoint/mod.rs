//! Saving and loading: weights that PyTorch reads too, models that predict without their code, and checkpoints from
//! which training resumes bit for bit. All are safetensors files, and PyTorch's own and GGUF files are read too.
//! `docs/checkpoints.md` is the guide.

mod adapter;
pub(crate) mod atomic;
mod changes;
mod container;
mod description;
mod export;
mod folder;
pub(crate) mod gguf;
pub(crate) mod json;
#[cfg(feature = "onnx")]
pub(crate) mod listed;
mod loading;
mod matching;
mod mismatch;
mod pickle;
mod pieces;
mod progress;
mod resumable;
pub(crate) mod shards;
mod stored;
mod torch;
mod weight_file;

pub use atomic::check_writable;
pub use export::Export;
pub use folder::Checkpoints;
pub use mismatch::Mismatch;
pub(crate) use resumable::Resumable;
pub use weight_file::WeightFile;

/// Chooses tensors by the names that they have in the model.
type Selector = std::sync::Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// The key of the note that holds a model's graph. A *note* is an entry of text in the metadata of a safetensors file.
const GRAPH: &str = "slotgrad.graph";

/// What Hugging Face calls a model's weights in its folder, and the list of their shards.
pub(crate) const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// All the names that Hugging Face gives a model's weights, in the order in which it looks for them.
pub(crate) const WEIGHT_FILES: [&str; 4] = [SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The files that may lie beside a model's weights and configuration. They describe its tokenizer, and its settings for
/// generation, preprocessing and pooling.
pub(crate) const COMPANIONS: [&str; 11] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    "chat_template.jinja",
    "generation_config.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
];

/// The note that holds `graph`. `None` if the graph has no outputs, as a traced session's has not: that one only
/// declares the weights, and is not saved.
fn graph_note(graph: &crate::Graph) -> crate::Result<Option<(&'static str, std::borrow::Cow<'static, str>)>> {
    graph.outputs().next().map(|_| Ok((GRAPH, graph.to_json()?.into()))).transpose()
}
