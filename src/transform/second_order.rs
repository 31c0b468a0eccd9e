//! The gradient of a backward task, which is all that derivatives of higher orders need.
//!
//! A backward task computes `Jᵀ dy`, where `J` is the Jacobian of its operator at `x`. Given the gradient `u` of that
//! result, what is to be differentiated is `u · Jᵀ dy`, which equals `(J u) · dy`. So the gradient of `dy` is `J u`, and
//! that of `x` is found by going back through the nodes that compute `J u`, from the seed `dy`.
//!
//! `J u` comes from the operator's linearity or its derivative. An operator that has neither is replaced with its
//! definition, whose own backward nodes are then differentiated.

use foldhash::HashMap;

use super::differentiate::{Reverse, Values};
use super::nodes::Backward;
use super::program::Program;
use crate::graph::construct::floats_like;
use crate::graph::{Marks, Node, ValueId};
use crate::task::signature::Flag;
use crate::task::{DynOperator, Linearity, Role};
use crate::{Error, ErrorKind, Result};

/// Whether the backward of `operator` can itself be differentiated.
pub(super) fn has_second_order(operator: &DynOperator) -> bool {
    has_tangent(operator) || operator.0.definition().is_some()
}

fn has_tangent(operator: &DynOperator) -> bool {
    let is_linear = matches!(operator.0.linearity(), Linearity::Sum | Linearity::Product);
    let has_state = operator.signature().slots().iter().any(|slot| slot.role() == Role::State);
    operator.0.is_view() || operator.0.derivative().is_some() || (is_linear && !has_state)
}

impl Reverse<'_, '_> {
    /// Goes back through a backward node, with the gradients that are `given` for its terms.
    pub fn visit_backward(&mut self, backward: Backward<'_>, given: &HashMap<ValueId, ValueId>) -> Result<()> {
        let forward = self.producer(backward.outputs[0]);
        let forward = &Node { marks: Marks { block: None, ..forward.marks }, ..forward.clone() };
        // The terms of one operand go into one sum, so they have the same gradient.
        let terms = backward.inputs.iter().zip(backward.terms);
        let changes = HashMap::from_iter(terms.filter_map(|(&input, term)| Some((input, *given.get(term)?))));
        let first = self.program.nodes.len();
        if has_tangent(&forward.operator) {
            let mut seeds = Vec::new();
            for tangents in self.program.tangents(forward, &changes)? {
                for (output, tangent) in forward.outputs().zip(tangents) {
                    let Some(dy) = backward.given_for(output) else { continue };
                    let tangent = self.program.converted(forward, tangent, floats_like(&self.program.types[tangent]));
                    self.add_term(dy, tangent);
                    seeds.push((tangent, dy));
                }
            }
            return self.visit_added(first, &seeds);
        }
        if !has_second_order(&forward.operator) {
            let message = "it has kernels but no definition, so its gradient cannot be differentiated again: declare it \
                           `defined` or `derived`, or call `detach()` on the gradient if that is meant as data";
            return Err(forward.blame(Error::new(ErrorKind::Graph, message)));
        }
        let mut copy = forward.clone();
        // Each operand gets a value of its own, so that a path from one to another outside the node does not count.
        let mut operands = HashMap::default();
        for &input in backward.inputs.iter().filter(|input| changes.contains_key(input)) {
            operands.entry(input).or_insert_with(|| self.program.alias(forward, input));
        }
        copy.replace(Role::is_read, |value| operands.get(&value).copied().unwrap_or(value));
        copy.replace(|role| role == Role::Output, |output| self.program.add_like(output));
        let defined = self.program.nodes.len();
        self.program.expand_again(&copy)?;
        let outputs = forward.outputs().zip(copy.outputs());
        let seeds = Vec::from_iter(outputs.filter_map(|(output, own)| Some((own, backward.given_for(output)?))));
        let mut changed = Vec::from_iter(operands.into_iter().map(|(input, own)| (own, changes[&input])));
        changed.sort_unstable();
        let xs = Vec::from_iter(changed.iter().map(|(own, _)| *own));
        let gradients = self.program.differentiate(forward, defined, &seeds, &xs)?;
        self.visit_added(first, &Vec::from_iter(gradients.into_iter().zip(changed.into_iter().map(|(_, u)| u))))
    }
}

impl Program<'_> {
    /// Adds the nodes that compute the tangents (rates of change) of the outputs of `node`, given in `changes` those of
    /// some operands. Each entry of the result has one term for each output, and an output's tangent is the sum of its
    /// terms.
    fn tangents(&mut self, node: &Node, changes: &HashMap<ValueId, ValueId>) -> Result<Vec<Values>> {
        let slots = node.signature().slots();
        let changed = (0..slots.len()).filter(|&slot| {
            slots[slot].role().is_read()
                && slots[slot].has_gradient()
                && node.slots[slot].iter().any(|value| changes.contains_key(value))
        });
        let changed = Vec::from_iter(changed);
        let is_passed = changed.iter().all(|&slot| slots[slot].has(&Flag::PassesGrad));
        if is_passed && node.outputs().count() == 1 {
            let operands = changed.iter().flat_map(|&slot| &node.slots[slot]);
            return Ok(operands.filter_map(|value| Some(Values::from_elem(*changes.get(value)?, 1))).collect());
        }
        let derivative = node.operator.0.derivative();
        if derivative.is_none() && node.operator.0.linearity() != Linearity::Product {
            let all = (0..slots.len()).filter(|&slot| slots[slot].role().is_read() && slots[slot].has_gradient());
            let together = self.with_changes(node, all, changes);
            return Ok(vec![self.add_copy(together)?]);
        }
        let each = changed.into_iter().map(|slot| {
            let changed = self.with_changes(node, [slot], changes);
            match derivative {
                Some(derivative) => self.add_derivative(node, derivative, slot, &changed),
                None => self.add_copy(changed),
            }
        });
        each.collect()
    }

    /// A copy of `node` in which each operand in `slots` is replaced with its tangent, or with zeros if it is a float
    /// that has none.
    fn with_changes(
        &mut self,
        node: &Node,
        slots: impl IntoIterator<Item = usize>,
        changes: &HashMap<ValueId, ValueId>,
    ) -> Node {
        let mut changed = node.clone();
        for slot in slots {
            for value in &mut changed.slots[slot] {
                let tensor = self.types[*value].clone();
                *value = match changes.get(value) {
                    Some(&change) => self.converted(node, change, tensor),
                    None if tensor.element().is_float() => self.filled(node, tensor, 0.0, *value),
                    None => *value,
                };
            }
        }
        changed
    }

    /// Adds `node` with new outputs, and gives those. It draws the same random numbers as the node that it was made from.
    fn add_copy(&mut self, mut node: Node) -> Result<Values> {
        node.replace(|role| role == Role::Output, |output| self.add_like(output));
        let outputs = node.outputs().collect();
        self.add_expanded(node, 0).map(|()| outputs)
    }
}
