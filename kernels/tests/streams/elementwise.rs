//! Unary and binary functions, comparisons and selection.

use slotgrad_kernels::binary::{self, Binary, Comparison, Integer, Operand};
use slotgrad_kernels::unary::{Reads, Unary};

use super::*;

fn unaries() -> Vec<Unary> {
    use Unary::*;
    let mut all = vec![Relu, Sigmoid, Tanh, Exp, Log, Sqrt, Rsqrt, Sin, Cos, Abs, Neg, Gelu, GeluTanh, Silu];
    all.extend([Elu { alpha: 0.7 }, Elu { alpha: -0.7 }, LeakyRelu { slope: 0.2 }, LeakyRelu { slope: -0.2 }]);
    all.extend([Softplus { beta: 2.0, threshold: 5.0 }, Clamp { min: -0.5, max: 1.0 }]);
    all.extend([Add(1.5), Sub(1.5), Mul(-1.5), Div(-1.5), Pow(3.0), Pow(-2.0), Pow(-0.7), Pow(0.0)]);
    all
}

const BINARIES: [Binary; 7] =
    [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Maximum, Binary::Minimum, Binary::Pow];

/// The output and the gradient, each computed apart and in place.
fn run_unary(engine: &Engine, function: Unary, x: &[f32], dy: &[f32], store: Store) -> [Vec<f32>; 2] {
    let (mut y, mut in_place, mut dx) = (stale(x.len()), x.to_vec(), Buffer::new(x.len(), store));
    function.forward(engine, Some(x), &mut y);
    function.forward(engine, None, &mut in_place);
    assert_close(&in_place, &y, 0.0, function);
    let saved = match function.reads() {
        Reads::Input => x,
        Reads::Output => &y,
        Reads::Nothing => &[],
    };
    function.backward(engine, saved, Some(dy), dx.target());
    if store == Store::Overwrite {
        in_place.copy_from_slice(dy);
        function.backward(engine, saved, None, Target::overwrite(&mut in_place));
        assert_close(&in_place, &dx.values, 0.0, function);
    }
    [y, dx.values]
}

fn needs_positive(function: Unary) -> bool {
    matches!(function, Unary::Log | Unary::Sqrt | Unary::Rsqrt | Unary::Pow(..0.0))
}

#[test]
fn unary_functions_agree() {
    for function in unaries() {
        let is_threaded_too = matches!(function, Unary::Relu | Unary::Tanh | Unary::Neg);
        for len in LENGTHS.into_iter().filter(|&len| len < 1000 || is_threaded_too) {
            let (x, dy) =
                (uniform("x", len, if needs_positive(function) { 0.2 } else { -4.0 }, 4.0), normal("dy", len));
            for store in STORES {
                agree_on_numbers((function, len, store), 3e-6, |engine| run_unary(engine, function, &x, &dy, store));
            }
        }
    }
}

#[test]
fn unary_gradients_are_slopes() {
    for function in unaries() {
        for x in [-1.3, -0.3, 0.4, 1.7, 3.0].into_iter().filter(|&x| x > 0.0 || !needs_positive(function)) {
            let [y, dx] = run_unary(&engines()[0], function, &[x - 0.004, x, x + 0.004], &[1.0; 3], Store::Overwrite);
            assert_close(&dx[1..2], &[(y[2] - y[0]) / 0.008], 2e-3, (function, x));
        }
    }
}

#[test]
fn unary_functions_are_right_at_the_extremes() {
    for function in unaries() {
        for x in [0.0, 1e-4, 0.5, 1.0, 20.0, 80.0, 100.0, 1e10, f32::INFINITY].into_iter().flat_map(|x| [x, -x]) {
            // At infinity only the value is defined.
            agree((function, x), 3e-6, |engine| {
                let [y, dx] = run_unary(engine, function, &[x], &[1.0], Store::Overwrite);
                [y, if x.is_finite() { dx } else { vec![] }]
            });
        }
        for engine in engines() {
            let [y, _] = run_unary(engine, function, &[f32::NAN], &[1.0], Store::Overwrite);
            assert_eq!(y[0].is_nan(), function != Unary::Pow(0.0), "{function:?} on {engine:?}");
        }
    }
}

