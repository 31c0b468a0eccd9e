//! The innermost loops: one panel of a product, a tile of registers at a time.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use super::{Finish, Lookahead, Output, Product, Walk};
use crate::simd::dot::{Dot, PortablePairs, Words};
use crate::simd::{self, Simd, Vector, prefetch, prefetch_far};
use crate::threads::workspace::LINE;
use crate::{Isa, Store};

/// The most cache lines that a tile fetches ahead.
const MOST_LINES: usize = 128;
/// A smaller tile has no time to spare in its steps. It fetches before them: a line for so many multiply-adds of vectors.
const FEWEST_SUMS: usize = 12;
const MULTIPLY_ADDS_PER_LINE: usize = 16;
/// The vectors of the widest tile of a single row.
pub const LINE_VECTORS: usize = 8;

/// All rows of a product, for at most one tile's width of columns: that of a panel, or 4 or 8 whole vectors.
pub struct Panel<'a> {
    left: *const f32,
    run_rows: usize,
    left_rows: Walk,
    left_depth: Walk,
    right: *const f32,
    right_depth: Walk,
    runs: usize,
    run_len: usize,
    output: *mut f32,
    output_stride: usize,
    rows: usize,
    columns: usize,
    alpha: f32,
    /// The bias, the residual and the output's earlier values, as far as there are any, each with its row stride.
    addends: [(*const f32, usize); 3],
    addend_count: usize,
    relu: bool,
    lookahead: Option<&'a Lookahead>,
}

impl<'a> Panel<'a> {
    /// The columns `first..first + columns`, which start `right_offset` elements into the right operand.
    #[inline(always)]
    pub fn new(
        product: &Product<'a>,
        right_offset: usize,
        finish: &Finish,
        output: &Output,
        first: usize,
        columns: usize,
    ) -> Self {
        let (mut addends, mut addend_count) = ([(ptr::null(), 0); 3], 0);
        let mut push = |addend: Option<*const f32>, stride| {
            if let Some(start) = addend {
                addends[addend_count] = (start.wrapping_add(first), stride);
                addend_count += 1;
            }
        };
        push((finish.store == Store::Add).then_some(output.address(0, 0).cast_const()), output.stride());
        push(finish.epilogue.bias.map(<[f32]>::as_ptr), 0);
        push(finish.epilogue.residual.map(<[f32]>::as_ptr), output.stride());
        Self {
            left: product.left.values.as_ptr(),
            run_rows: product.left.run_rows,
            left_rows: product.left.rows,
            left_depth: product.left.depth,
            right: product.right.values.as_ptr().wrapping_add(right_offset),
            right_depth: product.right.depth,
            runs: product.runs,
            run_len: product.run_len,
            output: output.address(0, first),
            output_stride: output.stride(),
            rows: output.rows(),
            columns,
            alpha: finish.alpha,
            addends,
            addend_count,
            relu: finish.epilogue.relu,
            lookahead: product.lookahead,
        }
    }

    /// # Safety
    /// Every element of the panel's operands, addends and output must be valid, and no one else may use the output.
    /// The rows of the right operand must be readable up to a whole number of vectors, unless `is_masked` is set and
    /// the panel is at most one vector wide.
    pub unsafe fn run_on(&self, isa: Isa, pairs: bool, is_masked: bool) {
        // SAFETY: the caller's promise. Each shape of tile enables the instructions for itself.
        unsafe {
            match (pairs, isa) {
                #[cfg(target_arch = "x86_64")]
                (false, Isa::Avx512) => self.run(simd::Avx512::new(), is_masked),
                #[cfg(target_arch = "x86_64")]
                (true, Isa::Avx512) => self.run(simd::Avx512Pairs::new(), is_masked),
                #[cfg(target_arch = "x86_64")]
                (false, Isa::Avx2) => self.run(simd::Avx2::new(), is_masked),
                #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
                (false, Isa::Neon) => self.run(simd::Neon::new(), is_masked),
                (false, Isa::Portable) => self.run(simd::Portable::new(), is_masked),
                (true, Isa::Portable) => self.run(PortablePairs, is_masked),
                _ => unreachable!("{isa} cannot multiply these words"),
            }
        }
    }

