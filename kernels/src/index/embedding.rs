//! Rows of a table, looked up by number.

use crate::lengths::assert_lengths;
use crate::simd::sweep::{doubles, doubles_len, sweep};
use crate::simd::{Simd, Vector, dispatch, prefetch_far};
use crate::split::{PerPiece, Pieces};
use crate::threads::workspace::LINE;
use crate::totals::{add_terms, store_totals};
use crate::{Engine, Floats, IndexError, Target};

/// How many ids ahead their rows are fetched.
const AHEAD: usize = 8;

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
        let is_long = bag_len > engine.terms_in_f32();
        Pieces::new(engine, self.bags, (width + 16) * bag_len.max(1)).run((ids, y), |bags, (ids, y)| {
            dispatch!(engine.isa(), |simd| {
                let factor = simd.splat(self.factor());
                for bag in 0..bags.len() {
                    // The rows of a large table are far from every cache.
                    for &id in
                        ids.iter().skip((bag + AHEAD.div_ceil(bag_len.max(1))) * bag_len).take(bag_len.min(4 * AHEAD))
                    {
                        (0..width.min(8 * LINE))
                            .step_by(LINE)
                            .for_each(|at| prefetch_far(&table[id as usize * width + at]));
                    }
                    let (ids, y) = (&ids[bag * bag_len..][..bag_len], &mut y[bag * width..][..width]);
                    if is_long {
                        self.sum_long_bag(ids, table, y);
                        continue;
                    }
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

    /// [`forward`](Self::forward) for bags of one id, with a table of any type.
    pub fn look_up(&self, ids: &[i64], table: Floats, y: &mut [f32]) -> Result<(), IndexError> {
        assert_lengths!(self.bags => ids);
        assert_lengths!(self.bags * self.width => y);
        IndexError::check(ids, self.rows, None)?;
        ids.iter().zip(y.chunks_mut(self.width.max(1))).for_each(|(&id, y)| table.widen(id as usize * self.width, y));
        Ok(())
    }

    #[inline(always)]
    fn sum_long_bag(&self, ids: &[i64], table: &[f32], y: &mut [f32]) {
        store_totals(
            Target::overwrite(y),
            #[inline(always)]
            |columns, totals| {
                for &id in ids {
                    add_terms(totals, &table[id as usize * self.width + columns.start..]);
                }
                if self.mean {
                    totals.iter_mut().for_each(|total| *total /= ids.len() as f64);
                }
            },
        );
    }

    /// The scratch that [`Self::backward`] needs.
    pub fn backward_scratch(&self, engine: &Engine) -> usize {
        let pieces = self.backward_pieces(engine).count();
        2 * self.rows + pieces * doubles_len(self.frequent_rows(engine) * self.width)
    }

    /// Adds each output row's gradient to the rows that it was read from.
    ///
    /// A frequent id, such as that of the padding, would make one long sum in f32. So each time that a row has taken a
    /// run of terms, their sum is carried over to totals in f64, and the row starts again from zero.
    pub fn backward(
        &self,
        engine: &Engine,
        ids: &[i64],
        dy: &[f32],
        dtable: Target,
        scratch: &mut [f32],
    ) -> Result<(), IndexError> {
        self.check(ids, dtable.values, dy)?;
        let (Self { rows, width, bag_len, .. }, run) = (*self, engine.terms_in_f32() as u32);
        let (tallies, totals) = scratch[..self.backward_scratch(engine)].split_at_mut(2 * rows);
        // For each row, how many terms it has taken, and which totals are its own once it has any.
        let (counts, places) = bytemuck::cast_slice_mut::<_, u32>(tallies).split_at_mut(rows);
        let buffers = (dtable, counts, places, PerPiece(totals));
        self.backward_pieces(engine).run(buffers, |owned, (dtable, counts, places, totals)| {
            let (dtable, totals) = (dtable.into_sum(), doubles(totals.0, self.frequent_rows(engine) * width));
            let mut places_taken = 0;
            counts.fill(0);
            dispatch!(engine.isa(), |simd| {
                let factor = simd.splat(self.factor());
                for (bag, ids) in ids.chunks_exact(bag_len.max(1)).enumerate() {
                    let dy = &dy[bag * width..][..width];
                    for row in ids.iter().map(|&id| id as usize).filter(|row| owned.contains(row)) {
                        let row = row - owned.start;
                        let sum = &mut dtable[row * width..][..width];
                        sweep!(simd, width, |at| at.store(sum, at.load(dy).mul_add(factor, at.load(sum))));
                        counts[row] += 1;
                        // A run is a power of two, which spares a division.
                        if counts[row] & (run - 1) != 0 {
                            continue;
                        }
                        if counts[row] == run {
                            places[row] = places_taken;
                            totals[places_taken as usize * width..][..width].fill(0.0);
                            places_taken += 1;
                        }
                        add_terms(&mut totals[places[row] as usize * width..], sum);
                        sum.fill(0.0);
                    }
                }
            });
            for row in (0..owned.len()).filter(|&row| counts[row] >= run).take(places_taken as usize) {
                let mut sum = Target::add(&mut dtable[row * width..][..width]);
                (0..width).for_each(|column| sum.put(column, totals[places[row] as usize * width + column]));
            }
        });
        Ok(())
    }

    /// Every piece reads all the ids, so more pieces than threads would only add work.
    fn backward_pieces<'e>(&self, engine: &'e Engine) -> Pieces<'e> {
        let terms = 1 + self.bags * self.bag_len / self.rows.max(1);
        Pieces::new(engine, self.rows, terms.saturating_mul(self.width)).at_most(engine.threads())
    }

    /// The most rows of one piece that can take a whole run of terms.
    fn frequent_rows(&self, engine: &Engine) -> usize {
        let owned = self.rows.div_ceil(self.backward_pieces(engine).count().max(1));
        owned.min(self.bags * self.bag_len / engine.terms_in_f32())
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
