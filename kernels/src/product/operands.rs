//! How a caller describes the operands of a product, and what follows it.

use crate::Floats;

/// Where a matrix keeps its elements: `(i, j)` is at `i * row + j * column`. A stride of 0 broadcasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// From one row to the next.
    pub row: usize,
    /// From one column to the next.
    pub column: usize,
}

impl Strides {
    /// Those of a dense matrix with this many columns, stored row by row.
    pub fn row_major(columns: usize) -> Self {
        Self { row: columns, column: 1 }
    }

    /// The same elements, read as the transposed matrix.
    pub fn transposed(self) -> Self {
        Self { row: self.column, column: self.row }
    }
}

/// What happens to a product before it is stored: `relu(product + bias + residual)`.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue<'a, R = &'a [f32]> {
    /// One value for each column or output channel.
    pub bias: Option<&'a [f32]>,
    /// Laid out like the result.
    pub residual: Option<R>,
    /// Whether negative values become zero. This comes last: after adding to a partial sum, too.
    pub relu: bool,
}

impl<R> Default for Epilogue<'_, R> {
    fn default() -> Self {
        Self { bias: None, residual: None, relu: false }
    }
}

impl<'a> From<Epilogue<'a>> for Epilogue<'a, Floats<'a>> {
    fn from(Epilogue { bias, residual, relu }: Epilogue<'a>) -> Self {
        Self { bias, residual: residual.map(Floats::F32), relu }
    }
}

/// How a layer's weight is packed. On one engine, layers that differ only in the sizes of their data can share a packed weight
/// if this is the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// Tells the methods apart.
    pub form: u32,
    /// The number of elements.
    pub len: usize,
}
