//! Which tasks of a plan must run before which others. The answers hold only for a plan that reuses no memory.

use crate::plan::{Plan, Task};
use crate::task::frame::{Access, Region};

fn overlap(one: Region, other: Region) -> bool {
    one.space == other.space && one.start.max(other.start) < (one.start + one.len).min(other.start + other.len)
}

pub(super) fn writes(task: &Task, region: Region) -> bool {
    task.operands.parts().any(|part| part.access != Access::Read && overlap(part.region, region))
}

/// Whether the task `later` needs the one `earlier`. Terms may be added to a gradient in any order.
fn needs(plan: &Plan, later: usize, earlier: usize) -> bool {
    let commute = |access| access == Access::Read || (access == Access::Modify && earlier >= plan.backward.start);
    plan.tasks[later].operands.parts().any(|own| {
        let mut others = plan.tasks[earlier].operands.parts().filter(|other| overlap(own.region, other.region));
        others.any(|other| other.access != own.access || !commute(own.access))
    })
}

/// The tasks to run, in order: the `wanted` ones, and those which they need, belong to no layer and are not `done`. The
/// error is a task of another layer that must run first.
pub(super) fn with_prerequisites(plan: &Plan, wanted: &[usize], done: &[bool]) -> Result<Vec<usize>, usize> {
    let mut chosen = Vec::new();
    for task in (plan.forward.start..wanted.last().map_or(0, |last| last + 1)).rev().filter(|&task| !done[task]) {
        let is_wanted = wanted.contains(&task);
        if is_wanted || chosen.iter().any(|&later| needs(plan, later, task)) {
            if !is_wanted && plan.tasks[task].node.is_some() {
                return Err(task);
            }
            chosen.push(task);
        }
    }
    chosen.reverse();
    Ok(chosen)
}
