//! An element that is known before any step: a number, or a formula of the variable sizes.
//!
//! Each operation gives `None` where its result is no such formula. The tensor is then known only when it is computed.

use slotgrad_kernels::Engine;
use slotgrad_kernels::unary::Unary;

use crate::ElementType;
use crate::ops::exact::Exact;
use crate::ops::formula::Formula;
use crate::ops::rounding::Rounding;

#[derive(Clone, PartialEq)]
pub(super) enum Number {
    /// An integer, or a truth as 0 or 1.
    Whole(Formula),
    Real(f32),
    /// A float that follows the sizes: the first formula over the second, which is not negative. It is exact, where `f32`
    /// would be rounded.
    Ratio(Formula, Formula),
}

/// A float counts as a fraction if that has no larger denominator.
const FINEST: i64 = 1024;

/// 1 where `formula` is above 0, and 0 elsewhere.
fn is_positive(formula: Formula) -> Formula {
    formula.at_least(0).at_most(1)
}

/// Rounded toward 0, for a divisor that is not negative.
fn truncated(a: &Formula, b: &Formula) -> Formula {
    a.at_least(0).over(b) - (-a.clone()).at_least(0).over(b)
}

impl Number {
    pub fn whole(&self) -> Option<&Formula> {
        if let Self::Whole(formula) = self { Some(formula) } else { None }
    }

    pub fn real(&self) -> Option<f32> {
        if let Self::Real(value) = self { Some(*value) } else { None }
    }

    pub fn is_simple(&self) -> bool {
        match self {
            Self::Whole(formula) => formula.is_simple(),
            Self::Real(_) => true,
            Self::Ratio(a, b) => a.is_simple() && b.is_simple(),
        }
    }

    fn truth(holds: bool) -> Self {
        Self::Whole(i64::from(holds).into())
    }

    fn of_ratio(a: Formula, b: Formula) -> Self {
        a.number().zip(b.number()).map_or(Self::Ratio(a, b), |(a, b)| Self::Real((a as f64 / b as f64) as f32))
    }

    pub fn ratio(&self) -> Option<(Formula, Formula)> {
        match self {
            Self::Whole(formula) => Some((formula.clone(), 1.into())),
            Self::Ratio(a, b) => Some((a.clone(), b.clone())),
            &Self::Real(value) => (1..=FINEST).find_map(|below| {
                let above = (f64::from(value) * below as f64).round();
                (above.abs() < 1e9 && (above / below as f64) as f32 == value)
                    .then(|| ((above as i64).into(), below.into()))
            }),
        }
    }

    pub fn convert(&self, to: ElementType) -> Option<Self> {
        let whole = |formula: Formula| match (formula.number(), to) {
            (Some(number), ElementType::I32) => Some(Self::Whole(i64::from(number as i32).into())),
            (Some(number), ElementType::U8) => Some(Self::Whole(i64::from(number as u8).into())),
            (None, ElementType::U8) => None,
            _ => Some(Self::Whole(formula)),
        };
        match (self, to) {
            (&Self::Real(value), ElementType::F16) => Some(Self::Real(half::f16::from_f32(value).into())),
            (&Self::Real(value), ElementType::Bf16) => Some(Self::Real(half::bf16::from_f32(value).into())),
            (&Self::Real(value), ElementType::I64) => whole((value as i64).into()),
            (Self::Real(_) | Self::Ratio(..), ElementType::F32) => Some(self.clone()),
            (Self::Ratio(a, b), ElementType::I64) => whole(truncated(a, b)),
            (Self::Real(value), ElementType::Bool) => Some(Self::truth(*value != 0.0)),
            (_, ElementType::Bool) => Some(Self::Whole(Formula::from(1) - self.equal(&Self::truth(false))?.whole()?)),
            (Self::Whole(formula), _) if to.is_integer() => whole(formula.clone()),
            (Self::Whole(formula), _) => Self::of_ratio(formula.clone(), 1.into()).convert(to),
            _ => None,
        }
    }

    /// Applies one of three functions: to two integers, to two plain floats, or else to two fractions.
    fn either(
        &self,
        other: &Self,
        wholes: impl FnOnce(&Formula, &Formula) -> Option<Self>,
        reals: impl FnOnce(f32, f32) -> Self,
        ratios: impl FnOnce([Formula; 4]) -> Option<Self>,
    ) -> Option<Self> {
        match (self, other) {
            (Self::Whole(a), Self::Whole(b)) => wholes(a, b),
            (Self::Real(a), Self::Real(b)) => Some(reals(*a, *b)),
            _ => self.ratio().zip(other.ratio()).and_then(|((a, b), (c, d))| ratios([a, b, c, d])),
        }
    }

    pub fn add(&self, other: &Self) -> Option<Self> {
        self.either(
            other,
            |a, b| Some(Self::Whole(a + b)),
            |a, b| Self::Real(a + b),
            |[a, b, c, d]| Some(Self::of_ratio(a * &d + c * &b, b * d)),
        )
    }

