//! Reading images at points that lie between their pixels.

use super::support::*;
use super::window::Images;

/// How a value between pixels is made from those around it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The nearest pixel.
    Nearest,
    /// A weighted mean of two pixels along each axis.
    #[default]
    Linear,
    /// A cubic through four pixels along each axis.
    Cubic,
}

/// What lies outside an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outside {
    /// Zeros.
    #[default]
    Zeros,
    /// The nearest pixel of the border.
    Border,
    /// The mirror image.
    Reflection,
}

/// The options of [`grid_sample`](Tensor::grid_sample) for images with the axes `A`. A pair of axes gives the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampling<A> {
    interpolation: Interpolation,
    outside: Outside,
    align_corners: bool,
    axes: std::marker::PhantomData<A>,
}

impl<A> Sampling<A> {
    /// Linear interpolation over these axes, with zeros outside.
    pub fn new(_axes: A) -> Self {
        Self {
            interpolation: Interpolation::Linear,
            outside: Outside::Zeros,
            align_corners: false,
            axes: std::marker::PhantomData,
        }
    }

    /// How values between pixels are made.
    pub fn interpolation(self, interpolation: Interpolation) -> Self {
        Self { interpolation, ..self }
    }

    /// What lies outside the image.
    pub fn outside(self, outside: Outside) -> Self {
        Self { outside, ..self }
    }

    /// Whether -1 and 1 are the centres of the outermost pixels, rather than their outer edges. The default is no.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// Moves a position, counted in pixels, into an axis of this `size`, unless zeros lie outside.
    fn inside<'g>(&self, at: Floats<'g>, size: Floats<'g>) -> Floats<'g> {
        let at = match self.outside {
            Outside::Zeros => return at,
            Outside::Border => at,
            Outside::Reflection => {
                let (edge, span) = if self.align_corners { (0.0, size - 1.0) } else { (-0.5, size) };
                let within_period = (at - edge).abs().fmod((span * 2.0).maximum(1.0));
                within_period.greater(span).select(span * 2.0 - within_period, within_period) + edge
            }
        };
        at.less_or_equal(0.0).select(0.0, at.greater_or_equal(size - 1.0).select(size - 1.0, at))
    }

    /// The pixels that a `coordinate` reads along an axis of this `size`, and their weights.
    fn taps<'g>(&self, coordinate: Floats<'g>, size: Floats<'g>) -> Vec<(Floats<'g>, Floats<'g>)> {
        let at = if self.align_corners {
            (coordinate + 1.0) * 0.5 * (size - 1.0)
        } else {
            ((coordinate + 1.0) * size - 1.0) * 0.5
        };
        match self.interpolation {
            Interpolation::Nearest => vec![(self.inside(at, size).round(), at.filled(1.0))],
            Interpolation::Linear => {
                let at = self.inside(at, size);
                let (left, share) = (at.floor(), at - at.floor());
                vec![(left, 1.0 - share), (left + 1.0, share)]
            }
            Interpolation::Cubic => {
                let weights = cubic_weights(at - at.floor(), -0.75);
                Vec::from_iter((-1..3).map(|offset| self.inside(at.floor() + offset, size)).zip(weights))
            }
        }
    }

    /// `x` has samples, channels and any more axes. `grid` has samples, any axes, and the coordinates from the last axis of `x`.
    pub(crate) fn sample<'g>(&self, x: Floats<'g>, grid: Floats<'g>) -> Floats<'g> {
        let (x, grid, last) = (x.erase(), grid.erase(), grid.erase().rank().saturating_sub(1));
        let (sides, points) = (x.rank().saturating_sub(2), grid.merged(1..last));
        if grid.sizes().last().is_some_and(|&count| count != sides) || x.sizes().first() != grid.sizes().first() {
            let message =
                format!("grid_sample: {grid:?} needs the samples of {x:?}, and {sides} coordinates for each point");
            return grid.fail(ErrorKind::Size, message).floats();
        }
        // For each pixel that the points read: its place in the flat image, whether it is in the image, and its weight.
        let origin = points.at(2, 0).floats();
        let mut taps = vec![(origin.filled(0i64), origin.filled(true), origin.filled(1.0))];
        for side in 0..sides {
            let size = x.count_over(&[2 + side]).broadcast_like(origin);
            let own =
                self.taps(points.at(2, sides - 1 - side).floats(), size.to_f32()).into_iter().map(|(at, weight)| {
                    let is_inside = at.greater_or_equal(0.0) & at.less(size.to_f32());
                    (is_inside.select(at, 0.0).erase().integers(), is_inside, weight)
                });
            let own = Vec::from_iter(own);
            let both = |&(place, was_inside, share): &(Integers<'g>, Flags<'g>, Floats<'g>)| {
                Vec::from_iter(
                    own.iter()
                        .map(|&(at, is_inside, weight)| (place * size + at, was_inside & is_inside, share * weight)),
                )
            };
            taps = taps.iter().flat_map(both).collect();
        }
        let (pixels, each) = (x.merged(2..x.rank()), || x.dims_with(2..x.rank(), [points.dim_at(1)]));
        let terms = taps.into_iter().map(|(place, is_inside, weight)| {
            let read = pixels.gathered(2, place.spread(vec![0, 2], each())).floats();
            is_inside.spread(vec![0, 2], each()).select(read, 0.0) * weight.spread(vec![0, 2], each())
        });
        let sum = terms.reduce(|sum, term| sum + term).expect("there is a tap");
        sum.erase().reshaped(x.dims_with(2..x.rank(), (1..last).map(|axis| grid.dim_at(axis)))).floats()
    }
}

/// Keys' weights, with the parameter `a`, of the four pixels around a point that lies `share` of the way between the inner two.
pub(crate) fn cubic_weights(share: Floats<'_>, a: f32) -> [Floats<'_>; 4] {
    let [near, far] = [share, 1.0 - share].map(|x| (x * (a + 2.0) - (a + 3.0)) * x * x + 1.0);
    let [before, after] = [share + 1.0, 2.0 - share].map(|x| (((x - 5.0) * x + 8.0) * x - 4.0) * a);
    [before, near, far, after]
}

impl<H: Axis, W: Axis> From<(H, W)> for Sampling<(H, W)> {
    fn from(axes: (H, W)) -> Self {
        Self::new(axes)
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The values of these images at the points of `grid`. `over` is the height and the width, or a [`Sampling`].
    ///
    /// The last axis of the grid has each point's coordinate along the width and then along the height, which run from -1 to 1
    /// across the image. Gradients flow to the images and to the grid.
    #[doc = listing!(Batch Channel Height Width Coordinate;
        "let x = g.constant((Batch.of(1), Channel.of(1), Height.of(1), Width.of(2)), &[10f32, 20.]);"
        "let grid = g.constant((Batch.of(1), Height.of(1), Width.of(1), Coordinate.of(2)), &[0.25f32, 0.]);"
        "let y = x.grid_sample((Height, Width), grid);" => "[17.5]")]
    #[track_caller]
    pub fn grid_sample<H: Axis, W: Axis, N: Axis, P: Axis, Q: Axis, C: Axis, F: SameElement<E>>(
        self,
        over: impl Into<Sampling<(H, W)>>,
        grid: Tensor<'g, (N, P, Q, C), F>,
    ) -> Tensor<'g, (S::Batch, S::Channel, P, Q), E>
    where
        S: Images<H, W>,
        (N, P, Q, C): SameAxes<(S::Batch, P, Q, C)>,
        E: Float,
    {
        self.composed(|x| over.into().sample(x.floats(), grid.erase().unnamed().floats()).erase())
    }
}
