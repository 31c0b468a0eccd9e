//! Layer, RMS, batch and group norm: `y = weight (x - mean) / sqrt(variance + eps) + bias`.
//!
//! A stash holds each mean rounded to f32, the inverse deviation, and an offset that makes up for the rounding:
//! the normalised value is `(x - mean) inverse + offset`. So data far from zero loses nothing.

mod channel;
mod layer;

use crate::lengths::assert_lengths;
use crate::{Engine, Target};

/// The buffers of a norm's forward pass.
#[derive(Debug)]
pub struct Forward<'a> {
    /// The input.
    pub x: &'a [f32],
    /// A factor for each position of the last axis, or 1.
    pub weight: Option<&'a [f32]>,
    /// An addend for each position of the last axis, or 0.
    pub bias: Option<&'a [f32]>,
    /// The output.
    pub y: &'a mut [f32],
    /// The statistics, for the backward pass: `stash_len()` long.
    pub stash: &'a mut [f32],
    /// Working memory: at least `forward_scratch()` long.
    pub scratch: &'a mut [f32],
}

/// The buffers of a norm's backward pass.
#[derive(Debug)]
pub struct Backward<'a> {
    /// The input of the forward pass.
    pub x: &'a [f32],
    /// The weight of the forward pass.
    pub weight: Option<&'a [f32]>,
    /// What the forward pass stashed.
    pub stash: &'a [f32],
    /// The output's gradient.
    pub dy: &'a [f32],
    /// The input's gradient.
    pub dx: Option<Target<'a>>,
    /// The weight's gradient.
    pub dweight: Option<Target<'a>>,
    /// The bias's gradient.
    pub dbias: Option<Target<'a>>,
    /// Working memory: at least `backward_scratch()` long.
    pub scratch: &'a mut [f32],
}

impl Forward<'_> {
    fn assert_lengths(&self, rows: usize, width: usize, stash: usize, scratch: usize) {
        assert_lengths!(rows * width => self.x, self.y);
        assert_lengths!(width => self.weight, self.bias);
        assert_lengths!(stash => self.stash);
        assert!(self.scratch.len() >= scratch, "the scratch is too short");
    }
}

impl Backward<'_> {
    fn assert_lengths(&self, rows: usize, width: usize, stash: usize, scratch: usize) {
        assert_lengths!(rows * width => self.x, self.dy, self.dx);
        assert_lengths!(width => self.weight, self.dweight, self.dbias);
        assert_lengths!(stash => self.stash);
        assert!(self.scratch.len() >= scratch, "the scratch is too short");
    }
}

/// The mean, the inverse deviation and the offset, as a stash holds them.
#[inline]
pub(crate) fn stashed(mean: f64, variance: f64, eps: f32) -> [f32; 3] {
    let (rounded, inverse) = (mean as f32, 1.0 / (variance + f64::from(eps)).sqrt());
    [rounded, inverse as f32, ((f64::from(rounded) - mean) * inverse) as f32]
}

/// Normalises each row of a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNorm {
    /// The number of rows.
    pub rows: usize,
    /// The length of a row, and of the weight and bias.
    pub width: usize,
    /// Added to the variance.
    pub eps: f32,
    /// Layer norm subtracts the mean. Without that, this is RMS norm.
    pub centered: bool,
}

impl LayerNorm {
    /// The length of the stash.
    pub fn stash_len(&self) -> usize {
        3 * self.rows
    }

    /// The scratch that the forward pass needs.
    pub fn forward_scratch(&self, _engine: &Engine) -> usize {
        0
    }

    /// The scratch that the backward pass needs.
    pub fn backward_scratch(&self, engine: &Engine) -> usize {
        layer::backward_scratch(engine, self)
    }

    /// Normalises `x` into `y`.
    pub fn forward(&self, engine: &Engine, buffers: Forward) {
        buffers.assert_lengths(self.rows, self.width, self.stash_len(), self.forward_scratch(engine));
        layer::forward(engine, self, buffers)
    }

