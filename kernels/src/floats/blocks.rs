//! The types of block in GGUF files.

use std::fmt;

use super::decode::{Decode, with_format};

/// A way to store a run of weights as small integers with shared scales. The names and the layouts are those of GGUF.
///
/// The digit is the number of bits of each integer. Types that end in `K` or `XS` have blocks of 256 weights, and the others
/// have blocks of 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs, non_camel_case_types)]
pub enum BlockType {
    Q8_0,
    Q5_0,
    Q5_1,
    Q4_0,
    Q4_1,
    Q6_K,
    Q5_K,
    Q4_K,
    Q3_K,
    Q2_K,
    IQ4_NL,
    IQ4_XS,
}

impl BlockType {
    pub(crate) const MOST_COUNT: usize = 256;

    /// The weights of one block.
    #[inline]
    pub fn count(self) -> usize {
        with_format!(self, |Format| Format::COUNT)
    }

    /// The size of one block.
    #[inline]
    pub fn bytes(self) -> usize {
        with_format!(self, |Format| Format::BYTES)
    }

    /// The size of the blocks that hold so many weights.
    pub fn bytes_of(self, count: usize) -> usize {
        count.div_ceil(self.count()).saturating_mul(self.bytes())
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}
