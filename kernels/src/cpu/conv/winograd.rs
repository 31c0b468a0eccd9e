//! 3×3 convolution by Winograd's method: 36 multiplications for a tile of 4×4 results, in place of 144.
//!
//! A batch of tiles is [transformed](super::transforms) into 36 planes of `[tiles, inputs]`. Each plane is multiplied
//! by its own `[inputs, outputs]` matrix of transformed filters, and the products are transformed back. The weight
//! gradient is the transpose of that map: it multiplies the planes of `x` and of `dy`, and transforms the sums back.

use std::ops::Range;

use super::correlation::{Correlation, Sweep};
use super::transforms::{Filter, FilterGradient, Results, ResultsGradient, Source, Transform};
use super::{MOVE_WORK, Partials};
use crate::cpu::disjoint::Disjoint;
use crate::cpu::matmul::{even_blocks, even_part, pieces_for};
use crate::cpu::product::{Finish, Matrix, Output, Product, Right};
use crate::cpu::simd::{MAX_LANES, Simd, Vector, dispatch};
use crate::cpu::workspace::LINE;
use crate::{Engine, Store};

const PLANES: usize = 36;
/// With fewer channels, the transforms cost more than the products save.
const FEWEST_CHANNELS: usize = 12;
/// Transformed filters are four times as large as the weight, and pay only while the caches hold them.
const MOST_FILTERS: usize = 128 * 128;
const MOST_CHANNELS: usize = 512;
/// Fewer tiles do not repay the transform of the filters.
const FEWEST_TILES: usize = 32;
/// How many tiles are transformed together: enough rows for a product, and few enough for the caches.
const BATCH_TILES: usize = 24;
const GRADIENT_BATCH_TILES: usize = 32;
/// The most sums that a thread keeps in each plane of the weight gradient.
const GRADIENT_SUMS: usize = 2048;
/// Stands in for a pixel outside the image.
static ZEROS: [f32; MOST_CHANNELS] = [0.0; MOST_CHANNELS];

pub struct Winograd<'a> {
    engine: &'a Engine,
    correlation: &'a Correlation,
    tiles_down: usize,
    tiles_across: usize,
    tiles: usize,
    pieces: usize,
}

/// The shape of each of 36 matrices that lie one after the other.
#[derive(Clone, Copy)]
struct Planes {
    row_stride: usize,
    stride: usize,
}

impl Planes {
    fn new(rows: usize, columns: usize) -> Self {
        let row_stride = columns.next_multiple_of(LINE);
        // An odd number of cache lines, so that the 36 values of a tile do not compete for one set of the cache.
        Self { row_stride, stride: (rows * row_stride) | LINE }
    }

    fn len(self) -> usize {
        PLANES * self.stride
    }

    /// Panics unless `values` has a vector at `offset` in every plane.
    #[inline(always)]
    fn assert_vector(self, values: &[f32], offset: usize, lanes: usize) {
        assert!((PLANES - 1) * self.stride + offset + lanes <= values.len());
    }

    /// Transforms a square of vectors into the planes, at this row and column of each.
    #[inline(always)]
    fn scatter<S: Simd, T: Transform<SIDE, 6>, const SIDE: usize>(
        self,
        simd: S,
        values: &mut [f32],
        (row, column): (usize, usize),
        read: impl Fn(usize, usize) -> S::Vector,
    ) {
        let offset = row * self.row_stride + column;
        self.assert_vector(values, offset, S::LANES);
        let mut target = values[offset..].as_mut_ptr();
        T::square(
            simd,
            read,
            #[inline(always)]
            |_, _, vector| {
                // SAFETY: checked above for each of the 36 planes, which are written in order.
                unsafe { vector.write(target) };
                target = target.wrapping_add(self.stride);
            },
        );
    }

