// The operator computes `y = exp(−x²)`. Its backward has two mistakes. Correct them until the checker is content.

use slotgrad::check::{self, Operand};
use slotgrad::operator;
use slotgrad::prelude::*;
use slotgrad::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Setup};

#[derive(serde::Serialize, serde::Deserialize)]
struct Bell;

#[operator(Bell, name = "exercise.bell")]
struct BellCall<S: Shape> {
    #[input(saved)]
    x: Tensor<S>,
    #[output(saved)]
    y: Tensor<S>,
}

impl Kernel for Bell {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        for (y, x) in t.y.write().iter_mut().zip(t.x.read()) {
            *y = (-x * x).exp();
        }
        Ok(())
    }
}

impl BackwardKernel for Bell {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let (x, y, dy) = (t.x.read(), t.y.read(), t.y.grad());
        if let Some(dx) = t.x.grad_mut() {
            for i in 0..x.len() {
                dx[i] = dy[i] * 2.0 * x[i] * y[i];
            }
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    check::operator(Bell, &[("x", Operand::normal([2, 3]))]).map(drop)
}
