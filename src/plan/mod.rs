//! From a program to a list of tasks over one arena.
//!
//! ```text
//! Schedule: recomputation -> lowering -> reuse  (tasks over buffers)
//! Plan: arena                                   (tasks over bytes)
//! ```
//!
//! A verifier runs after each step. No step knows any operator, except through its signature and its rules.

mod arena;
mod backward;
mod budget;
pub(crate) mod cache;
mod homes;
mod instance;
mod lowering;
pub(crate) mod names;
mod narrow;
mod placement;
mod recompute;
pub(crate) mod repeat;
mod reuse;
mod schedule;
mod verify;
pub(crate) mod watched;

use std::any::Any;
use std::ops::Range;
use std::time::Duration;

use slotgrad_kernels::copy::Transfer;

use crate::Result;
use crate::graph::{Literal, Node, ValueId};
use crate::task::erased::{AnyKernel, Pass, Processor};
use crate::task::frame::{Operands, Region};
use crate::task::layout::{ByAxis, Layout};
use crate::task::{ElementType, Mode};
pub(crate) use crate::transform::{Budget, Goal, Placement};
use crate::transform::{Optimization, Program, transform};
use recompute::Recomputation;
use schedule::Schedule;
use watched::{Infinities, Untried};

/// How a plan numbers the buffers that it runs on.
pub(crate) mod space {
    /// The plan's own constants.
    pub const CONSTANTS: usize = 0;
    const KINDS: usize = 6;

    pub fn arena(device: usize) -> usize {
        KINDS * device + 1
    }

    /// What constant folding computed.
    pub fn folded(device: usize) -> usize {
        KINDS * device + 2
    }

    pub fn source(source: usize) -> usize {
        KINDS * source + 3
    }

    pub fn gradient(source: usize) -> usize {
        KINDS * source + 4
    }

    /// A seed, or an output in the caller's buffer.
    pub fn given(position: usize) -> usize {
        KINDS * position + 5
    }

    /// What a kernel keeps, by its position in the plan's list.
    pub fn kept(position: usize) -> usize {
        KINDS * position + 6
    }

    /// The device, the source or the position that `space` was made from.
    pub fn index(space: usize) -> usize {
        space.saturating_sub(1) / KINDS
    }
}

pub(crate) struct Plan {
    pub tasks: Vec<Task>,
    pub kernels: Vec<Box<dyn AnyKernel>>,
    /// Without the nodes that gradients are made of: a backward task belongs to the node of its forward.
    pub nodes: Vec<Node>,
    /// The constants that the passes have added.
    pub constants: Literal,
    /// By node.
    pub modes: Vec<Mode>,
    /// The tasks that run once, before the first step.
    pub folded: Range<usize>,
    pub forward: Range<usize>,
    pub backward: Range<usize>,
    pub outputs: Vec<PlacedOutput>,
    /// What backward leaves of each table whose gradient goes by rows.
    pub lookups: Vec<PlacedLookup>,
    pub kept: Vec<Kept>,
    /// With transient gradients: each one's last moment, in order.
    pub completions: Vec<Completion>,
    /// The number of elements in each value of the program.
    pub counts: Vec<usize>,
    /// By device.
    pub footprints: Vec<Footprint>,
    pub buffers: Vec<PlacedBuffer>,
    /// If the goal is inspected: each value of the graph and its gradient, where the plan has them.
    pub tensors: Vec<[Option<PlacedTensor>; 2]>,
    /// By node: how long its kernel's `init` took.
    pub init_times: Vec<Option<Duration>>,
    /// By task: how long it took when it was last timed.
    pub times: Vec<Duration>,
    /// Who made the infinities in its memory, while NaNs are being located.
    pub infinities: Infinities,
    /// By node, in a debug build: the users' kernels that have not run yet.
    pub untried: Vec<Option<Box<Untried>>>,
    /// What an accelerator keeps from one run to the next.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub resident: Option<Box<dyn Any + Send>>,
}

/// The bytes that a plan needs on one device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    pub arena: usize,
    pub folded: usize,
    /// The largest sum of the arena's buffers that are live together.
    pub lower_bound: usize,
}

pub(crate) struct Task {
    /// The node that this is part of, if any.
    pub node: Option<usize>,
    pub device: usize,
    pub work: Work,
    pub operands: Operands,
}

pub(crate) enum Work {
    Kernel(usize, Pass),
    /// From the first operand to the second. Only this reads the memory of another device.
    Copy(Box<Transfer>),
    Zero,
    /// A copy that in-place reuse has made needless.
    Nothing,
}

/// An output, dense and row-major.
pub(crate) struct PlacedOutput {
    pub value: ValueId,
    pub element: ElementType,
    pub region: Region,
    pub sizes: ByAxis,
}

/// The ids of one lookup in a table, as `i64`, and the gradient of its result. Both are dense and row-major.
pub(crate) struct PlacedLookup {
    pub source: usize,
    pub bag_len: usize,
    pub is_mean: bool,
    pub ids: Region,
    pub gradient: Region,
}

/// Memory in which a kernel keeps what it has made of some sources. It belongs to the session, so that all plans share it.
#[derive(Clone, PartialEq)]
pub(crate) struct Kept {
    /// The graph's node, and the source that the kernel has asked for it with.
    pub owner: (usize, usize),
    pub device: usize,
    pub form: u32,
    pub bytes: usize,
    pub sources: Vec<usize>,
}