    /// Transforms the vectors at this row and column of each plane into a square.
    #[inline(always)]
    fn gather<S: Simd, T: Transform<6, SIDE>, const SIDE: usize>(
        self,
        simd: S,
        values: &[f32],
        (row, column): (usize, usize),
        write: impl FnMut(usize, usize, S::Vector),
    ) {
        let offset = row * self.row_stride + column;
        self.assert_vector(values, offset, S::LANES);
        T::square(
            simd,
            #[inline(always)]
            // SAFETY: checked above for each of the 36 planes.
            |i, j| unsafe { simd.read(values.as_ptr().add(offset + (6 * i + j) * self.stride)) },
            write,
        );
    }
}

/// Channels-last images, and the pixel where the square of each one's first tile starts.
struct Images<'a> {
    values: &'a [f32],
    height: usize,
    width: usize,
    channels: usize,
    start: (isize, isize),
}

impl<'a> Winograd<'a> {
    /// `None` if the method does not apply, or would be slower.
    pub fn new(engine: &'a Engine, correlation: &'a Correlation) -> Option<Self> {
        let Correlation { batch, height, width, groups, inputs, outputs, .. } = *correlation;
        let applies = |sweep: Sweep| (sweep.taps, sweep.stride, sweep.dilation, sweep.target_step) == (3, 1, 1, 1);
        let (tiles_down, tiles_across) = (height.count.div_ceil(4), width.count.div_ceil(4));
        let tiles = batch * tiles_down * tiles_across;
        let pays = [inputs, outputs].iter().all(|count| (FEWEST_CHANNELS..=MOST_CHANNELS).contains(count))
            && inputs * outputs <= MOST_FILTERS
            && tiles >= FEWEST_TILES
            && 2 * correlation.pixels() >= 16 * tiles;
        (groups == 1 && applies(height) && applies(width) && pays).then(|| {
            let pieces = pieces_for(engine, tiles * PLANES * inputs * outputs);
            Self { engine, correlation, tiles_down, tiles_across, tiles, pieces }
        })
    }

    /// The image, row and column of the first result of each tile.
    #[inline(always)]
    fn corners(&self, tiles: Range<usize>) -> impl Iterator<Item = (usize, usize, usize)> {
        let (down, across) = (self.tiles_down, self.tiles_across);
        let first = (tiles.start / across / down, tiles.start / across % down * 4, tiles.start % across * 4);
        let next = move |&(image, row, column): &_| match (row + 4 < 4 * down, column + 4 < 4 * across) {
            (_, true) => Some((image, row, column + 4)),
            (true, false) => Some((image, row + 4, 0)),
            (false, false) => Some((image + 1, 0, 0)),
        };
        std::iter::successors(Some(first), next).take(tiles.len())
    }

