//! The sessions that a generator runs: a decoder with a cache of some size, and the encoder of a model that has one.

use std::sync::Arc;

use super::axes::{Batch, Embed, Seq, Source, Vocab};
use super::t5::{Memory, T5};
use super::{Text, Tokens};
use crate::lora::Adaptation;
use crate::ops::Cache;
use crate::session::phase::Inference;
use crate::{Device, Feed, GraphBuilder, Input, Optimization, Output, Result, Session, Tensor, Weights};

/// The most tokens of each prompt that one call takes, which bounds the memory.
const CHUNK: usize = 64;

/// A language model that can go on from where it stopped. A function with the signature of `next_token` is one.
pub trait Decoder: Send + Sync + 'static {
    /// The logits of the token that follows the last of the `tokens`, which follow those that the `cache` has. Give the
    /// cache to each attention, and take the tokens' positions from it.
    fn next_token<'g>(
        &self,
        tokens: Tensor<'g, (Batch, Seq), i64>,
        cache: Cache<'g, Batch, Seq>,
    ) -> Tensor<'g, (Batch, Vocab)>;

    /// The length of the longest text that it can take.
    fn context(&self) -> usize {
        usize::MAX
    }
}

impl<F> Decoder for F
where
    F: for<'g> Fn(Tokens<'g>, Cache<'g, Batch, Seq>) -> Tensor<'g, (Batch, Vocab)> + Send + Sync + 'static,
{
    fn next_token<'g>(&self, tokens: Tokens<'g>, cache: Cache<'g, Batch, Seq>) -> Tensor<'g, (Batch, Vocab)> {
        self(tokens, cache)
    }
}

pub(super) enum Network {
    Decoder(Box<dyn Decoder>),
    Translator(T5),
}

/// A model, and what it shares with the session that a generator was made from.
pub(super) struct Model {
    pub network: Network,
    pub weights: Weights,
    pub device: Device,
    pub adaptation: Option<Arc<Adaptation>>,
}

/// Texts of one length, one after another. A mask is false at their padding.
#[derive(Default)]
pub(super) struct Rows<T> {
    pub values: Vec<T>,
    pub mask: Vec<bool>,
}

/// How many texts a session has, how many tokens of each its cache holds, and the length of their sources.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Capacity {
    pub texts: usize,
    pub tokens: usize,
    pub source: usize,
}

/// The decoder with a cache.
pub(super) struct Cached {
    pub session: Session<Inference>,
    pub room: Capacity,
    tokens: (Input<i64>, Input<bool>),
    memory: Option<(Input, Input<bool>)>,
    logits: Output<(Batch, Vocab)>,
}

impl Model {
    fn session(&self, g: GraphBuilder) -> Result<Session<Inference>> {
        let graph = g.build()?;
        let graph = self.adaptation.as_ref().map_or(Ok(graph.clone()), |adaptation| adaptation.apply(&graph))?;
        let builder = Session::inference(graph).weights(&self.weights).device(self.device.clone());
        // A prompt is too short to pay for a second copy of the weights, and single tokens read them as they lie.
        builder
            .optimizations(&Vec::from_iter(
                Optimization::ALL.iter().copied().filter(|&own| own != Optimization::Packing),
            ))
            .build()
    }

    #[track_caller]
    pub fn cached(&self, room: Capacity) -> Result<Cached> {
        let (g, batch) = (GraphBuilder::new(), Batch.of(room.texts));
        let sizes = (batch, Seq.up_to(CHUNK.min(room.tokens)));
        let ((tokens, x), (is_token, mask)) = (g.index_input("tokens", sizes), g.mask_input("is_token", sizes));
        let (caller, cache) = (g.for_caller(), Cache::padded(mask, room.tokens));
        let (logits, memory) = match &self.network {
            Network::Decoder(decoder) => (decoder.next_token(x, cache), None),
            Network::Translator(t5) => {
                let (memory, all) = g.input("memory", (batch, Source.of(room.source), Embed.of(t5.memory_width())));
                let (is_source, mask) = g.mask_input("is_source", (batch, Source.of(room.source)));
                let (x, head) =
                    t5.decode(x.into(), Memory(all.rename(Source, Seq), Some(mask.rename(Source, Seq))), Some(cache));
                (x.last(Seq).linear_with(head), Some((memory, is_source)))
            }
        };
        let logits = logits.output();
        drop(caller);
        Ok(Cached { session: self.session(g)?, room, tokens: (tokens, is_token), memory, logits })
    }

    /// What the encoder of `t5` makes of so many `texts`.
    pub fn remember(&self, t5: &T5, texts: usize, sources: Rows<i64>) -> Result<Rows<f32>> {
        let (g, sizes) = (GraphBuilder::new(), (Batch.of(texts), Seq.of(sources.mask.len() / texts)));
        let ((tokens, x), (is_token, mask)) = (g.index_input("tokens", sizes), g.mask_input("is_token", sizes));
        let memory = t5.remember(Text::new(x).mask(mask)).0.output();
        let feed = Feed::new().with(tokens, &sources.values).with(is_token, &sources.mask);
        let values = self.session(g)?.predict(&feed, memory)?.to_vec();
        Ok(Rows { values, mask: sources.mask.clone() })
    }
}

impl Cached {
    /// Takes these columns of the `texts`, in which `None` is padding. Gives the logits that follow, for one text after another.
    pub fn take(
        &mut self,
        texts: &[Vec<Option<i64>>],
        columns: std::ops::Range<usize>,
        memory: &Rows<f32>,
    ) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        for first in columns.clone().step_by(CHUNK) {
            let chunk = Rows::of(texts.iter().flat_map(|text| &text[first..columns.end.min(first + CHUNK)]).copied());
            let mut feed = Feed::new().with(self.tokens.0, &chunk.values).with(self.tokens.1, &chunk.mask);
            if let Some((values, mask)) = self.memory {
                feed = feed.with(values, &memory.values).with(mask, &memory.mask);
            }
            logits = self.session.predict(&feed, self.logits)?.to_vec();
        }
        Ok(logits)
    }
}

impl Rows<i64> {
    pub fn of(tokens: impl Iterator<Item = Option<i64>>) -> Self {
        let (values, mask) = tokens.map(|token| (token.unwrap_or(0), token.is_some())).unzip();
        Self { values, mask }
    }
}
