//! A device's memory.

use std::ops::Range;
use std::sync::OnceLock;

use super::Device;
use super::accelerator::RemoteMemory;
use super::account::Reservation;
use crate::plan::space;
use crate::task::frame::{Memory, Region};
use crate::task::span::{Span, SpanMut};
use crate::{Error, Result};

/// Every buffer starts on a cache line.
const ALIGNMENT: usize = 64;

/// A source of memory for a [`Device`](super::Device). A closure from a size to an `Option<Box<dyn Allocation>>` is one.
pub trait Allocator: Send + Sync + 'static {
    /// At least `bytes` bytes with any contents and any alignment, or `None` if there are not that many. Dropping the
    /// allocation gives them back.
    fn allocate(&self, bytes: usize) -> Option<Box<dyn Allocation>>;
}

impl<F: Fn(usize) -> Option<Box<dyn Allocation>> + Send + Sync + 'static> Allocator for F {
    fn allocate(&self, bytes: usize) -> Option<Box<dyn Allocation>> {
        self(bytes)
    }
}

/// Bytes that an [`Allocator`] lent: a `Vec<u8>`, a memory map, or anything else that holds a slice.
pub trait Allocation: AsRef<[u8]> + AsMut<[u8]> + Send + Sync {}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + Sync> Allocation for T {}

#[derive(Default)]
pub(crate) struct Buffer {
    storage: Storage,
    len: usize,
    _charge: Option<Reservation>,
}

#[derive(Default)]
enum Storage {
    #[default]
    Empty,
    Host(Box<dyn Allocation>),
    /// The caller's own, which is used from its first byte, and counts toward no limit.
    Lent(Box<dyn Allocation>),
    Remote(Box<dyn RemoteMemory>, Downloads),
}

/// The parts of a remote buffer that have been read since it last changed: a list that grows behind a shared reference.
type Downloads = OnceLock<Box<Download>>;

struct Download {
    range: Range<usize>,
    words: Vec<u64>,
    next: Downloads,
}

impl Buffer {
    pub(super) fn on_host(len: usize, allocator: Option<&dyn Allocator>, charge: Reservation) -> Option<Self> {
        let padded = len.checked_add(ALIGNMENT - 1)?;
        let allocation = match allocator {
            Some(allocator) => allocator.allocate(padded).filter(|lent| (**lent).as_ref().len() >= padded)?,
            None => {
                let mut bytes = bytemuck::allocation::try_zeroed_vec::<u8>(padded).ok()?;
                slotgrad_kernels::prefer_huge_pages(&mut bytes);
                Box::new(bytes)
            }
        };
        Some(Self { storage: Storage::Host(allocation), len, _charge: Some(charge) })
    }

    pub(super) fn lent(memory: Box<dyn Allocation>) -> Self {
        Self { len: (*memory).as_ref().len(), storage: Storage::Lent(memory), _charge: None }
    }

    pub(super) fn remote(memory: Box<dyn RemoteMemory>, charge: Reservation) -> Self {
        Self { len: memory.remote().len, storage: Storage::Remote(memory, OnceLock::new()), _charge: Some(charge) }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_lent(&self) -> bool {
        matches!(self.storage, Storage::Lent(_))
    }

    /// Whether the kernels of `device` can use it where it lies.
    pub fn is_on(&self, device: &Device) -> bool {
        self.len == 0 || self.owner() == device.accelerator().map(|accelerator| accelerator.identity())
    }

    fn owner(&self) -> Option<usize> {
        if let Storage::Remote(memory, _) = &self.storage { Some(memory.owner()) } else { None }
    }

    /// Some of the bytes, where they lie.
    pub fn span(&self, range: Range<usize>) -> Span<'_> {
        match &self.storage {
            Storage::Empty => Span::Host(&bytemuck::cast_slice::<u64, u8>(&[])[range]),
            Storage::Host(allocation) => {
                let all = (**allocation).as_ref();
                Span::Host(&all[all.as_ptr().align_offset(ALIGNMENT)..][..self.len][range])
            }
            Storage::Lent(memory) => Span::Host(&(**memory).as_ref()[..self.len][range]),
            Storage::Remote(memory, _) => Span::Remote(memory.remote().part(range)),
        }
    }

    /// Some of the bytes, in the host's memory. Remote ones are downloaded, and kept until the buffer changes.
    pub fn read(&self, range: Range<usize>) -> Result<&[u8]> {
        let Storage::Remote(memory, first) = &self.storage else {
            return Ok(self.span(range).host().expect("it is not remote"));
        };
        let mut next = first;
        loop {
            match next.get() {
                Some(known) if known.range == range => return Ok(&bytemuck::cast_slice(&known.words)[..range.len()]),
                Some(other) => next = &other.next,
                None => {
                    let words = download(&**memory, range.clone())?;
                    // If another thread was first, the next round looks at what it has put there.
                    _ = next.set(Box::new(Download { range: range.clone(), words, next: OnceLock::new() }));
                }
            }
        }
    }

