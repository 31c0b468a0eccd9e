//! The weight gradient is the transpose of the map from filters to results: it multiplies the planes of `x` by those
//! of `dy`, sums over the tiles, and transforms the sums back.

use super::planes::{PLANES, Planes};
use super::transforms::{FilterGradient, ResultsGradient, Source};
use super::{FEWEST_TILES, Images, Winograd};
use crate::Store;
use crate::conv::tuned::Partials;
use crate::conv::tuned::correlation::Correlation;
use crate::product::{Finish, Lookahead, Matrix, Output, Product, Right};
use crate::simd::{Simd, Vector, dispatch};
use crate::split::{even_blocks, even_part};
use crate::threads::disjoint::Disjoint;
use crate::threads::workspace::LINE;

/// How many tiles are transformed together, which is the depth of the products.
const BATCH_TILES: usize = 32;
/// The most sums that a thread keeps in each plane of the weight gradient.
const MOST_SUMS: usize = 2048;

struct GradientPlan {
    shares: usize,
    blocks: usize,
    /// How many tiles are transformed together.
    batch: usize,
    x: Planes,
    dy: Planes,
    sums: Planes,
}

impl GradientPlan {
    fn worker_len(&self) -> usize {
        self.x.len() + self.dy.len() + self.sums.len()
    }
}

impl Winograd<'_> {
    /// How the weight gradient is cut: each piece sums a share of the tiles for a block of the inputs.
    fn gradient_plan(&self) -> GradientPlan {
        let Correlation { inputs, outputs, .. } = *self.correlation;
        let shares = self.pieces.min(self.tiles / FEWEST_TILES);
        let most_inputs = (MOST_SUMS / outputs / LINE * LINE).max(LINE);
        let blocks = inputs.div_ceil(most_inputs).max(self.pieces / shares).min(inputs.div_ceil(LINE));
        let (block_inputs, batch) = (even_part(inputs, LINE, blocks, 0).len(), BATCH_TILES);
        GradientPlan {
            shares,
            blocks,
            batch,
            x: Planes::new(batch, block_inputs),
            dy: Planes::new(batch, outputs),
            sums: Planes::new(block_inputs, outputs),
        }
    }

    pub fn partials(&self) -> Partials {
        let plan = self.gradient_plan();
        Partials::new(self.correlation, plan.shares, self.engine.workers(self.pieces) * plan.worker_len())
    }

    /// Leaves partial weight gradients in the scratch.
    pub fn weight_gradient(&self, x: &[f32], dy: &[f32], scratch: &mut [f32]) -> Partials {
        let (isa, Correlation { height, width, inputs, outputs, .. }) = (self.engine.isa(), *self.correlation);
        let (plan, partials) = (self.gradient_plan(), self.partials());
        let dy = Images { values: dy, height: height.count, width: width.count, channels: outputs, start: (0, 0) };
        let (results, rest) = scratch.split_at_mut(partials.count * partials.len);
        let results = Disjoint::new(results);
        self.engine.parallel_with_scratch(self.pieces, rest, plan.worker_len(), |piece, values| {
            let (x_values, values) = values.split_at_mut(plan.x.len());
            let (dy_values, sums) = values.split_at_mut(plan.dy.len());
            for item in even_part(plan.shares * plan.blocks, 1, self.pieces, piece) {
                let share = even_part(self.tiles, 1, plan.shares, item / plan.blocks);
                let block = even_part(inputs, LINE, plan.blocks, item % plan.blocks);
                for batch in even_blocks(share.len(), 1, plan.batch) {
                    let tiles = share.start + batch.start..share.start + batch.end;
                    self.transform_tiles::<Source, 6>(
                        &self.source(x),
                        tiles.clone(),
                        block.clone(),
                        (plan.x, plan.x.within(x_values)),
                    );
                    let planes = (plan.dy, plan.dy.within(dy_values));
                    self.transform_tiles::<ResultsGradient, 4>(&dy, tiles, 0..outputs, planes);
                    let next = share.start + batch.end..share.start + batch.end + batch.len();
                    let lookahead = Lookahead::default();
                    self.expect(
                        &lookahead,
                        x.as_ptr(),
                        next.clone(),
                        (height.source_len, width.source_len * inputs),
                        1,
                    );
                    self.expect(&lookahead, dy.values.as_ptr(), next, (height.count, width.count * outputs), 0);
                    for plane in 0..PLANES {
                        let left =
                            Matrix::with_rows(&x_values[plane * plan.x.stride..], plan.x.row_stride).transposed();
                        let right = Right::in_place(isa, &dy_values[plane * plan.dy.stride..], plan.dy.row_stride);
                        let sum = Output::new(
                            &mut sums[plane * plan.sums.stride..],
                            block.len(),
                            outputs,
                            plan.sums.row_stride,
                        );
                        let finish = Finish::plain(Store::Overwrite).term(batch.start == 0, false);
                        Product::new(left, right, batch.len()).looking_ahead(&lookahead).run(isa, finish, sum);
                    }
                }
                for (row, input) in block.enumerate() {
                    let offset = item / plan.blocks * partials.len + input * outputs;
                    // SAFETY: items differ in their partial result or in their inputs.
                    let taps = unsafe { Output::shared(&results, offset, 9, outputs, inputs * outputs) };
                    dispatch!(isa, |simd| store_filter_gradient(simd, plan.sums, sums, row, taps));
                }
            }
        });
        partials
    }
}

/// Transforms one row of the summed planes into a matrix of `[taps, outputs]`.
#[inline(always)]
pub fn store_filter_gradient<S: Simd>(simd: S, planes: Planes, sums: &[f32], row: usize, mut taps: Output) {
    for output in (0..taps.columns()).step_by(S::LANES) {
        planes.gather::<S, FilterGradient, 3>(
            simd,
            sums,
            (row, output),
            #[inline(always)]
            |i, row| {
                for (j, vector) in row.into_iter().enumerate() {
                    vector.store_partial(&mut taps.row(3 * i + j)[output..]);
                }
            },
        );
    }
}
