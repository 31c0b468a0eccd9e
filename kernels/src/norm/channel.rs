//! Batch and group norm on channels-last data, in two passes each way: one for sums, and one for the result.
//!
//! The rows of each sample are cut into equally many *slabs*, which the threads share. Each slab has two partial sums
//! for each channel, and between the passes they are added up in order.

use std::ops::Range;

use super::{Backward, ChannelNorm, Forward, Running};
use crate::simd::math::sigmoid;
use crate::simd::sweep::{Lanes, TERMS, column_sums, doubles, doubles_len, sweep};
use crate::simd::{Simd, Vector, dispatch};
use crate::split::Pieces;
use crate::threads::disjoint::Disjoint;
use crate::{Engine, Store, Target};

/// How a problem is cut up.
#[derive(Clone, Copy)]
struct Slabs<'a> {
    engine: &'a Engine,
    norm: &'a ChannelNorm,
    per_sample: usize,
}

impl<'a> Slabs<'a> {
    fn new(engine: &'a Engine, norm: &'a ChannelNorm) -> Self {
        let wanted = Pieces::new(engine, norm.samples * norm.rows, norm.channels).count();
        // Adding up partial sums is serial work, so a slab is never only a few rows.
        Self { engine, norm, per_sample: wanted.div_ceil(norm.samples.max(1)).min(norm.rows / 32).max(1) }
    }

    fn count(self) -> usize {
        self.norm.samples * self.per_sample
    }

    /// The length of a slab's partial sums, padded to whole cache lines.
    fn partial_len(self) -> usize {
        (2 * self.norm.channels).next_multiple_of(8)
    }

    /// Cuts the scratch into two planes of coefficients for each sample, and the partial sums.
    fn carve(self, scratch: &mut [f32]) -> (&mut [f32], &mut [f64]) {
        let (coefficients, rest) = scratch.split_at_mut(2 * self.norm.samples * self.norm.channels);
        (coefficients, doubles(rest, self.count() * self.partial_len()))
    }

    /// Calls `work` in parallel with each slab's sample, its range of elements, its part of `output`, and its partial
    /// sums, set to zero. Without `partials` those are empty.
    fn run(
        self,
        output: Option<Target>,
        partials: &mut [f64],
        work: impl Fn(usize, Range<usize>, Option<Target>, &mut [f64]) + Sync,
    ) {
        let ChannelNorm { rows, channels, .. } = *self.norm;
        let output = output.map(|Target { values, store }| (Disjoint::new(values), store));
        let partial_len = partials.len() / self.count();
        let pieces = Pieces::new(self.engine, self.count(), rows.div_ceil(self.per_sample) * channels);
        pieces.run(partials, |slabs, partials| {
            partials.fill(0.0);
            for (index, slab) in slabs.enumerate() {
                let range = slab * rows / self.per_sample * channels..(slab + 1) * rows / self.per_sample * channels;
                let output = output.as_ref().map(|(values, store)| {
                    // SAFETY: each slab comes once, and the ranges of different slabs do not overlap.
                    Target { values: unsafe { values.slice(range.clone()) }, store: *store }
                });
                work(slab / self.per_sample, range, output, &mut partials[index * partial_len..][..partial_len]);
            }
        });
    }

    /// Adds each sample's partial sums into its first slab's. Returns a lookup of the two by sample and channel.
    fn total(self, partials: &mut [f64]) -> impl Fn(usize, usize) -> [f64; 2] {
        let (len, channels) = (self.partial_len(), self.norm.channels);
        for sample in partials.chunks_exact_mut(self.per_sample * len) {
            let (first, others) = sample.split_at_mut(len);
            for other in others.chunks_exact(len) {
                first.iter_mut().zip(other).for_each(|(total, partial)| *total += partial);
            }
        }
        move |sample, channel| [0, channels].map(|plane| partials[sample * self.per_sample * len + plane + channel])
    }
}

pub fn scratch(engine: &Engine, norm: &ChannelNorm) -> usize {
    let slabs = Slabs::new(engine, norm);
    2 * norm.samples * norm.channels + doubles_len(slabs.count() * slabs.partial_len())
}

/// What turns the inputs of some channels into their outputs.
#[derive(Clone, Copy)]
struct Transform<'a> {
    channels: usize,
    /// Mean, inverse deviation, offset and bias.
    planes: [&'a [f32]; 4],
    weight: Option<&'a [f32]>,
    relu: bool,
    silu: bool,
}

/// One vector of channels of a [`Transform`], which stays in registers for a band of rows.
#[derive(Clone, Copy)]
struct Loaded<V> {
    mean: V,
    inverse: V,
    offset: V,
    weight: V,
    bias: V,
}

impl<'a> Transform<'a> {
    fn new(norm: &ChannelNorm, stash: &'a [f32], sample: usize, weight: Option<&'a [f32]>) -> Self {
        Self { channels: norm.channels, planes: norm.planes(stash, sample), weight, relu: norm.relu, silu: norm.silu }
    }

