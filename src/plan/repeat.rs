//! The plan of a loop: that of its cell, with the copies that take each round's results to their places.

use std::any::Any;
use std::ops::Range;

use slotgrad_kernels::copy::Transfer;

use super::{Goal, Optimization, PlacedOutput, Plan, Task, Work, space};
use crate::Result;
use crate::error::bail;
use crate::graph::Node;
use crate::task::erased::{AnyKernel, Pass, Processor};
use crate::task::frame::{Access, Frame, Operand, Operands, Part, Region, SpaceTable};
use crate::task::layout::Layout;
use crate::transform::Program;
use crate::transform::scan::Loop;

/// Takes the place of a kernel for a loop: it holds the plan of the cell, which the device runs once per round. Each
/// operand of the loop's task serves as one space of that inner plan.
pub(crate) struct Repeated {
    pub plan: Plan,
    /// The tasks that run once, at the start, and those of each round.
    pub start: Range<usize>,
    pub round: Range<usize>,
    pub length: usize,
    pub is_reversed: bool,
    /// For each operand, the space that it serves as, and whether that space is only the current round's row of it.
    pub spaces: Vec<(usize, bool)>,
    pub table: SpaceTable,
}

impl Repeated {
    pub(super) fn new(program: &Program<'_>, node: &Node, scan: &Loop, processor: &dyn Processor) -> Result<Self> {
        let (graph, outer) = (scan.graph(program), program.goal);
        let (outputs, available) =
            (Vec::from_iter(graph.outputs.iter().map(|own| own.1)), vec![true; graph.sources.len()]);
        let optimizations =
            Vec::from_iter(outer.optimizations.iter().copied().filter(|own| *own != Optimization::ConstantFolding));
        let goal =
            Goal { outputs: &outputs, optimizations: &optimizations, ..Goal::new(&graph, &[], &available, outer.mode) };
        let mut plan = Plan::new(&goal, &[processor])?;

        // A carry lies in the loop's output for its last value, which is the source that the cell reads.
        let [carries, sequences, _, _, stacked, _] = std::array::from_fn(|slot| node.slots[slot].len());
        let destination = |output: usize| if output < carries { space::source(output) } else { space::given(output) };
        let (mut each_round, mut at_start) = (Vec::new(), Vec::new());
        for (position, output) in plan.outputs.iter().enumerate() {
            let (whole, is_summed) =
                (|space| Region { space, start: 0, ..output.region }, position >= carries + stacked);
            let to = whole(destination(position));
            each_round.push(copy(
                output,
                Some(output.region),
                to,
                if is_summed { Access::Modify } else { Access::Overwrite },
            )?);
            if position < carries || is_summed {
                let first = (!is_summed).then(|| whole(space::given(position)));
                at_start.push(copy(output, first, to, Access::Overwrite)?);
            }
        }
        plan.tasks.extend(each_round);
        let round = 0..plan.tasks.len();
        plan.tasks.extend(at_start);

        let firsts = (0..carries).map(|carry| (space::given(carry), false));
        let read = (carries..graph.sources.len()).map(|source| (space::source(source), source < carries + sequences));
        let written =
            (0..outputs.len()).map(|output| (destination(output), (carries..carries + stacked).contains(&output)));
        let spaces =
            firsts.chain(read).chain(written).chain([(space::arena(0), false), (space::CONSTANTS, false)]).collect();
        let (start, table) = (round.end..plan.tasks.len(), SpaceTable::default());
        Ok(Self { plan, start, round, length: scan.length, is_reversed: scan.is_reversed, spaces, table })
    }
}

/// A task that copies a tensor with the type of `like` into the region `to`, or clears `to` if `from` is `None`.
fn copy(like: &PlacedOutput, from: Option<Region>, to: Region, access: Access) -> Result<Task> {
    let (element, layout) = (like.element, Layout::row_major(&like.sizes));
    let parts = from.map(|from| (from, Access::Read)).into_iter().chain([(to, access)]);
    let operands = (0..).zip(parts).map(|(slot, (region, access))| {
        let value = Some(Part::new(region, access, element, layout.clone()));
        Operand { slot, element, sizes: like.sizes.clone(), value, gradient: None }
    });
    let side = (element.into(), &layout.strides[..]);
    let work = from.map_or(Work::Zero, |_| Work::Copy(Box::new(Transfer::new(&like.sizes, side, side))));
    Ok(Task { node: None, device: 0, work, operands: Operands::new(operands.collect())? })
}

impl AnyKernel for Repeated {
    fn run(&mut self, _: Pass, _: Frame<'_, dyn Any>) -> Result<()> {
        bail!(Kernel, "a loop is run by its device, task by task")
    }

    fn flops(&self, _: Pass) -> u64 {
        self.plan.tasks[self.round.clone()].iter().map(|task| self.plan.flops(task)).sum::<u64>() * self.length as u64
    }
}
