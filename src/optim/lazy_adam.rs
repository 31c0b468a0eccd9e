//! Adam for embedding tables.

use super::rows::RowUpdate;
use super::{Optimizer, Update, check_settings, count_update, doubt_rate, safe_rate};
use crate::axis::AnyShape;
use crate::{Init, Result, State, Tensor};

/// Adam that leaves a row alone, with its running means, in a step in which its gradient is all zeros. It is PyTorch's
/// `SparseAdam`.
///
/// A step then costs as much as the rows that it looks up, however large the table is. Give it to the tables, with
/// [`group_of`](crate::session::SessionBuilder::group_of): on other weights it is slower than [`Adam`](super::Adam).
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct LazyAdam {
    rate: f32,
    beta1: f32,
    beta2: f32,
    eps: f32,
}

impl LazyAdam {
    /// With betas of 0.9 and 0.999, and an `eps` of 1e-8.
    pub fn new(rate: f32) -> Self {
        Self { rate, beta1: 0.9, beta2: 0.999, eps: 1e-8 }
    }

    /// The shares that each update of a row keeps of the running means of its gradient and of that one's square.
    pub fn betas(self, beta1: f32, beta2: f32) -> Self {
        Self { beta1, beta2, ..self }
    }

    /// What is added to the denominator.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    fn check(&self) -> Result<()> {
        check_settings(&[("eps", self.eps)], &[("beta1", self.beta1), ("beta2", self.beta2)])
    }

    /// The update from a gradient that has all rows.
    fn update_whole<'g>(&self, update: &Update<'g>) {
        let (Self { beta1, beta2, eps, .. }, gradient) = (*self, update.gradient());
        let number = count_update(update.graph().typed_state("count", (), Init::zeros()));
        let in_a_row = Vec::from_iter(1..update.sizes().len());
        let is_used =
            update.gradient.not_equal(0.0).to_f32().sum_over(&in_a_row).along(&in_a_row, gradient).greater(0.0);
        let blend = |state: State<'g, AnyShape>, beta: f32, addend: Tensor<'g, AnyShape>| {
            let before = state.read();
            let after = is_used.select(before * beta + addend * (1.0 - beta), before);
            state.assign(after);
            after
        };
        let (mean, square) =
            (blend(update.state("mean"), beta1, gradient), blend(update.state("square"), beta2, gradient.square()));
        // A running mean starts at zero, so it is too small by this factor.
        let shortfall = |beta| 1.0 - number.filled(beta).pow(number);
        let correction = (shortfall(beta2).sqrt() / shortfall(beta1)).broadcast_like(mean);
        update.descend(is_used.select(mean / (square.sqrt() + eps) * correction, 0.0), 0.0);
    }
}

impl Optimizer for LazyAdam {
    fn rate(&self) -> f32 {
        self.rate
    }

    fn doubt(&self, rate: f32) -> Option<String> {
        doubt_rate(rate, 2e-7..=0.5, 1e-3)
    }

    fn updates_rows(&self) -> bool {
        self.check().is_ok()
    }

    fn update(&self, update: &Update<'_>) {
        let Self { beta1, beta2, eps, .. } = *self;
        let safe_rate = safe_rate(((1.0 - beta1) * eps).recip(), 1.0, 0.0);
        if update.rows.is_none() {
            return update.bounded(safe_rate, || self.check().map(|()| self.update_whole(update)));
        }
        let count = update.count(safe_rate);
        RowUpdate::Adam { beta1, beta2, eps }.add(
            update,
            count,
            ["mean", "square"].map(|name| Some(update.state(name))),
        );
    }
}
