//! Lesson 10: a small GPT learns to write very short stories, one character at a time.

use slotgrad::data::{Alphabet, Dataset, Loader};
use slotgrad::prelude::*;

use crate::claim;
use crate::plot::{self, Chart};

axes!(Batch, Seq, Embed, Hidden, Head, Token);

/// The number of characters that the model reads at most.
const CONTEXT: usize = 32;

/// All 216 stories, such as "ann has a red cat. it is red." Each is padded with spaces to `CONTEXT + 1` characters.
fn stories() -> Vec<String> {
    let mut stories = Vec::new();
    for name in ["ann", "bob", "eve", "joe", "max", "sue"] {
        for colour in ["red", "blue", "grey", "pink", "mint", "tan"] {
            for animal in ["cat", "dog", "fox", "hen", "owl", "pig"] {
                stories.push(format!("{:1$}", format!("{name} has a {colour} {animal}. it is {colour}."), CONTEXT + 1));
            }
        }
    }
    stories
}

type Stream<'g> = Tensor<'g, (Batch, Seq, Embed)>;

fn block(x: Stream) -> Stream {
    let normed = x.layer_norm("norm1", Embed);
    let heads = MultiHead::new(Head.of(4), Attend::over(Seq).causal(true));
    let x = x + normed.multi_head_attention("attention", normed, normed, heads);
    x + x.layer_norm("norm2", Embed).linear("up", Hidden.of(64)).gelu().linear("down", x.dim(Embed))
}

fn gpt(tokens: Tensor<'_, (Batch, Seq), i64>, vocabulary: usize) -> Tensor<'_, (Batch, Seq, Token)> {
    let what = tokens.embedding("tokens", Token.of(vocabulary), Embed.of(32));
    let place = tokens.graph().arange(tokens.dim(Seq)).embedding("places", Token.of(CONTEXT), Embed.of(32));
    let mut x = what + place.broadcast_like(what);
    for layer in 0..2 {
        x = x.scope(format!("h{layer}"), block);
    }
    x.layer_norm("norm", Embed).linear("out", Token.of(vocabulary))
}

/// The tokens to read, and for each of them the token that follows it.
fn shift(stories: &[String], alphabet: &Alphabet) -> Result<(Vec<i64>, Vec<i64>)> {
    let (mut tokens, mut next) = (Vec::new(), Vec::new());
    for story in stories {
        let story = alphabet.encode(story)?;
        tokens.extend(&story[..CONTEXT]);
        next.extend(&story[1..]);
    }
    Ok((tokens, next))
}

pub fn run() -> Result<String> {
    let alphabet = Alphabet::of(&stories().concat());
    let (training, validation) = stories().hold_out(0.15, 0)?;
    let (loader, validation) = (Loader::new(training, 16).shuffle(0), validation.all()?);

    let g = GraphBuilder::new();
    let (tokens_key, tokens) = g.index_input("tokens", (Batch.up_to(32), Seq.up_to(CONTEXT)));
    let (next_key, next) = g.index_input("next", (Batch.up_to(32), Seq.up_to(CONTEXT)));
    let logits = gpt(tokens, alphabet.count());
    let loss = logits.cross_entropy(Token, next).output();
    let chances = (-logits.cross_entropy_each(Token, next)).exp().output();
    let (likeliest, drawn) = (logits.last(Seq).argmax(Token).output(), logits.last(Seq).sample(Token).output());

    let settings = Session::builder(g.build()?).loss(loss).optimizer(AdamW::new(0.01));
    let mut session = settings.schedule(Schedule::cosine(340, 0.0).after_warm_up(20)).build()?;
    let (unseen, unseen_next) = shift(&validation, &alphabet)?;
    let unseen = Feed::new().with(tokens_key, &unseen).with(next_key, &unseen_next).size(Seq, CONTEXT);
    let mut losses = Vec::new();
    for epoch in 1..=30 {
        for batch in loader.epoch(epoch) {
            let (tokens, next) = shift(&batch?, &alphabet)?;
            let feed = Feed::new().with(tokens_key, &tokens).with(next_key, &next).size(Seq, CONTEXT);
            session.forward(&feed)?.backward()?.clip_norm(1.0).update()?;
        }
        let loss = session.predict(&unseen, loss)?[0];
        if epoch == 1 || epoch % 10 == 0 {
            println!("epoch {epoch:2}: validation loss {loss:.3}");
        }
        losses.push(loss);
    }

    let mut write = |prompt: &str, choice| {
        let mut story = alphabet.encode(prompt)?;
        while story.len() <= CONTEXT {
            let feed = Feed::new().with(tokens_key, &story).size(Seq, story.len());
            let token = session.predict(&feed, choice)?[0];
            story.push(token);
        }
        alphabet.decode(&story)
    };
    for story in validation.iter().step_by(12) {
        let prompt = &story[..=story.find('.').expect("a story has two sentences")];
        println!("completed: {}", write(prompt, likeliest)?.trim_end());
    }
    for prompt in ["a", "j", "s"] {
        println!("sampled:   {}", write(prompt, drawn)?.trim_end());
    }

    claim(losses[29] < 0.15, "the loss comes close to the least that is possible");
    let mut curve = Chart::new("Training", "epoch", "validation loss");
    curve.line("the GPT", plot::numbered(&losses));
    curve.line("the least possible", [1.0, 30.0].map(|epoch| [epoch, 36f32.ln() / CONTEXT as f32]).to_vec());
    let chances = session.predict(&unseen, chances)?;
    let rows = Vec::from_iter((0..4).map(|row| format!("{} to {}", 8 * row + 2, 8 * row + 9)));
    let story = plot::table("The chance that it gave each character", &rows, &vec![String::new(); 8], |row, column| {
        let at = 8 * row + column;
        (chances[at], validation[0][at + 1..at + 2].to_owned())
    });
    Ok(plot::picture([curve.draw(), story]))
}
