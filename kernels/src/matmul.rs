//! Matrix products with any strides, alone or in batches.
//!
//! They take no scratch: operands are packed into the [engine's workspace](Engine::workspace_bytes).

pub(crate) mod blocked;
pub(crate) mod reference;
pub(crate) mod tuned;
pub(crate) mod words;

use crate::extent::{extent, is_disjoint};
pub use crate::product::{Epilogue, Strides};
use crate::{Engine, Target};

/// An axis of a batch of products: its size, and the stride of each operand along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchAxis {
    /// How many products lie along the axis.
    pub size: usize,
    /// 0 broadcasts `a`.
    pub a: usize,
    /// 0 broadcasts `b`.
    pub b: usize,
    /// 0 sums the products along the axis, as the gradient of a broadcast operand needs.
    pub c: usize,
}

/// `c = alpha · a · b`, where `a` is `[rows, depth]` and `b` is `[depth, columns]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matmul {
    /// The rows of `a` and `c`.
    pub rows: usize,
    /// The length of each sum.
    pub depth: usize,
    /// The columns of `b` and `c`.
    pub columns: usize,
    /// Scales the product.
    pub alpha: f32,
    /// The layout of `a`.
    pub a: Strides,
    /// The layout of `b`.
    pub b: Strides,
    /// From one row of `c` to the next; its columns are adjacent. Elements between the rows are left alone.
    pub c_row_stride: usize,
}

impl Matmul {
    /// The plain product of dense, row-major matrices.
    pub fn new(rows: usize, depth: usize, columns: usize) -> Self {
        let (a, b) = (Strides::row_major(depth), Strides::row_major(columns));
        Self { rows, depth, columns, alpha: 1.0, a, b, c_row_stride: columns }
    }

    /// Computes one product. Panics if a slice is too short or the rows of `c` overlap.
    pub fn run(&self, engine: &Engine, a: &[f32], b: &[f32], epilogue: Epilogue, c: Target) {
        self.run_all(engine, &[], a, b, epilogue, c);
    }

    /// Computes a product for each index of `batch`. Panics if a slice is too short or the results overlap.
    pub fn run_batched(&self, engine: &Engine, batch: &[BatchAxis], a: &[f32], b: &[f32], c: Target) {
        self.run_all(engine, batch, a, b, Epilogue::default(), c);
    }

    fn run_all(&self, engine: &Engine, batch: &[BatchAxis], a: &[f32], b: &[f32], epilogue: Epilogue, c: Target) {
        let a_axes = batch.iter().map(|axis| (axis.size, axis.a));
        let b_axes = batch.iter().map(|axis| (axis.size, axis.b));
        let c_axes = batch.iter().filter(|axis| axis.c != 0).map(|axis| (axis.size, axis.c));
        let c_axes = c_axes.chain([(self.rows, self.c_row_stride), (self.columns, 1)]);
        let a_len = extent(a_axes.chain([(self.rows, self.a.row), (self.depth, self.a.column)]));
        let b_len = extent(b_axes.chain([(self.depth, self.b.row), (self.columns, self.b.column)]));
        let c_len = extent(c_axes.clone());
        assert!(a.len() >= a_len && b.len() >= b_len && c.values.len() >= c_len, "a slice is too short for {self:?}");
        assert!(is_disjoint(c_axes), "the results of {self:?} overlap");
        assert!(epilogue.bias.is_none_or(|bias| bias.len() == self.columns), "the bias does not fit {self:?}");
        assert!(epilogue.residual.is_none_or(|values| values.len() >= c_len), "the residual does not fit {self:?}");
        if c_len == 0 {
            return;
        }
        if engine.is_reference() {
            let [a, b] = [a, b].map(|values| engine.precision().rounded(values));
            reference::run(self, Batch(batch), &a, &b, epilogue, c);
        } else {
            tuned::run(engine, self, Batch(batch), a, b, epilogue, c);
        }
    }
}

/// A batch, seen as a list of results that are each a sum of terms.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a>(pub &'a [BatchAxis]);

impl Batch<'_> {
    pub fn results(self) -> usize {
        self.0.iter().filter(|axis| axis.c != 0).map(|axis| axis.size).product()
    }

    pub fn terms(self) -> usize {
        self.0.iter().filter(|axis| axis.c == 0).map(|axis| axis.size).product()
    }

    /// Where a result starts in `c`.
    pub fn result_offset(self, mut result: usize) -> usize {
        self.0.iter().rev().filter(|axis| axis.c != 0).map(|axis| next_digit(&mut result, axis.size) * axis.c).sum()
    }

    /// Where the operands of one term start in `a` and `b`.
    pub fn operand_offsets(self, mut result: usize, mut term: usize) -> (usize, usize) {
        self.0.iter().rev().fold((0, 0), |(a, b), axis| {
            let index = next_digit(if axis.c == 0 { &mut term } else { &mut result }, axis.size);
            (a + index * axis.a, b + index * axis.b)
        })
    }
}

fn next_digit(number: &mut usize, base: usize) -> usize {
    let digit = *number % base;
    *number /= base;
    digit
}
