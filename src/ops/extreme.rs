//! The largest element along an axis.

use slotgrad_kernels::reduce::Extreme;

use super::support::*;

/// The position of the largest element along an axis. The first of equal ones wins, and NaN beats any number.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ArgMax {
    /// The position of the axis.
    pub axis: usize,
}

impl ArgMax {
    /// Along the axis at this position.
    pub fn new(axis: usize) -> Self {
        Self { axis }
    }
}

#[operator(ArgMax, name = "argmax", kernel = ArgMaxKernel, rules)]
pub struct ArgMaxCall<S: Shape, T: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<T, i64>,
}

impl Rules for ArgMax {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let (axis, mut axes) = (s.x.axis(self.axis)?, s.x.axes().to_vec());
        ensure!(axis.size() > 0, Size, "{axis} is empty, so it has no largest element");
        axes.remove(self.axis);
        s.y.set(axes);
        Ok(())
    }
}

struct ArgMaxKernel(Extreme);

impl Kernel for ArgMaxKernel {
    type Op = ArgMax;
    type Device = Cpu;

    fn init(op: &ArgMax, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self(Extreme { axis: slotgrad_kernels::Axis::of(s.x.sizes(), op.axis), largest: true }))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        self.0.positions(&cpu.engine, t.x.read(), t.y.overwrite());
        Ok(())
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The position of the largest element along `axis`: the predicted class, for logits.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Class);
    /// # let g = GraphBuilder::new();
    /// let y = g.constant((Class.of(3),), &[0.1, 0.7, 0.2]).argmax(Class).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [1]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn argmax<A: Axis, Place>(self, _axis: A) -> Tensor<'g, S::Without, i64>
    where
        S: Has<A, Place>,
        E: Float,
    {
        self.apply(ArgMax::new(position::<S, A, Place>())).typed()
    }
}
