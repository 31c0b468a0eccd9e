//! Llama (Touvron et al., 2023), and Mistral, Qwen2 and Qwen3, which each add a little to it.

use super::axes::{Batch, Embed, Feature, Seq, Vocab};
use super::heads::{Depth, Heads, cut};
use super::rotary::{Rotary, Rotations};
use super::settings::{Function, Settings};
use super::text::look_up;
use super::{Decoder, Stream, Text, Tokens};
use crate::error::{bail, ensure};
use crate::ops::{Cache, Dense, Norm};
use crate::{Axis, Dim, Init, Result, Tensor};

/// The configuration of [`llama`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Llama {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The length of the longest text that it generates.
    pub context: usize,
    /// The size of [`Embed`].
    pub width: usize,
    /// The width inside each block's feed-forward branch.
    pub hidden: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The number of heads of the queries.
    pub heads: usize,
    /// The number of heads of the keys and the values, which must divide that of the queries.
    pub key_value_heads: usize,
    /// The features of each head, which must be even.
    pub depth: usize,
    /// Whether the last layer is the table of the tokens.
    pub is_tied: bool,
    eps: f32,
    function: Function,
    rotary: Rotary,
    dropout: f32,
    padding: Option<i64>,
    /// Whether there are biases in the projections to the heads, in the one from them, and in the feed-forward branch.
    biases: [bool; 3],
    /// Qwen3 normalizes each head of the queries and the keys.
    norms_heads: bool,
    /// By layer: how far it looks back, if not all the way.
    windows: Vec<Option<usize>>,
}

impl Llama {
    /// SmolLM2, with 135 million parameters.
    pub fn smol() -> Self {
        Self {
            vocabulary: 49152,
            context: 8192,
            width: 576,
            hidden: 1536,
            layers: 30,
            heads: 9,
            key_value_heads: 3,
            depth: 64,
            is_tied: true,
            eps: 1e-5,
            function: Function::Silu,
            rotary: Rotary::new(1e5),
            dropout: 0.0,
            padding: None,
            biases: [false; 3],
            norms_heads: false,
            windows: Vec::new(),
        }
    }

    /// `kind` is the `model_type`.
    pub(super) fn read(config: &Settings<'_>, kind: &str) -> Result<Self> {
        let (width, heads, layers) =
            (config.size("hidden_size")?, config.size("num_attention_heads")?, config.size("num_hidden_layers")?);
        let depth = config.maybe_size("head_dim")?.unwrap_or(if kind == "qwen3" { 128 } else { width / heads });
        let context = config.size("max_position_embeddings")?;
        let (in_attention, in_branch) = (config.or("attention_bias", false)?, config.or("mlp_bias", false)?);
        // `transformers` passes over the settings that a family lacks, and its weights then lack those biases too.
        let biases = match kind {
            "llama" => [in_attention, in_attention, in_branch],
            "qwen2" => [true, false, false],
            "qwen3" => [in_attention, in_attention, false],
            _ => [false; 3],
        };
        Ok(Self {
            vocabulary: config.size("vocab_size")?,
            context,
            width,
            hidden: config.size("intermediate_size")?,
            layers,
            heads,
            key_value_heads: config.maybe_size("num_key_value_heads")?.unwrap_or(heads),
            depth,
            is_tied: config.or("tie_word_embeddings", false)?,
            eps: config.or("rms_norm_eps", 1e-6)?,
            function: config.function("hidden_act", "silu")?,
            rotary: Rotary::read(config, depth, context)?,
            dropout: config.dropout("attention_dropout", 0.0)?,
            padding: config.get("pad_token_id")?,
            biases,
            norms_heads: kind == "qwen3",
            windows: if kind == "llama" { Vec::new() } else { windows(config, kind, layers)? },
        })
    }

