//! Handles of the values in a graph that is being built.

use std::fmt;
use std::marker::PhantomData;

use super::dims::{AnyDim, Size};
use super::{Call, Dim, GraphBuilder};
use crate::axis::{Axis, Has, Shape, Unambiguous, position};
use crate::graph::keys::Key;
use crate::graph::{SourceKind, ValueId};
use crate::task::{DynOperator, Role, TensorType};
use crate::{Element, Error, ErrorKind, Output};

/// A value in a graph, with the axes `S` and elements `E`. It holds no data, and is `Copy`.
#[must_use = "an operator leaves its operands as they are and gives a new tensor: use that, as in `let h = h.relu();`"]
pub struct Tensor<'g, S, E = f32>(AnyTensor<'g>, PhantomData<fn() -> (S, E)>);

/// A tensor that operators change in place, and that lasts from step to step. It can stand only in a `state` slot.
#[must_use = "a state does nothing until it is read, assigned or bound to a slot"]
pub struct State<'g, S, E = f32>(pub(super) Tensor<'g, S, E>);

/// A [`Tensor`] or a [`State`] whose axes and element type are checked at run time, against the same signatures.
#[derive(Clone, Copy)]
#[must_use = "an operator leaves its operands as they are and gives a new tensor: use that, as in `let h = h.relu();`"]
pub struct AnyTensor<'g> {
    pub(super) graph: &'g GraphBuilder,
    /// `None` after an error.
    pub(super) value: Option<ValueId>,
}

