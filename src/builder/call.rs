//! Calling an operator. The typed call builders that `#[operator]` generates are shells over [`Call`].

use std::borrow::Cow;
use std::marker::PhantomData;

use smallvec::{SmallVec, smallvec};

use super::dims::{AnyDim, resolve};
use super::{AnyTensor, Dims, GraphBuilder, State, Tensor};
use crate::axis::Shape;
use crate::error::{Origin, ensure, listed};
use crate::graph::{Slots, ValueId};
use crate::task::tensor_type::Axes;
use crate::task::{DynOperator, Role, Signature};
use crate::{Element, ElementType, Error, ErrorKind};

impl GraphBuilder {
    /// Starts a call whose slots are bound by name, and checked at run time against the operator's signature.
    ///
    /// ```
    /// # use slotgrad::{prelude::*, Registry};
    /// axes!(Batch, Class);
    /// let g = GraphBuilder::new();
    /// let (_, x) = g.input("x", [4, 3]);
    /// let weight = g.weight("w", [10, 3], Init::normal(0.0, 0.1));
    /// let linear = Registry::builtin().operator("linear", "null")?;
    /// let y = g.apply(linear).bind("x", x).bind("weight", weight).finish().get("y");
    /// assert_eq!(y.with_axes((Batch, Class)).size(Class), 10);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn apply(&self, operator: impl Into<DynOperator>) -> Call<'_> {
        Call::new(self, operator.into(), self.origin())
    }
}

/// A call of an operator that is checked at run time. See [`GraphBuilder::apply`].
#[must_use = "a call adds nothing to the graph until `finish()`"]
#[derive(Debug)]
pub struct Call<'g> {
    graph: &'g GraphBuilder,
    pub(super) operator: DynOperator,
    slots: Slots,
    origin: Origin,
    poisoned: bool,
}

impl<'g> Call<'g> {
    fn new(graph: &'g GraphBuilder, operator: DynOperator, origin: Origin) -> Self {
        Self {
            graph,
            slots: vec![SmallVec::new(); operator.signature().slots().len()],
            operator,
            origin,
            poisoned: false,
        }
    }

    /// Puts a tensor or a state in `slot`. A variadic slot is bound once for each of its tensors.
    pub fn bind(self, slot: &str, tensor: impl Into<AnyTensor<'g>>) -> Self {
        self.bind_all(slot, [tensor])
    }

    /// Puts each of `tensors` in `slot`: a list for a variadic slot, or an `Option` for an optional one.
    pub fn bind_all(mut self, slot: &str, tensors: impl IntoIterator<Item = impl Into<AnyTensor<'g>>>) -> Self {
        if let Some(position) = self.position(slot) {
            tensors.into_iter().for_each(|tensor| self.bind_at(position, tensor.into()));
        }
        self
    }

    /// Puts sizes in a size slot.
    pub fn bind_sizes(mut self, slot: &str, dims: impl Dims) -> Self {
        if let Some(position) = self.position(slot) {
            self.bind_sizes_at(position, dims.list());
        }
        self
    }