    pub fn sub(&self, other: &Self) -> Option<Self> {
        self.either(
            other,
            |a, b| Some(Self::Whole(a - b)),
            |a, b| Self::Real(a - b),
            |[a, b, c, d]| Some(Self::of_ratio(a * &d - c * &b, b * d)),
        )
    }

    pub fn mul(&self, other: &Self) -> Option<Self> {
        self.either(
            other,
            |a, b| Some(Self::Whole(a * b)),
            |a, b| Self::Real(a * b),
            |[a, b, c, d]| Some(Self::of_ratio(a * c, b * d)),
        )
    }

    pub fn div(&self, other: &Self) -> Option<Self> {
        let ratios = |[a, b, c, d]: [Formula; 4]| match c.number() {
            Some(0) => None,
            Some(..0) => Some(Self::of_ratio(-a * d, -b * c)),
            _ => c.is_never_negative().then(|| Self::of_ratio(a * d, b * c)),
        };
        self.either(other, |_, _| None, |a, b| Self::Real(a / b), ratios)
    }

    pub fn less(&self, other: &Self) -> Option<Self> {
        let wholes = |a: &Formula, b: &Formula| match (a.number(), b.number()) {
            (Some(a), Some(b)) => Some(Self::truth(a < b)),
            // The difference from the ends of `i64` would wrap around.
            (Some(end), _) | (_, Some(end)) if end.unsigned_abs() > 1 << 62 => {
                Some(Self::truth((end < 0) == a.number().is_some()))
            }
            _ => Some(Self::Whole(is_positive(b - a))),
        };
        self.either(other, wholes, |a, b| Self::truth(a < b), |[a, b, c, d]| wholes(&(a * d), &(c * b)))
    }

    pub fn equal(&self, other: &Self) -> Option<Self> {
        if let (Self::Real(a), Self::Real(b)) = (self, other) {
            return Some(Self::truth(a == b));
        }
        Some(Self::Whole(Formula::from(1) - self.less(other)?.whole()? - other.less(self)?.whole()?))
    }

    /// `a` where this truth holds, and `b` elsewhere.
    pub fn choose(&self, a: &Self, b: &Self) -> Option<Self> {
        let truth = self.whole()?;
        if let Some(number) = truth.number() {
            return Some(if number != 0 { a } else { b }.clone());
        }
        let ((x, below), (y, other)) = (a.ratio()?, b.ratio()?);
        let (x, y, below) = (x * &other, y * &below, below * other);
        let chosen = match Some(self) {
            own if own == b.less(a).as_ref() => x.at_least(y),
            own if own == a.less(b).as_ref() => x.at_most(y),
            _ => truth * (x - &y) + y,
        };
        Some(if a.whole().is_some() { Self::Whole(chosen) } else { Self::of_ratio(chosen, below) })
    }

    pub fn exact(&self, other: &Self, function: Exact) -> Option<Self> {
        let wholes = |a: &Formula, b: &Formula| {
            let formula = match (function, a.number().zip(b.number())) {
                (Exact::Quotient | Exact::Remainder, _) if b.number() == Some(0) => return None,
                (Exact::Quotient, Some((a, b))) => a.wrapping_div(b).into(),
                (Exact::Remainder, Some((a, b))) => a.wrapping_rem(b).into(),
                (Exact::And, Some((a, b))) => (a & b).into(),
                (Exact::Or, Some((a, b))) => (a | b).into(),
                (Exact::Xor, Some((a, b))) => (a ^ b).into(),
                (Exact::Quotient | Exact::Remainder, None) => {
                    let (sign, magnitude) = match b.is_never_negative() {
                        true => (1.into(), b.clone()),
                        false => (is_positive(b.clone()) * 2 - 1, b.at_least(-b.clone())),
                    };
                    let quotient = truncated(a, &magnitude) * sign;
                    if function == Exact::Quotient { quotient } else { a - quotient * b }
                }
                _ => return None,
            };
            Some(Self::Whole(formula))
        };
        self.either(other, wholes, |a, b| Self::Real(a % b), |_| None)
    }

    pub fn round(&self, rounding: Rounding) -> Option<Self> {
        if let &Self::Real(value) = self {
            let functions =
                [(Rounding::Floor, value.floor()), (Rounding::Ceil, value.ceil()), (Rounding::Trunc, value.trunc())];
            return Some(Self::Real(
                functions.into_iter().find(|own| own.0 == rounding).map_or(value.round_ties_even(), |own| own.1),
            ));
        }
        let (a, b) = self.ratio()?;
        let whole = match rounding {
            Rounding::Floor => a.over(b),
            Rounding::Ceil => (a + &b - 1).over(b),
            Rounding::Trunc => truncated(&a, &b),
            Rounding::Round => return None,
        };
        Some(Self::of_ratio(whole, 1.into()))
    }

    /// A kernel's function of a plain float.
    pub fn apply(&self, function: Unary) -> Option<Self> {
        let mut value = [self.real()?];
        function.forward(&Engine::reference(), None, &mut value);
        Some(Self::Real(value[0]))
    }
}
