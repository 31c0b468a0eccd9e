//! Dispatches that serve many tasks: each task only adds a job, and the dispatch comes before anything else does.

use foldhash::HashSet;
use slotgrad_kernels::copy::Element;

use super::Wgpu;
use super::bound::Bound;
use super::dispatch::binding_of;
use super::driver::Temporary;
use crate::Result;
use crate::gpu::Start;
use crate::gpu::faults::Describe;

/// The elements that a workgroup takes, its threads, and the words of a job: `BLOCK` and `JOB` in `jobs.wgsl`.
const BLOCK: usize = 4096;
const THREADS: usize = 64;
const JOB_WORDS: usize = 20;
/// The bindings that a batch leaves for its table, the fault record and partial sums.
const OTHER_BINDINGS: usize = 3;
/// The address of a missing tensor.
const NOWHERE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Update,
    Norm,
    Copy,
}

pub(super) struct Batch {
    kind: Kind,
    jobs: Vec<u32>,
    blocks: usize,
    chunks: Vec<u64>,
    bytes: usize,
    touched: HashSet<u64>,
}

impl Wgpu {
    /// The chunk of an address. Made-up ones are all taken to lie in one.
    fn chunk_of(&self, address: u64, how: &Start) -> (u64, usize) {
        if *how == Start::Listed { (0, 0) } else { self.context().locate(address) }
    }

    /// The address that `word` takes, given the chunks that are bound.
    fn address_in(&self, chunks: &mut Vec<u64>, tensor: Bound, how: &Start) -> u32 {
        let (chunk, start) = self.chunk_of(tensor.bytes.address, how);
        if tensor.is_there() { ((binding_of(chunks, chunk) as u32) << 28) | (start / 4) as u32 } else { NOWHERE }
    }

    /// Adds a job for each piece of `tensors` in which all of them stay in one buffer. They have the same number of words. A job has
    /// its first block, its length, whether it is the last piece, the addresses of the tensors and of the `scalars`, and the `details`.
    /// Jobs run side by side, so one that touches what another has, ends the batch. The first `written` tensors also count as moved twice.
    fn add_job(
        &self,
        kind: Kind,
        (tensors, written): (&[Bound], usize),
        scalars: &[Bound],
        details: &[u32],
    ) -> Result<()> {
        let (context, len) = (self.context(), tensors[0].count());
        let touches = Vec::from_iter(
            tensors.iter().chain(scalars.first()).filter(|own| own.is_there()).map(|own| own.bytes.address),
        );
        let mut done = 0;
        loop {
            let run = self.run()?;
            let rest = Vec::from_iter(tensors.iter().map(|own| own.skip(done)));
            let room = |own: &Bound| (context.chunk_bytes - self.chunk_of(own.bytes.address, &run.how).1) / 4;
            let count = rest
                .iter()
                .filter(|own| own.is_there() && run.how != Start::Listed)
                .map(room)
                .fold(len - done, usize::min);
            let is_full = run.batch.as_ref().is_some_and(|batch| {
                let mut chunks = batch.chunks.clone();
                // All pieces of a norm must be in one batch, so it counts all of its tensor's chunks at first.
                let later = (0..if kind == Kind::Norm { len - done } else { 0 })
                    .step_by(context.chunk_bytes / 8)
                    .map(|at| rest[0].skip(at));
                let ends = later.chain((kind == Kind::Norm).then(|| tensors[0].skip(len.saturating_sub(1))));
                rest.iter()
                    .chain(scalars)
                    .copied()
                    .chain(ends)
                    .for_each(|own| _ = self.address_in(&mut chunks, own, &run.how));
                let clashes =
                    done == 0 && (batch.kind != kind || touches.iter().any(|address| batch.touched.contains(address)));
                clashes || (chunks.len() + OTHER_BINDINGS > context.bindings && (done == 0 || kind != Kind::Norm))
            });
            drop(run);
            if is_full {
                self.flush_jobs()?;
            }
            let run = &mut *self.run()?;
            let new = || Batch {
                kind,
                jobs: Vec::new(),
                blocks: 0,
                chunks: Vec::new(),
                bytes: 0,
                touched: HashSet::default(),
            };
            let (batch, is_last) = (run.batch.get_or_insert_with(new), done + count == len);
            let addresses = Vec::from_iter(
                rest.iter().chain(scalars).map(|&own| self.address_in(&mut batch.chunks, own, &run.how)),
            );
            let fields = [batch.blocks as u32, count as u32, is_last.into()]
                .into_iter()
                .chain(addresses)
                .chain(details.iter().copied());
            batch.jobs.extend(fields.chain(std::iter::repeat(0)).take(JOB_WORDS));
            batch.blocks += count.div_ceil(BLOCK);
            batch.bytes += 4 * count * tensors.iter().chain(&tensors[..written]).filter(|own| own.is_there()).count();
            batch.touched.extend(&touches);
            done += count;
            if is_last {
                return Ok(());
            }
        }
    }

