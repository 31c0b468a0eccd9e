//! What a kernel can do with each slot.
//!
//! Every method exists on every slot, with a bound on the slot's marker type `P`. A use that the signature forbids
//! fails that bound, with a message that `#[operator]` wrote for this very slot.

use std::marker::PhantomData;

use slotgrad_kernels::AnyTarget;

use super::frame::{Frame, SlotFrame, Which};
use super::span::SpanMut;
use super::{Cpu, DeviceKind, Element, ElementType, Floats, Store};

#[allow(missing_docs)]
pub trait Readable {}
#[allow(missing_docs)]
pub trait Writable {}
#[allow(missing_docs)]
pub trait GradientReadable {}
#[allow(missing_docs)]
pub trait GradientWritable {}
#[allow(missing_docs)]
pub trait GradientAddable {}

/// The type in the bound that makes a refused permission a compile error. Its lifetime delays the check of that bound
/// until a kernel actually uses the permission.
pub struct Use<'a, Answer>(PhantomData<&'a Answer>);

#[allow(missing_docs)]
pub enum Permitted {}
#[allow(missing_docs)]
pub enum Refused {}

const GRANTED: &str = "the plan gives a task all that its signature permits";

/// A slot's one tensor, with elements `T` and the permissions `P` that the signature gives it in this pass.
///
/// `T` is `f32` for a `Float` parameter and `i64` for an `Integer` one: the planner converts. It is `u8` for `bool`,
/// where 0 is false. For an `Element` or a `Number` parameter it is `u8` too, and gives the bytes of the type that
/// [`element`](Self::element) names. Gradients are always `f32`.
///
/// On the CPU the methods give plain slices; [`DeviceKind`] has their forms on each device `D`.
pub struct SlotView<'a, T, P, D = Cpu>(OptionalView<'a, T, P, D>);

impl<'a, T: Element, P, D: DeviceKind> SlotView<'a, T, P, D> {
    /// The size of each axis.
    pub fn sizes(&self) -> &'a [usize] {
        self.0.sizes().expect(GRANTED)
    }

    /// The type of the elements.
    pub fn element(&self) -> ElementType {
        self.0.frame.operands()[0].element
    }

    /// The elements of an input or a weight; in backward, those of a `saved` slot or a stash.
    pub fn read(&self) -> D::Slice<'a, T>
    where
        P: Readable,
    {
        self.0.read().expect(GRANTED)
    }

    /// The elements to write. An output, a stash or a scratch starts as zeros, and a state with its present values.
    pub fn write(&mut self) -> D::SliceMut<'_, T>
    where
        P: Writable,
    {
        self.0.write().expect(GRANTED)
    }

    /// As [`write`](Self::write), without paying for the zeros. The kernel must set each element before it reads it,
    /// and set them all; the interpreter puts NaN there first, and the gradient checker reports any that is left.
    pub fn overwrite(&mut self) -> D::SliceMut<'_, T>
    where
        P: Writable,
    {
        self.0.overwrite().expect(GRANTED)
    }

    /// The gradient of an output. It is zero if nothing used the output.
    pub fn grad(&self) -> D::Slice<'a, f32>
    where
        P: GradientReadable,
    {
        self.0.grad().expect(GRANTED)
    }

    /// The gradient of an input or a weight, to add to. `None` if nobody needs it.
    pub fn grad_mut(&mut self) -> Option<D::SliceMut<'_, f32>>
    where
        P: GradientAddable,
    {
        self.0.grad_mut()
    }

    /// As [`grad_mut`](Self::grad_mut), without paying for zeros: the target says whether this kernel is the first
    /// to write the gradient, and must set every element, or comes later, and must add.
    pub fn grad_target(&mut self) -> Option<D::Target<'_>>
    where
        P: GradientWritable,
    {
        self.0.grad_target()
    }
}

impl<'a, P> SlotView<'a, f32, P> {
    /// [`read`](Self::read) for a slot that the kernel has had [`accept_narrow`](super::SlotSetup::accept_narrow).
    pub fn read_narrow(&self) -> Floats<'a>
    where
        P: Readable,
    {
        self.0.read_narrow().expect(GRANTED)
    }

