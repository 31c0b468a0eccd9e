//! Two small models that together use most kinds of kernel, and their data.

use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;
use slotgrad::session::phase::Training;

use crate::common::*;

axes!(Head, Depth);

pub const LARGEST_BATCH: usize = 24;

pub struct Model {
    pub graph: Graph,
    data: Input,
    labels: Input<i64>,
    pub loss: Output,
    pub logits: Output<(Batch, Class)>,
    sample: usize,
}

pub struct Data(pub Vec<f32>, pub Vec<i64>);

impl Model {
    /// A batch of images is large enough to be uploaded on the second stream.
    pub fn convolutional() -> Self {
        let g = GraphBuilder::new();
        let (data, x) = g.input("x", (Batch.up_to(LARGEST_BATCH), Channel.of(3), Height.of(10), Width.of(10)));
        let window = Window::new((Height, Width), 3).padding(1);
        let x = x.conv2d("stem", Channel.of(6), window).relu().max_pool2d(Window::new((Height, Width), 2));
        let inner =
            x.conv2d("first", Filters::new(Channel.of(6)).bias(false), window).batch_norm("norm1", Channel).relu();
        let x = (inner.conv2d("second", Filters::new(Channel.of(6)).bias(false), window).batch_norm("norm2", Channel)
            + x)
            .relu();
        let logits = x.flatten((Channel, Height, Width), Feature).dropout(0.2).linear("head", Class.of(3));
        let keys = Self::keys(logits);
        Self::new(g, data, keys, 300)
    }

    pub fn attentive() -> Self {
        let g = GraphBuilder::new();
        let (data, x) = g.input("x", (Batch.up_to(LARGEST_BATCH), Seq.of(5), Feature.of(8)));
        let normed = x.layer_norm("norm", Feature);
        let [q, k, v] = ["q", "k", "v"].map(|name| {
            let projected = normed.linear(name, Dense::new(Feature.of(8)).bias(name != "k"));
            projected.unflatten(Feature, Head.of(2), Depth).permute((Batch, Head, Seq, Depth))
        });
        let mixed = q.attention(k, v, Attend::over(Seq).causal(true).dropout(0.1));
        let x =
            x + mixed.permute((Batch, Seq, Head, Depth)).flatten((Head, Depth), Feature).linear("out", Feature.of(8));
        let hidden = x.linear("up", Hidden.of(12));
        let keys = Self::keys(((hidden * 0.5).tanh() * hidden + 1.0).mean(Seq).linear("head", Class.of(3)));
        Self::new(g, data, keys, 40)
    }

    fn keys(logits: Tensor<'_, (Batch, Class)>) -> (Input<i64>, Output, Output<(Batch, Class)>) {
        let (labels, y) = logits.graph().index_input("labels", (Batch.up_to(LARGEST_BATCH),));
        (labels, logits.cross_entropy(Classes::new(Class).ignore(-1), y).output(), logits.output_named("logits"))
    }

    fn new(
        g: GraphBuilder,
        data: Input,
        (labels, loss, logits): (Input<i64>, Output, Output<(Batch, Class)>),
        sample: usize,
    ) -> Self {
        Self { graph: g.build().unwrap(), data, labels, loss, logits, sample }
    }

    pub fn both() -> [Self; 2] {
        [Self::convolutional(), Self::attentive()]
    }

    pub fn settings(&self, device: &Device) -> SessionBuilder<Training> {
        let settings = Session::builder(self.graph.clone()).loss(self.loss).optimizer(AdamW::new(0.01).eps(1e-4));
        settings.group(|name, _| name.ends_with("bias"), Sgd::new(0.05).momentum(0.9)).device(device.clone()).seed(7)
    }

    /// Each sample's class shifts its values, and every seventh is ignored.
    pub fn data(&self, seed: u64, samples: usize) -> Data {
        let labels =
            Vec::from_iter((0..samples as i64).map(|at| if at % 7 == 6 { -1 } else { (at + seed as i64) % 3 }));
        let values = noise(seed, samples * self.sample).into_iter().enumerate();
        Data(
            values.map(|(at, value)| value + f32::from(at % 2 == 0) * (labels[at / self.sample] - 1) as f32).collect(),
            labels,
        )
    }

    pub fn feed<'a>(&self, Data(values, labels): &'a Data) -> Feed<'a> {
        Feed::new().with(self.data, values).with(self.labels, labels)
    }

    pub fn step(&self, session: &mut Session, data: &Data) -> Result<slotgrad::session::Report> {
        session.forward(&self.feed(data))?.backward()?.update()
    }
}
