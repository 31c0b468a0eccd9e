//! The workloads of `benchmarks/torch_step.py`: their models, optimizers and data.

#[path = "real.rs"]
mod real;
#[path = "small.rs"]
mod small;

use clap::ValueEnum;
use slotgrad::models::ResNet;
use slotgrad::models::axes::{Batch, Channel, Class, Embed, Height, Seq, Width};
use slotgrad::prelude::*;
use slotgrad::session::phase::{Inference, Traced, Training};
use slotgrad::session::{Report, SessionBuilder};
use slotgrad::traced::TracedSession;
use slotgrad::{Dims, Element};

axes!(Head, Depth);

type Stream<'g> = Tensor<'g, (Batch, Seq, Embed)>;
type Images<'g> = Tensor<'g, (Batch, Channel, Height, Width)>;
/// What a model reads, and its logits.
type Model<'g> = (Data, Tensor<'g, (Batch, Class)>);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Name {
    /// Layers of BERT-base, on a padded batch
    Bert,
    /// Layers of GPT-2, with its whole vocabulary
    Gpt2,
    Llama,
    Resnet18,
    Resnet50,
    /// All of GPT-2 small, on 16 texts of 1,024 tokens. This and the next two are for GPUs
    Gpt2Full,
    /// Eight layers of the widths of Llama 3.2 1B, on 8 texts of 2,048 tokens
    LlamaFull,
    /// A batch of 256
    Resnet50Full,
    /// Depthwise and squeeze-excite blocks
    Efficient,
    /// An embedding table of a million rows
    Table,
    /// ResNet-18's prediction for one picture
    Predict,
    Tiny,
    Mlp,
    Cnn,
    Resnet,
    Gpt,
    /// Widths that are no multiple of a vector
    Ragged,
    /// A batch of one
    Single,
    /// A long sequence
    Long,
    /// Depthwise and 7×7 convolutions
    Mobile,
    Lstm,
}

pub struct Workload {
    name: Name,
    graph: Graph,
    data: Data,
    /// One of the first two.
    inputs: (Option<Input>, Option<Input<i64>>, Input<i64>),
    classes: usize,
    loss: Output,
}

enum Data {
    Values,
    /// With the size of the vocabulary.
    Tokens(usize),
    /// The same, in texts that fill from a quarter to all of their row, and are padded with 0.
    Padded(usize),
}

/// Where a model gets its data: from inputs, or in a trace from a sample.
#[derive(Clone, Copy)]
struct Source<'g> {
    graph: &'g GraphBuilder,
    sample: Option<&'g Sample>,
}

impl<'g> Source<'g> {
    fn values<D: Dims>(self, dims: D) -> Tensor<'g, D::Shape> {
        self.get("values", dims, |sample| &sample.values)
    }

    fn tokens<D: Dims>(self, dims: D) -> Tensor<'g, D::Shape, i64> {
        self.get("tokens", dims, |sample| &sample.tokens)
    }

    fn get<D: Dims, E: Element>(self, name: &str, dims: D, part: fn(&Sample) -> &[E]) -> Tensor<'g, D::Shape, E> {
        match self.sample {
            Some(sample) => self.graph.constant(dims, part(sample)),
            None => self.graph.typed_input(name, dims).1,
        }
    }
}

pub struct Sample {
    values: Vec<f32>,
    tokens: Vec<i64>,
    labels: Vec<i64>,
}

/// What the model reads, its loss, and the number of its classes.
fn model(name: Name, g: Source<'_>) -> (Data, Tensor<'_, ()>, usize) {
    let (data, logits) = match name {
        Name::Bert => real::bert(g),
        Name::Gpt2 => real::gpt2(g, [4, 256], 4),
        Name::Gpt2Full => real::gpt2(g, [16, 1024], 12),
        Name::Llama => real::llama(g, [2, 512], [8192, 4, 768, 2048, 4]),
        Name::LlamaFull => real::llama(g, [8, 2048], [32000, 8, 2048, 8192, 8]),
        Name::Resnet50Full => real::resnet(g, 256, &ResNet::resnet50()),
        Name::Resnet18 => real::resnet(g, 16, &ResNet::resnet18()),
        Name::Resnet50 => real::resnet(g, 8, &ResNet::resnet50()),
        Name::Efficient => real::efficient(g),
        Name::Table => real::table(g),
        Name::Predict => real::resnet(g, 1, &ResNet::resnet18()),
        Name::Tiny => small::mlp(g, 32, 784, &[64]),
        Name::Mlp => small::mlp(g, 128, 784, &[512, 256]),
        Name::Cnn => small::cnn(g),
        Name::Resnet => small::resnet(g),
        Name::Gpt => small::gpt(g, 16, 128, 4),
        Name::Ragged => small::mlp(g, 100, 301, &[515, 250, 77]),
        Name::Single => small::mlp(g, 1, 784, &[512, 256]),
        Name::Long => small::gpt(g, 1, 2048, 2),
        Name::Mobile => small::mobile(g),
        Name::Lstm => small::lstm(g),
    };
    let labels = g.get("labels", (logits.dim(Batch),), |sample| &sample.labels);
    (data, logits.cross_entropy(Class, labels), logits.size(Class))
}

