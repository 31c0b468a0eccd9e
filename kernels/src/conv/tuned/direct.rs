//! Convolution as an implicit matrix product.
//!
//! The source pixels under a patch of results are copied, with their padding, into a [`Window`] that fits the cache. In
//! it, the taps of one filter row and their channels are adjacent, so the product reads its left operand straight from
//! the window: overlapping rows stand in for an im2col matrix.

use std::ops::Range;

use super::correlation::{Correlation, Sweep};
use super::filters::read_taps;
use super::window::{Patch, Span, Window};
use super::{MOVE_WORK, Partials, narrow};
use crate::matmul::tuned::pieces_for;
use crate::product::{Finish, Left, Lookahead, Matrix, Output, Product, Right, Strides, Walk, lanes, panel_width};
use crate::simd::{Vector, dispatch};
use crate::split::even_part;
use crate::threads::disjoint::Disjoint;
use crate::threads::workspace::LINE;
use crate::{Engine, Store};

/// The elements of the filters that should stay in the level 2 cache together.
const FILTER_BUDGET: usize = 64 << 10;
/// The elements of a patch that should stay in the level 1 cache.
const PATCH_BUDGET: usize = 6 << 10;

pub struct Direct<'a> {
    engine: &'a Engine,
    correlation: &'a Correlation,
    /// The most outputs in a block, and the blocks of all groups.
    block_outputs: usize,
    blocks: usize,
    /// How many patches an image has down and across. One that is cut across has a patch for each row.
    patches_down: usize,
    patches_across: usize,
    window_len: usize,
    pieces: usize,
}

/// Some outputs of one group.
struct Block {
    group: usize,
    outputs: Range<usize>,
    source_channels: Range<usize>,
    first_target_channel: usize,
}

impl<'a> Direct<'a> {
    pub fn new(engine: &'a Engine, correlation: &'a Correlation) -> Self {
        let Correlation { batch, height, width, groups, inputs, outputs, .. } = *correlation;
        let (lanes, panel, depth) = (lanes(engine.isa()), panel_width(engine.isa()), correlation.depth());
        let work = (correlation.pixels() * groups * outputs.max(lanes)).saturating_mul(depth + MOVE_WORK);
        let pieces = pieces_for(engine, work);

        let most = (FILTER_BUDGET / depth.max(1) / panel * panel).max(panel);
        let most = if most * depth > 2 * FILTER_BUDGET { 2 * lanes } else { most };
        let block_outputs = outputs.min(most);
        let blocks = groups * outputs.div_ceil(block_outputs);

        let pixels = (PATCH_BUDGET / inputs.max(block_outputs.min(panel))).clamp(96, 384);
        let pixels = pixels.min((correlation.pixels() * blocks).div_ceil(pieces));
        let patches_across = width.count.div_ceil(pixels.max(24));
        let patch_rows = if patches_across > 1 { 1 } else { (pixels / width.count).max(1) };
        let patches_down = height.count.div_ceil(patch_rows);
        let window_rows = Span::new(&height, height.count.div_ceil(patches_down)).len();
        let window_pixels = window_rows.saturating_mul(Span::new(&width, width.count.div_ceil(patches_across)).len());
        // The limit keeps the sum over all threads from overflowing, and no scratch is that long.
        let window_len = (window_pixels.saturating_mul(inputs).min(usize::MAX >> 12) + LINE).next_multiple_of(LINE);
        let pieces = pieces.min(blocks * batch * patches_down * patches_across);
        Self { engine, correlation, block_outputs, blocks, patches_down, patches_across, window_len, pieces }
    }

    fn block(&self, index: usize) -> Block {
        let Correlation { groups, inputs, outputs: count, .. } = *self.correlation;
        let (group, first) = (index / (self.blocks / groups), index % (self.blocks / groups) * self.block_outputs);
        let outputs = first..count.min(first + self.block_outputs);
        let source_channels = group * inputs..(group + 1) * inputs;
        Block { group, outputs, source_channels, first_target_channel: group * count + first }
    }

    fn patches(&self) -> usize {
        self.correlation.batch * self.patches_down * self.patches_across
    }

    fn patch(&self, index: usize) -> Patch {
        let (band, across) = (index / self.patches_across, index % self.patches_across);
        Patch {
            image: band / self.patches_down,
            rows: even_part(self.correlation.height.count, 1, self.patches_down, band % self.patches_down),
            columns: even_part(self.correlation.width.count, 1, self.patches_across, across),
        }
    }

    /// How many products a patch takes, and the taps of a filter row in each: dilated taps are not adjacent.
    fn passes(&self) -> (usize, usize) {
        let Sweep { taps, dilation, .. } = self.correlation.width;
        if dilation == 1 || self.correlation.depth() == 0 { (1, taps) } else { (taps, 1) }
    }

