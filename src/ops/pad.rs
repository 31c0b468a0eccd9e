//! Reversing and padding, in which each element is a copy of another or a constant.

use std::iter::repeat_n;

use bytemuck::{bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use slotgrad_kernels::copy::{self, Transfer};
use slotgrad_kernels::index::{self, Flip};

use super::support::*;
use super::{Cast, Concat};
use crate::task::Store;

builtin!(Pad, Reverse);

over_axes! {
    /// Reverses the order along some axes.
    Reverse
}

#[operator(Reverse, name = "reverse", kernel = ReverseKernel, rules, defined)]
pub struct ReverseCall<S: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for Reverse {
    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }

    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        check_axes(s.x, &self.axes)
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(!self.axes.contains(&axis.position()))
    }
}

impl Define for Reverse {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        self.axes.iter().fold(t.x, |x, &axis| x.picked(axis, (0..x.sizes()[axis]).rev()))
    }
}

struct ReverseKernel(Vec<usize>);

impl Kernel for ReverseKernel {
    type Op = Reverse;
    type Device = Cpu;

    fn init(op: &Reverse, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self(op.axes.clone()))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (flip, x, y) = (Flip { sizes: t.x.sizes(), axes: &self.0 }, t.x.read(), t.y.overwrite());
        as_words!(t.x.element(), |Word| flip.forward::<Word>(cpu.engine(), cast_slice(x), cast_slice_mut(y)));
        Ok(())
    }
}

impl BackwardKernel for ReverseKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        if let Some(dx) = t.x.grad_target() {
            Flip { sizes: t.y.sizes(), axes: &self.0 }.backward(cpu.engine(), t.y.grad(), dx);
        }
        Ok(())
    }
}

/// What stands beyond the edge of a padded tensor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Padding {
    /// This value, cast to the tensor's element type.
    Constant(f32),
    /// The mirror image, without repeating the edge.
    Reflect,
    /// Copies of the edge.
    Replicate,
}

attributes! {
    /// Extends the axes at both ends.
    pub struct Pad {
        /// For each axis, how many positions to add before it and after it.
        pub amounts: Vec<[usize; 2]>,
        /// What they hold.
        pub padding: Padding,
    }
}

#[operator(Pad, name = "pad", kernel = PadKernel, rules, defined)]
pub struct PadCall<S: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<Resized<S>, E>,
}

impl Rules for Pad {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        ensure!(
            self.amounts.len() == s.x.rank(),
            Size,
            "{} needs a pair of amounts for each axis, not {:?}",
            s.x,
            self.amounts
        );
        let padded = |(axis, &[before, after]): (&Extent, &[usize; 2])| {
            let (most, padding) = (before.max(after), self.padding);
            let fits = match padding {
                Padding::Constant(_) => true,
                Padding::Reflect => most < axis.size(),
                Padding::Replicate => axis.size() > 0,
            };
            ensure!(fits || most == 0, Size, "{axis} is too short to give {most} positions of `{padding:?}` padding");
            Ok(axis.size().saturating_add(before).saturating_add(after))
        };
        s.y.set(s.x.axes().iter().zip(&self.amounts).map(padded).collect::<Result<Vec<_>>>()?);
        Ok(())
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(self.amounts[axis.position()] == [0, 0])
    }
}

impl Define for Pad {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let padded = self.amounts.iter().enumerate().filter(|(_, amounts)| **amounts != [0, 0]);
        padded.fold(t.x, |x, (axis, &[before, after])| {
            let size = x.sizes()[axis];
            match self.padding {
                Padding::Reflect => {
                    x.picked(axis, (1..=before).rev().chain(0..size).chain((0..size - 1).rev().take(after)))
                }
                Padding::Replicate => {
                    x.picked(axis, repeat_n(0, before).chain(0..size).chain(repeat_n(size - 1, after)))
                }
                Padding::Constant(value) => between(x, axis, [before, after], value),
            }
        })
    }
}

/// `x` between two blocks of `value`, which have these sizes along `axis`.
fn between(x: AnyTensor<'_>, axis: usize, amounts: [usize; 2], value: f32) -> AnyTensor<'_> {
    let Some(own) = x.tensor_type() else { return x };
    let [before, after] = amounts.map(|amount| {
        let block = x.graph().constant((), &[value]).spread(Vec::new(), resized(&own, axis, amount));
        block.erase().apply(Cast::new(own.element())).first()
    });
    x.graph().apply(Concat::new(axis)).bind_all("parts", [before, x, after]).first()
}

struct PadKernel {
    /// In the order in which the axes lie in memory.
    sizes: Vec<usize>,
    amounts: Vec<[usize; 2]>,
    padding: index::Padding,
    /// Its first bytes are the constant, as an element.
    constant: u64,
}

impl PadKernel {
    fn kernel(&self) -> index::Pad<'_> {
        index::Pad { sizes: &self.sizes, amounts: &self.amounts, padding: self.padding }
    }
}

impl Kernel for PadKernel {
    type Op = Pad;
    type Device = Cpu;

