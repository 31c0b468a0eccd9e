//! Continues a text, or answers a question, with a pretrained language model.

#[path = "common/compression.rs"]
mod compression;
#[path = "common/device.rs"]
mod device;

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use serde_json::json;
use slotgrad::hub::Message;
use slotgrad::models::Pretrained;
use slotgrad::prelude::*;

/// Continues a text with a pretrained language model. A T5 takes the prompt as its source.
#[derive(Parser)]
struct Options {
    /// A model on the Hugging Face hub, its folder, or a GGUF file
    #[arg(long, value_name = "NAME", default_value = "HuggingFaceTB/SmolLM2-135M")]
    model: String,
    /// A folder with LoRA adapters for that model
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Rounds the weights to this type, or to so many bits
    #[arg(long, value_enum)]
    compress: Option<compression::Width>,
    /// What the text starts with
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Takes the prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// An instruction that comes before that message
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value = "64")]
    tokens: usize,
    /// 0 takes the likeliest token, and 1 draws with the model's probabilities [default: the model's own]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draws among so many of the likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draws among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// Where the model runs
    #[arg(long, value_enum, default_value = "cpu")]
    device: device::Kind,
    /// How many threads share the work [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Ends with a line of JSON: the new `tokens`, their `text`, and `tokens_per_second` after the first token
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let model = Pretrained::open(&options.model)?;
    let tokenizer = model.tokenizer()?;
    let messages = options.system.iter().map(Message::system).chain([Message::user(&options.prompt)]);
    let prompt =
        if options.chat { tokenizer.chat(&Vec::from_iter(messages))? } else { tokenizer.encode(&options.prompt)? };

    let adapter = options.adapter.as_ref().map(Lora::open).transpose()?;
    let builder = adapter.iter().fold(model.language_model()?, |builder, lora| builder.lora(lora));
    let session =
        compression::apply(builder, options.compress).device(options.device.device(options.threads)?).build()?;
    let mut generator = model.generator(&session)?.seed(options.seed);
    generator = options.temperature.into_iter().fold(generator, |own, temperature| own.temperature(temperature));
    generator = options.top_k.into_iter().fold(generator, |own, k| own.top_k(k));
    generator = options.top_p.into_iter().fold(generator, |own, p| own.top_p(p));

    let continues = !options.chat && !model.translates();
    let mut pieces = tokenizer.pieces(if continues { &prompt } else { &[] })?;
    // A reader that has seen enough, such as `head`, closes the pipe.
    let show = |text: &str| write!(std::io::stdout(), "{text}").and_then(|()| std::io::stdout().flush()).is_ok();
    show(if continues { &options.prompt } else { "" });
    let (mut tokens, mut times) = (Vec::new(), vec![Instant::now()]);
    for token in generator.stream(&prompt).take(options.tokens) {
        let token = token?;
        tokens.push(token);
        times.push(Instant::now());
        if !show(&pieces.add(token)?) {
            return Ok(());
        }
    }
    show("\n");

    if options.json {
        // The first token's time is that of the prompt, so it counts only if there is no other.
        let timed = &times[usize::from(tokens.len() > 1)..];
        let speed = (timed.len() - 1) as f64 / (timed[timed.len() - 1] - timed[0]).as_secs_f64().max(1e-9);
        let line = json!({ "tokens": tokens, "text": tokenizer.decode(&tokens)?, "tokens_per_second": speed });
        show(&format!("{line}\n"));
    }
    Ok(())
}
