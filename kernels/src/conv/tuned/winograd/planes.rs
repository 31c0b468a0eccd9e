//! The layout of transformed tiles: a matrix for each of their 36 points.

use super::transforms::Transform;
use crate::product::Output;
use crate::simd::{Simd, Vector};
use crate::threads::workspace::LINE;

pub const PLANES: usize = 36;

/// The shape of each of 36 matrices that lie one after the other.
#[derive(Clone, Copy)]
pub struct Planes {
    pub row_stride: usize,
    pub stride: usize,
}

impl Planes {
    pub fn new(rows: usize, columns: usize) -> Self {
        let row_stride = columns.next_multiple_of(LINE);
        // An odd number of cache lines, so that the 36 values of a tile do not compete for one set of the cache.
        Self { row_stride, stride: (rows * row_stride) | LINE }
    }

    pub fn len(self) -> usize {
        PLANES * self.stride
    }

    /// The planes at the start of `values`, as a row for each.
    pub fn within(self, values: &mut [f32]) -> Output<'_> {
        Output::new(values, PLANES, self.stride, self.stride)
    }

    /// Panics unless `values` has a vector at `offset` in every plane.
    #[inline(always)]
    fn assert_vector(self, values: &[f32], offset: usize, lanes: usize) {
        assert!((PLANES - 1) * self.stride + offset + lanes <= values.len());
    }

    /// Transforms a square of vectors into the planes, at this row and column of each.
    #[inline(always)]
    pub fn scatter<S: Simd, T: Transform<SIDE, 6>, const SIDE: usize>(
        self,
        simd: S,
        values: &mut Output,
        (row, column): (usize, usize),
        read: impl Fn(usize) -> [S::Vector; SIDE],
    ) {
        let offset = row * self.row_stride + column;
        assert!(values.rows() == PLANES && offset + S::LANES <= values.columns());
        let (mut target, stride) = (values.address(0, offset), values.stride());
        T::square(
            simd,
            read,
            #[inline(always)]
            |_, row| {
                for vector in row {
                    // SAFETY: checked above for each of the 36 planes, which are written in order.
                    unsafe { vector.write(target) };
                    target = target.wrapping_add(stride);
                }
            },
        );
    }

    /// Transforms the vectors at this row and column of each plane into a square.
    #[inline(always)]
    pub fn gather<S: Simd, T: Transform<6, SIDE>, const SIDE: usize>(
        self,
        simd: S,
        values: &[f32],
        (row, column): (usize, usize),
        write: impl FnMut(usize, [S::Vector; SIDE]),
    ) {
        let offset = row * self.row_stride + column;
        self.assert_vector(values, offset, S::LANES);
        T::square(
            simd,
            #[inline(always)]
            |j| {
                let mut column = [simd.zero(); 6];
                for (i, vector) in column.iter_mut().enumerate() {
                    // SAFETY: checked above for each of the 36 planes.
                    *vector = unsafe { simd.read(values.as_ptr().add(offset + (6 * i + j) * self.stride)) };
                }
                column
            },
            write,
        );
    }
}
