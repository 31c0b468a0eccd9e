//! An operator as another crate would declare it, for which each GPU's tests write a kernel.

use serde::{Deserialize, Serialize};
use slotgrad::operator;
use slotgrad::prelude::*;
use slotgrad::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Setup};

use crate::common::*;

/// Multiplies by noise that grows with the count of steps. On a GPU it runs `source`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Noise {
    pub source: String,
}

#[operator(Noise, name = "test.noise")]
pub struct NoiseCall<S: Shape> {
    #[input]
    x: Tensor<S>,
    #[output]
    y: Tensor<S>,
    #[argument]
    random: Random,
    #[argument]
    step: StepCount,
}

impl Kernel for Noise {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(op.clone())
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        let factor = |at: usize| 0.5 + t.random.uniform(at) * t.step.get() as f32;
        t.y.overwrite().iter_mut().enumerate().for_each(|(at, y)| *y = t.x.read()[at] * factor(at));
        Ok(())
    }
}

impl BackwardKernel for Noise {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let factor = |at: usize| 0.5 + t.random.uniform(at) * t.step.get() as f32;
        t.x.grad_mut().into_iter().flatten().enumerate().for_each(|(at, dx)| *dx += t.y.grad()[at] * factor(at));
        Ok(())
    }
}

/// The losses of five steps through two such operators.
pub fn losses(source: &str, device: Device) -> Result<Vec<f32>> {
    let g = GraphBuilder::new();
    let w = g.weight("w", (Feature.of(70),), Init::constant(1.0));
    let noisy = || Noise { source: source.to_owned() }.call(&g).x(w).finish();
    let loss = (noisy() * noisy()).mean_all().output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.5)).device(device).build()?;
    (0..5).map(|_| session.forward(&Feed::new())?.backward()?.update()?.loss()).collect()
}
