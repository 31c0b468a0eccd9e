//! Checks the planner's own work after each pass, so that a fault in it is an error and not a wrong result.

use std::collections::BTreeMap;

use super::Plan;
use super::schedule::{Schedule, Work};
use crate::Result;
use crate::task::frame::Access;
use crate::transform::require;

/// Each tensor lies inside its buffer, no buffer is read before it is written, and only copies reach other devices.
pub(super) fn schedule(schedule: &Schedule, pass: &str) -> Result<()> {
    let mut written =
        Vec::from_iter(schedule.buffers.iter().map(|buffer| buffer.external.is_some() || buffer.bytes == 0));
    for task in &schedule.tasks {
        for used in task.uses() {
            let (tensor, span) = (&used.tensor, used.tensor.layout.span());
            let fits =
                span == 0 || tensor.element.bytes_of(tensor.offset + span) <= schedule.buffers[tensor.buffer].bytes;
            require(fits, pass, "a tensor lies outside its buffer")?;
            let is_transferred = task.work == Work::Copy && used.access == Access::Read;
            require(is_transferred || schedule.device_of(tensor) == task.device, pass, "a transfer is missing")?;
            require(
                written[tensor.buffer] || used.access == Access::Overwrite,
                pass,
                "a buffer is read before it is written",
            )?;
        }
        task.uses().for_each(|used| written[used.tensor.buffer] = true);
    }
    require(schedule.outputs.iter().all(|output| written[output.buffer]), pass, "an output is never written")
}

/// No two buffers that are live together overlap.
pub(super) fn arena(plan: &Plan) -> Result<()> {
    let buffers = plan.buffers.iter().filter(|buffer| buffer.bytes > 0);
    let mut events =
        Vec::from_iter(buffers.flat_map(|buffer| [(buffer.first, false, buffer), (buffer.last, true, buffer)]));
    events.sort_unstable_by_key(|&(time, is_end, _)| (time, is_end));
    let mut live = BTreeMap::new();
    for (_, is_end, buffer) in events {
        let (start, end) = ((buffer.device, buffer.offset), (buffer.device, buffer.offset + buffer.bytes));
        if is_end {
            live.remove(&start);
            continue;
        }
        let is_free = live.range(..end).next_back().is_none_or(|(_, &other_end)| other_end <= start);
        require(
            is_free && end.1 <= plan.footprints[buffer.device].arena,
            "packing the arena",
            "two live buffers overlap",
        )?;
        live.insert(start, end);
    }
    Ok(())
}
