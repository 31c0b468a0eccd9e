//! Collectives between GPUs, by NCCL. They have run only on a stand-in for it, and not on hardware.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use super::error::{Status, call, require, text};
use super::library::functions;
use super::{Event, Failure, Gpu, Result, Stream};

/// The numbers of `ncclUint8`, `ncclFloat32`, `ncclFloat64` and `ncclSum`.
const BYTE: c_int = 1;
const FLOAT: c_int = 7;
const DOUBLE: c_int = 8;
const SUM: c_int = 0;
/// For so long a wait keeps its processor, and then it sleeps for the second time between looks.
const EAGER: Duration = Duration::from_millis(2);
const PAUSE: Duration = Duration::from_micros(50);

/// What each of the library's functions returns.
#[repr(transparent)]
struct StatusCode(c_int);

/// `ncclUniqueId`
#[repr(C)]
struct Name([u8; Nccl::NAME_BYTES]);

functions! {
    struct Functions {
        fn ncclGetErrorString(c_int) -> *const c_char;
        fn ncclGetUniqueId(*mut Name) -> StatusCode;
        fn ncclCommInitRank(*mut *mut c_void, c_int, Name, c_int) -> StatusCode;
        fn ncclCommGetAsyncError(*mut c_void, *mut StatusCode) -> StatusCode;
        fn ncclCommAbort(*mut c_void) -> StatusCode;
        fn ncclGroupStart() -> StatusCode;
        fn ncclGroupEnd() -> StatusCode;
        fn ncclAllReduce(u64, u64, usize, c_int, c_int, *mut c_void, *mut c_void) -> StatusCode;
        fn ncclReduce(u64, u64, usize, c_int, c_int, c_int, *mut c_void, *mut c_void) -> StatusCode;
        fn ncclBroadcast(u64, u64, usize, c_int, c_int, *mut c_void, *mut c_void) -> StatusCode;
    }
}

fn functions() -> Result<&'static Functions> {
    static LOADED: OnceLock<Result<Functions>> = OnceLock::new();
    LOADED.get_or_init(|| Functions::load(["libnccl.so.2", "nccl.dll"])).as_ref().map_err(|cause| {
        Failure(format!("several GPUs need NCCL, but {cause}: install it, and put its lib folder on LD_LIBRARY_PATH"))
    })
}

impl Status for StatusCode {
    fn failure(self) -> Option<String> {
        let describe = functions().ok().filter(|_| self.0 != 0)?.ncclGetErrorString;
        // SAFETY: it returns a static string.
        Some(format!("{}; NCCL_DEBUG=WARN tells more", unsafe { text(describe(self.0)) }))
    }
}

/// What is done to a range of a GPU's memory.
#[derive(Clone, Copy, Debug)]
pub enum Collective {
    /// Its `f32` are summed over the ranks.
    Sum,
    /// Its `f64` are.
    WideSum,
    /// Its `f32` are summed over the ranks, and only one of them gets the sums.
    SumTo {
        /// That rank.
        root: usize,
        /// Where it gets them. The range itself stays as it is.
        target: u64,
    },
    /// It gets the bytes that this rank has.
    From(usize),
}

/// One rank's end of a group of GPUs. It is never closed, since that would have to be done by all ranks at once.
pub struct Nccl {
    handle: Mutex<Handle>,
    /// This rank's GPU.
    pub gpu: &'static Gpu,
    /// For collectives that go on beside the GPU's other work.
    pub stream: Stream,
}

/// Null once it has failed.
struct Handle(*mut c_void);

// SAFETY: any thread may use a communicator, and the mutex lets only one at a time.
unsafe impl Send for Handle {}

impl Nccl {
    /// The bytes of the name by which the ranks of a group find each other.
    pub const NAME_BYTES: usize = 128;

    /// Fails unless the library is there.
    pub fn check() -> Result<()> {
        functions().map(drop)
    }

    /// A name for a new group. One rank makes it, and gives it to the others.
    pub fn name() -> Result<[u8; Self::NAME_BYTES]> {
        let (nccl, mut name) = (functions()?, Name([0; Self::NAME_BYTES]));
        // SAFETY: it writes one name.
        unsafe { call!(nccl.ncclGetUniqueId(&mut name)) }.map(|()| name.0)
    }

    /// Joins the group of this name, and waits for all its `count` ranks.
    pub fn join(gpu: &'static Gpu, name: [u8; Self::NAME_BYTES], rank: usize, count: usize) -> Result<Self> {
        let (nccl, mut handle, stream) = (functions()?, ptr::null_mut(), Stream::new(gpu.context)?);
        // SAFETY: it writes one handle. Making the stream has made the GPU this thread's.
        unsafe { call!(nccl.ncclCommInitRank(&mut handle, count as i32, Name(name), rank as i32))? };
        Ok(Self { handle: Mutex::new(Handle(handle)), gpu, stream })
    }

    /// Runs some collectives as one, each on so many bytes from an address on, and waits for them. A rank that NCCL finds to be
    /// lost is an error, after which the group is of no more use.
    ///
    /// # Safety
    /// The ranges and targets must be allocated and aligned for their elements, and only work that `stream` orders may touch them. All
    /// ranks must run the same collectives on the same lengths.
    pub unsafe fn run(&self, stream: Stream, all: impl IntoIterator<Item = (Collective, u64, usize)>) -> Result<()> {
        let (nccl, mut handle) = (functions()?, self.handle.lock().unwrap_or_else(PoisonError::into_inner));
        require!(!handle.0.is_null(), "an earlier collective has failed");
        let (group, done, on) = (handle.0, Event::new(self.gpu)?, stream.enter()?.cast());
        let start = |(collective, at, len): (Collective, u64, usize)| {
            // SAFETY: the caller vouches for the range.
            unsafe {
                match collective {
                    Collective::Sum => call!(nccl.ncclAllReduce(at, at, len / 4, FLOAT, SUM, group, on)),
                    Collective::WideSum => call!(nccl.ncclAllReduce(at, at, len / 8, DOUBLE, SUM, group, on)),
                    Collective::SumTo { root, target } => {
                        call!(nccl.ncclReduce(at, target, len / 4, FLOAT, SUM, root as i32, group, on))
                    }
                    Collective::From(root) => call!(nccl.ncclBroadcast(at, at, len, BYTE, root as i32, group, on)),
                }
            }
        };
        // SAFETY: it takes no argument, and the group is ended whatever happens in it.
        unsafe { call!(nccl.ncclGroupStart())? };
        let started = all.into_iter().filter(|&(.., len)| len > 0).try_for_each(start);
        // SAFETY: a group has been started on this thread.
        let started = started.and(unsafe { call!(nccl.ncclGroupEnd()) }).and_then(|()| stream.record(&done));
        started.and_then(|()| wait(nccl, group, &done)).inspect_err(|_| {
            // SAFETY: the handle is not used again. This ends the kernels that wait, so that the stream goes on.
            unsafe { (nccl.ncclCommAbort)(std::mem::replace(&mut handle.0, ptr::null_mut())) };
        })
    }
}

/// A wait for the stream would never end if a rank is lost, which NCCL tells only when it is asked.
fn wait(nccl: &Functions, group: *mut c_void, done: &Event) -> Result<()> {
    let started = Instant::now();
    while !done.is_reached()? {
        let mut state = StatusCode(0);
        // SAFETY: the group is alive, and it writes one status.
        unsafe { call!(nccl.ncclCommGetAsyncError(group, &mut state))? };
        state.of("a collective between the GPUs")?;
        if started.elapsed() < EAGER { thread::yield_now() } else { thread::sleep(PAUSE) }
    }
    Ok(())
}
