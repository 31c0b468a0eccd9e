//! Filters that see one channel each. Nothing is summed over channels, so they are the lanes of the vectors.
//!
//! There is so little arithmetic that each pass goes through the images once, in the order of their memory, and copies nothing.

use super::{MOVE_WORK, Partials};
use crate::conv::{Conv, ConvAxis};
use crate::matmul::tuned::pieces_for;
use crate::product::{Finish, Matrix, Round, lanes};
use crate::simd::{Simd, Vector, dispatch, prefetch_far};
use crate::split::even_part;
use crate::threads::workspace::LINE;
use crate::{Engine, Precision};

/// The vectors of channels that are summed side by side, which hides the latency of an addition.
const VECTORS: usize = 4;
/// The pixels of a row whose taps are worked out at a time.
const COLUMNS: usize = 128;

pub fn applies(conv: &Conv) -> bool {
    conv.groups > 1 && conv.in_channels == conv.groups && conv.out_channels == conv.groups
}

/// The taps that meet one result along an axis, and the positions that they read.
#[derive(Clone, Copy, Default)]
struct Reach {
    count: usize,
    first_tap: usize,
    first_source: usize,
}

/// One axis of forward, or of the input gradient.
#[derive(Clone, Copy)]
struct Direction {
    axis: ConvAxis,
    is_forward: bool,
    source_len: usize,
    result_len: usize,
    /// From one tap of a [`Reach`] to the next.
    tap_step: usize,
    source_step: isize,
}

impl Direction {
    fn new(axis: ConvAxis, is_forward: bool) -> Self {
        let ConvAxis { input, output, kernel, stride, dilation, .. } = axis;
        let dilation = if kernel > 1 { dilation } else { 1 };
        if is_forward {
            return Self {
                axis,
                is_forward,
                source_len: input,
                result_len: output,
                tap_step: 1,
                source_step: dilation as isize,
            };
        }
        let tap_step = (1..kernel).find(|taps| (taps * dilation).is_multiple_of(stride)).unwrap_or(0);
        let source_step = -((tap_step * dilation / stride) as isize);
        Self { axis, is_forward, source_len: output, result_len: input, tap_step, source_step }
    }

    fn reach(&self, result: usize) -> Reach {
        let ConvAxis { kernel, stride, padding, dilation, .. } = self.axis;
        let source = |tap: usize| match self.is_forward {
            true => (result * stride + tap * dilation).checked_sub(padding),
            false => (result + padding).checked_sub(tap * dilation).filter(|at| at % stride == 0).map(|at| at / stride),
        };
        let mut taps = (0..kernel).filter_map(|tap| Some((tap, source(tap).filter(|&at| at < self.source_len)?)));
        taps.next().map_or(Reach::default(), |(first_tap, first_source)| Reach {
            count: 1 + taps.count(),
            first_tap,
            first_source,
        })
    }
}

/// The filters are packed as `[taps, channels]`, with this many elements in a row.
fn row_len(conv: &Conv) -> usize {
    conv.groups.next_multiple_of(LINE)
}

pub fn filters_len(conv: &Conv) -> usize {
    conv.height.kernel * conv.width.kernel * row_len(conv)
}

pub fn pack_filters(engine: &Engine, conv: &Conv, weight: &[f32], filters: &mut [f32]) {
    let taps = conv.height.kernel * conv.width.kernel;
    Matrix::with_rows(weight, taps).transposed().copy_to_panels(
        engine.isa(),
        taps,
        conv.groups,
        row_len(conv),
        filters,
    );
    engine.multiplier().round_all(filters);
}

fn pieces(engine: &Engine, conv: &Conv, rows: usize) -> usize {
    let pixels = conv.batch * conv.height.input.max(conv.height.output) * conv.width.input.max(conv.width.output);
    pieces_for(engine, (pixels * conv.groups).saturating_mul(4 * MOVE_WORK)).min(rows).max(1)
}

