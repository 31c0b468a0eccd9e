//! The collectives on MPI, and what ends a job: leaving it at exit, and a watchdog for ranks that never come.

use std::ffi::c_int;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::point_to_point::send_receive_into;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use mpi::{Threading, request};

use super::launcher::Launcher;
use super::{Header, Job, Ranks, Tag, Transport, timeout};
use crate::error::{bail, ensure, lock};
use crate::{Error, ErrorKind, Result};

/// The most bytes of one call to MPI, whose counts have 32 bits. A sum also needs a copy of this size.
const CHUNK: usize = 4 << 20;
/// A waiting rank polls without a pause for this long. After that it sleeps between polls, for at most this long each
/// time.
const BRIEF: Duration = Duration::from_micros(300);

static JOB: OnceLock<Arc<Job>> = OnceLock::new();
static UNIVERSE: Mutex<Option<Universe>> = Mutex::new(None);
/// All channels, in the order in which they were opened. They last as long as the process.
static CHANNELS: Mutex<Vec<Arc<Channel>>> = Mutex::new(Vec::new());

/// The transport of one group over MPI.
struct Channel {
    line: Mutex<Line>,
    /// When the MPI call that is going on began, if there is one. The watchdog reads this.
    since: Mutex<Option<Instant>>,
}

/// A communicator, and the memory that its calls reuse.
struct Line {
    communicator: SimpleCommunicator,
    copy: Vec<u64>,
    counts: Vec<i32>,
    starts: Vec<i32>,
}

// SAFETY: MPI was started with `Threading::Multiple`, so any thread may use a communicator's handle. The mutex around
// a line keeps two from calling collectives on it at once.
unsafe impl Send for Line {}

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Starts MPI, and gives all its ranks.
pub(super) fn join(launcher: &Launcher) -> Result<Ranks> {
    let timeout = timeout()?;
    let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Multiple) else {
        bail!(Ranks, "the program has started MPI itself: leave that to `Ranks::world()`, and use MPI after it")
    };
    let (world, library) = (universe.world(), mpi::environment::library_version().unwrap_or_default());
    let (rank, count) = (world.rank() as usize, world.size() as usize);
    let library = Vec::from_iter(library.split([',', '\n', '\0']).take(1).flat_map(str::split_whitespace)).join(" ");
    launcher.check(count, Some(&library))?;
    ensure!(
        threading == Threading::Multiple,
        Ranks,
        "{library} was built without MPI_THREAD_MULTIPLE, which the communication thread needs: load another build"
    );
    let machine = world.split_shared(0);
    let (local_rank, rivals) = (machine.rank() as usize, rivals(&machine));
    let job = JOB.get_or_init(|| Arc::new(Job { rank, local_rank, rivals, ..Job::default() }));
    // A copy keeps these collectives apart from any of the program's own.
    let channel = Channel::open(world.duplicate());
    *lock(&UNIVERSE) = Some(universe);
    ensure!(atexit(leave) == 0, Ranks, "there is no room for the handler that ends MPI at exit");
    let watchdog = thread::Builder::new().name("slotgrad-watchdog".into()).spawn(move || watch(rank, timeout));
    watchdog.map_err(|cause| Error::new(ErrorKind::Ranks, format!("the watchdog cannot start: {cause}")))?;
    Ok(Ranks::new(rank, count, Some(channel), job.clone()))
}

/// How many other ranks of the `machine` may run on exactly the same cores as this one. Where the affinity cannot be
/// read, all of them count.
fn rivals(machine: &SimpleCommunicator) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let own = crc32fast::hash(status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or("").as_bytes());
    let mut all = vec![0; machine.size() as usize];
    machine.all_gather_into(&own, &mut all[..]);
    all.into_iter().filter(|&other| other == own).count() - 1
}

/// Ends the job if a collective takes too long, as it does when a rank is stuck or its machine is gone.
fn watch(rank: usize, timeout: Duration) {
    loop {
        thread::sleep((timeout / 4).min(Duration::from_secs(10)));
        if lock(&CHANNELS).iter().any(|channel| lock(&channel.since).is_some_and(|since| since.elapsed() > timeout)) {
            abort(format_args!(
                "rank {rank} has waited for the other ranks for {timeout:?}, so one is stuck or gone: if it is only \
                 slow, raise SLOTGRAD_TIMEOUT"
            ));
        }
    }
}

/// Runs at exit, and so after `main` has printed its error. `MPI_Finalize` waits for all ranks, which would be a hang
/// while others wait for this one. So this rank first tells each of its groups that it has ended.
extern "C" fn leave() {
    let (Some(job), channels) = (JOB.get(), lock(&CHANNELS).clone()) else { return };
    let rank = job.rank;
    let lines = channels.iter().map(|channel| channel.line.try_lock().ok()).collect::<Option<Vec<_>>>();
    let lines = match (lines, job.failure.get()) {
        (Some(lines), None) => lines,
        (_, Some(failure)) => abort(format_args!("rank {rank} has failed: {failure}")),
        (None, None) => abort(format_args!("rank {rank} has ended in the middle of a collective")),
    };
    let (header, mut met) = (Tag::ExitGuard.header(rank, 0), vec![Header::default(); lines.len()]);
    request::multiple_scope(lines.len(), |scope, requests| {
        for (line, met) in lines.iter().zip(&mut met) {
            let largest = SystemOperation::max();
            requests.add(line.communicator.immediate_all_reduce_into(scope, &header[..], &mut met[..], largest));
        }
        while requests.incomplete() > 0 {
            match requests.test_any() {
                Some((.., met)) => {
                    if let Err(error) = Tag::ExitGuard.check(rank, std::array::from_fn(|word| met[word])) {
                        abort(format_args!("{error}"));
                    }
                }
                None => thread::sleep(BRIEF),
            }
        }
    });
    drop(lock(&UNIVERSE).take());
}

