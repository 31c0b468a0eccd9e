//! The tasks that run before the optimizers: they check the gradients, and work out by how much to scale them.

use serde::{Deserialize, Serialize};
use slotgrad_kernels::optimizer::sum_of_squares;

use crate::graph::registry::builtin;
use crate::ops::support::{cuda_kernel, wgpu_kernel};
use crate::task::{Cpu, Forward, Kernel, Mixing, Rules, Setup, SlotAxis};
use crate::{Define, Error, ErrorKind, Result, Results, Slots, operator};

builtin!(GradientNorm, ClipScale, ScaleGradient);

/// The Euclidean norm of a tensor. It fails on one that is not finite, and so stops the update.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum GradientNorm {
    OfGradient,
    /// Of a weight or an optimizer's state, in a rehearsal of the update.
    OfResult,
}

#[operator(GradientNorm, name = "gradient_norm", no_grad)]
pub(crate) struct GradientNormCall<S: Shape> {
    #[input]
    gradient: Tensor<S>,
    #[output]
    norm: Tensor<()>,
}

fn not_finite(what: &str) -> Error {
    let fix = "check the data, or lower the learning rate";
    Error::new(ErrorKind::NonFinite, format!("{what}, so the step is discarded: {fix}"))
}

fn too_large() -> Error {
    not_finite("the gradients are so large that the optimizer could overflow")
}

impl GradientNorm {
    fn error(self) -> Error {
        not_finite(match self {
            Self::OfGradient => "this weight's gradient is NaN or infinite",
            Self::OfResult => "the update would make this weight or its optimizer's state NaN or infinite",
        })
    }
}

impl Kernel for GradientNorm {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let squares = sum_of_squares(cpu.engine(), t.gradient.read());
        if !squares.is_finite() {
            return Err(self.error());
        }
        t.norm.overwrite()[0] = (squares.sqrt() as f32).min(f32::MAX);
        Ok(())
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl GradientNorm {
    fn describer(self) -> crate::gpu::faults::Describe {
        match self {
            Self::OfGradient => |_| Self::OfGradient.error(),
            Self::OfResult => |_| Self::OfResult.error(),
        }
    }
}

cuda_kernel!([GradientNorm] {
    init(&op, s, _) -> (GradientNorm, usize) { (op, s.gradient.count()) }
    forward(&(op, count), t, cuda) {
        let [_, site] = cuda.fault(op.describer())?;
        let norm = t.norm.overwrite().at();
        cuda.add_job(JobKind::Norm, count, &[norm], &[t.gradient.read().at(), norm, site])
    }
});

wgpu_kernel!([GradientNorm] {
    init(&op, _, _) -> GradientNorm { op }
    forward(op, t, wgpu) { wgpu.add_norm(t.gradient.values(), t.norm.out(), op.describer()) }
});

/// The joint norm of gradients that are to be multiplied by `scale`, and the scale that also clips them to `max_norm`.
/// It fails if the clipped norm is above `largest`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ClipScale;

#[operator(ClipScale, name = "clip_scale", no_grad)]
pub(crate) struct ClipScaleCall {
    #[input]
    norms: Vec<Tensor<()>>,
    #[input]
    scale: Tensor<()>,
    #[input]
    max_norm: Tensor<()>,
    #[input]
    largest: Tensor<()>,
    #[output]
    clipped_scale: Tensor<()>,
    #[output]
    norm: Tensor<()>,
}

impl Kernel for ClipScale {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        let (scale, max_norm) = (f64::from(t.scale.read()[0]), f64::from(t.max_norm.read()[0]));
        let norm = scale * t.norms.map(|norm| f64::from(norm.read()[0]).powi(2)).sum::<f64>().sqrt();
        if norm.min(max_norm) > t.largest.read()[0].into() {
            return Err(too_large());
        }
        // The small term is that of PyTorch's `clip_grad_norm_`.
        t.clipped_scale.overwrite()[0] = (scale * (max_norm / (norm + 1e-6)).min(1.0)) as f32;
        t.norm.overwrite()[0] = norm as f32;
        Ok(())
    }
}

cuda_kernel!([ClipScale] {
    init(_, s, _) -> usize { s.norms.len() }
    forward(&count, t, cuda) {
        let fault = cuda.fault(|_| too_large())?;
        let norms = cuda.table(t.norms.map(|norm| norm.read().at()).collect())?;
        launch!(
            cuda, OPTIMIZER.clip_scale, Grid::blocks(1);
            norms, count, t.scale.read(), t.max_norm.read(), t.largest.read(), t.clipped_scale.overwrite(),
            t.norm.overwrite(), fault
        )
    }
});

wgpu_kernel!([ClipScale] {
    init(_, _, _) -> () {}
    forward(_, t, wgpu) {
        let own = wgpu.gathering("clip_scale", &Vec::from_iter(t.norms.map(|norm| norm.values())))?.fault(|_| too_large());
        let own = own.read("scale", t.scale.values()).read("max_norm", t.max_norm.values()).read("largest", t.largest.values());
        own.write("clipped", t.clipped_scale.out()).write("joint", t.norm.out()).loops_long().run(1)
    }
});

/// `clamp(gradient × scale, -limit, limit)`
#[derive(Serialize, Deserialize)]
pub(crate) struct ScaleGradient;

#[operator(ScaleGradient, name = "scale_gradient", kernel = ScaleGradient, no_grad, rules, defined)]
pub(crate) struct ScaleGradientCall<S: Shape> {
    #[input]
    gradient: Tensor<S>,
    #[input]
    scale: Tensor<()>,
    #[input]
    limit: Tensor<()>,
    #[output]
    scaled: Tensor<S>,
}

impl Rules for ScaleGradient {
    fn mixing(&self, _: SlotAxis<'_>) -> Mixing {
        Mixing::Apart
    }
}

impl Define for ScaleGradient {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let [scale, limit] = [t.scale, t.limit].map(|own| own.broadcast_like(t.gradient));
        (t.gradient * scale).maximum(-limit).minimum(limit)
    }
}

impl Kernel for ScaleGradient {
    type Op = Self;
    type Device = Cpu;

    fn init(_: &Self, _: Setup<Self>, _: &Cpu) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        const CHUNK: usize = 1 << 14;
        let (gradient, scale, limit) = (t.gradient.read(), t.scale.read()[0], t.limit.read()[0]);
        cpu.parallel_chunks(t.scaled.overwrite(), CHUNK, |chunk, scaled| {
            for (scaled, raw) in scaled.iter_mut().zip(&gradient[chunk * CHUNK..]) {
                *scaled = (raw * scale).max(-limit).min(limit);
            }
        });
        Ok(())
    }
}

cuda_kernel!([ScaleGradient] {
    init(_, s, _) -> usize { s.gradient.count() }
    forward(&count, t, cuda) {
        let (gradient, scaled) = (t.gradient.read(), t.scaled.overwrite());
        launch!(cuda, OPTIMIZER.scale_gradient, cuda.quads(count); gradient, t.scale.read(), t.limit.read(), scaled, count)
    }
});
