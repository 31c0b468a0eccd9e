//! The collectives of ranks whose tensors lie on GPUs. The ranks still meet over MPI, and the data goes over NCCL.

use std::ptr;

use slotgrad_kernels::cuda::{Collective, Event, Gpu, Nccl, Stream};

use super::tally::Started;
use super::{OnDevice, Raw};
use crate::Result;
use crate::device::Buffer;
use crate::error::ensure;
use crate::ranks::{Exchange, Ranks, Tag};
use crate::task::span::{Span, SpanMut};

/// A collective, and the address and the length of its bytes.
type Range = (Collective, u64, usize);

impl Ranks {
    /// Joins this rank's GPU to those of the others, unless that has been done.
    pub(crate) fn connect(&self, gpu: &'static Gpu) -> Result<()> {
        if self.count() == 1 {
            return Ok(());
        }
        if let Some(known) = self.nccl().get() {
            let is_same = || {
                ensure!(
                    ptr::eq(known.gpu, gpu),
                    Device,
                    "this rank has joined the others with another GPU: use one for each"
                );
                Ok(())
            };
            return self.agree(Tag::Building, is_same());
        }
        let name = if self.rank() == 0 { Nccl::name() } else { Nccl::check().map(|()| [0; Nccl::NAME_BYTES]) };
        let mut name = self.agree(Tag::Building, name.on_device())?;
        self.broadcast(Tag::Building, 0, &mut name)?;
        let context = "the ranks' GPUs cannot be joined (each needs its own: choose it by `Ranks::local_rank`)";
        let joined = self.watched(Tag::Building, [0; 2], || Nccl::join(gpu, name, self.rank(), self.count()))?;
        let joined = joined.transpose().on_device().map_err(|error| error.within(context));
        self.agree(Tag::Building, joined).map(|nccl| _ = nccl.map(|nccl| self.nccl().set(nccl)))
    }

    /// Calls `work` once all ranks have come with the same `details`. If it outlasts `SLOTGRAD_TIMEOUT`, the job is ended. It is
    /// not called where the other ranks are only pretended.
    fn watched<T>(&self, tag: Tag, details: [usize; 2], mut work: impl FnMut() -> T) -> Result<Option<T>> {
        let mut result = None;
        self.collective(tag, details, |transport| transport.watch(&mut || result = Some(work()))).map(|()| result)
    }

    /// Runs collectives on `stream`, once all ranks have come with the same, and waits for them.
    ///
    /// # Safety
    /// The ranges must be allocated and aligned, and only work that `stream` orders may touch them.
    unsafe fn exchange(&self, tag: Tag, place: usize, stream: Stream, ranges: &[Range]) -> Result<()> {
        let Some(nccl) = self.nccl().get() else { return Ok(()) };
        let lengths = ranges.iter().fold(0usize, |mixed, (.., len)| mixed.wrapping_mul(1_000_003).wrapping_add(*len));
        // SAFETY: the caller vouches for the ranges, and the meeting for their lengths on the other ranks.
        let done = self.watched(tag, [place, lengths], || unsafe { nccl.run(stream, ranges.iter().copied()) })?;
        done.unwrap_or(Ok(())).on_device().map_err(|error| self.abandon(error))
    }

    /// Runs collectives on ranges of a task's own slots.
    pub(crate) fn run(&self, cuda: &Raw, place: usize, ranges: &[Range]) -> Result<()> {
        // SAFETY: the slots are the task's alone, and it is ordered by this stream.
        let exchange = |stream| unsafe { self.exchange(Tag::Operator, place, stream, ranges) };
        cuda.start(Started::plain("NCCL"), ranges.iter().map(|&(_, address, _)| address), exchange)
    }

    /// Marks the work that the GPU has been given so far. `None` unless `buffers` lie on it.
    pub(crate) fn mark(&self, buffers: &[Buffer]) -> Option<Result<Event>> {
        let gpu = self.nccl().get().filter(|_| buffers.iter().any(|buffer| Span::from(buffer).host().is_none()))?.gpu;
        Some(Event::new(gpu).and_then(|event| gpu.stream.record(&event).map(|()| event)).on_device())
    }

    /// Delivers `spans` beside the GPU's other work, once that has reached `ready`, and waits for it.
    pub(crate) fn deliver<'a>(
        &self,
        ready: &Event,
        exchange: Exchange,
        spans: impl Iterator<Item = SpanMut<'a>>,
    ) -> Result<()> {
        let stream = self.nccl().get().expect("they have made the mark").stream;
        let (tag, collective) = match exchange {
            Exchange::AllReduce => (Tag::Gradients, Collective::Sum),
            Exchange::Broadcast(root) => (Tag::Updating, Collective::From(root)),
        };
        let range = |span| match span {
            SpanMut::Remote(remote) => Some((collective, remote.address, remote.len)),
            SpanMut::Host(_) => None,
        };
        let ranges = Vec::from_iter(spans.filter_map(range));
        stream.after(ready).on_device()?;
        // SAFETY: the spans are borrowed until the stream is done, and their earlier work comes before `ready`.
        unsafe { self.exchange(tag, 0, stream, &ranges) }
    }
}
