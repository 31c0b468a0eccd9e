//! Which samples make each batch of an epoch, and the thread that gathers them ahead of time.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};
use std::{fmt, panic};

use slotgrad_kernels::random::Stream;

use super::dataset::shuffled;
use super::{Dataset, Draws};
use crate::Result;
use crate::error::ensure;
use crate::ranks::Ranks;

/// Cuts a data set into batches.
///
/// An epoch depends only on the seed and its number. So a place in a run is two numbers, an epoch and a count of
/// samples, and prefetching changes nothing but the time.
pub struct Loader<D> {
    dataset: Arc<D>,
    /// At least 1, even if the user's was not.
    size: usize,
    has_size: bool,
    seed: Option<u64>,
    drops_last: bool,
    ahead: usize,
    ranks: Option<Ranks>,
    /// That of each sample, if batches are to have samples of like lengths.
    lengths: Option<Arc<[usize]>>,
}

/// How many batches' worth of samples are sorted by their lengths together. Fewer would pad more, and more would mix less.
const BUCKET: usize = 50;

impl<D: Dataset> Loader<D> {
    /// The samples in their order, in batches of `size`. The last may be short. With the size 0, each is an error.
    pub fn new(dataset: D, size: usize) -> Self {
        Self {
            dataset: Arc::new(dataset),
            size: size.max(1),
            has_size: size > 0,
            seed: None,
            drops_last: false,
            ahead: 0,
            ranks: None,
            lengths: None,
        }
    }

    /// Gives each epoch an order of its own. The seed also decides the data set's [`Draws`], and is 0 without this.
    #[must_use]
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Puts samples of like lengths into a batch, so that little of it is padding. `lengths` has that of each sample, in any
    /// unit. With [`shuffle`](Self::shuffle), each epoch still has other batches in another order.
    pub fn bucket_by_length(self, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let (lengths, count) = (Arc::<[_]>::from_iter(lengths), self.dataset.count());
        ensure!(
            lengths.len() == count,
            Size,
            "there are {} lengths, but {count} samples: give one for each",
            lengths.len()
        );
        Ok(Self { lengths: Some(lengths), ..self })
    }

    /// Leaves out a last batch that is short.
    #[must_use]
    pub fn drop_last(self) -> Self {
        Self { drops_last: true, ..self }
    }

    /// Has another thread keep up to `batches` ready.
    #[must_use]
    pub fn prefetch(self, batches: usize) -> Self {
        Self { ahead: batches, ..self }
    }

    /// Gives this rank only its share of each batch, so that the `ranks` together see each sample once an epoch. Shares
    /// differ by at most one sample, and may be empty. Sizes and counts stay those of the whole batches.
    ///
    /// A [`Trainer`](crate::train::Trainer) does this by itself, with [`Session::ranks`](crate::Session::ranks).
    #[must_use]
    pub fn shard(self, ranks: &Ranks) -> Self {
        Self { ranks: Some(ranks.clone()), ..self }
    }

    /// The same batches, shared among `ranks`.
    pub(crate) fn among(&self, ranks: &Ranks) -> Result<Self> {
        let place = |ranks: &Ranks| (ranks.rank(), ranks.count());
        let own = self.ranks.as_ref().unwrap_or(ranks);
        ensure!(
            place(own) == place(ranks),
            Setting,
            "the loader is sharded for {own:?}, but the session is {ranks:?}: leave `shard` out"
        );
        Ok(Self { dataset: self.dataset.clone(), ranks: Some(ranks.clone()), lengths: self.lengths.clone(), ..*self })
    }

    /// The data set.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// How many samples an epoch has.
    pub fn samples(&self) -> usize {
        let count = self.dataset.count();
        if self.drops_last { count - count % self.size } else { count }
    }

    /// How many batches an epoch has.
    pub fn batches(&self) -> usize {
        self.samples().div_ceil(self.size)
    }

    /// The batches of the epoch `number`.
    pub fn epoch(&self, number: u64) -> Batches<D> {
        self.epoch_after(number, 0)
    }

    /// The batches of the epoch `number` that follow its first `samples` samples.
    pub fn epoch_after(&self, number: u64, samples: usize) -> Batches<D> {
        let mut order = order(self.dataset.count(), self.seed, number);
        order.truncate(self.samples());
        if let Some(lengths) = &self.lengths {
            order
                .chunks_mut(self.size.saturating_mul(BUCKET))
                .for_each(|bucket| bucket.sort_by_key(|&sample| lengths[sample]));
            // A short batch stays the last.
            let (whole, seed) = (order.len() / self.size, self.seed.map(|seed| !seed));
            let batches =
                self::order(whole, seed, number).into_iter().flat_map(|batch| &order[batch * self.size..][..self.size]);
            order = batches.chain(&order[whole * self.size..]).copied().collect();
        }
        order.drain(..samples.min(order.len()));
        let draws = Draws::new(self.seed.unwrap_or(0), number);
        let work = Arc::new(Work {
            dataset: self.dataset.clone(),
            order,
            size: self.size,
            has_size: self.has_size,
            draws,
            ranks: self.ranks.clone(),
        });
        let worker = (self.ahead > 0).then(|| Worker::start(work.clone(), self.ahead)).flatten();
        Batches { work, done: 0, worker }
    }