/// A value or a gradient, as it lies.
pub(crate) struct PlacedTensor {
    pub region: Region,
    pub element: ElementType,
    pub layout: Layout,
    /// No task from this one on writes it.
    pub whole_at: usize,
}

/// Once the tasks before `end` have run, the gradient of `source` is whole in `region`, and no task reads its value.
pub(crate) struct Completion {
    pub end: usize,
    pub source: usize,
    pub region: Region,
}

/// What a buffer is named after.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    Value(ValueId),
    Slot { node: usize, slot: usize },
}

/// A buffer of the arena.
pub(crate) struct PlacedBuffer {
    pub owner: Owner,
    pub purpose: Purpose,
    pub device: usize,
    pub offset: usize,
    pub bytes: usize,
    /// The first and the last task that use it.
    pub first: usize,
    pub last: usize,
}

/// What a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Value,
    Gradient,
    /// Which rows of a value are needed.
    RowMask,
    Stash,
    Scratch,
}

impl Plan {
    /// `processors` has each device that the goal's placement names.
    pub fn new(goal: &Goal<'_>, processors: &[&dyn Processor]) -> Result<Self> {
        let _span = tracing::debug_span!("plan", nodes = goal.graph.nodes.len()).entered();
        let program = transform(goal, processors)?;
        let plan = place(&program, schedule(&program, &Recomputation::marked(&program))?)?;
        let plan = match goal.budget {
            Some(budget) if plan.bytes() + budget.taken > budget.total => budget::fit(&program, plan, budget)?,
            _ => plan,
        };
        Ok(plan.with_nodes(program))
    }

    /// Takes the nodes of the program that the plan was made from.
    fn with_nodes(mut self, program: Program<'_>) -> Self {
        self.untried = Untried::list(&program);
        let mut positions = Vec::with_capacity(program.nodes.len());
        self.nodes.reserve_exact(program.nodes.iter().filter(|node| !node.is_gradient()).count());
        for (node, time) in program.nodes.into_iter().zip(std::mem::take(&mut self.init_times)) {
            positions.push(self.nodes.len());
            if !node.is_gradient() {
                self.modes.push(program.goal.mode_of(&node));
                self.init_times.push(time);
                self.nodes.push(node);
            }
        }
        self.tasks.iter_mut().filter_map(|task| task.node.as_mut()).for_each(|node| *node = positions[*node]);
        for buffer in &mut self.buffers {
            if let Owner::Slot { node, .. } = &mut buffer.owner {
                *node = positions[*node];
            }
        }
        self
    }

    pub fn output(&self, value: ValueId) -> Option<&PlacedOutput> {
        self.outputs.iter().find(|output| output.value == value)
    }

    /// The memory that the plan needs on all devices.
    pub fn bytes(&self) -> usize {
        self.footprints.iter().map(|footprint| footprint.arena + footprint.folded).sum()
    }

    /// The bytes that its kernels keep on a device.
    pub fn kept_bytes(&self, device: usize) -> usize {
        self.kept.iter().filter(|kept| kept.device == device).map(|kept| kept.bytes).sum()
    }

    /// The host's memory that holds the plan itself, but for what kernels keep behind pointers.
    pub fn bookkeeping_bytes(&self) -> usize {
        let task = |task: &Task| match task.work {
            Work::Copy(_) => size_of::<Task>() + task.operands.bytes() + size_of::<Transfer>(),
            _ => size_of::<Task>() + task.operands.bytes(),
        };
        self.tasks.iter().map(task).sum::<usize>()
            + self.kernels.iter().map(|kernel| size_of_val(kernel) + size_of_val(&**kernel)).sum::<usize>()
            + self.nodes.iter().map(|node| size_of::<Node>() + size_of_val(&node.slots[..])).sum::<usize>()
            + self.constants.bytes().len()
            + size_of_val(&self.buffers[..])
            + size_of_val(&self.counts[..])
            + size_of_val(&self.init_times[..])
    }

    /// Whether other ranks take part in a task.
    #[cfg(feature = "cuda")]
    pub fn is_collective(&self, task: usize) -> bool {
        let Task { node, work, .. } = &self.tasks[task];
        matches!(work, Work::Kernel(..)) && node.is_some_and(|node| self.nodes[node].marks.is_collective)
    }

    /// The arithmetic of a task.
    pub fn flops(&self, task: &Task) -> u64 {
        match task.work {
            Work::Kernel(kernel, pass) => self.kernels[kernel].flops(pass),
            _ => 0,
        }
    }
}

impl Task {
    /// The bytes that the task reads and writes, each counted once.
    pub fn traffic(&self) -> usize {
        self.operands.parts().map(|part| part.region.len.min(part.element.bytes_of(part.layout.count()))).sum()
    }
}

fn schedule(program: &Program<'_>, recomputation: &Recomputation) -> Result<Schedule> {
    let mut schedule = lowering::lower(program, recomputation)?;
    verify::schedule(&schedule, "lowering")?;
    if program.goal.allows(Optimization::InPlace) {
        reuse::share(&mut schedule, &program.nodes);
        verify::schedule(&schedule, "in-place reuse")?;
    }
    Ok(schedule)
}

fn place(program: &Program<'_>, schedule: Schedule) -> Result<Plan> {
    let plan = placement::place(program, schedule)?;
    verify::arena(&plan)?;
    Ok(plan)
}
