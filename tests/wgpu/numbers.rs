//! What the shaders do for themselves, since WGSL lacks it or does it coarsely: functions, 16-bit floats and 64-bit integers.

use slotgrad::prelude::*;
use slotgrad::{bf16, f16};

use crate::common::*;
use crate::device::gpu;

type Line<'g, E = f32> = Tensor<'g, (Batch,), E>;

/// Numbers of every size and both signs, with the special ones. None is subnormal, since a GPU may take those for 0.
fn floats(seed: u64) -> Vec<f32> {
    let mut random = Random::new(seed);
    let drawn = (0..3000).map(|at| {
        let exponent = if at % 2 == 0 { 1 + random.below(254) } else { 117 + random.below(18) };
        f32::from_bits((random.below(2) << 31 | exponent << 23 | random.below(1 << 23)) as u32)
    });
    let mut special =
        [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 65519.0, 65520.0, f32::MAX, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    special.rotate_left(seed as usize);
    let every_pair = (0..13 * 13).map(|at| special[if seed == 0 { at % 13 } else { at / 13 }]);
    drawn.chain(every_pair).collect()
}

fn results<E: slotgrad::Element, R: slotgrad::Element>(
    device: Device,
    operands: &[Vec<E>; 2],
    function: impl for<'g> Fn(Line<'g, E>, Line<'g, E>) -> Line<'g, R>,
) -> Result<Vec<R>> {
    let g = GraphBuilder::new();
    let [(first, a), (second, b)] = ["a", "b"].map(|name| g.typed_input(name, (Batch.of(operands[0].len()),)));
    let (y, _) = (function(a, b).output(), b.output());
    let feed = Feed::new().with(first, &operands[0]).with(second, &operands[1]);
    Ok(Session::inference(g.build()?).device(device).build()?.predict(&feed, y)?.to_vec())
}

#[test]
fn functions_are_exact_to_a_few_last_places() -> Result<()> {
    type Case = (&'static str, for<'g> fn(Line<'g>, Line<'g>) -> Line<'g>, fn(f64, f64) -> f64, f64);
    let cases: [Case; 9] = [
        ("exp", |x, _| x.exp(), |x, _| x.exp(), 3e-7),
        ("log", |x, _| x.log(), |x, _| x.ln(), 3e-7),
        ("sqrt", |x, _| x.sqrt(), |x, _| x.sqrt(), 3e-7),
        ("tanh", |x, _| x.tanh(), |x, _| x.tanh(), 5e-7),
        ("sigmoid", |x, _| x.sigmoid(), |x, _| 1.0 / (1.0 + (-x).exp()), 5e-7),
        ("sin", |x, _| x.sin(), |x, _| x.sin(), 3e-7),
        ("cos", |x, _| x.cos(), |x, _| x.cos(), 3e-7),
        // The error of the logarithm grows with the result's exponent.
        ("pow", |x, y| x.pow(y), f64::powf, 2e-5),
        ("fmod", |x, y| x.fmod(y), |x, y| x % y, 0.0),
    ];
    let operands = [floats(0), floats(1)];
    for (name, function, exact, tolerance) in cases {
        for ((found, &x), &y) in results(gpu(), &operands, function)?.into_iter().zip(&operands[0]).zip(&operands[1]) {
            let expected = exact(x.into(), y.into());
            let is_close =
                (f64::from(found) - expected).abs() <= (tolerance * expected.abs()).max(f32::MIN_POSITIVE.into());
            let is_right = if (expected as f32).is_finite() {
                is_close
            } else {
                found == expected as f32 || (found.is_nan() && expected.is_nan())
            };
            assert!(is_right, "{name} of {x:e} and {y:e} is {found:e}, not {expected:e}");
        }
    }
    Ok(())
}

#[test]
fn conversions_and_integers_are_the_cpus() -> Result<()> {
    let cases: [for<'g> fn(Line<'g>, Line<'g>) -> Line<'g>; 5] = [
        |x, _| x.cast::<bf16>().to_f32(),
        |x, _| x.cast::<f16>().to_f32(),
        |x, _| x.equal(x).select(x, 0.0).to_i64().to_f32(),
        |x, _| x.equal(x).select(x, 0.0).cast::<i32>().to_f32() + x.equal(x).select(x, 0.0).cast::<u8>().to_f32(),
        |x, y| x.less(y).to_f32() + x.greater_or_equal(y).to_f32() * 2.0 + x.not_equal(y).to_f32() * 4.0,
    ];
    let operands = [floats(0), floats(1)];
    for (number, function) in cases.into_iter().enumerate() {
        let [found, expected] = [gpu(), Device::interpreter()].map(|device| results(device, &operands, function));
        for ((found, expected), x) in found?.into_iter().zip(expected?).zip(&operands[0]) {
            assert!(
                found == expected || (found.is_nan() && expected.is_nan()),
                "case {number} makes {found:e} of {x:e}, not {expected:e}"
            );
        }
    }

    let mut random = Random::new(2);
    let mut integer = |at: usize| {
        [i64::MIN, i64::MAX, -1]
            .get(at % 50)
            .copied()
            .unwrap_or((random.below(usize::MAX) as i64 >> random.below(64)) | 1)
    };
    let operands = [1, 7].map(|step| Vec::from_iter((0..2000).map(|at| integer(at * step / 3))));
    let cases: [for<'g> fn(Line<'g, i64>, Line<'g, i64>) -> Line<'g, i64>; 4] = [
        |a, b| a * b - a + b,
        |a, b| a.fmod(b),
        |a, b| a.floor_divide(b),
        |a, b| a.less(b).select(a.to_f32().to_i64(), b.cast::<i32>().to_i64()),
    ];
    for function in cases {
        assert_eq!(results(gpu(), &operands, function)?, results(Device::interpreter(), &operands, function)?);
    }
    Ok(())
}

#[test]
fn draws_are_the_cpus() -> Result<()> {
    let far_out = Init::truncated_normal(0.0, 1.0, 15.0, 20.0);
    for init in
        [Init::uniform(-1e38, 2e38), Init::normal(1.0, 2.0), Init::truncated_normal(0.0, 1.0, -0.5, 2.0), far_out]
    {
        let [found, expected] = [gpu(), Device::interpreter()].map(|device| {
            let g = GraphBuilder::new();
            let y = g.random((Batch.of(5000),), init).output();
            Result::<_>::Ok(
                Session::inference(g.build()?).seed(4).device(device).build()?.predict(&Feed::new(), y)?.to_vec(),
            )
        });
        assert_close(&found?, &expected?, 2e-6, &format!("{init:?}"));
    }
    Ok(())
}

#[test]
fn classes_are_drawn_as_on_the_cpu() -> Result<()> {
    let draws = |device| {
        let g = GraphBuilder::new();
        let classes = g.constant((Batch.of(40), Feature.of(300)), &noise(3, 40 * 300)).sample(Feature).output();
        Session::inference(g.build()?).device(device).build()?.predict(&Feed::new(), classes).map(|own| own.to_vec())
    };
    assert_eq!(draws(gpu())?, draws(Device::interpreter())?);
    Ok(())
}
