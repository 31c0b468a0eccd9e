//! Copying a strided matrix into the order in which a product reads it.

use super::{Right, Strides, Walk, lanes, panel_width};
use crate::Isa;
use crate::extent::extent;
use crate::simd::{MAX_LANES, Simd, Vector, dispatch, prefetch};
use crate::threads::workspace::LINE;

/// How far ahead packing looks: the processor's own prefetching does not follow long strides.
const ROWS_AHEAD: usize = 16;

/// A strided matrix whose sizes are kept elsewhere.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub values: &'a [f32],
    pub strides: Strides,
}

impl<'a> Matrix<'a> {
    /// A matrix whose rows are contiguous.
    pub fn with_rows(values: &'a [f32], row_stride: usize) -> Self {
        Self { values, strides: Strides::row_major(row_stride) }
    }

    pub fn transposed(self) -> Self {
        Self { strides: self.strides.transposed(), ..self }
    }

    /// The part from this element on, which is empty if the matrix has no elements.
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = row * self.strides.row + column * self.strides.column;
        Self { values: self.values.get(offset..).unwrap_or_default(), ..self }
    }

    /// Copies `rows` by `columns` elements into panels of `[rows, width]`, where `width` is a whole number of vectors.
    /// Columns up to the next whole vector become zero.
    pub fn copy_to_panels(self, isa: Isa, rows: usize, columns: usize, width: usize, panels: &mut [f32]) {
        if rows == 0 || columns == 0 {
            return;
        }
        assert!(extent([(rows, self.strides.row), (columns, self.strides.column)]) <= self.values.len());
        assert!(width.is_multiple_of(lanes(isa)));
        assert!(columns.div_ceil(width).saturating_mul(width).saturating_mul(rows) <= panels.len());
        let packing = Packing { source: self.values.as_ptr(), target: panels.as_mut_ptr(), rows, columns, width };
        match self.strides {
            // SAFETY: both lengths were checked above.
            Strides { row, column: 1 } => dispatch!(isa, |simd| unsafe { packing.along_rows(simd, row) }),
            // SAFETY: likewise.
            Strides { row: 1, column } => dispatch!(isa, |simd| unsafe { packing.along_columns(simd, column) }),
            Strides { row: row_stride, column: column_stride } => {
                for (index, line) in panels.chunks_exact_mut(width).take(columns.div_ceil(width) * rows).enumerate() {
                    let (first, row) = (index / rows * width, index % rows);
                    line.fill(0.0);
                    for (column, value) in (first..columns).zip(line) {
                        *value = self.values[row * row_stride + column * column_stride];
                    }
                }
            }
        }
    }
}

impl<'a> Right<'a> {
    /// The width of the panels that a packed matrix is cut into.
    pub fn packed_width(isa: Isa, columns: usize) -> usize {
        columns.max(1).next_multiple_of(lanes(isa)).min(panel_width(isa))
    }

    /// How many elements [`pack`] needs.
    pub fn packed_len(isa: Isa, depth: usize, columns: usize) -> usize {
        depth * columns.next_multiple_of(Self::packed_width(isa, columns))
    }

    /// The matrix that [`pack`] left in `values`.
    pub fn packed(isa: Isa, values: &'a [f32], depth: usize, columns: usize) -> Self {
        let width = Self::packed_width(isa, columns);
        Self { values, depth: Walk::straight(width), panel_stride: depth * width }
    }
}

/// Makes a `[depth, columns]` matrix the right operand of products.
pub fn pack<'a>(isa: Isa, matrix: Matrix, depth: usize, columns: usize, buffer: &'a mut [f32]) -> Right<'a> {
    matrix.copy_to_panels(isa, depth, columns, Right::packed_width(isa, columns), buffer);
    Right::packed(isa, buffer, depth, columns)
}

/// # Safety
/// `count` elements must be readable at `source`.
#[inline(always)]
unsafe fn read_at_most<S: Simd>(simd: S, source: *const f32, count: usize) -> S::Vector {
    // SAFETY: the caller's promise.
    unsafe { if count >= S::LANES { simd.read(source) } else { simd.read_partial(source, count) } }
}

struct Packing {
    source: *const f32,
    target: *mut f32,
    rows: usize,
    columns: usize,
    width: usize,
}

impl Packing {
    /// # Safety
    /// The source must hold the matrix with contiguous rows `stride` apart, and the target all its panels.
    #[inline(always)]
    unsafe fn along_rows<S: Simd>(&self, simd: S, stride: usize) {
        let Self { source, target, rows, columns, width } = *self;
        // A single cache line for each of many panels is slow to write, so such panels get several rows at a time.
        let height = if width <= LINE { ROWS_AHEAD / 2 } else { 1 };
        for top in (0..rows).step_by(height) {
            let mut panel_start = 0;
            for first in (0..columns).step_by(width) {
                for row in top..rows.min(top + height) {
                    for column in (first..columns.min(first + width)).step_by(S::LANES) {
                        // SAFETY: the lanes that are read lie in this row, and those that are written in its line of a
                        // panel.
                        unsafe {
                            let source = source.add(row * stride + column);
                            prefetch(source.wrapping_add(stride.wrapping_mul(ROWS_AHEAD)));
                            let target = target.add(panel_start + row * width + column - first);
                            read_at_most(simd, source, columns - column).write(target);
                        }
                    }
                }
                panel_start += rows * width;
            }
        }
    }

    /// # Safety
    /// The source must hold the matrix with contiguous columns `stride` apart, and the target all its panels.
    #[inline(always)]
    unsafe fn along_columns<S: Simd>(&self, simd: S, stride: usize) {
        let Self { source, target, rows, columns, width } = *self;
        for column in (0..columns).step_by(S::LANES) {
            let square_columns = S::LANES.min(columns - column);
            let start = column / width * rows * width + column % width;
            for row in (0..rows).step_by(S::LANES) {
                let square_rows = S::LANES.min(rows - row);
                // SAFETY: the square is cut to the matrix when it is read, and to the panel's rows when it is written.
                unsafe {
                    let (source, target) = (source.add(column * stride + row), target.add(start + row * width));
                    // The same call twice: the first has constant sizes, and so stays in registers.
                    if square_rows == S::LANES && square_columns == S::LANES {
                        transpose_square(simd, source, stride, target, width, S::LANES, S::LANES);
                    } else {
                        transpose_square(simd, source, stride, target, width, square_rows, square_columns);
                    }
                }
            }
        }
    }
}

/// # Safety
/// The source must have `columns` lines of `rows` elements, and the target `rows` lines of one vector.
#[inline(always)]
unsafe fn transpose_square<S: Simd>(
    simd: S,
    source: *const f32,
    source_stride: usize,
    target: *mut f32,
    target_stride: usize,
    rows: usize,
    columns: usize,
) {
    let mut square = [simd.zero(); MAX_LANES];
    for (column, vector) in square[..columns].iter_mut().enumerate() {
        // The square that the next columns start with.
        prefetch(source.wrapping_add((column + S::LANES).wrapping_mul(source_stride)));
        // SAFETY: the caller's promise.
        *vector = unsafe { simd.read_partial(source.add(column * source_stride), rows) };
    }
    simd.transpose(&mut square);
    for (row, vector) in square[..rows].iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { vector.write(target.add(row * target_stride)) };
    }
}
