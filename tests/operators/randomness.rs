//! Random numbers depend on the seed, the step and the position, and on nothing else.

use slotgrad::prelude::*;
use slotgrad::task::Mode;

use crate::support::{assert_close, differentiate, evaluate, on_each_backend, outputs_and_gradients};

axes!(Row, Column, Class);

const SIDE: usize = 300;

/// Dropout of ones that lie in memory row by row, or column by column.
fn dropped(is_transposed: bool) -> Result<Graph> {
    let g = GraphBuilder::new();
    let x = g.weight("x", (Row.of(SIDE), Column.of(SIDE)), Init::constant(1.0));
    let x = if is_transposed { x.permute((Column, Row)).with_axes((Row, Column)) } else { x };
    x.dropout(0.25).output();
    g.build()
}

fn mask(graph: Graph, device: Device, seed: u64) -> Result<Vec<f32>> {
    Ok(outputs_and_gradients(&mut Session::gradient(graph).device(device).seed(seed).build()?)?.remove(0))
}

#[test]
fn a_mask_is_the_same_for_any_device_thread_count_and_layout() -> Result<()> {
    let wanted = mask(dropped(false)?, Device::interpreter(), 7)?;
    for (threads, is_transposed) in [(1, false), (2, true), (3, false)] {
        assert!(mask(dropped(is_transposed)?, Device::builder().threads(threads).build()?, 7)? == wanted);
    }
    assert!(mask(dropped(false)?, Device::interpreter(), 8)? != wanted, "another seed gives another mask");
    Ok(())
}

#[test]
fn dropout_drops_its_share_and_backward_uses_the_same_mask() -> Result<()> {
    differentiate(
        [SIDE * SIDE],
        &vec![1.0; SIDE * SIDE],
        |x| x.dropout(0.25),
        |y, dx| {
            assert!(y == dx && y.iter().all(|&value| value == 0.0 || value == 1.0 / 0.75));
            assert!((y.iter().filter(|&&value| value == 0.0).count() as f32 / y.len() as f32 - 0.25).abs() < 0.01);
        },
    )?;
    differentiate([2], &[1.0; 2], |x| x.dropout(1.0), |y, dx| assert_eq!([y, dx], [[0.0; 2]; 2]))
}

#[test]
fn evaluation_drops_nothing_in_either_pass() -> Result<()> {
    let results = outputs_and_gradients(&mut Session::gradient(dropped(true)?).mode(Mode::Evaluation).build()?)?;
    assert!(results[0].iter().all(|&value| value == 1.0) && results[1].iter().all(|&value| value != 0.0));
    Ok(())
}

#[test]
fn each_step_and_each_layer_has_its_own_mask() -> Result<()> {
    let g = GraphBuilder::new();
    let x = g.weight("x", (Row.of(SIDE),), Init::constant(1.0));
    let (first, second) = (x.dropout(0.5), x.dropout(0.5));
    let (loss, outputs) = ((first + second).sum_all().output(), [first.output(), second.output()]);
    let mut session = Session::builder(g.build()?).loss(loss).optimizer(Sgd::new(0.0)).build()?;
    let mut masks = Vec::new();
    for _ in 0..2 {
        let step = session.forward(&Feed::new())?;
        for output in outputs {
            let mask = step.get(output)?.to_vec();
            assert!(!masks.contains(&mask));
            masks.push(mask);
        }
        step.backward()?.update()?;
    }
    Ok(())
}

#[test]
fn random_tensors_follow_their_distribution_and_are_drawn_anew() -> Result<()> {
    let (g, mut drawn) = (GraphBuilder::new(), Vec::new());
    let y = g.random([SIDE * SIDE], Init::normal(3.0, 2.0)).output();
    crate::support::on_each_backend(&g.build()?, |session| {
        session.predict(&Feed::new(), y).map(|own| drawn.push(own.to_vec()))
    })?;
    for (backend, values) in drawn.iter().enumerate() {
        let moment =
            |power| values.iter().map(|&value| f64::from(value - 3.0).powi(power)).sum::<f64>() / values.len() as f64;
        assert!(moment(1).abs() < 0.03 && (moment(2) - 4.0).abs() < 0.1);
        // WGSL has no `f64`. Its own tests check how near it comes.
        assert!(*values == drawn[0] || (backend >= 2 && crate::test_gpu::is_wgpu()), "the backends differ");
    }

    let g = GraphBuilder::new();
    let noise = g.random([8], Init::uniform(0.0, 1.0)).output();
    let mut session = Session::inference(g.build()?).build()?;
    assert_ne!(session.predict(&Feed::new(), noise)?.to_vec(), session.predict(&Feed::new(), noise)?.to_vec());
    Ok(())
}

#[test]
fn classes_are_sampled_with_the_probabilities_of_their_logits() -> Result<()> {
    let (shares, rows) = ([0.2f32, 0.0, 0.8], 20_000);
    let classes =
        evaluate(|g| g.constant((Class.of(3),), &shares).log().broadcast((Class.of(3), Row.of(rows))).sample(Class))?;
    for (class, share) in (0..).zip(shares) {
        let found = classes.iter().filter(|&&drawn| drawn == class).count() as f32 / rows as f32;
        assert!((found - share).abs() <= 0.05 * share, "class {class} has the share {found}");
    }
    Ok(())
}

#[test]
fn a_second_derivative_drops_what_forward_did() -> Result<()> {
    axes!(Batch, Head, Seq, Depth);
    let g = GraphBuilder::new();
    let x = g.weight("x", (Batch.of(1), Head.of(1), Seq.of(1), Depth.of(1)), Init::constant(0.5));
    let x = x.broadcast((Batch.of(64), Head.of(1), Seq.of(1), Depth.of(1))) * 1.0;
    // A query with one key gives that key's value, unless it is dropped. Both are then 0 or `2 x`.
    let pairs = [x.dropout(0.5), x.detach().attention(x.detach(), x, Attend::over(Seq).dropout(0.5))].map(|y| {
        let curvature = (y * y * y).sum_all().gradient(x).and_then(|slope| slope.sum_all().gradient(x));
        (y.output(), curvature.expect("it depends on `x`").output())
    });
    on_each_backend(&g.build()?, |session| {
        let step = session.forward(&Feed::new())?;
        for (y, curvature) in pairs {
            let y = step.get(y)?;
            assert!(y.contains(&0.0) && y.contains(&1.0));
            assert_close(&step.get(curvature)?, &Vec::from_iter(y.iter().map(|y| 24.0 * y)), 1e-5);
        }
        Ok(())
    })
}
