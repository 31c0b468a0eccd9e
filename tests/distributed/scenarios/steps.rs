//! Twenty steps on many ranks give the losses and weights of one process.

use slotgrad::distributed::Ranks;
use slotgrad::prelude::*;
use slotgrad::session::phase::Training;
use slotgrad::session::{Iterations, SessionBuilder};

use super::models::{
    self, BATCH, Batch, Class, Model, assert_close, assert_fails, assert_shared, assert_weights, samples, share,
};

const STEPS: usize = 20;
/// Low enough to clip some steps of each model.
const MAX_NORM: f32 = 0.5;

/// Adam would blow up the rounding of a gradient that is zero, as that of a key's bias is, without a larger `eps`.
pub(super) fn adam() -> AdamW {
    AdamW::new(0.01).eps(1e-3)
}

/// Trains with `parallel` and without, and gives both sessions.
pub(super) fn compare(model: &Model, settings: SessionBuilder<Training>, parallel: Parallel) -> Result<[Session; 2]> {
    compare_with(model, settings.clone(), settings.parallel(parallel), STEPS)
}

pub(super) fn compare_with(
    model: &Model,
    alone: SessionBuilder<Training>,
    parallel: SessionBuilder<Training>,
    steps: usize,
) -> Result<[Session; 2]> {
    let (mut alone, mut session, mut clipped) = (alone.build()?, parallel.build()?, 0);
    for step in 0..steps {
        let (all, own) = (samples(step, 0..BATCH), samples(step, share(step, session.ranks())));
        let expected = alone.forward(&all.feed(model))?.backward()?.clip_norm(MAX_NORM).update()?;
        let report = session.forward(&own.feed(model))?.backward()?.clip_norm(MAX_NORM).update()?;
        let figures = [report.loss()?, report.gradient_norm()?];
        assert_close(&figures, &[expected.loss()?, expected.gradient_norm()?], &format!("step {step}"));
        assert_shared(&figures, "the report");
        clipped += usize::from(figures[1] > MAX_NORM);
    }
    assert!(clipped > 0 || steps < STEPS, "no step was clipped");
    assert_weights(&session, &alone);
    let feed = samples(99, 0..4);
    let expected = alone.predict(&feed.feed(model), model.logits)?.to_vec();
    assert_close(&session.predict(&feed.feed(model), model.logits)?, &expected, "a prediction");
    Ok([session, alone])
}

/// The mean over all ranks of one session's bytes as a share of the other's.
pub(super) fn mean_share(own: usize, whole: usize) -> Result<f64> {
    let (world, mut sum) = (Ranks::world()?, [own as f64 / whole as f64]);
    world.sum(&mut sum).map(|()| sum[0] / world.count() as f64)
}

pub fn data_parallel_steps_match_one_process() -> Result<()> {
    let model = models::perceptron();
    compare(&model, model.training(adam()), Parallel::data())?;
    compare(&model, model.training(Sgd::new(0.1).momentum(0.9)).freeze("second"), Parallel::data().bucket_bytes(100))?;
    // With one rank for the model, its parallel operators do nothing.
    let model = models::transformer();
    compare(&model, model.training(adam()), Parallel::data().bucket_bytes(8000)).map(drop)
}

pub fn micro_batches_differ_from_rank_to_rank() -> Result<()> {
    let model = models::perceptron();
    let settings = model.training(Sgd::new(0.1));
    let (mut alone, mut session) = (settings.clone().build()?, settings.parallel(Parallel::data()).build()?);
    for number in 0..STEPS {
        let (rows, all) = (share(number, session.ranks()), samples(number, 0..BATCH));
        let expected = alone.forward(&all.feed(&model))?.backward()?;
        // The first is empty, and the data of each is gone before its backward has run.
        let mut step = session.forward(&samples(number, 0..0).feed(&model))?.backward()?;
        for start in rows.clone().step_by(2) {
            step = step.accumulate(&samples(number, start..rows.end.min(start + 2)).feed(&model))?.backward()?;
        }
        assert_fails(step.gradient("first.weight"), "call `reduce()`");
        let step = step.reduce()?;
        assert_close(&step.gradient("first.weight")?, &expected.gradient("first.weight")?, "a gradient");
        assert_close(&[step.update()?.loss()?], &[expected.update()?.loss()?], "the loss");
        // Steps that are dropped leave nothing behind.
        drop(session.forward(&all.feed(&model))?.backward()?);
        assert_fails(
            session.forward(&all.feed(&model))?.backward()?.reduce()?.accumulate(&all.feed(&model)),
            "already",
        );
    }
    assert_weights(&session, &alone);
    Ok(())
}