    /// The stream before the last layer, and the table of the tokens.
    pub(super) fn decode<'g>(&self, text: Text<'g>, cache: Option<Cache<'g, Batch, Seq>>) -> (Stream<'g>, Table<'g>) {
        let words =
            text.tokens.graph().weight("embed_tokens.weight", (Vocab.of(self.vocabulary), Embed.of(self.width)), INIT);
        let mut x = look_up(text.tokens, words, self.padding);
        let scale = (self.rotary.gain.powi(2) / (self.depth as f64).sqrt()) as f32;
        let heads = Heads { dropout: self.dropout, scale: Some(scale), ..Heads::causal(self.heads, text, cache) };
        let turns = self.rotary.turns(x, heads, self.depth);
        for layer in 0..self.layers {
            let heads = Heads { window: self.windows.get(layer).copied().flatten(), ..heads };
            x = x.scope(format!("layers.{layer}"), |x| {
                let x =
                    x + self.normalised("input_layernorm", x).scope("self_attn", |x| self.attention(x, heads, turns));
                x + self.normalised("post_attention_layernorm", x).scope("mlp", |x| self.feed_forward(x))
            });
        }
        (self.normalised("norm", x), words)
    }

    fn attention<'g>(&self, x: Stream<'g>, heads: Heads<'g>, turns: Rotations<'g>) -> Stream<'g> {
        let project = |name: &str, count: usize| {
            cut(
                x.linear(format!("{name}_proj"), dense(Embed.of(count.saturating_mul(self.depth)), self.biases[0])),
                count,
            )
        };
        let turned = |name: &str, count: usize| match project(name, count) {
            x if self.norms_heads => turns.turn(x.rms_norm(format!("{name}_norm"), Norm::new(Depth).eps(self.eps))),
            x => turns.turn(x),
        };
        let projected =
            [turned("q", self.heads), turned("k", self.key_value_heads), project("v", self.key_value_heads)];
        heads.attend_cut(x, projected).linear("o_proj", dense(x.dim(Embed), self.biases[1]))
    }

    fn feed_forward<'g>(&self, x: Stream<'g>) -> Stream<'g> {
        let wide = dense(Feature.of(self.hidden), self.biases[2]);
        let gated = self.function.of(x.linear("gate_proj", wide)) * x.linear("up_proj", wide);
        gated.linear("down_proj", dense(x.dim(Embed), self.biases[2]))
    }

    fn normalised<'g>(&self, name: &str, x: Stream<'g>) -> Stream<'g> {
        x.rms_norm(name, Norm::new(Embed).eps(self.eps))
    }

    /// The weight of the last layer.
    fn head<'g>(&self, words: Table<'g>) -> Table<'g> {
        if self.is_tied {
            words
        } else {
            words.graph().weight("lm_head.weight", (words.dim(Vocab), words.dim(Embed)), INIT)
        }
    }
}

type Table<'g> = Tensor<'g, (Vocab, Embed)>;

const INIT: Init = Init::normal(0.0, 0.02);

fn dense<A: Axis>(outputs: Dim<A>, bias: bool) -> Dense<A> {
    Dense::new(outputs).bias(bias).init(INIT)
}

/// All of Mistral's layers have the window, and Qwen's from a given one on, or as a list says.
fn windows(config: &Settings<'_>, kind: &str, layers: usize) -> Result<Vec<Option<usize>>> {
    let window = if config.has("sliding_window") { config.maybe_size("sliding_window")? } else { Some(4096) };
    if kind == "mistral" {
        return Ok(vec![window; layers]);
    }
    let (window, first) =
        (window.filter(|_| config.raw("use_sliding_window") == true), config.or("max_window_layers", 28)?);
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    ensure!(types.len() == layers, Format, "`layer_types` has {} entries, but there are {layers} layers", types.len());
    let of_layer = |kind: &String| match &**kind {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        _ => {
            bail!(Format, "`layer_types` has `{kind}`, which is not implemented or has no window: choose another model")
        }
    };
    types.iter().map(of_layer).collect()
}

/// A decoder-only language model with rotary positions and a gated feed-forward branch. Gives, at each position, the logits
/// of the next token. The weights have the names of Hugging Face's `LlamaForCausalLM`.
#[track_caller]
pub fn llama<'g>(text: impl Into<Text<'g>>, config: &Llama) -> Tensor<'g, (Batch, Seq, Vocab)> {
    let text = text.into();
    let _caller = text.tokens.graph().for_caller();
    let (x, words) = text.tokens.graph().scope("model", || config.decode(text, None));
    x.linear_with(config.head(words))
}

impl Decoder for Llama {
    fn next_token<'g>(&self, tokens: Tokens<'g>, cache: Cache<'g, Batch, Seq>) -> Tensor<'g, (Batch, Vocab)> {
        let (x, words) = tokens.scope("model", |tokens| self.decode(tokens.into(), Some(cache)));
        x.last(Seq).linear_with(self.head(words))
    }

    fn context(&self) -> usize {
        self.context.min(self.rotary.steady_length())
    }
}
