//! Losses that compare two tensors with the same axes, element by element.

use paste::paste;
use slotgrad_kernels::loss::{LEAST_LOG, LEAST_VARIANCE, Pointwise, PointwiseLoss};

use super::loss::{Reduction, unsound};
use super::support::*;
use crate::task::Reduced;

builtin!(MseLoss, L1Loss, HuberLoss, BinaryCrossEntropy, BinaryCrossEntropyWithLogits, KlDivergence);

/// What the predictions of a loss must be, unless any number will do.
fn prediction_domain(function: Pointwise) -> Option<Domain> {
    match function {
        Pointwise::BinaryCrossEntropy => Some(Domain::Probability),
        Pointwise::KlDivergence => Some(Domain::LogProbability),
        _ => None,
    }
}

/// What its targets must be.
fn target_domain(function: Pointwise) -> Option<Domain> {
    let is_distance = matches!(function, Pointwise::Squared | Pointwise::Absolute | Pointwise::Huber { .. });
    (!is_distance).then_some(Domain::Target)
}

type Values<'g> = Tensor<'g, AnyShape>;

/// The loss of each element.
fn formula<'g>(function: Pointwise, x: Values<'g>, target: Values<'g>) -> Values<'g> {
    match function {
        Pointwise::Squared => (x - target).square(),
        Pointwise::Absolute => (x - target).abs(),
        Pointwise::Huber { delta } => {
            let error = x - target;
            error.abs().less(delta).select(error.square() * 0.5, (error.abs() - 0.5 * delta) * delta)
        }
        Pointwise::BinaryCrossEntropyWithLogits => target * (-x).softplus(1.0) + (1.0 - target) * x.softplus(1.0),
        Pointwise::BinaryCrossEntropy => {
            let log = |p: Values<'g>| p.equal(0.0).select(LEAST_LOG, p.equal(0.0).select(1.0, p).log());
            let p = x.clamp(0.0, 1.0);
            let (yes, no) = (log(p), log(1.0 - p));
            // As in PyTorch, a prediction of exactly 0 or 1 still has a gradient, and a finite one.
            let slope = (p - target) / (p * (1.0 - p)).clamp(LEAST_VARIANCE, 1.0);
            (-target * yes - (1.0 - target) * no).with_gradient((x, target), |dy| (dy * slope, dy * (no - yes)))
        }
        Pointwise::KlDivergence => {
            // A target of 0 has no loss, even where `x` is minus infinity. Only a NaN still shows.
            let is_empty = target.less_or_equal(0.0) & x.equal(x);
            let (x, target) = (is_empty.select(0.0, x), is_empty.select(1.0, target));
            target * (target.log() - x)
        }
    }
}

/// The [`formula`] of checked operands, such that an element whose loss is NaN or infinite can be masked out.
fn maskable<'g>(function: Pointwise, x: Values<'g>, target: Values<'g>) -> Values<'g> {
    let target = target_domain(function).map_or(target, |domain| target.within(domain));
    let x = prediction_domain(function).map_or(x, |domain| x.within(domain));
    let plain = formula(function, x.detach(), target.detach());
    let is_sound = plain.is_finite();
    let sound = formula(function, is_sound.select(x, 0.5), is_sound.select(target, 0.5));
    is_sound.select(sound, unsound(plain, x + target))
}

