//! 3×3 convolution by Winograd's method: 36 multiplications for a tile of 4×4 results, in place of 144.
//!
//! A batch of tiles is [transformed](transforms) into 36 planes of `[tiles, inputs]`. Each plane is multiplied
//! by its own `[inputs, outputs]` matrix of transformed filters, and the products are transformed back. In a lower
//! precision, pixels and taps are rounded before their transforms, and all that follows is `f32`.

mod gradient;
mod planes;
mod transforms;
mod wide;

use std::ops::Range;

use planes::{PLANES, Planes};
use transforms::{Filter, Results, Source, Transform};

use super::MOVE_WORK;
use super::correlation::{Correlation, Sweep};
use super::filters::read_taps;
use crate::matmul::tuned::pieces_for;
use crate::product::{Finish, Lookahead, Matrix, Output, Product, Right, Round, lanes};
use crate::simd::{Simd, dispatch};
use crate::split::even_part;
use crate::threads::disjoint::Disjoint;
use crate::{Engine, Precision, Store};

/// With fewer channels, the transforms cost more than the products save.
const FEWEST_CHANNELS: usize = 12;
/// Transformed filters are four times as large as the weight, and are all kept only while the caches hold them.
const MOST_FILTERS: usize = 128 * 128;
const MOST_CHANNELS: usize = 2048;
/// Fewer tiles do not repay the transform of the filters.
const FEWEST_TILES: usize = 32;
const FEWEST_WIDE_TILES: usize = 12;
/// How many tiles are transformed together: enough rows for a product, and few enough for the caches.
const BATCH_TILES: usize = 24;
/// Up to this many filters, products are so short that twice as many tiles are needed to repay their start.
const NARROW_FILTERS: usize = 32 * 32;
/// Stands in for a row of a tile's pixels outside the image.
static ZEROS: [f32; 6 * MOST_CHANNELS] = [0.0; 6 * MOST_CHANNELS];

