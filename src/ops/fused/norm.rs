//! Batch norm with the residual and the activation that follow it, in its own passes over memory.

use slotgrad_kernels::norm;

use super::{addend, is_relu, offer};
use crate::ops::channel_norm::{batch_norm_task, channels_last};
use crate::ops::layer_norm::{backward_buffers, forward_buffers};
use crate::ops::support::*;
use crate::ops::{BatchNorm, Silu};

pub(super) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    const SLOTS: [&str; 6] = ["x", "weight", "bias", "running_mean", "running_variance", "residual"];
    if let Some(&NormTail { norm, relu: false }) = pair.first().operator() {
        return is_relu(pair).then(|| offer(NormAddRelu(norm), pair, &SLOTS));
    }
    let (norm, residual) = (*pair.first().operator::<BatchNorm>()?, addend(pair));
    if pair.second().operator::<Silu>().is_some() {
        return Some(offer(NormSilu(norm), pair, &SLOTS[..5]));
    }
    let fused = offer(NormTail { norm, relu: residual.is_none() }, pair, &SLOTS);
    (residual.is_some() || is_relu(pair)).then(|| fused.bind("residual", residual))
}

/// `relu(norm(x))` or `norm(x) + residual`. Backward finds what the ReLU let through from `x`.
#[derive(Serialize, Deserialize)]
struct NormTail {
    norm: BatchNorm,
    relu: bool,
}

batch_norm_task! {
    NormTail "fused_batch_norm", NormTailCall NormTailKernel, |op| (op.norm, op.relu), [residual(passes_grad)]
    y()
}

/// `relu(norm(x) + residual)`
#[derive(Serialize, Deserialize)]
struct NormAddRelu(BatchNorm);

batch_norm_task! {
    NormAddRelu "fused_batch_norm_add_relu", NormAddReluCall NormAddReluKernel, |op| (op.0, true), [residual()]
    y(saved), backward reads y and writes residual
}

impl Rules for NormTail {
    fn is_total(&self) -> bool {
        true
    }

    fn is_cheap(&self) -> bool {
        true
    }
}

impl Rules for NormAddRelu {
    fn is_total(&self) -> bool {
        true
    }

    fn is_cheap(&self) -> bool {
        true
    }
}

/// `silu(norm(x))`, on the host.
#[derive(Serialize, Deserialize)]
struct NormSilu(BatchNorm);

#[operator(NormSilu, name = "fused_batch_norm_silu", kernel = NormSiluKernel, rules)]
struct NormSiluCall<S: Shape, C: Axis, E: Float> {
    #[input(saved)]
    x: Tensor<S, E>,
    #[weight(saved)]
    weight: Option<Tensor<(C,)>>,
    #[weight]
    bias: Option<Tensor<(C,)>>,
    #[state]
    running_mean: Tensor<(C,)>,
    #[state]
    running_variance: Tensor<(C,)>,
    #[output]
    y: Tensor<S, E>,
    #[stash]
    statistics: [f32],
    #[scratch]
    scratch: [f32],
    #[argument]
    mode: Mode,
}

impl Rules for NormSilu {
    fn is_total(&self) -> bool {
        true
    }

    fn is_cheap(&self) -> bool {
        true
    }
}

struct NormSiluKernel(norm::BatchNorm);

impl Kernel for NormSiluKernel {
    type Op = NormSilu;
    type Device = Cpu;

    fn runs_on(cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }

    fn init(NormSilu(op): &NormSilu, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let norm = norm::BatchNorm { silu: true, ..op.kernel(s.x.sizes(), s.mode, false, false)? };
        channels_last(op.axis, [s.x, s.y]);
        s.statistics.resize(norm.stash_len());
        s.scratch.resize_each(norm.forward_scratch(cpu.engine()), norm.backward_scratch(cpu.engine()));
        Ok(Self(norm))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let running = norm::Running { mean: t.running_mean.write(), variance: t.running_variance.write() };
        self.0.forward(cpu.engine(), forward_buffers!(t, bias), Some(running), None);
        Ok(())
    }
}

impl BackwardKernel for NormSiluKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        self.0.backward(cpu.engine(), backward_buffers!(t, bias), None, None);
        Ok(())
    }
}
