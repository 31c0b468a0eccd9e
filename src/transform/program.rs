//! The nodes that a goal needs, at its sizes, and the means to add more.

use foldhash::{HashMap, HashSet};
use smallvec::smallvec;

use super::nodes::{Backward, Viewed};
use super::{Goal, Optimization};
use crate::Result;
use crate::error::{ensure, listed};
use crate::graph::analysis::between;
use crate::graph::construct::Construct;
use crate::graph::{Definition, Literal, Marks, Node, Slots, SourceKind, ValueId};
use crate::task::erased::Processor;
use crate::task::signature::Argument;
use crate::task::{Bags, DynOperator, ElementType, Extent, TensorType, View};

/// A graph at fixed sizes. Each value of the goal's graph keeps its id, and those that the passes add come after them.
pub(crate) struct Program<'a> {
    pub goal: &'a Goal<'a>,
    pub processors: &'a [&'a dyn Processor],
    /// The type of each value. Axes have no names here: the graph has checked them, and a pass need not preserve them.
    pub types: Vec<TensorType>,
    /// What each added value is, and the graph's value that reports name it after.
    added: Vec<(Added, ValueId)>,
    pub nodes: Vec<Node>,
    /// The nodes from this one on are the backward pass.
    pub backward: usize,
    /// The values that hold the goal's outputs and seeds. They differ from the goal's where a pass has merged values.
    pub outputs: Vec<ValueId>,
    pub seeds: Vec<ValueId>,
    /// Those of the goal's spare outputs that the passes have left. They are the last of the `outputs`.
    pub spare_outputs: Vec<ValueId>,
    /// For each value of the graph, the value that holds its gradient, if that gradient is wanted or inspected.
    pub gradients: Vec<Option<ValueId>>,
    /// The lookups into tables whose gradients the goal wants as rows. Together they take the place of a dense
    /// gradient.
    pub lookups: Vec<Lookup>,
    /// Maps the output of each node that skips rows to the mask that says which rows are needed.
    pub row_masks: HashMap<ValueId, ValueId>,
    /// Nothing is differentiated, and the mode is evaluation.
    pub only_predicts: bool,
    /// The analyses of the final nodes.
    pub settled: Settled,
}

/// One use of a table: its ids, and the gradient of its result.
#[derive(Clone, Copy)]
pub(crate) struct Lookup {
    pub source: usize,
    pub bags: Bags,
    pub ids: ValueId,
    pub gradient: ValueId,
}

/// The kind of a value that a pass has added.
#[derive(Clone)]
pub(crate) enum Added {
    Computed,
    /// A list of sizes for a size slot. It has no data.
    Sizes,
    Constant(Literal),
    /// The gradient that the caller gives for the seed at this position.
    Seed(usize),
}

/// Facts about a program that hold once no pass adds to it.
#[derive(Default)]
pub(crate) struct Settled {
    /// For each value, whether a backward kernel computes its gradient or receives it.
    pub needs_gradient: Vec<bool>,
    pub producers: Vec<Option<usize>>,
    /// For each node, whether it gives the same result in every step, and so needs to run only once.
    pub constant: Vec<bool>,
}

