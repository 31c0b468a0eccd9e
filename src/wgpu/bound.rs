//! Tensors as a dispatch binds them.

use slotgrad_kernels::copy::Element;

use super::{Slice, SliceMut, Target, Wgpu};
use crate::task::frame::Which;
use crate::task::span::Remote;
use crate::task::{OptionalView, SlotView, Store, views};

/// Some elements in the GPU's memory. One without any is a tensor that is missing.
#[derive(Clone, Copy, Debug)]
pub struct Bound {
    pub(crate) bytes: Remote,
    pub(crate) element: Element,
    /// Whether what is written is added.
    pub(crate) adds: bool,
}

impl Bound {
    pub(crate) const NONE: Self = Self::new(Remote { address: 0, len: 0 }, Element::F32);

    pub(crate) const fn new(bytes: Remote, element: Element) -> Self {
        Self { bytes, element, adds: false }
    }

    pub(crate) fn is_there(self) -> bool {
        self.bytes.len > 0
    }

    pub(crate) fn count(self) -> usize {
        self.bytes.len / self.element.bytes()
    }

    /// These, or else `other`. An operand is missing where the result has taken its place.
    pub(crate) fn or(self, other: Self) -> Self {
        if self.is_there() { self } else { other }
    }

    /// The same bytes as another type. Unsigned words go as `I32`.
    pub(crate) fn of(self, element: Element) -> Self {
        Self { element, ..self }
    }

    /// The same from `count` elements on.
    pub(crate) fn skip(self, count: usize) -> Self {
        Self { bytes: self.bytes.part(self.element.bytes_of(count).min(self.bytes.len)..self.bytes.len), ..self }
    }

    /// The first `count` elements.
    pub(crate) fn take(self, count: usize) -> Self {
        Self { bytes: self.bytes.part(0..self.element.bytes_of(count).min(self.bytes.len)), ..self }
    }
}

/// What [`Dispatch::read`](super::Dispatch::read) takes: a [`Slice`], or an `Option` of one.
pub trait Readable: Sealed {}

/// What [`Dispatch::write`](super::Dispatch::write) takes: a [`SliceMut`] or a [`Target`], or an `Option` of one.
pub trait Writable: Sealed {}

pub trait Sealed {
    const ELEMENT: Option<crate::ElementType>;

    fn bound(self) -> Bound;
}

impl Sealed for Bound {
    const ELEMENT: Option<crate::ElementType> = None;

    fn bound(self) -> Bound {
        self
    }
}

impl<T: crate::Element> Sealed for Slice<'_, T> {
    const ELEMENT: Option<crate::ElementType> = Some(T::TYPE);

    fn bound(self) -> Bound {
        Bound::new(self.bytes, T::TYPE.into())
    }
}

impl<T: crate::Element> Sealed for SliceMut<'_, T> {
    const ELEMENT: Option<crate::ElementType> = Some(T::TYPE);

    fn bound(self) -> Bound {
        self.0.bound()
    }
}

impl Sealed for Target<'_> {
    const ELEMENT: Option<crate::ElementType> = None;

    fn bound(self) -> Bound {
        Bound { adds: self.store == Store::Add, ..self.values.bound() }
    }
}

impl<T: Sealed> Sealed for Option<T> {
    const ELEMENT: Option<crate::ElementType> = T::ELEMENT;

    fn bound(self) -> Bound {
        self.map_or(Bound::NONE.of(T::ELEMENT.map_or(Element::F32, Into::into)), T::bound)
    }
}

impl Readable for Bound {}
impl<T: crate::Element> Readable for Slice<'_, T> {}
impl<T: Readable> Readable for Option<T> {}
impl Writable for Bound {}
impl<T: crate::Element> Writable for SliceMut<'_, T> {}
impl Writable for Target<'_> {}
impl<T: Writable> Writable for Option<T> {}

macro_rules! bound_parts {
    ($($view:ident),*) => {$(
        impl<T, P> $view<'_, T, P, Wgpu> {
            /// Like `read`, in the tensor's own type.
            pub(crate) fn values(&self) -> Bound
            where
                P: views::Readable,
            {
                self.to_read(Which::Value)
            }

            /// Like `grad`.
            pub(crate) fn seeds(&self) -> Bound
            where
                P: views::GradientReadable,
            {
                self.to_read(Which::Gradient)
            }

            /// Like `grad_target`.
            pub(crate) fn grad_out(&mut self) -> Bound
            where
                P: views::GradientWritable,
            {
                self.take_to_write(Which::Gradient)
            }

            fn to_read(&self, which: Which) -> Bound {
                self.part(which).map_or(Bound::NONE, |(bytes, element)| Bound::new(Slice::<u8>::new(bytes).bytes, element.into()))
            }

            fn take_to_write(&mut self, which: Which) -> Bound {
                let Some(((bytes, store), element)) = self.part_mut(which) else { return Bound::NONE };
                Bound { bytes: SliceMut::<u8>::new(bytes).0.bytes, element: element.into(), adds: store == Store::Add }
            }
        }
    )*};
}

bound_parts!(SlotView, OptionalView);

impl<T, P: views::Writable> SlotView<'_, T, P, Wgpu> {
    /// Like `overwrite`.
    pub(crate) fn out(&mut self) -> Bound {
        Bound { adds: false, ..self.take_to_write(Which::Value) }
    }
}
