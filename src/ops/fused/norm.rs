//! Batch norm with the residual and the ReLU that follow it, in its own passes over memory.

use slotgrad_kernels::norm;

use super::{addend, is_relu, offer};
use crate::ops::BatchNorm;
use crate::ops::channel_norm::channels_last;
use crate::ops::layer_norm::{backward_buffers, forward_buffers};
use crate::ops::support::*;
use crate::task::{Fused, Pair};

pub(super) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    const SLOTS: [&str; 6] = ["x", "weight", "bias", "running_mean", "running_variance", "residual"];
    if let Some(&NormTail { norm, relu: false }) = pair.first().operator() {
        return is_relu(pair).then(|| offer(NormAddRelu { norm, relu: true }, pair, &SLOTS));
    }
    let (norm, residual) = (*pair.first().operator::<BatchNorm>()?, addend(pair));
    let fused = offer(NormTail { norm, relu: residual.is_none() }, pair, &SLOTS);
    (residual.is_some() || is_relu(pair)).then(|| fused.bind("residual", residual))
}

/// Declares an operator, given the flags of its residual and its output, and how backward gets `y` and the residual's
/// gradient.
macro_rules! norm_with {
    ($(#[$about:meta])* $operator:ident, $call:ident, $kernel:ident, $name:literal, [$($residual:tt)*] [$($y:tt)*] |$t:ident| $extras:expr) => {
        $(#[$about])*
        #[derive(Serialize, Deserialize)]
        struct $operator {
            norm: BatchNorm,
            relu: bool,
        }

        #[operator($operator, name = $name, kernel = $kernel, rules)]
        struct $call<S: Shape, C: Axis, E: Float> {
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
            #[input($($residual)*)]
            residual: Option<Tensor<S, E>>,
            #[output($($y)*)]
            y: Tensor<S, E>,
            #[stash]
            statistics: [f32],
            #[scratch]
            scratch: [f32],
            #[argument]
            mode: Mode,
        }

        impl Rules for $operator {
            fn is_cheap(&self) -> bool {
                true
            }
        }

        struct $kernel(norm::BatchNorm);

        impl Kernel for $kernel {
            type Op = $operator;
            type Device = Cpu;

            fn init(op: &$operator, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
                let norm = norm::BatchNorm { residual: s.residual.is_some(), relu: op.relu, ..op.norm.kernel(s.x.sizes(), s.mode)? };
                [s.x, s.y].into_iter().chain(s.residual).for_each(|tensor| channels_last(op.norm.axis, [tensor]));
                s.statistics.resize(norm.stash_len());
                s.scratch.resize_each(norm.forward_scratch(&cpu.engine), norm.backward_scratch(&cpu.engine));
                Ok(Self(norm))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                let running = norm::Running { mean: t.running_mean.write(), variance: t.running_variance.write() };
                self.0.forward(&cpu.engine, forward_buffers!(t, bias), Some(running), t.residual.read());
                Ok(())
            }
        }

        impl BackwardKernel for $kernel {
            fn backward(&mut self, mut $t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                let (y, dresidual) = $extras;
                self.0.backward(&cpu.engine, backward_buffers!($t, bias), y, dresidual);
                Ok(())
            }
        }
    };
}

norm_with! {
    /// `relu(norm(x))` or `norm(x) + residual`. Backward finds what the ReLU let through from `x`.
    NormTail, NormTailCall, NormTailKernel, "fused_batch_norm", [passes_grad] [] |t| (None, None)
}

norm_with! {
    /// `relu(norm(x) + residual)`
    NormAddRelu, NormAddReluCall, NormAddReluKernel, "fused_batch_norm_add_relu", [] [saved]
    |t| (Some(t.y.read()), t.residual.grad_target())
}
