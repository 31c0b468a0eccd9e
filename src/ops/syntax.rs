//! `+`, `-`, `*` and `/` between a tensor and another tensor or a number.

use paste::paste;

use super::arithmetic::{Add, Div, Mul, Sub};
use super::support::*;
use super::unary::{AddScalar, DivScalar, MulScalar, SubScalar};
use crate::task::DynOperator;

/// What arithmetic takes beside a tensor with the axes `S` and elements `E`: another like it, an integer, or an `f32` if
/// the tensor holds floating-point numbers.
#[diagnostic::on_unimplemented(
    message = "arithmetic on a tensor of `{E}` takes no `{Self}`: convert a number with `as f32`, or a mask with `to_f32()`",
    label = "a tensor, an `f32` or an integer is needed here",
    note = "a tensor is `Copy`, so it is passed without `&`; several numbers become one with `g.constant(..)`"
)]
pub trait TensorOrNumber<'g, S, E> {
    #[doc(hidden)]
    fn term(self) -> Term<'g>;
}

/// A [`TensorOrNumber`] whose types have been checked.
pub enum Term<'g> {
    Tensor(AnyTensor<'g>),
    Fraction(f32),
    Whole(i128),
}

impl<'g, S: Shape, E: Number, T: SameAxes<S>, F: SameElement<E>> TensorOrNumber<'g, S, E> for Tensor<'g, T, F> {
    fn term(self) -> Term<'g> {
        Term::Tensor(self.erase())
    }
}

impl<'g, S, E: Float> TensorOrNumber<'g, S, E> for f32 {
    fn term(self) -> Term<'g> {
        Term::Fraction(self)
    }
}

macro_rules! whole_numbers {
    ($($type:ty)*) => {$(
        impl<'g, S, E: Number> TensorOrNumber<'g, S, E> for $type {
            fn term(self) -> Term<'g> {
                Term::Whole(self as i128)
            }
        }
    )*};
}

whole_numbers!(i32 i64 u8 u32 u64 usize);

/// A [`TensorOrNumber`] beside a tensor of floating-point numbers. With `E: Float` on the operator instead, the compiler would only
/// say that it cannot divide.
#[diagnostic::on_unimplemented(
    message = "this operation needs floating-point numbers, but the tensor holds `{E}`: convert it with `to_f32()`",
    label = "wrong element type",
    note = "integers are divided with `floor_divide` and `remainder`"
)]
pub trait FloatOperand<'g, S, E>: TensorOrNumber<'g, S, E> {}

impl<'g, S, E: Float, R: TensorOrNumber<'g, S, E>> FloatOperand<'g, S, E> for R {}

impl<'g> Term<'g> {
    /// The number, if this is one.
    pub(super) fn number(&self) -> Option<f32> {
        match *self {
            Self::Tensor(_) => None,
            Self::Fraction(value) => Some(value),
            Self::Whole(value) => Some(value as f32),
        }
    }

