//! A linear layer or a convolution, with the residual, the activation and the pooling that follow it.
//!
//! The residual and a ReLU are applied to each tile of the product while it is in registers, and any other function to
//! each group of the batch while it is in cache. A max pool is moved before the ReLU, with which it commutes, so that
//! only the small pooled tensor is rectified and kept.

use std::ops::Range;

use slotgrad_kernels::conv::Conv;
use slotgrad_kernels::matmul::Epilogue;
use slotgrad_kernels::pool::{Images, MaxPool, Windows};
use slotgrad_kernels::unary::{Reads, Unary};
use slotgrad_kernels::{Floats, linear};

use super::{addend, next_turn, offer};
use crate::ops::product::{Product, product_backward, product_forward};
use crate::ops::support::*;
use crate::ops::{Conv2d, Linear, MaxPool2d};
use crate::task::Member;

/// `Some(None)` for a linear layer, and `Some(Some(..))` for a convolution.
pub(super) fn plain_product(member: Member<'_>) -> Option<Option<Conv2d>> {
    member.operator::<Linear>().map(|_| None).or(member.operator::<Conv2d>().map(|conv| Some(*conv)))
}

pub(super) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    const SLOTS: [&str; 4] = ["x", "weight", "bias", "residual"];
    let (first, y) = (pair.first(), pair.second().value("y")?);
    let sizes = pair.type_of(y).sizes();
    if let Some(&ProductActivation { conv: conv @ Some(_), function: Unary::Relu, pool: None, .. }) = first.operator() {
        let pool = *pair.second().operator::<MaxPool2d>().filter(|_| first.value("residual").is_none())?;
        return Some(offer(ProductActivation { conv, function: Unary::Relu, pool: Some(pool), sizes }, pair, &SLOTS));
    }
    let added = first.operator::<ProductAdd>().map(|added| added.conv);
    let conv = added.or_else(|| plain_product(first))?;
    if let Some(residual) = addend(pair).filter(|_| added.is_none()) {
        return Some(offer(ProductAdd { conv }, pair, &SLOTS).bind("residual", [residual]));
    }
    // A function whose derivative reads its input, as GELU's does, stays apart: backward then keeps that input alone,
    // and computes the output again.
    let function = super::function_of(pair.second())
        .filter(|function| function.reads() == Reads::Output || !pair.needs_grad(y))?;
    Some(offer(ProductActivation { conv, function, pool: None, sizes }, pair, &SLOTS))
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

impl Rules for ProductAdd {
    fn is_total(&self) -> bool {
        true
    }

    fn skips_rows(&self) -> bool {
        self.conv.is_none()
    }
}

struct AddKernel(Product, Flops);

impl Kernel for AddKernel {
    type Op = ProductAdd;
    type Device = Cpu;

    fn init(op: &ProductAdd, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let product = Product::new(op.conv, s.x.sizes(), s.weight.sizes());
        let (forward, backward) = product.scratch(cpu.engine(), s.x.needs_grad());
        s.scratch.resize_each(forward, backward);
        let flops = product.flops(s.x, s.weight);
        product.accept_forms(cpu.engine(), [s.x, s.weight, s.y]);
        product.accept_narrow_result(s.y, Some(s.residual));
        product.lay_out([s.x, s.residual, s.y]);
        Ok(Self(product, flops))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        product_forward!(self.0, t, cpu, Some(t.residual.read_narrow()), t.scratch.overwrite())
    }

    fn flops(&self) -> u64 {
        self.1.forward
    }
}

impl BackwardKernel for AddKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        product_backward!(self.0, t, cpu, t.scratch.overwrite())
    }

    fn backward_flops(&self) -> u64 {
        self.1.backward
    }
}

/// `pool(function(product + bias + residual))`
#[derive(Serialize, Deserialize)]
struct ProductActivation {
    conv: Option<Conv2d>,
    #[serde(serialize_with = "super::described", skip_deserializing, default = "super::relu")]
    function: Unary,
    /// Only after a ReLU.
    pool: Option<MaxPool2d>,
    /// Those of `y`.
    sizes: Vec<usize>,
}

#[operator(ProductActivation, name = "fused_product_activation", kernel = ActivationKernel, rules)]
struct ProductActivationCall<X: Shape, W: Shape, Y: Shape, F: Axis, E: Float> {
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
    /// The gradient before the function.
    #[scratch]
    passed: [f32],
}

