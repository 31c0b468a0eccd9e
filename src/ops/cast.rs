//! The same elements with another type, other names, or no gradient.

use half::{bf16, f16};

use super::support::*;
use crate::axis::rank;
use crate::builder::rename::Rename;

builtin!(Cast, Detach, RefuseNan, Rename);

attributes! {
    /// Converts elements by the rules of [`Tensor::cast`].
    #[derive(Copy)]
    pub struct Cast {
        /// The new type.
        pub to: ElementType,
    }
}

#[operator(Cast, name = "cast", view, rules)]
pub struct CastCall<S: Shape, E: Element, F: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, F>,
}

impl Rules for Cast {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.y.set_element(self.to);
        Ok(())
    }
}

/// The same values, of which none may be NaN. [`Tensor::cast`] puts it before a conversion of floats to integers, which
/// would turn a missing value into a 0 that looks like any other.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RefuseNan;

#[operator(RefuseNan, name = "refuse_nan", kernel = RefuseNan, no_grad, rules, defined)]
pub struct RefuseNanCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for RefuseNan {
    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

impl Define for RefuseNan {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x.within(Domain::Truncated)
    }
}

#[doc(hidden)]
impl Kernel for RefuseNan {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        Domain::Truncated.check(cpu, t.x.read())?;
        t.y.overwrite().copy_from_slice(t.x.read());
        Ok(())
    }
}

cuda_kernel!([RefuseNan] {
    init(_, _, _) -> () {}
    forward(_, t, cuda) {
        let (x, y) = (t.x.read(), t.y.overwrite());
        Domain::Truncated.watch(cuda, x)?;
        cuda.copy(x, y, x.count() * size_of::<f32>())
    }
});

/// The same values, with no gradient.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Detach;

#[operator(Detach, name = "detach", view, no_grad)]
pub struct DetachCall<S: Shape, E: Element> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

same_order!(Cast Detach);

macro_rules! conversions {
    ($($method:ident $element:ident)*) => {$(
        #[doc = concat!("[`cast`](Self::cast) to `", stringify!($element), "`.")]
        #[track_caller]
        pub fn $method(self) -> Tensor<'g, S, $element> {
            self.cast()
        }
    )*};
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// Converts the elements to the type that the result is used as.
    ///
    /// As in PyTorch, floats round to the nearest; they become integers by dropping their fraction, and saturate; `bool`
    /// is true for anything but 0. The gradient passes between floating-point types. A NaN that would become an
    /// integer is an error of the step.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let y = g.constant([2], &[2.7, -2.7]).to_i64().output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [2, -2]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn cast<F: Element>(self) -> Tensor<'g, S, F> {
        if E::TYPE == F::TYPE {
            return Tensor::assume(self.erase());
        }
        // Only the values of `E` and `F` tell whether floats become integers, which no bound can say.
        let is_truncated = E::TYPE.is_float() && F::TYPE.is_integer();
        let x = if is_truncated { self.apply(RefuseNan).typed() } else { self };
        Cast::new(F::TYPE).call(self.graph()).x(x).finish()
    }

    conversions!(to_f32 f32 to_bf16 bf16 to_f16 f16 to_i64 i64 to_bool bool);

    /// The same values, through which no gradient flows.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let w = g.weight("w", (), Init::constant(3.0));
    /// let y = (w * w.detach()).output();
    /// # let mut session = Session::gradient(g.build()?).build()?;
    /// let step = session.forward(&Feed::new())?.backward_from(&Seeds::new().with(y, &[1.0]))?;
    /// assert_eq!(step.gradient("w")?, [3.0]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn detach(self) -> Self {
        Detach.call(self.graph()).x(self).finish()
    }

    /// Gives the axis `from` the name `to`, as a sequence becomes queries and keys.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Seq, Key);
    /// # let g = GraphBuilder::new();
    /// let keys: Tensor<(Batch, Key)> = g.input("x", (Batch.of(2), Seq.of(5))).1.rename(Seq, Key);
    /// assert_eq!(keys.size(Key), 5);
    /// ```
    #[track_caller]
    pub fn rename<A: Axis, B: Axis, Place>(self, _from: A, _to: B) -> Tensor<'g, S::With<B>, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        Rename.call(self.graph()).x(self).finish()
    }

    /// Gives every axis a new name, by position. This is how a repeated axis is told apart.
    #[track_caller]
    pub fn with_axes<T: Shape>(self, _axes: T) -> Tensor<'g, T, E> {
        self.erase().typed()
    }
}

impl<'g> AnyTensor<'g> {
    /// This tensor of `f32` with these axes. Another rank or element type is an error at `build()`.
    #[track_caller]
    pub fn with_axes<S: Shape>(self, _axes: S) -> Tensor<'g, S> {
        self.typed()
    }

    /// This tensor with the axes and the element type that the result is used as, which `build()` checks.
    #[track_caller]
    pub fn typed<S: Shape, E: Element>(self) -> Tensor<'g, S, E> {
        match self.tensor_type() {
            Some(own) if own.element() != E::TYPE || (S::NAMES.is_some() && own.rank() != rank::<S>()) => {
                let axes = S::NAMES.map_or(String::new(), |names| format!(" ({})", names.join(", ")));
                Tensor::assume(self.fail(
                    ErrorKind::Binding,
                    format!("the tensor is {own}, so it cannot be used as {}{axes}", E::TYPE),
                ))
            }
            _ => Rename.call(self.graph()).x(Tensor::<AnyShape, E>::assume(self)).finish(),
        }
    }
}
