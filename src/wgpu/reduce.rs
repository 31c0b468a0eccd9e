//! Reductions, in stages and in a fixed order. Each thread combines some terms, and the next stage combines the threads' results.

use slotgrad_kernels::copy::Element;

use super::Dispatch;
use super::bound::Bound;
use super::driver::Temporary;
use crate::Result;

/// The fewest and the most terms of a thread.
const TERMS: [usize; 2] = [32, 1024];

/// How terms are combined.
#[derive(Clone, Copy)]
pub(crate) enum Total {
    /// Two sums, as a `vec2f`.
    Sums,
    /// The least `vec2u`, by its first part and then by its second. That of no terms has all bits set.
    Least,
}

impl Dispatch<'_> {
    /// Combines `TERM(result, position)` over so many `terms`, and calls `FINISH(result, total)`, for each of the `results`. Those two
    /// are the kernel's name with `_term` and `_finish`. `are_adjacent` says whether neighbouring terms lie next to each other.
    pub(crate) fn reduce(
        self,
        name: &str,
        total: Total,
        [results, mut terms]: [usize; 2],
        are_adjacent: bool,
    ) -> Result<()> {
        let [kind, neutral, combine] = match total {
            Total::Sums => ["vec2f", "vec2f()", "both_sums"],
            Total::Least => ["vec2u", "vec2u(0xffffffffu)", "least_pair"],
        };
        let wgpu = self.wgpu;
        let common = self.entry("reduce").define("TOTAL", kind).define("NEUTRAL", neutral).define("COMBINE", combine);
        let mut stages = [Temporary::Sums, Temporary::OtherSums].into_iter().cycle();
        let (mut earlier, mut stage) = (None, common.clone().define("TERM", format!("{name}_term")));
        loop {
            let each = (results.saturating_mul(terms) / wgpu.context().width()).clamp(TERMS[0], TERMS[1]);
            let parts = if terms <= 2 * each { 1 } else { terms.div_ceil(each) };
            // The partial results lie as the terms do.
            let strides = if are_adjacent { [parts, 1] } else { [1, results] };
            let (before, [by_result, by_part]) = earlier.unwrap_or((Bound::NONE.of(Element::I64), [0; 2]));
            stage = stage.read("earlier", before).sizes(["earlier_by_result", "earlier_by_part"], [by_result, by_part]);
            stage = stage
                .sizes(["results", "terms", "parts", "are_adjacent"], [results, terms, parts, are_adjacent.into()]);
            if parts == 1 {
                return stage.define("FINISH", format!("{name}_finish")).run(results);
            }
            let partial = wgpu.temporary(stages.next().expect("it goes round"), Element::I64, results * parts)?;
            stage.entry("reduce_partly").write("later", partial).run(results * parts)?;
            (earlier, terms, stage) = (Some((partial, strides)), parts, common.clone().define("TERM", "earlier_term"));
            stage.is_later_stage = true;
        }
    }
}
