//! The backward pass. With `p` the probabilities and `f` the dropout factors of a tile:
//!
//! ```text
//! dv += (p ⊙ f)ᵀ · doutput
//! dscore = p ⊙ (f ⊙ (doutput · vᵀ) − mean)      mean = doutput · output, for each query
//! dq += scale · dscore · k                       dk += scale · dscoreᵀ · q
//! ```
//!
//! `dq` sums over keys and `dk` over queries, so a thread that computes both must own a whole head of keys. With too
//! few heads for the threads, one pass cuts the queries and a second the keys, and each tile is computed twice.

use std::ops::Range;

use super::{KEYS, QUERIES, QueryBlock, Shared, TILE, are_tainted, blocks, matrix, pieces, replace_hidden};
use crate::attention::{Attention, Gradients, Inputs, Saved, StridedTarget};
use crate::extent::carve;
use crate::product::{Finish, Matrix, Output, Round};
use crate::simd::math::exp;
use crate::simd::{Simd, Vector, dispatch};
use crate::split::even_part;
use crate::{Engine, Store};

/// What the items of a pass own.
#[derive(Clone, Copy, PartialEq)]
enum Division {
    Heads,
    Queries,
    Keys,
}

impl Division {
    fn passes(engine: &Engine, attention: &Attention) -> &'static [Self] {
        let threads = engine.workers(pieces(engine, attention, Self::Queries.items(attention)));
        // Two passes have seven products for each tile, and one has five.
        let heads = Self::Heads.items(attention);
        if 5 * heads.next_multiple_of(threads.max(1)) > 7 * heads {
            &[Self::Queries, Self::Keys]
        } else {
            &[Self::Heads]
        }
    }

    fn items_per_head(self, attention: &Attention) -> usize {
        match self {
            Self::Heads => 1,
            Self::Queries => attention.queries.div_ceil(QUERIES),
            Self::Keys => attention.keys.div_ceil(KEYS),
        }
    }

    fn items(self, attention: &Attention) -> usize {
        attention.batch * attention.kv_heads * self.items_per_head(attention)
    }
}

fn buffer_lens(attention: &Attention) -> [usize; 5] {
    [attention.depth * QUERIES, attention.value_depth * QUERIES, TILE, TILE, TILE]
}

pub fn backward_scratch(engine: &Engine, attention: &Attention) -> usize {
    let items = Division::passes(engine, attention).iter().fold(0, |most, cut| cut.items(attention).max(most));
    engine.workers(pieces(engine, attention, items)) * buffer_lens(attention).iter().sum::<usize>()
}

pub fn backward(
    engine: &Engine,
    attention: &Attention,
    inputs: &Inputs,
    saved: &Saved,
    gradients: Gradients,
    scratch: &mut [f32],
) {
    let Attention { heads, kv_heads, queries, keys, depth, value_depth, .. } = *attention;
    let dbias =
        gradients.dbias.map(|target| StridedTarget { target, strides: [heads * queries * keys, queries * keys, keys] });
    let [dq, dbias, dk, dv] =
        [(gradients.dq, depth), (dbias, keys), (gradients.dk, depth), (gradients.dv, value_depth)]
            .map(|(target, features)| Some(Shared::new(target?, features)));
    let lens = buffer_lens(attention);
    for &cut in Division::passes(engine, attention) {
        let of_queries = [&dq, &dbias].map(|shared| shared.as_ref().filter(|_| cut != Division::Keys));
        let of_keys = [&dk, &dv].map(|shared| shared.as_ref().filter(|_| cut != Division::Queries));
        if of_queries.iter().chain(&of_keys).all(Option::is_none) {
            continue;
        }
        let (items, items_per_head) = (cut.items(attention), cut.items_per_head(attention));
        let pieces = pieces(engine, attention, items);
        engine.parallel_with_scratch(pieces, scratch, lens.iter().sum(), |piece, scratch| {
            for item in even_part(items, 1, pieces, piece) {
                let (kv_head, part) = (item / items_per_head, item % items_per_head);
                let (sample, kv_head) = (kv_head / kv_heads, kv_head % kv_heads);
                let own = |axis, len: usize, block| {
                    if cut == axis { part * block..len.min((part + 1) * block) } else { 0..len }
                };
                let (queries, keys) = (own(Division::Queries, queries, QUERIES), own(Division::Keys, keys, KEYS));
                // SAFETY: in a pass that computes these gradients, each item has its own keys.
                let mut of_keys = of_keys.map(|shared| Some(unsafe { shared?.sums(sample, kv_head, keys.clone()) }));
                let is_tainted = are_tainted(engine.isa(), attention, inputs, [sample, kv_head]);
                for head in (kv_head * attention.group()..).take(attention.group()) {
                    for queries in blocks(queries.clone(), QUERIES) {
                        // SAFETY: in a pass that computes these gradients, each item has its own queries.
                        let of_queries =
                            of_queries.map(|shared| Some(unsafe { shared?.sums(sample, head, queries.clone()) }));
                        let (index, others) = ([sample, head, queries.start], [saved.output, saved.doutput]);
                        let block = QueryBlock::new(engine.multiplier(), attention, inputs, index, &others, is_tainted);
                        if let Some(next) = block.next {
                            dq.iter().for_each(|dq| dq.expect(&block.lookahead, next));
                            let next_head = sample * kv_heads + kv_head + 1;
                            let next_keys = [next_head / kv_heads, next_head % kv_heads, queries.start];
                            // Those of the next head are all cleared at its start.
                            for shared in [&dk, &dv].into_iter().flatten().filter(|_| queries.start < attention.keys) {
                                shared.expect(&block.lookahead, next_keys);
                            }
                        }
                        add_gradients(&block, saved, keys.clone(), of_queries, &mut of_keys, carve(scratch, lens));
                    }
                }
            }
        });
    }
}

