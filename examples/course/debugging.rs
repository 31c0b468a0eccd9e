//! Lesson 11: programs that compile and do not learn, and how to find out why.

use slotgrad::data::{Dataset, Loader};
use slotgrad::prelude::*;

use crate::claim;
use crate::fashion::{self, Channel, Class, Classifier, Feature, Height, Hidden, Images, Logits, Width};
use crate::plot::{self, Chart};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Nothing,
    TinyRate,
    DeadUnits,
    WrongLabels,
}

fn model(images: Images) -> Logits {
    images.flatten((Channel, Height, Width), Feature).linear("hidden", Hidden.of(32)).relu().linear("out", Class.of(10))
}

/// Diagnoses a program with this fault, and then trains it anyway. Returns its training loss in each epoch.
fn examine(fault: Fault) -> Result<Vec<f32>> {
    let (graph, classifier) = Classifier::new(model)?;
    let rate = if fault == Fault::TinyRate { 1e-6 } else { 3e-3 };
    let settings = Session::builder(graph).loss(classifier.loss).optimizer(Adam::new(rate));
    // Without this `allow`, the session would notice the wrong labels in the second epoch, and warn of them.
    let mut session = settings.allow(Lint::ChangingLabels).build()?;
    if fault == Fault::DeadUnits {
        session.set_weight("hidden.bias", &[-5.0; 32])?;
    }
    let pictures = fashion::pictures("train", 0..500)?.map_batches(move |mut batch| {
        if fault == Fault::WrongLabels {
            batch.labels.reverse();
        }
        Ok(batch)
    });
    let loader = Loader::new(pictures, 20).shuffle(0);

    let batch = loader.epoch(0).next().expect("there are pictures")?;
    let diagnosis = session.diagnose(&classifier.feed(&batch))?;
    let symptom = diagnosis.findings().first().map(|finding| finding.symptom);
    println!("{fault:?}: the first loss is {:.2}, and the first finding is {symptom:?}", diagnosis.first_loss());

    let losses = (0..8).map(|epoch| classifier.train(&mut session, &loader, epoch)).collect::<Result<Vec<f32>>>()?;
    let accuracy = classifier.score(&mut session, &fashion::validation()?)?.accuracy;
    println!("    after training, the loss is {:.2}, and the validation accuracy is {accuracy:.2}", losses[7]);
    claim((accuracy > 0.5) == (fault == Fault::Nothing), "each fault stops the learning");
    Ok(losses)
}

pub fn run() -> Result<String> {
    let (graph, classifier) = Classifier::new(|images| model(images).relu())?;
    if let Err(warning) =
        Session::builder(graph).loss(classifier.loss).optimizer(Adam::new(3e-3)).deny_warnings().build()
    {
        println!("{warning}\n");
    }

    let mut chart = Chart::new("Three faults that look alike", "epoch", "training loss");
    for fault in [Fault::Nothing, Fault::TinyRate, Fault::DeadUnits, Fault::WrongLabels] {
        chart.line(&format!("{fault:?}"), plot::numbered(&examine(fault)?));
    }
    Ok(plot::picture([chart.draw()]))
}
