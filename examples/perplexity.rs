//! Measures how well a language model predicts a text, and so what narrow weights cost it.

#[path = "common/compression.rs"]
mod compression;

use std::path::PathBuf;

use clap::Parser;
use slotgrad::models::Pretrained;
use slotgrad::models::axes::*;
use slotgrad::prelude::*;
use slotgrad::{Error, ErrorKind};

/// Prints a line of JSON with the perplexity of a language model on the start of a text.
#[derive(Parser)]
struct Options {
    /// A model on the Hugging Face hub, its folder, or a GGUF file
    #[arg(long, value_name = "NAME", default_value = "HuggingFaceTB/SmolLM2-135M")]
    model: String,
    /// Rounds the weights to this type, or to so many bits
    #[arg(long, value_enum)]
    compress: Option<compression::Width>,
    /// The text
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// The tokens of each piece of it, which the model sees alone
    #[arg(long, value_name = "N", default_value = "512", value_parser = clap::value_parser!(u16).range(2..))]
    length: u16,
    /// The most pieces to take
    #[arg(long, value_name = "N", default_value = "8")]
    pieces: std::num::NonZeroUsize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (model, length) = (Pretrained::open(&options.model)?, usize::from(options.length));
    let text = model.tokenizer()?.encode(&slotgrad::data::read_text(&options.text)?)?;
    if text.len() < length {
        let message = format!(
            "{} has only {} tokens: give a longer text, or a smaller `--length`",
            options.text.display(),
            text.len()
        );
        return Err(Error::new(ErrorKind::Setting, message));
    }

    let g = GraphBuilder::new();
    let (tokens, x) = g.index_input("tokens", (Batch.of(1), Seq.of(length - 1)));
    let (labels, y) = g.index_input("labels", (Batch.of(1), Seq.of(length - 1)));
    let loss = model.next_tokens(x).cross_entropy(Vocab, y).output();
    let mut session =
        compression::apply(Session::inference(g.build()?).load(model.weights()), options.compress).build()?;

    let mut losses = Vec::new();
    for piece in text.chunks_exact(length).take(options.pieces.get()) {
        let feed = Feed::new().with(tokens, &piece[..length - 1]).with(labels, &piece[1..]);
        losses.push(f64::from(session.predict(&feed, loss)?[0]));
    }
    let perplexity = (losses.iter().sum::<f64>() / losses.len() as f64).exp();
    println!("{}", serde_json::json!({ "perplexity": perplexity, "weight_bytes": session.memory_report().weights }));
    Ok(())
}
