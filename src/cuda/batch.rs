//! Launches that serve many tasks: each task only adds a job, and the launch comes before anything else does.

use foldhash::HashSet;

use super::launcher::{Grid, joined, launch};
use super::{Raw, launcher::Temporary};
use crate::Result;

/// The elements that a block takes, and the words of a job: the kernels' `JOB_BLOCK` and `Job`.
const JOB_BLOCK: usize = 4096;
const JOB_WORDS: usize = 16;

/// What the jobs of a batch do.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum JobKind {
    /// An optimizer's update of one weight: `Update` in `optimizer.cu`.
    Update,
    /// The norm of one tensor: `Norm` in `optimizer.cu`.
    Norm,
    /// A copy that is left out after a fault: `Copy` in `device.cu`.
    Copy,
}

pub(super) struct Batch {
    kind: JobKind,
    jobs: Vec<u64>,
    blocks: usize,
    touched: HashSet<u64>,
}

impl Raw {
    /// Adds a job on `len` elements to a launch that serves many tasks. `details` are the fields of its kind's struct.
    /// Jobs run side by side, so one that `touches` what another has, ends the batch.
    pub fn add_job(&self, kind: JobKind, len: usize, touches: &[u64], details: &[u64]) -> Result<()> {
        let clashes =
            |batch: &Batch| batch.kind != kind || touches.iter().any(|address| batch.touched.contains(address));
        if self.run()?.batch.as_ref().is_some_and(clashes) {
            self.flush()?;
        }
        let mut run = self.run()?;
        run.tally.iter_mut().for_each(|tally| tally.add(None, details.iter().copied()));
        let batch =
            run.batch.get_or_insert_with(|| Batch { kind, jobs: Vec::new(), blocks: 0, touched: HashSet::default() });
        batch.jobs.extend(joined::<JOB_WORDS>([batch.blocks as u64, len as u64].iter().chain(details).copied()));
        batch.blocks += len.div_ceil(JOB_BLOCK);
        batch.touched.extend(touches.iter().filter(|&&address| address != 0));
        Ok(())
    }

    pub(super) fn flush(&self) -> Result<()> {
        let Some(Batch { kind, jobs, blocks, .. }) = self.run()?.batch.take() else { return Ok(()) };
        let (count, grid, record) = (jobs.len() / JOB_WORDS, Grid::blocks(blocks), self.record());
        let jobs = self.table(jobs)?;
        match kind {
            JobKind::Update => {
                launch!(self, OPTIMIZER.update, grid; jobs, count, record)?;
                launch!(self, OPTIMIZER.count_updates, self.grid(count); jobs, count, record)
            }
            JobKind::Norm => {
                let sums = self.temporary(Temporary::Sums, blocks * size_of::<f64>())?;
                launch!(self, OPTIMIZER.sum_squares, grid; jobs, count, sums)?;
                launch!(self, OPTIMIZER.finish_norms, Grid::lines(count, 0); jobs, count, sums)?;
                launch!(self, OPTIMIZER.check_norms, Grid::blocks(1); jobs, count, record)
            }
            JobKind::Copy => launch!(self, DEVICE.copy_unless_faulty, grid; jobs, count, record),
        }
    }
}