pub struct Winograd<'a> {
    engine: &'a Engine,
    correlation: &'a Correlation,
    tiles_down: usize,
    tiles_across: usize,
    tiles: usize,
    pieces: usize,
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
            && tiles >= if inputs * outputs > MOST_FILTERS { FEWEST_WIDE_TILES } else { FEWEST_TILES }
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

    #[inline(always)]
    fn transform_with<S: Simd, T: Transform<SIDE, 6>, const SIDE: usize, const ROUNDS: bool>(
        &self,
        simd: S,
        images: &Images,
        tiles: Range<usize>,
        channels: Range<usize>,
        (planes, mut values): (Planes, Output),
    ) {
        assert!(channels.end <= images.channels && images.channels <= MOST_CHANNELS);
        let (row_len, precision) = (images.width * images.channels, self.engine.precision());
        for (index, (image, top, left)) in self.corners(tiles).enumerate() {
            let image = &images.values[image * images.height * row_len..][..images.height * row_len];
            let (mut rows, left) = ([ZEROS.as_ptr(); SIDE], left.wrapping_add_signed(images.start.1));
            for (i, start) in rows.iter_mut().enumerate() {
                let row = (top + i).wrapping_add_signed(images.start.0);
                if row < images.height {
                    *start =
                        image.as_ptr().wrapping_add((row * row_len).wrapping_add(left.wrapping_mul(images.channels)));
                }
            }
            for channel in channels.clone().step_by(S::LANES) {
                let count = S::LANES.min(channels.end - channel);
                planes.scatter::<S, T, SIDE>(
                    simd,
                    &mut values,
                    (index, channel - channels.start),
                    #[inline(always)]
                    |j| {
                        let mut column = [simd.zero(); SIDE];
                        if left.wrapping_add(j) < images.width {
                            for (vector, row) in column.iter_mut().zip(rows) {
                                // SAFETY: the pixel is in the image or in the zeros, and both have these channels.
                                *vector = unsafe {
                                    simd.read_partial(row.wrapping_add(j * images.channels + channel), count)
                                };
                                if ROUNDS {
                                    *vector = simd.round_to(precision, *vector);
                                }
                            }
                        }
                        column
                    },
                );
            }
        }
    }

    /// Transforms some channels of the square under each tile into a row of the planes.
    fn transform_tiles<T: Transform<SIDE, 6>, const SIDE: usize>(
        &self,
        images: &Images,
        tiles: Range<usize>,
        channels: Range<usize>,
        planes: (Planes, Output),
    ) {
        let isa = self.engine.isa();
        if self.engine.precision() == Precision::F32 {
            dispatch!(isa, |simd| self.transform_with::<_, T, SIDE, false>(simd, images, tiles, channels, planes));
        } else {
            dispatch!(isa, |simd| self.transform_with::<_, T, SIDE, true>(simd, images, tiles, channels, planes));
        }
    }

    fn filter_planes(&self) -> Planes {
        Planes::new(self.correlation.inputs, self.correlation.outputs)
    }

    /// How many tiles are transformed together, and their planes, which have room for the inputs or the outputs.
    fn tile_planes(&self) -> (usize, Planes) {
        let batch = if self.correlation.inputs * self.correlation.outputs <= NARROW_FILTERS {
            2 * BATCH_TILES
        } else {
            BATCH_TILES
        };
        let batch = batch.min(self.tiles.div_ceil(self.pieces));
        (batch, Planes::new(batch, self.correlation.inputs.max(self.correlation.outputs)))
    }

    pub fn filters_len(&self) -> usize {
        self.filter_planes().len()
    }

    pub fn correlate_scratch(&self) -> usize {
        self.engine.workers(self.pieces) * (PLANES + 1) * self.tile_planes().1.stride
    }

    pub fn transform_filters(&self, weight: &[f32], filters: &mut [f32]) {
        let Correlation { inputs, outputs, .. } = *self.correlation;
        let (planes, pieces) = (self.filter_planes(), pieces_for(self.engine, MOVE_WORK * filters.len()));
        let filters = Disjoint::new(filters);
        self.engine.parallel(pieces, |piece| {
            let own = even_part(inputs, 1, pieces, piece);
            let (start, len) = (own.start * planes.row_stride, own.len() * planes.row_stride);
            // SAFETY: each input has its own row in every plane.
            let rows = unsafe { Output::shared(&filters, start, PLANES, len, planes.stride) };
            self.transform_some_filters(weight, [own, 0..outputs], (planes, rows));
        });
    }

    /// Transforms the filters between some inputs and some outputs into the rows and the columns of the planes.
    fn transform_some_filters(
        &self,
        weight: &[f32],
        [inputs, outputs]: [Range<usize>; 2],
        (planes, mut values): (Planes, Output),
    ) {
        let (isa, precision) = (self.engine.isa(), self.engine.precision());
        dispatch!(isa, |simd| for (row, input) in inputs.enumerate() {
            for first in outputs.clone().step_by(lanes(isa)) {
                let mut taps = [simd.zero(); 9];
                read_taps(
                    simd,
                    self.correlation,
                    weight,
                    (input, first..outputs.end),
                    #[inline(always)]
                    |tap, vector| taps[tap] = simd.round_to(precision, vector),
                );
                planes.scatter::<_, Filter, 3>(
                    simd,
                    &mut values,
                    (row, first - outputs.start),
                    #[inline(always)]
                    |j| [taps[j], taps[3 + j], taps[6 + j]],
                );
            }
        });
    }

    pub fn correlate(&self, source: &[f32], filters: &[f32], finish: Finish, target: &mut [f32], rest: &mut [f32]) {
        let (isa, Correlation { height, width, inputs, outputs, .. }) = (self.engine.isa(), *self.correlation);
        let (filter_planes, (batch, planes), target) =
            (self.filter_planes(), self.tile_planes(), Disjoint::new(target));
        self.engine.parallel_with_scratch(self.pieces, rest, (PLANES + 1) * planes.stride, |piece, values| {
            let share = even_part(self.tiles, 1, self.pieces, piece);
            for first in share.clone().step_by(batch) {
                // The source's planes start one plane in, so that each product replaces the previous one's operand.
                let tiles = first..share.end.min(first + batch);
                self.transform_tiles::<Source, 6>(
                    &self.source(source),
                    tiles.clone(),
                    0..inputs,
                    (planes, planes.within(&mut values[planes.stride..])),
                );
                let lookahead = Lookahead::default();
                self.expect(
                    &lookahead,
                    source.as_ptr(),
                    tiles.end..tiles.end + batch,
                    (height.source_len, width.source_len * inputs),
                    1,
                );
                self.expect(
                    &lookahead,
                    target.as_mut_ptr(),
                    tiles.clone(),
                    (height.target_len, width.target_len * outputs),
                    0,
                );
                for plane in 0..PLANES {
                    let (products, operands) = values[plane * planes.stride..].split_at_mut(planes.stride);
                    let filter =
                        Right::in_place(isa, &filters[plane * filter_planes.stride..], filter_planes.row_stride);
                    let output = Output::new(products, tiles.len(), filter_planes.row_stride, planes.row_stride);
                    let product = Product::new(Matrix::with_rows(operands, planes.row_stride), filter, inputs);
                    product.looking_ahead(&lookahead).run(isa, Finish::plain(Store::Overwrite), output);
                }
                // SAFETY: each tile belongs to one piece.
                unsafe { self.store_tiles((planes, values), [tiles, 0..outputs], finish, &target) };
            }
        });
    }

    /// Transforms the rows and the columns of the planes back into some tiles and some channels of the target.
    ///
    /// # Safety
    /// Nothing else may use those results.
    unsafe fn store_tiles(
        &self,
        planes: (Planes, &[f32]),
        results: [Range<usize>; 2],
        finish: Finish,
        target: &Disjoint,
    ) {
        // SAFETY: the caller's promise.
        dispatch!(self.engine.isa(), |simd| unsafe { self.store_tiles_with(simd, planes, results, finish, target) });
    }

    /// # Safety
    /// As for [`Self::store_tiles`].
    #[inline(always)]
    unsafe fn store_tiles_with<S: Simd>(
        &self,
        simd: S,
        (planes, values): (Planes, &[f32]),
        [tiles, channels]: [Range<usize>; 2],
        finish: Finish,
        target: &Disjoint,
    ) {
        let Correlation { height, width, outputs, .. } = *self.correlation;
        finish.assert_covers(outputs, target.len());
        assert!(channels.end <= outputs);
        for (index, (image, top, left)) in self.corners(tiles).enumerate() {
            let (rows, columns) = ((height.count - top).min(4), (width.count - left).min(4));
            let offset = |i: usize, j: usize| (i * width.target_len + j) * outputs;
            let corner = self.correlation.target_offset(image, top, left);
            assert!(corner + offset(rows - 1, columns - 1) + outputs <= target.len());
            let offsets = [0, 1, 2, 3].map(|j| if j < columns { j * outputs } else { 0 });
            for channel in channels.clone().step_by(S::LANES) {
                let count = S::LANES.min(channels.end - channel);
                planes.gather::<S, Results, 4>(
                    simd,
                    values,
                    (index, channel - channels.start),
                    #[inline(always)]
                    |i, results| {
                        if i < rows {
                            let start = corner + offset(i, 0) + channel;
                            let (finish, target) = (finish.at(start, 0), target.as_mut_ptr().wrapping_add(start));
                            // SAFETY: the pixels are in the tile, which the caller owns and whose end was checked above.
                            unsafe { finish.store_group(simd, results, target, offsets, channel, count) };
                        }
                    },
                );
            }
        }
    }

    /// Lists the rows of some images that these tiles are the first to reach, if they reach `halo` rows further down.
    fn expect(
        &self,
        lookahead: &Lookahead,
        images: *const f32,
        tiles: Range<usize>,
        (height, row_len): (usize, usize),
        halo: usize,
    ) {
        let [start, end] = [tiles.start, tiles.end].map(|tile| {
            let band = tile.min(self.tiles).div_ceil(self.tiles_across);
            band / self.tiles_down * height + height.min(band % self.tiles_down * 4)
        });
        lookahead.add_run(images.wrapping_add((start + halo) * row_len), (end - start) * row_len);
    }
}
