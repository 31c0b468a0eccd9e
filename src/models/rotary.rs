//! Rotary positions (Su et al., 2021), and the ways in which they are stretched over longer texts.

use std::f64::consts::TAU;

use super::Stream;
use super::axes::{Batch, Seq};
use super::heads::{Cut, Depth, Head, Heads};
use super::settings::Settings;
use crate::error::{bail, ensure};
use crate::ops::rotary::Rotate;
use crate::{Result, Tensor};

/// Each pair of a head's features is turned by its frequency times the token's position.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rotary {
    base: f64,
    scaling: Scaling,
    /// What multiplies the queries and the keys.
    pub gain: f64,
}

/// `trained` is the length that the model was first trained on.
#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    /// Divides all frequencies.
    Linear { factor: f64 },
    /// Divides the frequencies that turn fewer than `slow` times over the trained length, keeps those that turn more than
    /// `fast` times, and blends those between by their turns.
    Llama3 { factor: f64, trained: f64, slow: f64, fast: f64 },
    /// The same, but it blends by the pairs' numbers (Peng et al., 2023).
    Yarn { factor: f64, trained: f64, slow: f64, fast: f64, is_rounded: bool },
    /// Raises the base for a text that is longer than the trained length.
    Dynamic { factor: f64, trained: f64 },
    /// Divides each frequency by a number of its own, from one list up to the trained length and from another beyond it.
    Long { trained: f64, short: Vec<f64>, long: Vec<f64> },
}

/// The cosine and the sine of each pair's angle.
#[derive(Clone, Copy)]
pub(super) struct Rotations<'g>([Tensor<'g, (Batch, Seq, Depth)>; 2]);

impl Rotary {
    pub fn new(base: f64) -> Self {
        Self { base, scaling: Scaling::Linear { factor: 1.0 }, gain: 1.0 }
    }

    /// For heads with `depth` features, in a model whose longest text has `context` tokens.
    pub fn read(config: &Settings<'_>, depth: usize, context: usize) -> Result<Self> {
        ensure!(depth.is_multiple_of(2), Format, "a head has {depth} features, but rotary positions turn pairs");
        let (older, newer) = (config.inner("rope_scaling"), config.inner("rope_parameters"));
        let own = if config.raw("rope_scaling").is_null() { newer } else { older };
        [config, &own].into_iter().try_for_each(|settings| settings.only("partial_rotary_factor", 1.0))?;
        let base = own.or("rope_theta", config.or("rope_theta", 1e4)?)?;
        let trained = config
            .or("original_max_position_embeddings", own.or("original_max_position_embeddings", context as f64)?)?;
        let factor = own.or("factor", context as f64 / trained)?;
        ensure!(base > 1.0 && factor > 0.0 && trained > 1.0, Format, "the rotary base, factor or length is too small");
        let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let (scaling, gain) = match &*own.or("rope_type", own.or("type", "default".to_owned())?)? {
            "default" => (Scaling::Linear { factor: 1.0 }, 1.0),
            "linear" => (Scaling::Linear { factor: own.needed("factor")? }, 1.0),
            "dynamic" => (Scaling::Dynamic { factor: own.needed("factor")?, trained: context as f64 }, 1.0),
            "llama3" => {
                let (slow, fast) = (own.needed("low_freq_factor")?, own.needed("high_freq_factor")?);
                (Scaling::Llama3 { factor, trained, slow, fast }, 1.0)
            }
            "yarn" => {
                let (slow, fast, is_rounded) =
                    (own.or("beta_slow", 1.0)?, own.or("beta_fast", 32.0)?, own.or("truncate", true)?);
                let (first, second) = (own.or("mscale", 0.0)?, own.or("mscale_all_dim", 0.0)?);
                let gain = if first * second != 0.0 { growth(first) / growth(second) } else { growth(1.0) };
                (Scaling::Yarn { factor, trained, slow, fast, is_rounded }, own.or("attention_factor", gain)?)
            }
            "longrope" => {
                let (short, long): (Vec<f64>, Vec<f64>) = (own.needed("short_factor")?, own.needed("long_factor")?);
                let fits = [&short, &long].iter().all(|list| list.len() == depth / 2);
                ensure!(fits, Format, "`short_factor` and `long_factor` must have {} numbers each", depth / 2);
                let gain = (1.0 + factor.max(1.0).ln() / trained.ln()).sqrt();
                (Scaling::Long { trained, short, long }, own.or("attention_factor", gain)?)
            }
            other => bail!(Format, "the `rope_type` `{other}` is not implemented: choose another model"),
        };
        own.finish_strictly().map(|()| Self { base, scaling, gain })
    }

