//! Goes through the nodes of one graph: the model's, or a definition's.

use std::cell::RefCell;
use std::collections::HashMap;

use rten_onnx::onnx::Dimension;

use super::writer::{Described, Name, Size, Writer, int};
use crate::error::bail;
use crate::graph::construct::Construct;
use crate::graph::{Definition, GraphData, Node, SizeRef, SourceKind, ValueId};
use crate::onnx::tensor::Kind;
use crate::task::{Operator, TensorType};
use crate::{ElementType, Graph, Result};

pub(super) struct Translation<'a> {
    pub w: &'a Writer,
    pub graph: &'a GraphData,
    /// The number of definitions that it lies within.
    pub depth: usize,
    varying: Vec<Vec<bool>>,
    /// For a state, its present value.
    values: Vec<Option<Name>>,
    sizes: RefCell<HashMap<(ValueId, usize), Size>>,
    /// The first states and the sequences of each scan that has begun and not ended.
    scans: Vec<(Vec<Name>, Vec<Name>)>,
}

/// A node that is being translated.
#[derive(Clone, Copy)]
pub(super) struct NodeContext<'a> {
    pub of: &'a Translation<'a>,
    pub w: &'a Writer,
    pub node: &'a Node,
}

impl<'a> Translation<'a> {
    /// The sources that are not constants must then be bound.
    pub fn new(w: &'a Writer, graph: &'a Graph, depth: usize) -> Result<Self> {
        let mut values = vec![None; graph.0.values.len()];
        for source in &graph.0.sources {
            if let (SourceKind::Constant(literal), tensor) = (&source.kind, graph.0.type_of(source)) {
                values[source.value] = Some(
                    w.widened(w.constant_bytes(tensor.element(), &tensor.sizes(), literal.bytes()), tensor.element()),
                );
            }
        }
        Ok(Self {
            w,
            graph: &graph.0,
            depth,
            varying: graph.varying_axes()?,
            values,
            sizes: RefCell::default(),
            scans: Vec::new(),
        })
    }

    pub fn bind(&mut self, value: ValueId, name: Name) {
        self.values[value] = Some(name);
    }

    /// Notes the size of an axis, so that it need not be read from the tensor.
    pub fn note_size(&self, value: ValueId, axis: usize, size: Size) {
        self.sizes.borrow_mut().insert((value, axis), size);
    }

    pub fn value(&self, value: ValueId) -> Name {
        self.values[value].expect("a value precedes its use")
    }

