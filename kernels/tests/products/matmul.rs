//! Matrix products and the linear layer.

use slotgrad_kernels::linear::Linear;
use slotgrad_kernels::matmul::{BatchAxis, Epilogue, Matmul, Strides};
use slotgrad_kernels::{Engine, Isa, Precision, Target};

use crate::support::{
    Buffer, Random, assert_engines_agree, assert_gradient, assert_rounded_engines_agree, dot, stale, tuned_engines,
};

/// Row-major or column-major with or without gaps, strided both ways, or broadcast.
fn any_strides(random: &mut Random, rows: usize, columns: usize) -> Strides {
    let gap = random.pick(&[0, 0, 3, 150]);
    match random.below(9) {
        0..=2 => Strides::row_major(columns + gap),
        3..=5 => Strides::row_major(rows + gap).transposed(),
        6 => Strides { row: 2 * columns + gap, column: 2 },
        7 => Strides { row: 0, column: random.below(2) },
        _ => Strides { row: 1, column: 0 },
    }
}

fn span(rows: usize, columns: usize, strides: Strides) -> usize {
    if rows * columns == 0 { 0 } else { (rows - 1) * strides.row + (columns - 1) * strides.column + 1 }
}

fn check(engines: &[Engine], random: &mut Random, product: Matmul) {
    let Matmul { rows, depth, columns, .. } = product;
    let (a, b) = (random.values(span(rows, depth, product.a)), random.values(span(depth, columns, product.b)));
    let c = random.buffer(span(rows, columns, Strides::row_major(product.c_row_stride)));
    let (bias, residual) = (random.maybe_values(columns), random.maybe_values(c.values.len()));
    let epilogue = Epilogue { bias: bias.as_deref(), residual: residual.as_deref(), relu: random.flip() };
    let run = |engine: &Engine| {
        let mut c = c.clone();
        product.run(engine, &a, &b, epilogue, c.target());
        vec![c.values]
    };
    assert_engines_agree(engines, &product, run);
    assert_rounded_engines_agree(engines, random, 0.0, &product, run);
}

#[test]
fn a_small_product_has_its_known_value() {
    let mut c = [10.0, 20.0, -900.0, 40.0];
    let epilogue: Epilogue = Epilogue { bias: Some(&[1.0, 2.0]), residual: Some(&[0.5; 4]), relu: true };
    let product = Matmul { alpha: 2.0, ..Matmul::new(2, 2, 2) };
    product.run(&Engine::reference(), &[1.0, 2.0, 3.0, 4.0], &[5.0, 6.0, 7.0, 8.0], epilogue, Target::add(&mut c));
    assert_eq!(c, [49.5, 66.5, 0.0, 142.5]);
}

#[test]
fn lower_precisions_round_the_operands_but_not_the_sum() {
    let third = 1.0 / 3.0;
    for engine in tuned_engines().iter().chain([&Engine::reference()]) {
        let dot = |precision, a: [f32; 2]| {
            let (engine, mut c) = (engine.with_precision(precision), [f32::NAN]);
            Matmul::new(1, 2, 1).run(&engine, &a, &[1.0; 2], Epilogue::default(), Target::overwrite(&mut c));
            c[0]
        };
        assert_eq!(dot(Precision::Bf16, [1024.0, third]), 1024.0 + 171.0 / 512.0);
        assert_eq!(dot(Precision::F16, [1024.0, third]), 1024.0 + 1365.0 / 4096.0);
        assert_eq!(dot(Precision::Bf16, [65520.0, 1.0]), 65537.0);
        assert_eq!(dot(Precision::F16, [65520.0, 1.0]), f32::INFINITY);
    }
}

#[test]
fn any_layout_agrees_with_the_reference() {
    let (engines, mut random) = (tuned_engines(), Random(1));
    for _ in 0..400 {
        let (rows, depth, columns) = (random.size(70), random.size(70), random.size(150));
        let (a, b) = (any_strides(&mut random, rows, depth), any_strides(&mut random, depth, columns));
        let (alpha, c_row_stride) = (random.pick(&[1.0, -0.5]), columns + random.pick(&[0, 5]));
        check(&engines, &mut random, Matmul { rows, depth, columns, alpha, a, b, c_row_stride });
    }
}

#[test]
fn products_of_many_blocks_agree_with_the_reference() {
    let (engines, mut random) = (tuned_engines(), Random(2));
    for (rows, depth, columns) in [
        (131, 530, 301),
        (1, 1100, 900),
        (3, 700, 513),
        (900, 600, 2),
        (53, 17, 4200),
        (11, 1030, 70),
        (1, 9001, 77),
        (21, 4099, 37),
    ] {
        let dense = Matmul::new(rows, depth, columns);
        for a in [dense.a, Strides::row_major(rows).transposed()] {
            for b in [dense.b, Strides::row_major(depth).transposed()] {
                check(&engines, &mut random, Matmul { a, b, ..dense });
            }
        }
    }
}

