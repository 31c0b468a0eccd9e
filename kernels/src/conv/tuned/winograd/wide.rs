//! Winograd's method for layers with so many filters that their transforms would not fit the caches.
//!
//! Here it is the source that is transformed once, many tiles at a time. Each thread then takes a block of the outputs, and
//! transforms its filters just before it multiplies by them, so that they never travel to memory.

use std::ops::Range;

use super::gradient::store_filter_gradient;
use super::planes::{PLANES, Planes};
use super::transforms::{ResultsGradient, Source};
use super::{Images, MOST_FILTERS, Winograd};
use crate::conv::tuned::correlation::Correlation;
use crate::conv::tuned::filters::write_taps;
use crate::extent::carve;
use crate::product::{Finish, Lookahead, Matrix, Output, Product, Right};
use crate::simd::dispatch;
use crate::split::{even_blocks, even_part};
use crate::threads::disjoint::Disjoint;
use crate::{Store, Target};

/// The channels of a block, of inputs or of outputs.
const BLOCK: usize = 64;
/// The most tiles that are transformed together. The filters are transformed again for each such chunk.
const CHUNK_TILES: usize = 144;

/// How the work on a chunk of tiles is cut.
struct Chunking {
    /// Those of a block of channels, with a row for each tile.
    planes: Planes,
    input_blocks: usize,
    output_blocks: usize,
    /// The pieces that share a block of outputs.
    parts: usize,
}

impl Chunking {
    fn source_len(&self) -> usize {
        self.input_blocks * self.planes.len()
    }

    fn pieces(&self) -> usize {
        self.output_blocks * self.parts
    }
}

fn block(index: usize, channels: usize) -> Range<usize> {
    index * BLOCK..channels.min((index + 1) * BLOCK)
}

