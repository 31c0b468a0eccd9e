//! Choosing the next token from a model's logits.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use slotgrad_kernels::random::Stream;

use crate::Result;
use crate::error::ensure;

/// Draws tokens with the probabilities of a model's logits, or of the likeliest among them.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    repetition_penalty: f32,
    seed: u64,
    /// How many tokens have been drawn since the seed was set.
    draws: u64,
}

impl Default for Sampler {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: usize::MAX, top_p: 1.0, repetition_penalty: 1.0, seed: 0, draws: 0 }
    }
}

impl Sampler {
    /// Draws among all tokens, with the model's own probabilities.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides the logits before a token is drawn. At 0 the likeliest is taken.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Draws only among the `k` likeliest tokens.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: k, ..self }
    }

    /// Draws only among the likeliest tokens that together have the probability `p`, of those that `top_k` has left.
    pub fn top_p(self, p: f32) -> Self {
        Self { top_p: p, ..self }
    }

    /// Makes the tokens that the text has already less likely: their logits are divided by `penalty`, or multiplied if negative.
    pub fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition_penalty: penalty, ..self }
    }

    /// Decides all draws from here on. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, draws: 0, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { temperature, top_p, repetition_penalty: penalty, .. } = *self;
        ensure!(temperature >= 0.0, Setting, "the temperature is {temperature}, but must be 0 or more");
        ensure!(self.top_k > 0, Setting, "`top_k` is 0: give at least 1");
        ensure!(top_p > 0.0 && top_p <= 1.0, Setting, "`top_p` is {top_p}, but must be above 0 and at most 1");
        ensure!(
            penalty > 0.0 && penalty.is_finite(),
            Setting,
            "the repetition penalty is {penalty}, but must be above 0"
        );
        Ok(())
    }

    /// The token that follows `text`, given the `logits` of all tokens. One of minus infinity is never chosen.
    pub fn choose(&mut self, logits: &[f32], text: &[i64]) -> Result<i64> {
        self.check()?;
        let is_valid =
            logits.iter().all(|&logit| logit < f32::INFINITY) && logits.iter().any(|logit| logit.is_finite());
        ensure!(is_valid, NonFinite, "a logit is not finite: check the weights");
        let (mut logits, penalty) = (logits.to_vec(), self.repetition_penalty);
        for &token in HashSet::<&i64>::from_iter(text.iter().filter(|_| penalty != 1.0)) {
            let logit = usize::try_from(token).ok().and_then(|token| logits.get_mut(token));
            logit.into_iter().for_each(|logit| *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty });
        }
        let uniform = f64::from(Stream::new(self.seed).named("generator").uniform(self.draws));
        self.draws += 1;

        let order = |logit: f32| if logit.is_sign_negative() { !logit.to_bits() } else { logit.to_bits() | 1 << 31 };
        let highest = logits.iter().map(|&logit| order(logit)).max();
        let best = logits.iter().position(|&logit| Some(order(logit)) == highest).expect("a logit is finite");
        if self.temperature == 0.0 {
            return Ok(best as i64);
        }
        // A heap gives the likeliest tokens in order, without sorting the many that are never reached.
        let mut heap =
            BinaryHeap::from_iter(logits.iter().enumerate().map(|(token, &logit)| (order(logit), Reverse(token))));
        let temperature = f64::from(self.temperature.min(f32::MAX));
        let weight = |token: usize| ((f64::from(logits[token]) - f64::from(logits[best])) / temperature).exp();
        let mut ranked = std::iter::from_fn(|| heap.pop()).map(|(_, Reverse(token))| token).take(self.top_k);
        let is_cut = self.top_k < logits.len();
        let mut kept = if is_cut { Vec::from_iter(ranked.by_ref()) } else { Vec::new() };
        let mut total: f64 =
            if is_cut { kept.iter().copied().map(weight).sum() } else { (0..logits.len()).map(weight).sum() };
        if self.top_p < 1.0 {
            let (wanted, candidates) = (f64::from(self.top_p) * std::mem::take(&mut total), std::mem::take(&mut kept));
            for token in candidates.into_iter().chain(ranked.by_ref()) {
                kept.push(token);
                total += weight(token);
                if total >= wanted {
                    break;
                }
            }
        }
        let mut left = uniform * total;
        let drawn = kept.into_iter().chain(ranked).find(|&token| {
            left -= weight(token);
            left < 0.0
        });
        Ok(drawn.unwrap_or(best) as i64)
    }
}
