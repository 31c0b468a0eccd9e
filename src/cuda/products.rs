//! Matrix products in the session's precision.
//!
//! cuBLASLt does a product with as much of its epilogue as it will take. What it refuses altogether goes to a plain kernel.

use slotgrad_kernels::copy::Element;
use slotgrad_kernels::cuda::{Activation, Gemm, Matrix};

use super::launcher::{BLOCK, Grid, Out, Pointer, Temporary, joined, launch, words};
use super::resources::ScratchLayout;
use super::tally::Started;
use super::{Cuda, Elements, OnDevice, Raw, Slice, Target};
use crate::error::{bail, ensure};
use crate::plan::Units;
use crate::{Precision, Result};

/// The fastest kernels for tensor cores want each line of a matrix to start at, and to be as long as, a multiple of so many bytes.
const ALIGNMENT: usize = 16;
/// A product with fewer rows, terms or columns takes little longer than padded copies of its matrices would.
const FEWEST_PADDED: usize = 64;

/// The address of the float `count` places on.
pub fn offset(start: impl Pointer, count: usize) -> u64 {
    Elements::of(start).skip(count).address
}

/// One matrix, stored row by row.
pub fn rows(start: impl Pointer, columns: usize) -> Matrix {
    Matrix { address: start.at(), element: start.stored(), row: columns, column: 1, batch: 0 }
}

/// The same elements, read as the transposed matrices.
pub fn transposed(matrix: Matrix) -> Matrix {
    Matrix { row: matrix.column, column: matrix.row, ..matrix }
}

fn first_of(matrix: Matrix) -> Elements {
    Elements { address: matrix.address, element: matrix.element }
}

/// What is done to a product's results: `activation(product + residual + bias)`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    /// One row.
    pub bias: Elements,
    /// It lies as the results do.
    pub residual: Elements,
    /// What is applied last.
    pub activation: Option<Activation>,
}

/// How a product's matrices are given to cuBLAS.
struct Staging {
    /// With the padding.
    sizes: [usize; 4],
    /// For each matrix that cannot be given as it lies, its copy, at an offset in the temporary.
    copies: [Option<Matrix>; 3],
    room: ScratchLayout,
}

/// Which of a product's sizes are the rows and the columns of `a`, `b` and `c`.
const AXES: [[usize; 2]; 3] = [[1, 2], [2, 3], [1, 3]];

/// With a product's sizes: the places among those of the number of lines in one of its matrices and of their length, and the
/// distance between them.
fn lines(sizes: [usize; 4], which: usize, matrix: Matrix) -> ([usize; 2], usize) {
    let [rows, columns] = AXES[which];
    let (by_rows, distance) = matrix.lines(sizes[rows], sizes[columns]);
    (if by_rows { [rows, columns] } else { [columns, rows] }, distance)
}

impl Raw {
    /// The type in which products take their operands. Those of another type are copied first.
    pub fn operand_type(&self) -> Element {
        match self.setting.precision {
            Precision::Bf16 => Element::Bf16,
            Precision::F16 => Element::F16,
            _ => Element::F32,
        }
    }

    fn product_units(&self) -> Units {
        match self.setting.precision {
            Precision::F32 if self.setting.tf32 => Units::Tf32,
            Precision::F32 => Units::Plain,
            _ => Units::Narrow,
        }
    }

    fn staging(&self, sizes: [usize; 4], matrices: [Matrix; 3]) -> Staging {
        let (operand, mut own) =
            (self.operand_type(), Staging { sizes, copies: [None; 3], room: ScratchLayout::default() });
        let pads = self.product_units() != Units::Plain && sizes[1..].iter().all(|&size| size >= FEWEST_PADDED);
        for (which, matrix) in matrices.into_iter().enumerate().filter(|_| pads) {
            let ([_, length], _) = lines(sizes, which, matrix);
            own.sizes[length] = sizes[length].next_multiple_of(ALIGNMENT / operand.bytes());
        }
        for (which, matrix) in matrices.into_iter().enumerate() {
            let (([count, length], distance), element) = (
                lines(sizes, which, matrix),
                if which == 2 && matrix.element != operand { Element::F32 } else { operand },
            );
            let starts = [matrix.address as usize, element.bytes_of(distance), element.bytes_of(matrix.batch)];
            let is_grown = AXES[which].iter().any(|&axis| own.sizes[axis] != sizes[axis]);
            if element != matrix.element || is_grown || (pads && starts.iter().any(|start| start % ALIGNMENT != 0)) {
                let (each, width) = (own.sizes[count] * own.sizes[length], own.sizes[length]);
                // An operand that the whole batch shares is copied once.
                let (copies, batch) = if matrix.batch == 0 { (1, 0) } else { (sizes[0], each) };
                let copy = Matrix {
                    address: own.room.take(element.bytes_of(copies * each)),
                    element,
                    row: width,
                    column: 1,
                    batch,
                };
                own.copies[which] = Some(if count == AXES[which][0] { copy } else { transposed(copy) });
            }
        }
        own
    }

