//! Adagrad.

use serde::{Deserialize, Serialize};
use slotgrad_kernels::optimizer;

#[cfg(any(feature = "cuda", feature = "wgpu"))]
use super::gpu::{Rule, Settings, gpu_update};
use super::rows::RowUpdate;
use super::{Optimizer, Update, blend, check_settings, clipped, count_update, safe_rate, update_operator};
use crate::task::Sizes;
use crate::{Define, Result, Results, Slots};

/// Divides the gradient by the root of the sum of the squares of all gradients so far.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[must_use]
pub struct Adagrad {
    rate: f32,
    rate_decay: f32,
    eps: f32,
    weight_decay: f32,
}

impl Adagrad {
    /// With an `eps` of 1e-10.
    pub fn new(rate: f32) -> Self {
        Self { rate, rate_decay: 0.0, eps: 1e-10, weight_decay: 0.0 }
    }

    /// Divides the rate by `1 + steps × rate_decay`.
    pub fn rate_decay(self, rate_decay: f32) -> Self {
        Self { rate_decay, ..self }
    }

    /// What is added to the denominator.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Adds this multiple of the weight to its gradient.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    fn check(&self, _: Sizes<Self>) -> Result<()> {
        self.check_settings()
    }

    fn check_settings(&self) -> Result<()> {
        check_settings(&[("rate_decay", self.rate_decay), ("eps", self.eps), ("weight_decay", self.weight_decay)], &[])
    }
}

impl Optimizer for Adagrad {
    fn rate(&self) -> f32 {
        self.rate
    }

    fn doubt(&self, rate: f32) -> Option<String> {
        super::doubt_rate(rate, 1e-6..=10.0, 0.01).or(super::doubt_decay(self.weight_decay))
    }

    fn updates_rows(&self) -> bool {
        self.weight_decay == 0.0 && self.check_settings().is_ok()
    }

    fn update(&self, update: &Update<'_>) {
        let count = update.count(safe_rate(self.eps.recip(), 1.0, self.weight_decay));
        if update.rows.is_some() {
            let Self { rate_decay, eps, .. } = *self;
            return RowUpdate::Adagrad { rate_decay, eps }.add(update, count, [Some(update.state("sum")), None]);
        }
        let call = self.call(update.graph()).weight(update.weight).count(count).sum(update.state("sum"));
        call.gradient(update.gradient).rate(update.rate).scale(update.scale).limit(update.limit).finish();
    }
}

impl Define for Adagrad {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (weight, number) = (t.weight.read(), count_update(t.count));
        let gradient = clipped(t.gradient, t.scale, t.limit) + weight * self.weight_decay;
        let sum = blend(t.sum, 1.0, gradient.square());
        let rate = t.rate / ((number - 1.0) * self.rate_decay + 1.0);
        t.weight.assign(weight - gradient / (sum.sqrt() + self.eps) * rate.broadcast_like(weight));
    }
}

update_operator!(Adagrad, AdagradCall, "adagrad", { #[state] sum: Tensor<S>, }, |this, t, step, engine| {
    let Adagrad { rate_decay, eps, weight_decay, .. } = *this;
    optimizer::Adagrad { rate_decay, eps, weight_decay }.update(engine, step, t.weight.write(), t.gradient.read(), t.sum.write())
});

#[cfg(any(feature = "cuda", feature = "wgpu"))]
gpu_update!(
    Adagrad,
    |&Adagrad { rate_decay, eps, weight_decay, .. }| {
        Settings { rule: Rule::Adagrad, weight_decay, eps, momentum: 0.0, keeps: [rate_decay, 0.0], uses: [true, false, false] }
    },
    [sum,,]
);
