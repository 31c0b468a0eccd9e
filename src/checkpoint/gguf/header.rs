//! What comes before the values in a GGUF file.

use std::io::Read;

use serde_json::{Map, Value as Json};

use super::Gguf;
use crate::Result;
use crate::error::{bail, ensure};

/// Limits on the bytes and the values of a header. The largest vocabularies, with their merges, take a tenth of these.
const MOST_BYTES: u64 = 1 << 28;
const MOST_VALUES: u64 = 1 << 24;
const MOST_AXES: u32 = 8;
const MOST_NESTING: usize = 8;

pub(super) struct Header {
    pub metadata: Map<String, Json>,
    pub tensors: Vec<Tensor>,
    pub end: u64,
}

pub(super) struct Tensor {
    pub name: String,
    /// The tensor's sizes, outermost first. The file lists them the other way round.
    pub sizes: Vec<usize>,
    /// GGUF's number for the tensor's type.
    pub number: u32,
    /// Where its bytes start, counted from the start of the file's values.
    pub offset: u64,
}

struct Parser<R> {
    stream: R,
    position: u64,
    length: u64,
    values: u64,
}

/// Reads the `stream` of a file of this `length`.
pub(super) fn parse(stream: impl Read, length: u64) -> Result<Header> {
    let mut parser = Parser { stream, position: 0, length, values: 0 };
    ensure!(
        parser.bytes::<4>()? == Gguf::MAGIC,
        Format,
        "this is no GGUF file: name one, or the folder that has `config.json` and the weights"
    );
    let version = parser.u32()?;
    ensure!(
        !matches!(version.swap_bytes(), 2 | 3),
        Format,
        "it is big-endian: take the usual file, which is little-endian"
    );
    ensure!(
        matches!(version, 2 | 3),
        Format,
        "it has version {version} of GGUF, but 2 and 3 are read: convert the model again"
    );
    let (tensors, keys, mut metadata) = (parser.count()?, parser.count()?, Map::new());
    for _ in 0..keys {
        let (key, kind) = (parser.text()?, parser.u32()?);
        let value = parser.value(kind, 0).map_err(|error| error.within(format_args!("`{}`", key.escape_debug())))?;
        metadata.insert(key, value);
    }
    let tensors = (0..tensors).map(|_| parser.tensor()).collect::<Result<_>>()?;
    Ok(Header { metadata, tensors, end: parser.position })
}

impl<R: Read> Parser<R> {
    /// Fails unless the header can go on for so many bytes.
    fn expect(&self, count: u64) -> Result<()> {
        let (at, end) = (self.position, self.position.saturating_add(count));
        ensure!(
            end <= self.length,
            Format,
            "the file is damaged or truncated at byte {at} of its header: download it again"
        );
        ensure!(end <= MOST_BYTES, Format, "its header has more than {MOST_BYTES} bytes, which is the limit");
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.expect(bytes.len() as u64)?;
        self.position += bytes.len() as u64;
        self.stream.read_exact(bytes).or_else(|cause| bail!(Io, "it cannot be read ({cause})"))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// The number of things that follow.
    fn count(&mut self) -> Result<u64> {
        let count = self.u64()?;
        self.expect(count)?;
        self.values += count;
        ensure!(
            self.values <= MOST_VALUES,
            Format,
            "its header has more than {MOST_VALUES} values, which is the limit"
        );
        Ok(count)
    }

    /// Reads a string. It need not be valid UTF-8, since some vocabularies have tokens that are parts of characters.
    fn text(&mut self) -> Result<String> {
        let length = self.u64()?;
        self.expect(length)?;
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).into_owned())
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Json> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            9 if depth < MOST_NESTING => {
                let (kind, count) = (self.u32()?, self.count()?);
                (0..count).map(|_| self.value(kind, depth + 1)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => bail!(
                Format,
                "the file is damaged, since no value can be of the type {kind} at byte {}: download it again",
                self.position
            ),
        })
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let (name, rank) = (self.text()?, self.u32()?);
        ensure!(
            rank <= MOST_AXES,
            Format,
            "the file is damaged, since `{}` has {rank} axes: download it again",
            name.escape_debug()
        );
        let mut sizes =
            (0..rank).map(|_| Ok(usize::try_from(self.u64()?).unwrap_or(usize::MAX))).collect::<Result<Vec<_>>>()?;
        sizes.reverse();
        Ok(Tensor { name, sizes, number: self.u32()?, offset: self.u64()? })
    }
}
