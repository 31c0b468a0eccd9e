//! Works out the elements of small tensors that depend on nothing but constants and sizes, such as the shape of a reshape.
//!
//! It runs the recorded nodes themselves on [`Number`]s. It knows views and a few primitives, and expands the definitions of others.

use std::collections::HashMap;
use std::rc::Rc;

use super::number::Number;
use super::value::{Value, product};
use crate::error::{bail, listed};
use crate::graph::{Definition, GraphData, Node, SizeRef, SourceKind, ValueId};
use crate::ops::arithmetic::{Add, Div, Maximum, Minimum, Mul, Pow, Sub};
use crate::ops::compare::{Equal, Less, Select};
use crate::ops::domain::InRange;
use crate::ops::exact::Exact;
use crate::ops::formula::Formula;
use crate::ops::range::Arange;
use crate::ops::rounding::Rounding;
use crate::ops::unary::Function;
use crate::ops::{Concat, Cos, Exp, Gather, Log, PowScalar, Sin, Sqrt};
use crate::task::layout::Layout;
use crate::task::{Mode, Operator, Role, TensorType, View};
use crate::transform::expand::record;
use crate::{AnyTensor, ElementType, Result};

/// A larger tensor is no shape and no setting.
const MOST_ELEMENTS: usize = 1024;

/// How deep definitions are expanded.
const DEEPEST: usize = 8;

type Elements = Rc<[Number]>;

/// The elements of each value of one graph that has been asked about. `None` if only a step can tell.
#[derive(Default)]
pub(super) struct Known(HashMap<ValueId, Option<Elements>>);

impl Known {
    pub fn note(&mut self, tensor: AnyTensor<'_>, elements: Vec<Number>) {
        self.0.extend(tensor.value_id().map(|value| (value, Some(elements.into()))));
    }

    fn of(&mut self, graph: &GraphData, value: ValueId, depth: usize) -> Option<Elements> {
        let mut pending = vec![value];
        while let Some(&value) = pending.last() {
            let Some(node) = graph.producer(value).filter(|_| !self.0.contains_key(&value)) else {
                self.0.entry(value).or_insert_with(|| literal(graph, value));
                pending.pop();
                continue;
            };
            let is_small = |own: ValueId| graph.values[own].largest.count() <= MOST_ELEMENTS;
            let is_fixed = |own: ValueId| match &graph.values[own].definition {
                Definition::Sizes(sizes) => sizes.iter().all(|size| matches!(size, SizeRef::Fixed(_))),
                _ => !matches!(self.0.get(&own), Some(None)),
            };
            let may_be_known = node.outputs().all(is_small)
                && node.operands().all(is_fixed)
                && !node.has_state()
                && node.construct().is_none();
            if let Some(open) = node.reads().find(|own| may_be_known && !self.0.contains_key(own)) {
                pending.push(open);
                continue;
            }
            let results = may_be_known.then(|| self.run(graph, node, depth)).flatten().unwrap_or_default();
            let mut results = results.into_iter().map(|own| Some(own).filter(|own| own.iter().all(Number::is_simple)));
            node.outputs().for_each(|output| _ = self.0.insert(output, results.next().flatten()));
        }
        self.0[&value].clone()
    }

    /// The outputs of a node whose operands are all known.
    fn run(&self, graph: &GraphData, node: &Node, depth: usize) -> Option<Vec<Elements>> {
        let type_of = |value: ValueId| &graph.values[value].largest;
        let operands = node
            .reads()
            .map(|value| Some((type_of(value), &**self.0[&value].as_ref()?)))
            .collect::<Option<Vec<_>>>()?;
        let outputs = Vec::from_iter(node.outputs().map(type_of));
        if node.operator.0.is_view() {
            let each = outputs
                .iter()
                .enumerate()
                .map(|(position, to)| viewed(operands[0], &node.operator.0.view(operands[0].0, position)?, to));
            return each.collect();
        }
        if let Some(result) = primitive(node, &operands, outputs.first()?) {
            return result.map(|elements| vec![elements]);
        }
        let definition = node.operator.0.definition().filter(|_| depth < DEEPEST)?;
        let recorded = record(node, definition, type_of, Mode::Evaluation, None).ok()?;
        let mut inner = Self::default();
        for ((slot, values), stand_ins) in node.signature().slots().iter().zip(&node.slots).zip(&recorded.slots) {
            let zeros = |value| vec![Number::Real(0.0); type_of(value).count().min(MOST_ELEMENTS + 1)].into();
            let elements =
                |&value: &ValueId| if slot.role() == Role::Size { Some(zeros(value)) } else { self.0[&value].clone() };
            inner.0.extend(stand_ins.iter().copied().zip(values.iter().map(elements)));
        }
        let result = |(&value, to): (&ValueId, &TensorType)| {
            inner.of(&recorded.graph.0, value, depth + 1)?.iter().map(|own| own.convert(to.element())).collect()
        };
        recorded.results.iter().zip(outputs).map(result).collect()
    }
}

