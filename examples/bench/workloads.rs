//! The models of `benchmarks/torch_step.py`, layer for layer.

use clap::ValueEnum;
use slotgrad::ops::Attend;
use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;
use slotgrad::session::phase::Training;

axes!(Batch, Feature, Class, Channel, Height, Width, Seq, Vocabulary, Embed, Head, Depth);

type Stream<'g> = Tensor<'g, (Batch, Seq, Embed)>;
type Images<'g> = Tensor<'g, (Batch, Channel, Height, Width)>;

#[derive(Clone, Copy, ValueEnum)]
pub enum Name {
    Tiny,
    Mlp,
    Cnn,
    Resnet,
    Gpt,
}

pub struct Workload {
    name: Name,
    graph: Graph,
    data: Data,
    labels: Input<i64>,
    classes: usize,
    loss: Output,
}

enum Data {
    Values(Input),
    Tokens(Input<i64>),
}

pub struct Sample {
    values: Vec<f32>,
    tokens: Vec<i64>,
    labels: Vec<i64>,
}

impl Workload {
    pub fn new(name: Name) -> Result<Self> {
        let g = GraphBuilder::new();
        let (data, logits) = match name {
            Name::Tiny => mlp(&g, 32, &[64]),
            Name::Mlp => mlp(&g, 128, &[512, 256]),
            Name::Cnn => cnn(&g),
            Name::Resnet => resnet(&g),
            Name::Gpt => gpt(&g),
        };
        let (labels, y) = g.index_input("labels", (logits.dim(Batch),));
        let (loss, classes) = (logits.cross_entropy(Class, y).output(), logits.size(Class));
        Ok(Self { name, graph: g.build()?, data, labels, classes, loss })
    }

    pub fn settings(&self) -> SessionBuilder<Training> {
        let settings = Session::builder(self.graph.clone()).loss(self.loss);
        match self.name {
            Name::Tiny => settings.optimizer(Sgd::new(0.01)),
            Name::Mlp | Name::Cnn => settings.optimizer(Adam::new(1e-3)),
            Name::Resnet => settings.optimizer(Sgd::new(0.1).momentum(0.9)),
            Name::Gpt => settings.optimizer(AdamW::new(1e-3)),
        }
    }

    /// Normal values, and uniform tokens and labels.
    pub fn batches(&self, count: u64) -> Result<Vec<Sample>> {
        let sizes = Vec::from_iter(self.graph.inputs().map(|(_, input)| input.count()));
        let draw = |seed, count: usize, init| {
            let g = GraphBuilder::new();
            g.weight("draw", [count], init).output();
            Session::inference(g.build()?).seed(seed).device(Device::interpreter()).build()?.weights().get("draw")
        };
        let indices = |seed, count| {
            Result::<_>::Ok(
                draw(seed, count, Init::uniform(0.0, self.classes as f32))?.iter().map(|&index| index as i64).collect(),
            )
        };
        let sample = |index| {
            let (values, tokens) = match self.data {
                Data::Values(_) => (draw(2 * index, sizes[0], Init::normal(0.0, 1.0))?, Vec::new()),
                Data::Tokens(_) => (Vec::new(), indices(2 * index, sizes[0])?),
            };
            Ok(Sample { values, tokens, labels: indices(2 * index + 1, sizes[1])? })
        };
        (0..count).map(sample).collect()
    }

    pub fn feed<'a>(&self, sample: &'a Sample) -> Feed<'a> {
        let feed = Feed::new().with(self.labels, &sample.labels);
        match self.data {
            Data::Values(input) => feed.with(input, &sample.values),
            Data::Tokens(input) => feed.with(input, &sample.tokens),
        }
    }
}

fn mlp<'g>(g: &'g GraphBuilder, batch: usize, widths: &[usize]) -> (Data, Tensor<'g, (Batch, Class)>) {
    let (input, mut x) = g.input("x", (Batch.of(batch), Feature.of(784)));
    for (index, &width) in widths.iter().enumerate() {
        x = x.linear(format!("fc{index}"), Feature.of(width)).relu();
    }
    (Data::Values(input), x.linear("head", Class.of(10)))
}

/// Channels last, as PyTorch gets them.
fn images(g: &GraphBuilder, channels: usize, side: usize) -> (Data, Images<'_>) {
    let (input, x) = g.input("x", (Batch.of(64), Height.of(side), Width.of(side), Channel.of(channels)));
    (Data::Values(input), x.permute((Batch, Channel, Height, Width)))
}

fn cnn(g: &GraphBuilder) -> (Data, Tensor<'_, (Batch, Class)>) {
    let (data, x) = images(g, 1, 28);
    let (window, pool) = (Window::new((Height, Width), 3).padding(1), Window::new((Height, Width), 2));
    let x = x.conv2d("conv1", Channel.of(32), window).relu().max_pool2d(pool);
    let x = x.conv2d("conv2", Channel.of(64), window).relu().max_pool2d(pool);
    let x = x.flatten((Channel, Height, Width), Feature).linear("fc", Feature.of(128)).relu();
    (data, x.linear("head", Class.of(10)))
}

fn normed_conv<'g>(name: &str, x: Images<'g>, channels: usize, size: usize, stride: usize) -> Images<'g> {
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

fn resnet(g: &GraphBuilder) -> (Data, Tensor<'_, (Batch, Class)>) {
    let (data, x) = images(g, 3, 32);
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

fn gpt(g: &GraphBuilder) -> (Data, Tensor<'_, (Batch, Class)>) {
    let (input, ids) = g.index_input("ids", (Batch.of(16), Seq.of(128)));
    let tokens = ids.embedding("tokens", Vocabulary.of(256), Embed.of(256));
    let mut x =
        tokens + g.weight("positions", (Seq.of(128), Embed.of(256)), Init::normal(0.0, 0.02)).broadcast_like(tokens);
    for block in 0..4 {
        x = x.scope(format!("block{block}"), transformer_block);
    }
    (Data::Tokens(input), x.layer_norm("norm", Embed).linear("head", Class.of(256)).flatten((Batch, Seq), Batch))
}
