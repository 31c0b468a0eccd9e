//! The simplest operator.

use engine::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Setup};
use engine::{Result, operator};

/// `y = factor × x`
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Scale {
    /// What every element is multiplied by.
    pub factor: f32,
}

#[operator(Scale, name = "outside.scale")]
pub struct ScaleCall<S: Shape> {
    #[input]
    x: Tensor<S>,
    #[output]
    y: Tensor<S>,
}

impl Kernel for Scale {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.y.overwrite().iter_mut().zip(t.x.read()).for_each(|(y, x)| *y = self.factor * x);
        Ok(())
    }
}

impl BackwardKernel for Scale {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        t.x.grad_mut().into_iter().flatten().zip(t.y.grad()).for_each(|(dx, dy)| *dx += self.factor * dy);
        Ok(())
    }
}
