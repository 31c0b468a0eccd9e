//! The one way to move data: between strided views, converting the element type and summing over axes on the way.

mod convert;
mod sum;
mod tile;

use std::cmp::Reverse;

use crate::extent::extent;
use crate::{BlockType, Engine, Floats, Store};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// `f32`
    F32,
    /// `half::bf16`
    Bf16,
    /// `half::f16`
    F16,
    /// `i64`
    I64,
    /// `i32`
    I32,
    /// `u8`
    U8,
    /// A byte that is 0 for false.
    Bool,
    /// Weights in blocks. They are only read, and only as a whole dense tensor that becomes `F32` or stays as it is.
    Blocks(BlockType),
}

impl Element {
    /// A number that no other type has. A GPU's kernels know the types by it.
    pub fn number(self) -> usize {
        let plain = [Self::F32, Self::Bf16, Self::F16, Self::I64, Self::I32, Self::U8, Self::Bool];
        match self {
            Self::Blocks(kind) => plain.len() + kind as usize,
            _ => plain.iter().take_while(|&&other| other != self).count(),
        }
    }

    /// The size of one element, which for blocks is rounded to a byte.
    pub const fn bytes(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::U8 | Self::Bool | Self::Blocks(_) => 1,
        }
    }

    /// The size of so many elements.
    pub fn bytes_of(self, count: usize) -> usize {
        if let Self::Blocks(kind) = self { kind.bytes_of(count) } else { count.saturating_mul(self.bytes()) }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16 | Self::Blocks(_))
    }
}

/// One axis of a transfer: its size, and its strides in the source and in the destination.
#[derive(Clone, Copy, Debug)]
struct Dimension {
    size: usize,
    from: usize,
    to: usize,
}

impl Dimension {
    /// Stands in for an axis that is not there.
    const UNIT: Self = Self { size: 1, from: 1, to: 1 };
}

/// A copy from one strided view to another of the same sizes.
///
/// - Types convert as PyTorch casts them: floats round to nearest, a float becomes an integer by dropping its
///   fraction and saturating, integers wrap, and `Bool` is 1 for anything but 0.
/// - A source stride of 0 broadcasts.
/// - A destination stride of 0 sums over that axis. An empty sum is 0.
#[derive(Clone, Debug)]
pub struct Transfer {
    from: Element,
    to: Element,
    /// The axes of the destination, but for the two that a tile spans. Outermost first.
    outer: Vec<Dimension>,
    rows: Dimension,
    /// The axis along which the destination is densest.
    columns: Dimension,
    /// The axes to sum over, the one along which the source is densest last.
    summed: Vec<Dimension>,
    /// The bytes from the first element to the end of the last, in the source and in the destination.
    extents: [usize; 2],
}

impl Transfer {
    /// Plans a transfer. Strides are in elements.
    ///
    /// # Panics
    /// If there is not a stride for each size, or the destination sums but is not of a float type, or its other axes
    /// do not nest, as they do in any permutation of a slice of a dense tensor.
    pub fn new(sizes: &[usize], from: (Element, &[usize]), to: (Element, &[usize])) -> Self {
        assert!(from.1.len() == sizes.len() && to.1.len() == sizes.len(), "there must be a stride for each size");
        let all = (0..sizes.len()).map(|axis| Dimension { size: sizes[axis], from: from.1[axis], to: to.1[axis] });
        let (mut summed, mut kept): (Vec<_>, Vec<_>) = all.filter(|axis| axis.size != 1).partition(|axis| axis.to == 0);
        let empty = Dimension { size: 0, ..Dimension::UNIT };
        if kept.iter().any(|axis| axis.size == 0) || sizes.contains(&0) && !to.0.is_float() {
            (summed, kept) = (vec![], vec![empty]);
        }
        assert!(summed.is_empty() || to.0.is_float(), "only floats can be summed into");
        kept.sort_by_key(|axis| Reverse(axis.to));
        summed.sort_by_key(|axis| Reverse(axis.from));

        // Threads rely on this: different rows of the destination do not interleave.
        for (index, axis) in kept.iter().enumerate() {
            assert!(axis.to >= span(&kept[index + 1..], |axis| axis.to), "the destination's axes overlap");
        }
        let spans = [span(&[&kept[..], &summed[..]].concat(), |axis| axis.from), span(&kept, |axis| axis.to)];
        let extents = [from.0.bytes_of(spans[0]), to.0.bytes_of(spans[1])];

        let (mut outer, summed) = (merged(kept), merged(summed));
        let columns = outer.pop().unwrap_or(Dimension::UNIT);
        // A tile should span the densest axis of the source too.
        let densest = outer.iter().position(|axis| axis.from == 1).filter(|_| columns.from > 1);
        let rows = densest.map(|axis| outer.remove(axis)).or_else(|| outer.pop()).unwrap_or(Dimension::UNIT);
        Self { from: from.0, to: to.0, outer, rows, columns, summed, extents }
    }

