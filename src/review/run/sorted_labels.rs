//! Batches that come one class after the other, as those of a sorted file do if nothing shuffles them.

use foldhash::HashSet;

use super::Batch;
use crate::lint::Lint;
use crate::review::log::Log;

/// For how many steps and how many classes the labels are followed at most.
const MOST_STEPS: usize = 1024;
const MOST_CLASSES: usize = 224;

/// Follows the labels of the first steps. It stops at the first label that comes back after another, which in shuffled
/// data is among the first few.
#[derive(Default)]
pub(in crate::review) struct SortedLabels {
    is_watching: bool,
    seen: HashSet<u32>,
    steps: usize,
    samples: f64,
    /// The latest label, how often it has come in a row, and the sum of the squares of all such runs.
    run: Option<(u32, f64)>,
    squares: f64,
}

impl SortedLabels {
    pub fn prepare(&mut self) {
        self.is_watching = true;
        self.seen.reserve(MOST_CLASSES);
    }

    pub fn is_watching(&self) -> bool {
        self.is_watching
    }

    pub fn add(&mut self, batch: &Batch<'_>, log: &mut Log) {
        self.steps += 1;
        let labels = batch.labels.filter(|_| self.is_watching && self.steps <= MOST_STEPS);
        self.is_watching = labels.is_some_and(|labels| labels.values().all(|label| self.extend(label.to_bits())));
        let Some(labels) = labels.filter(|_| self.is_watching) else { return };
        // This is how often the label would change if the same samples were shuffled. Two steps are too few, since a
        // discriminator may take one on real samples and one on made ones.
        let (expected, changes) = (self.samples - self.squares / self.samples, self.seen.len() as f64 - 1.0);
        if self.steps >= 3 && expected >= 12.0 && changes * 3.0 <= expected {
            let message = format_args!(
                "the first {} labels have come one class after the other, so each step unlearns the classes before: \
                 shuffle the samples, as `Loader::shuffle` does",
                self.samples
            );
            log.warn(Lint::SortedLabels, &[labels.origin], message);
            self.is_watching = false;
        }
    }

    /// Counts a label, and says whether all are still in order.
    fn extend(&mut self, label: u32) -> bool {
        let length = self.run.filter(|&(latest, _)| latest == label).map_or(0.0, |(_, length)| length);
        (self.run, self.samples) = (Some((label, length + 1.0)), self.samples + 1.0);
        self.squares += 2.0 * length + 1.0;
        length > 0.0 || (self.seen.len() < MOST_CLASSES && self.seen.insert(label))
    }
}