    pub fn type_of(&self, value: ValueId) -> &'a TensorType {
        &self.graph.values[value].largest
    }

    pub fn varies(&self, value: ValueId, axis: usize) -> bool {
        self.varying[value][axis]
    }

    /// The size of an axis of a tensor, or of what a size slot is bound to.
    pub fn size(&self, value: ValueId, axis: usize) -> Size {
        if let Some(&known) = self.sizes.borrow().get(&(value, axis)) {
            return known;
        }
        let size = match &self.graph.values[value].definition {
            Definition::Sizes(sizes) => match sizes[axis] {
                SizeRef::Fixed(size) => Size::Fixed(size),
                SizeRef::Of(other, axis) => self.size(other, axis),
                variable => {
                    let mut inputs = self.graph.sources.iter();
                    let found = inputs
                        .find_map(|input| Some((input.value, input.sizes.iter().position(|own| *own == variable)?)));
                    // A variable that no input has is at its largest, as in a step whose feed does not state it.
                    found.map_or(Size::Fixed(self.type_of(value).sizes()[axis]), |(input, axis)| self.size(input, axis))
                }
            },
            _ if !self.varies(value, axis) => Size::Fixed(self.type_of(value).sizes()[axis]),
            _ => Size::Computed(self.w.with(
                "Shape",
                &[self.value(value)],
                [("start", int(axis)), ("end", int(axis + 1))],
            )),
        };
        self.note_size(value, axis, size);
        size
    }

    pub fn sizes(&self, value: ValueId) -> Vec<Size> {
        (0..self.type_of(value).rank()).map(|axis| self.size(value, axis)).collect()
    }

    /// A value's type, as the file states it for an input or an output.
    pub fn describe(&self, value: ValueId) -> Described {
        let tensor = self.type_of(value);
        let axes = tensor.axes().iter().enumerate().map(|(position, axis)| {
            let variable = match self.graph.source_of(value).map(|source| source.sizes[position]) {
                Some(SizeRef::Variable(variable)) => Some(&self.graph.variables[variable]),
                _ => self.graph.variables.iter().find(|own| own.name == axis.name && own.max == axis.size()),
            };
            match self.varies(value, position) {
                true => Dimension { dim_value: None, dim_param: variable.map(|own| own.name.clone()) },
                false => Dimension { dim_value: Some(axis.size() as i64), dim_param: None },
            }
        });
        Described(tensor.element(), Some(axes.collect()))
    }

    /// Writes the nodes that `roots` need, and those that change the states which these read.
    pub fn run(&mut self, roots: &[ValueId]) -> Result<()> {
        let graph = self.graph;
        let mut needed = graph.ancestors(roots.iter().copied(), true);
        loop {
            let effects = graph
                .nodes
                .iter()
                .filter(|node| node.is_effect())
                .filter(|node| needed[node.slots[0][0]] || self.depth > 0);
            let more = graph.ancestors(effects.flat_map(Node::operands).chain(roots.iter().copied()), true);
            if std::mem::replace(&mut needed, more) == needed {
                break;
            }
        }
        let is_needed = |node: &&Node| {
            if node.is_effect() {
                node.operands().all(|own| needed[own])
            } else {
                node.outputs().any(|own| needed[own])
            }
        };
        for node in graph.nodes.iter().filter(is_needed) {
            if self.depth == 0 {
                self.w.label(&node.origin.scope);
            }
            let results = self.node(node).map_err(|error| if self.depth == 0 { node.blame(error) } else { error })?;
            for (value, name) in node.outputs().zip(results) {
                // What a view only moves is rounded already.
                let element = self.type_of(value).element();
                let is_moved =
                    node.operator.0.is_view() && node.reads().all(|own| self.type_of(own).element() == element);
                self.bind(value, if is_moved { name } else { self.w.widened(self.w.narrowed(name, element), element) });
            }
        }
        Ok(())
    }

    fn node(&mut self, node: &'a Node) -> Result<Vec<Name>> {
        let site = NodeContext { of: self, w: self.w, node };
        if node.operator.0.is_view() {
            return site.view();
        }
        if let Some(construct) = node.construct() {
            return self.construct(node, construct);
        }
        if site.is::<crate::ops::state::AssignState>() {
            self.bind(node.slots[0][0], self.value(node.slots[1][0]));
            return Ok(Vec::new());
        }
        match site.operator().or_else(|| site.spatial()).map(|one| vec![one]).or_else(|| site.layer()) {
            Some(results) => Ok(results),
            None => self.definition(node),
        }
    }

    fn construct(&mut self, node: &Node, construct: &Construct) -> Result<Vec<Name>> {
        let (w, computed) =
            (self.w, |value: ValueId| Kind::same_as(self.graph.values[value].largest.element()).computed());
        match construct {
            Construct::ScanBegin(scanned) => {
                let leading = |(&value, &axis): (&ValueId, &usize)| {
                    let others = (0..self.type_of(value).rank()).filter(|&own| own != axis);
                    w.transpose(self.value(value), &Vec::from_iter([axis].into_iter().chain(others)))
                };
                let sequences = node.slots[0].iter().zip(&scanned.axes).map(leading).collect();
                self.scans.push((node.slots[1].iter().map(|&own| self.value(own)).collect(), sequences));
                w.begin_scan();
                let declare = |values: &[ValueId]| {
                    Vec::from_iter(values.iter().map(|&own| w.input("", Described(computed(own), None))))
                };
                let (carries, items) = (declare(&node.slots[3]), declare(&node.slots[2]));
                let items = items
                    .into_iter()
                    .zip(&scanned.axes)
                    .map(|(item, &axis)| if scanned.keeps_axis { w.unsqueeze(item, &[axis]) } else { item });
                Ok(items.chain(carries).collect())
            }
            Construct::ScanEnd(_) => {
                let outputs =
                    node.slots[3].iter().chain(&node.slots[4]).map(|&own| (self.value(own), computed(own))).collect();
                let (firsts, sequences) = self.scans.pop().expect("a scan ends after it has begun");
                Ok(w.end_scan(outputs, &firsts, &sequences))
            }
            // What is computed from it only says how a gradient flows, and no output needs that.
            Construct::Incoming => Ok(vec![self.value(node.slots[0][0])]),
            _ => bail!(
                Unsupported,
                "ONNX has no gradients inside a model: leave this output out, or write the derivative out"
            ),
        }
    }
}

impl<'a> NodeContext<'a> {
    pub fn get<O: Operator>(self) -> Option<&'a O> {
        self.node.operator.downcast()
    }

    pub fn is<O: Operator>(self) -> bool {
        self.get::<O>().is_some()
    }

    /// The values in a slot.
    pub fn all(self, slot: &str) -> &'a [ValueId] {
        &self.node.slots[self.node.signature().position(slot).expect("the operator has this slot")]
    }

    pub fn maybe(self, slot: &str) -> Option<Name> {
        self.all(slot).first().map(|&value| self.of.value(value))
    }

    /// The tensor in a slot, or what stands for one that is left out.
    pub fn input(self, slot: &str) -> Name {
        self.maybe(slot).unwrap_or(Writer::ABSENT)
    }

    /// The tensors that the node reads, in order.
    pub fn reads(self) -> Vec<Name> {
        self.node.reads().map(|value| self.of.value(value)).collect()
    }

    pub fn tensor(self, slot: &str) -> &'a TensorType {
        self.of.type_of(self.all(slot)[0])
    }

    pub fn holds(self, slot: &str, element: ElementType) -> bool {
        Kind::same_as(self.tensor(slot).element()).computed() == element
    }

    pub fn sizes(self, slot: &str) -> Vec<Size> {
        self.of.sizes(self.all(slot)[0])
    }
}
