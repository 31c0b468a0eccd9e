//! The graph in which a micro-batch computes its part of the gradient of the large batch's loss. A loss is *pooled* if
//! it needs the totals of its statistics (its sums and means over the samples) from all micro-batches.
//!
//! Let the loss be `F(S, w)`, where each statistic `S` is the sum over `M` micro-batches of a factor `f` times their own
//! `s`. The factor is 1 for a sum, and the micro-batch's share of the denominator for a mean. The gradient is then
//! `∂F/∂w + ∂F/∂S · Σ f ∇s`. In the pooled graph, `F` is given the total `S` in place of `s`, and the gradient that arrives
//! there goes on to `s`, times `M f`. The mean of the `M` gradients is the one that is wanted.

use super::Form;
use crate::Result;
use crate::graph::construct::Construct;
use crate::graph::rewrite::Rewrite;
use crate::graph::{GraphData, Node, ValueId};
use crate::ops::{Cast, Mul};
use crate::task::{ElementType, TensorType};

/// The statistics of a loss whose totals are needed, and the nodes that need them.
pub(crate) struct Pooling {
    pub(super) statistics: Vec<Statistic>,
    /// For each node, whether it reads the totals of statistics instead of the micro-batch's own.
    pub(super) needs_totals: Vec<bool>,
}

pub(super) struct Statistic {
    pub value: ValueId,
    pub form: Form,
    /// It can be computed once the statistics of all earlier rounds have their totals.
    pub round: usize,
    pub is_learned: bool,
}

/// The pooled graph. It keeps the values of the original, and after the original sources it has two more inputs for
/// each statistic: the total, and the factor `M f` that the module's comment describes.
pub(crate) struct Pooled {
    pub rewrite: Rewrite,
    pub loss: ValueId,
}

impl Pooling {
    /// How many rounds of forward passes the totals take. The first is that of the micro-batches as they are fed.
    pub fn rounds(&self) -> usize {
        self.statistics.iter().map(|statistic| statistic.round + 1).max().unwrap_or(0)
    }

    /// What a forward pass of this round must compute.
    pub fn outputs(&self, round: usize) -> Vec<ValueId> {
        let due = self.statistics.iter().filter(|statistic| statistic.round == round);
        due.flat_map(|statistic| [Some(statistic.value), statistic.form.divisor()]).flatten().collect()
    }

    /// Whether the statistics of two graphs can be added up one by one.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let kind = |statistic: &Statistic| (statistic.form == Form::Sum, statistic.round);
        self.statistics.iter().map(kind).eq(other.statistics.iter().map(kind))
    }

    /// The pooled form of `graph`, whose values have these `types`.
    pub fn graph(&self, graph: &GraphData, types: Vec<TensorType>, loss: ValueId) -> Result<Pooled> {
        let (mut rewrite, mut totals) = (Rewrite::of(graph, types), Vec::from_iter(0..graph.values.len()));
        let mut inputs = |statistic: &Statistic| [(); 2].map(|()| rewrite.floats_like(statistic.value));
        let inputs = Vec::from_iter(self.statistics.iter().map(&mut inputs));
        for node in &graph.nodes {
            rewrite.keep(node, |value| if self.needs_totals[node.id] { totals[value] } else { value });
            for value in node.outputs() {
                if let Ok(index) = self.statistics.binary_search_by_key(&value, |statistic| statistic.value) {
                    totals[value] = self.statistics[index].total(&mut rewrite, node, inputs[index])?;
                }
            }
        }
        Ok(Pooled { rewrite, loss: totals[loss] })
    }
}

impl Statistic {
    /// Adds the nodes that turn the statistic, which `node` has just computed, into its total, and returns that value.
    fn total(&self, rewrite: &mut Rewrite, node: &Node, [mut total, factor]: [ValueId; 2]) -> Result<ValueId> {
        let element = rewrite.graph.values[self.value].largest.element();
        if self.is_learned {
            let own = rewrite.add(node, Cast::new(ElementType::F32), &[self.value])?;
            let incoming = rewrite.add(node, Construct::Incoming, &[total])?;
            let gradient = rewrite.add(node, Mul, &[incoming, factor])?;
            total = rewrite.add(node, Construct::Graft, &[total, own, incoming, gradient])?;
        }
        rewrite.add(node, Cast::new(element), &[total])
    }
}