impl Rules for ProductActivation {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.y.set(self.sizes.iter().copied());
        Ok(())
    }

    fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
        rule(pair)
    }

    fn is_total(&self) -> bool {
        super::is_total(self.function)
    }

    fn skips_rows(&self) -> bool {
        self.conv.is_none() && self.function.is_total()
    }
}

/// Takes the batch a group at a time, so that what passes between its stages stays in the caches.
struct ActivationKernel {
    /// The whole batch, and its pooling.
    whole: Stage,
    /// The images or rows of a group.
    group: usize,
    function: Unary,
    flops: Flops,
}

#[derive(Clone, Copy)]
struct Stage(Product, Option<MaxPool>);

/// The elements of a product that each thread gets at a time: half of a usual second-level cache.
const CACHED: usize = 1 << 17;
/// A group's product is at least this many times the weights, which are packed again for each group.
const REUSE: usize = 8;

impl ActivationKernel {
    /// Each group, and what cuts its part out of a tensor of a given length.
    fn groups(&self) -> impl Iterator<Item = (Stage, impl Fn(usize) -> Range<usize>)> {
        let (Stage(product, pool), group) = (self.whole, self.group);
        let batch = product.batch();
        (0..batch.max(1)).step_by(group).map(move |first| {
            let count = group.min(batch - first);
            let stage = match product {
                Product::Conv(conv) => Stage(
                    Product::Conv(Conv { batch: count, ..conv }),
                    pool.map(|pool| MaxPool { input: Images { batch: count, ..pool.input }, ..pool }),
                ),
                Product::Linear(linear) => Stage(Product::Linear(linear::Linear { rows: count, ..linear }), None),
            };
            (stage, move |len: usize| len / batch.max(1) * first..len / batch.max(1) * (first + count))
        })
    }
}

fn part<'a, T>(values: &'a [T], cut: &impl Fn(usize) -> Range<usize>) -> &'a [T] {
    &values[cut(values.len())]
}

fn floats_part<'a>(values: Floats<'a>, cut: &impl Fn(usize) -> Range<usize>) -> Floats<'a> {
    let range = cut(values.count());
    values.part(range.start, range.len())
}

fn part_mut<'a, T>(values: &'a mut [T], cut: &impl Fn(usize) -> Range<usize>) -> &'a mut [T] {
    let range = cut(values.len());
    &mut values[range]
}

/// The part of `target` that `cut` gives.
fn target_part<'a>(target: &'a mut Option<Target<'_>>, cut: &impl Fn(usize) -> Range<usize>) -> Option<Target<'a>> {
    target.as_mut().map(|target| Target { values: part_mut(target.values, cut), store: target.store })
}

impl Kernel for ActivationKernel {
    type Op = ProductActivation;
    type Device = Cpu;