    /// For an output that the kernel may have asked to [`write_narrow`](super::SlotSetup::write_narrow).
    pub(crate) fn overwrite_narrow(&mut self) -> AnyTarget<'_>
    where
        P: Writable,
    {
        self.0.any_target(Which::Value).expect(GRANTED)
    }

    pub(crate) fn grad_narrow(&self) -> Floats<'a>
    where
        P: GradientReadable,
    {
        self.0.floats(Which::Gradient).expect(GRANTED)
    }

    pub(crate) fn needed_rows(&self) -> Option<&'a [u8]> {
        self.0.needed_rows()
    }

    /// The memory that the kernel has asked to [`keep`](super::SlotSetup::keep) with this weight. If it has not been
    /// filled since the weights last changed, `fill` is called on it first.
    pub(crate) fn kept(&mut self, fill: impl FnOnce(&mut [f32])) -> Option<&[f32]> {
        let (header, values) =
            Cpu::slice_mut::<f32>(self.0.frame.write_at(1, Which::Value)?.0).split_at_mut(KEPT_HEADER);
        if header[0] == 0.0 {
            fill(values);
            header[0] = 1.0;
        }
        Some(values)
    }
}

/// The number of `f32` in the header before the data that a kernel keeps. The first is 0 until the data has been
/// filled.
pub(crate) const KEPT_HEADER: usize = 16;

impl<'a, P> OptionalView<'a, f32, P> {
    /// See [`SlotView::read_narrow`].
    pub fn read_narrow(&self) -> Option<Floats<'a>>
    where
        P: Readable,
    {
        self.floats(Which::Value)
    }

    pub(crate) fn grad_target_narrow(&mut self) -> Option<AnyTarget<'_>>
    where
        P: GradientWritable,
    {
        self.any_target(Which::Gradient)
    }

    /// With the first operand of an operator that skips rows: a byte for each row, which is 0 if nobody needs its results.
    pub(crate) fn needed_rows(&self) -> Option<&'a [u8]> {
        self.frame.read(1, Which::Value).map(Cpu::slice)
    }

    fn floats(&self, part: Which) -> Option<Floats<'a>> {
        let bytes = self.frame.read(0, part)?.host()?;
        Some(part.of(&self.frame.operands()[0])?.element.floats(bytes))
    }

    fn any_target(&mut self, part: Which) -> Option<AnyTarget<'_>> {
        let element = part.of(self.frame.operands().first()?)?.element;
        let (bytes, store) = self.frame.write(part)?;
        let store = if part == Which::Value { Store::Overwrite } else { store };
        Some(match element {
            ElementType::Bf16 => AnyTarget::Bf16(Cpu::slice_mut(bytes), store),
            _ => Cpu::target(bytes, store).into(),
        })
    }
}

/// A [`SlotView`] whose tensor may be missing. Each method then gives `None`.
///
/// This is the view of an optional slot; in backward, of one that is `saved(for = ..)` a gradient that may not be
/// needed; and of a slot whose memory an `in_place` or `grad_in_place` output may have taken over.
pub struct OptionalView<'a, T, P, D = Cpu> {
    frame: SlotFrame<'a>,
    device: &'a D,
    types: PhantomData<fn() -> (T, P)>,
}

impl<'a, T: Element, P, D: DeviceKind> OptionalView<'a, T, P, D> {
    fn new(frame: SlotFrame<'a>, device: &'a D) -> Self {
        Self { frame, device, types: PhantomData }
    }

