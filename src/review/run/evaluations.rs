//! Compares the data that a session is evaluated on with the data that it has trained on.

use super::Batch;
use super::batch::Rows;
use super::seen_rows::SeenRows;
use crate::error::Origin;
use crate::graph::GraphData;
use crate::graph::rows::{RowSet, row_hash};
use crate::lint::Lint;
use crate::review::log::Log;
use crate::review::probe::typical;

/// How many evaluations are looked at, after the first step and again once all training samples are known.
const EVALUATIONS: usize = 32;

/// How many training batches give the range of the inputs' sizes.
const SIZED_BATCHES: usize = 4;

/// How many times larger or smaller than in training the inputs of an evaluation may be.
const SCALE: f32 = 10.0;

#[derive(Default)]
pub(in crate::review) struct Evaluations {
    seen: SeenRows,
    /// The rows that a standardizer in the graph was fitted on.
    fitted: Vec<(Origin, RowSet)>,
    /// The width of the training rows, and the least and the greatest typical size of a batch of them.
    sizes: Option<(usize, f32, f32)>,
    unsized_batches: usize,
    remaining: usize,
    validation: Option<Validation>,
}

/// The evaluations of a trainer's validation. A validation may score the training samples on purpose, beside the
/// held-out ones. So it is a mistake only if every one of its batches has rows that should not be there.
#[derive(Default)]
struct Validation {
    origin: Origin,
    batches: usize,
    rows: usize,
    /// How many batches have rows that were trained on, and how many such rows there are.
    trained: (usize, usize),
    /// How many batches consist mostly of rows that a standardizer has seen.
    fitted: usize,
}

impl Evaluations {
    pub fn prepare(&mut self, graph: &GraphData) {
        self.seen.prepare();
        (self.fitted, self.unsized_batches, self.remaining) = (graph.fitted.clone(), SIZED_BATCHES, EVALUATIONS);
    }

    pub fn wants_training(&self) -> bool {
        self.seen.is_collecting() || self.unsized_batches > 0
    }

    pub fn wants_evaluation(&self) -> bool {
        self.remaining > 0
    }

    pub fn train_on(&mut self, batch: &Batch<'_>, log: &mut Log) {
        if let Some((rows, size)) =
            batch.features.filter(|_| self.unsized_batches > 0).and_then(|rows| Some((rows, size(rows)?)))
        {
            let (_, least, greatest) = self.sizes.unwrap_or((0, size, size));
            self.sizes = Some((rows.width, least.min(size), greatest.max(size)));
        }
        self.unsized_batches = self.unsized_batches.saturating_sub(1);
        if self.seen.is_collecting() {
            self.seen.add(batch, log);
            self.remaining = if self.seen.is_complete() { EVALUATIONS } else { self.remaining };
        }
    }

    pub fn evaluate_on(&mut self, batch: &Batch<'_>, log: &mut Log) {
        self.remaining -= 1;
        let Some(rows) = batch.features else { return };
        if let Some((size, (_, least, greatest))) = size(rows).zip(self.sizes.filter(|own| own.0 == rows.width))
            && !(least / SCALE..greatest * SCALE).contains(&size)
        {
            let message = format_args!(
                "this input is evaluated on numbers of about {size:.2e}, but was trained on ones of about {greatest:.2e}: \
                 prepare both in the same way"
            );
            log.warn(Lint::EvaluationScale, &[rows.origin], message);
        }
        if !self.seen.is_off() && (self.validation.is_some() || self.seen.is_complete()) {
            self.compare(rows, log);
        }
    }

    fn compare(&mut self, rows: Rows<'_>, log: &mut Log) {
        let (all, mut trained, mut leading, mut fitted) = (rows.each().len(), 0, 0, 0);
        for (position, hash) in rows.each().map(row_hash).enumerate() {
            trained += usize::from(self.seen.has(hash));
            leading += usize::from(trained > position);
            fitted += usize::from(!self.seen.has(hash) && self.fitted.iter().any(|(_, rows)| rows.has(hash)));
        }
        if let Some(own) = self.validation.as_mut().filter(|_| all >= 4) {
            own.origin.clone_from(rows.origin);
            (own.batches, own.rows, own.fitted) =
                (own.batches + 1, own.rows + all, own.fitted + usize::from(fitted * 2 > all));
            own.trained = (own.trained.0 + usize::from(trained > 0), own.trained.1 + trained);
            return;
        }
        // Scoring the training samples is right, and so is scoring all samples. A loop over whole batches leaves the last
        // few training samples out.
        let (fresh, batch, known) = (all - trained, self.seen.batch, self.seen.count());
        let is_remainder = leading == trained && fresh < batch && batch < known;
        if trained >= 4 && trained < known && trained.min(fresh) * 10 >= all && !is_remainder {
            warn_of_overlap(rows.origin, trained, all, log);
        }
        let has_more = self.fitted.iter().any(|(_, rows)| batch == known || rows.count() >= known + batch);
        if fitted >= 4 && fitted * 2 > all && has_more {
            self.warn_of_statistics(log);
        }
    }

    pub fn begin_validation(&mut self) {
        self.validation = Some(Validation::default());
    }

    pub fn end_validation(&mut self, log: &mut Log) {
        let Some(own) = self.validation.take().filter(|own| own.batches > 0) else { return };
        if own.trained.0 == own.batches && own.trained.1 >= 4 && own.trained.1 * 20 >= own.rows {
            warn_of_overlap(&own.origin, own.trained.1, own.rows, log);
        } else if own.fitted == own.batches {
            self.warn_of_statistics(log);
        }
    }

    fn warn_of_statistics(&self, log: &mut Log) {
        let message = format_args!(
            "this standardizer was fitted on samples that the model is now judged by, which flatters its scores: split \
             the data first, and fit it on the training part alone"
        );
        let largest = self.fitted.iter().rev().max_by_key(|(_, rows)| rows.count());
        largest.into_iter().for_each(|(origin, _)| log.warn(Lint::LeakedStatistics, &[origin], message));
    }
}

fn warn_of_overlap(origin: &Origin, trained: usize, all: usize, log: &mut Log) {
    let message = format_args!(
        "at least {trained} of {all} validation samples in this input have also been trained on, which flatters the \
         scores: split the data once with `hold_out`, and train on its first part alone"
    );
    log.warn(Lint::ValidationOverlap, &[origin], message);
}

/// The typical size of some floats, if there are enough of them and not all are 0.
fn size(rows: Rows<'_>) -> Option<f32> {
    const MOST: usize = 1 << 16;
    let is_telling = rows.element.is_float() && rows.each().len() * rows.width >= 16;
    is_telling.then(|| typical(rows.values().take(MOST))).filter(|size| size.is_normal())
}
