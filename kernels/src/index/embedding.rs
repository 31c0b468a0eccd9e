//! Rows of a table, looked up by number.

use crate::cpu::simd::{Simd, Vector, dispatch};
use crate::cpu::split::Pieces;
use crate::cpu::sweep::sweep;
use crate::lengths::assert_lengths;
use crate::{Engine, IndexError, Target};

/// For each bag of ids, the sum or mean of their rows in a table. A plain embedding has bags of one id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Embedding {
    /// The number of rows of the table.
    pub rows: usize,
    /// The length of a row.
    pub width: usize,
    /// The number of bags, and so of output rows.
    pub bags: usize,
    /// The number of ids in each bag. An empty bag gives zeros.
    pub bag_len: usize,
    /// Whether to take the mean of a bag rather than its sum.
    pub mean: bool,
}

impl Embedding {
    /// Looks `ids` up in `table`.
    pub fn forward(&self, engine: &Engine, ids: &[i64], table: &[f32], y: &mut [f32]) -> Result<(), IndexError> {
        self.check(ids, table, y)?;
        let Self { width, bag_len, .. } = *self;
        Pieces::new(engine, self.bags, (width + 16) * bag_len.max(1)).run((ids, y), |bags, (ids, y)| {
            dispatch!(engine.isa(), |simd| {
                let factor = simd.splat(self.factor());
                for bag in 0..bags.len() {
                    let (ids, y) = (&ids[bag * bag_len..][..bag_len], &mut y[bag * width..][..width]);
                    sweep!(simd, width, |at| {
                        let mut sum = simd.zero();
                        for &id in ids {
                            sum = sum + at.shifted(id as usize * width).load(table);
                        }
                        at.store(y, sum * factor);
                    });
                }
            })
        });
        Ok(())
    }

    /// Adds each output row's gradient to the rows that it was read from.
    pub fn backward(&self, engine: &Engine, ids: &[i64], dy: &[f32], dtable: Target) -> Result<(), IndexError> {
        self.check(ids, dtable.values, dy)?;
        let Self { rows, width, bag_len, .. } = *self;
        // Every piece reads all the ids, so more pieces than threads would only add work.
        let pieces = Pieces::new(engine, rows, (1 + ids.len() / rows.max(1)) * width).at_most(engine.threads());
        pieces.run(dtable, |owned, dtable| {
            let dtable = dtable.into_sum();
            dispatch!(engine.isa(), |simd| {
                let factor = simd.splat(self.factor());
                for (bag, ids) in ids.chunks_exact(bag_len.max(1)).enumerate() {
                    let dy = &dy[bag * width..][..width];
                    for row in ids.iter().map(|&id| id as usize).filter(|row| owned.contains(row)) {
                        let sum = &mut dtable[(row - owned.start) * width..][..width];
                        sweep!(simd, width, |at| at.store(sum, at.load(dy).mul_add(factor, at.load(sum))));
                    }
                }
            })
        });
        Ok(())
    }

    fn factor(&self) -> f32 {
        if self.mean { 1.0 / self.bag_len.max(1) as f32 } else { 1.0 }
    }

    fn check(&self, ids: &[i64], table: &[f32], output: &[f32]) -> Result<(), IndexError> {
        assert_lengths!(self.bags * self.bag_len => ids);
        assert_lengths!(self.rows * self.width => table);
        assert_lengths!(self.bags * self.width => output);
        IndexError::check(ids, self.rows, None)
    }
}
