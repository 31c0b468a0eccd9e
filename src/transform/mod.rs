//! The passes from a graph to a [`Program`]: the nodes that a goal needs, at its sizes, with every gradient spelled out.
//!
//! ```text
//! prune -> expand definitions -> gather scans -> common subexpressions -> fusion -> needed rows -> differentiate -> prune
//! ```
//!
//! The program is verified between them. No pass knows any operator, except through its signature, its rules and its
//! definition.

mod differentiate;
pub(crate) mod expand;
mod facts;
mod fusion;
mod goal;
mod graft;
mod inline;
mod needed;
pub(crate) mod nodes;
mod program;
mod prune;
mod row_mask;
pub(crate) mod scan;
mod second_order;
mod subexpressions;
mod verify;

pub use goal::Optimization;
pub(crate) use goal::{Budget, Goal, Placement};
pub(crate) use program::{Added, Program, Settled};
pub(crate) use verify::require;

use crate::Result;
use crate::task::erased::Processor;

/// Runs all the passes for `goal`. `processors` has an entry for each device that the goal's placement names.
pub(crate) fn transform<'a>(goal: &'a Goal<'a>, processors: &'a [&'a dyn Processor]) -> Result<Program<'a>> {
    let mut program = Program::new(goal, processors)?;
    program.expand_all()?;
    program.gather_scans(0)?;
    verify::program(&program, "expanding definitions")?;
    if goal.allows(Optimization::CommonSubexpressions) {
        program.rewrite(subexpressions::merge, "common subexpressions")?;
    }
    // This analysis comes before fusion, because fused operators do not say what they do along each axis.
    let needs = needed::Needs::of(&program);
    if goal.allows(Optimization::Fusion) {
        program.rewrite(fusion::fuse, "fusion")?;
    }
    needs.add_row_masks(&mut program);
    program.spell_out_gradients(0)?;
    program.add_backward()?;
    program.remove_grafts()?;
    program.prune();
    verify::order(&program, "differentiating")?;
    program.settle();
    Ok(program)
}

impl Program<'_> {
    /// Runs `pass`, and verifies the program if it changed. The pass must remove a node with each change that it makes,
    /// since only the number of nodes is compared.
    fn rewrite(&mut self, pass: fn(&mut Program<'_>), name: &str) -> Result<()> {
        let before = self.nodes.len();
        pass(self);
        if self.nodes.len() == before { Ok(()) } else { verify::program(self, name) }
    }
}
