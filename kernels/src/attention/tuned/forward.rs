//! The forward pass: each block of queries runs through the keys once.

use super::{QUERIES, QueryBlock, Shared, TILE, are_tainted, few, matrix, pieces};
use crate::Engine;
use crate::attention::{Attention, Inputs, StridedTarget};
use crate::extent::carve;
use crate::product::{Matrix, Output};
use crate::simd::math::exp;
use crate::simd::{Simd, Vector, dispatch};
use crate::split::even_part;
use crate::threads::disjoint::Disjoint;

fn items(attention: &Attention) -> usize {
    attention.batch * attention.heads * attention.queries.div_ceil(QUERIES)
}

fn buffer_lens(attention: &Attention) -> [usize; 4] {
    [attention.depth * QUERIES, TILE, TILE, TILE]
}

pub fn forward_scratch(engine: &Engine, attention: &Attention) -> usize {
    engine.workers(pieces(engine, attention, items(attention))) * buffer_lens(attention).iter().sum::<usize>()
}

pub fn forward(
    engine: &Engine,
    attention: &Attention,
    inputs: &Inputs,
    output: StridedTarget,
    stash: &mut [f32],
    scratch: &mut [f32],
) {
    if few::applies(engine, attention) {
        return few::forward(engine, attention, inputs, output, stash);
    }
    let (items, head_blocks) = (items(attention), attention.queries.div_ceil(QUERIES));
    let (pieces, lens) = (pieces(engine, attention, items), buffer_lens(attention));
    let (output, stash) = (Shared::new(output, attention.value_depth), Disjoint::new(stash));
    engine.parallel_with_scratch(pieces, scratch, lens.iter().sum(), |piece, scratch| {
        // The head of keys that the last item had, and whether it is tainted.
        let (mut known, mut is_tainted) = (None, false);
        for item in even_part(items, 1, pieces, piece) {
            let (head, first) = (item / head_blocks, item % head_blocks * QUERIES);
            let (sample, head) = (head / attention.heads, head % attention.heads);
            let kv_head = [sample, head / attention.group()];
            if known.replace(kv_head) != Some(kv_head) {
                is_tainted = are_tainted(engine.isa(), attention, inputs, kv_head);
            }
            let block = QueryBlock::new(engine.multiplier(), attention, inputs, [sample, head, first], &[], is_tainted);
            block.next.inspect(|&next| output.expect(&block.lookahead, next));
            let queries = block.queries.clone();
            let start = 2 * attention.query_index(block.index());
            // SAFETY: each item has its own queries.
            let (stash, output) =
                unsafe { (stash.slice(start..start + 2 * queries.len()), output.sums(sample, head, queries)) };
            attend(&block, output, stash, carve(scratch, lens));
        }
    });
}

fn attend(block: &QueryBlock, mut output: Output, stash: &mut [f32], buffers: [&mut [f32]; 4]) {
    let (attention, [q, tile, spare, factors]) = (block.attention, buffers);
    let q = block.transpose(matrix(block.inputs.q, block.index()), attention.depth, q);
    // Starting from a finite score keeps a query that has seen only masked keys free of NaN.
    let mut softmax = Softmax { largest: [f32::MIN; QUERIES], sum: [0.0; QUERIES], correction: [0.0; QUERIES] };
    for keys in block.key_blocks(0..attention.keys) {
        block.scores(q, &keys, spare, tile);
        let (tile, factors) = (&mut tile[..keys.len() * QUERIES], block.dropout(&keys, spare, factors));
        dispatch!(block.isa, |simd| {
            softmax.update(simd.interleaved(), block.columns(), tile, factors);
            if keys.start > 0 {
                scale_rows(simd, &mut output, &softmax.correction);
            }
        });
        let (weights, values) =
            (Matrix::with_rows(tile, QUERIES).transposed(), block.key_rows(block.inputs.v, keys.start));
        block.accumulate(1.0, weights, values, keys.len(), output.rows_part(0..block.queries.len()));
    }
    let inverse_sums = softmax.sum.map(|sum| if sum == 0.0 { 0.0 } else { 1.0 / sum });
    dispatch!(block.isa, |simd| scale_rows(simd, &mut output, &inverse_sums));
    for (query, stash) in stash.chunks_exact_mut(2).enumerate() {
        stash.copy_from_slice(&[softmax.largest[query], inverse_sums[query]]);
    }
}

/// Each query's softmax over the keys so far.
struct Softmax {
    largest: [f32; QUERIES],
    /// Of `exp(score - largest)`.
    sum: [f32; QUERIES],
    /// The factor that brings earlier sums to the present `largest`.
    correction: [f32; QUERIES],
}

impl Softmax {
    /// Takes in a tile of scores, and leaves `exp(score - largest)` in it, times the dropout factor.
    #[inline(always)]
    fn update<S: Simd>(&mut self, simd: S, columns: usize, tile: &mut [f32], factors: Option<&[f32]>) {
        for column in (0..columns).step_by(S::LANES) {
            let before = simd.load(&self.largest[column..]);
            let mut largest = before;
            for row in tile.chunks_exact(QUERIES) {
                largest = largest.max(simd.load(&row[column..]));
            }
            let mut sum = simd.zero();
            for (key, row) in tile.chunks_exact_mut(QUERIES).enumerate() {
                let mut weight = exp(simd, simd.load(&row[column..]) - largest);
                sum = sum + weight;
                if let Some(factors) = factors {
                    weight = weight * simd.load(&factors[key * QUERIES + column..]);
                }
                weight.store(&mut row[column..]);
            }
            let correction = exp(simd, before - largest);
            largest.store(&mut self.largest[column..]);
            correction.store(&mut self.correction[column..]);
            simd.load(&self.sum[column..]).mul_add(correction, sum).store(&mut self.sum[column..]);
        }
    }
}

#[inline(always)]
fn scale_rows<S: Simd>(simd: S, output: &mut Output, factors: &[f32; QUERIES]) {
    for (row, &factor) in factors.iter().enumerate().take(output.rows()) {
        for values in output.row(row).chunks_mut(S::LANES) {
            (simd.load_partial(values) * simd.splat(factor)).store_partial(values);
        }
    }
}
