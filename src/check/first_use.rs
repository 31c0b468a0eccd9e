//! The check that a debug build makes of a user's kernel at its first use, on the operands of that use.
//!
//! Nobody has asked for this check, so it reports only what is certain. If anything keeps the operator from running
//! alone, the check passes, since the real run comes next and reports that better.

use std::sync::Arc;

use super::probe::Probe;
use super::{Checker, Operand, Start, operand};
use crate::device::Watch;
use crate::device::first_use::{FirstUse, Given, Trial};
use crate::graph::axes::label;
use crate::graph::{GraphData, Literal};
use crate::task::Role;
use crate::{ElementType, Error, ErrorKind, Feed, Graph, Result};

inventory::submit!(Trial(check));

/// How many elements of each tensor are moved, and how many if the operands are large and cannot be cut.
const SAMPLES: usize = 12;
const FEW_SAMPLES: usize = 2;

/// A fast approximation in forward is not a mistake, so the gradient may be off by this share.
const TOLERANCE: f32 = 0.05;

/// Finite differences run forward many times, on a corner of each operand that has about this many elements.
const CORNER: usize = 1024;

fn check(first_use: &FirstUse<'_>) -> Result<()> {
    let FirstUse { node, mode, operands, .. } = first_use;
    let checker = Checker { is_lenient: true, ..Checker::new().mode(*mode).tolerance(TOLERANCE) };
    // A kernel's loops may go wrong only at its real sizes, so `audit` runs on the whole operands.
    let checked = alone(first_use, operands, |graph, start| audit(&checker, first_use, graph, start)).and_then(|_| {
        if node.operator.0.has_surrogate_gradient() || !operands.iter().any(is_moved) {
            return Ok(());
        }
        let compare = |operands: &[Given]| {
            let is_small = operands.iter().all(|given| count(given) <= 16 * CORNER);
            let checker = checker.clone().samples(if is_small { SAMPLES } else { FEW_SAMPLES });
            alone(first_use, operands, |graph, start| compare(&checker, first_use, graph, start))
        };
        let corner = corner(operands);
        let is_cut = corner.iter().zip(operands).any(|(corner, whole)| corner.sizes != whole.sizes);
        // The operator may insist on the sizes that it was given.
        if compare(&corner)? || !is_cut { Ok(()) } else { compare(operands).map(drop) }
    });
    checked.map_err(|error| error.at(&node.origin).with_culprit())
}

/// Whether finite differences can measure the gradient of an operand. A 16-bit float cannot be moved by a little.
fn is_moved(given: &Given) -> bool {
    given.needs_gradient && given.element == ElementType::F32
}

fn count(given: &Given) -> usize {
    given.sizes.iter().product()
}

