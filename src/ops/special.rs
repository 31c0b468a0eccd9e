//! The inverse trigonometric functions, the hyperbolic ones, and logarithms and powers that stay accurate near 0.
//!
//! Each is made of pieces that are accurate to a few units of the last place, with accurate derivatives. Backward goes through
//! the pieces that are not taken too, so each is given a harmless operand there.

use std::f32::consts::{FRAC_PI_2, LN_2, LOG2_E, LOG10_E, PI};

use super::support::*;

builtin!(Special);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Special {
    Log1p,
    Expm1,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
}

#[operator(Special, name = "special_function", defined)]
pub(crate) struct SpecialCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

/// Above this, `sqrt(x² ± 1)` rounds to `x`.
const LARGE: f32 = 1e4;

impl Define for Special {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let x = t.x;
        let cosine = || ((1.0 - x) * (x + 1.0)).sqrt();
        match self {
            // `log(1 + x)` is `2 atanh(x / (2 + x))`.
            Self::Log1p => {
                pieces(x, x.abs().less(0.3), 0.0, |x| odd_series(x / (x + 2.0), 1.0) * 2.0, |x| (x + 1.0).log())
            }
            Self::Expm1 => {
                let taylor = |x: Floats<'g>| x * (2..=8).rev().fold(x.filled(1.0), |sum, n| sum * x / n + 1.0);
                pieces(x, x.abs().less(0.5), 0.0, taylor, |x| x.exp() - 1.0)
            }
            Self::Tan => x.sin() / x.cos(),
            Self::Asin => angle(x, cosine()),
            Self::Acos => angle(cosine(), x),
            Self::Atan => angle(x, x.filled(1.0)),
            Self::Sinh => {
                pieces(x, x.abs().less(1.0), 0.0, |x| (x.expm1() - (-x).expm1()) * 0.5, |x| half_exp(x) - half_exp(-x))
            }
            Self::Cosh => half_exp(x) + half_exp(-x),
            Self::Asinh => {
                let sign = x.less(0.0).select(-1.0, 1.0);
                let near = |x: Floats<'g>| (x + x.square() / ((x.square() + 1.0).sqrt() + 1.0)).log1p();
                sign * pieces(x * sign, x.abs().less(LARGE), 2.0, near, |x| x.log() + LN_2)
            }
            Self::Acosh => {
                let near = |x: Floats<'g>| (x - 1.0 + (x - 1.0).sqrt() * (x + 1.0).sqrt()).log1p();
                pieces(x, x.less(LARGE), 2.0, near, |x| x.log() + LN_2)
            }
            Self::Atanh => (x.log1p() - (-x).log1p()) * 0.5,
        }
    }
}

/// `near(x)` where `is_near`, and `far(x)` elsewhere. Both functions are finite at `harmless`.
fn pieces<'g>(
    x: Floats<'g>,
    is_near: Flags<'g>,
    harmless: f32,
    near: impl Fn(Floats<'g>) -> Floats<'g>,
    far: impl Fn(Floats<'g>) -> Floats<'g>,
) -> Floats<'g> {
    is_near.select(near(is_near.select(x, harmless)), far(is_near.select(harmless, x)))
}

/// `exp(x) / 2`, which is finite a little longer than `exp(x)` is.
fn half_exp(x: Floats<'_>) -> Floats<'_> {
    let root = (x * 0.5).exp();
    root * 0.5 * root
}

/// `x + sign x³/3 + x⁵/5 + sign x⁷/7 ..` for `|x|` up to 0.2: `atanh` if the sign is 1, and `atan` if it is -1.
fn odd_series(x: Floats<'_>, sign: f32) -> Floats<'_> {
    let square = x.square() * sign;
    x * [9.0, 7.0, 5.0, 3.0, 1.0].into_iter().fold(x.filled(1.0 / 11.0), |sum, odd| sum * square + 1.0 / odd)
}

/// The angle of the point `(x, y)`, from -π to π.
fn angle<'g>(y: Floats<'g>, x: Floats<'g>) -> Floats<'g> {
    let are_infinite = x.is_infinite() & y.is_infinite();
    let [x, y] = [x, y].map(|own| are_infinite.select(own.sign(), own));
    let is_steep = y.abs().greater(x.abs());
    let (small, large) = (is_steep.select(x, y), is_steep.select(y, x));
    let halved = |tangent: Floats<'g>| tangent / ((tangent.square() + 1.0).sqrt() + 1.0);
    let within_octant = odd_series(halved(halved(small / large.equal(0.0).select(1.0, large))), -1.0) * 4.0;
    let side = y.less(0.0).select(-1.0, 1.0);
    is_steep.select(side * FRAC_PI_2 - within_octant, x.less(0.0).select(side * PI + within_octant, within_octant))
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    variant_methods! {
        Special:
        /// `log(1 + x)`, which stays accurate near 0.
        log1p Log1p, 1.0 => 0.69315;
        /// `exp(x) - 1`, which stays accurate near 0.
        expm1 Expm1, 1.0 => 1.71828;
        /// The tangent.
        tan Tan, 1.0 => 1.55741;
        /// The inverse of the sine, from -π/2 to π/2.
        asin Asin, 0.5 => 0.52360;
        /// The inverse of the cosine, from 0 to π.
        acos Acos, 0.5 => 1.04720;
        /// The inverse of the tangent, from -π/2 to π/2.
        atan Atan, 2.0 => 1.10715;
        /// The hyperbolic sine.
        sinh Sinh, 1.0 => 1.17520;
        /// The hyperbolic cosine.
        cosh Cosh, 1.0 => 1.54308;
        /// The inverse of the hyperbolic sine.
        asinh Asinh, 1.0 => 0.88137;
        /// The inverse of the hyperbolic cosine.
        acosh Acosh, 2.0 => 1.31696;
        /// The inverse of the hyperbolic tangent.
        atanh Atanh, 0.5 => 0.54931;
    }

    /// The angle, from -π to π, of the point that lies this far up and `x` to the right. A zero has no sign here.
    #[doc = listing!(; "let y = g.constant((), &[1f32]).atan2(g.constant((), &[-1f32]));" => "[2.356]")]
    #[track_caller]
    pub fn atan2<T: SameAxes<S>, F: SameElement<E>>(self, x: Tensor<'g, T, F>) -> Self
    where
        E: Float,
    {
        self.mapped(|y| angle(y, x.erase().floats()))
    }

    /// The logarithm to the base 2.
    #[doc = example!(8.0, log2(), 3.0)]
    #[track_caller]
    pub fn log2(self) -> Self
    where
        E: Float,
    {
        self.mapped(|x| x.log() * LOG2_E)
    }

    /// The logarithm to the base 10.
    #[doc = example!(100.0, log10(), 2.0)]
    #[track_caller]
    pub fn log10(self) -> Self
    where
        E: Float,
    {
        self.mapped(|x| x.log() * LOG10_E)
    }
}
