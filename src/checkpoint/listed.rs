//! Tensors whose types and places another reader has found, as that of ONNX models does.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use super::WeightFile;
use super::shards::Shard;
use super::stored::{Description, StoredType};
use crate::Result;
use crate::data::file::Bytes;

/// A row-major tensor in a range of a file, or of bytes in memory.
#[derive(Clone)]
pub(crate) struct Listed {
    pub dtype: Dtype,
    pub sizes: Vec<usize>,
    pub file: Arc<Bytes>,
    pub range: Range<u64>,
}

impl Listed {
    pub fn read(&self) -> Result<Vec<u8>> {
        self.file.read(|reader| reader.copy(self.range.clone()))
    }

    pub(super) fn describe(&self) -> Description {
        Description::new(StoredType::Known(self.dtype), self.sizes.clone())
    }
}

impl WeightFile {
    /// These tensors, as if the file at `path` had nothing else.
    pub(crate) fn listing(path: &Path, tensors: BTreeMap<String, Listed>) -> Self {
        Self::of(path.to_owned(), Shard::Listed(path.to_owned(), tensors))
    }
}