    fn init(op: &Pad, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let (padding, value) = match op.padding {
            Padding::Constant(value) => (index::Padding::Constant, value),
            Padding::Reflect => (index::Padding::Reflect, 0.0),
            Padding::Replicate => (index::Padding::Replicate, 0.0),
        };
        let (order, mut constant) = (s.x.order(), 0u64);
        let cast = Transfer::new(&[], (copy::Element::F32, &[]), (s.x.element().into(), &[]));
        cast.run(cpu.engine(), bytes_of(&value), bytes_of_mut(&mut constant), Store::Overwrite);
        s.x.set_order(&order);
        s.y.set_order(&order);
        let (sizes, amounts) = order.iter().map(|&axis| (s.x.sizes()[axis], op.amounts[axis])).unzip();
        Ok(Self { sizes, amounts, padding, constant })
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (x, constant, y) = (t.x.read(), &[self.constant], t.y.overwrite());
        as_words!(t.x.element(), |Word| {
            self.kernel().forward::<Word>(cpu.engine(), cast_slice(x), cast_slice(constant)[0], cast_slice_mut(y))
        });
        Ok(())
    }
}

impl BackwardKernel for PadKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        if let Some(dx) = t.x.grad_target() {
            self.kernel().backward(cpu.engine(), t.y.grad(), dx);
        }
        Ok(())
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::gpu::cuda::*;

    /// The kernels' `Remap`, its constant, and the elements of its input and its output.
    struct Remap([u64; 33], u64, [usize; 2]);

    impl Remap {
        /// Each axis has its size, the amounts before and after it, and its `Edge`.
        fn new(axes: Vec<[usize; 4]>, constant: u64) -> Self {
            let counts =
                [0, 1].map(|pads| axes.iter().map(|[size, before, after, _]| size + pads * (before + after)).product());
            Self(
                joined([axes.len() as u64].into_iter().chain(axes.into_iter().rev().flat_map(words))),
                constant,
                counts,
            )
        }

        fn of_pad(op: &Pad, PadKernel { sizes, amounts, constant, .. }: PadKernel) -> Self {
            let edge = match op.padding {
                Padding::Constant(_) => 0,
                Padding::Reflect => 1,
                Padding::Replicate => 2,
            };
            Self::new(
                sizes.into_iter().zip(amounts).map(|(size, [before, after])| [size, before, after, edge]).collect(),
                constant,
            )
        }

        fn of_flip(op: &Reverse, sizes: &[usize]) -> Self {
            Self::new(
                (0..sizes.len()).map(|at| [sizes[at], 0, 0, if op.axes.contains(&at) { 3 } else { 0 }]).collect(),
                0,
            )
        }

        fn forward(&self, cuda: &Raw, bytes: usize, x: u64, y: u64) -> Result<()> {
            launch!(cuda, INDEX.remap, cuda.grid(self.2[1]); self.0, x, self.1, y, bytes, self.2[1])
        }

        fn backward(&self, cuda: &Raw, dy: u64, dx: Out) -> Result<()> {
            launch!(cuda, INDEX.remap_backward, cuda.grid(if dx.is_wanted() { self.2[0] } else { 0 }); self.0, dy, dx, self.2[0])
        }
    }

    cuda_kernel!([Pad] {
        init(op, s, _) -> Remap { Remap::of_pad(op, host(op, s)?) }
        forward(this, t, cuda) { this.forward(cuda, t.x.element().bytes(), t.x.read().at(), t.y.overwrite().at()) }
        backward(this, t, cuda) { this.backward(cuda, t.y.grad().at(), t.x.grad_target().into()) }
    });

    cuda_kernel!([Reverse] {
        init(op, s, _) -> Remap { Remap::of_flip(op, s.x.sizes()) }
        forward(this, t, cuda) { this.forward(cuda, t.x.element().bytes(), t.x.read().at(), t.y.overwrite().at()) }
        backward(this, t, cuda) { this.backward(cuda, t.y.grad().at(), t.x.grad_target().into()) }
    });
}

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// Reverses the order along `axes`: one axis, or a tuple of them.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Seq);
    /// # let g = GraphBuilder::new();
    /// let y = g.constant((Seq.of(3),), &[1, 2, 3]).reverse(Seq).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [3, 2, 1]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn reverse<A, Place>(self, _axes: A) -> Self
    where
        S: HasAll<A, Place> + Unambiguous<A>,
    {
        Reverse::new(positions::<S, A, Place>()).call(self.graph()).x(self).finish()
    }

    /// Adds `[before, after]` positions to each of `axes`: one axis, or a tuple of them.
    ///
    /// ```
    /// # use slotgrad::{prelude::*, ops::Padding};
    /// axes!(Seq);
    /// # let g = GraphBuilder::new();
    /// let y = g.constant((Seq.of(3),), &[1, 2, 3]).pad(Seq, [2, 1], Padding::Reflect).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [3, 2, 1, 2, 3, 2]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn pad<A, Place>(self, _axes: A, amounts: [usize; 2], padding: Padding) -> Self
    where
        S: HasAll<A, Place> + Unambiguous<A>,
    {
        let padded = positions::<S, A, Place>();
        let amounts = (0..self.erase().rank()).map(|axis| if padded.contains(&axis) { amounts } else { [0; 2] });
        Pad::new(amounts.collect(), padding).call(self.graph()).x(self).finish()
    }
}
