//! Trains a classifier of clothes on Fashion-MNIST. `--help` lists the options.

mod options;
#[path = "../common/run.rs"]
mod run;

use std::process::ExitCode;

use clap::Parser;
use options::{Model, Options};
use slotgrad::checkpoint::check_writable;
use slotgrad::data::{Dataset, LabeledImages, Loader};
use slotgrad::distributed::Ranks;
use slotgrad::prelude::*;
use slotgrad::train::Stop;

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

fn main() -> Result<ExitCode> {
    let (options, world) = (Options::parse(), Ranks::world()?);
    let is_first = world.rank() == 0;
    options.save.iter().filter(|_| is_first).try_for_each(check_writable)?;
    let train =
        Loader::new(LabeledImages::read_idx(&options.data, "train", [28, 28], 10)?, BATCH).shuffle(options.run.seed);
    let test = LabeledImages::read_idx(&options.data, "t10k", [28, 28], 10)?;

    let g = GraphBuilder::new();
    let (images, x) = g.input("images", (Batch.up_to(BATCH), Channel.of(1), Height.of(28), Width.of(28)));
    let (labels, y) = g.index_input("labels", (Batch.up_to(BATCH),));
    let logits = model(options.model, x);
    let (loss, guess) = (logits.cross_entropy(Class, y).output(), logits.argmax(Class).output_named("guess"));

    let steps = options.epochs.saturating_mul(train.batches() as u64);
    let training = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(2e-3)).precision(options.precision());
    let training = training.schedule(Schedule::cosine(steps, 0.0)).seed(options.run.seed).device(options.run.device()?);
    let mut session = training.parallel(options.parallel(world.count())).build()?;
    if is_first {
        eprintln!("{}", session.summary());
        session.strategy().iter().for_each(|strategy| eprintln!("{strategy}"));
    }

    let outcome = options.trainer().fit(&mut session, &train, |session, batch| {
        let feed = Feed::new().with(images, &batch.pixels).with(labels, &batch.labels);
        session.forward(&feed)?.backward()?.update()
    })?;
    if outcome.stop == Stop::Interrupted {
        return Ok(ExitCode::from(130));
    }
    if let Some(file) = &options.save {
        session.save(file)?;
    }

    let (count, mut correct) = (test.count(), [0.0]);
    for batch in Loader::new(test, BATCH).shard(session.ranks()).epoch(0) {
        let batch = batch?;
        let guesses = session.predict(&Feed::new().with(images, &batch.pixels), guess)?;
        correct[0] += guesses.iter().zip(&batch.labels).filter(|(guess, label)| guess == label).count() as f64;
    }
    session.ranks().sum(&mut correct)?;
    if is_first {
        println!("{} of {count} test images are right", correct[0]);
        println!("test accuracy: {:.4}", correct[0] / count as f64);
    }
    Ok(ExitCode::SUCCESS)
}
