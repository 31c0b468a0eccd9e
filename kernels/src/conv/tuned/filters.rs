//! Moves filters between the weight, which has each one's taps together, and vectors whose lanes are the outputs.

use std::ops::Range;

use super::correlation::Correlation;
use crate::Store;
use crate::product::Output;
use crate::simd::{MAX_LANES, Simd, Vector};

/// Calls `each`, an `#[inline(always)]` closure, with the number of every tap and its weights from one input to at most a
/// vector of `outputs`. `weight` starts at their group.
#[inline(always)]
pub fn read_taps<S: Simd>(
    simd: S,
    correlation: &Correlation,
    weight: &[f32],
    (input, outputs): (usize, Range<usize>),
    mut each: impl FnMut(usize, S::Vector),
) {
    let Correlation { height, width, input_stride, output_stride, weight_taps, .. } = *correlation;
    for first in (0..weight_taps).step_by(S::LANES) {
        let (mut square, len) = ([simd.zero(); MAX_LANES], S::LANES.min(weight_taps - first));
        for (lane, vector) in square[..S::LANES].iter_mut().enumerate() {
            // Spare lanes repeat the last output.
            let output = (outputs.start + lane).min(outputs.end - 1);
            *vector = simd.load_partial(&weight[input * input_stride + output * output_stride + first..][..len]);
        }
        simd.transpose(&mut square);
        for (row, column) in (0..height.taps).flat_map(|row| (0..width.taps).map(move |column| (row, column))) {
            let tap = correlation.weight_tap(row, column).wrapping_sub(first);
            if tap < len {
                each(row * width.taps + column, square[tap]);
            }
        }
    }
}

/// Stores `sums`, which is `[taps, inputs, stride]` and has the outputs along its last axis, into `filters`, which has a row of
/// `[inputs, taps]` for each output.
#[inline(always)]
pub fn write_taps<S: Simd>(
    simd: S,
    sums: &[f32],
    [taps, inputs, stride]: [usize; 3],
    store: Store,
    mut filters: Output,
) {
    let (mut input, mut tap) = (0, 0);
    for first in (0..inputs * taps).step_by(S::LANES) {
        let (len, mut starts) = (S::LANES.min(inputs * taps - first), [0; MAX_LANES]);
        for start in &mut starts[..len] {
            *start = (tap * inputs + input) * stride;
            (input, tap) = if tap + 1 == taps { (input + 1, 0) } else { (input, tap + 1) };
        }
        for output in (0..filters.rows()).step_by(S::LANES) {
            let (mut square, count) = ([simd.zero(); MAX_LANES], S::LANES.min(filters.rows() - output));
            for lane in 0..S::LANES {
                square[lane] = simd.load_partial(&sums[starts[lane] + output..][..count]);
            }
            simd.transpose(&mut square);
            for (output, vector) in (output..).zip(&square[..count]) {
                let values = &mut filters.row(output)[first..][..len];
                if store == Store::Add { *vector + simd.load_partial(values) } else { *vector }.store_partial(values);
            }
        }
    }
}