pub fn a_sharded_optimizer_matches_one_process() -> Result<()> {
    let model = models::transformer();
    let settings = model.training(adam()).group(|_, sizes| sizes.len() == 1, Sgd::new(0.05).momentum(0.5));
    let [mut session, mut alone] = compare(&model, settings, Parallel::data().shard_optimizer().bucket_bytes(8000))?;
    let (own, whole) = (session.memory_report().optimizer_state, alone.memory_report().optimizer_state);
    let count = session.ranks().count();
    assert!(
        (mean_share(own, whole)? * count as f64 - 1.0).abs() < 1e-9 && own < whole / count * 3 / 2,
        "{own} of {whole}"
    );
    session.profile(&samples(0, 0..3).feed(&model), Iterations::new(1))?;
    // The other weights keep their state, and so their rank, when some are frozen.
    for each in [&mut session, &mut alone] {
        each.freeze("attention.query")?;
        each.forward(&samples(0, 0..BATCH).feed(&model))?.backward()?.update()?;
    }
    assert_weights(&session, &alone);
    Ok(())
}

pub fn synchronised_batch_norm_matches_one_process() -> Result<()> {
    let model = models::normed();
    let settings = model.training(Sgd::new(0.1).momentum(0.5));
    compare(&model, settings.clone(), Parallel::data().sync_batch_norm().bucket_bytes(100))?;
    // Without that, the ranks still agree on their running statistics.
    let mut session = settings.parallel(Parallel::data()).build()?;
    let own = samples(session.ranks().rank(), 0..4);
    session.forward(&own.feed(&model))?.backward()?.update()?;
    let mean = session.weights().get("first.running_mean")?;
    assert_shared(&mean, "a running mean");
    assert_ne!(mean, [0.0; 4]);
    Ok(())
}

pub fn tensor_parallel_steps_match_one_process() -> Result<()> {
    let (model, count) = (models::transformer(), Ranks::world()?.count());
    let [session, alone] = compare(&model, model.training(adam()), Parallel::tensor(count))?;
    let share = mean_share(session.memory_report().weights, alone.memory_report().weights)?;
    assert!(share < 0.12 + 0.88 / count as f64, "each of {count} ranks has {share} of the weights");
    // An inference session serves the same parts.
    let serving = Session::inference(model.graph.clone()).device(session.device().clone()).weights(session.weights());
    assert_fails(serving.clone().build(), "one rank's part");
    let (mut serving, mut alone) = (serving.parallel(Parallel::tensor(count)).build()?, alone);
    let feed = samples(0, 0..2);
    let expected = alone.predict(&feed.feed(&model), model.logits)?.to_vec();
    assert_close(&serving.predict(&feed.feed(&model), model.logits)?, &expected, "a prediction");
    Ok(())
}

pub fn each_parallel_operator_matches_one_process() -> Result<()> {
    let model = models::assorted();
    compare(&model, model.training(Sgd::new(0.1).momentum(0.5)), Parallel::tensor(Ranks::world()?.count())).map(drop)
}

pub fn tensor_and_data_parallelism_combine() -> Result<()> {
    let (model, parallel) = (models::transformer(), Parallel::tensor(2).shard_optimizer().bucket_bytes(4000));
    if Ranks::world()?.count() % 2 == 1 {
        assert_fails(model.training(adam()).parallel(parallel).build(), "do not make groups of 2");
        return Ok(());
    }
    compare(&model, model.training(adam()), parallel).map(drop)
}

