//! Trains a classifier of clothes on Fashion-MNIST. `--help` lists the options.

mod options;

use clap::Parser;
use options::{Model, Options};
use slotgrad::data::LabelledImages;
use slotgrad::prelude::*;

axes!(Batch, Channel, Height, Width, Feature, Hidden, Class);

const BATCH: usize = 64;

fn model<'g>(kind: Model, mut x: Tensor<'g, (Batch, Channel, Height, Width)>) -> Tensor<'g, (Batch, Class)> {
    if kind == Model::Cnn {
        let (window, pool) = (Window::new((Height, Width), 3).padding(1), Window::new((Height, Width), 2));
        x = x.conv2d("conv1", Channel.of(32), window).relu().max_pool2d(pool);
        x = x.conv2d("conv2", Channel.of(64), window).relu().max_pool2d(pool);
    }
    let features = x.flatten((Channel, Height, Width), Feature);
    features.linear("fc1", Hidden.of(256)).relu().linear("fc2", Class.of(10))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let train = LabelledImages::read_idx(&options.data, "train", [28, 28], 10)?;
    let test = LabelledImages::read_idx(&options.data, "t10k", [28, 28], 10)?;

    let g = GraphBuilder::new();
    let (images, x) = g.input("images", (Batch.up_to(BATCH), Channel.of(1), Height.of(28), Width.of(28)));
    let (labels, y) = g.index_input("labels", (Batch.up_to(BATCH),));
    let logits = model(options.model, x);
    let (loss, guess) = (logits.cross_entropy(Class, y).output(), logits.argmax(Class).output());

    let steps = options.epochs.saturating_mul(train.count().div_ceil(BATCH) as u64);
    let training = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(2e-3));
    let mut session =
        training.schedule(Schedule::cosine(steps, 0.0)).seed(options.seed).device(options.device()?).build()?;

    for epoch in 0..options.epochs {
        let mut progress = options.progress(epoch, train.count());
        for batch in train.shuffled_batches(BATCH, options.seed, epoch) {
            let feed = Feed::new().with(images, &batch.pixels).with(labels, &batch.labels);
            let report = session.forward(&feed)?.backward()?.update()?;
            progress.add(batch.labels.len(), report.loss()?);
        }
        progress.finish();
    }

    let mut correct = 0;
    for batch in test.batches(BATCH) {
        let guesses = session.predict(&Feed::new().with(images, &batch.pixels), guess)?;
        correct += guesses.iter().zip(&batch.labels).filter(|(guess, label)| guess == label).count();
    }
    println!("{correct} of {} test images are right", test.count());
    println!("test accuracy: {:.4}", correct as f64 / test.count() as f64);
    Ok(())
}
