//! A linear layer or a convolution, with the residual, the ReLU and the pooling that follow it.
//!
//! The first two are applied to each tile of the product while it is in registers. A max pool is moved before the
//! ReLU, with which it commutes, so that only the small pooled tensor is rectified and kept.

use slotgrad_kernels::Engine;
use slotgrad_kernels::conv::{Conv, ConvAxis};
use slotgrad_kernels::linear;
use slotgrad_kernels::matmul::Epilogue;
use slotgrad_kernels::pool::{Images, MaxPool, Window, Windows};
use slotgrad_kernels::unary::Unary;

use super::{addend, is_relu, offer};
use crate::ops::support::*;
use crate::ops::{Conv2d, Linear, MaxPool2d};
use crate::task::{Fused, Member, Pair};

/// The product of a linear layer or a convolution, at its sizes.
#[derive(Clone, Copy)]
pub(super) enum Product {
    Linear(linear::Linear),
    Conv(Conv),
}

impl Product {
    /// The convolution `conv`, or a linear layer if there is none.
    pub fn new(conv: Option<Conv2d>, x: &[usize], weight: &[usize]) -> Self {
        let Some(Conv2d { stride, padding, dilation, groups, .. }) = conv else {
            let (rows, inputs) = rows_and_width(x);
            return Self::Linear(linear::Linear { rows, inputs, outputs: weight[0] });
        };
        let axis = |at: usize| ConvAxis::new(x[2 + at], weight[2 + at], stride[at], padding[at], dilation[at]);
        let [height, width] = [0, 1].map(|at| axis(at).expect("the sizes have been checked"));
        Self::Conv(Conv { batch: x[0], height, width, in_channels: x[1], out_channels: weight[0], groups })
    }

    /// Asks for the layout that the product takes, for each tensor of activations.
    pub fn lay_out<'a>(self, tensors: impl IntoIterator<Item = &'a mut SlotSetup>) {
        if let Self::Conv(_) = self {
            tensors.into_iter().for_each(|tensor| tensor.set_order(&CHANNELS_LAST));
        }
    }

    /// The scratch of forward and of backward.
    pub fn scratch(self, engine: &Engine, input_needs_grad: bool) -> (usize, usize) {
        let Self::Conv(conv) = self else { return (0, 0) };
        let for_input = if input_needs_grad { conv.input_gradient_scratch(engine) } else { 0 };
        (conv.forward_scratch(engine), for_input.max(conv.weight_gradient_scratch(engine)))
    }

    pub fn forward(
        self,
        engine: &Engine,
        [x, weight]: [&[f32]; 2],
        epilogue: Epilogue<'_>,
        y: &mut [f32],
        scratch: &mut [f32],
    ) {
        match self {
            Self::Linear(linear) => linear.forward(engine, x, weight, epilogue, y),
            Self::Conv(conv) => conv.forward(engine, x, weight, epilogue, Target::overwrite(y), scratch),
        }
    }

    fn backward(
        self,
        engine: &Engine,
        kept: [Option<&[f32]>; 2],
        dy: &[f32],
        targets: [Option<Target<'_>>; 3],
        scratch: &mut [f32],
    ) {
        let ([x, weight], [dx, dweight, dbias]) = (kept.map(Option::unwrap_or_default), targets);
        match self {
            Self::Linear(linear) => {
                dx.into_iter().for_each(|dx| linear.input_gradient(engine, dy, weight, dx));
                linear.weight_gradient(engine, x, dy, dweight, dbias);
            }
            Self::Conv(conv) => {
                dx.into_iter().for_each(|dx| conv.input_gradient(engine, dy, weight, Epilogue::default(), dx, scratch));
                conv.weight_gradient(engine, x, dy, dweight, dbias, scratch);
            }
        }
    }
}

/// `Some(None)` for a linear layer, and `Some(Some(..))` for a convolution.
pub(super) fn plain_product(member: Member<'_>) -> Option<Option<Conv2d>> {
    member.operator::<Linear>().map(|_| None).or(member.operator::<Conv2d>().map(|conv| Some(*conv)))
}

pub(super) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    const SLOTS: [&str; 4] = ["x", "weight", "bias", "residual"];
    let (first, sizes) = (pair.first(), pair.type_of(pair.second().value("y")?).sizes());
    if let Some(&ProductRelu { conv: conv @ Some(_), pool: None, .. }) = first.operator() {
        let pool = *pair.second().operator::<MaxPool2d>().filter(|_| first.value("residual").is_none())?;
        return Some(offer(ProductRelu { conv, pool: Some(pool), sizes }, pair, &SLOTS));
    }
    let added = first.operator::<ProductAdd>().map(|added| added.conv);
    let conv = added.or_else(|| plain_product(first))?;
    match addend(pair) {
        Some(residual) if added.is_none() => {
            Some(offer(ProductAdd { conv }, pair, &SLOTS).bind("residual", [residual]))
        }
        _ => is_relu(pair).then(|| offer(ProductRelu { conv, pool: None, sizes }, pair, &SLOTS)),
    }
}

/// `product + bias + residual`
#[derive(Serialize, Deserialize)]
struct ProductAdd {
    conv: Option<Conv2d>,
}

#[operator(ProductAdd, name = "fused_product_add", kernel = AddKernel, rules)]
struct ProductAddCall<X: Shape, W: Shape, Y: Shape, F: Axis, E: Float> {
    #[input(saved(for = weight))]
    x: Tensor<X, E>,
    #[weight(saved(for = x))]
    weight: Tensor<W, E>,
    #[weight]
    bias: Option<Tensor<(F,), E>>,
    #[input(passes_grad)]
    residual: Tensor<Y, E>,
    #[output]
    y: Tensor<Y, E>,
    #[scratch]
    scratch: [f32],
}

