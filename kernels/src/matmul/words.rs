//! Reading an operand of any type as the words that tiles multiply.
//!
//! A word is one `f32`, rounded to the engine's precision, or a [pair](crate::simd::dot) of bf16 that are neighbours along the depth.

use half::bf16;

use super::Strides;
use crate::floats::widen_bf16;
use crate::precision::narrowed;
use crate::product::{Left, Lookahead, Matrix, Multiplier, Right, Round, Walk, lanes};
use crate::simd::sweep::sweep;
use crate::simd::{Simd, Vector, dispatch, prefetch};
use crate::threads::workspace::LINE;
use crate::{Floats, Isa, Precision};

/// The most steps of the depth in a block, and the most lanes.
pub const MOST_STEPS: usize = 1024;
pub const MOST_LANES: usize = 1024;
/// The rows of the widest tile.
const STRIP_ROWS: usize = 6;
/// How far ahead packing looks: the processor's own prefetching does not follow long strides.
const STEPS_AHEAD: usize = 8;

/// A matrix of `[lanes, depth]`. The lanes are the rows of a left operand, and the columns of a right one.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub values: Floats<'a>,
    pub start: usize,
    pub lane_stride: usize,
    pub step_stride: usize,
}

/// Some steps of the depth, in rising order.
#[derive(Clone, Copy)]
pub enum Steps<'a> {
    /// The first, and their number.
    Run(usize, usize),
    /// Only for an operand whose lanes are adjacent.
    Listed(&'a [usize]),
}

impl Steps<'_> {
    pub fn count(self) -> usize {
        match self {
            Self::Run(_, count) => count,
            Self::Listed(steps) => steps.len(),
        }
    }

    /// As many again, after the last of a run.
    pub fn following(self) -> Self {
        if let Self::Run(first, count) = self { Self::Run(first + count, count) } else { self }
    }

    #[inline(always)]
    fn get(self, index: usize) -> Option<usize> {
        match self {
            Self::Run(first, count) => (index < count).then_some(first + index),
            Self::Listed(steps) => steps.get(index).copied(),
        }
    }
}

/// Room for the lines that are on their way to becoming words.
pub type Stage = [[f32; MOST_LANES]; 3];

impl<'a> Operand<'a> {
    pub fn new(values: Floats<'a>, Strides { row, column }: Strides) -> Self {
        Self { values, start: 0, lane_stride: row, step_stride: column }
    }

    pub fn starting_at(self, lane: usize) -> Self {
        Self { start: self.start + lane * self.lane_stride, ..self }
    }

    /// The first of `steps`, if each lane has them side by side.
    fn run(self, steps: Steps) -> Option<usize> {
        if let (Steps::Run(first, _), 1) = (steps, self.step_stride) { Some(first) } else { None }
    }

    #[inline(always)]
    fn prefetch(self, at: usize, count: usize) {
        let (mut address, end) = (self.values.address(at), self.values.address(at + count));
        while address < end {
            prefetch(address);
            address = address.wrapping_add(LINE);
        }
    }

