//! How much of a device's memory is in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering};

use serde::Serialize;

/// A device's memory, in bytes. It covers weights, states, gradients, optimizer state, arenas and uploaded inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The device's limit.
    pub maximum: usize,
    /// What its tensors hold now. One that several sessions share counts once.
    pub used: usize,
    /// The rest.
    pub available: usize,
}

pub(super) struct Account {
    /// The device's name, which labels its metrics.
    pub name: Arc<str>,
    limit: usize,
    /// Whether the device was built with a memory limit, instead of defaulting to the machine's memory.
    pub is_rationed: bool,
    used: AtomicUsize,
    pub peak: AtomicUsize,
    /// How many networks its managers hold.
    pub networks: AtomicIsize,
}

/// Bytes that count as used until this is dropped.
pub(super) struct Reservation {
    account: Arc<Account>,
    bytes: usize,
}

impl Account {
    pub fn new(name: &str, limit: usize, is_rationed: bool) -> Self {
        Self {
            name: name.into(),
            limit,
            is_rationed,
            used: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            networks: AtomicIsize::new(0),
        }
    }

    pub fn memory(&self) -> MemoryUse {
        let used = self.used.load(Ordering::Relaxed);
        MemoryUse { maximum: self.limit, used, available: self.limit - used }
    }

    /// Counts `bytes` as used. If that would exceed the limit, the error holds the number of bytes that are available.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Result<Reservation, usize> {
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= self.limit);
        let before =
            self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(|used| self.limit - used)?;
        self.peak.fetch_max(before + bytes, Ordering::Relaxed);
        self.gauge().increment(bytes as f64);
        Ok(Reservation { account: Arc::clone(self), bytes })
    }

    fn gauge(&self) -> ::metrics::Gauge {
        ::metrics::gauge!("slotgrad_memory_used_bytes", "device" => Arc::clone(&self.name))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.used.fetch_sub(self.bytes, Ordering::Relaxed);
        self.account.gauge().decrement(self.bytes as f64);
    }
}
