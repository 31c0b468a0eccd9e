//! Lesson 9: attention, written out, learns to look things up in sequences of different lengths.

use slotgrad::data::Draws;
use slotgrad::prelude::*;

use crate::{claim, plot};

axes!(Batch, Query, Key, Depth, Digit);

const LENGTH: usize = 6;
const IGNORED: i64 = -1;

/// Sequences that are padded to `LENGTH`, one after the other.
#[derive(Default)]
struct Sequences {
    digits: Vec<i64>,
    is_real: Vec<bool>,
    answers: Vec<i64>,
}

impl Sequences {
    /// Adds a sequence. The answer for a digit is the next smaller digit in it, or the digit itself if there is none.
    fn push(&mut self, digits: &[i64]) {
        for position in 0..LENGTH {
            let digit = digits.get(position).copied();
            let answer = |digit| digits.iter().copied().filter(|&other| other < digit).max().unwrap_or(digit);
            self.digits.push(digit.unwrap_or(0));
            self.is_real.push(digit.is_some());
            self.answers.push(digit.map_or(IGNORED, answer));
        }
    }

    /// 64 sequences of two to six random digits. Each seed gives others.
    fn random(seed: u64) -> Self {
        let (draws, mut sequences) = (Draws::new(seed, 0), Self::default());
        for sample in 0..64 {
            let length = 2 + sample % (LENGTH - 1);
            sequences.push(&Vec::from_iter((0..length).map(|at| (10.0 * draws.uniform(sample, at as u64)) as i64)));
        }
        sequences
    }
}

type Shares<'g> = Tensor<'g, (Batch, Query, Key)>;

/// For each query, the mean of the values, weighted by how well their keys match it. Also returns those shares.
fn attend<'g>(
    queries: Tensor<'g, (Batch, Query, Depth)>,
    keys: Tensor<'g, (Batch, Key, Depth)>,
    values: Tensor<'g, (Batch, Key, Depth)>,
    is_visible: Tensor<'g, (Batch, Key), bool>,
) -> (Tensor<'g, (Batch, Query, Depth)>, Shares<'g>) {
    let scores = queries.matmul(keys.permute((Batch, Depth, Key))) / (keys.size(Depth) as f32).sqrt();
    let shares = is_visible.broadcast_like(scores).select(scores, f32::NEG_INFINITY).softmax(Key);
    (shares.matmul(values), shares)
}

pub fn run() -> Result<String> {
    let g = GraphBuilder::new();
    let (digits_key, digits) = g.index_input("digits", (Batch.up_to(64), Key.of(LENGTH)));
    let (mask_key, is_real) = g.mask_input("is_real", (Batch.up_to(64), Key.of(LENGTH)));
    let (answers_key, answers) = g.index_input("answers", (Batch.up_to(64), Query.of(LENGTH)));

    let x = digits.embedding("embedding", Digit.of(10), Depth.of(16));
    let queries = x.linear("queries", Depth.of(16)).rename(Key, Query);
    let (keys, values) = (x.linear("keys", Depth.of(16)), x.linear("values", Depth.of(16)));
    let (found, shares) = attend(queries, keys, values, is_real);
    let logits = found.linear("out", Digit.of(10));
    let loss = logits.cross_entropy(Classes::new(Digit).ignore(IGNORED), answers).output();
    let (guesses, shares) = (logits.argmax(Digit).output(), shares.output());

    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.02)).build()?;
    let validation = Sequences::random(0);
    let unseen = Feed::new().with(digits_key, &validation.digits).with(mask_key, &validation.is_real);
    let mut accuracy = 0.0;
    for step in 1..=400 {
        let batch = Sequences::random(step);
        let feed = Feed::new().with(digits_key, &batch.digits).with(mask_key, &batch.is_real);
        session.forward(&feed.with(answers_key, &batch.answers))?.backward()?.update()?;
        if step == 1 || step % 100 == 0 {
            let right =
                session.predict(&unseen, guesses)?.iter().zip(&validation.answers).filter(|(a, b)| a == b).count();
            accuracy = right as f32 / validation.is_real.iter().filter(|&&is_real| is_real).count() as f32;
            println!("step {step:3}: validation accuracy {accuracy:.2}");
        }
    }
    claim(accuracy > 0.97, "the model learns the task");

    let mut example = Sequences::default();
    example.push(&[7, 2, 9, 4]);
    let mut tables = Vec::new();
    for (title, mask) in [("With the mask", example.is_real), ("Without the mask", vec![true; LENGTH])] {
        let feed = Feed::new().with(digits_key, &example.digits).with(mask_key, &mask);
        println!("{title}, {:?} gives {:?}", &example.digits[..4], &session.predict(&feed, guesses)?[..4]);
        tables.push((title, session.predict(&feed, shares)?.to_vec()));
    }

    let names = |role: &str| Vec::from_iter(example.digits.iter().map(|digit| format!("{role} {digit}")));
    Ok(plot::picture(tables.into_iter().map(|(title, shares)| {
        plot::table(title, &names("query")[..4], &names("key"), |query, key| {
            let share = shares[query * LENGTH + key];
            (share, format!("{share:.2}"))
        })
    })))
}
