//! A finished graph as a part of another that is being built.

use super::copying::Counterparts;
use super::dims::AnyDim;
use super::{AnyTensor, GraphBuilder};
use crate::error::{Origin, bail, ensure, listed};
use crate::graph::{Marks, SizeRef, Source, SourceKind};
use crate::{Graph, Result};

impl Graph {
    /// Starts to use this graph as a part of the model that `g` builds: a model that was loaded or imported, say.
    ///
    /// Its weights and states are declared there under their own names, within the present scope, and can learn like any
    /// others. Its variable axes take the sizes of the tensors that are bound, whatever their limits were.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Pixel, Feature, Class);
    /// let g = GraphBuilder::new();
    /// g.input("x", (Batch.up_to(4), Pixel.of(6))).1.linear("body", Feature.of(3)).output_named("features");
    /// let body = g.build()?;
    ///
    /// let g = GraphBuilder::new();
    /// let (_, x) = g.input("pictures", (Batch.up_to(64), Pixel.of(6)));
    /// let features = body.call(&g).bind("x", x).finish().get("features").with_axes((Batch, Feature));
    /// features.linear("head", Class.of(2)).output();
    /// assert_eq!(g.build()?.weights().count(), 4);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn call<'g>(&self, g: &'g GraphBuilder) -> GraphCall<'g> {
        GraphCall { graph: self.clone(), builder: g, origin: g.origin(), inputs: Vec::new() }
    }
}

/// A use of a whole graph, whose inputs are bound by name. See [`Graph::call`].
#[must_use = "a call adds nothing to the graph until `finish()`"]
#[derive(Debug)]
pub struct GraphCall<'g> {
    graph: Graph,
    builder: &'g GraphBuilder,
    origin: Origin,
    inputs: Vec<(String, AnyTensor<'g>)>,
}

/// The outputs of a [`GraphCall`].
#[derive(Debug)]
pub struct GraphResults<'g> {
    builder: &'g GraphBuilder,
    origin: Origin,
    /// `None` after a mistake.
    outputs: Option<Vec<(String, AnyTensor<'g>)>>,
}

impl<'g> GraphCall<'g> {
    /// Puts a tensor in the place of an input. It needs that input's element type and fixed sizes, under any names.
    pub fn bind(mut self, input: &str, tensor: impl Into<AnyTensor<'g>>) -> Self {
        self.inputs.push((input.to_owned(), tensor.into()));
        self
    }

