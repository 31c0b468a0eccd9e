//! Dropout.

use super::support::*;
use crate::task::Mode;

builtin!(Dropout);

attributes! {
    /// In training, zeroes each element with a probability, and divides the others by one minus it.
    ///
    /// No mask is stored: backward draws it again. It depends on an element's row-major position, not on its layout.
    #[derive(Copy)]
    pub struct Dropout {
        /// The chance of being dropped.
        pub probability: f32,
    }
}

#[operator(Dropout, name = "dropout", kernel = DropoutKernel, rules, defined)]
pub struct DropoutCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output(in_place = x, grad_in_place = x)]
    y: Tensor<S, E>,
    #[argument]
    mode: Mode,
    #[argument]
    random: Random,
}

impl Rules for Dropout {
    fn sizes(&self, _: Sizes<Self>) -> Result<()> {
        check_share("probability", self.probability)
    }

    fn doubt(&self) -> Option<String> {
        let dropped = self.probability;
        (dropped >= 0.8).then(|| {
            format!(
                "{dropped} is the share that is dropped, which leaves little: to keep that share, give {:.2}",
                1.0 - dropped
            )
        })
    }

    fn is_total(&self) -> bool {
        true
    }

    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

impl Define for Dropout {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        if t.mode != Mode::Training {
            return t.x;
        }
        let is_kept = t.x.graph().random(t.x.sizes(), Init::uniform(0.0, 1.0)).greater_or_equal(self.probability);
        t.x * is_kept.select(1.0 / (1.0 - self.probability), 0.0)
    }
}

/// The probability, which is 0 in evaluation.
struct DropoutKernel(f32);

impl Kernel for DropoutKernel {
    type Op = Dropout;
    type Device = Cpu;

    fn init(op: &Dropout, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        if s.mode == Mode::Training {
            return Ok(Self(op.probability));
        }
        share_order([s.x, s.y]);
        Ok(Self(0.0))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (x, y) = (t.x.read(), t.y.overwrite());
        if self.0 > 0.0 {
            t.random.stream().dropout(cpu.engine(), self.0, x, Target::overwrite(y));
        } else if let Some(x) = x {
            y.copy_from_slice(x);
        }
        Ok(())
    }
}

impl BackwardKernel for DropoutKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        if let Some(dx) = t.x.grad_target() {
            t.random.stream().dropout(cpu.engine(), self.0, t.y.grad(), dx);
        }
        Ok(())
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::gpu::cuda::*;

    /// Without `x`, `y` holds the input.
    fn drop_out(
        cuda: &Raw,
        random: crate::cuda::Random,
        probability: f32,
        x: Elements,
        y: Out,
        count: usize,
    ) -> Result<()> {
        if !y.is_wanted() || (probability == 0.0 && !x.is_there()) {
            return Ok(());
        }
        let (x, grid) = (x.or(y), cuda.packs(count.next_multiple_of(64) / 4));
        launch!(cuda, RANDOM.dropout, grid, packed [x, y] [count]; random, probability, x, y, count)
    }

    cuda_kernel!([Dropout] {
        init(op, s, _) -> (usize, f32) {
            as_stored([s.x, s.y]);
            (s.x.count(), host::<DropoutKernel>(op, s)?.0)
        }
        forward(&(count, probability), t, cuda) { drop_out(cuda, t.random, probability, t.x.floats(), t.y.out(), count) }
        backward(&(count, probability), t, cuda) { drop_out(cuda, t.random, probability, t.y.grad_floats(), t.x.grad_out(), count) }
    });
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use super::*;
    use crate::ops::gpu::wgpu::*;

    /// Without `x`, `y` holds the input.
    fn drop_out(wgpu: &Wgpu, random: crate::wgpu::Random, probability: f32, x: Bound, y: Bound) -> Result<()> {
        if probability == 0.0 {
            return wgpu.copy(x, y);
        }
        let own = wgpu.kernel("dropout").random(random).float("probability", probability);
        own.read("x", x.or(y)).write("y", y).run(y.count().next_multiple_of(64) / 4)
    }

    wgpu_kernel!([Dropout] {
        init(op, s, _) -> f32 { host::<DropoutKernel>(op, s)?.0 }
        forward(&probability, t, wgpu) { drop_out(wgpu, t.random, probability, t.x.values(), t.y.out()) }
        backward(&probability, t, wgpu) { drop_out(wgpu, t.random, probability, t.y.seeds(), t.x.grad_out()) }
    });
}

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// In training, zeroes each element with this probability, and scales the others to keep the mean.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let y = g.constant([2], &[1f32, 2.]).dropout(0.5).output();
    /// let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [1., 2.], "prediction drops nothing");
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn dropout(self, probability: f32) -> Self
    where
        E: Float,
    {
        if probability == 0.0 { self } else { Dropout::new(probability).call(self.graph()).x(self).finish() }
    }
}