    /// Adds the node to the graph.
    pub fn finish(self) -> CallResults<'g> {
        let Self { graph, operator, slots, origin, poisoned } = self;
        let (signature, marks) = (operator.signature(), graph.0.borrow().context.marks);
        let add = |draft: &mut crate::graph::draft::Draft| match draft.add_node(operator, slots, origin.clone(), marks)
        {
            Ok(node) => Ok(node.id),
            Err(error) => Err(error.within(signature.name())),
        };
        let node = if poisoned { None } else { graph.attempt(origin.clone(), add) };
        CallResults { graph, signature, node, origin }
    }

    /// Finishes, and gives the first output with the axes and element type that the caller names.
    pub(crate) fn typed<S: Shape, E: Element>(self) -> Tensor<'g, S, E> {
        let results = self.finish();
        results.one(results.first_output())
    }

    /// Finishes, and gives the first output.
    pub(crate) fn first(self) -> AnyTensor<'g> {
        let results = self.finish();
        results.tensors(results.first_output())[0]
    }

    fn position(&mut self, slot: &str) -> Option<usize> {
        let signature = self.operator.signature();
        let position = signature.position(slot);
        if position.is_none() {
            let known = listed(signature.slots().iter().filter(|slot| slot.role().is_bound()).map(|slot| slot.name()));
            self.fail(self.graph, ErrorKind::Binding, format!("there is no slot `{slot}`: the slots are {known}"));
        }
        position
    }

    fn fail(&mut self, graph: &GraphBuilder, kind: ErrorKind, message: String) {
        graph
            .record::<()>(self.origin.clone(), Err(Error::new(kind, message).within(self.operator.signature().name())));
        self.poisoned = true;
    }

    pub(super) fn bind_at(&mut self, slot: usize, tensor: AnyTensor<'g>) {
        if !std::ptr::eq(tensor.graph, self.graph) {
            // The error is recorded in both builders, since the user may call `build()` on either.
            for graph in [self.graph, tensor.graph] {
                let name = self.operator.signature().slots()[slot].name();
                let message = format!("`{name}` is a tensor from another graph: use one `GraphBuilder` for both");
                self.fail(graph, ErrorKind::Graph, message);
            }
        }
        self.push(slot, tensor.value);
    }

    fn bind_sizes_at(&mut self, slot: usize, dims: Vec<AnyDim>) {
        let value = self.graph.attempt(self.origin.clone(), |draft| {
            let sizes = resolve(draft, dims).and_then(|axes| axes.map(|axes| draft.add_sizes(&axes)).transpose());
            sizes.map_err(|error| error.within(self.operator.signature().name()))
        });
        self.push(slot, value.flatten());
    }

    fn push(&mut self, slot: usize, value: Option<ValueId>) {
        self.slots[slot].extend(value);
        self.poisoned |= value.is_none();
    }
}

/// The outputs of a [`Call`].
#[derive(Debug)]
pub struct CallResults<'g> {
    graph: &'g GraphBuilder,
    signature: &'static Signature,
    /// `None` after an error.
    node: Option<usize>,
    origin: Origin,
}

/// How many poisoned tensors stand for a variadic output after an error, so that indexing it does not panic before
/// `build()` can report.
const POISONED_OUTPUTS: usize = 64;

