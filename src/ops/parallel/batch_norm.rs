//! A batch norm whose statistics are those of all ranks' samples.

use serde::{Deserialize, Serialize};
use slotgrad_kernels::norm;

use super::exchange::store;
use crate::error::ensure;
use crate::ops::BatchNorm;
use crate::ranks::{Ranks, Tag};
use crate::task::{
    Backward, BackwardKernel, Cpu, Forward, Kernel, Mixing, Mode, Rules, Setup, SlotAxis, SlotSetup, Store, Target,
};
use crate::{Result, operator};

/// The elements that a thread takes at a time.
const CHUNK: usize = 1 << 15;

/// Stands in a rank's own graph for `norm`, with the same slots.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SyncBatchNorm {
    pub norm: BatchNorm,
    /// The same number on all ranks, and another for each node.
    #[serde(skip)]
    pub place: usize,
    #[serde(skip)]
    pub ranks: Ranks,
}

#[operator(SyncBatchNorm, name = "sync_batch_norm", kernel = SyncKernel, rules)]
pub(crate) struct SyncBatchNormCall<S: Shape, C: Axis, E: Float> {
    #[input(saved)]
    x: Tensor<S, E>,
    #[weight(saved)]
    weight: Option<Tensor<(C,)>>,
    #[weight]
    bias: Option<Tensor<(C,)>>,
    #[state]
    running_mean: Tensor<(C,)>,
    #[state]
    running_variance: Tensor<(C,)>,
    #[output]
    y: Tensor<S, E>,
    #[stash]
    statistics: [f32],
    #[scratch]
    scratch: [f32],
    #[argument]
    mode: Mode,
}

impl Rules for SyncBatchNorm {
    fn mixing(&self, axis: SlotAxis<'_>) -> Mixing {
        self.norm.mixing(axis)
    }
}

impl SyncBatchNorm {
    /// Asks for the tensors with their channels last, and gives the numbers of rows and of channels.
    pub fn arrange(&self, x: &mut SlotSetup, y: &mut SlotSetup) -> (usize, usize) {
        let (axis, rank) = (self.norm.axis, x.sizes().len());
        let order = Vec::from_iter((0..rank).filter(|&other| other != axis).chain([axis]));
        x.set_order(&order);
        y.set_order(&order);
        (slotgrad_kernels::Axis::of(x.sizes(), axis).lines(), x.sizes()[axis])
    }

    /// Passes on the number of all ranks' rows, if they can be normalised.
    pub fn check_rows(rows: f64) -> Result<f64> {
        ensure!(rows != 1.0, Size, "one value for each channel has no variance: train on larger batches");
        Ok(rows)
    }
}

/// Given the whole batch's statistics, the tuned kernel for evaluation does all but the sums, and the part of the
/// input's gradient that flows through the statistics.
struct SyncKernel {
    op: SyncBatchNorm,
    is_training: bool,
    given: norm::BatchNorm,
    /// Two sums for each channel, and the number of rows.
    sums: Vec<f64>,
    /// The whole batch's mean of each channel, and then its variance. Forward is never replayed, so they can stay here.
    moments: Vec<f32>,
    rows: f64,
    /// Two numbers for each channel.
    pairs: Vec<f32>,
}

impl Kernel for SyncKernel {
    type Op = SyncBatchNorm;
    type Device = Cpu;

    fn init(op: &SyncBatchNorm, s: Setup<Self>, cpu: &Cpu) -> Result<Self> {
        let (BatchNorm { eps, momentum, mode, .. }, (rows, channels)) = (op.norm, op.arrange(s.x, s.y));
        let given = norm::BatchNorm {
            rows,
            channels,
            eps,
            momentum,
            training: false,
            residual: false,
            relu: false,
            silu: false,
        };
        s.statistics.resize(given.stash_len());
        s.scratch.resize_each(given.forward_scratch(cpu.engine()), given.backward_scratch(cpu.engine()));
        let is_training = mode.unwrap_or(s.mode) == Mode::Training && channels > 0;
        let (sums, moments) = (vec![0.0; 2 * channels + 1], vec![0.0; 2 * channels]);
        Ok(Self { op: op.clone(), is_training, given, sums, pairs: moments.clone(), moments, rows: 0.0 })
    }

