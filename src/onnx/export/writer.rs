//! Collects the nodes of an ONNX graph.
//!
//! Floats are `float` here and integers are `int64`, which every runtime computes with. Narrower types are rounded to by casts.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use rten_onnx::onnx::{
    AttributeProto, AttributeType, Dimension, NodeProto, TensorProto, TensorShapeProto, TypeProto, TypeProtoTensor,
    ValueInfoProto,
};

use super::messages::{Graph, Model, Node};
use crate::error::ensure;
use crate::graph::Variable;
use crate::onnx::model::LIMIT_NOTE;
use crate::onnx::tensor::Kind;
use crate::{Element, ElementType, Result};

/// A value of the ONNX graph.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Name(usize);

/// The size of an axis: a number, or else a tensor of one element.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Size {
    Fixed(usize),
    Computed(Name),
}

/// The element type of an input or an output, and its axes, if those are stated.
pub(super) struct Described(pub ElementType, pub Option<Vec<Dimension>>);

pub(super) enum Attribute {
    Int(i64),
    Float(f32),
    Text(&'static str),
    Ints(Vec<i64>),
}

pub(super) fn int(value: impl TryInto<i64>) -> Attribute {
    Attribute::Int(value.try_into().unwrap_or(i64::MAX))
}

pub(super) fn ints(values: impl IntoIterator<Item = usize>) -> Attribute {
    Attribute::Ints(values.into_iter().map(|value| value as i64).collect())
}

pub(super) struct Writer(RefCell<WriterState>);

/// All that has been written so far.
#[derive(Default)]
struct WriterState {
    /// The text of each name, and the number of scans that its value lies within.
    names: Vec<(String, usize)>,
    /// It starts the names that are made up here, and no others.
    prefix: String,
    /// The model's graph, and then the body of each scan that has begun and not ended.
    graphs: Vec<Graph>,
    constants: HashMap<(ElementType, Vec<usize>, Vec<u8>), Name>,
    /// For the result of a broadcast: a tensor that other operators broadcast to the same.
    compact: HashMap<Name, Name>,
    /// The scope of the layer that is being written.
    label: String,
}

impl Writer {
    /// A slot that is left out.
    pub const ABSENT: Name = Name(0);

    pub fn new<'a>(taken: impl Iterator<Item = &'a String>) -> Self {
        let longest = taken.map(|name| name.len() - name.trim_start_matches('_').len()).max().unwrap_or(0);
        let (names, graphs) = (vec![(String::new(), 0)], vec![Graph::default()]);
        Self(RefCell::new(WriterState { names, prefix: "_".repeat(longest + 1), graphs, ..WriterState::default() }))
    }

    pub fn label(&self, scope: &str) {
        scope.clone_into(&mut self.0.borrow_mut().label);
    }

    fn name(&self, text: Option<&str>, depth: usize) -> Name {
        let WriterState { names, prefix, .. } = &mut *self.0.borrow_mut();
        names.push((text.map_or_else(|| format!("{prefix}{}", names.len()), str::to_owned), depth));
        Name(names.len() - 1)
    }

    fn text(&self, name: Name) -> String {
        self.0.borrow().names[name.0].0.clone()
    }

    fn stated(&self, name: Name, Described(element, axes): Described) -> ValueInfoProto {
        let tensor = TypeProtoTensor {
            elem_type: Some(Kind::same_as(element).code),
            shape: axes.map(|dim| TensorShapeProto { dim }),
        };
        ValueInfoProto {
            name: Some(self.text(name)),
            r#type: Some(TypeProto { tensor_type: Some(tensor), sequence: None }),
        }
    }

    /// An input of the innermost graph.
    pub fn input(&self, text: &str, described: Described) -> Name {
        let depth = self.0.borrow().graphs.len() - 1;
        let name = self.name(Some(text).filter(|own| !own.is_empty()), depth);
        let stated = self.stated(name, described);
        self.0.borrow_mut().graphs[depth].rest.input.push(stated);
        name
    }

    pub fn initializer(&self, text: &str, element: ElementType, sizes: &[usize], bytes: Vec<u8>) -> Name {
        let tensor = TensorProto { name: Some(text.to_owned()), ..tensor(element, sizes, bytes) };
        self.0.borrow_mut().graphs[0].rest.initializer.push(tensor);
        self.name(Some(text), 0)
    }

