//! Tasks in their order, over buffers that have no address yet.

use std::time::Duration;

use super::arena::ALIGNMENT;
use super::{Kept, Owner, Purpose, space};
use crate::task::erased::{AnyKernel, Pass};
use crate::task::frame::Access;
use crate::task::layout::{ByAxis, Layout};
use crate::task::{ElementType, View};

#[derive(Default)]
pub(super) struct Schedule {
    pub buffers: Vec<Buffer>,
    pub tasks: Vec<Task>,
    pub kernels: Vec<Box<dyn AnyKernel>>,
    /// The bytes of the constants that the passes have added.
    pub constants: Vec<u8>,
    /// Where forward and backward begin. The tasks before forward are folded: they run once.
    pub forward: usize,
    pub backward: usize,
    /// Tensors that stay live until the end: the program's outputs, and then the ids and the gradient of each lookup.
    pub outputs: Vec<Tensor>,
    pub kept: Vec<Kept>,
    /// Each source whose gradient lives in the arena, its value and that gradient.
    pub transient_gradients: Vec<(usize, Tensor, Tensor)>,
    /// If the goal is inspected: each value and its gradient.
    pub inspected: Vec<[Option<Tensor>; 2]>,
    /// For each node, how long its kernel's `init` took.
    pub init_times: Vec<Option<Duration>>,
    /// The device on which new buffers are made.
    pub device: usize,
}

pub(super) struct Buffer {
    pub bytes: usize,
    pub device: usize,
    /// If the buffer lies outside the arena, the number of its space.
    pub external: Option<usize>,
    pub purpose: Purpose,
    pub owner: Owner,
}

/// Elements in a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tensor {
    pub buffer: usize,
    /// Where the tensor starts in its buffer, counted in elements.
    pub offset: usize,
    pub element: ElementType,
    pub layout: Layout,
}

pub(super) struct Task {
    pub node: Option<usize>,
    pub device: usize,
    pub work: Work,
    /// In the order of their slots.
    pub operands: Vec<Operand>,
}

/// What a task does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Work {
    Kernel(usize, Pass),
    Copy,
    Zero,
    /// A copy that in-place reuse has made needless.
    Nothing,
}

pub(super) struct Operand {
    pub slot: u32,
    pub element: ElementType,
    pub sizes: ByAxis,
    pub value: Option<Use>,
    pub gradient: Option<Use>,
}

/// A tensor of a task, and what the task may do to it.
#[derive(Clone)]
pub(super) struct Use {
    pub tensor: Tensor,
    pub access: Access,
}

/// The first and the last task that use a buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub first: usize,
    pub last: usize,
}

impl Schedule {
    /// A new tensor that fills a buffer of its own.
    pub fn allocate(&mut self, element: ElementType, layout: Layout, purpose: Purpose, owner: Owner) -> Tensor {
        self.buffers.push(Buffer {
            bytes: element.bytes_of(layout.count()),
            device: self.device,
            external: None,
            purpose,
            owner,
        });
        Tensor { buffer: self.buffers.len() - 1, offset: 0, element, layout }
    }

    /// A new tensor among the plan's own constants.
    pub fn constant(&mut self, element: ElementType, layout: Layout, bytes: &[u8], owner: Owner) -> Tensor {
        let (tensor, start) = (self.allocate(element, layout, Purpose::Value, owner), self.constants.len());
        let start = start.next_multiple_of(if bytes.len() <= size_of::<u64>() { size_of::<u64>() } else { ALIGNMENT });
        self.constants.resize(start, 0);
        self.constants.extend(bytes);
        let buffer = &mut self.buffers[tensor.buffer];
        (buffer.external, buffer.bytes) = (Some(space::CONSTANTS), self.constants.len());
        Tensor { offset: start / element.bytes(), ..tensor }
    }

    /// A new tensor for what `tensor` holds, or will hold, in another form.
    pub fn allocate_like(&mut self, tensor: &Tensor, element: ElementType, layout: Layout) -> Tensor {
        let Buffer { purpose, owner, .. } = self.buffers[tensor.buffer];
        self.allocate(element, layout, purpose, owner)
    }