    fn init(op: &ProductActivation, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let product = Product::new(op.conv, s.x.sizes(), s.weight.sizes());
        let pool = match product {
            Product::Conv(Conv { batch, height, width, out_channels: channels, .. }) => op.pool.map(|pool| {
                let input = Images { batch, height: height.output, width: width.output, channels };
                MaxPool { input, windows: Windows::Sliding(pool.windows()) }
            }),
            Product::Linear(_) => None,
        };
        let each = pool.map_or(s.y.count(), |pool| pool.input.elements()) / product.batch().max(1);
        let wanted = (CACHED * cpu.threads()).max(REUSE * s.weight.count());
        let group = (wanted / each.max(1)).max(1).next_multiple_of(cpu.threads());
        let kernel =
            Self { whole: Stage(product, pool), group, function: op.function, flops: product.flops(s.x, s.weight) };
        let (mut forward, mut backward, mut unpooled, mut passed) = (0, 0, 0, 0);
        for (Stage(product, pool), cut) in kernel.groups() {
            let scratch = product.scratch(cpu.engine(), s.x.needs_grad());
            (forward, backward) = (forward.max(scratch.0), backward.max(scratch.1));
            unpooled = unpooled.max(pool.map_or(0, |pool| pool.input.elements()));
            passed = passed.max(cut(s.y.count()).len());
        }
        s.scratch.resize_each(forward, backward);
        s.winners.resize(kernel.whole.1.map_or(0, |pool| pool.stash_len()));
        s.unpooled.resize(unpooled);
        s.passed.resize_each(0, passed);
        product.accept_forms(cpu.engine(), [s.x, s.weight, s.y]);
        // One packed weight must serve all groups.
        if kernel.groups().any(|(Stage(own, _), _)| own.packing(cpu.engine()) != product.packing(cpu.engine())) {
            s.weight.keep(None);
        }
        product.lay_out([s.x, s.y].into_iter().chain(s.residual));
        Ok(kernel)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (engine, scratch, y) = (cpu.engine(), t.scratch.overwrite(), t.y.overwrite());
        let weight = self.whole.0.weight(engine, &mut t.weight);
        for (Stage(product, pool), cut) in self.groups() {
            let operands = (floats_part(t.x.read_narrow(), &cut), t.x.needed_rows().map(|own| part(own, &cut)), weight);
            let (y, residual) =
                (part_mut(y, &cut), t.residual.read().map(|residual| Floats::F32(part(residual, &cut))));
            let epilogue =
                Epilogue { bias: t.bias.read(), residual, relu: self.function == Unary::Relu && pool.is_none() };
            if let Some(pool) = pool {
                let unpooled = &mut t.unpooled.overwrite()[..pool.input.elements()];
                product.forward(engine, operands, epilogue, Target::overwrite(unpooled).into(), scratch);
                pool.forward(engine, unpooled, y, part_mut(t.winners.overwrite(), &cut));
            } else {
                product.forward(engine, operands, epilogue, Target::overwrite(y).into(), scratch);
            }
            if !epilogue.relu {
                self.function.forward(engine, None, y);
            }
        }
        Ok(())
    }

    fn flops(&self) -> u64 {
        self.flops.forward
    }
}

impl BackwardKernel for ActivationKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let (engine, x, needed, weight) = (cpu.engine(), t.x.read_narrow(), t.x.needed_rows(), t.weight.read_narrow());
        let (mut dx, mut dresidual) = (t.x.grad_target_narrow(), t.residual.grad_target());
        let (mut dweight, mut dbias) = (t.weight.grad_target(), t.bias.grad_target());
        for (Stage(product, pool), cut) in self.groups() {
            let (y, dy) = (part(t.y.read(), &cut), part(t.y.grad(), &cut));
            let mut passed = &mut t.passed.overwrite()[..y.len()];
            for target in target_part(&mut dresidual, &cut).into_iter().chain([Target::overwrite(passed)]) {
                self.function.backward(engine, y, Some(dy), target);
            }
            if let Some(pool) = pool {
                let unpooled = &mut t.unpooled.overwrite()[..pool.input.elements()];
                pool.backward(engine, part(t.winners.read(), &cut), passed, Target::overwrite(unpooled));
                passed = unpooled;
            }
            let targets =
                (dx.as_mut().map(|dx| dx.part(cut(dx.count()))), next_turn(&mut dweight), next_turn(&mut dbias));
            let kept = (x.map(|x| floats_part(x, &cut)), needed.map(|own| part(own, &cut)), weight);
            product.backward(engine, kept, Floats::F32(passed), targets, t.scratch.overwrite());
        }
        Ok(())
    }

    fn backward_flops(&self) -> u64 {
        self.flops.backward
    }
}

cuda_kernel!([ProductAdd] {
    init(op, s, cuda) -> Layer { Layer::new(cuda, op.conv, None, operands!(init s, Some(s.residual), Some(s.scratch))) }
    forward(this, t, cuda) { this.forward(cuda, operands!(t, t.residual.floats()), t.y.out(), t.scratch.overwrite().at()) }
    backward(this, t, cuda) { backward!(this, t, cuda, t.y.grad_floats(), t.scratch.overwrite().at()) }
    flops(this) { this.flops }
});

