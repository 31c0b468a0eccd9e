//! Convolution and its gradients.

use slotgrad_kernels::conv::{Conv, ConvAxis};
use slotgrad_kernels::matmul::Epilogue;
use slotgrad_kernels::{Engine, Target};

use crate::support::{
    Buffer, Random, assert_engines_agree, assert_gradient, assert_rounded_engines_agree, dot, stale, tuned_engines,
};

/// The lengths of `x`, the weight and `y`.
fn lens(conv: &Conv) -> [usize; 3] {
    let Conv { batch, height, width, in_channels, out_channels, groups } = *conv;
    [
        batch * height.input * width.input * in_channels,
        out_channels * in_channels / groups * height.kernel * width.kernel,
        batch * height.output * width.output * out_channels,
    ]
}

fn any_axis(random: &mut Random, most_input: usize) -> ConvAxis {
    let (input, kernel) = (random.size(most_input), random.pick(&[1, 1, 2, 3, 3, 4, 7]));
    let (stride, padding, dilation) =
        (random.pick(&[1, 1, 2, 3, 4]), random.below(4), random.pick(&[1, 1, 1, 2, 3, 11]));
    let free = ConvAxis { input, output: random.size(most_input), kernel, stride, padding, dilation };
    ConvAxis::new(input, kernel, stride, padding, dilation).filter(|_| random.below(5) > 0).unwrap_or(free)
}

/// A square kernel on `[batch, height, width]`.
fn square(
    images: [usize; 3],
    channels: [usize; 2],
    groups: usize,
    kernel: usize,
    stride: usize,
    padding: usize,
) -> Conv {
    let [height, width] = [images[1], images[2]].map(|input| ConvAxis::new(input, kernel, stride, padding, 1).unwrap());
    Conv { batch: images[0], height, width, in_channels: channels[0], out_channels: channels[1], groups }
}

fn check(engines: &[Engine], random: &mut Random, conv: Conv) {
    let [x, weight, dy] = lens(&conv).map(|len| random.values(len));
    let [dx, dweight, y] = lens(&conv).map(|len| random.buffer(len));
    let dbias = random.buffer(conv.out_channels);
    let addends = [conv.out_channels, dy.len(), conv.in_channels, x.len()].map(|len| random.maybe_values(len));
    let [y_epilogue, dx_epilogue] = [0, 2].map(|i| Epilogue {
        bias: addends[i].as_deref(),
        residual: addends[i + 1].as_deref(),
        relu: random.flip(),
    });
    let y_before = y.clone();
    let run = |engine: &Engine| {
        let [mut y, mut dx, mut dweight, mut dbias] = [&y, &dx, &dweight, &dbias].map(Buffer::clone);
        conv.forward(engine, &x, &weight, y_epilogue, y.target(), &mut stale(conv.forward_scratch(engine)));
        if let Some(packing) = conv.packing(engine) {
            let (mut again, mut packed) = (y_before.clone(), stale(packing.len));
            let mut scratch = stale(conv.forward_scratch(engine));
            conv.pack(engine, &weight, &mut packed);
            conv.forward_packed(engine, &x, &packed, y_epilogue, again.target(), &mut scratch);
            assert!(again.values == y.values, "packing changes the result of {conv:?} on {engine:?}");
        }
        let mut scratch = stale(conv.input_gradient_scratch(engine));
        conv.input_gradient(engine, &dy, &weight, dx_epilogue, dx.target(), &mut scratch);
        let mut scratch = stale(conv.weight_gradient_scratch(engine));
        conv.weight_gradient(engine, &x, &dy, Some(dweight.target()), Some(dbias.target()), &mut scratch);
        vec![y.values, dx.values, dweight.values, dbias.values]
    };
    assert_engines_agree(engines, &conv, run);
    assert_rounded_engines_agree(engines, random, 0.0, &conv, run);
}

#[test]
fn a_small_convolution_has_its_known_value() {
    let (height, width) = (ConvAxis::new(2, 2, 1, 0, 1).unwrap(), ConvAxis::new(3, 2, 2, 1, 1).unwrap());
    let conv = Conv { batch: 1, height, width, in_channels: 1, out_channels: 1, groups: 1 };
    let (x, weight, mut y) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [1000.0, 100.0, 10.0, 1.0], [0.0; 2]);
    conv.forward(&Engine::reference(), &x, &weight, Epilogue::default(), Target::overwrite(&mut y), &mut []);
    assert_eq!(y, [104.0, 2356.0]);
}

