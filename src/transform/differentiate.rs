//! The one gradient mechanism. It serves training, gradient sessions, traced steps and `gradient` inside a model.
//!
//! The nodes are visited last to first. Each gets one [`Backward`] node, which gives a term of the gradient of each operand,
//! and a value's gradient is the [`GradientSum`] of its terms. That is all that fan-out and tied weights take. Which
//! terms are added in place is left to the planner.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use smallvec::{SmallVec, smallvec};

use super::nodes::{Backward, GradientSum, Gradients};
use super::program::{Added, Lookup, Program};
use super::scan::Loop;
use crate::Result;
use crate::graph::analysis::mark_dependents;
use crate::graph::construct::{Construct, floats_like};
use crate::graph::{Marks, Node, ValueId};
use crate::task::{Linearity, Role, View};

/// A list of values that is usually short.
pub(super) type Values = SmallVec<[ValueId; 2]>;

/// The state of one reverse-mode pass, which goes from the seeded values back to those whose gradients are wanted.
pub(super) struct Reverse<'p, 'a> {
    pub program: &'p mut Program<'a>,
    /// Each value on a differentiable path between the two ends of the pass, with the terms of its gradient so far.
    terms: HashMap<ValueId, Values>,
    /// The gradients and terms that this pass has created. If one of these is a value's only term, it can serve as that
    /// value's gradient without a sum node.
    own: HashSet<ValueId>,
    /// The position of the node that computes each value, and how many nodes have been indexed so far. It is filled on
    /// demand, since only a second derivative needs it.
    producers: (HashMap<ValueId, usize>, usize),
    /// Maps each value in the recipe of a custom gradient to the copy that this pass has made of it. See `graft.rs`.
    pub copies: HashMap<ValueId, ValueId>,
}

impl Program<'_> {
    /// Adds the nodes that compute the gradient, with respect to each of `xs`, of the sum of `value * seed` over the
    /// pairs in `seeds`. Only the nodes from position `first` on are differentiated.
    pub(super) fn differentiate(
        &mut self,
        beside: &Node,
        first: usize,
        seeds: &[(ValueId, ValueId)],
        xs: &[ValueId],
    ) -> Result<Values> {
        let mut reverse = Reverse::run(self, first, seeds, xs)?;
        Ok(xs.iter().map(|&x| reverse.gradient(beside, x).unwrap_or_else(|| reverse.sum(beside, x))).collect())
    }

    /// Replaces each `gradient` among the nodes from `first` on with the nodes that compute it.
    pub(super) fn spell_out_gradients(&mut self, first: usize) -> Result<()> {
        let is_gradient = |node: &&Node| node.construct() == Some(&Construct::Gradient);
        // All that ask for gradients of the same tensors with the same seeds share one pass.
        let mut groups = HashMap::<_, Vec<ValueId>>::default();
        for node in self.nodes[first..].iter().filter(is_gradient) {
            groups.entry(node.slots[..2].to_vec()).or_default().extend(&node.slots[2]);
        }
        if groups.is_empty() {
            return Ok(());
        }
        let mut known = HashMap::default();
        for node in self.nodes.split_off(first) {
            if !is_gradient(&&node) {
                self.nodes.push(node);
                continue;
            }
            let key = &node.slots[..2];
            if let Some(xs) = groups.remove(key) {
                let mut seeds = node.slots[1].clone();
                if seeds.is_empty() {
                    seeds.push(self.filled(&node, floats_like(&self.types[key[0][0]]), 1.0, key[0][0]));
                }
                let seeds = Vec::from_iter(key[0].iter().copied().zip(seeds));
                let gradients = self.differentiate(&node, first, &seeds, &xs)?;
                known.insert(key.to_vec(), HashMap::from_iter(xs.into_iter().zip(gradients)));
            }
            for (x, &result) in node.slots[2].iter().zip(&node.slots[3]) {
                self.add_view(&node, View::Reshape, known[key][x], result);
            }
        }
        Ok(())
    }

    /// Adds the backward pass, from the goal's seeds to the sources whose gradients it wants.
    pub(super) fn add_backward(&mut self) -> Result<()> {
        let goal = self.goal;
        self.backward = self.nodes.len();
        if !goal.differentiated.contains(&true) {
            return Ok(());
        }
        let seeds = Vec::from_iter(self.seeds.clone().into_iter().enumerate().map(|(position, value)| {
            (value, self.add_value(Added::Seed(position), floats_like(&self.types[value]), value))
        }));
        let (sources, mut gradients) = (self.differentiated(), vec![None; goal.graph.values.len()]);
        let (mut reverse, nowhere) = (Reverse::run(self, 0, &seeds, &sources)?, Node::nowhere());
        for (index, source) in goal.graph.sources.iter().enumerate() {
            // A gradient that goes to the caller's buffer is a sum even of one term, which gives it a value of its own.
            let is_whole = goal.wants_gradient(index) && !goal.is_by_rows(index);
            gradients[source.value] = is_whole.then(|| reverse.sum(&nowhere, source.value));
        }
        for position in (0..reverse.program.backward).filter(|_| goal.by_rows.contains(&true)) {
            reverse.add_lookup(&nowhere, position);
        }
        for (value, gradient) in gradients.iter_mut().enumerate().filter(|_| goal.is_inspected) {
            *gradient = gradient.or_else(|| reverse.gradient(&nowhere, value));
        }
        self.gradients = gradients;
        Ok(())
    }
}

