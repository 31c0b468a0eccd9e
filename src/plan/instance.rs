//! Makes a node's kernel, and notes in which form it asks for its tensors.
//!
//! A kernel that takes only `f32` gets copies of the tensors that are stored as `bf16`. If it treats the positions along an axis
//! apart, it is made for a *strip* of them and runs once for each, so that those copies stay small and in the caches.

use std::time::Instant;

use smallvec::SmallVec;

use super::lowering::Lowering;
use super::repeat::Repeated;
use super::schedule::{Operand, Tensor};
use super::{Kept, Optimization, Owner, Purpose, space};
use crate::Result;
use crate::error::ensure;
use crate::graph::{Node, ValueId};
use crate::task::erased::AnyKernel;
use crate::task::frame::Access;
use crate::task::layout::{ByAxis, Layout, is_permutation};
use crate::task::setup::{SetupFrame, SlotRequest};
use crate::task::tensor_type::MAX_ELEMENTS;
use crate::task::views::KEPT_HEADER;
use crate::task::{ElementType, Role, Slot, SlotSetup, View};
use crate::transform::scan::Loop;

const MOST_STRIPS: usize = 64;

/// A node's kernel, and what it asked for.
pub(super) struct Instance {
    pub kernel: usize,
    pub requests: Vec<SlotRequest>,
    /// The stashes of the latest run, with their slots, strip after strip.
    pub stashes: Vec<(usize, Tensor)>,
    /// For a node that may be replayed: its states as they were before forward.
    pub snapshots: Vec<(ValueId, Tensor)>,
    /// For a loop: the constants of its cell's plan, which go in its last slot.
    pub constants: Option<Tensor>,
    pub strips: Strips,
}

/// How a node's tensors, other than its weights, are cut into strips: along `axis`, into `count` equal parts. The axis
/// must be one that the kernel has declared separable.
#[derive(Clone, Copy)]
pub(super) struct Strips {
    axis: usize,
    pub count: usize,
}

impl Strips {
    const WHOLE: Self = Self { axis: 0, count: 1 };

    /// Chooses strips of about `elements` elements each. Returns `None` if the kernel that made these `requests` cannot
    /// work on strips, or would gain nothing from them.
    fn of(node: &Node, requests: &[SlotRequest], elements: usize) -> Option<Self> {
        let slots = node.signature().slots().iter().zip(requests).filter(|(slot, _)| slot.role() != Role::Weight);
        let tensors = Vec::from_iter(slots.flat_map(|(_, request)| &request.tensors));
        let is_converted = tensors.iter().any(|own| own.is_narrow && own.element == ElementType::F32);
        let axes = tensors.iter().map(|own| own.separable).min().filter(|_| is_converted)?;
        let axis = (0..axes).find(|&axis| tensors[0].sizes()[axis] > 1)?;
        let (size, wanted) = (
            tensors[0].sizes()[axis],
            tensors.iter().filter(|own| own.is_narrow).map(|own| own.count()).max()? / elements,
        );
        let divisors = (1..=MOST_STRIPS).filter(|&count| size.is_multiple_of(count));
        let count = divisors.clone().find(|&count| count >= wanted).or(divisors.max())?;
        (count > 1).then_some(Self { axis, count })
    }

    fn sizes(self, slot: &Slot, mut sizes: ByAxis) -> ByAxis {
        if self.count > 1 && slot.role() != Role::Weight {
            sizes[self.axis] /= self.count;
        }
        sizes
    }

    /// One strip of a tensor in `slot`.
    pub fn cut(self, slot: &Slot, tensor: &Tensor, strip: usize) -> Tensor {
        if self.count == 1 || slot.role() == Role::Weight {
            return tensor.clone();
        }
        let sizes = self.sizes(slot, tensor.layout.sizes.clone());
        tensor
            .viewed(&View::Slice { axis: self.axis, start: strip * sizes[self.axis] }, &sizes)
            .expect("a slice needs no copy")
    }
}

