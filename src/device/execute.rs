//! Runs tasks, one after the other, on the caller's thread and the device's pool.

use std::any::Any;
use std::borrow::Cow;
use std::ops::Range;
use std::time::{Duration, Instant};

use slotgrad_kernels::copy::Transfer;
use slotgrad_kernels::random::Stream;

use super::{Device, audit, first_use, nan};
use crate::plan::repeat::Repeated;
use crate::plan::{Plan, Task, Work, space};
use crate::task::arguments::Arguments;
use crate::task::erased::AnyKernel;
use crate::task::frame::{Access, Memory, Operands, Part, Region, Which};
use crate::task::span::{Span, SpanMut};
use crate::task::{Cpu, DeviceKind, Mode, Store};
use crate::{Error, Result};

/// The run-time values of a pass.
#[derive(Clone, Copy)]
pub(crate) struct RunContext {
    pub step: u64,
    pub stream: Stream,
    /// The gradients of the weights hold those of earlier micro-batches.
    pub accumulate: bool,
    pub watch: Watch,
    /// An accelerator may return before the tasks have run, and give their errors later.
    pub is_deferred: bool,
}

/// What is observed of each task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Watch {
    Nothing,
    /// Whether the task's kernel sets all that it overwrites and adds to gradients correctly, for the gradient checker.
    Duties,
    /// Whether it makes a NaN.
    Nan,
    /// How long it takes, which goes into the plan's `times`.
    Time,
}

/// Runs some consecutive tasks of a plan, each on its device, and waits for them. A task that fails or panics stops
/// those after it, which is what keeps a bad index or a non-finite gradient from the weights.
pub(crate) fn run(
    devices: &[Device],
    plan: &mut Plan,
    tasks: Range<usize>,
    memory: &mut Memory<'_>,
    context: RunContext,
) -> Result<()> {
    if plan.constants.bytes().is_empty() {
        return run_tasks(devices, plan, tasks, memory, context);
    }
    let constants = plan.constants.clone();
    memory.with_constant(space::CONSTANTS, constants.bytes(), |memory| run_tasks(devices, plan, tasks, memory, context))
}

fn run_tasks(
    devices: &[Device],
    plan: &mut Plan,
    tasks: Range<usize>,
    memory: &mut Memory<'_>,
    context: RunContext,
) -> Result<()> {
    if context.watch == Watch::Time {
        crate::error::ensure!(
            cfg!(not(target_family = "wasm")),
            Device,
            "WebAssembly has no clock: take the profile natively"
        );
        plan.times.resize(plan.tasks.len(), Duration::ZERO);
    }
    if let Some(accelerator) = devices[0].accelerator() {
        return accelerator.run(plan, tasks, memory, context);
    }
    let mut next = tasks.start;
    while next < tasks.end {
        let device = plan.tasks[next].device;
        let (cpu, _span) =
            (devices[device].host(), tracing::debug_span!("tasks", device = devices[device].name()).entered());
        let run_here = || {
            while next < tasks.end && plan.tasks[next].device == device {
                run_task(cpu, plan, next, memory, context)?;
                next += 1;
            }
            Ok(())
        };
        Error::catching(|| cpu.engine.enter(run_here)).map_err(|error| match plan.tasks[next].node {
            Some(node) => plan.nodes[node].blame(error),
            None => error,
        })?;
    }
    Ok(())
}

fn run_task(cpu: &Cpu, plan: &mut Plan, index: usize, memory: &mut Memory<'_>, context: RunContext) -> Result<()> {
    let node = plan.tasks[index].node.map(|node| &plan.nodes[node]);
    let _span = tracing::trace_span!("task", layer = node.map(|node| node.name())).entered();
    let (signature, accumulate) = (node.map(|node| node.signature()), context.accumulate);
    cpu.try_first_use(plan, index, memory)?;
    if context.watch == Watch::Nan {
        return nan::watch(cpu, plan, index, memory, accumulate, |plan, memory| {
            TaskRunner::new(cpu, plan, index, context).run_as_planned(memory, accumulate)
        });
    }
    let mut runner = TaskRunner::new(cpu, plan, index, context);
    match (context.watch, signature) {
        (Watch::Duties, Some(signature)) => audit::run(&mut runner, memory, signature),
        (Watch::Time, _) => {
            let started = Instant::now();
            runner.run_as_planned(memory, accumulate).map(|()| plan.times[index] = started.elapsed())
        }
        _ => runner.run_as_planned(memory, accumulate),
    }
}

/// Whether the part's region holds nothing that the task may use.
pub(super) fn is_first_write(part: &Part, accumulate: bool) -> bool {
    part.access == Access::Overwrite || (part.access == Access::OverwriteOrAdd && !accumulate)
}

/// What a kind of device does for tasks, beside its kernels.
pub(crate) trait Executes: DeviceKind {
    fn transfer(&self, transfer: &Transfer, from: Span<'_>, to: SpanMut<'_>, store: Store) -> Result<()>;

    /// The bytes of a region, on the host.
    fn bytes<'a>(&self, memory: &'a Memory<'_>, region: Region) -> Result<Cow<'a, [u8]>>;

    /// Checks the kernel of a task that is about to run, if it is a user's and has not run before.
    fn try_first_use(&self, _plan: &mut Plan, _task: usize, _memory: &Memory<'_>) -> Result<()> {
        Ok(())
    }

    /// Whether stale memory is filled with NaN before a kernel gets it.
    fn poisons(&self) -> bool {
        false
    }
}

