//! What a kernel learns and asks for when a plan is made.

use std::slice;

use slotgrad_kernels::Packing;
use smallvec::SmallVec;

use super::layout::{ByAxis, Layout};
use super::{ElementType, Mode};

/// One tensor, as [`Kernel::init`](super::Kernel::init) sees it.
///
/// A kernel gets every tensor and gradient dense and row-major unless it asks otherwise here. The planner copies
/// where it must, so asking for the layout that an input already has saves a pass over memory.
#[derive(Debug)]
pub struct SlotSetup {
    pub(crate) element: ElementType,
    /// The element type that an input currently has in memory.
    pub(crate) held: ElementType,
    /// How an input lies now. An output starts out row-major.
    pub(crate) present: Layout,
    pub(crate) needs_grad: bool,
    pub(crate) order: ByAxis,
    pub(crate) strided: bool,
    /// The planner stores it and its gradient as `bf16`.
    pub(crate) is_narrow: bool,
    pub(crate) grad_element: ElementType,
    /// The number of leading axes along which the kernel computes each position independently, so that the planner may
    /// run it on a few positions at a time.
    pub(crate) separable: usize,
    /// Whether all of the node's weights and states seldom change, so that the kernel may cache data derived from them.
    pub(crate) is_steady: bool,
    pub(crate) kept: Option<Packing>,
    /// The element type in which the planner stores the tensor. If `present` describes a converted copy of an input,
    /// this also has the layout of the stored original.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) stored: (ElementType, Option<Box<Layout>>),
    /// The kernel cannot add to its gradient, so the planner does that.
    pub(crate) only_overwrites_grad: bool,
}

impl SlotSetup {
    pub(crate) fn new(element: ElementType, present: Layout, needs_grad: bool) -> Self {
        Self {
            element,
            held: element,
            order: (0..present.sizes.len()).collect(),
            present,
            needs_grad,
            strided: false,
            is_narrow: false,
            grad_element: ElementType::F32,
            separable: 0,
            is_steady: false,
            kept: None,
            stored: (element, None),
            only_overwrites_grad: false,
        }
    }

    /// The size of each axis.
    pub fn sizes(&self) -> &[usize] {
        &self.present.sizes
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.present.count()
    }

    /// The type in which the kernel gets the elements.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// Whether backward will compute, or be given, the gradient of this tensor.
    pub fn needs_grad(&self) -> bool {
        self.needs_grad
    }

    /// The distance in elements between neighbours along each axis, as the input lies now. It is 0 along an axis
    /// that is broadcast.
    pub fn strides(&self) -> &[usize] {
        &self.present.strides
    }

    /// The axes from the outermost in memory to the innermost, as the input lies now.
    pub fn order(&self) -> Vec<usize> {
        self.present.order().to_vec()
    }

    /// Asks for the tensor and its gradient without gaps, with the axes in `order` from the outermost to the
    /// innermost. `[0, 2, 3, 1]` is an image with its channels last.
    pub fn set_order(&mut self, order: &[usize]) {
        self.order = order.into();
    }

    /// Takes an input as it lies, with its present [`strides`](Self::strides). Its gradient stays dense.
    pub fn accept_strides(&mut self) {
        self.strided = true;
    }

    /// Takes an input of `bf16`, `f16` or blocks as it lies, which spares its copy in `f32`. The kernel must then read it with
    /// [`read_narrow`](super::SlotView::read_narrow).
    pub fn accept_narrow(&mut self) {
        if self.element == ElementType::F32 && self.held.is_float() {
            self.element = self.held;
        }
    }

    /// Writes an output as `bf16`, if that is how it is stored. Says whether it is.
    pub(crate) fn write_narrow(&mut self) -> bool {
        if self.is_narrow {
            self.element = ElementType::Bf16;
        }
        self.is_narrow
    }

    /// Reads or writes the gradient as `bf16`, if that is how it is stored.
    pub(crate) fn accept_narrow_grad(&mut self) {
        if self.is_narrow {
            self.grad_element = ElementType::Bf16;
        }
    }

    /// Asks for floats as `element`, which the planner converts to or from unless that is how they are stored. Call it before
    /// looking at the strides.
    #[cfg(feature = "cuda")]
    pub(crate) fn take_as(&mut self, element: ElementType) {
        self.element = element;
        if let Some(layout) = self.stored.1.take_if(|_| self.stored.0 == element) {
            self.present = *layout;
        }
    }

    /// Asks for floats and their gradient as they are stored, whichever type that is. It leaves other elements alone.
    #[cfg(feature = "cuda")]
    pub(crate) fn take_as_stored(&mut self) {
        if self.element.is_float() && self.stored.0.is_float() {
            self.take_as(self.stored.0);
            self.accept_narrow_grad();
        }
    }

    /// Asks for memory that lasts for as long as the operator's weights stay the same, if they are steady.
    pub(crate) fn keep(&mut self, packing: Option<Packing>) {
        self.kept = packing.filter(|_| self.is_steady);
    }

    /// The strides of the tensor as it has been asked for so far.
    pub fn final_strides(&self) -> Vec<usize> {
        self.layout().strides.to_vec()
    }

    /// The strides of its gradient, as it has been asked for so far.
    pub fn grad_strides(&self) -> Vec<usize> {
        self.grad_layout().strides.to_vec()
    }

    pub(crate) fn layout(&self) -> Layout {
        if self.strided { self.present.clone() } else { self.grad_layout() }
    }

    pub(crate) fn grad_layout(&self) -> Layout {
        Layout::dense(self.sizes(), &self.order)
    }
}

/// A scratch or a stash, which is empty until [`Kernel::init`](super::Kernel::init) sizes it.
#[derive(Debug, Default)]
pub struct HiddenSetup {
    pub(crate) forward: usize,
    pub(crate) backward: usize,
}

impl HiddenSetup {
    /// Asks for this many elements in both passes.
    pub fn resize(&mut self, count: usize) {
        self.resize_each(count, count);
    }

    /// Asks for a different number of elements in each pass. A stash has the number given for forward.
    pub fn resize_each(&mut self, forward: usize, backward: usize) {
        (self.forward, self.backward) = (forward, backward);
    }
}

/// The tensors of one slot, or its hidden memory.
#[derive(Debug, Default)]
pub(crate) struct SlotRequest {
    pub tensors: SmallVec<[SlotSetup; 1]>,
    pub hidden: HiddenSetup,
}

/// Hands out the slots in the signature's order, to fill the struct that `Kernel::init` takes.
pub struct SetupFrame<'a> {
    pub(crate) slots: slice::IterMut<'a, SlotRequest>,
    pub(crate) mode: Mode,
}

#[allow(missing_docs)]
impl<'a> SetupFrame<'a> {
    fn next(&mut self) -> &'a mut SlotRequest {
        self.slots.next().expect("one call for each slot")
    }

    pub fn one(&mut self) -> &'a mut SlotSetup {
        &mut self.next().tensors[0]
    }

    pub fn optional(&mut self) -> Option<&'a mut SlotSetup> {
        self.next().tensors.first_mut()
    }

    pub fn variadic(&mut self) -> &'a mut [SlotSetup] {
        &mut self.next().tensors
    }

    pub fn hidden(&mut self) -> &'a mut HiddenSetup {
        &mut self.next().hidden
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }
}