/// Calls `$body` for each run of channels, with its first one and, as constants, its vectors and whether the last is partial.
macro_rules! each_run {
    ($simd:ty, $channels:expr, |$first:ident, $vectors:ident, $partial:ident| $body:expr) => {{
        let (mut $first, lanes) = (0, <$simd>::LANES);
        each_run!(@while $channels - $first >= VECTORS * lanes, $first += VECTORS * lanes, $vectors = VECTORS, $partial = false, $body);
        each_run!(@while $channels - $first >= 2 * lanes, $first += 2 * lanes, $vectors = 2, $partial = false, $body);
        each_run!(@while $first < $channels, $first += lanes, $vectors = 1, $partial = true, $body);
    }};
    (@while $test:expr, $advance:expr, $vectors:ident = $count:expr, $partial:ident = $is:literal, $body:expr) => {
        while $test {
            const $vectors: usize = $count;
            const $partial: bool = $is;
            $body;
            $advance;
        }
    };
}

/// Reads vectors of channels, rounded to a precision.
#[derive(Clone, Copy)]
struct Reader<S, const ROUNDS: bool> {
    simd: S,
    precision: Precision,
    channels: usize,
}

impl<S: Simd, const ROUNDS: bool> Reader<S, ROUNDS> {
    /// # Safety
    /// `at` must be channel `first` of a pixel that has this vector's channels.
    #[inline(always)]
    unsafe fn read<const PARTIAL: bool>(self, at: *const f32, first: usize, vector: usize) -> S::Vector {
        // SAFETY: the caller's promise.
        let values = unsafe {
            if PARTIAL {
                self.simd.read_partial(at, self.lanes(first))
            } else {
                self.simd.read(at.add(vector * S::LANES))
            }
        };
        if ROUNDS { self.simd.round_to(self.precision, values) } else { values }
    }

    #[inline(always)]
    fn lanes(self, first: usize) -> usize {
        S::LANES.min(self.channels - first)
    }
}

/// Evaluates `$body` with a [`Reader`] for the engine.
macro_rules! with_reader {
    ($engine:expr, $channels:expr, |$reader:ident| $body:expr) => {
        match ($engine.precision(), $channels) {
            (precision @ Precision::F32, channels) => dispatch!($engine.isa(), |simd| {
                let $reader = Reader::<_, false> { simd, precision, channels };
                $body
            }),
            (precision, channels) => dispatch!($engine.isa(), |simd| {
                let $reader = Reader::<_, true> { simd, precision, channels };
                $body
            }),
        }
    };
}

/// Computes forward from `x`, or the input gradient from `dy`.
pub fn correlate(
    engine: &Engine,
    conv: &Conv,
    is_forward: bool,
    [source, filters]: [&[f32]; 2],
    finish: Finish,
    target: &mut [f32],
) {
    let [down, across] = [conv.height, conv.width].map(|axis| Direction::new(axis, is_forward));
    let (rows, channels) = (conv.batch * down.result_len, conv.groups);
    assert!(
        source.len() == conv.batch * down.source_len * across.source_len * channels
            && filters.len() >= filters_len(conv)
    );
    let (piece_rows, result_row_len) = (rows.div_ceil(pieces(engine, conv, rows)), across.result_len * channels);
    engine.parallel_chunks(target, piece_rows * result_row_len, |piece, target| {
        for first in (0..across.result_len).step_by(COLUMNS) {
            let (count, mut columns) = (COLUMNS.min(across.result_len - first), [Reach::default(); COLUMNS]);
            columns[..count].iter_mut().zip(first..).for_each(|(reach, column)| *reach = across.reach(column));
            for (row, results) in (piece * piece_rows..).zip(target.chunks_exact_mut(result_row_len)) {
                let (reach, source_row_len) = (down.reach(row % down.result_len), across.source_len * channels);
                let line = Line {
                    source: source
                        .as_ptr()
                        .wrapping_add((row / down.result_len * down.source_len + reach.first_source) * source_row_len),
                    source_steps: [
                        down.source_step.wrapping_mul(source_row_len as isize),
                        across.source_step.wrapping_mul(channels as isize),
                    ],
                    filters: filters.as_ptr().wrapping_add(reach.first_tap * conv.width.kernel * row_len(conv)),
                    filter_steps: [down.tap_step * conv.width.kernel * row_len(conv), across.tap_step * row_len(conv)],
                    filter_row_len: row_len(conv),
                    tap_rows: reach.count,
                    ahead: if is_forward { reach.count } else { 1 } * source_row_len,
                    is_strided: is_forward && conv.height.stride > 1,
                    row_lens: [source_row_len, result_row_len],
                    columns: &columns[..count],
                    finish: finish.at(row * result_row_len + first * channels, 0),
                };
                let results = &mut results[first * channels..][..count * channels];
                line.finish.assert_covers(channels, results.len());
                // SAFETY: the lengths have been checked, and a reach lies inside the source and the filters.
                with_reader!(engine, channels, |reader| unsafe { line.correlate(reader, results) });
            }
        }
    });
}