impl Winograd<'_> {
    pub fn is_wide(&self) -> bool {
        self.correlation.inputs * self.correlation.outputs > MOST_FILTERS
    }

    pub fn has_wide_gradient(&self) -> bool {
        self.correlation.inputs * self.correlation.outputs > MOST_FILTERS / 4
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        even_blocks(self.tiles, 6, CHUNK_TILES)
    }

    fn cut(&self) -> Chunking {
        let [input_blocks, output_blocks] =
            [self.correlation.inputs, self.correlation.outputs].map(|own| own.div_ceil(BLOCK));
        let tiles = self.chunks().next().map_or(0, |chunk| chunk.len());
        let parts = (1..self.pieces)
            .find(|parts| (parts * output_blocks).next_multiple_of(self.pieces) * 4 <= parts * output_blocks * 5);
        Chunking { planes: Planes::new(tiles, BLOCK), input_blocks, output_blocks, parts: parts.unwrap_or(self.pieces) }
    }

    /// Fills the planes of each block of inputs.
    fn transform_source(&self, cut: &Chunking, source: &[f32], tiles: &Range<usize>, transformed: &mut [f32]) {
        let (planes, transformed) = (cut.planes, Disjoint::new(transformed));
        self.engine.parallel(self.pieces, |piece| {
            let rows = even_part(tiles.len(), 1, self.pieces, piece);
            for index in (0..cut.input_blocks).filter(|_| !rows.is_empty()) {
                let (start, len) = (index * planes.len() + rows.start * BLOCK, rows.len() * BLOCK);
                // SAFETY: each piece has its own rows in every plane.
                let own = unsafe { Output::shared(&transformed, start, PLANES, len, planes.stride) };
                let (tiles, channels) =
                    (tiles.start + rows.start..tiles.start + rows.end, block(index, self.correlation.inputs));
                self.transform_tiles::<Source, 6>(&self.source(source), tiles, channels, (planes, own));
            }
        });
    }

    pub fn wide_scratch(&self) -> usize {
        let cut = self.cut();
        cut.source_len() + self.engine.workers(cut.pieces()) * (Planes::new(BLOCK, BLOCK).len() + cut.planes.len())
    }

    pub fn correlate_wide(
        &self,
        source: &[f32],
        weight: &[f32],
        finish: Finish,
        target: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (isa, Correlation { inputs, outputs, .. }, cut) = (self.engine.isa(), *self.correlation, self.cut());
        let (filter_planes, planes) = (Planes::new(BLOCK, BLOCK), cut.planes);
        let ((transformed, rest), target) = (scratch.split_at_mut(cut.source_len()), Disjoint::new(target));
        for tiles in self.chunks() {
            self.transform_source(&cut, source, &tiles, transformed);
            self.engine.parallel_with_scratch(cut.pieces(), rest, filter_planes.len() + planes.len(), |piece, own| {
                let (channels, rows) =
                    (block(piece / cut.parts, outputs), even_part(tiles.len(), 6, cut.parts, piece % cut.parts));
                if rows.is_empty() {
                    return;
                }
                let [filters, sums] = carve(own, [filter_planes.len(), planes.len()]);
                for (index, own) in (0..cut.input_blocks).map(|index| (index, block(index, inputs))) {
                    self.transform_some_filters(
                        weight,
                        [own.clone(), channels.clone()],
                        (filter_planes, filter_planes.within(filters)),
                    );
                    for plane in 0..PLANES {
                        let left = &transformed[index * planes.len() + plane * planes.stride + rows.start * BLOCK..];
                        let (right, sums) =
                            (&filters[plane * filter_planes.stride..], &mut sums[plane * planes.stride..]);
                        let lookahead = Lookahead::default();
                        [&*sums, left].iter().for_each(|own| {
                            lookahead.add_run(own.as_ptr().wrapping_add(planes.stride), rows.len() * BLOCK)
                        });
                        lookahead.add_run(right.as_ptr().wrapping_add(filter_planes.stride), own.len() * BLOCK);
                        let product =
                            Product::new(Matrix::with_rows(left, BLOCK), Right::in_place(isa, right, BLOCK), own.len());
                        let finish = Finish::plain(Store::Overwrite).term(index == 0, false);
                        product.looking_ahead(&lookahead).run(
                            isa,
                            finish,
                            Output::new(sums, rows.len(), channels.len(), BLOCK),
                        );
                    }
                }
                // SAFETY: each piece has its own tiles or its own channels.
                unsafe {
                    self.store_tiles(
                        (planes, sums),
                        [tiles.start + rows.start..tiles.start + rows.end, channels],
                        finish,
                        &target,
                    )
                };
            });
        }
    }

    /// Those of a thread: the planes of `dy`, those of a block's sums, and its taps.
    fn gradient_lens(cut: &Chunking) -> [usize; 3] {
        [cut.planes.len(), Planes::new(BLOCK, BLOCK).len(), 9 * BLOCK * BLOCK]
    }

    pub fn wide_gradient_scratch(&self) -> usize {
        let cut = self.cut();
        cut.source_len() + self.engine.workers(cut.pieces()) * Self::gradient_lens(&cut).iter().sum::<usize>()
    }

    pub fn wide_gradient(&self, x: &[f32], dy: &[f32], dweight: Target, scratch: &mut [f32]) {
        let (isa, Correlation { height, width, inputs, outputs, .. }) = (self.engine.isa(), *self.correlation);
        let dy = Images { values: dy, height: height.count, width: width.count, channels: outputs, start: (0, 0) };
        let (cut, sum_planes, filters) = (self.cut(), Planes::new(BLOCK, BLOCK), Disjoint::new(dweight.values));
        let ((transformed, rest), planes, lens) =
            (scratch.split_at_mut(cut.source_len()), cut.planes, Self::gradient_lens(&cut));
        for tiles in self.chunks() {
            self.transform_source(&cut, x, &tiles, transformed);
            let store = if tiles.start == 0 { dweight.store } else { Store::Add };
            self.engine.parallel_with_scratch(cut.pieces(), rest, lens.iter().sum(), |piece, own| {
                let (channels, blocks) =
                    (block(piece / cut.parts, outputs), even_part(cut.input_blocks, 1, cut.parts, piece % cut.parts));
                if blocks.is_empty() {
                    return;
                }
                let [gradients, sums, taps] = carve(own, lens);
                self.transform_tiles::<ResultsGradient, 4>(
                    &dy,
                    tiles.clone(),
                    channels.clone(),
                    (planes, planes.within(gradients)),
                );
                for (index, own) in blocks.map(|index| (index, block(index, inputs))) {
                    for plane in 0..PLANES {
                        let [left, right] =
                            [&transformed[index * planes.len()..], gradients].map(|own| &own[plane * planes.stride..]);
                        let lookahead = Lookahead::default();
                        [left, right]
                            .iter()
                            .for_each(|own| lookahead.add_run(own.as_ptr().wrapping_add(planes.stride), planes.stride));
                        let product = Product::new(
                            Matrix::with_rows(left, BLOCK).transposed(),
                            Right::in_place(isa, right, BLOCK),
                            tiles.len(),
                        );
                        let output =
                            Output::new(&mut sums[plane * sum_planes.stride..], own.len(), channels.len(), BLOCK);
                        product.looking_ahead(&lookahead).run(isa, Finish::plain(Store::Overwrite), output);
                    }
                    let start = (channels.start * inputs + own.start) * 9;
                    // SAFETY: each piece has its own outputs or its own inputs.
                    let filters = unsafe { Output::shared(&filters, start, channels.len(), own.len() * 9, inputs * 9) };
                    dispatch!(isa, |simd| {
                        for row in 0..own.len() {
                            let taps = Output::new(&mut taps[row * BLOCK..], 9, channels.len(), own.len() * BLOCK);
                            store_filter_gradient(simd, sum_planes, sums, row, taps);
                        }
                        write_taps(simd, taps, [9, own.len(), BLOCK], store, filters);
                    });
                }
            });
        }
    }
}