    /// Equal ones are written once.
    pub fn constant_bytes(&self, element: ElementType, sizes: &[usize], bytes: &[u8]) -> Name {
        let key = (element, sizes.to_vec(), bytes.to_vec());
        if let Some(&known) = self.0.borrow().constants.get(&key) {
            return known;
        }
        // An importer takes an initializer for a weight, which could learn.
        let tensor = tensor(element, sizes, bytes.to_vec());
        let value = AttributeProto {
            name: Some("value".into()),
            t: Some(tensor),
            r#type: Some(AttributeType::TENSOR),
            ..Default::default()
        };
        let name = self.push("Constant", &[], vec![value], 1, 0, None)[0];
        self.0.borrow_mut().constants.insert(key, name);
        name
    }

    pub fn scalar<E: Element>(&self, value: E) -> Name {
        self.constant_bytes(E::TYPE, &[], E::to_bytes(&[value]))
    }

    pub fn integers(&self, values: &[i64]) -> Name {
        self.constant_bytes(ElementType::I64, &[values.len()], bytemuck::cast_slice(values))
    }

    pub fn axes(&self, axes: &[usize]) -> Name {
        self.integers(&Vec::from_iter(axes.iter().map(|&axis| axis as i64)))
    }

    /// A tensor of these sizes.
    pub fn shape(&self, sizes: &[Size]) -> Name {
        let fixed = |run: &[Size]| {
            run.iter()
                .map(|size| if let Size::Fixed(own) = size { Some(*own as i64) } else { None })
                .collect::<Option<Vec<_>>>()
        };
        let runs = sizes.chunk_by(|a, b| matches!((a, b), (Size::Fixed(_), Size::Fixed(_))));
        let parts = Vec::from_iter(runs.map(|run| {
            if let [Size::Computed(name)] = run { *name } else { self.integers(&fixed(run).unwrap_or_default()) }
        }));
        match parts[..] {
            [] => self.integers(&[]),
            [only] => only,
            _ => self.with("Concat", &parts, [("axis", int(0))]),
        }
    }

    pub fn product(&self, sizes: &[Size]) -> Size {
        let pair = |a: Size, b: Size| match (a, b) {
            (Size::Fixed(a), Size::Fixed(b)) => Size::Fixed(a * b),
            _ => Size::Computed(self.op("Mul", &[self.shape(&[a]), self.shape(&[b])])),
        };
        sizes.iter().copied().reduce(pair).unwrap_or(Size::Fixed(1))
    }

    /// A size as a scalar.
    pub fn number(&self, size: Size) -> Name {
        match size {
            Size::Fixed(size) => self.scalar(size as i64),
            Size::Computed(name) => self.op("Squeeze", &[name, self.axes(&[0])]),
        }
    }

    pub fn range(&self, size: Size) -> Name {
        self.op("Range", &[self.scalar(0i64), self.number(size), self.scalar(1i64)])
    }

    /// A size that is not known, if it is the only one, is left for the runtime to work out.
    pub fn reshape(&self, x: Name, sizes: &[Option<Size>]) -> Option<Name> {
        let is_open = |size: &&Option<Size>| !matches!(size, Some(Size::Fixed(_)));
        if sizes.iter().filter(is_open).count() <= 1 && !sizes.contains(&Some(Size::Fixed(0))) {
            let numbers = sizes.iter().map(|size| if let Some(Size::Fixed(own)) = size { *own as i64 } else { -1 });
            return Some(self.op("Reshape", &[x, self.integers(&Vec::from_iter(numbers))]));
        }
        let sizes = sizes.iter().copied().collect::<Option<Vec<_>>>()?;
        Some(self.with("Reshape", &[x, self.shape(&sizes)], [("allowzero", int(1))]))
    }

    pub fn reshape_to(&self, x: Name, sizes: &[Size]) -> Name {
        self.reshape(x, &Vec::from_iter(sizes.iter().copied().map(Some))).expect("all sizes are known")
    }

