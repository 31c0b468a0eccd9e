//! Muon (Jordan et al., 2024).

use super::{Optimizer, Update, blend, check_settings, doubt_rate, safe_rate};
use crate::Tensor;
use crate::error::ensure;

crate::axes!(Row, Column, Other);

/// The odd polynomial that drives each singular value towards 1, and how often it is applied.
const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
const ROUNDS: usize = 5;

/// Moves a matrix along its momentum, which is first orthogonalized so that all its singular values are about 1.
///
/// It is for the matrices of hidden layers, and takes a convolution's filters as the rows of one. Give the embeddings, the
/// last layer and all vectors to another optimizer, with [`group`](crate::session::SessionBuilder::group).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Muon {
    rate: f32,
    momentum: f32,
    nesterov: bool,
    weight_decay: f32,
}

impl Muon {
    /// With a Nesterov momentum of 0.95, and a weight decay of 0.1.
    pub fn new(rate: f32) -> Self {
        Self { rate, momentum: 0.95, nesterov: true, weight_decay: 0.1 }
    }

    /// The share of the momentum that each step keeps.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }

    /// Whether the direction looks one step ahead.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Each update multiplies the weight by `1 - rate × weight_decay`, as AdamW does.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Optimizer for Muon {
    fn rate(&self) -> f32 {
        self.rate
    }

    fn doubt(&self, rate: f32) -> Option<String> {
        doubt_rate(rate, 1e-8..=1.0, 2e-2)
    }

    fn update(&self, update: &Update<'_>) {
        let (Self { momentum, weight_decay, .. }, sizes) = (*self, update.sizes());
        update.bounded(safe_rate(1.0, 1.0, weight_decay), || {
            check_settings(&[("weight_decay", weight_decay)], &[("momentum", momentum)])?;
            let fix =
                "give the others to another optimizer, as with `group(|_, sizes| sizes.len() < 2, AdamW::new(1e-3))`";
            ensure!(
                sizes.len() >= 2,
                Setting,
                "Muon updates only matrices, and this weight has the sizes {sizes:?}: {fix}"
            );
            let (rows, columns) = (sizes[0], sizes[1..].iter().product::<usize>());

            let fresh = update.gradient() * (1.0 - momentum);
            let mean = blend(update.state("momentum"), momentum, fresh);
            let matrix =
                if self.nesterov { mean * momentum + fresh } else { mean }.reshape((Row.of(rows), Column.of(columns)));
            // The iteration multiplies a matrix by its transpose, which costs least if it is wide.
            let direction =
                if rows > columns { transposed(orthogonalized(transposed(matrix))) } else { orthogonalized(matrix) };
            let scale = (rows as f32 / columns.max(1) as f32).max(1.0).sqrt();
            update.descend((direction * scale).reshape(sizes), weight_decay);
            Ok(())
        });
    }
}

type Matrix<'g> = Tensor<'g, (Row, Column)>;

fn transposed(x: Matrix<'_>) -> Matrix<'_> {
    x.permute((Column, Row)).with_axes((Row, Column))
}

/// The iteration of Newton and Schulz: `x = a x + (b G + c G²) x`, where `G = x xᵀ`.
fn orthogonalized(x: Matrix<'_>) -> Matrix<'_> {
    let [a, b, c] = COEFFICIENTS;
    let scaled = x / x.square().sum_all().sqrt().maximum(1e-7).broadcast_like(x);
    (0..ROUNDS).fold(scaled, |x, _| {
        let other = x.rename(Row, Other);
        let gram = x.linear_with(other);
        // It is symmetric, so its transpose serves as well.
        let square = gram.linear_with(gram.with_axes((Column, Other))).rename(Column, Other);
        x * a + (gram * b + square * c).matmul(other)
    })
}
