//! Runs tasks, one after the other, on the caller's thread and the device's pool.

use std::ops::Range;

use super::{Device, audit};
use crate::Result;
use crate::plan::{Plan, Task, Work};
use crate::task::Cpu;
use crate::task::arguments::Arguments;
use crate::task::erased::AnyKernel;
use crate::task::frame::{Access, Memory, Part, Which};
use slotgrad_kernels::random::Stream;

/// Some consecutive tasks of a plan, and the run-time values that they see.
#[derive(Clone)]
pub(crate) struct Request {
    pub tasks: Range<usize>,
    pub step: u64,
    pub stream: Stream,
    /// The gradients of the weights hold those of earlier micro-batches.
    pub accumulate: bool,
    /// Test each kernel against its duties, for the gradient checker.
    pub audit: bool,
}

impl Device {
    /// Submits `request` and waits for it. A task that fails stops those after it, which is what keeps a bad index or
    /// a non-finite gradient from the weights.
    pub(crate) fn run(&self, plan: &mut Plan, memory: &mut Memory<'_>, request: Request) -> Result<()> {
        let cpu = self.host();
        cpu.engine.enter(|| {
            plan.tasks[request.tasks.clone()].iter().try_for_each(|task| {
                let node = task.node.map(|node| &plan.nodes[node]);
                let label = node.map_or(0, |node| node.label);
                let arguments = Arguments { mode: plan.mode, step: request.step, stream: request.stream, label };
                let mut runner = TaskRunner { cpu, task, kernels: &mut plan.kernels, arguments };
                let result = match node {
                    Some(node) if request.audit => audit::run(&mut runner, memory, node.signature()),
                    _ => runner.run(memory, |part| is_first_write(part, request.accumulate)),
                };
                result.map_err(|error| node.map_or(error.clone(), |node| node.blame(error)))
            })
        })
    }
}

/// Whether the part's region holds nothing that the task may use.
pub(super) fn is_first_write(part: &Part, accumulate: bool) -> bool {
    part.access == Access::Overwrite || (part.access == Access::OverwriteOrAdd && !accumulate)
}

pub(super) struct TaskRunner<'a> {
    pub cpu: &'a Cpu,
    pub task: &'a Task,
    pub kernels: &'a mut [Box<dyn AnyKernel>],
    pub arguments: Arguments,
}

impl TaskRunner<'_> {
    pub fn run(&mut self, memory: &mut Memory<'_>, is_fresh: impl Fn(&Part) -> bool) -> Result<()> {
        let operands = &self.task.operands;
        let gradients = || operands.slots().iter().flatten().filter_map(|operand| operand.gradient.as_ref());
        operands.parts().for_each(|part| part.set_stale(is_fresh(part)));
        match &self.task.work {
            Work::Nothing => {}
            Work::Zero => {
                operands.parts().filter(|part| part.is_stale()).for_each(|part| memory.write(part.region).fill(0))
            }
            Work::Copy(transfer) => {
                let mut frame = memory.frame(operands, self.arguments);
                let (from, mut to) = (frame.next(), frame.next());
                if let (Some(from), Some((to, store))) = (from.read(0, Which::Value), to.write(Which::Value)) {
                    transfer.run(&self.cpu.engine, from, to, store);
                }
            }
            &Work::Kernel(kernel, pass) => {
                if self.cpu.is_interpreter() {
                    operands
                        .parts()
                        .filter(|part| part.is_stale())
                        .for_each(|part| audit::poison(memory.write(part.region)));
                }
                gradients().filter(|part| part.access == Access::Replace).for_each(|part| part.set_stale(true));
                self.kernels[kernel].run(pass, memory.frame(operands, self.arguments), self.cpu)?;
                // A kernel that never touched a gradient has added nothing to it.
                gradients().filter(|part| part.is_stale()).for_each(|part| memory.write(part.region).fill(0));
            }
        }
        Ok(())
    }
}