    pub fn transpose(&self, x: Name, order: &[usize]) -> Name {
        if order.is_sorted() { x } else { self.with("Transpose", &[x], [("perm", ints(order.iter().copied()))]) }
    }

    pub fn unsqueeze(&self, x: Name, axes: &[usize]) -> Name {
        if axes.is_empty() { x } else { self.op("Unsqueeze", &[x, self.axes(axes)]) }
    }

    pub fn expand(&self, x: Name, sizes: &[Size]) -> Name {
        // ONNX Runtime's optimizer drops an `Expand` from the size 1 to the size 0.
        if let Some(axis) = sizes.iter().position(|&size| size == Size::Fixed(0)) {
            let one = self.expand(x, &[&sizes[..axis], &[Size::Fixed(1)], &sizes[axis + 1..]].concat());
            return self.op("Slice", &[one, self.integers(&[0]), self.integers(&[0]), self.axes(&[axis])]);
        }
        let y = self.op("Expand", &[x, self.shape(sizes)]);
        self.0.borrow_mut().compact.insert(y, x);
        y
    }

    /// `x` without its last broadcast, for an operator that broadcasts itself.
    pub fn compact(&self, x: Name) -> Name {
        self.0.borrow().compact.get(&x).copied().unwrap_or(x)
    }

    /// An operator whose operands have one shape. All but one of them may be left to its own broadcasting.
    pub fn elementwise(&self, operator: &str, operands: &[Name]) -> Name {
        let whole = operands.iter().position(|&own| self.compact(own) == own).unwrap_or(0);
        self.op(
            operator,
            &Vec::from_iter(
                operands.iter().enumerate().map(|(at, &own)| if at == whole { own } else { self.compact(own) }),
            ),
        )
    }

    pub fn cast(&self, x: Name, to: ElementType) -> Name {
        self.with("Cast", &[x], [("to", int(Kind::same_as(to).code.0))])
    }

    /// A tensor of `element` in the type that is computed with.
    pub fn widened(&self, x: Name, element: ElementType) -> Name {
        let wide = Kind::same_as(element).computed();
        if wide == element { x } else { self.cast(x, wide) }
    }

    /// A tensor of the type that `element` is computed in, as `element` itself.
    pub fn narrowed(&self, x: Name, element: ElementType) -> Name {
        if Kind::same_as(element).computed() == element { x } else { self.cast(x, element) }
    }

    pub fn op(&self, operator: &str, inputs: &[Name]) -> Name {
        self.with(operator, inputs, [])
    }

