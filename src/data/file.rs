//! The bytes of a user's file.
//!
//! Another program may rewrite a file at any time. A memory map would then show other values, or end the process with
//! SIGBUS. So a large file is read piece by piece through its handle, and each read ends with a check that the file is
//! still the one that was opened. A file that is deleted, or replaced by renaming, stays readable through the handle.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime};

use flate2::bufread::MultiGzDecoder;

use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

pub(super) const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// The most bytes that are unpacked into memory, or read from a pipe.
pub(super) const MAX_UNPACKED: u64 = 1 << 34;

/// Smaller files are read at once, which leaves them free to be changed.
const MIN_LEFT_ON_DISK: u64 = 1 << 24;

/// How much of a large file is read at a time.
pub(crate) const PIECE: usize = 1 << 20;

/// To read this many bytes that are not needed costs about as much as another call of the system.
const MAX_GAP: u64 = 1 << 12;

pub(crate) enum Bytes {
    InMemory(Vec<u8>),
    OnDisk(File, Stamp),
}

/// What a write to a file changes, and renaming or deleting it does not.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stamp {
    length: u64,
    modified: Option<SystemTime>,
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self { length: metadata.len(), modified: metadata.modified().ok() }
    }
}

impl Stamp {
    fn of(file: &File) -> Result<Self> {
        file.metadata().map(Self::from).map_err(unreadable)
    }

    #[cfg(feature = "images")]
    pub fn at(path: &Path) -> Result<Self> {
        path.metadata().map(Self::from).map_err(unreadable)
    }

    /// Refuses a file that had this stamp, and `now` has another.
    pub fn check(self, now: Self) -> Result<()> {
        let fix = "open it again, and write new data under another name";
        ensure!(self == now, Io, "the file was changed while it was in use: {fix}");
        Ok(())
    }

    /// A file system's clock moves in ticks, and a second write within the tick of the first leaves the stamp as it
    /// was. So a file that was written a moment ago is not read until that tick is over.
    pub fn wait_for_next_tick(self) {
        let Some(modified) = self.modified else { return };
        let counts_seconds = modified.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|time| time.subsec_nanos() == 0);
        let tick = if counts_seconds { Duration::from_secs(2) } else { Duration::from_millis(20) };
        thread::sleep(tick.saturating_sub(modified.elapsed().unwrap_or(tick)));
    }
}

impl Bytes {
    /// Keeps a large file open, and reads anything else. An error does not name the file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_from(path, MIN_LEFT_ON_DISK)
    }

    /// The same, where a file of so many bytes counts as `large`.
    pub fn open_from(path: &Path, large: u64) -> Result<Self> {
        ensure!(!path.is_dir(), Io, "this is a folder: name a file in it");
        let file = File::open(path).map_err(unreadable)?;
        let stamp = Stamp::of(&file)?;
        // A pipe has no length, and neither has a file that the system makes up as it is read.
        if stamp.length == 0 || !file.metadata().map_err(unreadable)?.is_file() {
            return read_all(file).map(Self::InMemory);
        }
        let bytes = Self::OnDisk(file, stamp);
        if stamp.length < large {
            return bytes.into_vec().map(Self::InMemory);
        }
        stamp.wait_for_next_tick();
        Ok(bytes)
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::InMemory(bytes) => bytes.len() as u64,
            Self::OnDisk(_, stamp) => stamp.length,
        }
    }

    /// Gives the result of `work`, unless the file has changed, in which case `work` may have seen anything.
    pub fn read<T>(&self, work: impl FnOnce(&mut Reader) -> Result<T>) -> Result<T> {
        let result = work(&mut Reader { bytes: self, position: 0, buffer: Vec::new() });
        if let Self::OnDisk(file, stamp) = self {
            stamp.check(Stamp::of(file)?)?;
        }
        result
    }

    pub fn into_vec(self) -> Result<Vec<u8>> {
        match self {
            Self::InMemory(bytes) => Ok(bytes),
            Self::OnDisk(..) => self.read(|reader| reader.copy(0..self.len())),
        }
    }

    /// The contents, if these bytes are gzipped, and else the bytes themselves.
    pub fn unpacked(self) -> Result<Vec<u8>> {
        let unpacked = self.read(|reader| {
            let is_packed = reader.starts_with(&GZIP_MAGIC)?;
            is_packed.then(|| read_all(MultiGzDecoder::new(reader.buffered()))).transpose()
        })?;
        unpacked.map_or_else(|| self.into_vec(), Ok)
    }
}

