//! Ranks that are threads of one process. They hand each other their data through shared memory, and need no MPI.
//!
//! A collective has two phases, and each ends at a barrier. In `show`, every rank copies its data to a buffer that the
//! others can read. In `look`, every rank reads all those buffers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::{AddAssign, Range};
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock};
use std::thread;
use std::time::Duration;

use bytemuck::Pod;

use super::{Header, Job, Ranks, Tag, Transport, timeout};
use crate::error::{ensure, lock};
use crate::{Error, ErrorKind, Result};

const MOST_THREADS: usize = 1024;
/// A larger collective goes in several rounds, so that no rank needs a second copy of a large tensor.
const CHUNK: usize = 1 << 20;

thread_local!(static WORLD: RefCell<Option<Ranks>> = const { RefCell::new(None) });

/// The ranks that this thread is one of, if it is.
pub(super) fn world() -> Option<Ranks> {
    WORLD.with_borrow(Clone::clone)
}

impl Ranks {
    /// Runs `program` as a job of `count` ranks, each a thread of this process, and gives their results in order. On those
    /// threads, [`world`](Self::world) is that job. So every parallel strategy works across the devices of one process, with
    /// no MPI.
    ///
    /// ```
    /// use slotgrad::distributed::Ranks;
    ///
    /// let sums = Ranks::on_threads(3, |ranks| {
    ///     let mut values = [ranks.rank() as f64];
    ///     ranks.sum(&mut values).map(|()| values[0])
    /// })?;
    /// assert_eq!(sums, [3.0; 3]);
    /// # slotgrad::Result::<()>::Ok(())
    /// ```
    pub fn on_threads<T: Send>(count: usize, program: impl Fn(Self) -> Result<T> + Sync) -> Result<Vec<T>> {
        launch(count, timeout()?, |_, seat| seat, program)
    }
}

/// Runs `program` on `count` threads, as `Ranks::on_threads` does. `wrap` may replace each rank's transport, which is
/// for tests.
pub(super) fn launch<T: Send>(
    count: usize,
    timeout: Duration,
    wrap: impl Fn(usize, Arc<dyn Transport>) -> Arc<dyn Transport>,
    program: impl Fn(Ranks) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    ensure!((1..=MOST_THREADS).contains(&count), Setting, "{count} threads cannot be ranks: give 1 to {MOST_THREADS}");
    let house = Arc::new(SharedJob { ended: Mutex::default(), changed: Condvar::new(), timeout });
    let room = Arc::new(SharedGroup::new((0..count).collect()));
    let results = thread::scope(|scope| {
        let start = |rank| {
            let seat = wrap(rank, Arc::new(ThreadTransport { house: house.clone(), room: room.clone(), rank }));
            let job = Arc::new(Job { rank, local_rank: rank, rivals: count - 1, ..Job::default() });
            let (world, leaving, program) =
                (Ranks::new(rank, count, Some(seat), job), ExitGuard(&house, rank), &program);
            thread::Builder::new().name(format!("slotgrad-rank-{rank}")).spawn_scoped(scope, move || {
                let _leaving = leaving;
                WORLD.set(Some(world.clone()));
                program(world)
            })
        };
        let join = |started: std::io::Result<thread::ScopedJoinHandle<'_, _>>| match started {
            Ok(handle) => handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(cause) => Err(Error::new(ErrorKind::Device, format!("its thread cannot start: {cause}"))),
        };
        Vec::from_iter(Vec::from_iter((0..count).map(start)).into_iter().map(join))
    });
    // The rank that failed first knows why, and the others only that it has ended.
    let first = lock(&house.ended).iter().find_map(|&rank| Some((rank, results[rank].as_ref().err()?.clone())));
    first.map_or_else(|| results.into_iter().collect(), |(rank, error)| Err(error.within(format_args!("rank {rank}"))))
}

/// What all groups of one job share.
struct SharedJob {
    /// The ranks that have ended, in the order in which they did. This is also the mutex on which every barrier waits.
    ended: Mutex<Vec<usize>>,
    changed: Condvar,
    timeout: Duration,
}

/// A guard that tells the other ranks when this one has ended, whether it has returned or panicked.
struct ExitGuard<'a>(&'a SharedJob, usize);

impl Drop for ExitGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.ended).push(self.1);
        self.0.changed.notify_all();
    }
}

/// What the ranks of one group share.
struct SharedGroup {
    /// The number that each rank of the group has in the whole job.
    members: Vec<usize>,
    /// For each rank: `arrivals` counts the barriers that it has reached, and `shown` holds the data that it offers the
    /// others.
    arrivals: Mutex<Vec<u64>>,
    shown: Vec<RwLock<Vec<u64>>>,
    /// The new groups of a `split` that is going on, by their colour.
    splits: Mutex<HashMap<usize, Arc<SharedGroup>>>,
}

impl SharedGroup {
    fn new(members: Vec<usize>) -> Self {
        let (arrivals, shown) = (Mutex::new(vec![0; members.len()]), members.iter().map(|_| RwLock::default()));
        Self { arrivals, shown: shown.collect(), members, splits: Mutex::default() }
    }
}

/// One rank's transport within a group.
struct ThreadTransport {
    house: Arc<SharedJob>,
    room: Arc<SharedGroup>,
    rank: usize,
}

