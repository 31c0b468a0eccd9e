//! From a graph at given sizes to a list of tasks over one arena.
//!
//! ```text
//! Program: prune -> common subexpressions -> fusion        (nodes and values)
//! Schedule: recomputation -> forward -> backward -> reuse  (tasks over buffers)
//! Plan: arena                                              (tasks over bytes)
//! ```
//!
//! A verifier runs after each step. No pass knows any operator, except through its signature and its rules.

mod arena;
mod backward;
mod budget;
pub(crate) mod cache;
mod forward;
mod fusion;
mod placement;
mod program;
mod recompute;
mod reuse;
mod schedule;
mod subexpressions;
mod verify;

use std::ops::Range;

use slotgrad_kernels::copy::Transfer;

use crate::Result;
use crate::graph::{GraphData, Node, ValueId};
use crate::task::erased::{AnyKernel, Pass};
use crate::task::frame::{Operands, Region};
use crate::task::{Cpu, Mode};
use program::Program;
use recompute::Recomputation;
use schedule::Schedule;

/// A pass of the planner. Each can be switched off, which changes memory and speed, and results only by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Optimization {
    /// Leaves out the values and gradients that nothing asked for.
    Pruning,
    /// Computes what depends only on constants once, rather than in every step.
    ConstantFolding,
    /// Computes equal operators on equal tensors once.
    CommonSubexpressions,
    /// Replaces neighbouring operators with one, by their own rules.
    Fusion,
    /// Leaves each tensor in the layout that its kernel chose, and makes views without copying.
    Layout,
    /// Lets a result take over the memory of an operand that is no longer needed.
    InPlace,
    /// Computes cheap values again in backward rather than keep them.
    CheapRecomputation,
    /// Lets tensors that are never live together share their place in the arena.
    Liveness,
}

impl Optimization {
    /// All of them, which is the default.
    pub const ALL: &[Self] = &[
        Self::Pruning,
        Self::ConstantFolding,
        Self::CommonSubexpressions,
        Self::Fusion,
        Self::Layout,
        Self::InPlace,
        Self::CheapRecomputation,
        Self::Liveness,
    ];
}

/// What a plan must compute.
pub(crate) struct Goal<'a> {
    pub graph: &'a GraphData,
    pub variables: &'a [usize],
    /// For each source, whether it is there. Only an input can be missing.
    pub available: &'a [bool],
    /// The values that can be read after forward.
    pub outputs: &'a [ValueId],
    /// The outputs go to the caller's buffers, not to the arena.
    pub external_outputs: bool,
    /// The values whose gradients are given. With none there is no backward.
    pub seeds: &'a [ValueId],
    /// For each source, whether its gradient is wanted.
    pub differentiated: &'a [bool],
    /// Those gradients live in the arena, each only until it is complete.
    pub transient_gradients: bool,
    pub mode: Mode,
    pub optimizations: &'a [Optimization],
    pub budget: Option<Budget>,
}

/// A limit on the memory that a step needs beyond weights and optimizer state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub total: usize,
    /// The part of it that lies outside the plan.
    pub taken: usize,
}

impl Goal<'_> {
    fn allows(&self, optimization: Optimization) -> bool {
        self.optimizations.contains(&optimization)
    }
}

/// How a plan numbers the buffers that it runs on.
pub(crate) mod space {
    use crate::graph::GraphData;

    pub const ARENA: usize = 0;
    /// What constant folding computed.
    pub const FOLDED: usize = 1;

    pub fn source(source: usize) -> usize {
        2 + 2 * source
    }

    pub fn gradient(source: usize) -> usize {
        3 + 2 * source
    }

    /// A seed, or an output in the caller's buffer.
    pub fn given(graph: &GraphData, position: usize) -> usize {
        source(graph.sources.len()) + position
    }
}

pub(crate) struct Plan {
    pub tasks: Vec<Task>,
    pub kernels: Vec<Box<dyn AnyKernel>>,
    pub nodes: Vec<Node>,
    pub mode: Mode,
    /// The tasks that run once, before the first step.
    pub folded: Range<usize>,
    pub forward: Range<usize>,
    pub backward: Range<usize>,
    pub outputs: Vec<PlacedOutput>,
    /// With transient gradients: each one's last moment, in order.
    pub completions: Vec<Completion>,
    /// The number of elements in each value of the graph.
    pub counts: Vec<usize>,
    pub arena_bytes: usize,
    pub folded_bytes: usize,
    /// The largest sum of the buffers that are live together.
    pub lower_bound: usize,
    pub buffers: Vec<PlacedBuffer>,
}

pub(crate) struct Task {
    /// The node that this is part of, if any.
    pub node: Option<usize>,
    pub work: Work,
    pub operands: Operands,
}

pub(crate) enum Work {
    Kernel(usize, Pass),
    /// From the first operand to the second.
    Copy(Transfer),
    Zero,
    /// A copy that in-place reuse has made needless.
    Nothing,
}

/// An output, dense and row-major.
pub(crate) struct PlacedOutput {
    pub value: ValueId,
    pub region: Region,
    pub sizes: Vec<usize>,
}

/// Once the tasks before `end` have run, the gradient of `source` is whole in `region`, and no task reads its value.
pub(crate) struct Completion {
    pub end: usize,
    pub source: usize,
    pub region: Region,
}

/// A buffer of the arena.
pub(crate) struct PlacedBuffer {
    pub name: String,
    pub purpose: Purpose,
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
    Stash,
    Scratch,
}

impl Plan {
    pub fn new(goal: &Goal<'_>, cpu: &Cpu) -> Result<Self> {
        let mut program = Program::new(goal)?;
        verify::program(&program, "pruning")?;
        let passes: [(_, fn(&mut Program<'_>), _); 2] = [
            (Optimization::CommonSubexpressions, subexpressions::merge, "common subexpressions"),
            (Optimization::Fusion, fusion::fuse, "fusion"),
        ];
        for (_, pass, name) in passes.into_iter().filter(|(optimization, ..)| goal.allows(*optimization)) {
            let before = program.nodes.len();
            pass(&mut program);
            // Each change that these make removes a node.
            if program.nodes.len() != before {
                verify::program(&program, name)?;
            }
        }
        let plan = place(&program, schedule(&program, &Recomputation::marked(&program), cpu)?)?;
        match goal.budget {
            Some(budget) if plan.bytes() + budget.taken > budget.total => budget::fit(&program, plan, budget, cpu),
            _ => Ok(plan),
        }
    }

    /// The memory that the plan itself needs.
    pub fn bytes(&self) -> usize {
        self.arena_bytes + self.folded_bytes
    }
}

fn schedule(program: &Program<'_>, recomputation: &Recomputation, cpu: &Cpu) -> Result<Schedule> {
    let mut schedule = backward::lower(forward::lower(program, recomputation, cpu)?);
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