impl<'g> AnyTensor<'g> {
    /// The builder that this belongs to.
    pub fn graph(self) -> &'g GraphBuilder {
        self.graph
    }

    /// Its element type and axes, with variable sizes at their largest. `None` if it follows from a mistake.
    pub fn tensor_type(self) -> Option<TensorType> {
        self.value.map(|value| self.graph.0.borrow().draft.graph.values[value].largest.clone())
    }

    /// Starts a call with this tensor in the operator's first input slot.
    #[track_caller]
    pub(crate) fn apply(self, operator: impl Into<DynOperator>) -> Call<'g> {
        let mut call = self.graph.apply(operator);
        let slots = call.operator.signature().slots();
        call.bind_at(
            slots.iter().position(|slot| slot.role() == Role::Input).expect("the operator has an input"),
            self,
        );
        call
    }

    /// `None` if it follows from a mistake.
    pub(crate) fn value_id(self) -> Option<ValueId> {
        self.value
    }

    /// The names of the weights that get a gradient from this tensor. For a poisoned tensor, the names of all weights.
    pub(crate) fn weights_reached(self) -> Vec<String> {
        let graph = &self.graph.0.borrow().draft.graph;
        let reached = graph.reaching(self.value.as_slice());
        let weights = graph.sources.iter().filter(|source| matches!(source.kind, SourceKind::Weight(_)));
        weights
            .filter(|weight| self.value.is_none() || reached[weight.value])
            .map(|weight| weight.name.clone())
            .collect()
    }

    /// The name and size of the axis at `position`.
    pub(crate) fn dim_at(self, position: usize) -> AnyDim {
        let draft = &self.graph.0.borrow().draft;
        let found = self.value.and_then(|value| Some((value, draft.graph.values[value].largest.axes.get(position)?)));
        let Some((value, axis)) = found else { return AnyDim { name: "".into(), size: Size::Poisoned } };
        let size = match draft.varies(value, position) {
            true => Size::Of { graph: draft.graph.id, value, axis: position },
            false => Size::Fixed(axis.size),
        };
        AnyDim { name: axis.name.clone(), size }
    }

    /// [`dim_at`](Self::dim_at) for an axis that is known to vary, though it may be the same at all sizes that were tried.
    pub(crate) fn variable_dim_at(self, axis: usize) -> AnyDim {
        let size = self.value.map_or(Size::Poisoned, |value| Size::Of { graph: self.graph.id(), value, axis });
        AnyDim { size, ..self.dim_at(axis) }
    }

    /// The name and size of each axis.
    pub(crate) fn dims(self) -> Vec<AnyDim> {
        match self.tensor_type() {
            Some(tensor) => (0..tensor.rank()).map(|position| self.dim_at(position)).collect(),
            None => vec![self.dim_at(0)],
        }
    }

    /// Records `error` unless this tensor is poisoned, and returns a poisoned one.
    #[track_caller]
    pub(crate) fn fail(self, kind: ErrorKind, message: String) -> Self {
        if self.value.is_some() {
            self.graph.report(Error::new(kind, message));
        }
        Self { value: None, ..self }
    }

    #[track_caller]
    fn size_at(self, position: usize) -> usize {
        let dim = self.dim_at(position);
        if let Some(size) = dim.fixed() {
            return size;
        }
        let name = &dim.name;
        _ = self.fail(
            ErrorKind::Size,
            format!("{name} is variable, so its size is no number yet: pass `x.dim({name})` on instead"),
        );
        1
    }

    #[track_caller]
    pub(crate) fn mark_output(self, name: Option<&str>) -> Key {
        let graph = self.graph;
        let origin = graph.origin();
        let index = self.value.and_then(|value| {
            graph.attempt(origin, |draft| {
                let name = name.map_or_else(|| format!("output{}", draft.graph.outputs.len()), str::to_owned);
                draft.add_output(name, value)
            })
        });
        Key { graph: graph.id(), index: index.unwrap_or(usize::MAX) }
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The builder that this belongs to, with which a layer declares its weights.
    pub fn graph(self) -> &'g GraphBuilder {
        self.0.graph
    }

    /// Forgets the axes and the element type.
    pub fn erase(self) -> AnyTensor<'g> {
        self.0
    }

    /// Marks this tensor as a result of the graph, and returns the key by which a session gives it.
    #[track_caller]
    pub fn output(self) -> Output<S, E> {
        Output::new(self.0.mark_output(None))
    }

    /// [`output`](Self::output) with a name, by which a loaded graph finds it. Others are `output0`, `output1`, ...
    #[track_caller]
    pub fn output_named(self, name: impl AsRef<str>) -> Output<S, E> {
        Output::new(self.0.mark_output(Some(name.as_ref())))
    }

    /// `axis` with the size that it has in this tensor, be it fixed or variable.
    pub fn dim<A: Axis, Place>(self, _axis: A) -> Dim<A>
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        Dim::new(self.0.dim_at(position::<S, A, Place>()).size)
    }

    /// The size of `axis` as a number. For a variable axis this is an error at `build()`.
    #[track_caller]
    pub fn size<A: Axis, Place>(self, _axis: A) -> usize
    where
        S: Has<A, Place> + Unambiguous<A>,
    {
        self.0.size_at(position::<S, A, Place>())
    }

    /// Passes this tensor through `block`, inside the [scope](GraphBuilder::scope) `name`.
    #[track_caller]
    pub fn scope<R>(self, name: impl AsRef<str>, block: impl FnOnce(Self) -> R) -> R {
        self.graph().scope(name, || block(self))
    }

    /// Gives `tensor` a static type without checking it. The caller must know that the axes and the element type match.
    pub(crate) fn assume(tensor: AnyTensor<'g>) -> Self {
        Self(tensor, PhantomData)
    }

    /// Starts a call with this tensor in the operator's first input slot.
    #[track_caller]
    pub(crate) fn apply(self, operator: impl Into<DynOperator>) -> Call<'g> {
        self.0.apply(operator)
    }
}

impl<'g, S, E> From<Tensor<'g, S, E>> for AnyTensor<'g> {
    fn from(tensor: Tensor<'g, S, E>) -> Self {
        tensor.0
    }
}

impl<'g, S, E> From<State<'g, S, E>> for AnyTensor<'g> {
    fn from(state: State<'g, S, E>) -> Self {
        state.0.0
    }
}

impl fmt::Debug for AnyTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tensor_type() {
            Some(tensor) => write!(f, "{tensor}"),
            None => f.write_str("(a tensor that follows from a mistake)"),
        }
    }
}

macro_rules! handle {
    ($name:ident) => {
        impl<S, E> Clone for $name<'_, S, E> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<S, E> Copy for $name<'_, S, E> {}

        impl<S, E> fmt::Debug for $name<'_, S, E> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

handle!(Tensor);
handle!(State);
