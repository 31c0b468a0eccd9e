//! Elements picked along one axis, and its transpose.

use crate::cpu::split::Pieces;
use crate::cpu::strips::{Strips, WIDTH, each_strip};
use crate::lengths::assert_lengths;
use crate::{Axis, Engine, IndexError, Store, Target};

/// `y[i, j, k] = x[i, indices[i, j, k], k]`, and likewise along any other axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gather<'a> {
    /// The sizes of `x`.
    pub source: &'a [usize],
    /// The sizes of the indices and of `y`. Apart from `axis`, none exceeds the source's.
    pub picked: &'a [usize],
    /// The axis that the indices count along.
    pub axis: usize,
}

impl Gather<'_> {
    /// Picks the elements of `y` from `x`.
    pub fn forward<T: Copy + Send + Sync>(
        &self,
        engine: &Engine,
        x: &[T],
        indices: &[i64],
        y: &mut [T],
    ) -> Result<(), IndexError> {
        let (source, picked) = self.check(x, indices, y)?;
        let (before, after) = (..self.axis, self.axis + 1..);
        let inner_sizes = (&self.picked[after.clone()], &self.source[after]);
        Pieces::flat(engine, y.len(), 8).run((indices, y), |range, (indices, y)| {
            let (matrix_len, mut done) = (picked.len * picked.inner, 0);
            while done < y.len() {
                let (outer, within) = ((range.start + done) / matrix_len, (range.start + done) % matrix_len);
                let outer = relocate(outer, &self.picked[before], &self.source[before]).expect("the source is larger");
                let (x, end) = (&x[outer * source.len * source.inner..], y.len().min(done + matrix_len - within));
                let mut column = within % picked.inner;
                for (y, &index) in y[done..end].iter_mut().zip(&indices[done..end]) {
                    let moved = if picked.inner == source.inner {
                        Some(column)
                    } else {
                        relocate(column, inner_sizes.0, inner_sizes.1)
                    };
                    *y = x[index as usize * source.inner + moved.expect("the source is larger")];
                    column = if column + 1 == picked.inner { 0 } else { column + 1 };
                }
                done = end;
            }
        });
        Ok(())
    }

    /// Adds each of `values` to the element of `sums` that it would be picked from: the backward pass of
    /// [`forward`](Self::forward).
    pub fn scatter_add(
        &self,
        engine: &Engine,
        indices: &[i64],
        values: &[f32],
        sums: Target,
    ) -> Result<(), IndexError> {
        let (source, picked) = self.check(sums.values, indices, values)?;
        let (before, after, store) = (..self.axis, self.axis + 1.., sums.store);
        let cost = 1 + 8 * picked.len / source.len.max(1);
        each_strip(engine, source, cost, Strips::new(sums.values, source), |strip, sums| {
            if store == Store::Overwrite {
                sums.fill(strip, 0.0);
            }
            let Some(outer) = relocate(strip.outer, &self.source[before], &self.picked[before]) else { return };
            // The strip's columns that the indices reach, and their places there.
            let (mut columns, mut count) = ([(0, 0); WIDTH], 0);
            for column in 0..strip.width {
                if let Some(place) =
                    relocate(strip.left + column, &self.source[after.clone()], &self.picked[after.clone()])
                {
                    columns[count] = (column, place);
                    count += 1;
                }
            }
            for row in outer * picked.len..(outer + 1) * picked.len {
                for &(column, place) in &columns[..count] {
                    let position = row * picked.inner + place;
                    sums.row(strip, indices[position] as usize)[column] += values[position];
                }
            }
        });
        Ok(())
    }

    fn check<T>(&self, x: &[T], indices: &[i64], y: &[T]) -> Result<(Axis, Axis), IndexError> {
        assert_eq!(self.source.len(), self.picked.len(), "the ranks");
        let fits = |axis| axis == self.axis || self.picked[axis] <= self.source[axis];
        assert!((0..self.source.len()).all(fits), "the indices are larger than the source");
        let (source, picked) = (Axis::of(self.source, self.axis), Axis::of(self.picked, self.axis));
        assert_lengths!(source.elements() => x);
        assert_lengths!(picked.elements() => indices, y);
        IndexError::check(indices, source.len, None).map(|()| (source, picked))
    }
}

/// The offset in a dense tensor of sizes `to` of the coordinates that `offset` has in one of sizes `from`.
fn relocate(mut offset: usize, from: &[usize], to: &[usize]) -> Option<usize> {
    let (mut moved, mut stride) = (0, 1);
    for (&from, &to) in from.iter().zip(to).rev() {
        moved += Some(offset % from).filter(|&coordinate| coordinate < to)? * stride;
        (offset, stride) = (offset / from, stride * to);
    }
    Some(moved)
}
