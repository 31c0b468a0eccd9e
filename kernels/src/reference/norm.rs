//! The norms as formulas.
//!
//! With `n` the normalised input and `g = weight dy`, the input's gradient is `inverse (g - mean(g) - n mean(g n))`,
//! the means being over the values that share their statistics.

use super::special::clamp;
use crate::Target;
use crate::norm::{Backward, ChannelNorm, Forward, LayerNorm, Running, stashed};

/// The mean of `term` over `indices`, or 0 if there are none.
fn mean(indices: impl Iterator<Item = usize>, term: impl Fn(usize) -> f64) -> f64 {
    let (sum, count) = indices.fold((0.0, 0.0), |(sum, count), index| (sum + term(index), count + 1.0));
    sum / f64::max(count, 1.0)
}

fn normalised(x: f32, [mean, inverse, offset]: [f32; 3]) -> f64 {
    (f64::from(x) - f64::from(mean)) * f64::from(inverse) + f64::from(offset)
}

fn or(values: Option<&[f32]>, index: usize, default: f64) -> f64 {
    values.map_or(default, |values| values[index].into())
}

/// Each target gets the column sums of its term over `(rows, width)`.
fn column_sums(rows: usize, width: usize, target: Option<Target>, term: impl Fn(usize) -> f64) {
    let Some(mut target) = target else { return };
    for column in 0..width {
        target.put(column, (0..rows).map(|row| term(row * width + column)).sum());
    }
}

pub(crate) fn layer(norm: &LayerNorm, Forward { x, weight, bias, y, stash, .. }: Forward) {
    for (row, stash) in stash.as_chunks_mut().0.iter_mut().enumerate() {
        let indices = row * norm.width..(row + 1) * norm.width;
        let center = if norm.centered { mean(indices.clone(), |index| x[index].into()) } else { 0.0 };
        *stash = stashed(center, mean(indices.clone(), |index| (f64::from(x[index]) - center).powi(2)), norm.eps);
        for (column, index) in indices.enumerate() {
            y[index] = (normalised(x[index], *stash) * or(weight, column, 1.0) + or(bias, column, 0.0)) as f32;
        }
    }
}

pub(crate) fn layer_backward(norm: &LayerNorm, Backward { x, weight, stash, dy, dx, dweight, dbias, .. }: Backward) {
    let stash: &[[f32; 3]] = stash.as_chunks().0;
    let n = |index: usize| normalised(x[index], stash[index / norm.width]);
    let g = |index: usize| f64::from(dy[index]) * or(weight, index % norm.width, 1.0);
    column_sums(norm.rows, norm.width, dweight, |index| f64::from(dy[index]) * n(index));
    column_sums(norm.rows, norm.width, dbias, |index| dy[index].into());
    let Some(mut dx) = dx else { return };
    for (row, &[_, inverse, _]) in stash.iter().enumerate() {
        let indices = row * norm.width..(row + 1) * norm.width;
        let mean_g = if norm.centered { mean(indices.clone(), g) } else { 0.0 };
        let mean_gn = mean(indices.clone(), |index| g(index) * n(index));
        for index in indices {
            dx.put(index, f64::from(inverse) * (g(index) - mean_g - n(index) * mean_gn));
        }
    }
}

/// The indices of the values that share their statistics.
fn members(norm: &ChannelNorm, sample: usize, first_channel: usize) -> impl Iterator<Item = usize> + Clone {
    (sample * norm.rows..(sample + 1) * norm.rows)
        .flat_map(move |row| (0..norm.group).map(move |member| row * norm.channels + first_channel + member))
}

/// The normalised value of one element, and what the weight and bias make of it.
fn transformed(norm: &ChannelNorm, x: &[f32], weight: Option<&[f32]>, stash: &[f32], index: usize) -> (f64, f64) {
    let channel = index % norm.channels;
    let [mean, inverse, offset, bias] =
        norm.planes(stash, index / norm.channels / norm.rows).map(|plane| plane[channel]);
    let n = normalised(x[index], [mean, inverse, offset]);
    (n, n * or(weight, channel, 1.0) + f64::from(bias))
}

pub(crate) fn channel(norm: &ChannelNorm, buffers: Forward, running: Option<Running>, residual: Option<&[f32]>) {
    let Forward { x, weight, bias, y, stash, .. } = buffers;
    norm.fill_stash(stash, bias, running, |sample, first| {
        let center = mean(members(norm, sample, first), |index| x[index].into());
        (center, mean(members(norm, sample, first), |index| (f64::from(x[index]) - center).powi(2)))
    });
    for (index, y) in y.iter_mut().enumerate() {
        let value = transformed(norm, x, weight, stash, index).1 + or(residual, index, 0.0);
        *y = if norm.relu { clamp(value, 0.0, f64::INFINITY) } else { value } as f32;
    }
}

pub(crate) fn channel_backward(norm: &ChannelNorm, buffers: Backward, y: Option<&[f32]>, dresidual: Option<Target>) {
    let Backward { x, weight, stash, dy, dx, dweight, dbias, .. } = buffers;
    let n = |index| transformed(norm, x, weight, stash, index).0;
    let passed = |index| {
        let blocked = norm.relu && or(y, index, transformed(norm, x, weight, stash, index).1) <= 0.0;
        if blocked { 0.0 } else { f64::from(dy[index]) }
    };
    let g = |index| passed(index) * or(weight, index % norm.channels, 1.0);
    if let Some(mut dresidual) = dresidual {
        (0..x.len()).for_each(|index| dresidual.put(index, passed(index)));
    }
    column_sums(norm.samples * norm.rows, norm.channels, dweight, |index| passed(index) * n(index));
    column_sums(norm.samples * norm.rows, norm.channels, dbias, passed);
    let Some(mut dx) = dx else { return };
    for sample in 0..norm.samples {
        for first in (0..norm.channels).step_by(norm.group) {
            let (indices, inverse) = (members(norm, sample, first), f64::from(norm.planes(stash, sample)[1][first]));
            let (mean_g, mean_gn) = (mean(indices.clone(), g), mean(indices.clone(), |index| g(index) * n(index)));
            for index in indices {
                // Running statistics do not depend on the input.
                let through_statistics = if norm.training { mean_g + n(index) * mean_gn } else { 0.0 };
                dx.put(index, inverse * (g(index) - through_statistics));
            }
        }
    }
}
