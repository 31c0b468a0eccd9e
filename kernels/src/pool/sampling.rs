//! Which input pixels an output pixel reads, and with what weights.

use super::{Images, Interpolation, Window};
use crate::lengths::assert_lengths;

/// A pooling or a resizing. It treats the height and the width independently: weights along the two multiply.
#[derive(Clone, Copy)]
pub(crate) struct Sampling {
    pub input: Images,
    pub output: Images,
    pub rules: [Rule; 2],
}

impl Sampling {
    pub fn assert_lengths(&self, input: &[f32], output: &[f32]) {
        assert_lengths!(self.input.elements() => input);
        assert_lengths!(self.output.elements() => output);
    }

    /// The input rows that an output row reads.
    #[inline(always)]
    pub fn rows(&self, row: usize) -> Taps {
        self.rules[0].taps(row, self.input.height, self.output.height)
    }

    /// The input columns that an output column reads.
    #[inline(always)]
    pub fn columns(&self, column: usize) -> Taps {
        self.rules[1].taps(column, self.input.width, self.output.width)
    }

    /// An upper bound on the number of pixels in a window.
    pub fn window_len(&self) -> usize {
        self.rules[0].most_taps(self.input.height, self.output.height)
            * self.rules[1].most_taps(self.input.width, self.output.width)
    }

    /// The width of the little-endian integer that numbers the pixels of a window, row by row, padding left out.
    pub fn winner_bytes(&self) -> usize {
        (self.window_len().saturating_sub(1).max(1).ilog2() / 8 + 1) as usize
    }
}

/// How the outputs along one axis read the input.
#[derive(Clone, Copy)]
pub(crate) enum Rule {
    Sliding { window: Window, count_padding: bool },
    Adaptive,
    Resize(Interpolation),
}

/// The input positions that one output reads along one axis.
#[derive(Clone, Copy, Default)]
pub(crate) struct Taps {
    pub first: usize,
    pub count: usize,
    pub step: usize,
    /// The weight of the first tap, and of each later one.
    weights: [f32; 2],
}

impl Taps {
    #[inline(always)]
    pub fn position(&self, tap: usize) -> usize {
        self.first + tap * self.step
    }

    #[inline(always)]
    pub fn weight(&self, tap: usize) -> f32 {
        if tap == 0 { self.weights[0] } else { self.weights[1] }
    }

    #[inline(always)]
    pub fn with_count(self, count: usize) -> Self {
        Self { count, ..self }
    }

    fn even(first: usize, count: usize, step: usize, divisor: usize) -> Self {
        Self { first, count, step, weights: [1.0 / divisor as f32; 2] }
    }
}

impl Rule {
    fn most_taps(self, input: usize, output: usize) -> usize {
        match self {
            Self::Sliding { window, .. } => window.kernel.min(input),
            Self::Adaptive => input.min(input.div_ceil(output.max(1)) + 1),
            Self::Resize(_) => 2,
        }
    }

    fn taps(self, index: usize, input: usize, output: usize) -> Taps {
        match self {
            Self::Sliding { window: Window { kernel, stride, padding, dilation, .. }, count_padding } => {
                // Positions count from the start of the padding here.
                let start = index * stride;
                let before = |end: usize| end.saturating_sub(start).div_ceil(dilation).min(kernel);
                let (skipped, count) = (before(padding), before(padding + input) - before(padding));
                let divisor = if count_padding { before(input + 2 * padding) } else { count };
                Taps::even((start + skipped * dilation).saturating_sub(padding), count, dilation, divisor)
            }
            Self::Adaptive => {
                let first = index * input / output;
                let count = ((index + 1) * input).div_ceil(output) - first;
                Taps::even(first, count, 1, count)
            }
            Self::Resize(Interpolation::Nearest) => {
                // PyTorch rounds the scale to f32, which for a few sizes moves a boundary by one pixel.
                let position = index as f32 * (input as f32 / output as f32);
                Taps::even((position as usize).min(input - 1), 1, 1, 1)
            }
            Self::Resize(Interpolation::Bilinear { align_corners }) => {
                let position = if align_corners {
                    (index * (input - 1)) as f64 / (output - 1).max(1) as f64
                } else {
                    ((index as f64 + 0.5) * input as f64 / output as f64 - 0.5).clamp(0.0, (input - 1) as f64)
                };
                let (first, fraction) = (position as usize, position.fract() as f32);
                Taps { first, count: if fraction > 0.0 { 2 } else { 1 }, step: 1, weights: [1.0 - fraction, fraction] }
            }
        }
    }
}
