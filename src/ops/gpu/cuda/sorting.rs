//! The launches of `sort.cu`: sorting lines, and adding up the rows that have the same id.

use super::*;
use crate::Result;
use crate::error::ensure;

/// The elements that a block sorts, how many runs are merged at a time, and the kernels' `CHUNK`.
const LONGEST_FIRST_RUN: usize = 256;
const MERGED: usize = 8;
const CHUNK: usize = 128;

/// Sorts so many `lines` of a `width`, and keeps the first `kept` of each.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Sorting {
    lines: usize,
    width: usize,
    kept: usize,
}

impl Sorting {
    /// `ranks` is the number of different things that elements are sorted by.
    pub fn new(lines: usize, width: usize, kept: usize, ranks: u64) -> Result<Self> {
        let own = Self { lines, width, kept };
        let fits = own.shift() + ranks.next_power_of_two().ilog2() <= u64::BITS;
        ensure!(fits, Size, "{width} elements are too many for a GPU to sort at once: take them in parts");
        Ok(own)
    }

    /// The bits of a key that hold a position.
    fn shift(self) -> u32 {
        self.width.next_power_of_two().ilog2()
    }

    /// The elements that a run stands for, in each round.
    fn runs(self) -> impl Iterator<Item = usize> {
        let first = self.width.next_power_of_two().min(LONGEST_FIRST_RUN);
        std::iter::successors(Some(first), move |&run| (run < self.width).then(|| run * MERGED))
    }

    fn keys(self, run: usize) -> usize {
        self.lines * self.width.div_ceil(run) * run.min(self.width).min(self.kept)
    }

    /// The rounds take turns at writing to the two halves of so many bytes.
    pub fn bytes(self) -> usize {
        2 * size_of::<u64>() * self.runs().map(|run| self.keys(run)).max().unwrap_or(0)
    }

    /// `sort_runs` launches the first round, given its grid and the kernels' `Runs`. It gives the address of the sorted keys.
    fn sort(self, cuda: &Raw, scratch: u64, sort_runs: impl FnOnce(Grid, [u64; 5]) -> Result<()>) -> Result<u64> {
        let runs = |(round, run): (usize, usize)| {
            let keys = scratch + (round % 2 * self.bytes() / 2) as u64;
            joined::<5>([keys].into_iter().chain(words([self.lines, self.width, self.kept, run])))
        };
        let rounds = Vec::from_iter(self.runs().enumerate());
        let threads = self.lines * self.width.next_multiple_of(rounds[0].1);
        sort_runs(Grid::blocks(threads.div_ceil(LONGEST_FIRST_RUN)), runs(rounds[0]))?;
        for pair in rounds.windows(2) {
            launch!(cuda, SORT.merge_runs, cuda.grid(self.keys(pair[0].1)); runs(pair[0]), runs(pair[1]))?;
        }
        Ok(runs(rounds[rounds.len() - 1])[0])
    }

    /// Writes the first elements of each line of `x`, and their positions.
    pub fn rank(
        self,
        cuda: &Raw,
        is_descending: bool,
        x: u64,
        [values, positions]: [u64; 2],
        scratch: u64,
    ) -> Result<()> {
        let (Self { lines, width, kept }, shift) = (self, self.shift());
        if lines * kept == 0 {
            return Ok(());
        }
        let keys = self.sort(
            cuda,
            scratch,
            |grid, runs| launch!(cuda, SORT.sort_values, grid; x, is_descending, runs, shift),
        )?;
        launch!(cuda, SORT.take_sorted, cuda.grid(lines * kept); keys, shift, x, values, positions, lines, width, kept)
    }
}

/// Adds rows to those of a table that their ids name. The ids are sorted, so that one thread has all terms of each sum.
#[derive(Clone, Copy)]
pub(in crate::ops) struct SegmentSums {
    sorting: Sorting,
    /// How many ids in a row stand for the same row.
    bag_len: usize,
    /// The table's rows, and their width.
    table: [usize; 2],
}

impl SegmentSums {
    pub fn new(ids: usize, bag_len: usize, table: [usize; 2]) -> Result<Self> {
        Ok(Self { sorting: Sorting::new(1, ids, ids, table[0] as u64 + 1)?, bag_len, table })
    }

    /// The elements of scratch.
    pub fn scratch(self) -> usize {
        self.sorting.bytes() / size_of::<f32>() + self.sorting.width.div_ceil(CHUNK) * self.table[1]
    }

    /// A place in the scratch where the ids may lie.
    pub fn room_for_ids(self, scratch: u64) -> u64 {
        scratch + self.sorting.bytes() as u64 / 2
    }

    /// Ids that are out of range are passed over.
    pub fn add(self, cuda: &Raw, ids: u64, rows: Elements, factor: f32, table: u64, scratch: u64) -> Result<()> {
        let (count, shift, [bound, width]) = (self.sorting.width, self.sorting.shift(), self.table);
        if table == 0 || count == 0 {
            return Ok(());
        }
        let keys = self.sorting.sort(
            cuda,
            scratch,
            |grid, runs| launch!(cuda, SORT.sort_ids, grid; ids, bound, runs, shift),
        )?;
        let segments: [u64; 8] = joined([keys].into_iter().chain(rows.words()).chain(words([
            count,
            shift as usize,
            bound,
            self.bag_len,
            width,
        ])));
        let (pieces, packs) = (scratch + self.sorting.bytes() as u64, width.div_ceil(8));
        if count > CHUNK {
            launch!(cuda, SORT.sum_pieces, cuda.grid(count.div_ceil(CHUNK) * packs); segments, pieces)?;
        }
        launch!(cuda, SORT.sum_segments, cuda.grid(count * packs); segments, pieces, factor, table)
    }
}
