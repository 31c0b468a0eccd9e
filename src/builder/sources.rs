//! Declaring inputs, weights, states and constants.

use super::dims::{AnyDim, Sealed, resolve};
use super::{AnyTensor, Dims, GraphBuilder, State, Tensor};
use crate::axis::AnyShape;
use crate::error::{bail, ensure, listed};
use crate::graph::keys::Key;
use crate::graph::{Definition, Literal, SizeRef, Source, SourceKind};
use crate::{Element, ElementType, Init, Input};

impl GraphBuilder {
    /// Declares an input of `f32`. Returns the key by which it is fed, and the tensor to compute with.
    #[track_caller]
    pub fn input<D: Dims>(&self, name: impl AsRef<str>, dims: D) -> (Input, Tensor<'_, D::Shape>) {
        self.typed_input(name, dims)
    }

    /// Declares an input of `i64`, as labels and token ids are.
    #[track_caller]
    pub fn index_input<D: Dims>(&self, name: impl AsRef<str>, dims: D) -> (Input<i64>, Tensor<'_, D::Shape, i64>) {
        self.typed_input(name, dims)
    }

    /// Declares an input of `bool`.
    #[track_caller]
    pub fn mask_input<D: Dims>(&self, name: impl AsRef<str>, dims: D) -> (Input<bool>, Tensor<'_, D::Shape, bool>) {
        self.typed_input(name, dims)
    }

    /// Declares an input of any element type, which is inferred from how the key or the tensor is used.
    #[track_caller]
    pub fn typed_input<E: Element, D: Dims>(
        &self,
        name: impl AsRef<str>,
        dims: D,
    ) -> (Input<E>, Tensor<'_, D::Shape, E>) {
        let tensor = self.source(name.as_ref(), SourceKind::Input, E::TYPE, dims.list());
        (Input::new(self.input_key(tensor)), Tensor::assume(tensor))
    }

    /// Declares a weight. To tie weights, use the tensor twice.
    #[track_caller]
    pub fn weight<D: Dims>(&self, name: impl AsRef<str>, dims: D, init: Init) -> Tensor<'_, D::Shape> {
        Tensor::assume(self.source(name.as_ref(), SourceKind::Weight(init), ElementType::F32, dims.list()))
    }

    /// The weight that has been declared with this full name, such as `fc1.weight`, to differentiate by it or to penalise it.
    #[track_caller]
    pub fn weight_named(&self, name: &str) -> Tensor<'_, AnyShape> {
        let value = self.attempt(self.origin(), |draft| {
            let is_weight = |source: &&Source| matches!(source.kind, SourceKind::Weight(_));
            let names = || listed(draft.graph.sources.iter().filter(is_weight).map(|source| &source.name));
            let Some(weight) = draft.source_named(name).filter(is_weight) else {
                bail!(Name, "there is no weight `{name}`: so far there are {}", names())
            };
            Ok(weight.value)
        });
        Tensor::assume(AnyTensor { graph: self, value })
    }

    /// Declares a state of `f32`: a tensor that an operator changes in place, and that lasts from step to step.
    #[track_caller]
    pub fn state<D: Dims>(&self, name: impl AsRef<str>, dims: D, init: Init) -> State<'_, D::Shape> {
        self.typed_state(name, dims, init)
    }

    /// Declares a state of any element type, which is inferred from how it is used.
    #[track_caller]
    pub fn typed_state<E: Element, D: Dims>(
        &self,
        name: impl AsRef<str>,
        dims: D,
        init: Init,
    ) -> State<'_, D::Shape, E> {
        State(Tensor::assume(self.source(name.as_ref(), SourceKind::State(init), E::TYPE, dims.list())))
    }

    /// A tensor with these values, in row-major order. It is part of the graph, and has no gradient.
    #[track_caller]
    pub fn constant<E: Element, D: Dims>(&self, dims: D, values: &[E]) -> Tensor<'_, D::Shape, E> {
        let kind = SourceKind::Constant(Literal::new(E::to_bytes(values)));
        Tensor::assume(self.source("", kind, E::TYPE, dims.list()))
    }

    /// `name`, with a number after it if the present scope has a source of that name already.
    pub(crate) fn unused_name(&self, name: String) -> String {
        let mut names = [name.clone()].into_iter().chain((2..).map(|number| format!("{name}_{number}")));
        names
            .find(|name| self.0.borrow().draft.source_named(&self.scoped(name)).is_none())
            .expect("there are always more")
    }

    /// Declares an input whose element type is known only at run time.
    pub(crate) fn any_input(&self, name: &str, element: ElementType, sizes: &[usize]) -> AnyTensor<'_> {
        self.source(name, SourceKind::Input, element, sizes.list())
    }

    /// Like `any_input`, but ignores the current scope. Each axis is given as its name, its size, and the name of its
    /// variable if it has one. For a variable axis, the size is the limit.
    pub(crate) fn stated_input(
        &self,
        name: &str,
        element: ElementType,
        axes: impl IntoIterator<Item = (String, usize, Option<String>)>,
    ) -> AnyTensor<'_> {
        let origin = self.origin();
        let value = self.attempt(origin.clone(), |draft| {
            let axes = axes.into_iter().map(|(axis, size, variable)| {
                Ok((
                    axis.into(),
                    variable.map_or(Ok(SizeRef::Fixed(size)), |variable| draft.variable(&variable, size))?,
                ))
            });
            let axes = axes.collect::<crate::Result<_>>()?;
            draft.add_source(name.to_owned(), SourceKind::Input, element, axes, origin)
        });
        AnyTensor { graph: self, value }
    }

    /// Declares a state whose element type is known only at run time.
    pub(crate) fn any_state(&self, name: &str, element: ElementType, sizes: &[usize], init: Init) -> AnyTensor<'_> {
        self.source(name, SourceKind::State(init), element, sizes.list())
    }

    #[track_caller]
    pub(super) fn source(
        &self,
        name: &str,
        kind: SourceKind,
        element: ElementType,
        dims: Vec<AnyDim>,
    ) -> AnyTensor<'_> {
        let name = if matches!(kind, SourceKind::Constant(_)) { String::new() } else { self.scoped(name) };
        let (origin, shared, earlier) = (self.origin(), self.0.borrow().context.shared, self.0.borrow().first_value);
        let value = self.attempt(origin.clone(), |draft| {
            let Some(axes) = resolve(draft, dims)? else { return Ok(None) };
            let shareable = |other: &SourceKind| other.word() == kind.word() && !matches!(kind, SourceKind::Input);
            match draft.source_named(&name).filter(|first| (shared || first.value < earlier) && shareable(&first.kind))
            {
                Some(first) => {
                    let (has, wanted) = (draft.graph.type_of(first), draft.largest_type(element, &axes));
                    ensure!(
                        *has == wanted,
                        Size,
                        "`{name}` cannot be shared: it is {has}, but {wanted} is needed here"
                    );
                    Ok(Some(first.value))
                }
                None => draft.add_source(name, kind, element, axes, origin).map(Some),
            }
        });
        AnyTensor { graph: self, value: value.flatten() }
    }

    /// The key of a poisoned input is never used, since its graph is never built.
    fn input_key(&self, tensor: AnyTensor<'_>) -> Key {
        let graph = &self.0.borrow().draft.graph;
        let index = match tensor.value.map(|value| &graph.values[value].definition) {
            Some(Definition::Source(index)) => *index,
            _ => usize::MAX,
        };
        Key { graph: graph.id, index }
    }
}
