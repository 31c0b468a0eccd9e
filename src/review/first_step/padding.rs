//! Finds labels that only pad sequences to one length, in a loss that counts every label.

use crate::lint::Lint;
use crate::review::facts::{Facts, name};
use crate::review::log::Log;
use crate::review::probe::Probe;
use crate::task::Reduced;

pub(super) fn check(facts: &Facts<'_>, probe: &Probe<'_>, log: &mut Log) {
    for loss in super::against_data(facts) {
        // A loss that ignores a label is a mean by its own count, and one with weights or with no reduction may mask it.
        let counts_all = matches!(loss.node.operator.0.reduction(), Some(Reduced::Mean | Reduced::WeightedMean { .. }));
        let sequences = facts.same(loss.target);
        let is_sequences = facts.tensor(sequences).rank() == 2 && facts.tensor(sequences).element().is_integer();
        if !counts_all || !is_sequences || loss.node.reads().count() > 2 {
            continue;
        }
        let Some(labels) = probe.values(sequences) else { continue };
        let trailing = |row: &[f32]| row.iter().rev().take_while(|label| Some(*label) == row.last()).count();
        let Some(&filler) = labels.rows().max_by_key(|row| trailing(row)).and_then(<[f32]>::last) else { continue };
        let fills =
            Vec::from_iter(labels.rows().map(|row| if row.last() == Some(&filler) { trailing(row) } else { 0 }));
        let (filled, all) = (fills.iter().sum::<usize>(), labels.values.len());
        // Padding stands nowhere but at the ends, is of several lengths, and follows labels that vary.
        let is_only_at_ends = labels.values.iter().filter(|label| **label == filler).count() == filled;
        let others = foldhash::HashSet::from_iter(labels.values.iter().map(|label| label.to_bits())).len() - 1;
        let is_ragged =
            fills.iter().filter(|&&fill| fill > 1).count() >= 2 && fills.iter().any(|&fill| fill != fills[0]);
        if is_only_at_ends && is_ragged && others >= 2 && filled * 8 >= all {
            let message = format_args!(
                "{filled} of the {all} labels are {filler} and only fill up their sequences, but `{}` counts them: leave \
                 them out with `Classes::new(..).ignore({filler})`",
                name(loss.node)
            );
            log.warn(Lint::PaddingInLoss, &[&loss.node.origin], message);
        }
    }
}
