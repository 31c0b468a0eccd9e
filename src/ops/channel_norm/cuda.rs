//! The launches that batch norms, fused or not, and group norms share.

use slotgrad_kernels::norm;

use crate::Result;
use crate::ops::gpu::cuda::*;

#[derive(Clone, Copy)]
pub struct Channels {
    samples: usize,
    rows: usize,
    channels: usize,
    group: usize,
    is_training: bool,
    has_relu: bool,
    eps: f32,
    momentum: f32,
}

impl Channels {
    pub fn of_batch(cuda: &Raw, norm: norm::BatchNorm) -> Self {
        let norm::BatchNorm { rows, channels, eps, momentum, training: is_training, relu: has_relu, .. } = norm;
        Self { samples: 1, rows, channels, group: 1, is_training, has_relu, eps, momentum }.reserved(cuda)
    }

    pub fn of_groups(
        cuda: &Raw,
        norm::GroupNorm { samples, positions: rows, channels, groups, eps }: norm::GroupNorm,
    ) -> Self {
        let group = (channels / groups).max(1);
        Self { samples, rows, channels, group, is_training: true, has_relu: false, eps, momentum: 0.0 }.reserved(cuda)
    }

    fn reserved(self, cuda: &Raw) -> Self {
        cuda.reserve(Temporary::Kernel, self.bytes(cuda).iter().sum());
        self
    }

    fn columns(self, cuda: &Raw) -> Grid {
        cuda.columns(self.samples, self.rows, self.channels.div_ceil(8))
    }

    /// Of the kernels' `sums` and `means`.
    fn bytes(self, cuda: &Raw) -> [usize; 2] {
        [16 * self.columns(cuda).count(1), 8].map(|each| each * self.samples * self.channels)
    }

    /// The kernels' `Norm`, a grid with a line for each set of statistics, and the address of the `sums`.
    fn prepare(self, cuda: &Raw, [weight, stash]: [u64; 2]) -> Result<([u64; 9], Grid, u64)> {
        let (Self { samples, rows, channels, group, .. }, parts) = (self, self.columns(cuda).count(1));
        let sizes = words([samples, rows, channels, group, parts, self.is_training.into(), self.has_relu.into()]);
        let sums = cuda.temporary(Temporary::Kernel, self.bytes(cuda).iter().sum())?;
        Ok((
            joined([weight, stash].into_iter().chain(sizes)),
            Grid::lines(samples * channels / group, group * parts),
            sums,
        ))
    }

    pub fn forward(
        self,
        cuda: &Raw,
        [x, residual]: [Elements; 2],
        [weight, bias, stash]: [u64; 3],
        y: Out,
        [mean, variance]: [u64; 2],
    ) -> Result<()> {
        let ((norm, sets, sums), grid, width) =
            (self.prepare(cuda, [weight, stash])?, self.columns(cuda), [self.channels]);
        if self.is_training {
            launch!(cuda, CHANNEL_NORM.channel_sums, grid, packed [x] width; norm, x, sums)?;
        }
        launch!(cuda, CHANNEL_NORM.channel_statistics, sets; norm, sums, self.eps, bias, self.momentum, mean, variance)?;
        launch!(cuda, CHANNEL_NORM.channel_norm, grid, packed [x, residual, y] width; norm, x, residual, y)
    }

    /// `y` is there if a residual was added before a ReLU.
    pub fn backward(
        self,
        cuda: &Raw,
        [x, y, dy]: [Elements; 3],
        saved: [u64; 2],
        [dx, dweight, dbias, dresidual]: [Out; 4],
    ) -> Result<()> {
        let ((norm, sets, sums), grid, width) = (self.prepare(cuda, saved)?, self.columns(cuda), [self.channels]);
        let means = sums + self.bytes(cuda)[0] as u64;
        launch!(cuda, CHANNEL_NORM.channel_gradient_sums, grid, packed [x, y, dy] width; norm, x, y, dy, sums)?;
        if dweight.is_wanted() || dbias.is_wanted() {
            let lines = Grid::lines(self.channels, self.samples * grid.count(1));
            launch!(cuda, CHANNEL_NORM.channel_parameters, lines; norm, sums, dweight, dbias)?;
        }
        if dx.is_wanted() || dresidual.is_wanted() {
            launch!(cuda, CHANNEL_NORM.channel_means, sets; norm, sums, means)?;
            launch!(cuda, CHANNEL_NORM.channel_norm_backward, grid, packed [x, y, dy, dx, dresidual] width; norm, x, y, dy, means, dx, dresidual)?;
        }
        Ok(())
    }
}
