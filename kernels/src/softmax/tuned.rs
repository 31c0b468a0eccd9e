//! Softmax: along a line where that is adjacent in memory, and otherwise across a strip of lines.

use super::Softmax;
use crate::simd::math::exp;
use crate::simd::sweep::{column_sums, largest, sums, sweep};
use crate::simd::{Simd, Vector, dispatch};
use crate::split::Pieces;
use crate::strips::{Rows, Strip, Strips, WIDTH, each_strip};
use crate::{Engine, Store, Target};

pub fn forward(engine: &Engine, softmax: &Softmax, x: &[f32], y: &mut [f32]) {
    let Softmax { axis, log } = *softmax;
    if x.is_empty() {
        return;
    }
    if axis.inner > 1 {
        return each_strip(engine, axis, 4, Strips::new(y, axis), |strip, y| {
            dispatch!(engine.isa(), |simd| forward_strip(simd, *softmax, strip, strip.of(x, axis.len), y))
        });
    }
    Pieces::new(engine, axis.outer, row_cost(axis.len)).run((x, y), |_, (x, y)| {
        dispatch!(engine.isa(), |simd| {
            for (x, y) in x.chunks_exact(axis.len).zip(y.chunks_exact_mut(axis.len)) {
                forward_line(simd, log, x, y);
            }
        })
    });
}

pub fn backward(engine: &Engine, softmax: &Softmax, y: &[f32], dy: &[f32], dx: Target) {
    let Softmax { axis, log } = *softmax;
    if y.is_empty() {
        return;
    }
    if axis.inner > 1 {
        return each_strip(engine, axis, 4, Strips::new(dx.values, axis), |strip, values| {
            let (y, dy) = (strip.of(y, axis.len), strip.of(dy, axis.len));
            dispatch!(engine.isa(), |simd| backward_strip(simd, *softmax, strip, y, dy, values, dx.store))
        });
    }
    Pieces::new(engine, axis.outer, row_cost(axis.len)).run((y, dy, dx), |_, (y, dy, mut dx)| {
        dispatch!(engine.isa(), |simd| {
            for (line, (y, dy)) in y.chunks_exact(axis.len).zip(dy.chunks_exact(axis.len)).enumerate() {
                backward_line(simd, log, y, dy, dx.part(line * axis.len..(line + 1) * axis.len));
            }
        })
    });
}

/// The time of a row of exponentials, in elements of a plain pass. Its sums and logarithm count too.
pub fn row_cost(len: usize) -> usize {
    4 * len + 128
}

/// The largest value `m`, and `log Σ exp(x - m)`.
#[inline(always)]
pub fn log_normaliser<S: Simd>(simd: S, x: &[f32]) -> [f32; 2] {
    let max = largest(simd, x);
    let [rest, ones] = sums!(simd, x.len(), |at| power_or_one(simd, at.load(x) - simd.splat(max)));
    [max, log_of_sum(rest, ones)]
}

/// `exp(shifted)` where that is below 1, and apart from it the 1 of each largest value. Added to a 1, small powers would be
/// lost, and with them the loss of a confident prediction.
#[inline(always)]
fn power_or_one<S: Simd>(simd: S, shifted: S::Vector) -> [S::Vector; 2] {
    let zero = simd.splat(0.0);
    let is_largest = shifted.equal(zero);
    [S::Vector::select(is_largest, zero, exp(simd, shifted)), S::Vector::select(is_largest, simd.splat(1.0), zero)]
}

#[inline(always)]
fn log_of_sum(rest: f64, ones: f64) -> f32 {
    ((ones - 1.0 + rest) as f32).ln_1p()
}

#[inline(always)]
fn forward_line<S: Simd>(simd: S, log: bool, x: &[f32], y: &mut [f32]) {
    if log {
        let [max, log_sum] = log_normaliser(simd, x);
        return sweep!(simd, x.len(), |at| at.store(y, at.load(x) - simd.splat(max) - simd.splat(log_sum)));
    }
    let max = simd.splat(largest(simd, x));
    let [sum] = sums!(simd, x.len(), |at| {
        let power = exp(simd, at.load(x) - max);
        at.store(y, power);
        [power]
    });
    let inverse = simd.splat(1.0 / sum as f32);
    sweep!(simd, y.len(), |at| at.store(y, at.load(y) * inverse));
}

#[inline(always)]
fn forward_strip<S: Simd>(simd: S, Softmax { axis, log }: Softmax, strip: Strip, x: Rows<f32>, y: &mut Strips<f32>) {
    let (mut max, mut totals) = ([f32::NEG_INFINITY; WIDTH], [0.0; 2 * WIDTH]);
    for row in 0..axis.len {
        sweep!(simd, strip.width, |at| {
            let best = at.load(&max).max(at.load(x.row(row)));
            at.store(&mut max, best);
        });
    }
    column_sums!(simd, [axis.len, strip.width], &mut totals, |row, at| {
        let shifted = at.load(x.row(row)) - at.load(&max);
        let [power, one] = power_or_one(simd, shifted);
        at.store(y.row(strip, row), if log { shifted } else { power + one });
        [power, one]
    });
    let mut last = [0.0; WIDTH];
    let (rests, ones) = totals.split_at(strip.width);
    for (last, (&rest, &ones)) in last.iter_mut().zip(rests.iter().zip(ones)) {
        *last = if log { log_of_sum(rest, ones) } else { 1.0 / (rest + ones) as f32 };
    }
    for row in 0..axis.len {
        let y = y.row(strip, row);
        sweep!(simd, y.len(), |at| at
            .store(y, if log { at.load(y) - at.load(&last) } else { at.load(y) * at.load(&last) }));
    }
}

/// The input's gradient, where `sum` is the line's `Σ dy` for the logarithm, and otherwise its `Σ dy y`.
#[inline(always)]
fn gradient<S: Simd>(simd: S, log: bool, y: S::Vector, dy: S::Vector, sum: S::Vector) -> S::Vector {
    if log { exp(simd, y).mul_add(-sum, dy) } else { y * (dy - sum) }
}

#[inline(always)]
fn backward_line<S: Simd>(simd: S, log: bool, y: &[f32], dy: &[f32], mut dx: Target) {
    let [sum] = sums!(simd, y.len(), |at| [if log { at.load(dy) } else { at.load(dy) * at.load(y) }]);
    sweep!(simd, y.len(), |at| at.put(&mut dx, gradient(simd, log, at.load(y), at.load(dy), simd.splat(sum as f32))));
}

#[inline(always)]
fn backward_strip<S: Simd>(
    simd: S,
    Softmax { axis, log }: Softmax,
    strip: Strip,
    y: Rows<f32>,
    dy: Rows<f32>,
    dx: &mut Strips<f32>,
    store: Store,
) {
    let mut totals = [0.0; WIDTH];
    column_sums!(simd, [axis.len, strip.width], &mut totals, |row, at| {
        [if log { at.load(dy.row(row)) } else { at.load(dy.row(row)) * at.load(y.row(row)) }]
    });
    let sums = totals.map(|total| total as f32);
    for row in 0..axis.len {
        let (y, dy, mut dx) = (y.row(row), dy.row(row), Target { values: dx.row(strip, row), store });
        sweep!(simd, y.len(), |at| at.put(&mut dx, gradient(simd, log, at.load(y), at.load(dy), at.load(&sums))));
    }
}