    #[inline(always)]
    unsafe fn run<D: Dot>(&self, dot: D, is_masked: bool) {
        // SAFETY: the caller's promise, with as many vectors as the columns need.
        unsafe {
            match self.columns.div_ceil(D::Simd::LANES) {
                1 if is_masked => self.all_rows::<D, 1, true>(dot),
                1 => self.all_rows::<D, 1, false>(dot),
                count if count > D::Simd::REGISTERS / 8 => {
                    match count {
                        4 if const { D::Simd::REGISTERS < 32 } => self.rows_from::<D, 1, 4, false>(dot, 0..self.rows),
                        LINE_VECTORS => self.rows_from::<D, 1, LINE_VECTORS, false>(dot, 0..self.rows),
                        _ => unreachable!("a wide panel has 4 or 8 vectors"),
                    };
                }
                2 => self.all_rows::<D, 2, false>(dot),
                3 if const { D::Simd::REGISTERS >= 32 } => self.all_rows::<D, 3, false>(dot),
                4 if const { D::Simd::REGISTERS >= 32 } => self.all_rows::<D, 4, false>(dot),
                _ => unreachable!("a panel is at most one tile wide"),
            }
        }
    }

    /// Covers the rows with the tallest tiles whose sums fill three quarters of the registers, then with shorter ones.
    #[inline(always)]
    unsafe fn all_rows<D: Dot, const VECTORS: usize, const MASKED: bool>(&self, dot: D) {
        // SAFETY: the promise made to `run`.
        unsafe {
            let mut row = if const { 8 * VECTORS * 4 <= D::Simd::REGISTERS * 3 } {
                self.rows_from::<D, 8, VECTORS, MASKED>(dot, 0..self.rows)
            } else {
                // Two narrow rows are too few sums to hide their latency, so 6 + 2 is slower than 4 + 4.
                let spared = if VECTORS <= 2 && matches!(self.rows % 6, 2 | 3) { 6 } else { 0 };
                self.rows_from::<D, 6, VECTORS, MASKED>(dot, 0..self.rows.saturating_sub(spared))
            };
            row = self.rows_from::<D, 4, VECTORS, MASKED>(dot, row..self.rows);
            row = self.rows_from::<D, 2, VECTORS, MASKED>(dot, row..self.rows);
            self.rows_from::<D, 1, VECTORS, MASKED>(dot, row..self.rows);
        }
    }

    /// Computes as many whole tiles as fit in some rows, and returns the row after them.
    #[inline(always)]
    unsafe fn rows_from<D: Dot, const ROWS: usize, const VECTORS: usize, const MASKED: bool>(
        &self,
        dot: D,
        Range { start: first, end }: Range<usize>,
    ) -> usize {
        if end - first < ROWS {
            return first;
        }
        // A function for each shape of tile keeps the allocation of its registers simple.
        dot.compile(
            #[inline(always)]
            move || {
                let (run, mut place) =
                    if first < self.run_rows { (0, first) } else { (first / self.run_rows, first % self.run_rows) };
                let mut run_start = self.left.wrapping_add(run * self.left_rows.jump);
                let mut next = run_start.wrapping_add(place * self.left_rows.step);
                let mut row = first;
                while end - row >= ROWS {
                    let (mut room, steps) = ([MaybeUninit::uninit(); MOST_LINES], self.runs * self.run_len);
                    let ahead = match self.lookahead {
                        Some(lookahead) if ROWS * VECTORS >= FEWEST_SUMS => {
                            lookahead.take(&mut room[..steps.min(MOST_LINES)])
                        }
                        Some(lookahead) => {
                            lookahead.fetch((ROWS * VECTORS * steps).div_ceil(MULTIPLY_ADDS_PER_LINE));
                            &[]
                        }
                        None => &[],
                    };
                    if place == self.run_rows {
                        run_start = run_start.wrapping_add(self.left_rows.jump);
                        (next, place) = (run_start, 0);
                    }
                    let mut left = [next; ROWS];
                    if self.run_rows - place >= ROWS {
                        for start in &mut left {
                            (*start, next) = (next, next.wrapping_add(self.left_rows.step));
                        }
                        place += ROWS;
                    } else {
                        for start in &mut left {
                            if place == self.run_rows {
                                run_start = run_start.wrapping_add(self.left_rows.jump);
                                (next, place) = (run_start, 0);
                            }
                            (*start, next, place) = (next, next.wrapping_add(self.left_rows.step), place + 1);
                        }
                    }
                    // SAFETY: the promise made to `run`, for rows of the panel.
                    unsafe {
                        let sums = self.multiply::<D, ROWS, VECTORS, MASKED>(dot, left, row, ahead);
                        self.finish(dot.simd(), sums, row);
                    }
                    row += ROWS;
                }
                row
            },
        )
    }

