//! The first values of weights and states.

use serde::{Deserialize, Serialize};
use slotgrad_kernels::Engine;
use slotgrad_kernels::random::Stream;

use crate::Result;
use crate::error::ensure;

/// How a weight is filled before training.
///
/// Random values depend on the session's seed, the weight's name and the position in it, and on nothing else. Fans
/// are PyTorch's: for a weight `[out, in, k..]`, the fan-in is `in × k..` and the fan-out `out × k..`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Init(Rule);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Rule {
    Constant(f32),
    Uniform { low: f32, high: f32 },
    Normal { mean: f32, deviation: f32 },
    TruncatedNormal { mean: f32, deviation: f32, low: f32, high: f32 },
    GlorotUniform,
    GlorotNormal,
    KaimingUniform,
    KaimingNormal,
}

impl Init {
    /// All zeros.
    pub const fn zeros() -> Self {
        Self::constant(0.0)
    }

    /// Every element is `value`.
    pub const fn constant(value: f32) -> Self {
        Self(Rule::Constant(value))
    }

    /// Uniform between `low` and `high`.
    pub const fn uniform(low: f32, high: f32) -> Self {
        Self(Rule::Uniform { low, high })
    }

    /// Normal, with this mean and standard deviation.
    pub const fn normal(mean: f32, deviation: f32) -> Self {
        Self(Rule::Normal { mean, deviation })
    }

    /// Normal, but only between the values `low` and `high`.
    pub const fn truncated_normal(mean: f32, deviation: f32, low: f32, high: f32) -> Self {
        Self(Rule::TruncatedNormal { mean, deviation, low, high })
    }

    /// Uniform, with variance `2 / (fan_in + fan_out)`.
    pub const fn glorot_uniform() -> Self {
        Self(Rule::GlorotUniform)
    }

    /// Normal, with variance `2 / (fan_in + fan_out)`.
    pub const fn glorot_normal() -> Self {
        Self(Rule::GlorotNormal)
    }

    /// Uniform, with variance `2 / fan_in`, which suits a layer before a ReLU.
    pub const fn kaiming_uniform() -> Self {
        Self(Rule::KaimingUniform)
    }

    /// Normal, with variance `2 / fan_in`, which suits a layer before a ReLU.
    pub const fn kaiming_normal() -> Self {
        Self(Rule::KaimingNormal)
    }

    /// PyTorch's default for the weight and the bias of a layer: uniform within `1 / sqrt(fan_in)`.
    pub(crate) fn layer_default(fan_in: usize) -> Self {
        let bound = if fan_in == 0 { 0.0 } else { (fan_in as f32).sqrt().recip() };
        Self::uniform(-bound, bound)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let normal = |mean: f32, deviation: f32| mean.is_finite() && deviation.is_finite() && deviation >= 0.0;
        let valid = match self.0 {
            Rule::Uniform { low, high } => low <= high && (high - low).is_finite(),
            Rule::Normal { mean, deviation } => normal(mean, deviation),
            Rule::TruncatedNormal { mean, deviation, low, high } => {
                normal(mean, deviation) && deviation > 0.0 && low < high
            }
            _ => true,
        };
        ensure!(
            valid,
            Setting,
            "{:?} is no distribution: it needs finite values, low below high, and a positive deviation",
            self.0
        );
        Ok(())
    }

    /// Fails for NaN. An infinity may stand in a mask, or start a running maximum.
    pub(crate) fn check_values(&self) -> Result<()> {
        let is_nan = matches!(self.0, Rule::Constant(value) if value.is_nan());
        ensure!(!is_nan, Setting, "it cannot start as NaN: give a number");
        Ok(())
    }

    pub(crate) fn is_random(&self) -> bool {
        !matches!(self.0, Rule::Constant(_))
    }

    pub(crate) fn is_infinite(&self) -> bool {
        matches!(self.0, Rule::Constant(value) if value.is_infinite())
    }

    /// The distribution for a tensor of these sizes. The Glorot and Kaiming rules, which depend on the sizes, become a
    /// plain uniform or normal distribution.
    pub(crate) fn resolved(&self, sizes: &[usize]) -> Rule {
        let window: usize = sizes.iter().skip(2).product();
        let outputs = sizes.first().copied().unwrap_or(1);
        let (fan_in, fan_out) = (sizes.get(1).copied().unwrap_or(outputs) * window, outputs * window);
        let deviation = |fan: usize| (2.0 / fan.max(1) as f32).sqrt();
        let uniform = |fan: usize| Self::uniform(-(3f32.sqrt()) * deviation(fan), 3f32.sqrt() * deviation(fan));
        match self.0 {
            Rule::GlorotUniform => uniform(fan_in + fan_out).0,
            Rule::KaimingUniform => uniform(fan_in).0,
            Rule::GlorotNormal => Self::normal(0.0, deviation(fan_in + fan_out)).0,
            Rule::KaimingNormal => Self::normal(0.0, deviation(fan_in)).0,
            rule => rule,
        }
    }

    /// About the root of the mean square of the values in a tensor of these sizes.
    pub(crate) fn typical(&self, sizes: &[usize]) -> f32 {
        match self.resolved(sizes) {
            Rule::Constant(value) => value.abs(),
            Rule::Uniform { low, high } => ((low * low + low * high + high * high) / 3.0).sqrt(),
            Rule::Normal { mean, deviation } => mean.hypot(deviation),
            Rule::TruncatedNormal { mean, deviation, low, high } => {
                mean.hypot(deviation).min(low.abs().max(high.abs()))
            }
            _ => unreachable!("the rule has been resolved"),
        }
    }

    /// Fills a tensor of these sizes.
    pub(crate) fn fill(&self, engine: &Engine, stream: Stream, sizes: &[usize], values: &mut [f32]) {
        match self.resolved(sizes) {
            Rule::Constant(value) => values.fill(value),
            Rule::Uniform { low, high } => stream.fill_uniform(engine, low, high, values),
            Rule::Normal { mean, deviation } => stream.fill_normal(engine, mean, deviation, values),
            Rule::TruncatedNormal { mean, deviation, low, high } => {
                stream.fill_truncated_normal(engine, mean, deviation, low, high, values)
            }
            _ => unreachable!("the rule has been resolved"),
        }
    }
}
