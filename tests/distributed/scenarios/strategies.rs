//! Sharded weights, pipelines and strategies for unchanged models give the results of one process, in less memory.

use std::time::Duration;

use slotgrad::ErrorKind;
use slotgrad::cost::{CostModel, Hardware, Link, Machine};
use slotgrad::distributed::{Ranks, Split, Strategy};
use slotgrad::prelude::*;

use super::models::{
    self, BATCH, Batch, Class, Hidden, Model, assert_close, assert_fails, assert_weights, samples, share,
};
use super::steps::{Normalised, adam, compare, compare_with, mean_share};

pub fn sharded_weights_match_one_process() -> Result<()> {
    let (model, count) = (models::unsplit(), Ranks::world()?.count());
    let [mut session, mut alone] = compare(&model, model.training(adam()), Parallel::data().shard_weights())?;
    let (own, whole) = (session.memory_report(), alone.memory_report());
    for (own, whole) in
        [(own.weights, whole.weights), (own.gradients, whole.gradients), (own.optimizer_state, whole.optimizer_state)]
    {
        assert!(
            mean_share(own, whole)? < 0.06 + 1.0 / count as f64,
            "each of {count} ranks has {own} of {whole} bytes"
        );
    }
    for each in [&mut session, &mut alone] {
        each.freeze("layers.0")?;
        each.set_weight("embed.weight", &[0.25; 16 * models::WIDTH])?;
        each.forward(&samples(0, 0..BATCH).feed(&model))?.backward()?.update()?;
    }
    assert_weights(&session, &alone);

    let model = models::normed();
    compare(&model, model.training(adam()), Parallel::data().shard_weights().shard_optimizer().sync_batch_norm())?;
    assert_fails(model.training(Normalised).parallel(Parallel::data().shard_weights()).build(), "element by element");
    // A mean over a mask, which some ranks' shares leave empty, must still let those ranks run backward.
    let masked = Model::with_term(
        |x| x.linear("body", Hidden.of(9)).tanh().linear("head", Class.of(models::CLASSES)),
        |logits| {
            let mask = logits.detach().greater(0.6).to_f32();
            (logits * mask).sum_all() / (mask.sum_all() + 1e-3)
        },
    );
    compare(&masked, masked.training(Sgd::new(0.01)), Parallel::data().shard_weights()).map(drop)
}

pub fn a_pipeline_matches_one_process() -> Result<()> {
    let (model, count) = (models::unsplit(), Ranks::world()?.count());
    let [mut session, mut alone] = compare(&model, model.training(adam()), Parallel::pipeline(count))?;
    assert_eq!(mean_share(session.memory_report().weights, alone.memory_report().weights)? * count as f64, 1.0);
    // The first stage then has nothing to learn, and no backward.
    for each in [&mut session, &mut alone] {
        ["table", "embed", "layers.0"].into_iter().try_for_each(|scope| each.freeze(scope))?;
        each.forward(&samples(0, 0..BATCH).feed(&model))?.backward()?.update()?;
    }
    assert_weights(&session, &alone);
    let serving = Session::inference(model.graph.clone()).device(session.device().clone()).weights(session.weights());
    let (mut serving, feed, mut logits) =
        (serving.parallel(Parallel::pipeline(count)).build()?, samples(5, 0..7), [0.0; 35]);
    serving.predict_into(&feed.feed(&model), model.logits, &mut logits)?;
    assert_close(&logits, &alone.predict(&feed.feed(&model), model.logits)?, "a prediction");

    // Each weight is whole on its stage, so any optimizer will do.
    let stages = if count == 4 { 2 } else { count };
    let model = models::perceptron();
    compare_with(
        &model,
        model.training(Normalised),
        model.training(Normalised).parallel(Parallel::pipeline(stages)),
        3,
    )?;
    compare(
        &model,
        model.training(adam()),
        Parallel::pipeline(stages).micro_batches(3).shard_weights().shard_optimizer(),
    )?;
    compare(&model, model.training(adam()), Parallel::data().micro_batches(2)).map(drop)
}

