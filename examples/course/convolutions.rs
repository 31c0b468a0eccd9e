//! Lesson 8: filters that are set by hand find edges, and filters that are learned tell clothes apart.

use slotgrad::data::{ImageBatch, Loader};
use slotgrad::prelude::*;

use crate::claim;
use crate::fashion::{self, Batch, Channel, Class, Classifier, Feature, Height, Hidden, Images, Logits, Width};
use crate::plot::{self, Chart};

/// What two filters make of one picture: first all 28 × 28 results of the one, then those of the other.
fn edges(picture: &[f32]) -> Result<Vec<f32>> {
    let g = GraphBuilder::new();
    let x = g.constant((Batch.of(1), Channel.of(1), Height.of(28), Width.of(28)), picture);
    let window = Window::new((Height, Width), 3).padding(1);
    let maps = x.conv2d("edges", Filters::new(Channel.of(2)).bias(false), window).abs().output();

    let mut session = Session::inference(g.build()?).build()?;
    let upright = [[-1.0, 0.0, 1.0], [-1.0, 0.0, 1.0], [-1.0, 0.0, 1.0]];
    let level = [[-1.0, -1.0, -1.0], [0.0, 0.0, 0.0], [1.0, 1.0, 1.0]];
    session.set_weight("edges.weight", [upright, level].as_flattened().as_flattened())?;
    Ok(session.predict(&Feed::new(), maps)?.to_vec())
}

fn dense(images: Images) -> Logits {
    images.flatten((Channel, Height, Width), Feature).linear("hidden", Hidden.of(64)).relu().linear("out", Class.of(10))
}

/// Turns 28 × 28 pixels into 32 × 3 × 3 features.
pub fn features(images: Images<'_>) -> Tensor<'_, (Batch, Feature)> {
    let (window, pool) = (Window::new((Height, Width), 3).padding(1), Window::new((Height, Width), 2));
    let x = images.conv2d("conv1", Channel.of(16), window).relu().max_pool2d(pool);
    let x = x.conv2d("conv2", Channel.of(16), window).relu().max_pool2d(pool);
    let x = x.conv2d("conv3", Channel.of(32), window).relu().max_pool2d(pool);
    x.flatten((Channel, Height, Width), Feature)
}

fn convolutional(images: Images) -> Logits {
    features(images).linear("out", Class.of(10))
}

/// The validation pictures, moved to the right. What leaves the frame on that side comes in on the other.
fn shifted(pixels: usize) -> Result<ImageBatch> {
    let mut batch = fashion::validation()?;
    batch.pixels.chunks_mut(28).for_each(|row| row.rotate_right(pixels));
    Ok(batch)
}

/// Trains the model, and returns its accuracy on the validation pictures when they are moved by 0 to 4 pixels.
fn train(name: &str, model: fn(Images) -> Logits) -> Result<Vec<f32>> {
    let loader = Loader::new(fashion::pictures("train", 0..2500)?, 25).shuffle(0);
    let (graph, classifier) = Classifier::new(model)?;
    let count = graph.parameter_count();
    let settings = Session::builder(graph).loss(classifier.loss).optimizer(Adam::new(0.01));
    let mut session = settings.schedule(Schedule::cosine(380, 0.0).after_warm_up(20)).build()?;
    for epoch in 0..4 {
        classifier.train(&mut session, &loader, epoch)?;
    }
    let accuracies = (0..=4).map(|pixels| Ok(classifier.score(&mut session, &shifted(pixels)?)?.accuracy));
    let accuracies = accuracies.collect::<Result<Vec<f32>>>()?;
    println!(
        "{name:13} {count:5} weights, validation accuracy {:.2}, and moved by 3 pixels {:.2}",
        accuracies[0], accuracies[3]
    );
    Ok(accuracies)
}

pub fn run() -> Result<String> {
    let validation = fashion::validation()?;
    let pictures = Vec::from_iter(validation.pixels.chunks(28 * 28).take(2));
    let maps = [edges(pictures[0])?, edges(pictures[1])?];
    let shown = pictures.iter().zip(&maps).flat_map(|(&picture, maps)| {
        [("picture", picture), ("upright edges", &maps[..28 * 28]), ("level edges", &maps[28 * 28..])]
    });

    let (dense, convolutional) = (train("dense", dense)?, train("convolutional", convolutional)?);
    claim(convolutional[0] > dense[0] - 0.04, "the convolutional network is about as accurate");
    claim(convolutional[3] > dense[3] + 0.05, "the convolutional network suffers less from a shift");
    let mut chart = Chart::new("Moving the pictures", "shift in pixels", "validation accuracy");
    chart.line("dense", plot::paired(&[0.0, 1.0, 2.0, 3.0, 4.0], &dense));
    chart.line("convolutional", plot::paired(&[0.0, 1.0, 2.0, 3.0, 4.0], &convolutional));
    Ok(plot::picture([plot::images("Two filters, set by hand", shown), chart.draw()]))
}
