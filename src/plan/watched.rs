//! What a plan remembers for the checks that watch its tasks: who made an infinity, and which kernels are still untried.

use crate::graph::Node;
use crate::task::frame::Region;
use crate::task::{Role, TensorType};
use crate::transform::Program;
use crate::transform::nodes::Backward;

/// The operator that made an infinity from finite numbers.
#[derive(Clone)]
pub(crate) struct InfinityOrigin {
    pub node: Node,
    /// The tensor and the element, in words.
    pub place: String,
}

/// The regions into which tasks have written infinities, oldest first. Those that came from the data have no maker.
#[derive(Default)]
pub(crate) struct Infinities(Vec<(Region, Option<InfinityOrigin>)>);

impl Infinities {
    pub fn note(&mut self, region: Region, maker: Option<InfinityOrigin>) {
        self.0.retain(|(other, _)| *other != region);
        self.0.push((region, maker));
    }

    /// The maker of the infinity that `region` is known to hold. Memory is used again, so the latest note counts.
    pub fn maker(&self, region: Region) -> Option<&InfinityOrigin> {
        let overlaps = |other: &Region| {
            other.space == region.space
                && other.start < region.start + region.len
                && region.start < other.start + other.len
        };
        self.0.iter().rfind(|(other, _)| overlaps(other))?.1.as_ref()
    }
}

/// Describes a user's kernel that has not run yet, so that a debug build can check it at its first use.
pub(crate) struct UncheckedKernel {
    /// For each operand of the node: its type, and whether the plan computes its gradient with this kernel.
    pub operands: Vec<(TensorType, bool)>,
    /// For each output, whether a gradient reaches it.
    pub reached: Vec<bool>,
}

impl UncheckedKernel {
    /// An entry for each node that the plan keeps. A release build has none.
    pub(super) fn list(program: &Program<'_>) -> Vec<Option<Box<Self>>> {
        let is_tried = |node: &Node| node.operator.0.is_tried_at_first_use() && node.outputs().next().is_some();
        if !cfg!(debug_assertions) || !program.nodes.iter().any(is_tried) {
            return Vec::new();
        }
        let mut backwards = vec![Vec::new(); program.nodes.len()];
        for backward in program.nodes.iter().filter_map(Backward::of) {
            program.settled.producers[backward.outputs[0]].into_iter().for_each(|node| backwards[node].push(backward));
        }
        let describe = |node: &Node, backwards: &[Backward<'_>]| {
            let operands = node.bindings().filter(|(slot, _)| slot.role().is_bound()).map(|(slot, value)| {
                let is_wanted = backwards.iter().any(|backward| backward.inputs.contains(&value));
                (program.types[value].clone(), is_wanted && slot.role() != Role::State && slot.has_gradient())
            });
            let reached =
                node.outputs().map(|value| backwards.iter().any(|backward| backward.outputs.contains(&value)));
            Box::new(Self { operands: operands.collect(), reached: reached.collect() })
        };
        let kept = program.nodes.iter().zip(&backwards).filter(|(node, _)| !node.is_gradient());
        kept.map(|(node, backwards)| is_tried(node).then(|| describe(node, backwards))).collect()
    }
}
