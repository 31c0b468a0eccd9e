//! Rounding to whole numbers, signs, and the tests for NaN and infinity. None of them passes a gradient.

use super::compare::{Greater, Less};
use super::support::*;

builtin!(Rounding);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Rounding {
    Floor,
    Ceil,
    Round,
    Trunc,
}

#[operator(Rounding, name = "rounding", defined, no_grad)]
pub(crate) struct RoundingCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

/// From here on, every `f32` is a whole number.
const WHOLE: f32 = (1 << 23) as f32;

impl Define for Rounding {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let has_fraction = t.x.abs().less(WHOLE);
        let x = has_fraction.select(t.x, 0.0);
        let truncated = |x: Floats<'g>| x.erase().integers().to_f32();
        let whole = truncated(x);
        let rounded = match self {
            Self::Trunc => whole,
            Self::Floor => whole - whole.greater(x).to_f32(),
            Self::Ceil => whole + whole.less(x).to_f32(),
            Self::Round => {
                let (fraction, is_odd) = ((x - whole).abs(), (truncated(whole * 0.5) * 2.0).not_equal(whole));
                (fraction.greater(0.5) | (fraction.equal(0.5) & is_odd)).select(whole + x.sign(), whole)
            }
        };
        has_fraction.select(rounded, t.x)
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    variant_methods! {
        Rounding:
        /// Rounds down to a whole number.
        /// No gradient flows through it.
        floor Floor, -1.5 => -2.0;
        /// Rounds up to a whole number.
        /// No gradient flows through it.
        ceil Ceil, 1.2 => 2.0;
        /// Rounds to the nearest whole number, and to the even one of two that are equally near.
        /// No gradient flows through it.
        round Round, 2.5 => 2.0;
        /// Rounds toward 0 to a whole number.
        /// No gradient flows through it.
        trunc Trunc, -1.7 => -1.0;
    }

    /// 1 for a positive number and -1 for a negative one. 0 and NaN stay as they are. No gradient flows through it.
    #[doc = example!(-3.0, sign(), -1.0)]
    #[track_caller]
    pub fn sign(self) -> Self
    where
        E: Number,
    {
        let (_caller, x) = (self.graph().for_caller(), self.detach().erase());
        let [is_positive, is_negative] =
            [x.with(Greater, x.number(0)), x.with(Less, x.number(0))].map(AnyTensor::flags);
        Self::assume(is_positive.choose(x.number(1), is_negative.choose(x.number(-1), x)))
    }

    /// Where the values are NaN.
    #[doc = listing!(; "let y = g.constant([2], &[1.0, f32::NAN]).is_nan();" => "[0., 1.]")]
    #[track_caller]
    pub fn is_nan(self) -> Tensor<'g, S, bool>
    where
        E: Float,
    {
        self.not_equal(self)
    }

    /// Where the values are infinite.
    #[doc = listing!(; "let y = g.constant([2], &[f32::NAN, f32::NEG_INFINITY]).is_infinite();" => "[0., 1.]")]
    #[track_caller]
    pub fn is_infinite(self) -> Tensor<'g, S, bool>
    where
        E: Float,
    {
        self.to_f32().abs().equal(f32::INFINITY)
    }

    /// Where the values are neither NaN nor infinite.
    #[doc = listing!(; "let y = g.constant([2], &[1.0, f32::NAN]).is_finite();" => "[1., 0.]")]
    #[track_caller]
    pub fn is_finite(self) -> Tensor<'g, S, bool>
    where
        E: Float,
    {
        self.to_f32().abs().less(f32::INFINITY)
    }
}