/// Adds what one block of queries and the item's keys give to each gradient.
fn add_gradients(
    block: &QueryBlock,
    saved: &Saved,
    item_keys: Range<usize>,
    [mut dq, mut dbias]: [Option<Output>; 2],
    [dk, dv]: &mut [Option<Output>; 2],
    [transposed_q, transposed_doutput, weights, dscores, factors]: [&mut [f32]; 5],
) {
    let mut key_blocks = block.key_blocks(item_keys.clone()).peekable();
    if key_blocks.peek().is_none() {
        return;
    }
    let (Attention { depth, value_depth, scale, .. }, queries) = (*block.attention, block.queries.len());
    let (q, doutput) = (matrix(block.inputs.q, block.index()), matrix(saved.doutput, block.index()));
    let transposed_q = block.transpose(q, depth, transposed_q);
    let transposed_doutput = block.transpose(doutput, value_depth, transposed_doutput);
    let softmax = dispatch!(block.isa, |simd| Softmax::new(simd, block, saved));
    for keys in key_blocks {
        block.scores(transposed_q, &keys, dscores, weights);
        let factors = block.dropout(&keys, dscores, factors);
        let (k, v) = (block.key_rows(block.inputs.k, keys.start), block.key_rows(block.inputs.v, keys.start));
        block.multiply(v, keys.len(), transposed_doutput, Finish::plain(Store::Overwrite), dscores);
        let weights = &mut weights[..keys.len() * QUERIES];
        if block.is_tainted {
            replace_hidden(weights, dscores, 0.0);
        }
        dispatch!(block.isa, |simd| softmax.differentiate(
            simd.interleaved(),
            block.columns(),
            weights,
            factors,
            dscores
        ));

        let (weights, dscores) = (Matrix::with_rows(weights, QUERIES), Matrix::with_rows(dscores, QUERIES));
        let rows = keys.start - item_keys.start..keys.end - item_keys.start;
        if let Some(dv) = dv {
            block.accumulate(1.0, weights, doutput, queries, dv.rows_part(rows.clone()));
        }
        if let Some(dk) = dk {
            block.accumulate(scale, dscores, q, queries, dk.rows_part(rows));
        }
        if let Some(dq) = &mut dq {
            block.accumulate(scale, dscores.transposed(), k, keys.len(), dq.rows_part(0..queries));
        }
        if let Some(dbias) = &mut dbias {
            for query in 0..queries {
                let column = dscores.values[query..].iter().step_by(QUERIES);
                dbias.row(query)[keys.clone()].iter_mut().zip(column).for_each(|(sum, dscore)| *sum += dscore);
            }
        }
    }
}

/// Each query's finished softmax, and the mean gradient of its probabilities.
struct Softmax {
    largest: [f32; QUERIES],
    inverse_sum: [f32; QUERIES],
    mean: [f32; QUERIES],
}

impl Softmax {
    #[inline(always)]
    fn new<S: Simd>(simd: S, block: &QueryBlock, saved: &Saved) -> Self {
        let mut softmax = Self { largest: [0.0; QUERIES], inverse_sum: [0.0; QUERIES], mean: [0.0; QUERIES] };
        let features = block.attention.value_depth;
        for (lane, query) in block.queries.clone().enumerate() {
            let index = [block.sample, block.head, query];
            let stash = &saved.stash[2 * block.attention.query_index(index)..];
            let (output, doutput) = (&saved.output.at(index)[..features], &saved.doutput.at(index)[..features]);
            let mut mean = simd.zero();
            for (output, doutput) in output.chunks(S::LANES).zip(doutput.chunks(S::LANES)) {
                // Rounded as in `doutput · vᵀ`, from which the mean is subtracted.
                let doutput = simd.round_to(block.multiplier.precision, simd.load_partial(doutput));
                mean = simd.load_partial(output).mul_add(doutput, mean);
            }
            (softmax.largest[lane], softmax.inverse_sum[lane], softmax.mean[lane]) = (stash[0], stash[1], mean.sum());
        }
        softmax
    }

    /// Turns a tile of scores into `p ⊙ f`, and one of `doutput · vᵀ` into `dscore`.
    #[inline(always)]
    fn differentiate<S: Simd>(
        &self,
        simd: S,
        columns: usize,
        scores: &mut [f32],
        factors: Option<&[f32]>,
        gradients: &mut [f32],
    ) {
        for column in (0..columns).step_by(S::LANES) {
            let (largest, inverse_sum) = (simd.load(&self.largest[column..]), simd.load(&self.inverse_sum[column..]));
            let mean = simd.load(&self.mean[column..]);
            let rows = scores.chunks_exact_mut(QUERIES).zip(gradients.chunks_exact_mut(QUERIES));
            for (key, (scores, gradients)) in rows.enumerate() {
                let probability = exp(simd, simd.load(&scores[column..]) - largest) * inverse_sum;
                let factor = match factors {
                    Some(factors) => simd.load(&factors[key * QUERIES + column..]),
                    None => simd.splat(1.0),
                };
                (probability * factor).store(&mut scores[column..]);
                (probability * simd.load(&gradients[column..]).mul_add(factor, -mean)).store(&mut gradients[column..]);
            }
        }
    }
}