    /// All the bytes, as [`read`](Self::read) gives them.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.read(0..self.len)
    }

    pub fn floats(&self) -> Result<&[f32]> {
        self.bytes().map(bytemuck::cast_slice)
    }

    /// Changes the bytes in the host's memory.
    pub fn edit<T>(&mut self, change: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let len = self.len;
        let Some(memory) = self.remote_mut() else {
            return Ok(change(SpanMut::from(self).host().expect("it is not remote")));
        };
        let mut words = download(memory, 0..len)?;
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..len];
        let result = change(bytes);
        memory.upload(bytes).map(|()| result)
    }

    /// Replaces all the bytes.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        assert_eq!(self.len, bytes.len(), "a buffer is written whole");
        match self.remote_mut() {
            Some(memory) => memory.upload(bytes),
            None => self.edit(|own| own.copy_from_slice(bytes)),
        }
    }

    /// Replaces all the bytes with those of a buffer on any device.
    pub fn copy_from(&mut self, other: &Self) -> Result<()> {
        assert_eq!(self.len, other.len, "a buffer is copied whole");
        let Storage::Remote(source, _) = &other.storage else { return self.write(other.bytes()?) };
        match self.remote_mut() {
            Some(memory) if memory.owner() == source.owner() => memory.copy_from(source.remote()),
            Some(memory) => memory.upload(&bytemuck::cast_slice(&download(&**source, 0..other.len)?)[..other.len]),
            None => self.edit(|own| source.download(0, own))?,
        }
    }

    pub fn clear(&mut self) -> Result<()> {
        match self.remote_mut() {
            Some(memory) => memory.clear(),
            None => self.edit(|bytes| bytes.fill(0)),
        }
    }

    /// The remote memory, if the buffer has any. Cached downloads are dropped, since the caller may change the
    /// contents.
    fn remote_mut(&mut self) -> Option<&mut dyn RemoteMemory> {
        let Storage::Remote(memory, downloads) = &mut self.storage else { return None };
        let mut rest = downloads.take();
        while let Some(mut first) = rest {
            rest = first.next.take();
        }
        Some(&mut **memory)
    }
}

/// Copies a range of remote memory to the host. The result is a list of words, so that it is aligned for any element
/// type.
fn download(memory: &dyn RemoteMemory, range: Range<usize>) -> Result<Vec<u64>> {
    let len = range.len();
    let Ok(mut words) = bytemuck::allocation::try_zeroed_vec(len.div_ceil(8)) else {
        return Err(Error::out_of_memory(len, 0, format!("the host has no room to read {len} bytes from the device")));
    };
    memory.download(range.start, &mut bytemuck::cast_slice_mut(&mut words)[..len]).map(|()| words)
}

impl<'a> From<&'a Buffer> for Span<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        buffer.span(0..buffer.len)
    }
}

impl<'a> From<&'a mut Buffer> for SpanMut<'a> {
    fn from(buffer: &'a mut Buffer) -> Self {
        if let Some(memory) = buffer.remote_mut() {
            return Self::Remote(memory.remote());
        }
        Self::Host(match &mut buffer.storage {
            Storage::Host(allocation) => {
                let all = (**allocation).as_mut();
                let start = all.as_ptr().align_offset(ALIGNMENT);
                &mut all[start..][..buffer.len]
            }
            Storage::Lent(memory) => &mut (**memory).as_mut()[..buffer.len],
            _ => bytemuck::cast_slice_mut::<u64, u8>(&mut []),
        })
    }
}

/// A buffer on each device of a session. After those come any in which the caller keeps a value.
#[derive(Default)]
pub(crate) struct Arenas(Vec<Buffer>);

impl Arenas {
    /// Gives each exactly its `bytes`.
    pub fn resize(&mut self, devices: &[Device], bytes: impl Fn(usize) -> usize, purpose: &str) -> Result<()> {
        self.change(devices, |device, _| bytes(device), purpose)
    }

    /// Gives each at least its `bytes`.
    pub fn grow(&mut self, devices: &[Device], bytes: impl Fn(usize) -> usize, purpose: &str) -> Result<()> {
        self.change(devices, |device, present| bytes(device).max(present), purpose)
    }

    fn change(&mut self, devices: &[Device], bytes: impl Fn(usize, usize) -> usize, purpose: &str) -> Result<()> {
        self.0.resize_with(devices.len().max(self.0.len()), Buffer::default);
        let mut each = self.0.iter_mut().zip(devices).enumerate();
        each.try_for_each(|(index, (buffer, device))| device.resize(buffer, bytes(index, buffer.len()), purpose))
    }

    /// Lends each as the `space` of its device.
    pub fn lend<'m>(&'m mut self, memory: &mut Memory<'m>, space: fn(usize) -> usize) {
        self.0.iter_mut().enumerate().for_each(|(device, buffer)| memory.lend_mut(space(device), buffer));
    }

    /// Uses `buffer` as the arena at `position`, which must come after those of the devices.
    pub fn set(&mut self, position: usize, buffer: Buffer) {
        self.0.resize_with(self.0.len().max(position + 1), Buffer::default);
        self.0[position] = buffer;
    }

    pub fn all(&self) -> &[Buffer] {
        &self.0
    }

    /// The arena of the first device.
    pub fn first(&mut self) -> &mut Buffer {
        &mut self.0[0]
    }

    pub fn span(&self, region: Region) -> Span<'_> {
        match region.len {
            0 => Span::Host(bytemuck::cast_slice::<u64, u8>(&[])),
            len => self.0[space::index(region.space)].span(region.start..region.start + len),
        }
    }

    pub fn read(&self, region: Region) -> Result<&[u8]> {
        match self.span(region).host() {
            Some(bytes) => Ok(bytes),
            None => self.0[space::index(region.space)].read(region.start..region.start + region.len),
        }
    }
}
