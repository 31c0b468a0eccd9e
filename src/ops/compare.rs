//! Comparisons, the logic of masks, and selection by a mask.

use bytemuck::{cast_slice, cast_slice_mut};
use paste::paste;
use slotgrad_kernels::binary::{self, Comparison};

use super::support::*;
use crate::task::DynOperator;

builtin!(Greater, Less, GreaterOrEqual, LessOrEqual, Equal, NotEqual, And, Or, Not, Select);

/// What can stand beside a tensor with the axes `S` and elements `E`: another like it, or one `E` for all positions.
#[diagnostic::on_unimplemented(
    message = "this needs to be a tensor of `{E}` with the axes `{S}`, or one `{E}`, written `1.0` if a float and `1` if not",
    label = "this is a `{Self}`",
    note = "axes and elements are never matched silently: use `permute`, `broadcast_like`, `rename` or a cast"
)]
pub trait Alike<'g, S, E>: Sealed<'g> {}

#[diagnostic::do_not_recommend]
impl<'g, S: Shape, E: Element> Alike<'g, S, E> for Tensor<'g, S, E> {}

#[diagnostic::do_not_recommend]
impl<S: Shape, E: Element> Alike<'_, S, E> for E {}

pub trait Sealed<'g> {
    /// A tensor with the sizes of `other`.
    #[track_caller]
    fn beside(self, other: AnyTensor<'g>) -> AnyTensor<'g>;
}

impl<'g, S, E> Sealed<'g> for Tensor<'g, S, E> {
    fn beside(self, _: AnyTensor<'g>) -> AnyTensor<'g> {
        self.into()
    }
}

impl<'g, E: Element> Sealed<'g> for E {
    fn beside(self, other: AnyTensor<'g>) -> AnyTensor<'g> {
        other.graph().constant((), &[self]).spread(Vec::new(), AnyDims(other.dims())).erase()
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// `other` as a tensor with these sizes.
    #[track_caller]
    fn alike<F: Element>(self, other: impl Alike<'g, S, F>) -> Tensor<'g, S, F> {
        Tensor::assume(other.beside(self.erase()))
    }
}

/// Declares an operator without attributes or gradients that makes a mask of its inputs, element by element.
macro_rules! predicate {
    (
        $(#[$documentation:meta])* $operator:ident $name:literal $($meaning:ident)? [$($parameter:tt)*] ($($input:ident)+: $element:ident),
        |$t:ident, $engine:ident| $forward:expr
    ) => { paste! {
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, Serialize, Deserialize)]
        pub struct $operator;

        #[operator($operator, name = $name, kernel = $operator, rules, $($meaning)?)]
        pub struct [<$operator Call>]<S: Shape, $($parameter)*> {
            $(#[input] $input: Tensor<S, $element>,)+
            #[output]
            y: Tensor<S, bool>,
        }

        impl Rules for $operator {
            fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
                Mixing::Apart
            }
        }

        #[doc(hidden)]
        impl Kernel for $operator {
            type Op = Self;
            type Device = Cpu;

            fn init(_: &Self, s: Setup<Self>, _: &Cpu) -> Result<Self> {
                share_order([$(s.$input,)+ s.y]);
                Ok(Self)
            }

            fn forward(&mut self, mut $t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                let $engine = cpu.engine();
                $forward;
                Ok(())
            }
        }
    }};
}

/// Declares each comparison and its method. For a GPU, the bits of its `outcomes` say whether it holds if the first operand is
/// less, equal, greater, or NaN, from the lowest bit up.
macro_rules! comparisons {
    ($($(#[$documentation:meta])* $operator:ident $name:literal $($meaning:ident)?, $outcomes:literal => $expected:literal;)*) => { paste! { $(
        predicate! {
            $(#[$documentation])* $operator $name $($meaning)? [E: Number] (a b: E),
            |t, engine| match (t.a.element().is_float(), t.a.read(), t.b.read(), t.y.overwrite()) {
                (true, a, b, y) => Comparison::$operator.forward::<f32>(engine, cast_slice(a), cast_slice(b), y),
                (false, a, b, y) => Comparison::$operator.forward::<i64>(engine, cast_slice(a), cast_slice(b), y),
            }
        }

        cuda_kernel!([$operator] {
            init(_, s, _) -> () { share_order([s.a, s.b, s.y]) }
            forward(_, t, cuda) {
                let (is_float, y) = (t.a.element().is_float(), t.y.overwrite());
                let outcomes: u32 = $outcomes;
                launch!(cuda, ELEMENTWISE.compare, cuda.grid(y.count()); outcomes, is_float, t.a.read(), t.b.read(), y, y.count())
            }
        });

        wgpu_kernel!([$operator] {
            init(_, s, _) -> () { share_order([s.a, s.b, s.y]) }
            forward(_, t, wgpu) {
                let (own, y) = (wgpu.kernel(if t.a.element().is_float() { "compare_floats" } else { "compare_integers" }), t.y.out());
                own.size("outcomes", $outcomes).read("a", t.a.values()).read("b", t.b.values()).write("y", y).run(y.count())
            }
        });

        impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
            $(#[$documentation])*
            /// `other` is a tensor with the same axes, or a number.
            ///
            /// ```
            /// # use slotgrad::prelude::*;
            /// # let g = GraphBuilder::new();
            #[doc = concat!("let y = g.constant([3], &[1f32, 2., 3.]).", $name, "(2.0).output();")]
            /// # let mut session = Session::inference(g.build()?).build()?;
            #[doc = concat!("assert_eq!(*session.predict(&Feed::new(), y)?, ", $expected, ");")]
            /// # Result::<()>::Ok(())
            /// ```
            #[track_caller]
            pub fn [<$operator:snake>](self, other: impl Alike<'g, S, E>) -> Tensor<'g, S, bool>
            where
                E: Number,
            {
                $operator.call(self.graph()).a(self).b(self.alike(other)).finish()
            }
        }
    )* }};
}

comparisons! {
    /// Where the first is greater than the other.
    Greater "greater" defined, 0b0100 => "[false, false, true]";
    /// Where the first is less than the other.
    Less "less", 0b0001 => "[true, false, false]";
    /// Where the first is greater than the other, or equal to it.
    GreaterOrEqual "greater_or_equal" defined, 0b0110 => "[false, true, true]";
    /// Where the first is less than the other, or equal to it.
    LessOrEqual "less_or_equal" defined, 0b0011 => "[true, true, false]";
    /// Where both are equal. NaN equals nothing.
    Equal "equal", 0b0010 => "[false, true, false]";
    /// Where they differ. NaN differs from everything.
    NotEqual "not_equal" defined, 0b1101 => "[true, false, true]";
}

/// A comparison of two tensors whose element type is known only at run time.
fn compare<'g>(a: AnyTensor<'g>, relation: impl Into<DynOperator>, b: AnyTensor<'g>) -> Tensor<'g, AnyShape, bool> {
    a.graph().apply(relation).bind("a", a).bind("b", b).typed()
}

impl Define for Greater {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        compare(t.b, Less, t.a)
    }
}

impl Define for GreaterOrEqual {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        compare(t.b, LessOrEqual, t.a)
    }
}

impl Define for LessOrEqual {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        compare(t.a, Less, t.b) | compare(t.a, Equal, t.b)
    }
}

impl Define for NotEqual {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        !compare(t.a, Equal, t.b)
    }
}

