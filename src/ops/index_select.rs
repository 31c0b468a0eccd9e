//! Whole slices of a tensor, chosen by their positions along an axis.

use super::embedding::Embedding;
use super::support::*;

builtin!(IndexSelect);

along_axis! {
    /// `y[i, j, k] = x[i, indices[j], k]`, and likewise along any other axis.
    IndexSelect
}

#[operator(IndexSelect, name = "index_select", rules, defined)]
pub struct IndexSelectCall<S: Shape, T: Shape, P: Axis, E: Element, I: Integer> {
    #[input]
    x: Tensor<S, E>,
    #[input]
    indices: Tensor<(P,), I>,
    #[output]
    y: Tensor<T, E>,
}

impl Rules for IndexSelect {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        let mut axes = s.x.axis(self.axis).map(|_| s.x.axes().to_vec())?;
        axes[self.axis] = s.indices.axes()[0].clone();
        s.y.set(axes);
        Ok(())
    }

    fn linearity(&self) -> Linearity {
        Linearity::Sum
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        match (axis.slot(), axis.position()) {
            ("indices", _) => Mixing::ApartAt(self.axis),
            (_, position) if position != self.axis => Mixing::ApartAt(position),
            _ => Mixing::Mixed,
        }
    }
}

impl Define for IndexSelect {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let (x, axis, count) = (t.x, self.axis, t.indices.erase().dim_at(0));
        let indices = t.indices.below(x.sizes()[axis], Index::Position).erase().unnamed();
        if !x.element().is_float() {
            return x.gathered(axis, indices.spread(vec![axis], x.dims_with(axis..axis + 1, [count])).integers());
        }
        // A lookup copies whole rows, where `gather` needs an index for each element.
        let slices = x.moved(axis, 0);
        let rows = indices.apply(Embedding).bind("table", slices.merged(1..x.rank())).first();
        rows.reshaped(slices.dims_with(0..1, [count])).moved(0, axis)
    }
}

impl<'g> AnyTensor<'g> {
    /// The slices at `indices` along `axis`, in whose place the result has all axes of the indices.
    pub(crate) fn selected(self, axis: usize, indices: Integers<'g>) -> Self {
        let (indices, rank) = (indices.erase(), indices.erase().rank());
        let y = self.apply(IndexSelect::new(axis)).bind("indices", indices.merged(0..rank)).first();
        if rank == 1 { y } else { y.reshaped(self.dims_with(axis..axis + 1, indices.dims_with(0..0, []).0)) }
    }

    /// Puts two axes in the place of `axis`: `count` windows that lie `stride` apart, and the `size` positions of each,
    /// which lie `dilation` apart.
    pub(crate) fn windows(self, axis: usize, count: AnyDim, [size, stride, dilation]: [usize; 3]) -> Self {
        self.selected(axis, self.graph().window_positions(count, [size, stride, dilation]))
    }
}

impl crate::GraphBuilder {
    /// The positions that [`windows`](AnyTensor::windows) reads.
    pub(super) fn window_positions(&self, count: AnyDim, [size, stride, dilation]: [usize; 3]) -> Integers<'_> {
        let both = || AnyDims(vec![count.clone(), size.into()]);
        (self.positions(count.clone()) * stride).spread(vec![0], both())
            + (self.positions(size.into()) * dilation).spread(vec![1], both())
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The slices at `indices` along `axis`, in that order: Python's `x[:, indices]`.
    #[doc = listing!(Row Column Pick; "let x = g.constant((Row.of(2), Column.of(3)), &[1, 2, 3, 4, 5, 6]);"
        "let y = x.index_select(Column, g.constant((Pick.of(2),), &[2, 0]));" => "[3., 1., 6., 4.]")]
    #[track_caller]
    pub fn index_select<A: Axis, B: Axis, I: Integer, Place>(
        self,
        _axis: A,
        indices: Tensor<'g, (B,), I>,
    ) -> Tensor<'g, S::With<B>, E>
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        IndexSelect::new(position::<S, A, Place>()).call(self.graph()).x(self).indices(indices).finish()
    }
}
