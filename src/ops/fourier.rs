//! The discrete Fourier transform, as a fast one whose steps are matrix products. A complex tensor is a pair of real ones.

use std::f64::consts::{PI, TAU};

use super::support::*;
use crate::GraphBuilder;
use crate::axis::Unflattens;

builtin!(Fourier);

/// `y[k] = Σ x[j] exp(-2πi j k / n)` along the last axis.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Fourier;

#[operator(Fourier, name = "fourier", rules, defined)]
pub(crate) struct FourierCall<L: Shape, A: Axis, E: Float> {
    #[input]
    real: Tensor<(L, A), E>,
    #[input]
    imaginary: Tensor<(L, A), E>,
    #[output]
    y_real: Tensor<(L, A), E>,
    #[output]
    y_imaginary: Tensor<(L, A), E>,
}

/// The longest axis. The definition holds tables of a few times that size.
const LONGEST: usize = 1 << 24;

/// Up to this length, one product with the whole matrix is the fastest way.
const SHORT: usize = 64;

impl Rules for Fourier {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let axis = &s.real.axes()[s.real.rank() - 1];
        ensure!((1..=LONGEST).contains(&axis.size()), Size, "a transform takes 1 to 2^24 positions, not {axis}");
        Ok(())
    }

    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        Mixing::apart_if(!axis.is_last())
    }
}

impl Define for Fourier {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let y = Complex([t.real, t.imaginary].map(|own| own.erase().unnamed().floats())).by_steps();
        (y.0[0].erase().typed(), y.0[1].erase().typed())
    }
}

/// The real and the imaginary parts.
#[derive(Clone, Copy)]
pub(crate) struct Complex<'g>(pub [Floats<'g>; 2]);

impl<'g> Complex<'g> {
    pub fn of_real(x: Floats<'g>) -> Self {
        Self([x, x.filled(0.0)])
    }

