//! The accuracy of the special functions far from the reference cases' range, and what the rarer operators refuse.

use slotgrad::ErrorKind;
use slotgrad::prelude::*;

use crate::support::{backends, evaluate, refusal};

axes!(Point, Row, Column, Class, Batch);

type Points<'g> = Tensor<'g, (Point,)>;

/// Compares with `f64` at magnitudes from 1e-30 to 1e30 of either sign, wherever the result is an ordinary number.
fn assert_accurate(name: &str, function: fn(Points<'_>) -> Points<'_>, exact: fn(f64) -> f64) -> Result<()> {
    let sizes =
        (-3000..3000).map(|step| 10f32.powf(step as f32 / 100.0)).chain((1..24).map(|bit| 1.0 - 0.5f32.powi(bit)));
    let is_ordinary = |&x: &f32| (1e-35..1e35).contains(&exact(x.into()).abs());
    let points = Vec::from_iter(sizes.flat_map(|size| [size, -size]).filter(is_ordinary));
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", (Point.of(points.len()),));
    let (y, graph) = (function(x).output(), g.build()?);
    for (device, optimizations) in backends()? {
        let mut session = Session::inference(graph.clone()).device(device).optimizations(optimizations).build()?;
        for (&x, &y) in points.iter().zip(session.predict(&Feed::new().with(input, &points), y)?.iter()) {
            let wanted = exact(x.into());
            assert!((f64::from(y) / wanted - 1.0).abs() < 2e-6, "{name}({x:e}) is {y:e}, not {wanted:e}");
        }
    }
    Ok(())
}

#[test]
fn special_functions_keep_their_digits_at_any_magnitude() -> Result<()> {
    assert_accurate("log1p", |x| x.log1p(), f64::ln_1p)?;
    assert_accurate("expm1", |x| x.expm1(), f64::exp_m1)?;
    assert_accurate("asin", |x| x.asin(), f64::asin)?;
    assert_accurate("acos", |x| x.acos(), f64::acos)?;
    assert_accurate("atan", |x| x.atan(), f64::atan)?;
    assert_accurate("sinh", |x| x.sinh(), f64::sinh)?;
    assert_accurate("cosh", |x| x.cosh(), f64::cosh)?;
    assert_accurate("asinh", |x| x.asinh(), f64::asinh)?;
    assert_accurate("acosh", |x| x.acosh(), f64::acosh)?;
    assert_accurate("atanh", |x| x.atanh(), f64::atanh)?;
    assert_accurate("floor", |x| x.floor(), f64::floor)?;
    assert_accurate("ceil", |x| x.ceil(), f64::ceil)?;
    assert_accurate("round", |x| x.round(), f64::round_ties_even)
}

#[test]
fn a_confident_prediction_keeps_its_small_loss_on_the_tuned_cpu() -> Result<()> {
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", (Row.of(2), Class.of(2)));
    let losses = [
        -x.log_softmax(Class).max(Class),
        -x.log_softmax(Row).max(Class),
        x.cross_entropy_each(Class, g.arange(Row.of(2))),
    ];
    let (losses, mut session) = (losses.map(Tensor::output), Session::inference(g.build()?).build()?);
    for loss in losses {
        let found = session.predict(&Feed::new().with(input, &[30.0, 0.0, 0.0, 30.0]), loss)?;
        assert!(found.iter().all(|own| (own / (-30f32).exp() - 1.0).abs() < 1e-5), "{found:?}");
    }
    Ok(())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, part: &str) {
    let error = result.expect_err("the step should be refused");
    assert!(error.kind() == kind && error.to_string().contains(part), "{:?}: {error}", error.kind());
}

#[test]
fn an_integer_is_not_divided_by_zero() {
    let divided = evaluate(|g| g.arange(Point.of(3)).floor_divide(g.arange(Point.of(3))));
    assert_refused(divided, ErrorKind::Domain, "divisor");
}

#[test]
fn a_matrix_without_a_cholesky_factor_is_refused() {
    let factor = evaluate(|g| g.constant((Row.of(2), Column.of(2)), &[1f32, 2.0, 2.0, 1.0]).cholesky());
    assert_refused(factor, ErrorKind::Domain, "positive definite");
}

#[test]
fn a_ctc_loss_names_the_length_or_the_class_that_is_wrong() {
    let loss = |lengths: [i64; 2], target: i64, blank: usize| {
        evaluate(|g| {
            let logits = g.constant((Batch.of(1), Point.of(2), Class.of(3)), &[0f32; 6]);
            let (targets, lengths) = (
                g.constant((Batch.of(1), Row.of(1)), &[target]),
                lengths.map(|own| g.constant((Batch.of(1),), &[own])),
            );
            logits.ctc_loss(Point, targets, lengths, blank)
        })
    };
    assert_refused(loss([3, 1], 1, 0), ErrorKind::Index, "number of steps");
    assert_refused(loss([1, 2], 1, 0), ErrorKind::Index, "number of targets");
    assert_refused(loss([2, 1], 0, 0), ErrorKind::Index, "is the blank");
    assert_refused(loss([2, 1], 1, 3), ErrorKind::Setting, "the blank is 3");
}

#[test]
fn the_composed_losses_refuse_probabilities_in_the_place_of_logits() {
    for loss in 0..3 {
        let error = refusal(|g| {
            let x = g.input("x", (Batch.of(1), Point.of(2), Class.of(3))).1.softmax(Class);
            let (labels, one) =
                (g.constant((Batch.of(1), Point.of(2)), &[1i64; 2]), g.constant((Batch.of(1),), &[1i64]));
            match loss {
                0 => x.ctc_loss(Point, labels, [one; 2], 0),
                1 => x.focal_loss(Class, labels, 2.0),
                _ => x.binary_focal_loss(x.detach(), 0.25, 2.0),
            }
            .output();
        });
        assert!(error.to_string().contains("takes logits") && error.to_string().contains("special.rs"), "{error}");
    }
}

#[test]
fn a_signal_that_is_shorter_than_its_window_is_refused() -> Result<()> {
    let g = GraphBuilder::new();
    let (input, x) = g.input("x", (Point.up_to(9),));
    let y = x.stft(Point, g.constant((Class.of(4),), &[1f32; 4]), 3, (Row, Column)).0.output();
    let mut session = Session::inference(g.build()?).build()?;
    assert_eq!(session.predict(&Feed::new().with(input, &[1.0; 4]), y)?.sizes(), [1, 3]);
    assert_refused(session.predict(&Feed::new().with(input, &[1.0; 3]), y), ErrorKind::Size, "too small");
    Ok(())
}
