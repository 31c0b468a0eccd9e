//! Lesson 12: saves a trained network, and gives it a new task for which there are only a few pictures.

use std::path::Path;
use std::{env, fs, process};

use slotgrad::checkpoint::{Checkpoints, WeightFile};
use slotgrad::data::{Dataset, ImageBatch, Loader};
use slotgrad::prelude::*;

use crate::claim;
use crate::convolutions::features;
use crate::fashion::{self, Class, Classifier};
use crate::plot::{self, Chart};

/// Trains on the ten kinds of clothes up to this epoch. It goes on from the folder's last checkpoint, if there is one.
fn pretrain(folder: &Path, epochs: u64) -> Result<()> {
    let (loader, validation) =
        (Loader::new(fashion::pictures("train", 0..2400)?, 24).shuffle(0), fashion::validation()?);
    let (graph, classifier) = Classifier::new(|images| images.scope("body", features).linear("head", Class.of(10)))?;
    let mut session = Session::builder(graph).loss(classifier.loss).optimizer(Adam::new(0.005)).build()?;

    let mut checkpoints = Checkpoints::new(folder.join("checkpoints"));
    let done: u64 = checkpoints.resume(&mut session)?.unwrap_or(0);
    println!("pretraining starts after epoch {done}");
    for epoch in done + 1..=epochs {
        classifier.train(&mut session, &loader, epoch)?;
        checkpoints.save(&session, &epoch)?;
        println!("    epoch {epoch}: validation accuracy {:.2}", classifier.score(&mut session, &validation)?.accuracy);
    }
    session.save(folder.join("clothes.safetensors"))
}

/// Labels each picture with the department of a shop that sells it: summer wear, winter wear or sportswear.
fn by_department(mut batch: ImageBatch) -> Result<ImageBatch> {
    const DEPARTMENTS: [i64; 10] = [0, 2, 1, 0, 1, 0, 1, 2, 2, 1];
    batch.labels.iter_mut().for_each(|label| *label = DEPARTMENTS[*label as usize]);
    Ok(batch)
}

/// Learns the departments from 30 pictures, and returns the validation accuracy after every fifth step.
fn learn_departments(pretrained: Option<WeightFile>) -> Result<Vec<f32>> {
    let few = by_department(fashion::pictures("train", 2400..2430)?.all()?)?;
    let validation = by_department(fashion::validation()?)?;
    let (graph, classifier) = Classifier::new(|images| images.scope("body", features).linear("head", Class.of(3)))?;
    let mut session = Session::builder(graph).loss(classifier.loss).optimizer(Adam::new(0.01)).build()?;
    if let Some(file) = pretrained {
        session.load_weights(&file.without("head"))?;
        session.freeze("body")?;
    }

    let mut accuracies = Vec::new();
    for step in 1..=40 {
        session.forward(&classifier.feed(&few))?.backward()?.update()?;
        if step % 5 == 0 {
            accuracies.push(classifier.score(&mut session, &validation)?.accuracy);
        }
    }
    Ok(accuracies)
}

/// Names the first validation picture, with nothing of the model but its file.
fn name_a_picture(file: &Path) -> Result<()> {
    let mut model = Session::load(file)?;
    let (images, logits) = (model.graph().input::<f32>("images")?, model.graph().output::<f32>("logits")?);
    let validation = fashion::validation()?;
    let logits = model.predict(&Feed::new().with(images, &validation.pixels[..28 * 28]), logits)?;
    let guess = (0..10).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).expect("there are classes");
    let truth = validation.labels[0] as usize;
    println!("the saved model says {}, and the label says {}", fashion::NAMES[guess], fashion::NAMES[truth]);
    Ok(())
}

pub fn run() -> Result<String> {
    let folder = env::temp_dir().join(format!("slotgrad-course-{}", process::id()));
    pretrain(&folder, 1)?;
    pretrain(&folder, 3)?;
    let file = folder.join("clothes.safetensors");
    name_a_picture(&file)?;

    let scratch = learn_departments(None)?;
    let tuned = learn_departments(Some(WeightFile::open(&file)?))?;
    println!("validation accuracy from scratch: {:.2}", scratch[7]);
    println!("validation accuracy fine-tuned:   {:.2}", tuned[7]);
    fs::remove_dir_all(folder)?;

    claim(tuned[7] > scratch[7], "fine-tuning does better than training from scratch");
    let steps = Vec::from_iter((1..=8).map(|index| 5.0 * index as f32));
    let mut chart = Chart::new("A new task, from 30 pictures", "step", "validation accuracy");
    chart.line("from scratch", plot::paired(&steps, &scratch));
    chart.line("fine-tuned", plot::paired(&steps, &tuned));
    Ok(plot::picture([chart.draw()]))
}
