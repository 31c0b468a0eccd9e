//! In a debug build, hands a user's kernel to the checker just before it first runs, with a copy of its operands.

use std::hash::BuildHasher;

use slotgrad_kernels::copy::Transfer;

use super::Device;
use crate::error::lock;
use crate::graph::{Literal, Node};
use crate::plan::watched::UncheckedKernel;
use crate::plan::{Plan, Task, Work};
use crate::task::erased::Pass;
use crate::task::frame::{Memory, Operand};
use crate::task::layout::Layout;
use crate::task::signature::Flag;
use crate::task::{Cpu, ElementType, Mode, Role, Slot, Store};
use crate::{Precision, Result};

/// A user's kernel that is about to run for the first time.
pub(crate) struct FirstUse<'a> {
    pub node: &'a Node,
    pub mode: Mode,
    /// The session's threads, with memory of its own and products in `f32`.
    pub device: Device,
    pub operands: Vec<Given>,
    /// For each output, whether a gradient reaches it.
    pub reached: &'a [bool],
}

/// An operand as the kernel sees it.
#[derive(Clone)]
pub(crate) struct Given {
    pub slot: &'static Slot,
    pub element: ElementType,
    pub sizes: Vec<usize>,
    /// Dense and row-major. A size slot has none.
    pub values: Literal,
    pub needs_gradient: bool,
}

/// The function that checks a kernel. It runs sessions, which this module may not import, so the checker registers it
/// through `inventory`.
pub(crate) struct Trial(pub fn(&FirstUse<'_>) -> Result<()>);

inventory::collect!(Trial);

/// Tries the kernel of a task, unless it is built in or has been tried for the same line and gradients in this session.
pub(super) fn try_kernel(cpu: &Cpu, plan: &mut Plan, task: usize, memory: &Memory<'_>) -> Result<()> {
    let task = &plan.tasks[task];
    let (Some(tried), Some(position), Work::Kernel(_, Pass::Forward)) = (&cpu.tried, task.node, &task.work) else {
        return Ok(());
    };
    let Some(Some(untried)) = plan.untried.get(position) else { return Ok(()) };
    let (node, mode) = (&plan.nodes[position], plan.modes[position]);
    let gradients = Vec::from_iter(untried.operands.iter().map(|(_, needs_gradient)| needs_gradient));
    let identity = (node.signature().name(), node.origin.location, &node.origin.scope, mode, gradients);
    let key = foldhash::fast::FixedState::default().hash_one(identity);
    // A batch without samples shows nothing, so the trial waits for another.
    let is_empty = untried.operands.iter().any(|(tensor, _)| tensor.count() == 0);
    if !is_empty && !lock(tried).contains(&key) {
        let device = Device::builder().on(cpu.engine.with_precision(Precision::F32));
        let operands = operands(cpu, node, untried, task, memory);
        let first_use = FirstUse { node, mode, device, operands, reached: &untried.reached };
        inventory::iter::<Trial>.into_iter().try_for_each(|Trial(check)| check(&first_use))?;
        lock(tried).insert(key);
    }
    plan.untried[position] = None;
    Ok(())
}

fn operands(cpu: &Cpu, node: &Node, untried: &UncheckedKernel, task: &Task, memory: &Memory<'_>) -> Vec<Given> {
    let slot_of = |operand: &Operand| &node.signature().slots()[operand.slot as usize];
    let mut tensors = task.operands.list().iter().filter(|operand| slot_of(operand).role().is_bound());
    let slots = node.bindings().map(|(slot, _)| slot).filter(|slot| slot.role().is_bound());
    let given = slots.zip(&untried.operands).map(|(slot, (tensor, needs_gradient))| {
        let operand = if slot.role() == Role::Size { None } else { tensors.next() };
        // An operand that an output replaces lies in that output's memory.
        let replaces = |output: &&Operand| slot_of(output).has(&Flag::InPlace(slot.name().to_owned()));
        let holder = operand.filter(|own| own.value.is_some()).or_else(|| task.operands.list().iter().find(replaces));
        Given {
            slot,
            element: operand.map_or(tensor.element(), |operand| operand.element),
            sizes: tensor.sizes(),
            values: holder.map(|holder| dense(cpu, holder, memory)).unwrap_or_default(),
            needs_gradient: *needs_gradient,
        }
    });
    given.collect()
}

fn dense(cpu: &Cpu, Operand { element, value, .. }: &Operand, memory: &Memory<'_>) -> Literal {
    let Some(part) = value else { return Literal::default() };
    let (layout, row_major) = (&part.layout, Layout::row_major(&part.layout.sizes));
    let len = layout.count() * element.bytes();
    let mut words = vec![0u64; len.div_ceil(size_of::<u64>())];
    let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..len];
    let transfer =
        Transfer::new(&layout.sizes, ((*element).into(), &layout.strides), ((*element).into(), &row_major.strides));
    transfer.run(&cpu.engine, memory.read(part.region), bytes, Store::Overwrite);
    Literal::new(bytes)
}