impl Executes for Cpu {
    fn transfer(&self, transfer: &Transfer, from: Span<'_>, to: SpanMut<'_>, store: Store) -> Result<()> {
        transfer.run(&self.engine, Self::slice(from), Self::slice_mut(to), store);
        Ok(())
    }

    fn bytes<'a>(&self, memory: &'a Memory<'_>, region: Region) -> Result<Cow<'a, [u8]>> {
        Ok(memory.read(region).into())
    }

    fn try_first_use(&self, plan: &mut Plan, task: usize, memory: &Memory<'_>) -> Result<()> {
        if cfg!(debug_assertions) { first_use::try_kernel(self, plan, task, memory) } else { Ok(()) }
    }

    fn poisons(&self) -> bool {
        self.is_interpreter()
    }
}

pub(crate) struct TaskRunner<'a, D = Cpu> {
    device: &'a D,
    pub task: &'a Task,
    kernels: &'a mut [Box<dyn AnyKernel>],
    arguments: Arguments,
    /// The tasks inside a loop are watched for NaNs too.
    locates_nan: bool,
}

impl<'a, D: Executes> TaskRunner<'a, D> {
    pub fn new(device: &'a D, plan: &'a mut Plan, index: usize, context: RunContext) -> Self {
        let pass = Arguments { mode: Mode::Evaluation, step: context.step, stream: context.stream, label: 0 };
        Self { locates_nan: context.watch == Watch::Nan, ..Self::within(device, plan, index, pass) }
    }

    /// A runner for a task that may lie inside a loop. The label of the `outer` arguments is mixed into the node's own,
    /// so that each round of the loop draws different random numbers.
    fn within(device: &'a D, plan: &'a mut Plan, index: usize, outer: Arguments) -> Self {
        let task = &plan.tasks[index];
        let own =
            |node: usize| Arguments { mode: plan.modes[node], label: plan.nodes[node].label ^ outer.label, ..outer };
        Self { device, task, arguments: task.node.map_or(outer, own), kernels: &mut plan.kernels, locates_nan: false }
    }

    pub fn run_as_planned(&mut self, memory: &mut Memory<'_>, accumulate: bool) -> Result<()> {
        self.run(memory, |part| is_first_write(part, accumulate))
    }

    pub fn run(&mut self, memory: &mut Memory<'_>, is_fresh: impl Fn(&Part) -> bool) -> Result<()> {
        let (operands, device) = (&self.task.operands, self.device);
        let gradients = || operands.list().iter().filter_map(|operand| operand.gradient.as_ref());
        let stale = || operands.parts().filter(|part| part.is_stale());
        operands.parts().for_each(|part| part.set_stale(is_fresh(part)));
        match &self.task.work {
            Work::Nothing => {}
            Work::Zero => stale().for_each(|part| device.clear(&mut memory.span_mut(part.region))),
            Work::Copy(transfer) => {
                let mut frame = memory.frame(operands, self.arguments, device);
                let (from, mut to) = (frame.next(), frame.next());
                if let (Some(from), Some((to, store))) = (from.read(0, Which::Value), to.write(Which::Value)) {
                    device.transfer(transfer, from, to, store)?;
                }
            }
            &Work::Kernel(kernel, pass) => {
                if device.poisons() {
                    stale().for_each(|part| audit::poison(memory.write(part.region)));
                }
                if let Some(repeated) = (&mut *self.kernels[kernel] as &mut dyn Any).downcast_mut() {
                    operands.parts().for_each(|part| part.set_stale(false));
                    return repeat(device, repeated, operands, memory, self.arguments, self.locates_nan);
                }
                gradients().filter(|part| part.access == Access::Replace).for_each(|part| part.set_stale(true));
                self.kernels[kernel].run(pass, memory.frame(operands, self.arguments, device))?;
                // A kernel that never touched a gradient has added nothing to it.
                let untouched = gradients().filter(|part| part.is_stale());
                untouched.for_each(|part| device.clear(&mut memory.span_mut(part.region)));
            }
        }
        Ok(())
    }
}

/// Runs the rounds of a loop, whose task has these `operands`.
fn repeat<D: Executes>(
    device: &D,
    Repeated { plan, start, round, length, is_reversed, spaces, table }: &mut Repeated,
    operands: &Operands,
    memory: &mut Memory<'_>,
    arguments: Arguments,
    locates_nan: bool,
) -> Result<()> {
    let rounds = (0..*length).map(|count| (round.clone(), if *is_reversed { *length - 1 - count } else { count }));
    for (tasks, row) in [(start.clone(), 0)].into_iter().chain(rounds) {
        let mut inner =
            memory.within(operands, table, |operand, bytes| match (spaces[operand], bytes.checked_div(*length)) {
                ((space, true), Some(each)) => (space, row * each..(row + 1) * each),
                ((space, _), _) => (space, 0..bytes),
            });
        // The label depends on the row and not on the order of the rounds, so a reversed loop draws the same numbers.
        let label = Stream::new(arguments.label).fork(row as u64).label();
        for index in tasks {
            let run = |plan: &mut Plan, inner: &mut Memory<'_>| {
                let runner = TaskRunner::within(device, plan, index, Arguments { label, ..arguments });
                TaskRunner { locates_nan, ..runner }.run_as_planned(inner, false)
            };
            device.try_first_use(plan, index, &inner)?;
            let ran = match locates_nan {
                true => nan::watch(device, plan, index, &mut inner, false, run),
                false => run(plan, &mut inner),
            };
            ran.map_err(|error| {
                plan.tasks[index].node.iter().fold(error, |error, &node| plan.nodes[node].blame(error))
            })?;
        }
    }
    Ok(())
}