    #[inline(always)]
    fn load<S: Simd>(self, at: Lanes<S>) -> Loaded<S::Vector> {
        let [mean, inverse, offset, bias] = self.planes;
        let weight = at.load_or(self.weight, 1.0);
        Loaded { mean: at.load(mean), inverse: at.load(inverse), offset: at.load(offset), weight, bias: at.load(bias) }
    }
}

impl<V: Vector> Loaded<V> {
    #[inline(always)]
    fn normalised(self, x: V) -> V {
        (x - self.mean).mul_add(self.inverse, self.offset)
    }

    #[inline(always)]
    fn affine(self, normalised: V) -> V {
        normalised.mul_add(self.weight, self.bias)
    }
}

pub fn forward(
    engine: &Engine,
    norm: &ChannelNorm,
    buffers: Forward,
    running: Option<Running>,
    residual: Option<&[f32]>,
) {
    let Forward { x, weight, bias, y, stash, scratch } = buffers;
    let (slabs, &ChannelNorm { rows, channels, group, .. }) = (Slabs::new(engine, norm), norm);
    let (guesses, partials) = slabs.carve(scratch);
    if norm.training {
        // Deviations from a good guess at the mean give the variance in one pass, with no cancellation.
        let sampled = rows.min(TERMS);
        Pieces::new(engine, norm.samples, sampled * channels).run((x, &mut *guesses), |_, (x, guesses)| {
            for (x, guess) in x.chunks_exact(rows * channels).zip(guesses.chunks_exact_mut(2 * channels)) {
                dispatch!(engine.isa(), |simd| column_means(simd, &x[..sampled * channels], &mut guess[..channels]));
            }
        });
        slabs.run(None, partials, |sample, range, _, partial| {
            let guess = &guesses[2 * sample * channels..][..channels];
            dispatch!(engine.isa(), |simd| add_deviations(simd.interleaved(), &x[range], guess, partial))
        });
    }
    let (totals, share) = (slabs.total(partials), 1.0 / rows as f64);
    norm.fill_stash(stash, bias, running, |sample, first| {
        let moments = (first..first + group).map(|channel| {
            let [correction, square] = totals(sample, channel).map(|total| total * share);
            (f64::from(guesses[2 * sample * channels + channel]) + correction, (square - correction * correction).abs())
        });
        let mean = moments.clone().map(|(mean, _)| mean).sum::<f64>() / group as f64;
        (mean, moments.map(|(own, variance)| variance + (own - mean).powi(2)).sum::<f64>() / group as f64)
    });
    slabs.run(Some(Target::overwrite(y)), &mut [], |sample, range, y, _| {
        let (transform, y) = (Transform::new(norm, stash, sample, weight), y.expect("the output was given").values);
        let residual = residual.map(|residual| &residual[range.clone()]);
        dispatch!(engine.isa(), |simd| apply(simd.interleaved(), transform, &x[range], residual, y))
    });
}

#[inline(always)]
fn column_means<S: Simd>(simd: S, x: &[f32], means: &mut [f32]) {
    let (channels, share) = (means.len(), simd.splat(means.len() as f32 / x.len() as f32));
    sweep!(simd, channels, |at| {
        let mut sum = simd.zero();
        for row in x.chunks_exact(channels) {
            sum = at.load(row).mul_add(share, sum);
        }
        at.store(means, sum);
    });
}

#[inline(always)]
fn add_deviations<S: Simd>(simd: S, x: &[f32], guess: &[f32], totals: &mut [f64]) {
    let channels = guess.len();
    column_sums!(simd, [x.len() / channels, channels], totals, |row, at| {
        at.expect(x);
        let deviation = at.shifted(row * channels).load(x) - at.load(guess);
        [deviation, deviation * deviation]
    });
}

#[inline(always)]
fn apply<S: Simd>(simd: S, transform: Transform, x: &[f32], residual: Option<&[f32]>, y: &mut [f32]) {
    let floor = simd.splat(if transform.relu { 0.0 } else { f32::NEG_INFINITY });
    let channels = transform.channels;
    column_sums!(simd, [x.len() / channels, channels], &mut [], |at| transform.load(at), |loaded, row, at| {
        at.expect(x);
        at.expect(y);
        residual.inspect(|residual| at.expect(residual));
        let at = at.shifted(row * channels);
        let sum = loaded.affine(loaded.normalised(at.load(x))) + at.load_or(residual, 0.0);
        at.store(y, if transform.silu { sum * sigmoid(simd, sum) } else { sum.max(floor) });
        []
    });
}

/// What a slab's backward pass reads.
#[derive(Clone, Copy)]
struct Upstream<'a> {
    transform: Transform<'a>,
    x: &'a [f32],
    y: Option<&'a [f32]>,
    dy: &'a [f32],
}