    pub fn map(self, change: impl Fn(AnyTensor<'g>) -> AnyTensor<'g>) -> Self {
        Self(self.0.map(|part| change(part.erase()).floats()))
    }

    fn conjugate(self) -> Self {
        Self([self.0[0], -self.0[1]])
    }

    /// The transform along `axis`.
    pub fn transformed(self, axis: usize) -> Self {
        let last = self.0[0].erase().rank().saturating_sub(1);
        let [real, imaginary] = self.map(|part| part.moved(axis, last)).0;
        let y = real.apply(Fourier).bind("imaginary", imaginary).finish();
        Self(["y_real", "y_imaginary"].map(|part| y.get(part).moved(last, axis).floats()))
    }

    /// The inverse transform along `axis`.
    pub fn restored(self, axis: usize) -> Self {
        let count = self.0[0].erase().count_over(&[axis]).to_f32();
        Self(self.conjugate().transformed(axis).conjugate().0.map(|part| part / count.broadcast_like(part)))
    }

    /// The whole spectrum of a real signal of this `length`, from its first half along `axis`. What that lacks is 0.
    pub fn mirrored(self, axis: usize, length: AnyDim) -> Self {
        let (first, g) = (self.0[0].erase(), self.0[0].graph());
        let up = g.positions(length.clone());
        let down = g.count(AnyDims(vec![length])).broadcast_like(up) - up;
        let (places, known) = (up.minimum(down), first.count_over(&[axis]).broadcast_like(up));
        let is_known = places.less(known);
        let whole = self.map(|part| part.selected(axis, is_known.select(places, 0i64)));
        let signs = (down - up).sign().to_f32() * up.greater(0i64).to_f32();
        let factors = [is_known.to_f32(), is_known.select(signs, 0.0)];
        Self([0, 1].map(|part| whole.0[part] * factors[part].spread(vec![axis], whole.0[part].dims())))
    }

    /// `exp(i angle)` for the `angle` of each element of a tensor with these sizes.
    fn turns(g: &'g GraphBuilder, sizes: &[usize], angle: impl Fn(usize) -> f64) -> Self {
        // A sine that should be 0 then is.
        let exact = |value: f64| if value.abs() < 1e-12 { 0.0 } else { value as f32 };
        let part = |of: fn(f64) -> f64| Vec::from_iter((0..sizes.iter().product()).map(|at| exact(of(angle(at)))));
        Self([f64::cos, f64::sin].map(|of| g.constant(sizes, &part(of))))
    }

    /// `exp(-2πi j k / n)` for so many rows `j` and columns `k`.
    fn roots(g: &'g GraphBuilder, [rows, columns]: [usize; 2], n: usize) -> Self {
        Self::turns(g, &[rows, columns], |at| -TAU * ((at / columns) * (at % columns) % n) as f64 / n as f64)
    }

    fn product(self, other: Self, times: impl Fn(Floats<'g>, Floats<'g>) -> Floats<'g>) -> Self {
        let ([a, b], [c, d]) = (self.0, other.0);
        Self([times(a, c) - times(b, d), times(a, d) + times(b, c)])
    }

    /// The product with `factors`, which are the same for each position along the first axis.
    fn scaled(self, factors: Self) -> Self {
        self.product(factors, |x, factor| x * factor.spread((1..x.erase().rank()).collect(), x.dims()))
    }

    /// The transform of each row of a matrix.
    fn by_steps(self) -> Self {
        let (g, rows, n) = (self.0[0].graph(), self.0[0].erase().dim_at(0), self.0[0].sizes()[1]);
        if n <= SHORT {
            let linear = |x: Floats<'g>, matrix| x.apply(super::Linear).bind("weight", matrix).first().floats();
            return self.product(Self::roots(g, [n, n], n), linear);
        }
        let Some(outer) = (2..=n.isqrt()).rev().find(|&factor| n.is_multiple_of(factor)) else {
            return self.by_convolution();
        };
        // Cooley and Tukey: as a matrix, the signal is transformed along its columns, turned, and transformed along its rows.
        let inner = n / outer;
        let shaped = |x: Self, sides: [usize; 2]| {
            x.map(|own| own.reshaped(AnyDims(vec![rows.clone(), sides[0].into(), sides[1].into()])))
        };
        let across = |x: Self| x.map(|own| own.moved(1, 2).merged(0..2)).by_steps();
        let turned =
            shaped(across(shaped(self, [outer, inner])), [inner, outer]).scaled(Self::roots(g, [inner, outer], n));
        shaped(across(turned), [outer, inner]).map(|own| own.moved(1, 2).merged(1..3))
    }

    /// Bluestein's way for a length that is prime: the transform is a convolution with a chirp, for which any longer one serves.
    fn by_convolution(self) -> Self {
        let (g, n) = (self.0[0].graph(), self.0[0].sizes()[1]);
        let (long, angle) = ((2 * n).next_power_of_two(), |at: usize| PI * (at * at % (2 * n)) as f64 / n as f64);
        let (chirp, filter) =
            (Self::turns(g, &[n], |at| -angle(at)), Self::turns(g, &[1, long], |at| angle(at.min(long - at))));
        let padding = super::Pad::new(vec![[0, 0], [0, long - n]], super::Padding::Constant(0.0));
        let spectrum = self.scaled(chirp).map(|own| own.apply(padding.clone()).first()).by_steps();
        let convolved =
            spectrum.scaled(filter.by_steps().map(|own| own.merged(0..2))).conjugate().by_steps().conjugate();
        convolved.map(|own| (own.sliced(1, 0, n).floats() / long).erase()).scaled(chirp)
    }

    /// The frequencies from 0 to half the rate along `axis`.
    pub fn halved(self, axis: usize) -> Self {
        self.map(|part| part.sliced(axis, 0, part.dim_from(axis, |all| all.over(2) + 1)))
    }

    fn typed<S: Shape, E: Element>(self) -> Spectrum<'g, S, E> {
        self.0.map(|part| part.erase().converted(E::TYPE).typed()).into()
    }
}

