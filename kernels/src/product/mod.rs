//! The one register-blocked product under matrix multiplication, convolution, attention and recurrences.
//!
//! A tile of the result stays in registers while, for each step of the depth, a row of the right operand is loaded as
//! vectors and a column of the left one is broadcast element by element. So the left operand can lie anywhere, even
//! in the overlapping windows of an image, and only the right one ever needs [packing](pack()).
//!
//! A [`Product`] runs on one thread and knows nothing of caches: its callers cut their problems to fit.

mod lookahead;
mod operands;
mod output;
mod pack;
mod rounded;
mod tile;

pub use lookahead::Lookahead;
pub use operands::{Epilogue, Packing, Strides};
pub use output::Output;
pub use pack::{Matrix, pack};
pub use rounded::{MOST_STEPS, Multiplier, Round};

use crate::extent::extent;
use crate::simd::{Simd, Vector};
use crate::{Isa, Precision, Store};

/// A multiple of the height of every tile: row counts that it divides leave no short tile.
pub const ROW_UNIT: usize = 24;

/// The elements of a vector.
pub fn lanes(isa: Isa) -> usize {
    match isa {
        Isa::Avx512 => 16,
        Isa::Avx2 => 8,
        Isa::Neon | Isa::Portable => 4,
    }
}

/// The columns of the widest tile: four vectors where there are 32 registers, and two where there are 16.
pub fn panel_width(isa: Isa) -> usize {
    lanes(isa) * if matches!(isa, Isa::Avx512 | Isa::Neon) { 4 } else { 2 }
}

/// The offsets of an index that is counted in runs: `step` apart inside a run, and `jump` from one run's start to the
/// next one's. The pixels of a window in an image are such an index.
#[derive(Clone, Copy, Debug)]
pub struct Walk {
    pub step: usize,
    pub jump: usize,
}

impl Walk {
    /// For an index that has one run.
    pub fn straight(step: usize) -> Self {
        Self { step, jump: 0 }
    }
}

/// The operand whose elements are broadcast.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub values: &'a [f32],
    /// How many rows make a run.
    pub run_rows: usize,
    pub rows: Walk,
    pub depth: Walk,
}

impl<'a> From<Matrix<'a>> for Left<'a> {
    fn from(Matrix { values, strides }: Matrix<'a>) -> Self {
        Self { values, run_rows: usize::MAX, rows: Walk::straight(strides.row), depth: Walk::straight(strides.column) }
    }
}

/// The operand that is loaded as vectors. Its columns are adjacent inside each panel of [`panel_width`].
#[derive(Clone, Copy)]
pub struct Right<'a> {
    pub values: &'a [f32],
    pub depth: Walk,
    /// From one panel's start to the next one's.
    pub panel_stride: usize,
}

impl<'a> Right<'a> {
    /// A matrix whose rows are contiguous, used where it lies.
    pub fn in_place(isa: Isa, values: &'a [f32], row_stride: usize) -> Self {
        Self { values, depth: Walk::straight(row_stride), panel_stride: panel_width(isa) }
    }
}

/// How sums become results: `relu(alpha · sum + bias + residual + what the output held)`.
#[derive(Clone, Copy)]
pub struct Finish<'a> {
    pub alpha: f32,
    pub store: Store,
    /// The residual has the output's row stride.
    pub epilogue: Epilogue<'a>,
}

impl Finish<'_> {
    pub fn plain(store: Store) -> Self {
        Self { alpha: 1.0, store, epilogue: Epilogue::default() }
    }

    /// Whether a sum is stored as it is.
    pub fn is_plain(&self) -> bool {
        let Epilogue { bias, residual, relu } = self.epilogue;
        self.alpha == 1.0 && self.store == Store::Overwrite && bias.is_none() && residual.is_none() && !relu
    }

    /// For the part of the output that starts `offset` elements in, in `column`.
    pub fn at(mut self, offset: usize, column: usize) -> Self {
        self.epilogue.bias = self.epilogue.bias.map(|bias| &bias[column..]);
        self.epilogue.residual = self.epilogue.residual.map(|residual| &residual[offset..]);
        self
    }

    /// Finishes one element, for kernels that do their own sums.
    #[inline(always)]
    pub fn store_one(&self, sum: f32, output: &mut Output, row: usize, column: usize) {
        let Epilogue { bias, residual, relu } = self.epilogue;
        let mut value = self.alpha * sum + bias.map_or(0.0, |bias| bias[column]);
        value += residual.map_or(0.0, |residual| residual[row * output.stride() + column]);
        let target = &mut output.row(row)[column];
        value += if self.store == Store::Add { *target } else { 0.0 };
        *target = if relu && value < 0.0 { 0.0 } else { value };
    }

    /// Finishes a group of vectors with `count` lanes from `column` on. Of several
    /// sums with the same offset the first is kept, so a short group can fill up with its first offset.
    ///
    /// # Safety
    /// `count` is at most a vector's lanes. At each offset, `target` must have that many elements that nothing else
    /// uses, and so must the residual.
    #[inline(always)]
    pub unsafe fn store_group<S: Simd, const N: usize>(
        &self,
        simd: S,
        mut sums: [S::Vector; N],
        target: *mut f32,
        offsets: [usize; N],
        column: usize,
        count: usize,
    ) {
        let bias = match self.epilogue.bias {
            Some(bias) => simd.load_partial(&bias[column..]),
            None => simd.zero(),
        };
        for sum in &mut sums {
            *sum = sum.mul_add(simd.splat(self.alpha), bias);
        }
        let earlier = (self.store == Store::Add).then_some(target.cast_const());
        for addend in [earlier, self.epilogue.residual.map(<[f32]>::as_ptr)] {
            let Some(addend) = addend else { continue };
            for index in 0..N {
                // SAFETY: the caller's promise.
                sums[index] = sums[index] + unsafe { simd.read_partial(addend.add(offsets[index]), count) };
            }
        }
        let floor = simd.splat(if self.epilogue.relu { 0.0 } else { f32::NEG_INFINITY });
        for index in (0..N).rev() {
            // SAFETY: the caller's promise.
            unsafe { sums[index].max(floor).write_partial(target.add(offsets[index]), count) };
        }
    }

    /// Panics unless the epilogue covers an output of this many columns and this extent.
    #[inline]
    pub fn assert_covers(&self, columns: usize, extent: usize) {
        assert!(self.epilogue.bias.is_none_or(|bias| bias.len() >= columns));
        assert!(self.epilogue.residual.is_none_or(|residual| residual.len() >= extent));
    }

    /// For one of several products that add up to the result. The last one applies the epilogue.
    pub fn term(self, is_first: bool, is_last: bool) -> Self {
        let store = if is_first { self.store } else { Store::Add };
        Self { store, epilogue: if is_last { self.epilogue } else { Epilogue::default() }, ..self }
    }
}

