//! What the lessons on pictures of clothes share. docs/course/05_overfitting.md explains it.

use std::ops::Range;

use slotgrad::data::{Dataset, ImageBatch, LabeledImages, Loader};
use slotgrad::metrics::Classification;
use slotgrad::prelude::*;

axes!(pub Batch, pub Channel, pub Height, pub Width, pub Feature, pub Hidden, pub Class);

pub type Images<'g> = Tensor<'g, (Batch, Channel, Height, Width)>;
pub type Logits<'g> = Tensor<'g, (Batch, Class)>;

/// The names of the classes, in the order of their labels.
pub const NAMES: [&str; 10] =
    ["T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"];

/// Some of the 3,000 pictures of the part "train", or of the 500 of the part "t10k", which is the test set.
pub fn pictures(part: &str, range: Range<usize>) -> Result<impl Dataset<Batch = ImageBatch> + use<>> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/fashion_mnist/sample");
    LabeledImages::read_idx(folder, part, [28, 28], 10)?.subset(range)
}

/// The last 500 pictures of the part "train". No lesson trains on them.
pub fn validation() -> Result<ImageBatch> {
    pictures("train", 2500..3000)?.all()
}

/// The keys of a graph that classifies pictures.
pub struct Classifier {
    pub images: Input,
    pub labels: Input<i64>,
    pub logits: Output<(Batch, Class)>,
    pub loss: Output,
}

impl Classifier {
    /// Builds the graph around a model.
    pub fn new(model: impl Fn(Images) -> Logits) -> Result<(Graph, Self)> {
        let g = GraphBuilder::new();
        let (images, x) = g.input("images", (Batch.up_to(500), Channel.of(1), Height.of(28), Width.of(28)));
        let (labels, y) = g.index_input("labels", (Batch.up_to(500),));
        let logits = model(x);
        let (loss, logits) = (logits.cross_entropy(Class, y).output(), logits.output_named("logits"));
        Ok((g.build()?, Self { images, labels, logits, loss }))
    }

    pub fn feed<'a>(&self, batch: &'a ImageBatch) -> Feed<'a> {
        Feed::new().with(self.images, &batch.pixels).with(self.labels, &batch.labels)
    }

    /// Trains for one epoch, and returns the mean loss of its steps.
    pub fn train(
        &self,
        session: &mut Session,
        loader: &Loader<impl Dataset<Batch = ImageBatch>>,
        epoch: u64,
    ) -> Result<f32> {
        let mut total = 0.0;
        for batch in loader.epoch(epoch) {
            total += session.forward(&self.feed(&batch?))?.backward()?.update()?.loss()?;
        }
        Ok(total / loader.batches() as f32)
    }

    /// Measures the model on these pictures, and changes no weight.
    pub fn score(&self, session: &mut Session, batch: &ImageBatch) -> Result<Score> {
        let logits = session.predict(&Feed::new().with(self.images, &batch.pixels), self.logits)?;
        let mut metrics = Classification::new(logits.len() / batch.labels.len());
        metrics.add(&logits, &batch.labels)?;
        Ok(Score { loss: metrics.cross_entropy() as f32, accuracy: metrics.accuracy() as f32 })
    }
}

#[derive(Clone, Copy)]
pub struct Score {
    pub loss: f32,
    pub accuracy: f32,
}
