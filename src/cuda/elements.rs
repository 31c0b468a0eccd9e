//! Elements in the type that they are stored in, which is how the built-in kernels take activations and their gradients.

use slotgrad_kernels::copy::Element;

use super::Cuda;
use super::arguments::{Out, Pointer};
use crate::task::frame::Which;
use crate::task::views::{GradientReadable, GradientWritable, Readable, Writable};
use crate::task::{DeviceKind, OptionalView, SlotView, Store};

/// Elements of `f32`, `bf16` or `f16`, as a plain address. As an argument it is the `Floats` of `floats.cuh`. The default is a
/// tensor that is missing.
#[derive(Clone, Copy, Debug)]
pub struct Elements {
    /// Where they start.
    pub address: u64,
    /// Their type.
    pub element: Element,
}

impl Default for Elements {
    fn default() -> Self {
        Self::of(0)
    }
}

impl Elements {
    /// Those that `start` points at.
    pub fn of(start: impl Pointer) -> Self {
        Self { address: start.at(), element: start.stored() }
    }

    /// Whether it is not missing.
    pub fn is_there(self) -> bool {
        self.address != 0
    }

    /// These, or else `other`. An operand is missing where the result has taken its place.
    pub fn or(self, other: impl Pointer) -> Self {
        if self.is_there() { self } else { Self::of(other) }
    }

    /// The same from `count` elements on.
    pub fn skip(self, count: usize) -> Self {
        Self { address: self.address + if self.is_there() { self.element.bytes_of(count) as u64 } else { 0 }, ..self }
    }

    /// The fields of the kernels' `Floats`.
    pub fn words(self) -> [u64; 2] {
        [self.address, (self.element.number() as u64) << 32]
    }
}

impl Pointer for Elements {
    fn at(&self) -> u64 {
        self.address
    }

    fn stored(&self) -> Element {
        self.element
    }
}

/// Whether a launch may use a kernel that is compiled with `PACKED`. `distances` are the lengths and the strides of its rows.
pub(crate) fn are_packed(tensors: &[&dyn Pointer], distances: &[usize]) -> bool {
    let mut present = tensors.iter().filter(|own| own.at() != 0).peekable();
    present.peek().is_some()
        && present.all(|own| own.stored() == Element::Bf16 && own.at().is_multiple_of(16))
        && distances.iter().all(|distance| distance.is_multiple_of(8))
}

macro_rules! stored_parts {
    ($($view:ident),*) => {$(
        impl<T, P> $view<'_, T, P, Cuda> {
            /// Like `read`, for a slot whose kernel has asked for another type than `f32`.
            pub(crate) fn floats(&self) -> Elements
            where
                P: Readable,
            {
                self.to_read(Which::Value)
            }

            /// Like `grad`.
            pub(crate) fn grad_floats(&self) -> Elements
            where
                P: GradientReadable,
            {
                self.to_read(Which::Gradient)
            }

            /// Like `grad_target`.
            pub(crate) fn grad_out(&mut self) -> Out
            where
                P: GradientWritable,
            {
                self.take_to_write(Which::Gradient)
            }

            fn to_read(&self, which: Which) -> Elements {
                let floats = |(bytes, element): (_, crate::task::ElementType)| Elements { address: Cuda::slice::<u8>(bytes).at(), element: element.into() };
                self.part(which).map(floats).unwrap_or_default()
            }

            fn take_to_write(&mut self, which: Which) -> Out {
                let Some(((bytes, store), element)) = self.part_mut(which) else { return Out::default() };
                Out { values: Elements { address: Cuda::slice_mut::<u8>(bytes).at(), element: element.into() }, adds: store == Store::Add }
            }
        }
    )*};
}

stored_parts!(SlotView, OptionalView);

impl<T, P: Writable> SlotView<'_, T, P, Cuda> {
    /// Like `overwrite`.
    pub(crate) fn out(&mut self) -> Out {
        Out { adds: false, ..self.take_to_write(Which::Value) }
    }
}
