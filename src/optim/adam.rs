//! Adam and AdamW, which differ only in how they decay the weights.

use serde::{Deserialize, Serialize};
use slotgrad_kernels::optimizer;

use super::{Optimizer, Update, blend, check_settings, clipped, count_update, safe_rate, update_operator};
use crate::task::Sizes;
use crate::{Define, Result, Results, Slots};

macro_rules! adam {
    ($(#[$documentation:meta])* $optimizer:ident, $call:ident, $name:literal, decoupled: $decoupled:literal, weight_decay: $decay:literal) => {
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        #[must_use]
        pub struct $optimizer {
            rate: f32,
            beta1: f32,
            beta2: f32,
            eps: f32,
            weight_decay: f32,
        }

        impl $optimizer {
            #[doc = concat!("With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of ", stringify!($decay), ".")]
            pub fn new(rate: f32) -> Self {
                Self { rate, beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: $decay }
            }

            /// The shares that each step keeps of the running means of the gradient and of its square.
            pub fn betas(self, beta1: f32, beta2: f32) -> Self {
                Self { beta1, beta2, ..self }
            }

            /// What is added to the denominator.
            pub fn eps(self, eps: f32) -> Self {
                Self { eps, ..self }
            }

            /// How strongly the weights are pulled toward zero.
            pub fn weight_decay(self, weight_decay: f32) -> Self {
                Self { weight_decay, ..self }
            }

            fn check(&self, _: Sizes<Self>) -> Result<()> {
                let amounts = [("eps", self.eps), ("weight_decay", self.weight_decay)];
                check_settings(&amounts, &[("beta1", self.beta1), ("beta2", self.beta2)])
            }
        }

        impl Optimizer for $optimizer {
            fn rate(&self) -> f32 {
                self.rate
            }

            fn doubt(&self, rate: f32) -> Option<String> {
                // A decay that is apart from the gradient must be far larger to have the same effect.
                let decay = super::doubt_decay(self.weight_decay).filter(|_| !$decoupled || self.weight_decay >= 5.0);
                super::doubt_rate(rate, 2e-7..=0.5, 1e-3).or(decay)
            }

            fn update(&self, update: &Update<'_>) {
                // The running square bounds the quotient of the mean by its root only if the square is remembered for
                // longer than the mean.
                let gain = self.eps.recip();
                let decay_gain = if $decoupled || self.beta1.powi(2) < self.beta2 { 1.0 } else { gain };
                let count = update.count(safe_rate(gain, decay_gain, self.weight_decay));
                let call = self.call(update.graph()).weight(update.weight).count(count);
                let call = call.mean(update.state("mean")).square(update.state("square"));
                call.gradient(update.gradient).rate(update.rate).scale(update.scale).limit(update.limit).finish();
            }
        }

        impl Define for $optimizer {
            fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
                let (weight, number) = (t.weight.read(), count_update(t.count));
                let (gradient, decay) = (clipped(t.gradient, t.scale, t.limit), weight * self.weight_decay);
                let gradient = if $decoupled { gradient } else { gradient + decay };
                // A running mean starts at zero, so it is too small by this factor.
                let shortfall = |beta| (1.0 - number.filled(beta).pow(number)).broadcast_like(weight);
                let mean = blend(t.mean, self.beta1, gradient * (1.0 - self.beta1)) / shortfall(self.beta1);
                let square = blend(t.square, self.beta2, gradient.square() * (1.0 - self.beta2)) / shortfall(self.beta2);
                let direction = mean / (square.sqrt() + self.eps);
                let direction = if $decoupled { direction + decay } else { direction };
                t.weight.assign(weight - direction * t.rate.broadcast_like(weight));
            }
        }

        update_operator!($optimizer, $call, $name, { #[state] mean: Tensor<S>, #[state] square: Tensor<S>, }, |this, t, step, engine| {
            let $optimizer { beta1, beta2, eps, weight_decay, .. } = *this;
            let kernel = optimizer::Adam { beta1, beta2, eps, weight_decay, decoupled: $decoupled };
            kernel.update(engine, step, t.weight.write(), t.gradient.read(), t.mean.write(), t.square.write())
        });
    };
}

adam! {
    /// Adam (Kingma and Ba, 2015). Its weight decay is added to the gradient.
    Adam, AdamCall, "adam", decoupled: false, weight_decay: 0.0
}

adam! {
    /// Adam whose weight decay bypasses the running means (Loshchilov and Hutter, 2019).
    AdamW, AdamWCall, "adamw", decoupled: true, weight_decay: 0.01
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu {
    use super::*;
    use crate::optim::gpu::{Rule, Settings, gpu_update};

    fn settings(rule: Rule, keeps: [f32; 2], eps: f32, weight_decay: f32) -> Settings {
        Settings { rule, weight_decay, eps, momentum: 0.0, keeps, uses: [true, true, false] }
    }

    gpu_update!(Adam, |op| settings(Rule::Adam, [op.beta1, op.beta2], op.eps, op.weight_decay), [square, mean,]);
    gpu_update!(AdamW, |op| settings(Rule::AdamW, [op.beta1, op.beta2], op.eps, op.weight_decay), [square, mean,]);
}
