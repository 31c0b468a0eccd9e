//! Counter-based random numbers. A value depends on its stream and its position, and on nothing else.
//!
//! The generator is Philox-4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). Its four words for counter `16 g + lane`
//! are the positions `64 g + 16 word + lane`, so vectors of counters give vectors of neighbouring positions.
//! What is made of the bits uses only arithmetic that IEEE 754 defines exactly, and no fused multiply-add.

use std::f64::consts::{LN_2, SQRT_2};

use crate::lengths::assert_lengths;
use crate::simd::sweep::sweep;
use crate::simd::{Simd, Vector, dispatch};
use crate::special::normal_cdf;
use crate::split::{GRANULE, Pieces};
use crate::{Engine, Target};

const LANES: usize = 16;
/// The positions that one counter for each lane covers.
const GROUP: usize = 4 * LANES;
const _: () = assert!(GRANULE.is_multiple_of(GROUP), "a piece starts with a group");

/// An endless table of random numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    key: [u32; 2],
    /// The upper half of every counter.
    tag: [u32; 2],
}

impl Stream {
    /// The stream of a seed.
    pub fn new(seed: u64) -> Self {
        Self { key: [seed as u32, (seed >> 32) as u32], tag: [0; 2] }
    }

    /// A stream that is independent of this one, and of its forks with other labels.
    pub fn fork(self, label: u64) -> Self {
        // With the key inverted, a fork reuses none of this stream's own numbers.
        let [a, b, c, d] = Self { key: self.key.map(|word| !word), ..self }.philox(label);
        Self { key: [a, b], tag: [c, d] }
    }

    /// A fork for each name.
    pub fn named(self, name: &str) -> Self {
        let word = |bytes: &[u8]| bytes.iter().rfold(0, |high, &low| high << 8 | u64::from(low));
        name.as_bytes().chunks(8).map(word).fold(self.fork(!(name.len() as u64)), Self::fork)
    }

    /// A number that stands for this stream, by which another can be [forked](Self::fork).
    pub fn label(self) -> u64 {
        u64::from(self.bits(0)) << 32 | u64::from(self.bits(1))
    }

    /// The key and the tag, as a GPU's kernels take them.
    pub fn words(self) -> [[u32; 2]; 2] {
        [self.key, self.tag]
    }

    /// 32 random bits.
    pub fn bits(self, position: u64) -> u32 {
        let (group, within) = (position / GROUP as u64, position as usize % GROUP);
        self.philox(group * LANES as u64 + (within % LANES) as u64)[within / LANES]
    }

    /// A number from the uniform distribution on `[0, 1)`.
    pub fn uniform(self, position: u64) -> f32 {
        unit(self.bits(position))
    }

    /// A number from the standard normal distribution.
    pub fn normal(self, position: u64) -> f32 {
        normal_quantile(open_unit(self.bits(position))) as f32
    }

    /// Fills `values` from the uniform distribution on `[low, high)`.
    pub fn fill_uniform(self, engine: &Engine, low: f32, high: f32, values: &mut [f32]) {
        let (width, last) = (f64::from(high) - f64::from(low), high.next_down().max(low));
        self.fill(
            engine,
            values,
            #[inline(always)]
            move |bits| ((f64::from(low) + width * f64::from(unit(bits))) as f32).min(last),
        );
    }

    /// Fills `values` from a normal distribution.
    pub fn fill_normal(self, engine: &Engine, mean: f32, deviation: f32, values: &mut [f32]) {
        self.fill_quantiles(engine, [mean, deviation], [0.0, 1.0], [f32::NEG_INFINITY, f32::INFINITY], values);
    }

    /// Fills `values` from the part of a normal distribution that lies in `low..=high`. The bounds are values, not
    /// multiples of the deviation.
    pub fn fill_truncated_normal(
        self,
        engine: &Engine,
        mean: f32,
        deviation: f32,
        low: f32,
        high: f32,
        values: &mut [f32],
    ) {
        let (deviation, probabilities) = truncation(mean, deviation, low, high);
        self.fill_quantiles(engine, [mean, deviation], probabilities, [low, high], values);
    }

