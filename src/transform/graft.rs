//! Custom gradients, which the user writes with `with_gradient`.
//!
//! The *recipe* is the group of ordinary nodes that the user's closure records, which compute the gradient of an input
//! from a placeholder for the incoming gradient. A *graft* is the node that attaches a recipe to a value. Each time
//! that a graft is differentiated, its recipe is copied with the real gradient in place of the placeholder.

use super::differentiate::Reverse;
use super::program::Program;
use crate::graph::construct::Construct;
use crate::graph::{Marks, Node, ValueId};
use crate::task::{Role, View};
use crate::{Error, ErrorKind, Result};

impl Reverse<'_, '_> {
    /// Goes back through the graft at `position`, whose output has the gradient `given`.
    pub fn visit_graft(&mut self, node: &Node, position: usize, given: ValueId) -> Result<()> {
        let [value, x, incoming, gradient] = [0, 1, 2, 3].map(|slot| node.slots[slot][0]);
        // The grafts of several inputs lie one inside the other, and share one copy of the recipe.
        self.add_term(value, given);
        if !self.needs(x) {
            return Ok(());
        }
        if let std::collections::hash_map::Entry::Vacant(copy) = self.copies.entry(incoming) {
            copy.insert(given);
            let is_start = |node: &Node| node.outputs().any(|value| value == incoming);
            let start = self.program.nodes[..position].iter().rposition(is_start).expect("a value precedes its use");
            for recipe in start + 1..position {
                let old = &self.program.nodes[recipe];
                let is_outer = old.construct() == Some(&Construct::Graft) && old.slots[2][..] == [incoming];
                if is_outer || !old.reads().any(|value| self.copies.contains_key(&value)) {
                    continue;
                }
                if old.has_state() {
                    return Err(old.escaped());
                }
                let mut copy = Node { marks: Marks { block: None, ..old.marks }, ..old.clone() };
                copy.replace(Role::is_read, |value| self.copies.get(&value).copied().unwrap_or(value));
                let copied = |output| *self.copies.entry(output).insert_entry(self.program.add_like(output)).get();
                copy.replace(|role| role == Role::Output, copied);
                self.program.nodes.push(copy);
            }
        }
        self.add_term(x, self.copies.get(&gradient).copied().unwrap_or(gradient));
        Ok(())
    }
}

impl Program<'_> {
    /// Once all gradients are spelled out, replaces each graft with a plain view of its value, and removes the recipes.
    pub(super) fn remove_grafts(&mut self) -> Result<()> {
        if self.nodes.iter().all(|node| node.construct().is_none()) {
            return Ok(());
        }
        let (mut is_recipe, mut is_root) = (vec![false; self.types.len()], vec![false; self.types.len()]);
        let mut removed = Vec::<Node>::new();
        self.roots().for_each(|value| is_root[value] = true);
        let backward = std::mem::take(&mut self.backward);
        for (position, node) in std::mem::take(&mut self.nodes).into_iter().enumerate() {
            match node.construct() {
                Some(Construct::Graft) if !is_recipe[node.slots[0][0]] => {
                    self.add_view(&node, View::Reshape, node.slots[0][0], node.slots[4][0]);
                }
                None if !node.reads().any(|value| is_recipe[value]) => self.nodes.push(node),
                _ if node.has_state() || node.outputs().any(|value| is_root[value]) => {
                    // A sum of gradients has no line of its own.
                    let is_named = |node: &&Node| !node.is_gradient();
                    return Err(removed.iter().chain([&node]).rfind(is_named).unwrap_or(&node).escaped());
                }
                _ => {
                    node.outputs().for_each(|value| is_recipe[value] = true);
                    removed.push(node);
                }
            }
            if position < backward {
                self.backward = self.nodes.len();
            }
        }
        Ok(())
    }
}

impl Node {
    /// The error for a node that needs a tensor from inside a closure.
    pub(super) fn escaped(&self) -> Error {
        let message = "this follows from a tensor that exists only inside the closure of `with_gradient` or of `scan`, so it \
                       can be neither a result nor a change of state";
        self.blame(Error::new(ErrorKind::Graph, message))
    }
}
