//! Groups of ranks, and the collectives among them. A *rank* is one process or thread of a job, and a *collective* is
//! an operation, such as a sum, that all ranks of a group call together.
//!
//! Each collective starts with a meeting, in which the ranks compare what they are about to do. Ranks that have gone
//! different ways get an error there, where MPI would hang or mix up their data.

mod launcher;
mod mesh;
#[cfg(feature = "mpi")]
mod mpi;
mod part;
#[cfg(test)]
#[path = "../../tests/distributed/threads.rs"]
mod tests;
mod threads;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

#[cfg(feature = "cuda")]
pub(crate) use launcher::is_local_rank;
use serde::Serialize;
use serde::de::DeserializeOwned;
#[cfg(feature = "cuda")]
use slotgrad_kernels::cuda::Nccl;

use self::launcher::Launcher;
pub(crate) use self::mesh::Mesh;
pub(crate) use self::part::{Block, Part, Partition};
use crate::error::{bail, ensure, lock};
use crate::{Error, ErrorKind, Graph, Result};

/// Carries out the collectives of one group, over MPI or between threads. Each call returns when this rank's part in it
/// is done.
pub(crate) trait Transport: Send + Sync {
    /// Returns the maximum over the ranks of each of the `words`. While it waits for a slower rank, it leaves the
    /// processor to other threads.
    fn meet(&self, words: Header) -> Header;
    fn sum(&self, values: &mut [f32]);
    fn sum_wide(&self, values: &mut [f64]);
    /// Sums `all` over the ranks, and gives each rank, in `own`, only the range of that sum which `place` assigns to
    /// it.
    fn scatter_sum(&self, all: &[f32], own: &mut [f32], place: &dyn Fn(usize) -> Range<usize>);
    fn broadcast(&self, bytes: &mut [u8], root: usize);
    /// Puts each rank's `own` bytes at its `place` in `all`. `all` has at most `i32::MAX` bytes, and already holds this
    /// rank's own.
    fn gather(&self, own: &[u8], all: &mut [u8], place: &dyn Fn(usize) -> Range<usize>);
    /// A new transport among the ranks that give the same `colour`, in their present order.
    fn split(&self, colour: usize) -> Arc<dyn Transport>;
    /// Calls `work` under the same timeout as the calls above. It is for work that waits for other ranks outside this
    /// transport, as NCCL's calls do.
    #[cfg(feature = "cuda")]
    fn watch(&self, work: &mut dyn FnMut());
}

/// What a rank brings to a meeting: one word with its tag and its rank, and one with a hash of the collective's
/// details. Each is followed by its negative, so that one maximum over the ranks yields both the largest and the
/// smallest.
pub(crate) type Header = [i64; 4];

macro_rules! tags {
    ($($name:ident $words:literal,)*) => {
        /// What a collective is for.
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Tag { $($name,)* }

        const ACTIVITIES: &[&str] = &[$($words,)*];
    };
}

tags! {
    Building "is building a session",
    Feeding "is starting a pass",
    Weighing "is starting a step's backward",
    Declaring "is ending a traced step",
    Gradients "is reducing gradients",
    Tallying "is ending a step's backward",
    Updating "is updating the weights",
    Operator "is running an operator that needs other ranks",
    Gathering "is gathering split weights or optimizer state",
    Checkpoint "is saving or resuming a checkpoint",
    Training "is between two steps of a trainer",
    Metrics "is summing numbers",
    Barrier "is at a barrier",
    Measuring "is measuring the link",
    ExitGuard "has ended",
    Passing "is handing values between two stages",
    Stuck "is stuck, or slower than SLOTGRAD_TIMEOUT allows",
}

impl Tag {
    pub fn header(self, rank: usize, details: u64) -> Header {
        let (who, details) = ((self as i64) << 32 | rank as i64, (details >> 1) as i64);
        [who, -who, details, -details]
    }