    /// `y = x / (1 - probability)` where [`uniform`](Self::uniform) is at least `probability`, and `0 x` elsewhere.
    ///
    /// This is its own backward pass. Without `x`, `y` holds the input.
    pub fn dropout(self, engine: &Engine, probability: f32, x: Option<&[f32]>, y: Target) {
        assert_lengths!(y.values.len() => x);
        Pieces::flat(engine, y.values.len(), 4).run((x, y), |range, (x, mut y)| {
            dispatch!(engine.isa(), |simd| {
                for start in (0..range.len()).step_by(GROUP) {
                    let factors = self.group_factors(simd, probability, (range.start + start) / GROUP);
                    sweep!(simd, GROUP.min(range.len() - start), |at| {
                        let kept = at.shifted(start).load(x.unwrap_or(y.values)) * at.load(&factors);
                        at.shifted(start).put(&mut y, kept);
                    });
                }
            })
        });
    }

    /// Draws a class for each row of `logits`, with the probabilities `softmax(row)`. Row `i` uses position `i`.
    ///
    /// Where these are undefined the class is -1.
    pub fn categorical(self, engine: &Engine, classes: usize, logits: &[f32], samples: &mut [i64]) {
        assert_lengths!(samples.len() * classes => logits);
        assert!(classes > 0 || samples.is_empty(), "there is no class to draw");
        Pieces::new(engine, samples.len(), 64 * classes).run((logits, samples), |rows, (logits, samples)| {
            for ((row, logits), sample) in rows.zip(logits.chunks_exact(classes)).zip(samples) {
                let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let mut cumulative = logits.iter().scan(0.0, |sum, &logit| {
                    *sum += (f64::from(logit) - f64::from(max)).exp();
                    Some(*sum)
                });
                let threshold = cumulative.clone().last().unwrap_or(0.0) * open_unit(self.bits(row as u64));
                *sample = cumulative.position(|sum| sum > threshold).map_or(-1, |class| class as i64);
            }
        });
    }

    /// What [`dropout`](Self::dropout) multiplies the positions from `first` on by.
    #[inline(always)]
    pub(crate) fn dropout_factors<S: Simd>(self, simd: S, probability: f32, first: usize, factors: &mut [f32]) {
        let mut done = 0;
        while done < factors.len() {
            let (group, skip) = (self.group_factors(simd, probability, (first + done) / GROUP), (first + done) % GROUP);
            let len = (GROUP - skip).min(factors.len() - done);
            sweep!(simd, len, |at| at.shifted(done).store(factors, at.shifted(skip).load(&group)));
            done += len;
        }
    }

    /// The same for one group. In scalar code the choice would be a branch, and a random one.
    #[inline(always)]
    fn group_factors<S: Simd>(self, simd: S, probability: f32, group: usize) -> [f32; GROUP] {
        let (mut factors, scale) = ([0.0; GROUP], simd.splat(1.0 / (1.0 - probability)));
        factors.iter_mut().zip(&self.group(group)).for_each(|(factor, &bits)| *factor = unit(bits));
        sweep!(simd, GROUP, |at| {
            let is_kept = simd.splat(probability).less_or_equal(at.load(&factors));
            at.store(&mut factors, Vector::select(is_kept, scale, simd.zero()));
        });
        factors
    }

    /// Draws a probability between two, and takes the normal distribution's quantile.
    fn fill_quantiles(
        self,
        engine: &Engine,
        shape: [f32; 2],
        [first, last]: [f64; 2],
        [low, high]: [f32; 2],
        values: &mut [f32],
    ) {
        let [mean, deviation] = shape.map(f64::from);
        self.fill(
            engine,
            values,
            #[inline(always)]
            move |bits| {
                let value = mean + deviation * normal_quantile(first + (last - first) * open_unit(bits));
                (value as f32).max(low).min(high)
            },
        );
    }