predicate! {
    /// Where both masks are true: `a & b`.
    And "and" defined [] (a b: bool), |t, engine| binary::and(engine, t.a.read(), t.b.read(), t.y.overwrite())
}

predicate! {
    /// Where either mask is true: `a | b`.
    Or "or" defined [] (a b: bool), |t, engine| binary::or(engine, t.a.read(), t.b.read(), t.y.overwrite())
}

predicate! {
    /// Where a mask is false: `!x`.
    Not "not" defined [] (x: bool), |t, engine| binary::not(engine, t.x.read(), t.y.overwrite())
}

/// Declares the CUDA kernel of a function of masks. Bit `2 a + b` of its `table` is the result.
macro_rules! logic {
    ($operator:ident, $table:literal, $a:ident $(, $b:ident)?) => {
        cuda_kernel!([$operator] {
            init(_, s, _) -> () { share_order([s.$a, $(s.$b,)? s.y]) }
            forward(_, t, cuda) {
                let (table, masks, y): (u32, _, _) = ($table, [t.$a.read() $(, t.$b.read())?], t.y.overwrite());
                launch!(cuda, ELEMENTWISE.logic, cuda.grid(y.count()); table, masks[0], masks[masks.len() - 1], y, y.count())
            }
        });

        wgpu_kernel!([$operator] {
            init(_, s, _) -> () { share_order([s.$a, $(s.$b,)? s.y]) }
            forward(_, t, wgpu) {
                let (masks, y) = ([t.$a.values() $(, t.$b.values())?], t.y.out());
                wgpu.kernel("logic").size("outcomes", $table).read("a", masks[0]).read("b", masks[masks.len() - 1]).write("y", y).run(y.count())
            }
        });
    };
}

logic!(And, 0b1000, a, b);
logic!(Or, 0b1110, a, b);
logic!(Not, 0b0001, x);

impl Define for And {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.a.select(t.b, false)
    }
}

impl Define for Or {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.a.select(true, t.b)
    }
}