    pub fn with(
        &self,
        operator: &str,
        inputs: &[Name],
        attributes: impl IntoIterator<Item = (&'static str, Attribute)>,
    ) -> Name {
        self.several(operator, inputs, attributes, 1)[0]
    }

    /// A node with so many outputs. It lies within only those scans that its inputs do, unless it draws anew in each round.
    pub fn several(
        &self,
        operator: &str,
        inputs: &[Name],
        attributes: impl IntoIterator<Item = (&'static str, Attribute)>,
        count: usize,
    ) -> Vec<Name> {
        let depth = match operator.starts_with("Random") {
            true => self.0.borrow().graphs.len() - 1,
            false => inputs.iter().map(|name| self.0.borrow().names[name.0].1).max().unwrap_or(0),
        };
        self.push(operator, inputs, attributes.into_iter().map(attribute).collect(), count, depth, None)
    }

    fn push(
        &self,
        operator: &str,
        inputs: &[Name],
        attribute: Vec<AttributeProto>,
        count: usize,
        depth: usize,
        body: Option<Graph>,
    ) -> Vec<Name> {
        let outputs = Vec::from_iter((0..count).map(|_| self.name(None, depth)));
        let texts = |names: &[Name]| names.iter().map(|&name| self.text(name)).collect();
        let given = &inputs[..inputs.iter().rposition(|&own| own != Self::ABSENT).map_or(0, |last| last + 1)];
        let name = format!("{}/{operator}_{}", self.0.borrow().label, outputs[0].0);
        let proto = NodeProto {
            domain: None,
            name: Some(name),
            input: texts(given),
            output: texts(&outputs),
            op_type: Some(operator.into()),
            attribute,
        };
        let graphs = &mut self.0.borrow_mut().graphs;
        let innermost = graphs.len() - 1;
        graphs[depth.min(innermost)].nodes.push(Node { proto, body });
        outputs
    }

    /// Starts the body of a scan. Its inputs are the states, and then the items.
    pub fn begin_scan(&self) {
        self.0.borrow_mut().graphs.push(Graph::default());
    }

    /// Ends it with its outputs, which are the next states and then the results, and gives those of the scan.
    pub fn end_scan(&self, outputs: Vec<(Name, ElementType)>, firsts: &[Name], sequences: &[Name]) -> Vec<Name> {
        let (depth, count) = (self.0.borrow().graphs.len() - 1, outputs.len());
        for (value, element) in outputs {
            let stated =
                self.stated(self.push("Identity", &[value], Vec::new(), 1, depth, None)[0], Described(element, None));
            self.0.borrow_mut().graphs[depth].rest.output.push(stated);
        }
        let body = self.0.borrow_mut().graphs.pop();
        self.push(
            "Scan",
            &[firsts, sequences].concat(),
            vec![attribute(("num_scan_inputs", int(sequences.len())))],
            count,
            depth - 1,
            body,
        )
    }

    pub fn output(&self, text: &str, value: Name, described: Described) -> Result<()> {
        let is_taken = self.0.borrow().names.iter().any(|(own, _)| own == text);
        ensure!(
            !is_taken && !text.is_empty(),
            Name,
            "the output `{text}` needs a name that no input, weight or other output has: rename it"
        );
        let made = self.push("Identity", &[self.narrowed(value, described.0)], Vec::new(), 1, 0, None)[0];
        text.clone_into(&mut self.0.borrow_mut().names[made.0].0);
        let stated = self.stated(made, described);
        let graph = &mut self.0.borrow_mut().graphs[0];
        graph.nodes.last_mut().expect("it has just been added").proto.output = vec![text.to_owned()];
        graph.rest.output.push(stated);
        Ok(())
    }

    /// The model, without what its outputs do not need.
    pub fn finish(self, variables: &[Variable]) -> Model {
        let (mut graph, mut needed) = (self.0.into_inner().graphs.swap_remove(0), HashSet::new());
        prune(&mut graph, &mut needed);
        graph.rest.input.retain(|own| own.name.as_ref().is_some_and(|name| needed.contains(name)));
        graph.rest.initializer.retain(|own| own.name.as_ref().is_some_and(|name| needed.contains(name)));
        Model {
            graph,
            notes: variables.iter().map(|own| (format!("{LIMIT_NOTE}{}", own.name), own.max.to_string())).collect(),
        }
    }
}

fn tensor(element: ElementType, sizes: &[usize], bytes: Vec<u8>) -> TensorProto {
    let dims = sizes.iter().map(|&size| size as i64).collect();
    TensorProto {
        dims,
        data_type: Some(Kind::same_as(element).code),
        raw_data: Some(bytes.into()),
        ..TensorProto::default()
    }
}

fn prune(graph: &mut Graph, needed: &mut HashSet<String>) {
    needed.extend(graph.rest.output.iter().filter_map(|own| own.name.clone()));
    graph.nodes.reverse();
    graph.nodes.retain_mut(|node| {
        let is_needed = node.proto.output.iter().any(|name| needed.contains(name));
        if is_needed {
            node.body.iter_mut().for_each(|body| prune(body, needed));
            needed.extend(node.proto.input.iter().cloned());
        }
        is_needed
    });
    graph.nodes.reverse();
}

fn attribute((name, value): (&str, Attribute)) -> AttributeProto {
    let of = |kind| AttributeProto { name: Some(name.to_owned()), r#type: Some(kind), ..Default::default() };
    match value {
        Attribute::Int(value) => AttributeProto { i: Some(value), ..of(AttributeType::INT) },
        Attribute::Float(value) => AttributeProto { f: Some(value), ..of(AttributeType::FLOAT) },
        Attribute::Text(value) => AttributeProto { s: Some(value.to_owned()), ..of(AttributeType::STRING) },
        Attribute::Ints(ints) => AttributeProto { ints, ..of(AttributeType::INTS) },
    }
}
