//! Small models, their data, and comparisons.

use std::ops::Range;

use slotgrad::Error;
use slotgrad::data::{Dataset, Draws};
use slotgrad::distributed::Ranks;
use slotgrad::optim::Optimizer;
use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;
use slotgrad::session::phase::Training;

axes!(pub Batch, pub Feature, pub Hidden, pub Class, pub Seq, pub Embed, pub Head, pub Channel, pub Height, pub Width, pub Row);

pub const BATCH: usize = 11;
pub const SEQ: usize = 3;
pub const WIDTH: usize = 40;
pub const FEATURES: usize = 48;
pub const CLASSES: usize = 5;

pub struct Model {
    pub graph: Graph,
    pub features: Input,
    labels: Input<i64>,
    pub logits: Output<(Batch, Class)>,
    pub loss: Output,
}

type Features<'g> = Tensor<'g, (Batch, Feature)>;

impl Model {
    /// The label 0 is ignored, so that a share's weight is not just its length.
    pub fn new(body: impl for<'g> Fn(Features<'g>) -> Tensor<'g, (Batch, Class)>) -> Self {
        Self::with_term(body, |logits| logits.graph().penalty())
    }

    /// The same with another `term` of the loss.
    pub fn with_term(
        body: impl for<'g> Fn(Features<'g>) -> Tensor<'g, (Batch, Class)>,
        term: impl for<'g> Fn(Tensor<'g, (Batch, Class)>) -> Tensor<'g, ()>,
    ) -> Self {
        let g = GraphBuilder::new();
        let (features, x) = g.input("features", (Batch.up_to(BATCH), Feature.of(FEATURES)));
        let (labels, y) = g.index_input("labels", (Batch.up_to(BATCH),));
        let logits = body(x);
        let (loss, logits) =
            ((logits.cross_entropy(Classes::new(Class).ignore(0), y) + term(logits)).output(), logits.output());
        Self { graph: g.build().unwrap(), features, labels, logits, loss }
    }

    pub fn training(&self, optimizer: impl Optimizer) -> SessionBuilder<Training> {
        Session::builder(self.graph.clone()).loss(self.loss).optimizer(optimizer).device(device())
    }
}

/// One thread of the CPU, or the rank's GPU if `TEST_GPU` is set.
pub fn device() -> Device {
    device_from(Device::builder())
}

pub fn device_from(builder: slotgrad::device::DeviceBuilder) -> Device {
    let (builder, gpu) = (builder.threads(1), Ranks::world().unwrap().local_rank());
    if std::env::var_os("TEST_GPU").is_some() {
        builder.build_cuda(slotgrad::cuda::Options::new(gpu))
    } else {
        builder.build()
    }
    .unwrap()
}

pub fn perceptron() -> Model {
    perceptron_of(9)
}

pub fn perceptron_of(width: usize) -> Model {
    Model::new(|x| {
        let x = x.linear("first", Dense::new(Hidden.of(width)).l2_penalty(0.01)).tanh();
        x.linear("second", Hidden.of(7)).tanh().linear("head", Class.of(CLASSES))
    })
}

pub fn dropping() -> Model {
    Model::new(|x| x.linear("body", Hidden.of(32)).dropout(0.5).linear("head", Class.of(CLASSES)))
}

