//! The linear layer, as three matrix products.

mod few;
mod general;

pub use general::{Rows, Weight};

use crate::extent::assert_dense;
use crate::matmul::{Epilogue, Matmul, Strides};
use crate::reduce::sum_rows;
use crate::{Engine, Floats, Target};

/// `y = x · weightᵀ`, where `x` is `[rows, inputs]` and `weight` is `[outputs, inputs]`. Needs no scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Linear {
    /// The product of all axes but the last.
    pub rows: usize,
    /// The width of `x`.
    pub inputs: usize,
    /// The width of `y`.
    pub outputs: usize,
}

impl Linear {
    /// Fills `y`.
    pub fn forward(&self, engine: &Engine, x: &[f32], weight: &[f32], epilogue: Epilogue, y: &mut [f32]) {
        let Self { rows, inputs, outputs } = *self;
        assert_dense("x", x, &[rows, inputs]);
        assert_dense("weight", weight, &[outputs, inputs]);
        assert_dense("y", y, &[rows, outputs]);
        let (x, weight) = (Floats::F32(x), Weight::Stored(Floats::F32(weight)));
        self.rows(None).forward(engine, x, weight, epilogue.into(), Target::overwrite(y).into());
    }

    fn product(&self) -> Matmul {
        let Self { rows, inputs, outputs } = *self;
        Matmul { b: Strides::row_major(inputs).transposed(), ..Matmul::new(rows, inputs, outputs) }
    }

    /// `dx = dy · weight`. Here and below, `dy` is the gradient from before any ReLU.
    pub fn input_gradient(&self, engine: &Engine, dy: &[f32], weight: &[f32], dx: Target) {
        let Self { rows, inputs, outputs } = *self;
        assert_dense("dy", dy, &[rows, outputs]);
        assert_dense("weight", weight, &[outputs, inputs]);
        assert_dense("dx", dx.values, &[rows, inputs]);
        Matmul::new(rows, outputs, inputs).run(engine, dy, weight, Epilogue::default(), dx);
    }

    /// `dweight = dyᵀ · x`, and `dbias` is the sum of the rows of `dy`. Only `dweight` reads `x`.
    pub fn weight_gradient(
        &self,
        engine: &Engine,
        x: &[f32],
        dy: &[f32],
        dweight: Option<Target>,
        dbias: Option<Target>,
    ) {
        let Self { rows, inputs, outputs } = *self;
        assert_dense("dy", dy, &[rows, outputs]);
        if let Some(dweight) = dweight {
            assert_dense("x", x, &[rows, inputs]);
            assert_dense("dweight", dweight.values, &[outputs, inputs]);
            let product = Matmul { a: Strides::row_major(outputs).transposed(), ..Matmul::new(outputs, rows, inputs) };
            product.run(engine, dy, x, Epilogue::default(), dweight);
        }
        if let Some(dbias) = dbias {
            assert_dense("dbias", dbias.values, &[outputs]);
            sum_rows(engine, dy, dbias);
        }
    }
}
