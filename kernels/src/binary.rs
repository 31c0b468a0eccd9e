//! Functions of two or three tensors of one length, element by element.

mod reference;
mod tuned;

use crate::lengths::assert_lengths;
use crate::simd::dispatch;
use crate::split::Pieces;
use crate::{Engine, Store, Target};

/// A function of two numbers, `a` and `b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// `a + b`
    Add,
    /// `a - b`
    Sub,
    /// `a b`
    Mul,
    /// `a / b`
    Div,
    /// The larger, or NaN if either is. Equal operands get half of the gradient each.
    Maximum,
    /// The smaller, or NaN if either is. Equal operands get half of the gradient each.
    Minimum,
    /// `a` to the power `b`.
    Pow,
}

/// One of the two arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// `a`
    Left,
    /// `b`
    Right,
}

impl Binary {
    /// Whether the gradient of `operand` needs `a`, and whether it needs `b`.
    pub fn reads(self, operand: Operand) -> [bool; 2] {
        match (self, operand) {
            (Self::Add | Self::Sub, _) => [false, false],
            (Self::Mul | Self::Div, Operand::Left) => [false, true],
            (Self::Mul, Operand::Right) => [true, false],
            _ => [true, true],
        }
    }

    /// `y = f(a, b)`. `y` holds an operand that is not given.
    pub fn forward(self, engine: &Engine, a: Option<&[f32]>, b: Option<&[f32]>, y: &mut [f32]) {
        assert_lengths!(y.len() => a, b);
        if engine.is_reference() { reference::forward(self, a, b, y) } else { tuned::forward(engine, self, a, b, y) }
    }

    /// The gradients of both operands. An operand that neither gradient [reads](Self::reads) is ignored.
    pub fn backward(self, engine: &Engine, a: &[f32], b: &[f32], dy: &[f32], da: Option<Target>, db: Option<Target>) {
        let [left, right] = [Operand::Left, Operand::Right].map(|operand| self.reads(operand));
        let is_read = |which: usize| da.is_some() && left[which] || db.is_some() && right[which];
        let (a, b) = (is_read(0).then_some(a), is_read(1).then_some(b));
        assert_lengths!(dy.len() => a, b, da, db);
        if !engine.is_reference() {
            return tuned::backward(engine, self, [a, b], dy, da, db);
        }
        for (operand, gradient) in [(Operand::Left, da), (Operand::Right, db)] {
            if let Some(gradient) = gradient {
                reference::backward(self, operand, [a, b], dy, gradient);
            }
        }
    }
}

/// A relation between two numbers. With NaN, only `NotEqual` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    /// `a > b`
    Greater,
    /// `a < b`
    Less,
    /// `a >= b`
    GreaterOrEqual,
    /// `a <= b`
    LessOrEqual,
    /// `a == b`
    Equal,
    /// `a != b`
    NotEqual,
}

impl Comparison {
    /// Sets `y` to 1 where the relation holds, and to 0 elsewhere.
    pub fn forward<T: Copy + PartialOrd + Sync>(self, engine: &Engine, a: &[T], b: &[T], y: &mut [u8]) {
        match self {
            Self::Greater => Self::Less.forward(engine, b, a, y),
            Self::GreaterOrEqual => Self::LessOrEqual.forward(engine, b, a, y),
            Self::Less => combine(engine, a, b, y, |a, b| u8::from(a < b)),
            Self::LessOrEqual => combine(engine, a, b, y, |a, b| u8::from(a <= b)),
            Self::Equal => combine(engine, a, b, y, |a, b| u8::from(a == b)),
            Self::NotEqual => combine(engine, a, b, y, |a, b| u8::from(a != b)),
        }
    }
}

/// Arithmetic on integers, which wraps around on overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Integer {
    /// `a + b`
    Add,
    /// `a - b`
    Sub,
    /// `a b`
    Mul,
    /// `a / b`, rounded toward 0. It is 0 if `b` is.
    Quotient,
    /// What that quotient leaves. It is 0 if `b` is.
    Remainder,
    /// The bits that both have.
    And,
    /// The bits that either has.
    Or,
    /// The bits that only one has.
    Xor,
}

