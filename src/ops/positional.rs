//! Operations by the positions of axes, for code in which the axes have no types: definitions, composed methods and importers.
//!
//! All but [`sizes`](AnyTensor::sizes) follow variable sizes, and take a tensor that follows from a mistake.

use std::ops::Range;

use super::compare::Select;
use super::permute::Permute;
use super::support::*;
use super::{Broadcast, Cast, Concat, Flatten, Gather, Max, Mean, Reshape, Slice, Sum};
use crate::axis::NoAxis;
use crate::builder::rename::Rename;
use crate::task::DynOperator;
use crate::{Dims, GraphBuilder};

/// Tensors of the three types that computations are made in.
pub(crate) type Floats<'g> = Tensor<'g, AnyShape>;
pub(crate) type Integers<'g> = Tensor<'g, AnyShape, i64>;
pub(crate) type Flags<'g> = Tensor<'g, AnyShape, bool>;

impl<'g> AnyTensor<'g> {
    /// The size of each axis, with variable ones at their largest. In a plan's definitions they are all fixed.
    pub(crate) fn sizes(self) -> Vec<usize> {
        self.tensor_type().map(|own| own.sizes()).unwrap_or_default()
    }

    /// The number of axes, or 0 after a mistake.
    pub(crate) fn rank(self) -> usize {
        self.tensor_type().map_or(0, |own| own.rank())
    }

    pub(crate) fn element(self) -> ElementType {
        self.tensor_type().map_or(ElementType::F32, |own| own.element())
    }

    /// The sizes, with `new` in the place of those of the axes `old`.
    pub(crate) fn dims_with(self, old: Range<usize>, new: impl IntoIterator<Item = AnyDim>) -> AnyDims {
        let own = |axes: Range<usize>| axes.map(move |axis| self.dim_at(axis));
        AnyDims(own(0..old.start).chain(new).chain(own(old.end..self.rank())).map(AnyDim::unnamed).collect())
    }

    /// The same tensor, whose axes have no names and so fit any others.
    pub(crate) fn unnamed(self) -> Self {
        let is_named = self.tensor_type().is_some_and(|own| own.axes().iter().any(|axis| axis.name().is_some()));
        if is_named { self.apply(Rename).first() } else { self }
    }

    /// The same elements with another type. Unlike `cast`, it lets NaN become the integer 0.
    pub(crate) fn converted(self, to: ElementType) -> Self {
        if self.element() == to { self } else { self.apply(Cast::new(to)).first() }
    }

    pub(crate) fn floats(self) -> Floats<'g> {
        Tensor::assume(self.converted(ElementType::F32))
    }

    pub(crate) fn integers(self) -> Integers<'g> {
        Tensor::assume(self.converted(ElementType::I64))
    }

    pub(crate) fn flags(self) -> Flags<'g> {
        Tensor::assume(self.converted(ElementType::Bool))
    }

    pub(crate) fn reshaped(self, to: impl Dims) -> Self {
        self.apply(Reshape).bind_sizes("to", to).first()
    }

    pub(crate) fn spread(self, places: Vec<usize>, to: impl Dims) -> Self {
        self.apply(Broadcast::new(places)).bind_sizes("to", to).first()
    }

    /// Axis `i` of the result is axis `order[i]`.
    #[track_caller]
    pub(crate) fn permuted(self, order: Vec<usize>) -> Self {
        if order.is_sorted() { self } else { self.apply(Permute::new(order)).first() }
    }

    /// Puts the axis at `from` at the position `to`.
    pub(crate) fn moved(self, from: usize, to: usize) -> Self {
        let mut order = Vec::from_iter((0..self.rank()).filter(|&axis| axis != from));
        order.insert(to.min(order.len()), from);
        self.permuted(order)
    }

    /// Makes one axis of a run of them. That of none has the size 1.
    pub(crate) fn merged(self, axes: Range<usize>) -> Self {
        match axes.len() {
            0 => {
                let mut dims = self.dims();
                dims.insert(axes.start.min(dims.len()), 1.into());
                self.reshaped(AnyDims(dims))
            }
            1 => self,
            _ => self.apply(Flatten::new(axes.start, axes.end - 1)).first(),
        }
    }

    pub(crate) fn sliced(self, axis: usize, start: usize, length: impl Into<AnyDim>) -> Self {
        self.apply(Slice::new(axis, start)).bind_sizes("length", AnyDims(vec![length.into()])).first()
    }

    /// The slice at one position of `axis`, without that axis.
    pub(crate) fn at(self, axis: usize, position: usize) -> Self {
        self.sliced(axis, position, 1).reshaped(self.dims_with(axis..axis + 1, []))
    }

    pub(crate) fn joined(self, axis: usize, others: impl IntoIterator<Item = Self>) -> Self {
        self.apply(Concat::new(axis)).bind_all("parts", others).first()
    }

    pub(crate) fn gathered(self, axis: usize, indices: Integers<'g>) -> Self {
        self.apply(Gather::new(axis)).bind("indices", indices).first()
    }

    /// The slices at these `positions` along `axis`, in that order.
    pub(super) fn picked(self, axis: usize, positions: impl IntoIterator<Item = usize>) -> Self {
        let positions = Vec::from_iter(positions.into_iter().map(|own| own as i64));
        let to = self.dims_with(axis..axis + 1, [positions.len().into()]);
        self.gathered(axis, self.graph().constant([positions.len()], &positions).spread(vec![axis], to))
    }

    /// The result of an operator whose slots are `a` and `b`.
    pub(crate) fn with(self, operator: impl Into<DynOperator>, other: impl Into<Self>) -> Self {
        self.apply(operator).bind("b", other).first()
    }

    /// A tensor with these sizes and this element type that holds `value` everywhere.
    pub(crate) fn number(self, value: i64) -> Self {
        self.graph().constant((), &[value]).erase().converted(self.element()).spread(Vec::new(), AnyDims(self.dims()))
    }

    /// A tensor with these sizes that holds each element's position along `axis`.
    pub(crate) fn positions(self, axis: usize) -> Integers<'g> {
        self.graph().positions(self.dim_at(axis)).spread(vec![axis], AnyDims(self.dims()))
    }

    /// The product of the sizes of `axes`, as a scalar.
    pub(crate) fn count_over(self, axes: &[usize]) -> Tensor<'g, (), i64> {
        let dims = Vec::from_iter(axes.iter().map(|&axis| self.dim_at(axis)));
        match dims.iter().map(AnyDim::fixed).product::<Option<usize>>() {
            Some(count) => self.graph().constant((), &[count as i64]),
            None => self.graph().count(AnyDims(dims)),
        }
    }
}

