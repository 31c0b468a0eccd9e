//! Generation with a key-value cache, GPT-2's folders, and a ResNet's frozen backbone.

use slotgrad::ErrorKind;
use slotgrad::manager::{DeviceManager, Request};
use slotgrad::models::{Decoder, Generator, Gpt2, ResNet, Sampler, axes::*, gpt2, gpt2_cached, resnet};
use slotgrad::prelude::*;
use slotgrad::session::phase::Inference;

use crate::common::{Scratch, assert_fails, values};

const VOCABULARY: usize = 11;

struct Whole {
    config: Gpt2,
    session: Session<Inference>,
    tokens: Input<i64>,
    logits: Output<(Batch, Seq, Vocab)>,
}

impl Whole {
    fn new(seed: u64) -> Result<Self> {
        Self::with_context(seed, 8)
    }

    fn with_context(seed: u64, context: usize) -> Result<Self> {
        let mut config = Gpt2::small();
        (config.vocabulary, config.context, config.width, config.layers, config.heads) =
            (VOCABULARY, context, 12, 2, 3);
        let g = GraphBuilder::new();
        let (tokens, x) = g.index_input("tokens", (Batch.of(1), Seq.up_to(context)));
        let logits = gpt2(x, &config).output();
        let mut session = Session::inference(g.build()?).seed(seed).build()?;
        // Weights this large make the next token depend on all before it.
        for name in session.weights().names().iter().filter(|name| !name.contains("ln_")) {
            session.set_weight(name, &Vec::from_iter(session.weights().get(name)?.iter().map(|value| value * 40.0)))?;
        }
        Ok(Self { config, session, tokens, logits })
    }

    fn next(&mut self, text: &[i64]) -> Result<Vec<f32>> {
        Ok(self.session.predict(&Feed::new().with(self.tokens, text), self.logits)?[(text.len() - 1) * VOCABULARY..]
            .to_vec())
    }
}

#[test]
fn cached_logits_equal_those_of_the_whole_text() -> Result<()> {
    let (mut whole, text, g) = (Whole::new(0)?, [3, 1, 4, 1, 5, 9, 2], GraphBuilder::new());
    let (tokens, x) = g.index_input("tokens", (Batch.of(1), Seq.up_to(3)));
    let logits = gpt2_cached(x, &whole.config, 7).output();
    let mut cached = Session::inference(g.build()?).weights(whole.session.weights()).build()?;
    for cuts in [[0, 3, 4, 5, 7], [0, 1, 2, 5, 7]] {
        for cut in cuts.windows(2) {
            let own = cached.predict(&Feed::new().with(tokens, &text[cut[0]..cut[1]]), logits)?.to_vec();
            let expected = whole.next(&text[..cut[1]])?;
            assert!(
                own.iter().zip(&expected).all(|(own, expected)| (own - expected).abs() < 1e-4),
                "{own:?} {expected:?}"
            );
        }
        assert_fails(
            cached.predict(&Feed::new().with(tokens, &[0]), logits),
            ErrorKind::Index,
            &["the cache is full", "7"],
        );
        cached.reset_state();
    }
    Ok(())
}

#[test]
fn a_cache_serves_a_model_that_takes_no_positions_from_it() -> Result<()> {
    axes!(Head);
    let values = Vec::from_iter((0..5 * 8).map(|at| (at as f32).sin()));
    for adds_keys in [false, true] {
        let model = |is_cached: bool| {
            let g = GraphBuilder::new();
            let (key, x) = g.input("x", (Batch.of(1), Seq.up_to(5), Embed.of(8)));
            let cache = is_cached.then(|| Cache::new(x.sum(Embed), 9));
            let over = cache.into_iter().fold(Attend::over(Seq).causal(true), Attend::cache);
            let y = x
                .multi_head_attention("attention", x, x, MultiHead::new(Head.of(2), over).zero_attention(adds_keys))
                .output();
            Result::<_>::Ok((Session::inference(g.build()?).seed(0).build()?, key, y))
        };
        let ((mut whole, key, y), (mut cached, new, part)) = (model(false)?, model(true)?);
        let (expected, mut found) = (whole.predict(&Feed::new().with(key, &values), y)?.to_vec(), Vec::<f32>::new());
        for piece in values.chunks(2 * 8) {
            found.extend(cached.predict(&Feed::new().with(new, piece), part)?);
        }
        assert!(
            found.len() == 40 && found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-5),
            "{found:?}"
        );
    }
    Ok(())
}

