//! Tensors whose sizes are formulas of the variable axes, and the operations that only move their elements.
//!
//! Floats are `f32` here and integers are `i64`, whatever their kind in the file. As in the builder, a mistake is recorded and
//! poisons what follows from it.

use super::context::{Context, Entry};
use super::patterns::Producer;
use crate::error::{bail, ensure};
use crate::onnx::tensor::Kind;
use crate::ops::formula::Formula;
use crate::ops::positional::{Flags, Floats, Integers};
use crate::{AnyTensor, ElementType, Result};

pub(super) type Shape = Vec<Formula>;

pub(super) fn fixed_shape(sizes: &[usize]) -> Shape {
    sizes.iter().map(|&size| Formula::from(size as i64)).collect()
}

pub(super) fn product(sizes: &[Formula]) -> Formula {
    sizes.iter().fold(Formula::from(1), |product, size| product * size)
}

#[derive(Clone, Copy)]
pub(super) struct Value<'g> {
    pub context: &'g Context<'g>,
    pub entry: usize,
}

impl PartialEq for Value<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.tensor().value_id() == other.tensor().value_id()
    }
}

impl<'g> Value<'g> {
    fn entry(self) -> Entry<'g> {
        self.context.entries.borrow()[self.entry].clone()
    }

    pub fn tensor(self) -> AnyTensor<'g> {
        self.context.entries.borrow()[self.entry].tensor
    }

    pub fn shape(self) -> Shape {
        self.entry().shape
    }

    pub fn kind(self) -> Kind {
        self.context.entries.borrow()[self.entry].kind
    }

    pub fn made(self) -> Producer<'g> {
        self.context.entries.borrow()[self.entry].made.clone()
    }

    pub fn made_as(self, made: Producer<'g>) -> Self {
        self.context.push(Entry { made, ..self.entry() })
    }

    /// The same tensor, as one of another kind that is computed in the same type.
    pub fn of_kind(self, kind: Kind) -> Self {
        self.context.push(Entry { kind, ..self.entry() })
    }

    pub fn rank(self) -> usize {
        self.context.entries.borrow()[self.entry].shape.len()
    }

    pub fn size(self, axis: usize) -> Formula {
        self.context.entries.borrow()[self.entry].shape[axis].clone()
    }

    /// The size of an axis that must not be variable.
    pub fn fixed(self, axis: usize) -> Result<usize> {
        match self.size(axis).number() {
            Some(size) => Ok(size.max(0) as usize),
            None => bail!(
                Unsupported,
                "slotgrad needs a fixed size for axis {axis} of {:?}: give that dimension a `size`",
                self.tensor()
            ),
        }
    }

    pub fn is_float(self) -> bool {
        self.kind().held.is_float()
    }

    pub fn is_mask(self) -> bool {
        self.kind() == Kind::BOOL
    }

    pub fn floats(self) -> Floats<'g> {
        self.tensor().floats()
    }

    pub fn integers(self) -> Integers<'g> {
        self.tensor().integers()
    }

    pub fn flags(self) -> Flags<'g> {
        self.tensor().flags()
    }

    /// A result with this shape. It has the kind of this value, unless it holds another type.
    pub fn shaped(self, tensor: impl Into<AnyTensor<'g>>, shape: Shape) -> Self {
        self.context.value(tensor.into(), shape, self.kind())
    }

    /// A result with the shape of this value.
    pub fn like(self, tensor: impl Into<AnyTensor<'g>>) -> Self {
        self.shaped(tensor, self.shape())
    }

    pub fn map(self, function: impl FnOnce(Floats<'g>) -> Floats<'g>) -> Self {
        self.like(function(self.floats()))
    }

    /// This shape, with `new` in the place of the sizes of the axes `old`.
    pub fn shape_with(self, old: std::ops::Range<usize>, new: impl IntoIterator<Item = Formula>) -> Shape {
        let mut shape = self.shape();
        shape.splice(old, new);
        shape
    }

    pub fn reshape(self, shape: Shape) -> Self {
        let source = if let Producer::Reshaped(source) = self.made() { source.of_kind(self.kind()) } else { self };
        match [self, source].into_iter().find(|own| own.shape() == shape) {
            Some(same) => same,
            None => source.as_batch_of_transposes(&shape).unwrap_or_else(|| {
                self.shaped(source.tensor().reshaped(self.context.dims(&shape)), shape)
                    .made_as(Producer::Reshaped(source))
            }),
        }
    }

    /// Makes one axis of a run of them.
    pub fn merge(self, axes: std::ops::Range<usize>) -> Self {
        self.reshape(self.shape_with(axes.clone(), [product(&self.shape()[axes])]))
    }

    /// Puts in an axis of the size 1.
    pub fn with_axis(self, axis: usize) -> Self {
        self.merge(axis..axis)
    }

    /// Takes out an axis of the size 1.
    pub fn without_axis(self, axis: usize) -> Self {
        self.reshape(self.shape_with(axis..axis + 1, []))
    }

    /// Makes two axes of one, given the size of the outer.
    pub fn divide(self, axis: usize, outer: usize) -> Self {
        self.reshape(self.shape_with(axis..axis + 1, [(outer as i64).into(), self.size(axis).over(outer as i64)]))
    }

    /// Axis `i` of the result is axis `order[i]`.
    pub fn permute(self, order: &[usize]) -> Self {
        let (source, order) = match self.made() {
            Producer::Permuted(source, first) => {
                (source.of_kind(self.kind()), order.iter().map(|&axis| first[axis]).collect())
            }
            _ => (self, order.to_vec()),
        };
        if order.is_sorted() {
            return source;
        }
        let shape = order.iter().map(|&axis| source.size(axis)).collect();
        source.shaped(source.tensor().permuted(order.clone()), shape).made_as(Producer::Permuted(source, order))
    }

    /// Puts the axis at `from` at the position `to`.
    pub fn moved(self, from: usize, to: usize) -> Self {
        let mut order = Vec::from_iter((0..self.rank()).filter(|&axis| axis != from));
        order.insert(to, from);
        self.permute(&order)
    }

    /// Swaps the last two axes.
    pub fn transposed(self) -> Self {
        self.moved(self.rank() - 1, self.rank() - 2)
    }

    /// Repeats this value to have a `shape`, among whose axes its own stand at `places`.
    pub fn spread(self, places: Vec<usize>, shape: Shape) -> Self {
        if self.shape() == shape && places.iter().copied().eq(0..shape.len()) {
            return self;
        }
        let spread = self.tensor().spread(places.clone(), self.context.dims(&shape));
        self.shaped(spread, shape).made_as(Producer::Spread(self, places))
    }

    /// Broadcasts as NumPy does.
    pub fn expand(self, shape: Shape) -> Self {
        let first = shape.len().saturating_sub(self.rank());
        self.spread((first..shape.len()).collect(), shape)
    }

    /// Repeats a vector along all but one axis of `other`.
    pub fn along(self, axis: usize, other: Self) -> Self {
        self.spread(vec![axis], other.shape())
    }

    /// So many positions along an axis, from `start` on and `step` apart.
    pub fn slice(self, axis: usize, start: impl Into<Formula>, length: impl Into<Formula>, step: i64) -> Self {
        let (start, length) = (start.into(), length.into());
        let start = if length.number() == Some(0) { 0.into() } else { start };
        match start.number().map(usize::try_from) {
            Some(Ok(0)) if step == 1 && length == self.size(axis) => self,
            Some(Ok(start)) if step == 1 => self.shaped(
                self.tensor().sliced(axis, start, self.context.dim(&length)),
                self.shape_with(axis..axis + 1, [length]),
            ),
            _ => self
                .select(axis, self.context.range(&length) * self.context.integer(step) + self.context.integer(start)),
        }
    }

    /// The slice at one position, without its axis.
    pub fn at(self, axis: usize, position: impl Into<Formula>) -> Self {
        self.slice(axis, position, 1, 1).without_axis(axis)
    }

    /// The slices at `indices`, whose axes take the place of `axis`.
    pub fn select(self, axis: usize, indices: Self) -> Self {
        let selected = self.tensor().selected(axis, indices.merge(0..indices.rank()).integers());
        self.shaped(selected, self.shape_with(axis..axis + 1, [product(&indices.shape())]))
            .reshape(self.shape_with(axis..axis + 1, indices.shape()))
    }

    pub fn gather(self, axis: usize, indices: Self) -> Self {
        self.shaped(self.tensor().gathered(axis, indices.integers()), indices.shape())
    }

    /// Joins one part or more.
    pub fn concat(parts: &[Self], axis: usize) -> Self {
        let total =
            parts.iter().filter(|part| axis < part.rank()).fold(Formula::from(0), |sum, part| sum + part.size(axis));
        if let [only] = parts {
            return *only;
        }
        let joined = parts[0].tensor().joined(axis, parts[1..].iter().map(|part| part.tensor()));
        let joined = parts[0].shaped(joined, parts[0].shape_with(axis..axis + 1, [total]));
        if axis + 1 == joined.rank() { joined.made_as(Producer::Joined(parts.to_vec())) } else { joined }
    }

    /// Each element's position along `axis`, in a shape that broadcasts to this one.
    pub fn positions(self, axis: usize) -> Self {
        let shape = (axis..self.rank()).map(|own| if own == axis { self.size(axis) } else { 1.into() });
        self.context.range(&self.size(axis)).reshape(shape.collect())
    }

    /// A scalar of this value's kind.
    pub fn number(self, value: f32) -> Self {
        let tensor = self.context.float(value).tensor().converted(self.kind().computed());
        self.shaped(tensor, Vec::new())
    }

    pub fn cast(self, kind: Kind) -> Self {
        let (from, to) = (self.kind(), kind.computed());
        let is_rounded = kind != from && matches!(kind.held, ElementType::F16 | ElementType::Bf16);
        let tensor = if is_rounded { self.tensor().converted(kind.held) } else { self.tensor() }.converted(to);
        let value = if tensor.value_id() == self.tensor().value_id() { self } else { self.like(tensor) }.of_kind(kind);
        let [own, other] = [from, kind].map(|own| Some(own).filter(|own| own.held.is_integer()).map(Kind::range));
        let fits =
            from == Kind::BOOL || own.zip(other).is_some_and(|(own, other)| other[0] <= own[0] && own[1] <= other[1]);
        if fits { value } else { value.wrapped() }
    }

    /// The value, which must have one element, as a scalar.
    pub fn scalar(self) -> Result<Self> {
        ensure!(
            product(&self.shape()).number() == Some(1),
            Size,
            "it has {:?} in the place of one number",
            self.tensor()
        );
        Ok(self.reshape(Vec::new()))
    }
}