pub fn a_pipeline_gives_outputs_accumulates_and_skips_a_bad_batch() -> Result<()> {
    let (g, stages) = (GraphBuilder::new(), Ranks::world()?.count());
    let (input, x) = g.input("x", (Batch.up_to(BATCH), models::Feature.of(models::FEATURES)));
    let early = x.linear("0", Hidden.of(6)).tanh();
    let late = (1..4).fold(early, |x, layer| x.linear(layer.to_string(), Hidden.of(6)).tanh());
    let (loss, rows, mean) = (late.square().mean_all().output(), early.output(), early.mean(Batch).output());
    let (positive, mixed) = (late.greater(0.0).to_i64().sum_all().output(), late.softmax(Batch).output());
    let settings = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).device(models::device());
    let (mut alone, mut session) = (settings.clone().build()?, settings.parallel(Parallel::pipeline(stages)).build()?);
    let data = samples(0, 0..BATCH).features;
    let feed = |rows: std::ops::Range<usize>| {
        Feed::new().with(input, &data[rows.start * models::FEATURES..rows.end * models::FEATURES])
    };

    let (found, expected) = (session.forward(&feed(0..7))?, alone.forward(&feed(0..7))?);
    assert_close(&[found.loss()?], &[expected.loss()?], "the loss");
    assert_close(&found.get(rows)?, &expected.get(rows)?, "rows");
    assert_close(&found.get(mean)?, &expected.get(mean)?, "a mean");
    assert_eq!((found.get(rows)?.sizes(), found.scalar(positive)?), (&[7, 6][..], expected.scalar(positive)?));
    assert_fails(found.get(mixed), "compute it with `evaluate`");
    let [found, expected] = [found, expected].map(|step| step.backward()?.accumulate(&feed(7..BATCH))?.backward());
    let (found, expected) = (found?, expected?);
    assert_close(&found.gradient("0.weight")?, &expected.gradient("0.weight")?, "a gradient");
    assert_close(&[found.update()?.loss()?], &[expected.update()?.loss()?], "the loss");
    assert_close(
        &session.predict(&feed(0..BATCH), mixed)?,
        &alone.predict(&feed(0..BATCH), mixed)?,
        "a softmax over the batch",
    );

    let bad = Feed::new().with(input, &[f32::NAN; models::FEATURES]);
    assert_eq!(
        assert_fails(session.forward(&bad).and_then(|step| step.backward()), "NaN").kind(),
        ErrorKind::NonFinite
    );
    assert_fails(session.forward(&Feed::new()), "the feed lacks `x`");
    for each in [&mut session, &mut alone] {
        each.forward(&feed(0..0))?.backward()?.update()?;
        each.forward(&feed(2..3))?.backward()?.update()?;
    }
    assert_weights(&session, &alone);

    // With its samples along a later axis, a feed goes through the stages only whole.
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", (models::Feature.of(models::FEATURES), Batch.up_to(BATCH)));
    let rows =
        (0..4).fold(x.permute((Batch, models::Feature)), |x, layer| x.linear(layer.to_string(), models::Feature.of(3)));
    let (loss, rows) = (rows.square().mean_all().output(), rows.output());
    let settings = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.1)).device(models::device());
    let parallel = |parallel| settings.clone().parallel(parallel).build();
    assert_fails(parallel(Parallel::pipeline(stages)), "cannot be cut into micro-batches");
    let (mut session, feed) = (parallel(Parallel::pipeline(stages).micro_batches(1))?, Feed::new().with(input, &data));
    assert_close(&session.predict(&feed, rows)?, &settings.build()?.predict(&feed, rows)?, "rows");
    Ok(())
}

fn megatron(tensor: usize) -> Strategy {
    let strategy = Strategy::new().tensor(tensor).split("*.query|*.key|*.value|*.up", Split::Outputs);
    strategy.split("*.output|*.down", Split::Inputs)
}

pub fn an_unchanged_model_is_split_layer_by_layer() -> Result<()> {
    let (model, count) = (models::unsplit(), Ranks::world()?.count());
    let train = |model: &Model, strategy| {
        compare_with(model, model.training(adam()), model.training(adam()).strategy(strategy), 6)
    };
    let [session, alone] = train(&model, megatron(count).split("table", Split::Outputs).recompute("layers.1"))?;
    assert!(mean_share(session.memory_report().weights, alone.memory_report().weights)? < 0.15 + 0.85 / count as f64);
    // A strategy takes the place of the operators that were placed by hand, and synchronises batch norms by itself.
    train(
        &models::assorted(),
        Strategy::new().tensor(count).split("in", Split::Outputs).split("rows|head", Split::Inputs),
    )?;
    train(&models::normed(), Strategy::new().data(count).shard("again").recompute("conv"))?;
    if count == 4 {
        train(&model, megatron(2).data(2).shard("*"))?;
        train(&model, megatron(2).stage_at("layers.1").micro_batches(3).recompute("layers.0"))?;
    }
    Ok(())
}

