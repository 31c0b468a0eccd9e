//! What the planner is asked for.

use crate::graph::{Definition, GraphData, Node, ValueId};
use crate::task::Mode;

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
    /// Computes cheap values again in backward rather than keep them. A GPU does so only under a memory budget.
    CheapRecomputation,
    /// Lets tensors that are never live together share their place in the arena.
    Liveness,
    /// Has linear layers leave out the rows whose results are masked or cut away later, such as those of padding.
    NeededRows,
    /// Packs and folds frozen weights, and those of an inference session, once rather than in every call. It keeps that copy.
    Packing,
    /// In [`Precision::Bf16`](crate::Precision::Bf16) on a CPU, stores large activations and their gradients as `bf16`.
    NarrowStorage,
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
        Self::NeededRows,
        Self::Packing,
        Self::NarrowStorage,
    ];
}

/// What a plan must compute.
#[derive(Clone, Copy)]
pub(crate) struct Goal<'a> {
    pub graph: &'a GraphData,
    pub variables: &'a [usize],
    /// For each source, whether it is there. Only an input can be missing.
    pub available: &'a [bool],
    /// The values that can be read after forward.
    pub outputs: &'a [ValueId],
    /// Values that are wanted as extra outputs if they come for free. One that a pass has fused or pruned away is left
    /// out.
    pub spare_outputs: &'a [ValueId],
    /// The outputs go to the caller's buffers, not to the arena.
    pub external_outputs: bool,
    /// Each output in this list gets an arena of its own. These arenas are numbered after those of the devices.
    pub lent: &'a [ValueId],
    /// The values that backward starts from, whose gradients the caller supplies. If empty, there is no backward pass.
    pub seeds: &'a [ValueId],
    /// For each source, whether its gradient is wanted.
    pub differentiated: &'a [bool],
    /// For each source, whether it is a table that is only looked up, and whose gradient is wanted as the rows of those lookups.
    pub by_rows: &'a [bool],
    /// For each source, whether it seldom changes, so that a kernel may cache data derived from it, such as a packed
    /// copy.
    pub steady: &'a [bool],
    /// The gradients live in the arena, each only until it is complete.
    pub transient_gradients: bool,
    pub mode: Mode,
    /// For each source, whether it is a frozen statistic. A node that has one runs in evaluation mode.
    pub frozen: &'a [bool],
    /// The kernels work on copies of the states, in the arena, so that running the plan leaves the real states alone.
    pub is_rehearsal: bool,
    pub optimizations: &'a [Optimization],
    pub budget: Option<Budget>,
    /// An arena of up to this many bytes is good enough: the planner spends no time searching for a tighter packing.
    pub ample_bytes: usize,
    pub placement: &'a Placement,
    /// The plan says where each value and gradient lies.
    pub is_inspected: bool,
}

/// A limit on the memory that a step needs beyond weights and optimizer state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub total: usize,
    /// The part of `total` that is already used by memory outside the plan.
    pub taken: usize,
}

/// Which device runs each node of a graph, and which holds each source. What it does not list is on the first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Placement {
    pub nodes: Vec<usize>,
    pub sources: Vec<usize>,
}

impl Placement {
    /// Each source goes with the first node that uses it.
    pub fn of_nodes(graph: &GraphData, nodes: Vec<usize>) -> Self {
        let mut homes = vec![0; graph.values.len()];
        for (node, &device) in graph.nodes.iter().zip(&nodes).rev() {
            node.operands().for_each(|value| homes[value] = device);
        }
        Self { nodes, sources: graph.sources.iter().map(|source| homes[source.value]).collect() }
    }

    /// The placement for a rewritten graph, whose node `i` runs on the same device as the old node `origins[i]`.
    pub fn following(&self, origins: &[usize]) -> Self {
        let nodes = origins.iter().map(|&origin| self.nodes.get(origin).copied().unwrap_or(0));
        Self { nodes: nodes.collect(), sources: self.sources.clone() }
    }

    pub fn source(&self, source: usize) -> usize {
        self.sources.get(source).copied().unwrap_or(0)
    }
}

impl<'a> Goal<'a> {
    /// A goal on one device that has no outputs, no backward pass and no optimizations yet.
    pub fn new(graph: &'a GraphData, variables: &'a [usize], available: &'a [bool], mode: Mode) -> Self {
        static ONE_DEVICE: Placement = Placement { nodes: Vec::new(), sources: Vec::new() };
        Self {
            graph,
            variables,
            available,
            outputs: &[],
            spare_outputs: &[],
            external_outputs: false,
            lent: &[],
            seeds: &[],
            differentiated: &[],
            by_rows: &[],
            steady: &[],
            transient_gradients: false,
            mode,
            frozen: &[],
            is_rehearsal: false,
            optimizations: &[],
            budget: None,
            ample_bytes: 0,
            placement: &ONE_DEVICE,
            is_inspected: false,
        }
    }

    pub fn allows(&self, optimization: Optimization) -> bool {
        self.optimizations.contains(&optimization)
    }

    pub fn wants_gradient(&self, source: usize) -> bool {
        self.differentiated.get(source) == Some(&true)
    }

    pub fn is_by_rows(&self, source: usize) -> bool {
        self.by_rows.get(source) == Some(&true)
    }

    pub fn mode_of(&self, node: &Node) -> Mode {
        let is_frozen = |value: ValueId| match self.graph.values[value].definition {
            Definition::Source(source) => self.frozen.get(source) == Some(&true),
            _ => false,
        };
        if node.statistics().any(is_frozen) { Mode::Evaluation } else { self.mode }
    }

    pub fn device_of(&self, node: &Node) -> usize {
        self.placement.nodes.get(node.id).copied().unwrap_or(0)
    }
}