wgpu_kernel!([ProductAdd] {
    init(op, s, wgpu) -> Layer { Layer::new(wgpu, op.conv, None, [s.x, s.weight], [s.y, s.residual])? }
    forward(this, t, wgpu) { this.forward(wgpu, [t.x.values(), t.weight.values(), t.bias.values(), t.residual.values()], t.y.out()) }
    backward(this, t, wgpu) { layer_backward!(this, t, wgpu, t.y.seeds()) }
    flops(this) { this.flops }
});

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::pool::cuda::Sampling;

    cuda_kernel!([ProductActivation] {
        init(op, s, cuda) -> (Layer, Map, Option<Sampling>) {
            let pool = match (op.pool, Product::new(op.conv, s.x.sizes(), s.weight.sizes())) {
                (Some(pool), Product::Conv(Conv { batch, height, width, out_channels, .. })) => {
                    Some(Sampling::of_max(pool, &[batch, out_channels, height.output, width.output], s.y.sizes()))
                }
                _ => None,
            };
            let layer = Layer::new(cuda, op.conv, Some(op.function), operands!(init s, s.residual, Some(s.scratch)));
            let room = |bytes: usize| bytes.div_ceil(size_of::<f32>());
            let (unpooled, gradient) = (pool.as_ref().map_or(0, Sampling::inputs), layer.gradient_type());
            s.winners.resize(pool.as_ref().map_or(Ok(0), Sampling::stash_len)?);
            s.unpooled.resize_each(room(s.y.element().bytes_of(unpooled)), room(gradient.bytes_of(unpooled)));
            s.passed.resize_each(0, room(gradient.bytes_of(s.y.count())));
            (layer, Map::unary(op.function, s.y.count()), pool)
        }
        forward((layer, _, pool), t, cuda) {
            let y = t.y.out();
            let product = if pool.is_some() { Out::overwrite(Elements { address: t.unpooled.overwrite().at(), ..y.values }) } else { y };
            layer.forward(cuda, operands!(t, t.residual.floats()), product, t.scratch.overwrite().at())?;
            pool.iter().try_for_each(|pool| pool.forward(cuda, product.values, y, t.winners.overwrite().at()))
        }
        backward((layer, function, pool), t, cuda) {
            let gradient = |address: u64| Out::overwrite(Elements { address, element: layer.gradient_type() });
            let mut passed = gradient(t.passed.overwrite().at());
            for target in [passed, t.residual.grad_out()] {
                function.backward(cuda, &[t.y.floats()], t.y.grad_floats(), &[target])?;
            }
            if let Some(pool) = pool {
                let pooled = std::mem::replace(&mut passed, gradient(t.unpooled.overwrite().at()));
                pool.backward(cuda, t.winners.read().at(), pooled.values, passed)?;
            }
            backward!(layer, t, cuda, passed.values, t.scratch.overwrite().at())
        }
        flops(this) { this.0.flops }
    });
}

wgpu_kernel!([ProductActivation] {
    init(op, s, wgpu) -> (Layer, Map, Option<Pooling>) {
        let unpooled = match crate::ops::product::Product::new(op.conv, s.x.sizes(), s.weight.sizes()) {
            crate::ops::product::Product::Conv(conv) => [conv.batch, conv.out_channels, conv.height.output, conv.width.output],
            _ => [0; 4],
        };
        let pool = op.pool.map(|pool| Pooling::new(pool, &unpooled, s.y.sizes()));
        s.winners.resize(pool.as_ref().map_or(0, |_| Stored::I32.bytes_of(s.y.count())));
        s.unpooled.resize(pool.as_ref().map_or(0, |_| unpooled.iter().product()));
        s.passed.resize_each(0, s.y.count());
        (Layer::new(wgpu, op.conv, Some(op.function), [s.x, s.weight], [s.y].into_iter().chain(s.residual))?, Map::unary(op.function), pool)
    }
    forward((layer, _, pool), t, wgpu) {
        let (y, unpooled) = (t.y.out(), t.unpooled.out());
        layer.forward(wgpu, [t.x.values(), t.weight.values(), t.bias.values(), t.residual.values()], if pool.is_some() { unpooled } else { y })?;
        pool.iter().try_for_each(|pool| pool.forward(wgpu, unpooled, y, t.winners.out()))
    }
    backward((layer, function, pool), t, wgpu) {
        let mut passed = t.passed.out();
        for target in [passed, t.residual.grad_out()] {
            function.backward(wgpu, &[t.y.values()], t.y.seeds(), &[target])?;
        }
        if let Some(pool) = pool {
            let pooled = std::mem::replace(&mut passed, t.unpooled.out());
            pool.backward(wgpu, t.winners.values(), pooled, passed)?;
        }
        layer_backward!(layer, t, wgpu, passed)
    }
    flops(this) { this.0.flops }
});
