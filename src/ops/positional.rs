//! Axes by their positions, for the definitions of operators that take tensors of any rank.

use super::support::*;
use super::{Broadcast, Gather, Max, Mean, Reshape, Sum};
use crate::Dims;

impl AnyTensor<'_> {
    /// The size of each axis. In a definition they are all fixed.
    pub(super) fn sizes(self) -> Vec<usize> {
        self.tensor_type().map(|own| own.sizes()).unwrap_or_default()
    }

    /// The slices at these `positions` along `axis`, in that order.
    pub(super) fn picked(self, axis: usize, positions: impl IntoIterator<Item = usize>) -> Self {
        let (positions, mut sizes) = (Vec::from_iter(positions.into_iter().map(|own| own as i64)), self.sizes());
        sizes[axis] = positions.len();
        let indices = self.graph().constant([positions.len()], &positions).spread(vec![axis], sizes);
        self.apply(Gather::new(axis)).bind("indices", indices).first()
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    pub(super) fn sizes(self) -> Vec<usize> {
        self.erase().sizes()
    }

    pub(super) fn element_count(self) -> usize {
        self.sizes().iter().product()
    }

    /// A tensor with these sizes that holds `value` everywhere.
    #[track_caller]
    pub(crate) fn filled<F: Element>(self, value: F) -> Tensor<'g, S, F> {
        self.graph().constant((), &[value]).broadcast_like(self)
    }

    /// The same elements with other axes. Unlike `reshape`, it does not ask what the axes meant.
    #[track_caller]
    pub(super) fn reshaped<D: Dims>(self, to: D) -> Tensor<'g, D::Shape, E> {
        Reshape.call(self.graph()).x(self).to(to).finish()
    }

    /// Repeats this tensor to have the axes `to`, among which its own stand at `places`.
    #[track_caller]
    pub(super) fn spread<D: Dims>(self, places: Vec<usize>, to: D) -> Tensor<'g, D::Shape, E> {
        Broadcast::new(places).call(self.graph()).x(self).to(to).finish()
    }
}

impl<'g> Tensor<'g, AnyShape> {
    #[track_caller]
    pub(crate) fn sum_over(self, axes: &[usize]) -> Self {
        Sum::new(axes.to_vec()).call(self.graph()).x(self).finish()
    }

    pub(super) fn mean_over(self, axes: &[usize]) -> Self {
        Mean::new(axes.to_vec()).call(self.graph()).x(self).finish()
    }

    pub(super) fn max_over(self, axes: &[usize]) -> Self {
        Max::new(axes.to_vec()).call(self.graph()).x(self).finish()
    }

    /// Repeats the result of a reduction of `x` over `axes`, so that it has the sizes of `x` again.
    pub(crate) fn along(self, axes: &[usize], x: Self) -> Self {
        self.spread((0..x.sizes().len()).filter(|axis| !axes.contains(axis)).collect(), x.sizes())
    }
}

impl<'g, S: Shape> Tensor<'g, S> {
    /// Where the values are neither NaN nor infinite.
    pub(super) fn is_finite(self) -> Tensor<'g, S, bool> {
        self.abs().less(f32::INFINITY)
    }
}
