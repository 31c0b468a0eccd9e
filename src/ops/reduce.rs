//! Sums and means over axes.

use bytemuck::{cast_slice, cast_slice_mut};
use paste::paste;
use slotgrad_kernels::copy::{Element::F32, Transfer};
use slotgrad_kernels::unary::Unary;

use super::fold::{Merge, Summable};
use super::support::*;
use crate::task::{Reduced, Store};

builtin!(Sum, Mean);

/// A sum is a copy whose destination does not move along the summed axes, and its gradient is the copy back.
struct Summation {
    gather: Transfer,
    spread: Transfer,
    /// How many elements go into each result.
    terms: f32,
}

impl Summation {
    fn new(axes: &[usize], x: &mut SlotSetup, y: &SlotSetup) -> Self {
        x.set_order(&x.order());
        x.accept_strides();
        let (sizes, mut kept) = (x.sizes(), y.final_strides().into_iter());
        let stride = |axis| if axes.contains(&axis) { 0 } else { kept.next().unwrap_or(0) };
        let result = Vec::from_iter((0..sizes.len()).map(stride));
        Self {
            gather: Transfer::new(sizes, (F32, x.strides()), (F32, &result)),
            spread: Transfer::new(sizes, (F32, &result), (F32, &x.grad_strides())),
            terms: axes.iter().map(|&axis| sizes[axis]).product::<usize>() as f32,
        }
    }

    fn forward(&self, cpu: &Cpu, x: &[f32], y: &mut [f32]) {
        self.gather.run(cpu.engine(), cast_slice(x), cast_slice_mut(y), Store::Overwrite);
    }

    fn backward(&self, cpu: &Cpu, dy: &[f32], dx: Option<Target>) {
        if let Some(dx) = dx {
            self.spread.run(cpu.engine(), cast_slice(dy), cast_slice_mut(dx.values), dx.store);
        }
    }
}

over_axes! {
    /// The sum over some axes. That of no elements is 0.
    Sum
}

#[operator(Sum, name = "sum", kernel = SumKernel, rules)]
pub struct SumCall<S: Shape, T: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<T, E>,
}

struct SumKernel(Summation);

impl Kernel for SumKernel {
    type Op = Sum;
    type Device = Cpu;

    fn init(op: &Sum, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self(Summation::new(&op.axes, s.x, s.y)))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        self.0.forward(cpu, t.x.read(), t.y.overwrite());
        Ok(())
    }
}

impl BackwardKernel for SumKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        self.0.backward(cpu, t.y.grad(), t.x.grad_target());
        Ok(())
    }
}

cuda_kernel!([Sum] {
    init(op, s, _) -> Summation {
        as_stored([s.x, s.y]);
        Summation::new(&op.axes, s.x, s.y)
    }
    forward(this, t, cuda) { cuda.transfer(&this.gather, t.x.floats(), t.y.out()) }
    backward(this, t, cuda) { cuda.transfer(&this.spread, t.y.grad_floats(), t.x.grad_out()) }
});

wgpu_kernel!([Sum] {
    init(op, s, _) -> Summation { Summation::new(&op.axes, s.x, s.y) }
    forward(this, t, wgpu) { wgpu.transfer(&this.gather, t.x.values(), t.y.out(), 1.0) }
    backward(this, t, wgpu) { wgpu.transfer(&this.spread, t.y.seeds(), t.x.grad_out(), 1.0) }
});

over_axes! {
    /// The mean over some axes. That of no elements is NaN.
    Mean
}

#[operator(Mean, name = "mean", kernel = MeanKernel, rules, defined)]
pub struct MeanCall<S: Shape, T: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<T, E>,
    /// In backward, each term's share of the gradient.
    #[scratch]
    shares: [f32],
}

impl Define for Mean {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let sizes = t.x.sizes();
        t.x.sum_over(&self.axes) / self.axes.iter().map(|&axis| sizes[axis]).product::<usize>() as f32
    }
}

struct MeanKernel(Summation);

impl Kernel for MeanKernel {
    type Op = Mean;
    type Device = Cpu;

