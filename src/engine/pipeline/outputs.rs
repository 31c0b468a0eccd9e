//! Puts the outputs of a feed together from those of its micro-batches.

use std::sync::Arc;

use crate::batching::Results;
use crate::engine::Objective;
use crate::graph::ValueId;
use crate::task::TensorType;
use crate::task::layout::ByAxis;
use crate::{ElementType, Result};

/// How an output of a batch follows from those of its micro-batches.
#[derive(Clone)]
pub(crate) enum Joining {
    /// It has a row for each sample.
    Rows,
    /// It is a sum or a mean of `f32` or `i64`, and is weighted as a loss would be.
    Weighted(Arc<Objective>),
    /// It cannot be put together from micro-batches, so it is available only when the batch is not cut.
    Impossible,
}

/// One output that is being put together in host memory. The allocation is reused from one feed to the next.
#[derive(Default)]
pub(super) struct Joined {
    /// `None` unless the latest feed has it.
    pub sizes: Option<ByAxis>,
    words: Vec<u64>,
    len: usize,
    /// How many of the bytes have been filled.
    filled: usize,
    /// The weighted sum of each element so far, and the sum of the weights.
    sums: Vec<f64>,
    weight: f64,
}

impl Joined {
    pub fn start(&mut self, tensor: &TensorType, sizes: ByAxis) {
        (self.len, self.filled, self.weight) = (tensor.element().bytes_of(sizes.iter().product()), 0, 0.0);
        self.words.resize(self.len.div_ceil(size_of::<u64>()), 0);
        self.sums.clear();
        self.sizes = Some(sizes);
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }

    /// Adds what a micro-batch has computed for `value`.
    pub fn add(&mut self, joining: &Joining, value: ValueId, results: Results<'_>) -> Result<()> {
        let output = results.plan.output(value).expect("the plan was asked for this value");
        let bytes = results.arenas.read(output.region)?;
        let Joining::Weighted(objective) = joining else {
            let start = self.filled;
            self.filled += bytes.len();
            self.bytes_mut()[start..][..bytes.len()].copy_from_slice(bytes);
            return Ok(());
        };
        let share = objective.loss().share(results)?;
        if share.weight == 0.0 {
            // A micro-batch without samples gives a provisional result, which the first one with samples replaces.
            self.sums.is_empty().then(|| self.bytes_mut().copy_from_slice(bytes));
            return Ok(());
        }
        self.sums.resize(bytes.len() / output.element.bytes(), 0.0);
        self.weight = if share.adds { 1.0 } else { self.weight + share.weight };
        let (words, total) = (&mut self.words, self.weight);
        for (index, (sum, term)) in self.sums.iter_mut().zip(bytes.chunks_exact(output.element.bytes())).enumerate() {
            if output.element == ElementType::I64 {
                *sum += share.weight * bytemuck::pod_read_unaligned::<i64>(term) as f64;
                bytemuck::cast_slice_mut(words)[index] = (*sum / total).round() as i64;
            } else {
                *sum += share.weight * f64::from(bytemuck::pod_read_unaligned::<f32>(term));
                bytemuck::cast_slice_mut(words)[index] = (*sum / total) as f32;
            }
        }
        Ok(())
    }
}
