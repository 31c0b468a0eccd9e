//! A dense tensor as seen from one of its axes.

/// The highest rank that a kernel takes.
pub const MAX_RANK: usize = 8;

/// The sizes of a dense tensor, folded around one axis to `(outer, len, inner)`.
///
/// A *line* is the `len` elements that differ only along the axis. They lie `inner` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    /// The product of the sizes before the axis.
    pub outer: usize,
    /// The size of the axis.
    pub len: usize,
    /// The product of the sizes after the axis.
    pub inner: usize,
}

impl Axis {
    /// Folds `sizes` around the one numbered `axis`.
    pub fn of(sizes: &[usize], axis: usize) -> Self {
        Self { outer: sizes[..axis].iter().product(), len: sizes[axis], inner: sizes[axis + 1..].iter().product() }
    }

    /// The number of elements.
    pub fn elements(self) -> usize {
        self.outer * self.len * self.inner
    }

    /// The number of lines, which is the number of elements that a reduction leaves.
    pub fn lines(self) -> usize {
        self.outer * self.inner
    }

    /// The same tensor with another size along the axis.
    pub(crate) fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }

    /// The offsets of the elements of one line.
    pub(crate) fn line(self, line: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
        let first = line / self.inner * self.len * self.inner + line % self.inner;
        (0..self.len).map(move |step| first + step * self.inner)
    }
}
