//! How the samples pass through a gradient inside the model, and through a scan.

use super::Form;
use super::levels::{Level, Levels};
use crate::graph::Node;
use crate::graph::construct::{Construct, Scanned};

impl Levels<'_> {
    /// If `node` is a gradient or either end of a scan, sets the levels of its outputs. Returns `false` for any other
    /// node.
    pub(super) fn follow_construct(&mut self, node: &Node) -> bool {
        let slots =
            Vec::from_iter(node.slots.iter().map(|values| Vec::from_iter(values.iter().map(|&value| self.at(value)))));
        let levels: Vec<_> = match (node.construct(), &slots[..]) {
            (Some(Construct::Gradient), [y, seed, xs, _]) => xs.iter().map(|&x| gradient(y, seed, x)).collect(),
            (Some(Construct::ScanBegin(scanned)), [sequences, firsts, ..]) => begin(scanned, sequences, firsts),
            (Some(&Construct::ScanEnd(axis)), [along, _, carries, nexts, results, ..]) => {
                end(along[0] == each(axis), carries, nexts, results)
            }
            _ => return false,
        };
        let mut read = node.reads().map(|value| self.at(value));
        let settled = read.find(|level| matches!(level, Level::Backward | Level::Mixed(_)));
        for (output, level) in node.outputs().zip(levels) {
            self.levels[output] = settled.or(level).unwrap_or(Level::Mixed(node.id));
        }
        true
    }
}

fn each(axis: usize) -> Level {
    Level::Each { axis, round: 0 }
}

/// The level of the gradient of `y` with respect to `x`, or `None` if it mixes samples. The gradient of a mean with
/// respect to the samples counts as mixing them, because it depends on the size of the batch.
fn gradient(y: &[Level], seed: &[Level], x: Level) -> Option<Level> {
    let sum = Level::Statistic { form: Form::Sum, round: 0 };
    let y = match (y, seed) {
        (&[y], [] | [Level::Shared]) => y,
        (&[y @ Level::Each { .. }], &[seed]) if y == seed => y,
        _ => return None,
    };
    match (if matches!(y, Level::Each { round: 0, .. }) { sum } else { y }, x) {
        (y @ (Level::Shared | Level::Statistic { round: 0, .. }), Level::Shared) => Some(y),
        (y, Level::Each { round: 0, .. }) if y == sum => Some(x),
        _ => None,
    }
}

/// The levels of the items and the carries of a scan. If the scan runs along the samples, each round sees just one
/// sample, so its items count as shared, like weights.
fn begin(scanned: &Scanned, sequences: &[Level], firsts: &[Level]) -> Vec<Option<Level>> {
    let is_by_sample = sequences[0] == each(scanned.axes[0]);
    let item = |(&level, &along): (&Level, &usize)| match level {
        _ if is_by_sample => (level == each(along) && firsts.is_empty()).then_some(Level::Shared),
        Level::Shared => Some(level),
        Level::Each { axis, round: 0 } if axis != along => {
            Some(each(axis - usize::from(axis > along && !scanned.keeps_axis)))
        }
        _ => None,
    };
    let carry = |&level: &Level| matches!(level, Level::Shared | Level::Each { round: 0, .. }).then_some(level);
    sequences.iter().zip(&scanned.axes).map(item).chain(firsts.iter().map(carry)).collect()
}

fn end(is_by_sample: bool, carries: &[Level], nexts: &[Level], results: &[Level]) -> Vec<Option<Level>> {
    let stacked = results.iter().map(|&level| match (level, is_by_sample) {
        (Level::Shared, true) => Some(each(0)),
        (Level::Shared, false) => Some(level),
        (Level::Each { axis, round: 0 }, false) => Some(each(axis + 1)),
        _ => None,
    });
    carries.iter().copied().map(Some).chain(stacked).map(|level| level.filter(|_| carries == nexts)).collect()
}