    /// Adds the graph's nodes. An input that its outputs need and that is not bound is an error at `build()`.
    pub fn finish(self) -> GraphResults<'g> {
        let has_operands = self.inputs.iter().all(|(_, tensor)| tensor.value.is_some());
        let outputs = has_operands.then(|| self.builder.record(self.origin.clone(), self.copy())).flatten().flatten();
        GraphResults { builder: self.builder, origin: self.origin, outputs }
    }

    /// The outputs, or `None` if a mistake has been recorded.
    fn copy(&self) -> Result<Option<Vec<(String, AnyTensor<'g>)>>> {
        let (graph, g, mut copies) = (&*self.graph.0, self.builder, Counterparts::new(&self.graph.0));
        let _caller = g.change(|building| building.context.caller = self.origin.location);
        let is_input = |source: &&Source| matches!(source.kind, SourceKind::Input);
        for (name, tensor) in &self.inputs {
            let Some(input) = graph.sources.iter().filter(is_input).find(|source| source.name == *name) else {
                bail!(Name, "the graph has no input `{name}`: its inputs are {}", graph.input_names())
            };
            ensure!(copies.values[input.value].is_none(), Binding, "the input `{name}` is bound twice: keep one");
            self.put_in(&mut copies, input, *tensor)?;
        }
        // A node without outputs is there for its state alone.
        let effects = graph.nodes.iter().filter(|node| node.is_effect()).flat_map(|node| node.operands());
        let needed = graph.ancestors(graph.outputs.iter().map(|(_, value)| *value).chain(effects), true);
        let unbound =
            graph.sources.iter().filter(is_input).filter(|own| needed[own.value] && copies.values[own.value].is_none());
        let unbound = Vec::from_iter(unbound.map(|input| &input.name));
        ensure!(unbound.is_empty(), Binding, "the graph needs its input {}: add it with `bind`", listed(unbound));
        for source in graph.sources.iter().filter(|own| needed[own.value] && !is_input(own)) {
            let tensor = graph.type_of(source);
            let dims = tensor.axes().iter().map(|axis| AnyDim { name: axis.name.clone(), ..axis.size().into() });
            let Some(copy) = g.source(&source.name, source.kind.clone(), tensor.element(), dims.collect()).value else {
                return Ok(None);
            };
            copies.values[source.value] = Some(copy);
        }
        let (first_block, outer) = (g.0.borrow().blocks, g.0.borrow().context.marks);
        for node in graph.nodes.iter().filter(|node| node.outputs().any(|value| needed[value]) || node.is_effect()) {
            let (scope, allowed) = (g.scoped(&node.origin.scope).into(), node.origin.allowed | self.origin.allowed);
            let marks = Marks {
                block: outer.block.or(node.marks.block.map(|block| first_block + block)),
                stops_gradient: outer.stops_gradient || node.marks.stops_gradient,
                ..node.marks
            };
            let building = &mut *g.0.borrow_mut();
            building.blocks = building.blocks.max(marks.block.map_or(0, |block| block + 1));
            copies.copy_node(&mut building.draft, node, Origin { scope, allowed, ..self.origin.clone() }, marks)?;
        }
        let output =
            |(name, value): &(String, _)| (name.clone(), AnyTensor { graph: g, value: Some(copies.of(*value)) });
        Ok(Some(graph.outputs.iter().map(output).collect()))
    }

    fn put_in(&self, copies: &mut Counterparts<'_>, input: &Source, tensor: AnyTensor<'g>) -> Result<()> {
        let (name, wanted) = (&input.name, self.graph.0.type_of(input));
        ensure!(std::ptr::eq(tensor.graph, self.builder), Graph, "`{name}` is given a tensor from another graph");
        let (value, given) = tensor.value.zip(tensor.tensor_type()).expect("no operand follows from a mistake");
        let fits = |(axis, size): (usize, &SizeRef)| !matches!(*size, SizeRef::Fixed(size) if tensor.dim_at(axis).fixed() != Some(size));
        ensure!(
            given.element() == wanted.element()
                && given.rank() == wanted.rank()
                && input.sizes.iter().enumerate().all(fits),
            Size,
            "the input `{name}` is {wanted}, but was given {given}: only its variable axes may have other sizes, or vary"
        );
        for (axis, size) in input.sizes.iter().enumerate() {
            if let SizeRef::Variable(variable) = *size {
                copies.variables[variable].get_or_insert(SizeRef::Of(value, axis));
            }
        }
        // The graph's nodes know its axes by its own names.
        let renamed = self.builder.attempt(self.origin.clone(), |draft| {
            let slots = vec![smallvec::smallvec![value], smallvec::smallvec![]];
            let node = draft.add_node(super::rename::Rename.into(), slots, self.origin.clone(), Marks::default())?;
            let renamed = node.outputs().next().expect("it has an output");
            draft.name_axes(renamed, &copies.names(input.value));
            Ok(renamed)
        });
        copies.values[input.value] = renamed;
        Ok(())
    }
}

impl<'g> GraphResults<'g> {
    /// The output with this name. [`with_axes`](AnyTensor::with_axes) makes a typed tensor of it.
    pub fn get(&self, output: &str) -> AnyTensor<'g> {
        let found = self.outputs.as_ref().and_then(|all| {
            let found = all.iter().find(|(name, _)| name == output).map(|(_, tensor)| *tensor);
            let names = listed(all.iter().map(|(name, _)| name));
            let missing = || {
                crate::Error::new(
                    crate::ErrorKind::Name,
                    format!("the graph has no output `{output}`: its outputs are {names}"),
                )
            };
            self.builder.record(self.origin.clone(), found.ok_or_else(missing))
        });
        found.unwrap_or(AnyTensor { graph: self.builder, value: None })
    }
}
