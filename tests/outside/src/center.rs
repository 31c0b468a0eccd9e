//! An operator with a state, which behaves differently in training.

use engine::task::{Backward, BackwardKernel, Cpu, Forward, Kernel, Mode, Setup};
use engine::{Result, operator};

/// Subtracts each column's mean: that of the batch in training, and a running one in evaluation.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Center {
    /// The share of the running mean that each batch replaces.
    pub momentum: f32,
}

#[operator(Center, name = "outside.center")]
pub struct CenterCall<Row: Axis, Column: Axis> {
    #[input]
    x: Tensor<(Row, Column)>,
    #[state]
    running: Tensor<(Column,)>,
    #[output]
    y: Tensor<(Row, Column)>,
    #[scratch]
    means: [f32],
    #[argument]
    mode: Mode,
}

impl Kernel for Center {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        s.means.resize(s.running.count());
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, _: &Cpu) -> Result<()> {
        let (x, running, means) = (t.x.read(), t.running.write(), t.means.write());
        if t.mode == Mode::Training {
            add_column_means(x, means);
            running.iter_mut().zip(&*means).for_each(|(running, mean)| *running += self.momentum * (mean - *running));
        } else {
            means.copy_from_slice(running);
        }
        t.y.overwrite().iter_mut().zip(x).zip(means.iter().cycle()).for_each(|((y, x), mean)| *y = x - mean);
        Ok(())
    }
}

impl BackwardKernel for Center {
    fn backward(&mut self, mut t: Backward<Self>, _: &Cpu) -> Result<()> {
        let (dy, means) = (t.y.grad(), t.means.write());
        if t.mode == Mode::Training {
            add_column_means(dy, means);
        }
        let terms = dy.iter().zip(means.iter().cycle());
        t.x.grad_mut().into_iter().flatten().zip(terms).for_each(|(dx, (dy, mean))| *dx += dy - mean);
        Ok(())
    }
}

fn add_column_means(matrix: &[f32], means: &mut [f32]) {
    let share = means.len() as f32 / matrix.len() as f32;
    matrix.iter().zip((0..means.len()).cycle()).for_each(|(value, column)| means[column] += share * value);
}
