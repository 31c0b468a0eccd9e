//! The models of `benchmarks/torch_step.py`, layer for layer.

use clap::ValueEnum;
use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;
use slotgrad::session::phase::Training;

axes!(Batch, Feature, Class, Channel, Height, Width);

type Images<'g> = Tensor<'g, (Batch, Channel, Height, Width)>;

#[derive(Clone, Copy, ValueEnum)]
pub enum Name {
    Tiny,
    Mlp,
    Cnn,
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
}

pub struct Sample {
    values: Vec<f32>,
    labels: Vec<i64>,
}

impl Workload {
    pub fn new(name: Name) -> Result<Self> {
        let g = GraphBuilder::new();
        let (data, logits) = match name {
            Name::Tiny => mlp(&g, 32, &[64]),
            Name::Mlp => mlp(&g, 128, &[512, 256]),
            Name::Cnn => cnn(&g),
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
        }
    }

    /// Normal values and uniform labels.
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
            Ok(Sample {
                values: draw(2 * index, sizes[0], Init::normal(0.0, 1.0))?,
                labels: indices(2 * index + 1, sizes[1])?,
            })
        };
        (0..count).map(sample).collect()
    }

    pub fn feed<'a>(&self, sample: &'a Sample) -> Feed<'a> {
        let feed = Feed::new().with(self.labels, &sample.labels);
        match self.data {
            Data::Values(input) => feed.with(input, &sample.values),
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