pub fn any_function_of_sums_and_means_matches_one_process() -> Result<()> {
    fn body(x: Tensor<'_, (Batch, models::Feature)>) -> Tensor<'_, (Batch, Class)> {
        x.linear("body", Class.of(9)).tanh().linear("head", Class.of(models::CLASSES))
    }
    let model = Model::with_term(body, |logits| {
        let scale = logits.detach().abs().mean_all().broadcast_like(logits);
        (logits * scale).square().sum_all() * 0.01 + logits.square().mean(Batch).sqrt().sum_all()
    });
    let [mut session, mut alone] = compare(&model, model.training(adam()), Parallel::data())?;
    // The ranks have different numbers of micro-batches, and the first has no samples in any.
    let (rank, count) = (session.ranks().rank(), session.ranks().count());
    let parts = Vec::from_iter(
        (0..=rank).map(|part| samples(7, if rank == 0 { 0..0 } else { rank * 3 + part..rank * 3 + part + 1 })),
    );
    let mut step = session.forward(&parts[0].feed(&model))?.backward()?;
    for part in &parts[1..] {
        step = step.accumulate(&part.feed(&model))?.backward()?;
    }
    let expected = alone.forward(&samples(7, 0..0).feed(&model))?.backward()?;
    let all = Vec::from_iter((1..count).map(|rank| samples(7, rank * 3..rank * 4 + 1)));
    let expected = all.iter().try_fold(expected, |step, part| step.accumulate(&part.feed(&model))?.backward())?;
    assert_close(&[step.update()?.loss()?], &[expected.update()?.loss()?], "the loss");
    assert_weights(&session, &alone);

    let mixing = Model::with_term(body, |logits| logits.softmax(Batch).square().sum_all());
    if count > 1 {
        assert_fails(mixing.training(adam()).parallel(Parallel::data()).build(), "softmax: samples along Batch");
    }
    mixing.training(adam()).average_losses().parallel(Parallel::data()).build().map(drop)
}

pub fn an_update_that_overflows_on_one_rank_is_discarded_on_all() -> Result<()> {
    let model = models::perceptron();
    let settings = model.training(adam()).group(|name, _| name == "head.bias", Sgd::new(3e38).weight_decay(1e6));
    let mut session = settings.parallel(Parallel::data().shard_optimizer()).build()?;
    let (before, own) = (session.weights().get("first.weight")?, samples(0, share(0, session.ranks())));
    let error = session.forward(&own.feed(&model))?.backward()?.update().err();
    assert!(error.as_ref().is_some_and(|error| error.kind() == slotgrad::ErrorKind::NonFinite), "{error:?}");
    assert_eq!(session.weights().get("first.weight")?, before);
    session.set_group_rate(1, 0.0)?;
    session.forward(&own.feed(&model))?.backward()?.update().map(drop)
}

/// Steps against the gradient over its norm.
pub(super) struct Normalised;

impl slotgrad::optim::Optimizer for Normalised {
    fn rate(&self) -> f32 {
        0.1
    }

    fn update(&self, update: &slotgrad::optim::Update<'_>) {
        let (weight, gradient) = (update.weight(), update.gradient());
        weight.assign(
            weight.read() - gradient * (update.rate() / gradient.square().sum_all().sqrt()).broadcast_like(gradient),
        );
    }
}

pub fn a_split_model_refuses_other_data_and_an_optimizer_that_needs_whole_weights() -> Result<()> {
    let (model, world) = (models::transformer(), Ranks::world()?);
    if world.count() > 1 {
        let parallel = Parallel::tensor(world.count());
        assert_fails(model.training(Normalised).parallel(parallel).build(), "element by element");
        let mut session = model.training(adam()).parallel(parallel).build()?;
        assert_fails(session.forward(&samples(world.rank(), 0..2).feed(&model)), "fed different data");
        session.forward(&samples(0, 0..2).feed(&model))?.backward()?.update()?;
    }
    Ok(())
}
