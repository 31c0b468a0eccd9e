//! Matrix products in the session's precision, and convolutions.

use std::fmt;

use slotgrad_kernels::conv::{Conv, ConvAxis};
use slotgrad_kernels::copy::Element;
use slotgrad_kernels::cuda::{ConvPass, Convolution, Gemm, Matrix, Operands};

use super::launcher::{Out, Pointer, Temporary, joined, launch, words};
use super::{OnDevice, Raw};
use crate::error::lock;
use crate::{Precision, Result};

/// What cuBLAS's and cuDNN's fastest kernels want of an address.
const ALIGNMENT: usize = 256;
/// The most elements that the windows of several images take together.
const WINDOWS: usize = 1 << 24;

/// The address of the float `count` places on.
pub fn offset(start: impl Pointer, count: usize) -> u64 {
    start.at() + (count * size_of::<f32>()) as u64
}

/// One matrix, stored row by row.
pub fn rows(start: impl Pointer, columns: usize) -> Matrix {
    Matrix { address: start.at(), row: columns, column: 1, batch: 0 }
}

/// The same elements, read as the transposed matrices.
pub fn transposed(matrix: Matrix) -> Matrix {
    Matrix { row: matrix.column, column: matrix.row, ..matrix }
}

impl Raw {
    /// In `init`: announces products whose two operands have so many elements together.
    pub fn reserve_product(&self, elements: usize) {
        if self.setting.precision != Precision::F32 {
            self.reserve(Temporary::Rounded, 2 * (elements + ALIGNMENT));
        }
    }

    /// `c = a · b` for a batch of the sizes `[count, rows, depth, columns]`. Together the results have no gaps.
    pub fn multiply(&self, sizes: [usize; 4], mut a: Matrix, mut b: Matrix, c: Matrix, adds: bool) -> Result<()> {
        let [count, rows, depth, columns] = sizes;
        if sizes.contains(&0) {
            return if adds { Ok(()) } else { self.fill_zeros(c.address, count * rows * columns * size_of::<f32>()) };
        }
        let (operands, narrow) = match self.setting.precision {
            Precision::Bf16 => (Operands::Bf16, Some(Element::Bf16)),
            Precision::F16 => (Operands::F16, Some(Element::F16)),
            _ => (if self.setting.tf32 { Operands::Tf32 } else { Operands::F32 }, None),
        };
        if let Some(element) = narrow {
            let span =
                |m: Matrix, rows, columns| (count - 1) * m.batch + (rows - 1) * m.row + (columns - 1) * m.column + 1;
            let spans: [usize; 2] = [span(a, rows, depth), span(b, depth, columns)];
            let bytes = spans.map(|span| (2 * span).next_multiple_of(ALIGNMENT));
            let start = self.temporary(Temporary::Rounded, bytes[0] + bytes[1])?;
            for (matrix, span, to) in [(&mut a, spans[0], start), (&mut b, spans[1], start + bytes[0] as u64)] {
                launch!(self, COPY.round_operand, self.quads(span); matrix.address, super::transfer::number(element), to, span)?;
                matrix.address = to;
            }
        }
        let (stream, gemm) = (self.stream()?, Gemm { count, rows, depth, columns, a, b, c, adds, operands });
        // SAFETY: callers describe their slots by the sizes from which the planner has sized them.
        unsafe { self.run()?.resources.blas()?.multiply(stream, &gemm) }.on_device()
    }
}

/// A convolution whose weight has its channels last too. One that looks at single pixels is just a product.
pub struct Convolver {
    conv: Conv,
    /// By pass. Where cuDNN has none, windows are unfolded for a product.
    algorithms: [Option<Convolution>; 3],
}

impl Convolver {
    /// In `init`: chooses the algorithms. `passes` tells which are wanted, in the order of [`ConvPass`].
    pub fn new(cuda: &Raw, conv: Conv, passes: [bool; 3]) -> Result<Self> {
        let (mut own, setting) = (Self { conv, algorithms: Default::default() }, cuda.setting);
        for pass in
            [ConvPass::Forward, ConvPass::Input, ConvPass::Weight].into_iter().filter(|&pass| passes[pass as usize])
        {
            if setting.cudnn
                && !own.is_pointwise()
                && let Some(dnn) = lock(setting.resources).dnn()?
            {
                let tf32 = setting.tf32 || setting.precision != Precision::F32;
                own.algorithms[pass as usize] = dnn.choose(&conv, pass, tf32).on_device()?;
            }
            if own.algorithms[pass as usize].is_none() {
                let (pixels, depth, width) = (own.images() * own.pixels(), own.depth(), conv.out_channels);
                let [x, weight, y] = [pixels * depth * conv.groups, width * depth, pixels * width];
                cuda.reserve_product([x + weight, y + weight, x + y][pass as usize]);
            }
        }
        Ok(own)
    }

