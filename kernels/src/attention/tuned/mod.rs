//! Attention in tiles, with a softmax that is corrected as larger scores turn up.
//!
//! A tile of scores is kept transposed, as `[keys, queries]`. Each query then has its own lane, so the softmax needs
//! no sums across lanes, and only the few queries are ever packed: the many keys are read where they lie.
//!
//! A hidden key has the weight 0, which hides any number but NaN and infinity. The rare head that has one of those is
//! *tainted*, and takes a slower way that leaves the hidden keys out of its sums.

mod backward;
mod few;
mod forward;

use std::ops::Range;

pub use backward::{backward, backward_scratch};
pub use forward::{forward, forward_scratch};

use super::{Attention, Dropout, Inputs, Strided, StridedTarget, offset};
use crate::matmul::tuned::pieces_for;
use crate::matmul::{Epilogue, Strides};
use crate::product::{Finish, Lookahead, Matrix, Multiplier, Output, Product, Right, lanes};
use crate::simd::sweep::sweep;
use crate::simd::{Mask, Simd, Vector, dispatch};
use crate::threads::disjoint::Disjoint;
use crate::{Engine, Isa, Store};

/// The most queries and keys of a tile.
const QUERIES: usize = 32;
const KEYS: usize = 96;
const TILE: usize = QUERIES * KEYS;

/// Into how many pieces to cut a pass, at most one for each item.
fn pieces(engine: &Engine, attention: &Attention, items: usize) -> usize {
    let Attention { batch, heads, queries, keys, depth, value_depth, .. } = *attention;
    let work =
        [batch, heads, queries.max(16), keys, depth + value_depth + 16].into_iter().fold(1, usize::saturating_mul);
    // Causality makes items unequal, so threads need the chance to help each other.
    match pieces_for(engine, work) {
        1 => items.min(1),
        threads => items.min(if threads == engine.threads() { 16 * threads } else { threads }),
    }
}

/// `range` in blocks of `len`, the last of which may be short.
fn blocks(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

/// The positions and features of one head, from a position on.
fn matrix(array: Strided<'_>, index: [usize; 3]) -> Matrix<'_> {
    Matrix::with_rows(array.at(index), array.strides[2])
}

/// A result that the threads share.
struct Shared<'a> {
    values: Disjoint<'a>,
    strides: [usize; 3],
    store: Store,
    features: usize,
}

impl<'a> Shared<'a> {
    fn new(StridedTarget { target, strides }: StridedTarget<'a>, features: usize) -> Self {
        Self { values: Disjoint::new(target.values), strides, store: target.store, features }
    }

    /// Lists a block of positions from this index on.
    fn expect(&self, lookahead: &Lookahead, index: [usize; 3]) {
        let steps = self.strides.into_iter().zip(index).map(|(stride, index)| stride.wrapping_mul(index));
        let start = steps.fold(self.values.as_mut_ptr(), <*mut f32>::wrapping_add);
        lookahead.add_rows(start, QUERIES, self.features, self.strides[2]);
    }

    /// Some positions of one head, ready to be added to.
    ///
    /// # Safety
    /// Nothing else may use those positions while the result lives.
    unsafe fn sums(&self, sample: usize, head: usize, positions: Range<usize>) -> Output<'a> {
        let start = offset(self.strides, [sample, head, positions.start]);
        // SAFETY: the caller's promise; `Attention` has checked that different positions share no elements.
        let mut rows = unsafe { Output::shared(&self.values, start, positions.len(), self.features, self.strides[2]) };
        if self.store == Store::Overwrite {
            (0..rows.rows()).for_each(|row| rows.row(row).fill(0.0));
        }
        rows
    }
}

/// Up to [`QUERIES`] queries of one head, and the making of their tiles.
struct QueryBlock<'a> {
    isa: Isa,
    multiplier: Multiplier,
    attention: &'a Attention,
    inputs: &'a Inputs<'a>,
    sample: usize,
    head: usize,
    queries: Range<usize>,
    /// The keys outside these are hidden from all its queries.
    seen: Range<usize>,
    /// The index of the block that is likely to follow, and its memory.
    next: Option<[usize; 3]>,
    lookahead: Lookahead,
    is_tainted: bool,
}

