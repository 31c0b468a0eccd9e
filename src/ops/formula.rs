//! Whole numbers that follow from variable sizes, such as the length of every third position.
//!
//! A formula is a polynomial in a normal form. So formulas that differ only in how they were written are equal, and one in
//! which the sizes cancel is a plain number. Arithmetic wraps around, as that of a tensor of `i64` does.

use std::collections::BTreeMap;
use std::ops::{Add, Mul, Neg, Sub};

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{bail, ensure};

/// A sum of terms, in the order of their factors. Each term is a product of factors, in order, and a number that is not 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Formula(pub Vec<(Vec<Factor>, i64)>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Factor {
    /// The size at this position among those that the formula is given.
    Size(usize),
    /// A quotient, rounded down.
    Quotient(Formula, Formula),
    Largest(Vec<Formula>),
    Smallest(Vec<Formula>),
}

/// A product with more terms than this is not multiplied out.
const MOST_TERMS: usize = 64;

impl From<i64> for Formula {
    fn from(number: i64) -> Self {
        Self::of_terms([(Vec::new(), number)])
    }
}

impl From<Factor> for Formula {
    fn from(factor: Factor) -> Self {
        Self(vec![(vec![factor], 1)])
    }
}

impl From<&Formula> for Formula {
    fn from(formula: &Formula) -> Self {
        formula.clone()
    }
}

impl Formula {
    fn of_terms(terms: impl IntoIterator<Item = (Vec<Factor>, i64)>) -> Self {
        let mut sums = BTreeMap::<_, i64>::new();
        for (mut factors, times) in terms {
            factors.sort();
            let sum = sums.entry(factors).or_default();
            *sum = sum.wrapping_add(times);
        }
        Self(sums.into_iter().filter(|(_, times)| *times != 0).collect())
    }

    /// Its value, if that depends on no size.
    pub fn number(&self) -> Option<i64> {
        match &self.0[..] {
            [] => Some(0),
            [(factors, number)] if factors.is_empty() => Some(*number),
            _ => None,
        }
    }

    /// The factor that it consists of, if it is nothing more.
    pub fn factor(&self) -> Option<&Factor> {
        if let [(factors, 1)] = &self.0[..] { factors.first().filter(|_| factors.len() == 1) } else { None }
    }

    /// Whether it is 0 or more at all sizes, as far as its form shows.
    pub fn is_never_negative(&self) -> bool {
        let factor = |factor: &Factor| match factor {
            Factor::Size(_) => true,
            Factor::Quotient(a, b) => a.is_never_negative() && b.is_never_negative(),
            Factor::Largest(all) => all.iter().any(Self::is_never_negative),
            Factor::Smallest(all) => all.iter().all(Self::is_never_negative),
        };
        self.0.iter().all(|(factors, times)| *times > 0 && factors.iter().all(factor))
    }

    /// Whether it is small and flat enough to be computed with, and saved.
    #[cfg(feature = "onnx")]
    pub fn is_simple(&self) -> bool {
        self.fits(12, &mut 500)
    }

    /// Whether it is nested no deeper than `depth`, and has no more terms and factors than there is `room` for.
    #[cfg(feature = "onnx")]
    fn fits(&self, depth: usize, room: &mut isize) -> bool {
        *room -= self.0.iter().map(|(factors, _)| 1 + factors.len() as isize).sum::<isize>();
        let is_within = depth > 0 && *room >= 0;
        is_within
            && self.0.iter().flat_map(|(factors, _)| factors).all(|factor| match factor {
                Factor::Size(_) => true,
                Factor::Quotient(a, b) => a.fits(depth - 1, room) && b.fits(depth - 1, room),
                Factor::Largest(all) | Factor::Smallest(all) => all.iter().all(|own| own.fits(depth - 1, room)),
            })
    }

    /// The quotient, rounded down.
    pub fn over(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        let [(factors, by @ 1..)] = &divisor.0[..] else {
            return if *self == divisor && !self.0.is_empty() {
                1.into()
            } else {
                Factor::Quotient(self.clone(), divisor).into()
            };
        };
        let (mut whole, mut rest) = (Vec::new(), Vec::new());
        for (own, times) in &self.0 {
            let mut left = own.clone();
            let has_all = factors
                .iter()
                .all(|factor| left.iter().position(|own| own == factor).map(|at| left.remove(at)).is_some());
            let quotient = if has_all && (times % by == 0 || own.is_empty()) { times.div_euclid(*by) } else { 0 };
            whole.push((left, quotient));
            rest.push((own.clone(), times.wrapping_sub(quotient.wrapping_mul(*by))));
        }
        Self::of_terms(whole) + Self::of_terms(rest).over_what_does_not_divide(divisor)
    }

