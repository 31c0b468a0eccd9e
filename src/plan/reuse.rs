//! Lets two buffers be one: a copy and its source, or a result and the operand that it may replace.

use smallvec::SmallVec;

use super::schedule::{Lifetime, Schedule, Tensor, Use, Work};
use crate::graph::Node;
use crate::task::erased::Pass;
use crate::task::frame::Access;
use crate::task::signature::Flag;

/// Buffers that have been merged, and when each group is used.
struct Groups {
    /// A merged buffer points at the older one that it joined, which is never merged itself afterwards.
    leader: Vec<usize>,
    lifetimes: Vec<Option<Lifetime>>,
    /// The times at which each group is written, latest first.
    writes: Vec<SmallVec<[usize; 2]>>,
    /// Whether a buffer is a gradient that an update will read between two tasks.
    is_awaited: Vec<bool>,
}

pub(super) fn share(schedule: &mut Schedule, nodes: &[Node]) {
    // Copies are dropped first. A kernel that works in place overwrites its operand, which could prevent a copy of that
    // operand from sharing its buffer.
    merge_each(schedule, drop_copy);
    merge_each(schedule, |schedule, groups, time| work_in_place(schedule, groups, time, nodes));
}

fn merge_each(schedule: &mut Schedule, visit: impl Fn(&mut Schedule, &mut Groups, usize)) {
    let mut writes = vec![SmallVec::new(); schedule.buffers.len()];
    for (time, task) in schedule.tasks.iter().enumerate().rev() {
        task.uses().filter(|used| used.access != Access::Read).for_each(|used| writes[used.tensor.buffer].push(time));
    }
    let mut is_awaited = vec![false; schedule.buffers.len()];
    schedule.transient_gradients.iter().for_each(|(_, _, gradient)| is_awaited[gradient.buffer] = true);
    let mut groups =
        Groups { leader: (0..schedule.buffers.len()).collect(), lifetimes: schedule.lifetimes(), writes, is_awaited };
    for time in 0..schedule.tasks.len() {
        let rename = |schedule: &mut Schedule, groups: &Groups| {
            schedule.tasks[time].uses_mut().for_each(|used| used.tensor.buffer = groups.leader[used.tensor.buffer]);
        };
        rename(schedule, &groups);
        visit(schedule, &mut groups, time);
        rename(schedule, &groups);
    }
    schedule.outputs.iter_mut().for_each(|output| output.buffer = groups.leader[output.buffer]);
}

impl Groups {
    fn last(&self, buffer: usize) -> usize {
        self.lifetimes[buffer].map_or(0, |lifetime| lifetime.last)
    }

    fn next_write(&mut self, buffer: usize, time: usize) -> usize {
        let writes = &mut self.writes[buffer];
        writes.truncate(writes.partition_point(|&write| write > time));
        writes.last().copied().unwrap_or(usize::MAX)
    }

    /// Whether `new` is first written at `time`, has the same device, element type and layout as `old`, and both are
    /// whole buffers of the arena that may be merged.
    fn are_alike(&self, schedule: &Schedule, old: &Tensor, new: &Use, time: usize) -> bool {
        let is_free = |tensor: &Tensor| {
            let born = self.lifetimes[tensor.buffer].map_or(0, |lifetime| lifetime.first);
            schedule.buffers[tensor.buffer].external.is_none()
                && schedule.is_whole(tensor)
                && born >= schedule.forward
                && !self.is_awaited[tensor.buffer]
        };
        new.access == Access::Overwrite
            && self.lifetimes[new.tensor.buffer].is_some_and(|lifetime| lifetime.first == time)
            && schedule.device_of(old) == schedule.device_of(&new.tensor)
            && old.element == new.tensor.element
            && old.layout.coincides(&new.tensor.layout)
            && is_free(old)
            && is_free(&new.tensor)
    }

    /// Merges the buffer `new` into `old`. At most one of the two is written after `time`, since neither may be written
    /// while the other is live, so the group takes that one's list of writes.
    fn merge(&mut self, old: usize, new: usize, time: usize) {
        self.leader[new] = old;
        let last = self.last(old).max(self.last(new));
        self.lifetimes[old] = self.lifetimes[old].map(|lifetime| Lifetime { last, ..lifetime });
        if self.next_write(new, time) != usize::MAX {
            self.writes.swap(old, new);
        }
    }
}

/// A plain copy is needless if neither side changes while the other is still to be read.
fn drop_copy(schedule: &mut Schedule, groups: &mut Groups, time: usize) {
    let task = &schedule.tasks[time];
    let (Work::Copy, Some(from), Some(to)) = (task.work, task.uses().next(), task.uses().nth(1)) else { return };
    let (old, new) = (from.tensor.buffer, to.tensor.buffer);
    if groups.are_alike(schedule, &from.tensor, to, time)
        && groups.next_write(old, time) > groups.last(new)
        && groups.next_write(new, time) > groups.last(old)
    {
        groups.merge(old, new, time);
        schedule.tasks[time].work = Work::Nothing;
        schedule.tasks[time].operands = Vec::new();
    }
}

/// An `in_place` output takes over its input, and a `grad_in_place` input's gradient that of the output, if this task
/// is the last to read it.
fn work_in_place(schedule: &mut Schedule, groups: &mut Groups, time: usize, nodes: &[Node]) {
    let (Work::Kernel(_, pass), Some(node)) = (schedule.tasks[time].work, schedule.tasks[time].node) else { return };
    let signature = nodes[node].signature();
    for (output, flag) in
        signature.slots().iter().enumerate().flat_map(|(index, slot)| slot.flags.iter().map(move |flag| (index, flag)))
    {
        let (from, to) = match (flag, pass) {
            (Flag::InPlace(input), Pass::Forward) => (signature.position(input), Some(output)),
            (Flag::GradInPlace(input), Pass::Backward) => (Some(output), signature.position(input)),
            _ => continue,
        };
        let task = &schedule.tasks[time];
        let find = |slot: Option<usize>| task.operands.iter().position(|operand| Some(operand.slot as usize) == slot);
        let (Some(from), Some(to)) = (find(from), find(to)) else { continue };
        let part = |at: usize| {
            if pass == Pass::Forward { &task.operands[at].value } else { &task.operands[at].gradient }
        };
        let (Some(old), Some(new)) = (part(from), part(to)) else { continue };
        let (buffer, replacement) = (old.tensor.buffer, new.tensor.buffer);
        let is_sole_use = task.uses().filter(|used| used.tensor.buffer == buffer).count() == 1;
        if is_sole_use && groups.last(buffer) == time && groups.are_alike(schedule, &old.tensor, new, time) {
            let replaced = Some(Use { tensor: new.tensor.clone(), access: Access::Replace });
            groups.merge(buffer, replacement, time);
            for (at, used) in [(from, None), (to, replaced)] {
                let operand = &mut schedule.tasks[time].operands[at];
                *(if pass == Pass::Forward { &mut operand.value } else { &mut operand.gradient }) = used;
            }
        }
    }
}