    /// `tensors` are the weight, its square, mean and velocity, and its gradient. `scalars` are its count of updates, the rate, the
    /// scale and the limit.
    pub(crate) fn add_update(&self, tensors: [Bound; 5], scalars: [Bound; 4], settings: [u32; 6]) -> Result<()> {
        self.add_job(Kind::Update, (&tensors, 4), &scalars, &settings)
    }

    /// Writes a tensor's norm, and raises a fault if that is not finite.
    pub(crate) fn add_norm(&self, tensor: Bound, norm: Bound, describe: Describe) -> Result<()> {
        let site = self.run()?.pass.site(describe);
        self.add_norm_of_site(tensor, norm, site)
    }

    pub(super) fn add_norm_of_site(&self, tensor: Bound, norm: Bound, site: u64) -> Result<()> {
        self.add_job(Kind::Norm, (&[tensor], 0), &[norm], &[site as u32, (site >> 32) as u32])
    }

    /// A copy of words that is left out after a fault.
    pub(super) fn add_copy(&self, from: Bound, to: Bound) -> Result<()> {
        self.add_job(Kind::Copy, (&[from, to], 0), &[], &[])
    }

    /// A dispatch that reads each of some scalars as `word(scalars(i))`.
    pub(crate) fn gathering(&self, entry: &'static str, scalars: &[Bound]) -> Result<super::Dispatch<'_>> {
        let (mut chunks, run) = (Vec::new(), self.run()?);
        let addresses = Vec::from_iter(scalars.iter().map(|&own| self.address_in(&mut chunks, own, &run.how)));
        drop(run);
        Ok(self.kernel(entry).reaching(&chunks, 0).read("scalars", self.table(addresses)?))
    }

    pub(super) fn flush_jobs(&self) -> Result<()> {
        let Some(Batch { kind, jobs, blocks, chunks, bytes, .. }) = self.run()?.batch.take() else { return Ok(()) };
        let (count, table) = (jobs.len() / JOB_WORDS, self.table(jobs)?);
        let of = |entry, bytes| {
            self.kernel(entry).reaching(&chunks, bytes).read("jobs", table).size("job_count", count).recording()
        };
        match kind {
            Kind::Update => of("update", bytes).run(blocks * THREADS).and_then(|()| of("count_updates", 0).run(count)),
            Kind::Copy => of("copy_unless_faulty", bytes).run(blocks * THREADS),
            Kind::Norm => {
                let sums = self.temporary(Temporary::Sums, Element::F32, 4 * blocks)?;
                of("sum_squares", bytes).write("sums", sums).run_lines(blocks, BLOCK)?;
                of("finish_norms", 0).read("sums", sums).run_lines(count, blocks.next_power_of_two().min(1 << 13))?;
                of("check_norms", 0).loops_long().run(1)
            }
        }
    }
}
