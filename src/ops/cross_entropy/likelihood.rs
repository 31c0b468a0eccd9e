//! The relatives of the cross-entropy: the negative log-likelihood, and the focal losses.

use super::{Classes, Labels};
use crate::ops::Reduction;
use crate::ops::softmax::LogSoftmax;
use crate::ops::support::*;

/// Each sample's log-probability of its label, and how much it counts. An ignored sample has 0 for both.
pub(crate) struct Likelihood<'g> {
    pub logs: Floats<'g>,
    pub weights: Floats<'g>,
}

impl<'g> Likelihood<'g> {
    /// `logs` has the classes along `axis`. `prepare` makes log-probabilities of it, after ignored samples have become zeros.
    pub fn new(
        (logs, axis): (Floats<'g>, usize),
        labels: Integers<'g>,
        ignored: Option<i64>,
        class_weights: Option<Floats<'g>>,
        prepare: impl FnOnce(Floats<'g>) -> Floats<'g>,
    ) -> Self {
        // This fails unless there is a label for each sample.
        let labels =
            labels + logs.graph().constant((), &[0i64]).spread(Vec::new(), logs.erase().dims_with(axis..axis + 1, []));
        let counts = ignored.map_or(labels.filled(true), |ignored| labels.not_equal(ignored));
        let labels = counts.select(labels, 0i64).below(logs.sizes().get(axis).copied().unwrap_or(0), Index::Label);
        let others = (0..logs.erase().rank()).filter(|&other| other != axis).collect();
        let logs = prepare(counts.spread(others, logs.dims()).select(logs, 0.0));
        let picked = logs.erase().gathered(axis, labels.erase().merged(axis..axis).integers()).at(axis, 0).floats();
        let weights = class_weights.map_or(picked.filled(1.0), |all| {
            let of_each_class =
                all + all.graph().constant((), &[0.0]).spread(Vec::new(), AnyDims(vec![logs.erase().dim_at(axis)]));
            of_each_class.within(Domain::ClassWeight).erase().selected(0, labels).floats()
        });
        Self { logs: counts.select(picked, 0.0), weights: counts.select(weights, 0.0) }
    }

    pub fn loss(self, reduction: Reduction) -> Floats<'g> {
        reduction.combine(-self.logs * self.weights, self.weights.sum_all())
    }

    fn focused(self, gamma: f32) -> Self {
        Self { logs: self.logs * focus(-self.logs.expm1(), gamma), ..self }
    }
}

/// `miss` to the power `gamma`. Where nothing is missed, the slope of the power could be infinite, but that of the loss is 0.
fn focus(miss: Floats<'_>, gamma: f32) -> Floats<'_> {
    if !(0.0..f32::INFINITY).contains(&gamma) {
        return miss.fail(ErrorKind::Setting, format!("a focal loss's gamma is {gamma}, but must be 0 or more"));
    }
    miss.clamp(1e-12, 1.0).pow(gamma)
}

impl<'g, A: Axis> Classes<'g, A> {
    /// `gamma` is that of a focal loss, which takes logits.
    fn likelihood(self, mut x: (Floats<'g>, usize), labels: AnyTensor<'g>, gamma: Option<f32>) -> Likelihood<'g> {
        if self.smoothing != 0.0 {
            x.0 =
                x.0.fail(ErrorKind::Setting, "only a cross-entropy smooths its targets: leave `smoothing` out".into());
        }
        let (labels, weights) = (labels.unnamed().integers(), self.weights.map(|own| own.erase().unnamed().floats()));
        match gamma {
            Some(gamma) => Likelihood::new((x.0.as_logits("focal_loss"), x.1), labels, self.ignored, weights, |own| {
                own.apply(LogSoftmax::new(x.1)).first().floats()
            })
            .focused(gamma),
            None => Likelihood::new(x, labels, self.ignored, weights, |own| own.within(Domain::LogProbability)),
        }
    }
}

macro_rules! losses {
    ($($(#[$documentation:meta])* $method:ident($($gamma:ident)?) -> $axes:ty = $reduction:ident;)*) => {$(
        $(#[$documentation])*
        #[track_caller]
        pub fn $method<A: Axis, T, I: Element, Place>(
            self,
            classes: impl Into<Classes<'g, A>>,
            labels: Tensor<'g, T, I>,
            $($gamma: f32,)?
        ) -> Tensor<'g, $axes>
        where
            S: Has<A, Place> + Unambiguous<A>,
            T: Labels<S::Without, I>,
            E: Float,
        {
            let (axis, gamma) = (position::<S, A, Place>(), None$(.or(Some($gamma)))?);
            self.composed(|x| classes.into().likelihood((x.floats(), axis), labels.erase(), gamma).loss(Reduction::$reduction).erase())
        }
    )*};
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    losses! {
        /// The mean negative log-likelihood of these log-probabilities for a label for each sample. `classes` is their axis, or
        /// [`Classes`]. After `log_softmax`, it is the [`cross_entropy`](Self::cross_entropy), which is faster.
        #[doc = listing!(Class; "let y = g.constant((Class.of(2),), &[-0.4f32, -1.1]).nll_loss(Class, g.constant((), &[1]));" => "[1.1]")]
        nll_loss() -> () = Mean;
        /// The [`nll_loss`](Self::nll_loss) of each sample, to be weighted or summed.
        nll_loss_each() -> S::Without = None;
        /// The mean cross-entropy of these logits, where a sample counts `(1 - p)^gamma` times if its label has the probability
        /// `p`. Samples that are already right then count little. `gamma` is often 2.
        #[doc = listing!(Class; "let y = g.constant((Class.of(2),), &[0f32, 0.]).focal_loss(Class, g.constant((), &[1]), 2.0);" => "[0.1733]")]
        focal_loss(gamma) -> () = Mean;
        /// The [`focal_loss`](Self::focal_loss) of each sample, to be weighted or summed.
        focal_loss_each(gamma) -> S::Without = None;
    }

    /// The mean of [`binary_focal_loss_each`](Self::binary_focal_loss_each).
    #[track_caller]
    pub fn binary_focal_loss<T: SameAxes<S>, F: SameElement<E>>(
        self,
        target: Tensor<'g, T, F>,
        alpha: f32,
        gamma: f32,
    ) -> Tensor<'g, ()>
    where
        E: Float,
    {
        self.binary_focal_loss_each(target, alpha, gamma).mean_all()
    }

    /// The focal loss of each of these logits for a `target` from 0 to 1: torchvision's `sigmoid_focal_loss`. A positive target
    /// has the weight `alpha`, often 0.25, and a negative one `1 - alpha`.
    #[doc = listing!(; "let y = g.constant((), &[0f32]).binary_focal_loss_each(g.constant((), &[1f32]), 0.25, 2.0);" => "[0.0433]")]
    #[track_caller]
    pub fn binary_focal_loss_each<T: SameAxes<S>, F: SameElement<E>>(
        self,
        target: Tensor<'g, T, F>,
        alpha: f32,
        gamma: f32,
    ) -> Tensor<'g, S>
    where
        E: Float,
    {
        self.to_f32().mapped(|x| {
            if let Err(error) = check_share("focal loss's alpha", alpha) {
                return x.fail(error.kind(), error.to_string());
            }
            let target = target.erase().floats();
            let miss = target * (-x).sigmoid() + (1.0 - target) * x.sigmoid();
            x.binary_cross_entropy_with_logits_each(target)
                * focus(miss, gamma)
                * (target * (2.0 * alpha - 1.0) + (1.0 - alpha))
        })
    }
}
