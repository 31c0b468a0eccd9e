//! Products of operands that are rounded to 16 bits.
//!
//! Blocks of both operands are rounded into buffers on the stack, which the usual tiles then multiply. An element of
//! such a buffer is a *word*: one value widened back to `f32`, or a [pair](super::dot) of bf16. In a run of `len` steps
//! of the depth, step `k` is paired with step `k + ⌈len / 2⌉`, so that words are made from whole vectors.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::{Finish, Left, Matrix, Output, Product, ROW_UNIT, Right, Walk, panel_width};
use crate::precision::{round_to_bf16, round_to_f16};
use crate::simd::{MAX_LANES, Simd, Vector, dispatch};
use crate::split::even_blocks;
use crate::{Engine, Isa, Precision};

/// The most depth of a block.
pub const MOST_STEPS: usize = 256;
const LEFT_LEN: usize = 2 * ROW_UNIT * (MOST_STEPS + MAX_LANES);
const RIGHT_LEN: usize = MOST_STEPS * 4 * MAX_LANES;

/// How products are computed.
#[derive(Clone, Copy)]
pub struct Multiplier {
    pub isa: Isa,
    pub precision: Precision,
}

impl Engine {
    pub(crate) fn multiplier(&self) -> Multiplier {
        Multiplier { isa: self.isa(), precision: self.precision() }
    }
}

impl From<Isa> for Multiplier {
    fn from(isa: Isa) -> Self {
        Self { isa, precision: Precision::F32 }
    }
}

impl Multiplier {
    /// Whether words are pairs.
    pub fn pairs(self) -> bool {
        self.precision == Precision::Bf16 && self.isa.multiplies_bf16_pairs()
    }

    /// For operands that [`Self::round_all`] has rounded: only pairs are still worth a copy.
    pub fn of_rounded(self) -> Self {
        if self.pairs() { self } else { self.isa.into() }
    }

    /// Rounds values where they lie.
    pub fn round_all(self, values: &mut [f32]) {
        if self.precision != Precision::F32 {
            dispatch!(self.isa, |simd| for values in values.chunks_mut(lanes_of(simd)) {
                simd.round_to(self.precision, simd.load_partial(values)).store_partial(values);
            });
        }
    }

    /// The words for a run of this many steps.
    pub fn words(self, steps: usize) -> usize {
        if self.pairs() { steps.div_ceil(2) } else { steps }
    }

    /// Makes a word of each element of `low` and, for pairs, the matching one of `high` or else zero.
    ///
    /// # Safety
    /// Both lines must be readable, and `target` writable for the length of `low`, up to a whole number of vectors.
    #[inline(always)]
    unsafe fn encode<S: Simd>(self, simd: S, low: (*const f32, usize), high: (*const f32, usize), target: *mut f32) {
        let pairs = self.pairs();
        for index in (0..low.1).step_by(S::LANES) {
            // SAFETY: the caller's promise.
            unsafe {
                let first = simd.read_partial(low.0.add(index), S::LANES.min(low.1 - index));
                let words = if pairs {
                    let second =
                        simd.read_partial(high.0.wrapping_add(index), S::LANES.min(high.1.saturating_sub(index)));
                    simd.zip(first, second, |low, high| {
                        f32::from_bits(round_to_bf16(low).to_bits() >> 16 | round_to_bf16(high).to_bits())
                    })
                } else {
                    simd.round_to(self.precision, first)
                };
                words.write(target.add(index));
            }
        }
    }
}

#[inline(always)]
fn lanes_of<S: Simd>(_: S) -> usize {
    S::LANES
}

/// Rounding of vectors, for every instruction set.
pub trait Round: Simd {
    #[inline(always)]
    fn round_to(self, precision: Precision, vector: Self::Vector) -> Self::Vector {
        match precision {
            Precision::F32 => vector,
            Precision::Bf16 => self.zip(vector, vector, |value, _| round_to_bf16(value)),
            Precision::F16 => self.zip(vector, vector, |value, _| round_to_f16(value)),
        }
    }
}

impl<S: Simd> Round for S {}

#[repr(align(64))]
struct Buffer<const LEN: usize>([MaybeUninit<f32>; LEN]);

