//! The GPU's memory, pinned memory of the host, and copies.

use std::{ptr, slice};

use cudarc::driver::sys::{self, CUmemPool_attribute as PoolAttribute, CUresult};

use super::error::{Status, call};
use super::gpu::Context;
use super::{Event, Gpu, Result, Stream};

/// The driver's pool, from which a GPU's allocations come.
pub(super) struct Pool(sys::CUmemoryPool);

// SAFETY: the driver lets any thread use a pool.
unsafe impl Send for Pool {}
// SAFETY: and several at once.
unsafe impl Sync for Pool {}

impl Pool {
    /// It keeps what is freed. By default it would give that back at each wait, and map it again for the next plan.
    pub fn of(context: Context, device: sys::CUdevice) -> Result<Self> {
        let (mut pool, mut kept) = (ptr::null_mut(), u64::MAX);
        context.enter()?;
        // SAFETY: the first call writes one handle, and the second reads one `u64`.
        unsafe {
            call!(sys::cuDeviceGetDefaultMemPool(&mut pool, device))?;
            call!(sys::cuMemPoolSetAttribute(
                pool,
                PoolAttribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                (&raw mut kept).cast()
            ))?;
        }
        Ok(Self(pool))
    }

    /// The bytes that it keeps.
    pub fn idle(&self) -> Result<usize> {
        let bytes = |attribute| {
            let mut value = 0u64;
            // SAFETY: it writes one `u64`.
            unsafe { call!(sys::cuMemPoolGetAttribute(self.0, attribute, (&raw mut value).cast())) }
                .map(|()| value as usize)
        };
        let reserved = bytes(PoolAttribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        Ok(reserved.saturating_sub(bytes(PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?))
    }

    pub fn trim(&self) -> Result<()> {
        // SAFETY: the pool is alive, and only memory that nothing uses is released.
        unsafe { call!(sys::cuMemPoolTrimTo(self.0, 0)) }
    }
}

/// An allocation, made and freed in the order of the GPU's main stream. So it may be dropped while work still uses it.
pub struct Memory {
    gpu: &'static Gpu,
    address: u64,
    len: usize,
}

impl Memory {
    /// `None` if there is no room. The contents are arbitrary.
    pub fn new(gpu: &'static Gpu, len: usize) -> Result<Option<Self>> {
        let mut address = 0;
        // SAFETY: it writes one address.
        match unsafe { sys::cuMemAllocAsync(&mut address, len.max(1), gpu.stream.enter()?) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            status => status.of("cuMemAllocAsync").map(|()| Some(Self { gpu, address, len })),
        }
    }

    /// Its GPU.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Replaces its first bytes, after the work so far.
    pub fn upload(&mut self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.len, "the upload is too long");
        let stream = self.gpu.stream.enter()?;
        // SAFETY: both ranges are valid, and the host's stays borrowed until the stream is done with it.
        unsafe { call!(sys::cuMemcpyHtoDAsync_v2(self.address, bytes.as_ptr().cast(), bytes.len(), stream))? };
        self.gpu.stream.synchronize()
    }

    /// Reads bytes from `start` on, after the work so far.
    pub fn download(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        assert!(start <= self.len && bytes.len() <= self.len - start, "the download is too long");
        // SAFETY: the range lies in the allocation.
        unsafe { self.gpu.stream.download(self.address + start as u64, bytes) }
    }

    /// Fills it with zeros, after the work so far.
    pub fn clear(&mut self) -> Result<()> {
        // SAFETY: the range is the allocation.
        unsafe { self.gpu.stream.fill(self.address, self.len, 0) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        _ = self.gpu.stream.enter().map(|stream| unsafe { sys::cuMemFreeAsync(self.address, stream) });
    }
}

impl Stream {
    /// Starts a copy within the GPU.
    ///
    /// # Safety
    /// Both ranges must be allocated, and must not overlap.
    pub unsafe fn copy(self, from: u64, to: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(sys::cuMemcpyDtoDAsync_v2(to, from, len, self.enter()?)) }
    }

    /// Starts setting each byte of a range.
    ///
    /// # Safety
    /// It must be allocated.
    pub unsafe fn fill(self, address: u64, len: usize, byte: u8) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(sys::cuMemsetD8Async(address, byte, len, self.enter()?)) }
    }

    /// Copies a range to the host, and waits for it.
    ///
    /// # Safety
    /// It must be allocated.
    pub unsafe fn download(self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the GPU's range, and the host's stays borrowed until the stream is done.
        unsafe { call!(sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), self.enter()?))? };
        self.synchronize()
    }
}

/// Host memory that the GPU copies from and to while the host goes on. Reaching its bytes waits for the latest copy.
pub struct Pinned {
    gpu: &'static Gpu,
    start: *mut u8,
    len: usize,
    copied: Event,
}

// SAFETY: it owns its bytes, as a `Vec` does.
unsafe impl Send for Pinned {}

impl Pinned {
    /// `len` zeros.
    pub fn new(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let (mut start, copied) = (ptr::null_mut(), Event::new(gpu)?);
        // SAFETY: it writes one pointer to at least `len` bytes, which are then initialised.
        unsafe {
            call!(sys::cuMemHostAlloc(&mut start, len.max(1), 0))?;
            start.cast::<u8>().write_bytes(0, len);
        }
        Ok(Self { gpu, start: start.cast(), len, copied })
    }

    /// The end of the latest copy.
    pub fn copied(&self) -> &Event {
        &self.copied
    }

    /// Its bytes.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        if !self.copied.is_reached()? {
            self.copied.wait()?;
        }
        // SAFETY: they are initialised and owned, and no copy is under way.
        Ok(unsafe { slice::from_raw_parts_mut(self.start, self.len) })
    }

    /// Starts copying its first `len` bytes to the GPU.
    ///
    /// # Safety
    /// The GPU's range must be allocated, and any earlier copy must be done or on the same stream.
    pub unsafe fn upload(&mut self, stream: Stream, to: u64, len: usize) -> Result<()> {
        assert!(len <= self.len, "the upload is too long");
        // SAFETY: the caller vouches for the GPU's range. Until `copied`, nothing else touches the host's.
        unsafe { call!(sys::cuMemcpyHtoDAsync_v2(to, self.start.cast(), len, stream.enter()?))? };
        stream.record(&self.copied)
    }

    /// Starts filling all its bytes from the GPU.
    ///
    /// # Safety
    /// As for [`upload`](Self::upload).
    pub unsafe fn download(&mut self, stream: Stream, from: u64) -> Result<()> {
        // SAFETY: the caller vouches for the GPU's range. Until `copied`, nothing else touches the host's.
        unsafe { call!(sys::cuMemcpyDtoHAsync_v2(self.start.cast(), from, self.len, stream.enter()?))? };
        stream.record(&self.copied)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is freed once, and only if no copy is under way.
        _ = self.copied.wait().and(self.gpu.enter()).map(|()| unsafe { sys::cuMemFreeHost(self.start.cast()) });
    }
}
