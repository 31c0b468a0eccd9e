//! What the kernels of linear layers and convolutions share, fused or not.

use slotgrad_kernels::conv::Conv;
use slotgrad_kernels::linear::Weight;
use slotgrad_kernels::matmul::Epilogue;
use slotgrad_kernels::{AnyTarget, Engine, Floats, Packing, linear};

use super::Conv2d;
use super::support::*;
use crate::task::SlotView;
use crate::task::views::Readable;

/// With more rows, packing a weight takes too small a share of the time to be worth a copy of it.
const MOST_PACKED_ROWS: usize = 512;

/// The product of a linear layer or a convolution, at its sizes.
#[derive(Clone, Copy)]
pub(super) enum Product {
    Linear(linear::Linear),
    Conv(Conv),
}

impl Product {
    /// The convolution `conv`, or a linear layer if there is none.
    pub fn new(conv: Option<Conv2d>, x: &[usize], weight: &[usize]) -> Self {
        let Some(conv) = conv else {
            let (rows, inputs) = rows_and_width(x);
            return Self::Linear(linear::Linear { rows, inputs, outputs: weight[0] });
        };
        let [height, width] = [0, 1].map(|axis| conv.axis(axis, x, weight).expect("the sizes have been checked"));
        Self::Conv(Conv { batch: x[0], height, width, in_channels: x[1], out_channels: weight[0], groups: conv.groups })
    }

    /// The images or rows, each of which has its own result.
    pub fn batch(self) -> usize {
        match self {
            Self::Linear(linear) => linear.rows,
            Self::Conv(conv) => conv.batch,
        }
    }

    /// The arithmetic of the direct method, given the two operands.
    pub fn flops(self, x: &SlotSetup, weight: &SlotSetup) -> Flops {
        let pixels = if let Self::Conv(conv) = self { conv.height.output * conv.width.output } else { 1 };
        Flops::of_product(&[self.batch(), pixels, weight.count()], [x.needs_grad(), weight.needs_grad()])
    }

