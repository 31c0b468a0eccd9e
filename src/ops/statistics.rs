//! Spreads, lengths and similarities over axes, composed of sums.

use super::support::*;

impl<'g> Floats<'g> {
    pub(crate) fn variance_over(self, axes: &[usize], correction: usize) -> Self {
        let squares = (self - self.mean_over(axes).along(axes, self)).square().sum_over(axes);
        squares / (self.erase().count_over(axes).to_f32() - correction).relu().broadcast_like(squares)
    }

    /// The root, whose slope at 0 is taken to be 0.
    fn root(self, degree: f32) -> Self {
        let is_zero = self.equal(0.0);
        let positive = is_zero.select(1.0, self);
        is_zero.select(0.0, if degree == 2.0 { positive.sqrt() } else { positive.pow(degree.recip()) })
    }

    pub(crate) fn norm_over(self, axes: &[usize], p: f32) -> Self {
        match p {
            1.0 => self.abs().sum_over(axes),
            2.0 => self.square().sum_over(axes).root(p),
            f32::INFINITY => self.abs().max_over(axes),
            _ if p > 0.0 => self.abs().root(p.recip()).sum_over(axes).root(p),
            _ => self.fail(ErrorKind::Setting, format!("norm: p is {p}, but must be positive")),
        }
    }

    pub(crate) fn log_sum_exp_over(self, axes: &[usize]) -> Self {
        let largest = self.detach().max_over(axes);
        let shift = largest.is_finite().select(largest, 0.0);
        let sums = (self - shift.along(axes, self)).exp().sum_over(axes);
        // Where all are minus infinity, the logarithm's slope would make NaN of the gradient 0.
        let is_zero = sums.equal(0.0);
        is_zero.select(f32::NEG_INFINITY, is_zero.select(1.0, sums).log() + shift)
    }

    fn normalized(self, axis: usize, eps: f32) -> Self {
        self / self.norm_over(&[axis], 2.0).clamp(eps, f32::INFINITY).along(&[axis], self)
    }
}

macro_rules! reductions {
    ($($(#[$documentation:meta])* $method:ident($($setting:ident: $type:ty)?) = |$x:ident, $axes:ident| $formula:expr, $line:literal => $y:literal;)*) => {$(
        $(#[$documentation])*
        #[doc = listing!(Seq; $line => $y)]
        #[track_caller]
        pub fn $method<A, Place>(self, _axes: A, $($setting: $type)?) -> Tensor<'g, S::Rest, E>
        where
            S: HasAll<A, Place> + Unambiguous<A>,
            E: Float,
        {
            self.composed(|x| {
                let ($x, $axes) = (x.floats(), &positions::<S, A, Place>());
                $formula.erase()
            })
        }
    )*};
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    reductions! {
        /// The variance over `axes`. It divides by the number of elements less `correction`, which PyTorch sets to 1.
        var(correction: usize) = |x, axes| x.variance_over(axes, correction),
            "let y = g.constant((Seq.of(2),), &[1f32, 5.]).var(Seq, 1);" => "[8.]";
        /// The root of [`var`](Self::var). Where it is 0, so is its gradient.
        std(correction: usize) = |x, axes| x.variance_over(axes, correction).root(2.0),
            "let y = g.constant((Seq.of(2),), &[1f32, 5.]).std(Seq, 0);" => "[2.]";
        /// `log Σ exp(x)` over `axes`, which does not overflow.
        logsumexp() = |x, axes| x.log_sum_exp_over(axes),
            "let y = g.constant((Seq.of(2),), &[500f32, 500.]).logsumexp(Seq);" => "[500.693]";
        /// `(Σ |x|^p)^(1/p)` over `axes`. An infinite `p` gives the largest magnitude. Where it is 0, so is its gradient.
        norm(p: f32) = |x, axes| x.norm_over(axes, p),
            "let y = g.constant((Seq.of(2),), &[3f32, -4.]).norm(Seq, 2.0);" => "[5.]";
    }

    /// Scales the vectors along `axis` to the length 1. One that is shorter than 1e-12 is divided by that.
    #[doc = listing!(Embed; "let y = g.constant((Embed.of(2),), &[3f32, 4.]).normalize(Embed);" => "[0.6, 0.8]")]
    #[track_caller]
    pub fn normalize<A: Axis, Place>(self, _axis: A) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        self.mapped(|x| x.normalized(position::<S, A, Place>(), 1e-12))
    }

    /// The cosine of the angle between the vectors along `axis` of both tensors. A length counts as at least 1e-8.
    #[doc = listing!(Embed; "let [a, b] = [[1f32, 0.], [3., 4.]].map(|own| g.constant((Embed.of(2),), &own));"
        "let y = a.cosine_similarity(Embed, b);" => "[0.6]")]
    #[track_caller]
    pub fn cosine_similarity<A: Axis, T: SameAxes<S>, F: SameElement<E>, Place>(
        self,
        _axis: A,
        other: Tensor<'g, T, F>,
    ) -> Tensor<'g, S::Without, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let axis = position::<S, A, Place>();
        let unit = |x: AnyTensor<'g>| x.floats().normalized(axis, 1e-8);
        self.composed(|x| (unit(x) * unit(other.erase())).sum_over(&[axis]).erase())
    }
}