impl GraphBuilder {
    /// [`arange`](Self::arange) along an axis without a name.
    pub(crate) fn positions(&self, length: AnyDim) -> Integers<'_> {
        self.arange(Dim::<NoAxis>::new(length.size)).seen_as()
    }
}

impl<'g, S: Shape> Tensor<'g, S, bool> {
    /// [`select`](Self::select) for tensors whose element type is known only at run time.
    pub(crate) fn choose(self, a: AnyTensor<'g>, b: AnyTensor<'g>) -> AnyTensor<'g> {
        self.apply(Select).bind("a", a).bind("b", b).first()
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
    pub(crate) fn spread<D: Dims>(self, places: Vec<usize>, to: D) -> Tensor<'g, D::Shape, E> {
        Broadcast::new(places).call(self.graph()).x(self).to(to).finish()
    }

    /// Runs the `body` of a method that is composed of positional operations, and gives its result the axes `T` and the
    /// elements `F`. The body's mistakes get the line of the method's caller.
    #[track_caller]
    pub(super) fn composed<T: Shape, F: Element>(
        self,
        body: impl FnOnce(AnyTensor<'g>) -> AnyTensor<'g>,
    ) -> Tensor<'g, T, F> {
        let _caller = self.graph().for_caller();
        body(self.erase().unnamed()).converted(F::TYPE).typed()
    }

    /// The same for a formula element by element, which is computed in `f32` and rounded once.
    #[track_caller]
    pub(super) fn mapped(self, body: impl FnOnce(Floats<'g>) -> Floats<'g>) -> Self {
        let _caller = self.graph().for_caller();
        Self::assume(body(self.erase().floats()).erase().converted(E::TYPE))
    }
}

impl<'g> Floats<'g> {
    /// The same tensor for the method `name`, unless it holds probabilities.
    pub(super) fn as_logits(self, name: &str) -> Self {
        let check =
            |graph: &crate::graph::GraphData| Ok(self.erase().value_id().map(|value| graph.check_logits(name, value)));
        match self.graph().recorded(check) {
            Ok(Some(Err(error))) => self.fail(error.kind(), error.to_string()),
            _ => self,
        }
    }

    #[track_caller]
    pub(crate) fn sum_over(self, axes: &[usize]) -> Self {
        Sum::new(axes.to_vec()).call(self.graph()).x(self).finish()
    }

    pub(crate) fn mean_over(self, axes: &[usize]) -> Self {
        Mean::new(axes.to_vec()).call(self.graph()).x(self).finish()
    }

    pub(crate) fn max_over(self, axes: &[usize]) -> Self {
        Max::new(axes.to_vec()).call(self.graph()).x(self).finish()
    }

    /// Repeats the result of a reduction of `x` over `axes`, so that it has the sizes of `x` again.
    pub(crate) fn along(self, axes: &[usize], x: Self) -> Self {
        self.spread((0..x.erase().rank()).filter(|axis| !axes.contains(axis)).collect(), x.dims())
    }

    /// These values with the derivatives of `formula`, which gives about the same but rounds more.
    pub(super) fn with_slope_of(self, formula: Self) -> Self {
        let finite = formula.is_finite().select(formula, 0.0);
        self.detach() - (finite.detach() - finite)
    }
}
