//! Times an imported model beside the same model written by hand, in alternating runs, and prints one line of JSON.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use slotgrad::AnyTensor;
use slotgrad::models::{self, Bert, ResNet, axes::*};
use slotgrad::onnx::Model;
use slotgrad::prelude::*;

/// Times an imported model beside the same model written by hand. `benchmarks/onnx_import.py` makes the files.
#[derive(Parser)]
struct Options {
    kind: Kind,
    file: PathBuf,
    batch: usize,
    threads: usize,
    seconds: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Resnet18,
    Minilm,
}

const SIDE: usize = 224;
const LENGTH: usize = 128;

fn by_hand(kind: Kind, g: &GraphBuilder, batch: Dim<Batch>) -> AnyTensor<'_> {
    if let Kind::Resnet18 = kind {
        let (_, x) = g.input("x", (batch, Channel.of(3), Height.of(SIDE), Width.of(SIDE)));
        return models::resnet(x, &ResNet::resnet18()).erase();
    }
    let mut config = Bert::base();
    (config.width, config.hidden, config.layers) = (384, 1536, 6);
    let [tokens, mask, segments] =
        ["input_ids", "attention_mask", "token_type_ids"].map(|name| g.index_input(name, (batch, Seq.up_to(LENGTH))).1);
    models::bert(tokens, segments, Some(mask.not_equal(0)), &config).0.erase()
}

fn main() -> Result<()> {
    let Options { kind, file, batch, threads, seconds } = Options::parse();
    let (device, g) = (Device::builder().threads(threads).build()?, GraphBuilder::new());
    by_hand(kind, &g, Batch.up_to(batch)).typed::<slotgrad::axis::AnyShape, f32>().output();
    let model = Model::open(file)?.default_limit(LENGTH);
    let first = model.dimensions().remove(0);
    let imported = model.limit(&first, batch).import()?;
    let mut sessions = [
        Session::inference(imported.graph).load(&imported.weights).device(device.clone()).build()?,
        Session::inference(g.build()?).seed(0).device(device).build()?,
    ];

    let pixels = Vec::from_iter((0..batch * 3 * SIDE * SIDE).map(|at| (at as f32).sin()));
    let ones = vec![1i64; batch * LENGTH];
    let (mut times, start) = ([Vec::new(), Vec::new()], Instant::now());
    while times[0].len() < 5 || start.elapsed() < Duration::from_secs(seconds) {
        for (session, times) in sessions.iter_mut().zip(&mut times) {
            let graph = session.graph().clone();
            let feed = graph.inputs().try_fold(Feed::new(), |feed, (name, _)| match kind {
                Kind::Resnet18 => graph.input(name).map(|input| feed.with(input, &pixels)),
                Kind::Minilm => graph.input(name).map(|input| feed.with(input, &ones).sizes(input, &[batch, LENGTH])),
            })?;
            let output = graph.output::<f32>(graph.outputs().next().expect("both have an output").0)?;
            // The first run brings this model's weights back into the caches.
            for is_timed in [false, true, true, true] {
                let before = Instant::now();
                session.predict(&feed, output)?;
                times.extend(is_timed.then(|| before.elapsed()));
            }
        }
    }
    let [imported, by_hand] = times.map(|mut times| {
        times.sort_unstable();
        1e3 * times[times.len() / 2].as_secs_f64()
    });
    println!("{}", serde_json::json!({ "imported_ms": imported, "by_hand_ms": by_hand }));
    Ok(())
}
