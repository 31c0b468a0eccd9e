//! One safetensors file, with the version and the checksum that this library adds. `docs/formats.md` describes them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use serde_json::json;

use super::atomic::{self, unwritable};
use super::gguf;
use super::pieces::{PIECES, Pieces};
use super::stored::{Description, Stored, StoredType};
use crate::data::file::{Bytes, Reader, about};
use crate::error::{bail, ensure};
use crate::{ElementType, Error, ErrorKind, Result, f16};

/// A header that this library writes starts with this text. Eight hexadecimal digits follow, which are the checksum of
/// the rest of the file.
const SEAL: &str = r#"{"__metadata__":{"slotgrad.crc32":""#;
const DIGITS: usize = 8;
const VERSION_NOTE: &str = "slotgrad.version";
/// Only a file with [`PIECES`] is written as version 2, so that a release which knows no pieces still opens all others.
const VERSIONS: [&str; 2] = ["1", "2"];
/// The note that describes the quantized tensors, which are stored as plain bytes. It has GGUF's number for the type of
/// each, and the sizes of the weight.
const BLOCKS_NOTE: &str = "slotgrad.blocks";
/// The limit of the format's own readers.
const MAX_HEADER: usize = 100_000_000;

pub(super) struct Container {
    pub path: PathBuf,
    bytes: Bytes,
    /// Where the values start.
    start: u64,
    header: Header,
    /// The file's checksum, if it has one. It was verified when the file was opened.
    pub checksum: Option<u32>,
    /// The tensors that lie in other files.
    pieces: Pieces,
}

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "__metadata__")]
    notes: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    tensors: BTreeMap<String, Listed>,
}

/// A tensor's entry in the file's header.
#[derive(Deserialize)]
struct Listed {
    dtype: StoredType,
    shape: Vec<usize>,
    data_offsets: (usize, usize),
}

impl Header {
    /// Parses a header, and checks that its tensors fill the `found` bytes of values without gaps or overlaps.
    fn parse(json: &[u8], found: u64) -> Result<Self> {
        let damaged =
            |cause: &dyn Display| Error::new(ErrorKind::Format, format!("the file is damaged: in its header, {cause}"));
        let mut header: Self = serde_json::from_slice(json).map_err(|cause| damaged(&cause))?;
        let info = |&Listed { ref dtype, ref shape, data_offsets }: &Listed| match *dtype {
            StoredType::Known(dtype) => TensorInfo { dtype, shape: shape.clone(), data_offsets },
            // The width of its values is not known, so only its place can be checked.
            StoredType::Newer(_) | StoredType::Blocks(_) => TensorInfo {
                dtype: Dtype::U8,
                shape: vec![data_offsets.1.saturating_sub(data_offsets.0)],
                data_offsets,
            },
        };
        let tensors = header.in_order().into_iter().map(|(name, listed)| (name.clone(), info(listed)));
        let claimed = Metadata::new(None, tensors.collect()).map_err(|cause| damaged(&cause))?.data_len() as u64;
        ensure!(
            claimed == found,
            Format,
            "the file is damaged or truncated: it has {found} of {claimed} bytes of values"
        );
        let note = header.notes.as_ref().and_then(|notes| notes.get(BLOCKS_NOTE)).map_or("{}", String::as_str);
        for (name, (number, sizes)) in
            serde_json::from_str::<BTreeMap<String, (u32, Vec<usize>)>>(note).map_err(|cause| damaged(&cause))?
        {
            let (dtype, bytes) = gguf::layout(number, &sizes).map_err(|cause| damaged(&cause))?;
            let listed = header
                .tensors
                .get_mut(&name)
                .filter(|own| Some((own.data_offsets.1 - own.data_offsets.0) as u64) == bytes);
            let listed = listed.ok_or_else(|| damaged(&format_args!("the blocks of `{name}` do not fit its sizes")))?;
            (listed.dtype, listed.shape) = (dtype, sizes);
        }
        Ok(header)
    }

    fn in_order(&self) -> Vec<(&String, &Listed)> {
        let mut tensors = Vec::from_iter(&self.tensors);
        tensors.sort_by_key(|(_, listed)| listed.data_offsets);
        tensors
    }
}

impl Container {
    pub fn open(path: &Path) -> Result<Self> {
        Self::of(path, about(path, || Bytes::open(path))?)
    }

