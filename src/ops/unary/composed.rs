//! Activation functions that are composed of others.

use crate::ops::support::*;

macro_rules! activations {
    ($($(#[$documentation:meta])* $method:ident($($setting:ident = $value:literal),*) = |$x:ident| $formula:expr, $at:literal => $y:literal;)*) => {$(
        $(#[$documentation])*
        #[doc = example!($at, $method($($value),*), $y)]
        #[track_caller]
        pub fn $method(self, $($setting: f32),*) -> Self
        where
            E: Float,
        {
            self.mapped(|$x| $formula)
        }
    )*};
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    activations! {
        /// An `elu` that is scaled so that it keeps the mean 0 and the variance 1.
        selu() = |x| x.elu(1.673_263_2) * 1.050_701, 1.0 => 1.05070;
        /// `x` if it is positive, else `alpha (exp(x / alpha) - 1)`.
        celu(alpha = 2.0) = |x| x.greater(0.0).select(x, (x.greater(0.0).select(0.0, x) / alpha).expm1() * alpha), -2.0 => -1.26424;
        /// `x tanh(softplus(x))`
        mish() = |x| x * x.softplus(1.0).tanh(), 1.0 => 0.86510;
        /// `x / 6 + 1 / 2`, held between 0 and 1.
        hard_sigmoid() = |x| (x / 6.0 + 0.5).clamp(0.0, 1.0), 1.5 => 0.75;
        /// `x hard_sigmoid(x)`
        hard_swish() = |x| x * x.hard_sigmoid(), 1.5 => 1.125;
        /// `x / (1 + |x|)`
        softsign() = |x| x / (x.abs() + 1.0), 3.0 => 0.75;
        /// `log(sigmoid(x))`, which does not underflow.
        log_sigmoid() = |x| {
            let is_negative = x.less(0.0);
            is_negative.select(x, 0.0) - is_negative.select(x, -x).exp().log1p()
        }, 0.0 => -0.69315;
        /// 0 where `|x|` is at most `limit`, and `x` elsewhere.
        hard_shrink(limit = 0.5) = |x| x.abs().less_or_equal(limit).select(0.0, x), 0.4 => 0.0;
        /// Moves each value toward 0 by `limit`, but not past it.
        soft_shrink(limit = 0.5) = |x| x.abs().less_or_equal(limit).select(0.0, x - x.sign() * limit), 2.0 => 1.5;
        /// `x` where it is above `limit`, and `value` elsewhere.
        threshold(limit = 1.0, value = 7.0) = |x| x.less_or_equal(limit).select(value, x), 0.5 => 7.0;
    }

    /// A leaky ReLU that learns a slope for each position along `channels`, as the weight `name.weight`. They start at 1/4.
    #[doc = listing!(Channel; "let y = g.constant((Channel.of(2),), &[-4f32, 4.]).prelu(\"act\", Channel);" => "[-1., 4.]")]
    #[track_caller]
    pub fn prelu<A: Axis, Place>(self, name: impl AsRef<str>, channels: A) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let _scope = self.graph().enter(name.as_ref());
        let slopes = self.graph().weight("weight", (self.dim(channels),), Init::constant(0.25));
        self.mapped(|x| x.greater(0.0).select(x, x * slopes.spread(vec![position::<S, A, Place>()], x.dims())))
    }

    /// A gated linear unit: the first half along `axis`, times the sigmoid of the second.
    #[doc = listing!(Feature; "let y = g.constant((Feature.of(2),), &[6f32, 0.]).glu(Feature);" => "[3.]")]
    #[track_caller]
    pub fn glu<A: Axis, Place>(self, axis: A) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let [values, gates] = self.split(axis, [self.size(axis) / 2; 2]);
        values * gates.sigmoid()
    }
}
