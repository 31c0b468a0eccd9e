//! What a host kernel can ask of its device.

use std::fmt;
use std::sync::{Arc, Mutex};

use slotgrad_kernels::matmul::{Epilogue, Matmul, Strides};
use slotgrad_kernels::{Engine, Precision};

use super::Target;
use crate::Result;
use crate::error::ensure;

/// The host, as a [`Kernel`](super::Kernel) sees it: the tuned CPU with its threads, or the interpreter.
pub struct Cpu {
    pub(crate) engine: Engine,
    /// If true, an operator's definition runs in place of its kernel wherever it has one. Such a device is the
    /// reference when kernels are checked.
    pub(crate) prefers_definitions: bool,
    /// A hash of each use of a user's kernel that has passed its trial in this session. `None` if kernels are not tried.
    pub(crate) tried: Option<Arc<Mutex<foldhash::HashSet<u64>>>>,
}

impl Cpu {
    pub(crate) fn new(engine: Engine) -> Self {
        Self { engine, prefers_definitions: false, tried: None }
    }

    /// The interpreter. With it, a kernel for another device can call the `init` of the host's, to ask for the same layouts.
    pub fn interpreter() -> Self {
        Self::new(Engine::reference())
    }

    /// What the numeric routines in the crate `slotgrad-kernels` run on.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The same threads, with products that round their operands.
    pub(crate) fn with_precision(&self, precision: Precision) -> Self {
        Self { engine: self.engine.with_precision(precision), tried: None, ..*self }
    }

    /// Whether this is the interpreter, which runs plain loops on the caller's thread.
    pub fn is_interpreter(&self) -> bool {
        self.engine.is_reference()
    }

    /// How many threads share the work, the caller's included.
    pub fn threads(&self) -> usize {
        self.engine.threads()
    }

    /// Calls `work` once for each of `0..pieces`, on the device's threads, and returns when all calls have.
    pub fn parallel(&self, pieces: usize, work: impl Fn(usize) + Sync) {
        self.engine.parallel(pieces, work);
    }

    /// Cuts `values` into chunks of `len`, of which the last may be short, and calls `work` with the index and the
    /// elements of each, on the device's threads.
    pub fn parallel_chunks<T: Send>(&self, values: &mut [T], len: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        self.engine.parallel_chunks(values, len.max(1), work);
    }

    /// Stores the product `a · b` in `c`, which is row-major, with the kernel that `linear` uses.
    pub fn matmul(&self, a: Matrix<'_>, b: Matrix<'_>, c: Target<'_>) -> Result<()> {
        let (rows, depth, columns) = (a.rows, a.columns, b.columns);
        ensure!(depth == b.rows, Size, "cannot multiply {a:?} by {b:?}: the inner sizes differ");
        for (matrix, len) in
            [(a, a.values.len()), (b, b.values.len()), (Matrix::new(&[], rows, columns), c.values.len())]
        {
            ensure!(
                matrix.rows.checked_mul(matrix.columns) == Some(len),
                Size,
                "{matrix:?} cannot have {len} elements"
            );
        }
        let product = Matmul { a: a.strides, b: b.strides, ..Matmul::new(rows, depth, columns) };
        product.run(&self.engine, a.values, b.values, Epilogue::default(), c);
        Ok(())
    }
}

impl Clone for Cpu {
    fn clone(&self) -> Self {
        self.with_precision(self.engine.precision())
    }
}

impl fmt::Debug for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_interpreter() {
            true => f.write_str("interpreter"),
            false => write!(f, "cpu ({}, {} threads)", self.engine.isa(), self.threads()),
        }
    }
}

/// An operand of [`Cpu::matmul`].
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    strides: Strides,
}

impl<'a> Matrix<'a> {
    /// A matrix stored row by row.
    pub fn new(values: &'a [f32], rows: usize, columns: usize) -> Self {
        Self { values, rows, columns, strides: Strides::row_major(columns) }
    }

    /// Its transpose, which costs no copy.
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, strides: self.strides.transposed(), ..self }
    }
}

impl fmt::Debug for Matrix<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a {} by {} matrix", self.rows, self.columns)
    }
}
