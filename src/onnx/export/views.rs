//! The operators that only look at a tensor differently, a user's too.

use super::translation::NodeContext;
use super::writer::{Name, Size};
use crate::error::bail;
use crate::graph::ValueId;
use crate::onnx::tensor::Kind;
use crate::ops::reshape::Unflatten;
use crate::ops::slice::Trim;
use crate::ops::{Broadcast, Flatten, Reshape, Slice};
use crate::task::View;
use crate::{ElementType, Result};

impl NodeContext<'_> {
    pub fn view(self) -> Result<Vec<Name>> {
        let x = self.node.reads().next().expect("a view has an input");
        let view = |(position, y): (usize, ValueId)| {
            let view = self.node.operator.0.view(self.of.type_of(x), position).expect("it is a view");
            match self.moved(x, y, &view) {
                Some(moved) => Ok(self.converted(moved, self.of.type_of(x).element(), self.of.type_of(y).element())),
                None => bail!(
                    Unsupported,
                    "the export cannot tell how its result follows the variable axes: give them fixed sizes"
                ),
            }
        };
        self.node.outputs().enumerate().map(view).collect()
    }

    /// The sizes of the result `y`, as far as they can be told before it is there.
    fn target(self, x: ValueId, y: ValueId) -> Vec<Option<Size>> {
        let (w, mut sizes) = (self.w, self.of.sizes(x));
        if self.is::<Reshape>() || self.is::<Broadcast>() {
            sizes = self.sizes("to");
        } else if let Some(&Flatten { first, last }) = self.get() {
            let product = w.product(&sizes[first..=last]);
            sizes.splice(first..=last, [product]);
        } else if let Some(&Unflatten { axis }) = self.get() {
            let outer = self.sizes("outer")[0];
            let inner = Size::Computed(w.op("Div", &[w.shape(&sizes[axis..=axis]), w.shape(&[outer])]));
            sizes.splice(
                axis..=axis,
                [
                    outer,
                    if self.of.varies(y, axis + 1) { inner } else { Size::Fixed(self.of.type_of(y).sizes()[axis + 1]) },
                ],
            );
        } else {
            let largest = self.of.type_of(y).sizes().into_iter().enumerate();
            return largest.map(|(axis, size)| (!self.of.varies(y, axis)).then_some(Size::Fixed(size))).collect();
        }
        sizes.into_iter().map(Some).collect()
    }

    fn moved(self, x: ValueId, y: ValueId, view: &View) -> Option<Name> {
        let (w, name, [from, to]) = (self.w, self.of.value(x), [x, y].map(|own| self.of.type_of(own).sizes()));
        match view {
            View::Permute(order) => Some(w.transpose(name, order)),
            // Two variable axes may have the same limit, and change places.
            View::Reshape
                if from == to
                    && !(self.is::<Reshape>() && (0..to.len()).filter(|&axis| self.of.varies(y, axis)).count() > 1) =>
            {
                Some(name)
            }
            View::Reshape => w.reshape(name, &self.target(x, y)),
            View::Broadcast(places) => {
                let mut order = Vec::from_iter(0..places.len());
                order.sort_by_key(|&axis| places[axis]);
                let first = places.iter().copied().min().unwrap_or(to.len());
                let new =
                    Vec::from_iter((first..to.len()).filter(|axis| !places.contains(axis)).map(|axis| axis - first));
                let of_input = |axis: usize| places.iter().position(|&own| own == axis).map(|own| self.of.size(x, own));
                let sizes = self.target(x, y).into_iter().enumerate().map(|(axis, size)| size.or(of_input(axis)));
                Some(w.expand(w.unsqueeze(w.transpose(name, &order), &new), &sizes.collect::<Option<Vec<_>>>()?))
            }
            &View::Slice { axis, start } => {
                let number = |value: i64| w.integers(&[value]);
                let (start, end) = match self.get::<Trim>() {
                    Some(trim) => (trim.start, number(if trim.end == 0 { i64::MAX } else { -(trim.end as i64) })),
                    None => match if self.is::<Slice>() { self.sizes("length")[0] } else { self.target(x, y)[axis]? } {
                        Size::Fixed(length) => (start as i64, number((start + length) as i64)),
                        Size::Computed(length) => (start as i64, w.op("Add", &[length, number(start as i64)])),
                    },
                };
                Some(w.op("Slice", &[name, number(start), end, w.axes(&[axis])]))
            }
        }
    }

    /// The elements in the type that those of `to` are computed in.
    fn converted(self, x: Name, from: ElementType, to: ElementType) -> Name {
        let (w, kind) = (self.w, Kind::same_as(to));
        if Kind::same_as(from).computed() == kind.computed() {
            return x;
        }
        if !from.is_float() || !to.is_integer() {
            return w.cast(x, kind.computed());
        }
        // ONNX leaves open what becomes of a float beyond the range of an integer, where ours saturates.
        let [low, high] = kind.range();
        let within = w.cast(
            w.op("Clip", &[x, w.scalar(low as f32), w.scalar((high as f32).min((i64::MAX as f32).next_down()))]),
            ElementType::I64,
        );
        if to == ElementType::I32 { w.op("Min", &[within, w.scalar(high)]) } else { within }
    }
}
