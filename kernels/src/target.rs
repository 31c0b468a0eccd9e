//! Where a kernel puts a result.

/// Whether a result replaces what its buffer holds, or is added to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Store {
    /// The buffer holds stale values, perhaps NaN: write every element, and read none first.
    Overwrite,
    /// The buffer holds a partial sum: add to it.
    Add,
}

/// A buffer for a result, and how to store into it.
#[derive(Debug)]
pub struct Target<'a> {
    /// The elements.
    pub values: &'a mut [f32],
    /// Whether to replace them or add to them.
    pub store: Store,
}

impl<'a> Target<'a> {
    /// A target whose present values are stale.
    pub fn overwrite(values: &'a mut [f32]) -> Self {
        Self { values, store: Store::Overwrite }
    }

    /// A target that holds a partial sum.
    pub fn add(values: &'a mut [f32]) -> Self {
        Self { values, store: Store::Add }
    }

    /// The values, ready to be added to: stale ones are set to zero first.
    pub fn into_sum(self) -> &'a mut [f32] {
        if self.store == Store::Overwrite {
            self.values.fill(0.0);
        }
        self.values
    }

    /// Stores one element of a result.
    #[inline]
    pub(crate) fn put(&mut self, index: usize, value: f64) {
        let slot = &mut self.values[index];
        *slot = if self.store == Store::Add { f64::from(*slot) + value } else { value } as f32;
    }

    /// The target for a range of the elements.
    #[inline]
    pub(crate) fn part(&mut self, range: std::ops::Range<usize>) -> Target<'_> {
        Target { values: &mut self.values[range], store: self.store }
    }
}
