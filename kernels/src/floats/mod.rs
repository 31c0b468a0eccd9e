//! Floats in the form in which they are stored: in 32 bits, in 16, or in blocks of small integers.

mod blocks;
pub(crate) mod decode;
mod quantize;

pub use blocks::BlockType;
use decode::{Decode, with_format};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::simd::{Simd, Vector, dispatch};
use crate::{Isa, Store, Target};

/// Floating-point numbers in the type in which they are stored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Floats<'a> {
    /// 32 bits each.
    F32(&'a [f32]),
    /// 16 bits each, with the range of `f32`.
    Bf16(&'a [bf16]),
    /// 16 bits each, with more digits and less range.
    F16(&'a [f16]),
    /// The bytes of whole blocks.
    Blocks(BlockType, &'a [u8]),
}

impl<'a> Floats<'a> {
    /// How many numbers there are.
    pub fn count(self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
            Self::Blocks(kind, bytes) => bytes.len() / kind.bytes() * kind.count(),
        }
    }

    /// Fills `target` with the numbers from `start` on. Panics if there are too few.
    pub fn widen(self, start: usize, target: &mut [f32]) {
        self.widen_on(Isa::detect(), start, target);
    }

    pub(crate) fn widen_on(self, isa: Isa, start: usize, target: &mut [f32]) {
        match self {
            Self::F32(values) => target.copy_from_slice(&values[start..][..target.len()]),
            Self::Bf16(values) => dispatch!(isa, |_simd| widen_bf16(&values[start..][..target.len()], target)),
            Self::F16(values) => values[start..][..target.len()].convert_to_f32_slice(target),
            Self::Blocks(kind, bytes) => widen_blocks(isa, kind, bytes, start, target),
        }
    }

    /// The numbers in a range, which in blocks must be whole ones.
    pub fn part(self, start: usize, count: usize) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[start..][..count]),
            Self::Bf16(values) => Self::Bf16(&values[start..][..count]),
            Self::F16(values) => Self::F16(&values[start..][..count]),
            Self::Blocks(kind, bytes) => Self::Blocks(kind, &bytes[kind.bytes_of(start)..][..kind.bytes_of(count)]),
        }
    }

    /// The numbers, if they are `f32`.
    pub fn wide(self) -> Option<&'a [f32]> {
        if let Self::F32(values) = self { Some(values) } else { None }
    }

    /// Where a number is stored, or would be.
    #[inline(always)]
    pub(crate) fn address(self, index: usize) -> *const f32 {
        match self {
            Self::F32(values) => values.as_ptr().wrapping_add(index),
            Self::Bf16(values) => values.as_ptr().wrapping_add(index).cast(),
            Self::F16(values) => values.as_ptr().wrapping_add(index).cast(),
            Self::Blocks(kind, bytes) => bytes.as_ptr().wrapping_add(index / kind.count() * kind.bytes()).cast(),
        }
    }
}

#[inline(always)]
pub(crate) fn widen_bf16(values: &[bf16], target: &mut [f32]) {
    target.iter_mut().zip(values).for_each(|(wide, value)| *wide = f32::from_bits(u32::from(value.to_bits()) << 16));
}

fn widen_blocks(isa: Isa, kind: BlockType, bytes: &[u8], mut start: usize, mut target: &mut [f32]) {
    let (count, size) = (kind.count(), kind.bytes());
    let whole = |first: usize, target: &mut [f32]| {
        let bytes = &bytes[first * size..][..target.len() / count * size];
        with_format!(kind, |Format| dispatch!(isa, |simd| widen_whole::<_, Format>(simd, bytes, target)));
    };
    while !target.is_empty() {
        let (block, skip) = (start / count, start % count);
        let len = if skip == 0 && target.len() >= count {
            let len = target.len() / count * count;
            whole(block, &mut target[..len]);
            len
        } else {
            let (len, mut values) = (target.len().min(count - skip), [0.0; BlockType::MOST_COUNT]);
            whole(block, &mut values[..count]);
            target[..len].copy_from_slice(&values[skip..][..len]);
            len
        };
        (start, target) = (start + len, &mut target[len..]);
    }
}

#[inline(always)]
fn widen_whole<S: Simd, D: Decode>(simd: S, bytes: &[u8], target: &mut [f32]) {
    for (block, target) in bytes.chunks_exact(D::BYTES).zip(target.chunks_exact_mut(D::COUNT)) {
        D::decode(
            simd,
            block,
            #[inline(always)]
            |at, vector| vector.store(&mut target[at..]),
        );
    }
}

/// A buffer for a result in either of the types that results are stored in, and how to store into it.
#[derive(Debug)]
pub enum AnyTarget<'a> {
    /// In 32 bits.
    F32(Target<'a>),
    /// In 16 bits. A sum is rounded once, when it is stored.
    Bf16(&'a mut [bf16], Store),
}

impl<'a> From<Target<'a>> for AnyTarget<'a> {
    fn from(target: Target<'a>) -> Self {
        Self::F32(target)
    }
}

impl<'a> AnyTarget<'a> {
    /// How many numbers it has room for.
    pub fn count(&self) -> usize {
        match self {
            Self::F32(target) => target.values.len(),
            Self::Bf16(values, _) => values.len(),
        }
    }

    /// The target for a range of the numbers.
    pub fn part(&mut self, range: std::ops::Range<usize>) -> AnyTarget<'_> {
        match self {
            Self::F32(target) => target.part(range).into(),
            Self::Bf16(values, store) => AnyTarget::Bf16(&mut values[range], *store),
        }
    }

    /// The target, if it is for `f32`.
    pub fn wide(self) -> Option<Target<'a>> {
        if let Self::F32(target) = self { Some(target) } else { None }
    }
}
