//! The files that hold a model's tensors, of any format, and the index that lists them.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::container::{Container, check_byte_order};
use super::gguf::Gguf;
use super::stored::Description;
use super::torch::TorchFile;
use crate::data::file::{Bytes, about};
use crate::data::read_text;
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

pub(super) enum Shard {
    Safetensors(Container),
    Torch(TorchFile),
    Gguf(Gguf),
    /// Tensors that another reader has located, with the path of the model that they belong to.
    #[cfg(feature = "onnx")]
    Listed(std::path::PathBuf, BTreeMap<String, super::listed::Listed>),
}

impl Shard {
    /// Opens a file. Its contents decide its format, and its name does not.
    pub fn open(path: &Path) -> Result<Self> {
        Self::of(path, about(path, || Bytes::open(path))?)
    }

    /// Opens `bytes` as a file. `path` is the name that errors give it.
    pub fn of(path: &Path, bytes: Bytes) -> Result<Self> {
        let opening = about(path, || bytes.read(|reader| reader.copy(0..bytes.len().min(8))))?;
        if opening.starts_with(Gguf::MAGIC) {
            return Gguf::of(path, bytes).map(Self::Gguf);
        } else if !TorchFile::recognizes(&opening) {
            return Container::of(path, bytes).map(Self::Safetensors);
        }
        about(path, || check_byte_order().and_then(|()| TorchFile::open(path, bytes))).map(Self::Torch)
    }

    pub fn container(&self) -> Option<&Container> {
        if let Self::Safetensors(container) = self { Some(container) } else { None }
    }

    /// The name of each tensor, paired with the first name under which the same tensor is stored. The two differ for a
    /// tied weight.
    pub fn names(&self) -> Vec<(String, String)> {
        match self {
            Self::Safetensors(file) => file.names().into_iter().map(|name| (name.clone(), name)).collect(),
            Self::Torch(file) => file.names.clone(),
            Self::Gguf(file) => file.names().map(|name| (name.to_owned(), name.to_owned())).collect(),
            #[cfg(feature = "onnx")]
            Self::Listed(_, all) => all.keys().map(|name| (name.clone(), name.clone())).collect(),
        }
    }

    pub fn describe(&self, name: &str) -> Option<Description> {
        match self {
            Self::Safetensors(file) => file.describe(name),
            Self::Torch(file) => file.describe(name),
            Self::Gguf(file) => file.describe(name),
            #[cfg(feature = "onnx")]
            Self::Listed(_, all) => all.get(name).map(super::listed::Listed::describe),
        }
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        match self {
            Self::Safetensors(file) => about(&file.path, || file.read(name)),
            Self::Torch(file) => about(&file.path, || file.read(name)),
            Self::Gguf(file) => about(&file.path, || file.read(name)),
            #[cfg(feature = "onnx")]
            Self::Listed(path, all) => about(path, || all[name].read()),
        }
    }
}

/// Hugging Face's index of shards.
#[derive(Deserialize)]
pub(crate) struct Index {
    /// The file of each tensor.
    pub weight_map: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) metadata: serde_json::Value,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        about(path, || {
            let index: Self = serde_json::from_str(&text)
                .map_err(|cause| Error::new(ErrorKind::Format, format!("this is not an index of shards: {cause}")))?;
            for file in index.weight_map.values() {
                let is_beside = Path::new(file).file_name().is_some_and(|name| name == &**file);
                ensure!(
                    is_beside && [".safetensors", ".bin"].iter().any(|ending| file.ends_with(ending)),
                    Format,
                    "`{file}` is no file of weights beside it, and an index may list no other"
                );
            }
            Ok(index)
        })
    }
}
