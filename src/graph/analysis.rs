//! What follows from a graph's structure: what depends on what, and the sizes of its values for a feed.

use foldhash::HashSet;

use super::{Definition, GraphData, Node, SizeRef, Source, SourceKind, ValueId};
use crate::error::ensure;
use crate::task::signature::Flag;
use crate::task::{Role, TensorType};
use crate::{Error, ErrorKind, Result};

/// Adds each value from which a gradient can flow, through `nodes`, to one of those that are `marked`.
pub(crate) fn mark_dependents(nodes: &[Node], marked: &mut HashSet<ValueId>, is_float: impl Fn(ValueId) -> bool) {
    for node in nodes {
        if node.differentiable(Role::is_read).any(|value| marked.contains(&value)) {
            marked.extend(node.differentiable(|role| role == Role::Output).filter(|&value| is_float(value)));
        }
    }
}

/// Adds each value to which a gradient can flow, through `nodes`, from one of those that are `marked`.
fn mark_reached(nodes: &[Node], marked: &mut HashSet<ValueId>, is_float: impl Fn(ValueId) -> bool) {
    for node in nodes.iter().rev() {
        if node.differentiable(|role| role == Role::Output).any(|value| marked.contains(&value)) {
            marked.extend(node.differentiable(Role::is_read).filter(|&value| is_float(value)));
        }
    }
}

/// The values on a differentiable path through `nodes`, from one of `starts` to one of `ends`.
pub(crate) fn between(
    nodes: &[Node],
    starts: &[ValueId],
    ends: &[ValueId],
    is_float: impl Fn(ValueId) -> bool,
) -> HashSet<ValueId> {
    let mut reaches = ends.iter().copied().filter(|&value| is_float(value)).collect();
    mark_reached(nodes, &mut reaches, is_float);
    let mut depends = starts.iter().copied().filter(|value| reaches.contains(value)).collect();
    mark_dependents(nodes, &mut depends, |value| reaches.contains(&value));
    depends
}

/// For each of `count` values, whether it is `marked`.
pub(crate) fn flags(count: usize, marked: HashSet<ValueId>) -> Vec<bool> {
    let mut flags = vec![false; count];
    marked.into_iter().for_each(|value| flags[value] = true);
    flags
}

impl GraphData {
    /// Fails if `value`, which `name` takes as logits, holds probabilities or is a view of such.
    pub fn check_logits(&self, name: &str, mut value: ValueId) -> Result<()> {
        while let Some(node) = self.producer(value) {
            ensure!(
                node.bindings().all(|(slot, output)| output != value || !slot.has(&Flag::Probabilities)),
                Binding,
                "`{name}` takes logits, but was given the probabilities of `{}`: pass its input",
                node.signature().name()
            );
            let Some(viewed) = node.reads().next().filter(|_| node.operator.0.is_view()) else { break };
            value = viewed;
        }
        Ok(())
    }

    /// For each value, whether it is one of `roots` or is needed to compute them. If `sizes` is true, a value also
    /// counts when only the size of one of its axes is needed.
    pub fn ancestors(&self, roots: impl IntoIterator<Item = ValueId>, sizes: bool) -> Vec<bool> {
        let (mut reached, mut pending) = (vec![false; self.values.len()], Vec::from_iter(roots));
        let mut visited = vec![false; self.nodes.len()];
        while let Some(value) = pending.pop() {
            reached[value] = true;
            match &self.values[value].definition {
                &Definition::Node(node) if !std::mem::replace(&mut visited[node], true) => {
                    pending.extend(self.nodes[node].operands());
                }
                Definition::Sizes(list) if sizes => pending.extend(list.iter().filter_map(|size| match size {
                    SizeRef::Of(other, _) => Some(other),
                    _ => None,
                })),
                _ => {}
            }
        }
        reached
    }

    /// The sources that are weights from which `roots` are computed.
    pub fn weights_behind(&self, roots: &[ValueId]) -> Vec<usize> {
        let reached = self.ancestors(roots.iter().copied(), false);
        let is_read = |source: &Source| reached[source.value] && matches!(source.kind, SourceKind::Weight(_));
        (0..self.sources.len()).filter(|&source| is_read(&self.sources[source])).collect()
    }