fn abort(cause: std::fmt::Arguments<'_>) -> ! {
    // One write, so that the lines of several ranks do not mix.
    io::stderr().write_all(format!("slotgrad ends the job: {cause}\n").as_bytes()).ok();
    // Give a rank that has failed the time to print its error, before the launcher kills it.
    thread::sleep(Duration::from_millis(200));
    SimpleCommunicator::world().abort(1)
}

impl Channel {
    fn open(communicator: SimpleCommunicator) -> Arc<Self> {
        let line = Line { communicator, copy: Vec::new(), counts: Vec::new(), starts: Vec::new() };
        let channel = Arc::new(Self { line: Mutex::new(line), since: Mutex::new(None) });
        lock(&CHANNELS).push(channel.clone());
        channel
    }

    fn watched<T>(&self, call: impl FnOnce(&mut Line) -> T) -> T {
        let mut line = lock(&self.line);
        *lock(&self.since) = Some(Instant::now());
        let result = call(&mut line);
        *lock(&self.since) = None;
        result
    }

    fn sum_any<T: Equivalence + bytemuck::Pod>(&self, values: &mut [T]) {
        for chunk in values.chunks_mut(CHUNK / size_of::<T>()) {
            self.watched(|Line { communicator, copy, .. }| {
                copy.resize(copy.len().max(size_of_val(chunk).div_ceil(size_of::<u64>())), 0);
                let copy = &mut bytemuck::cast_slice_mut::<_, T>(copy)[..chunk.len()];
                copy.copy_from_slice(chunk);
                communicator.all_reduce_into(&*copy, chunk, SystemOperation::sum());
            });
        }
    }
}

impl Transport for Channel {
    #[cfg(feature = "cuda")]
    fn watch(&self, work: &mut dyn FnMut()) {
        self.watched(|_| work());
    }

    fn meet(&self, words: Header) -> Header {
        let (mut met, started) = (Header::default(), Instant::now());
        // A blocking call would spin, and take the core from the thread that computes.
        self.watched(|Line { communicator, .. }| {
            request::scope(|scope| {
                let largest = SystemOperation::max();
                let mut request = communicator.immediate_all_reduce_into(scope, &words[..], &mut met[..], largest);
                while let Err(pending) = request.test() {
                    request = pending;
                    if started.elapsed() > BRIEF {
                        thread::sleep((started.elapsed() / 16).min(BRIEF));
                    }
                }
            })
        });
        met
    }

    fn sum(&self, values: &mut [f32]) {
        self.sum_any(values);
    }

    fn sum_wide(&self, values: &mut [f64]) {
        self.sum_any(values);
    }

    /// In each round a rank sends to one neighbour and receives from another, so both directions of its link are busy.
    fn scatter_sum(&self, all: &[f32], own: &mut [f32], place: &dyn Fn(usize) -> Range<usize>) {
        const EACH: usize = CHUNK / size_of::<f32>();
        let (rank, count) = self.watched(|line| (line.communicator.rank(), line.communicator.size()));
        own.copy_from_slice(&all[place(rank as usize)]);
        for distance in 1..count {
            let (to, from) = ((rank + distance) % count, (rank + count - distance) % count);
            let (mut sent, mut sums) = (all[place(to as usize)].chunks(EACH), own.chunks_mut(EACH));
            // The first rank's share is the largest.
            for _ in 0..place(0).len().div_ceil(EACH) {
                let (sent, sums) = (sent.next().unwrap_or_default(), sums.next().unwrap_or_default());
                self.watched(|Line { communicator, copy, .. }| {
                    copy.resize(copy.len().max(size_of_val(sums).div_ceil(size_of::<u64>())), 0);
                    let terms = &mut bytemuck::cast_slice_mut::<_, f32>(copy)[..sums.len()];
                    let [to, from] = [to, from].map(|other| communicator.process_at_rank(other));
                    send_receive_into(sent, &to, terms, &from);
                    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += *term);
                });
            }
        }
    }

    fn broadcast(&self, bytes: &mut [u8], root: usize) {
        for chunk in bytes.chunks_mut(CHUNK) {
            self.watched(|line| line.communicator.process_at_rank(root as i32).broadcast_into(chunk));
        }
    }

    fn gather(&self, own: &[u8], all: &mut [u8], place: &dyn Fn(usize) -> Range<usize>) {
        self.watched(|Line { communicator, counts, starts, .. }| {
            let places = (0..communicator.size() as usize).map(place);
            counts.splice(.., places.clone().map(|place| place.len() as i32));
            starts.splice(.., places.map(|place| place.start as i32));
            communicator.all_gather_varcount_into(own, &mut PartitionMut::new(all, &counts[..], &starts[..]));
        });
    }

    fn split(&self, colour: usize) -> Arc<dyn Transport> {
        let split = self.watched(|line| line.communicator.split_by_color(Color::with_value(colour as i32)));
        Self::open(split.expect("each rank has a colour"))
    }
}
