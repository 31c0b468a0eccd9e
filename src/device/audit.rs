//! Tests a kernel against its duties: to set all that it overwrites, and to add where a gradient holds a partial sum.

use super::execute::{TaskRunner, is_first_write};
use crate::Result;
use crate::error::bail;
use crate::plan::Work;
use crate::task::erased::Pass;
use crate::task::frame::{Access, Memory, Operand, Part};
use crate::task::{ElementType, Role, Signature, Slot};

/// A NaN that no arithmetic makes. As two `bf16` or `f16` it is NaN too, and as an index it is out of range.
const POISON: [u8; 4] = 0x7fd5_7fd5_u32.to_ne_bytes();

pub(super) fn poison(bytes: &mut [u8]) {
    bytes.iter_mut().zip(POISON.iter().cycle()).for_each(|(byte, poison)| *byte = *poison);
}

/// Runs a task, with the same effect as an ordinary run, and reports the first element at which its kernel fails.
pub(super) fn run(runner: &mut TaskRunner<'_>, memory: &mut Memory<'_>, signature: &Signature) -> Result<()> {
    let task = runner.task;
    let Work::Kernel(_, pass) = task.work else { return runner.run(memory, |part| is_first_write(part, false)) };
    let operands = task.operands.list().iter().map(|operand| (&signature.slots()[operand.slot as usize], operand));
    if pass == Pass::Backward {
        let gradients = operands.filter_map(|(slot, operand)| Some((slot, operand.gradient.as_ref()?)));
        return backward(runner, memory, &Vec::from_iter(gradients.filter(|(_, part)| part.access != Access::Read)));
    }
    let outputs = operands.filter(|(slot, _)| slot.role() == Role::Output);
    let outputs = Vec::from_iter(
        outputs.filter_map(|(slot, Operand { element, value, .. })| Some((slot, *element, value.as_ref()?))),
    );
    outputs.iter().for_each(|(.., part)| poison(memory.write(part.region)));
    runner.run(memory, |part| is_first_write(part, false))?;
    for (slot, element, part) in outputs {
        if let Some(at) = first_poisoned(memory.read(part.region), element) {
            let (name, at) = (slot.name(), part.layout.coordinates(at));
            bail!(
                Kernel,
                "forward leaves `{name}{at:?}` unwritten: after `overwrite()`, set each element before reading it"
            );
        }
    }
    Ok(())
}

/// Runs backward as the first writer of each gradient, and again as a later one, onto known values.
fn backward(runner: &mut TaskRunner<'_>, memory: &mut Memory<'_>, gradients: &[(&Slot, &Part)]) -> Result<()> {
    let floats = |memory: &Memory<'_>, part: &Part| bytemuck::cast_slice::<u8, f32>(memory.read(part.region)).to_vec();
    let is_gradient = |part: &Part| gradients.iter().any(|(_, gradient)| std::ptr::eq(*gradient, part));
    let before = Vec::from_iter(gradients.iter().map(|(_, part)| floats(memory, part)));
    gradients.iter().for_each(|(_, part)| poison(memory.write(part.region)));
    runner.run(memory, |part| is_gradient(part) || is_first_write(part, false))?;
    let mut terms = Vec::new();
    for (slot, part) in gradients {
        if let Some(at) = first_poisoned(memory.read(part.region), ElementType::F32) {
            let (name, at) = (slot.name(), part.layout.coordinates(at));
            bail!(
                Kernel,
                "backward leaves the gradient of `{name}{at:?}` unwritten: with `Store::Overwrite`, set every element"
            );
        }
        let term = floats(memory, part);
        let start = term.iter().filter(|value| value.is_finite()).fold(1f32, |largest, value| largest.max(value.abs()));
        bytemuck::cast_slice_mut(memory.write(part.region)).fill(start);
        terms.push((term, start));
    }
    runner.run(memory, |part| !is_gradient(part) && is_first_write(part, false))?;
    for (((slot, part), (term, start)), before) in gradients.iter().zip(terms).zip(before) {
        let sums = floats(memory, part);
        if let Some(at) = sums.iter().zip(&term).position(|(sum, term)| (sum - (start + term)).abs() > 1e-3 * start) {
            let (name, place, got, term) = (slot.name(), part.layout.coordinates(at), sums[at], term[at]);
            bail!(
                Kernel,
                "backward must add to the gradient of `{name}`, but overwrites it: `{name}{place:?}` held {start} and should \
                 gain {term}, but ends as {got}; use `+=`"
            );
        }
        let keeps = !is_first_write(part, false);
        let results = bytemuck::cast_slice_mut::<u8, f32>(memory.write(part.region)).iter_mut().zip(term).zip(before);
        results.for_each(|((result, term), before)| *result = if keeps { before + term } else { term });
    }
    Ok(())
}

/// The index of the first element that still holds the poison. A tensor of `u8` cannot be checked, since any byte is a
/// valid value.
fn first_poisoned(bytes: &[u8], element: ElementType) -> Option<usize> {
    let is_poison = |value: &[u8]| {
        value.iter().all(|byte| POISON.contains(byte)) && (value.len() == 1 || value[..2] == POISON[..2])
    };
    bytes.chunks(element.bytes()).position(is_poison).filter(|_| element != ElementType::U8)
}
