//! Batch norm by running statistics, folded into the weights of the product before it.
//!
//! With `s = scale / sqrt(variance + eps)` for each output channel, `norm(x · w + b) = x · (s w) + s (b - mean) + shift`.
//! Steady weights are folded and packed once, and others on each call.

use slotgrad_kernels::linear::Weight;
use slotgrad_kernels::matmul::Epilogue;
use slotgrad_kernels::{Floats, Packing};

use super::product::plain_product;
use super::{addend, is_relu, offer};
use crate::ops::product::Product;
use crate::ops::support::*;
use crate::ops::{BatchNorm, Conv2d};
use crate::task::Mode;

/// The planner declines this wherever a gradient is needed, since the operator has none.
pub(in crate::ops) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    const SLOTS: [&str; 8] = ["x", "weight", "bias", "scale", "shift", "running_mean", "running_variance", "residual"];
    let (first, second) = (pair.first(), pair.second());
    if let Some(folded) = first.operator::<FoldedNorm>().filter(|folded| !folded.relu) {
        let (residual, relu) = (addend(pair).filter(|_| first.value("residual").is_none()), is_relu(pair));
        return (residual.is_some() || relu)
            .then(|| offer(FoldedNorm { relu, ..folded.clone() }, pair, &SLOTS).bind("residual", residual));
    }
    let (conv, norm, sizes) =
        (plain_product(first)?, second.operator::<BatchNorm>()?, pair.type_of(pair.link()).sizes());
    let channels = if conv.is_some() { 1 } else { sizes.len() - 1 };
    let folds = norm.mode.unwrap_or(pair.mode()) == Mode::Evaluation
        && norm.axis == channels
        && second.value("x") == Some(pair.link());
    folds.then(|| {
        let fused = offer(FoldedNorm { conv, eps: norm.eps, relu: false, sizes }, pair, &SLOTS);
        let fused = fused.bind("scale", second.values("weight")).bind("shift", second.values("bias"));
        fused
            .bind("running_mean", second.values("running_mean"))
            .bind("running_variance", second.values("running_variance"))
    })
}

/// `relu(norm(product) + residual)`
#[derive(Clone, Serialize, Deserialize)]
struct FoldedNorm {
    conv: Option<Conv2d>,
    eps: f32,
    relu: bool,
    /// Those of `y`.
    sizes: Vec<usize>,
}

#[operator(FoldedNorm, name = "fused_folded_norm", kernel = FoldedNormKernel, rules, no_grad)]
struct FoldedNormCall<X: Shape, W: Shape, Y: Shape, F: Axis, E: Float> {
    #[input]
    x: Tensor<X, E>,
    #[weight]
    weight: Tensor<W, E>,
    #[weight]
    bias: Option<Tensor<(F,), E>>,
    #[weight]
    scale: Option<Tensor<(F,)>>,
    #[weight]
    shift: Option<Tensor<(F,)>>,
    #[state]
    running_mean: Tensor<(F,)>,
    #[state]
    running_variance: Tensor<(F,)>,
    #[input]
    residual: Option<Tensor<Y, E>>,
    #[output]
    y: Tensor<Y, E>,
    #[scratch]
    folded_weight: [f32],
    #[scratch]
    folded_bias: [f32],
    #[scratch]
    scratch: [f32],
}

impl Rules for FoldedNorm {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        s.y.set(self.sizes.iter().copied());
        Ok(())
    }

    fn is_total(&self) -> bool {
        true
    }
}

struct FoldedNormKernel {
    /// Whether what it keeps is packed, and not only folded.
    is_packed: bool,
    product: Product,
    flops: Flops,
    eps: f32,
    relu: bool,
}

impl Kernel for FoldedNormKernel {
    type Op = FoldedNorm;
    type Device = Cpu;

    fn init(op: &FoldedNorm, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let product = Product::new(op.conv, s.x.sizes(), s.weight.sizes());
        let (packing, count) = (product.packing(cpu.engine()), s.weight.count());
        // A folded weight is another thing than the same weight packed without a norm.
        let Packing { form, len } = packing.unwrap_or(Packing { form: u16::MAX.into(), len: count });
        s.weight.keep(Some(Packing { form: !form, len }));
        s.folded_weight.resize(count);
        s.folded_bias.resize(s.running_mean.count());
        s.scratch.resize(product.scratch(cpu.engine(), false).0);
        let flops = product.flops(s.x, s.weight);
        product.lay_out([s.x, s.y].into_iter().chain(s.residual));
        Ok(Self { is_packed: packing.is_some(), product, flops, eps: op.eps, relu: op.relu })
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (mean, variance, weight) = (&*t.running_mean.write(), &*t.running_variance.write(), t.weight.read());
        let at = |values: Option<&[f32]>, channel: usize, absent: f32| values.map_or(absent, |values| values[channel]);
        let factor = |channel: usize| at(t.scale.read(), channel, 1.0) / (variance[channel] + self.eps).sqrt();
        let (folded_weight, folded_bias) = (t.folded_weight.overwrite(), t.folded_bias.overwrite());
        let (engine, each) = (cpu.engine(), weight.len() / mean.len().max(1));
        let fold = |folded: &mut [f32]| {
            cpu.parallel_chunks(folded, each, |channel, folded| {
                let factor = factor(channel);
                folded.iter_mut().zip(&weight[channel * each..]).for_each(|(folded, weight)| *folded = factor * weight);
            });
        };
        let kept = t.weight.kept(|kept| match self.is_packed {
            true => {
                fold(folded_weight);
                self.product.pack(engine, Floats::F32(folded_weight), kept);
            }
            false => fold(kept),
        });
        let weight = match kept {
            Some(kept) if self.is_packed => Weight::Packed(kept),
            Some(kept) => Weight::Stored(Floats::F32(kept)),
            None => {
                fold(folded_weight);
                Weight::Stored(Floats::F32(folded_weight))
            }
        };
        for (channel, folded) in folded_bias.iter_mut().enumerate() {
            *folded =
                factor(channel) * (at(t.bias.read(), channel, 0.0) - mean[channel]) + at(t.shift.read(), channel, 0.0);
        }
        let epilogue =
            Epilogue { bias: Some(folded_bias), residual: t.residual.read().map(Floats::F32), relu: self.relu };
        self.product.forward(
            engine,
            (t.x.read_narrow(), None, weight),
            epilogue,
            t.y.overwrite_narrow(),
            t.scratch.overwrite(),
        );
        Ok(())
    }

    fn flops(&self) -> u64 {
        self.flops.forward
    }
}