    /// For each value, whether it can be computed from the sources that are `available`.
    pub fn computable(&self, available: &[bool]) -> Vec<bool> {
        // A variable has a size if any available input has that axis.
        let mut known = vec![false; self.variables.len()];
        for (source, _) in self.sources.iter().zip(available).filter(|(_, there)| **there) {
            source.variables().for_each(|variable| known[variable] = true);
        }
        let (mut computable, mut sized) = (vec![false; self.values.len()], vec![false; self.values.len()]);
        for (source, &there) in self.sources.iter().zip(available) {
            (computable[source.value], sized[source.value]) = (there, source.variables().all(|index| known[index]));
        }
        for node in &self.nodes {
            for value in node.operands() {
                if let Definition::Sizes(sizes) = &self.values[value].definition {
                    let is_known = sizes.iter().all(|size| !matches!(*size, SizeRef::Of(other, _) if !sized[other]));
                    (computable[value], sized[value]) = (is_known, is_known);
                }
            }
            let [has_data, has_sizes] =
                [&computable, &sized].map(|flags| node.operands().all(|operand| flags[operand]));
            node.outputs().for_each(|value| (computable[value], sized[value]) = (has_data, has_sizes));
        }
        computable
    }

    /// For each value, whether a gradient can flow from it to one of the `wanted` sources.
    pub fn depending(&self, wanted: impl Fn(usize) -> bool) -> Vec<bool> {
        let sources =
            self.sources.iter().enumerate().filter(|(index, source)| wanted(*index) && self.is_float(source.value));
        let mut depends = sources.map(|(_, source)| source.value).collect();
        mark_dependents(&self.nodes, &mut depends, |value| self.is_float(value));
        flags(self.values.len(), depends)
    }

    fn is_float(&self, value: ValueId) -> bool {
        self.values[value].largest.element().is_float()
    }

    /// For each value, whether a gradient can flow to it from one of `seeds`.
    pub fn reaching(&self, seeds: &[ValueId]) -> Vec<bool> {
        let mut reaches = seeds.iter().copied().collect();
        mark_reached(&self.nodes, &mut reaches, |value| self.is_float(value));
        flags(self.values.len(), reaches)
    }

    /// The values on a differentiable path from one of `starts` to one of `ends`. It looks only at the nodes between them.
    pub fn between(&self, starts: &[ValueId], ends: &[ValueId]) -> HashSet<ValueId> {
        let after = |&value: &ValueId| self.producer(value).map_or(0, |node| node.id + 1);
        let nodes =
            self.nodes.get(starts.iter().map(after).min().unwrap_or(0)..ends.iter().map(after).max().unwrap_or(0));
        between(nodes.unwrap_or_default(), starts, ends, |value| self.is_float(value))
    }

    /// The type of every value when the variables have these sizes. The outputs of nodes that are not `wanted` keep
    /// their largest.
    pub fn types_at(&self, variables: &[usize], wanted: &[bool]) -> Result<Vec<TensorType>> {
        let mut types: Vec<_> = self.values.iter().map(|value| value.largest.clone()).collect();
        if variables.iter().eq(self.variables.iter().map(|variable| &variable.max)) {
            return Ok(types);
        }
        let resolve = |types: &mut [TensorType], value: ValueId, sizes: &[SizeRef]| {
            for (axis, size) in sizes.iter().enumerate() {
                types[value].axes[axis].size = match *size {
                    SizeRef::Fixed(size) => size,
                    SizeRef::Variable(variable) => variables[variable],
                    SizeRef::Of(other, its_axis) => types[other].axes[its_axis].size,
                };
            }
        };
        self.sources.iter().for_each(|source| resolve(&mut types, source.value, &source.sizes));
        for (node, _) in self.nodes.iter().zip(wanted).filter(|(_, wanted)| **wanted) {
            for value in node.operands() {
                if let Definition::Sizes(sizes) = &self.values[value].definition {
                    resolve(&mut types, value, sizes);
                }
            }
            let inferred = node.infer(|value| &types[value]).map_err(|error| node.blame(error))?;
            if !node.has_outputs_like(&inferred, |value| &types[value]) {
                let message = "the number, rank or element type of its outputs depends on a variable size";
                return Err(node.blame(Error::new(ErrorKind::Size, message)));
            }
            for (value, (_, inferred)) in node.outputs().zip(inferred) {
                types[value].axes.iter_mut().zip(inferred.axes).for_each(|(axis, new)| axis.size = new.size);
            }
        }
        Ok(types)
    }
}
