//! The plans of a traced session, by the structure of their graphs.

use std::hash::BuildHasher;
use std::sync::Arc;

use serde::Serialize;

use crate::engine::Executable;
use crate::graph::structure::Structure;
use crate::plan::cache::Cache;

/// What a traced session's cache of plans holds, and how often it has helped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CacheStats {
    /// The reads and backward passes that found their plan.
    pub hits: u64,
    /// Those that had one made.
    pub misses: u64,
    /// The plans that it holds.
    pub entries: usize,
    /// About the host's memory that they take.
    pub bytes: usize,
}

pub(super) struct Plans {
    /// The key starts with a hash of the structure, only so that a mismatch is found quickly. A hit compares the whole
    /// structure.
    cache: Cache<(u64, Structure), Arc<Executable>>,
    most_bytes: usize,
    hasher: foldhash::fast::FixedState,
    counts: CacheStats,
}

impl Plans {
    pub fn new(most_entries: usize, most_bytes: usize) -> Self {
        Self { cache: Cache::new(most_entries), most_bytes, hasher: Default::default(), counts: CacheStats::default() }
    }

    /// The plan for `structure`, and whether `make` had to make it. A plan without a structure is not cached.
    pub fn find(&mut self, structure: Option<Structure>, make: impl FnOnce() -> Executable) -> (Arc<Executable>, bool) {
        let key = structure.map(|structure| (self.hasher.hash_one(&structure), structure));
        if key.as_ref().is_some_and(|key| self.cache.touch(key)) {
            if !self.cache.current().has_failed() {
                self.counts.hits += 1;
                return (Arc::clone(self.cache.current()), false);
            }
            // A plan that has failed is made anew, because its error names the source lines of the earlier trace.
            self.cache.retain(|_, executable| !executable.has_failed());
        }
        self.counts.misses += 1;
        let executable = Arc::new(make());
        if let Some(key) = key {
            self.cache.insert(key, Arc::clone(&executable));
        }
        (executable, true)
    }

    /// Drops the least recently used plans beyond the limit in bytes. A plan's size is known only once it is made.
    pub fn trim(&mut self) -> CacheStats {
        let (mut entries, mut bytes) = (0, 0);
        self.cache.retain(|(_, structure), executable| {
            let with = bytes + structure.bytes() + executable.host_bytes();
            (with <= self.most_bytes).then(|| (entries, bytes) = (entries + 1, with)).is_some()
        });
        CacheStats { entries, bytes, ..self.counts }
    }

    pub fn clear(&mut self) {
        self.cache.clear();
    }
}