    fn init(op: &Mean, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        s.shares.resize_each(0, s.y.count());
        Ok(Self(Summation::new(&op.axes, s.x, s.y)))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let y = t.y.overwrite();
        self.0.forward(cpu, t.x.read(), y);
        Unary::Div(self.0.terms).forward(cpu.engine(), None, y);
        Ok(())
    }
}

impl BackwardKernel for MeanKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let shares = t.shares.overwrite();
        Unary::Div(self.0.terms).forward(cpu.engine(), Some(t.y.grad()), shares);
        self.0.backward(cpu, shares, t.x.grad_target());
        Ok(())
    }
}

cuda_kernel!([Mean] {
    init(op, s, _) -> (Summation, Map) {
        as_stored([s.x, s.y]);
        let (count, summation) = (s.y.count(), host::<MeanKernel>(op, s)?.0);
        let division = Map::unary(Unary::Div(summation.terms), count);
        (summation, division)
    }
    forward((this, _), t, cuda) { cuda.sum(&this.gather, t.x.floats(), t.y.out(), this.terms) }
    backward((this, division), t, cuda) {
        let shares = t.shares.out();
        division.forward(cuda, &[t.y.grad_floats()], shares)?;
        cuda.transfer(&this.spread, shares, t.x.grad_out())
    }
});

macro_rules! reductions {
    ($($operator:ident $name:literal of $bound:ident by $call:expr, $rows:literal, $all:literal;)*) => { paste! { $(
        impl Rules for $operator {
            fn sizes(&self, s: Sizes<Self>) -> Result<()> {
                s.y.set(without(s.x, &self.axes)?);
                Ok(())
            }

            fn reduction(&self) -> Option<Reduced> {
                Some(Reduced::$operator)
            }

            fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
                Mixing::without(&self.axes, axis, Mixing::Summed)
            }

            fn linearity(&self) -> Linearity {
                Linearity::Sum
            }
        }

        impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
            #[doc = concat!("The ", $name, " over `axes`: one axis, or a tuple of them.")]
            ///
            /// ```
            /// # use slotgrad::prelude::*;
            /// axes!(Row, Column);
            /// # let g = GraphBuilder::new();
            /// let x = g.constant((Row.of(2), Column.of(2)), &[1f32, 2., 3., 4.]);
            #[doc = concat!("let (rows, all) = (x.", $name, "(Column).output(), x.", $name, "_all().output());")]
            /// # let mut session = Session::inference(g.build()?).build()?;
            #[doc = concat!("assert_eq!(*session.predict(&Feed::new(), rows)?, ", $rows, ");")]
            #[doc = concat!("assert_eq!(*session.predict(&Feed::new(), all)?, ", $all, ");")]
            /// # Result::<()>::Ok(())
            /// ```
            #[track_caller]
            pub fn [<$operator:lower>]<A, Place>(self, _axes: A) -> Tensor<'g, S::Rest, E>
            where
                S: HasAll<A, Place> + Unambiguous<A>,
                E: $bound,
            {
                $call(self.erase(), positions::<S, A, Place>()).typed()
            }

            #[doc = concat!("The [`", $name, "`](Self::", $name, ") of all elements.")]
            #[track_caller]
            pub fn [<$operator:lower _all>](self) -> Tensor<'g, (), E>
            where
                E: $bound,
            {
                $call(self.erase(), (0..self.erase().rank()).collect()).typed()
            }
        }
    )* }};
}

#[track_caller]
fn summing(x: AnyTensor<'_>, axes: Vec<usize>) -> crate::Call<'_> {
    x.reduction(axes, Merge::Sum)
}

#[track_caller]
fn averaging(x: AnyTensor<'_>, axes: Vec<usize>) -> crate::Call<'_> {
    x.apply(Mean::new(axes))
}

reductions! {
    Sum "sum" of Summable by summing, "[3., 7.]", "[10.]";
    Mean "mean" of Float by averaging, "[1.5, 3.5]", "[2.5]";
}