    /// The two element types, the axes that are kept and those that are summed. Each axis is its size and its two
    /// strides, and the innermost comes first.
    pub fn parts(&self) -> ([Element; 2], Vec<[usize; 3]>, Vec<[usize; 3]>) {
        let plain = |axis: &Dimension| (axis.size != 1).then_some([axis.size, axis.from, axis.to]);
        let kept = [&self.columns, &self.rows].into_iter().chain(self.outer.iter().rev()).filter_map(plain);
        ([self.from, self.to], kept.collect(), self.summed.iter().rev().filter_map(plain).collect())
    }

    /// Moves the elements. Each slice starts at its view's first element, aligned to its type, and may go on past the
    /// last. Bytes of `destination` outside the view are left alone.
    pub fn run(&self, engine: &Engine, source: &[u8], destination: &mut [u8], store: Store) {
        assert!(source.len() >= self.extents[0], "the source is too short");
        assert!(destination.len() >= self.extents[1], "the destination is too short");
        let (source, destination) = (&source[..self.extents[0]], &mut destination[..self.extents[1]]);
        if destination.is_empty() {
            return;
        }
        if let Element::Blocks(kind) = self.from {
            self.run_blocks(engine, kind, source, destination, store);
        } else if self.summed.is_empty() {
            tile::copy(engine, self, source, destination, store);
        } else {
            sum::sum(engine, self, source, destination, store);
        }
    }

    fn run_blocks(&self, engine: &Engine, kind: BlockType, source: &[u8], destination: &mut [u8], store: Store) {
        const CHUNK: usize = 1 << 16;
        let is_dense = self.rows.size == 1 && (self.columns.from, self.columns.to) == (1, 1) && self.summed.is_empty();
        assert!(
            is_dense && store == Store::Overwrite && [self.from, Element::F32].contains(&self.to),
            "blocks are only widened"
        );
        if self.to == self.from {
            return destination.copy_from_slice(source);
        }
        engine.parallel_chunks(bytemuck::cast_slice_mut(destination), CHUNK, |chunk, values| {
            Floats::Blocks(kind, source).widen_on(engine.isa(), chunk * CHUNK, values);
        });
    }
}

/// The number of elements from the first of a view to its last.
fn span(axes: &[Dimension], stride: fn(&Dimension) -> usize) -> usize {
    extent(axes.iter().map(|axis| (axis.size, stride(axis))))
}

/// Joins each axis to the one before it where both views step through the two as through one.
fn merged(mut axes: Vec<Dimension>) -> Vec<Dimension> {
    axes.dedup_by(|inner, outer| {
        let joins =
            outer.from == inner.from.saturating_mul(inner.size) && outer.to == inner.to.saturating_mul(inner.size);
        if joins {
            *outer = Dimension { size: outer.size * inner.size, ..*inner };
        }
        joins
    });
    axes
}

/// The number of positions along `axes`.
fn count(axes: &[Dimension]) -> usize {
    axes.iter().map(|axis| axis.size).product()
}

/// The offsets in the source and in the destination of a position along `axes`, counted in row-major order.
fn offsets(axes: &[Dimension], mut position: usize) -> (usize, usize) {
    let (mut from, mut to) = (0, 0);
    for axis in axes.iter().rev() {
        from += position % axis.size * axis.from;
        to += position % axis.size * axis.to;
        position /= axis.size;
    }
    (from, to)
}
