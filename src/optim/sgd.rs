//! Stochastic gradient descent.

use serde::{Deserialize, Serialize};
use slotgrad_kernels::optimizer;

#[cfg(any(feature = "cuda", feature = "wgpu"))]
use super::gpu::{Rule, Settings, gpu_update};
use super::rows::RowUpdate;
use super::{
    Optimizer, Update, blend, check_settings, check_state, clipped, count_update, momentum_gain, safe_rate,
    update_operator,
};
use crate::error::ensure;
use crate::task::Sizes;
use crate::{Define, Result, Results, Slots};

/// Stochastic gradient descent, with optional momentum.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[must_use]
pub struct Sgd {
    rate: f32,
    momentum: f32,
    dampening: f32,
    nesterov: bool,
    weight_decay: f32,
}

impl Sgd {
    /// `weight -= rate × gradient`
    pub fn new(rate: f32) -> Self {
        Self { rate, momentum: 0.0, dampening: 0.0, nesterov: false, weight_decay: 0.0 }
    }

    /// Steps along a velocity, of which each step keeps this share.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }

    /// The share of the gradient that the velocity does not take up, after the first step.
    pub fn dampening(self, dampening: f32) -> Self {
        Self { dampening, ..self }
    }

    /// Whether to use Nesterov's momentum.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Adds this multiple of the weight to its gradient.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    fn check(&self, s: Sizes<Self>) -> Result<()> {
        check_state(s.velocity, "velocity", self.momentum != 0.0)?;
        self.check_settings()
    }

    fn check_settings(&self) -> Result<()> {
        let has_velocity = self.momentum > 0.0 && self.dampening == 0.0;
        ensure!(!self.nesterov || has_velocity, Setting, "`nesterov` needs a positive `momentum` and no `dampening`");
        check_settings(
            &[("momentum", self.momentum), ("dampening", self.dampening), ("weight_decay", self.weight_decay)],
            &[],
        )
    }
}

impl Optimizer for Sgd {
    fn rate(&self) -> f32 {
        self.rate
    }

    fn doubt(&self, rate: f32) -> Option<String> {
        let is_endless = self.momentum >= 1.0;
        let momentum = || format!("with the momentum {}, no gradient is ever forgotten: start near 0.9", self.momentum);
        is_endless
            .then(momentum)
            .or(super::doubt_rate(rate, 1e-6..=50.0, 0.1))
            .or(super::doubt_decay(self.weight_decay))
    }

    fn updates_rows(&self) -> bool {
        self.momentum == 0.0 && self.weight_decay == 0.0 && self.check_settings().is_ok()
    }

    fn update(&self, update: &Update<'_>) {
        let gain = 2.0 * momentum_gain(self.momentum) * self.dampening.max(1.0);
        let count = update.count(safe_rate(gain, gain, self.weight_decay));
        if update.rows.is_some() {
            return RowUpdate::Sgd.add(update, count, [None; 2]);
        }
        let call = self
            .call(update.graph())
            .weight(update.weight)
            .count(count)
            .maybe_velocity((self.momentum != 0.0).then(|| update.state("velocity")));
        call.gradient(update.gradient).rate(update.rate).scale(update.scale).limit(update.limit).finish();
    }
}

impl Define for Sgd {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (weight, number) = (t.weight.read(), count_update(t.count));
        let gradient = clipped(t.gradient, t.scale, t.limit) + weight * self.weight_decay;
        let mut direction = gradient;
        if let Some(velocity) = t.velocity.filter(|_| self.momentum != 0.0) {
            let uptake = number.equal(1.0).select(1.0, 1.0 - self.dampening);
            let velocity = blend(velocity, self.momentum, gradient * uptake.broadcast_like(gradient));
            direction = if self.nesterov { gradient + velocity * self.momentum } else { velocity };
        }
        t.weight.assign(weight - direction * t.rate.broadcast_like(weight));
    }
}

update_operator!(Sgd, SgdCall, "sgd", { #[state] velocity: Option<Tensor<S>>, }, |this, t, step, engine| {
    let Sgd { momentum, dampening, nesterov, weight_decay, .. } = *this;
    let velocity = t.velocity.write().unwrap_or_default();
    optimizer::Sgd { momentum, dampening, nesterov, weight_decay }.update(engine, step, t.weight.write(), t.gradient.read(), velocity)
});

#[cfg(any(feature = "cuda", feature = "wgpu"))]
gpu_update!(
    Sgd,
    |&Sgd { momentum, dampening, nesterov, weight_decay, .. }| {
        let (rule, uses) = (if nesterov { Rule::Nesterov } else { Rule::Sgd }, [false, false, momentum != 0.0]);
        Settings { rule, weight_decay, eps: 0.0, momentum, keeps: [dampening, 0.0], uses }
    },
    [,, velocity]
);