    /// Whether the outputs are at most four and fill less than half a vector, and the inputs at least a whole one.
    fn is_narrow(&self) -> bool {
        let (Correlation { inputs, outputs, .. }, lanes) = (*self.correlation, lanes(self.engine.isa()));
        outputs <= 4 && 2 * outputs < lanes && inputs >= lanes && self.correlation.depth() > 0
    }

    /// The elements of a block's packed filters.
    fn filter_len(&self) -> usize {
        Right::packed_len(self.engine.isa(), self.correlation.depth(), self.block_outputs).next_multiple_of(LINE)
    }

    pub fn filters_len(&self) -> usize {
        self.blocks * self.filter_len()
    }

    pub fn correlate_scratch(&self) -> usize {
        self.engine.workers(self.pieces) * self.window_len
    }

    /// Packs each block's filters as a matrix of `[tap rows · tap columns · inputs, outputs]`, or narrow ones as its
    /// transpose.
    pub fn pack_filters(&self, weight: &[f32], filters: &mut [f32]) {
        let filter_len = self.filter_len();
        let chunk_blocks = self.blocks.div_ceil(pieces_for(self.engine, 4 * MOVE_WORK * filters.len()));
        self.engine.parallel_chunks(filters, chunk_blocks * filter_len, |chunk, filters| {
            for (index, filter) in (chunk * chunk_blocks..).zip(filters.chunks_exact_mut(filter_len)) {
                let block = self.block(index);
                self.pack_block(&weight[block.group * self.correlation.group_stride..], block.outputs, filter);
                self.engine.multiplier().round_all(filter);
            }
        });
    }

    /// `weight` starts at the block's group.
    fn pack_block(&self, weight: &[f32], outputs: Range<usize>, filter: &mut [f32]) {
        let Correlation { width, inputs, input_stride, output_stride, weight_taps, .. } = *self.correlation;
        let (isa, depth) = (self.engine.isa(), self.correlation.depth());
        let panel_width = Right::packed_width(isa, outputs.len());
        if self.is_narrow() {
            for (output, line) in outputs.zip(filter.chunks_exact_mut(depth)) {
                for (tap, line) in line.chunks_exact_mut(inputs).enumerate() {
                    let start =
                        output * output_stride + self.correlation.weight_tap(tap / width.taps, tap % width.taps);
                    line.iter_mut()
                        .enumerate()
                        .for_each(|(input, value)| *value = weight[start + input * input_stride]);
                }
            }
        } else if weight_taps == 1 {
            let weight = Matrix { values: weight, strides: Strides { row: input_stride, column: output_stride } };
            weight.at(0, outputs.start).copy_to_panels(isa, depth, outputs.len(), panel_width, filter);
        } else {
            dispatch!(isa, |simd| for input in 0..inputs {
                for first in (0..outputs.len()).step_by(lanes(isa)) {
                    let start = first / panel_width * depth * panel_width + first % panel_width;
                    read_taps(
                        simd,
                        self.correlation,
                        weight,
                        (input, outputs.start + first..outputs.end),
                        #[inline(always)]
                        |tap, vector| vector.store(&mut filter[start + (tap * inputs + input) * panel_width..]),
                    );
                }
            });
        }
    }

    pub fn correlate(&self, source: &[f32], filters: &[f32], finish: Finish, target: &mut [f32], windows: &mut [f32]) {
        let (Correlation { height, width, target_channels, .. }, target) = (*self.correlation, Disjoint::new(target));
        let rows_follow_on = height.target_step == 1 && width.count == width.target_len;
        self.engine.parallel_with_scratch(self.pieces, windows, self.window_len, |piece, buffer| {
            for item in even_part(self.blocks * self.patches(), 1, self.pieces, piece) {
                let (index, patch) = (item / self.patches(), self.patch(item % self.patches()));
                let (block, filter) = (self.block(index), &filters[index * self.filter_len()..]);
                let lookahead = Lookahead::default();
                let window = Window::new(
                    self.engine.multiplier(),
                    self.correlation,
                    source,
                    &block.source_channels,
                    &patch,
                    buffer,
                    &lookahead,
                );
                if self.patches() <= 2 {
                    lookahead.add_run(filter.as_ptr().wrapping_add(self.filter_len()), self.filter_len());
                }
                let band_rows = if rows_follow_on { patch.rows.len() } else { 1 };
                for row in patch.rows.clone().step_by(band_rows) {
                    let channel = block.first_target_channel;
                    let offset = self.correlation.target_offset(patch.image, row, patch.columns.start) + channel;
                    let (pixels, stride) = (band_rows * patch.columns.len(), width.target_step * target_channels);
                    // SAFETY: items differ in their pixels or in their channels.
                    let output = unsafe { Output::shared(&target, offset, pixels, block.outputs.len(), stride) };
                    let skip = if height.taps == 0 { 0 } else { (row - patch.rows.start) * window.results.jump };
                    let window = Window { values: &window.values[skip..], ..window };
                    self.correlate_window(window, filter, finish.at(offset, channel), output);
                }
            }
        });
    }

