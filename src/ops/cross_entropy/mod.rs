//! The cross-entropy of logits against class labels, or against probabilities.

#[cfg(feature = "cuda")]
pub(super) mod cuda;
pub(crate) mod likelihood;
mod methods;
#[cfg(feature = "wgpu")]
mod wgpu;

pub use methods::{Classes, Labels};
use slotgrad_kernels::loss::{self, Classification, Truth};

use super::loss::{Reduction, unsound};
use super::support::*;
use crate::task::Reduced;

builtin!(CrossEntropy, SoftCrossEntropy);

/// `-log softmax(logits)[label]` over the last axis, in one pass that is stable for logits of any size.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CrossEntropy {
    /// A label whose samples have no loss, and do not count toward the mean.
    pub ignored: Option<i64>,
    /// The share of the target that is spread evenly over the classes.
    pub smoothing: f32,
    /// How the samples are combined.
    pub reduction: Reduction,
}

#[operator(CrossEntropy, name = "cross_entropy", kernel = CrossEntropyKernel, rules, defined)]
pub struct CrossEntropyCall<L: Shape, C: Axis, T: Shape, E: Float, I: Integer> {
    #[input(saved, logits)]
    logits: Tensor<(L, C), E>,
    #[input(saved, target)]
    labels: Tensor<L, I>,
    #[input(saved, no_grad)]
    class_weights: Option<Tensor<(C,)>>,
    #[output]
    loss: Tensor<T>,
    /// What the mean divides by.
    #[output(no_grad)]
    denominator: Tensor<()>,
    #[stash]
    log_sums: [f32],
}

impl Rules for CrossEntropy {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        check_share("smoothing", self.smoothing)?;
        s.loss.set(if self.reduction == Reduction::None { s.labels.axes() } else { &[] });
        Ok(())
    }

    fn reduction(&self) -> Option<Reduced> {
        match self.reduction {
            Reduction::Mean if self.ignored.is_some() => Some(Reduced::MeanBy("denominator")),
            Reduction::Mean => Some(Reduced::WeightedMean { weights: "class_weights", total: "denominator" }),
            other => other.reduced(),
        }
    }

    fn is_total(&self) -> bool {
        true
    }

    fn need(&self, slot: &str) -> Need {
        self.ignored.filter(|_| slot == "logits").map_or(Need::default(), |ignored| Need::masked("labels", ignored))
    }

    fn fuse(&self, pair: &Pair<'_>) -> Option<Fused> {
        super::fused::head::rule(pair)
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        if axis.slot() == "labels" || !axis.is_last() { self.reduction.mixing(axis) } else { Mixing::Mixed }
    }
}

impl Define for CrossEntropy {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let weights = t.class_weights.map(|own| own.within(Domain::ClassWeight));
        let counts = self.ignored.map_or(t.labels.filled(true), |ignored| t.labels.not_equal(ignored));
        let truth = counts.select(t.labels, 0i64).one_hot(t.logits.dim(Self::C));
        let each = counts.select(entropies(t.logits, truth, self.smoothing, weights, Self::C), 0.0);
        let weight = weights.map_or(each.filled(1.0), |own| (truth * own.broadcast_like(truth)).sum(Self::C));
        let denominator = counts.select(weight, 0.0).sum_all();
        (self.reduction.combine(each, denominator), denominator)
    }
}

/// `-Σ weight target log_softmax(logits)` for each row, where the target is the smoothed `truth`.
fn entropies<'g, L: Axis, C: Axis>(
    logits: Tensor<'g, (L, C)>,
    truth: Tensor<'g, (L, C)>,
    smoothing: f32,
    weights: Option<Tensor<'g, (C,)>>,
    class: C,
) -> Tensor<'g, (L,)> {
    let target = truth * (1.0 - smoothing) + smoothing / logits.size(class) as f32;
    let mass = weights.map_or(target, |weights| target * weights.broadcast_like(target));
    let formula = |logits: Tensor<'g, (L, C)>, mass: Tensor<'g, (L, C)>| {
        // A class that is ruled out adds nothing, unless the target has it.
        let logs = logits.log_softmax(class);
        -(mass * (mass.equal(0.0) & logs.equal(f32::NEG_INFINITY)).select(0.0, logs)).sum(class)
    };
    let plain = formula(logits.detach(), mass.detach());
    let is_sound = plain.equal(plain);
    let [sound_logits, sound_mass] = [logits, mass].map(|own| is_sound.broadcast_like(own).select(own, 0.0));
    is_sound.select(formula(sound_logits, sound_mass), unsound(plain, (logits + mass).sum(class)))
}

struct CrossEntropyKernel(loss::CrossEntropy);

impl Kernel for CrossEntropyKernel {
    type Op = CrossEntropy;
    type Device = Cpu;

    fn runs_on(cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }

