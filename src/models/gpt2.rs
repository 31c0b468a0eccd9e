//! GPT-2 (Radford et al., 2019).

use super::axes::{Batch, Embed, Feature, Seq, Vocab};
use super::heads::Heads;
use super::{Stream, Tokens};
use crate::ops::Dense;
use crate::{Init, Tensor};

/// The configuration of [`gpt2`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gpt2 {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The length of the longest sequence.
    pub context: usize,
    /// The size of [`Embed`].
    pub width: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The number of attention heads, which must divide the width.
    pub heads: usize,
    /// The dropout of the embeddings, the attention and each block's two branches.
    pub dropout: f32,
}

impl Gpt2 {
    /// The smallest published model, with 124 million parameters.
    pub fn small() -> Self {
        Self { vocabulary: 50257, context: 1024, width: 768, layers: 12, heads: 12, dropout: 0.1 }
    }
}

const INIT: Init = Init::normal(0.0, 0.02);

/// A decoder-only language model. Gives, at each position, the logits of the next token. [`Seq`] may be variable.
///
/// The output layer is tied to the token embedding. The weights have the published names, but each linear layer's is
/// the transpose of the published one, which is stored as `(inputs, outputs)`.
pub fn gpt2<'g>(tokens: Tokens<'g>, config: &Gpt2) -> Tensor<'g, (Batch, Seq, Vocab)> {
    let (g, width) = (tokens.graph(), Embed.of(config.width));
    let words = g.weight("wte.weight", (Vocab.of(config.vocabulary), width), INIT);
    let places = g.weight("wpe.weight", (Seq.of(config.context), width), INIT);
    let mut x = tokens.embedding_with(words);
    x = (x + places.slice(0, tokens.dim(Seq)).broadcast_like(x)).dropout(config.dropout);
    for layer in 0..config.layers {
        x = x.scope(format!("h.{layer}"), |x| block(x, config));
    }
    x.layer_norm("ln_f", Embed).linear_with(words)
}

fn block<'g>(x: Stream<'g>, config: &Gpt2) -> Stream<'g> {
    let Gpt2 { width, dropout, .. } = *config;
    // All branches add to one stream, so each starts smaller the more there are.
    let to_stream = Dense::new(Embed.of(width)).init(Init::normal(0.0, 0.02 / (2.0 * config.layers as f32).sqrt()));

    let projections = Dense::new(Embed.of(width.saturating_mul(3))).init(INIT);
    let projected = x.layer_norm("ln_1", Embed).linear("attn.c_attn", projections).split(Embed, [width; 3]);
    let attended = Heads { count: config.heads, dropout, causal: true, mask: None }.attend(projected);
    let x = x + attended.linear("attn.c_proj", to_stream).dropout(dropout);

    let wide = Dense::new(Feature.of(width.saturating_mul(4))).init(INIT);
    let hidden = x.layer_norm("ln_2", Embed).linear("mlp.c_fc", wide).gelu_tanh();
    x + hidden.linear("mlp.c_proj", to_stream).dropout(dropout)
}
