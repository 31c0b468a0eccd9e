//! A buffer for each thread to pack operands into, sized to stay in its level 2 cache.

use std::sync::{Mutex, PoisonError};

/// The elements of a cache line.
pub const LINE: usize = 16;

pub struct Workspaces {
    slots: Box<[Slot]>,
    len: usize,
}

/// Whoever holds the lock only computes, so waiting for it cannot deadlock.
#[repr(align(128))]
struct Slot(Mutex<Box<[f32]>>);

impl Workspaces {
    pub fn new(threads: usize) -> Self {
        // The rest of the cache is for the other operand and the result. Pages are not touched until they are needed.
        let len = (level_2_bytes() * 5 / 8).clamp(320 << 10, 640 << 10) / size_of::<f32>();
        Self { slots: (0..threads).map(|_| Slot(Mutex::new(vec![0.0; len + LINE].into()))).collect(), len }
    }

    pub fn bytes(&self) -> usize {
        self.slots.len() * (self.len + LINE) * size_of::<f32>()
    }

    /// Lends a worker a buffer, which starts on a cache line and holds stale values. That is its own unless it is
    /// taken: inside a nested parallel loop, every thread is worker 0.
    pub fn with(&self, worker: usize, work: impl FnOnce(&mut [f32])) {
        let free = self.slots[worker..].iter().chain(&self.slots[..worker]).find_map(|slot| slot.0.try_lock().ok());
        let mut buffer = free.unwrap_or_else(|| self.slots[worker].0.lock().unwrap_or_else(PoisonError::into_inner));
        let skip = buffer.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE);
        work(&mut buffer[skip..][..self.len]);
    }
}

/// The size of one core's level 2 cache, or a common size where the processor does not tell.
fn level_2_bytes() -> usize {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    {
        use std::arch::x86_64::__cpuid;
        const CACHE_LEAF: u32 = 0x8000_0006;
        if __cpuid(0x8000_0000).eax >= CACHE_LEAF {
            return (__cpuid(CACHE_LEAF).ecx as usize >> 16) << 10;
        }
    }
    1 << 20
}