    fn source<'s>(&self, values: &'s [f32]) -> Images<'s> {
        let Correlation { height, width, inputs, .. } = *self.correlation;
        let start = (height.start, width.start);
        Images { values, height: height.source_len, width: width.source_len, channels: inputs, start }
    }

    /// Transforms some channels of the square under each tile into a row of the planes.
    #[inline(always)]
    fn transform_tiles<S: Simd, T: Transform<SIDE, 6>, const SIDE: usize>(
        &self,
        simd: S,
        images: &Images,
        tiles: Range<usize>,
        channels: Range<usize>,
        (planes, values): (Planes, &mut [f32]),
    ) {
        assert!(channels.end <= images.channels && images.channels <= MOST_CHANNELS);
        let row_len = images.width * images.channels;
        for (index, (image, top, left)) in self.corners(tiles).enumerate() {
            let image = &images.values[image * images.height * row_len..][..images.height * row_len];
            let mut pixels = [[ZEROS.as_ptr(); SIDE]; SIDE];
            for (i, pixels) in pixels.iter_mut().enumerate() {
                let row = (top + i).wrapping_add_signed(images.start.0);
                for (j, pixel) in pixels.iter_mut().enumerate() {
                    let column = (left + j).wrapping_add_signed(images.start.1);
                    if row < images.height && column < images.width {
                        *pixel = image.as_ptr().wrapping_add(row * row_len + column * images.channels);
                    }
                }
            }
            for channel in channels.clone().step_by(S::LANES) {
                let count = S::LANES.min(channels.end - channel);
                planes.scatter::<S, T, SIDE>(
                    simd,
                    values,
                    (index, channel - channels.start),
                    #[inline(always)]
                    // SAFETY: each pointer is to a pixel of the image or to the zeros, and both have these channels.
                    |i, j| unsafe { simd.read_partial(pixels[i][j].add(channel), count) },
                );
            }
        }
    }

    fn transform_source(
        &self,
        source: &[f32],
        tiles: Range<usize>,
        channels: Range<usize>,
        planes: (Planes, &mut [f32]),
    ) {
        let images = self.source(source);
        dispatch!(self.engine.isa(), |simd| self
            .transform_tiles::<_, Source, 6>(simd, &images, tiles, channels, planes));
    }

    fn filter_planes(&self) -> Planes {
        Planes::new(self.correlation.inputs, self.correlation.outputs)
    }

    /// How many tiles are transformed together, and their planes, which have room for the inputs or the outputs.
    fn tile_planes(&self) -> (usize, Planes) {
        let batch = BATCH_TILES.min(self.tiles.div_ceil(self.pieces));
        (batch, Planes::new(batch, self.correlation.inputs.max(self.correlation.outputs)))
    }

    pub fn correlate_scratch(&self) -> usize {
        self.filter_planes().len() + self.engine.workers(self.pieces) * (PLANES + 1) * self.tile_planes().1.stride
    }

    fn transform_filters(&self, weight: &[f32], filters: &mut [f32]) {
        let Correlation { inputs, outputs, output_stride, .. } = *self.correlation;
        let (planes, pieces) = (self.filter_planes(), pieces_for(self.engine, MOVE_WORK * filters.len()));
        let filters = Disjoint::new(filters);
        self.engine.parallel(pieces, |piece| {
            for input in even_part(inputs, 1, pieces, piece) {
                let taps: [_; 9] =
                    std::array::from_fn(|tap| self.correlation.weight_offset(0, tap / 3, tap % 3, input));
                // SAFETY: each input has its own row in every plane.
                let mut rows = unsafe {
                    Output::shared(&filters, input * planes.row_stride, PLANES, planes.row_stride, planes.stride)
                };
                for first in (0..outputs).step_by(MAX_LANES) {
                    let mut filter = [[0.0; MAX_LANES]; 9];
                    for (lane, output) in (first..outputs).take(MAX_LANES).enumerate() {
                        for (values, tap) in filter.iter_mut().zip(taps) {
                            values[lane] = weight[output * output_stride + tap];
                        }
                    }
                    dispatch!(self.engine.isa(), |simd| transform_filter(simd, &filter, &mut rows, first));
                }
            }
        });
    }

    pub fn correlate(&self, source: &[f32], weight: &[f32], finish: Finish, target: &mut [f32], scratch: &mut [f32]) {
        let (isa, inputs) = (self.engine.isa(), self.correlation.inputs);
        let (filter_planes, (batch, planes)) = (self.filter_planes(), self.tile_planes());
        let (filters, rest) = scratch.split_at_mut(filter_planes.len());
        self.transform_filters(weight, filters);
        let (filters, target) = (&*filters, Disjoint::new(target));
        self.engine.parallel_with_scratch(self.pieces, rest, (PLANES + 1) * planes.stride, |piece, values| {
            let share = even_part(self.tiles, 1, self.pieces, piece);
            for first in share.clone().step_by(batch) {
                // The source's planes start one plane in, so that each product replaces the previous one's operand.
                let tiles = first..share.end.min(first + batch);
                self.transform_source(source, tiles.clone(), 0..inputs, (planes, &mut values[planes.stride..]));
                for plane in 0..PLANES {
                    let (products, operands) = values[plane * planes.stride..].split_at_mut(planes.stride);
                    let filter =
                        Right::in_place(isa, &filters[plane * filter_planes.stride..], filter_planes.row_stride);
                    let output = Output::new(products, tiles.len(), filter_planes.row_stride, planes.row_stride);
                    let product = Product::new(Matrix::with_rows(operands, planes.row_stride), filter, inputs);
                    product.run(isa, Finish::plain(Store::Overwrite), output);
                }
                // SAFETY: each tile belongs to one piece.
                dispatch!(isa, |simd| unsafe { self.store_tiles(simd, planes, values, tiles, finish, &target) });
            }
        });
    }

    /// # Safety
    /// Nothing else may use the results of these tiles.
    #[inline(always)]
    unsafe fn store_tiles<S: Simd>(
        &self,
        simd: S,
        planes: Planes,
        values: &[f32],
        tiles: Range<usize>,
        finish: Finish,
        target: &Disjoint,
    ) {
        let Correlation { height, width, outputs, .. } = *self.correlation;
        for (index, (image, top, left)) in self.corners(tiles).enumerate() {
            let corner = self.correlation.target_offset(image, top, left);
            let (rows, columns) = ((height.count - top).min(4), (width.count - left).min(4));
            for channel in (0..outputs).step_by(S::LANES) {
                let (mut results, count) = ([[simd.zero(); 4]; 4], S::LANES.min(outputs - channel));
                planes.gather::<S, Results, 4>(
                    simd,
                    values,
                    (index, channel),
                    #[inline(always)]
                    |i, j, vector| results[i][j] = vector,
                );
                for (i, results) in results[..rows].iter().enumerate() {
                    for (j, &result) in results[..columns].iter().enumerate() {
                        let offset = corner + (i * width.target_len + j) * outputs + channel;
                        // SAFETY: the pixel is in the tile, which the caller owns.
                        finish.store_vector(simd, result, offset, channel, unsafe {
                            target.slice(offset..offset + count)
                        });
                    }
                }
            }
        }
    }

    /// How the weight gradient is cut: each piece sums a share of the tiles for a block of the inputs.
    fn gradient_plan(&self) -> GradientPlan {
        let Correlation { inputs, outputs, .. } = *self.correlation;
        let shares = self.pieces.min(self.tiles / FEWEST_TILES);
        let most_inputs = (GRADIENT_SUMS / outputs / LINE * LINE).max(LINE);
        let blocks = inputs.div_ceil(most_inputs).max(self.pieces / shares).min(inputs.div_ceil(LINE));
        let (block_inputs, batch) = (even_part(inputs, LINE, blocks, 0).len(), GRADIENT_BATCH_TILES);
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
                    self.transform_source(x, tiles.clone(), block.clone(), (plan.x, x_values));
                    let planes = (plan.dy, &mut *dy_values);
                    dispatch!(isa, |simd| self.transform_tiles::<_, ResultsGradient, 4>(
                        simd,
                        &dy,
                        tiles,
                        0..outputs,
                        planes
                    ));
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
                        Product::new(left, right, batch.len()).run(isa, finish, sum);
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

/// Transforms the taps of some outputs into the columns from `first` on, with a row for each plane.
#[inline(always)]
fn transform_filter<S: Simd>(simd: S, filter: &[[f32; MAX_LANES]; 9], rows: &mut Output, first: usize) {
    for lane in (0..MAX_LANES).step_by(S::LANES) {
        Filter::square(
            simd,
            #[inline(always)]
            |i, j| simd.load(&filter[3 * i + j][lane..]),
            #[inline(always)]
            |i, j, vector| vector.store(&mut rows.row(6 * i + j)[first + lane..]),
        );
    }
}

/// Transforms one row of the summed planes into a matrix of `[taps, outputs]`.
#[inline(always)]
fn store_filter_gradient<S: Simd>(simd: S, planes: Planes, sums: &[f32], row: usize, mut taps: Output) {
    for output in (0..taps.columns()).step_by(S::LANES) {
        planes.gather::<S, FilterGradient, 3>(
            simd,
            sums,
            (row, output),
            #[inline(always)]
            |i, j, vector| vector.store_partial(&mut taps.row(3 * i + j)[output..]),
        );
    }
}