#[test]
fn a_generator_takes_the_likeliest_token_or_draws_in_proportion() -> Result<()> {
    let (mut whole, mut text, mut first) = (Whole::new(1)?, vec![3, 1], 0);
    while text.len() < 20 {
        first = if text.len() - first > 8 { text.len() - 4 } else { first };
        let logits = whole.next(&text[first..])?;
        text.push((0..VOCABULARY).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as i64);
    }
    let generator = || Generator::new(&whole.session, &whole.config, 100).unwrap();
    assert_eq!(generator().temperature(0.0).generate(&text[..2], 18)?, text[2..]);
    assert_eq!(generator().top_k(1).end_token(text[2]).generate(&text[..2], 18)?, [0; 0]);

    let (mut drawing, mut counts) = (generator().temperature(3.0), [0.0; VOCABULARY]);
    for seed in 0..1000 {
        drawing = drawing.seed(seed);
        counts[drawing.generate(&[3], 1)?[0] as usize] += 1e-3;
    }
    let weights = Vec::from_iter(whole.next(&[3])?.iter().map(|logit| (logit / 3.0).exp()));
    let sum: f32 = weights.iter().sum();
    assert!(
        counts.iter().zip(&weights).all(|(share, weight)| (share - weight / sum).abs() < 0.05),
        "{counts:?} {weights:?}"
    );
    Ok(())
}

#[test]
fn a_batch_and_a_stream_give_what_single_calls_do() -> Result<()> {
    let whole = Whole::with_context(1, 100)?;
    let prompts = [vec![3], Vec::from_iter((0..70).map(|place| place * place % 11)), vec![5, 9, 2]];
    let mut generator = Generator::of(&whole.session, whole.config.clone())?.temperature(0.0).repetition_penalty(3.0);
    let texts = generator.generate_batch(&prompts, 9)?;
    generator = generator.end_token(texts[2][4]);
    let alone = prompts.clone().map(|prompt| generator.generate(&prompt, 9).unwrap());
    assert!(alone[2].len() <= 4 && alone.iter().any(|text| text.len() != alone[2].len()), "{alone:?}");
    assert_eq!(generator.generate_batch(&prompts, 9)?, alone);
    assert_eq!(generator.stream(&prompts[1]).take(9).collect::<Result<Vec<_>>>()?, alone[1]);
    assert_fails(generator.capacity(69).generate(&prompts[1], 1), ErrorKind::Index, &["the cache is full", "69"]);
    Ok(())
}

#[test]
fn top_p_keeps_the_fewest_tokens_that_reach_it() {
    let drawn = |mut sampler: Sampler| {
        let logits = [0.1f32, 0.5, 0.15, 0.25].map(f32::ln);
        Vec::from_iter(std::collections::BTreeSet::from_iter((0..200).map(|_| sampler.choose(&logits, &[]).unwrap())))
    };
    assert_eq!([0.4, 0.7, 0.8].map(|p| drawn(Sampler::new().top_p(p))), [vec![1], vec![1, 3], vec![1, 2, 3]]);
    assert_eq!(drawn(Sampler::new().top_k(2).top_p(0.6)), [1]);
}

#[test]
fn the_manager_keeps_a_cache_for_each_conversation() -> Result<()> {
    let (mut whole, g) = (Whole::new(0)?, GraphBuilder::new());
    let (tokens, x) = g.index_input("tokens", (Batch.of(1), Seq.up_to(3)));
    let logits = whole.config.next_token(x, Cache::new(x, 4)).output();
    let manager = DeviceManager::new(whole.session.device().clone());
    manager.add("model", Session::inference(g.build()?).weights(whole.session.weights()))?;
    let say = |id: Option<u64>, new: &[i64]| -> Result<Vec<f32>> {
        let request = id.into_iter().fold(Request::new().with(tokens, new.to_vec()), Request::conversation);
        Ok(manager.run("model", request)?.wait()?.get(logits)?.to_vec())
    };
    let mut check = |id, new: &[i64], text: &[i64]| {
        let (own, expected) = (say(id, new).unwrap(), whole.next(text).unwrap());
        assert!(own.iter().zip(&expected).all(|(own, expected)| (own - expected).abs() < 1e-4), "{text:?}");
    };
    check(Some(1), &[3, 1], &[3, 1]);
    check(Some(2), &[7], &[7]);
    check(None, &[5], &[5]);
    assert_fails(say(Some(1), &[1, 1, 1]), ErrorKind::Index, &["the cache is full"]);
    check(Some(1), &[4], &[3, 1, 4]);
    manager.end_conversation("model", 1)?;
    check(Some(2), &[2, 2], &[7, 2, 2]);
    check(Some(1), &[4], &[4]);
    Ok(())
}

