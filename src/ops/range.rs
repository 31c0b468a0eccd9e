//! Sizes as values, which is how a model computes with a variable one.

use super::support::*;
use crate::{Dims, GraphBuilder};

builtin!(Arange, Count);

/// The positions along an axis: `0, 1, 2, ..`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Arange;

#[operator(Arange, name = "arange", rules)]
pub struct ArangeCall<A: Axis> {
    #[size]
    length: Dims<(A,)>,
    #[output]
    y: Tensor<(A,), i64>,
}

impl Rules for Arange {
    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Mixed
    }
}

#[doc(hidden)]
impl Kernel for Arange {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.y.overwrite().iter_mut().zip(0..).for_each(|(y, position)| *y = position);
        Ok(())
    }
}

/// The number of elements of a tensor with these sizes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Count;

#[operator(Count, name = "count", kernel = CountKernel, rules, defined)]
pub struct CountCall<S: Shape> {
    #[size]
    sizes: Dims<S>,
    #[output]
    y: Tensor<(), i64>,
}

impl Rules for Count {
    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Summed
    }
}

impl Define for Count {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.sizes.graph().constant((), &[t.sizes.element_count() as i64])
    }
}

struct CountKernel(i64);

impl Kernel for CountKernel {
    type Op = Count;
    type Device = Cpu;

    fn init(_: &Count, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self(s.sizes.count() as i64))
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.y.overwrite()[0] = self.0;
        Ok(())
    }
}

cuda_kernel!([Arange] {
    init(_, s, _) -> usize { s.y.count() }
    forward(&count, t, cuda) { launch!(cuda, INDEX.count_up, cuda.grid(count); 0usize, t.y.overwrite(), count) }
});

wgpu_kernel!([Arange] {
    init(_, s, _) -> usize { s.y.count() }
    forward(&count, t, wgpu) { wgpu.kernel("count_up").long("first", 0).write("y", t.y.out()).run(count) }
});

cuda_kernel!([Count] {
    init(_, s, _) -> usize { s.sizes.count() }
    forward(&count, t, cuda) { launch!(cuda, INDEX.count_up, cuda.grid(1); count, t.y.overwrite(), 1usize) }
});

impl GraphBuilder {
    /// The positions along an axis, which may be variable, as in `g.arange(tokens.dim(Seq))`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Seq);
    /// # let g = GraphBuilder::new();
    /// let y = g.arange(Seq.of(3)).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [0, 1, 2]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn arange<A: Axis>(&self, length: Dim<A>) -> Tensor<'_, (A,), i64> {
        Arange.call(self).length((length,)).finish()
    }

    /// The product of `sizes`, which may be variable, as in `g.count((x.dim(Batch),))`.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Row, Column);
    /// # let g = GraphBuilder::new();
    /// let y = g.count((Row.of(2), Column.of(3))).to_f32().output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [6.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn count(&self, sizes: impl Dims) -> Tensor<'_, (), i64> {
        Count.call(self).sizes(sizes).finish()
    }
}