fn literal(graph: &GraphData, value: ValueId) -> Option<Elements> {
    let (SourceKind::Constant(literal), tensor) = (&graph.source_of(value)?.kind, &graph.values[value].largest) else {
        return None;
    };
    let number = |bytes: &[u8]| match tensor.element() {
        ElementType::I64 => Number::Whole(bytemuck::pod_read_unaligned::<i64>(bytes).into()),
        ElementType::I32 => Number::Whole(i64::from(bytemuck::pod_read_unaligned::<i32>(bytes)).into()),
        ElementType::U8 | ElementType::Bool => Number::Whole(i64::from(bytes[0]).into()),
        element => Number::Real(element.read_as_f32(bytes)),
    };
    (tensor.count() <= MOST_ELEMENTS).then(|| literal.bytes().chunks(tensor.element().bytes()).map(number).collect())
}

type Operand<'a> = (&'a TensorType, &'a [Number]);

/// The coordinates of each element, in row-major order.
fn coordinates(tensor: &TensorType) -> impl Iterator<Item = Vec<usize>> {
    let layout = Layout::row_major(&tensor.sizes());
    (0..tensor.count()).map(move |offset| layout.coordinates(offset))
}

fn offset(coordinates: &[usize], layout: &Layout) -> usize {
    coordinates.iter().zip(&layout.strides).map(|(at, stride)| at * stride).sum()
}

fn viewed((from, elements): Operand<'_>, view: &View, to: &TensorType) -> Option<Elements> {
    let (layout, start) = Layout::row_major(&from.sizes()).viewed(view, &to.sizes())?;
    let convert =
        |own: &Number| if from.element() == to.element() { Some(own.clone()) } else { own.convert(to.element()) };
    coordinates(to).map(|at| convert(elements.get(start + offset(&at, &layout))?)).collect()
}