    /// The length beyond which all angles change, so that a cache of keys would be out of date.
    pub fn steady_length(&self) -> usize {
        match self.scaling {
            Scaling::Dynamic { trained, .. } | Scaling::Long { trained, .. } => trained as usize,
            _ => usize::MAX,
        }
    }

    /// The frequency of a pair, in a text of up to the steady length.
    fn frequency(&self, pair: usize, pairs: usize) -> f64 {
        let plain = self.base.powf(-(pair as f64) / pairs as f64);
        let blend = |factor: f64, kept: f64| plain * (kept.clamp(0.0, 1.0) + (1.0 - kept.clamp(0.0, 1.0)) / factor);
        match self.scaling {
            Scaling::Linear { factor } => plain / factor,
            Scaling::Llama3 { factor, trained, slow, fast } => {
                blend(factor, (trained * plain / TAU - slow) / (fast - slow))
            }
            Scaling::Yarn { factor, trained, slow, fast, is_rounded } => {
                let [first, last] =
                    [fast, slow].map(|turns| pairs as f64 * (trained / (turns * TAU)).ln() / self.base.ln());
                let [first, last] = if is_rounded { [first.floor(), last.ceil()] } else { [first, last] };
                let (first, last) = (first.max(0.0), last.min(2.0 * pairs as f64 - 1.0));
                blend(factor, 1.0 - (pair as f64 - first) / if first == last { 0.001 } else { last - first })
            }
            Scaling::Dynamic { .. } => plain,
            Scaling::Long { ref short, .. } => plain / short[pair],
        }
    }

    /// The angles of the tokens of `x`, for heads with `depth` features.
    pub fn turns<'g>(&self, x: Stream<'g>, heads: Heads<'g>, depth: usize) -> Rotations<'g> {
        let (g, pairs) = (x.graph(), depth / 2);
        let by_pair = |value: &dyn Fn(usize) -> f64| {
            g.constant((Depth.of(pairs),), &Vec::from_iter((0..pairs).map(|pair| value(pair) as f32)))
        };
        let mut frequencies = by_pair(&|pair| self.frequency(pair, pairs));
        let length = || g.count((x.dim(Seq),)).to_f32().broadcast((Depth.of(pairs),));
        match self.scaling {
            _ if heads.cache.is_some() => {}
            Scaling::Dynamic { factor, trained } => {
                let stretch = (length() * (factor / trained) as f32 - (factor - 1.0) as f32).maximum(1.0);
                frequencies *= (stretch.log() * by_pair(&|pair| -(pair as f64) / (pairs as f64 - 1.0).max(1.0))).exp();
            }
            Scaling::Long { trained, ref short, ref long } => {
                frequencies *= length().greater(trained as f32).select(by_pair(&|pair| short[pair] / long[pair]), 1.0);
            }
            _ => {}
        }
        let sizes = (x.dim(Batch), x.dim(Seq), Depth.of(pairs));
        let Some(positions) = heads.positions() else {
            // All rows then have the same angles.
            let one = (sizes.1, sizes.2);
            let angles = g.arange(sizes.1).to_f32().broadcast(one) * frequencies.broadcast(one);
            return Rotations([angles.cos(), angles.sin()].map(|values| values.broadcast(sizes)));
        };
        let angles = positions.to_f32().broadcast(sizes) * frequencies.broadcast(sizes);
        Rotations([angles.cos(), angles.sin()])
    }
}

impl<'g> Rotations<'g> {
    /// Turns each feature of the first half of a head with the one of the second half that has the same place.
    pub fn turn(self, x: Cut<'g>) -> Cut<'g> {
        let halved = (x.dim(Batch), x.dim(Head), x.dim(Seq), self.0[0].dim(Depth));
        let [cos, sin] = self.0.map(|values| values.broadcast(halved));
        Rotate.call(x.graph()).x(x).cosines(cos).sines(sin).finish()
    }
}
