//! Cross-entropy on a GPU.

use super::*;
use crate::ops::gpu::cuda::*;

#[derive(Clone, Copy)]
pub(in crate::ops) struct Classification {
    pub rows: usize,
    pub classes: usize,
    /// The distance between the rows of the logits.
    pub stride: usize,
    pub loss: CrossEntropy,
}

/// The logits, and the addresses of the probabilities, the classes' weights and the labels.
pub(in crate::ops) type Tensors = (Elements, [u64; 3]);

impl Classification {
    fn new(logits: &SlotSetup, loss: CrossEntropy, stash: &mut HiddenSetup) -> Self {
        let (rows, classes) = rows_and_width(logits.sizes());
        let own = Self { rows, classes, stride: classes, loss };
        stash.resize(own.stash_len());
        own
    }

    /// A kernels' `Row` for each, and one for the denominator.
    pub fn stash_len(&self) -> usize {
        4 * (self.rows + 1)
    }

    /// The kernels' `Classification`.
    fn packed(&self, (logits, others): Tensors) -> [u64; 12] {
        let CrossEntropy { ignored, smoothing, reduction } = self.loss;
        let settings =
            [ignored.is_some().into(), ignored.unwrap_or(0) as u64, reduction.code().into(), floats(smoothing, 0.0)];
        joined(
            logits
                .words()
                .into_iter()
                .chain(others)
                .chain(words([self.rows, self.classes, self.stride]))
                .chain(settings),
        )
    }

    /// Raises a fault at a label or a class's weight that is not allowed.
    pub fn watch(&self, cuda: &Raw, labels: Slice<'_, i64>, weights: Option<Slice<'_, f32>>) -> Result<()> {
        weights.into_iter().try_for_each(|weights| Domain::ClassWeight.watch(cuda, weights))?;
        Index::Label.watch(cuda, labels, self.classes, self.loss.ignored)
    }

    /// If it `replaces` them, the logits become the gradient of each row's loss.
    pub fn forward(
        &self,
        cuda: &Raw,
        tensors: Tensors,
        [stash, loss, denominator]: [u64; 3],
        replaces: bool,
    ) -> Result<()> {
        let (all, grid) = (self.packed(tensors), Grid::lines(self.rows, self.classes));
        launch!(cuda, LOSS.cross_entropy, grid, packed [tensors.0] [self.stride]; all, stash, loss, replaces)?;
        launch!(cuda, LOSS.cross_entropy_total, Grid::blocks(1); self.of_labels(tensors.1), stash, loss, denominator)
    }

    /// The kernels' `Classification`, for one that reads no logits.
    pub fn of_labels(&self, others: [u64; 3]) -> [u64; 12] {
        self.packed((Elements::default(), others))
    }

    fn backward(
        &self,
        cuda: &Raw,
        tensors: Tensors,
        [stash, dloss]: [u64; 2],
        [dlogits, dtruth]: [Out; 2],
    ) -> Result<()> {
        let grid = Grid::lines(self.rows, self.classes);
        launch!(cuda, LOSS.cross_entropy_backward, grid; self.packed(tensors), stash, dloss, dlogits, dtruth)
    }
}

cuda_kernel!([CrossEntropy] {
    init(op, s, _) -> Classification { Classification::new(s.logits, *op, s.log_sums) }
    forward(this, t, cuda) {
        this.watch(cuda, t.labels.read(), t.class_weights.read())?;
        let tensors = (t.logits.floats(), [0, t.class_weights.read().at(), t.labels.read().at()]);
        this.forward(cuda, tensors, [t.log_sums.overwrite().at(), t.loss.overwrite().at(), t.denominator.overwrite().at()], false)
    }
    backward(this, t, cuda) {
        let tensors = (t.logits.floats(), [0, t.class_weights.read().at(), t.labels.read().at()]);
        this.backward(cuda, tensors, [t.log_sums.read().at(), t.loss.grad().at()], [t.logits.grad_target().into(), Out::default()])
    }
});

cuda_kernel!([SoftCrossEntropy] {
    init(op, s, _) -> Classification {
        Classification::new(s.logits, CrossEntropy { ignored: None, smoothing: op.smoothing, reduction: op.reduction }, s.log_sums)
    }
    forward(this, t, cuda) {
        t.class_weights.read().into_iter().try_for_each(|weights| Domain::ClassWeight.watch(cuda, weights))?;
        Domain::Target.watch(cuda, t.probabilities.read())?;
        let tensors = (t.logits.floats(), [t.probabilities.read().at(), t.class_weights.read().at(), 0]);
        this.forward(cuda, tensors, [t.log_sums.overwrite().at(), t.loss.overwrite().at(), t.denominator.overwrite().at()], false)
    }
    backward(this, t, cuda) {
        let tensors = (t.logits.floats(), [t.probabilities.read().at(), t.class_weights.read().at(), 0]);
        let targets = [t.logits.grad_target().into(), t.probabilities.grad_target().into()];
        this.backward(cuda, tensors, [t.log_sums.read().at(), t.loss.grad().at()], targets)
    }
});