fn read_all(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let count = reader.take(MAX_UNPACKED + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    ensure!(count as u64 <= MAX_UNPACKED, Format, "it holds more than 16 GiB, the limit: unpack it to a file first");
    Ok(bytes)
}

/// Reads [`Bytes`] as a stream, or by ranges that lie within them. Many threads can each have one.
pub(crate) struct Reader<'a> {
    bytes: &'a Bytes,
    /// Of the stream.
    position: u64,
    buffer: Vec<u8>,
}

impl Reader<'_> {
    pub fn starts_with(&mut self, start: &[u8]) -> Result<bool> {
        Ok(self.slice(0..self.bytes.len().min(start.len() as u64))? == start)
    }

    pub fn slice(&mut self, range: Range<u64>) -> Result<&[u8]> {
        match self.bytes {
            Bytes::InMemory(bytes) => Ok(&bytes[range.start as usize..range.end as usize]),
            Bytes::OnDisk(..) => {
                self.buffer.resize((range.end - range.start) as usize, 0);
                let mut stream = Reader { bytes: self.bytes, position: range.start, buffer: Vec::new() };
                stream.read_exact(&mut self.buffer).map_err(unreadable)?;
                Ok(&self.buffer)
            }
        }
    }

    /// A range of any length, in memory of its own.
    pub fn copy(&mut self, range: Range<u64>) -> Result<Vec<u8>> {
        let (mut bytes, length) = (Vec::new(), range.end - range.start);
        let has_room = usize::try_from(length).is_ok_and(|length| bytes.try_reserve_exact(length).is_ok());
        ensure!(has_room, Memory, "{length} bytes of it must be read at once, and there is no memory for them");
        self.for_each_piece(range, |piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Shows a range of any length. Each piece but the last has [`PIECE`] bytes.
    pub fn for_each_piece(&mut self, range: Range<u64>, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let end = range.end;
        range.step_by(PIECE).try_for_each(|start| visit(self.slice(start..end.min(start + PIECE as u64))?))
    }

    /// The `width` bytes at each of `offsets`, one after another. Those that lie close together are read together.
    pub fn gather(&mut self, offsets: impl Iterator<Item = u64>, width: usize) -> Result<Vec<u8>> {
        let mut wanted = Vec::from_iter(offsets.enumerate());
        if matches!(self.bytes, Bytes::OnDisk(..)) {
            wanted.sort_by_key(|&(_, offset)| offset);
        }
        let mut gathered = vec![0; wanted.len() * width];
        let is_close = |left: u64, right: u64| {
            (left..left + MAX_GAP).contains(&right) && left / PIECE as u64 == right / PIECE as u64
        };
        for run in wanted.chunk_by(|left, right| is_close(left.1, right.1)) {
            let (first, last) = (run[0].1, run[run.len() - 1].1);
            let bytes = self.slice(first..last + width as u64)?;
            for &(index, offset) in run {
                gathered[index * width..][..width].copy_from_slice(&bytes[(offset - first) as usize..][..width]);
            }
        }
        Ok(gathered)
    }

    pub fn buffered(&mut self) -> impl BufRead + Seek {
        BufReader::with_capacity(1 << 16, self)
    }

    pub fn position(&self) -> u64 {
        self.position
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let count = match self.bytes {
            Bytes::InMemory(bytes) => (&bytes[self.position.min(self.bytes.len()) as usize..]).read(target)?,
            #[cfg(unix)]
            Bytes::OnDisk(file, _) => std::os::unix::fs::FileExt::read_at(file, target, self.position)?,
            #[cfg(windows)]
            Bytes::OnDisk(file, _) => std::os::windows::fs::FileExt::seek_read(file, target, self.position)?,
            #[cfg(not(any(unix, windows)))]
            Bytes::OnDisk(file, _) => {
                // There is one thread here, so nothing else moves the handle.
                let mut file: &File = file;
                file.seek(SeekFrom::Start(self.position)).and_then(|_| file.read(target))?
            }
        };
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.bytes.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

pub(crate) fn unreadable(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::new(ErrorKind::Format, "the file is truncated: download it again"),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => {
            Error::new(ErrorKind::Format, format!("the file is damaged ({cause}): download it again"))
        }
        io::ErrorKind::NotFound => Error::new(ErrorKind::Io, "there is no such file or folder: check the path"),
        _ => Error::new(ErrorKind::Io, format!("the file cannot be read: {cause}")),
    }
}

/// Names the file in any error of `work`.
pub(crate) fn about<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|error| error.within(path.display()))
}
