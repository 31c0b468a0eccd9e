//! Teaches a pretrained ResNet or ViT the classes of a folder of pictures: a new last layer learns, on a frozen backbone.

#[path = "common/pictures.rs"]
mod pictures;
#[path = "common/run.rs"]
mod run;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use slotgrad::checkpoint::check_writable;
use slotgrad::data::{Augmented, Dataset, Loader};
use slotgrad::metrics::Classification;
use slotgrad::models::{Pretrained, axes::*};
use slotgrad::prelude::*;
use slotgrad::train::{Stop, Trainer};

const BATCH: usize = 16;

/// Teaches a pretrained ResNet or ViT the classes of a folder of pictures.
#[derive(Parser)]
struct Options {
    /// A folder with a folder of pictures for each class, of which a fifth is held out; or with `train` and `val`
    #[arg(long, value_name = "DIR")]
    images: PathBuf,
    /// A model of timm or transformers on the Hugging Face hub, or its folder
    #[arg(long, value_name = "NAME", default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// Where the fine-tuned model goes
    #[arg(long, value_name = "DIR", default_value = "finetuned-resnet")]
    save: PathBuf,
    /// How often to go through the training pictures
    #[arg(long, value_name = "N", default_value = "5")]
    epochs: u64,
    /// The height and width that the pictures are scaled to [default: the model's own]
    #[arg(long, value_name = "N")]
    size: Option<usize>,
    /// The highest learning rate
    #[arg(long, value_name = "RATE", default_value = "1e-2")]
    rate: f32,
    #[command(flatten)]
    run: run::Run,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let (model, seed) = (Pretrained::open(&options.model)?, options.run.seed);
    let framing = options.size.into_iter().fold(model.framing()?, |own, size| own.with_size([size, size]));
    let ((train, held_out), [height, width]) = (pictures::parts(&options.images, framing, seed)?, framing.size());
    let classes = train.whole().classes().to_vec();
    println!(
        "{} pictures for training and {} for validation, of: {}",
        train.count(),
        held_out.count(),
        classes.join(", ")
    );
    let train =
        Loader::new(Augmented::new(train).flip().crop([height, width], height / 16), BATCH).shuffle(seed).prefetch(2);
    let validation = Loader::new(held_out, BATCH).prefetch(2);

    check_writable(options.save.join("model.safetensors"))?;
    let model = model.with_classes(&classes);
    let g = GraphBuilder::new();
    let (images, x) = g.input("images", (Batch.up_to(BATCH), Channel.of(3), Height.of(height), Width.of(width)));
    let (labels, y) = g.index_input("labels", (Batch.up_to(BATCH),));
    let scores = model.classify_pictures(x);
    let (loss, logits) = (scores.cross_entropy(Class, y).output(), scores.output_named("logits"));

    let schedule = Schedule::cosine(options.epochs.saturating_mul(train.batches() as u64), 0.0);
    let training = Session::builder(g.build()?).loss(loss).optimizer(AdamW::new(options.rate)).schedule(schedule);
    let training = training.load(model.weights()).train_only(model.head());
    let mut session = training.seed(seed).device(options.run.device()?).build()?;
    eprintln!("{}", session.summary());

    let validate = |session: &mut Session| {
        let mut metrics = Classification::new(classes.len());
        for batch in validation.epoch(0) {
            let batch = batch?;
            metrics.add(&session.predict(&Feed::new().with(images, &batch.pixels), logits)?, &batch.labels)?;
        }
        Ok(metrics.scores())
    };
    let trainer = options.run.configure(Trainer::for_epochs(options.epochs).validate(validate).restore_best());
    let outcome = trainer.fit(&mut session, &train, |session, batch| {
        let feed = Feed::new().with(images, &batch.pixels).with(labels, &batch.labels);
        session.forward(&feed)?.backward()?.update()
    })?;
    if outcome.stop == Stop::Interrupted {
        return Ok(ExitCode::from(130));
    }

    model.save(&session, &options.save)?;
    println!("saved in {}", options.save.display());
    println!("validation accuracy: {:.4}", validate(&mut session)?.get("accuracy").unwrap_or(f64::NAN));
    Ok(ExitCode::SUCCESS)
}