/// Some results of one row. The pointers are at the first row of taps that meets them.
struct Line<'a> {
    source: *const f32,
    source_steps: [isize; 2],
    filters: *const f32,
    filter_steps: [usize; 2],
    filter_row_len: usize,
    tap_rows: usize,
    /// From `source` to the first row that only the next results read. With a stride, they read twice as much each way.
    ahead: usize,
    is_strided: bool,
    /// Those of the source and of the results.
    row_lens: [usize; 2],
    columns: &'a [Reach],
    finish: Finish<'a>,
}

impl Line<'_> {
    /// # Safety
    /// Every tap of every reach must lie in the source and in the filters, and the epilogue must cover `results`.
    #[inline(always)]
    unsafe fn correlate<S: Simd, const ROUNDS: bool>(&self, reader: Reader<S, ROUNDS>, results: &mut [f32]) {
        let (simd, channels) = (reader.simd, reader.channels);
        let is_plain = self.finish.is_plain();
        each_run!(S, channels, |first, COUNT, PARTIAL| for (pixel, reach) in self.columns.iter().enumerate() {
            let mut sums = [simd.zero(); COUNT];
            let mut source = self.source.wrapping_add(reach.first_source * channels + first);
            let mut filters = self.filters.wrapping_add(reach.first_tap * self.filter_row_len + first);
            for line in (0..COUNT * S::LANES).step_by(LINE) {
                prefetch_far(results.as_ptr().wrapping_add(self.row_lens[1] + pixel * channels + first + line));
                prefetch_far(source.wrapping_add(self.ahead + line));
                if self.is_strided {
                    for at in [channels, self.row_lens[0], self.row_lens[0] + channels] {
                        prefetch_far(source.wrapping_add(self.ahead + at + line));
                    }
                }
            }
            for _ in 0..self.tap_rows {
                let (mut at, mut weights) = (source, filters);
                for _ in 0..reach.count {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: the caller's promise. A row of the filters is a whole number of vectors.
                        *sum = unsafe {
                            reader
                                .read::<PARTIAL>(at, first, vector)
                                .mul_add(simd.read(weights.add(vector * S::LANES)), *sum)
                        };
                    }
                    (at, weights) =
                        (at.wrapping_offset(self.source_steps[1]), weights.wrapping_add(self.filter_steps[1]));
                }
                (source, filters) =
                    (source.wrapping_offset(self.source_steps[0]), filters.wrapping_add(self.filter_steps[0]));
            }
            for (vector, sum) in sums.into_iter().enumerate() {
                let (channel, lanes) =
                    (first + vector * S::LANES, if PARTIAL { reader.lanes(first) } else { S::LANES });
                let at = pixel * channels + channel;
                if is_plain && !PARTIAL {
                    sum.store(&mut results[at..]);
                } else {
                    let target = results[at..][..lanes].as_mut_ptr();
                    // SAFETY: the target was just cut to length, and the caller vouches for the epilogue.
                    unsafe { self.finish.at(at, 0).store_group(simd, [sum], target, [0], channel, lanes) };
                }
            }
        });
    }
}

