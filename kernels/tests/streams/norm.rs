//! Layer, RMS, batch and group norm.

use slotgrad_kernels::norm::{Backward, BatchNorm, Forward, GroupNorm, LayerNorm, Running};

use super::*;

/// The inputs of a norm, and which of its parts are there.
struct Case {
    x: Vec<f32>,
    dy: Vec<f32>,
    weight: Vec<f32>,
    bias: Vec<f32>,
    is_affine: bool,
    store: Store,
}

impl Case {
    /// A bare norm and an affine one, on data near zero and far from it.
    fn all(rows: usize, width: usize) -> [Self; 3] {
        [(0.5, true, Store::Add), (0.0, false, Store::Overwrite), (1e5, true, Store::Overwrite)].map(
            |(mean, is_affine, store)| Self {
                x: normal("x", rows * width).iter().map(|x| x + mean).collect(),
                dy: normal("dy", rows * width),
                weight: normal("weight", width),
                bias: normal("bias", width),
                is_affine,
                store,
            },
        )
    }

    /// The output and the three gradients. `lens` are those of the stash and the two scratches.
    fn run(
        &self,
        lens: [usize; 3],
        forward: impl FnOnce(Forward),
        backward: impl FnOnce(Backward, &[f32]),
    ) -> [Vec<f32>; 4] {
        let Self { x, dy, store, .. } = self;
        let (weight, bias) = (self.is_affine.then_some(&self.weight[..]), self.is_affine.then_some(&self.bias[..]));
        let (mut y, mut stash) = (stale(x.len()), stale(lens[0]));
        forward(Forward { x, weight, bias, y: &mut y, stash: &mut stash, scratch: &mut stale(lens[1]) });
        let width = if self.is_affine { self.weight.len() } else { 0 };
        let mut gradients = [x.len(), width, width].map(|len| Buffer::new(len, *store));
        let [dx, dweight, dbias] = gradients.each_mut().map(|buffer| Some(buffer.target()));
        let (dweight, dbias) = if self.is_affine { (dweight, dbias) } else { (None, None) };
        backward(Backward { x, weight, stash: &stash, dy, dx, dweight, dbias, scratch: &mut stale(lens[2]) }, &y);
        let [dx, dweight, dbias] = gradients.map(|buffer| buffer.values);
        [y, dx, dweight, dbias]
    }

    fn layer(&self, engine: &Engine, norm: LayerNorm) -> [Vec<f32>; 4] {
        let lens = [norm.stash_len(), norm.forward_scratch(engine), norm.backward_scratch(engine)];
        self.run(lens, |buffers| norm.forward(engine, buffers), |buffers, _| norm.backward(engine, buffers))
    }

    fn group(&self, engine: &Engine, norm: GroupNorm) -> [Vec<f32>; 4] {
        let lens = [norm.stash_len(), norm.forward_scratch(engine), norm.backward_scratch(engine)];
        self.run(lens, |buffers| norm.forward(engine, buffers), |buffers, _| norm.backward(engine, buffers))
    }

    /// Also the residual's gradient, and the running mean and variance, which start at 0 and 1.
    fn batch(&self, engine: &Engine, norm: BatchNorm) -> [Vec<f32>; 7] {
        let lens = [norm.stash_len(), norm.forward_scratch(engine), norm.backward_scratch(engine)];
        let (mut mean, mut variance) = (vec![0.0; norm.channels], vec![1.0; norm.channels]);
        let residual = normal("residual", if norm.residual { self.x.len() } else { 0 });
        let mut dresidual = Buffer::new(residual.len(), self.store);
        let running = Some(Running { mean: &mut mean, variance: &mut variance });
        let [y, dx, dweight, dbias] = self.run(
            lens,
            |buffers| norm.forward(engine, buffers, running, norm.residual.then_some(&residual)),
            |buffers, y| {
                norm.backward(
                    engine,
                    buffers,
                    norm.reads_output().then_some(y),
                    norm.residual.then(|| dresidual.target()),
                )
            },
        );
        [y, dx, dweight, dbias, dresidual.values, mean, variance]
    }
}

#[test]
fn layer_and_rms_norm_agree() {
    for (rows, width) in [(0, 5), (3, 0), (4, 1), (5, 19), (3, 3000), (500, 77)] {
        for (case, centered) in Case::all(rows, width).iter().flat_map(|case| [(case, true), (case, false)]) {
            let norm = LayerNorm { rows, width, eps: 1e-2, centered };
            agree_on_numbers((norm, case.store), 1e-5, |engine| case.layer(engine, norm));
        }
    }
}

