//! Brings back to the host the figures of steps, and the errors that kernels meet while the host is running ahead.
//!
//! A kernel that meets bad data writes a *fault* into the session's *fault record* on the GPU. The record names the
//! *site*, which is the check that has failed. Updates do nothing while there is a fault, so the host need not wait for
//! each step.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::device::accelerator::RemoteMemory;
use crate::error::lock;
use crate::graph::Node;
use crate::task::span::Remote;
use crate::{Error, ErrorKind, Result};

/// The host gets no further ahead than this many steps.
const STEPS_AHEAD: usize = 4;
/// A fault record has a site and three details, each an `i64`.
pub(crate) const RECORD_BYTES: usize = 32;
/// A step's figures are a copy of the fault record, and four `f32`.
pub(super) const FIGURES_BYTES: usize = 48;
/// The site of a step that has no samples. It is no error, and only keeps that one step from changing anything.
pub(crate) const NO_SAMPLES: i64 = -1;

/// Memory of the host that a GPU copies to.
pub(crate) trait Inbox: Send {
    /// Starts the copy of a live allocation's bytes, after all that has been started before.
    fn request(&mut self, from: Remote) -> Result<()>;
    fn has_arrived(&self) -> Result<bool>;
    /// Waits for the bytes.
    fn take(&mut self, to: &mut [u8]) -> Result<()>;
}

/// Makes an error of what a kernel has recorded.
pub(crate) type Describe = fn([i64; 3]) -> Error;

/// A task that can raise a fault.
pub(super) struct FaultSource {
    pub id: u64,
    /// The node that an error blames. It can be replaced, because a traced step's cached plan serves many source lines.
    pub node: Mutex<Option<Node>>,
    describe: Describe,
}

static SITES: Mutex<BTreeMap<u64, Weak<FaultSource>>> = Mutex::new(BTreeMap::new());

impl FaultSource {
    pub fn new(node: Option<Node>, describe: Describe) -> Arc<Self> {
        static LAST: AtomicU64 = AtomicU64::new(0);
        let site = Arc::new(Self { id: LAST.fetch_add(1, Ordering::Relaxed) + 1, node: Mutex::new(node), describe });
        lock(&SITES).insert(site.id, Arc::downgrade(&site));
        site
    }

    fn explain(record: &[u8]) -> Option<Error> {
        let [id, details @ ..]: [i64; 4] = bytemuck::pod_read_unaligned(record);
        let site = lock(&SITES).get(&(id as u64)).and_then(Weak::upgrade);
        (id != 0 && id != NO_SAMPLES).then(|| match site {
            Some(site) => lock(&site.node).iter().fold((site.describe)(details), |error, node| node.blame(error)),
            None => Error::new(
                ErrorKind::Kernel,
                "an earlier step met a bad index or a number that is not finite, and its plan has been dropped since: \
                 read each step's report to learn where",
            ),
        })
    }
}

impl Drop for FaultSource {
    fn drop(&mut self) {
        lock(&SITES).remove(&self.id);
    }
}

/// A fault that the host knows of.
pub(super) struct KnownFault {
    error: Error,
    is_seen: AtomicBool,
}

impl KnownFault {
    pub fn deliver(&self) -> Error {
        self.is_seen.store(true, Ordering::Relaxed);
        self.error.clone()
    }

    fn deliver_once(&self) -> Result<()> {
        if self.is_seen.load(Ordering::Relaxed) { Ok(()) } else { Err(self.deliver()) }
    }
}

/// The figures of a step, once they have arrived.
pub(super) type Outcome = Arc<OnceLock<Result<[f32; 3], Arc<KnownFault>>>>;

/// One session's fault record, and its steps that are under way.
#[derive(Default)]
pub(super) struct FaultTracker {
    /// The record, and after it the figures.
    memory: Option<Box<dyn RemoteMemory>>,
    /// Something that can raise a fault has been started since the record was last read.
    pub is_unsure: bool,
    incident: Option<Arc<KnownFault>>,
    /// The number of the first step that a fault has discarded, counted from 0.
    first_discarded: Option<u64>,
    under_way: VecDeque<(u64, Box<dyn Inbox>, Outcome)>,
    spare: Vec<Box<dyn Inbox>>,
}

