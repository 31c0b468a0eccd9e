//! Functions of two tensors with the same axes, element by element. Broadcasting is explicit.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};
use paste::paste;
use slotgrad_kernels::binary::{self, Binary};

use super::PowScalar;
use super::fold::Merge;
use super::support::*;
use super::syntax::{FloatOperand, TensorOrNumber};
use crate::task::Member;

builtin!(Add, Sub, Mul, Div, Maximum, Minimum, Pow);

/// The kernel of the function `O`.
struct BinaryKernel<O>(PhantomData<O>);

/// An operand that backward has kept, as floats. A slot that may hold integers too is lent as bytes.
fn kept<T: bytemuck::Pod>(operand: Option<&[T]>) -> Option<&[f32]> {
    operand.map(cast_slice)
}

/// Declares an operator and its kernels, given the flags of its inputs, those that backward reads, and those whose
/// gradients it writes.
macro_rules! function {
    (
        $(#[$documentation:meta])* $operator:ident $name:literal $($meaning:ident)?, $kind:ident, a($($a:tt)*), b($($b:tt)*),
        integers: $integers:expr, reads: [$($left:ident, $right:ident)?], writes: [$($first:ident)?, $($second:ident)?]
    ) => { paste! {
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, Serialize, Deserialize)]
        pub struct $operator;

        #[operator($operator, name = $name, kernel = BinaryKernel<$operator>, rules, $($meaning)?)]
        pub struct [<$operator Call>]<S: Shape, E: $kind> {
            #[input($($a)*)]
            a: Tensor<S, E>,
            #[input($($b)*)]
            b: Tensor<S, E>,
            #[output(in_place = a)]
            y: Tensor<S, E>,
        }

        impl Kernel for BinaryKernel<$operator> {
            type Op = $operator;
            type Device = Cpu;

            fn init(_: &$operator, s: Setup<Self>, _: &Cpu) -> Result<Self> {
                share_order([s.a, s.b, s.y]);
                Ok(Self(PhantomData))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                let integers: Option<binary::Integer> = $integers.filter(|_| t.y.element().is_integer());
                let (a, b, y) = (t.a.read(), t.b.read(), t.y.overwrite());
                match integers {
                    Some(function) => function.forward(cpu.engine(), a.map(cast_slice), cast_slice(b), cast_slice_mut(y)),
                    None => Binary::$operator.forward(cpu.engine(), a.map(cast_slice), Some(cast_slice(b)), cast_slice_mut(y)),
                }
                Ok(())
            }
        }

        impl BackwardKernel for BinaryKernel<$operator> {
            #[allow(unused_mut)]
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                let [a, b] = [&[][..]; 2];
                $(let [a, b] = [kept(t.$left.read().into()).unwrap_or(a), kept(t.$right.read().into()).unwrap_or(b)];)?
                Binary::$operator.backward(cpu.engine(), a, b, t.y.grad(), None$(.or(t.$first.grad_target()))?, None$(.or(t.$second.grad_target()))?);
                Ok(())
            }
        }

        cuda_kernel!([$operator] {
            init(_, s, _) -> (Map, usize) {
                let count = s.y.count();
                as_stored([s.a, s.b, s.y]);
                share_order([s.a, s.b, s.y]);
                (Map::binary(Binary::$operator, count), count)
            }
            forward((map, count), t, cuda) {
                let (is_float, y) = (t.y.element().is_float(), t.y.out());
                let (a, b) = (t.a.floats().or(y), t.b.floats());
                match is_float {
                    true => map.forward(cuda, &[a, b], y),
                    false => launch!(cuda, ELEMENTWISE.binary_integers, cuda.grid(*count); Binary::$operator as u32, a.at(), b.at(), y.at(), *count),
                }
            }
            backward((map, _), t, cuda) {
                let targets = [None$(.or(Some(t.$first.grad_out())))?, None$(.or(Some(t.$second.grad_out())))?].map(Option::unwrap_or_default);
                map.backward(cuda, &[$(t.$left.floats(), t.$right.floats())?], t.y.grad_floats(), &targets)
            }
        });

        wgpu_kernel!([$operator] {
            init(_, s, _) -> Map {
                share_order([s.a, s.b, s.y]);
                Map::binary(Binary::$operator)
            }
            forward(map, t, wgpu) {
                let y = t.y.out();
                let (a, b, integers): (_, _, Option<binary::Integer>) = (t.a.values().or(y), t.b.values(), $integers);
                match integers.filter(|_| !y.element.is_float()) {
                    Some(function) => of_two(wgpu, integer_formula(function), [a, b, y]),
                    None => map.forward(wgpu, &[a, b], y),
                }
            }
            backward(map, t, wgpu) {
                let targets = [Bound::NONE$(.or(t.$first.grad_out()))?, Bound::NONE$(.or(t.$second.grad_out()))?];
                map.backward(wgpu, &[$(t.$left.values(), t.$right.values())?], t.y.seeds(), &targets)
            }
        });
    }};
    ($(#[$documentation:meta])* $operator:ident $name:literal $meaning:ident) => {
        function! {
            $(#[$documentation])* $operator $name $meaning, Float, a(saved), b(saved), integers: None,
            reads: [a, b], writes: [a, b]
        }
    };
}

function! {
    /// `a + b`. Integers wrap around.
    Add "add", Number, a(passes_grad), b(passes_grad), integers: Some(binary::Integer::Add), reads: [], writes: [,]
}

function! {
    /// `a - b`. Integers wrap around.
    Sub "sub", Number, a(passes_grad), b(), integers: Some(binary::Integer::Sub), reads: [], writes: [, b]
}

function! {
    /// `a * b`. Integers wrap around.
    Mul "mul", Number, a(saved(for = b)), b(saved(for = a)), integers: Some(binary::Integer::Mul),
    reads: [a, b], writes: [a, b]
}

function! {
    /// `a / b`
    Div "div" derived, Float, a(saved(for = b)), b(saved), integers: None,
    reads: [a, b], writes: [a, b]
}

impl Derive for Div {
    fn derive<'g>(&self, Change { slot, t, dt, y, .. }: Change<'g, Self>) -> Results<'g, Self> {
        if slot == "a" { dt.a / t.b } else { -dt.b * y / t.b }
    }
}