/// Each thread sums the weight gradient of some rows, as `[taps, channels]`.
pub fn partials(engine: &Engine, conv: &Conv) -> Partials {
    let len = (conv.height.kernel * conv.width.kernel * conv.groups).next_multiple_of(LINE);
    Partials { count: pieces(engine, conv, conv.batch * conv.height.output), len, rest: 0 }
}

pub fn weight_gradient(engine: &Engine, conv: &Conv, x: &[f32], dy: &[f32], scratch: &mut [f32]) -> Partials {
    let (Conv { batch, height, width, groups: channels, .. }, partials) = (*conv, partials(engine, conv));
    let (x_row_len, dy_row_len) = (width.input * channels, width.output * channels);
    let fetches = x_row_len.div_ceil(LINE) > 4 * lanes(engine.isa());
    engine.parallel_chunks(&mut scratch[..partials.count * partials.len], partials.len, |piece, sums| {
        sums.fill(0.0);
        for row in even_part(batch * height.output, 1, partials.count, piece) {
            let (reach, dy) =
                (Direction::new(height, true).reach(row % height.output), &dy[row * dy_row_len..][..dy_row_len]);
            for tap_row in 0..reach.count {
                let x_row = row / height.output * height.input + reach.first_source + tap_row * height.dilation;
                let x = &x[x_row * x_row_len..][..x_row_len];
                // The rows that the next row of results is the first to read.
                let ahead = if fetches && reach.count - tap_row <= height.stride {
                    height.stride.wrapping_mul(x_row_len)
                } else {
                    0
                };
                let sums =
                    &mut sums[(reach.first_tap + tap_row) * width.kernel * channels..][..width.kernel * channels];
                with_reader!(engine, channels, |reader| add_row(reader, width, [x, dy], ahead, sums));
            }
        }
    });
    partials
}

/// Adds `x · dy` over one row of pixels to the sums of a row of taps.
#[inline(always)]
fn add_row<S: Simd, const ROUNDS: bool>(
    reader: Reader<S, ROUNDS>,
    axis: ConvAxis,
    [x, dy]: [&[f32]; 2],
    ahead: usize,
    sums: &mut [f32],
) {
    let (simd, channels) = (reader.simd, reader.channels);
    for (tap, sums) in sums.chunks_exact_mut(channels).enumerate() {
        let before = |input: usize| {
            (input + axis.padding).saturating_sub(tap * axis.dilation).div_ceil(axis.stride).min(axis.output)
        };
        let columns = before(0)..before(axis.input);
        if columns.is_empty() {
            continue;
        }
        let x = &x[(columns.start * axis.stride + tap * axis.dilation - axis.padding) * channels..];
        let (dy, step) = (&dy[columns.start * channels..columns.end * channels], axis.stride.wrapping_mul(channels));
        assert!((columns.len() - 1) * step + channels <= x.len());
        let ahead = if tap < axis.stride { ahead } else { 0 };
        each_run!(S, channels, |first, COUNT, PARTIAL| {
            let (mut own, mut x, mut dy) =
                ([simd.zero(); COUNT], x.as_ptr().wrapping_add(first), dy.as_ptr().wrapping_add(first));
            for _ in columns.clone() {
                for (vector, sum) in own.iter_mut().enumerate() {
                    if ahead != 0 && (vector * S::LANES).is_multiple_of(LINE) {
                        prefetch_far(x.wrapping_add(ahead).wrapping_add(vector * S::LANES));
                    }
                    // SAFETY: both rows were checked to have these pixels.
                    *sum = unsafe {
                        reader
                            .read::<PARTIAL>(x, first, vector)
                            .mul_add(reader.read::<PARTIAL>(dy, first, vector), *sum)
                    };
                }
                (x, dy) = (x.wrapping_add(step), dy.wrapping_add(channels));
            }
            for (vector, sum) in own.into_iter().enumerate() {
                let sums = &mut sums[first + vector * S::LANES..];
                if PARTIAL {
                    (sum + simd.load_partial(sums)).store_partial(sums)
                } else {
                    (sum + simd.load(sums)).store(sums)
                }
            }
        });
    }
}
