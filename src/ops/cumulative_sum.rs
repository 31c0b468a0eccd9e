//! The running sum.

use slotgrad_kernels::reduce;

use super::fold::{Merge, Summable};
use super::support::*;

builtin!(CumulativeSum);

along_axis! {
    /// The sum of each element and those before it along an axis.
    CumulativeSum
}

#[operator(CumulativeSum, name = "cumulative_sum", kernel = ScanKernel, rules)]
pub struct CumulativeSumCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for CumulativeSum {
    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }

    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.x.axis(self.axis).map(drop)
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(axis.position() != self.axis)
    }
}

struct ScanKernel(reduce::CumulativeSum);

impl Kernel for ScanKernel {
    type Op = CumulativeSum;
    type Device = Cpu;

    fn init(op: &CumulativeSum, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self(reduce::CumulativeSum { axis: slotgrad_kernels::Axis::of(s.x.sizes(), op.axis) }))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        self.0.forward(cpu.engine(), t.x.read(), t.y.overwrite());
        Ok(())
    }
}

impl BackwardKernel for ScanKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        if let Some(dx) = t.x.grad_target() {
            self.0.backward(cpu.engine(), t.y.grad(), dx);
        }
        Ok(())
    }
}

cuda_kernel!([CumulativeSum] {
    init(op, s, _) -> Lines { Lines::new(&[op.axis], [s.x, s.y]) }
    forward(&Lines { count, width, .. }, t, cuda) {
        launch!(cuda, LINES.scan, Grid::lines(count, 0); false, t.x.read(), Out::overwrite(t.y.overwrite()), count, width)
    }
    backward(&Lines { count, width, .. }, t, cuda) {
        let Some(dx) = t.x.grad_target() else { return Ok(()) };
        launch!(cuda, LINES.scan, Grid::lines(count, 0); true, t.y.grad(), dx, count, width)
    }
});

wgpu_kernel!([CumulativeSum] {
    init(op, s, wgpu) -> Lines { Lines::new(&[op.axis], [s.x, s.y]).reserve_running_sum(wgpu) }
    forward(this, t, wgpu) { this.running_sum(wgpu, false, t.x.values(), t.y.out()) }
    backward(this, t, wgpu) { this.running_sum(wgpu, true, t.y.seeds(), t.x.grad_out()) }
});

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// The sum of each element and those before it along `axis`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Seq);
    /// # let g = GraphBuilder::new();
    /// let y = g.constant((Seq.of(3),), &[1f32, 2., 3.]).cumulative_sum(Seq).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [1., 3., 6.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn cumulative_sum<A: Axis, Place>(self, _axis: A) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Summable,
    {
        Self::assume(self.erase().accumulated(position::<S, A, Place>(), Merge::Sum))
    }
}