#[test]
fn each_call_draws_anew_and_a_seed_decides_them_all() -> Result<()> {
    let whole = Whole::new(1)?;
    let calls = |generator: &mut Generator| (0..3).map(|_| generator.generate(&[3], 12)).collect::<Result<Vec<_>>>();
    let mut generator = Generator::new(&whole.session, &whole.config, 8)?.temperature(10.0).seed(5);
    let texts = calls(&mut generator)?;
    assert!(texts[0] != texts[1] && texts[1] != texts[2] && texts[0] != texts[2], "{texts:?}");
    assert_eq!(calls(&mut generator.seed(5))?, texts);
    Ok(())
}

#[test]
fn a_cache_that_grows_keeps_the_text() -> Result<()> {
    let (mut whole, mut first) = (Whole::with_context(1, 140)?, 0);
    let mut generator = Generator::new(&whole.session, &whole.config, 140)?.temperature(0.0);
    let mut text = Vec::from_iter((0..60).map(|position| position * position % VOCABULARY as i64));
    while text.len() < 145 {
        first = if text.len() - first > 140 { text.len() - 70 } else { first };
        let logits = whole.next(&text[first..])?;
        text.push((0..VOCABULARY).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as i64);
    }
    for given in [130, 60] {
        assert_eq!(generator.generate(&text[..given], 145 - given)?, text[given..]);
    }
    Ok(())
}

/// Each token reads and writes the whole of its cache, so the cache's memory counts the work.
#[test]
fn the_cache_follows_the_text_and_not_the_capacity() -> Result<()> {
    let used = |capacity, count| -> Result<usize> {
        let whole = Whole::with_context(0, 1024)?;
        let device = Device::builder().threads(1).build()?;
        let session = Session::inference(whole.session.graph().clone()).seed(0).device(device.clone()).build()?;
        let before = device.memory().used;
        let mut generator = Generator::new(&session, &whole.config, capacity)?;
        generator.generate(&[1], count)?;
        Ok(device.memory().used - before)
    };
    assert_eq!(used(1024, 20)?, used(64, 20)?);
    assert_eq!(used(1024, 100)?, used(128, 100)?);
    assert!(used(1024, 100)? > used(1024, 20)?);
    Ok(())
}

#[test]
fn a_saved_folder_opens_again_and_another_architecture_is_refused() -> Result<()> {
    let (scratch, saved, mut fresh) = (Scratch::new(), Whole::new(0)?, Whole::new(1)?);
    saved.config.save(&saved.session, &scratch.0)?;
    let (config, weights) = Gpt2::open(&scratch.0)?;
    fresh.session.load_weights(&weights)?;
    assert_eq!((config, values(fresh.session.weights())), (saved.config, values(saved.session.weights())));

    // `safetensors.torch.save_model` keeps the first of the tied names, and notes the other.
    let bytes = std::fs::read(scratch.path("model.safetensors"))?;
    let (tied, head) = ("transformer.wte.weight", "lm_head.weight");
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    let tensors = tensors.into_iter().map(|(name, tensor)| (name.replace(tied, head), tensor));
    let notes = [(tied.to_owned(), head.to_owned())].into_iter().collect();
    scratch.write("model.safetensors", safetensors::serialize(tensors, Some(notes)).unwrap());
    let mut tied = Whole::new(1)?;
    tied.session.load_weights(&Gpt2::open(&scratch.0)?.1)?;
    assert_eq!(values(tied.session.weights()), values(saved.session.weights()));

    scratch.write(
        "config.json",
        std::fs::read_to_string(scratch.path("config.json")).unwrap().replace("gelu_new", "mish"),
    );
    assert_fails(Gpt2::open(&scratch.0), ErrorKind::Format, &["config.json", "`activation_function`"]);
    Ok(())
}

#[test]
fn fixed_statistics_stay_as_they_are_in_training() -> Result<()> {
    for is_fixed in [true, false] {
        let mut config = ResNet::resnet20();
        (config.blocks, config.width, config.fixed_statistics) = (vec![1], 2, is_fixed);
        let g = GraphBuilder::new();
        let (images, x) = g.input("images", (Batch.of(1), Channel.of(1), Height.of(2), Width.of(2)));
        let loss = resnet(x, &config).mean_all().output();
        let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).build()?;
        session.forward(&Feed::new().with(images, &[1.0, 2.0, 3.0, 5.0]))?.backward()?.update()?;
        assert_eq!(session.weights().get("layer1.0.bn2.running_var")? == [1.0; 2], is_fixed);
    }
    Ok(())
}