    /// Fails unless all ranks came to a meeting with the same tag and details. `met` is the word-by-word maximum of
    /// their headers.
    pub fn check(self, rank: usize, met: Header) -> Result<()> {
        let fix = "all ranks must make the same calls in the same order";
        let own = ACTIVITIES[self as usize];
        if let Some(other) = [met[0], -met[1]].into_iter().find(|who| who >> 32 != self as i64) {
            let (activity, other) = (ACTIVITIES.get((other >> 32) as usize), other & 0xffff_ffff);
            let message = match activity.copied().unwrap_or("is running another version of slotgrad") {
                activity if activity == ACTIVITIES[Self::ExitGuard as usize] => {
                    format!("rank {other} has ended while rank {rank} {own}: if it failed, its own message says why")
                }
                activity => format!("rank {rank} {own}, but rank {other} {activity}: {fix}"),
            };
            return Err(Error::new(ErrorKind::Ranks, message));
        }
        ensure!(
            met[2] == -met[3],
            Ranks,
            "rank {rank} {own}, but another rank with other sizes, another step, layer or learning rate: {fix}"
        );
        Ok(())
    }
}

/// The collective that is to be run on some buffers.
#[derive(Clone, Copy)]
pub(crate) enum Exchange {
    /// Their floats are summed over the ranks.
    AllReduce,
    /// They are overwritten with the bytes that the rank of this number has.
    Broadcast(usize),
}

/// Some processes of a job, this one among them. Clones are handles of one group.
///
/// Every rank of the group must call each method that communicates, in the same order.
#[derive(Clone)]
pub struct Ranks(Arc<Group>);

struct Group {
    rank: usize,
    count: usize,
    /// `None` for a group of one rank, and for a pretended group, which exists only so that plans can be made for it.
    transport: Option<Mutex<Arc<dyn Transport>>>,
    job: Arc<Job>,
    /// The meshes that have been made of this group. Their `world` is left empty here, because it would be this very
    /// group, and the cycle would never be freed.
    meshes: Mutex<Vec<Mesh>>,
    #[cfg(feature = "cuda")]
    nccl: OnceLock<Nccl>,
}

/// What all groups of this process have in common.
#[derive(Default)]
pub(crate) struct Job {
    /// This process's number among all ranks, and among the ranks of its machine.
    pub rank: usize,
    pub local_rank: usize,
    /// How many other ranks may run on the very cores that this one may.
    pub rivals: usize,
    /// The error that has put the ranks out of step, if one has. Every later collective then fails.
    pub failure: OnceLock<Error>,
}

/// The range of number `part` when `0..len` is cut into `count` parts. If `count` does not divide `len`, the first
/// parts are longer by one.
pub(crate) fn share_of(part: usize, count: usize, len: usize) -> Range<usize> {
    let start = |part: usize| len / count * part + part.min(len % count);
    start(part)..start(part + 1)
}

/// How long a rank waits for the others.
fn timeout() -> Result<Duration> {
    let Some(text) = std::env::var_os("SLOTGRAD_TIMEOUT") else { return Ok(Duration::from_secs(1800)) };
    let text = text.to_string_lossy();
    match text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
        Some(timeout) if !timeout.is_zero() => Ok(timeout),
        _ => bail!(Setting, "SLOTGRAD_TIMEOUT is `{text}`, but must be a positive number of seconds"),
    }
}

impl Ranks {
    /// All ranks of the job. The first call joins it, and the process leaves it when it exits. A program that no launcher
    /// has started is the only rank of its job.
    ///
    /// It is an error if the launcher belongs to another MPI than the program's, or if the feature `mpi` is off.
    pub fn world() -> Result<Self> {
        if let Some(world) = threads::world() {
            return Ok(world);
        }
        static WORLD: OnceLock<Result<Ranks>> = OnceLock::new();
        let join = || match Launcher::find(|name| std::env::var(name).ok())? {
            #[cfg(feature = "mpi")]
            Some(launcher) => mpi::join(&launcher),
            #[cfg(not(feature = "mpi"))]
            Some(launcher) => launcher.check(1, None).map(|()| Self::default()),
            None => Ok(Self::default()),
        };
        WORLD.get_or_init(join).clone()
    }

    /// This process's number in the group, counted from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many ranks the group has.
    pub fn count(&self) -> usize {
        self.0.count
    }

    /// This process's number among all ranks on its machine, by which it can choose a GPU.
    pub fn local_rank(&self) -> usize {
        self.0.job.local_rank
    }

    /// This rank's share of the cores that it may use, which other ranks may use too unless the launcher has bound them.
    /// A parallel session that names no device has so many threads.
    pub fn cores(&self) -> usize {
        (std::thread::available_parallelism().map_or(1, usize::from) / (1 + self.0.job.rivals)).max(1)
    }