    fn over_what_does_not_divide(self, divisor: Self) -> Self {
        let Some(by) = divisor.number() else {
            return if self.0.is_empty() { self } else { Factor::Quotient(self, divisor).into() };
        };
        // Each strided layer divides again. `(a / b + c) / d` is `(a + b c) / (b d)`, which keeps the formula flat.
        let (number, others) = self.0.iter().cloned().partition::<Vec<_>, _>(|(factors, _)| factors.is_empty());
        match Self(others).factor() {
            _ if self.number().is_some() => 0.into(),
            Some(Factor::Quotient(a, b)) if b.number().and_then(|b| b.checked_mul(by)).is_some_and(|both| both > 0) => {
                (a + b * Self(number)).over(b * by)
            }
            _ => Factor::Quotient(self, divisor).into(),
        }
    }

    /// The quotient, rounded up.
    pub fn over_up(&self, divisor: i64) -> Self {
        (self + (divisor - 1)).over(divisor)
    }

    pub fn at_least(&self, other: impl Into<Self>) -> Self {
        self.extreme(other.into(), true)
    }

    pub fn at_most(&self, other: impl Into<Self>) -> Self {
        self.extreme(other.into(), false)
    }

    fn extreme(&self, other: Self, largest: bool) -> Self {
        let members = |formula: &Self| match formula.factor() {
            Some(Factor::Largest(all)) if largest => all.clone(),
            Some(Factor::Smallest(all)) if !largest => all.clone(),
            _ => vec![formula.clone()],
        };
        let covers = |a: &Self, b: &Self| match (a.number(), b.number()) {
            (Some(a), Some(b)) => a == b || (a > b) == largest,
            _ => if largest { a - b } else { b - a }.is_never_negative(),
        };
        let mut kept = Vec::<Self>::new();
        for member in [members(self), members(&other)].concat() {
            if !kept.iter().any(|own| covers(own, &member)) {
                kept.retain(|own| !covers(&member, own));
                kept.push(member);
            }
        }
        kept.sort();
        match (kept.len(), largest) {
            (1, _) => kept.remove(0),
            (_, true) => Factor::Largest(kept).into(),
            (_, false) => Factor::Smallest(kept).into(),
        }
    }

    /// The same formula of other sizes.
    pub fn of(&self, size: &impl Fn(usize) -> Self) -> Self {
        let fold = |all: &[Self], pair: fn(&Self, Self) -> Self| {
            all.iter().map(|own| own.of(size)).reduce(|a, b| pair(&a, b)).unwrap_or_default()
        };
        let factor = |factor: &Factor| match factor {
            Factor::Size(position) => size(*position),
            Factor::Quotient(a, b) => a.of(size).over(b.of(size)),
            Factor::Largest(all) => fold(all, |a, b| a.at_least(b)),
            Factor::Smallest(all) => fold(all, |a, b| a.at_most(b)),
        };
        let terms = self.0.iter().map(|(factors, times)| factors.iter().map(factor).fold(Self::from(*times), Mul::mul));
        terms.fold(Self::default(), Add::add)
    }

    /// Its value at these sizes.
    pub fn at(&self, sizes: &[usize]) -> Result<i64> {
        let values = |all: &[Self]| all.iter().map(|own| own.at(sizes)).collect::<Result<Vec<_>>>();
        let factor = |factor: &Factor| match factor {
            Factor::Size(position) => match sizes.get(*position) {
                Some(&size) => Ok(size as i64),
                None => bail!(Size, "the formula asks for size {position}, but was given {} sizes", sizes.len()),
            },
            Factor::Quotient(a, b) => {
                let (a, b) = (a.at(sizes)?, b.at(sizes)?);
                ensure!(b != 0, Size, "a size is computed by a division, whose divisor is 0 at the sizes {sizes:?}");
                let rest = a.wrapping_rem(b);
                Ok(a.wrapping_div(b) - i64::from(rest != 0 && (rest < 0) != (b < 0)))
            }
            Factor::Largest(all) => Ok(values(all)?.into_iter().max().unwrap_or(0)),
            Factor::Smallest(all) => Ok(values(all)?.into_iter().min().unwrap_or(0)),
        };
        self.0.iter().try_fold(0i64, |sum, (factors, times)| {
            let term = factors.iter().try_fold(*times, |term, own| factor(own).map(|own| term.wrapping_mul(own)))?;
            Ok(sum.wrapping_add(term))
        })
    }
}

