//! Weights that are rounded to fewer bits.

use slotgrad::ErrorKind;
use slotgrad::checkpoint::{Checkpoints, WeightFile};
use slotgrad::models::axes::*;
use slotgrad::models::{Generator, Llama, llama};
use slotgrad::prelude::*;

use crate::common::{Scratch, assert_fails, values};

const HEAD: &str = "lm_head.weight";
const TEXT: [i64; 41] = {
    let (mut text, mut at) = ([0; 41], 0);
    while at < 41 {
        (text[at], at) = (at as i64 * at as i64 % 37, at + 1);
    }
    text
};

struct Model {
    config: Llama,
    graph: Graph,
    keys: [Input<i64>; 2],
    logits: Output<(Batch, Seq, Vocab)>,
    loss: Output,
}

impl Model {
    /// The rows of its `down_proj` are not whole blocks.
    fn new() -> Self {
        let (g, mut config, sizes) = (GraphBuilder::new(), Llama::smol(), (Batch.of(1), Seq.up_to(40)));
        (config.vocabulary, config.layers, config.width, config.hidden, config.is_tied) = (37, 2, 64, 80, false);
        (config.heads, config.key_value_heads, config.depth) = (4, 2, 16);
        let ((tokens, x), (labels, y)) = (g.index_input("tokens", sizes), g.index_input("labels", sizes));
        let logits = llama(x, &config);
        let (loss, logits) = (logits.cross_entropy(Vocab, y).output(), logits.output_named("logits"));
        Self { config, graph: g.build().unwrap(), keys: [tokens, labels], logits, loss }
    }

    fn feed(&self, length: usize) -> Feed<'static> {
        Feed::new().with(self.keys[0], &TEXT[..length]).with(self.keys[1], &TEXT[1..=length])
    }
}

fn distance(own: &[f32], other: &[f32]) -> f32 {
    let squares = own.iter().zip(other).map(|(own, other)| (own - other).powi(2)).sum::<f32>();
    (squares / other.iter().map(|own| own * own).sum::<f32>()).sqrt()
}

#[test]
fn a_compressed_model_computes_exactly_with_its_rounded_weights() -> Result<()> {
    let (scratch, model) = (Scratch::new(), Model::new());
    let inference = Session::inference(model.graph.clone());
    let whole = inference.clone().seed(1).build()?;
    whole.save(scratch.path("whole"))?;
    let file = WeightFile::open(scratch.path("whole"))?;
    let cases = [
        (Compression::Bf16, 0.52, 3e-3),
        (Compression::F16, 0.52, 4e-4),
        (Compression::EightBits, 0.42, 8e-3),
        (Compression::FourBits, 0.32, 0.1),
    ];
    for (compression, share, error) in cases {
        let mut narrow = inference.clone().load(&file).compress(compression).build()?;
        assert!(
            (narrow.memory_report().weights as f64) < share * whole.memory_report().weights as f64,
            "{compression:?}"
        );
        let found = distance(&narrow.weights().get(HEAD)?, &whole.weights().get(HEAD)?);
        assert!((error / 3.0..error).contains(&found), "{compression:?} is off by {found}");
        assert_eq!(
            values(inference.clone().seed(1).compress(compression).build()?.weights()),
            values(narrow.weights())
        );

        narrow.save(scratch.path("rounded"))?;
        let mut wide = inference.clone().build()?;
        wide.load_weights(&WeightFile::open(scratch.path("rounded"))?)?;
        assert_eq!(values(wide.weights()), values(narrow.weights()));
        for feed in [1, 3, 40].map(|length| model.feed(length)) {
            assert!(distance(&narrow.predict(&feed, model.logits)?, &wide.predict(&feed, model.logits)?) < 1e-5);
        }
        let text = |session| Generator::of(session, model.config.clone())?.temperature(0.0).generate(&TEXT[..5], 12);
        assert_eq!(text(&narrow)?, text(&wide)?);

        narrow.set_weight(HEAD, &[0.5; 37 * 64])?;
        assert!(distance(&narrow.weights().get(HEAD)?, &[0.5; 37 * 64]) < 1e-3);
        if compression != Compression::Bf16 {
            assert_fails(narrow.set_weight(HEAD, &[1e9; 37 * 64]), ErrorKind::NonFinite, &[HEAD, "compress"]);
        }
    }
    Ok(())
}

#[test]
fn adapters_learn_beside_blocks_and_a_checkpoint_keeps_those_small() -> Result<()> {
    let (scratch, model) = (Scratch::new(), Model::new());
    let plain = Session::builder(model.graph.clone()).loss(model.loss).optimizer(Adam::new(0.01));
    plain.clone().build()?.save(scratch.path("whole"))?;
    let adapted = plain.lora(&Lora::new("*q_proj|*up_proj", 2));
    let builder = adapted.clone().load(&WeightFile::open(scratch.path("whole"))?).compress(Compression::FourBits);
    let train = |session: &mut Session| {
        Vec::from_iter(
            (0..5).map(|_| session.forward(&model.feed(40))?.backward()?.update()?.loss()).map(Result::unwrap),
        )
    };

    let (mut first, mut checkpoints) = (builder.clone().build()?, Checkpoints::new(scratch.path("run")));
    let losses = train(&mut first);
    assert!(losses[4] < losses[0], "{losses:?}");
    let path = checkpoints.save(&first, &())?;
    assert!(path.metadata().unwrap().len() < scratch.path("whole").metadata().unwrap().len() * 2 / 3);
    assert_eq!(values(Session::load(&path)?.weights()), values(first.weights()));

    let (mut second, mut wide) = (builder.build()?, adapted.build()?);
    checkpoints.resume::<()>(&mut second)?;
    wide.load_weights(&WeightFile::open(&path)?)?;
    let gradient = |session: &mut Session| {
        session.forward(&model.feed(40))?.backward()?.gradient("model.layers.0.self_attn.q_proj.lora_A.weight")
    };
    assert!(distance(&gradient(&mut second)?, &gradient(&mut wide)?) < 1e-4);
    assert_eq!(train(&mut second), train(&mut first));
    assert_fails(second.unfreeze(HEAD), ErrorKind::Setting, &["held as q4_0", "compress"]);
    Ok(())
}