impl<'a> Program<'a> {
    pub(super) fn new(goal: &'a Goal<'a>, processors: &'a [&'a dyn Processor]) -> Result<Self> {
        let graph = goal.graph;
        let computable = graph.computable(goal.available);
        // A node with no output is there for its state alone. It runs whenever it can.
        let is_effect = |node: &Node| node.is_effect() && node.operands().all(|value| computable[value]);
        let mut roots = [goal.outputs, goal.seeds].concat();
        check_inputs(goal, &roots, &computable)?;
        roots.extend(graph.nodes.iter().filter(|node| is_effect(node)).flat_map(Node::operands));
        if !goal.allows(Optimization::Pruning) {
            // Changing state is part of a graph's meaning, so an unused node that would do so stays out.
            let mut harmless = graph.ancestors(roots.iter().copied(), false);
            graph.sources.iter().for_each(|source| harmless[source.value] = computable[source.value]);
            for node in graph.nodes.iter().filter(|node| !node.has_state() && node.construct().is_none()) {
                if node.reads().all(|value| harmless[value]) && node.operands().all(|value| computable[value]) {
                    node.outputs().for_each(|value| harmless[value] = true);
                    roots.extend(node.outputs());
                }
            }
        }
        let chosen = |sizes| {
            let reached = graph.ancestors(roots.iter().copied(), sizes);
            Vec::from_iter(graph.nodes.iter().map(|node| is_effect(node) || node.outputs().any(|value| reached[value])))
        };
        let sized = if graph.variables.is_empty() { Vec::new() } else { chosen(true) };
        let mut types = graph.types_at(goal.variables, &sized)?;
        types.iter_mut().flat_map(|tensor| &mut tensor.axes).for_each(|axis| *axis = axis.size().into());
        let mut nodes = Vec::with_capacity(graph.nodes.len());
        nodes.extend(graph.nodes.iter().zip(chosen(false)).filter(|(_, kept)| *kept).map(|(node, _)| node.clone()));
        let (outputs, seeds) = (goal.outputs.to_vec(), goal.seeds.to_vec());
        let (added, backward, spare_outputs, gradients, lookups, row_masks, only_predicts, settled) =
            Default::default();
        Ok(Self {
            goal,
            processors,
            types,
            added,
            nodes,
            backward,
            outputs,
            seeds,
            spare_outputs,
            gradients,
            lookups,
            row_masks,
            only_predicts,
            settled,
        })
    }

    /// Runs after the last pass: adds the surviving spare outputs to `outputs`, and fills in `settled`.
    pub(super) fn settle(&mut self) {
        let (mut needs_gradient, producers) = (vec![false; self.types.len()], self.producers());
        for backward in self.nodes.iter().filter_map(Backward::of) {
            backward.inputs.iter().chain(backward.outputs).for_each(|&value| needs_gradient[value] = true);
        }
        let is_left = |&&value: &&ValueId| producers[value].is_some_and(|producer| producer < self.backward);
        self.spare_outputs = self.goal.spare_outputs.iter().filter(is_left).copied().collect();
        self.outputs.extend(&self.spare_outputs);
        self.settled = Settled { constant: self.constant_nodes(&needs_gradient), needs_gradient, producers };
    }

    /// The values that must be computed.
    pub fn roots(&self) -> impl Iterator<Item = ValueId> {
        let lookups = self.lookups.iter().flat_map(|lookup| [&lookup.ids, &lookup.gradient]);
        let gradients = self.gradients.iter().flatten().chain(lookups);
        self.outputs.iter().chain(&self.seeds).chain(gradients).chain(self.row_masks.values()).copied()
    }

    /// For each value, how many times it occurs as an operand or as a root.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.types.len()];
        self.nodes.iter().flat_map(Node::operands).chain(self.roots()).for_each(|value| uses[value] += 1);
        uses
    }

    /// The sources whose gradients backward computes. Without pruning, that is all of them.
    pub(super) fn differentiated(&self) -> Vec<ValueId> {
        let goal = self.goal;
        let is_wanted = |source: usize| goal.wants_gradient(source) || !goal.allows(Optimization::Pruning);
        let sources = goal.graph.sources.iter().enumerate().filter(|(index, _)| is_wanted(*index));
        sources.map(|(_, source)| source.value).collect()
    }

    /// The values on a differentiable path through `nodes`, from one of `starts` to one of `ends`.
    pub(super) fn between(&self, nodes: &[Node], starts: &[ValueId], ends: &[ValueId]) -> HashSet<ValueId> {
        between(nodes, starts, ends, |value| self.is_float(value))
    }

    /// The nodes that ask for a gradient inside the graph.
    pub(super) fn gradient_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.construct() == Some(&Construct::Gradient))
    }

    /// For each value, the position of the node that computes it.
    pub(super) fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.types.len()];
        for (position, node) in self.nodes.iter().enumerate() {
            node.outputs().for_each(|value| producers[value] = Some(position));
        }
        producers
    }

    /// For each node, whether it gives the same result in every step, and has no gradient to pass on.
    pub(super) fn constant_nodes(&self, needs_gradient: &[bool]) -> Vec<bool> {
        if !self.goal.allows(Optimization::ConstantFolding) {
            return vec![false; self.nodes.len()];
        }
        let is_literal = |value| match self.added(value) {
            Some(added) => matches!(added, Added::Constant(_)),
            None => self.goal.graph.source_of(value).is_some_and(|own| matches!(own.kind, SourceKind::Constant(_))),
        };
        let mut constant = Vec::from_iter((0..self.types.len()).map(is_literal));
        let folds = |node: &Node| {
            let folds = is_pure(node) && node.reads().all(|value| constant[value] && !needs_gradient[value]);
            node.outputs().for_each(|value| constant[value] = folds);
            folds
        };
        self.nodes.iter().map(folds).collect()
    }

    pub fn added(&self, value: ValueId) -> Option<&Added> {
        Some(&self.added[value.checked_sub(self.goal.graph.values.len())?].0)
    }

    /// The value of the original graph whose name is used for `value` in reports.
    pub fn namesake(&self, value: ValueId) -> ValueId {
        value.checked_sub(self.goal.graph.values.len()).map_or(value, |index| self.added[index].1)
    }

    /// The position among the graph's sources of a value that is one.
    pub fn source_of(&self, value: ValueId) -> Option<usize> {
        if let Definition::Source(source) = self.goal.graph.values.get(value)?.definition { Some(source) } else { None }
    }

    pub fn is_sizes(&self, value: ValueId) -> bool {
        let in_graph = || matches!(self.goal.graph.values[value].definition, Definition::Sizes(_));
        self.added(value).map_or_else(in_graph, |added| matches!(added, Added::Sizes))
    }

    pub fn is_computed(&self, value: ValueId) -> bool {
        let in_graph = || self.goal.graph.producer(value).is_some();
        self.added(value).map_or_else(in_graph, |added| matches!(added, Added::Computed))
    }

    pub fn is_float(&self, value: ValueId) -> bool {
        self.types[value].element().is_float()
    }

    /// Adds a value, which appears in reports under the name of `namesake`.
    pub(super) fn add_value(&mut self, added: Added, tensor: TensorType, namesake: ValueId) -> ValueId {
        self.added.push((added, self.namesake(namesake)));
        self.types.push(tensor);
        self.types.len() - 1
    }

    /// Adds a value with the type and the name of `like`, for a node to compute.
    pub(super) fn add_like(&mut self, like: ValueId) -> ValueId {
        self.add_value(Added::Computed, self.types[like].clone(), like)
    }

    /// Adds a node with the line and the device of `beside`.
    pub(super) fn add_node(&mut self, beside: &Node, operator: DynOperator, slots: Slots) {
        let (id, origin) = (beside.id, beside.origin.clone());
        self.nodes.push(Node { operator, slots, id, origin, label: 0, marks: Marks::default() });
    }

    /// Adds the node that makes `y`, whose type is known, a view of `x`. It has the marks of `beside`.
    pub(super) fn add_view(&mut self, beside: &Node, view: View, x: ValueId, y: ValueId) {
        let (operator, slots) = (Viewed { view, to: self.types[y].clone() }.into(), vec![smallvec![x], smallvec![y]]);
        let marks = Marks { is_collective: false, ..beside.marks };
        self.nodes.push(Node { operator, slots, id: beside.id, origin: beside.origin.clone(), label: 0, marks });
    }

    /// The elements of `x` in the same order, with the type `to`.
    pub(super) fn converted(&mut self, beside: &Node, x: ValueId, to: TensorType) -> ValueId {
        if self.types[x] == to {
            return x;
        }
        let y = self.add_value(Added::Computed, to, x);
        self.add_view(beside, View::Reshape, x, y);
        y
    }

    /// A tensor of the type `tensor` that repeats one number, which is 0 unless it is an `f32`.
    pub(super) fn filled(&mut self, beside: &Node, tensor: TensorType, number: f32, namesake: ValueId) -> ValueId {
        let mut bytes = [0; size_of::<u64>()];
        bytes[..size_of::<f32>()].copy_from_slice(&number.to_ne_bytes());
        let (literal, scalar) = (Literal::new(&bytes[..tensor.element().bytes()]), unnamed(tensor.element(), []));
        let one = self.add_value(Added::Constant(literal), scalar, namesake);
        let all = self.add_value(Added::Computed, tensor, namesake);
        self.add_view(beside, View::Broadcast(Vec::new()), one, all);
        all
    }
}

