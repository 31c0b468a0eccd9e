//! Packs blocks with known lifetimes into one arena.
//!
//! The best packing is NP-hard to find, but the largest sum of live blocks bounds it from below, and simple heuristics
//! usually reach that bound. Several are tried until one does.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Every block starts on a cache line.
pub(super) const ALIGNMENT: usize = 64;

/// How many pairs of blocks the quadratic heuristic may compare in all. Larger problems get the sweeps alone.
const COMPARISONS: usize = 40_000_000;
const MOST_ATTEMPTS: usize = 200;

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    /// A multiple of [`ALIGNMENT`].
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// The offset of each block, and the size of the arena.
pub(super) type Packing = (Vec<usize>, usize);

/// A sort key for blocks. Those with the greatest key are placed first.
type Priority = fn(&Block) -> (usize, usize);

/// The largest sum of blocks that are live together.
pub(super) fn lower_bound(blocks: &[Block]) -> usize {
    let mut changes = vec![(0, 0); blocks.iter().map(|block| block.last + 1).max().unwrap_or(0)];
    for block in blocks {
        changes[block.first].0 += block.bytes;
        changes[block.last].1 += block.bytes;
    }
    changes.into_iter().fold((0, 0), |(live, peak), (born, dead)| (live + born - dead, peak.max(live + born))).1
}

/// Each block's start and end, in order. At one time starts come first, since a task holds all its blocks at once.
fn events(blocks: &[Block]) -> Vec<(usize, bool, usize)> {
    let events =
        blocks.iter().enumerate().flat_map(|(index, block)| [(block.first, false, index), (block.last, true, index)]);
    let mut events = Vec::from_iter(events);
    events.sort_unstable_by_key(|&(time, is_end, index)| {
        (time, is_end, Reverse(blocks[index].last - blocks[index].first), index)
    });
    events
}

/// One block after the other, with no sharing.
pub(super) fn stack(blocks: &[Block]) -> Packing {
    let mut gaps = FreeList::default();
    (blocks.iter().map(|block| gaps.take(block.bytes)).collect(), gaps.top)
}

/// Searches for a tight packing. `bound` is the blocks' lower bound. The search stops early once a packing is within
/// 0.5% of the bound, or takes at most `ample` bytes.
pub(super) fn pack(blocks: &[Block], bound: usize, ample: usize) -> Packing {
    let (first, enough) = (sweep(blocks), ample.max(bound + bound / 200));
    if first.1 <= enough {
        return first;
    }
    let mirrored =
        Vec::from_iter(blocks.iter().map(|block| Block { first: !block.last, last: !block.first, ..*block }));
    let mut best = std::cmp::min_by_key(first, sweep(&mirrored), |packing| packing.1);
    let attempts = (COMPARISONS / (blocks.len() * blocks.len() / 2 + 1)).min(MOST_ATTEMPTS);
    let priorities: [Priority; 3] = [
        |block| (block.bytes, block.last - block.first),
        |block| (block.last - block.first, block.bytes),
        |block| (block.bytes.saturating_mul(block.last - block.first + 1), block.bytes),
    ];
    let mut orders = priorities.map(|priority| {
        let mut order = Vec::from_iter(0..blocks.len());
        order.sort_by_key(|&index| Reverse(priority(&blocks[index])));
        order
    });
    for attempt in 0..attempts {
        if best.1 <= enough {
            break;
        }
        let order = &mut orders[attempt % priorities.len()];
        let packing = first_fit(blocks, order);
        // Whatever stuck out above the bound goes first next time.
        order.sort_by_key(|&index| packing.0[index] + blocks[index].bytes <= bound);
        best = std::cmp::min_by_key(best, packing, |packing| packing.1);
    }
    best
}

/// Takes the blocks in `order`, and puts each at the lowest offset where it meets none placed before.
fn first_fit(blocks: &[Block], order: &[usize]) -> Packing {
    let (mut offsets, mut size) = (vec![0; blocks.len()], 0);
    let mut placed = Vec::<(usize, Block)>::with_capacity(blocks.len());
    for &index in order {
        let (block, mut offset) = (blocks[index], 0);
        for (start, other) in placed.iter().filter(|(_, other)| other.first <= block.last && block.first <= other.last)
        {
            if offset + block.bytes <= *start {
                break;
            }
            offset = offset.max(start + other.bytes);
        }
        placed.insert(placed.partition_point(|(start, _)| *start < offset), (offset, block));
        (offsets[index], size) = (offset, size.max(offset + block.bytes));
    }
    (offsets, size)
}

/// Goes through time as an allocator would, giving each block the smallest gap that holds it.
fn sweep(blocks: &[Block]) -> Packing {
    let (mut offsets, mut size, mut gaps) = (vec![0; blocks.len()], 0, FreeList::default());
    for (_, is_end, index) in events(blocks).into_iter().filter(|event| blocks[event.2].bytes > 0) {
        if is_end {
            gaps.free(offsets[index], blocks[index].bytes);
        } else {
            offsets[index] = gaps.take(blocks[index].bytes);
            size = size.max(gaps.top);
        }
    }
    (offsets, size)
}

/// The free runs below `top`. Everything above it is free too.
#[derive(Default)]
struct FreeList {
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
    top: usize,
}

impl FreeList {
    fn take(&mut self, bytes: usize) -> usize {
        let Some(&(size, offset)) = self.by_size.range((bytes, 0)..).next() else {
            self.top += bytes;
            return self.top - bytes;
        };
        self.remove(offset);
        self.insert(offset + bytes, size - bytes);
        offset
    }

    fn free(&mut self, mut offset: usize, mut bytes: usize) {
        bytes += self.remove(offset + bytes);
        if let Some((&start, _)) =
            self.by_offset.range(..offset).next_back().filter(|(start, size)| *start + *size == offset)
        {
            (offset, bytes) = (start, bytes + self.remove(start));
        }
        if offset + bytes == self.top { self.top = offset } else { self.insert(offset, bytes) }
    }

    fn insert(&mut self, offset: usize, bytes: usize) {
        if bytes > 0 {
            self.by_offset.insert(offset, bytes);
            self.by_size.insert((bytes, offset));
        }
    }

    /// Removes the gap that starts at `offset` and returns its size, or 0 if there is none.
    fn remove(&mut self, offset: usize) -> usize {
        self.by_offset.remove(&offset).inspect(|&bytes| _ = self.by_size.remove(&(bytes, offset))).unwrap_or(0)
    }
}
