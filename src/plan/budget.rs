//! Chooses blocks to recompute, so that a step fits in a given memory at the least extra work.
//!
//! Forward is cut into runs that keep about equal amounts for backward, at places where little passes from one run to
//! the next. Recomputing the first few runs lowers the peak at the start of backward; cutting finer lowers the peak
//! within a run. Each candidate is really lowered, so its memory is exact.

use super::recompute::Recomputation;
use super::schedule::{Schedule, Work};
use super::{Budget, Plan, place, placement, schedule};
use crate::task::erased::Pass;
use crate::transform::{Program, Settled};
use crate::{Error, Result};

/// The numbers of runs that are tried.
const RUNS: [usize; 16] = [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 24, 32, 48, 64, 128];

struct Candidate {
    /// The ends of the runs that are recomputed.
    ends: Vec<usize>,
    lower_bound: usize,
    work: usize,
}

pub(super) fn fit(program: &Program<'_>, unchanged: Plan, budget: Budget) -> Result<Plan> {
    let (kept, crossing) = profile(program);
    let lower = |ends: &[usize]| {
        let block =
            |position: usize| Some(ends.partition_point(|&end| end <= position)).filter(|&run| run < ends.len());
        schedule(program, &Recomputation::new(program, (0..program.nodes.len()).map(block).collect()))
    };
    let mut candidates = Vec::<Candidate>::new();
    for runs in RUNS.into_iter().filter(|&runs| runs <= program.backward && !program.seeds.is_empty()) {
        let ends = cuts(&kept, &crossing, runs);
        // Try recomputing the first `count` runs, for at most eight values of `count`, including the largest.
        for count in (1..=ends.len()).rev().step_by(ends.len().div_ceil(8).max(1)) {
            if !candidates.iter().any(|other| other.ends == ends[..count]) {
                let lowered = lower(&ends[..count])?;
                let lower_bound = placement::lower_bound(&lowered, program.processors.len());
                candidates.push(Candidate {
                    ends: ends[..count].to_vec(),
                    lower_bound,
                    work: replayed_bytes(&lowered),
                });
            }
        }
    }
    // The cheapest that can fit come first. The rest follow by size, only to find the least budget that would do.
    let limit = budget.total.saturating_sub(budget.taken);
    candidates.sort_by_key(|candidate| (candidate.lower_bound.max(limit), candidate.work));
    let mut least = unchanged.bytes();
    for candidate in candidates {
        if candidate.lower_bound >= least {
            break;
        }
        let plan = place(program, lower(&candidate.ends)?)?;
        if plan.bytes() <= limit {
            return Ok(plan);
        }
        least = least.min(plan.bytes());
    }
    let (given, least) = (budget.total, least + budget.taken);
    let mib = |bytes: usize| (bytes as f64 / f64::from(1 << 20) * 100.0).ceil() / 100.0;
    let message = format!(
        "a step does not fit in the memory budget of {given} bytes ({} MiB): the least that it can is {least} bytes ({} MiB), \
         so raise the budget or use smaller batches, fewer threads or a smaller model",
        mib(given),
        mib(least)
    );
    Err(Error::out_of_memory(least, given, message))
}

/// For each place between nodes: the bytes that the nodes before it keep for backward, and those that cross it.
fn profile(program: &Program<'_>) -> (Vec<usize>, Vec<usize>) {
    let Settled { needs_gradient, producers, .. } = &program.settled;
    let (mut is_kept, mut last_use) = (vec![false; program.types.len()], vec![0; program.types.len()]);
    for (position, node) in program.nodes[..program.backward].iter().enumerate() {
        let has_backward = node.outputs().any(|value| needs_gradient[value]);
        for (slot, value) in node.bindings() {
            is_kept[value] |= has_backward && node.keeps(slot, needs_gradient);
            last_use[value] = position;
        }
    }
    let places = program.backward + 1;
    let (mut kept, mut born, mut dead) = (vec![0; places], vec![0; places], vec![0; places]);
    let computed = producers.iter().enumerate().filter_map(|(value, producer)| Some((value, (*producer)?)));
    for (value, producer) in computed.filter(|&(_, producer)| producer < program.backward) {
        let bytes = program.types[value].bytes();
        kept[producer + 1] += if is_kept[value] { bytes } else { 0 };
        born[producer + 1] += bytes;
        dead[last_use[value] + 1] += bytes;
    }
    for place in 1..places {
        kept[place] += kept[place - 1];
        born[place] = born[place] + born[place - 1] - dead[place];
    }
    (kept, born)
}

/// Cuts forward into `runs` runs, and returns the end of each but the last. Each cut is near an equal share of the kept
/// bytes, at the place where the fewest bytes cross from one run to the next.
fn cuts(kept: &[usize], crossing: &[usize], runs: usize) -> Vec<usize> {
    let share = kept[kept.len() - 1] / runs;
    let cut = |run: usize| {
        let target = run * share;
        let near = kept.partition_point(|&bytes| bytes < target - share / 2).max(1)
            ..kept.partition_point(|&bytes| bytes <= target + share / 2).min(kept.len() - 1);
        near.min_by_key(|&place| (crossing[place], kept[place].abs_diff(target)))
    };
    let mut ends = Vec::from_iter((1..runs).filter_map(cut));
    ends.dedup();
    ends
}

/// The bytes that the replayed kernels touch, as a measure of their time.
fn replayed_bytes(schedule: &Schedule) -> usize {
    let replays =
        schedule.tasks[schedule.backward..].iter().filter(|task| matches!(task.work, Work::Kernel(_, Pass::Forward)));
    replays.flat_map(|task| task.uses()).map(|used| used.tensor.element.bytes_of(used.tensor.layout.count())).sum()
}
