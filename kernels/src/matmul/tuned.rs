//! Matrix products: cut into a block for each thread, and each of those into blocks that fit the caches.

use super::blocked::{Blocked, Sink};
use super::words::Operand;
use super::{Batch, BatchAxis, Epilogue, Matmul, Strides};
use crate::product::{Finish, Matrix, Multiplier, Output, Product, Right, lanes, panel_width};
use crate::simd::{Simd, Vector, dispatch};
use crate::split::{even_blocks, even_part};
use crate::threads::disjoint::Disjoint;
use crate::{Engine, Floats, Isa, Precision, Target};

/// The fewest multiply-adds that are worth a thread: a few microseconds.
const PIECE_WORK: usize = 1 << 18;
/// Pieces with more multiply-adds than this are cut finer, so that a thread that falls behind can be helped.
const LARGE_PIECE_WORK: usize = 1 << 29;
/// A left operand with more elements has to be fetched ahead.
const CACHED: usize = 64 << 10;
/// Up to this many rows or columns, a product is as slow as reading its larger operand.
const SKINNY: usize = 4;
/// The elements of the partial results of a product whose depth is cut. They lie on the stack.
const PARTIALS: usize = 16 << 10;

/// How many pieces are worth making of this many multiply-adds.
pub fn pieces_for(engine: &Engine, work: usize) -> usize {
    (work / PIECE_WORK).clamp(1, engine.threads())
}

/// The same, with several pieces for each thread if they are large.
pub fn fine_pieces_for(engine: &Engine, work: usize) -> usize {
    let threads = pieces_for(engine, work);
    if threads > 1 { threads * (work / threads / LARGE_PIECE_WORK).clamp(1, 4) } else { 1 }
}

pub fn run(engine: &Engine, product: &Matmul, batch: Batch, a: &[f32], b: &[f32], epilogue: Epilogue, c: Target) {
    let (isa, results, terms) = (engine.isa(), batch.results(), batch.terms());
    let work = [product.rows.max(2 * SKINNY), product.columns.max(lanes(isa)), product.depth, results, terms];
    let work = work.into_iter().fold(1, usize::saturating_mul);
    let (pieces, threads) = (fine_pieces_for(engine, work), pieces_for(engine, work));
    let depth_parts = threads.min(PARTIALS / (product.rows * product.columns));
    if batch.0.is_empty() && depth_parts > 1 && product.depth / depth_parts >= 4 * (product.rows + product.columns) {
        return run_deep(engine, product, depth_parts, [a, b], epilogue, c);
    }
    // A few results that the pieces do not divide are each cut up, to keep the threads level.
    let is_level = results.is_multiple_of(pieces) || results >= 4 * pieces;
    let (row_parts, column_parts) = if is_level { (1, 1) } else { grid(isa, [product.rows, product.columns], pieces) };
    let blocks = results * row_parts * column_parts;
    let pieces = pieces.min(blocks);

    let finish = Finish { alpha: product.alpha, store: c.store, epilogue };
    let c = Disjoint::new(c.values);
    engine.parallel_with_workspace(pieces, |piece, workspace| {
        for block in even_part(blocks, 1, pieces, piece) {
            let result = block / (row_parts * column_parts);
            let rows = even_part(product.rows, 2, row_parts, block / column_parts % row_parts);
            let columns = even_part(product.columns, lanes(isa), column_parts, block % column_parts);
            let offset = batch.result_offset(result) + rows.start * product.c_row_stride + columns.start;
            let finish = finish.at(offset, columns.start);
            // A sum of no terms is a product of no depth.
            let depth = if terms == 0 { 0 } else { product.depth };
            for term in 0..terms.max(1) {
                let (a_start, b_start) = if depth == 0 { (0, 0) } else { batch.operand_offsets(result, term) };
                let a = Matrix { values: &a[a_start..], strides: product.a }.at(rows.start, 0);
                let b = Matrix { values: &b[b_start..], strides: product.b }.at(0, columns.start);
                let (sizes, finish) = ([rows.len(), depth, columns.len()], finish.term(term == 0, term + 1 >= terms));
                // SAFETY: the blocks of a result do not overlap, and `Matmul` has checked that results do not.
                unsafe {
                    multiply(engine.multiplier(), [a, b], sizes, (&c, offset, product.c_row_stride), finish, workspace)
                };
            }
        }
    });
}

