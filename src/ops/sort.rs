//! Sorting, as a ranking of all elements.

use super::extreme::{Ranked, TopK};
use super::support::*;

/// So many bits of an integer become an `f32` exactly.
const DIGIT: u32 = 22;

impl<'g> AnyTensor<'g> {
    /// The positions of the first `count` elements in the order along `axis`. Of equal ones the earlier comes first.
    pub(crate) fn order(self, axis: usize, count: AnyDim, smallest: bool) -> Integers<'g> {
        let rank = |keys: Self, count| {
            keys.apply(TopK { axis, smallest })
                .bind_sizes("k", AnyDims(vec![count]))
                .finish()
                .get("positions")
                .integers()
        };
        if self.element().is_float() {
            return rank(self, count);
        }
        // Integers are sorted by one digit after the other, from the lowest. The highest has the sign.
        let (x, base) = (self.integers(), 1i64 << DIGIT);
        let high = x.floor_divide(base);
        let digits = [x.bitwise_and(base - 1), high.bitwise_and(base - 1), high.floor_divide(base)];
        let order = digits.into_iter().fold(self.positions(axis), |order, digit| {
            let refined = rank(digit.to_f32().erase().gathered(axis, order), self.dim_at(axis));
            order.erase().gathered(axis, refined).integers()
        });
        order.erase().sliced(axis, 0, count).integers()
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The elements along `axis` from the smallest up, and the positions that they had. Equal ones keep their order. A NaN is
    /// an error of the step.
    #[doc = listing!(Seq; "let (y, positions) = g.constant((Seq.of(3),), &[5, -1, 2]).sort(Seq);" => "[-1., 2., 5.]")]
    #[track_caller]
    pub fn sort<A: Axis, Place>(self, _axis: A) -> Ranked<'g, S, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Number,
    {
        self.sorted(position::<S, A, Place>(), true)
    }

    /// [`sort`](Self::sort) from the largest down.
    #[doc = listing!(Seq; "let (values, y) = g.constant((Seq.of(3),), &[5, -1, 2]).sort_descending(Seq);" => "[0., 2., 1.]")]
    #[track_caller]
    pub fn sort_descending<A: Axis, Place>(self, _axis: A) -> Ranked<'g, S, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
        E: Number,
    {
        self.sorted(position::<S, A, Place>(), false)
    }

    #[track_caller]
    fn sorted(self, axis: usize, smallest: bool) -> Ranked<'g, S, E> {
        let order: Tensor<S, i64> = self.composed(|x| x.order(axis, x.dim_at(axis), smallest).erase());
        (Self::assume(self.erase().gathered(axis, order.seen_as())), order)
    }
}
