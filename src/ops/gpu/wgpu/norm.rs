//! The dispatches of `norm.wgsl`.

use slotgrad_kernels::norm::{BatchNorm, LayerNorm};

use super::*;

fn of_rows<'a>(wgpu: &'a Wgpu, name: &'static str, norm: &LayerNorm, x: Bound) -> Dispatch<'a> {
    wgpu.kernel(name).define("IS_CENTERED", norm.centered).size("width", norm.width).float("eps", norm.eps).read("x", x)
}

/// The stash has four elements for each row.
pub(in crate::ops) fn row_norm(
    wgpu: &Wgpu,
    norm: &LayerNorm,
    [x, weight, bias]: [Bound; 3],
    y: Bound,
    stash: Bound,
) -> Result<()> {
    let own = of_rows(wgpu, "layer_norm", norm, x).read("weight", weight).read("bias", bias);
    own.write("y", y).write("stash", stash).run_lines(norm.rows, norm.width)
}

pub(in crate::ops) fn row_norm_backward(
    wgpu: &Wgpu,
    norm: &LayerNorm,
    [x, weight, stash, dy]: [Bound; 4],
    [dx, dweight, dbias]: [Bound; 3],
) -> Result<()> {
    let of = |name| of_rows(wgpu, name, norm, x).read("stash", stash).read("dy", dy);
    of("layer_norm_backward")
        .read("weight", weight)
        .write("dx", dx)
        .run_lines(dx.count().min(norm.rows), norm.width)?;
    let own = of("layer_parameters").write("dweight", dweight).write("dbias", dbias);
    own.reduce("layer_parameters", Total::Sums, [dweight.or(dbias).count(), norm.rows], false)
}

/// Batch norm, fused or not.
pub(in crate::ops) struct Channels(pub BatchNorm);

impl Channels {
    fn kernel<'a>(&self, wgpu: &'a Wgpu, name: &'static str) -> Dispatch<'a> {
        let BatchNorm { rows, channels, eps, momentum, .. } = self.0;
        wgpu.kernel(name).sizes(["rows", "width"], [rows, channels]).float("eps", eps).float("momentum", momentum)
    }

    /// The stash has four elements for each channel.
    pub fn forward(
        &self,
        wgpu: &Wgpu,
        [x, weight, bias, residual]: [Bound; 4],
        [y, stash, mean, variance]: [Bound; 4],
    ) -> Result<()> {
        let (of, sizes) = (|name| self.kernel(wgpu, name).write("stash", stash), [self.0.channels, self.0.rows]);
        let running =
            |name| of(name).read("bias", bias).write("running_mean", mean).write("running_variance", variance);
        if self.0.training {
            of("channel_mean").read("x", x).reduce("channel_mean", Total::Sums, sizes, false)?;
            running("channel_variance").read("x", x).reduce("channel_variance", Total::Sums, sizes, false)?;
        } else {
            running("running_statistics").run(self.0.channels)?;
        }
        of("batch_norm")
            .define("HAS_RELU", self.0.relu)
            .read("x", x)
            .read("weight", weight)
            .read("residual", residual)
            .write("y", y)
            .run(y.count())
    }

    /// `y` is there if a residual was added before a ReLU. The scratch has two elements for each channel.
    pub fn backward(
        &self,
        wgpu: &Wgpu,
        [x, weight, stash, y, dy]: [Bound; 5],
        [dx, dweight, dbias, dresidual]: [Bound; 4],
        scratch: Bound,
    ) -> Result<()> {
        let means = if self.0.training { scratch } else { Bound::NONE };
        let of = |name| {
            let own = self
                .kernel(wgpu, name)
                .define("HAS_RELU", self.0.relu)
                .read("x", x)
                .read("weight", weight)
                .read("stash", stash);
            own.read("y", y).read("dy", dy).write("means", means)
        };
        if means.or(dweight).or(dbias).is_there() {
            let own = of("channel_parameters").write("dweight", dweight).write("dbias", dbias);
            own.reduce("channel_parameters", Total::Sums, [self.0.channels, self.0.rows], false)?;
        }
        of("batch_norm_backward").write("dx", dx).write("dresidual", dresidual).run(dx.or(dresidual).count())
    }
}