    /// Replaces each of `values` with its sum over the ranks.
    pub fn sum(&self, values: &mut [f64]) -> Result<()> {
        self.sum_wide(Tag::Metrics, 0, values)
    }

    /// Waits until all ranks have come here.
    pub fn barrier(&self) -> Result<()> {
        self.collective(Tag::Barrier, [0; 2], |_| {})
    }

    pub(crate) fn new(rank: usize, count: usize, transport: Option<Arc<dyn Transport>>, job: Arc<Job>) -> Self {
        let transport = transport.filter(|_| count > 1).map(Mutex::new);
        Self(Arc::new(Group {
            rank,
            count,
            transport,
            job,
            meshes: Mutex::default(),
            #[cfg(feature = "cuda")]
            nccl: OnceLock::new(),
        }))
    }

    /// A rank among others that do not exist. Its collectives do nothing.
    pub(crate) fn pretended(rank: usize, count: usize) -> Self {
        Self::new(rank, count, None, Arc::default())
    }

    /// The NCCL communicator between the ranks' GPUs. It is set when a session first needs it.
    #[cfg(feature = "cuda")]
    pub(crate) fn nccl(&self) -> &OnceLock<Nccl> {
        &self.0.nccl
    }

    /// Whether this is the process that logs and writes files.
    pub(crate) fn is_chief(&self) -> bool {
        self.0.job.rank == 0
    }

    /// The part of `0..len` that falls to `rank`.
    pub(crate) fn share_of(&self, rank: usize, len: usize) -> Range<usize> {
        share_of(rank, self.count(), len)
    }

    /// Records that `error` has made this rank leave a sequence of collectives halfway, so that every later collective
    /// fails. Returns the error.
    pub(crate) fn abandon(&self, error: Error) -> Error {
        if self.0.transport.is_some() {
            self.0.job.failure.get_or_init(|| error.clone());
        }
        error
    }

