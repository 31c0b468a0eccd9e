//! Finds the operator that is to blame for the first NaN.
//!
//! A NaN often comes from an infinity that another operator has made: the slope of `sqrt` at 0 is infinite, and the
//! product before it multiplies that by 0. So each infinity is followed from the task that makes it.

use std::any::Any;

use super::execute::{Executes, is_first_write};
use crate::graph::{Node, ValueId};
use crate::plan::repeat::Repeated;
use crate::plan::watched::{Infinities, InfinityOrigin};
use crate::plan::{Plan, Work, space};
use crate::task::ElementType;
use crate::task::erased::Pass;
use crate::task::frame::{Access, Memory, Operand, Part, Region};
use crate::task::layout::Layout;
use crate::{Error, ErrorKind, Result};

/// A tensor of a task in which an element is not finite.
struct Found {
    /// The position of its part among the task's.
    part: usize,
    region: Region,
    /// Such as ``in `x.grad[2]` ``. `None` if the task is not the kernel of the operator that the user called.
    place: Option<String>,
}

/// What a search through a task's tensors found: the first that holds a NaN, and all that hold an infinity.
#[derive(Default)]
struct Scan {
    nan: Option<Found>,
    infinities: Vec<Found>,
}

/// Calls `run`, which runs the task at `index`, and fails if that writes a NaN, or an infinity into the gradient of a weight
/// or an input.
pub(crate) fn watch<D: Executes>(
    device: &D,
    plan: &mut Plan,
    index: usize,
    memory: &mut Memory<'_>,
    accumulate: bool,
    run: impl FnOnce(&mut Plan, &mut Memory<'_>) -> Result<()>,
) -> Result<()> {
    let given = scan(device, plan, index, memory, |part| !is_first_write(part, accumulate))?;
    let makers = Vec::from_iter(given.infinities.iter().map(|found| plan.infinities.maker(found.region).cloned()));
    if let Some(inner) = repeated(plan, index) {
        inner.plan.infinities = Infinities::default();
        for (found, maker) in given.infinities.iter().zip(&makers) {
            inner.plan.infinities.note(whole(inner.spaces[found.part].0), maker.clone());
        }
    }
    run(plan, memory)?;
    let written = scan(device, plan, index, memory, |part| part.access != Access::Read)?;
    if written.nan.is_none() && written.infinities.is_empty() {
        return Ok(());
    }

    let (task, earlier) = (&plan.tasks[index], makers.into_iter().flatten().next());
    let (node, is_kernel) = (task.node.map(|node| plan.nodes[node].clone()), matches!(task.work, Work::Kernel(..)));
    let is_gradient = plan.backward.contains(&index) || matches!(task.work, Work::Kernel(_, Pass::Backward));
    let vague = if is_gradient { "in its gradient" } else { "in its result" };
    let place = |found: &Found| found.place.clone().unwrap_or_else(|| vague.to_owned());
    // A copy only passes on the NaN of the data, but it can add two infinities.
    if let Some(made) = written.nan.as_ref().filter(|_| is_kernel || given.nan.is_none()) {
        return Err(first_nan(node.as_ref().filter(|_| is_kernel), &place(made), &given, earlier));
    }
    for found in &written.infinities {
        let maker = match repeated(plan, index) {
            Some(inner) => inner.plan.infinities.maker(whole(inner.spaces[found.part].0)).cloned(),
            None if given.infinities.is_empty() => {
                node.clone().map(|node| InfinityOrigin { node, place: place(found) })
            }
            None => earlier.clone(),
        };
        let is_final = found.region.space == space::gradient(space::index(found.region.space));
        if let Some(maker) = maker.as_ref().filter(|_| is_final) {
            return Err(made_infinity(maker, "which makes a gradient infinite"));
        }
        plan.infinities.note(found.region, maker);
    }
    Ok(())
}

/// The error that names who made the `loss` of a watched plan infinite, if an operator did.
pub(crate) fn blame_infinite_loss(plan: &Plan, loss: ValueId) -> Option<Error> {
    Some(made_infinity(plan.infinities.maker(plan.output(loss)?.region)?, "which makes the loss infinite"))
}

/// The error for a NaN that the kernel of `node`, or else a copy, has written at `place`.
fn first_nan(node: Option<&Node>, place: &str, given: &Scan, maker: Option<InfinityOrigin>) -> Error {
    let given_in = |found: &Found| found.place.as_ref().map_or(String::new(), |place| format!(" {place}"));
    let is_same_call = |maker: &InfinityOrigin| {
        node.is_some_and(|node| {
            (node.called(), node.origin.location, &node.origin.scope)
                == (maker.node.called(), maker.node.origin.location, &maker.node.origin.scope)
        })
    };
    let message = match (&given.nan, given.infinities.first(), maker) {
        (Some(nan), ..) => format!("it was given NaN{}, which no operator made: check the data", given_in(nan)),
        (_, _, Some(maker)) if !is_same_call(&maker) => {
            let line = node.and_then(|node| node.origin.location).map_or(String::new(), |line| format!(" at {line}"));
            let name = node.map_or("a sum".to_owned(), |node| format!("`{}`", node.called()));
            return made_infinity(&maker, &format!("which {name}{line} turned into the first NaN"));
        }
        (_, Some(infinity), None) => {
            format!("it made the first NaN, {place}, and was given an infinity{}", given_in(infinity))
        }
        _ => format!("it made the first NaN, {place}, from finite numbers: check their range"),
    };
    let error = Error::new(ErrorKind::NonFinite, message);
    node.into_iter().fold(error, |error, node| node.blame(error).with_culprit())
}

fn made_infinity(InfinityOrigin { node, place }: &InfinityOrigin, consequence: &str) -> Error {
    let message = format!("it made an infinity, {place}, {consequence}: check the range of its inputs");
    node.blame(Error::new(ErrorKind::NonFinite, message)).with_culprit()
}

/// The loop that the task runs, if it does.
fn repeated(plan: &mut Plan, index: usize) -> Option<&mut Repeated> {
    let Work::Kernel(kernel, _) = plan.tasks[index].work else { return None };
    (&mut *plan.kernels[kernel] as &mut dyn Any).downcast_mut()
}

fn whole(space: usize) -> Region {
    Region { space, start: 0, len: usize::MAX }
}

/// Looks through the `wanted` values and gradients of a task. A stash or a scratch may hold anything.
fn scan<D: Executes>(
    device: &D,
    plan: &Plan,
    index: usize,
    memory: &Memory<'_>,
    wanted: impl Fn(&Part) -> bool,
) -> Result<Scan> {
    let (task, mut scan) = (&plan.tasks[index], Scan::default());
    let node = task.node.filter(|_| matches!(task.work, Work::Kernel(..))).map(|node| &plan.nodes[node]);
    let tensors = task.operands.list().iter().flat_map(|Operand { slot, element, value, gradient, .. }| {
        let both = [(value, *element, ""), (gradient, ElementType::F32, ".grad")].into_iter();
        both.filter_map(|(part, element, suffix)| Some((*slot as usize, part.as_ref()?, element, suffix)))
    });
    for (position, (slot, part, element, suffix)) in tensors.enumerate() {
        let slot = node.and_then(|node| node.signature().slots().get(slot));
        if !wanted(part) || !element.is_float() || slot.is_some_and(|slot| slot.role().is_hidden()) {
            continue;
        }
        let bytes = device.bytes(memory, part.region)?;
        if coordinates(&bytes, part, element, |value| !value.is_finite()).is_none() {
            continue;
        }
        // The slots of a part of a definition or of a derivative mean nothing to the user.
        let slot = slot.filter(|_| node.is_some_and(|node| node.origin.defining.is_none()));
        let find = |test| {
            let at = coordinates(&bytes, part, element, test)?;
            let place = slot.map(|slot| format!("in `{}{suffix}{at:?}`", slot.name()));
            Some(Found { part: position, region: part.region, place })
        };
        scan.nan = scan.nan.or_else(|| find(f32::is_nan));
        scan.infinities.extend(find(f32::is_infinite));
    }
    Ok(scan)
}

/// The coordinates of the first element that passes the test.
fn coordinates(bytes: &[u8], part: &Part, element: ElementType, test: fn(f32) -> bool) -> Option<Vec<usize>> {
    let layout = &part.layout;
    // A weight in blocks was found finite when it was loaded.
    let at = |offset: usize| match element {
        ElementType::Blocks(_) => 0.0,
        _ => element.read_as_f32(&bytes[offset * element.bytes()..][..element.bytes()]),
    };
    // Most tensors have no such element, which a quick scan of the whole span, gaps included, can show.
    (0..layout.span()).find(|&offset| test(at(offset)))?;
    let row_major = Layout::row_major(&layout.sizes);
    let offset = |place: &Vec<usize>| place.iter().zip(&layout.strides).map(|(index, stride)| index * stride).sum();
    (0..layout.count()).map(|index| row_major.coordinates(index)).find(|place| test(at(offset(place))))
}
