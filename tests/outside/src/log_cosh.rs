//! A loss.

use engine::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Reduced, Rules, Setup};
use engine::{Result, operator};

/// The mean of `log(cosh(prediction - target))`: a squared error near 0, and an absolute one far from it.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct LogCosh;

#[operator(LogCosh, name = "outside.log_cosh", rules)]
pub struct LogCoshCall<S: Shape> {
    #[input(saved)]
    prediction: Tensor<S>,
    #[input(saved, no_grad)]
    target: Tensor<S>,
    #[output]
    loss: Tensor<()>,
}

impl Rules for LogCosh {
    fn reduction(&self) -> Option<Reduced> {
        Some(Reduced::Mean)
    }
}

impl Kernel for LogCosh {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        let errors = t.prediction.read().iter().zip(t.target.read()).map(|(p, t)| f64::from(p - t).abs());
        let count = errors.len().max(1) as f64;
        let sum: f64 = errors.map(|error| error + (-2.0 * error).exp().ln_1p() - std::f64::consts::LN_2).sum();
        t.loss.overwrite()[0] = (sum / count) as f32;
        Ok(())
    }
}

impl BackwardKernel for LogCosh {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let slopes = t.prediction.read().iter().zip(t.target.read()).map(|(p, t)| (p - t).tanh());
        let scale = t.loss.grad()[0] / slopes.len() as f32;
        t.prediction.grad_mut().into_iter().flatten().zip(slopes).for_each(|(sum, slope)| *sum += scale * slope);
        Ok(())
    }
}
