//! A rank's part of a tensor that is spread over ranks.

use std::ops::Range;

use super::{Mesh, Ranks, Tag};
use crate::Result;
use crate::task::TensorType;

/// A tensor that a group of ranks has cut along one axis.
#[derive(Clone)]
pub(crate) struct Partition {
    pub whole: TensorType,
    pub axis: usize,
    /// The number of equal pieces of the axis that the ranks share out.
    pub pieces: usize,
    pub ranks: Ranks,
}

impl Partition {
    /// The positions along the axis that `rank` has.
    pub fn positions(&self, rank: usize) -> Range<usize> {
        let (piece, share) =
            (self.whole.axes()[self.axis].size() / self.pieces, self.ranks.share_of(rank, self.pieces));
        share.start * piece..share.end * piece
    }

    /// The whole tensor, from each rank's `own` bytes.
    fn gather(&self, own: &[u8], element_bytes: usize) -> Result<Vec<u8>> {
        let [mut parts, mut whole] = [0; 2].map(|_| vec![0; self.whole.count() * element_bytes]);
        self.ranks.gather(Tag::Gathering, self.axis, own, &mut parts, self.pieces)?;
        let (sizes, mut rest) = (self.whole.sizes(), &parts[..]);
        for rank in 0..self.ranks.count() {
            let mut block = Block::all(&sizes);
            block.0[self.axis] = self.positions(rank);
            rest = block.paste(rest, &sizes, element_bytes, &mut whole);
        }
        Ok(whole)
    }
}

/// A range of positions along each axis of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Block(pub Vec<Range<usize>>);

impl Block {
    pub fn all(sizes: &[usize]) -> Self {
        Self(sizes.iter().map(|&size| 0..size).collect())
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.0.iter().map(Range::len).collect()
    }

    /// The ranges of bytes that the block covers in a row-major tensor of these `sizes`, in order.
    fn runs<'a>(&'a self, sizes: &'a [usize], element_bytes: usize) -> impl Iterator<Item = Range<usize>> + 'a {
        // The axes after the last one that is cut lie in one piece.
        let cut = (0..sizes.len()).rfind(|&axis| self.0[axis].len() != sizes[axis]);
        let inner = sizes[cut.map_or(0, |cut| cut + 1)..].iter().product::<usize>() * element_bytes;
        let (outer, along) = cut.map_or((&[][..], 0..1), |cut| (&self.0[..cut], self.0[cut].clone()));
        (0..outer.iter().map(Range::len).product()).map(move |mut run: usize| {
            let (mut start, mut stride) = (along.start, cut.map_or(1, |cut| sizes[cut]));
            for (range, size) in outer.iter().zip(sizes).rev() {
                start += (range.start + run % range.len()) * stride;
                (run, stride) = (run / range.len(), stride * size);
            }
            start * inner..(start + along.len()) * inner
        })
    }

    /// Copies the block's values from the start of `own` to their places in `whole`, and gives the rest of `own`.
    pub fn paste<'a>(&self, own: &'a [u8], sizes: &[usize], element_bytes: usize, whole: &mut [u8]) -> &'a [u8] {
        self.runs(sizes, element_bytes).fold(own, |own, run| {
            let (next, rest) = own.split_at(run.len());
            whole[run].copy_from_slice(next);
            rest
        })
    }
}

/// The part that a rank holds of a weight or a state which is spread over ranks. `stage`, `split` and `shard` each
/// narrow it down, in that order.
#[derive(Clone)]
pub(crate) struct Part {
    pub whole: TensorType,
    /// In a pipeline: the one stage that holds the tensor, and this rank's group of stages.
    pub stage: Option<(usize, Ranks)>,
    /// How the ranks of a tensor-parallel group split it.
    pub split: Option<Partition>,
    /// How the ranks that share a batch shard the part that is left after `split`.
    pub shard: Option<Partition>,
}

impl Part {
    /// The whole tensor, not narrowed down in any way.
    pub fn of(whole: &TensorType) -> Self {
        Self { whole: whole.clone(), stage: None, split: None, shard: None }
    }

    /// Whether this rank has any of it.
    pub fn is_here(&self) -> bool {
        self.stage.as_ref().is_none_or(|(stage, stages)| *stage == stages.rank())
    }

    /// Whether no rank has all of it.
    pub fn is_cut(&self) -> bool {
        self.split.is_some() || self.shard.is_some()
    }

    /// Whether this rank is the first to hold its part, among the ranks that see the same samples.
    pub fn is_first_in_group(&self, mesh: &Mesh) -> bool {
        self.is_here() && (self.split.is_some() || mesh.tensor.rank() == 0)
    }

    /// Whether this rank is the first to hold its part, among all ranks.
    pub fn is_first_copy(&self, mesh: &Mesh) -> bool {
        self.is_first_in_group(mesh) && (self.shard.is_some() || mesh.data.rank() == 0)
    }

    /// The positions that this rank has, if it has any.
    pub fn block(&self) -> Option<Block> {
        let mut block = Block::all(&self.whole.sizes());
        for partition in self.split.iter().chain(&self.shard) {
            let (own, outer) = (partition.positions(partition.ranks.rank()), &mut block.0[partition.axis]);
            *outer = outer.start + own.start..outer.start + own.end;
        }
        self.is_here().then_some(block)
    }

    /// Whether the two give this rank the same elements.
    pub fn is_like(&self, other: &Self) -> bool {
        self.whole.is_like(&other.whole) && self.block() == other.block()
    }

    /// This rank's bytes of the `whole` tensor.
    pub fn cut(&self, whole: &[u8]) -> Vec<u8> {
        let (Some(block), sizes) = (self.block(), self.whole.sizes()) else { return Vec::new() };
        Vec::from_iter(block.runs(&sizes, self.whole.element().bytes()).map(|run| &whole[run])).concat()
    }

    /// The whole tensor, from each rank's `own` bytes.
    pub fn gather(&self, own: &[u8]) -> Result<Vec<u8>> {
        let mut partitions = self.shard.iter().chain(&self.split);
        let mut whole = match self.is_here() {
            true => partitions.try_fold(own.to_vec(), |own, next| next.gather(&own, self.whole.element().bytes()))?,
            false => vec![0; self.whole.bytes()],
        };
        self.stage.iter().try_for_each(|(stage, stages)| stages.broadcast(Tag::Gathering, *stage, &mut whole))?;
        Ok(whole)
    }
}