    /// See [`SlotView::sizes`].
    pub fn sizes(&self) -> Option<&'a [usize]> {
        self.frame.operands().first().map(|operand| &operand.sizes[..])
    }

    /// See [`SlotView::read`].
    pub fn read(&self) -> Option<D::Slice<'a, T>>
    where
        P: Readable,
    {
        self.frame.read(0, Which::Value).map(D::slice)
    }

    /// See [`SlotView::write`].
    pub fn write(&mut self) -> Option<D::SliceMut<'_, T>>
    where
        P: Writable,
    {
        self.cleared(Which::Value).map(D::slice_mut)
    }

    /// See [`SlotView::overwrite`].
    pub fn overwrite(&mut self) -> Option<D::SliceMut<'_, T>>
    where
        P: Writable,
    {
        self.frame.write(Which::Value).map(|(bytes, _)| D::slice_mut(bytes))
    }

    /// See [`SlotView::grad`].
    pub fn grad(&self) -> Option<D::Slice<'a, f32>>
    where
        P: GradientReadable,
    {
        self.frame.read(0, Which::Gradient).map(D::slice)
    }

    /// See [`SlotView::grad_mut`].
    pub fn grad_mut(&mut self) -> Option<D::SliceMut<'_, f32>>
    where
        P: GradientAddable,
    {
        self.cleared(Which::Gradient).map(D::slice_mut)
    }

    /// See [`SlotView::grad_target`].
    pub fn grad_target(&mut self) -> Option<D::Target<'_>>
    where
        P: GradientWritable,
    {
        self.frame.write(Which::Gradient).map(|(bytes, store)| D::target(bytes, store))
    }

    /// The bytes to write, with zeros in place of stale ones.
    fn cleared(&mut self, part: Which) -> Option<SpanMut<'_>> {
        let (mut bytes, store) = self.frame.write(part)?;
        if store == Store::Overwrite {
            self.device.clear(&mut bytes);
        }
        Some(bytes)
    }
}

/// For kernels that take floats in the type that they are stored in: a part's bytes, with that type.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl<'a, T, P, D> OptionalView<'a, T, P, D> {
    pub(crate) fn part(&self, which: Which) -> Option<(super::span::Span<'a>, ElementType)> {
        Some((self.frame.read(0, which)?, which.of(&self.frame.operands()[0])?.element))
    }

    pub(crate) fn part_mut(&mut self, which: Which) -> Option<((SpanMut<'_>, Store), ElementType)> {
        let element = which.of(self.frame.operands().first()?)?.element;
        Some((self.frame.write(which)?, element))
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl<'a, T, P, D> SlotView<'a, T, P, D> {
    pub(crate) fn part(&self, which: Which) -> Option<(super::span::Span<'a>, ElementType)> {
        self.0.part(which)
    }

    pub(crate) fn part_mut(&mut self, which: Which) -> Option<((SpanMut<'_>, Store), ElementType)> {
        self.0.part_mut(which)
    }
}

/// The tensors of a variadic slot: an iterator of [`SlotView`]s.
pub struct VariadicView<'a, T, P, D = Cpu>(OptionalView<'a, T, P, D>);

impl<'a, T: Element, P, D: DeviceKind> VariadicView<'a, T, P, D> {
    /// The elements of the tensor at `position` among those not yet iterated over, if there is one.
    pub fn read(&self, position: usize) -> Option<D::Slice<'a, T>>
    where
        P: Readable,
    {
        self.0.frame.read(position, Which::Value).map(D::slice)
    }

    /// Iterates without using this view up.
    pub fn iter_mut(&mut self) -> VariadicView<'_, T, P, D> {
        VariadicView(OptionalView::new(self.0.frame.reborrow(), self.0.device))
    }
}

impl<'a, T: Element, P, D: DeviceKind> Iterator for VariadicView<'a, T, P, D> {
    type Item = SlotView<'a, T, P, D>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.frame.pop().map(|frame| SlotView(OptionalView::new(frame, self.0.device)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.0.frame.operands().len();
        (len, Some(len))
    }
}

impl<T: Element, P, D: DeviceKind> ExactSizeIterator for VariadicView<'_, T, P, D> {}

#[allow(missing_docs)]
impl<'a, D: DeviceKind> Frame<'a, D> {
    pub fn one<T: Element, P>(&mut self) -> SlotView<'a, T, P, D> {
        SlotView(self.optional())
    }

    pub fn optional<T: Element, P>(&mut self) -> OptionalView<'a, T, P, D> {
        OptionalView::new(self.next(), self.device)
    }

    pub fn variadic<T: Element, P>(&mut self) -> VariadicView<'a, T, P, D> {
        VariadicView(self.optional())
    }
}