    fn forward(&mut self, mut t: Forward<Self>, cpu: &Cpu) -> Result<()> {
        let x = t.x.read();
        let mut running = norm::Running { mean: t.running_mean.write(), variance: t.running_variance.write() };
        if self.is_training {
            self.measure(x, running)?;
            let (mean, variance) = self.moments.split_at_mut(self.given.channels);
            running = norm::Running { mean, variance };
        }
        let (weight, bias, y) = (t.weight.read(), t.bias.read(), t.y.overwrite());
        let buffers =
            norm::Forward { x, weight, bias, y, stash: t.statistics.overwrite(), scratch: t.scratch.overwrite() };
        self.given.forward(cpu.engine(), buffers, Some(running), None);
        Ok(())
    }
}

impl SyncKernel {
    /// Finds the whole batch's moments, and blends them into the `running` ones.
    fn measure(&mut self, x: &[f32], running: norm::Running<'_>) -> Result<()> {
        let norm::BatchNorm { rows, channels, momentum, .. } = self.given;
        self.sums.fill(0.0);
        self.sums[2 * channels] = rows as f64;
        let (sums, squares) = self.sums.split_at_mut(channels);
        for row in x.chunks_exact(channels) {
            for ((&x, sum), square) in row.iter().zip(&mut *sums).zip(&mut *squares) {
                (*sum, *square) = (*sum + f64::from(x), *square + f64::from(x) * f64::from(x));
            }
        }
        self.op.ranks.sum_wide(Tag::Operator, self.op.place, &mut self.sums)?;
        let rows = SyncBatchNorm::check_rows(self.sums[2 * channels])?;
        self.rows = rows.max(1.0);
        for channel in 0..channels {
            let mean = self.sums[channel] / self.rows;
            let variance = (self.sums[channels + channel] / self.rows - mean * mean).max(0.0);
            (self.moments[channel], self.moments[channels + channel]) = (mean as f32, variance as f32);
            if rows > 1.0 {
                let blend = |old: &mut f32, new: f64| *old = (1.0 - momentum) * *old + momentum * new as f32;
                blend(&mut running.mean[channel], mean);
                blend(&mut running.variance[channel], variance * rows / (rows - 1.0));
            }
        }
        Ok(())
    }
}