    fn fill(self, engine: &Engine, values: &mut [f32], draw: impl Fn(u32) -> f32 + Copy + Sync) {
        Pieces::flat(engine, values.len(), 8).run(values, |range, values| {
            dispatch!(engine.isa(), |_simd| {
                for (group, values) in values.chunks_mut(GROUP).enumerate() {
                    let bits = self.group(range.start / GROUP + group);
                    for (value, &bits) in values.iter_mut().zip(&bits) {
                        *value = draw(bits);
                    }
                }
            })
        });
    }

    /// The bits of one group of positions. The compiler vectorises the loop.
    #[inline(always)]
    fn group(self, group: usize) -> [u32; GROUP] {
        let mut bits = [0; GROUP];
        for lane in 0..LANES {
            for (word, value) in self.philox((group * LANES + lane) as u64).into_iter().enumerate() {
                bits[word * LANES + lane] = value;
            }
        }
        bits
    }

    #[inline(always)]
    fn philox(self, counter: u64) -> [u32; 4] {
        // Each word sits in the low half of a u64, where a vector's widening multiplication wants it.
        const LOW: u64 = 0xffff_ffff;
        let mut words = [counter, counter >> 32, self.tag[0].into(), self.tag[1].into()];
        let mut key = self.key;
        for _ in 0..10 {
            let (left, right) = ((words[0] & LOW) * 0xd251_1f53, (words[2] & LOW) * 0xcd9e_8d57);
            words =
                [right >> 32 ^ words[1] ^ u64::from(key[0]), right, left >> 32 ^ words[3] ^ u64::from(key[1]), left];
            key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
        }
        [words[0] as u32, words[1] as u32, words[2] as u32, words[3] as u32]
    }
}

/// The deviation with which a truncated normal distribution is drawn, and the probabilities of its two bounds.
pub fn truncation(mean: f32, deviation: f32, low: f32, high: f32) -> (f32, [f64; 2]) {
    // Probabilities near 0 are more precise than those near 1, so an upper tail is drawn as a mirrored lower one.
    let deviation = if low > mean { -deviation } else { deviation };
    let probabilities =
        [low, high].map(|bound| normal_cdf((f64::from(bound) - f64::from(mean)) / f64::from(deviation)));
    (deviation, probabilities)
}

/// A multiple of 2⁻²⁴ in `[0, 1)`.
#[inline(always)]
fn unit(bits: u32) -> f32 {
    (bits >> 8) as i32 as f32 / 16_777_216.0
}

/// The middle of one of 2³² equal parts of `(0, 1)`.
#[inline(always)]
fn open_unit(bits: u32) -> f64 {
    (f64::from(bits) + 0.5) / 4_294_967_296.0
}

/// The `z` with `Φ(z) = probability`, to within 1e-7.
#[inline(always)]
fn normal_quantile(probability: f64) -> f64 {
    // In the tail, |z| is a little less than t. The difference is fitted as a polynomial in 1 / sqrt(t).
    const FIT: [f64; 11] = [
        -0.003_470_633_691_1,
        0.179_515_133_27,
        5.122_411_028_9,
        -12.600_401_788,
        24.658_975_62,
        -39.865_096_153,
        48.795_175_611,
        -42.513_638_243,
        24.810_375_457,
        -8.697_903_938_8,
        1.384_367_477_9,
    ];
    let t = (-2.0 * log(probability.min(1.0 - probability).max(1e-300))).sqrt();
    (t - polynomial(1.0 / t.sqrt(), FIT)).copysign(probability - 0.5)
}

/// The logarithm of a positive normal number. Unlike the system's, it has the same bits everywhere, and vectorises.
#[inline(always)]
fn log(x: f64) -> f64 {
    // x = 2ⁿ m with m in [1, 2), and log(m / sqrt(2)) = 2 atanh(s).
    let n = f64::from((x.to_bits() >> 52) as i32 - 1023);
    let m = f64::from_bits(x.to_bits() & ((1 << 52) - 1) | 1f64.to_bits());
    let s = (m - SQRT_2) / (m + SQRT_2);
    (n + 0.5) * LN_2 + s * polynomial(s * s, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0])
}

#[inline(always)]
fn polynomial<const N: usize>(x: f64, coefficients: [f64; N]) -> f64 {
    coefficients.iter().rfold(0.0, |sum, coefficient| sum * x + coefficient)
}
