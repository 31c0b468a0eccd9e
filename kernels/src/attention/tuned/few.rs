//! The forward pass of a few queries, as when a text is generated. They would leave most lanes of a tile empty, so here the
//! features are the lanes. Hidden keys are never read, so none can taint a query.

use super::{Shared, blocks, pieces, seen_keys};
use crate::attention::{Attention, Inputs, StridedTarget};
use crate::simd::math::exp;
use crate::simd::sweep::sweep;
use crate::simd::{Simd, Vector, dispatch};
use crate::split::even_part;
use crate::threads::disjoint::Disjoint;
use crate::{Engine, Precision};

const MOST_QUERIES: usize = 3;
/// The keys whose scores are computed together.
const KEYS: usize = 64;
/// The vectors of the output that are summed side by side.
const VECTORS: usize = 4;

pub fn applies(engine: &Engine, attention: &Attention) -> bool {
    attention.queries <= MOST_QUERIES && attention.dropout.is_none() && engine.precision() == Precision::F32
}

pub fn forward(engine: &Engine, attention: &Attention, inputs: &Inputs, output: StridedTarget, stash: &mut [f32]) {
    let items = attention.batch * attention.heads * attention.queries;
    let pieces = pieces(engine, attention, items).min(engine.threads());
    let (output, stash) = (Shared::new(output, attention.value_depth), Disjoint::new(stash));
    engine.parallel(pieces, |piece| {
        for item in even_part(items, 1, pieces, piece) {
            let (head, query) = (item / attention.queries, item % attention.queries);
            let (sample, head) = (head / attention.heads, head % attention.heads);
            // SAFETY: each item has its own query.
            let (stash, mut output) = unsafe { (stash.chunk(item, 2), output.sums(sample, head, query..query + 1)) };
            let own =
                dispatch!(engine.isa(), |simd| attend(simd, attention, inputs, [sample, head, query], output.row(0)));
            stash.copy_from_slice(&own);
        }
    });
}

/// Adds to `output`, which holds zeros, and gives the query's part of the stash.
#[inline(always)]
fn attend<S: Simd>(simd: S, attention: &Attention, inputs: &Inputs, index: [usize; 3], output: &mut [f32]) -> [f32; 2] {
    let ([sample, head, query], q) = (index, &inputs.q.at(index)[..attention.depth]);
    let [k, v] = [inputs.k, inputs.v].map(|own| own.at([sample, head / attention.group(), 0]));
    let (mut largest, mut total) = (f32::MIN, 0.0);
    for block in blocks(seen_keys(attention, inputs, [sample, head], &(query..query + 1)), KEYS) {
        let (mut scores, mut keys, mut count, before) = ([0.0; KEYS], [0; KEYS], 0, largest);
        for key in block {
            let bias = inputs.bias.map_or(0.0, |bias| bias.at([sample, head, query, key])[0]);
            if bias == f32::NEG_INFINITY || inputs.mask.is_some_and(|mask| mask.at([sample, head, query, key])[0] == 0)
            {
                continue;
            }
            let (k, mut sum) = (&k[if q.is_empty() { 0 } else { key * inputs.k.strides[2] }..][..q.len()], simd.zero());
            sweep!(simd, q.len(), |at| sum = at.load(q).mul_add(at.load(k), sum));
            (scores[count], keys[count]) = (sum.sum() * attention.scale + bias, key * inputs.v.strides[2]);
            largest = if scores[count] > largest { scores[count] } else { largest };
            count += 1;
        }
        let (weights, keys) = (&mut scores[..count], &keys[..count]);
        sweep!(simd, count, |at| at.store(weights, exp(simd, at.load(weights) - simd.splat(largest))));
        let correction = exp(simd, simd.splat(before - largest));
        total = total * correction.largest() + weights.iter().sum::<f32>();
        let mut first = 0;
        while output.len() - first >= VECTORS * S::LANES {
            let (own, mut sums) = (&mut output[first..], [simd.zero(); VECTORS]);
            for (&weight, &start) in weights.iter().zip(keys) {
                let values = &v[start + first..][..VECTORS * S::LANES];
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = simd.load(&values[vector * S::LANES..]).mul_add(simd.splat(weight), *sum);
                }
            }
            for (sum, own) in sums.into_iter().zip(own.chunks_exact_mut(S::LANES)) {
                simd.load(own).mul_add(correction, sum).store(own);
            }
            first += VECTORS * S::LANES;
        }
        let rest = &mut output[first..];
        sweep!(simd, rest.len(), |at| {
            let mut sum = at.load(rest) * correction;
            for (&weight, &start) in weights.iter().zip(keys) {
                sum = at.load(&v[start + first..]).mul_add(simd.splat(weight), sum);
            }
            at.store(rest, sum);
        });
    }
    let inverse = if total == 0.0 { 0.0 } else { 1.0 / total };
    output.iter_mut().for_each(|value| *value *= inverse);
    [largest, inverse]
}
