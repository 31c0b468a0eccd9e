//! Makes a graph from another, by putting nodes between those that it has.

use smallvec::smallvec;

use super::draft::new_id;
use super::{Definition, GraphData, Marks, Node, SizeRef, Source, SourceKind, Value, ValueId};
use crate::Result;
use crate::error::Origin;
use crate::task::{DynOperator, ElementType, Role, TensorType};

/// A graph that is being derived from an old one. Every source and value of the old graph keeps its position.
pub(crate) struct Rewrite {
    pub graph: GraphData,
    /// For each new node, a position in the old graph: that of the node it copies, or of the node it was added beside.
    pub origins: Vec<usize>,
}

fn fixed(tensor: &TensorType) -> Vec<SizeRef> {
    tensor.axes().iter().map(|axis| SizeRef::Fixed(axis.size())).collect()
}

impl Rewrite {
    /// Starts a rewrite in which the values of `graph` have the fixed `types`. The new graph has no nodes yet: the
    /// caller must pass each old node to [`keep`](Self::keep), in order.
    pub fn of(graph: &GraphData, types: Vec<TensorType>) -> Self {
        let sources =
            graph.sources.iter().map(|source| Source { sizes: fixed(&types[source.value]), ..source.clone() });
        let sources = sources.collect();
        let values = graph.values.iter().zip(types).map(|(value, largest)| {
            let definition = match value.definition {
                Definition::Source(source) => Definition::Source(source),
                Definition::Sizes(_) => Definition::Sizes(fixed(&largest)),
                Definition::Node(node) => Definition::Node(node),
            };
            Value { largest, definition }
        });
        let (variables, nodes, outputs) = (Vec::new(), Vec::new(), graph.outputs.clone());
        let graph = GraphData {
            id: new_id(),
            variables,
            sources,
            values: values.collect(),
            nodes,
            outputs,
            fitted: Vec::new(),
        };
        Self { graph, origins: Vec::new() }
    }

    /// Starts a rewrite that keeps the values, the variables and the id of `graph`, so that its keys stay valid.
    pub fn like(graph: &GraphData) -> Self {
        let mut graph = graph.clone();
        graph.nodes.clear();
        Self { graph, origins: Vec::new() }
    }

    /// Adds an input of `f32` with the sizes of `value`.
    pub fn floats_like(&mut self, value: ValueId) -> ValueId {
        let GraphData { sources, values, .. } = &mut self.graph;
        let largest = TensorType { element: ElementType::F32, ..values[value].largest.clone() };
        let (name, origin, value) = (String::new(), Origin::default(), values.len());
        sources.push(Source { name, kind: SourceKind::Input, sizes: fixed(&largest), value, origin, held: None });
        values.push(Value { largest, definition: Definition::Source(sources.len() - 1) });
        value
    }

    /// Adds a node of the old graph, which now reads `read(value)` for each value.
    pub fn keep(&mut self, node: &Node, read: impl Fn(ValueId) -> ValueId) {
        let mut new = node.clone();
        new.replace(Role::is_read, read);
        self.push(new, node.id);
    }

    /// Adds a node with the source line of `beside`, whose first slots take the `operands`. Gives its first output.
    pub fn add(&mut self, beside: &Node, operator: impl Into<DynOperator>, operands: &[ValueId]) -> Result<ValueId> {
        let operator: DynOperator = operator.into();
        let mut slots = Vec::from_iter(operands.iter().map(|&value| smallvec![value]));
        slots.resize(operator.signature().slots().len(), smallvec![]);
        let mut node =
            Node { operator, slots, id: 0, origin: beside.origin.clone(), label: 0, marks: Marks::default() };
        let first = self.graph.values.len();
        for (slot, largest) in node.infer(|value| &self.graph.values[value].largest)? {
            node.slots[slot].push(self.graph.values.len());
            self.graph.values.push(Value { largest, definition: Definition::Node(0) });
        }
        self.push(node, beside.id);
        Ok(first)
    }

    /// [`add`](Self::add)s a node with these `marks`, whose output has the axes of its one operand, or a part of them.
    pub fn convert(
        &mut self,
        beside: &Node,
        operator: impl Into<DynOperator>,
        operand: ValueId,
        marks: Marks,
    ) -> Result<ValueId> {
        let output = self.add(beside, operator, &[operand])?;
        let GraphData { nodes, values, .. } = &mut self.graph;
        nodes.last_mut().expect("it has just been added").marks = marks;
        let axes = values[operand].largest.axes().iter().zip(values[output].largest.by_axis());
        values[output].largest.axes = axes.map(|(axis, size)| axis.resized(size)).collect();
        Ok(output)
    }

    /// Replaces each size that is taken from an axis of a value.
    pub fn resize_references(&mut self, new: impl Fn(ValueId, usize) -> SizeRef) {
        for value in &mut self.graph.values {
            let Definition::Sizes(sizes) = &mut value.definition else { continue };
            for size in sizes {
                *size = if let SizeRef::Of(other, axis) = *size { new(other, axis) } else { *size };
            }
        }
    }

    pub fn push(&mut self, mut node: Node, origin: usize) {
        node.id = self.graph.nodes.len();
        node.outputs().for_each(|value| self.graph.values[value].definition = Definition::Node(node.id));
        self.graph.nodes.push(node);
        self.origins.push(origin);
    }
}
