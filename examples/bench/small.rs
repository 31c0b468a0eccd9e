//! The small models of `benchmarks/torch_small.py`, layer for layer.

use slotgrad::models::axes::*;
use slotgrad::ops::Attend;
use slotgrad::prelude::*;

use super::{Data, Depth, Head, Images, Model, Source, Stream};

pub fn mlp<'g>(g: Source<'g>, batch: usize, inputs: usize, widths: &[usize]) -> Model<'g> {
    let mut x = g.values((Batch.of(batch), Feature.of(inputs)));
    for (index, &width) in widths.iter().enumerate() {
        x = x.linear(format!("fc{index}"), Feature.of(width)).relu();
    }
    (Data::Values, x.linear("head", Class.of(10)))
}

/// Channels last, as PyTorch gets them.
pub fn images(g: Source<'_>, batch: usize, channels: usize, side: usize) -> (Data, Images<'_>) {
    let x = g.values((Batch.of(batch), Height.of(side), Width.of(side), Channel.of(channels)));
    (Data::Values, x.permute((Batch, Channel, Height, Width)))
}

pub fn cnn(g: Source<'_>) -> Model<'_> {
    let (data, x) = images(g, 64, 1, 28);
    let (window, pool) = (Window::new((Height, Width), 3).padding(1), Window::new((Height, Width), 2));
    let x = x.conv2d("conv1", Channel.of(32), window).relu().max_pool2d(pool);
    let x = x.conv2d("conv2", Channel.of(64), window).relu().max_pool2d(pool);
    let x = x.flatten((Channel, Height, Width), Feature).linear("fc", Feature.of(128)).relu();
    (data, x.linear("head", Class.of(10)))
}

pub fn normed_conv<'g>(name: &str, x: Images<'g>, channels: usize, size: usize, stride: usize) -> Images<'g> {
    let window = Window::new((Height, Width), size).stride(stride).padding(size / 2);
    x.scope(name, |x| {
        x.conv2d("conv", Filters::new(Channel.of(channels)).bias(false), window).batch_norm("norm", Channel)
    })
}

fn residual(x: Images<'_>, channels: usize) -> Images<'_> {
    let stride = channels / x.size(Channel);
    let body = normed_conv("second", normed_conv("first", x, channels, 3, stride).relu(), channels, 3, 1);
    (body + if stride == 1 { x } else { normed_conv("skip", x, channels, 1, stride) }).relu()
}

pub fn resnet(g: Source<'_>) -> Model<'_> {
    let (data, x) = images(g, 64, 3, 32);
    let mut x = normed_conv("stem", x, 16, 3, 1).relu();
    for block in 0..9 {
        x = x.scope(format!("block{block}"), |x| residual(x, 16 << (block / 3)));
    }
    (data, x.mean((Height, Width)).linear("head", Class.of(10)))
}

fn transformer_block(x: Stream<'_>) -> Stream<'_> {
    let parts = x.layer_norm("norm1", Embed).linear("qkv", Embed.of(3 * 256)).split(Embed, [256; 3]);
    let [q, k, v] = parts.map(|part| part.unflatten(Embed, Head.of(4), Depth).permute((Batch, Head, Seq, Depth)));
    let mixed = q.attention(k, v, Attend::over(Seq).causal(true)).permute((Batch, Seq, Head, Depth));
    let x = x + mixed.flatten((Head, Depth), Embed).linear("out", Embed.of(256));
    x + x.layer_norm("norm2", Embed).linear("up", Feature.of(1024)).gelu_tanh().linear("down", Embed.of(256))
}

pub fn gpt(g: Source<'_>, batch: usize, context: usize, layers: usize) -> Model<'_> {
    let ids = g.tokens((Batch.of(batch), Seq.of(context)));
    let tokens = ids.embedding("tokens", Vocab.of(256), Embed.of(256));
    let mut x = tokens
        + g.graph.weight("positions", (Seq.of(context), Embed.of(256)), Init::normal(0.0, 0.02)).broadcast_like(tokens);
    for block in 0..layers {
        x = x.scope(format!("block{block}"), transformer_block);
    }
    (Data::Tokens(256), x.layer_norm("norm", Embed).linear("head", Class.of(256)).flatten((Batch, Seq), Batch))
}

fn separable(x: Images<'_>, channels: usize, size: usize, stride: usize) -> Images<'_> {
    let window = Window::new((Height, Width), size).stride(stride).padding(size / 2);
    let each_channel = Filters::new(x.dim(Channel)).groups(x.size(Channel)).bias(false);
    let x = x.conv2d("depthwise", each_channel, window).batch_norm("norm", Channel).relu();
    normed_conv("pointwise", x, channels, 1, 1).relu()
}

pub fn mobile(g: Source<'_>) -> Model<'_> {
    let (data, x) = images(g, 16, 3, 96);
    let mut x = normed_conv("stem", x, 32, 7, 2).relu();
    let blocks = [(64, 3, 1), (128, 3, 2), (128, 7, 1), (256, 3, 2), (256, 3, 1), (512, 3, 2)];
    for (block, (channels, size, stride)) in blocks.into_iter().enumerate() {
        x = x.scope(format!("block{block}"), |x| separable(x, channels, size, stride));
    }
    (data, x.mean((Height, Width)).linear("head", Class.of(10)))
}

pub fn lstm(g: Source<'_>) -> Model<'_> {
    let ids = g.tokens((Batch.of(32), Seq.of(50)));
    let x = ids.embedding("tokens", Vocab.of(100), Embed.of(128));
    let (x, ..) = x.lstm("lstm", Seq, Feature.of(256));
    (Data::Tokens(100), x.dropout(0.2).linear("head", Class.of(100)).flatten((Batch, Seq), Batch))
}