    /// The file at `path`, whose `bytes` have been opened.
    pub fn of(path: &Path, bytes: Bytes) -> Result<Self> {
        let file = Self::alone(path, bytes)?;
        let pieces = about(path, || file.note(PIECES).map(|note| Pieces::open(path, note)).transpose())?;
        Ok(Self { pieces: pieces.unwrap_or_default(), ..file })
    }

    /// Like `of`, but does not open the files of pieces that this one lists.
    pub fn alone(path: &Path, bytes: Bytes) -> Result<Self> {
        about(path, || {
            check_byte_order()?;
            let (header, start, checksum) = bytes.read(|reader| Self::parse(reader, bytes.len()))?;
            let container = Self { path: path.to_owned(), bytes, start, header, checksum, pieces: Pieces::default() };
            let version = container.note(VERSION_NOTE).unwrap_or(VERSIONS[0]);
            ensure!(
                VERSIONS.contains(&version),
                Format,
                "it has format version {version}, but this slotgrad reads up to {}: update it",
                VERSIONS[1]
            );
            Ok(container)
        })
    }

    /// Gives the header, where the values start, and the checksum if there is one. The file ends at `end`.
    fn parse(reader: &mut Reader, end: u64) -> Result<(Header, u64, Option<u32>)> {
        let opening = reader.copy(0..end.min(1 << 12))?;
        let Some((length, rest)) = opening.split_first_chunk::<8>() else { bail!(Format, "the file is truncated") };
        let mut checksum = None;
        if rest.starts_with(SEAL.as_bytes()) {
            let (digits, mut hasher) = (rest[SEAL.len()..].get(..DIGITS), crc32fast::Hasher::new());
            reader.for_each_piece((8 + SEAL.len() + DIGITS) as u64..end, |piece| {
                hasher.update(piece);
                Ok(())
            })?;
            let is_whole = digits == Some(format!("{:08x}", checksum.insert(hasher.finalize())).as_bytes());
            ensure!(is_whole, Format, "the file is damaged or truncated, since its checksum is wrong");
        }
        let is_json = rest.trim_ascii_start().starts_with(b"{");
        ensure!(is_json, Format, "this is not a safetensors file: {}", advice(&opening));
        let length = u64::from_le_bytes(*length);
        ensure!(
            length <= end - 8,
            Format,
            "the file is damaged or truncated: its header claims {length} bytes, which it lacks"
        );
        ensure!(length <= MAX_HEADER as u64, Format, "its header has {length} bytes, and the limit is {MAX_HEADER}");
        let start = 8 + length;
        Ok((Header::parse(reader.slice(8..start)?, end - start)?, start, checksum))
    }

    pub fn note(&self, key: &str) -> Option<&str> {
        self.header.notes.as_ref()?.get(key).map(String::as_str)
    }

    /// The notes, if another program wrote them.
    pub fn foreign_notes(&self) -> impl Iterator<Item = (&str, &str)> {
        let notes = self.header.notes.iter().filter(|notes| !notes.contains_key(VERSION_NOTE));
        notes.flatten().map(|(key, text)| (&**key, &**text))
    }

    /// The names of the tensors, in the order of their values in the file.
    pub fn names(&self) -> Vec<String> {
        self.header.in_order().into_iter().map(|(name, _)| name).chain(self.pieces.names()).cloned().collect()
    }

    pub fn describe(&self, name: &str) -> Option<Description> {
        let own = self.header.tensors.get(name);
        own.map(|own| Description::new(own.dtype.clone(), own.shape.clone())).or_else(|| self.pieces.describe(name))
    }

    /// A copy of a tensor's bytes, as they were when the file was opened. An error does not name the file.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let Some(Listed { data_offsets: (first, end), .. }) = self.header.tensors.get(name) else {
            return self.pieces.read(name);
        };
        self.bytes.read(|reader| reader.copy(self.start + *first as u64..self.start + *end as u64))
    }
}

fn advice(bytes: &[u8]) -> &'static str {
    match bytes {
        _ if bytes.starts_with(b"version https://git-lfs") => "it only points to one, so run `git lfs pull`",
        _ => "it is of another kind, or damaged",
    }
}

pub(super) fn check_byte_order() -> Result<()> {
    ensure!(cfg!(target_endian = "little"), Device, "files of weights need a little-endian machine");
    Ok(())
}