pub fn a_wrong_strategy_is_refused_on_all_ranks() -> Result<()> {
    let (model, count) = (models::unsplit(), Ranks::world()?.count());
    let build = |strategy| model.training(adam()).strategy(strategy).build();
    let stages = |pattern: &str| (1..count).fold(Strategy::new(), |strategy, _| strategy.stage_at(pattern));
    assert_fails(build(Strategy::new().data(count + 1)), "start that many");
    assert_fails(build(Strategy::new().data(count).shard("layer")), "no layer is named `layer`");
    assert_fails(build(Strategy::new().data(count).micro_batches(0)), "0 micro-batches");
    assert_fails(build(Strategy::new().tensor(count).split("*.norm1", Split::Inputs)), "can have its inputs split");
    assert_fails(build(stages("table")), "one can start at `");
    assert_fails(build(Strategy::new().data(count).micro_batches(1 + Ranks::world()?.rank())), "different settings");
    let pooled = Model::with_term(
        |x| x.linear("a", Hidden.of(3)).linear("b", Class.of(5)),
        |logits| logits.square().sum_all().sqrt(),
    );
    assert_fails(pooled.training(adam()).parallel(Parallel::data().micro_batches(2)).build(), "`average_losses()`");
    assert_fails(
        Session::traced().optimizer(adam()).parallel(Parallel::data().shard_weights()).build(),
        "a traced session",
    );
    assert_fails(Session::inference(model.graph.clone()).parallel(Parallel::auto()).build(), "a session that trains");
    Ok(())
}

/// On four ranks the limit is a third of what one process needs. On fewer it is in proportion.
pub fn a_model_of_three_times_a_ranks_memory_trains_within_its_prediction() -> Result<()> {
    let model = Model::new(|x| {
        let x = x.linear("in", Hidden.of(96));
        (0..24)
            .fold(x, |x, layer| x + x.linear(format!("layers.{layer}"), Hidden.of(96)).tanh() * 0.2)
            .linear("head", Class.of(5))
    });
    let (count, alone) = (Ranks::world()?.count(), model.training(adam()));
    let limit = alone.clone().memory_report()?.by_device[0] * 4 / (3 * count);
    let limited = || model.training(adam()).device(models::device_from(Device::builder().memory_limit(limit)));
    assert!(
        assert_fails(limited().parallel(Parallel::data()).build(), "bytes").to_string().contains(&limit.to_string())
    );
    let link = Link::new(Duration::from_micros(10), 1e9);
    let machine = Machine::new(1, count, Hardware::new("described", limit, 1e10, 1e10), link, link);
    let found = CostModel::new().search(&alone, &machine)?;
    let by_hand =
        [Parallel::data().shard_weights(), Parallel::pipeline(count)].map(|parallel| limited().parallel(parallel));
    for settings in by_hand.into_iter().chain([limited().strategy(found)]) {
        let predicted = CostModel::new().price(&settings, &machine)?.device_memory;
        let mut session = settings.build()?;
        let (mut expected, rank) = (alone.clone().build()?, Ranks::world()?.rank());
        for step in 0..2 {
            let (own, groups) = (session.ranks().rank(), session.ranks().count());
            let rows = samples(step, BATCH * own / groups..BATCH * (own + 1) / groups);
            session.forward(&rows.feed(&model))?.backward()?.update()?;
            expected.forward(&samples(step, 0..BATCH).feed(&model))?.backward()?.update()?;
        }
        let (peak, predicted) = (session.device().peak_memory(), predicted[rank * predicted.len() / count]);
        assert!(
            peak <= limit && peak.abs_diff(predicted) * 10 <= predicted,
            "a peak of {peak}, where {predicted} was predicted"
        );
        assert_weights(&session, &expected);
    }
    let starved = model.training(adam()).device(models::device_from(Device::builder().memory_limit(limit / 3)));
    let small = Machine::new(1, count, Hardware::new("described", limit / 3, 1e10, 1e10), link, link);
    assert_fails(CostModel::new().search(&starved, &small), "no strategy was found");
    Ok(())
}

pub fn the_search_finds_a_strategy_that_matches_one_process() -> Result<()> {
    let model = models::perceptron();
    let settings = model.training(adam());
    let (mut alone, mut session) = (settings.clone().build()?, settings.clone().parallel(Parallel::auto()).build()?);
    let saved = session.strategy().expect("it has found one").to_json();
    let mut again = settings.strategy(Strategy::from_json(&saved)?).build()?;
    for step in 0..3 {
        alone.forward(&samples(step, 0..BATCH).feed(&model))?.backward()?.update()?;
        for each in [&mut session, &mut again] {
            let own = samples(step, share(step, each.ranks()));
            each.forward(&own.feed(&model))?.backward()?.update()?;
        }
    }
    assert_weights(&session, &alone);
    assert_weights(&again, &alone);
    Ok(())
}