/// Calls `check` with a graph of the operator alone. `false` if that graph cannot be built or run.
fn alone(
    first_use: &FirstUse<'_>,
    operands: &[Given],
    check: impl FnOnce(&Graph, &Start<'_>) -> Result<bool>,
) -> Result<bool> {
    let operands = Vec::from_iter(operands.iter().map(|given @ Given { slot, element, sizes, values, .. }| {
        let floats = || values.bytes().chunks_exact(element.bytes()).map(|each| element.read_as_f32(each));
        let operand = match slot.role() {
            Role::Size => Operand::sizes(sizes.clone()),
            Role::State => Operand::values(sizes.clone(), &Vec::from_iter(floats())),
            _ if is_moved(given) => Operand::values(sizes.clone(), bytemuck::cast_slice(values.bytes())),
            _ => Operand::of_bytes(sizes.clone(), *element, values.bytes()),
        };
        (slot.name(), operand)
    }));
    let Ok((graph, start)) = operand::graph(first_use.node.operator.clone(), &operands) else { return Ok(false) };
    // An output that no gradient reaches in the model gets none here either.
    let has_backward = first_use.reached.contains(&true);
    let outputs = graph.0.outputs.iter().zip(first_use.reached).filter(|(_, is_reached)| **is_reached || !has_backward);
    let outputs = outputs.map(|(output, _)| output.clone()).collect();
    check(&Graph(Arc::new(GraphData { outputs, ..GraphData::clone(&graph.0) })), &start)
}

/// Fails if the kernel leaves an element unwritten, or overwrites a gradient to which it should add.
fn audit(checker: &Checker, first_use: &FirstUse<'_>, graph: &Graph, start: &Start<'_>) -> Result<bool> {
    let (feed, device) = (Feed::new(), &first_use.device);
    let ran = if first_use.operands.iter().any(is_moved) {
        let probe = Probe::new(checker, graph, graph.0.outputs.len(), &feed, start, device);
        probe.and_then(|mut probe| probe.subjects().map(drop))
    } else {
        checker.session(graph, device, start).and_then(|mut session| {
            session.built.model.engine.executor.settings.watch = Watch::Duties;
            session.forward(&feed).map(drop)
        })
    };
    match ran {
        Err(error) if error.kind() == ErrorKind::Kernel => Err(error),
        ran => Ok(ran.is_ok()),
    }
}

/// Fails if a gradient differs from finite differences.
fn compare(checker: &Checker, first_use: &FirstUse<'_>, graph: &Graph, start: &Start<'_>) -> Result<bool> {
    let feed = Feed::new();
    let Ok(mut probe) = Probe::new(checker, graph, graph.0.outputs.len(), &feed, start, &first_use.device) else {
        return Ok(false);
    };
    let Ok(subjects) = probe.subjects() else { return Ok(false) };
    let overall = super::largest_gradient(&subjects);
    for mut subject in subjects {
        // Real data may lie where there is no slope, as 0 does for a square root.
        let has_slope = |&at: &usize| subject.values[at].is_finite() && subject.gradient[at].is_finite();
        let positions = Vec::from_iter(checker.sample(&subject.name, subject.values.len()).filter(has_slope));
        let Some(&first) = positions.first() else { continue };
        // A kernel with a random generator of its own gives other results on each run, which would be mistaken for a
        // slope.
        let (value, mut repeats) = (subject.values[first], true);
        for _ in 0..2 {
            repeats &= probe.change(&mut subject, first, value).is_ok_and(|change| change.amount == 0.0);
        }
        match repeats.then(|| checker.undecided(&mut probe, &mut subject, &positions, overall)) {
            Some(Err(error)) if error.kind() == ErrorKind::Kernel => {
                let fix = "correct `backward`, or implement `Rules::has_surrogate_gradient` if this is meant";
                return Err(Error::new(
                    ErrorKind::Kernel,
                    format!("{}: {error}: {fix}", first_use.node.signature().name()),
                ));
            }
            _ => {}
        }
    }
    Ok(true)
}

/// The operands with their outer axes cut short. An axis that the signature ties to others is cut in all of them.
///
/// Rows stay whole, since their values may belong together, as probabilities that add up to 1 do.
fn corner(operands: &[Given]) -> Vec<Given> {
    let mut operands = operands.to_vec();
    for large in 0..operands.len() {
        let rank = operands[large].sizes.len();
        for axis in 0..rank.saturating_sub(1).max(rank.min(1)) {
            let (given, size) = (&operands[large], operands[large].sizes[axis]);
            let (name, kept) = (label(given.slot, rank, axis), (size * CORNER / count(given)).max(3));
            for other in operands.iter_mut().filter(|_| kept < size) {
                for own in 0..other.sizes.len() {
                    if other.sizes[own] == size && label(other.slot, other.sizes.len(), own) == name {
                        cut(other, own, kept);
                    }
                }
            }
        }
    }
    operands
}

/// Keeps the first `kept` positions along an axis.
fn cut(given: &mut Given, axis: usize, kept: usize) {
    let each = given.sizes[axis + 1..].iter().product::<usize>() * given.element.bytes();
    let blocks = given.values.bytes().chunks_exact(each * given.sizes[axis]);
    given.values = Literal::new(&Vec::from_iter(blocks.map(|block| &block[..each * kept])).concat());
    given.sizes[axis] = kept;
}
