//! A linear layer or a convolution on a GPU, transposed or not, with the bias, the residual and the function that follow it.

use slotgrad_kernels::conv::{Conv, ConvAxis};
use slotgrad_kernels::linear::Linear;
use slotgrad_kernels::unary::Unary;

use super::*;
use crate::Result;
use crate::ops::Conv2d;
use crate::ops::product::Product;
use crate::ops::support::{CHANNELS_LAST, Flops};

/// The tensors of a layer, as `init` sees them.
pub(in crate::ops) struct Operands<'a> {
    pub x: &'a mut SlotSetup,
    pub weight: &'a mut SlotSetup,
    pub bias: Option<&'a mut SlotSetup>,
    pub residual: Option<&'a mut SlotSetup>,
    pub y: &'a mut SlotSetup,
    pub scratch: Option<&'a mut HiddenSetup>,
}

pub(in crate::ops) struct Layer {
    convolver: Convolver,
    /// The passes that compute `y`, the gradient of `x`, and that of the weight.
    passes: [ConvPass; 3],
    /// The rows of `y`, and their width.
    sizes: [usize; 2],
    function: Option<Unary>,
    /// That function, or else one that changes nothing.
    map: Map,
    pub flops: Flops,
}

impl Layer {
    /// The convolution `op`, or a linear layer if there is none.
    pub fn new(cuda: &Raw, op: Option<Conv2d>, function: Option<Unary>, mut operands: Operands<'_>) -> Self {
        let product = Product::new(op, operands.x.sizes(), operands.weight.sizes());
        let conv = match product {
            Product::Linear(Linear { rows, inputs, outputs }) => {
                let pixel = ConvAxis { input: 1, output: 1, kernel: 1, stride: 1, padding: 0, dilation: 1 };
                Conv { batch: rows, height: pixel, width: pixel, in_channels: inputs, out_channels: outputs, groups: 1 }
            }
            Product::Conv(conv) => conv,
        };
        let Operands { x, weight, residual, y, .. } = &mut operands;
        let flops = product.flops(x, weight);
        product.lay_out([&mut **x, weight, y].into_iter().chain(residual.as_deref_mut()));
        let sizes = [conv.batch * conv.height.output * conv.width.output, conv.out_channels];
        Self::of_passes(cuda, (conv, [ConvPass::Forward, ConvPass::Input]), sizes, flops, function, operands)
    }

    /// The layer whose forward is the gradient of the input of `conv`.
    pub fn transposed(cuda: &Raw, conv: Conv, mut operands: Operands<'_>) -> Self {
        let (Conv { batch, height, width, in_channels, .. }, Operands { x, weight, y, .. }) = (conv, &mut operands);
        let flops = Flops::of_product(
            &[batch, height.output, width.output, weight.count()],
            [x.needs_grad(), weight.needs_grad()],
        );
        [x, weight, y].into_iter().for_each(|tensor| tensor.set_order(&CHANNELS_LAST));
        let sizes = [batch * height.input * width.input, in_channels];
        Self::of_passes(cuda, (conv, [ConvPass::Input, ConvPass::Forward]), sizes, flops, None, operands)
    }