    /// A tensor with the sizes and the element type of `x`.
    #[track_caller]
    pub(super) fn beside<S: Shape, E: Element>(self, x: Tensor<'g, S, E>) -> Tensor<'g, S, E> {
        let one = match self {
            Self::Tensor(tensor) => return Tensor::assume(tensor),
            Self::Fraction(value) => x.graph().constant((), &[value]).cast(),
            Self::Whole(value) if E::TYPE.is_float() => x.graph().constant((), &[value as f32]).cast(),
            Self::Whole(value) if fits(value, E::TYPE) => x.graph().constant((), &[value as i64]).cast(),
            Self::Whole(value) => {
                let message = format!("{value} lies outside the range of {}: convert the tensor first", E::TYPE);
                return x.fail(ErrorKind::Setting, message);
            }
        };
        one.broadcast_like(x)
    }
}

fn fits(value: i128, integers: ElementType) -> bool {
    match integers {
        ElementType::U8 => u8::try_from(value).is_ok(),
        ElementType::I32 => i32::try_from(value).is_ok(),
        _ => i64::try_from(value).is_ok(),
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// Applies an operator of two tensors, or its twin that has the number as an attribute.
    #[track_caller]
    fn combined<O: Into<DynOperator>>(
        self,
        other: Term<'g>,
        binary: impl Into<DynOperator>,
        twin: fn(f32) -> O,
    ) -> Self {
        // In a trace a number is data: as an attribute, each new value would need a new plan. A narrower type than `f32`
        // would round it, though.
        let is_data = !E::TYPE.is_float() || (self.graph().tracing().is_some() && E::TYPE == ElementType::F32);
        match other.number() {
            Some(value) if !is_data => self.apply(twin(value)).typed(),
            _ => self.apply(binary).bind("b", other.beside(self)).typed(),
        }
    }
}

macro_rules! syntax {
    ($($operator:ident: $bound:ident, |$x:ident, $value:ident| $from_the_left:expr;)*) => { paste! { $(
        impl<'g, S: Shape, E: Element, R: $bound<'g, S, E>> std::ops::$operator<R> for Tensor<'g, S, E> {
            type Output = Self;

            #[track_caller]
            fn [<$operator:lower>](self, other: R) -> Self {
                self.combined(other.term(), $operator, [<$operator Scalar>]::new)
            }
        }

        impl<'g, S: Shape, E: Element, R: $bound<'g, S, E>> std::ops::[<$operator Assign>]<R> for Tensor<'g, S, E> {
            #[track_caller]
            fn [<$operator:lower _assign>](&mut self, other: R) {
                *self = std::ops::$operator::[<$operator:lower>](*self, other);
            }
        }

        // A literal on the left must have one candidate, or the compiler could not tell the type of the result.
        syntax!(@left $operator, f32 [E: Float] E, |$x, $value| $from_the_left);
        syntax!(@left $operator, i32 [E: Float] E, |$x, $value| $from_the_left);
        syntax!(@decoys $operator, f64 i64 u32 u64 usize);
    )* }};
    (@left $operator:ident, $number:ty [$($parameter:tt)*] $element:ty, |$x:ident, $value:ident| $result:expr) => { paste! {
        impl<'g, S: Shape, $($parameter)*> std::ops::$operator<Tensor<'g, S, $element>> for $number {
            type Output = Tensor<'g, S, $element>;

            #[track_caller]
            fn [<$operator:lower>](self, $x: Self::Output) -> Self::Output {
                let $value = self;
                $result
            }
        }
    }};
    (@decoys $operator:ident, $($number:ty)*) => { paste! { $(
        #[doc(hidden)]
        impl<'g, S> std::ops::$operator<Tensor<'g, S>> for $number
        where
            &'g $number: OnTheLeft<$number>,
        {
            type Output = Tensor<'g, S>;

            fn [<$operator:lower>](self, _: Self::Output) -> Self::Output {
                unreachable!("nothing meets the bound")
            }
        }
    )* }};
}

#[diagnostic::on_unimplemented(
    message = "a number on the left of a tensor is an `f32`: convert this `{Number}` with `as f32`",
    label = "the number has another type",
    note = "on the right of a tensor, an integer needs no conversion"
)]
pub trait OnTheLeft<Number> {}

syntax! {
    Add: TensorOrNumber, |x, value| x + value;
    Sub: TensorOrNumber, |x, value| std::ops::Add::add(x.neg(), value);
    Mul: TensorOrNumber, |x, value| x * value;
    Div: FloatOperand, |x, value| std::ops::Mul::mul(x.pow_scalar(-1.0), value);
}

syntax!(@left Add, i64 [] i64, |x, value| x + value);
syntax!(@left Sub, i64 [] i64, |x, value| x.filled(value) - x);
syntax!(@left Mul, i64 [] i64, |x, value| x * value);
