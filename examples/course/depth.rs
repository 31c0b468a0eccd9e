//! Lesson 7: what it takes to train a network of twenty layers.

use slotgrad::data::Loader;
use slotgrad::prelude::*;

use crate::backpropagation::size;
use crate::claim;
use crate::fashion::{self, Batch, Channel, Class, Classifier, Feature, Height, Hidden, Images, Logits, Width};
use crate::plot::{self, Chart};

const DEPTH: usize = 20;

type Stream<'g> = Tensor<'g, (Batch, Hidden)>;
type Block = fn(Stream) -> Stream;

fn small_weights(x: Stream) -> Stream {
    x.relu().linear("fc", Dense::new(Hidden.of(64)).bias(false).init(Init::normal(0.0, 0.05)))
}

fn kaiming(x: Stream) -> Stream {
    x.relu().linear("fc", Dense::new(Hidden.of(64)).bias(false).init(Init::kaiming_normal()))
}

fn residual(x: Stream) -> Stream {
    x + small_weights(x.layer_norm("norm", Hidden))
}

fn model(images: Images, block: Block) -> Logits {
    let mut x = images.flatten((Channel, Height, Width), Feature).linear("first", Hidden.of(64));
    for depth in 0..DEPTH {
        x = x.scope(format!("h{depth}"), block);
        x.output_named(format!("after{depth}"));
    }
    x.relu().linear("out", Class.of(10))
}

/// The size of each block's result before training, and the validation accuracy after each epoch.
fn try_out(block: Block) -> Result<(Vec<f32>, Vec<f32>)> {
    let (loader, validation) =
        (Loader::new(fashion::pictures("train", 0..1000)?, 50).shuffle(0), fashion::validation()?);
    let (graph, classifier) = Classifier::new(|images| model(images, block))?;
    let mut session = Session::builder(graph).loss(classifier.loss).optimizer(Sgd::new(0.003).momentum(0.9)).build()?;

    let (mut sizes, mut accuracies) = (Vec::new(), Vec::new());
    let batch = loader.epoch(0).next().expect("there are pictures")?;
    for depth in 0..DEPTH {
        let result = session.graph().output::<f32>(&format!("after{depth}"))?;
        sizes.push(size(&session.predict(&classifier.feed(&batch), result)?));
    }
    for epoch in 0..10 {
        classifier.train(&mut session, &loader, epoch)?;
        accuracies.push(classifier.score(&mut session, &validation)?.accuracy);
    }
    Ok((sizes, accuracies))
}

pub fn run() -> Result<String> {
    let mut signal = Chart::new("The signal before training", "block", "size of its result").logarithmic();
    let mut learning = Chart::new("Training", "epoch", "validation accuracy");
    let blocks: [(&str, Block); 3] = [("small weights", small_weights), ("Kaiming", kaiming), ("residual", residual)];
    let mut results = Vec::new();
    for (name, block) in blocks {
        let (sizes, accuracies) = try_out(block)?;
        let (first, last, accuracy) = (sizes[0], sizes[DEPTH - 1], accuracies[9]);
        println!("{name:13}: the signal goes from {first:.1e} to {last:.1e}, and the accuracy reaches {accuracy:.2}");
        signal.line(name, plot::numbered(&sizes));
        learning.line(name, plot::numbered(&accuracies));
        results.push(accuracy);
    }
    claim(results[0] < 0.2 && results[0] < results[1] && results[1] < results[2], "each block beats the one before");
    Ok(plot::picture([signal.draw(), learning.draw()]))
}
