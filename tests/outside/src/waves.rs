//! An operator with two outputs, whose backward reads them rather than its input.

use engine::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Setup};
use engine::{Result, operator};

/// The sine and the cosine of each element.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Waves;

#[operator(Waves, name = "outside.waves")]
pub struct WavesCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output(saved)]
    sine: Tensor<S, E>,
    #[output(saved)]
    cosine: Tensor<S, E>,
}

impl Kernel for Waves {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        for ((sine, cosine), x) in t.sine.overwrite().iter_mut().zip(t.cosine.overwrite()).zip(t.x.read()) {
            (*sine, *cosine) = x.sin_cos();
        }
        Ok(())
    }
}

impl BackwardKernel for Waves {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let (sine, cosine, dsine, dcosine) = (t.sine.read(), t.cosine.read(), t.sine.grad(), t.cosine.grad());
        for (index, dx) in t.x.grad_mut().into_iter().flatten().enumerate() {
            *dx += dsine[index] * cosine[index] - dcosine[index] * sine[index];
        }
        Ok(())
    }
}