impl Node {
    /// A placeholder without a source line. It is passed as `beside` when adding a node that belongs to no layer.
    fn nowhere() -> Self {
        let (operator, origin) = (Gradients::Sum.into(), Default::default());
        Self { operator, slots: Vec::new(), id: 0, origin, label: 0, marks: Marks::default() }
    }
}

impl<'p, 'a> Reverse<'p, 'a> {
    fn run(program: &'p mut Program<'a>, first: usize, seeds: &[(ValueId, ValueId)], xs: &[ValueId]) -> Result<Self> {
        let (nodes, ends) = (first..program.nodes.len(), Vec::from_iter(seeds.iter().map(|(value, _)| *value)));
        let between = program.between(&program.nodes[first..], xs, &ends);
        let (terms, (own, copies)) =
            (between.into_iter().map(|value| (value, Values::new())).collect(), Default::default());
        let mut reverse = Self { program, terms, own, producers: (HashMap::default(), first), copies };
        seeds.iter().for_each(|&(value, seed)| reverse.add_term(value, seed));
        reverse.visit(nodes).map(|()| reverse)
    }

    pub fn needs(&self, value: ValueId) -> bool {
        self.terms.contains_key(&value)
    }

    pub fn add_term(&mut self, value: ValueId, term: ValueId) {
        self.terms.get_mut(&value).into_iter().for_each(|terms| terms.push(term));
    }

    /// Notes the node at `position` if it looks up a table whose gradient is wanted by rows.
    fn add_lookup(&mut self, beside: &Node, position: usize) -> Option<()> {
        let (goal, node) = (self.program.goal, &self.program.nodes[position]);
        let (bags, ids, y) = (node.operator.0.looks_up()?, node.slots[0][0], node.outputs().next()?);
        let source = self
            .program
            .source_of(node.slots[1][0])
            .filter(|&source| goal.is_by_rows(source) && goal.wants_gradient(source))?;
        let gradient = self.gradient(beside, y)?;
        self.program.lookups.push(Lookup { source, bags, ids, gradient });
        Some(())
    }

    /// The node that computes `value`, which must be one of this pass.
    pub fn producer(&mut self, value: ValueId) -> &Node {
        let (nodes, (producers, known)) = (&self.program.nodes, &mut self.producers);
        for (position, node) in nodes.iter().enumerate().skip(std::mem::replace(known, nodes.len())) {
            producers.extend(node.outputs().map(|output| (output, position)));
        }
        &nodes[producers[&value]]
    }