/// A tensor that is to be written as `element`.
pub(super) struct Outgoing<'a> {
    pub name: String,
    pub stored: Stored<'a>,
    pub element: ElementType,
}

impl<'a> Outgoing<'a> {
    pub fn as_it_is(name: String, stored: Stored<'a>) -> Self {
        Self { name, element: stored.description.element().expect("a session's tensors have element types"), stored }
    }

    pub fn bytes(&self) -> usize {
        self.element.bytes_of(self.stored.description.sizes.iter().product())
    }

    fn with_values(&self, consume: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let Self { name, stored, element } = self;
        if stored.description.is_plain(*element) {
            return consume(stored.bytes);
        }
        let mut words = vec![0u64; self.bytes().div_ceil(8)];
        let values = &mut bytemuck::cast_slice_mut(&mut words)[..self.bytes()];
        stored.convert(*element, values);
        if !stored.description.has(Dtype::F16) && *element == ElementType::F16 {
            let after = values.as_chunks().0.iter().filter(|&&bytes| f16::from_le_bytes(bytes).is_infinite()).count();
            let before = || {
                let mut wide = vec![0f32; values.len() / 2];
                stored.convert(ElementType::F32, bytemuck::cast_slice_mut(&mut wide));
                wide.iter().filter(|value| value.is_infinite()).count()
            };
            ensure!(
                after == 0 || before() == after,
                Setting,
                "`{name}` has a value too large for f16: save bf16 or f32"
            );
        }
        consume(values)
    }
}

/// A file that is ready to be written. The same tensors and notes give the same bytes.
pub(super) struct Sealed<'a> {
    /// The part of the header that follows the checksum.
    header: String,
    tensors: Vec<Outgoing<'a>>,
    pub checksum: u32,
}

impl<'a> Sealed<'a> {
    // The header is written by hand, because the `safetensors` crate would write the notes in a random order.
    pub fn new(mut tensors: Vec<Outgoing<'a>>, notes: &BTreeMap<&str, Cow<str>>) -> Result<Self> {
        check_byte_order()?;
        // With the widest first, every tensor is aligned.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.element.bytes()));
        // `transformers` refuses a file that does not say whose layouts it has.
        let version = VERSIONS[usize::from(notes.contains_key(PIECES))];
        let mut header = format!(r#"","{VERSION_NOTE}":"{version}","format":"pt""#);
        header.extend(notes.iter().map(|(key, text)| format!(",{}:{}", json!(key), json!(text))));
        let blocks = tensors
            .iter()
            .filter_map(|own| Some((&own.name, (gguf::block_number(own.element)?, &own.stored.description.sizes))));
        let blocks = Some(BTreeMap::from_iter(blocks)).filter(|blocks| !blocks.is_empty());
        header.extend(blocks.map(|blocks| format!(r#","{BLOCKS_NOTE}":{}"#, json!(json!(blocks).to_string()))));
        header.push('}');
        let mut end = 0;
        for tensor in &tensors {
            let data_offsets = (end, end + tensor.bytes());
            let info = match tensor.element.into() {
                StoredType::Known(dtype) => {
                    TensorInfo { dtype, shape: tensor.stored.description.sizes.clone(), data_offsets }
                }
                _ => TensorInfo { dtype: Dtype::U8, shape: vec![tensor.bytes()], data_offsets },
            };
            header += &format!(",{}:{}", json!(tensor.name), json!(info));
            end = data_offsets.1;
        }
        header.push('}');
        let length = SEAL.len() + DIGITS + header.len();
        ensure!(
            length < MAX_HEADER,
            Size,
            "the graph and the notes have {length} bytes, and the limit is {MAX_HEADER}"
        );
        header += &" ".repeat(length.next_multiple_of(8) - length);

        let mut hasher = crc32fast::Hasher::new();
        hasher.update(header.as_bytes());
        for tensor in &tensors {
            tensor.with_values(|values| {
                hasher.update(values);
                Ok(())
            })?;
        }
        Ok(Self { header, tensors, checksum: hasher.finalize() })
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        atomic::write(path, |file| {
            let header = format!("{SEAL}{:08x}{}", self.checksum, self.header);
            let mut write = |bytes: &[u8]| file.write_all(bytes).map_err(unwritable);
            write(&(header.len() as u64).to_le_bytes())?;
            write(header.as_bytes())?;
            self.tensors.iter().try_for_each(|tensor| tensor.with_values(&mut write))
        })
    }
}
