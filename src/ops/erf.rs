//! The error function.

use super::support::*;

#[derive(Serialize, Deserialize)]
pub(crate) struct Erf;

builtin!(Erf);

#[operator(Erf, name = "erf", defined)]
pub(crate) struct ErfCall<S: Shape, E: Float> {
    #[input]
    x: Tensor<S, E>,
    #[output]
    y: Tensor<S, E>,
}

/// The coefficients of `P`, from the highest power down, such that `tanh(x P(x²))` is within 1e-7 of `erf(x)`. They are a
/// least-squares fit to the function and its first two derivatives.
const P: [f32; 7] = [1.6137481e-7, -6.0236916e-6, 8.9918736e-5, -6.261935e-4, -1.8392518e-4, 0.10276532, 1.1283797];

impl Define for Erf {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        // Beyond these bounds the result rounds to -1 or 1.
        let x = t.x.clamp(-4.0, 4.0);
        let square = x.square();
        let polynomial = P[2..].iter().fold(square * P[0] + P[1], |sum, &coefficient| sum * square + coefficient);
        (x * polynomial).tanh()
    }
}

impl<S: Shape, E: Element> Tensor<'_, S, E> {
    /// The error function: `2 / sqrt(π)` times the integral of `exp(-t²)` from 0 to `x`.
    #[doc = example!(0.5, erf(), 0.52050)]
    #[track_caller]
    pub fn erf(self) -> Self
    where
        E: Float,
    {
        Erf.call(self.graph()).x(self).finish()
    }
}
