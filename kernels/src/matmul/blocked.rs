//! One thread's share of a large product, in blocks that fit its caches.
//!
//! A block of the right operand is packed into the level 2 cache, and all rows of the left one stream past it. Packing also
//! widens and rounds, so operands can have any type.

use std::ops::Range;

use half::bf16;

use super::words::{MOST_LANES, MOST_STEPS, Operand, Stage, Steps};
use crate::extent::carve;
use crate::floats::widen_bf16;
use crate::precision::narrowed;
use crate::product::{
    Epilogue, Finish, Lookahead, Multiplier, Output, Product, ROW_UNIT, Right, Walk, lanes, panel_width,
};
use crate::simd::dispatch;
use crate::split::even_part;
use crate::threads::disjoint::Disjoint;
use crate::threads::workspace::LINE;
use crate::{Floats, Store};

/// The words of the depth that are summed between two visits to the result. A left operand that has to be transposed has half as many.
const DEPTH_BLOCK: usize = 512;
/// The elements of a packed block that leave room in the cache for what the next one is packed from.
const SMALL_BLOCK: usize = 32 << 10;

/// `left · right`, of which some rows of the result or some steps of the depth may be left out.
#[derive(Clone, Copy)]
pub struct Blocked<'a> {
    pub multiplier: Multiplier,
    pub left: Operand<'a>,
    pub right: Operand<'a>,
    /// All of the right operand in panels of full width, if it has been packed already.
    pub packed: Option<&'a [f32]>,
    pub depth: usize,
    /// Where these are 0, a row of the left operand counts as zeros, and so does a step of the depth.
    pub needed_rows: Option<&'a [u8]>,
    pub needed_steps: Option<&'a [u8]>,
}