fn run_binary(engine: &Engine, function: Binary, a: &[f32], b: &[f32], dy: &[f32], store: Store) -> [Vec<f32>; 3] {
    let (mut y, mut over_a, mut over_b) = (stale(a.len()), a.to_vec(), b.to_vec());
    function.forward(engine, Some(a), Some(b), &mut y);
    function.forward(engine, None, Some(b), &mut over_a);
    function.forward(engine, Some(a), None, &mut over_b);
    let [mut da, mut db, mut alone] = [(); 3].map(|()| Buffer::new(a.len(), store));
    function.backward(engine, a, b, dy, Some(da.target()), Some(db.target()));
    let [reads_a, reads_b] = function.reads(Operand::Left);
    function.backward(
        engine,
        if reads_a { a } else { &[] },
        if reads_b { b } else { &[] },
        dy,
        Some(alone.target()),
        None,
    );
    for (actual, expected) in [(&over_a, &y), (&over_b, &y), (&alone.values, &da.values)] {
        assert_close(actual, expected, 0.0, function);
    }
    [y, da.values, db.values]
}

#[test]
fn binary_functions_agree() {
    for function in BINARIES {
        for len in LENGTHS.into_iter().filter(|&len| len < 1000 || function == Binary::Div) {
            let (a, b, dy) = (uniform("a", len, 0.3, 3.0), uniform("b", len, 0.3, 3.0), normal("dy", len));
            for store in STORES {
                agree_on_numbers((function, len), 2e-6, |engine| run_binary(engine, function, &a, &b, &dy, store));
            }
        }
    }
}

#[test]
fn binary_functions_are_right_at_special_values() {
    let values = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -2.0, -3.0, -0.5, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    for (a, b) in values.into_iter().flat_map(|a| values.map(|b| (a, b))) {
        for function in BINARIES {
            agree((function, a, b), 2e-6, |engine| run_binary(engine, function, &[a], &[b], &[1.0], Store::Overwrite));
        }
    }
}

#[test]
fn a_tie_splits_the_gradient_and_nan_wins() {
    let (a, b) = ([1.0, 2.0, 0.0, f32::NAN], [1.0, 0.0, f32::NAN, 0.0]);
    let [y, da, db] = run_binary(&engines()[0], Binary::Maximum, &a, &b, &[1.0; 4], Store::Overwrite);
    assert_close(&y, &[1.0, 2.0, f32::NAN, f32::NAN], 0.0, "y");
    assert_eq!((&da[..2], &db[..2]), (&[0.5, 1.0][..], &[0.5, 0.0][..]));
}

#[test]
fn comparisons_logic_and_integers_are_exact() {
    use Comparison::*;
    let (a, b) = ([0.0, 1.0, 2.0, f32::NAN].repeat(20_001), vec![1.0; 80_004]);
    let truths = [[0, 0, 1, 0], [1, 0, 0, 0], [0, 1, 1, 0], [1, 1, 0, 0], [0, 1, 0, 0], [1, 0, 1, 1]];
    for engine in engines() {
        for (relation, truth) in [Greater, Less, GreaterOrEqual, LessOrEqual, Equal, NotEqual].into_iter().zip(truths) {
            let mut y = vec![9; a.len()];
            relation.forward(engine, &a, &b, &mut y);
            assert!(y == truth.repeat(20_001), "{relation:?} on {engine:?}");
            relation.forward(engine, &[i64::MAX - 2, i64::MAX - 1, i64::MAX], &[i64::MAX - 1; 3], &mut y[..3]);
            assert_eq!(y[..3], truth[..3]);
        }
        let (left, right, [mut and, mut or, mut not]) = ([0, 0, 2, 2], [0, 1, 0, 1], [[9; 4]; 3]);
        binary::and(engine, &left, &right, &mut and);
        binary::or(engine, &left, &right, &mut or);
        binary::not(engine, &left, &mut not);
        assert_eq!([and, or, not], [[0, 0, 0, 1], [0, 1, 1, 1], [1, 1, 0, 0]]);
        for (function, expected) in [(Integer::Add, i64::MIN + 1), (Integer::Sub, i64::MAX - 2), (Integer::Mul, -2)] {
            let mut y = [0];
            function.forward(engine, Some(&[i64::MAX]), &[2], &mut y);
            assert_eq!(y, [expected]);
            y = [i64::MAX];
            function.forward(engine, None, &[2], &mut y);
            assert_eq!(y, [expected]);
        }
    }
}

#[test]
fn selection_ignores_the_operand_that_it_does_not_take() {
    let (condition, a, b) = ([7, 0].repeat(40_001), [1.0, f32::NAN].repeat(40_001), [f32::NAN, 2.0].repeat(40_001));
    let results = agree("select", 0.0, |engine| {
        let (mut y, mut da, mut db) =
            (stale(a.len()), Buffer::new(a.len(), Store::Overwrite), Buffer::new(a.len(), Store::Add));
        binary::select(engine, &condition, &a, &b, &mut y);
        binary::select_backward(engine, &condition, &y, Some(da.target()), Some(db.target()));
        [y, da.values, db.values]
    });
    assert!(results == [[1.0, 2.0], [1.0, 0.0], [0.25, 2.25]].map(|pair| pair.repeat(40_001)));
}
