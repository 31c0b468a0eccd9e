//! Other arrangements of a tensor's elements, composed of views and lookups.

use super::support::*;
use super::window::Images;
use crate::axis::Leading;

impl AnyTensor<'_> {
    /// Repeats the whole of `axis` so many times, or else each of its positions.
    pub(crate) fn repeated(self, axis: usize, times: AnyDim, as_whole: bool) -> Self {
        let new = axis + usize::from(!as_whole);
        let places = (0..self.rank()).map(|own| own + usize::from(own >= new)).collect();
        self.spread(places, self.dims_with(new..new, [times])).merged(axis..axis + 2)
    }

    /// Moves the channels' innermost `factor²` positions into blocks of pixels.
    fn shuffled(self, factor: usize) -> Self {
        let channels = self.dim_from(1, |all| all.over(factor.wrapping_mul(factor) as i64));
        let blocks = self.reshaped(self.dims_with(1..2, [channels, factor.into(), factor.into()]));
        blocks.permuted(vec![0, 1, 4, 2, 5, 3]).merged(4..6).merged(2..4)
    }

    fn unshuffled(self, factor: usize) -> Self {
        let [rows, columns] = [2, 3].map(|side| self.dim_from(side, |all| all.over(factor as i64)));
        let blocks = self.reshaped(self.dims_with(2..4, [rows, factor.into(), columns, factor.into()]));
        blocks.permuted(vec![0, 1, 3, 5, 2, 4]).merged(1..4)
    }

    /// This tensor, unless `factor` is 0 or a power of it does not divide the size of one of `axes`.
    fn divisible(self, axes: &[usize], factor: usize, power: u32) -> Self {
        let divisor = factor.checked_pow(power).filter(|&own| own > 0);
        let divides = |size: usize| divisor.is_some_and(|own| size.is_multiple_of(own));
        match axes.iter().all(|&axis| self.sizes().get(axis).copied().is_some_and(divides)) {
            true => self,
            false => self.fail(ErrorKind::Size, format!("{self:?} cannot be cut into blocks of {factor} by {factor}")),
        }
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// This tensor and `others` side by side along a new last axis. `permute` moves that elsewhere at no cost.
    #[doc = listing!(Seq Pair; "let [a, b] = [[1, 2], [3, 4]].map(|own| g.constant((Seq.of(2),), &own));"
        "let y: Tensor<(Seq, Pair), _> = a.stack(Pair, [b]);" => "[1., 3., 2., 4.]")]
    #[track_caller]
    pub fn stack<A: Axis, T: SameAxes<S>, F: SameElement<E>>(
        self,
        _axis: A,
        others: impl IntoIterator<Item = Tensor<'g, T, F>>,
    ) -> Tensor<'g, S::Then<A>, E>
    where
        S: Leading,
    {
        // Joined along a first axis, each part is copied in one piece.
        self.composed(|x| {
            x.merged(0..0)
                .joined(0, others.into_iter().map(|own| own.erase().unnamed().merged(0..0)))
                .moved(0, x.rank())
        })
    }

    /// The whole of `axis`, so many times in a row.
    #[doc = listing!(Seq; "let y = g.constant((Seq.of(2),), &[1, 2]).tile(Seq, 2);" => "[1., 2., 1., 2.]")]
    #[track_caller]
    pub fn tile<A: Axis, Place>(self, _axis: A, times: usize) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        self.composed(|x| x.repeated(position::<S, A, Place>(), times.into(), true))
    }

    /// Each position along `axis`, so many times in a row: PyTorch's `repeat_interleave`.
    #[doc = listing!(Seq; "let y = g.constant((Seq.of(2),), &[1, 2]).repeat_each(Seq, 2);" => "[1., 1., 2., 2.]")]
    #[track_caller]
    pub fn repeat_each<A: Axis, Place>(self, _axis: A, times: usize) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        self.composed(|x| x.repeated(position::<S, A, Place>(), times.into(), false))
    }

    /// Moves the elements `shift` positions toward the end of `axis`. Those that leave come back in at the other end.
    #[doc = listing!(Seq; "let y = g.constant((Seq.of(3),), &[1, 2, 3]).roll(Seq, 1);" => "[3., 1., 2.]")]
    #[track_caller]
    pub fn roll<A: Axis, Place>(self, _axis: A, shift: i64) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        let axis = position::<S, A, Place>();
        self.composed(|x| {
            let places = x.graph().positions(x.dim_at(axis));
            let size = x.count_over(&[axis]).broadcast_like(places);
            x.selected(axis, (places - places.filled(shift).remainder(size)).remainder(size))
        })
    }

    /// Every `step`-th position along `axis`, from the first: Python's `x[:, ::step]`. Call [`slice`](Self::slice) or
    /// [`skip`](Self::skip) before it for other ends.
    #[doc = listing!(Seq; "let y = g.constant((Seq.of(5),), &[0, 1, 2, 3, 4]).skip(Seq, 1).step_by(Seq, 2);" => "[1., 3.]")]
    #[track_caller]
    pub fn step_by<A: Axis, Place>(self, _axis: A, step: usize) -> Self
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        let (axis, step) = (position::<S, A, Place>(), step.min(crate::task::tensor_type::MAX_ELEMENTS) as i64);
        if step == 0 {
            return self.fail(ErrorKind::Setting, "step_by: the step is 0, but must be at least 1".into());
        }
        self.composed(|x| x.selected(axis, x.graph().positions(x.dim_from(axis, |all| all.over_up(step))) * step))
    }

    /// Makes these images `factor` times as high and as wide. Each `factor²` neighbouring channels become one channel's block.
    #[doc = listing!(Batch Channel Height Width;
        "let x = g.constant((Batch.of(1), Channel.of(4), Height.of(1), Width.of(2)), &[1, 2, 3, 4, 5, 6, 7, 8]);"
        "let y = x.pixel_shuffle((Height, Width), 2);" => "[1., 3., 2., 4., 5., 7., 6., 8.]")]
    #[track_caller]
    pub fn pixel_shuffle<H: Axis, W: Axis>(self, _axes: (H, W), factor: usize) -> Self
    where
        S: Images<H, W>,
    {
        self.composed(|x| x.divisible(&[1], factor, 2).shuffled(factor))
    }

    /// The inverse of [`pixel_shuffle`](Self::pixel_shuffle).
    #[doc = listing!(Batch Channel Height Width;
        "let x = g.constant((Batch.of(1), Channel.of(1), Height.of(2), Width.of(4)), &[1, 3, 2, 4, 5, 7, 6, 8]);"
        "let y = x.pixel_unshuffle((Height, Width), 2);" => "[1., 2., 3., 4., 5., 6., 7., 8.]")]
    #[track_caller]
    pub fn pixel_unshuffle<H: Axis, W: Axis>(self, _axes: (H, W), factor: usize) -> Self
    where
        S: Images<H, W>,
    {
        self.composed(|x| x.divisible(&[2, 3], factor, 1).unshuffled(factor))
    }
}