impl<'g> CallResults<'g> {
    /// The tensor of the output `slot`: the first, if it is variadic.
    pub fn get(&self, slot: &str) -> AnyTensor<'g> {
        self.get_all(slot)[0]
    }

    /// The tensors of the output `slot`. After a mistake they are placeholders, and their number means nothing.
    #[must_use = "an operator leaves its operands as they are and gives new tensors"]
    pub fn get_all(&self, slot: &str) -> Vec<AnyTensor<'g>> {
        let slots = self.signature.slots();
        if let Some(position) = self.signature.position(slot).filter(|&position| slots[position].role() == Role::Output)
        {
            return self.tensors(position).into_vec();
        }
        let known = listed(slots.iter().filter(|slot| slot.role() == Role::Output).map(|slot| slot.name()));
        let message = format!("{}: there is no output `{slot}`: the outputs are {known}", self.signature.name());
        self.graph.record::<()>(self.origin.clone(), Err(Error::new(ErrorKind::Binding, message)));
        self.poisoned().into_vec()
    }

    #[doc(hidden)]
    pub fn one<S: Shape, E: Element>(&self, slot: usize) -> Tensor<'g, S, E> {
        Tensor::assume(self.named(self.tensors(slot)[0], S::NAMES, E::TYPE))
    }

    #[doc(hidden)]
    pub fn variadic<S: Shape, E: Element>(&self, slot: usize) -> Vec<Tensor<'g, S, E>> {
        self.tensors(slot).into_iter().map(|tensor| Tensor::assume(self.named(tensor, S::NAMES, E::TYPE))).collect()
    }

    /// The `count` tensors of a slot that may have none.
    pub(crate) fn exactly(&self, slot: &str, count: usize) -> Vec<AnyTensor<'g>> {
        self.get_all(slot).into_iter().chain(std::iter::repeat(self.poisoned()[0])).take(count).collect()
    }

    pub(crate) fn first_output(&self) -> usize {
        self.signature.slots().iter().position(|slot| slot.role() == Role::Output).expect("the operator has an output")
    }

    fn tensors(&self, slot: usize) -> SmallVec<[AnyTensor<'g>; 2]> {
        let Some(node) = self.node else { return self.poisoned() };
        let graph = &self.graph.0.borrow().draft.graph;
        graph.nodes[node].slots[slot].iter().map(|&value| AnyTensor { graph: self.graph, value: Some(value) }).collect()
    }

    fn poisoned(&self) -> SmallVec<[AnyTensor<'g>; 2]> {
        smallvec![AnyTensor { graph: self.graph, value: None }; POISONED_OUTPUTS]
    }

    /// Checks a new output against the type that it is about to get, and gives its axes that type's names.
    fn named(
        &self,
        tensor: AnyTensor<'g>,
        names: Option<&'static [&'static str]>,
        element: ElementType,
    ) -> AnyTensor<'g> {
        let name = |draft: &mut crate::graph::draft::Draft, value: ValueId| {
            let (operator, own) = (self.signature.name(), &draft.graph.values[value].largest);
            ensure!(own.element() == element, Binding, "{operator}: the result holds {}, not {element}", own.element());
            if let Some(names) = names {
                let (axes, wanted) = (Axes(own.axes()), || names.join(", "));
                ensure!(
                    own.rank() == names.len(),
                    Size,
                    "{operator}: the result has the axes {axes}, not ({})",
                    wanted()
                );
                draft.name_axes(value, &SmallVec::<[_; 8]>::from_iter(names.iter().map(|&name| Cow::Borrowed(name))));
            }
            Ok(value)
        };
        let value = tensor.value.and_then(|value| self.graph.attempt(self.origin.clone(), |draft| name(draft, value)));
        AnyTensor { value, ..tensor }
    }
}

/// The typestate of a slot that has not been bound.
pub enum Unbound {}

/// The typestate of a slot that was given the axes `S` and elements `E`.
pub struct Bound<S, E>(PhantomData<(S, E)>);

macro_rules! operands {
    ($($single:ident, $list:ident: $handle:ident;)*) => {$(
        #[allow(missing_docs)]
        pub trait $single<'g, S, E> {
            fn bind(self, call: &mut Call<'g>, slot: usize);
        }

        impl<'g, S, E> $single<'g, S, E> for $handle<'g, S, E> {
            fn bind(self, call: &mut Call<'g>, slot: usize) {
                call.bind_at(slot, self.into());
            }
        }

        #[allow(missing_docs)]
        pub trait $list<'g, S, E> {
            fn bind(self, call: &mut Call<'g>, slot: usize);
        }

        operands!(@list $list $handle [const N: usize] [$handle<'g, S, E>; N]);
        operands!(@list $list $handle [const N: usize] &[$handle<'g, S, E>; N]);
        operands!(@list $list $handle [] &[$handle<'g, S, E>]);
        operands!(@list $list $handle [] Vec<$handle<'g, S, E>>);
        operands!(@list $list $handle [] &Vec<$handle<'g, S, E>>);
    )*};
    (@list $list:ident $handle:ident [$($generics:tt)*] $container:ty) => {
        impl<'g, S, E, $($generics)*> $list<'g, S, E> for $container {
            fn bind(self, call: &mut Call<'g>, slot: usize) {
                self.iter().for_each(|&handle| call.bind_at(slot, handle.into()));
            }
        }
    };
}

operands! {
    TensorOperand, TensorList: Tensor;
    StateOperand, StateList: State;
}

#[allow(missing_docs)]
pub trait SizeOperand<'g, S, E> {
    fn bind(self, call: &mut Call<'g>, slot: usize);
}

impl<'g, D: Dims> SizeOperand<'g, D::Shape, f32> for D {
    fn bind(self, call: &mut Call<'g>, slot: usize) {
        call.bind_sizes_at(slot, self.list());
    }
}
