// Make it compile, by a change to the signature alone. The operator computes `y = x³`.

use slotgrad::check::{self, Operand};
use slotgrad::operator;
use slotgrad::prelude::*;
use slotgrad::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Setup};

#[derive(serde::Serialize, serde::Deserialize)]
struct Cube;

#[operator(Cube, name = "exercise.cube")]
struct CubeCall<S: Shape> {
    #[input]
    x: Tensor<S>,
    #[output]
    y: Tensor<S>,
}

impl Kernel for Cube {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        for (y, x) in t.y.write().iter_mut().zip(t.x.read()) {
            *y = x * x * x;
        }
        Ok(())
    }
}

impl BackwardKernel for Cube {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let (x, dy) = (t.x.read(), t.y.grad());
        if let Some(dx) = t.x.grad_mut() {
            for i in 0..x.len() {
                dx[i] += dy[i] * 3.0 * x[i] * x[i];
            }
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    check::operator(Cube, &[("x", Operand::normal([2, 3]))]).map(drop)
}