/// Where the sums go. Both kinds are the whole result, of which the thread writes only its share.
pub enum Sink<'a, 'b> {
    /// With the result's offset in the slice, and its row stride. The epilogue starts at that offset.
    Wide(&'b Disjoint<'a>, usize, usize, Finish<'b>),
    /// With its row stride. The depth must be at most [`MOST_STEPS`], so that each sum is complete when it is rounded.
    Narrow(&'b Disjoint<'a, bf16>, usize, Store, Epilogue<'b, Floats<'b>>),
}

impl Blocked<'_> {
    /// # Safety
    /// Nothing else may use these rows and columns of the result. With a packed operand, the columns start at a whole panel.
    pub unsafe fn run(&self, rows: Range<usize>, columns: Range<usize>, sink: &Sink, workspace: &mut [f32]) {
        let (multiplier, isa, is_narrow) = (self.multiplier, self.multiplier.isa, matches!(sink, Sink::Narrow(..)));
        let depth = self.needed_steps.map_or(self.depth, |needed| needed.iter().filter(|&&own| own != 0).count());
        let is_transposed = self.left.step_stride != 1;
        let most_words = if is_transposed && !multiplier.pairs() { DEPTH_BLOCK / 2 } else { DEPTH_BLOCK };
        let most_steps = if is_narrow || multiplier.pairs() { MOST_STEPS } else { most_words };
        let depth_blocks = depth.div_ceil(most_steps).max(1);
        let words = multiplier.words(even_part(depth, 32, depth_blocks, 0).len()).max(1);
        let row_block = ROW_UNIT * if is_transposed { (2 * DEPTH_BLOCK / words).clamp(1, 4) } else { 1 };
        let (stage, workspace) = workspace.split_at_mut(size_of::<Stage>() / size_of::<f32>());
        let stage: &mut Stage = bytemuck::from_bytes_mut(bytemuck::cast_slice_mut(stage));
        let (left_buffer, workspace) = workspace.split_at_mut(Operand::left_len(row_block, words));

        let room =
            ((workspace.len() - 2 * panel_width(isa)) / (words + row_block * usize::from(is_narrow))).min(MOST_LANES);
        let unit = if room >= panel_width(isa) { panel_width(isa) } else { lanes(isa) };
        // With few rows a panel is hardly used again, so it is best used at once.
        let most_columns =
            if rows.len() <= 2 * ROW_UNIT && self.right.step_stride == 1 { unit } else { room / unit * unit };
        let right_len = (words * most_columns + panel_width(isa)).next_multiple_of(LINE);
        let [right_buffer, sums] = carve(workspace, [right_len, row_block * most_columns * usize::from(is_narrow)]);

        let column_blocks = columns.len().div_ceil(most_columns);
        for block in (0..column_blocks).map(|block| even_part(columns.len(), unit, column_blocks, block)) {
            let (columns, mut next_step) = (columns.start + block.start..columns.start + block.end, 0);
            for part in (0..depth_blocks).map(|block| even_part(depth, 32, depth_blocks, block)) {
                let mut listed;
                let steps = match self.needed_steps {
                    None => Steps::Run(part.start, part.len()),
                    Some(needed) => {
                        listed = [0; MOST_STEPS];
                        let found = (next_step..self.depth).filter(|&step| needed[step] != 0);
                        listed[..part.len()]
                            .iter_mut()
                            .zip(found)
                            .for_each(|(own, step)| (*own, next_step) = (step, step + 1));
                        Steps::Listed(&listed[..part.len()])
                    }
                };
                let (right, lookahead) = match self.packed {
                    Some(packed) => self.packed_block(packed, &part, &columns),
                    None => {
                        let own = self.right.starting_at(columns.start);
                        let room = (&mut *left_buffer, &mut *stage);
                        let lookahead = Lookahead::default();
                        if part.end < depth && words * columns.len() <= SMALL_BLOCK {
                            own.expect(&lookahead, steps.following(), columns.len());
                        }
                        (own.pack_right(multiplier, (steps, columns.len()), right_buffer, room), lookahead)
                    }
                };
                let (is_first, is_last) = (part.start == 0, part.end == depth);
                let mut groups = self.row_groups(rows.clone(), row_block).peekable();
                while let Some((own, is_needed)) = groups.next() {
                    if !is_needed {
                        if is_first {
                            // SAFETY: the caller's promise.
                            unsafe { sink.leave_out(own, columns.clone()) };
                        }
                        continue;
                    }
                    let room = (&mut *left_buffer, &mut *stage);
                    let is_reread = columns.len() > panel_width(isa);
                    let left = self.left.starting_at(own.start).left(multiplier, (steps, own.len()), is_reread, room);
                    match groups.peek() {
                        Some((next, true)) => self.left.starting_at(next.start).expect(&lookahead, steps, next.len()),
                        None if !is_last => {
                            self.left.starting_at(rows.start).expect(&lookahead, steps.following(), own.len())
                        }
                        _ => {}
                    }
                    let product = Product::new(left, right, multiplier.words(part.len())).looking_ahead(&lookahead);
                    match *sink {
                        Sink::Wide(values, offset, stride, finish) => {
                            let start = own.start * stride + columns.start;
                            // SAFETY: the caller's promise.
                            let output =
                                unsafe { Output::shared(values, offset + start, own.len(), columns.len(), stride) };
                            let finish = finish.term(is_first, is_last).at(start, columns.start);
                            product.run_tiles(isa, multiplier.pairs(), finish, output);
                        }
                        Sink::Narrow(values, stride, store, Epilogue { bias, residual, relu }) => {
                            assert!(is_first && is_last, "the depth is too long for a narrow result");
                            let epilogue = Epilogue { bias, ..Epilogue::default() };
                            let finish = Finish { epilogue, ..Finish::plain(Store::Overwrite) }.at(0, columns.start);
                            let output = Output::new(sums, own.len(), columns.len(), most_columns);
                            product.run_tiles(isa, multiplier.pairs(), finish, output);
                            dispatch!(isa, |_simd| for (row, sums) in own.zip(sums.chunks_exact_mut(most_columns)) {
                                let start = row * stride + columns.start;
                                // SAFETY: the caller's promise.
                                let target = unsafe { values.slice(start..start + columns.len()) };
                                let residual = residual.map(|residual| residual.part(start, columns.len()));
                                store_narrow(
                                    &mut sums[..columns.len()],
                                    (residual, relu),
                                    store,
                                    target,
                                    &mut stage[0],
                                );
                            });
                        }
                    }
                }
            }
        }
    }

