//! What a kernel can do with each slot.
//!
//! Every method exists on every slot, with a bound on the slot's marker type `P`. A use that the signature forbids
//! fails that bound, with a message that `#[operator]` wrote for this very slot.

use std::marker::PhantomData;

use super::frame::{Frame, SlotFrame, Which};
use super::{Element, ElementType, Store, Target};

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

/// What the bound of a refused permission is about. The lifetime puts its check off until the permission is used.
pub struct Use<'a, Answer>(PhantomData<&'a Answer>);

#[allow(missing_docs)]
pub enum Permitted {}
#[allow(missing_docs)]
pub enum Refused {}

const GRANTED: &str = "the plan gives a task all that its signature permits";
const ALIGNED: &str = "the plan aligns each tensor for the type that its kernel sees";

/// A slot's one tensor, with elements `T` and the permissions `P` that the signature gives it in this pass.
///
/// `T` is `f32` for a `Float` parameter and `i64` for an `Integer` one: the planner converts. It is `u8` for `bool`,
/// where 0 is false. For an `Element` or a `Number` parameter it is `u8` too, and gives the bytes of the type that
/// [`element`](Self::element) names. Gradients are always `f32`.
pub struct SlotView<'a, T, P>(OptionalView<'a, T, P>);

impl<'a, T: Element, P> SlotView<'a, T, P> {
    /// The size of each axis.
    pub fn sizes(&self) -> &'a [usize] {
        self.0.sizes().expect(GRANTED)
    }

    /// The type of the elements.
    pub fn element(&self) -> ElementType {
        self.0.frame.operands()[0].element
    }

    /// The elements of an input or a weight; in backward, those of a `saved` slot or a stash.
    pub fn read(&self) -> &'a [T]
    where
        P: Readable,
    {
        self.0.read().expect(GRANTED)
    }

    /// The elements to write. An output, a stash or a scratch starts as zeros, and a state with its present values.
    pub fn write(&mut self) -> &mut [T]
    where
        P: Writable,
    {
        self.0.write().expect(GRANTED)
    }

    /// As [`write`](Self::write), without paying for the zeros. The kernel must set each element before it reads it,
    /// and set them all; the interpreter puts NaN there first, and the gradient checker reports any that is left.
    pub fn overwrite(&mut self) -> &mut [T]
    where
        P: Writable,
    {
        self.0.overwrite().expect(GRANTED)
    }

    /// The gradient of an output. It is zero if nothing used the output.
    pub fn grad(&self) -> &'a [f32]
    where
        P: GradientReadable,
    {
        self.0.grad().expect(GRANTED)
    }

    /// The gradient of an input or a weight, to add to. `None` if nobody needs it.
    pub fn grad_mut(&mut self) -> Option<&mut [f32]>
    where
        P: GradientAddable,
    {
        self.0.grad_mut()
    }

    /// As [`grad_mut`](Self::grad_mut), without paying for zeros: the target says whether this kernel is the first
    /// to write the gradient, and must set every element, or comes later, and must add.
    pub fn grad_target(&mut self) -> Option<Target<'_>>
    where
        P: GradientWritable,
    {
        self.0.grad_target()
    }
}

/// A [`SlotView`] whose tensor may be missing. Each method then gives `None`.
///
/// This is the view of an optional slot; in backward, of one that is `saved(for = ..)` a gradient that may not be
/// needed; and of a slot whose memory an `in_place` or `grad_in_place` output may have taken over.
pub struct OptionalView<'a, T, P> {
    frame: SlotFrame<'a>,
    types: PhantomData<fn() -> (T, P)>,
}

impl<'a, T: Element, P> OptionalView<'a, T, P> {
    fn new(frame: SlotFrame<'a>) -> Self {
        Self { frame, types: PhantomData }
    }

    /// See [`SlotView::sizes`].
    pub fn sizes(&self) -> Option<&'a [usize]> {
        self.frame.operands().first().map(|operand| &operand.sizes[..])
    }

    /// See [`SlotView::read`].
    pub fn read(&self) -> Option<&'a [T]>
    where
        P: Readable,
    {
        self.frame.read(0, Which::Value).map(typed)
    }

    /// See [`SlotView::write`].
    pub fn write(&mut self) -> Option<&mut [T]>
    where
        P: Writable,
    {
        let (bytes, store) = self.frame.write(Which::Value)?;
        if store == Store::Overwrite {
            bytes.fill(0);
        }
        Some(typed_mut(bytes))
    }

    /// See [`SlotView::overwrite`].
    pub fn overwrite(&mut self) -> Option<&mut [T]>
    where
        P: Writable,
    {
        self.frame.write(Which::Value).map(|(bytes, _)| typed_mut(bytes))
    }

    /// See [`SlotView::grad`].
    pub fn grad(&self) -> Option<&'a [f32]>
    where
        P: GradientReadable,
    {
        self.frame.read(0, Which::Gradient).map(typed)
    }

    /// See [`SlotView::grad_mut`].
    pub fn grad_mut(&mut self) -> Option<&mut [f32]>
    where
        P: GradientAddable,
    {
        self.target().map(Target::into_sum)
    }

    /// See [`SlotView::grad_target`].
    pub fn grad_target(&mut self) -> Option<Target<'_>>
    where
        P: GradientWritable,
    {
        self.target()
    }

    fn target(&mut self) -> Option<Target<'_>> {
        self.frame.write(Which::Gradient).map(|(bytes, store)| Target { values: typed_mut(bytes), store })
    }
}

/// The tensors of a variadic slot: an iterator of [`SlotView`]s.
pub struct VariadicView<'a, T, P>(OptionalView<'a, T, P>);

impl<'a, T: Element, P> VariadicView<'a, T, P> {
    /// The elements of the tensor at `position` among those not yet iterated over, if there is one.
    pub fn read(&self, position: usize) -> Option<&'a [T]>
    where
        P: Readable,
    {
        self.0.frame.read(position, Which::Value).map(typed)
    }

    /// Iterates without using this view up.
    pub fn iter_mut(&mut self) -> VariadicView<'_, T, P> {
        VariadicView(OptionalView::new(self.0.frame.reborrow()))
    }
}

impl<'a, T: Element, P> Iterator for VariadicView<'a, T, P> {
    type Item = SlotView<'a, T, P>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.frame.pop().map(|frame| SlotView(OptionalView::new(frame)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.0.frame.operands().len();
        (len, Some(len))
    }
}

impl<T: Element, P> ExactSizeIterator for VariadicView<'_, T, P> {}

#[allow(missing_docs)]
impl<'a> Frame<'a> {
    pub fn one<T: Element, P>(&mut self) -> SlotView<'a, T, P> {
        SlotView(self.optional())
    }

    pub fn optional<T: Element, P>(&mut self) -> OptionalView<'a, T, P> {
        OptionalView::new(self.next())
    }

    pub fn variadic<T: Element, P>(&mut self) -> VariadicView<'a, T, P> {
        VariadicView(self.optional())
    }
}

fn typed<T: Element>(bytes: &[u8]) -> &[T] {
    T::from_bytes(bytes).expect(ALIGNED)
}

fn typed_mut<T: Element>(bytes: &mut [u8]) -> &mut [T] {
    T::from_bytes_mut(bytes).expect(ALIGNED)
}