    /// In `init`: announces a product of such matrices, whose addresses do not matter.
    pub fn reserve_product(&self, sizes: [usize; 4], matrices: [Matrix; 3]) {
        self.reserve(Temporary::Staged, self.staging(sizes, matrices).room.bytes());
    }

    /// Copies `count` matrices, each of which has so many lines of a length and a stride, into larger or smaller ones. Those may
    /// be of another type, and are filled up with zeros.
    pub(crate) fn copy_padded(&self, count: usize, from: (Elements, [usize; 4]), to: (Out, [usize; 4])) -> Result<()> {
        let [source, destination]: [[u64; 6]; 2] = [(from.0.words(), from.1), (to.0.words(), to.1)]
            .map(|(first, sizes)| joined(first.into_iter().chain(words(sizes))));
        launch!(self, COPY.copy_padded, self.grid(count * to.1[0] * to.1[1].div_ceil(8)); source, destination, count)
    }

    /// `c = a · b` for a batch of the sizes `[count, rows, depth, columns]`. The rows of `c` are adjacent elements, and together the
    /// results have no gaps.
    pub fn multiply(&self, sizes: [usize; 4], a: Matrix, b: Matrix, c: Matrix, adds: bool) -> Result<()> {
        self.multiply_with(sizes, [a, b, c], adds, Epilogue::default()).map(drop)
    }

    /// The same with an epilogue. It gives what is left to do of that.
    pub fn multiply_with(
        &self,
        sizes: [usize; 4],
        matrices: [Matrix; 3],
        adds: bool,
        epilogue: Epilogue,
    ) -> Result<Epilogue> {
        let [count, rows, _, columns] = sizes;
        if sizes.contains(&0) {
            let bytes = if adds { 0 } else { matrices[2].element.bytes_of(count * rows * columns) };
            return self.fill_zeros(matrices[2].address, bytes).map(|()| epilogue);
        }
        let Staging { sizes: padded, copies, room } = self.staging(sizes, matrices);
        let start = if room.bytes() > 0 { self.temporary(Temporary::Staged, room.bytes())? } else { 0 };
        let copies = copies.map(|copy| copy.map(|copy| Matrix { address: start + copy.address, ..copy }));
        let side = |sizes: [usize; 4], which: usize, matrix: Matrix| {
            let ([count, length], distance) = lines(sizes, which, matrix);
            (first_of(matrix), [sizes[count], sizes[length], distance, matrix.batch])
        };
        for (which, copy) in copies.into_iter().enumerate().take(2).filter_map(|(which, copy)| Some((which, copy?))) {
            let (to, shape) = side(padded, which, copy);
            self.copy_padded(
                if copy.batch == 0 { 1 } else { count },
                side(sizes, which, matrices[which]),
                (Out::overwrite(to), shape),
            )?;
        }
        let given = std::array::from_fn(|which| copies[which].unwrap_or(matrices[which]));
        let Some(results) = copies[2] else { return self.start_product(padded, given, adds, epilogue) };
        self.start_product(padded, given, false, Epilogue::default())?;
        let (values, shape) = side(sizes, 2, matrices[2]);
        self.copy_padded(count, side(padded, 2, results), (Out { values, adds }, shape)).map(|()| epilogue)
    }

