//! The statistics of a large batch, added up from those of its micro-batches.

use super::pooling::Pooling;
use super::{Form, Results, no_large_batch};
use crate::Result;

/// The running totals of a pooled loss's statistics. The memory is reused from step to step.
#[derive(Clone, Default)]
pub(crate) struct Totals {
    /// One total for each statistic of the pooling, in the same order.
    all: Vec<Total>,
}

#[derive(Clone, Default)]
struct Total {
    /// `Σ d s` for each element, and after them `Σ d`, where `d` is a micro-batch's denominator. Empty before the first.
    sums: Vec<f64>,
    /// The denominator `d` of each micro-batch.
    weights: Vec<f64>,
    /// The two inputs of the pooled graph.
    inputs: [Vec<f32>; 2],
}

impl Totals {
    pub fn clear(&mut self) {
        for total in &mut self.all {
            total.sums.clear();
            total.weights.clear();
        }
    }

    /// Adds the statistics of this `round` from the next micro-batch, which has no samples if it `is_empty`.
    pub fn add(&mut self, pooling: &Pooling, round: usize, results: Results<'_>, is_empty: bool) -> Result<()> {
        self.all.resize_with(pooling.statistics.len(), Total::default);
        for (statistic, total) in pooling.statistics.iter().zip(&mut self.all).filter(|(own, _)| own.round == round) {
            let weight = if is_empty { 0.0 } else { statistic.form.weight(results)? };
            let count = results.plan.counts[statistic.value];
            if total.weights.iter().all(|&earlier| earlier == 0.0) {
                total.sums.resize(count + 1, 0.0);
            }
            total.weights.push(weight);
            // The mean of no samples may be NaN.
            if weight != 0.0 {
                if count + 1 != total.sums.len() {
                    return Err(no_large_batch("a sum over the samples has other sizes in each micro-batch"));
                }
                let terms = results.floats(statistic.value)?.map(|value| weight * f64::from(value)).chain([weight]);
                total.sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
        }
        Ok(())
    }

    /// Ends a round. `sum` adds numbers up over the ranks that share the batch.
    pub fn close(&mut self, pooling: &Pooling, round: usize, sum: impl Fn(&mut [f64]) -> Result<()>) -> Result<()> {
        let mut due = pooling.statistics.iter().zip(&mut self.all).filter(|(statistic, _)| statistic.round == round);
        due.try_for_each(|(_, total)| sum(&mut total.sums))
    }

    /// Whether all that has been added is finite.
    pub fn are_finite(&self) -> bool {
        self.all.iter().flat_map(|total| &total.sums).all(|sum| sum.is_finite())
    }

    /// The added inputs of the pooled graph, in their order, for the micro-batch `batch` of this rank and `batches` on
    /// all ranks. `counts` has the number of elements of each value. A total that is not known yet is 0.
    pub fn inputs(
        &mut self,
        pooling: &Pooling,
        counts: &[usize],
        (batch, batches): (usize, f64),
    ) -> impl Iterator<Item = &[u8]> + use<'_> {
        for (statistic, Total { sums, weights, inputs: [total, factor] }) in
            pooling.statistics.iter().zip(&mut self.all)
        {
            let (&all, sums) = sums.split_last().unwrap_or((&0.0, &[]));
            let divisor = if statistic.form == Form::Sum || all == 0.0 { 1.0 } else { all };
            let (count, share) = (counts[statistic.value], weights.get(batch).map_or(0.0, |own| own / divisor));
            total.clear();
            total.extend(sums.iter().map(|sum| (sum / divisor) as f32));
            total.resize(count, 0.0);
            factor.clear();
            factor.resize(count, (batches * share) as f32);
        }
        self.all.iter().flat_map(|total| &total.inputs).map(|values| bytemuck::cast_slice(values))
    }
}