const BATCH: BatchNorm = BatchNorm {
    rows: 4,
    channels: 1,
    eps: 1e-2,
    momentum: 0.25,
    training: true,
    residual: false,
    relu: false,
    silu: false,
};

#[test]
fn batch_norm_agrees() {
    for (rows, channels) in [(0, 5), (3, 0), (1, 2), (7, 19), (150, 83), (4001, 17)] {
        for case in Case::all(rows, channels) {
            for (training, residual, relu) in [
                (true, false, false),
                (true, false, true),
                (true, true, true),
                (false, true, false),
                (false, false, true),
            ] {
                let norm = BatchNorm { rows, channels, training, residual, relu, ..BATCH };
                agree_on_numbers((norm, case.store), 1e-5, |engine| case.batch(engine, norm));
            }
        }
    }
}

#[test]
fn group_norm_agrees() {
    for (samples, positions, channels, groups) in
        [(0, 3, 4, 2), (2, 0, 4, 2), (3, 1, 6, 2), (2, 15, 21, 3), (2, 2501, 20, 5), (40, 50, 36, 1)]
    {
        for case in Case::all(samples * positions, channels) {
            let norm = GroupNorm { samples, positions, channels, groups, eps: 1e-2 };
            agree_on_numbers((norm, case.store), 1e-5, |engine| case.group(engine, norm));
        }
    }
}

#[test]
fn data_far_from_zero_is_normalised_exactly() {
    // The mean, 2²³ + 1.5, is no f32. The variance is 1.25.
    let x = [0.0, 1.0, 2.0, 3.0].map(|x| x + 8_388_608.0).to_vec();
    let case = Case {
        x,
        dy: vec![1.0, 0.0, 0.0, 0.0],
        weight: vec![],
        bias: vec![],
        is_affine: false,
        store: Store::Overwrite,
    };
    let expected =
        [[-1.5, -0.5, 0.5, 1.5], [0.3, -0.4, -0.1, 0.2]].map(|values| values.map(|value| value / 1.25f32.sqrt()));
    for engine in engines() {
        let batch = case.batch(engine, BatchNorm { eps: 0.0, ..BATCH });
        let layer = case.layer(engine, LayerNorm { rows: 1, width: 4, eps: 0.0, centered: true });
        let group = case.group(engine, GroupNorm { samples: 1, positions: 2, channels: 2, groups: 1, eps: 0.0 });
        for results in [&batch[..2], &layer[..2], &group[..2]] {
            assert_close(&results.concat(), expected.as_flattened(), 1e-6, engine);
        }
        assert_close(&batch[5], &[0.25 * 8_388_610.0], 1e-6, "the running mean");
        assert_close(&batch[6], &[0.75 + 0.25 * 5.0 / 3.0], 1e-6, "the running variance");
    }
}

/// Scaling a batch norm's input changes nothing, so `Σ dx x` is 0 for each channel. All that is left of it is rounding.
#[test]
fn the_gradient_of_a_scale_before_a_batch_norm_cancels() {
    let (rows, channels, trials) = (64, 16, 20);
    for engine in engines() {
        let mut squares = 0.0;
        for trial in 0..trials {
            let [x, dy] = ["x", "dy"].map(|name| uniform(&format!("{name}{trial}"), rows * channels, 0.0, 1.0));
            let case = Case { x, dy, weight: vec![], bias: vec![], is_affine: false, store: Store::Overwrite };
            let dx = &case.batch(engine, BatchNorm { rows, channels, eps: 0.0, ..BATCH })[1];
            for channel in 0..channels {
                let terms = dx.iter().zip(&case.x).skip(channel).step_by(channels);
                squares += terms.map(|(&dx, &x)| f64::from(dx) * f64::from(x)).sum::<f64>().powi(2);
            }
        }
        let error = (squares / (trials * channels) as f64).sqrt();
        assert!(error < 4e-6, "{engine:?} leaves {error:e}");
    }
}

#[test]
fn nan_passes_the_fused_relu() {
    let [_, mut case, _] = Case::all(4, 1);
    case.x[2] = f32::NAN;
    for engine in engines() {
        assert!(case.batch(engine, BatchNorm { relu: true, ..BATCH })[0].iter().all(|y| y.is_nan()));
    }
}
