//! Convolutions: by cuDNN, or else as matrix products.

use std::fmt;
use std::sync::Arc;

use slotgrad_kernels::conv::{Conv, ConvAxis};
use slotgrad_kernels::copy::Element;
use slotgrad_kernels::cuda::Matrix;
use slotgrad_kernels::cuda::dnn::{ConvPass, Plan};

use super::dnn::workspace_bytes;
use super::launcher::{Out, Pointer, joined, launch, words};
use super::products::{Epilogue, rows, transposed};
use super::tally::Started;
use super::{Elements, Raw};
use crate::plan::Units;
use crate::{Precision, Result};

/// The most elements that the windows of several images take together.
const WINDOWS: usize = 1 << 24;

/// A convolution whose images and weight have their channels last. One that looks at single pixels is just a product.
pub struct Convolver {
    conv: Conv,
    /// The type of each pass's operands.
    element: Element,
    units: Units,
    /// By pass. Where cuDNN has none, windows are unfolded for a product.
    plans: [Option<Arc<Plan>>; 3],
}

impl Convolver {
    /// In `init`: plans the `passes`. cuDNN gives results in the type of its operands, so it works in `bf16` only if the result
    /// `may_be_narrow`, and else in `f32` with TF32.
    pub fn new(cuda: &Raw, conv: Conv, passes: &[ConvPass], may_be_narrow: bool) -> Self {
        let mut own = Self { conv, element: cuda.operand_type(), units: Units::Plain, plans: Default::default() };
        if !own.is_pointwise() {
            let (element, units) = match cuda.precision() {
                Precision::Bf16 if may_be_narrow => (Element::Bf16, Units::Narrow),
                Precision::F32 if !cuda.setting.tf32 => (Element::F32, Units::Plain),
                _ => (Element::F32, Units::Tf32),
            };
            for &pass in passes {
                own.plans[pass as usize] =
                    cuda.ask_cudnn("a convolution", |dnn| dnn.convolution(&conv, pass, element, units == Units::Tf32));
            }
            if own.plans.iter().any(Option::is_some) {
                (own.element, own.units) = (element, units);
            }
        }
        for &pass in passes.iter().filter(|&&pass| own.result_type(pass).is_none()) {
            let mut tensors = [Elements { address: 0, element: own.element }; 3];
            tensors[pass.target()].element = Element::F32;
            let (sizes, matrices) = own.product(pass, own.images().min(conv.batch), tensors);
            cuda.reserve_product(sizes, matrices);
        }
        own
    }

    /// The type that both operands of each pass must have.
    pub fn operand_type(&self) -> Element {
        self.element
    }

    /// The type that the result of a pass must have, if there is one. The pass then cannot add to it either.
    pub fn result_type(&self, pass: ConvPass) -> Option<Element> {
        self.plans[pass as usize].as_ref().map(|_| self.element)
    }

    /// Whether it is a single product for each group.
    pub fn is_pointwise(&self) -> bool {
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
        match &self.plans[pass as usize] {
            Some(plan) => workspace_bytes(plan).div_ceil(size_of::<f32>()),
            None if self.is_pointwise() => 0,
            None => (self.images() * self.pixels()).saturating_mul(self.depth() * self.conv.groups),
        }
    }

    /// The sizes and the matrices of a pass over some images, from their windows, the weight and their outputs.
    fn product(&self, pass: ConvPass, images: usize, [windows, weight, y]: [Elements; 3]) -> ([usize; 4], [Matrix; 3]) {
        let (Conv { out_channels, groups, .. }, depth, pixels) = (self.conv, self.depth(), images * self.pixels());
        let (filters, apart) = (out_channels / groups, |distance| if groups > 1 { distance } else { 0 });
        let windows = Matrix { batch: apart(depth), ..rows(windows, groups * depth) };
        let weight = Matrix { batch: apart(filters * depth), ..rows(weight, depth) };
        let y = Matrix { batch: apart(filters), ..rows(y, out_channels) };
        match pass {
            ConvPass::Forward => ([groups, pixels, depth, filters], [windows, transposed(weight), y]),
            ConvPass::Input => ([groups, pixels, filters, depth], [y, weight, windows]),
            ConvPass::Weight => ([groups, filters, pixels, depth], [transposed(y), windows, weight]),
        }
    }

    /// Computes one of `x`, the weight and `y`, or their gradients, from the other two in that order. It gives what is left to do
    /// of the `epilogue`.
    pub fn run(
        &self,
        cuda: &Raw,
        pass: ConvPass,
        [first, second]: [Elements; 2],
        to: Out,
        epilogue: Epilogue,
        scratch: u64,
    ) -> Result<Epilogue> {
        let tensors = match pass {
            ConvPass::Forward => [first, second, to.values],
            ConvPass::Input => [to.values, first, second],
            ConvPass::Weight => [first, to.values, second],
        };
        match &self.plans[pass as usize] {
            _ if !to.is_wanted() => {}
            Some(plan) => {
                let flops = 2 * [self.conv.batch, self.pixels(), self.depth(), self.conv.out_channels]
                    .map(|size| size as u64)
                    .iter()
                    .product::<u64>();
                let what = Started { method: "cuDNN convolution", flops, units: self.units };
                cuda.run_cudnn(what, plan, &tensors.map(|own| own.at()), scratch)?;
            }
            None if self.is_pointwise() => {
                let (sizes, matrices) = self.product(pass, self.conv.batch, tensors);
                return cuda.multiply_with(sizes, matrices, to.adds, epilogue);
            }
            None => self.run_unfolded(cuda, pass, tensors, to.adds, scratch)?,
        }
        Ok(epilogue)
    }

    fn run_unfolded(
        &self,
        cuda: &Raw,
        pass: ConvPass,
        [x, weight, y]: [Elements; 3],
        adds: bool,
        scratch: u64,
    ) -> Result<()> {
        let Conv { batch, height, width, in_channels, out_channels, groups } = self.conv;
        let axis =
            |axis: ConvAxis| words([axis.input, axis.output, axis.kernel, axis.stride, axis.padding, axis.dilation]);
        let shape: [u64; 14] = joined(axis(height).into_iter().chain(axis(width)).chain(words([in_channels, groups])));
        let (image, folds) = (height.input * width.input * in_channels, pass == ConvPass::Input);
        let windows = Elements { address: scratch, element: if folds { Element::F32 } else { cuda.operand_type() } };
        for start in (0..batch.max(1)).step_by(self.images()) {
            let (images, x) = (self.images().min(batch - start), x.skip(start * image));
            if !folds {
                launch!(cuda, CONV.unfold, cuda.grid(images * self.pixels() * groups * self.depth()); shape, x, windows, images)?;
            }
            let (sizes, [a, b, c]) =
                self.product(pass, images, [windows, weight, y.skip(start * self.pixels() * out_channels)]);
            cuda.multiply(sizes, a, b, c, !folds && (adds || (pass == ConvPass::Weight && start > 0)))?;
            if folds {
                launch!(cuda, CONV.fold, cuda.grid(images * image); shape, scratch, Out { values: x, adds }, images)?;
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