/// A small result with a long depth, such as the gradient of a narrow layer's weight. Cutting the result would have
/// each thread read a whole operand, so the depth is cut, and the partial results are added in order.
#[inline(never)]
fn run_deep(engine: &Engine, product: &Matmul, parts: usize, [a, b]: [&[f32]; 2], epilogue: Epilogue, c: Target) {
    let Matmul { rows, depth, columns, alpha, c_row_stride, .. } = *product;
    let (len, steps, none) = (rows * columns, depth / parts, Epilogue::default());
    let partials = &mut [0.0; PARTIALS][..parts * len];
    let part = Matmul { depth: steps, alpha: 1.0, c_row_stride: columns, ..*product };
    let axis = BatchAxis { size: parts, a: steps * product.a.column, b: steps * product.b.row, c: len };
    run(engine, &part, Batch(&[axis]), a, b, none, Target::overwrite(partials));
    if parts * steps < depth {
        let (rest, a, b) = (Matmul { depth: depth % parts, ..part }, &a[parts * axis.a..], &b[parts * axis.b..]);
        run(engine, &rest, Batch(&[]), a, b, none, Target::add(partials));
    }
    let ones = Matrix { values: &[1.0], strides: Strides { row: 0, column: 0 } };
    for row in 0..rows {
        let sum = Product::new(ones, Right::in_place(engine.isa(), &partials[row * columns..], len), parts);
        let finish = Finish { alpha, store: c.store, epilogue }.at(row * c_row_stride, 0);
        sum.run(engine.isa(), finish, Output::new(&mut c.values[row * c_row_stride..], 1, columns, c_row_stride));
    }
}

/// Into how many parts to cut the rows and the columns, for at most `pieces` blocks that finish soonest.
pub fn grid(isa: Isa, [rows, columns]: [usize; 2], pieces: usize) -> (usize, usize) {
    let (row_units, column_units) = (rows.div_ceil(2), columns.div_ceil(lanes(isa)));
    let grids = (1..=pieces.min(row_units)).map(|row_parts| (row_parts, (pieces / row_parts).min(column_units)));
    // Fetching and packing a column of `b` costs about as much as 24 more rows, and a row of `a` as one more vector.
    let cost = |&(row_parts, column_parts): &(usize, usize)| {
        (2 * row_units.div_ceil(row_parts) + 24) * (column_units.div_ceil(column_parts) + 1)
    };
    grids.min_by_key(cost).unwrap_or((1, 1))
}

/// Whether a product has too few rows or columns to fill tiles.
pub fn is_skinny(isa: Isa, [rows, depth, columns]: [usize; 3]) -> bool {
    // A long depth repays the sums across lanes for a few more rows, and spares the transposition of `b`.
    rows.min(columns) <= SKINNY || (rows <= 3 * SKINNY && depth >= 64 * lanes(isa))
}

