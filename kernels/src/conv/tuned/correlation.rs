//! The one form that the forward pass and the input gradient share: a filter slides over a source image.
//!
//! In the input gradient of a convolution with stride `s`, inputs that are `s` apart are reached by the same taps. So
//! it is `s` phases along each axis, each a correlation of `dy` with those taps, reversed, that fills every `s`-th
//! pixel of `dx`. No product with an inserted zero is ever computed.

use crate::conv::{Conv, ConvAxis};

/// One spatial axis. Result `i` sums over `tap` the source at `start + i · stride + tap · dilation`.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub source_len: usize,
    pub start: isize,
    pub stride: usize,
    pub dilation: usize,
    /// How many results there are. Result `i` is stored at `first_target + i · target_step`.
    pub count: usize,
    pub target_len: usize,
    pub first_target: usize,
    pub target_step: usize,
    /// How many taps there are. Tap `t` is tap `first_tap + t · tap_step` of the weight.
    pub taps: usize,
    first_tap: usize,
    tap_step: isize,
}

impl Sweep {
    fn forward(axis: ConvAxis) -> Self {
        Self {
            source_len: axis.input,
            start: -(axis.padding as isize),
            stride: if axis.output > 1 { axis.stride } else { 1 },
            dilation: if axis.kernel > 1 { axis.dilation } else { 1 },
            count: axis.output,
            target_len: axis.output,
            first_target: 0,
            target_step: 1,
            taps: axis.kernel,
            first_tap: 0,
            tap_step: 1,
        }
    }

    fn phases(axis: ConvAxis) -> impl Iterator<Item = Self> {
        (0..axis.stride.min(axis.input)).map(move |phase| {
            // The output, times the stride, that reads this phase's first input through a tap.
            let reader = |tap: usize| (phase + axis.padding) as i128 - (tap * axis.dilation) as i128;
            let taps = || (0..axis.kernel).rev().filter(|&tap| reader(tap) % axis.stride as i128 == 0);
            let first_tap = taps().next().unwrap_or(0);
            let period = taps().nth(1).map_or(0, |second| first_tap - second);
            let count = (axis.input - phase).div_ceil(axis.stride);
            Self {
                source_len: axis.output,
                start: (reader(first_tap) / axis.stride as i128) as isize,
                stride: 1,
                dilation: (period * axis.dilation / axis.stride).max(1),
                count,
                target_len: axis.input,
                first_target: phase,
                target_step: if count > 1 { axis.stride } else { 1 },
                taps: taps().count(),
                first_tap,
                tap_step: -(period as isize),
            }
        })
    }

    #[inline(always)]
    fn weight_tap(&self, tap: usize) -> usize {
        self.first_tap.wrapping_add_signed(tap as isize * self.tap_step)
    }
}

#[derive(Clone, Copy)]
pub struct Correlation {
    pub batch: usize,
    pub height: Sweep,
    pub width: Sweep,
    pub source_channels: usize,
    pub target_channels: usize,
    pub groups: usize,
    /// The source channels of a group.
    pub inputs: usize,
    /// The target channels of a group.
    pub outputs: usize,
    /// The strides of the weight.
    pub output_stride: usize,
    pub input_stride: usize,
    pub group_stride: usize,
    tap_row_stride: usize,
    /// The taps of the weight, of which a phase has only some.
    pub weight_taps: usize,
}

impl Correlation {
    pub fn forward(conv: &Conv) -> Self {
        let Conv { batch, height, width, in_channels, out_channels, groups } = *conv;
        let (inputs, taps) = (in_channels / groups, height.kernel * width.kernel);
        Self {
            batch,
            height: Sweep::forward(height),
            width: Sweep::forward(width),
            source_channels: in_channels,
            target_channels: out_channels,
            groups,
            inputs,
            outputs: out_channels / groups,
            output_stride: inputs * taps,
            input_stride: taps,
            group_stride: out_channels / groups * inputs * taps,
            tap_row_stride: width.kernel,
            weight_taps: taps,
        }
    }

    /// The phases, which together fill every pixel once.
    pub fn input_gradient(conv: &Conv) -> impl Iterator<Item = Self> {
        let forward = Self::forward(conv);
        let backward = Self {
            source_channels: forward.target_channels,
            target_channels: forward.source_channels,
            inputs: forward.outputs,
            outputs: forward.inputs,
            output_stride: forward.input_stride,
            input_stride: forward.output_stride,
            ..forward
        };
        let phases = move |height| Sweep::phases(conv.width).map(move |width| Self { height, width, ..backward });
        Sweep::phases(conv.height).flat_map(phases)
    }

    /// Whether there are no results.
    pub fn is_empty(&self) -> bool {
        self.pixels() == 0 || self.target_channels == 0
    }

    pub fn pixels(&self) -> usize {
        self.batch * self.height.count * self.width.count
    }

    /// The length of each sum.
    pub fn depth(&self) -> usize {
        self.height.taps * self.width.taps * self.inputs
    }

    /// Which of the weight's taps this one is.
    #[inline(always)]
    pub fn weight_tap(&self, tap_row: usize, tap_column: usize) -> usize {
        self.height.weight_tap(tap_row) * self.tap_row_stride + self.width.weight_tap(tap_column)
    }

    /// Where the target keeps the first channel of this result.
    #[inline]
    pub fn target_offset(&self, image: usize, row: usize, column: usize) -> usize {
        let row = image * self.height.target_len + self.height.first_target + row * self.height.target_step;
        (row * self.width.target_len + self.width.first_target + column * self.width.target_step) * self.target_channels
    }
}
