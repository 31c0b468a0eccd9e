//! The gradient of an embedding table as rows.

use slotgrad::models::axes::{Embed, Vocab};
use slotgrad::optim::Optimizer;
use slotgrad::prelude::*;
use slotgrad::session::SessionBuilder;

use crate::common::*;

const ROWS: usize = 5000;
const TABLE_BYTES: usize = ROWS * 6 * size_of::<f32>();

/// The table is looked up twice. If it `is_tied`, a product reads it too.
fn model(optimizer: impl Optimizer, is_tied: bool) -> (SessionBuilder<Training>, Input<i64>) {
    let g = GraphBuilder::new();
    let (ids, x) = g.index_input("ids", (Batch.up_to(8), Seq.of(3)));
    let table = g.weight("table", (Vocab.of(ROWS), Embed.of(6)), Init::normal(0.0, 1.0));
    let mixed = x.embedding_with(table).mean(Seq) * x.last(Seq).embedding_with(table);
    let y = mixed.linear("fc", Hidden.of(4)).tanh().square().mean_all();
    let loss = if is_tied { y + mixed.linear_with(table).tanh().mean_all() } else { y }.output();
    (Session::builder(g.build().unwrap()).loss(loss).optimizer(optimizer), ids)
}

/// The norms of some steps, with repeated rows, several passes and clipping. Then a gradient, and all weights.
fn history(builder: SessionBuilder<Training>, key: Input<i64>) -> Result<Vec<f32>> {
    let (mut session, mut random, mut all) = (builder.build()?, Random::new(3), Vec::new());
    for (passes, range) in [(1, 10), (1, ROWS), (7, ROWS), (2, 40), (1, 10)] {
        let batches = Vec::from_iter(
            (0..passes).map(|pass| Vec::from_iter((0..3 * (8 - pass)).map(|_| random.below(range) as i64))),
        );
        // A step that is dropped leaves nothing behind.
        drop(session.forward(&Feed::new().with(key, &[7, 8, 9]))?.backward()?);
        let mut step = session.forward(&Feed::new().with(key, &batches[0]))?.backward()?;
        for batch in &batches[1..] {
            step = step.accumulate(&Feed::new().with(key, batch))?.backward()?;
        }
        all.extend(step.gradient("table")?);
        all.push(if passes == 2 { step.clip_norm(0.01) } else { step }.update()?.gradient_norm()?);
    }
    Ok([all, snapshot(session.weights())].concat())
}

fn assert_as_dense(optimizer: impl Optimizer + Clone, is_tied: bool, goes_by_rows: bool) -> Result<()> {
    let (builder, key) = model(optimizer, is_tied);
    let dense = builder.clone().optimizations(&[]);
    assert!(dense.clone().memory_report()?.gradients >= TABLE_BYTES);
    assert_eq!(builder.clone().memory_report()?.gradients < TABLE_BYTES / 10, goes_by_rows);
    assert_close(&history(builder, key)?, &history(dense, key)?, 1e-5, "by rows");
    Ok(())
}

#[test]
fn rows_are_used_where_the_result_is_the_same() -> Result<()> {
    assert_as_dense(Sgd::new(0.5), false, true)?;
    assert_as_dense(Adagrad::new(0.1).rate_decay(0.1), false, true)?;
    assert_as_dense(LazyAdam::new(0.1), false, true)?;
    assert_as_dense(Sgd::new(0.5), true, false)?;
    assert_as_dense(Sgd::new(0.5).momentum(0.9), false, false)?;
    assert_as_dense(Sgd::new(0.5).weight_decay(0.1), false, false)?;
    assert_as_dense(Adam::new(0.1), false, false)
}

#[test]
fn lazy_adam_moves_only_the_rows_of_a_step() -> Result<()> {
    let (builder, key) = model(LazyAdam::new(0.1).betas(0.8, 0.9), false);
    let mut session = builder.build()?;
    let mut expected = session.weights().get("table")?;
    let (mut means, mut squares) = (vec![0.0; expected.len()], vec![0.0; expected.len()]);
    for (number, ids) in (1..).zip([[1, 2, 2], [3, 1, 4], [2, 9, 4]]) {
        let step = session.forward(&Feed::new().with(key, &ids))?.backward()?;
        for (at, gradient) in
            step.gradient("table")?.into_iter().enumerate().filter(|(at, _)| ids.contains(&(*at as i64 / 6)))
        {
            (means[at], squares[at]) =
                (0.8 * means[at] + 0.2 * gradient, 0.9 * squares[at] + 0.1 * gradient * gradient);
            let correction = (1.0 - 0.9f32.powi(number)).sqrt() / (1.0 - 0.8f32.powi(number));
            expected[at] -= 0.1 * correction * means[at] / (squares[at].sqrt() + 1e-8);
        }
        step.update()?;
        assert_close(&session.weights().get("table")?, &expected, 1e-6, "the table");
    }
    Ok(())
}

#[test]
fn a_walk_shows_and_applies_the_whole_gradient() -> Result<()> {
    let (builder, key) = model(Sgd::new(0.5), false);
    let (mut walked, mut stepped, feed) =
        (builder.clone().build()?, builder.build()?, Feed::new().with(key, &[4, 9, 4, 1, 2, 3]));
    let (mut walk, step) = (walked.walk(&feed)?.backward()?, stepped.forward(&feed)?.backward()?);
    while walk.next_layer()?.is_some() {}
    assert_close(&walk.gradient("table")?, &step.gradient("table")?, 1e-6, "the gradient");
    walk.update()?.finish().and(step.update())?;
    assert_close(&snapshot(walked.weights()), &snapshot(stepped.weights()), 1e-6, "the weights");
    Ok(())
}