#[test]
fn any_geometry_agrees_with_the_reference() {
    let (engines, mut random) = (tuned_engines(), Random(5));
    for _ in 0..300 {
        let (groups, inputs, outputs) = match random.below(5) {
            0 => (2 + random.below(150), 1, 1),
            1 => (2 + random.below(3), random.size(5), random.size(20)),
            2 => (1 + random.below(2), random.size(50), random.size(4)),
            _ => (1, random.size(20), random.size(80)),
        };
        let (batch, height, width) = (random.size(3), any_axis(&mut random, 9), any_axis(&mut random, 14));
        let (in_channels, out_channels) = (groups * inputs, groups * outputs);
        check(&engines, &mut random, Conv { batch, height, width, in_channels, out_channels, groups });
    }
}

#[test]
fn wide_layers_and_long_depthwise_rows_agree_with_the_reference() {
    let (engines, mut random) = (tuned_engines(), Random(16));
    for conv in [
        square([3, 7, 8], [130, 140], 1, 3, 1, 1),
        square([1, 14, 15], [200, 90], 1, 3, 1, 0),
        square([1, 50, 52], [30, 140], 1, 3, 1, 1),
        square([1, 52, 49], [270, 62], 1, 3, 1, 1),
        square([2, 5, 300], [101, 101], 101, 5, 2, 2),
    ] {
        check(&engines, &mut random, conv);
    }
}

#[test]
fn many_patches_and_blocks_agree_with_the_reference() {
    let (engines, mut random) = (tuned_engines(), Random(6));
    for conv in [
        square([5, 28, 28], [1, 32], 1, 3, 1, 1),
        square([2, 45, 39], [3, 40], 1, 7, 2, 3),
        square([3, 17, 18], [33, 70], 1, 3, 2, 1),
        square([1, 2, 1000], [5, 9], 1, 2, 1, 1),
        square([1, 3, 900], [9, 5], 1, 3, 2, 0),
        square([2, 4, 5], [130, 150], 1, 3, 1, 1),
        square([1, 3, 3], [300, 70], 1, 3, 1, 1),
        square([3, 20, 21], [200, 200], 200, 5, 2, 2),
        square([3, 14, 15], [50, 70], 1, 1, 1, 0),
        square([3, 14, 15], [50, 70], 1, 1, 2, 0),
    ] {
        check(&engines, &mut random, conv);
    }
}

#[test]
fn large_three_by_three_convolutions_agree_with_the_reference() {
    let (engines, mut random) = (tuned_engines(), Random(7));
    for conv in [
        square([7, 32, 32], [16, 16], 1, 3, 1, 1),
        square([5, 14, 14], [32, 64], 1, 3, 1, 1),
        square([9, 7, 7], [70, 90], 1, 3, 1, 1),
        square([3, 19, 23], [13, 21], 1, 3, 1, 0),
        square([2, 15, 17], [37, 12], 1, 3, 1, 3),
    ] {
        check(&engines, &mut random, conv);
        check(&engines, &mut random, conv);
    }
}

#[test]
fn far_apart_taps_need_little_scratch() {
    let (engines, axis) = (tuned_engines(), ConvAxis::new(9, 3, 1, 100_000, 100_000).unwrap());
    let conv = Conv { batch: 2, height: axis, width: axis, in_channels: 3, out_channels: 5, groups: 1 };
    assert!(engines.iter().all(|engine| conv.forward_scratch(engine) < 1 << 15));
    check(&engines, &mut Random(19), conv);
}

#[test]
fn gradients_match_finite_differences() {
    let (engine, mut random) = (Engine::reference(), Random(8));
    for _ in 0..30 {
        let (height, width) = (any_axis(&mut random, 5), any_axis(&mut random, 6));
        let conv = Conv { batch: 2, height, width, in_channels: 4, out_channels: 6, groups: random.pick(&[1, 2]) };
        let ([x, weight, dy], bias) = (lens(&conv).map(|len| random.values(len)), random.values(6));
        let loss = |x: &[f32], weight: &[f32], bias: &[f32]| {
            let (mut y, epilogue) = (Buffer::stale(dy.len()), Epilogue { bias: Some(bias), ..Epilogue::default() });
            conv.forward(&engine, x, weight, epilogue, y.target(), &mut []);
            dot(&y.values, &dy)
        };
        let [mut dx, mut dweight, mut dbias] = [x.len(), weight.len(), 6].map(Buffer::stale);
        conv.input_gradient(&engine, &dy, &weight, Epilogue::default(), dx.target(), &mut []);
        conv.weight_gradient(&engine, &x, &dy, Some(dweight.target()), Some(dbias.target()), &mut []);
        assert_gradient("dx", &x, &dx.values, |x| loss(x, &weight, &bias));
        assert_gradient("dweight", &weight, &dweight.values, |weight| loss(&x, weight, &bias));
        assert_gradient("dbias", &bias, &dbias.values, |bias| loss(&x, &weight, bias));
    }
}
