//! A GRU that tells whether the first token of a sequence of any length is larger than its last.

use slotgrad::data::{Dataset, Draws, Loader, Padded, PaddedBatch, StoredArray};
use slotgrad::metrics::Classification;
use slotgrad::prelude::*;
use slotgrad::session::phase::Kind;

axes!(Batch, Seq, Vocab, Embed, Hidden, Class);

const BATCH: usize = 32;
const LONGEST: usize = 12;
const TOKENS: usize = 6;

struct Classifier<K = Training> {
    session: Session<K>,
    tokens: Input<i64>,
    lengths: Input<i64>,
    labels: Input<i64>,
    logits: Output<(Batch, Class)>,
}

impl<K: Kind> Classifier<K> {
    fn around(session: Session<K>) -> Result<Self> {
        let graph = session.graph();
        let (tokens, lengths, labels) = (graph.input("tokens")?, graph.input("lengths")?, graph.input("labels")?);
        Ok(Self { tokens, lengths, labels, logits: graph.typed_output("logits")?, session })
    }

    /// Two logits for each sequence.
    fn classify(&mut self, batch: &PaddedBatch) -> Result<Vec<f32>> {
        let feed = Feed::new().with(self.tokens, &batch.tokens).with(self.lengths, &batch.lengths);
        Ok(self.session.predict(&feed, self.logits)?.to_vec())
    }
}

impl Classifier {
    fn new(seed: u64) -> Result<Self> {
        let g = GraphBuilder::new();
        let (_, x) = g.index_input("tokens", (Batch.up_to(BATCH), Seq.up_to(LONGEST)));
        let (_, steps) = g.index_input("lengths", (Batch.up_to(BATCH),));
        let (_, y) = g.index_input("labels", (Batch.up_to(BATCH),));
        let x = x.embedding("embed", Vocab.of(TOKENS), Embed.of(8));
        let (_, last) = x.gru("gru", Seq, Recurrence::new(Hidden.of(24)).lengths(steps));
        let scores = last.linear("head", Class.of(2));
        scores.output_named("logits");
        let loss = scores.cross_entropy(Class, y).output();
        Self::around(Session::builder(g.build()?).loss(loss).optimizer(Adam::new(0.02)).seed(seed).build()?)
    }

    fn train(&mut self, loader: &Loader<impl Dataset<Batch = (PaddedBatch, Vec<i64>)>>, epochs: u64) -> Result<()> {
        for batch in (0..epochs).flat_map(|epoch| loader.epoch(epoch)) {
            let (batch, labels) = batch?;
            let feed = Feed::new().with(self.tokens, &batch.tokens).with(self.lengths, &batch.lengths);
            self.session.forward(&feed.with(self.labels, &labels))?.backward()?.clip_norm(1.0).update()?;
        }
        Ok(())
    }
}

fn samples(count: usize) -> (Vec<Vec<i64>>, Vec<i64>) {
    let draws = Draws::new(1, 0);
    let sample = |index| {
        let length = 2 + draws.below(index, 0, LONGEST - 1) as u64;
        let tokens = Vec::from_iter((1..=length).map(|at| draws.below(index, at, TOKENS) as i64));
        let label = i64::from(tokens.first() > tokens.last());
        (tokens, label)
    };
    (0..count).map(sample).unzip()
}

#[test]
fn learns_whatever_the_padding_and_survives_saving() -> Result<()> {
    let (sequences, labels) = samples(800);
    // The padding is a real token too, so a model that read it would give other answers.
    let (train, held_out) = Padded::new(sequences, 0).zip(StoredArray::from(labels).rows::<i64>())?.hold_out(0.2, 0)?;
    let mut model = Classifier::new(0)?;
    model.train(&Loader::new(train, BATCH).shuffle(0), 8)?;

    let alone = model.classify(&Padded::new(vec![vec![2, 1, 4]], 0).all()?)?;
    let padded = model.classify(&Padded::new(vec![vec![2, 1, 4], vec![3; LONGEST]], 0).all()?)?;
    assert!(alone.iter().zip(&padded).all(|(a, b)| (a - b).abs() < 1e-4), "{alone:?} alone, but {padded:?} padded");

    let path = std::env::temp_dir().join(format!("slotgrad-sequences-{}.safetensors", std::process::id()));
    model.session.save(&path)?;
    let mut copy: Classifier<Inference> = Classifier::around(Session::load(&path)?)?;
    std::fs::remove_file(&path)?;

    let mut metrics = Classification::new(2);
    for batch in Loader::new(held_out, BATCH).epoch(0) {
        let (batch, labels) = batch?;
        let scores = model.classify(&batch)?;
        assert_eq!(copy.classify(&batch)?, scores);
        metrics.add(&scores, &labels)?;
    }
    assert!(metrics.accuracy() > 0.9, "accuracy {}", metrics.accuracy());
    Ok(())
}

#[test]
fn its_slips_are_told_with_their_fixes() -> Result<()> {
    let mut model = Classifier::new(0)?;
    let swapped = model.session.graph().typed_output::<(Class, Batch), f32>("logits").unwrap_err();
    assert!(swapped.to_string().ends_with("its axes are not (Class, Batch)"), "{swapped}");
    let tokens = Feed::new().with(model.tokens, &[1; 5]);
    for (feed, fix) in
        [(tokens.clone(), "or also feed one of `lengths`"), (tokens.with(model.lengths, &[2, 3]), "pad the")]
    {
        let error = model.session.predict(&feed, model.logits).unwrap_err();
        assert!(error.to_string().contains(fix), "{error}");
    }
    Ok(())
}
