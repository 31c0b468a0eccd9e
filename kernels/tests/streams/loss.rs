//! Losses.

use slotgrad_kernels::IndexError;
use slotgrad_kernels::loss::{Classification, CrossEntropy, Pointwise, PointwiseLoss, Reduction, Truth};

use super::*;

const REDUCTIONS: [Reduction; 3] = [Reduction::None, Reduction::Sum, Reduction::Mean];

/// The loss, the denominator, and the gradients of the logits and of probabilities.
fn classify(engine: &Engine, loss: CrossEntropy, inputs: Classification, store: Store) -> [Vec<f32>; 4] {
    let (mut value, mut stash) = (stale(loss.reduction.loss_len(loss.rows)), stale(loss.stash_len()));
    let denominator = loss.forward(engine, inputs, &mut value, &mut stash).unwrap();
    let is_soft = matches!(inputs.truth, Truth::Probabilities(_));
    let mut dlogits = Buffer::new(inputs.logits.len(), store);
    let mut dtruth = Buffer::new(if is_soft { inputs.logits.len() } else { 0 }, store);
    let seed: Vec<_> = (0..value.len()).map(|row| 1.0 + (row % 3) as f32).collect();
    loss.backward(engine, inputs, &stash, &seed, Some(dlogits.target()), is_soft.then(|| dtruth.target())).unwrap();
    [value, vec![denominator], dlogits.values, dtruth.values]
}

#[test]
fn cross_entropy_agrees() {
    for (rows, classes) in [(0, 3), (1, 1), (9, 10), (3, 1500), (400, 37)] {
        let (logits, labels) = (normal("logits", rows * classes), indices("labels", rows, classes));
        let (probabilities, weights) = (uniform("p", rows * classes, 0.0, 1.0), uniform("w", classes, 0.5, 1.5));
        for truth in [Truth::Labels(&labels), Truth::Probabilities(&probabilities)] {
            for (smoothing, weights, store) in [(0.0, None, Store::Overwrite), (0.1, Some(&weights[..]), Store::Add)] {
                for reduction in REDUCTIONS {
                    let loss = CrossEntropy { rows, classes, ignored: Some(1), smoothing, reduction };
                    let inputs = Classification { logits: &logits, truth, weights };
                    agree_on_numbers(loss, 5e-6, |engine| classify(engine, loss, inputs, store));
                }
            }
        }
    }
}

const MEAN: CrossEntropy =
    CrossEntropy { rows: 2, classes: 3, ignored: Some(-100), smoothing: 0.0, reduction: Reduction::Mean };

#[test]
fn extreme_logits_give_exact_losses() {
    let logits = &[1e4, -1e4, 0.0, 1e4, 1e4, f32::NEG_INFINITY];
    for truth in [Truth::Labels(&[1, 0]), Truth::Probabilities(&[0.0, 1.0, 0.0, 1.0, 0.0, 0.0])] {
        for engine in engines() {
            let loss = CrossEntropy { reduction: Reduction::None, ..MEAN };
            let [value, _, dlogits, _] =
                classify(engine, loss, Classification { logits, truth, weights: None }, Store::Overwrite);
            assert_eq!(value[0], 2e4);
            assert_close(&value[1..], &[2f32.ln()], 1e-6, engine);
            assert_close(&dlogits, &[1.0, -1.0, 0.0, -1.0, 1.0, 0.0], 1e-6, engine);
        }
    }
}

#[test]
fn ignored_rows_count_for_nothing_and_nan_shows() {
    let logits = &[0.0, f32::NAN, 2.0, 3.0, 4.0, 5.0];
    for engine in engines() {
        let run = |labels| {
            classify(
                engine,
                MEAN,
                Classification { logits, truth: Truth::Labels(labels), weights: None },
                Store::Overwrite,
            )
        };
        assert_eq!(run(&[-100, -100]), [vec![0.0], vec![0.0], vec![0.0; 6], vec![]]);
        assert_eq!(run(&[-100, 0])[1], [1.0]);
        assert!(run(&[0, 0])[0][0].is_nan());
    }
}

#[test]
fn a_bad_label_is_an_error() {
    for index in [3, -1] {
        let inputs = Classification { logits: &[0.0; 6], truth: Truth::Labels(&[0, index]), weights: None };
        let error = IndexError { position: 1, index, bound: 3 };
        assert_eq!(MEAN.forward(&engines()[1], inputs, &mut [0.0], &mut [0.0; 4]), Err(error));
        assert_eq!(MEAN.backward(&engines()[1], inputs, &[0.0; 4], &[1.0], None, None), Err(error));
    }
}

fn compare(engine: &Engine, loss: PointwiseLoss, x: &[f32], truth: &[f32], store: Store) -> [Vec<f32>; 3] {
    let (mut value, [mut dx, mut dtruth]) =
        (stale(loss.reduction.loss_len(x.len())), [(); 2].map(|()| Buffer::new(x.len(), store)));
    assert_eq!(loss.forward(engine, x, truth, &mut value), x.len() as f32);
    loss.backward(engine, x, truth, &uniform("seed", value.len(), 1.0, 2.0), Some(dx.target()), Some(dtruth.target()));
    [value, dx.values, dtruth.values]
}

#[test]
fn pointwise_losses_agree() {
    use Pointwise::*;
    for function in
        [Squared, Absolute, Huber { delta: 0.3 }, BinaryCrossEntropyWithLogits, BinaryCrossEntropy, KlDivergence]
    {
        for len in LENGTHS.into_iter().filter(|&len| len < 1000 || function == Squared) {
            let (x, truth) = (uniform("x", len, 0.01, 0.99), uniform("t", len, 0.01, 0.99));
            for (reduction, store) in REDUCTIONS.into_iter().zip([Store::Add, Store::Overwrite, Store::Overwrite]) {
                let loss = PointwiseLoss { function, reduction };
                agree_on_numbers((loss, len), 3e-6, |engine| compare(engine, loss, &x, &truth, store));
            }
        }
        let loss = PointwiseLoss { function, reduction: Reduction::Sum };
        let edges: &[f32] = if function == BinaryCrossEntropy { &[0.0, 1.0, 1e-20] } else { &[0.0, 1.0, -1e4, 1e4] };
        for truth in [0.0, 0.25, 1.0] {
            for &x in edges {
                agree_on_numbers((loss, x, truth), 3e-6, |engine| {
                    compare(engine, loss, &[x], &[truth], Store::Overwrite)
                });
            }
            for engine in engines() {
                assert!(compare(engine, loss, &[f32::NAN], &[truth], Store::Overwrite)[0][0].is_nan(), "{loss:?}");
            }
        }
    }
}