impl BackwardKernel for SyncKernel {
    fn backward(&mut self, mut t: Backward<Self>, cpu: &Cpu) -> Result<()> {
        let (x, weight, channels) = (t.x.read(), t.weight.read(), self.given.channels);
        let (mut dx, (dweight, dbias)) = (t.x.grad_target(), self.pairs.split_at_mut(channels));
        let fresh = |values| Some(Target { values, store: Store::Overwrite });
        let buffers = norm::Backward {
            x,
            weight,
            stash: t.statistics.read(),
            dy: t.y.grad(),
            dx: dx.as_mut().map(|dx| Target { values: &mut *dx.values, store: dx.store }),
            dweight: fresh(dweight),
            dbias: fresh(dbias),
            scratch: t.scratch.overwrite(),
        };
        self.given.backward(cpu.engine(), buffers, None, None);
        t.weight.grad_target().into_iter().for_each(|target| store(target, &self.pairs[..channels]));
        t.bias.grad_target().into_iter().for_each(|target| store(target, &self.pairs[channels..]));
        let Some(dx) = dx.filter(|_| self.is_training) else { return Ok(()) };

        // dx -= weight inverse (mean(dy) + normalised mean(dy normalised)), with the means over all ranks.
        self.sums.iter_mut().zip(&self.pairs).for_each(|(sum, &own)| *sum = own.into());
        self.op.ranks.sum_wide(Tag::Operator, self.op.place, &mut self.sums[..2 * channels])?;
        for channel in 0..channels {
            let inverse = (f64::from(self.moments[channels + channel]) + f64::from(self.given.eps)).sqrt().recip();
            let factor = weight.map_or(1.0, |weight| weight[channel].into()) * inverse / self.rows;
            self.pairs[channel] = (factor * inverse * self.sums[channel]) as f32;
            self.pairs[channels + channel] = (factor * self.sums[channels + channel]) as f32;
        }
        let ((slopes, offsets), means) = (self.pairs.split_at(channels), &self.moments[..channels]);
        let len = CHUNK.next_multiple_of(channels);
        cpu.parallel_chunks(dx.values, len, |chunk, dx| {
            for (dx, x) in dx.chunks_exact_mut(channels).zip(x[chunk * len..].chunks_exact(channels)) {
                for ((((dx, x), mean), slope), offset) in dx.iter_mut().zip(x).zip(means).zip(slopes).zip(offsets) {
                    *dx -= (x - mean) * slope + offset;
                }
            }
        });
        Ok(())
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::cell::Cell;

    use slotgrad_kernels::cuda::Collective;

    use super::*;
    use crate::ops::gpu::cuda::*;

    pub(crate) struct Norm {
        op: SyncBatchNorm,
        is_training: bool,
        rows: usize,
        channels: usize,
        /// How many blocks share the rows.
        shares: usize,
        /// The rows of all ranks in the latest forward.
        all_rows: Cell<usize>,
    }

    impl Norm {
        /// Leaves this rank's two sums for each channel at the start of `scratch`.
        fn add_up(&self, cuda: &Raw, [x, dy, stash, scratch]: [u64; 4], [dweight, dbias]: [Out; 2]) -> Result<()> {
            let (shares, channels) = (scratch + self.bytes() as u64, self.channels);
            let grid = Grid::new([channels.div_ceil(32), self.shares, 1], [32, 8, 1]);
            launch!(cuda, SYNC_NORM.sync_shares, grid; x, dy, stash, self.rows, channels, shares)?;
            launch!(cuda, SYNC_NORM.sync_sums, cuda.grid(2 * channels); shares, self.shares, channels, scratch, dweight, dbias)
        }

        /// Adds the other ranks' sums to those.
        fn exchange(&self, cuda: &Raw, sums: u64) -> Result<()> {
            self.op.ranks.run(cuda, self.op.place, &[(Collective::WideSum, sums, self.bytes())])
        }

        fn bytes(&self) -> usize {
            2 * self.channels * size_of::<f64>()
        }
    }

    cuda_kernel!([SyncBatchNorm] {
        init(op, s, cuda) -> Norm {
            let (rows, channels) = op.arrange(s.x, s.y);
            let shares = cuda.shares(channels.div_ceil(32), rows / 8);
            let is_training = op.norm.mode.unwrap_or(s.mode) == Mode::Training && channels > 0;
            let norm = Norm { op: op.clone(), is_training, rows, channels, shares, all_rows: Cell::new(0) };
            s.statistics.resize(2 * channels);
            s.scratch.resize((1 + shares) * norm.bytes() / size_of::<f32>());
            norm
        }
        forward(norm, t, cuda) {
            let (x, stash, scratch) = (t.x.read(), t.statistics.overwrite().at(), t.scratch.overwrite().at());
            let (SyncBatchNorm { norm: settings, place, ranks }, mut rows) = (&norm.op, [norm.rows as f64]);
            if norm.is_training {
                ranks.sum_wide(Tag::Operator, *place, &mut rows)?;
                norm.all_rows.set(SyncBatchNorm::check_rows(rows[0])? as usize);
                norm.add_up(cuda, [x.at(), 0, 0, scratch], Default::default())?;
                norm.exchange(cuda, scratch)?;
            }
            let (sums, channels) = (if norm.is_training { scratch } else { 0 }, norm.channels);
            launch!(cuda, SYNC_NORM.sync_statistics, cuda.grid(channels); sums, norm.all_rows.get(), channels,
                settings.momentum, settings.eps, t.running_mean.write(), t.running_variance.write(), stash)?;
            launch!(cuda, SYNC_NORM.sync_normalise, cuda.grid(x.count());
                x, stash, t.weight.read(), t.bias.read(), x.count(), channels, t.y.overwrite())
        }
        backward(norm, t, cuda) {
            let (x, dy, stash, scratch) = (t.x.read(), t.y.grad(), t.statistics.read(), t.scratch.overwrite().at());
            let targets = [Out::from(t.weight.grad_target()), Out::from(t.bias.grad_target())];
            norm.add_up(cuda, [x.at(), dy.at(), stash.at(), scratch], targets)?;
            let Some(dx) = t.x.grad_target() else { return Ok(()) };
            let sums = if norm.is_training { norm.exchange(cuda, scratch).map(|()| scratch)? } else { 0 };
            launch!(cuda, SYNC_NORM.sync_gradient, cuda.grid(x.count());
                x, dy, stash, t.weight.read(), sums, norm.all_rows.get(), x.count(), norm.channels, dx)
        }
    });
}
