//! A new last layer for a model of pictures.

use std::path::PathBuf;
use std::process::ExitCode;

use slotgrad::checkpoint::check_writable;
use slotgrad::data::{Augmented, Dataset, Framing, Loader};
use slotgrad::metrics::Classification;
use slotgrad::models::axes::*;
use slotgrad::onnx::{Dimension, Model};
use slotgrad::prelude::*;
use slotgrad::train::{Stop, Trainer};
use slotgrad::{AnyTensor, Error, ErrorKind};

use crate::{pictures, run};

const BATCH: usize = 16;

#[derive(clap::Args)]
pub struct Options {
    /// A model whose one input is a batch of pictures with three channels
    model: PathBuf,
    /// A folder with a folder of pictures for each class, of which a fifth is held out; or with `train` and `val`
    #[arg(long, value_name = "DIR")]
    images: PathBuf,
    /// Where the fine-tuned model goes
    #[arg(long, value_name = "FILE", default_value = "finetuned.onnx")]
    save: PathBuf,
    /// The value that the new layer reads, as `values` lists it [default: what the model's own last layer reads]
    #[arg(long, value_name = "NAME")]
    features: Option<String>,
    /// Trains the imported weights too, and not only the new layer
    #[arg(long)]
    full: bool,
    /// How often to go through the training pictures
    #[arg(long, value_name = "N", default_value = "5")]
    epochs: u64,
    /// The highest learning rate [default: 0.01, or 0.0001 with --full]
    #[arg(long, value_name = "RATE")]
    rate: Option<f32>,
    /// The height and width of the pictures, unless the model fixes them
    #[arg(long, value_name = "N", default_value = "224")]
    side: usize,
    /// What the model wants subtracted from red, green and blue, which go from 0 to 1. The default is ImageNet's
    #[arg(long, value_name = "X", num_args = 3, default_values_t = [0.485, 0.456, 0.406])]
    mean: Vec<f32>,
    /// What it wants them divided by after that
    #[arg(long, value_name = "X", num_args = 3, default_values_t = [0.229, 0.224, 0.225])]
    deviation: Vec<f32>,
    #[command(flatten)]
    run: run::Run,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if !options.deviation.iter().all(|&own| own > 0.0) {
        return Err(Error::new(ErrorKind::Setting, "each number of --deviation must be above 0"));
    }
    let (mut model, seed) = (Model::open(&options.model)?, options.run.seed);
    let (name, dimensions) = match &Vec::from_iter(model.inputs())[..] {
        [(name, dimensions)] if dimensions.len() == 4 => (name.to_string(), dimensions.clone()),
        _ => {
            let wanted = "one input with a batch, three channels, a height and a width";
            return Err(Error::new(ErrorKind::Size, format!("{}: this needs {wanted}", options.model.display())));
        }
    };
    // Where the file leaves a choice, the batch varies and the pictures have one size.
    let mut sizes = [BATCH, 3, options.side, options.side];
    for (axis, dimension) in dimensions.iter().enumerate() {
        match dimension {
            Dimension::Fixed(size) => sizes[axis] = *size,
            Dimension::Named(name) if axis == 0 => model = model.limit(name, BATCH),
            Dimension::Named(name) => model = model.size(name, sizes[axis]),
        }
    }
    let ([batch, _, height, width], has_fixed_batch) = (sizes, matches!(dimensions[0], Dimension::Fixed(_)));
    let features = options.features.clone().map_or_else(|| model.features(), Ok)?;
    let body = model.outputs([&features]).import()?;

    let (train, held_out) = pictures::parts(&options.images, Framing::new([height, width]), seed)?;
    let classes = train.whole().classes().to_vec();
    println!("{} pictures for training and {} for validation", train.count(), held_out.count());
    let mut train = Loader::new(Augmented::new(train).flip(), batch).shuffle(seed).prefetch(2);
    let mut validation = Loader::new(held_out, batch).prefetch(2);
    if has_fixed_batch {
        (train, validation) = (train.drop_last(), validation.drop_last());
    }

    check_writable(&options.save)?;
    let (g, batch) = (GraphBuilder::new(), if has_fixed_batch { Batch.of(batch) } else { Batch.up_to(batch) });
    let (images, x) = g.input(&name, (batch, Channel.of(3), Height.of(height), Width.of(width)));
    let (labels, y) = g.index_input("labels", (batch,));
    let found = body.graph.call(&g).bind(&name, x).finish().get(&features);
    let scores = pooled(found).linear("new_head", Class.of(classes.len()));
    let (loss, logits) = (scores.cross_entropy(Class, y).output(), scores.output_named("logits"));

    let rate = options.rate.unwrap_or(if options.full { 1e-4 } else { 1e-2 });
    let schedule = Schedule::cosine(options.epochs.saturating_mul(train.batches() as u64), 0.0);
    let training = Session::builder(g.build()?).loss(loss).optimizer(AdamW::new(rate)).schedule(schedule);
    let training = training.load(&body.weights.without("new_head"));
    let training = if options.full { training } else { training.train_only("new_head") };
    let mut session = training.seed(seed).device(options.run.device()?).build()?;
    eprintln!("{}", session.summary());

    let normalized = |pixels: &[f32]| {
        let channels = pixels.chunks(height * width).zip(options.mean.iter().zip(&options.deviation).cycle());
        Vec::from_iter(channels.flat_map(|(own, (mean, deviation))| own.iter().map(move |x| (x - mean) / deviation)))
    };
    let validate = |session: &mut Session| {
        let mut metrics = Classification::new(classes.len());
        for batch in validation.epoch(0) {
            let batch = batch?;
            let pixels = normalized(&batch.pixels);
            metrics.add(&session.predict(&Feed::new().with(images, &pixels), logits)?, &batch.labels)?;
        }
        Ok(metrics.scores())
    };
    let trainer = options.run.configure(Trainer::for_epochs(options.epochs).validate(validate).restore_best());
    let outcome = trainer.fit(&mut session, &train, |session, batch| {
        let pixels = normalized(&batch.pixels);
        session.forward(&Feed::new().with(images, &pixels).with(labels, &batch.labels))?.backward()?.update()
    })?;
    if outcome.stop == Stop::Interrupted {
        return Ok(ExitCode::from(130));
    }

    session.onnx().outputs(["logits"]).save(&options.save)?;
    println!("saved as {}, whose logits are those of: {}", options.save.display(), classes.join(", "));
    println!("validation accuracy: {:.4}", validate(&mut session)?.get("accuracy").unwrap_or(f64::NAN));
    Ok(ExitCode::SUCCESS)
}

/// One vector for each picture. Features of each place, or of each token, are averaged.
fn pooled(features: AnyTensor<'_>) -> Tensor<'_, (Batch, Feature)> {
    match features.tensor_type().map(|own| own.rank()) {
        Some(4) => features.with_axes((Batch, Feature, Height, Width)).mean((Height, Width)),
        Some(3) => features.with_axes((Batch, Seq, Feature)).mean(Seq),
        _ => features.with_axes((Batch, Feature)),
    }
}