impl Integer {
    /// `y = f(a, b)`. Without `a`, `y` holds it.
    pub fn forward(self, engine: &Engine, a: Option<&[i64]>, b: &[i64], y: &mut [i64]) {
        let function = move |a: i64, b| match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Quotient | Self::Remainder if b == 0 => 0,
            Self::Quotient => a.wrapping_div(b),
            Self::Remainder => a.wrapping_rem(b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
        };
        assert_lengths!(y.len() => b);
        match a {
            Some(a) => combine(engine, a, b, y, function),
            None => Pieces::flat(engine, y.len(), 1)
                .run((b, y), |_, (b, y)| y.iter_mut().zip(b).for_each(|(y, &b)| *y = function(*y, b))),
        }
    }
}

/// The exact remainder of `a / b`, with the sign of `a`.
pub fn remainder(engine: &Engine, a: &[f32], b: &[f32], y: &mut [f32]) {
    combine(engine, a, b, y, |a, b| a % b);
}

/// Sets `y` to 1 where both are true, and to 0 elsewhere.
pub fn and(engine: &Engine, a: &[u8], b: &[u8], y: &mut [u8]) {
    combine(engine, a, b, y, |a, b| u8::from(a.min(b) != 0));
}

/// Sets `y` to 1 where either is true, and to 0 elsewhere.
pub fn or(engine: &Engine, a: &[u8], b: &[u8], y: &mut [u8]) {
    combine(engine, a, b, y, |a, b| u8::from(a | b != 0));
}

/// Sets `y` to 1 where `x` is false, and to 0 elsewhere.
pub fn not(engine: &Engine, x: &[u8], y: &mut [u8]) {
    combine(engine, x, x, y, |x, _| u8::from(x == 0));
}

/// Takes `a` where `condition` is true, and `b` elsewhere.
pub fn select<T: Copy + Send + Sync>(engine: &Engine, condition: &[u8], a: &[T], b: &[T], y: &mut [T]) {
    assert_lengths!(y.len() => condition, a, b);
    Pieces::flat(engine, y.len(), 1).run((condition, a, b, y), |_, (condition, a, b, y)| {
        dispatch!(engine.isa(), |_simd| {
            for (((y, &condition), &a), &b) in y.iter_mut().zip(condition).zip(a).zip(b) {
                *y = if condition != 0 { a } else { b };
            }
        })
    });
}

/// Sends each element of `dy` to the operand that [`select`] took, and 0 to the other.
pub fn select_backward(engine: &Engine, condition: &[u8], dy: &[f32], da: Option<Target>, db: Option<Target>) {
    assert_lengths!(dy.len() => condition, da, db);
    Pieces::flat(engine, dy.len(), 1).run((condition, dy, da, db), |_, (condition, dy, da, db)| {
        for (taken, gradient) in [(true, da), (false, db)] {
            let Some(Target { values, store }) = gradient else { continue };
            dispatch!(engine.isa(), |_simd| {
                for ((slot, &condition), &dy) in values.iter_mut().zip(condition).zip(dy) {
                    let share = if (condition != 0) == taken { dy } else { 0.0 };
                    *slot = if store == Store::Add { *slot + share } else { share };
                }
            });
        }
    });
}

/// Exact functions need no reference: one plain loop, which the compiler vectorises, serves every engine.
fn combine<T: Copy + Sync, R: Send>(engine: &Engine, a: &[T], b: &[T], y: &mut [R], f: impl Fn(T, T) -> R + Sync) {
    assert_lengths!(y.len() => a, b);
    Pieces::flat(engine, y.len(), 1).run((a, b, y), |_, (a, b, y)| {
        dispatch!(engine.isa(), |_simd| {
            for ((y, &a), &b) in y.iter_mut().zip(a).zip(b) {
                *y = f(a, b);
            }
        })
    });
}