    /// The gradients that `buffers` asks for.
    pub fn backward(&self, engine: &Engine, buffers: Backward) {
        buffers.assert_lengths(self.rows, self.width, self.stash_len(), self.backward_scratch(engine));
        layer::backward(engine, self, buffers)
    }
}

/// Normalises each column of `(rows, channels)`, then perhaps adds a residual, then perhaps applies ReLU or SiLU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchNorm {
    /// The number of values of each channel.
    pub rows: usize,
    /// The number of channels.
    pub channels: usize,
    /// Added to the variance.
    pub eps: f32,
    /// The share of the running statistics that a batch's replace.
    pub momentum: f32,
    /// Whether to normalise by the batch's statistics and update the running ones, or by the running ones.
    pub training: bool,
    /// Whether a residual is added.
    pub residual: bool,
    /// Whether ReLU comes last.
    pub relu: bool,
    /// Whether SiLU does, without a residual.
    pub silu: bool,
}

/// The running statistics of a batch norm, one of each for each channel.
#[derive(Debug)]
pub struct Running<'a> {
    /// The running mean.
    pub mean: &'a mut [f32],
    /// The running variance, unbiased.
    pub variance: &'a mut [f32],
}

impl BatchNorm {
    /// The length of the stash.
    pub fn stash_len(&self) -> usize {
        self.general().stash_len()
    }

    /// The scratch that the forward pass needs.
    pub fn forward_scratch(&self, engine: &Engine) -> usize {
        self.general().scratch(engine)
    }

    /// The scratch that the backward pass needs.
    pub fn backward_scratch(&self, engine: &Engine) -> usize {
        self.general().scratch(engine)
    }

    /// Whether the backward pass needs the output. Without a residual it recomputes what ReLU let through.
    pub fn reads_output(&self) -> bool {
        self.relu && self.residual
    }

    /// Normalises `x` into `y`. Evaluation needs `running`. Training updates it if there are at least two rows.
    pub fn forward(&self, engine: &Engine, buffers: Forward, running: Option<Running>, residual: Option<&[f32]>) {
        assert_eq!(residual.is_some(), self.residual, "whether there is a residual");
        assert_lengths!(self.rows * self.channels => residual);
        match &running {
            Some(running) => assert_lengths!(self.channels => running.mean, running.variance),
            None => assert!(self.training, "evaluation needs the running statistics"),
        }
        self.general().forward(engine, buffers, running, residual)
    }

    /// The gradients that `buffers` asks for, and the residual's. `y` is ignored unless
    /// [`reads_output`](Self::reads_output).
    pub fn backward(&self, engine: &Engine, buffers: Backward, y: Option<&[f32]>, dresidual: Option<Target>) {
        let y = self.reads_output().then(|| y.expect("a residual and ReLU need the output"));
        assert_lengths!(self.rows * self.channels => y, dresidual);
        self.general().backward(engine, buffers, y, dresidual)
    }

    fn general(&self) -> ChannelNorm {
        let &Self { rows, channels, eps, momentum, training, relu, silu, .. } = self;
        ChannelNorm { samples: 1, rows, channels, group: 1, eps, momentum, training, relu, silu }
    }
}

/// Normalises each group of neighbouring channels of each sample of `(samples, positions, channels)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupNorm {
    /// The number of samples.
    pub samples: usize,
    /// The number of values of each channel in a sample.
    pub positions: usize,
    /// The number of channels.
    pub channels: usize,
    /// The number of groups, which divides the number of channels.
    pub groups: usize,
    /// Added to the variance.
    pub eps: f32,
}

impl GroupNorm {
    /// The length of the stash.
    pub fn stash_len(&self) -> usize {
        self.general().stash_len()
    }

    /// The scratch that the forward pass needs.
    pub fn forward_scratch(&self, engine: &Engine) -> usize {
        self.general().scratch(engine)
    }

    /// The scratch that the backward pass needs.
    pub fn backward_scratch(&self, engine: &Engine) -> usize {
        self.general().scratch(engine)
    }

