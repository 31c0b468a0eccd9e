//! The cross-entropy of logits against class labels.

use slotgrad_kernels::loss::{self, Classification, Truth};

use super::support::*;
use crate::Integer;
use crate::task::Reduced;

/// How a loss combines its samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean. That of no samples is 0.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Each is kept.
    None,
}

impl From<Reduction> for loss::Reduction {
    fn from(reduction: Reduction) -> Self {
        match reduction {
            Reduction::Mean => Self::Mean,
            Reduction::Sum => Self::Sum,
            Reduction::None => Self::None,
        }
    }
}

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

#[operator(CrossEntropy, name = "cross_entropy", kernel = CrossEntropyKernel, rules)]
pub struct CrossEntropyCall<L: Shape, C: Axis, T: Shape, E: Float, I: Integer> {
    #[input(saved, logits)]
    logits: Tensor<(L, C), E>,
    #[input(saved)]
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
        ensure!((0.0..=1.0).contains(&self.smoothing), Setting, "the smoothing is {}, but must lie between 0 and 1", self.smoothing);
        s.loss.set(if self.reduction == Reduction::None { s.labels.axes() } else { &[] });
        Ok(())
    }

    fn reduction(&self) -> Option<Reduced> {
        match self.reduction {
            Reduction::Mean => Some(Reduced::MeanBy("denominator")),
            Reduction::Sum => Some(Reduced::Sum),
            Reduction::None => None,
        }
    }
}

struct CrossEntropyKernel(loss::CrossEntropy);

impl Kernel for CrossEntropyKernel {
    type Op = CrossEntropy;
    type Device = Cpu;

    fn init(op: &CrossEntropy, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        let (rows, classes) = rows_and_width(s.logits.sizes());
        let kernel = loss::CrossEntropy { rows, classes, ignored: op.ignored, smoothing: op.smoothing, reduction: op.reduction.into() };
        s.log_sums.resize(kernel.stash_len());
        Ok(Self(kernel))
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let inputs = Classification { logits: t.logits.read(), truth: Truth::Labels(t.labels.read()), weights: t.class_weights.read() };
        let denominator = self.0.forward(&cpu.engine, inputs, t.loss.overwrite(), t.log_sums.overwrite());
        t.denominator.overwrite()[0] = denominator.map_err(|error| bad_index("label", "classes", error))?;
        Ok(())
    }
}

impl BackwardKernel for CrossEntropyKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let inputs = Classification { logits: t.logits.read(), truth: Truth::Labels(t.labels.read()), weights: t.class_weights.read() };
        let done = self.0.backward(&cpu.engine, inputs, t.log_sums.read(), t.loss.grad(), t.logits.grad_target(), None);
        done.map_err(|error| bad_index("label", "classes", error))
    }
}

impl<'g, S: Shape, E: Element> Tensor<'g, S, E> {
    /// The mean cross-entropy of these logits, whose classes lie along `axis`, against a label for each sample.
    ///
    /// ```
    /// # use slotgrad::prelude::*;
    /// axes!(Batch, Class);
    /// # let g = GraphBuilder::new();
    /// let logits = g.constant((Batch.of(1), Class.of(2)), &[3.0, 3.0]);
    /// let loss = logits.cross_entropy(Class, g.constant((Batch.of(1),), &[1])).output();
    /// # let mut session = Session::inference(g.build()?).build()?;
    /// assert!((session.predict(&Feed::new(), loss)?[0] - 2f32.ln()).abs() < 1e-6);
    /// # Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn cross_entropy<A: Axis, T, I: Integer, Place>(self, _axis: A, labels: Tensor<'g, T, I>) -> Tensor<'g, ()>
    where
        S: Has<A, Place>,
        T: SameAxes<S::Without>,
        E: Float,
    {
        let logits = self.erase().moved_last(position::<S, A, Place>(), crate::axis::rank::<S>());
        logits.apply(CrossEntropy::default()).bind("labels", labels).typed()
    }
}