/// One thread's product, into the block of `c` that has this offset and row stride.
///
/// # Safety
/// Nothing else may use that block.
unsafe fn multiply(
    multiplier: Multiplier,
    [a, b]: [Matrix; 2],
    [rows, depth, columns]: [usize; 3],
    (c, offset, stride): (&Disjoint, usize, usize),
    finish: Finish,
    workspace: &mut [f32],
) {
    let (isa, rounds, width) = (multiplier.isa, multiplier.precision != Precision::F32, panel_width(multiplier.isa));
    // SAFETY: the caller's promise.
    let output = || unsafe { Output::shared(c, offset, rows, columns, stride) };
    let is_along_depth = a.strides.column == 1 && b.strides.row == 1 && depth >= 2 * lanes(isa);
    if is_skinny(isa, [rows, depth, columns]) && is_along_depth && !rounds {
        return dot_products(isa, [a, b], depth, finish, output());
    }
    // Packing pays when it transposes, or when scattered rows would be read several times.
    let (is_reread, is_scattered) = (rows > 2 * SKINNY && depth > SKINNY, b.strides.row > 2 * width);
    let packs = is_reread
        && (is_scattered || a.strides.column > 2 * width || (rows > depth && depth > 64 && rows * depth > CACHED));
    if !rounds && (b.strides.column == 1 || columns == 1) && !packs {
        // Scattered rows go a few at a time: the processor follows only so many streams.
        for steps in even_blocks(depth, 16, if is_scattered { 16 } else { 128 }) {
            let right = Right::in_place(isa, b.at(steps.start, 0).values, b.strides.row);
            let (finish, mut output) = (finish.term(steps.start == 0, steps.end == depth), output());
            for rows in even_blocks(rows, 24, 48) {
                let product = Product::new(a.at(rows.start, steps.start), right, steps.len());
                product.run(isa, finish.at(rows.start * stride, 0), output.rows_part(rows));
            }
        }
        return;
    }
    let [left, right] = [a, b.transposed()].map(|own| Operand::new(Floats::F32(own.values), own.strides));
    let product = Blocked { multiplier, left, right, packed: None, depth, needed_rows: None, needed_steps: None };
    // SAFETY: the caller's promise.
    unsafe { product.run(0..rows, 0..columns, &Sink::Wide(c, offset, stride, finish), workspace) };
}

/// A skinny product whose operands are both contiguous along the depth, which is then the axis to vectorise.
pub fn dot_products(isa: Isa, [a, b]: [Matrix; 2], depth: usize, finish: Finish, c: Output) {
    match c.rows().min(c.columns()) {
        1 => dispatch!(isa, |simd| dot_lines::<_, 1>(simd, a, b, depth, finish, c)),
        _ => dispatch!(isa, |simd| dot_lines::<_, 2>(simd, a, b, depth, finish, c)),
    }
}

#[inline(always)]
fn dot_lines<S: Simd, const LINES: usize>(simd: S, a: Matrix, b: Matrix, depth: usize, finish: Finish, mut c: Output) {
    const GROUP: usize = 4;
    let is_wide = c.rows() <= c.columns();
    let (few, few_count, many, many_count) =
        if is_wide { (a, c.rows(), b.transposed(), c.columns()) } else { (b.transposed(), c.columns(), a, c.rows()) };
    let whole = depth / S::LANES * S::LANES;
    for first in (0..many_count).step_by(GROUP) {
        // A short group repeats its last line.
        let group: [_; GROUP] = std::array::from_fn(|i| &many.at((first + i).min(many_count - 1), 0).values[..depth]);
        for top in (0..few_count).step_by(LINES) {
            let lines: [_; LINES] = std::array::from_fn(|i| &few.at((top + i).min(few_count - 1), 0).values[..depth]);
            let mut sums = [[simd.zero(); GROUP]; LINES];
            for (sums, line) in sums.iter_mut().zip(lines) {
                for (sum, other) in sums.iter_mut().zip(group) {
                    *sum = simd.load_partial(&line[whole..]) * simd.load_partial(&other[whole..]);
                }
            }
            for k in (0..whole).step_by(S::LANES) {
                for (sums, line) in sums.iter_mut().zip(lines) {
                    for (sum, other) in sums.iter_mut().zip(group) {
                        // SAFETY: both lines have `depth` elements, and the vector ends at or before `whole`.
                        *sum =
                            unsafe { simd.read(line.as_ptr().add(k)).mul_add(simd.read(other.as_ptr().add(k)), *sum) };
                    }
                }
            }
            for (index, sums) in (top..few_count).zip(sums) {
                for (other, sum) in (first..many_count).zip(sums) {
                    let (row, column) = if is_wide { (index, other) } else { (other, index) };
                    finish.store_one(sum.sum(), &mut c, row, column);
                }
            }
        }
    }
}
