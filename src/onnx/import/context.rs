//! The graph that an import records, and the values that it starts from.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use super::known::Known;
use super::number::Number;
use super::patterns::Producer;
use super::value::{Shape, Value, fixed_shape};
use crate::builder::dims::{AnyDim, AnyDims};
use crate::onnx::model::Choice;
use crate::onnx::tensor::{Data, Kind};
use crate::ops::formula::{Factor, Formula};
use crate::ops::state::ReadState;
use crate::{AnyTensor, ErrorKind, GraphBuilder, Init, Result};

/// The graph that is being recorded, and all that is known of its values.
pub(super) struct Context<'g> {
    pub builder: &'g GraphBuilder,
    pub entries: RefCell<Vec<Entry<'g>>>,
    /// The name and the size of each variable axis. A formula's sizes are these.
    variables: RefCell<(Vec<String>, Vec<AnyDim>)>,
    dims: RefCell<BTreeMap<Formula, AnyDim>>,
    pub known: RefCell<Known>,
    /// A variable that has turned out to have just one size.
    pinned: Cell<Option<(usize, usize)>>,
}

#[derive(Clone)]
pub(super) struct Entry<'g> {
    pub tensor: AnyTensor<'g>,
    pub shape: Shape,
    pub kind: Kind,
    pub made: Producer<'g>,
}

impl<'g> Context<'g> {
    pub fn new(builder: &'g GraphBuilder) -> Self {
        let (entries, variables, dims, known, pinned) = Default::default();
        Self { builder, entries, variables, dims, known, pinned }
    }

    /// Fails if a mistake has been recorded.
    pub fn check(&self) -> Result<()> {
        self.builder.recorded(|_| Ok(()))
    }

    pub fn pinned(&self) -> Option<(String, usize)> {
        self.pinned.get().map(|(variable, size)| (self.variables.borrow().0[variable].clone(), size))
    }

    /// Notes that a weight needs `size` to be `wanted`. If that is a variable, the import starts again with it fixed.
    pub fn require(&self, size: &Formula, wanted: &Formula) {
        if let (Some(&Factor::Size(variable)), Some(wanted @ 0..)) = (size.factor(), wanted.number()) {
            self.pinned.set(self.pinned.get().or(Some((variable, wanted as usize))));
        }
    }

    /// Whether a formula is 0 with each variable at its limit.
    pub fn is_zero_at_limits(&self, formula: &Formula) -> Result<bool> {
        let limits =
            self.builder.recorded(|graph| Ok(Vec::from_iter(graph.variables.iter().map(|variable| variable.max))))?;
        Ok(formula.at(&limits)? == 0)
    }