/// Declares each loss's attributes, signature, kernel and methods. The example compares `x` with `target`.
macro_rules! losses {
    ($(
        $(#[$documentation:meta])*
        $operator:ident $name:literal ($($(#[$about:meta])* $attribute:ident = $default:literal)?) = $function:expr,
        $(takes $flag:ident,)? $x:literal, $target:literal => $loss:literal;
    )*) => { paste! { $(
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $operator {
            $($(#[$about])* pub $attribute: f32,)?
            /// How the elements' losses are combined.
            pub reduction: Reduction,
        }

        impl Default for $operator {
            fn default() -> Self {
                Self { $($attribute: $default,)? reduction: Reduction::Mean }
            }
        }

        #[operator($operator, name = $name, kernel = [<$operator Kernel>], rules, defined)]
        pub struct [<$operator Call>]<S: Shape, T: Shape, E: Float> {
            #[input(saved $(, $flag)?)]
            x: Tensor<S, E>,
            #[input(saved, target)]
            target: Tensor<S, E>,
            #[output]
            loss: Tensor<T>,
        }

        impl Rules for $operator {
            fn sizes(&self, s: Sizes<Self>) -> Result<()> {
                $(ensure!(self.$attribute > 0.0, Setting, "{} is {}, but must be positive", stringify!($attribute), self.$attribute);)?
                s.loss.set(if self.reduction == Reduction::None { s.x.axes() } else { &[] });
                Ok(())
            }

            fn reduction(&self) -> Option<Reduced> {
                self.reduction.reduced()
            }

            fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
                self.reduction.mixing(axis)
            }
        }

        impl $operator {
            fn function(&self) -> Pointwise {
                $(let $attribute = self.$attribute;)?
                $function
            }
        }

        impl Define for $operator {
            fn define<'g>(&self, t: Slots<'g, Self>) -> Results<'g, Self> {
                let each = maskable(self.function(), t.x, t.target);
                self.reduction.combine(each, each.erase().count_over(&Vec::from_iter(0..each.erase().rank())).to_f32())
            }
        }

        struct [<$operator Kernel>](PointwiseLoss);

        impl Kernel for [<$operator Kernel>] {
            type Op = $operator;
            type Device = Cpu;

            fn runs_on(cpu: &Cpu) -> bool {
                !cpu.is_interpreter()
            }

            fn init(op: &$operator, _: Setup<Self>, _: &Cpu) -> Result<Self> {
                Ok(Self(PointwiseLoss { function: op.function(), reduction: op.reduction.into() }))
            }

            fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
                if let Some(domain) = target_domain(self.0.function) {
                    domain.check(cpu, t.target.read())?;
                }
                if let Some(domain) = prediction_domain(self.0.function) {
                    domain.check(cpu, t.x.read())?;
                }
                self.0.forward(cpu.engine(), t.x.read(), t.target.read(), t.loss.overwrite());
                Ok(())
            }
        }

        impl BackwardKernel for [<$operator Kernel>] {
            fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
                let (x, target) = (t.x.read(), t.target.read());
                self.0.backward(cpu.engine(), x, target, t.loss.grad(), t.x.grad_target(), t.target.grad_target());
                Ok(())
            }
        }

        impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
            $(#[$documentation])*
            /// This is its mean over all elements.
            ///
            /// ```
            /// # use slotgrad::prelude::*;
            /// # let g = GraphBuilder::new();
            #[doc = concat!("let (x, target) = (g.constant((), &[", stringify!($x), "f32]), g.constant((), &[", stringify!($target), "f32]));")]
            #[doc = concat!("let loss = x.", $name, "(target", $(", ", stringify!($default),)? ").output();")]
            /// # let mut session = Session::inference(g.build()?).build()?;
            #[doc = concat!("assert!((session.predict(&Feed::new(), loss)?[0] - ", stringify!($loss), ").abs() < 1e-4);")]
            /// # Result::<()>::Ok(())
            /// ```
            #[track_caller]
            pub fn [<$operator:snake>]<T: SameAxes<S>, F: SameElement<E>>(self, target: Tensor<'g, T, F> $(, $attribute: f32)?) -> Tensor<'g, ()>
            where
                E: Float,
            {
                $operator { $($attribute,)? reduction: Reduction::Mean }.call(self.graph()).x(self).target(target.same::<S, E>()).finish()
            }

            #[doc = concat!("The [`", $name, "`](Self::", $name, ") of each element, to be weighted or summed.")]
            #[track_caller]
            pub fn [<$operator:snake _each>]<T: SameAxes<S>, F: SameElement<E>>(self, target: Tensor<'g, T, F> $(, $attribute: f32)?) -> Tensor<'g, S>
            where
                E: Float,
            {
                $operator { $($attribute,)? reduction: Reduction::None }.call(self.graph()).x(self).target(target.same::<S, E>()).finish()
            }
        }
    )* }};
}

losses! {
    /// The squared error, `(x - target)²`.
    MseLoss "mse_loss" () = Pointwise::Squared, 4.0, 1.0 => 9.0;
    /// The absolute error, `|x - target|`.
    L1Loss "l1_loss" () = Pointwise::Absolute, 4.0, 1.0 => 3.0;
    /// `(x - target)² / 2` within `delta` of the target, continued by straight lines.
    HuberLoss "huber_loss" (/** The distance at which the parabola ends. */ delta = 1.0) = Pointwise::Huber { delta }, 4.0, 1.0 => 2.5;
    /// `-target log(x) - (1 - target) log(1 - x)` for a probability `x`. Each logarithm is at least -100.
    BinaryCrossEntropy "binary_cross_entropy" () = Pointwise::BinaryCrossEntropy,
    takes probabilities, 0.5, 1.0 => 0.69315;
    /// The binary cross-entropy of `sigmoid(x)`, which is exact for logits of any size.
    BinaryCrossEntropyWithLogits "binary_cross_entropy_with_logits" () = Pointwise::BinaryCrossEntropyWithLogits,
    takes logits, 0.0, 1.0 => 0.69315;
    /// `target (log(target) - x)` for a log-probability `x`, whose sum over the classes is the divergence.
    KlDivergence "kl_divergence" () = Pointwise::KlDivergence, takes log_probabilities, -2.0, 1.0 => 2.0;
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::ops::gpu::cuda::*;

    #[derive(Clone, Copy)]
    struct Comparison {
        /// The kernels' `Pointwise`.
        function: u32,
        delta: f32,
        reduction: Reduction,
        count: usize,
        /// Those of the targets and of the predictions.
        domains: [Option<Domain>; 2],
    }

    impl Comparison {
        fn new(function: Pointwise, reduction: Reduction, count: usize) -> Self {
            let domains = [target_domain(function), prediction_domain(function)];
            let (function, delta) = match function {
                Pointwise::Squared => (0, 0.0),
                Pointwise::Absolute => (1, 0.0),
                Pointwise::Huber { delta } => (2, delta),
                Pointwise::BinaryCrossEntropyWithLogits => (3, 0.0),
                Pointwise::BinaryCrossEntropy => (4, 0.0),
                Pointwise::KlDivergence => (5, 0.0),
            };
            Self { function, delta, reduction, count, domains }
        }
    }

    cuda_kernel!([MseLoss, L1Loss, HuberLoss, BinaryCrossEntropy, BinaryCrossEntropyWithLogits, KlDivergence] {
        init(op, s, _) -> Comparison { Comparison::new(op.function(), op.reduction, s.x.count()) }
        forward(&Comparison { function, delta, reduction, count, domains }, t, cuda) {
            for (domain, values) in domains.into_iter().zip([t.target.read(), t.x.read()]) {
                domain.into_iter().try_for_each(|domain| domain.watch(cuda, values))?;
            }
            let (grid, loss) = (cuda.quads(count), t.loss.overwrite().at());
            let sums = cuda.temporary(Temporary::Kernel, grid.count(0) * size_of::<f32>())?;
            let each = if reduction == Reduction::None { loss } else { 0 };
            launch!(cuda, LOSS.pointwise_loss, grid; function, delta, t.x.read(), t.target.read(), each, sums, count)?;
            if reduction == Reduction::None {
                return Ok(());
            }
            let divisor = if reduction == Reduction::Mean { count.max(1) as f32 } else { 1.0 };
            cuda.sum(&Transfer::new(&[grid.count(0)], (F32, &[1]), (F32, &[0])), sums, Out::overwrite(loss), divisor)
        }
        backward(&Comparison { function, delta, reduction, count, .. }, t, cuda) {
            let (x, target) = (t.x.read(), t.target.read());
            let (dx, dtarget) = (t.x.grad_target(), t.target.grad_target());
            launch!(
                cuda, LOSS.pointwise_loss_backward, cuda.quads(count);
                function, delta, x, target, t.loss.grad(), reduction.code(), dx, dtarget, count
            )
        }
    });
}