    /// A block of an operand that has been packed, and a list of the block that follows it.
    fn packed_block<'p>(
        &self,
        packed: &'p [f32],
        steps: &Range<usize>,
        columns: &Range<usize>,
    ) -> (Right<'p>, Lookahead) {
        let (multiplier, width) = (self.multiplier, panel_width(self.multiplier.isa));
        let (panel_stride, lookahead) = (multiplier.words(self.depth) * width, Lookahead::default());
        let start =
            columns.start / width * panel_stride + multiplier.words(steps.start) * width + columns.start % width;
        let (panels, len) = (columns.len().div_ceil(width), multiplier.words(steps.len()) * width);
        let next = if steps.end < self.depth { start + len } else { (columns.start / width + panels) * panel_stride };
        (0..panels.min(4))
            .rev()
            .for_each(|panel| lookahead.add_run(packed.as_ptr().wrapping_add(next + panel * panel_stride), len));
        (Right { values: &packed[start..], depth: Walk::straight(width), panel_stride }, lookahead)
    }

    /// Cuts `rows` into groups of at most `most`, in each of which all are needed or none is.
    fn row_groups(&self, mut rows: Range<usize>, most: usize) -> impl Iterator<Item = (Range<usize>, bool)> {
        std::iter::from_fn(move || {
            let (first, end) = (rows.clone().next()?, rows.end.min(rows.start + most));
            let is_needed = |row: usize| self.needed_rows.is_none_or(|needed| needed[row] != 0);
            rows.start = self
                .needed_rows
                .and_then(|_| (first..end).find(|&row| is_needed(row) != is_needed(first)))
                .unwrap_or(end);
            Some((first..rows.start, is_needed(first)))
        })
    }
}

impl Sink<'_, '_> {
    /// Gives zeros to rows that are not needed, unless they hold a sum already.
    ///
    /// # Safety
    /// Nothing else may use these rows and columns.
    unsafe fn leave_out(&self, rows: Range<usize>, columns: Range<usize>) {
        for row in rows {
            let range = |start: usize| start + columns.start..start + columns.end;
            // SAFETY: the caller's promise.
            unsafe {
                match *self {
                    Self::Wide(values, offset, stride, Finish { store: Store::Overwrite, .. }) => {
                        values.slice(range(offset + row * stride)).fill(0.0)
                    }
                    Self::Narrow(values, stride, Store::Overwrite, _) => {
                        values.slice(range(row * stride)).fill(bf16::ZERO)
                    }
                    _ => {}
                }
            }
        }
    }
}

#[inline(always)]
fn store_narrow(
    sums: &mut [f32],
    (residual, relu): (Option<Floats>, bool),
    store: Store,
    target: &mut [bf16],
    room: &mut [f32],
) {
    for addend in [residual, (store == Store::Add).then_some(Floats::Bf16(target))].into_iter().flatten() {
        let room = &mut room[..sums.len()];
        match addend {
            Floats::Bf16(values) => widen_bf16(values, room),
            other => other.widen(0, room),
        }
        sums.iter_mut().zip(room).for_each(|(sum, addend)| *sum += *addend);
    }
    let floor = if relu { 0.0 } else { f32::NEG_INFINITY };
    target
        .iter_mut()
        .zip(sums)
        .for_each(|(target, &mut sum)| *target = narrowed(if sum < floor { floor } else { sum }));
}