    pub fn value(&'g self, mut tensor: AnyTensor<'g>, shape: Shape, kind: Kind) -> Value<'g> {
        let shape = match shape.iter().all(Formula::is_simple) {
            true => shape,
            false => {
                tensor = tensor.fail(
                    ErrorKind::Unsupported,
                    "a size is too intricate a formula: fix the dimensions with `size`".into(),
                );
                vec![1.into(); shape.len()]
            }
        };
        let kind = if kind.computed() == tensor.element() { kind } else { Kind::same_as(tensor.element()) };
        self.push(Entry { tensor, shape, kind, made: Producer::Otherwise })
    }

    pub fn push(&'g self, entry: Entry<'g>) -> Value<'g> {
        let mut entries = self.entries.borrow_mut();
        entries.push(entry);
        Value { context: self, entry: entries.len() - 1 }
    }

    pub fn input(&'g self, name: &str, kind: Kind, axes: &[Choice]) -> Value<'g> {
        let stated = axes.iter().map(|own| (own.axis.clone(), own.size, own.is_variable.then(|| own.axis.clone())));
        let tensor = self.builder.stated_input(name, kind.held, stated);
        let size = |(position, axis): (usize, &Choice)| {
            if !axis.is_variable {
                return Formula::from(axis.size as i64);
            }
            let (names, dims) = &mut *self.variables.borrow_mut();
            let variable = names.iter().position(|name| *name == axis.axis).unwrap_or_else(|| {
                names.push(axis.axis.clone());
                dims.push(tensor.variable_dim_at(position).unnamed());
                dims.len() - 1
            });
            Factor::Size(variable).into()
        };
        self.value(tensor.unnamed().converted(kind.computed()), axes.iter().enumerate().map(size).collect(), kind)
    }

    pub fn constant(&'g self, data: &Data) -> Result<Value<'g>> {
        let tensor = self.builder.any_constant(data.kind.held, data.sizes(), &data.bytes()?);
        Ok(self.value(tensor.converted(data.kind.computed()), fixed_shape(data.sizes()), data.kind))
    }

    pub fn weight(&'g self, name: &str, data: &Data, is_transposed: bool) -> Value<'g> {
        let sizes = if is_transposed { data.sizes().iter().rev().copied().collect() } else { data.sizes().to_vec() };
        // The file has its values. If a user leaves those out, it starts as a layer's weight does.
        let init = Init::layer_default(if sizes.len() > 1 { sizes[1..].iter().product() } else { 0 });
        let weight = self.value(
            self.builder.unscoped(|| self.builder.weight(name, &sizes[..], init)).erase(),
            fixed_shape(&sizes),
            data.kind,
        );
        if is_transposed { weight.transposed() } else { weight }
    }

    pub fn statistic(&'g self, name: &str, data: &Data) -> Value<'g> {
        let state =
            AnyTensor::from(self.builder.unscoped(|| self.builder.state(name, data.sizes(), Init::constant(1.0))));
        let read = self.builder.apply(ReadState).bind("state", state).first();
        self.value(read, fixed_shape(data.sizes()), data.kind).made_as(Producer::Statistic(state))
    }

    pub fn floats(&'g self, sizes: &[usize], values: &[f32]) -> Value<'g> {
        self.value(self.builder.constant(sizes, values).erase(), fixed_shape(sizes), Kind::FLOAT)
    }

    pub fn float(&'g self, value: f32) -> Value<'g> {
        self.floats(&[], &[value])
    }

    pub fn integer(&'g self, value: impl Into<Formula>) -> Value<'g> {
        let formula = value.into();
        let tensor = self.builder.computed_number(&formula, &self.variables.borrow().1).erase();
        self.known.borrow_mut().note(tensor, vec![Number::Whole(formula)]);
        self.value(tensor, Vec::new(), Kind::INT64)
    }

    /// A tensor with one axis.
    pub fn integers(&'g self, values: &[Formula]) -> Value<'g> {
        match values.iter().map(Formula::number).collect::<Option<Vec<_>>>() {
            Some(numbers) => self.value(
                self.builder.constant([values.len()], &numbers).erase(),
                fixed_shape(&[values.len()]),
                Kind::INT64,
            ),
            None => Value::concat(&Vec::from_iter(values.iter().map(|value| self.integer(value).with_axis(0))), 0),
        }
    }

    /// `tensor`, in a graph that refuses the sizes at which `formula` is 0.
    pub fn assuming(&self, tensor: AnyTensor<'g>, formula: &Formula) -> AnyTensor<'g> {
        tensor.assuming(formula, &self.variables.borrow().1)
    }

    /// The integers from 0 up to `length`.
    pub fn range(&'g self, length: &Formula) -> Value<'g> {
        self.value(self.builder.positions(self.dim(length)).erase(), vec![length.clone()], Kind::INT64)
            .made_as(Producer::Range)
    }

    pub fn dim(&self, size: &Formula) -> AnyDim {
        let known = self.dims.borrow().get(size).cloned();
        let dim = known.unwrap_or_else(|| self.builder.computed_size(size, &self.variables.borrow().1));
        // A mistake that poisons it may be forgotten later.
        self.dims.borrow_mut().extend(self.check().is_ok().then(|| (size.clone(), dim.clone())));
        dim
    }

    pub fn dims(&self, shape: &[Formula]) -> AnyDims {
        AnyDims(shape.iter().map(|size| self.dim(size)).collect())
    }

    /// The shape to which NumPy broadcasts these. The graph refuses those that do not fit, at the sizes of each plan.
    pub fn common(shapes: &[Shape]) -> Shape {
        let rank = shapes.iter().map(Vec::len).max().unwrap_or(0);
        let size = |from_end: usize| {
            let sizes = Vec::from_iter(
                shapes
                    .iter()
                    .filter_map(|shape| shape.iter().rev().nth(from_end))
                    .filter(|own| own.number() != Some(1)),
            );
            let fixed = sizes.iter().find(|own| own.number().is_some()).map(|&own| own.clone());
            fixed.or(sizes.into_iter().cloned().reduce(|a, b| a.at_least(b))).unwrap_or(1.into())
        };
        (0..rank).rev().map(size).collect()
    }
}