    fn start_product(
        &self,
        sizes: [usize; 4],
        matrices @ [.., c]: [Matrix; 3],
        adds: bool,
        epilogue: Epilogue,
    ) -> Result<Epilogue> {
        let Epilogue { bias, residual, activation } = epilogue;
        let (units, flops) = (self.product_units(), 2 * sizes.iter().map(|&size| size as u64).product::<u64>());
        let plain = Gemm {
            sizes,
            matrices,
            addend: if adds { c.address } else { 0 },
            bias: 0,
            activation: None,
            tf32: units == Units::Tf32,
        };
        let added = Gemm { addend: if adds { c.address } else { residual.address }, bias: bias.address, ..plain };
        let can_add = [bias, residual].iter().all(|own| !own.is_there() || (own.element == c.element && sizes[0] == 1))
            && bias.address.is_multiple_of(ALIGNMENT as u64)
            && !(adds && residual.is_there());
        // Its `tanh` has fewer digits than `f32`.
        let can_apply = activation.is_some_and(|own| own == Activation::Relu || c.element != Element::F32);
        let choices = [
            (can_add && can_apply, "cuBLASLt with an activation", Gemm { activation, ..added }, Epilogue::default()),
            (
                can_add && added != plain,
                "cuBLASLt with a bias or residual",
                added,
                Epilogue { activation, ..Epilogue::default() },
            ),
            (true, "cuBLASLt", plain, epilogue),
        ];
        for (_, method, gemm, left) in choices.into_iter().filter(|(is_possible, ..)| *is_possible) {
            let accepted = self.run()?.resources.blas()?.accepts(&gemm);
            if accepted.inspect_err(|cause| tracing::debug!("{method} refuses {gemm:?}: {cause}")).is_ok() {
                let addresses = matrices.map(|matrix| matrix.address).into_iter().chain([gemm.addend, gemm.bias]);
                // SAFETY: callers describe their slots by the sizes from which the planner has sized them.
                let start = |stream| unsafe { self.run()?.resources.blas()?.multiply(stream, &gemm) }.on_device();
                return self.start(Started { method, flops, units }, addresses, start).map(|()| left);
            }
        }
        let fields = |matrix: Matrix, adds| -> [u64; 5] {
            joined(Out { values: first_of(matrix), adds }.words().into_iter().chain(words([
                matrix.row,
                matrix.column,
                matrix.batch,
            ])))
        };
        let ([count, rows, depth, columns], [a, b, _]) = (sizes, matrices);
        let grid = Grid::new(
            [self.grid(BLOCK * count * rows.div_ceil(16) * columns.div_ceil(16)).count(0), 1, 1],
            [16, 16, 1],
        );
        launch!(self, PRODUCT.plain_product, grid; fields(a, false), fields(b, false), fields(c, adds), count, rows, depth, columns)?;
        Ok(epilogue)
    }
}

/// One or more matrices in a slot, for [`Cuda::multiply`]. [`Slice::matrices`] gives them.
#[derive(Clone, Copy, Debug)]
pub struct Matrices<'a> {
    values: Slice<'a, f32>,
    /// As they are stored.
    shape: [usize; 2],
    is_transposed: bool,
}

impl<'a> Slice<'a, f32> {
    /// The elements as row-major matrices of these sizes, one after the other.
    pub fn matrices(self, rows: usize, columns: usize) -> Matrices<'a> {
        Matrices { values: self, shape: [rows, columns], is_transposed: false }
    }
}

impl Matrices<'_> {
    /// The transpose of each. Nothing is copied.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The rows and the columns.
    fn sizes(self) -> [usize; 2] {
        if self.is_transposed { [self.shape[1], self.shape[0]] } else { self.shape }
    }

    /// For a product of `count` matrices, if there are so many or just one.
    fn batch(self, count: usize) -> Option<Matrix> {
        let (each, len) = (self.shape[0].checked_mul(self.shape[1])?, self.values.count());
        let matrix = Matrix { batch: if len == each { 0 } else { each }, ..rows(self.values, self.shape[1]) };
        (len == each || Some(len) == each.checked_mul(count)).then_some(if self.is_transposed {
            transposed(matrix)
        } else {
            matrix
        })
    }
}

impl Cuda {
    /// In `forward` or `backward`: starts `c = a · b` in the session's precision, by cuBLAS. `c` is an output's elements or a
    /// gradient's [`Target`], and holds one or more row-major matrices. `a` and `b` each have as many, or one for all.
    pub fn multiply<'c>(&self, a: Matrices<'_>, b: Matrices<'_>, c: impl Into<Target<'c>>) -> Result<()> {
        let (c, [height, depth], [terms, width]) = (c.into(), a.sizes(), b.sizes());
        let (len, each) = (c.values.count(), height.saturating_mul(width));
        let count = len.checked_div(each).unwrap_or(0);
        ensure!(
            depth == terms && count * each == len,
            Size,
            "{height} × {depth} times {terms} × {width} cannot give {len} elements: check the sizes given to `matrices`"
        );
        if len == 0 {
            return Ok(());
        }
        let operands = a.batch(count).zip(b.batch(count));
        let Some((left, right)) = operands else {
            bail!(
                Size,
                "the result has {count} matrices, so each operand needs as many or one, but they have {} and {} elements",
                a.values.count(),
                b.values.count()
            )
        };
        self.raw.multiply(
            [count, height, depth, width],
            left,
            right,
            Matrix { batch: each, ..rows(c.out(), width) },
            c.out().adds,
        )
    }
}
