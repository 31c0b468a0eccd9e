//! GGUF, the format of llama.cpp. `docs/pretrained.md` says how much of it is read.

mod header;
mod model;
mod vocabulary;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

pub(crate) use model::open_model;
use safetensors::Dtype;
use serde_json::Value as Json;
use slotgrad_kernels::BlockType;
pub(crate) use vocabulary::tokenizer_files;

use super::container::check_byte_order;
use super::stored::{Description, StoredType};
use crate::data::file::{Bytes, about};
use crate::error::{bail, ensure};
use crate::{ElementType, Result};

/// The types of tensor that are read, by their numbers.
const PLAIN: [(u32, Dtype); 8] = [
    (0, Dtype::F32),
    (1, Dtype::F16),
    (24, Dtype::I8),
    (25, Dtype::I16),
    (26, Dtype::I32),
    (27, Dtype::I64),
    (28, Dtype::F64),
    (30, Dtype::BF16),
];
const BLOCKS: [(u32, BlockType); 12] = [
    (2, BlockType::Q4_0),
    (3, BlockType::Q4_1),
    (6, BlockType::Q5_0),
    (7, BlockType::Q5_1),
    (8, BlockType::Q8_0),
    (10, BlockType::Q2_K),
    (11, BlockType::Q3_K),
    (12, BlockType::Q4_K),
    (13, BlockType::Q5_K),
    (14, BlockType::Q6_K),
    (20, BlockType::IQ4_NL),
    (23, BlockType::IQ4_XS),
];

pub(super) fn block_number(element: ElementType) -> Option<u32> {
    BLOCKS.iter().find(|(_, kind)| ElementType::Blocks(*kind) == element).map(|(number, _)| *number)
}

/// The type with this `number` and, if it is one that is read, the bytes of a tensor of these `sizes`.
pub(super) fn layout(number: u32, sizes: &[usize]) -> Result<(StoredType, Option<u64>)> {
    let Some(count) = sizes
        .iter()
        .try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))
        .filter(|&count| count as u64 <= 1 << 48)
    else {
        bail!(Format, "no tensor can have the sizes {sizes:?}")
    };
    let count = if sizes.contains(&0) { 0 } else { count };
    if let Some(&(_, dtype)) = PLAIN.iter().find(|(own, _)| *own == number) {
        return Ok((StoredType::Known(dtype), Some(count as u64 * dtype.bitsize() as u64 / 8)));
    }
    let Some(&(_, kind)) = BLOCKS.iter().find(|(own, _)| *own == number) else {
        return Ok((StoredType::Newer(format!("unsupported gguf type {number}")), None));
    };
    ensure!(
        sizes.last().is_some_and(|row| row.is_multiple_of(kind.count())),
        Format,
        "the rows of {sizes:?} are not whole blocks of {kind}"
    );
    Ok((StoredType::Blocks(kind), Some(kind.bytes_of(count) as u64)))
}

pub(super) struct Gguf {
    pub path: PathBuf,
    bytes: Bytes,
    /// The file's metadata, as a JSON object.
    metadata: Json,
    /// The tensors by name. Each has its place in the file, if this library can read its type.
    tensors: BTreeMap<String, (Description, Option<Range<u64>>)>,
}

impl Gguf {
    pub const MAGIC: &[u8] = b"GGUF";

    fn open(path: &Path) -> Result<Self> {
        Self::of(path, about(path, || Bytes::open(path))?)
    }

    /// The file at `path`, whose `bytes` have been opened.
    pub fn of(path: &Path, bytes: Bytes) -> Result<Self> {
        about(path, || {
            check_byte_order()?;
            let header = bytes.read(|reader| header::parse(reader.buffered(), bytes.len()))?;
            let (metadata, mut tensors) = (Json::Object(header.metadata), BTreeMap::new());
            let is_whole = metadata["split.count"].as_u64().is_none_or(|count| count <= 1);
            ensure!(is_whole, Format, "it is one part of several: join them with `llama-gguf-split --merge`");
            let alignment = metadata.get("general.alignment").map_or(Some(32), Json::as_u64);
            let Some(alignment) = alignment.filter(|own| own.is_power_of_two() && *own < 1 << 32) else {
                bail!(Format, "the file is damaged: its `general.alignment` is no power of two")
            };
            for header::Tensor { name, sizes, number, offset } in header.tensors {
                let (dtype, length) = layout(number, &sizes)
                    .map_err(|error| error.within(format_args!("the file is damaged at `{name}`")))?;
                let first = header.end.next_multiple_of(alignment).saturating_add(offset);
                let place = length.map(|length| first..first.saturating_add(length));
                let is_inside = place.as_ref().map_or(first, |place| place.end) <= bytes.len();
                ensure!(
                    is_inside,
                    Format,
                    "the file is damaged or truncated, since `{name}` lies beyond its end: download it again"
                );
                ensure!(!tensors.contains_key(&name), Format, "the file is damaged: it has `{name}` twice");
                tensors.insert(name, (Description::new(dtype, sizes), place));
            }
            Ok(Self { path: path.to_owned(), bytes, metadata, tensors })
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn describe(&self, name: &str) -> Option<Description> {
        self.tensors.get(name).map(|(description, _)| description.clone())
    }

    /// A copy of a tensor's bytes. An error does not name the file.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let Some((_, Some(place))) = self.tensors.get(name) else {
            bail!(Name, "there is no tensor `{name}` of a type that is read")
        };
        self.bytes.read(|reader| reader.copy(place.clone()))
    }
}
