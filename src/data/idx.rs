//! The IDX format of MNIST and its relatives: two zero bytes, a type, a rank, big-endian sizes, then the values.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use crate::error::{bail, ensure};
use crate::{Error, ErrorKind, Result};

const UNSIGNED_BYTE: u8 = 0x08;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// The most values that a file may claim.
const MAX_VALUES: u64 = 1 << 32;

/// The `RANK` sizes and the values of a file of bytes, gzipped or not. `what` says what it should hold.
pub(super) fn read<const RANK: usize>(path: &Path, what: &str) -> Result<([usize; RANK], Vec<u8>)> {
    open(path).map_err(unreadable).and_then(|file| parse(file, what)).map_err(|error| error.within(path.display()))
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(if file.fill_buf()?.starts_with(&GZIP_MAGIC) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

fn unreadable(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::new(ErrorKind::Format, "the file is truncated: download it again"),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => {
            Error::new(ErrorKind::Format, format!("the file is damaged ({cause}): download it again"))
        }
        _ => Error::new(ErrorKind::Io, format!("the file cannot be read: {cause}")),
    }
}

fn parse<const RANK: usize>(mut file: impl Read, what: &str) -> Result<([usize; RANK], Vec<u8>)> {
    let mut word = || {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).map(|()| bytes).map_err(unreadable)
    };
    let [0, 0, element, rank] = word()? else {
        bail!(Format, "this is not an IDX file, which starts with two zero bytes")
    };
    ensure!(
        element == UNSIGNED_BYTE,
        Format,
        "its values have the type {element:#04x}, but {what} must be unsigned bytes"
    );
    ensure!(usize::from(rank) == RANK, Format, "it has {rank} axes, but {what} have {RANK}: are two files swapped?");
    let mut sizes = [0; RANK];
    for size in &mut sizes {
        *size = u32::from_be_bytes(word()?) as usize;
    }
    let count = sizes.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64));
    ensure!(count <= MAX_VALUES, Format, "its header claims the sizes {sizes:?}, which is more than 2^32 values");
    ensure!(count > 0, Format, "it has the sizes {sizes:?}, so it holds no {what}");
    // The vector grows with what is really there, so a false header allocates nothing.
    let mut values = Vec::new();
    let found = file.take(count + 1).read_to_end(&mut values).map_err(unreadable)? as u64;
    ensure!(
        found >= count,
        Format,
        "the file is truncated: its header promises {count} values, but it holds {found}; download it again"
    );
    ensure!(
        found == count,
        Format,
        "the file holds more than the {count} values that its header promises: download it again"
    );
    Ok((sizes, values))
}
