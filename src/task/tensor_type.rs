//! A tensor's element type, axes and sizes, as values.

use std::borrow::Cow;
use std::fmt;

use smallvec::SmallVec;

use super::ElementType;
use super::layout::ByAxis;
use crate::Result;
use crate::error::{bail, ensure};

/// The most axes that a tensor can have.
pub(crate) const MAX_RANK: usize = 8;

/// The most elements that a tensor can have. Sums of many tensors' bytes then still fit in 64 bits.
pub(crate) const MAX_ELEMENTS: usize = if usize::BITS >= 64 { (1u64 << 40) as usize } else { 1 << 27 };

/// One axis of a tensor: its size, and its name if it has one. It prints as `Embed=768`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// Empty for an axis without a name, which matches any other.
    pub(crate) name: Cow<'static, str>,
    pub(crate) size: usize,
}

impl Extent {
    /// The name of the axis, if it has one.
    pub fn name(&self) -> Option<&str> {
        Some(&*self.name).filter(|name| !name.is_empty())
    }

    /// Its size.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The same axis with another size.
    pub fn resized(&self, size: usize) -> Self {
        Self { name: self.name.clone(), size }
    }
}

impl From<usize> for Extent {
    fn from(size: usize) -> Self {
        Self { name: Cow::Borrowed(""), size }
    }
}

impl From<&Extent> for Extent {
    fn from(extent: &Extent) -> Self {
        extent.clone()
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(f, "{name}={}", self.size),
            None => write!(f, "{}", self.size),
        }
    }
}

/// The axes of a tensor. Graphs hold very many of these lists, so up to four axes are stored without an allocation.
pub(crate) type Extents = SmallVec<[Extent; 4]>;

/// The element type and the axes of a tensor. It prints as `f32 (Batch=32, Embed=768)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    pub(crate) element: ElementType,
    pub(crate) axes: Extents,
}

impl TensorType {
    /// The type of its elements.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// Its axes, outermost first.
    pub fn axes(&self) -> &[Extent] {
        &self.axes
    }

    /// The axis at `position`, or an error that says there is none.
    pub fn axis(&self, position: usize) -> Result<&Extent> {
        match self.axes.get(position) {
            Some(axis) => Ok(axis),
            None => bail!(Size, "there is no axis {position} in {}: axes count from 0", Axes(&self.axes)),
        }
    }

    /// The number of its axes.
    pub fn rank(&self) -> usize {
        self.axes.len()
    }

    /// The size of each axis.
    pub fn sizes(&self) -> Vec<usize> {
        self.axes.iter().map(Extent::size).collect()
    }

    /// The number of its elements.
    pub fn count(&self) -> usize {
        self.axes.iter().map(Extent::size).product()
    }

    /// [`sizes`](Self::sizes) without an allocation.
    pub(crate) fn by_axis(&self) -> ByAxis {
        self.axes.iter().map(Extent::size).collect()
    }

    /// Whether the two differ in nothing but the names of their axes.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.element == other.element && self.by_axis() == other.by_axis()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.element.bytes_of(self.count())
    }

    /// Refuses a tensor so large that its strides or bytes could overflow, even if another axis is empty.
    pub(crate) fn check_limits(&self) -> Result<()> {
        let axes = Axes(&self.axes);
        ensure!(self.rank() <= MAX_RANK, Size, "{axes} has {} axes, and the limit is {MAX_RANK}", self.rank());
        let count = self.axes.iter().try_fold(1usize, |count, axis| count.checked_mul(axis.size.max(1)));
        ensure!(
            count.is_some_and(|count| count <= MAX_ELEMENTS),
            Size,
            "{axes} is too large: a tensor has at most 2^{} elements",
            MAX_ELEMENTS.ilog2()
        );
        Ok(())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.element, Axes(&self.axes))
    }
}

/// Prints axes as `(Batch=32, Embed=768)`.
pub(crate) struct Axes<'a>(pub &'a [Extent]);

impl fmt::Display for Axes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({})", self.0.iter().map(Extent::to_string).collect::<Vec<_>>().join(", "))
    }
}
