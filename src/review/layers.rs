//! The linear layers of a graph: each product of a tensor with a weight, be it an operator's own or a user's `matmul`.

use super::facts::Facts;
use crate::graph::{Node, Source, SourceKind, ValueId};
use crate::task::{Linearity, Mixing};

pub(super) struct Layer<'a> {
    pub node: &'a Node,
    pub input: ValueId,
    pub output: ValueId,
    pub weight: &'a Source,
    pub bias: Option<&'a Source>,
    /// How many inputs each unit sums, and how many units there are.
    pub fan_in: usize,
    pub units: usize,
}

impl Facts<'_> {
    pub fn layers(&self) -> impl Iterator<Item = Layer<'_>> {
        self.nodes().filter_map(|node| self.layer(node))
    }

    pub fn layer<'a>(&'a self, node: &'a Node) -> Option<Layer<'a>> {
        let linearity =
            Some(self.graph.linearity(node)).filter(|own| matches!(own, Linearity::Affine | Linearity::Product))?;
        let input = node.reads().find(|&value| self.weight_behind(value).is_none())?;
        let mut weights = node.reads().filter_map(|value| Some((value, self.weight_behind(value)?)));
        let (operand, weight) = weights.next()?;
        let tensor = self.graph.type_of(weight);
        let fan_in = match linearity {
            Linearity::Affine if tensor.rank() > 1 => tensor.count().checked_div(tensor.axes()[0].size())?,
            _ => self.tensor(operand).axes()[self.axes_where(node, operand, Mixing::Summed).next()?].size(),
        };
        let (units, bias) = (tensor.count().checked_div(fan_in)?, weights.next().map(|(_, bias)| bias));
        Some(Layer { node, input, output: node.outputs().next()?, weight, bias, fan_in, units })
    }

    /// The layer whose result `value` is, looking through views, noise and an added bias.
    pub fn layer_before(&self, value: ValueId) -> Option<Layer<'_>> {
        let makers = std::iter::successors(self.maker(value), |node| self.maker(self.biased(node)?));
        self.layer(makers.last()?)
    }

    /// The node that uses the result of a layer, looking through views, noise and an added bias, with the operand that
    /// it reads. `None` unless there is exactly one such node.
    pub fn after(&self, layer: &Layer<'_>) -> Option<(&Node, ValueId)> {
        let mut value = layer.output;
        loop {
            let node = self.only_reader(value)?;
            match (self.passed(node).or(self.biased(node)), &Vec::from_iter(node.outputs())[..]) {
                (Some(_), &[output]) => value = output,
                _ => return Some((node, value)),
            }
        }
    }

    /// The operand to which a node adds a weight, if it does no more than that.
    fn biased(&self, node: &Node) -> Option<ValueId> {
        let (weights, others): (Vec<_>, Vec<_>) = node.reads().partition(|&value| self.weight_behind(value).is_some());
        let (&[_], &[x]) = (&weights[..], &others[..]) else { return None };
        let is_alike = node.outputs().all(|y| self.tensor(y).is_like(self.tensor(x)));
        (self.graph.linearity(node) == Linearity::Sum && is_alike).then_some(x)
    }

    /// The integers by which rows of a weight are looked up, as the tokens of an embedding are.
    pub fn lookups(&self) -> impl Iterator<Item = ValueId> {
        let looks_up = |node: &&Node| {
            self.graph.linearity(node) == Linearity::Sum
                && node.reads().any(|value| self.weight_behind(value).is_some())
        };
        self.nodes().filter(looks_up).flat_map(Node::reads).filter(|&value| self.tensor(value).element().is_integer())
    }

    pub fn weight_behind(&self, value: ValueId) -> Option<&Source> {
        self.graph.source_of(self.behind(value)).filter(|source| matches!(source.kind, SourceKind::Weight(_)))
    }
}
