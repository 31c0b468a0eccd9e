//! Loops over slices a vector at a time, ragged end included, and accurate sums of what they compute.

use super::{MAX_LANES, Simd, Vector, prefetch};
use crate::{Store, Target};

/// The elements that one turn of a loop works on: a whole vector, or the few that are left at the end.
#[derive(Clone, Copy)]
pub struct Lanes<S> {
    simd: S,
    pub start: usize,
    pub count: usize,
    /// A constant once the loop's body is inlined, so the choices below cost nothing.
    whole: bool,
    /// Where [`Self::expect`] looks.
    ahead: usize,
}

/// How many elements a plain sweep looks ahead.
pub const DISTANCE: usize = 1024;

impl<S: Simd> Lanes<S> {
    /// The same lanes, `distance` elements further on.
    #[inline(always)]
    pub fn shifted(self, distance: usize) -> Self {
        Self { start: self.start + distance, ..self }
    }

    /// Asks for the part of `values` that the loop reaches a little later. The processor foresees a plain sweep by
    /// itself, but not one down the columns of a band or one that pauses for other passes.
    #[inline(always)]
    pub fn expect(self, values: &[f32]) {
        prefetch(values.as_ptr().wrapping_add(self.ahead));
    }

    /// These elements of `values`, and zero in the spare lanes.
    #[inline(always)]
    pub fn load(self, values: &[f32]) -> S::Vector {
        let values = self.of(values);
        if self.whole { self.simd.load(values) } else { self.simd.load_partial(values) }
    }

    /// [`Self::load`], or `default` in every lane if there are no values.
    #[inline(always)]
    pub fn load_or(self, values: Option<&[f32]>, default: f32) -> S::Vector {
        match values {
            Some(values) => self.load(values),
            None => self.simd.splat(default),
        }
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32], vector: S::Vector) {
        let values = self.of_mut(values);
        if self.whole { vector.store(values) } else { vector.store_partial(values) }
    }

    /// Stores or adds, as the target says.
    #[inline(always)]
    pub fn put(self, target: &mut Target, vector: S::Vector) {
        let vector = if target.store == Store::Add { self.load(target.values) + vector } else { vector };
        self.store(target.values, vector);
    }

    /// `vector` with `fill` in the spare lanes.
    #[inline(always)]
    pub fn padded(self, vector: S::Vector, fill: f32) -> S::Vector {
        if self.whole {
            vector
        } else {
            Vector::select(self.simd.first_lanes(self.count), vector, self.simd.splat(fill))
        }
    }

    #[inline(always)]
    pub fn of<T>(self, values: &[T]) -> &[T] {
        self.assert_within(values.len());
        // SAFETY: the range was just checked.
        unsafe { values.get_unchecked(self.start..self.start + self.count) }
    }

    #[inline(always)]
    pub fn of_mut<T>(self, values: &mut [T]) -> &mut [T] {
        self.assert_within(values.len());
        // SAFETY: the range was just checked.
        unsafe { values.get_unchecked_mut(self.start..self.start + self.count) }
    }

    /// In this form only one comparison stays inside a loop, and nothing is kept alive for a message.
    #[inline(always)]
    fn assert_within(self, len: usize) {
        assert!(self.start < (len + 1).saturating_sub(self.count));
    }
}

/// The lanes of a vector, at the start of an array.
#[inline(always)]
pub fn to_array<V: Vector>(vector: V) -> [f32; MAX_LANES] {
    let mut lanes = [0.0; MAX_LANES];
    vector.store(&mut lanes);
    lanes
}

/// The function behind [`sweep!`].
#[inline(always)]
pub fn each_vector<S: Simd>(simd: S, len: usize, mut body: impl FnMut(Lanes<S>)) {
    let mut start = 0;
    while len - start >= S::LANES {
        body(Lanes { simd, start, count: S::LANES, whole: true, ahead: start + DISTANCE });
        start += S::LANES;
    }
    if start < len {
        body(Lanes { simd, start, count: len - start, whole: false, ahead: start + DISTANCE });
    }
}

/// Evaluates `$body` for each vector of `$len` elements, with `$at` bound to its [`Lanes`].
macro_rules! sweep {
    ($simd:expr, $len:expr, |$at:ident| $body:expr) => {
        $crate::simd::sweep::each_vector(
            $simd,
            $len,
            #[inline(always)]
            |$at| $body,
        )
    };
}
pub(crate) use sweep;

/// How many terms a lane adds in f32 before the sum moves to f64. The error does not grow beyond theirs.
pub const TERMS: usize = 64;

#[inline(always)]
fn add_each<V: Vector, const N: usize>(sums: &mut [V; N], terms: [V; N]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = *sum + term;
    }
}