impl Lowering<'_> {
    pub fn instantiate(&mut self, position: usize) -> Result<()> {
        let (node, started) = (&self.program.nodes[position], cfg!(not(target_family = "wasm")).then(Instant::now));
        let (processor, slots) = (self.program.processors[self.schedule.device], node.signature().slots());
        let init = |requests: &mut [SlotRequest]| {
            processor.kernel(
                &node.operator,
                SetupFrame { slots: requests.iter_mut(), mode: self.program.goal.mode_of(node) },
            )
        };
        let (mut requests, mut strips, mut constants) = (self.requests(node, Strips::WHOLE), Strips::WHOLE, None);
        let kernel: Box<dyn AnyKernel> = if let Some(scan) = Loop::of(node) {
            let repeated = Repeated::new(self.program, node, scan, processor)?;
            let (bytes, owner) =
                (repeated.plan.constants.bytes(), Owner::Slot { node: position, slot: slots.len() - 1 });
            constants = Some(self.schedule.constant(ElementType::U8, Layout::row_major(&[bytes.len()]), bytes, owner));
            requests[slots.len() - 2].hidden.resize(repeated.plan.footprints[0].arena);
            Box::new(repeated)
        } else {
            let whole = init(&mut requests)?;
            match processor.narrow_storage().strip().and_then(|elements| Strips::of(node, &requests, elements)) {
                Some(cut) => {
                    (requests, strips) = (self.requests(node, cut), cut);
                    init(&mut requests)?
                }
                None => whole,
            }
        };
        self.schedule.kernels.push(kernel);
        self.schedule.init_times[position] = Some(started.map(|own| own.elapsed()).unwrap_or_default());
        slots.iter().zip(&requests).try_for_each(|(slot, request)| check_request(slot, request))?;
        let (kernel, (stashes, snapshots)) = (self.schedule.kernels.len() - 1, Default::default());
        self.instances[position] = Some(Instance { kernel, requests, stashes, snapshots, constants, strips });
        Ok(())
    }

    /// What the kernel is told of its tensors.
    fn requests(&self, node: &Node, strips: Strips) -> Vec<SlotRequest> {
        let is_steady = self.steady_sources(node).is_some();
        let request = |(slot, values): (&Slot, &SmallVec<[ValueId; 2]>)| {
            let setup = |&value: &ValueId| {
                let element = slot.element.seen_as(self.program.types[value].element());
                let given = slot.role().is_read().then(|| strips.cut(slot, self.tensor(value), 0));
                let present = match &given {
                    Some(given) if element == given.element && self.schedule.fits(given, &given.layout) => {
                        given.layout.clone()
                    }
                    // A converted or transferred tensor is dense, in the order that it had.
                    Some(Tensor { layout, .. }) => Layout::dense(&layout.sizes, &layout.order()),
                    None => Layout::row_major(&strips.sizes(slot, self.program.types[value].by_axis())),
                };
                let stored = match &given {
                    Some(given) => {
                        let differs = given.element != element && self.schedule.fits(given, &given.layout);
                        (given.element, differs.then(|| Box::new(given.layout.clone())))
                    }
                    None if self.narrow[value] => (ElementType::Bf16, None),
                    None => (self.program.types[value].element(), None),
                };
                SlotSetup {
                    stored,
                    held: given.map_or(element, |given| given.element),
                    is_narrow: self.narrow[value],
                    is_steady,
                    ..SlotSetup::new(element, present, node.has_gradient(slot) && self.needs_gradient[value])
                }
            };
            SlotRequest { tensors: values.iter().map(setup).collect(), ..SlotRequest::default() }
        };
        node.signature().slots().iter().zip(&node.slots).map(request).collect()
    }

    /// The sources of the node's weights and states, or `None` unless all of them are steady (see `Goal::steady`).
    fn steady_sources(&self, node: &Node) -> Option<Vec<usize>> {
        let goal =
            Some(self.program.goal).filter(|goal| !goal.steady.is_empty() && goal.allows(Optimization::Packing))?;
        let stored = node.bindings().filter(|(slot, _)| matches!(slot.role(), Role::Weight | Role::State));
        stored
            .map(|(_, value)| self.program.source_of(value).filter(|&source| goal.steady.get(source) == Some(&true)))
            .collect()
    }

    /// The extra operand in which the kernel caches data derived from the weight `value`, such as its packed form, if
    /// the kernel asked for one. `index` is the position of the weight's slot.
    pub fn kept(&mut self, node: &Node, index: usize, value: ValueId, setup: &SlotSetup) -> Option<Operand> {
        let (packing, device) = (setup.kept?, self.schedule.device);
        let layout = Layout::row_major(&[KEPT_HEADER + packing.len]);
        let (owner, sources) = ((node.id, self.program.source_of(value)?), self.steady_sources(node)?);
        let kept =
            Kept { owner, device, form: packing.form, bytes: ElementType::F32.bytes_of(layout.count()), sources };
        let list = &mut self.schedule.kept;
        let position = list.iter().rposition(|other| other.owner == owner).unwrap_or(list.len());
        list.extend((position == list.len()).then(|| kept.clone()));
        // The layers of one definition may share a weight, and want it in different forms.
        if list[position] != kept {
            return None;
        }
        let tensor = self.schedule.allocate(ElementType::F32, layout, Purpose::Value, self.owner(value));
        self.schedule.buffers[tensor.buffer].external = Some(space::kept(position));
        Some(Operand::of(index, &tensor, Access::Modify))
    }

    /// The mask of the node's rows, which goes with its first operand.
    pub fn row_mask(&mut self, position: usize, node: &Node) -> Option<Operand> {
        let mask = self.tensor(*self.program.row_masks.get(&node.outputs().next()?)?).clone();
        Some(Operand::of(0, &self.conformed(Some(position), &mask, mask.element, mask.layout.clone()), Access::Read))
    }
}

fn check_request(slot: &Slot, request: &SlotRequest) -> Result<()> {
    let name = slot.name();
    let largest = request.hidden.forward.max(request.hidden.backward);
    ensure!(largest <= MAX_ELEMENTS, Memory, "its kernel asks for {largest} elements in `{name}`, which is too many");
    for SlotSetup { order, present, strided, .. } in &request.tensors {
        let rank = present.sizes.len();
        ensure!(
            is_permutation(order, rank),
            Kernel,
            "the order {order:?} for `{name}` must list its {rank} axes once each"
        );
        ensure!(!strided || slot.role().is_read(), Kernel, "`{name}` is written, so it cannot `accept_strides`");
    }
    Ok(())
}