impl Define for Not {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.x.select(false, true)
    }
}

macro_rules! syntax {
    ($($operator:ident)*) => { paste! { $(
        impl<'g, S: Shape, T: SameAxes<S>> std::ops::[<Bit $operator>]<Tensor<'g, T, bool>> for Tensor<'g, S, bool> {
            type Output = Self;

            #[track_caller]
            fn [<bit $operator:lower>](self, other: Tensor<'g, T, bool>) -> Self {
                $operator.call(self.graph()).a(self).b(other.same::<S, bool>()).finish()
            }
        }
    )* }};
}

syntax!(And Or);

impl<S: Shape> std::ops::Not for Tensor<'_, S, bool> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        Not.call(self.graph()).x(self).finish()
    }
}

/// Takes `a` where the mask is true, and `b` elsewhere.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Select;

#[operator(Select, name = "select", rules)]
pub struct SelectCall<S: Shape, E: Element> {
    #[input(saved)]
    mask: Tensor<S, bool>,
    #[input]
    a: Tensor<S, E>,
    #[input]
    b: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for Select {
    fn need(&self, slot: &str) -> Need {
        if slot == "mask" { Need::default() } else { Need::masked("mask", (slot == "b").into()) }
    }

    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }

    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

#[doc(hidden)]
impl Kernel for Select {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        share_order([s.a, s.b, s.mask, s.y]);
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (element, mask, a, b, y) = (t.y.element(), t.mask.read(), t.a.read(), t.b.read(), t.y.overwrite());
        as_words!(element, |Word| binary::select::<Word>(
            cpu.engine(),
            mask,
            cast_slice(a),
            cast_slice(b),
            cast_slice_mut(y)
        ));
        Ok(())
    }
}

#[doc(hidden)]
impl BackwardKernel for Select {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        binary::select_backward(cpu.engine(), t.mask.read(), t.y.grad(), t.a.grad_target(), t.b.grad_target());
        Ok(())
    }
}

cuda_kernel!([Select] {
    init(_, s, _) -> usize { let count = s.y.count(); share_order([s.a, s.b, s.mask, s.y]); count }
    forward(&count, t, cuda) {
        let bytes = t.y.element().bytes();
        launch!(cuda, ELEMENTWISE.choose, cuda.grid(count); t.mask.read(), t.a.read(), t.b.read(), t.y.overwrite(), bytes, count)
    }
    backward(&count, t, cuda) {
        let (da, db) = (t.a.grad_target(), t.b.grad_target());
        launch!(cuda, ELEMENTWISE.choose_backward, cuda.grid(count); t.mask.read(), t.y.grad(), da, db, count)
    }
});

wgpu_kernel!([Select] {
    init(_, s, _) -> () { share_order([s.a, s.b, s.mask, s.y]) }
    forward(_, t, wgpu) {
        let (own, y) = (wgpu.kernel("choose").read("mask", t.mask.values()), t.y.out());
        own.read("a", t.a.values()).read("b", t.b.values()).write("y", y).run(y.count())
    }
    backward(_, t, wgpu) {
        let (own, da, db) = (wgpu.kernel("choose_backward").read("mask", t.mask.values()), t.a.grad_out(), t.b.grad_out());
        own.read("dy", t.y.seeds()).write("da", da).write("db", db).run(da.or(db).count())
    }
});

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// This tensor where `mask` is true, and 0 elsewhere. The mask's axes stand at `places` among this tensor's.
    ///
    /// A layer puts it before the projection of an input that has padding. The gradient of the projection's weight
    /// multiplies the padding by 0, which would not get rid of a NaN.
    #[track_caller]
    pub(super) fn zeroed_outside(self, mask: Tensor<'g, impl Shape, bool>, places: Vec<usize>) -> Self {
        let zero = self.graph().constant((), &[0f32]).cast::<E>().broadcast_like(self);
        mask.spread(places, self.dims()).select(self, zero)
    }

    /// Takes `a` where this mask is true, and `b` elsewhere. Each is a tensor with the mask's axes, or a number.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// # let g = GraphBuilder::new();
    /// let x = g.constant([4], &[1f32, 2., 3., 4.]);
    /// let y = (x.greater(1.0) & !x.equal(3.0)).select(x, 0.0).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert_eq!(*session.predict(&Feed::new(), y)?, [0., 2., 0., 4.]);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn select<F: Element>(self, a: impl Alike<'g, S, F>, b: impl Alike<'g, S, F>) -> Tensor<'g, S, F>
    where
        E: SameElement<bool>,
    {
        Select.call(self.graph()).mask(self.same::<S, bool>()).a(self.alike(a)).b(self.alike(b)).finish()
    }
}