    /// Plans the passes, and asks for each tensor in the type that they take or give.
    fn of_passes(
        cuda: &Raw,
        (conv, [forward, back]): (Conv, [ConvPass; 2]),
        sizes: [usize; 2],
        flops: Flops,
        function: Option<Unary>,
        Operands { x, weight, bias, residual, y, scratch }: Operands<'_>,
    ) -> Self {
        let passes = [forward, back, ConvPass::Weight];
        let wanted = Vec::from_iter(
            passes
                .into_iter()
                .zip([true, x.needs_grad(), weight.needs_grad()])
                .filter_map(|(pass, is)| is.then_some(pass)),
        );
        let convolver = Convolver::new(cuda, conv, &wanted, y.is_narrow);
        let operand = slot_type(convolver.operand_type());
        for (tensor, pass) in [(x, back), (weight, ConvPass::Weight)] {
            tensor.take_as(operand);
            // A weight's gradient may be summed in parts, for which `bf16` would be too coarse.
            if pass == back {
                tensor.accept_narrow_grad();
            }
            if let Some(element) = convolver.result_type(pass) {
                (tensor.grad_element, tensor.only_overwrites_grad) = (slot_type(element), true);
            }
        }
        y.take_as_stored();
        convolver.result_type(forward).into_iter().for_each(|element| y.take_as(slot_type(element)));
        if function.is_none() {
            y.grad_element = operand;
        }
        residual.into_iter().for_each(SlotSetup::take_as_stored);
        match bias {
            // cuBLAS adds only a bias that has the type of the result.
            Some(bias) if convolver.is_pointwise() && y.element() == operand => bias.take_as(operand),
            bias => bias.into_iter().for_each(SlotSetup::take_as_stored),
        }
        let backward = wanted[1..].iter().map(|&pass| convolver.scratch(pass)).max();
        scratch.into_iter().for_each(|scratch| scratch.resize_each(convolver.scratch(forward), backward.unwrap_or(0)));
        let map =
            function.map_or(Map::identity(sizes[0] * sizes[1]), |function| Map::unary(function, sizes[0] * sizes[1]));
        Self { convolver, passes, sizes, function, map, flops }
    }

    /// The type in which [`backward`](Self::backward) takes the gradient of the product.
    pub fn gradient_type(&self) -> slotgrad_kernels::copy::Element {
        self.convolver.operand_type()
    }

    /// The operands of a pass, from a tensor and the weight.
    fn operands(pass: ConvPass, tensor: Elements, weight: Elements) -> [Elements; 2] {
        if pass == ConvPass::Forward { [tensor, weight] } else { [weight, tensor] }
    }

    pub fn forward(&self, cuda: &Raw, [x, weight, bias, residual]: [Elements; 4], y: Out, scratch: u64) -> Result<()> {
        let activation = match self.function {
            Some(Unary::Relu) => Some(Activation::Relu),
            Some(Unary::GeluTanh) => Some(Activation::GeluTanh),
            _ => None,
        };
        let (pass, epilogue) = (self.passes[0], Epilogue { bias, residual, activation });
        let left = self.convolver.run(cuda, pass, Self::operands(pass, x, weight), y, epilogue, scratch)?;
        let is_applied = self.function.is_none() || (activation.is_some() && left.activation.is_none());
        if is_applied && !left.bias.is_there() && !left.residual.is_there() {
            return Ok(());
        }
        self.map.after_product(cuda, left, self.sizes[1], y)
    }

    pub fn backward(
        &self,
        cuda: &Raw,
        [x, weight, dy]: [Elements; 3],
        [dx, dweight, dbias]: [Out; 3],
        scratch: u64,
    ) -> Result<()> {
        let (pass, [rows, width]) = (self.passes[1], self.sizes);
        self.convolver.run(cuda, pass, Self::operands(pass, dy, weight), dx, Epilogue::default(), scratch)?;
        let operands = if pass == ConvPass::Input { [x, dy] } else { [dy, x] };
        self.convolver.run(cuda, ConvPass::Weight, operands, dweight, Epilogue::default(), scratch)?;
        cuda.sum_rows(dy, 0, [rows, width, width], 1.0, dbias)
    }
}

/// In `init`, the [`Operands`] from the slots that all layers have. In `forward`, what those hold.
macro_rules! operands {
    (init $s:ident, $residual:expr, $scratch:expr) => {
        Operands { x: $s.x, weight: $s.weight, bias: $s.bias, residual: $residual, y: $s.y, scratch: $scratch }
    };
    ($t:ident, $residual:expr) => {
        [$t.x.floats(), $t.weight.floats(), $t.bias.floats(), $residual]
    };
}

macro_rules! backward {
    ($layer:expr, $t:ident, $cuda:ident, $dy:expr, $scratch:expr) => {{
        let read = [$t.x.floats(), $t.weight.floats(), $dy];
        $layer.backward($cuda, read, [$t.x.grad_out(), $t.weight.grad_out(), $t.bias.grad_out()], $scratch)
    }};
}

pub(in crate::ops) use {backward, operands};
