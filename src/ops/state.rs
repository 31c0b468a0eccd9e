//! Reading and replacing a state, which is all that a state written with ordinary operators needs.

use super::support::*;
use crate::State;

builtin!(ReadState, AssignState);

/// A copy of a state, as it is at this point of the graph.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReadState;

#[operator(ReadState, name = "read_state", rules)]
pub struct ReadStateCall<S: Shape, E: Element> {
    #[state]
    state: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for ReadState {
    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

#[doc(hidden)]
impl Kernel for ReadState {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.y.overwrite().copy_from_slice(t.state.write());
        Ok(())
    }
}

/// Replaces the values of a state.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AssignState;

#[operator(AssignState, name = "assign_state", no_grad, rules)]
pub struct AssignStateCall<S: Shape, E: Element> {
    #[state]
    state: Tensor<S, E>,
    #[input]
    x: Tensor<S, E>,
}

impl Rules for AssignState {
    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

#[doc(hidden)]
impl Kernel for AssignState {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        t.state.write().copy_from_slice(t.x.read());
        Ok(())
    }
}

cuda_kernel!([ReadState] {
    init(_, s, _) -> usize { s.y.count() * s.y.element().bytes() }
    forward(&bytes, t, cuda) { cuda.copy(t.state.write(), t.y.overwrite(), bytes) }
});

wgpu_kernel!([ReadState] {
    init(_, _, _) -> () {}
    forward(_, t, wgpu) { wgpu.copy(t.state.out(), t.y.out()) }
});

cuda_kernel!([AssignState] {
    init(_, s, _) -> usize { s.x.count() * s.x.element().bytes() }
    forward(&bytes, t, cuda) { cuda.copy(t.x.read(), t.state.write(), bytes) }
});

wgpu_kernel!([AssignState] {
    init(_, _, _) -> () {}
    forward(_, t, wgpu) { wgpu.copy(t.x.values(), t.state.out()) }
});

impl<'g, S: Shape, E: Element> State<'g, S, E> {
    /// The state's values, after all changes that the model has made to it before this call. They have no gradient.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let calls = g.state("calls", (), Init::zeros());
    /// calls.assign(calls.read() + 1.0);
    /// let count = calls.read().output();
    /// let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), count)?, [1.0]);
    /// assert_eq!(*session.predict(&Feed::new(), count)?, [2.0]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn read(self) -> Tensor<'g, S, E> {
        ReadState.call(AnyTensor::from(self).graph()).state(self).finish()
    }

    /// Replaces the state's values. This runs in every pass whose feed has the inputs that `values` needs.
    #[track_caller]
    pub fn assign<T: SameAxes<S>, F: SameElement<E>>(self, values: Tensor<'g, T, F>) {
        AssignState.call(values.graph()).state(self).x(values.same::<S, E>()).finish();
    }
}