#[test]
fn batches_broadcast_and_sum() {
    let (engines, mut random) = (tuned_engines(), Random(3));
    for _ in 0..120 {
        let product = Matmul::new(random.size(50), random.size(70), random.size(70));
        let mut lens = [product.rows * product.depth, product.depth * product.columns, product.rows * product.columns];
        let mut batch = Vec::new();
        for _ in 0..random.below(4) {
            let size = random.size(5);
            let [a, b, c] = lens
                .each_mut()
                .map(|len| if random.below(4) == 0 { 0 } else { std::mem::replace(len, *len * size).max(1) });
            batch.insert(random.below(batch.len() + 1), BatchAxis { size, a, b, c });
        }
        let (a, b, c) = (random.values(lens[0]), random.values(lens[1]), random.buffer(lens[2]));
        assert_engines_agree(&engines, &(product, &batch), |engine| {
            let mut c = c.clone();
            product.run_batched(engine, &batch, &a, &b, c.target());
            vec![c.values]
        });
    }
}

#[test]
fn a_batch_has_its_known_value() {
    let batch = [BatchAxis { size: 2, a: 2, b: 0, c: 1 }, BatchAxis { size: 2, a: 1, b: 1, c: 0 }];
    let (a, b, mut c) = ([1.0, 2.0, 3.0, 4.0], [10.0, 100.0], Buffer::stale(2));
    Matmul::new(1, 1, 1).run_batched(&Engine::reference(), &batch, &a, &b, c.target());
    assert_eq!(c.values, [210.0, 430.0]);
}

#[test]
fn products_run_inside_a_parallel_loop() {
    let (mut random, layer) = (Random(20), Linear { rows: 40, inputs: 200, outputs: 100 });
    let (x, weights) = (random.values(40 * 200), random.values(12 * 100 * 200));
    assert_engines_agree(&tuned_engines(), &layer, |engine| {
        let mut y = stale(12 * 40 * 100);
        engine.parallel_chunks(&mut y, 40 * 100, |index, y| {
            layer.forward(engine, &x, &weights[index * 100 * 200..][..100 * 200], Epilogue::default(), y);
        });
        vec![y]
    });
}

#[test]
fn nan_passes_through_relu() {
    for engine in tuned_engines() {
        for rows in [1, 9] {
            let (mut x, mut y) = (vec![-1.0; rows * 40], vec![1.0; rows * 20]);
            x[7] = f32::NAN;
            let relu = Epilogue { relu: true, ..Epilogue::default() };
            Linear { rows, inputs: 40, outputs: 20 }.forward(&engine, &x, &[1.0; 800], relu, &mut y);
            assert!(y[..20].iter().all(|y| y.is_nan()) && y[20..].iter().all(|&y| y == 0.0), "{engine:?}");
        }
    }
}

#[test]
fn linear_gradients_match_finite_differences() {
    let (engine, mut random, layer) = (Engine::reference(), Random(4), Linear { rows: 3, inputs: 5, outputs: 4 });
    let [x, weight, bias, dy] = [15, 20, 4, 12].map(|len| random.values(len));
    let loss = |x: &[f32], weight: &[f32], bias: &[f32]| {
        let mut y = stale(12);
        layer.forward(&engine, x, weight, Epilogue { bias: Some(bias), ..Epilogue::default() }, &mut y);
        dot(&y, &dy)
    };
    let [mut dx, mut dweight, mut dbias] = [15, 20, 4].map(Buffer::stale);
    layer.input_gradient(&engine, &dy, &weight, dx.target());
    layer.weight_gradient(&engine, &x, &dy, Some(dweight.target()), Some(dbias.target()));
    assert_gradient("dx", &x, &dx.values, |x| loss(x, &weight, &bias));
    assert_gradient("dweight", &weight, &dweight.values, |weight| loss(&x, weight, &bias));
    assert_gradient("dbias", &bias, &dbias.values, |bias| loss(&x, &weight, bias));
}

#[test]
#[should_panic(expected = "overlap")]
fn overlapping_results_are_refused() {
    let (engine, batch) = (Engine::tuned(2, Isa::detect()).unwrap(), [BatchAxis { size: 2, a: 0, b: 0, c: 3 }]);
    Matmul::new(2, 2, 2).run_batched(&engine, &batch, &[0.0; 4], &[0.0; 4], Buffer::stale(8).target());
}

#[test]
#[should_panic(expected = "too short")]
fn strides_that_overflow_are_refused() {
    let product = Matmul { a: Strides { row: usize::MAX / 2 + 1, column: 1 }, ..Matmul::new(3, 2, 2) };
    let engine = Engine::tuned(1, Isa::detect()).unwrap();
    product.run(&engine, &[0.0; 6], &[0.0; 4], Epilogue::default(), Buffer::stale(6).target());
}
