//! An optimizer whose update is one operator.

use engine::optim::{Optimizer, Update};
use engine::task::{Cpu, Forward, Kernel, Setup};
use engine::{Result, operator};

/// Lion (Chen et al., 2023): each element moves by the rate, against the sign of its smoothed gradient.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Lion {
    /// The learning rate.
    pub rate: f32,
}

#[operator(Lion, name = "outside.lion", no_grad)]
pub struct LionCall<S: Shape> {
    #[state]
    weight: Tensor<S>,
    #[state]
    momentum: Tensor<S>,
    #[input]
    gradient: Tensor<S>,
    #[input]
    rate: Tensor<()>,
}

impl Kernel for Lion {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        let rate = t.rate.read()[0];
        for ((weight, momentum), gradient) in t.weight.write().iter_mut().zip(t.momentum.write()).zip(t.gradient.read())
        {
            let direction = 0.9 * *momentum + 0.1 * gradient;
            *weight -= if direction == 0.0 { 0.0 } else { rate.copysign(direction) };
            *momentum = 0.99 * *momentum + 0.01 * gradient;
        }
        Ok(())
    }
}

impl Optimizer for Lion {
    fn rate(&self) -> f32 {
        self.rate
    }

    fn update(&self, update: &Update<'_>) {
        let call = self.call(update.graph()).weight(update.weight()).momentum(update.state("momentum"));
        call.gradient(update.gradient()).rate(update.rate()).finish();
    }
}
