//! One range of addresses over many buffers.
//!
//! The range is cut into chunks of the largest size that can be bound, and each buffer backs the start of one chunk. A large
//! allocation has consecutive chunks to itself. Small ones share buffers, so that one dispatch reaches many weights. No chunk is
//! used twice, so a dispatch that is kept is valid for as long as its addresses are.

use std::collections::BTreeMap;
use std::ops::Range;

use wgpu::BufferUsages;

use super::adapter::Context;
use crate::Result;
use crate::device::accelerator::RemoteMemory;
use crate::error::lock;
use crate::task::span::Remote;

const ALIGNMENT: usize = 256;
/// Allocations up to this size have shared buffers of their own. Counts, rates and tables then take few bindings.
const TINY: usize = 16 << 10;
/// A new shared buffer is as large as those before it together, within these bounds.
const SHARED: Range<usize> = 1 << 20..256 << 20;

#[derive(Default)]
pub(super) struct Heap {
    chunks: BTreeMap<u64, wgpu::Buffer>,
    /// The number of the latest chunk. That of 0 stays empty, since the address 0 means none.
    last: u64,
    shared: Vec<Shared>,
}

struct Shared {
    chunk: u64,
    is_for_tiny: bool,
    bytes: usize,
    /// The ends of the free ranges, by their starts.
    free: BTreeMap<usize, usize>,
}

impl Shared {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let (&start, &end) = self.free.iter().find(|(start, end)| *end - *start >= bytes)?;
        self.free.remove(&start);
        self.free.extend((start + bytes < end).then_some((start + bytes, end)));
        Some(start)
    }

    fn give_back(&mut self, Range { start, end }: Range<usize>) {
        let before = self.free.range(..start).next_back().filter(|(_, own)| **own == start).map(|(start, _)| *start);
        let end = self.free.remove(&end).unwrap_or(end);
        self.free.insert(before.unwrap_or(start), end);
    }
}

impl Heap {
    pub fn buffer(&self, chunk: u64) -> &wgpu::Buffer {
        self.chunks.get(&chunk).expect("an address is that of a live allocation")
    }

    /// The first of some new chunks that hold so many bytes.
    fn grow(&mut self, context: &Context, bytes: usize) -> Result<Option<u64>> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let sizes = (0..bytes).step_by(context.chunk_bytes).map(|start| context.chunk_bytes.min(bytes - start));
        let buffers: Option<Vec<_>> = sizes.map(|size| context.buffer(size, usage, false)).collect::<Result<_>>()?;
        Ok(buffers.map(|buffers| {
            let first = self.last + 1;
            self.last += buffers.len() as u64;
            self.chunks.extend((first..).zip(buffers));
            first
        }))
    }

    fn allocate(&mut self, context: &Context, bytes: usize) -> Result<Option<u64>> {
        let (address, is_tiny) =
            (|chunk: u64, start: usize| chunk * context.chunk_bytes as u64 + start as u64, bytes <= TINY);
        let most = SHARED.end.min(context.chunk_bytes);
        if bytes > most / 4 {
            return Ok(self.grow(context, bytes)?.map(|chunk| address(chunk, 0)));
        }
        let mut held = 0;
        for own in self.shared.iter_mut().filter(|own| own.is_for_tiny == is_tiny) {
            held += own.bytes;
            if let Some(start) = own.take(bytes) {
                return Ok(Some(address(own.chunk, start)));
            }
        }
        // Where there is no room for more, the allocation alone may fit.
        for size in [held.max(4 * bytes).max(SHARED.start).min(most), bytes] {
            if let Some(chunk) = self.grow(context, size)? {
                let free = BTreeMap::from_iter((bytes < size).then_some((bytes, size)));
                self.shared.push(Shared { chunk, is_for_tiny: is_tiny, bytes: size, free });
                return Ok(Some(address(chunk, 0)));
            }
        }
        Ok(None)
    }

    /// Gives the buffers that are no longer needed.
    fn free(&mut self, context: &Context, address: u64, bytes: usize) -> Vec<wgpu::Buffer> {
        let (first, start) = context.locate(address);
        if let Some(position) = self.shared.iter().position(|own| own.chunk == first) {
            let own = &mut self.shared[position];
            own.give_back(start..start + bytes);
            if own.free.get(&0) != Some(&own.bytes) {
                return Vec::new();
            }
            self.shared.remove(position);
        }
        (first..first + bytes.div_ceil(context.chunk_bytes) as u64)
            .filter_map(|chunk| self.chunks.remove(&chunk))
            .collect()
    }
}

impl Context {
    /// The chunk of an address, and its offset there.
    pub fn locate(&self, address: u64) -> (u64, usize) {
        (address / self.chunk_bytes as u64, (address % self.chunk_bytes as u64) as usize)
    }

    /// Cuts some bytes into pieces of at most `most` that each lie in one buffer. Each comes as that buffer, its offset there, and
    /// its place among the bytes.
    pub fn pieces(&self, Remote { address, len }: Remote, most: usize) -> Vec<(wgpu::Buffer, u64, Range<usize>)> {
        let (heap, mut done, mut all) = (lock(&self.heap), 0, Vec::new());
        while done < len {
            let (chunk, start) = self.locate(address + done as u64);
            let end = done + most.min(len - done).min(self.chunk_bytes - start);
            all.push((heap.buffer(chunk).clone(), start as u64, done..end));
            done = end;
        }
        all
    }
}

/// An allocation.
pub(super) struct Memory {
    context: &'static Context,
    remote: Remote,
}

fn padded(bytes: usize) -> usize {
    bytes.max(1).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

impl Memory {
    /// `None` if there is no room.
    pub fn new(context: &'static Context, len: usize) -> Result<Option<Self>> {
        Ok(lock(&context.heap)
            .allocate(context, padded(len))?
            .map(|address| Self { context, remote: Remote { address, len } }))
    }

    /// Memory for the device's own use.
    pub fn own(context: &'static Context, len: usize) -> Result<Self> {
        Self::new(context, len)?.ok_or_else(|| crate::gpu::no_room(&context.adapter.name, len))
    }
}

/// All of an allocation's bytes up to a whole word, which copies need.
fn in_words(all: Remote) -> Remote {
    Remote { len: all.len.next_multiple_of(4), ..all }
}

impl RemoteMemory for Memory {
    fn remote(&self) -> Remote {
        self.remote
    }

    fn owner(&self) -> usize {
        self.context.identity()
    }

    fn download(&self, start: usize, to: &mut [u8]) -> Result<()> {
        self.context.download(self.remote.part(start..start + to.len()), to)
    }

    fn upload(&mut self, from: &[u8]) -> Result<()> {
        self.context.send(self.remote, &[(0, from)])
    }

    fn copy_from(&mut self, from: Remote) -> Result<()> {
        self.context.copy(in_words(from), in_words(self.remote))
    }

    fn clear(&mut self) -> Result<()> {
        self.context.clear(in_words(self.remote))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let unused = lock(&self.context.heap).free(self.context, self.remote.address, padded(self.remote.len));
        // Dispatches that are kept would hold on to the buffers. What has been submitted goes on using them until it ends.
        if !unused.is_empty() {
            _ = self.context.submit();
            unused.iter().for_each(wgpu::Buffer::destroy);
        }
    }
}
