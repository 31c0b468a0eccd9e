//! What a checkpoint holds of a trainer's run, beside the session.

use serde::{Deserialize, Serialize};

use super::History;
use super::goal::Goal;
use super::journal::Mark;
use crate::Result;
use crate::error::ensure;

/// The state of a trainer's run. None of it depends on how many ranks share the work.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    pub data: Data,
    pub step: u64,
    /// The epochs that are done, and the samples that are done of the next.
    pub epoch: u64,
    pub samples: usize,
    /// `recent` is the mean loss since it was last added to the history, and `period` since it was last printed.
    pub recent: MeanLoss,
    pub period: MeanLoss,
    pub best: Option<(u64, f64)>,
    /// The goal by which `best` was chosen.
    pub goal: Option<Goal>,
    /// `stale` counts the validations since the best one, and `skipped` the batches passed over since the last good
    /// step.
    pub stale: u64,
    pub skipped: u64,
    /// Whether a validation is due after the last step, and has not succeeded yet.
    #[serde(default)]
    pub is_validating: bool,
    /// What a plateau schedule has seen of the scores.
    #[serde(default)]
    pub plateau: super::plateau::Seen,
    /// The user's own state, as JSON.
    pub own: Option<String>,
    /// How far the folder's journal goes with this checkpoint.
    #[serde(default)]
    pub journal: Mark,
    /// The history so far. It is saved in the journal, but the earliest form of checkpoint holds it here.
    #[serde(default, skip_serializing)]
    pub history: History,
}

impl State {
    /// The step, and the epochs that are done with their fraction.
    pub fn place(&self) -> (u64, f64) {
        (self.step, self.epoch as f64 + self.samples as f64 / self.data.samples as f64)
    }

    /// Replaces the checkpoint's description of the data with `data`. Fails if they differ, unless changes are
    /// `allowed`. Returns the change in words, if there is one.
    pub fn take_data(&mut self, data: Data, allowed: bool) -> Result<Option<String>> {
        let (then, now, fix) =
            (self.data.describe(), data.describe(), "give the same, choose another folder, or `allow_changes`");
        let is_same_order = then == now && self.samples < data.samples;
        let is_same_data = self.data.fingerprint.zip(data.fingerprint).is_none_or(|(then, now)| then == now);
        ensure!(is_same_order || allowed, Setting, "it is of a run on {then}, but this one has {now}: {fix}");
        ensure!(is_same_data || allowed, Setting, "it is of a run on other data, with as many samples: {fix}");
        // If the order of the samples has changed, the saved place in the epoch means nothing, so the epoch starts
        // again.
        (self.data, self.samples) = (data, if is_same_order { self.samples } else { 0 });
        Ok((!is_same_order || !is_same_data).then(|| "other data".to_owned()))
    }
}

/// Describes a loader's data and order. A saved place in an epoch is valid only for the same description.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Data {
    pub samples: usize,
    pub batch: usize,
    pub seed: Option<u64>,
    pub fingerprint: Option<u64>,
}

impl Data {
    pub fn describe(self) -> String {
        let order = self.seed.map_or("in their order".to_owned(), |seed| format!("shuffled with the seed {seed}"));
        format!("{} samples {order}, in batches of {}", self.samples, self.batch)
    }
}

/// The mean loss of some steps, as if they were one batch. Each step is weighted by its loss's denominator, or else by
/// its samples.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct MeanLoss {
    sum: f64,
    pub samples: usize,
    /// The sum of the steps' weights. If it is `None`, the number of samples is used.
    weight: Option<f64>,
}

impl MeanLoss {
    pub fn add(&mut self, loss: f32, samples: usize, denominator: Option<f64>) {
        let weight = denominator.unwrap_or(samples as f64);
        (self.sum, self.weight) = (self.sum + weight * f64::from(loss), Some(self.weight() + weight));
        self.samples += samples;
    }

    /// `None` if no sample has counted.
    pub fn value(&self) -> Option<f64> {
        (self.weight() != 0.0).then(|| self.sum / self.weight())
    }

    fn weight(&self) -> f64 {
        self.weight.unwrap_or(self.samples as f64)
    }
}
