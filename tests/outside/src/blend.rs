//! An operator with a variadic slot and an optional one, and a rule for its sizes.

use engine::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Rules, Setup, Sizes};
use engine::{Error, ErrorKind, Result, operator};

/// The sum of several tensors, each times its share, or times 1 if there are no shares.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Blend;

#[operator(Blend, name = "outside.blend", rules)]
pub struct BlendCall<S: Shape, Part: Axis> {
    #[input(saved)]
    parts: Vec<Tensor<S>>,
    #[weight(saved)]
    shares: Option<Tensor<(Part,)>>,
    #[output]
    y: Tensor<S>,
}

impl Rules for Blend {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        match s.shares.map(|shares| (shares.count(), s.parts.len())) {
            Some((shares, parts)) if shares != parts => {
                Err(Error::new(ErrorKind::Size, format!("there are {shares} shares for {parts} parts")))
            }
            _ => Ok(()),
        }
    }
}

impl Kernel for Blend {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        let y = t.y.write();
        for (index, part) in t.parts.enumerate() {
            let share = t.shares.read().map_or(1.0, |shares| shares[index]);
            y.iter_mut().zip(part.read()).for_each(|(y, part)| *y += share * part);
        }
        Ok(())
    }
}

impl BackwardKernel for Blend {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let dy = t.y.grad();
        for (index, mut part) in t.parts.enumerate() {
            let share = t.shares.read().map_or(1.0, |shares| shares[index]);
            part.grad_mut().into_iter().flatten().zip(dy).for_each(|(dpart, dy)| *dpart += share * dy);
            if let Some(dshares) = t.shares.grad_mut() {
                dshares[index] += part.read().iter().zip(dy).map(|(part, dy)| part * dy).sum::<f32>();
            }
        }
        Ok(())
    }
}