/// Adds the workload's optimizer to the builder of either kind of session.
macro_rules! optimized {
    ($name:expr, $settings:expr) => {
        match $name {
            Name::Tiny | Name::Table => $settings.optimizer(Sgd::new(0.01)),
            Name::Mlp | Name::Cnn | Name::Ragged | Name::Single | Name::Lstm => $settings.optimizer(Adam::new(1e-3)),
            Name::Resnet
            | Name::Resnet18
            | Name::Resnet50
            | Name::Resnet50Full
            | Name::Mobile
            | Name::Efficient
            | Name::Predict => $settings.optimizer(Sgd::new(0.1).momentum(0.9)),
            Name::Gpt | Name::Long => $settings.optimizer(AdamW::new(1e-3)),
            Name::Bert | Name::Gpt2 | Name::Gpt2Full | Name::Llama | Name::LlamaFull => {
                $settings.optimizer(AdamW::new(1e-4))
            }
        }
    };
}

impl Workload {
    pub fn new(name: Name) -> Result<Self> {
        let g = GraphBuilder::new();
        let (data, loss, classes) = model(name, Source { graph: &g, sample: None });
        let (loss, graph) = (loss.output(), g.build()?);
        let inputs = (graph.input("values").ok(), graph.input("tokens").ok(), graph.input("labels")?);
        Ok(Self { name, graph, data, inputs, classes, loss })
    }

    pub fn parameter_count(&self) -> usize {
        self.graph.parameter_count()
    }

    pub fn settings(&self) -> SessionBuilder<Training> {
        optimized!(self.name, Session::builder(self.graph.clone()).loss(self.loss))
    }

    pub fn inference_settings(&self) -> SessionBuilder<Inference> {
        Session::inference(self.graph.clone()).seed(0)
    }

    /// The loss of a prediction, which stands for its logits.
    pub fn predict(&self, session: &mut Session<Inference>, sample: &Sample) -> Result<f32> {
        Ok(session.predict(&self.feed(sample), self.loss)?[0])
    }

    pub fn traced_settings(&self) -> SessionBuilder<Traced> {
        optimized!(self.name, Session::traced())
    }

    /// A step in which the model is written anew.
    pub fn traced_step(&self, session: &mut TracedSession, sample: &Sample) -> Result<Report> {
        let step = session.trace()?;
        let (_, loss, _) = model(self.name, Source { graph: step.graph(), sample: Some(sample) });
        step.backward(loss)?.update()
    }

    /// Normal values, and uniform tokens and labels.
    pub fn batches(&self, count: u64) -> Result<Vec<Sample>> {
        let sizes = Vec::from_iter(self.graph.inputs().map(|(_, input)| input.count()));
        let draw = |seed, count: usize, init| {
            let g = GraphBuilder::new();
            g.weight("draw", [count], init).output();
            Session::inference(g.build()?).seed(seed).device(Device::interpreter()).build()?.weights().get("draw")
        };
        let indices = |seed, count, bound: usize| {
            let values = draw(seed, count, Init::uniform(0.0, bound as f32))?;
            Result::<_>::Ok(values.iter().map(|&index| (index as usize).min(bound - 1) as i64).collect())
        };
        let sample = |index| {
            let (values, tokens) = match self.data {
                Data::Values => (draw(2 * index, sizes[0], Init::normal(0.0, 1.0))?, Vec::new()),
                Data::Tokens(vocabulary) => (Vec::new(), indices(2 * index, sizes[0], vocabulary)?),
                Data::Padded(vocabulary) => {
                    (Vec::new(), padded(indices(2 * index, sizes[0], vocabulary - 1)?, sizes[1]))
                }
            };
            Ok(Sample { values, tokens, labels: indices(2 * index + 1, sizes[1], self.classes)? })
        };
        (0..count).map(sample).collect()
    }

    pub fn feed<'a>(&self, sample: &'a Sample) -> Feed<'a> {
        let (values, tokens, labels) = self.inputs;
        let feed = values.into_iter().fold(Feed::new(), |feed, input| feed.with(input, &sample.values));
        tokens.into_iter().fold(feed, |feed, input| feed.with(input, &sample.tokens)).with(labels, &sample.labels)
    }
}

/// The lengths of the `texts` rise evenly, so that every batch has the same number of tokens.
fn padded(mut ids: Vec<i64>, texts: usize) -> Vec<i64> {
    let longest = ids.len() / texts;
    for (text, ids) in ids.chunks_mut(longest).enumerate() {
        let length = longest / 4 + (longest - longest / 4) * text / (texts - 1);
        ids.iter_mut().enumerate().for_each(|(place, id)| *id = if place < length { *id + 1 } else { 0 });
    }
    ids
}