/// `None` if the operator is none of those that are known here.
fn primitive(node: &Node, operands: &[Operand<'_>], to: &TensorType) -> Option<Option<Elements>> {
    fn is<O: Operator>(node: &Node) -> bool {
        node.operator.downcast::<O>().is_some()
    }
    fn function<O: Operator + Function>(node: &Node) -> Option<slotgrad_kernels::unary::Unary> {
        node.operator.downcast::<O>().map(O::function)
    }
    let each = |element: &dyn Fn(usize) -> Option<Number>| Some((0..to.count()).map(element).collect());
    let pairs = |function: &dyn Fn(&Number, &Number) -> Option<Number>| {
        each(&|at| function(&operands[0].1[at], &operands[1].1[at]))
    };
    type Binary = fn(&Number, &Number) -> Option<Number>;
    let binary: [(_, Binary); 9] = [
        (is::<Add>(node), Number::add),
        (is::<Sub>(node), Number::sub),
        (is::<Mul>(node), Number::mul),
        (is::<Div>(node), Number::div),
        (is::<Less>(node), Number::less),
        (is::<Equal>(node), Number::equal),
        (is::<Maximum>(node), |a, b| b.less(a)?.choose(a, b).filter(|_| !a.real().is_some_and(f32::is_nan))),
        (is::<Minimum>(node), |a, b| a.less(b)?.choose(a, b).filter(|_| !a.real().is_some_and(f32::is_nan))),
        (is::<Pow>(node), |a, b| Some(Number::Real(a.real()?.powf(b.real()?)))),
    ];
    if let Some((_, function)) = binary.into_iter().find(|own| own.0) {
        return pairs(&function);
    }
    let unary =
        [function::<Sqrt>, function::<Exp>, function::<Log>, function::<Sin>, function::<Cos>, function::<PowScalar>];
    if let Some(function) = unary.into_iter().find_map(|of| of(node)) {
        return each(&|at| operands[0].1[at].apply(function));
    }
    if let Some(&function) = node.operator.downcast::<Exact>() {
        return pairs(&|a, b| a.exact(b, function));
    }
    if let Some(&rounding) = node.operator.downcast::<Rounding>() {
        return each(&|at| operands[0].1[at].round(rounding));
    }
    if let Some(&InRange { bound, .. }) = node.operator.downcast() {
        // Only 0 lies below 1. Where the sizes make it anything else, the formula that it guards fails too.
        return each(&|at| match operands[0].1[at].whole()?.number() {
            None if bound == 1 => Some(Number::Whole(0.into())),
            number => number.filter(|own| (0..bound as i64).contains(own)).map(|_| operands[0].1[at].clone()),
        });
    }
    if let Some(&Gather { axis }) = node.operator.downcast() {
        let ((from, elements), indices) = (operands[0], operands[1].1);
        let picked = coordinates(to).zip(indices).map(|(mut at, index)| {
            at[axis] = usize::try_from(index.whole()?.number()?).ok().filter(|&own| own < from.sizes()[axis])?;
            Some(elements[offset(&at, &Layout::row_major(&from.sizes()))].clone())
        });
        return Some(picked.collect());
    }
    if let Some(&Concat { axis }) = node.operator.downcast() {
        let outer = if to.count() == 0 { 0 } else { to.sizes()[..axis].iter().product() };
        let runs = (0..outer).flat_map(|run| {
            operands.iter().flat_map(move |(_, all)| &all[run * (all.len() / outer)..][..all.len() / outer])
        });
        return Some(Some(runs.cloned().collect()));
    }
    if is::<Select>(node) {
        return each(&|at| operands[0].1[at].choose(&operands[1].1[at], &operands[2].1[at]));
    }
    if is::<Arange>(node) { each(&|at| Some(Number::Whole((at as i64).into()))) } else { None }
}

impl Value<'_> {
    /// Its elements in row-major order, if they are known before any step.
    pub fn known(self) -> Option<Elements> {
        let value = self.tensor().value_id().filter(|_| product(&self.shape()).number().is_some())?;
        self.context.builder.recorded(|graph| Ok(self.context.known.borrow_mut().of(graph, value, 0))).ok()?
    }

    /// Its one element, if that is a plain float.
    pub fn known_float(self) -> Option<f32> {
        (self.is_float() && self.shape().iter().all(|size| size.number() == Some(1)))
            .then(|| self.known()?[0].real())?
    }

    /// The same as [`known`](Self::known) for a value that decides a size or a setting.
    pub fn must_be_known(self) -> Result<Elements> {
        if let Some(elements) = self.known() {
            return Ok(elements);
        }
        let inputs = self.context.builder.recorded(|graph| {
            let reached = graph.ancestors(self.tensor().value_id(), false);
            let inputs = graph.sources.iter().filter(|own| reached[own.value] && matches!(own.kind, SourceKind::Input));
            Ok(Vec::from_iter(inputs.map(|input| input.name.clone())))
        })?;
        let rule = "slotgrad must know every size and setting before a step";
        if inputs.is_empty() {
            bail!(Unsupported, "{rule}, and cannot work this one out: fix the model's dimensions with `size`");
        }
        bail!(
            Unsupported,
            "{rule}, but this one depends on the data of {}: give such an input as a `constant`",
            listed(inputs)
        )
    }

    /// Its elements, which must be known integers.
    pub fn formulas(self) -> Result<Vec<Formula>> {
        match self.must_be_known()?.iter().map(|own| own.whole().cloned()).collect() {
            Some(formulas) => Ok(formulas),
            None => bail!(Format, "it has floats where integers are needed"),
        }
    }

    /// Its elements, which must be known integers that follow no variable size.
    pub fn known_integers(self) -> Result<Vec<i64>> {
        plain(self.formulas()?.iter().map(Formula::number).collect())
    }

    /// The same for floats.
    pub fn known_floats(self) -> Result<Vec<f32>> {
        plain(self.must_be_known()?.iter().map(|own| own.convert(ElementType::F32)?.real()).collect())
    }
}

fn plain<T>(numbers: Option<T>) -> Result<T> {
    match numbers {
        Some(numbers) => Ok(numbers),
        None => bail!(Unsupported, "one of its settings follows a variable size: fix that dimension with `size`"),
    }
}
