//! Moves some rows of a large table to a small dense array and back. A row's *number* is one more than its index.

use crate::Engine;
use crate::simd::prefetch;
use crate::split::Pieces;
use crate::threads::workspace::LINE;

/// How many rows ahead they are fetched: those of a large table are far from every cache.
const AHEAD: usize = 8;
/// Fetching a row takes as long as a pass over this many more elements.
const FETCH_COST: usize = 64;

/// Fills `rows` with those of `table` that have these numbers.
pub fn gather(engine: &Engine, table: &[f32], numbers: &[i64], rows: &mut [f32]) {
    let width = rows.len() / numbers.len().max(1);
    let row = |number: i64| &table[(number - 1) as usize * width..][..width];
    Pieces::new(engine, numbers.len(), width + FETCH_COST).run((numbers, rows), |_, (numbers, rows)| {
        for (index, own) in rows.chunks_exact_mut(width.max(1)).enumerate() {
            if let Some(&ahead) = numbers.get(index + AHEAD) {
                row(ahead).iter().step_by(LINE).take(AHEAD).for_each(|value| prefetch(value));
            }
            own.copy_from_slice(row(numbers[index]));
        }
    });
}

/// Puts each of the `rows` back, unless its row of `gradient` is all zeros.
pub fn put_back(engine: &Engine, table: &mut [f32], numbers: &[i64], rows: &[f32], gradient: &[f32]) {
    let Some(width) = rows.len().checked_div(numbers.len()).filter(|&width| width > 0) else { return };
    // Each piece has a part of the table, and looks through all the numbers.
    let (table_rows, cost) = (table.len() / width, (width + FETCH_COST) * numbers.len());
    Pieces::new(engine, table_rows, cost.div_ceil(table_rows.max(1))).at_most(engine.threads()).run(
        table,
        |owned, table| {
            for (index, id) in
                numbers.iter().map(|number| (number - 1) as usize).enumerate().filter(|(_, id)| owned.contains(id))
            {
                if gradient[index * width..][..width].iter().any(|&value| value != 0.0) {
                    table[(id - owned.start) * width..][..width].copy_from_slice(&rows[index * width..][..width]);
                }
            }
        },
    );
}
