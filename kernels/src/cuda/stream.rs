//! Streams, the events that order them, and graphs captured from them.

use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};

use super::error::{Status, call};
use super::gpu::Context;
use super::{Gpu, Installation, Result};

/// A queue of work on a GPU, which lives as long as the process.
#[derive(Clone, Copy)]
pub struct Stream {
    handle: sys::CUstream,
    context: Context,
}

/// A point in a stream's work. One that has never been recorded has been reached.
pub struct Event(sys::CUevent, Context);

/// Captured work, ready to be started in one call. It holds addresses, and does not keep their memory alive.
pub struct Graph(sys::CUgraphExec, Context);

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: and several at once.
unsafe impl Sync for Stream {}
// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: any thread may use a graph, though only one at a time, which is why it is not `Sync`.
unsafe impl Send for Graph {}

impl Stream {
    pub(super) fn new(context: Context) -> Result<Self> {
        let mut handle = ptr::null_mut();
        context.enter()?;
        // SAFETY: it writes one handle. A stream that does not block has nothing to do with the default one.
        unsafe { call!(sys::cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Self { handle, context })
    }

    /// The handle, for a call that follows at once on this thread.
    pub(super) fn enter(self) -> Result<sys::CUstream> {
        self.context.enter().map(|()| self.handle)
    }

    /// Waits for all its work.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(sys::cuStreamSynchronize(self.enter()?)) }
    }

    /// Moves `event` to the end of the work so far.
    pub fn record(self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(sys::cuEventRecord(event.0, self.enter()?)) }
    }

    /// Has later work wait for where `event` is now. The host does not wait.
    pub fn after(self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(sys::cuStreamWaitEvent(self.enter()?, event.0, 0)) }
    }

    /// Captures what `work` puts on this stream, in place of running it. Meanwhile this thread must neither wait for
    /// the GPU nor allocate.
    pub fn capture<E>(
        self,
        work: impl FnOnce() -> std::result::Result<(), E>,
    ) -> Result<std::result::Result<Graph, E>> {
        let (mode, mut graph, mut ready) =
            (sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is alive.
        unsafe { call!(sys::cuStreamBeginCapture_v2(self.enter()?, mode))? };
        let worked = work();
        // SAFETY: each call writes one handle, and the graph is destroyed once, after its last use.
        let made = unsafe {
            call!(sys::cuStreamEndCapture(self.enter()?, &mut graph)).and_then(|()| {
                let made = call!(sys::cuGraphInstantiateWithFlags(&mut ready, graph, 0));
                sys::cuGraphDestroy(graph);
                made.map(|()| Graph(ready, self.context))
            })
        };
        worked.map_or_else(|error| Ok(Err(error)), |()| made.map(Ok))
    }

    /// Starts a graph.
    ///
    /// # Safety
    /// Every call that was captured must be as valid now as it was then.
    pub unsafe fn replay(self, graph: &mut Graph) -> Result<()> {
        // SAFETY: the caller vouches for its contents.
        unsafe { call!(sys::cuGraphLaunch(graph.0, self.enter()?)) }
    }
}

impl Event {
    /// An event that only orders work.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Self::with_flags(gpu, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// One that also takes the time.
    pub fn timed(gpu: &Gpu) -> Result<Self> {
        Self::with_flags(gpu, sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(gpu: &Gpu, flags: sys::CUevent_flags) -> Result<Self> {
        let mut handle = ptr::null_mut();
        gpu.enter()?;
        // SAFETY: it writes one handle.
        unsafe { call!(sys::cuEventCreate(&mut handle, flags as u32)) }.map(|()| Self(handle, gpu.stream.context))
    }

    /// Whether the work before it is done.
    pub fn is_reached(&self) -> Result<bool> {
        self.1.enter()?;
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.of("cuEventQuery").map(|()| true),
        }
    }

    /// Waits until it is.
    pub fn wait(&self) -> Result<()> {
        self.1.enter()?;
        // SAFETY: the event is alive.
        unsafe { call!(sys::cuEventSynchronize(self.0)) }
    }

    /// The time from an earlier event. Both must be timed and reached.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let (installation, mut milliseconds) = (Installation::get()?, 0.0);
        self.1.enter()?;
        // SAFETY: both are alive, and it writes one float.
        unsafe { call!(installation.elapsed_time(&mut milliseconds, start.0, self.0))? };
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver keeps it for as long as a stream needs it.
        _ = self.1.enter().map(|()| unsafe { sys::cuEventDestroy_v2(self.0) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver lets a running one finish.
        _ = self.1.enter().map(|()| unsafe { sys::cuGraphExecDestroy(self.0) });
    }
}