    #[inline(always)]
    unsafe fn multiply<D: Dot, const ROWS: usize, const VECTORS: usize, const MASKED: bool>(
        &self,
        dot: D,
        left: [*const f32; ROWS],
        first: usize,
        ahead: &[*const f32],
    ) -> [[Words<D>; VECTORS]; ROWS] {
        let simd = dot.simd();
        let mut output = self.output.wrapping_add(first * self.output_stride);
        for _ in 0..ROWS {
            for line in 0..(VECTORS * D::Simd::LANES).div_ceil(LINE) {
                prefetch(output.wrapping_add(line * LINE));
            }
            output = output.wrapping_add(self.output_stride);
        }
        let (mut sums, mut ahead) = ([[simd.zero(); VECTORS]; ROWS], ahead.iter());
        for run in 0..self.runs {
            let mut offset = run * self.left_depth.jump;
            let mut right = self.right.wrapping_add(run * self.right_depth.jump);
            for _ in 0..self.run_len {
                if let Some(&line) = ahead.next() {
                    prefetch_far(line);
                }
                let mut vectors = [simd.zero(); VECTORS];
                for (index, vector) in vectors.iter_mut().enumerate() {
                    // SAFETY: the promise made to `run`, for this row of the right operand.
                    *vector = unsafe {
                        if MASKED {
                            simd.read_partial(right, self.columns)
                        } else {
                            simd.read(right.add(index * D::Simd::LANES))
                        }
                    };
                }
                for row in 0..ROWS {
                    // SAFETY: the promise made to `run`, for this element of the left operand.
                    let factor = simd.splat(unsafe { *left[row].add(offset) });
                    for index in 0..VECTORS {
                        sums[row][index] = dot.dot(vectors[index], factor, sums[row][index]);
                    }
                }
                offset = offset.wrapping_add(self.left_depth.step);
                right = right.wrapping_add(self.right_depth.step);
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn finish<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        mut sums: [[S::Vector; VECTORS]; ROWS],
        first: usize,
    ) {
        let last = VECTORS - 1;
        let last_lanes = self.columns - last * S::LANES;
        if self.alpha != 1.0 {
            for sum in sums.as_flattened_mut() {
                *sum = *sum * simd.splat(self.alpha);
            }
        }
        for &(start, stride) in self.addends.iter().take(self.addend_count) {
            let mut row = start.wrapping_add(first * stride);
            for sums in &mut sums {
                for (index, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the promise made to `run`, for the panel's columns of this row.
                    let addend = unsafe {
                        let source = row.add(index * S::LANES);
                        if index == last { simd.read_partial(source, last_lanes) } else { simd.read(source) }
                    };
                    *sum = *sum + addend;
                }
                row = row.wrapping_add(stride);
            }
        }
        if self.relu {
            for sum in sums.as_flattened_mut() {
                *sum = sum.max(simd.zero());
            }
        }
        let (mut row, stride) = (self.output.wrapping_add(first * self.output_stride), self.output_stride);
        for sums in &sums {
            for (index, sum) in sums.iter().enumerate() {
                // SAFETY: the promise made to `run`, for the panel's columns of this row.
                unsafe {
                    let target = row.add(index * S::LANES);
                    if index == last { sum.write_partial(target, last_lanes) } else { sum.write(target) }
                }
            }
            row = row.wrapping_add(stride);
        }
    }
}