    fn init(op: &CrossEntropy, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        let (rows, classes) = rows_and_width(s.logits.sizes());
        let kernel = loss::CrossEntropy {
            rows,
            classes,
            ignored: op.ignored,
            smoothing: op.smoothing,
            reduction: op.reduction.into(),
        };
        s.log_sums.resize(kernel.stash_len());
        Ok(Self(kernel))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        Domain::ClassWeight.check(cpu, t.class_weights.read().unwrap_or_default())?;
        let inputs = Classification {
            logits: t.logits.read(),
            truth: Truth::Labels(t.labels.read()),
            weights: t.class_weights.read(),
        };
        let denominator = self.0.forward(cpu.engine(), inputs, t.loss.overwrite(), t.log_sums.overwrite());
        t.denominator.overwrite()[0] = denominator.map_err(|error| Index::Label.error(error))?;
        Ok(())
    }
}

impl BackwardKernel for CrossEntropyKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let inputs = Classification {
            logits: t.logits.read(),
            truth: Truth::Labels(t.labels.read()),
            weights: t.class_weights.read(),
        };
        let done =
            self.0.backward(cpu.engine(), inputs, t.log_sums.read(), t.loss.grad(), t.logits.grad_target(), None);
        done.map_err(|error| Index::Label.error(error))
    }
}

/// `-Σ probabilities log softmax(logits)` over the last axis.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SoftCrossEntropy {
    /// The share of the target that is spread evenly over the classes.
    pub smoothing: f32,
    /// How the samples are combined.
    pub reduction: Reduction,
}

#[operator(SoftCrossEntropy, name = "soft_cross_entropy", kernel = SoftKernel, rules, defined)]
pub struct SoftCrossEntropyCall<L: Shape, C: Axis, T: Shape, E: Float> {
    #[input(saved, logits)]
    logits: Tensor<(L, C), E>,
    #[input(saved, target, probabilities)]
    probabilities: Tensor<(L, C), E>,
    #[input(saved, no_grad)]
    class_weights: Option<Tensor<(C,)>>,
    #[output]
    loss: Tensor<T>,
    /// What the mean divides by.
    #[output(no_grad)]
    denominator: Tensor<()>,
    #[stash]
    log_sums: [f32],
}

impl Rules for SoftCrossEntropy {
    fn sizes(&self, s: Sizes<Self>) -> Result<()> {
        check_share("smoothing", self.smoothing)?;
        s.loss.set(&s.logits.axes()[..if self.reduction == Reduction::None { s.logits.rank() - 1 } else { 0 }]);
        Ok(())
    }

    fn reduction(&self) -> Option<Reduced> {
        self.reduction.reduced()
    }

    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        if axis.is_last() { Mixing::Mixed } else { self.reduction.mixing(axis) }
    }
}

impl Define for SoftCrossEntropy {
    fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
        let weights = t.class_weights.map(|own| own.within(Domain::ClassWeight));
        let each = entropies(t.logits, t.probabilities.within(Domain::Target), self.smoothing, weights, Self::C);
        let rows = each.filled(1.0).sum_all();
        (self.reduction.combine(each, rows), rows)
    }
}

struct SoftKernel(loss::CrossEntropy);

impl Kernel for SoftKernel {
    type Op = SoftCrossEntropy;
    type Device = Cpu;

    fn runs_on(cpu: &Cpu) -> bool {
        !cpu.is_interpreter()
    }

    fn init(op: &SoftCrossEntropy, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        let (rows, classes) = rows_and_width(s.logits.sizes());
        let kernel = loss::CrossEntropy {
            rows,
            classes,
            ignored: None,
            smoothing: op.smoothing,
            reduction: op.reduction.into(),
        };
        s.log_sums.resize(kernel.stash_len());
        Ok(Self(kernel))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        Domain::ClassWeight.check(cpu, t.class_weights.read().unwrap_or_default())?;
        Domain::Target.check(cpu, t.probabilities.read())?;
        let truth = Truth::Probabilities(t.probabilities.read());
        let inputs = Classification { logits: t.logits.read(), truth, weights: t.class_weights.read() };
        let denominator = self.0.forward(cpu.engine(), inputs, t.loss.overwrite(), t.log_sums.overwrite());
        t.denominator.overwrite()[0] = denominator.expect("only labels can be out of range");
        Ok(())
    }
}

impl BackwardKernel for SoftKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let truth = Truth::Probabilities(t.probabilities.read());
        let inputs = Classification { logits: t.logits.read(), truth, weights: t.class_weights.read() };
        let (dlogits, dtruth) = (t.logits.grad_target(), t.probabilities.grad_target());
        let done = self.0.backward(cpu.engine(), inputs, t.log_sums.read(), t.loss.grad(), dlogits, dtruth);
        done.expect("only labels can be out of range");
        Ok(())
    }
}