impl FaultTracker {
    /// The address of the fault record. The first call makes it with `allocate`.
    pub fn record(&mut self, allocate: impl FnOnce(usize) -> Result<Box<dyn RemoteMemory>>) -> Result<u64> {
        let memory = match &mut self.memory {
            Some(memory) => memory,
            none => {
                let mut memory = allocate(RECORD_BYTES + FIGURES_BYTES)?;
                memory.clear()?;
                none.insert(memory)
            }
        };
        Ok(memory.remote().address)
    }

    /// Where a step's figures are gathered, given the address of the record.
    pub fn figures(record: u64) -> Remote {
        Remote { address: record + RECORD_BYTES as u64, len: FIGURES_BYTES }
    }

    /// Starts reading the figures that have been gathered.
    pub fn fetch(
        &mut self,
        step: u64,
        figures: Remote,
        new_inbox: impl FnOnce() -> Result<Box<dyn Inbox>>,
    ) -> Result<Outcome> {
        while self.under_way.len() >= STEPS_AHEAD {
            self.receive()?;
        }
        let (mut inbox, outcome) = (self.spare.pop().map_or_else(new_inbox, Ok)?, Outcome::default());
        inbox.request(figures)?;
        self.under_way.push_back((step, inbox, Arc::clone(&outcome)));
        Ok(outcome)
    }

    /// Waits for the oldest step that is under way.
    pub fn receive(&mut self) -> Result<()> {
        let Some((step, inbox, outcome)) = self.under_way.front_mut() else { return Ok(()) };
        let mut bytes = [0; FIGURES_BYTES];
        inbox.take(&mut bytes)?;
        let (record, values) = bytes.split_at(RECORD_BYTES);
        let [figures @ .., _]: [f32; 4] = bytemuck::pod_read_unaligned(values);
        _ = outcome.set(note(&mut self.incident, record).map_or(Ok(figures), |incident| {
            self.first_discarded.get_or_insert(*step);
            Err(incident)
        }));
        self.spare.extend(self.under_way.pop_front().map(|(_, inbox, _)| inbox));
        Ok(())
    }

    /// Learns of any fault in what has been started.
    fn settle(&mut self) -> Result<()> {
        if let Some(memory) = self.memory.as_ref().filter(|_| self.is_unsure) {
            let mut record = [0; RECORD_BYTES];
            memory.download(0, &mut record)?;
            note(&mut self.incident, &record);
            self.is_unsure = false;
        }
        while !self.under_way.is_empty() {
            self.receive()?;
        }
        Ok(())
    }

    /// Waits for all that has been started, and returns its fault as an error, if it has one.
    pub fn check(&mut self) -> Result<()> {
        self.settle()?;
        self.incident.as_ref().map_or(Ok(()), |incident| Err(incident.deliver()))
    }

    /// How many of the `started` steps have been completed. A fault that has not been reported yet is returned as an
    /// error.
    pub fn completed(&mut self, started: u64) -> Result<u64> {
        self.settle()?;
        self.incident.iter().try_for_each(|incident| incident.deliver_once())?;
        Ok(self.first_discarded.unwrap_or(started))
    }

    /// Lets the session go on after a known fault, which has discarded every step that is under way.
    pub fn forget(&mut self) -> Result<()> {
        let (Some(incident), Some(memory)) = (self.incident.take(), &mut self.memory) else { return Ok(()) };
        for (step, inbox, outcome) in self.under_way.drain(..) {
            self.first_discarded.get_or_insert(step);
            _ = outcome.set(Err(Arc::clone(&incident)));
            self.spare.push(inbox);
        }
        memory.clear().and(incident.deliver_once())
    }

    /// Takes in the steps that have ended, without waiting, and forgets their fault. If it has discarded any, `step` is
    /// set back to the first of those.
    pub fn recover(&mut self, step: &mut u64) -> Result<()> {
        while self.under_way.front().map_or(Ok(false), |(_, inbox, _)| inbox.has_arrived())? {
            self.receive()?;
        }
        let forgotten = self.forget();
        *step = self.first_discarded.take().unwrap_or(*step);
        forgotten
    }
}

/// The incident that `record` tells of, if any. It is stored in `known`, unless that holds one already.
fn note(known: &mut Option<Arc<KnownFault>>, record: &[u8]) -> Option<Arc<KnownFault>> {
    let error = FaultSource::explain(record)?;
    Some(Arc::clone(known.get_or_insert_with(|| Arc::new(KnownFault { error, is_seen: AtomicBool::new(false) }))))
}