    /// A number that differs for other data, and for other lengths that it is put in order by.
    pub(crate) fn fingerprint(&self) -> Option<u64> {
        let lengths = self.lengths.iter().flat_map(|lengths| lengths.iter().map(|&length| Some(length as u64)));
        super::fingerprint::join([self.dataset.fingerprint()].into_iter().chain(lengths))
    }

    /// The batch size, and the seed of the order if there is one.
    pub(crate) fn settings(&self) -> (usize, Option<u64>) {
        (self.size, self.seed)
    }
}

fn order(count: usize, seed: Option<u64>, epoch: u64) -> Vec<usize> {
    match seed {
        Some(seed) => shuffled(count, Stream::new(seed).named("shuffle").fork(epoch)),
        None => Vec::from_iter(0..count),
    }
}

impl<D> fmt::Debug for Loader<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("size", &self.size).field("seed", &self.seed).finish_non_exhaustive()
    }
}

/// All that gathering an epoch's batches takes.
struct Work<D> {
    dataset: Arc<D>,
    order: Vec<usize>,
    size: usize,
    has_size: bool,
    draws: Draws,
    ranks: Option<Ranks>,
}

impl<D: Dataset> Work<D> {
    /// This rank's share of the batch of these samples.
    fn batch(&self, samples: &[usize]) -> Result<D::Batch> {
        ensure!(self.has_size, Setting, "the loader's batch size is 0: give `Loader::new` at least 1");
        let share = self.ranks.as_ref().map_or(0..samples.len(), |ranks| ranks.share_of(ranks.rank(), samples.len()));
        self.dataset.batch(&samples[share], self.draws)
    }
}

struct Worker<B> {
    ready: Receiver<Result<B>>,
    thread: JoinHandle<()>,
}

impl<B: Send + 'static> Worker<B> {
    /// `None` if the system has no thread to give: the batches are the same without one.
    fn start<D: Dataset<Batch = B>>(work: Arc<Work<D>>, ahead: usize) -> Option<Self> {
        // The batch that waits to be sent is one of those that are ready.
        let (sender, ready) = sync_channel((ahead - 1).min(work.order.len().div_ceil(work.size)));
        let gather = move || {
            for samples in work.order.chunks(work.size) {
                if sender.send(work.batch(samples)).is_err() {
                    break;
                }
            }
        };
        let thread = thread::Builder::new().name("slotgrad-prefetch".into()).spawn(gather).ok()?;
        Some(Self { ready, thread })
    }

    fn stop(self) -> thread::Result<()> {
        drop(self.ready);
        self.thread.join()
    }
}

/// The batches of one epoch.
pub struct Batches<D: Dataset> {
    work: Arc<Work<D>>,
    done: usize,
    worker: Option<Worker<D::Batch>>,
}

impl<D: Dataset> Batches<D> {
    /// The next batch, and how many samples it has on all ranks together.
    pub(crate) fn next_counted(&mut self) -> Option<(Result<D::Batch>, usize)> {
        let samples = self.work.order[self.done..].chunks(self.work.size).next()?;
        self.done += samples.len();
        let ready = self.worker.as_ref().and_then(|worker| worker.ready.recv().ok());
        // A thread that ends early has panicked in the data set's code, which the caller should hear of.
        if ready.is_none()
            && let Some(Err(cause)) = self.worker.take().map(Worker::stop)
        {
            panic::resume_unwind(cause);
        }
        Some((ready.unwrap_or_else(|| self.work.batch(samples)), samples.len()))
    }
}

impl<D: Dataset> Iterator for Batches<D> {
    type Item = Result<D::Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_counted().map(|(batch, _)| batch)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = (self.work.order.len() - self.done).div_ceil(self.work.size);
        (left, Some(left))
    }
}

impl<D: Dataset> ExactSizeIterator for Batches<D> {}

impl<D: Dataset> Drop for Batches<D> {
    fn drop(&mut self) {
        // A panic over a batch that nobody asked for is not the caller's concern.
        self.worker.take().map(Worker::stop);
    }
}

impl<D: Dataset> fmt::Debug for Batches<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").field("left", &self.len()).finish_non_exhaustive()
    }
}