    /// Runs `work` once all ranks have come with the same tag and `details`.
    pub(crate) fn collective(&self, tag: Tag, details: [usize; 2], work: impl FnOnce(&dyn Transport)) -> Result<()> {
        let Some(transport) = &self.0.transport else { return Ok(()) };
        if let Some(failure) = self.0.job.failure.get() {
            let message = format!("the ranks cannot go on together, so the job must be started again: {failure}");
            return Err(Error::new(ErrorKind::Ranks, message));
        }
        let (transport, rank) = (lock(transport), self.0.job.rank);
        let mix = |mixed: u64, word: usize| (mixed ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(31);
        let met = transport.meet(tag.header(rank, details.into_iter().fold(0, mix)));
        tag.check(rank, met).map_err(|error| self.abandon(error)).map(|()| work(&**transport))
    }

    /// Sums `values` over the ranks. `place` tells this sum from others with the same tag.
    pub(crate) fn sum_floats(&self, tag: Tag, place: usize, values: &mut [f32]) -> Result<()> {
        self.collective(tag, [place, values.len()], |transport| transport.sum(values))
    }

    /// [`sum_floats`](Self::sum_floats) for `f64`.
    pub(crate) fn sum_wide(&self, tag: Tag, place: usize, values: &mut [f64]) -> Result<()> {
        self.collective(tag, [!place, values.len()], |transport| transport.sum_wide(values))
    }

    /// Gives every rank the `bytes` of `root`.
    pub(crate) fn broadcast(&self, tag: Tag, root: usize, bytes: &mut [u8]) -> Result<()> {
        self.collective(tag, [root ^ 1 << 30, bytes.len()], |transport| transport.broadcast(bytes, root))
    }

    /// Fills `all` with each rank's `own` bytes. `all` consists of so many equal `pieces`, which the ranks share as
    /// `share_of` says. `place` tells this call from others with the same tag.
    pub(crate) fn gather(&self, tag: Tag, place: usize, own: &[u8], all: &mut [u8], pieces: usize) -> Result<()> {
        let piece = all.len() / pieces;
        let range = |rank| {
            let Range { start, end } = self.share_of(rank, pieces);
            start * piece..end * piece
        };
        all[range(self.rank())].copy_from_slice(own);
        self.collective(tag, [place ^ 1 << 31, all.len()], |transport| match i32::try_from(all.len()) {
            Ok(_) => transport.gather(own, all, &range),
            Err(_) => (0..self.count()).for_each(|rank| transport.broadcast(&mut all[range(rank)], rank)),
        })
    }

    /// Sums `all` over the ranks, and gives each rank only its share of the sum, in `own`. `all` consists of so many
    /// equal `pieces`, which the ranks share as `share_of` says.
    pub(crate) fn scatter_sum(&self, place: usize, all: &[f32], own: &mut [f32], pieces: usize) -> Result<()> {
        let range = |rank| {
            let (Range { start, end }, piece) = (self.share_of(rank, pieces), all.len() / pieces);
            start * piece..end * piece
        };
        self.collective(Tag::Gradients, [!place, all.len()], |transport| transport.scatter_sum(all, own, &range))
    }

    /// Gives every rank the `value` that `root` has.
    pub(crate) fn value_of<T: Serialize + DeserializeOwned>(&self, tag: Tag, root: usize, value: T) -> Result<T> {
        if self.0.transport.is_none() {
            return Ok(value);
        }
        let mut text = Graph::encode_value(&value)?.into_bytes();
        let mut len = (text.len() as u64).to_le_bytes();
        self.broadcast(tag, root, &mut len)?;
        text.resize(u64::from_le_bytes(len) as usize, 0);
        self.broadcast(tag, root, &mut text)?;
        Graph::decode_value(&String::from_utf8_lossy(&text))
    }

    /// Makes all ranks succeed or fail together. A rank that has failed keeps its own error, and the others get one
    /// that quotes the first such rank.
    pub(crate) fn agree<T>(&self, tag: Tag, result: Result<T>) -> Result<T> {
        let mut first = [0; 4];
        let own = [i64::from(result.is_err()) * (self.count() - self.rank()) as i64, 0, 0, 0];
        let mut heard = self.collective(tag, [usize::MAX; 2], |transport| first = transport.meet(own));
        // A rank that never came to that second meeting is named by a header, which is far above any number of ranks.
        if first[0] > self.count() as i64 {
            heard = tag.check(self.0.job.rank, first).map_err(|error| self.abandon(error));
        } else if first[0] > 0 {
            let (root, rank) = (self.count() - first[0] as usize, self.0.job.rank);
            let own = result.as_ref().err().map(|error| format!("rank {rank} failed: {error}")).unwrap_or_default();
            heard = self.value_of(tag, root, own).and_then(|message| Err(Error::new(ErrorKind::Ranks, message)));
        }
        result.and_then(|value| heard.map(|()| value))
    }

    /// Like [`agree`](Self::agree), but if any rank's error is of the kind `NonFinite`, so is every rank's. All ranks
    /// then recover from it in the same way, and can go on.
    pub(crate) fn agree_on_kind(&self, tag: Tag, result: Result<()>) -> Result<()> {
        let mut failures = [f64::from(result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NonFinite))];
        self.sum_wide(tag, 1, &mut failures)?;
        let kind =
            |error: Error| if failures[0] > 0.0 { Error::new(ErrorKind::NonFinite, error.to_string()) } else { error };
        self.agree(tag, result).map_err(kind)
    }

    /// Fails on all ranks unless they have the same `lines`, which describe their `subject`.
    pub(crate) fn compare(&self, tag: Tag, subject: &str, lines: &[String]) -> Result<()> {
        let first = self.value_of(tag, 0, lines.to_vec())?;
        let differing = (0..lines.len().max(first.len())).find(|&line| lines.get(line) != first.get(line));
        let quote = |line: Option<&String>| line.map_or("nothing".to_owned(), |line| format!("`{line}`"));
        let outcome = differing.map_or(Ok(()), |line| {
            let (rank, own, first) = (self.0.job.rank, quote(lines.get(line)), quote(first.get(line)));
            let message = format!(
                "the ranks have different {subject}: rank {rank} has {own} where rank 0 has {first}: start the same \
                 program with the same options on all"
            );
            Err(Error::new(ErrorKind::Ranks, message))
        });
        self.agree(tag, outcome)
    }
}

/// This process alone.
impl Default for Ranks {
    fn default() -> Self {
        Self::pretended(0, 1)
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.count())
    }
}
