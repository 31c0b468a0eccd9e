//! Joins tensors along an axis.

use bytemuck::{cast_slice, cast_slice_mut};
use slotgrad_kernels::copy::{self, Transfer};

use super::support::*;
use crate::task::Store;

builtin!(Concat);

along_axis! {
    /// Joins tensors along an axis. Their other sizes must agree.
    Concat
}

#[operator(Concat, name = "concat", kernel = ConcatKernel, rules)]
pub struct ConcatCall<S: Shape, E: Element> {
    #[input]
    parts: Vec<Tensor<Resized<S>, E>>,
    #[output]
    y: Tensor<Resized<S>, E>,
}

impl Rules for Concat {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let (first, mut total) = (s.parts[0], 0usize);
        for part in s.parts {
            let along = part.axis(self.axis)?;
            let agree = resized(part, self.axis, 0) == resized(first, self.axis, 0);
            ensure!(agree, Size, "{first} and {part} may differ only along the axis that joins them, {along}");
            total = total.saturating_add(along.size());
        }
        s.y.set(resized(first, self.axis, total));
        Ok(())
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        if axis.position() == self.axis { Mixing::Joined } else { Mixing::Apart }
    }

    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }
}

struct Part {
    /// Where the part starts in the output, in elements.
    offset: usize,
    forward: Transfer,
    backward: Transfer,
}

struct ConcatKernel(Vec<Part>);

impl ConcatKernel {
    fn new(op: &Concat, parts: &mut [SlotSetup], y: &mut SlotSetup) -> Self {
        y.set_order(&parts[0].order());
        let (element, gradient) = (copy::Element::from(y.element()), copy::Element::F32);
        let (strides, mut start) = (y.final_strides(), 0);
        let plan = |part: &mut SlotSetup| {
            part.set_order(&part.order());
            part.accept_strides();
            let (sizes, offset) = (part.sizes(), if part.count() == 0 { 0 } else { start * strides[op.axis] });
            start += sizes[op.axis];
            Part {
                offset,
                forward: Transfer::new(sizes, (element, part.strides()), (element, &strides)),
                backward: Transfer::new(sizes, (gradient, &strides), (gradient, &part.grad_strides())),
            }
        };
        Self(parts.iter_mut().map(plan).collect())
    }
}

impl Kernel for ConcatKernel {
    type Op = Concat;
    type Device = Cpu;

    fn init(op: &Concat, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self::new(op, s.parts, s.y))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (bytes, y) = (t.y.element().bytes(), t.y.overwrite());
        for (part, x) in self.0.iter().zip(t.parts) {
            part.forward.run(cpu.engine(), x.read(), &mut y[part.offset * bytes..], Store::Overwrite);
        }
        Ok(())
    }
}

impl BackwardKernel for ConcatKernel {
    fn backward(&mut self, t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        for (part, mut x) in self.0.iter().zip(t.parts) {
            if let Some(dx) = x.grad_target() {
                part.backward.run(
                    cpu.engine(),
                    cast_slice(&t.y.grad()[part.offset..]),
                    cast_slice_mut(dx.values),
                    dx.store,
                );
            }
        }
        Ok(())
    }
}

cuda_kernel!([Concat] {
    init(op, s, _) -> Vec<Part> {
        s.parts.iter_mut().for_each(SlotSetup::take_as_stored);
        let parts = ConcatKernel::new(op, s.parts, s.y).0;
        s.y.take_as_stored();
        parts
    }
    forward(parts, t, cuda) {
        let y = t.y.out();
        parts.iter().zip(t.parts).try_for_each(|(part, x)| cuda.transfer(&part.forward, x.floats(), y.skip(part.offset)))
    }
    backward(parts, t, cuda) {
        let dy = t.y.grad_floats();
        parts.iter().zip(t.parts).try_for_each(|(part, mut x)| cuda.transfer(&part.backward, dy.skip(part.offset), x.grad_out()))
    }
});

wgpu_kernel!([Concat] {
    init(op, s, _) -> Vec<Part> { ConcatKernel::new(op, s.parts, s.y).0 }
    forward(parts, t, wgpu) {
        let y = t.y.out();
        parts.iter().zip(t.parts).try_for_each(|(part, x)| wgpu.transfer(&part.forward, x.values(), y.skip(part.offset), 1.0))
    }
    backward(parts, t, wgpu) {
        let dy = t.y.seeds();
        parts.iter().zip(t.parts).try_for_each(|(part, mut x)| wgpu.transfer(&part.backward, dy.skip(part.offset), x.grad_out(), 1.0))
    }
});

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// This tensor followed by `others` along `axis`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Feature);
    /// # let g = GraphBuilder::new();
    /// let (a, b) = (g.constant((Feature.of(1),), &[1]), g.constant((Feature.of(2),), &[2, 3]));
    /// let y = a.concat(Feature, [b, a]).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [1, 2, 3, 1]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn concat<A: Axis, T: SameAxes<S>, F: SameElement<E>, Place>(
        self,
        _axis: A,
        others: impl IntoIterator<Item = Tensor<'g, T, F>>,
    ) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        let parts = Vec::from_iter([self].into_iter().chain(others.into_iter().map(Tensor::same)));
        Concat::new(position::<S, A, Place>()).call(self.graph()).parts(parts).finish()
    }
}
