//! Fetching the next block's memory while this block's arithmetic runs.
//!
//! A burst of prefetches stalls as soon as the processor's queue of misses is full. So callers only list what they
//! will need, and a tile asks for one line of it in each step of its depth.

use std::cell::Cell;
use std::mem::MaybeUninit;

use super::Matrix;
use crate::simd::prefetch_far;
use crate::threads::workspace::LINE;

const MOST_REGIONS: usize = 8;

#[derive(Clone, Copy, Default)]
struct Region {
    start: *const f32,
    rows: usize,
    row_len: usize,
    stride: usize,
    /// The lines of the first row that have been taken.
    taken: usize,
}

/// A list of memory that will soon be used. It is only a hint, so the addresses need not be valid.
#[derive(Default)]
pub struct Lookahead {
    /// Fetched from the last to the first.
    regions: [Cell<Region>; MOST_REGIONS],
    count: Cell<usize>,
}

impl Lookahead {
    /// Lists `rows` rows of `row_len` adjacent elements.
    pub fn add_rows(&self, start: *const f32, rows: usize, row_len: usize, stride: usize) {
        if let Some(region) = self.regions.get(self.count.get()) {
            region.set(Region { start, rows, row_len, stride, taken: 0 });
            self.count.set(self.count.get() + 1);
        }
    }

    /// Lists `len` adjacent elements.
    pub fn add_run(&self, start: *const f32, len: usize) {
        self.add_rows(start, 1, len, 0);
    }

    /// Lists a matrix, if it has elements and its rows or its columns are contiguous.
    pub fn add_matrix(&self, Matrix { values, strides }: Matrix, rows: usize, columns: usize) {
        match (values.len(), strides.row, strides.column) {
            (1.., stride, 1) => self.add_rows(values.as_ptr(), rows, columns, stride),
            (1.., 1, stride) => self.add_rows(values.as_ptr(), columns, rows, stride),
            _ => {}
        }
    }

    /// Asks at once for up to so many of the cache lines that are left.
    #[inline(always)]
    pub fn fetch(&self, lines: usize) {
        const MOST: usize = 32;
        if self.count.get() > 0 {
            self.take_lines(lines.min(MOST), |_, line| prefetch_far(line));
        }
    }

    /// Takes as many cache lines off the list as `room` holds.
    #[inline(always)]
    pub fn take<'a>(&self, room: &'a mut [MaybeUninit<*const f32>]) -> &'a [*const f32] {
        let len = if self.count.get() > 0 {
            self.take_lines(room.len(), |index, line| _ = room[index].write(line))
        } else {
            0
        };
        // SAFETY: the first `len` places have just been written.
        unsafe { room[..len].assume_init_ref() }
    }

    /// Calls `each` for at most so many lines, and gives their number.
    #[inline(never)]
    fn take_lines(&self, most: usize, mut each: impl FnMut(usize, *const f32)) -> usize {
        let mut len = 0;
        while let Some(last) = self.count.get().checked_sub(1).filter(|_| len < most) {
            let mut region = self.regions[last].get();
            // A row that starts inside a line reaches into one more.
            let row_lines = (region.start.addr() / size_of::<f32>() % LINE + region.row_len).div_ceil(LINE);
            while region.rows > 0 && len < most {
                let count = row_lines.saturating_sub(region.taken).min(most - len);
                (0..count).for_each(|line| each(len + line, region.start.wrapping_add((region.taken + line) * LINE)));
                (len, region.taken) = (len + count, region.taken + count);
                if region.taken >= row_lines {
                    (region.start, region.rows, region.taken) =
                        (region.start.wrapping_add(region.stride), region.rows - 1, 0);
                }
            }
            self.regions[last].set(region);
            self.count.set(last + usize::from(region.rows > 0));
        }
        len
    }
}