    /// As many numbers as `room` holds, that are `stride` apart, where they lie or in `room`.
    #[inline(always)]
    fn line<'b>(self, multiplier: Multiplier, at: usize, stride: usize, room: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        match self.values {
            Floats::F32(values) if stride == 1 => return &values[at..][..room.len()],
            Floats::F32(values) => room.iter_mut().enumerate().for_each(|(i, value)| *value = values[at + i * stride]),
            Floats::Bf16(values) => widen_bf16(&values[at..][..room.len()], room),
            other => other.widen_on(multiplier.isa, at, room),
        }
        room
    }

    /// Makes the words of one lane, for `count` steps that start at the element `at`.
    #[inline(always)]
    fn along<S: Simd>(
        self,
        simd: S,
        multiplier: Multiplier,
        at: usize,
        count: usize,
        words: &mut [f32],
        stage: &mut Stage,
    ) {
        if !multiplier.pairs() {
            let line = self.line(multiplier, at, 1, &mut stage[0][..count]);
            return copy_rounded(simd, multiplier.precision, line, words);
        }
        let halves: &mut [bf16] = bytemuck::cast_slice_mut(&mut words[..count.div_ceil(2)]);
        halves[count..].fill(bf16::ZERO);
        if let Floats::Bf16(values) = self.values {
            return halves[..count].copy_from_slice(&values[at..][..count]);
        }
        let line = self.line(multiplier, at, 1, &mut stage[0][..count]);
        halves.iter_mut().zip(line).for_each(|(half, &value)| *half = narrowed(value));
    }

    /// Gives word `index` of each of `count` lanes.
    #[inline(always)]
    fn across<'b, S: Simd>(
        self,
        simd: S,
        multiplier: Multiplier,
        (steps, index): (Steps, usize),
        count: usize,
        [first, second, words]: &'b mut Stage,
    ) -> &'b [f32]
    where
        'a: 'b,
    {
        let each = 1 + usize::from(multiplier.pairs());
        let at = |index: usize| steps.get(index).map(|step| self.start + step * self.step_stride);
        for own in 0..each {
            if let Some(ahead) = at(each * (index + STEPS_AHEAD) + own) {
                self.prefetch(ahead, count);
            }
        }
        let (low, words) = (at(each * index).expect("there is such a word"), &mut words[..count]);
        if each == 1 {
            let line = self.line(multiplier, low, self.lane_stride, &mut first[..count]);
            if multiplier.precision == Precision::F32 {
                return line;
            }
            copy_rounded(simd, multiplier.precision, line, words);
        } else if let (Floats::Bf16(values), Some(high)) = (self.values, at(2 * index + 1)) {
            let halves = values[low..][..count].iter().zip(&values[high..][..count]);
            words.iter_mut().zip(halves).for_each(|(word, (&low, &high))| *word = paired(low, high));
        } else {
            let high = match at(2 * index + 1) {
                Some(high) => self.line(multiplier, high, self.lane_stride, &mut second[..count]),
                None => &[0.0; MOST_LANES],
            };
            let halves = self.line(multiplier, low, self.lane_stride, &mut first[..count]).iter().zip(high);
            words
                .iter_mut()
                .zip(halves)
                .for_each(|(word, (&low, &high))| *word = paired(narrowed(low), narrowed(high)));
        }
        words
    }

    /// Makes some steps of the first `columns` lanes the right operand of tiles. `panels` needs [`Right::packed_len`] elements and
    /// one line of a panel more, and `spare` a vector for each word.
    pub fn pack_right<'b>(
        self,
        multiplier: Multiplier,
        (steps, columns): (Steps, usize),
        panels: &'b mut [f32],
        (spare, stage): (&mut [f32], &mut Stage),
    ) -> Right<'b> {
        let (isa, depth) = (multiplier.isa, multiplier.words(steps.count()));
        let (width, lanes) = (Right::packed_width(isa, columns), lanes(isa));
        match (self.run(steps), self.values) {
            _ if depth == 0 => {}
            (Some(first), Floats::F32(values)) if multiplier.precision == Precision::F32 => {
                let lines = Matrix::with_rows(&values[self.start + first..], self.lane_stride);
                lines.transposed().copy_to_panels(isa, depth, columns, width, panels);
            }
            (Some(first), _) => {
                for column in (0..columns).step_by(lanes) {
                    let (count, own) = (lanes.min(columns - column), self.starting_at(column));
                    dispatch!(isa, |simd| for (lane, words) in spare.chunks_exact_mut(depth).take(count).enumerate() {
                        let at = own.starting_at(lane).start + first;
                        self.prefetch(at + 2 * self.lane_stride, steps.count());
                        own.along(simd, multiplier, at, steps.count(), words, stage);
                    });
                    let panel = &mut panels[column / width * depth * width + column % width..];
                    Matrix::with_rows(spare, depth).transposed().copy_to_panels(isa, depth, count, width, panel);
                }
            }
            (None, _) => self.copy_across(multiplier, (steps, columns), width, panels, stage),
        }
        Right::packed(isa, panels, depth, columns)
    }

    /// Copies the words of the first `count` lanes into panels of `[words, width]`.
    fn copy_across(
        self,
        multiplier: Multiplier,
        (steps, count): (Steps, usize),
        width: usize,
        panels: &mut [f32],
        stage: &mut Stage,
    ) {
        let (isa, depth) = (multiplier.isa, multiplier.words(steps.count()));
        if let (Floats::F32(values), Steps::Run(first, _), Precision::F32) = (self.values, steps, multiplier.precision)
        {
            let strides = Strides { row: self.step_stride, column: self.lane_stride };
            return Matrix { values: &values[self.start..], strides }
                .at(first, 0)
                .copy_to_panels(isa, depth, count, width, panels);
        }
        dispatch!(isa, |simd| for index in 0..depth {
            let (mut words, mut start) = (self.across(simd, multiplier, (steps, index), count, stage), index * width);
            while !words.is_empty() {
                let own;
                (own, words) = words.split_at(width.min(words.len()));
                let line = &mut panels[start..][..width];
                sweep!(simd, own.len(), |at| at.load(own).store(&mut line[at.start..]));
                start += depth * width;
            }
        });
    }

    /// The elements that [`left`](Self::left) needs.
    pub fn left_len(rows: usize, words: usize) -> usize {
        rows.next_multiple_of(LINE).max(rows.next_multiple_of(STRIP_ROWS)) * line_len(words)
    }

    /// Some steps of the first `rows` lanes as the left operand of tiles: where they lie if that is as good, or else in `buffer`.
    pub fn left<'b>(
        self,
        multiplier: Multiplier,
        (steps, rows): (Steps, usize),
        is_reread: bool,
        (buffer, stage): (&'b mut [f32], &mut Stage),
    ) -> Left<'b>
    where
        'a: 'b,
    {
        let (isa, depth, run) = (multiplier.isa, multiplier.words(steps.count()), self.run(steps));
        match (self.values, steps, run) {
            _ if depth == 0 => return Matrix::with_rows(&[], 0).into(),
            // A tile that took its few rows from wide lines would fetch a cache line for each step.
            (Floats::F32(values), Steps::Run(first, _), _)
                if multiplier.precision == Precision::F32 && (self.step_stride <= 2 * LINE || !is_reread) =>
            {
                let strides = Strides { row: self.lane_stride, column: self.step_stride };
                return Matrix { values: &values[self.start..], strides }.at(0, first).into();
            }
            (Floats::Bf16(values), _, Some(first)) if multiplier.pairs() && self.lane_stride.is_multiple_of(2) => {
                let len = (rows - 1) * self.lane_stride + steps.count();
                if let Ok(words) = bytemuck::try_cast_slice(&values[self.start + first..][..len]) {
                    return Matrix::with_rows(words, self.lane_stride / 2).into();
                }
            }
            _ => {}
        }
        if let Some(first) = run {
            dispatch!(isa, |simd| for (row, words) in buffer.chunks_mut(line_len(depth)).take(rows).enumerate() {
                self.along(simd, multiplier, self.starting_at(row).start + first, steps.count(), words, stage);
            });
            return Matrix::with_rows(buffer, line_len(depth)).into();
        }
        if isa != Isa::Avx2 {
            let width = rows.next_multiple_of(lanes(isa));
            self.copy_across(multiplier, (steps, rows), width, buffer, stage);
            return Matrix::with_rows(buffer, width).transposed().into();
        }
        // Beside so small a level 1 cache, a tile that took its rows from wide lines would evict the right operand.
        let jump = STRIP_ROWS * line_len(depth);
        dispatch!(isa, |simd| for index in 0..depth {
            let mut words = self.across(simd, multiplier, (steps, index), rows, stage);
            let mut at = index * STRIP_ROWS;
            // What a copy of eight puts beyond the strip's step goes to its next one, which overwrites it, or to its padding.
            while let Some(eight) = words.first_chunk::<8>() {
                buffer[at..at + 8].copy_from_slice(eight);
                (words, at) = (&words[STRIP_ROWS..], at + jump);
            }
            if let Some(strip) = words.first_chunk::<STRIP_ROWS>() {
                buffer[at..at + STRIP_ROWS].copy_from_slice(strip);
                (words, at) = (&words[STRIP_ROWS..], at + jump);
            }
            if !words.is_empty() {
                buffer[at..at + words.len()].copy_from_slice(words);
            }
        });
        Left { values: buffer, run_rows: STRIP_ROWS, rows: Walk { step: 1, jump }, depth: Walk::straight(STRIP_ROWS) }
    }

    /// Lists some steps of the first `count` lanes, if they are a run. They need not exist.
    pub fn expect(self, lookahead: &Lookahead, steps: Steps, count: usize) {
        let (Steps::Run(first, len), Floats::F32(_) | Floats::Bf16(_)) = (steps, self.values) else { return };
        let (start, per_word) = (
            self.values.address(self.start + first * self.step_stride),
            if self.values.wide().is_some() { 1 } else { 2 },
        );
        match (self.lane_stride, self.step_stride) {
            (stride, 1) => lookahead.add_rows(start, count, len / per_word, stride / per_word),
            (1, stride) => lookahead.add_rows(start, len, count / per_word, stride / per_word),
            _ => {}
        }
    }
}

/// An odd number of cache lines, so that the rows of a tile do not compete for one set of the cache.
fn line_len(words: usize) -> usize {
    (words + 1).next_multiple_of(LINE) | LINE
}

#[inline(always)]
fn paired(low: bf16, high: bf16) -> f32 {
    f32::from_bits(u32::from(low.to_bits()) | u32::from(high.to_bits()) << 16)
}

#[inline(always)]
fn copy_rounded<S: Simd>(simd: S, precision: Precision, values: &[f32], target: &mut [f32]) {
    sweep!(simd, values.len(), |at| at.store(target, simd.round_to(precision, at.load(values))));
}
