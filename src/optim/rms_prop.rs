//! RMSprop.

use serde::{Deserialize, Serialize};
use slotgrad_kernels::optimizer::{self, RmsPropState};

#[cfg(any(feature = "cuda", feature = "wgpu"))]
use super::gpu::{Rule, Settings, gpu_update};
use super::{
    Optimizer, Update, blend, check_settings, check_state, clipped, count_update, momentum_gain, safe_rate,
    update_operator,
};
use crate::task::Sizes;
use crate::{Define, Result, Results, Slots};

/// Divides the gradient by the root of the running mean of its square.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[must_use]
pub struct RmsProp {
    rate: f32,
    alpha: f32,
    eps: f32,
    momentum: f32,
    centered: bool,
    weight_decay: f32,
}

impl RmsProp {
    /// With an `alpha` of 0.99 and an `eps` of 1e-8.
    pub fn new(rate: f32) -> Self {
        Self { rate, alpha: 0.99, eps: 1e-8, momentum: 0.0, centered: false, weight_decay: 0.0 }
    }

    /// The share of the running means that each step keeps.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// What is added to the denominator.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Steps along a velocity, of which each step keeps this share.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }

    /// Whether to divide by the gradient's deviation rather than by its root mean square.
    pub fn centered(self, centered: bool) -> Self {
        Self { centered, ..self }
    }

    /// Adds this multiple of the weight to its gradient.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    fn check(&self, s: Sizes<Self>) -> Result<()> {
        check_state(s.mean, "mean", self.centered)?;
        check_state(s.velocity, "velocity", self.momentum != 0.0)?;
        check_settings(
            &[("eps", self.eps), ("momentum", self.momentum), ("weight_decay", self.weight_decay)],
            &[("alpha", self.alpha)],
        )
    }
}

impl Optimizer for RmsProp {
    fn rate(&self) -> f32 {
        self.rate
    }

    fn doubt(&self, rate: f32) -> Option<String> {
        super::doubt_rate(rate, 2e-7..=0.5, 1e-3).or(super::doubt_decay(self.weight_decay))
    }

    fn update(&self, update: &Update<'_>) {
        // A centred variance can be 0 however large the gradient is.
        let gain = momentum_gain(self.momentum) / self.eps;
        let decay_gain = if self.centered { gain } else { momentum_gain(self.momentum) };
        let count = update.count(safe_rate(gain, decay_gain, self.weight_decay));
        let call = self.call(update.graph()).weight(update.weight).count(count).square(update.state("square"));
        let call = call.maybe_mean(self.centered.then(|| update.state("mean")));
        let call = call.maybe_velocity((self.momentum != 0.0).then(|| update.state("velocity")));
        call.gradient(update.gradient).rate(update.rate).scale(update.scale).limit(update.limit).finish();
    }
}

impl Define for RmsProp {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        _ = count_update(t.count);
        let weight = t.weight.read();
        let gradient = clipped(t.gradient, t.scale, t.limit) + weight * self.weight_decay;
        let mut variance = blend(t.square, self.alpha, gradient.square() * (1.0 - self.alpha));
        if let Some(mean) = t.mean.filter(|_| self.centered) {
            // Rounding can push the variance of a steady gradient below zero.
            variance = (variance - blend(mean, self.alpha, gradient * (1.0 - self.alpha)).square()).relu();
        }
        let mut direction = gradient / (variance.sqrt() + self.eps);
        if let Some(velocity) = t.velocity.filter(|_| self.momentum != 0.0) {
            direction = blend(velocity, self.momentum, direction);
        }
        t.weight.assign(weight - direction * t.rate.broadcast_like(weight));
    }
}

update_operator!(
    RmsProp,
    RmsPropCall,
    "rmsprop",
    { #[state] square: Tensor<S>, #[state] mean: Option<Tensor<S>>, #[state] velocity: Option<Tensor<S>>, },
    |this, t, step, engine| {
        let RmsProp { alpha, eps, momentum, centered, weight_decay, .. } = *this;
        let mean = t.mean.write().unwrap_or_default();
        let velocity = t.velocity.write().unwrap_or_default();
        let kernel = optimizer::RmsProp { alpha, eps, momentum, centered, weight_decay };
        kernel.update(engine, step, t.weight.write(), t.gradient.read(), RmsPropState { square: t.square.write(), mean, velocity })
    }
);

#[cfg(any(feature = "cuda", feature = "wgpu"))]
gpu_update!(
    RmsProp,
    |&RmsProp { alpha, eps, momentum, centered, weight_decay, .. }| {
        Settings {
            rule: Rule::RmsProp,
            weight_decay,
            eps,
            momentum,
            keeps: [alpha; 2],
            uses: [true, centered, momentum != 0.0],
        }
    },
    [square, mean, velocity]
);
