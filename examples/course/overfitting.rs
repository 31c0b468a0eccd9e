//! Lesson 5: a network learns a few pictures by heart, and validation data shows it.

use slotgrad::data::{Dataset, Loader};
use slotgrad::prelude::*;

use crate::claim;
use crate::fashion::{self, Channel, Class, Classifier, Feature, Height, Hidden, Images, Logits, Score, Width};
use crate::plot::{self, Chart};

fn model(images: Images, dropout: f32) -> Logits {
    let pixels = images.flatten((Channel, Height, Width), Feature).dropout(dropout);
    let hidden = pixels.linear("hidden", Hidden.of(128)).relu().dropout(dropout);
    hidden.linear("out", Class.of(10))
}

/// A trained model, with its scores after each epoch.
struct Run {
    classifier: Classifier,
    session: Session,
    training: Vec<Score>,
    validation: Vec<Score>,
}

fn train(dropout: f32, weight_decay: f32) -> Result<Run> {
    let loader = Loader::new(fashion::pictures("train", 0..400)?, 20).shuffle(0);
    let (seen, unseen) = (loader.dataset().all()?, fashion::validation()?);
    let (graph, classifier) = Classifier::new(|images| model(images, dropout))?;
    let optimizer = Sgd::new(0.1).weight_decay(weight_decay);
    let mut session = Session::builder(graph).loss(classifier.loss).optimizer(optimizer).build()?;

    let (mut training, mut validation) = (Vec::new(), Vec::new());
    for epoch in 0..100 {
        classifier.train(&mut session, &loader, epoch)?;
        training.push(classifier.score(&mut session, &seen)?);
        validation.push(classifier.score(&mut session, &unseen)?);
    }
    Ok(Run { classifier, session, training, validation })
}

pub fn run() -> Result<String> {
    let (plain, regularised) = (train(0.0, 0.0)?, train(0.3, 0.002)?);
    let mut panels = Vec::new();
    for (name, run) in [("plain", &plain), ("regularised", &regularised)] {
        for epoch in [10, 100] {
            let (seen, unseen) = (run.training[epoch - 1], run.validation[epoch - 1]);
            print!("{name:11} epoch {epoch:3}: training loss {:.2}, accuracy {:.2}; ", seen.loss, seen.accuracy);
            println!("validation loss {:.2}, accuracy {:.2}", unseen.loss, unseen.accuracy);
        }
        let mut chart = Chart::new(&format!("The {name} network"), "epoch", "loss");
        for (name, scores) in [("training", &run.training), ("validation", &run.validation)] {
            chart.line(name, plot::numbered(&Vec::from_iter(scores.iter().map(|score| score.loss))));
        }
        panels.push(chart.draw());
    }
    let least = plain.validation.iter().map(|score| score.loss).fold(f32::MAX, f32::min);
    claim(plain.training[99].accuracy > 0.99 && plain.validation[99].loss > least + 0.1, "the plain network overfits");
    claim(regularised.validation[99].loss < plain.validation[99].loss, "regularisation lowers the validation loss");

    // The choice is made on the validation set. Only then is the test set opened, and only once.
    let mut best = if regularised.validation[99].loss < plain.validation[99].loss { regularised } else { plain };
    let test = best.classifier.score(&mut best.session, &fashion::pictures("t10k", 0..500)?.all()?)?;
    println!("the chosen network: test loss {:.2}, accuracy {:.2}", test.loss, test.accuracy);

    let some = fashion::validation()?;
    let names = some.labels.iter().map(|&label| fashion::NAMES[label as usize]);
    panels.push(plot::images("Six of the pictures", names.zip(some.pixels.chunks(28 * 28)).take(6)));
    Ok(plot::picture(panels))
}