impl<'a> QueryBlock<'a> {
    /// Lists what the following block reads first: its queries and, since a causal block sees them for the first
    /// time, the keys and values at the same positions. `others` are more arrays with the positions of the queries.
    fn new(
        multiplier: Multiplier,
        attention: &'a Attention,
        inputs: &'a Inputs<'a>,
        [sample, head, first]: [usize; 3],
        others: &[Strided],
        keys_are_tainted: bool,
    ) -> Self {
        let next = match (head + 1 < attention.heads, first + QUERIES < attention.queries) {
            (_, true) => [sample, head, first + QUERIES],
            (true, false) => [sample, head + 1, 0],
            (false, false) => [sample + 1, 0, 0],
        };
        let (lookahead, next_keys) = (Lookahead::default(), [next[0], next[1] / attention.group(), next[2]]);
        if next[0] < attention.batch {
            lookahead.add_matrix(matrix(inputs.q, next), QUERIES, attention.depth);
            others.iter().for_each(|&other| lookahead.add_matrix(matrix(other, next), QUERIES, attention.value_depth));
            if next[2] < attention.keys {
                lookahead.add_matrix(matrix(inputs.k, next_keys), QUERIES, attention.depth);
                lookahead.add_matrix(matrix(inputs.v, next_keys), QUERIES, attention.value_depth);
            }
        }
        let (queries, next) =
            (first..attention.queries.min(first + QUERIES), (next[0] < attention.batch).then_some(next));
        // A mask can hide a query from all keys.
        let (isa, q) = (multiplier.isa, matrix(inputs.q, [sample, head, first]));
        let is_tainted =
            keys_are_tainted || inputs.mask.is_some() && !is_finite(isa, q, queries.len(), attention.depth);
        let seen = seen_keys(attention, inputs, [sample, head], &queries);
        Self { isa, multiplier, attention, inputs, sample, head, queries, seen, next, lookahead, is_tainted }
    }

    /// The index of the first query.
    fn index(&self) -> [usize; 3] {
        [self.sample, self.head, self.queries.start]
    }

    /// The rows of `k` or `v` from this key on.
    fn key_rows(&self, array: Strided<'a>, key: usize) -> Matrix<'a> {
        matrix(array, [self.sample, self.head / self.attention.group(), key])
    }

    /// The columns of a tile that are in use: the queries, up to a whole vector.
    fn columns(&self) -> usize {
        self.queries.len().next_multiple_of(lanes(self.isa))
    }

    /// The tiles of `keys` that are not wholly hidden.
    fn key_blocks(&self, keys: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        blocks(keys.start.max(self.seen.start)..keys.end.min(self.seen.end), KEYS)
    }

    /// Lists the keys and values of the tile that follows the one of these keys.
    fn expect_after(&self, keys: &Range<usize>) {
        if let Some(next) = self.key_blocks(keys.end..self.attention.keys).next() {
            self.lookahead.add_matrix(self.key_rows(self.inputs.v, next.start), next.len(), self.attention.value_depth);
            self.lookahead.add_matrix(self.key_rows(self.inputs.k, next.start), next.len(), self.attention.depth);
        }
    }

    /// Turns `[queries, len]` into `[len, QUERIES]`.
    fn transpose<'b>(&self, rows: Matrix, len: usize, buffer: &'b mut [f32]) -> &'b [f32] {
        rows.transposed().copy_to_panels(self.isa, len, self.queries.len(), QUERIES, buffer);
        buffer
    }

    /// Fills a tile with the products of `keys` rows and some transposed queries.
    fn multiply(&self, rows: Matrix, keys: usize, transposed: &[f32], finish: Finish, tile: &mut [f32]) {
        let product = Product::new(rows, Right::in_place(self.isa, transposed, QUERIES), transposed.len() / QUERIES);
        product.looking_ahead(&self.lookahead).run(
            self.multiplier,
            finish,
            Output::new(tile, keys, self.columns(), QUERIES),
        );
    }

    /// Fills a tile with scores, and with minus infinity where they are masked. `spare` is overwritten.
    fn scores(&self, transposed_q: &[f32], keys: &Range<usize>, spare: &mut [f32], tile: &mut [f32]) {
        self.expect_after(keys);
        let Inputs { k, mask, bias, .. } = *self.inputs;
        let corner = [self.sample, self.head, self.queries.start, keys.start];
        let bias = bias.map(|bias| Matrix {
            values: bias.at(corner),
            strides: Strides { row: bias.strides[2], column: bias.strides[3] },
        });
        let residual =
            if let Some(mask) = mask {
                for (query, row) in tile.chunks_exact_mut(KEYS).take(self.queries.len()).enumerate() {
                    let row = &mut row[..keys.len()];
                    let hide = |keep: u8| if keep == 0 { f32::NEG_INFINITY } else { 0.0 };
                    combine(row, &mask.at(corner)[query * mask.strides[2]..], mask.strides[3], |_, keep| hide(keep));
                    if let Some(bias) = bias {
                        combine(row, bias.at(query, 0).values, bias.strides.column, |mask, bias| {
                            if mask == 0.0 { bias } else { mask }
                        });
                    }
                }
                Some(self.transpose(Matrix::with_rows(tile, KEYS), keys.len(), spare))
            } else {
                bias.map(|bias| self.transpose(bias, keys.len(), spare))
            };
        let epilogue = Epilogue { residual, ..Epilogue::default() };
        let finish = Finish { alpha: self.attention.scale, store: Store::Overwrite, epilogue };
        self.multiply(self.key_rows(k, keys.start), keys.len(), transposed_q, finish, tile);
        if let Some(added) = residual.filter(|_| self.is_tainted) {
            replace_hidden(&added[..keys.len() * QUERIES], tile, f32::NEG_INFINITY);
        }
        if self.attention.causal {
            for key in keys.start.max(self.queries.start + 1)..keys.end {
                tile[(key - keys.start) * QUERIES..][..key - self.queries.start].fill(f32::NEG_INFINITY);
            }
        }
    }

    /// The tile of factors that dropout puts on the probabilities, if there is dropout. `spare` is overwritten.
    fn dropout<'b>(&self, keys: &Range<usize>, spare: &mut [f32], tile: &'b mut [f32]) -> Option<&'b [f32]> {
        let Dropout { probability, stream } = self.attention.dropout?;
        let first = self.attention.query_index(self.index()) * self.attention.keys + keys.start;
        for (query, row) in spare.chunks_exact_mut(KEYS).take(self.queries.len()).enumerate() {
            let first = first + query * self.attention.keys;
            dispatch!(self.isa, |simd| stream.dropout_factors(simd, probability, first, &mut row[..keys.len()]));
        }
        Some(self.transpose(Matrix::with_rows(spare, KEYS), keys.len(), tile))
    }

    /// `sums += alpha · left · right`. In a tainted block, the zeros of `left` add nothing, whatever they multiply.
    fn accumulate(&self, alpha: f32, left: Matrix, right: Matrix, depth: usize, mut sums: Output) {
        if self.is_tainted {
            let precision = self.multiplier.precision;
            for (row, step) in (0..sums.rows()).flat_map(|row| (0..depth).map(move |step| (row, step))) {
                let (weight, terms) = (precision.round(left.at(row, step).values[0]), right.at(step, 0).values);
                if weight != 0.0 {
                    let sums = sums.row(row).iter_mut().zip(terms);
                    sums.for_each(|(sum, &term)| *sum += alpha * weight * precision.round(term));
                }
            }
            return;
        }
        let product = Product::new(left, Right::in_place(self.isa, right.values, right.strides.row), depth);
        product.looking_ahead(&self.lookahead).run(
            self.multiplier,
            Finish { alpha, ..Finish::plain(Store::Add) },
            sums,
        );
    }
}