    /// Asks for the layout that the product takes, for each tensor of activations.
    pub fn lay_out<'a>(self, tensors: impl IntoIterator<Item = &'a mut SlotSetup>) {
        if let Self::Conv(_) = self {
            tensors.into_iter().for_each(|tensor| tensor.set_order(&CHANNELS_LAST));
        }
    }

    /// Asks for the tensors in the forms that it is fastest with: narrow ones as they are stored, and a steady weight packed.
    pub fn accept_forms(self, engine: &Engine, [x, weight, y]: [&mut SlotSetup; 3]) {
        match self {
            Self::Conv(conv) => weight.keep(conv.packing(engine)),
            Self::Linear(_) if engine.is_reference() => {}
            Self::Linear(linear) => {
                if !x.held.is_blocks() {
                    x.accept_narrow();
                }
                weight.accept_narrow();
                if linear.outputs <= linear::Linear::MOST_NARROW_TERMS {
                    x.accept_narrow_grad();
                }
                // A packed copy of a narrow weight would be larger than the weight is.
                let pays = linear.rows <= MOST_PACKED_ROWS && weight.element() == ElementType::F32 && !y.needs_grad();
                weight.keep(linear.packing(engine).filter(|_| pays));
            }
        }
    }

    /// The same for a result that goes straight to its tensor, and for what is added to it.
    pub fn accept_narrow_result(self, y: &mut SlotSetup, residual: Option<&mut SlotSetup>) {
        if let Self::Linear(linear) = self {
            y.accept_narrow_grad();
            if linear.inputs <= linear::Linear::MOST_NARROW_TERMS && y.write_narrow() {
                residual.into_iter().for_each(SlotSetup::accept_narrow);
            }
        }
    }

    pub fn packing(self, engine: &Engine) -> Option<Packing> {
        match self {
            Self::Linear(linear) => linear.packing(engine).filter(|_| linear.rows <= MOST_PACKED_ROWS),
            Self::Conv(conv) => conv.packing(engine),
        }
    }

    pub fn pack(self, engine: &Engine, weight: Floats<'_>, packed: &mut [f32]) {
        match self {
            Self::Linear(linear) => linear.pack(engine, weight, packed),
            Self::Conv(conv) => conv.pack(engine, wide(weight), packed),
        }
    }

    /// The weight in `slot`, or the packed copy that is kept with it.
    pub fn weight<'a, P: Readable>(self, engine: &Engine, slot: &'a mut SlotView<'_, f32, P>) -> Weight<'a> {
        let stored = slot.read_narrow();
        slot.kept(|packed| self.pack(engine, stored, packed)).map_or(Weight::Stored(stored), Weight::Packed)
    }

    /// The scratch of forward and of backward.
    pub fn scratch(self, engine: &Engine, input_needs_grad: bool) -> (usize, usize) {
        let Self::Conv(conv) = self else { return (0, 0) };
        let for_input = if input_needs_grad { conv.input_gradient_scratch(engine) } else { 0 };
        (conv.forward_scratch(engine), for_input.max(conv.weight_gradient_scratch(engine)))
    }

    /// `needed` is the mask of a linear layer's rows, if it has one.
    pub fn forward(
        self,
        engine: &Engine,
        (x, needed, weight): (Floats<'_>, Option<&[u8]>, Weight<'_>),
        epilogue: Epilogue<'_, Floats<'_>>,
        y: AnyTarget<'_>,
        scratch: &mut [f32],
    ) {
        let conv = match self {
            Self::Linear(linear) => return linear.rows(needed).forward(engine, x, weight, epilogue, y),
            Self::Conv(conv) => conv,
        };
        let epilogue = Epilogue { bias: epilogue.bias, residual: epilogue.residual.map(wide), relu: epilogue.relu };
        let (x, y) = (wide(x), y.wide().expect(ONLY_WIDE));
        match weight {
            Weight::Stored(weight) => conv.forward(engine, x, wide(weight), epilogue, y, scratch),
            Weight::Packed(packed) => conv.forward_packed(engine, x, packed, epilogue, y, scratch),
        }
    }

    pub fn backward(
        self,
        engine: &Engine,
        (x, needed, weight): (Option<Floats<'_>>, Option<&[u8]>, Option<Floats<'_>>),
        dy: Floats<'_>,
        (dx, dweight, dbias): (Option<AnyTarget<'_>>, Option<Target<'_>>, Option<Target<'_>>),
        scratch: &mut [f32],
    ) {
        let [x, weight] = [x, weight].map(|own| own.unwrap_or(Floats::F32(&[])));
        match self {
            Self::Linear(linear) => {
                let rows = linear.rows(needed);
                dx.into_iter().for_each(|dx| rows.input_gradient(engine, dy, weight, dx));
                rows.weight_gradient(engine, x, dy, dweight, dbias);
            }
            Self::Conv(conv) => {
                if let Some(dx) = dx {
                    conv.input_gradient(
                        engine,
                        wide(dy),
                        wide(weight),
                        Epilogue::default(),
                        dx.wide().expect(ONLY_WIDE),
                        scratch,
                    );
                }
                conv.weight_gradient(engine, wide(x), wide(dy), dweight, dbias, scratch);
            }
        }
    }
}

const ONLY_WIDE: &str = "a convolution asks for f32";

fn wide(values: Floats<'_>) -> &[f32] {
    values.wide().expect(ONLY_WIDE)
}

/// Runs the forward pass of a product, from the slots that all have.
macro_rules! product_forward {
    ($product:expr, $t:ident, $cpu:ident, $residual:expr, $scratch:expr) => {{
        let epilogue = slotgrad_kernels::matmul::Epilogue { bias: $t.bias.read(), residual: $residual, relu: false };
        let operands = ($t.x.read_narrow(), $t.x.needed_rows(), $product.weight($cpu.engine(), &mut $t.weight));
        $product.forward($cpu.engine(), operands, epilogue, $t.y.overwrite_narrow(), $scratch);
        Ok(())
    }};
}

macro_rules! product_backward {
    ($product:expr, $t:ident, $cpu:ident, $scratch:expr) => {{
        let kept = ($t.x.read_narrow(), $t.x.needed_rows(), $t.weight.read_narrow());
        let targets = ($t.x.grad_target_narrow(), $t.weight.grad_target(), $t.bias.grad_target());
        $product.backward($cpu.engine(), kept, $t.y.grad_narrow(), targets, $scratch);
        Ok(())
    }};
}

pub(super) use {product_backward, product_forward};