impl<R: Into<Formula>> Add<R> for &Formula {
    type Output = Formula;

    fn add(self, other: R) -> Formula {
        Formula::of_terms(self.0.iter().cloned().chain(other.into().0))
    }
}

impl<R: Into<Formula>> Mul<R> for &Formula {
    type Output = Formula;

    fn mul(self, other: R) -> Formula {
        let other = other.into();
        if self.0.len() * other.0.len() > MOST_TERMS {
            return Formula::of_terms([(vec![Factor::Largest(vec![self.clone()]), Factor::Largest(vec![other])], 1)]);
        }
        let with = |(left, a): &(Vec<Factor>, i64)| {
            Vec::from_iter(other.0.iter().map(|(right, b)| ([&left[..], right].concat(), a.wrapping_mul(*b))))
        };
        Formula::of_terms(self.0.iter().flat_map(with))
    }
}

impl<R: Into<Formula>> Sub<R> for &Formula {
    type Output = Formula;

    fn sub(self, other: R) -> Formula {
        self.add(-other.into())
    }
}

impl Neg for Formula {
    type Output = Self;

    fn neg(self) -> Self {
        Self(self.0.into_iter().map(|(factors, times)| (factors, times.wrapping_neg())).collect())
    }
}

macro_rules! by_value {
    ($($operator:ident $method:ident),*) => {$(
        impl<R: Into<Formula>> $operator<R> for Formula {
            type Output = Self;

            fn $method(self, other: R) -> Self {
                (&self).$method(other)
            }
        }
    )*};
}

by_value!(Add add, Sub sub, Mul mul);

#[cfg(test)]
mod tests {
    use slotgrad_kernels::random::Stream;

    use super::*;

    /// A random formula of two sizes, and its value at `sizes` by plain arithmetic. `None` after a division by 0.
    fn draw(next: &mut impl FnMut(u64) -> u64, depth: u32, sizes: [usize; 2]) -> (Formula, Option<i64>) {
        if depth == 0 {
            return match next(4) as usize {
                position @ 0..2 => (Factor::Size(position).into(), Some(sizes[position] as i64)),
                _ => {
                    let number = next(12) as i64 - 3;
                    (number.into(), Some(number))
                }
            };
        }
        let shallow = next(depth.into()) as u32;
        let ((a, x), (b, y)) = (draw(next, depth - 1, sizes), draw(next, shallow, sizes));
        let both = x.zip(y);
        match next(7) {
            0 => (a + b, both.map(|(x, y)| x + y)),
            1 => (a - b, both.map(|(x, y)| x - y)),
            2 => (a * b, both.map(|(x, y)| x * y)),
            3 => (a.at_least(b), both.map(|(x, y)| x.max(y))),
            4 => (a.at_most(b), both.map(|(x, y)| x.min(y))),
            _ => (a.over(b), both.filter(|&(_, y)| y != 0).map(|(x, y)| (x as f64 / y as f64).floor() as i64)),
        }
    }

    #[test]
    fn the_normal_form_keeps_the_value() {
        let (stream, mut drawn, mut compared) = (Stream::new(0), 0.., 0);
        let mut next = |bound| u64::from(stream.bits(drawn.next().unwrap())) % bound;
        for _ in 0..20_000 {
            let sizes = [next(20) as usize, next(20) as usize];
            if let (formula, Some(value)) = draw(&mut next, 4, sizes) {
                assert_eq!(formula.at(&sizes).unwrap(), value, "{formula:?} at {sizes:?}");
                assert!(value >= 0 || !formula.is_never_negative(), "{formula:?} at {sizes:?}");
                compared += 1;
            }
        }
        assert!(compared > 10_000);
    }

    #[test]
    fn sizes_cancel() {
        let [a, b] = [0, 1].map(|position| Formula::from(Factor::Size(position)));
        assert_eq!((&a * &b * 12).over(&b * 4), &a * 3);
        assert_eq!(a.over_up(2).over_up(2), a.over_up(4));
        assert_eq!(a.at_least(&b).at_least(&a).at_least(0), b.at_least(&a));
    }
}