    pub fn copy(&mut self, node: Option<usize>, from: &Tensor, to: &Tensor, access: Access) {
        let is_plain = access == Access::Overwrite && [from.element, ElementType::F32].contains(&to.element);
        if from.element.is_blocks() && !(is_plain && to.layout.coincides(&from.layout)) {
            let wide = self.converted(node, from, ElementType::F32, from.layout.clone());
            return self.copy(node, &wide, to, access);
        }
        let operands = vec![Operand::of(0, from, Access::Read), Operand::of(1, to, access)];
        self.tasks.push(Task { node, device: self.device_of(to), work: Work::Copy, operands });
    }

    /// Copies `tensor` into a new one.
    pub fn converted(&mut self, node: Option<usize>, tensor: &Tensor, element: ElementType, layout: Layout) -> Tensor {
        let copy = self.allocate_like(tensor, element, layout);
        self.copy(node, tensor, &copy, Access::Overwrite);
        copy
    }

    /// Sets `tensor` to zero if `access` is that of its first writer.
    pub fn zero(&mut self, node: Option<usize>, tensor: &Tensor, access: Access) {
        if access != Access::Modify {
            let operands = vec![Operand::of(0, tensor, access)];
            self.tasks.push(Task { node, device: self.device_of(tensor), work: Work::Zero, operands });
        }
    }

    pub fn device_of(&self, tensor: &Tensor) -> usize {
        self.buffers[tensor.buffer].device
    }

    /// Whether a kernel on the present device can take `tensor` as it lies, when it wants `layout`.
    pub fn fits(&self, tensor: &Tensor, layout: &Layout) -> bool {
        self.device_of(tensor) == self.device && tensor.layout.coincides(layout)
    }

    /// Whether `tensor` has each element of its buffer once.
    pub fn is_whole(&self, tensor: &Tensor) -> bool {
        let Tensor { buffer, offset, element, layout } = tensor;
        *offset == 0 && element.bytes_of(layout.count()) == self.buffers[*buffer].bytes && layout.is_dense()
    }

    /// For each buffer, when it is live. `None` for one that no task uses.
    pub fn lifetimes(&self) -> Vec<Option<Lifetime>> {
        let mut lifetimes = vec![None::<Lifetime>; self.buffers.len()];
        let extend = |lifetime: &mut Option<Lifetime>, time: usize| {
            let lifetime = lifetime.get_or_insert(Lifetime { first: time, last: time });
            lifetime.last = lifetime.last.max(time);
        };
        for (time, task) in self.tasks.iter().enumerate() {
            task.uses().for_each(|used| extend(&mut lifetimes[used.tensor.buffer], time));
        }
        self.outputs.iter().for_each(|output| extend(&mut lifetimes[output.buffer], self.tasks.len()));
        // A weight is updated only when its gradient is whole and no task is left that reads the weight.
        for (_, value, gradient) in &self.transient_gradients {
            let last_read = lifetimes[value.buffer].map_or(0, |lifetime| lifetime.last.min(self.tasks.len() - 1));
            extend(&mut lifetimes[gradient.buffer], last_read);
        }
        lifetimes
    }
}

impl Task {
    pub fn uses(&self) -> impl Iterator<Item = &Use> {
        self.operands.iter().flat_map(|operand| operand.value.iter().chain(&operand.gradient))
    }

    pub fn uses_mut(&mut self) -> impl Iterator<Item = &mut Use> {
        self.operands.iter_mut().flat_map(|operand| operand.value.iter_mut().chain(&mut operand.gradient))
    }
}

impl Operand {
    pub fn of(slot: usize, tensor: &Tensor, access: Access) -> Self {
        let value = Some(Use { tensor: tensor.clone(), access });
        Self { slot: slot as u32, element: tensor.element, sizes: tensor.layout.sizes.clone(), value, gradient: None }
    }
}

impl Tensor {
    /// The same buffer seen through `view`, unless that needs a copy.
    pub fn viewed(&self, view: &View, sizes: &[usize]) -> Option<Self> {
        let (layout, offset) = self.layout.viewed(view, sizes)?;
        Some(Self { layout, offset: self.offset + offset, ..*self })
    }
}
