//! Work along one axis: extremes, rankings, running sums and softmax.

use slotgrad_kernels::reduce::{CumulativeSum, Extreme, TopK};
use slotgrad_kernels::softmax::Softmax;

use super::*;

fn floats(positions: &[i64]) -> Vec<f32> {
    positions.iter().map(|&position| position as f32).collect()
}

fn extremes(engine: &Engine, extreme: Extreme, x: &[f32], dy: &[f32], store: Store) -> [Vec<f32>; 3] {
    let (mut y, mut positions, mut dx) = (stale(dy.len()), vec![-1; dy.len()], Buffer::new(x.len(), store));
    extreme.forward(engine, x, &mut y);
    extreme.positions(engine, x, &mut positions);
    extreme.backward(engine, x, &y, dy, dx.target());
    [y, floats(&positions), dx.values]
}

#[test]
fn extremes_agree() {
    for axis in axes() {
        let (mut x, dy) = (coarse("x", axis.elements()), normal("dy", axis.lines()));
        x.iter_mut().skip(40).step_by(1009).for_each(|x| *x = f32::NAN);
        for (largest, store) in [true, false].into_iter().zip(STORES) {
            agree((axis, largest), 2e-7, |engine| extremes(engine, Extreme { axis, largest }, &x, &dy, store));
        }
    }
}

#[test]
fn ties_share_the_gradient_and_the_first_has_the_position() {
    let extreme = Extreme { axis: Axis { outer: 2, len: 3, inner: 1 }, largest: true };
    let x = [1.0, 3.0, 3.0, 9.0, f32::NAN, f32::NAN];
    let [y, positions, dx] = extremes(&engines()[0], extreme, &x, &[1.0; 2], Store::Overwrite);
    assert_close(&y, &[3.0, f32::NAN], 0.0, "y");
    assert_eq!((positions, &dx[..3]), (vec![1.0, 1.0], &[0.0, 0.5, 0.5][..]));
}

#[test]
fn top_k_is_the_start_of_a_stable_sort() {
    for axis in axes() {
        let mut x: Vec<_> = coarse("x", axis.elements()).iter().map(|x| x + 10.0).collect();
        x.iter_mut().skip(4).step_by(101).for_each(|x| *x = f32::NAN);
        for (k, largest) in [(0, true), (1, false), (axis.len.min(6), true), (axis.len, false)] {
            let [values, positions] = agree((axis, k), 0.0, |engine| {
                let (mut values, mut positions) = (stale(axis.lines() * k), vec![-1; axis.lines() * k]);
                TopK { axis, k, largest }.forward(engine, &x, &mut values, &mut positions);
                [values, floats(&positions)]
            });
            for (outer, inner) in (0..axis.lines()).map(|line| (line / axis.inner, line % axis.inner)) {
                let mut line: Vec<_> =
                    (0..axis.len).map(|at| (at as f32, x[(outer * axis.len + at) * axis.inner + inner])).collect();
                line.sort_by(|a, b| if largest { b.1.total_cmp(&a.1) } else { a.1.total_cmp(&b.1) });
                for (rank, (position, value)) in line[..k].iter().enumerate() {
                    let at = (outer * k + rank) * axis.inner + inner;
                    assert_eq!((positions[at], values[at].to_bits()), (*position, value.to_bits()), "{axis:?}, {k}");
                }
            }
        }
    }
}

#[test]
fn cumulative_sums_agree() {
    for (axis, store) in axes().flat_map(|axis| STORES.map(|store| (axis, store))) {
        let (x, dy) = (normal("x", axis.elements()), normal("dy", axis.elements()));
        let [y, dx] = agree_on_numbers(axis, 0.0, |engine| {
            let (mut y, mut dx) = (stale(x.len()), Buffer::new(x.len(), store));
            CumulativeSum { axis }.forward(engine, &x, &mut y);
            CumulativeSum { axis }.backward(engine, &dy, dx.target());
            [y, dx.values]
        });
        assert_eq!(y.first(), x.first());
        assert_transposed([&x, &dx], [&y, &dy], store, axis);
    }
}

fn normalise(engine: &Engine, softmax: Softmax, x: &[f32], dy: &[f32], store: Store) -> [Vec<f32>; 2] {
    let (mut y, mut dx) = (stale(x.len()), Buffer::new(x.len(), store));
    softmax.forward(engine, x, &mut y);
    softmax.backward(engine, &y, dy, dx.target());
    [y, dx.values]
}

#[test]
fn softmax_agrees() {
    for axis in axes().chain([Axis { outer: 2, len: 0, inner: 3 }]) {
        let (x, dy) = (normal("x", axis.elements()), normal("dy", axis.elements()));
        for (log, store) in [false, true].into_iter().flat_map(|log| STORES.map(|store| (log, store))) {
            agree_on_numbers((axis, log), 3e-6, |engine| normalise(engine, Softmax { axis, log }, &x, &dy, store));
        }
    }
}

#[test]
fn softmax_takes_extreme_logits() {
    let (low, nan) = (f32::NEG_INFINITY, f32::NAN);
    // Each line once adjacent, and once beside a copy of itself.
    for inner in [1, 2] {
        let spread = |lines: [f32; 9]| lines.iter().flat_map(|&value| vec![value; inner]).collect::<Vec<_>>();
        let x = spread([1e4, 1e4, low, -1e4, 0.0, 1e4, 1.0, nan, 2.0]);
        let expected = [
            [0.5, 0.5, 0.0, 0.0, 0.0, 1.0, nan, nan, nan],
            [-2f32.ln(), -2f32.ln(), low, -2e4, -1e4, 0.0, nan, nan, nan],
        ];
        for (log, expected) in [false, true].into_iter().zip(expected) {
            for engine in engines() {
                let softmax = Softmax { axis: Axis { outer: 3, len: 3, inner }, log };
                let [y, dx] = normalise(engine, softmax, &x, &vec![1.0; x.len()], Store::Overwrite);
                assert_close(&y, &spread(expected), 1e-10, engine);
                assert!(dx[..6 * inner].iter().all(|dx| dx.is_finite()));
            }
        }
    }
}