impl Rules for ProductAdd {}

struct AddKernel(Product);

impl Kernel for AddKernel {
    type Op = ProductAdd;
    type Device = Cpu;

    fn init(op: &ProductAdd, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let product = Product::new(op.conv, s.x.sizes(), s.weight.sizes());
        let (forward, backward) = product.scratch(&cpu.engine, s.x.needs_grad());
        s.scratch.resize_each(forward, backward);
        product.lay_out([s.x, s.residual, s.y]);
        Ok(Self(product))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let epilogue = Epilogue { bias: t.bias.read(), residual: Some(t.residual.read()), relu: false };
        self.0.forward(&cpu.engine, [t.x.read(), t.weight.read()], epilogue, t.y.overwrite(), t.scratch.overwrite());
        Ok(())
    }
}

impl BackwardKernel for AddKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let kept = [t.x.read(), t.weight.read()];
        let targets = [t.x.grad_target(), t.weight.grad_target(), t.bias.grad_target()];
        self.0.backward(&cpu.engine, kept, t.y.grad(), targets, t.scratch.overwrite());
        Ok(())
    }
}

/// `pool(relu(product + bias + residual))`
#[derive(Serialize, Deserialize)]
struct ProductRelu {
    conv: Option<Conv2d>,
    pool: Option<MaxPool2d>,
    /// Those of `y`.
    sizes: Vec<usize>,
}

#[operator(ProductRelu, name = "fused_product_relu", kernel = ReluKernel, rules)]
struct ProductReluCall<X: Shape, W: Shape, Y: Shape, F: Axis, E: Float> {
    #[input(saved(for = weight))]
    x: Tensor<X, E>,
    #[weight(saved(for = x))]
    weight: Tensor<W, E>,
    #[weight]
    bias: Option<Tensor<(F,), E>>,
    #[input]
    residual: Option<Tensor<Y, E>>,
    #[output(saved)]
    y: Tensor<Y, E>,
    #[stash]
    winners: [u8],
    #[scratch]
    scratch: [f32],
    /// The product before pooling, or its gradient.
    #[scratch]
    unpooled: [f32],
    /// What the ReLU lets through of the gradient of `y`.
    #[scratch]
    passed: [f32],
}

impl Rules for ProductRelu {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.y.set(self.sizes.iter().copied());
        Ok(())
    }

    fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
        rule(pair)
    }
}

struct ReluKernel(Product, Option<MaxPool>);

impl Kernel for ReluKernel {
    type Op = ProductRelu;
    type Device = Cpu;

    fn init(op: &ProductRelu, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let product = Product::new(op.conv, s.x.sizes(), s.weight.sizes());
        let pool = match (product, op.pool) {
            (Product::Conv(conv), Some(MaxPool2d { size, stride, padding, dilation, ceil_mode, .. })) => {
                let input = Images {
                    batch: conv.batch,
                    height: conv.height.output,
                    width: conv.width.output,
                    channels: conv.out_channels,
                };
                let window = |at: usize| Window {
                    kernel: size[at],
                    stride: stride[at],
                    padding: padding[at],
                    dilation: dilation[at],
                    ceil_mode,
                };
                Some(MaxPool { input, windows: Windows::Sliding([0, 1].map(window)) })
            }
            _ => None,
        };
        let (forward, backward) = product.scratch(&cpu.engine, s.x.needs_grad());
        s.scratch.resize_each(forward, backward);
        s.winners.resize(pool.as_ref().map_or(0, MaxPool::stash_len));
        s.unpooled.resize(pool.as_ref().map_or(0, |pool| pool.input.elements()));
        s.passed.resize_each(0, s.y.count());
        product.lay_out([s.x, s.y].into_iter().chain(s.residual));
        Ok(Self(product, pool))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (engine, operands, y) = (&cpu.engine, [t.x.read(), t.weight.read()], t.y.overwrite());
        let epilogue = Epilogue { bias: t.bias.read(), residual: t.residual.read(), relu: self.1.is_none() };
        let Some(pool) = &self.1 else {
            self.0.forward(engine, operands, epilogue, y, t.scratch.overwrite());
            return Ok(());
        };
        let unpooled = t.unpooled.overwrite();
        self.0.forward(engine, operands, epilogue, unpooled, t.scratch.overwrite());
        pool.forward(engine, unpooled, y, t.winners.overwrite());
        Unary::Relu.forward(engine, None, y);
        Ok(())
    }
}

impl BackwardKernel for ReluKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let (engine, mut dy) = (&cpu.engine, t.passed.overwrite());
        for target in t.residual.grad_target().into_iter().chain([Target::overwrite(dy)]) {
            Unary::Relu.backward(engine, t.y.read(), Some(t.y.grad()), target);
        }
        if let Some(pool) = &self.1 {
            let unpooled = t.unpooled.overwrite();
            pool.backward(engine, t.winners.read(), dy, Target::overwrite(unpooled));
            dy = unpooled;
        }
        let kept = [t.x.read(), t.weight.read()];
        let targets = [t.x.grad_target(), t.weight.grad_target(), t.bias.grad_target()];
        self.0.backward(engine, kept, dy, targets, t.scratch.overwrite());
        Ok(())
    }
}
