//! Notes the launches of tasks that run on made-up addresses.
//!
//! A launch is taken to move each of its task's tensors that it has an address in, once.

use std::collections::{BTreeMap, BTreeSet};

use super::Raw;
use super::resources::Temporary;
use crate::Result;
use crate::gpu::made_up_address;
use crate::plan::{Launch, Task, Units};
use crate::task::frame::Access;

/// What is being started.
#[derive(Clone, Copy)]
pub(crate) struct Started {
    pub method: &'static str,
    pub flops: u64,
    pub units: Units,
}

impl Started {
    /// Something that states no arithmetic.
    pub fn plain(method: &'static str) -> Self {
        Self { method, flops: 0, units: Units::Plain }
    }
}

#[derive(Default)]
pub(super) struct Tally {
    /// What the present task has started, with the words that it was given. A job, which a later launch does, is `None`.
    started: Vec<(Option<Started>, Vec<u64>)>,
    /// The sizes of the present task's temporaries, by their addresses.
    temporaries: BTreeMap<u64, usize>,
    /// What the jobs move that no launch has done yet.
    waiting_bytes: usize,
    /// What is started now usually ends at once.
    is_idle: bool,
}

impl Tally {
    pub fn add(&mut self, what: Option<Started>, words: impl IntoIterator<Item = u64>) {
        self.started.push(match self.is_idle {
            true => (Some(Started::plain("idle guard")), Vec::new()),
            false => (what, words.into_iter().collect()),
        });
    }

    pub fn temporary(&mut self, which: Temporary, bytes: usize) -> u64 {
        let address = (1 + which as u64) << 40;
        self.temporaries.entry(address).and_modify(|most| *most = bytes.max(*most)).or_insert(bytes);
        address
    }

    /// The launches since the last call, which are of a task with so much arithmetic.
    pub fn take(&mut self, task: &Task, flops: u64) -> Vec<Launch> {
        // Each tensor's start, its length, the bytes of its elements, and how often a launch moves those.
        let parts = task.operands.parts().map(|part| {
            let times = if matches!(part.access, Access::Modify | Access::Replace) { 2 } else { 1 };
            (
                made_up_address(part.region.space) + part.region.start as u64,
                part.region.len,
                part.element.bytes_of(part.layout.count()),
                times,
            )
        });
        let temporaries = std::mem::take(&mut self.temporaries).into_iter().map(|(start, len)| (start, len, len, 1));
        let tensors = Vec::from_iter(parts.chain(temporaries));
        let all = BTreeSet::from_iter(self.started.iter().flat_map(|(_, words)| words).copied());
        let bytes_at = |&address: &u64| {
            let around = tensors.iter().filter(|(start, len, ..)| (*start..start + *len as u64).contains(&address));
            around.max_by_key(|(start, ..)| start).map_or(0, |&(start, len, bytes, times)| {
                // A scratch or a stash may be cut into several tensors, each of which ends where the next begins.
                let mut inner =
                    all.range(address + 1..start + len as u64).filter(|&&next| tensors.iter().all(|own| own.0 != next));
                times * bytes.min((inner.next().map_or(start + len as u64, |&next| next) - address) as usize)
            })
        };
        let mut launches = Vec::new();
        for (what, words) in std::mem::take(&mut self.started) {
            self.waiting_bytes += BTreeSet::from_iter(words).iter().map(bytes_at).sum::<usize>();
            launches.extend(what.map(|Started { method, flops, units }| Launch {
                method,
                bytes: std::mem::take(&mut self.waiting_bytes),
                flops,
                units,
            }));
        }
        // Only calls to the libraries state their arithmetic. That of a kernel is its task's.
        if launches.iter().all(|launch| launch.flops == 0) {
            launches.iter_mut().max_by_key(|launch| launch.bytes).into_iter().for_each(|launch| launch.flops = flops);
        }
        launches
    }
}

impl Raw {
    /// Makes launches that do nothing unless the data is out of the ordinary.
    pub(crate) fn usually_idle(&self, is_idle: bool, launches: impl FnOnce() -> Result<()>) -> Result<()> {
        self.run()?.tally.iter_mut().for_each(|tally| tally.is_idle = is_idle);
        let result = launches();
        self.run()?.tally.iter_mut().for_each(|tally| tally.is_idle = false);
        result
    }
}