/// Fills a [`Buffer`] with lines of words, each a whole number of vectors, and leaves no gap.
struct Writer<'a> {
    multiplier: Multiplier,
    buffer: &'a mut [MaybeUninit<f32>],
    len: usize,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    fn new<const LEN: usize>(multiplier: Multiplier, buffer: &'a mut Buffer<LEN>) -> Self {
        Self { multiplier, buffer: &mut buffer.0, len: 0 }
    }

    /// Appends as many words as `low` has elements. The next line overwrites those that fill up the last vector,
    /// unless `is_padded` is set.
    #[inline(always)]
    fn push<S: Simd>(&mut self, simd: S, low: &[f32], high: &[f32], is_padded: bool) {
        let target = &mut self.buffer[self.len..][..low.len().next_multiple_of(S::LANES)];
        self.len += if is_padded { target.len() } else { low.len() };
        let (low, high) = ((low.as_ptr(), low.len()), (high.as_ptr(), high.len()));
        // SAFETY: the lines are slices, and so is the target.
        unsafe { self.multiplier.encode(simd, low, high, target.as_mut_ptr().cast()) };
    }

    /// Appends a line for each word of the depth, made of the `len` adjacent elements at the offsets of its steps.
    #[inline(always)]
    fn push_steps<S: Simd>(&mut self, simd: S, values: &[f32], walk: Walk, block: &Block, len: usize) {
        let words = self.multiplier.words(block.steps.len());
        for run in block.runs.clone() {
            let line = |step: usize| &values[run * walk.jump + step * walk.step..][..len];
            for step in block.steps.start..block.steps.start + words {
                self.push(
                    simd,
                    line(step),
                    if step + words < block.steps.end { line(step + words) } else { &[] },
                    true,
                );
            }
        }
    }

    #[inline(always)]
    fn written(self) -> &'a [f32] {
        // SAFETY: `push` has written the first `len` elements.
        unsafe { self.buffer[..self.len].assume_init_ref() }
    }
}

/// Some of the depth: the same steps of some runs.
struct Block {
    runs: Range<usize>,
    steps: Range<usize>,
}

/// Rounds a block of some rows, in the order in which they are cheapest to read.
#[inline(always)]
fn encode_left<'a, S: Simd>(
    simd: S,
    left: Left,
    rows: Range<usize>,
    block: &Block,
    mut writer: Writer<'a>,
) -> Matrix<'a> {
    let start = |row: usize| row / left.run_rows * left.rows.jump + row % left.run_rows * left.rows.step;
    if left.rows.step == 1 && left.depth.step != 1 && rows.start / left.run_rows == (rows.end - 1) / left.run_rows {
        writer.push_steps(simd, &left.values[start(rows.start)..], left.depth, block, rows.len());
        return Matrix::with_rows(writer.written(), rows.len().next_multiple_of(S::LANES)).transposed();
    }
    let (len, words, mut gathered) = (block.steps.len(), writer.multiplier.words(block.steps.len()), [0.0; MOST_STEPS]);
    for row in rows {
        for run in block.runs.clone() {
            let mut line = &left.values[start(row) + run * left.depth.jump + block.steps.start * left.depth.step..];
            if left.depth.step != 1 {
                gathered[..len].iter_mut().enumerate().for_each(|(step, value)| *value = line[step * left.depth.step]);
                line = &gathered;
            }
            writer.push(simd, &line[..words], &line[words..len], false);
        }
    }
    Matrix::with_rows(writer.written(), block.runs.len() * words)
}

/// Kept out of line, so that `f32` products do not pay for its stack.
#[inline(never)]
pub fn run(product: &Product, multiplier: Multiplier, finish: Finish, mut output: Output) {
    let Product { left, right, runs, run_len, lookahead } = *product;
    let (isa, rows, columns) = (multiplier.isa, output.rows(), output.columns());
    let mut left_buffer = Buffer([const { MaybeUninit::uninit() }; LEFT_LEN]);
    let mut right_buffer = Buffer([const { MaybeUninit::uninit() }; RIGHT_LEN]);
    // Rows that are adjacent only inside their runs are read run by run, if those are long enough to fill tiles.
    let is_by_runs = left.rows.step == 1 && left.depth.step != 1 && left.run_rows >= ROW_UNIT / 2;
    let group_rows = if is_by_runs { left.run_rows.min(rows) } else { rows };
    let width = panel_width(isa);

    for block_runs in even_blocks(runs, 1, (MOST_STEPS / run_len).max(1)) {
        for steps in even_blocks(run_len, 2, MOST_STEPS) {
            let finish =
                finish.term(block_runs.start + steps.start == 0, (block_runs.end, steps.end) == (runs, run_len));
            let block = Block { runs: block_runs.clone(), steps };
            let depth = block.runs.len() * multiplier.words(block.steps.len());
            let most_rows = (LEFT_LEN - MAX_LANES) / depth / (2 * ROW_UNIT) * (2 * ROW_UNIT);
            for group in (0..rows).step_by(group_rows) {
                for part in even_blocks(group_rows.min(rows - group), 2 * ROW_UNIT, most_rows) {
                    let rows = group + part.start..group + part.end;
                    let writer = Writer::new(multiplier, &mut left_buffer);
                    let left = dispatch!(isa, |simd| encode_left(simd, left, rows.clone(), &block, writer));
                    for (panel, first) in (0..columns).step_by(width).enumerate() {
                        let (count, values) = (width.min(columns - first), &right.values[panel * right.panel_stride..]);
                        let mut writer = Writer::new(multiplier, &mut right_buffer);
                        dispatch!(isa, |simd| writer.push_steps(simd, values, right.depth, &block, count));
                        let right = Right::packed(isa, writer.written(), depth, count);
                        let finish = finish.at(rows.start * output.stride() + first, first);
                        let words = Product { lookahead, ..Product::new(left, right, depth) };
                        words.run_tiles(
                            isa,
                            multiplier.pairs(),
                            finish,
                            output.part(rows.clone(), first..first + count),
                        );
                    }
                }
            }
        }
    }
}