    /// Goes back through the nodes that have been added from `first` on, from each of the seeded values.
    pub fn visit_added(&mut self, first: usize, seeds: &[(ValueId, ValueId)]) -> Result<()> {
        let (program, nodes) = (&*self.program, &self.program.nodes[first..]);
        let mut needs = nodes.iter().flat_map(Node::reads).filter(|&value| self.needs(value)).collect();
        mark_dependents(nodes, &mut needs, |value| program.is_float(value));
        needs.into_iter().for_each(|value| _ = self.terms.entry(value).or_default());
        seeds.iter().for_each(|&(value, seed)| self.add_term(value, seed));
        self.visit(first..self.program.nodes.len())
    }

    fn visit(&mut self, nodes: Range<usize>) -> Result<()> {
        for position in nodes.rev() {
            let node = &self.program.nodes[position];
            let is_reached = |value: &ValueId| self.terms.get(value).is_some_and(|terms| !terms.is_empty());
            let outputs = Values::from_iter(node.differentiable(|role| role == Role::Output).filter(is_reached));
            let inputs = Values::from_iter(node.differentiable(Role::is_read).filter(|&value| self.needs(value)));
            if outputs.is_empty() || inputs.is_empty() {
                continue;
            }
            let (id, origin) = (node.id, node.origin.clone());
            let beside = Node { id, origin, ..Node::nowhere() };
            let given = Values::from_iter(outputs.iter().filter_map(|&value| self.gradient(&beside, value)));
            let node = &self.program.nodes[position];
            if node.is_gradient() || node.construct().is_some() || Loop::of(node).is_some() {
                let given = HashMap::from_iter(outputs.into_iter().zip(given));
                self.visit_special(&Node { marks: Marks::default(), ..node.clone() }, position, &given)?;
                continue;
            }
            let is_linear = node.operator.0.is_view() || node.operator.0.linearity() == Linearity::Sum;
            let point = node.differentiable(|role| role == Role::Output).filter(|_| !is_linear).collect();
            let terms = Values::from_iter(inputs.iter().map(|&input| self.new_gradient(input)));
            inputs.iter().zip(&terms).for_each(|(&input, &term)| self.add_term(input, term));
            self.program.add_node(&beside, Gradients::Backward.into(), vec![inputs, outputs, given, point, terms]);
        }
        Ok(())
    }

    /// Goes back through a node that has no backward task, with the gradients that are `given` for its outputs.
    fn visit_special(&mut self, node: &Node, position: usize, given: &HashMap<ValueId, ValueId>) -> Result<()> {
        if let Some(sum) = GradientSum::of(node) {
            sum.terms.iter().for_each(|&term| self.add_term(term, given[&sum.total]));
        } else if let Some(backward) = Backward::of(node) {
            self.visit_backward(backward, given)?;
        } else if let Some(scan) = Loop::of(node) {
            self.visit_loop(node, scan, given);
        } else if node.construct() == Some(&Construct::Graft) {
            self.visit_graft(node, position, given[&node.slots[4][0]])?;
        } else {
            return Err(node.escaped());
        }
        Ok(())
    }

    /// The whole gradient of `value`, once no more terms can come. `None` if none has.
    fn gradient(&mut self, beside: &Node, value: ValueId) -> Option<ValueId> {
        match self.terms.get(&value)?[..] {
            [] => None,
            [only] if self.own.contains(&only) => Some(only),
            _ => Some(self.sum(beside, value)),
        }
    }

    fn sum(&mut self, beside: &Node, value: ValueId) -> ValueId {
        let total = self.new_gradient(value);
        let terms = self.terms.insert(value, smallvec![total]).unwrap_or_default();
        self.program.add_node(beside, Gradients::Sum.into(), vec![smallvec![value], terms, smallvec![total]]);
        total
    }

    /// A new value for the gradient of `value`, or for a term of it. This pass takes it as a constant.
    fn new_gradient(&mut self, value: ValueId) -> ValueId {
        let gradient = self.program.add_value(Added::Computed, floats_like(&self.program.types[value]), value);
        self.own.insert(gradient);
        gradient
    }
}
