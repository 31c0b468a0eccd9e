//! From an ONNX graph to one of ours.
//!
//! Each node is translated by its rule in `operators`, into operations on a `Value`: a tensor whose sizes are formulas of the
//! variable axes. Arithmetic on shapes is translated like any other. Where a rule needs numbers, as a reshape does, `known` works
//! them out from what has been recorded, and at the end all that no output needs is dropped. `patterns` puts our fused operators
//! in the place of the pieces into which exporters break them.

mod arithmetic;
mod context;
mod counting;
mod known;
mod node;
mod number;
mod operators;
mod patterns;
mod roles;
mod scope;
mod value;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use rten_onnx::onnx::{DataType, GraphProto, NodeProto, ValueInfoProto};

use self::context::Context;
use self::scope::{Item, Scope, Shared};
use self::value::Value;
use super::model::{Choice, Dimension, name_of, stated_sizes};
use super::tensor::Kind;
use super::{Imported, Model};
use crate::checkpoint::WeightFile;
use crate::error::{bail, ensure, listed};
use crate::{Error, ErrorKind, GraphBuilder, Result};

pub(super) fn is_standard(domain: Option<&str>) -> bool {
    matches!(domain, None | Some("" | "ai.onnx"))
}

pub(super) fn type_of(node: &NodeProto) -> &str {
    node.op_type.as_deref().unwrap_or_default()
}

fn subgraphs(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute.iter().filter_map(|attribute| attribute.g.as_ref())
}

/// The names that the graphs inside a node read.
fn inner_reads(node: &NodeProto) -> impl Iterator<Item = &str> {
    subgraphs(node).flat_map(|graph| graph.node.iter().flat_map(reads).chain(graph.output.iter().map(name_of)))
}

/// The names that a node reads, or that the graphs inside it do.
fn reads(node: &NodeProto) -> Vec<&str> {
    node.input.iter().map(String::as_str).chain(inner_reads(node)).filter(|name| !name.is_empty()).collect()
}

/// The nodes that `outputs` are computed by, in order.
pub(super) fn needed_nodes<'m>(graph: &'m GraphProto, outputs: &[String]) -> Vec<&'m NodeProto> {
    let mut wanted = HashSet::<&str>::from_iter(outputs.iter().map(String::as_str));
    let needed = graph.node.iter().rev().filter(|node| {
        let is_needed = node.output.iter().any(|name| wanted.contains(&**name));
        wanted.extend(if is_needed { reads(node) } else { Vec::new() });
        is_needed
    });
    Vec::from_iter(needed).into_iter().rev().collect()
}

/// The `inputs`, and the values that are computed from their data.
pub(super) fn values_from<'m>(graph: &'m GraphProto, inputs: impl Iterator<Item = &'m str>) -> HashSet<&'m str> {
    let mut values = HashSet::from_iter(inputs);
    for node in graph.node.iter().filter(|node| !["Shape", "Size"].contains(&type_of(node))) {
        if reads(node).iter().any(|name| values.contains(name)) {
            values.extend(node.output.iter().map(String::as_str));
        }
    }
    values
}

/// Adds the type of each operator that has no rule.
fn find_unknown<'m>(nodes: impl IntoIterator<Item = &'m NodeProto>, unknown: &mut BTreeSet<String>) {
    for node in nodes {
        match node.domain.as_deref().filter(|_| !is_standard(node.domain.as_deref())) {
            Some(domain) => _ = unknown.insert(format!("`{domain}.{}`", type_of(node))),
            None => unknown.extend(operators::rule(type_of(node)).is_none().then(|| format!("`{}`", type_of(node)))),
        }
        subgraphs(node).for_each(|graph| find_unknown(&graph.node, unknown));
    }
}

pub(super) fn import(model: &Model) -> Result<Imported> {
    let (nodes, mut unknown) = (needed_nodes(&model.graph, &model.outputs), BTreeSet::new());
    find_unknown(nodes.iter().copied(), &mut unknown);
    if !unknown.is_empty() {
        let fix =
            "export the model without them, unoptimized and with its functions inlined, or cut them off with `outputs`";
        bail!(Unsupported, "it has operators that slotgrad lacks: {}; {fix}", Vec::from_iter(unknown).join(", "));
    }
    let (roles, mut choices) = (roles::of_initializers(model, &nodes)?, choices(model)?);
    loop {
        let g = GraphBuilder::new();
        let (recorded, pinned) = {
            let context = Context::new(&g);
            (record(&context, &Shared::new(model, &roles), &nodes, &choices), context.pinned())
        };
        // Exporters name dimensions that the weights leave no choice about, such as the channels of an image.
        if let Some((axis, size)) = pinned {
            choices
                .values_mut()
                .filter(|own| own.axis == axis)
                .for_each(|own| (own.size, own.is_variable) = (size, false));
            continue;
        }
        recorded.map_err(|error| with_choices(error, &choices))?;
        let graph = g.build()?.pruned()?;
        let tensor = |name: &str| Some((name.to_owned(), model.initializers.get(name)?.as_ref().ok()?.listed.clone()));
        let weights = WeightFile::listing(&model.path, graph.stored().filter_map(|(name, _)| tensor(name)).collect());
        let transposed = HashSet::<String>::from_iter(
            roles.iter().filter(|(_, role)| role.is_transposed()).map(|(name, _)| name.to_string()),
        );
        return Ok(Imported { graph, weights: weights.transpose(|name| transposed.contains(name)) });
    }
}