/// A type whose axes have no names.
pub(super) fn unnamed(element: ElementType, sizes: impl IntoIterator<Item = usize>) -> TensorType {
    TensorType { element, axes: sizes.into_iter().map(Extent::from).collect() }
}

/// Whether a node is an operator whose outputs depend on nothing but its inputs and the plan's mode.
pub(super) fn is_pure(node: &Node) -> bool {
    let takes = |argument| node.signature().takes(argument);
    !node.has_state()
        && !node.marks.is_collective
        && !takes(Argument::Random)
        && !takes(Argument::StepCount)
        && node.construct().is_none()
        && !node.is_gradient()
}

fn check_inputs(goal: &Goal<'_>, roots: &[ValueId], computable: &[bool]) -> Result<()> {
    if roots.iter().all(|&root| computable[root]) {
        return Ok(());
    }
    let graph = goal.graph;
    let needed = |sizes| {
        let reached = graph.ancestors(roots.iter().copied(), sizes);
        let missing =
            graph.sources.iter().zip(goal.available).filter(|(source, there)| reached[source.value] && !**there);
        Vec::from_iter(missing.map(|(source, _)| &source.name))
    };
    let missing = Some(needed(false)).filter(|missing| !missing.is_empty()).unwrap_or_else(|| needed(true));
    ensure!(missing.is_empty(), Feed, "the feed lacks the input {}: add it with `with`", listed(&missing));
    Ok(())
}