function! {
    /// The larger of `a` and `b`, or NaN if either is. Equal elements get half of the gradient each.
    Maximum "maximum" defined
}

impl Define for Maximum {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.a.greater(t.b).select(t.a, t.a.less(t.b).select(t.b, midway(t.a, t.b)))
    }
}

function! {
    /// The smaller of `a` and `b`, or NaN if either is. Equal elements get half of the gradient each.
    Minimum "minimum" defined
}

impl Define for Minimum {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        t.a.less(t.b).select(t.a, t.a.greater(t.b).select(t.b, midway(t.a, t.b)))
    }
}

/// The result where neither operand wins: they are equal and share the gradient, or one is NaN.
fn midway<'g>(a: Tensor<'g, AnyShape>, b: Tensor<'g, AnyShape>) -> Tensor<'g, AnyShape> {
    a * 0.5 + b * 0.5
}

function! {
    /// `a` to the power `b`.
    Pow "pow" derived
}

impl Derive for Pow {
    fn derive<'g>(&self, Change { slot, t, dt, y, .. }: Change<'g, Self>) -> Results<'g, Self> {
        // Where a base of 0 would give 0 times infinity, the derivative is 0, which a base of 1 gives too.
        let base_unless = |is_flat| (t.a.equal(0.0) & is_flat).select(1.0, t.a);
        match slot {
            "a" => dt.a * t.b * base_unless(t.b.equal(0.0)).pow(t.b - 1.0),
            _ => dt.b * y * base_unless(t.b.greater_or_equal(0.0)).log(),
        }
    }
}

macro_rules! rules {
    ($($operator:ident: $linearity:ident),*) => {
        /// The function that `member` applies, if it is one of these.
        pub(super) fn function_of(member: Member<'_>) -> Option<Binary> {
            None$(.or(member.operator::<$operator>().map(|_| Binary::$operator)))*
        }

        $(impl Rules for $operator {
            fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
                Mixing::Apart
            }

            fn linearity(&self) -> Linearity {
                Linearity::$linearity
            }

            fn need(&self, slot: &str) -> Need {
                let other = if slot == "a" { "b" } else { "a" };
                if self.linearity() == Linearity::Product { Need::masked(other, 0) } else { Need::default() }
            }

            fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
                super::fused::elementwise(pair)
            }
        })*
    };
}

rules!(Add: Sum, Sub: Sum, Mul: Product, Div: Quotient, Maximum: Unknown, Minimum: Unknown, Pow: Unknown);

macro_rules! methods {
    ($($(#[$documentation:meta])* $operator:ident($operand:ident) $(or $twin:ident)? $(, integers: $merge:ident)? => $expected:literal;)*) => { paste! {
        impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {$(
            $(#[$documentation])*
            /// `other` is a tensor with the same axes, or a number.
            ///
            /// ```
            /// # use slotgrad::prelude::*;
            /// # let g = GraphBuilder::new();
            /// let (a, b) = (g.constant([2], &[1.0, 3.0]), g.constant([2], &[2.0, 2.0]));
            #[doc = concat!("let y = a.", stringify!([<$operator:lower>]), "(b).output();")]
            /// # let mut session = Session::inference(g.build()?).device(Device::interpreter()).build()?;
            #[doc = concat!("assert_eq!(*session.predict(&Feed::new(), y)?, ", $expected, ");")]
            /// # Result::<()>::Ok(())
            /// ```
            #[track_caller]
            pub fn [<$operator:lower>](self, other: impl $operand<'g, S, E>) -> Self {
                let other = other.term();
                $(if let Some(value) = other.number() {
                    return self.apply($twin::new(value)).typed();
                })?
                $(if E::TYPE.is_integer() {
                    let _caller = self.graph().for_caller();
                    return Self::assume(Merge::$merge.apply(self.erase(), other.beside(self).erase()));
                })?
                self.apply($operator).bind("b", other.beside(self)).typed()
            }
        )*}
    }};
}

methods! {
    /// The larger of each pair of elements, or NaN if either is.
    Maximum(TensorOrNumber), integers: Max => "[2.0f32, 3.0]";
    /// The smaller of each pair of elements, or NaN if either is.
    Minimum(TensorOrNumber), integers: Min => "[1.0f32, 2.0]";
    /// Each element to the power of the other.
    Pow(FloatOperand) or PowScalar => "[1.0f32, 9.0]";
}
