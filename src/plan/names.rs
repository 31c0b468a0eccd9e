//! What reports call a plan's layers and tensors.

use super::{Owner, PlacedBuffer, Plan, Purpose};
use crate::Result;
use crate::error::{bail, listed};
use crate::graph::names::is_in_scope;
use crate::graph::{GraphData, Node, ValueId};
use crate::task::Role;

impl Node {
    /// The node's scope and operator, such as `h0.up/linear`.
    pub fn name(&self) -> String {
        let separator = if self.origin.scope.is_empty() { "" } else { "/" };
        format!("{}{separator}{}", self.origin.scope, self.signature().name())
    }
}

/// The name of each node, with `#2`, `#3` and so on after one that has occurred before.
pub(crate) fn distinct(nodes: &[Node]) -> Vec<String> {
    let mut counts = foldhash::HashMap::<String, usize>::default();
    let name = |node: &Node| {
        let count = counts.entry(node.name()).or_default();
        *count += 1;
        if *count == 1 { node.name() } else { format!("{}#{count}", node.name()) }
    };
    nodes.iter().map(name).collect()
}

/// The value that a user means by `name`: a source, an output, a layer's result or one of its slots, or the last in a scope.
/// `layers` has the [`distinct`] names of the nodes.
pub(crate) fn find_value(graph: &GraphData, layers: &[String], name: &str) -> Result<ValueId> {
    let sources = graph.sources.iter().map(|source| (&source.name, source.value));
    let mut named = sources.chain(graph.outputs.iter().map(|(name, value)| (name, *value)));
    let of_layer = || {
        graph.nodes.iter().zip(layers).find_map(|(node, layer)| {
            let slot = name.strip_prefix(layer)?;
            let mut outputs = node.bindings().filter(|(slot, _)| slot.role() == Role::Output);
            outputs.find(|(own, _)| slot.is_empty() || slot.strip_prefix('.') == Some(own.name()))
        })
    };
    let of_scope = || {
        let mut nodes = graph.nodes.iter().rev().filter(|node| is_in_scope(&node.origin.scope, name));
        nodes.find_map(|node| node.outputs().next())
    };
    let found = named.find(|(own, _)| *own == name).map(|(_, value)| value);
    match found.or_else(|| Some(of_layer()?.1)).or_else(of_scope).filter(|_| !name.is_empty()) {
        Some(value) => Ok(value),
        None => {
            bail!(Name, "no input, weight, output, layer or scope is named `{name}`: the layers are {}", listed(layers))
        }
    }
}

/// For each source, the position of the first of `nodes` that computes with it or with a view of it.
pub(crate) fn first_users(graph: &GraphData, nodes: &[Node]) -> Vec<Option<usize>> {
    // A plan's nodes have more values than the graph.
    let count = nodes.iter().flat_map(Node::bindings).map(|(_, value)| value + 1).fold(graph.values.len(), usize::max);
    let (mut users, mut viewed) = (vec![None; graph.sources.len()], vec![None; count]);
    graph.sources.iter().enumerate().for_each(|(index, source)| viewed[source.value] = Some(index));
    for (position, node) in nodes.iter().enumerate() {
        match node.reads().next().filter(|_| node.operator.0.is_view()) {
            Some(input) => node.outputs().for_each(|output| viewed[output] = viewed[input]),
            None => node
                .reads()
                .filter_map(|value| viewed[value])
                .for_each(|source| _ = users[source].get_or_insert(position)),
        }
    }
    users
}

impl Plan {
    /// The name of a buffer in reports, such as `h0.up/linear.y` or `h0.up/linear.y.grad`.
    pub fn name_of(&self, graph: &GraphData, buffer: &PlacedBuffer) -> String {
        let name = match buffer.owner {
            Owner::Slot { node, slot } => {
                format!("{}.{}", self.nodes[node].name(), self.nodes[node].signature().slots()[slot].name())
            }
            Owner::Value(value) => value_name(graph, value),
        };
        match buffer.purpose {
            Purpose::Gradient => name + ".grad",
            Purpose::RowMask => name + ".needed_rows",
            _ => name,
        }
    }
}

fn value_name(graph: &GraphData, value: ValueId) -> String {
    match (graph.producer(value), graph.source_of(value)) {
        (Some(node), _) => {
            let slot = node.bindings().find(|(_, own)| *own == value).map_or("", |(slot, _)| slot.name());
            format!("{}.{slot}", node.name())
        }
        (_, Some(source)) if !source.name.is_empty() => source.name.clone(),
        _ => "constant".to_owned(),
    }
}
