//! Quotients, remainders and the logic of bits, which no formula of rounded operators gives exactly.

use bytemuck::{cast_slice, cast_slice_mut};
use slotgrad_kernels::binary;

use super::arithmetic::{Add, Sub};
use super::compare::{Equal, Less, NotEqual};
use super::support::*;
use super::syntax::TensorOrNumber;

builtin!(Exact);

/// A function of two tensors. Only the remainder takes floats. An integer that is divided by 0 gives 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Exact {
    /// What is left by the quotient, with the sign of `a`.
    Remainder,
    /// Rounded toward 0.
    Quotient,
    And,
    Or,
    Xor,
}

#[operator(Exact, name = "exact_arithmetic", rules, no_grad)]
pub(crate) struct ExactCall<S: Shape, E: Number> {
    #[input]
    a: Tensor<S, E>,
    #[input]
    b: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

impl Rules for Exact {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let element = s.a.element();
        ensure!(*self == Self::Remainder || element.is_integer(), Binding, "`{self:?}` takes integers, not {element}");
        Ok(())
    }

    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

impl Kernel for Exact {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        share_order([s.a, s.b, s.y]);
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (is_float, a, b, y) = (t.y.element().is_float(), t.a.read(), t.b.read(), t.y.overwrite());
        if is_float {
            binary::remainder(cpu.engine(), cast_slice(a), cast_slice(b), cast_slice_mut(y));
            return Ok(());
        }
        self.of_integers().forward(cpu.engine(), Some(cast_slice(a)), cast_slice(b), cast_slice_mut(y));
        Ok(())
    }
}

impl Exact {
    fn of_integers(self) -> binary::Integer {
        match self {
            Self::Remainder => binary::Integer::Remainder,
            Self::Quotient => binary::Integer::Quotient,
            Self::And => binary::Integer::And,
            Self::Or => binary::Integer::Or,
            Self::Xor => binary::Integer::Xor,
        }
    }
}

cuda_kernel!([Exact] {
    init(&op, s, _) -> Exact { share_order([s.a, s.b, s.y]); op }
    forward(&function, t, cuda) {
        let (is_float, y) = (t.a.element().is_float(), t.y.overwrite());
        // A tensor of either kind of number is lent as its bytes.
        let count = y.count() / if is_float { size_of::<f32>() } else { size_of::<i64>() };
        launch!(cuda, ELEMENTWISE.exact, cuda.grid(count); function as u32, is_float, t.a.read(), t.b.read(), y, count)
    }
});

wgpu_kernel!([Exact] {
    init(&op, s, _) -> Exact { share_order([s.a, s.b, s.y]); op }
    forward(function, t, wgpu) {
        let formula = if t.a.element().is_float() { "remainder(left, right)" } else { integer_formula(function.of_integers()) };
        of_two(wgpu, formula, [t.a.values(), t.b.values(), t.y.out()])
    }
});

impl<'g> AnyTensor<'g> {
    /// The same integers, of which a 0 is an error of the step.
    pub(crate) fn as_divisor(self) -> Self {
        let zeros = self.with(Equal, self.number(0)).flags().refused(Index::Divisor);
        self.with(Add, zeros.erase().converted(self.element()))
    }

    /// The remainder with the sign of this tensor.
    pub(crate) fn truncated_remainder(self, divisor: Self) -> Self {
        if self.element().is_integer() {
            return self.with(Exact::Remainder, divisor.as_divisor());
        }
        let (a, b) = (self.floats(), divisor.floats());
        let exact = a.erase().with(Exact::Remainder, b).floats();
        let quotient = ((a - exact) / b).round();
        let has_quotient = quotient.is_finite() & b.is_finite();
        let formula = a - has_quotient.select(quotient, 0.0) * has_quotient.select(b, 0.0);
        exact.with_slope_of(formula).erase().converted(self.element())
    }

    /// The remainder with the sign of the divisor.
    pub(crate) fn floored_remainder(self, divisor: Self) -> Self {
        let (rest, zeros) = (self.truncated_remainder(divisor), self.number(0));
        let [is_below, is_divisor_below] = [rest, divisor].map(|own| own.with(Less, zeros).flags());
        let is_wrong_side = rest.with(NotEqual, zeros).flags() & is_below.select(!is_divisor_below, is_divisor_below);
        is_wrong_side.choose(rest.with(Add, divisor), rest)
    }

    /// The quotient, rounded down.
    pub(crate) fn floored_quotient(self, divisor: Self) -> Self {
        let rest = self.floored_remainder(divisor);
        if self.element().is_integer() {
            let is_lower = rest.with(NotEqual, self.truncated_remainder(divisor));
            return self.with(Exact::Quotient, divisor).with(Sub, is_lower.converted(self.element()));
        }
        let (a, b, rest) = (self.floats(), divisor.floats(), rest.floats());
        let quotient = rest.is_finite().select(((a - rest) / b).round(), (a / b).floor());
        quotient.erase().converted(self.element())
    }
}

macro_rules! methods {
    ($($(#[$documentation:meta])* $method:ident: $bound:ident = $function:expr, $line:literal => $y:literal;)*) => {$(
        $(#[$documentation])*
        /// `other` is a tensor with the same axes, or a number.
        #[doc = listing!(; $line => $y)]
        #[track_caller]
        pub fn $method(self, other: impl TensorOrNumber<'g, S, E>) -> Self
        where
            E: $bound,
        {
            let (_caller, function): (_, fn(_, AnyTensor<'g>) -> _) = (self.graph().for_caller(), $function);
            Self::assume(function(self.erase(), other.term().beside(self).erase()))
        }
    )*};
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    methods! {
        /// The quotient, rounded down: Python's `//`. To divide an integer by 0 is an error of the step.
        floor_divide: Number = AnyTensor::floored_quotient, "let y = g.constant([2], &[7, -7]).floor_divide(2);" => "[3., -4.]";
        /// The remainder with the sign of the divisor: Python's `%`. To divide an integer by 0 is an error of the step.
        remainder: Number = AnyTensor::floored_remainder, "let y = g.constant([2], &[7, -7]).remainder(3);" => "[1., 2.]";
        /// The remainder with the sign of this tensor: Rust's `%`. To divide an integer by 0 is an error of the step.
        fmod: Number = AnyTensor::truncated_remainder, "let y = g.constant([2], &[7f32, -7.]).fmod(3);" => "[1., -1.]";
        /// The bits that both have.
        bitwise_and: Integer = |a: AnyTensor<'g>, b| a.with(Exact::And, b), "let y = g.constant((), &[6]).bitwise_and(3);" => "[2.]";
        /// The bits that either has.
        bitwise_or: Integer = |a: AnyTensor<'g>, b| a.with(Exact::Or, b), "let y = g.constant((), &[6]).bitwise_or(3);" => "[7.]";
        /// The bits that only one of the two has.
        bitwise_xor: Integer = |a: AnyTensor<'g>, b| a.with(Exact::Xor, b), "let y = g.constant((), &[6]).bitwise_xor(3);" => "[5.]";
    }
}