    /// Normalises `x` into `y`.
    pub fn forward(&self, engine: &Engine, buffers: Forward) {
        self.general().forward(engine, buffers, None, None)
    }

    /// The gradients that `buffers` asks for.
    pub fn backward(&self, engine: &Engine, buffers: Backward) {
        self.general().backward(engine, buffers, None, None)
    }

    fn general(&self) -> ChannelNorm {
        let &Self { samples, positions: rows, channels, groups, eps } = self;
        assert!(groups > 0 && channels.is_multiple_of(groups), "the groups must divide the channels");
        let group = (channels / groups).max(1);
        ChannelNorm { samples, rows, channels, group, eps, momentum: 0.0, training: true, relu: false, silu: false }
    }
}

/// What batch and group norm are cases of: statistics over the rows of one sample and `group` channels.
///
/// For each sample the stash has four planes of `channels` values: mean, inverse deviation, offset and bias.
pub(crate) struct ChannelNorm {
    pub samples: usize,
    pub rows: usize,
    pub channels: usize,
    pub group: usize,
    pub eps: f32,
    pub momentum: f32,
    pub training: bool,
    pub relu: bool,
    pub silu: bool,
}

impl ChannelNorm {
    fn stash_len(&self) -> usize {
        4 * self.samples * self.channels
    }

    fn scratch(&self, engine: &Engine) -> usize {
        channel::scratch(engine, self)
    }

    fn forward(&self, engine: &Engine, buffers: Forward, running: Option<Running>, residual: Option<&[f32]>) {
        buffers.assert_lengths(self.samples * self.rows, self.channels, self.stash_len(), self.scratch(engine));
        if buffers.x.is_empty() {
            buffers.stash.fill(0.0)
        } else {
            channel::forward(engine, self, buffers, running, residual)
        }
    }

    fn backward(&self, engine: &Engine, buffers: Backward, y: Option<&[f32]>, dresidual: Option<Target>) {
        buffers.assert_lengths(self.samples * self.rows, self.channels, self.stash_len(), self.scratch(engine));
        if buffers.x.is_empty() {
            [buffers.dweight, buffers.dbias].into_iter().flatten().for_each(|target| _ = target.into_sum())
        } else {
            channel::backward(engine, self, buffers, y, dresidual)
        }
    }

    /// Fills the stash, and updates the running statistics in training.
    ///
    /// `measure(sample, first_channel)` gives the mean and biased variance of a group. Only training calls it.
    pub fn fill_stash(
        &self,
        stash: &mut [f32],
        bias: Option<&[f32]>,
        mut running: Option<Running>,
        measure: impl Fn(usize, usize) -> (f64, f64),
    ) {
        for sample in 0..self.samples {
            for first in (0..self.channels).step_by(self.group) {
                let (mean, variance) = match &running {
                    Some(running) if !self.training => (running.mean[first].into(), running.variance[first].into()),
                    _ => measure(sample, first),
                };
                if let Some(running) = running.as_mut().filter(|_| self.training && self.rows > 1) {
                    let unbiased = variance * self.rows as f64 / (self.rows - 1) as f64;
                    for (state, value) in [(&mut running.mean[first], mean), (&mut running.variance[first], unbiased)] {
                        *state = (f64::from(*state) + f64::from(self.momentum) * (value - f64::from(*state))) as f32;
                    }
                }
                let [mean, inverse, offset] = stashed(mean, variance, self.eps);
                for channel in first..first + self.group {
                    let planes = [mean, inverse, offset, bias.map_or(0.0, |bias| bias[channel])];
                    for (plane, value) in planes.into_iter().enumerate() {
                        stash[(4 * sample + plane) * self.channels + channel] = value;
                    }
                }
            }
        }
    }

    /// The four planes of one sample's stash.
    #[inline(always)]
    pub fn planes<'a>(&self, stash: &'a [f32], sample: usize) -> [&'a [f32]; 4] {
        [0, 1, 2, 3].map(|plane| &stash[(4 * sample + plane) * self.channels..][..self.channels])
    }
}