    fn correlate_window(&self, window: Window, filter: &[f32], finish: Finish, mut output: Output) {
        let (isa, inputs, depth) = (self.engine.isa(), self.correlation.inputs, self.correlation.depth());
        if self.is_narrow() {
            return narrow::correlate(isa, window, inputs, filter, finish, output);
        }
        let filter = Right::packed(isa, filter, depth, output.columns());
        let ((passes, taps), input_step) = (self.passes(), filter.depth.step);
        for pass in 0..passes {
            let left = Left {
                values: &window.values[pass * window.taps.step..],
                run_rows: window.patch_columns,
                rows: window.results,
                depth: Walk { step: 1, jump: window.taps.jump },
            };
            let right = Right {
                values: &filter.values[pass * inputs * input_step..],
                depth: Walk { step: input_step, jump: window.tap_columns * inputs * input_step },
                ..filter
            };
            let output = output.rows_part(0..output.rows());
            let product = Product {
                left,
                right,
                runs: window.tap_rows,
                run_len: taps * inputs,
                lookahead: Some(window.lookahead),
            };
            product.run(self.engine.multiplier().of_rounded(), finish.term(pass == 0, pass + 1 == passes), output);
        }
    }

    /// As few shares of the patches as, with the blocks, keep all threads level.
    pub fn partials(&self) -> Partials {
        let is_level = |&count: &usize| {
            let items = count * self.blocks;
            items.next_multiple_of(self.pieces) * 7 <= items * 8
        };
        let count = (1..self.pieces).find(is_level).unwrap_or(self.pieces).min(self.patches());
        Partials::new(self.correlation, count, self.engine.workers(self.pieces) * self.window_len)
    }

    /// Leaves partial weight gradients in the scratch: each is `windowᵀ · dy`, summed over a share of the patches.
    pub fn weight_gradient(&self, x: &[f32], dy: &[f32], scratch: &mut [f32]) -> Partials {
        let Correlation { target_channels, .. } = *self.correlation;
        let partials = self.partials();
        let (sums, windows) = scratch.split_at_mut(partials.count * partials.len);
        let sums = Disjoint::new(sums);
        self.engine.parallel_with_scratch(self.pieces, windows, self.window_len, |piece, buffer| {
            for item in even_part(partials.count * self.blocks, 1, self.pieces, piece) {
                let (share, block) = (item / self.blocks, self.block(item % self.blocks));
                let (offset, outputs) = (share * partials.len + block.first_target_channel, block.outputs.len());
                // SAFETY: items differ in their partial result or in their channels.
                let mut sum =
                    unsafe { Output::shared(&sums, offset, self.correlation.depth(), outputs, target_channels) };
                for (done, patch) in even_part(self.patches(), 1, partials.count, share).enumerate() {
                    let patch = self.patch(patch);
                    let offset = self.correlation.target_offset(patch.image, patch.rows.start, patch.columns.start);
                    let dy = &dy[offset + block.first_target_channel..];
                    let store = if done == 0 { Store::Overwrite } else { Store::Add };
                    let (lookahead, dy_len) =
                        (Lookahead::default(), patch.rows.len() * patch.columns.len() * target_channels);
                    if self.blocks == 1 {
                        lookahead.add_run(dy.as_ptr().wrapping_add(dy_len), dy_len);
                    }
                    self.add_window(
                        Window::new(
                            self.engine.multiplier(),
                            self.correlation,
                            x,
                            &block.source_channels,
                            &patch,
                            buffer,
                            &lookahead,
                        ),
                        patch.rows.len(),
                        dy,
                        store,
                        &mut sum,
                    );
                }
            }
        });
        partials
    }

    fn add_window(&self, window: Window, patch_rows: usize, dy: &[f32], store: Store, sum: &mut Output) {
        let (isa, Correlation { inputs, target_channels, .. }) = (self.engine.isa(), *self.correlation);
        let depth = Walk { step: target_channels, jump: window.patch_columns * target_channels };
        let right = Right { depth, ..Right::in_place(isa, dy, 0) };
        // The rows of the product are the taps and inputs. Dilated taps need the jump, so each filter row goes alone.
        let row_len = window.tap_columns * inputs;
        let (passes, run_rows, jump) = match self.passes() {
            (1, _) => (1, row_len, window.taps.jump),
            _ => (window.tap_rows, inputs, window.taps.step),
        };
        let rows = sum.rows() / passes;
        for pass in 0..passes {
            let values = &window.values[pass * window.taps.jump..];
            let left = Left { values, run_rows, rows: Walk { step: 1, jump }, depth: window.results };
            let product = Product {
                left,
                right,
                runs: patch_rows,
                run_len: window.patch_columns,
                lookahead: Some(window.lookahead),
            };
            product.run(self.engine.multiplier(), Finish::plain(store), sum.rows_part(pass * rows..(pass + 1) * rows));
        }
    }
}
