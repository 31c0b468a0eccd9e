//! The update of a table whose gradient has only some rows. Those are gathered, updated as a small dense weight, and put back.

use serde::{Deserialize, Serialize};
use slotgrad_kernels::optimizer::{self, Step};
use slotgrad_kernels::{Engine, rows};

use super::{Update, next_step};
use crate::axis::AnyShape;
use crate::task::{Cpu, Forward, Kernel, Setup};
use crate::{Result, State, operator};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum RowUpdate {
    Sgd,
    Adagrad { rate_decay: f32, eps: f32 },
    Adam { beta1: f32, beta2: f32, eps: f32 },
}

#[operator(RowUpdate, name = "row_update", no_grad)]
pub(crate) struct RowUpdateCall<S: Shape, G: Shape, R: Shape> {
    #[state]
    weight: Tensor<S>,
    #[state]
    count: Tensor<(), i64>,
    /// What the optimizer keeps.
    #[state]
    first: Option<Tensor<S>>,
    #[state]
    second: Option<Tensor<S>>,
    #[input]
    gradient: Tensor<G>,
    /// For each row of the gradient, one more than its number in the table. Unused rows have 0, and come last.
    #[input]
    rows: Tensor<R, i64>,
    #[input]
    rate: Tensor<()>,
    #[input]
    scale: Tensor<()>,
    #[input]
    limit: Tensor<()>,
    #[scratch]
    gathered: [f32],
}

impl RowUpdate {
    pub fn add<'g>(
        self,
        update: &Update<'g>,
        count: State<'g, (), i64>,
        [first, second]: [Option<State<'g, AnyShape>>; 2],
    ) {
        let call = self.call(update.graph()).weight(update.weight).count(count).maybe_first(first).maybe_second(second);
        let call = call.gradient(update.gradient).rows(update.rows.expect("the gradient goes by rows"));
        call.rate(update.rate).scale(update.scale).limit(update.limit).finish();
    }

    fn update(self, engine: &Engine, step: Step, gradient: &[f32], [weights, first, second]: [&mut [f32]; 3]) {
        match self {
            Self::Sgd => {
                let plain = optimizer::Sgd { momentum: 0.0, dampening: 0.0, nesterov: false, weight_decay: 0.0 };
                plain.update(engine, step, weights, gradient, &mut []);
            }
            Self::Adagrad { rate_decay, eps } => {
                optimizer::Adagrad { rate_decay, eps, weight_decay: 0.0 }
                    .update(engine, step, weights, gradient, first);
            }
            Self::Adam { beta1, beta2, eps } => {
                // The lazy Adam adds `eps` before it corrects the running square, and the usual one after.
                let eps = (f64::from(eps) / (1.0 - f64::from(beta2).powf(step.number as f64)).sqrt()) as f32;
                let adam = optimizer::Adam { beta1, beta2, eps, weight_decay: 0.0, decoupled: false };
                adam.update(engine, step, weights, gradient, first, second);
            }
        }
    }
}

impl Kernel for RowUpdate {
    type Op = Self;
    type Device = Cpu;

    fn init(op: &Self, s: Setup<Self>, _: &Cpu) -> Result<Self> {
        s.gathered.resize(s.gradient.count() * (1 + s.first.iter().chain(&s.second).count()));
        Ok(*op)
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let step = next_step(t.count.write(), [t.rate.read(), t.scale.read(), t.limit.read()]);
        let (numbers, width, mut room) = (t.rows.read(), t.gradient.sizes()[1], t.gathered.overwrite());
        let numbers = &numbers[..numbers.partition_point(|&number| number > 0)];
        let (gradient, tables) =
            (&t.gradient.read()[..numbers.len() * width], [Some(t.weight.write()), t.first.write(), t.second.write()]);
        let mut gathered = tables.each_ref().map(|table| {
            let own =
                room.split_off_mut(..table.as_ref().map_or(0, |_| gradient.len())).expect("each table has its room");
            table.iter().for_each(|table| rows::gather(cpu.engine(), table, numbers, own));
            own
        });
        self.update(cpu.engine(), step, gradient, gathered.each_mut().map(|own| &mut **own));
        for (table, own) in tables.into_iter().flatten().zip(gathered) {
            rows::put_back(cpu.engine(), table, numbers, own, gradient);
        }
        Ok(())
    }
}
