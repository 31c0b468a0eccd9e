//! The communication thread, which runs collectives while the caller goes on with backward. It takes ownership of whole
//! buffers and hands them back afterwards, so it shares no memory with a running step.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use crate::device::Buffer;
use crate::ranks::{Exchange, Ranks, Tag};
use crate::{Device, Error, ErrorKind, Result};

struct Request {
    exchange: Exchange,
    buffers: Vec<Buffer>,
    outcome: Result<()>,
    /// If the buffers are on a GPU, an event that fires when the GPU has finished writing them.
    #[cfg(feature = "cuda")]
    ready: Option<Result<slotgrad_kernels::cuda::Event>>,
}

/// A handle of the thread, which carries out requests in order. All ranks must send the same requests.
pub(super) struct CommunicationThread {
    #[cfg(feature = "cuda")]
    ranks: Ranks,
    outbox: SyncSender<Request>,
    inbox: Receiver<Request>,
    /// Emptied lists of buffers, oldest first. They are used again, so that a step allocates nothing.
    spare: VecDeque<Vec<Buffer>>,
    room: [usize; 2],
}

impl CommunicationThread {
    /// Starts the thread, with room for so many `requests` at once. It gets a buffer of `packing` bytes, into which it
    /// copies small buffers to send them in one call.
    pub fn start(ranks: Ranks, requests: usize, packing: usize) -> Result<Self> {
        let (room, mut packing) = ([requests, packing], Device::interpreter().allocate(packing, "packing gradients")?);
        let ((outbox, sent), (done, inbox)) = (sync_channel::<Request>(requests), sync_channel(requests));
        let own = ranks.clone();
        // The thread is never joined, because it may be waiting for ranks that will never come.
        let work = move || {
            for mut request in sent {
                request.outcome = Error::catching(|| request.deliver(&own, &mut packing));
                if done.send(request).is_err() {
                    break;
                }
            }
        };
        let started = thread::Builder::new().name("slotgrad-reduce".into()).spawn(work);
        started.map_err(|cause| {
            Error::new(ErrorKind::Device, format!("the communication thread cannot start: {cause}"))
        })?;
        Ok(Self {
            #[cfg(feature = "cuda")]
            ranks,
            outbox,
            inbox,
            spare: VecDeque::new(),
            room,
        })
    }

    /// Whether it was started for at least so many `requests` and `packing` bytes.
    pub fn has_room(&self, requests: usize, packing: usize) -> bool {
        requests <= self.room[0] && packing <= self.room[1]
    }

    /// Queues an `exchange` of the buffers of the `holders` at these `places`. The buffers are moved to the thread, so
    /// the holders have empty ones until `collect` puts them back.
    pub fn send<T>(
        &mut self,
        exchange: Exchange,
        holders: &mut [T],
        places: &[usize],
        buffer: fn(&mut T) -> &mut Buffer,
    ) {
        let mut buffers = self.spare.pop_front().unwrap_or_default();
        buffers.extend(places.iter().map(|&place| std::mem::take(buffer(&mut holders[place]))));
        #[cfg(feature = "cuda")]
        let ready = self.ranks.mark(&buffers);
        self.outbox
            .send(Request {
                exchange,
                buffers,
                outcome: Ok(()),
                #[cfg(feature = "cuda")]
                ready,
            })
            .expect(RUNNING);
    }

    /// Waits for the oldest request, and puts its buffers back, whether or not the exchange has succeeded.
    pub fn collect<T>(&mut self, holders: &mut [T], places: &[usize], buffer: fn(&mut T) -> &mut Buffer) -> Result<()> {
        let Request { mut buffers, outcome, .. } = self.inbox.recv().expect(RUNNING);
        places.iter().zip(buffers.drain(..)).for_each(|(&place, own)| *buffer(&mut holders[place]) = own);
        self.spare.push_back(buffers);
        outcome
    }
}

const RUNNING: &str = "the thread runs as long as its handle lives";

impl Request {
    fn deliver(&mut self, ranks: &Ranks, packing: &mut Buffer) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(ready) = self.ready.take() {
            return ranks.deliver(&ready?, self.exchange, self.buffers.iter_mut().map(Into::into));
        }
        deliver_packed(ranks, self.exchange, &mut self.buffers, packing)
    }
}

fn deliver_packed(ranks: &Ranks, exchange: Exchange, mut buffers: &mut [Buffer], packing: &mut Buffer) -> Result<()> {
    let send = |bytes: &mut [u8]| match exchange {
        Exchange::AllReduce => ranks.sum_floats(Tag::Gradients, 0, bytemuck::cast_slice_mut(bytes)),
        Exchange::Broadcast(root) => ranks.broadcast(Tag::Updating, root, bytes),
    };
    while !buffers.is_empty() {
        let mut filled = 0;
        let fits = |buffer: &&Buffer| {
            filled += buffer.len();
            filled <= packing.len()
        };
        let (count, run);
        count = buffers.iter().take_while(fits).count().max(1);
        (run, buffers) = buffers.split_at_mut(count);
        if let [only] = run {
            only.edit(send)??;
            continue;
        }
        packing.edit(|packed| {
            let mut end = 0;
            for buffer in &*run {
                packed[end..][..buffer.len()].copy_from_slice(buffer.bytes()?);
                end += buffer.len();
            }
            send(&mut packed[..end])?;
            run.iter_mut().rev().try_for_each(|buffer| {
                end -= buffer.len();
                buffer.write(&packed[end..][..buffer.len()])
            })
        })??;
    }
    Ok(())
}