impl ThreadTransport {
    /// Waits for all ranks of the group. If one has ended or the timeout runs out, the error is a header that names
    /// that rank, for `Tag::check` to report.
    fn barrier(&self) -> Result<(), Header> {
        let (SharedJob { ended, changed, timeout }, room) = (&*self.house, &self.room);
        let guard = lock(ended);
        lock(&room.arrivals)[self.rank] += 1;
        changed.notify_all();
        let late = |wanted: &dyn Fn(usize) -> bool| {
            let arrivals = lock(&room.arrivals);
            let late = room.members.iter().zip(&*arrivals).filter(|(_, own)| **own < arrivals[self.rank]);
            late.map(|(&member, _)| member).find(|&member| wanted(member))
        };
        let gone = |ended: &[usize]| late(&|member| ended.contains(&member));
        let waited =
            changed.wait_timeout_while(guard, *timeout, |ended| late(&|_| true).is_some() && gone(ended).is_none());
        match (gone(&waited.unwrap_or_else(PoisonError::into_inner).0), late(&|_| true)) {
            (Some(rank), _) => Err(Tag::ExitGuard.header(rank, 0)),
            (_, Some(rank)) => Err(Tag::Stuck.header(rank, 0)),
            _ => Ok(()),
        }
    }

    /// Copies `own` to where the other ranks can read it, and waits until they have all done the same.
    fn show<T: Pod>(&self, own: &[T]) -> Result<(), Header> {
        let mut shown = self.room.shown[self.rank].write().unwrap_or_else(PoisonError::into_inner);
        let words = shown.len().max(size_of_val(own).div_ceil(size_of::<u64>()));
        shown.resize(words, 0);
        bytemuck::cast_slice_mut(&mut shown)[..own.len()].copy_from_slice(own);
        drop(shown);
        self.barrier()
    }

    /// Calls `read` with each rank and its buffer, which starts with what it has shown. Then waits until the others
    /// have read too.
    fn look<T: Pod>(&self, mut read: impl FnMut(usize, &[T])) -> Result<(), Header> {
        for (rank, shown) in self.room.shown.iter().enumerate() {
            read(rank, bytemuck::cast_slice(&shown.read().unwrap_or_else(PoisonError::into_inner)));
        }
        self.barrier()
    }

    /// Puts the sum of what all ranks have shown in `sums`, which is empty on a rank that does not want it. All ranks
    /// add in the same order, and so get the same bits.
    fn add<T: Pod + AddAssign>(&self, shown: Result<(), Header>, sums: &mut [T]) {
        let read = |rank, terms: &[T]| match rank {
            0 => sums.copy_from_slice(&terms[..sums.len()]),
            _ => sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term),
        };
        shown.and_then(|()| self.look(read)).expect(MET);
    }

    fn sum_any<T: Pod + AddAssign>(&self, values: &mut [T]) {
        values.chunks_mut(CHUNK / size_of::<T>()).for_each(|chunk| self.add(self.show(chunk), chunk));
    }
}

const MET: &str = "ranks that have met finish their collective";

impl Transport for ThreadTransport {
    #[cfg(feature = "cuda")]
    fn watch(&self, work: &mut dyn FnMut()) {
        work();
    }

    fn meet(&self, words: Header) -> Header {
        let mut met = words;
        let read = |_, other: &[i64]| met.iter_mut().zip(other).for_each(|(own, &other)| *own = other.max(*own));
        self.show(&words).and_then(|()| self.look(read)).err().unwrap_or(met)
    }

    fn sum(&self, values: &mut [f32]) {
        self.sum_any(values);
    }

    fn sum_wide(&self, values: &mut [f64]) {
        self.sum_any(values);
    }

    fn scatter_sum(&self, all: &[f32], own: &mut [f32], place: &dyn Fn(usize) -> Range<usize>) {
        for rank in 0..self.room.members.len() {
            let mut sums = own.chunks_mut(CHUNK / size_of::<f32>()).filter(|_| rank == self.rank);
            for terms in all[place(rank)].chunks(CHUNK / size_of::<f32>()) {
                self.add(self.show(terms), sums.next().unwrap_or_default());
            }
        }
    }

    fn broadcast(&self, bytes: &mut [u8], root: usize) {
        for chunk in bytes.chunks_mut(CHUNK) {
            let shown = self.show(if self.rank == root { chunk } else { &[] });
            let read = |rank, sent: &[u8]| {
                if rank == root && self.rank != root {
                    chunk.copy_from_slice(&sent[..chunk.len()]);
                }
            };
            shown.and_then(|()| self.look(read)).expect(MET);
        }
    }

    fn gather(&self, _: &[u8], all: &mut [u8], place: &dyn Fn(usize) -> Range<usize>) {
        (0..self.room.members.len()).for_each(|rank| self.broadcast(&mut all[place(rank)], rank));
    }

    fn split(&self, colour: usize) -> Arc<dyn Transport> {
        let (room, mut members) = (&self.room, Vec::new());
        let read = |rank, own: &[u64]| members.extend((own[0] == colour as u64).then_some(room.members[rank]));
        self.show(&[colour as u64]).and_then(|()| self.look(read)).expect(MET);
        let rank = members.partition_point(|&member| member < room.members[self.rank]);
        let new = lock(&room.splits).entry(colour).or_insert_with(|| Arc::new(SharedGroup::new(members))).clone();
        self.barrier().expect(MET);
        // The next split starts with a barrier, so all have cleared this one by then.
        lock(&room.splits).clear();
        Arc::new(Self { house: self.house.clone(), room: new, rank })
    }
}
