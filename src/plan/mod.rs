//! From a program to a plan: a list of tasks over one arena.
//!
//! A *task* is one run of a kernel, one copy or one clearing of memory. The *arena* is the single allocation on each
//! device that holds the temporary buffers of a step. Buffers that are never live together may share a place in it.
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
use watched::{Infinities, UncheckedKernel};

/// A *space* is a piece of memory that a plan runs on, such as an arena, a weight or a gradient. Tasks refer to spaces
/// by the numbers that this module assigns, and the executor lends the actual memory for each run.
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

    /// Memory that a kernel keeps between runs, by its position in `Plan::kept`.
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
    /// The program's nodes, except for backward and gradient-sum nodes. A backward task belongs to its forward node.
    pub nodes: Vec<Node>,
    /// The constants that the passes have added.
    pub constants: Literal,
    /// For each node, whether it runs in training or in evaluation mode.
    pub modes: Vec<Mode>,
    /// The tasks that run once, before the first step.
    pub folded: Range<usize>,
    pub forward: Range<usize>,
    pub backward: Range<usize>,
    pub outputs: Vec<PlacedOutput>,
    /// Where backward leaves the ids and the gradient of each lookup, for tables whose gradients are kept as rows.
    pub lookups: Vec<PlacedLookup>,
    pub kept: Vec<Kept>,
    /// If gradients live in the arena: the point at which each is complete and its weight can be updated, earliest
    /// first.
    pub completions: Vec<Completion>,
    /// The number of elements in each value of the program.
    pub counts: Vec<usize>,
    /// For each device, the memory that the plan needs on it.
    pub footprints: Vec<Footprint>,
    pub buffers: Vec<PlacedBuffer>,
    /// If the goal is inspected: for each value of the graph, where it and its gradient lie, if the plan has them.
    pub tensors: Vec<[Option<PlacedTensor>; 2]>,
    /// By node: how long its kernel's `init` took.
    pub init_times: Vec<Option<Duration>>,
    /// By task: how long it took when it was last timed.
    pub times: Vec<Duration>,
    /// For each task, the launches that it makes on an accelerator. It is empty until an accelerator has been asked.
    pub launches: Vec<Vec<Launch>>,
    /// While NaNs are being located: which operator made each infinity in the plan's memory.
    pub infinities: Infinities,
    /// By node, in a debug build: the users' kernels that have not run yet.
    pub untried: Vec<Option<Box<UncheckedKernel>>>,
    /// What an accelerator keeps from one run to the next.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code))]
    pub resident: Option<Box<dyn Any + Send>>,
}

/// One kernel, copy or call to a library that an accelerator starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    /// The kernel's name, or the library's.
    pub method: &'static str,
    /// What it reads and writes of the task's tensors.
    pub bytes: usize,
    pub flops: u64,
    pub units: Units,
}

/// The kind of hardware unit that does a launch's arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) enum Units {
    Plain,
    /// Tensor cores, on `f32` that is rounded to 10 bits.
    Tf32,
    /// Tensor cores, on `bf16` or `f16`.
    Narrow,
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

/// What a task does.
pub(crate) enum Work {
    Kernel(usize, Pass),
    /// Copies the first operand to the second. This is the only kind of task that may read another device's memory.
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

/// Memory in which a kernel caches data derived from some sources, such as a packed weight. It belongs to the session,
/// so that all of the session's plans share it.
#[derive(Clone, PartialEq)]
pub(crate) struct Kept {
    /// The key of this memory: the id of the graph's node, and the source of the weight that its kernel requested it
    /// for.
    pub owner: (usize, usize),
    pub device: usize,
    pub form: u32,
    pub bytes: usize,
    pub sources: Vec<usize>,
}

/// The place, element type and layout of a value or a gradient in memory.
pub(crate) struct PlacedTensor {
    pub region: Region,
    pub element: ElementType,
    pub layout: Layout,
    /// The tensor is complete before the task with this index: neither that task nor a later one writes it.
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
        self.untried = UncheckedKernel::list(&program);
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

    /// The bytes of host memory that the plan's own data structures take, not counting what kernels allocate.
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
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn is_collective(&self, task: usize) -> bool {
        let Task { node, work, .. } = &self.tasks[task];
        matches!(work, Work::Kernel(..)) && node.is_some_and(|node| self.nodes[node].marks.is_collective)
    }

    /// The number of floating-point operations in a task.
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
