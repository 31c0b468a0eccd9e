//! Lesson 6: three optimizers in a narrow valley, and a schedule for the learning rate.

use slotgrad::data::Loader;
use slotgrad::optim::Optimizer;
use slotgrad::prelude::*;

use crate::claim;
use crate::fashion::{self, Channel, Class, Classifier, Feature, Height, Hidden, Images, Logits, Width};
use crate::plot::{self, Chart};

/// The places that 40 steps visit in a valley that is 50 times as curved across as along. Its lowest point is (0, 0).
fn descend(optimizer: impl Optimizer) -> Result<Vec<[f32; 2]>> {
    let g = GraphBuilder::new();
    let (along, across) = (g.weight("along", (), Init::constant(-4.0)), g.weight("across", (), Init::constant(1.0)));
    let loss = (along.square() + across.square() * 50.0).output();
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(optimizer).build()?;
    let mut path = vec![[-4.0, 1.0]];
    for _ in 0..40 {
        session.forward(&Feed::new())?.backward()?.update()?;
        path.push([session.weights().get("along")?[0], session.weights().get("across")?[0]]);
    }
    Ok(path)
}

fn model(images: Images) -> Logits {
    images.flatten((Channel, Height, Width), Feature).linear("hidden", Hidden.of(64)).relu().linear("out", Class.of(10))
}

/// Trains for 10 epochs of 50 steps, and returns the validation loss after each epoch.
fn train(schedule: Schedule) -> Result<Vec<f32>> {
    let (loader, validation) =
        (Loader::new(fashion::pictures("train", 0..1000)?, 20).shuffle(0), fashion::validation()?);
    let (graph, classifier) = Classifier::new(model)?;
    let mut session =
        Session::builder(graph).loss(classifier.loss).optimizer(Adam::new(0.01)).schedule(schedule).build()?;
    let mut losses = Vec::new();
    for epoch in 0..10 {
        classifier.train(&mut session, &loader, epoch)?;
        losses.push(classifier.score(&mut session, &validation)?.loss);
    }
    Ok(losses)
}

pub fn run() -> Result<String> {
    let paths = [
        ("plain descent", descend(Sgd::new(0.018))?),
        ("momentum", descend(Sgd::new(0.018).momentum(0.7))?),
        ("Adam", descend(Adam::new(0.15))?),
    ];
    let distances = paths.each_ref().map(|(_, path)| path[40][0].hypot(path[40][1]));
    claim(distances[1].max(distances[2]) < distances[0], "momentum and Adam come closer than plain descent");
    let mut panels = Vec::new();
    for ((name, path), distance) in paths.into_iter().zip(distances) {
        println!("{name:13} ends {distance:.3} from the lowest point");
        let mut chart = Chart::new(&format!("The valley, with {name}"), "along", "across");
        chart.line("40 steps", path);
        chart.dots("the lowest point", vec![[0.0, 0.0]]);
        panels.push(chart.draw());
    }

    let constant = train(Schedule::constant())?;
    let scheduled = train(Schedule::cosine(450, 0.0).after_warm_up(50))?;
    println!("validation loss with a constant rate: {:.2}", constant[9]);
    println!("validation loss with the schedule:    {:.2}", scheduled[9]);

    claim(scheduled[9] < constant[9], "the schedule ends with the lower loss");
    let mut chart = Chart::new("Adam on the clothes", "epoch", "validation loss");
    chart.line("constant rate", plot::numbered(&constant));
    chart.line("warm-up and cosine", plot::numbered(&scheduled));
    panels.push(chart.draw());
    Ok(plot::picture(panels))
}