/// The real and the imaginary part of each frequency.
type Spectrum<'g, S, E> = (Tensor<'g, S, E>, Tensor<'g, S, E>);

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The Fourier transform of real signals along `axis`: the real and the imaginary parts of `n / 2 + 1` frequencies.
    #[doc = listing!(Time Frequency; "let (y, imaginary) = g.constant((Time.of(4),), &[1f32, 2., 3., 4.]).rfft(Time, Frequency);" => "[10., -2., -2.]")]
    #[track_caller]
    pub fn rfft<A: Axis, F: Axis, Place>(self, _axis: A, _frequencies: F) -> Spectrum<'g, S::With<F>, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let (_caller, axis) = (self.graph().for_caller(), position::<S, A, Place>());
        Complex::of_real(self.erase().unnamed().floats()).transformed(axis).halved(axis).typed()
    }

    /// The inverse of [`rfft`](Self::rfft): the signals of this `length` whose spectrum along `frequencies` has these real parts.
    #[doc = listing!(Time Frequency; "let (real, imaginary) = g.constant((Time.of(3),), &[1f32, 2., 4.]).rfft(Time, Frequency);"
        "let y = real.irfft(imaginary, Frequency, Time.of(3));" => "[1., 2., 4.]")]
    #[track_caller]
    pub fn irfft<A: Axis, B: Axis, T: SameAxes<S>, F: SameElement<E>, Place>(
        self,
        imaginary: Tensor<'g, T, F>,
        _frequencies: A,
        length: Dim<B>,
    ) -> Tensor<'g, S::With<B>, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let axis = position::<S, A, Place>();
        self.composed(|real| {
            let half = Complex([real, imaginary.erase().unnamed()].map(AnyTensor::floats));
            half.mirrored(axis, length.erase().unnamed()).restored(axis).0[0].erase()
        })
    }

    /// The short-time Fourier transform along `axis`: the [`rfft`](Self::rfft) of frames that start `hop` positions apart, each
    /// multiplied by `window`. The two axes `into`, for the frames and the frequencies, take the place of `axis`.
    ///
    /// It pads nothing. For PyTorch's centred frames, [`pad`](Self::pad) each end by half a window with `Padding::Reflect` first.
    #[doc = listing!(Time Tap Frame Frequency; "let (x, window) = (g.constant((Time.of(4),), &[1f32, 2., 3., 5.]), g.constant((Tap.of(2),), &[1f32, 1.]));"
        "let (y, imaginary) = x.stft(Time, window, 2, (Frame, Frequency));" => "[3., -1., 8., -2.]")]
    #[track_caller]
    pub fn stft<A: Axis, W: Axis, T: Axis, Q: Axis, F: SameElement<E>, Place>(
        self,
        _axis: A,
        window: Tensor<'g, (W,), F>,
        hop: usize,
        _into: (T, Q),
    ) -> Spectrum<'g, S::Into<T, Q>, E>
    where
        S: Unflattens<A, Place> + Unambiguous<A>,
        E: Float,
    {
        let (_caller, axis, mut x) = (self.graph().for_caller(), position::<S, A, Place>(), self.erase().unnamed());
        let size = window.erase().dim_at(0).fixed().unwrap_or(0);
        if !(1..=LONGEST).contains(&hop) || x.sizes().get(axis).is_some_and(|&all| !(1..=all).contains(&size)) {
            let message = format!(
                "stft: {self:?} has no frames of {window:?} that lie {hop} apart: give a fixed window that fits, and a hop of 1 or more"
            );
            x = x.fail(ErrorKind::Size, message);
        }
        // The count of a signal that is shorter than the window is negative, which is an error.
        let count = x.dim_from(axis, |all| {
            let spare = all - size as i64;
            (spare.over(hop as i64) + 1).at_most(spare * 2 + 1)
        });
        let frames = x.windows(axis, count, [size, hop, 1]).floats();
        let tapered = frames * window.erase().floats().spread(vec![axis + 1], frames.dims());
        Complex::of_real(tapered).transformed(axis + 1).halved(axis + 1).typed()
    }
}
