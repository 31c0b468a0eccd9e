//! A layer on a few rows, whose time is that of reading its weight. That stays narrow until it is in a core's own cache.

use super::Linear;
use crate::floats::decode::{Bf16, Decode, F16, F32, with_format};
use crate::matmul::Epilogue;
use crate::matmul::tuned::{dot_products, pieces_for};
use crate::product::{Finish, Matrix, Output};
use crate::simd::{Simd, Vector, dispatch, prefetch};
use crate::split::even_part;
use crate::threads::disjoint::Disjoint;
use crate::{Engine, Floats, Isa, Store};

/// With more rows, packing the weight pays.
pub const MOST_ROWS: usize = 8;
/// A row of the weight is widened whole, so it must fit a workspace several times.
pub const MOST_INPUTS: usize = 1 << 14;
/// The rows of the weight that are widened together.
const GROUP: usize = 4;
/// How many bytes ahead the weight is fetched. The processor's own prefetching stops at the end of each page.
const AHEAD: usize = 2048;

pub fn forward(engine: &Engine, layer: Linear, x: &[f32], weight: Floats, epilogue: Epilogue, y: &mut [f32]) {
    let (Linear { rows, inputs, outputs }, isa) = (layer, engine.isa());
    let (pieces, y) = (pieces_for(engine, weight.count().saturating_mul(MOST_ROWS)), Disjoint::new(y));
    engine.parallel_with_workspace(pieces, |piece, workspace| {
        let columns = even_part(outputs, 16, pieces, piece);
        let finish = Finish { alpha: 1.0, store: Store::Overwrite, epilogue }.at(columns.start, columns.start);
        let weight = weight.part(columns.start * inputs, columns.len() * inputs);
        // SAFETY: each piece has columns of its own.
        let mut y = unsafe { Output::shared(&y, columns.start, rows, columns.len(), outputs) };
        if rows == 1 {
            return one_row(isa, x, weight, finish, y);
        }
        for first in (0..columns.len()).step_by(GROUP) {
            let group = first..columns.len().min(first + GROUP);
            let lines = &mut workspace[..group.len() * inputs];
            weight.widen_on(isa, first * inputs, lines);
            let operands = [Matrix::with_rows(x, inputs), Matrix::with_rows(lines, inputs).transposed()];
            dot_products(isa, operands, inputs, finish.at(first, first), y.part(0..rows, group));
        }
    });
}

fn one_row(isa: Isa, x: &[f32], weight: Floats, finish: Finish, y: Output) {
    macro_rules! run {
        ($format:ty, $bytes:expr) => {
            dispatch!(isa, |simd| one_row_of::<_, $format>(simd, x, bytemuck::cast_slice($bytes), finish, y))
        };
    }
    match weight {
        Floats::F32(values) => run!(F32, values),
        Floats::Bf16(values) => run!(Bf16, values),
        Floats::F16(values) => run!(F16, values),
        Floats::Blocks(kind, bytes) => with_format!(kind, |Format| run!(Format, bytes)),
    }
}

#[inline(always)]
fn one_row_of<S: Simd, D: Decode>(simd: S, x: &[f32], weight: &[u8], finish: Finish, mut y: Output) {
    let (whole, rest) = x.split_at(x.len() / D::COUNT * D::COUNT);
    // Only a plain type can end in a part of a unit, which is filled up with zeros.
    let (mut last_x, mut last_unit) = ([0.0; 64], [0; 256]);
    last_x[..rest.len()].copy_from_slice(rest);
    for (column, line) in weight.chunks_exact(x.len() * D::BYTES / D::COUNT).enumerate() {
        let (units, mut sums) = (line.chunks_exact(D::BYTES), [simd.zero(); 4]);
        if D::COUNT == 64 && !rest.is_empty() {
            last_unit[..units.remainder().len()].copy_from_slice(units.remainder());
            add_unit::<S, D>(simd, &last_x, &last_unit, &mut sums);
        }
        for (x, unit) in whole.chunks_exact(D::COUNT).zip(units) {
            for line in 0..D::BYTES.div_ceil(64) {
                prefetch(unit.as_ptr().wrapping_add(AHEAD + 64 * line).cast());
            }
            add_unit::<S, D>(simd, x, unit, &mut sums);
        }
        finish.store_one(((sums[0] + sums[1]) + (sums[2] + sums[3])).sum(), &mut y, 0, column);
    }
}

/// The sums take turns, which hides the latency of an addition.
#[inline(always)]
fn add_unit<S: Simd, D: Decode>(simd: S, x: &[f32], unit: &[u8], sums: &mut [S::Vector; 4]) {
    D::decode(
        simd,
        unit,
        #[inline(always)]
        |at, weights| *sums = [sums[1], sums[2], sums[3], weights.mul_add(simd.load(&x[at..]), sums[0])],
    );
}
