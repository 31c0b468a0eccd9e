//! A layer, RMS or group norm with the activation that follows it.
//!
//! It takes the samples a group at a time, so that the norm's result stays in the caches. Backward keeps only the
//! input, and computes that result again.

use std::ops::Range;

use slotgrad_kernels::unary::{Reads, Unary};
use slotgrad_kernels::{Engine, norm};

use super::{next_turn, offer};
use crate::ops::channel_norm::channels_last;
use crate::ops::support::*;
use crate::ops::{GroupNorm, LayerNorm, RmsNorm};

/// The elements that each thread gets at a time. Backward has five such tensors in a second-level cache.
const CACHED: usize = 1 << 15;

pub(super) fn rule(pair: &Pair<'_>) -> Option<Fused> {
    let first = pair.first();
    let layer = first.operator::<LayerNorm>().map(|norm| Kind::Rows { eps: norm.eps, centered: true });
    let rms = first.operator::<RmsNorm>().map(|norm| Kind::Rows { eps: norm.eps, centered: false });
    let kind = layer.or(rms).or(first.operator().copied().map(Kind::Groups))?;
    // A function with a constant derivative keeps nothing anyway.
    let function = super::function_of(pair.second()).filter(|function| function.reads() != Reads::Nothing)?;
    Some(offer(NormActivation { kind, function }, pair, &["x", "weight", "bias"]))
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Kind {
    Rows { eps: f32, centered: bool },
    Groups(GroupNorm),
}

/// `function(norm(x))`
#[derive(Serialize, Deserialize)]
struct NormActivation {
    kind: Kind,
    #[serde(serialize_with = "super::described", skip_deserializing, default = "super::relu")]
    function: Unary,
}

#[operator(NormActivation, name = "fused_norm_activation", kernel = NormActivationKernel, rules)]
struct NormActivationCall<S: Shape, C: Axis, D: Axis, E: Float> {
    #[input(saved)]
    x: Tensor<S, E>,
    #[weight(saved)]
    weight: Option<Tensor<(C,)>>,
    #[weight(saved)]
    bias: Option<Tensor<(D,)>>,
    #[output]
    y: Tensor<S, E>,
    #[scratch]
    statistics: [f32],
    #[scratch]
    scratch: [f32],
    /// What the function's derivative reads.
    #[scratch]
    saved: [f32],
    /// The gradient before the function.
    #[scratch]
    passed: [f32],
}

impl Rules for NormActivation {
    fn is_total(&self) -> bool {
        super::is_total(self.function)
    }

    fn is_cheap(&self) -> bool {
        true
    }
}

/// A norm at its sizes.
#[derive(Clone, Copy)]
enum Stage {
    Rows(norm::LayerNorm),
    Groups(norm::GroupNorm),
}

/// Evaluates `$body` with `$norm` bound to either kind, which have the same methods.
macro_rules! either {
    ($stage:expr, |$norm:ident| $body:expr) => {
        match $stage {
            Stage::Rows($norm) => $body,
            Stage::Groups($norm) => $body,
        }
    };
}

struct NormActivationKernel {
    whole: Stage,
    function: Unary,
    /// The samples of a group.
    group: usize,
}

impl Stage {
    /// How many samples there are, and the elements of each.
    fn samples(self) -> (usize, usize) {
        match self {
            Self::Rows(norm) => (norm.rows, norm.width),
            Self::Groups(norm) => (norm.samples, norm.positions * norm.channels),
        }
    }

    /// Fills `y`, and returns the statistics.
    fn forward<'a>(
        self,
        engine: &Engine,
        x: &[f32],
        [weight, bias]: [Option<&[f32]>; 2],
        y: &mut [f32],
        statistics: &'a mut [f32],
        scratch: &mut [f32],
    ) -> &'a [f32] {
        let stash = &mut statistics[..either!(self, |norm| norm.stash_len())];
        either!(self, |norm| norm.forward(engine, norm::Forward { x, weight, bias, y, stash, scratch }));
        stash
    }
}

impl NormActivationKernel {
    /// The norm of each group, and its elements.
    fn groups(&self) -> impl Iterator<Item = (Stage, Range<usize>)> {
        let (samples, len) = self.whole.samples();
        (0..samples.max(1)).step_by(self.group).map(move |first| {
            let count = self.group.min(samples - first);
            let part = match self.whole {
                Stage::Rows(norm) => Stage::Rows(norm::LayerNorm { rows: count, ..norm }),
                Stage::Groups(norm) => Stage::Groups(norm::GroupNorm { samples: count, ..norm }),
            };
            (part, first * len..(first + count) * len)
        })
    }
}

impl Kernel for NormActivationKernel {
    type Op = NormActivation;
    type Device = Cpu;

    fn runs_on(cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }

    fn init(op: &NormActivation, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let whole = match op.kind {
            Kind::Rows { eps, centered } => {
                let (rows, width) = rows_and_width(s.x.sizes());
                Stage::Rows(norm::LayerNorm { rows, width, eps, centered })
            }
            Kind::Groups(norm) => {
                let stage = norm.kernel(s.x.sizes());
                channels_last(norm.axis, [s.x, s.y]);
                Stage::Groups(stage)
            }
        };
        let group = (CACHED * cpu.threads() / whole.samples().1.max(1)).max(1);
        let (kernel, engine) = (Self { whole, function: op.function, group }, cpu.engine());
        let (mut statistics, mut scratch, mut len) = (0, 0, 0);
        for (part, range) in kernel.groups() {
            statistics = statistics.max(either!(part, |norm| norm.stash_len()));
            scratch =
                scratch.max(either!(part, |norm| norm.forward_scratch(engine).max(norm.backward_scratch(engine))));
            len = len.max(range.len());
        }
        s.statistics.resize(statistics);
        s.scratch.resize(scratch);
        s.saved.resize_each(0, len);
        s.passed.resize_each(0, len);
        Ok(kernel)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let (y, affine) = (t.y.overwrite(), [t.weight.read(), t.bias.read()]);
        for (part, range) in self.groups() {
            let (x, y) = (&t.x.read()[range.clone()], &mut y[range]);
            part.forward(cpu.engine(), x, affine, y, t.statistics.overwrite(), t.scratch.overwrite());
            self.function.forward(cpu.engine(), None, y);
        }
        Ok(())
    }
}

impl BackwardKernel for NormActivationKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let (engine, x, weight, bias) = (cpu.engine(), t.x.read(), t.weight.read(), t.bias.read());
        let (mut dx, mut dweight, mut dbias) = (t.x.grad_target(), t.weight.grad_target(), t.bias.grad_target());
        for (part, range) in self.groups() {
            let (x, scratch) = (&x[range.clone()], t.scratch.overwrite());
            let (saved, passed) = (&mut t.saved.overwrite()[..x.len()], &mut t.passed.overwrite()[..x.len()]);
            let stash = part.forward(engine, x, [weight, bias], saved, t.statistics.overwrite(), scratch);
            if self.function.reads() == Reads::Output {
                self.function.forward(engine, None, saved);
            }
            self.function.backward(engine, saved, Some(&t.y.grad()[range.clone()]), Target::overwrite(passed));
            let dx = dx.as_mut().map(|dx| Target { values: &mut dx.values[range], store: dx.store });
            let (dweight, dbias) = (next_turn(&mut dweight), next_turn(&mut dbias));
            let buffers = norm::Backward { x, weight, stash, dy: passed, dx, dweight, dbias, scratch };
            either!(part, |norm| norm.backward(engine, buffers));
        }
        Ok(())
    }
}
