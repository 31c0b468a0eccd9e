//! Describes a run's settings as lines of text. A checkpoint stores them, to recognise the run that it belongs to.
//!
//! They leave out what changes no result, or only its rounding: the names and the limits of axes, outputs that the loss does
//! not need, recomputation, the device and the ranks.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::engine::{Engine, Optimizers};
use crate::graph::{GraphData, Node, SourceKind, ValueId};
use crate::{Graph, Result};

/// A line for each node that `loss` is computed with, or that changes a state.
pub(super) fn model(graph: &GraphData, loss: ValueId) -> Result<Vec<String>> {
    let effects = graph.nodes.iter().filter(|node| node.is_effect()).flat_map(Node::operands);
    let is_needed = graph.ancestors(effects.chain([loss]), false);
    let nodes = graph.nodes.iter().filter(|node| node.is_effect() || node.outputs().any(|value| is_needed[value]));
    lines(graph, nodes, &[])
}

/// A line for each distinct layer among the `nodes` of a trace. How often each occurs, and what it reads, may depend on
/// the data.
pub(super) fn layers(nodes: &[Node]) -> Result<Vec<String>> {
    Ok(Vec::from_iter(nodes.iter().map(|node| layer(node, &[])).collect::<Result<BTreeSet<_>>>()?))
}

/// The node's scope, operator and attributes, without the `ignored` ones.
fn layer(node: &Node, ignored: &[&str]) -> Result<String> {
    let mut attributes: Value =
        serde_json::from_str(&Graph::encode_value(&node.operator.0.attributes()?)?).unwrap_or_default();
    attributes.as_object_mut().into_iter().for_each(|all| all.retain(|key, _| !ignored.contains(&key.as_str())));
    Ok(if attributes.is_null() { node.name() } else { format!("{} {attributes}", node.name()) })
}

/// A line for each of the `nodes`: its [`layer`], followed by the values that it reads.
fn lines<'g>(graph: &GraphData, nodes: impl Iterator<Item = &'g Node>, ignored: &[&str]) -> Result<Vec<String>> {
    let mut numbers = foldhash::HashMap::<ValueId, usize>::default();
    let line = |node: &Node| {
        let name = |value: ValueId| match graph.source_of(value).map(|source| (&source.kind, &source.name)) {
            Some((SourceKind::Constant(literal), _)) => {
                match (graph.values[value].largest.element(), literal.bytes()) {
                    (element, bytes) if bytes.len() == element.bytes() => element.read_as_f32(bytes).to_string(),
                    (_, bytes) => format!("constants {:08x}", crc32fast::hash(bytes)),
                }
            }
            Some((_, name)) => name.clone(),
            None => format!("%{}", numbers[&value]),
        };
        let operands = Vec::from_iter(node.reads().map(name)).join(", ");
        node.outputs().for_each(|value| _ = numbers.insert(value, numbers.len()));
        let mark = if node.marks.stops_gradient { " without gradient" } else { "" };
        Ok(format!("{} of {operands}{mark}", layer(node, ignored)?))
    };
    nodes.map(line).collect()
}

/// A line for each setting of the session, and for each node with which an optimizer updates a small matrix.
pub(super) fn settings(engine: &Engine) -> Result<Vec<String>> {
    let mut all = vec![format!("the precision {:?}", engine.device().host().engine.precision())];
    all.extend(engine.settings().batching.averages.then(|| "average_losses".to_owned()));
    for (index, group) in engine.optimizers().groups.iter().enumerate() {
        let own = group.sample_update().map_or(Ok(Vec::new()), |own| lines(&own.0, own.0.nodes.iter(), &["rate"]))?;
        all.extend(own.into_iter().map(|line| format!("the optimizer of group {index}: {line}")));
    }
    Ok(all)
}

/// A line for each weight of `graph` that is not in the default group.
pub(super) fn groups(optimizers: &Optimizers, graph: &Graph) -> Vec<String> {
    let groups = graph.weights().map(|(name, tensor)| (name, optimizers.group_of(name, &tensor.sizes())));
    groups.filter(|(_, group)| *group > 0).map(|(name, group)| format!("{name} in group {group}")).collect()
}