/// The function behind [`sums!`].
#[inline(always)]
pub fn sum_vectors<S: Simd, const N: usize>(
    simd: S,
    len: usize,
    mut terms: impl FnMut(Lanes<S>) -> [S::Vector; N],
) -> [f64; N] {
    let (mut totals, mut start) = ([0.0; N], 0);
    while start < len {
        let end = len.min(start + TERMS * S::LANES);
        // Two accumulators take turns, so that an addition need not wait for the one before.
        let (mut sums, mut others) = ([simd.zero(); N], [simd.zero(); N]);
        sweep!(simd, end - start, |at| {
            let mut terms = terms(at.shifted(start));
            for term in &mut terms {
                *term = at.padded(*term, 0.0);
            }
            add_each(&mut sums, terms);
            (sums, others) = (others, sums);
        });
        add_each(&mut sums, others);
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total += f64::from(sum.sum());
        }
        start = end;
    }
    totals
}

/// A [`sweep!`] whose body gives an array of vectors. Returns the sum of each over the `$len` elements.
macro_rules! sums {
    ($simd:expr, $len:expr, |$at:ident| $body:expr) => {
        $crate::simd::sweep::sum_vectors(
            $simd,
            $len,
            #[inline(always)]
            |$at| $body,
        )
    };
}
pub(crate) use sums;

/// How many rows of a matrix to take at a time when walking down its columns. Wide rows are each a stream of their own
/// to the prefetcher, which follows only so many. Narrow rows are limited by rounding instead: a column of a band is added
/// up in one chain of f32, and with [`TERMS`] rows a batch norm's gradient has three times the error that it has with 16.
/// Moving a band's sums to f64 costs time for each column, so fewer columns can afford it more often.
#[inline(always)]
pub fn band_height(width: usize) -> usize {
    (4096 / width.max(1)).min(width).clamp(4, 16)
}

/// The function behind [`column_sums!`].
#[inline(always)]
pub fn sum_columns<S: Simd, C: Copy, const N: usize>(
    simd: S,
    [rows, width]: [usize; 2],
    totals: &mut [f64],
    prepare: impl Fn(Lanes<S>) -> C,
    mut terms: impl FnMut(C, usize, Lanes<S>) -> [S::Vector; N],
) {
    // With no sums to carry, a band need only be tall enough to reuse what is prepared.
    let height = if N == 0 { (DISTANCE / width.max(1)).max(4) } else { band_height(width) };
    for top in (0..rows).step_by(height) {
        let mut ahead = (top + height) * width;
        sweep!(simd, width, |at| {
            let (common, mut sums) = (prepare(at), [simd.zero(); N]);
            for row in top..rows.min(top + height) {
                add_each(&mut sums, terms(common, row, Lanes { ahead, ..at }));
                ahead += at.count;
            }
            for (plane, sum) in sums.into_iter().enumerate() {
                let totals = at.shifted(plane * width).of_mut(totals);
                totals.iter_mut().zip(to_array(sum)).for_each(|(total, sum)| *total += f64::from(sum));
            }
        });
    }
}

/// Evaluates `$body`, an array of vectors, for each row and each vector of columns of a `[rows, width]` matrix.
/// Adds the column sums of each to its own `width` elements of `$totals`.
///
/// An optional first closure loads what is the same for all rows, and the second takes that as its first argument.
macro_rules! column_sums {
    ($simd:expr, $sizes:expr, $totals:expr, |$row:ident, $at:ident| $body:expr) => {
        $crate::simd::sweep::column_sums!($simd, $sizes, $totals, |_at| (), |_common, $row, $at| $body)
    };
    (
        $simd:expr, $sizes:expr, $totals:expr,
        |$first:ident| $prepare:expr, |$common:ident, $row:ident, $at:ident| $body:expr
    ) => {
        $crate::simd::sweep::sum_columns(
            $simd,
            $sizes,
            $totals,
            #[inline(always)]
            |$first| $prepare,
            #[inline(always)]
            |$common, $row, $at| $body,
        )
    };
}
pub(crate) use column_sums;

/// The largest value, or minus infinity if there is none. NaN is ignored.
#[inline(always)]
pub fn largest<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (mut best, mut other) = (simd.splat(f32::NEG_INFINITY), simd.splat(f32::NEG_INFINITY));
    sweep!(simd, values.len(), |at| (best, other) = (other, best.max(at.padded(at.load(values), f32::NEG_INFINITY))));
    best.max(other).largest()
}

/// The length of a scratch slice that holds `count` f64, starting at a cache line.
pub fn doubles_len(count: usize) -> usize {
    2 * count + 15
}

/// Room for `count` f64 in a scratch slice of [`doubles_len`].
pub fn doubles(scratch: &mut [f32], count: usize) -> &mut [f64] {
    let skipped = scratch.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
    bytemuck::cast_slice_mut(&mut scratch[skipped..][..2 * count])
}