fn images(x: Features<'_>) -> Tensor<'_, (Batch, Channel, Height, Width)> {
    x.reshape((x.dim(Batch), Channel.of(3), Height.of(4), Width.of(4)))
}

pub fn normed() -> Model {
    Model::new(|x| {
        let (window, filters) = (Window::new((Height, Width), 3).padding(1), Filters::new(Channel.of(4)).bias(false));
        let x = images(x).conv2d("conv", filters, window).batch_norm("first", Channel).tanh();
        let x = x + x.graph().recompute(|| x.conv2d("again", filters, window).batch_norm("second", Channel).tanh());
        x.mean((Height, Width)).linear("head", Class.of(CLASSES))
    })
}

/// Neither its 5 heads nor its 13 hidden features nor its 5 classes divide evenly among 2, 3 or 4 ranks.
pub fn transformer() -> Model {
    Model::new(|x| {
        let x = x.unflatten(Feature, Seq.of(SEQ), Hidden).linear("embed", Embed.of(WIDTH));
        let copy = x.layer_norm("norm1", Embed).replicate();
        let heads = MultiHead::new(Head.of(5), Attend::over(Seq).causal(true)).rotary(100.0);
        let x = x + copy.multi_head_attention("attention", copy, copy, heads).reduction();
        let hidden = x.layer_norm("norm2", Embed).replicate().linear("up", Hidden.of(13)).gelu();
        let x = x + hidden.linear("down", Embed.of(WIDTH)).reduction();
        x.mean(Seq).replicate().linear("head", Class.of(CLASSES)).combine()
    })
}

/// Four residual blocks with no parallel operator. The last layer has the weight of the first.
pub fn unsplit() -> Model {
    Model::new(|x| {
        let table = x.graph().weight("table", (Row.of(16), Embed.of(WIDTH)), Init::normal(0.0, 0.3));
        let x = x.unflatten(Feature, Seq.of(SEQ), Row);
        let mut x = x.argmax(Row).embedding_with(table) + x.linear("embed", Embed.of(WIDTH));
        for layer in 0..2 {
            x = x.scope(format!("layers.{layer}"), |x| {
                let (normed, over) = (x.layer_norm("norm1", Embed), Attend::over(Seq).causal(true));
                let x = x + normed.multi_head_attention(
                    "attention",
                    normed,
                    normed,
                    MultiHead::new(Head.of(5), over).rotary(100.0),
                );
                x + x.layer_norm("norm2", Embed).linear("up", Hidden.of(13)).gelu().linear("down", Embed.of(WIDTH))
            });
        }
        x.mean(Seq).linear_with(table).slice(0, Row.of(CLASSES)).rename(Row, Class)
    })
}

/// Repartition, weights that stay whole, convolutions, grouped heads with a mask, and a block that is computed again.
pub fn assorted() -> Model {
    Model::new(|x| {
        let (g, window) = (x.graph(), Window::new((Height, Width), 3).padding(1));
        let maps = images(x)
            .replicate()
            .conv2d("out", Channel.of(5), window)
            .tanh()
            .avg_pool2d(Window::new((Height, Width), 2));
        let x = maps.conv2d("in", Channel.of(4), window).reduction().flatten((Channel, Height, Width), Feature);
        let x = g.recompute(|| {
            let rows = x.tanh().repartition(Feature).linear("rows", Dense::new(Hidden.of(32)).l2_penalty(0.01));
            let gain = g.weight("gain", (Hidden.of(32),), Init::normal(1.0, 0.1));
            let parts = rows.reduction().repartition(Hidden).sigmoid();
            let parts = parts * gain.broadcast_like(parts);
            parts.combine() + (parts * parts).sum(Hidden).reduction().broadcast_like(rows) * 0.1
        });
        let tokens = x.unflatten(Hidden, Seq.of(2), Embed).replicate();
        let over = Attend::over(Seq).causal(true);
        let heads = MultiHead::new(Head.of(8), over).key_value_heads(4).key_value_bias(true).zero_attention(true);
        let mixed = tokens.multi_head_attention("attention", tokens, tokens, heads).mean(Seq).reduction();
        mixed.replicate().linear("head", Class.of(CLASSES)).combine()
    })
}

/// Seeded samples, each a function of its number.
#[derive(Clone, Copy)]
pub struct Batches(pub usize);

pub struct Samples {
    pub features: Vec<f32>,
    pub labels: Vec<i64>,
}

impl Dataset for Batches {
    type Batch = Samples;

    fn count(&self) -> usize {
        self.0
    }

    fn batch(&self, samples: &[usize], _: Draws) -> Result<Samples> {
        let draws = Draws::new(7, 0);
        let row = |&sample: &usize| (0..FEATURES as u64).map(move |draw| 2.0 * draws.uniform(sample, draw) - 1.0);
        let label = |&sample: &usize| (draws.uniform(sample, 0) * CLASSES as f32) as i64;
        Ok(Samples { features: samples.iter().flat_map(row).collect(), labels: samples.iter().map(label).collect() })
    }
}

/// These `rows` of a step's batch.
pub fn samples(step: usize, rows: Range<usize>) -> Samples {
    Batches(0).batch(&Vec::from_iter(rows.map(|row| step * BATCH + row)), Draws::new(0, 0)).unwrap()
}

impl Samples {
    pub fn feed(&self, model: &Model) -> Feed<'_> {
        Feed::new().with(model.features, &self.features).with(model.labels, &self.labels)
    }
}

/// A rank's rows of a step's batch. The shares differ in length, and each rank's is empty in some steps.
pub fn share(step: usize, ranks: &Ranks) -> Range<usize> {
    let weight = |rank: usize| [3, 1, 0, 5, 2][(step + rank) % 5];
    let start = |rank: usize| {
        BATCH * (0..rank).map(weight).sum::<usize>() / (0..ranks.count()).map(weight).sum::<usize>().max(1)
    };
    start(ranks.rank())..if ranks.rank() + 1 == ranks.count() { BATCH } else { start(ranks.rank() + 1) }
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 2e-5 * expected.abs().max(1.0), "{what}: {found} should be {expected}");
    }
}

/// Asserts that all ranks have these very values.
#[track_caller]
pub fn assert_shared(values: &[f32], what: &str) {
    let world = Ranks::world().unwrap();
    let mut first = Vec::from_iter(values.iter().map(|&value| if world.rank() == 0 { value.into() } else { 0.0 }));
    world.sum(&mut first).unwrap();
    assert!(values.iter().zip(first).all(|(&own, first)| f64::from(own) == first), "{what} differs on {world:?}");
}

/// Asserts that `session` has the weights of `alone` within rounding, and the very same on all ranks.
#[track_caller]
pub fn assert_weights(session: &Session, alone: &Session) {
    for name in alone.weights().names() {
        let values = session.weights().get(&name).unwrap();
        assert_eq!(session.weights().sizes(&name).unwrap(), alone.weights().sizes(&name).unwrap());
        assert_close(&values, &alone.weights().get(&name).unwrap(), &name);
        assert_shared(&values, &name);
    }
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, part: &str) -> Error {
    let error = result.err().unwrap_or_else(|| panic!("no error says `{part}`"));
    assert!(error.to_string().contains(part), "`{part}` is missing from: {error}");
    error
}