/// `left · right`, over a depth of `runs` runs. The output gives the rows and columns.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: Left<'a>,
    pub right: Right<'a>,
    pub runs: usize,
    pub run_len: usize,
    pub lookahead: Option<&'a Lookahead>,
}

impl<'a> Product<'a> {
    /// A product whose depth is one run.
    pub fn new(left: impl Into<Left<'a>>, right: Right<'a>, depth: usize) -> Self {
        Self { left: left.into(), right, runs: 1, run_len: depth, lookahead: None }
    }

    /// Fetches what is listed while it runs.
    pub fn looking_ahead(self, lookahead: &'a Lookahead) -> Self {
        Self { lookahead: Some(lookahead), ..self }
    }

    /// Panics if an operand is too short.
    #[inline]
    pub fn run(&self, multiplier: impl Into<Multiplier>, finish: Finish, output: Output) {
        let multiplier = multiplier.into();
        if output.rows() == 0 || output.columns() == 0 {
            return;
        }
        if multiplier.precision == Precision::F32 || self.runs == 0 || self.run_len == 0 {
            self.run_tiles(multiplier.isa, false, finish, output);
        } else {
            rounded::run(self, multiplier, finish, output);
        }
    }

    /// Multiplies the elements as they are: `f32`, or pairs of bf16.
    pub fn run_tiles(&self, isa: Isa, pairs: bool, finish: Finish, output: Output) {
        let (rows, columns) = (output.rows(), output.columns());
        let Self { left, right, runs, run_len, .. } = *self;
        let row_runs = if rows <= left.run_rows { 1 } else { rows.div_ceil(left.run_rows) };
        let left_rows = [(row_runs, left.rows.jump), (rows.min(left.run_rows), left.rows.step)];
        assert!(
            extent([left_rows[0], left_rows[1], (runs, left.depth.jump), (run_len, left.depth.step)])
                <= left.values.len()
        );
        finish.assert_covers(columns, output.extent());

        // A panel may be as wide as what the slice has from the start of the panel's last row on.
        let last_row = extent([(runs, right.depth.jump), (run_len, right.depth.step)]).checked_sub(1);
        let room = |start: usize| {
            last_row.map_or(usize::MAX, |last| right.values.len().saturating_sub(last).saturating_sub(start))
        };
        let (lanes, width) = (lanes(isa), panel_width(isa));
        let (mut panel_start, mut first) = (0usize, 0);
        // One row, or a few steps of depth, is all loads and stores, which longer lines keep in order.
        if right.panel_stride == width && (rows == 1 || runs * run_len <= 2) {
            for count in [tile::LINE_VECTORS * lanes, 4 * lanes] {
                while columns - first >= count {
                    assert!(count <= room(first));
                    // SAFETY: as below.
                    unsafe { tile::Panel::new(self, first, &finish, &output, first, count).run_on(isa, pairs, false) };
                    first += count;
                }
            }
            panel_start = first;
        }
        while first < columns {
            let place = first & (width - 1);
            let (start, mut count) = (panel_start.saturating_add(place), (width - place).min(columns - first));
            assert!(count <= room(start));
            // Lanes beyond the last column are never stored, so they may hold anything that the slice has there.
            // Where it has nothing, the whole vectors go first, and the rest follows under a mask.
            let is_short = room(start) < (count + lanes - 1) & !(lanes - 1);
            let is_masked = is_short && count < lanes;
            if is_short && !is_masked {
                count &= !(lanes - 1);
            }
            let panel = tile::Panel::new(self, start, &finish, &output, first, count);
            // SAFETY: the operands and the epilogue were checked above, and `Output` vouches for itself.
            unsafe { panel.run_on(isa, pairs, is_masked) };
            first += count;
            if place + count == width {
                panel_start = panel_start.saturating_add(right.panel_stride);
            }
        }
    }
}
