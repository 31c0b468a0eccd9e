//! The models of `benchmarks/torch_real.py`, which have the widths that people train.

use slotgrad::models::axes::*;
use slotgrad::models::{self, Gpt2, Llama, ResNet};
use slotgrad::ops::Attend;
use slotgrad::prelude::*;

use super::small::{images, normed_conv};
use super::{Data, Depth, Head, Images, Model, Source, Stream};

axes!(Key);

fn encoder_block<'g>(x: Stream<'g>, is_token: Tensor<'g, (Batch, Seq), bool>) -> Stream<'g> {
    let [q, k, v] = ["q", "k", "v"].map(|name| {
        x.linear(name, x.dim(Embed)).unflatten(Embed, Head.of(12), Depth).permute((Batch, Head, Seq, Depth))
    });
    let over = Attend::over(Key).mask(is_token.rename(Seq, Key));
    let mixed = q.attention(k.rename(Seq, Key), v.rename(Seq, Key), over).permute((Batch, Seq, Head, Depth));
    let branch = mixed.flatten((Head, Depth), Embed).linear("out", x.dim(Embed));
    let x = (x + branch.dropout(0.1)).layer_norm("norm1", Embed);
    let branch = x.linear("up", Feature.of(3072)).gelu().linear("down", x.dim(Embed));
    (x + branch.dropout(0.1)).layer_norm("norm2", Embed)
}

/// Four layers of BERT-base, and the mean of each text's tokens.
pub fn bert(g: Source<'_>) -> Model<'_> {
    const WORDS: usize = 30522;
    let ids = g.tokens((Batch.of(8), Seq.of(128)));
    let (is_token, words) = (ids.not_equal(0), ids.embedding("words", Vocab.of(WORDS), Embed.of(768)));
    let positions = g.graph.weight("positions", (Seq.of(128), Embed.of(768)), Init::normal(0.0, 0.02));
    let mut x = (words + positions.broadcast_like(words)).layer_norm("norm", Embed);
    for block in 0..4 {
        x = x.scope(format!("block{block}"), |x| encoder_block(x, is_token));
    }
    let sums = (x * is_token.to_f32().broadcast_like(x)).sum(Seq);
    let means = sums / is_token.to_f32().sum(Seq).broadcast_like(sums);
    (Data::Padded(WORDS), means.linear("head", Class.of(10)))
}

fn each_token(logits: Tensor<'_, (Batch, Seq, Vocab)>) -> Model<'_> {
    (Data::Tokens(logits.size(Vocab)), logits.flatten((Batch, Seq), Batch).rename(Vocab, Class))
}

pub fn gpt2(g: Source<'_>, [texts, length]: [usize; 2], layers: usize) -> Model<'_> {
    let mut config = Gpt2::small();
    (config.layers, config.dropout) = (layers, 0.0);
    each_token(models::gpt2(g.tokens((Batch.of(texts), Seq.of(length))), &config))
}

pub fn llama(
    g: Source<'_>,
    [texts, length]: [usize; 2],
    [vocabulary, layers, width, hidden, key_heads]: [usize; 5],
) -> Model<'_> {
    let mut config = Llama::smol();
    (config.vocabulary, config.layers, config.width, config.hidden) = (vocabulary, layers, width, hidden);
    (config.heads, config.key_value_heads) = (width / config.depth, key_heads);
    each_token(models::llama(g.tokens((Batch.of(texts), Seq.of(length))), &config))
}

pub fn resnet<'g>(g: Source<'g>, batch: usize, config: &ResNet) -> Model<'g> {
    let (data, x) = images(g, batch, 3, 224);
    (data, models::resnet(x, config))
}

/// EfficientNet's block: widen, filter each channel alone, weigh the channels, and narrow again.
fn inverted_block(x: Images<'_>, channels: usize, size: usize, stride: usize) -> Images<'_> {
    let wide = normed_conv("expand", x, 6 * x.size(Channel), 1, 1).silu();
    let window = Window::new((Height, Width), size).stride(stride).padding(size / 2);
    let each_channel = Filters::new(wide.dim(Channel)).groups(wide.size(Channel)).bias(false);
    let wide = wide.conv2d("depthwise", each_channel, window).batch_norm("norm", Channel).silu();
    let squeezed = wide.mean((Height, Width)).linear("squeeze", Feature.of(x.size(Channel) / 4)).silu();
    let gates = squeezed.linear("excite", wide.dim(Channel)).sigmoid();
    let y = normed_conv("project", wide * gates.broadcast_like(wide), channels, 1, 1);
    if stride == 1 { x + y } else { y }
}

pub fn efficient(g: Source<'_>) -> Model<'_> {
    let (data, x) = images(g, 16, 3, 160);
    let mut x = normed_conv("stem", x, 16, 3, 2).silu();
    let blocks = [(24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 5, 1), (80, 3, 2), (80, 5, 1), (192, 5, 2), (192, 3, 1)];
    for (block, (channels, size, stride)) in blocks.into_iter().enumerate() {
        x = x.scope(format!("block{block}"), |x| inverted_block(x, channels, size, stride));
    }
    (data, x.mean((Height, Width)).linear("head", Class.of(10)))
}

pub fn table(g: Source<'_>) -> Model<'_> {
    const ROWS: usize = 1_000_000;
    let ids = g.tokens((Batch.of(256), Seq.of(32)));
    let x = ids.embedding("table", Vocab.of(ROWS), Embed.of(64)).mean(Seq);
    (Data::Tokens(ROWS), x.linear("fc", Feature.of(128)).relu().linear("head", Class.of(10)))
}