/// A mistake about sizes may follow from those that were chosen.
fn with_choices(error: Error, choices: &BTreeMap<String, Choice>) -> Error {
    if error.kind() != ErrorKind::Size || choices.is_empty() {
        return error;
    }
    let each = choices
        .iter()
        .map(|(name, own)| format!("`{name}` {} {}", if own.is_variable { "up to" } else { "=" }, own.size));
    let fix = "choose sizes that suit the model, and if its exporter has built one in, give that dimension this `size`";
    Error::new(ErrorKind::Size, format!("{error}\nthat was with {}: {fix}", Vec::from_iter(each).join(", ")))
}

/// What each named dimension becomes.
fn choices(model: &Model) -> Result<BTreeMap<String, Choice>> {
    let (mut choices, mut open) = (model.choices.clone(), Vec::new());
    for name in model.dimensions().into_iter().filter(|name| !model.choices.contains_key(name)) {
        match model.default_limit.or(model.noted.get(&name).copied()) {
            Some(size) => _ = choices.insert(name.clone(), Choice { axis: name, size, is_variable: true }),
            None => open.push(name),
        }
    }
    if let Some(first) = open.first() {
        let fix = format!("give each a limit or a fixed size, as in `limit({first:?}, 32)` or `size({first:?}, 1)`");
        bail!(Size, "memory is planned for the largest sizes, but it leaves {} open: {fix}", listed(&open));
    }
    Ok(choices)
}

fn record<'g>(
    context: &'g Context<'g>,
    shared: &Shared<'_, 'g>,
    nodes: &[&NodeProto],
    choices: &BTreeMap<String, Choice>,
) -> Result<()> {
    let (model, mut scope) = (shared.model, Scope::outermost(context, shared));
    for input in &model.graph.input {
        let name = name_of(input);
        let declared = declare(context, model, input, choices).and_then(|value| context.check().map(|()| value));
        scope.define(name, Item::Tensor(declared.map_err(|error| error.within(format_args!("the input `{name}`")))?));
    }
    nodes.iter().try_for_each(|node| scope.run(node))?;
    for name in &model.outputs {
        let marked = scope.get(name).and_then(|item| {
            let value = item.tensor()?;
            value.tensor().converted(Kind::of_interface(value.kind().code)?.held).mark_output(Some(name));
            context.check()
        });
        marked.map_err(|error| error.within(format_args!("the output `{name}`")))?;
    }
    Ok(())
}

fn declare<'g>(
    context: &'g Context<'g>,
    model: &Model,
    input: &ValueInfoProto,
    choices: &BTreeMap<String, Choice>,
) -> Result<Value<'g>> {
    let (sizes, name) = (stated_sizes(input)?, name_of(input));
    let code = input.r#type.as_ref().and_then(|own| own.tensor_type.as_ref()?.elem_type).unwrap_or(DataType(0));
    if let Some(data) = model.constants.get(name) {
        let kind = Kind::of(code)?;
        ensure!(
            data.kind.computed() == kind.computed(),
            Binding,
            "it holds {code}, but its constant holds {}",
            data.kind.held
        );
        let fits = |(stated, size): (&Dimension, &usize)| !matches!(stated, Dimension::Fixed(own) if own != size);
        let fits = sizes.len() == data.sizes().len() && sizes.iter().zip(data.sizes()).all(fits);
        ensure!(fits, Size, "its constant has the sizes {:?}, which are not those that the file states", data.sizes());
        return Ok(context.constant(data)?.cast(kind));
    }
    let axes = sizes.into_iter().map(|size| match size {
        Dimension::Fixed(size) => Choice { axis: String::new(), size, is_variable: false },
        Dimension::Named(name) => choices[&name].clone(),
    });
    Ok(context.input(name, Kind::of_interface(code)?, &Vec::from_iter(axes)))
}