/// The keys from the first that one of the `queries` sees to the last. So padding, the past beyond a window and the other texts of
/// a packed row cost nothing.
fn seen_keys(
    attention: &Attention,
    inputs: &Inputs,
    [sample, head]: [usize; 2],
    queries: &Range<usize>,
) -> Range<usize> {
    let keys = if attention.causal { attention.keys.min(queries.end) } else { attention.keys };
    let Some(mask) = inputs.mask.filter(|mask| mask.strides[3] == 1) else { return 0..keys };
    let (mut start, mut end) = (keys, 0);
    for query in queries.clone().take(if mask.strides[2] == 0 { 1 } else { queries.len() }) {
        let row = &mask.at([sample, head, query, 0])[..keys];
        start = row[..start].iter().position(|&is_seen| is_seen != 0).unwrap_or(start);
        end += row[end..].iter().rposition(|&is_seen| is_seen != 0).map_or(0, |last| last + 1);
    }
    start.min(end)..end
}

/// Whether a head of keys and values is tainted.
fn are_tainted(isa: Isa, attention: &Attention, inputs: &Inputs, [sample, kv_head]: [usize; 2]) -> bool {
    let is_clean = |array, width| is_finite(isa, matrix(array, [sample, kv_head, 0]), attention.keys, width);
    (attention.causal || inputs.mask.is_some())
        && !(is_clean(inputs.k, attention.depth) && is_clean(inputs.v, attention.value_depth))
}

/// Whether the first `rows` by `width` elements of a matrix with adjacent columns are all finite.
fn is_finite(isa: Isa, matrix: Matrix, rows: usize, width: usize) -> bool {
    dispatch!(isa, |simd| {
        // A number times 0 is 0, unless it is NaN or infinite.
        let mut found = simd.zero().is_nan();
        for row in (0..rows).map(|row| matrix.at(row, 0).values) {
            sweep!(simd, width, |at| found = found | (at.load(row) * simd.zero()).is_nan());
        }
        found.bits() == 0
    })
}

/// Puts `value` into a tile wherever `scores` has minus infinity.
fn replace_hidden(scores: &[f32], tile: &mut [f32], value: f32) {
    tile.iter_mut().zip(scores).filter(|(_, score)| **score == f32::NEG_INFINITY).for_each(|(own, _)| *own = value);
}

/// Updates each element of `row` with the matching one of a strided line.
fn combine<T: Copy>(row: &mut [f32], line: &[T], stride: usize, update: impl Fn(f32, T) -> f32) {
    if stride == 1 {
        row.iter_mut().zip(line).for_each(|(value, &other)| *value = update(*value, other));
    } else {
        row.iter_mut().enumerate().for_each(|(index, value)| *value = update(*value, line[index * stride]));
    }
}