    fn is_pointwise(&self) -> bool {
        let is_plain = |axis: ConvAxis| (axis.kernel, axis.stride, axis.padding, axis.input) == (1, 1, 0, axis.output);
        is_plain(self.conv.height) && is_plain(self.conv.width)
    }

    /// Of each output image.
    fn pixels(&self) -> usize {
        self.conv.height.output * self.conv.width.output
    }

    /// The terms of each output.
    fn depth(&self) -> usize {
        self.conv.height.kernel * self.conv.width.kernel * (self.conv.in_channels / self.conv.groups)
    }

    /// How many images are unfolded at a time.
    fn images(&self) -> usize {
        let each = self.pixels().saturating_mul(self.depth() * self.conv.groups).max(1);
        if self.is_pointwise() { self.conv.batch } else { (WINDOWS / each).min(self.conv.batch) }.max(1)
    }

    /// The elements of scratch that a pass needs.
    pub fn scratch(&self, pass: ConvPass) -> usize {
        match &self.algorithms[pass as usize] {
            Some(algorithm) => (algorithm.workspace + ALIGNMENT).div_ceil(size_of::<f32>()),
            None if self.is_pointwise() => 0,
            None => (self.images() * self.pixels()).saturating_mul(self.depth() * self.conv.groups),
        }
    }

    /// Computes one of `x`, the weight and `y`, or their gradients, from the other two in that order.
    pub fn run(&self, cuda: &Raw, pass: ConvPass, [first, second]: [u64; 2], to: Out, scratch: u64) -> Result<()> {
        if !to.is_wanted() {
            return Ok(());
        }
        let [x, weight, y] = match pass {
            ConvPass::Forward => [first, second, to.address],
            ConvPass::Input => [to.address, first, second],
            ConvPass::Weight => [first, to.address, second],
        };
        if let Some(algorithm) = &self.algorithms[pass as usize] {
            let (stream, workspace, mut run) =
                (cuda.stream()?, scratch.next_multiple_of(ALIGNMENT as u64), cuda.run()?);
            let dnn = run.resources.dnn()?.expect("it chose the algorithm");
            // SAFETY: the tensors are slots of the sizes in `conv`, and the scratch has the size that was asked for.
            return unsafe { dnn.run(stream, algorithm, [x, weight, y], workspace, to.adds) }.on_device();
        }
        let Conv { batch, height, width, in_channels, out_channels, groups } = self.conv;
        let axis =
            |axis: ConvAxis| words([axis.input, axis.output, axis.kernel, axis.stride, axis.padding, axis.dilation]);
        let shape: [u64; 14] = joined(axis(height).into_iter().chain(axis(width)).chain(words([in_channels, groups])));
        let (depth, filters, unfolds) = (self.depth(), out_channels / groups, !self.is_pointwise());
        let image = height.input * width.input * in_channels;
        for start in (0..batch.max(1)).step_by(self.images()) {
            let images = self.images().min(batch - start);
            let (x, pixels) = (offset(x, start * image), images * self.pixels());
            let windows = Matrix { batch: depth, ..rows(if unfolds { scratch } else { x }, groups * depth) };
            let weight = Matrix { batch: filters * depth, ..rows(weight, depth) };
            let y = Matrix { batch: filters, ..rows(offset(y, start * self.pixels() * out_channels), out_channels) };
            if unfolds && pass != ConvPass::Input {
                launch!(cuda, CONV.unfold, cuda.grid(pixels * groups * depth); shape, x, scratch, images)?;
            }
            match pass {
                ConvPass::Forward => {
                    cuda.multiply([groups, pixels, depth, filters], windows, transposed(weight), y, to.adds)?
                }
                ConvPass::Input => {
                    cuda.multiply([groups, pixels, filters, depth], y, weight, windows, to.adds && !unfolds)?
                }
                ConvPass::Weight => cuda.multiply(
                    [groups, filters, pixels, depth],
                    transposed(y),
                    windows,
                    weight,
                    to.adds || start > 0,
                )?,
            }
            if unfolds && pass == ConvPass::Input {
                launch!(cuda, CONV.fold, cuda.grid(images * image); shape, scratch, Out { address: x, ..to }, images)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Convolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.conv.fmt(f)
    }
}