impl Upstream<'_> {
    /// The normalised input, and the gradient before the activation.
    #[inline(always)]
    fn load<S: Simd>(self, simd: S, loaded: Loaded<S::Vector>, at: Lanes<S>) -> (S::Vector, S::Vector) {
        at.expect(self.x);
        at.expect(self.dy);
        let (n, dy) = (loaded.normalised(at.load(self.x)), at.load(self.dy));
        if self.transform.silu {
            let (sum, one) = (loaded.affine(n), simd.splat(1.0));
            let gate = sigmoid(simd, sum);
            return (n, dy * gate * sum.mul_add(one - gate, one));
        }
        let y = match self.y {
            _ if !self.transform.relu => return (n, dy),
            Some(y) => {
                at.expect(y);
                at.load(y)
            }
            None => loaded.affine(n),
        };
        (n, Vector::select(y.less_or_equal(simd.zero()), simd.zero(), dy))
    }

    /// Adds `Σ dy n` and `Σ dy` to the totals, and stores the residual's gradient on the way.
    #[inline(always)]
    fn add_sums<S: Simd>(self, simd: S, mut dresidual: Option<Target>, totals: &mut [f64]) {
        let channels = self.transform.channels;
        column_sums!(
            simd,
            [self.x.len() / channels, channels],
            totals,
            |at| self.transform.load(at),
            |loaded, row, at| {
                let at = at.shifted(row * channels);
                let (n, dy) = self.load(simd, loaded, at);
                if let Some(dresidual) = &mut dresidual {
                    at.expect(dresidual.values);
                    at.put(dresidual, dy);
                }
                [dy * n, dy]
            }
        );
    }

    /// With `g = weight dy`: `dx = inverse (g - mean(g) - n mean(g n))`. `means` has a plane of `g n` and one of `g`.
    #[inline(always)]
    fn input_gradient<S: Simd>(self, simd: S, means: Option<&[f32]>, mut dx: Target) {
        let channels = self.transform.channels;
        column_sums!(
            simd,
            [self.x.len() / channels, channels],
            &mut [],
            |at| (self.transform.load(at), at.load_or(means, 0.0), at.shifted(channels).load_or(means, 0.0)),
            |common, row, at| {
                let ((loaded, mean_gn, mean_g), at) = (common, at.shifted(row * channels));
                let (n, dy) = self.load(simd, loaded, at);
                // Running statistics do not depend on the input, even where that is not finite.
                let through_statistics = if means.is_some() { n.mul_add(mean_gn, mean_g) } else { simd.zero() };
                at.expect(dx.values);
                at.put(&mut dx, (dy * loaded.weight - through_statistics) * loaded.inverse);
                []
            }
        );
    }
}

pub fn backward(
    engine: &Engine,
    norm: &ChannelNorm,
    buffers: Backward,
    y: Option<&[f32]>,
    mut dresidual: Option<Target>,
) {
    let Backward { x, weight, stash, dy, dx, dweight, dbias, scratch } = buffers;
    let (slabs, &ChannelNorm { samples, rows, channels, group, .. }) = (Slabs::new(engine, norm), norm);
    let (means, partials) = slabs.carve(scratch);
    let upstream = |sample, range: Range<usize>| Upstream {
        transform: Transform::new(norm, stash, sample, weight),
        x: &x[range.clone()],
        y: y.map(|y| &y[range.clone()]),
        dy: &dy[range],
    };
    if norm.training || dweight.is_some() || dbias.is_some() || dresidual.is_some() {
        let dresidual = dresidual.as_mut().map(|dresidual| dresidual.part(0..x.len()));
        slabs.run(dresidual, partials, |sample, range, dresidual, partial| {
            let upstream = upstream(sample, range);
            dispatch!(engine.isa(), |simd| upstream.add_sums(simd.interleaved(), dresidual, partial))
        });
    }
    let totals = slabs.total(partials);
    for (plane, gradient) in [dweight, dbias].into_iter().enumerate() {
        let Some(mut gradient) = gradient else { continue };
        for channel in 0..channels {
            gradient.put(channel, (0..samples).map(|sample| totals(sample, channel)[plane]).sum());
        }
    }
    if dx.is_none() {
        return;
    }

    let share = 1.0 / (rows * group) as f64;
    for (number, means) in means.chunks_exact_mut(channels).enumerate() {
        let term =
            |channel| totals(number / 2, channel)[number % 2] * weight.map_or(1.0, |weight| weight[channel].into());
        for first in (0..channels).step_by(group) {
            means[first..first + group].fill(((first..first + group).map(term).sum::<f64>() * share) as f32);
        }
    }
    // A residual's gradient that was just written is `dy` after ReLU: one tensor to read instead of two.
    let passed = dresidual.filter(|dresidual| dresidual.store == Store::Overwrite).map(|dresidual| &*dresidual.values);
    slabs.run(dx, &mut [], |sample, range, dx, _| {
        let (mut upstream, dx) = (upstream(sample, range.clone()), dx.expect("the gradient was given"));
        if let Some(passed) = passed {
            (upstream.dy, upstream.transform.relu) = (&passed[range], false);
        }
        let means = norm.training.then(|| &means[2 * sample * channels..][..2 * channels]);
        dispatch!(engine.isa(), |simd| upstream.input_gradient(simd.interleaved(), means, dx))
    });
}
