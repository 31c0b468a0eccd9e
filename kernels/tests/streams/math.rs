//! The error bounds of the vector maths, measured through the unary functions that expose it.

use slotgrad_kernels::unary::Unary;

use super::*;

/// Asserts that the error is within `bound(x, exact)` for evenly spaced arguments, and for those of every magnitude.
fn assert_bound(function: Unary, [low, high]: [f32; 2], exact: impl Fn(f64) -> f64, bound: impl Fn(f64, f64) -> f64) {
    let any_magnitude =
        (0..u32::MAX).step_by(40_009).map(f32::from_bits).filter(|x| x.abs() > 1e-30 && (low..=high).contains(x));
    let x: Vec<_> = uniform("x", 100_000, low.max(-100.0), high.min(100.0)).into_iter().chain(any_magnitude).collect();
    let exact: Vec<_> = x.iter().map(|&x| exact(x.into())).collect();
    for engine in engines()[1..].iter().filter(|engine| engine.threads() == 1) {
        let mut y = stale(x.len());
        function.forward(engine, Some(&x), &mut y);
        for ((&x, &y), &exact) in x.iter().zip(&y).zip(&exact) {
            let (error, bound) = ((f64::from(y) - exact).abs(), bound(x.into(), exact));
            assert!(error <= bound, "{function:?}({x}) is off by {error:e}, more than {bound:e}, on {engine:?}");
        }
    }
}

fn relative(bound: f64) -> impl Fn(f64, f64) -> f64 {
    move |_, exact| bound * exact.abs()
}

#[test]
fn exponentials_and_logarithms_keep_their_bounds() {
    assert_bound(Unary::Exp, [-87.0, 88.7], f64::exp, relative(2e-7));
    assert_bound(Unary::Elu { alpha: 1.0 }, [f32::MIN, 0.0], f64::exp_m1, relative(3e-7));
    assert_bound(Unary::Log, [1e-30, f32::MAX], f64::ln, relative(3e-7));
    assert_bound(Unary::Log, [0.5, 2.0], f64::ln, relative(3e-7));
    assert_bound(Unary::Softplus { beta: 1.0, threshold: 99.0 }, [-80.0, 80.0], |x| x.exp().ln_1p(), relative(4e-7));
    assert_bound(Unary::Pow(2.5), [1e-14, 1e14], |x| x.powf(2.5), |_, exact| 3e-7 * (1.0 + exact.ln().abs()) * exact);
}

#[test]
fn sigmoids_keep_their_bounds() {
    assert_bound(Unary::Sigmoid, [-87.0, f32::MAX], |x| 1.0 / (1.0 + (-x).exp()), relative(3e-7));
    assert_bound(Unary::Tanh, [f32::MIN, f32::MAX], f64::tanh, relative(3e-7));
    let gelu = |x: f64| {
        let mut y = [x as f32];
        Unary::Gelu.forward(&engines()[0], None, &mut y);
        f64::from(y[0])
    };
    assert_bound(Unary::Gelu, [-12.0, 12.0], gelu, |x, exact| 6e-7 * (1.0 + x * x / 8.0) * exact.abs());
    for (x, cdf) in [(1.0, 0.841_344_746), (-2.5, 6.209_665_33e-3), (-3.0, 1.349_898_03e-3), (-10.0, 7.619_853_02e-24)]
    {
        assert!((gelu(x) / x / cdf - 1.0).abs() < 1e-7, "the reference at {x}");
    }
}

#[test]
fn sines_keep_their_bounds() {
    for range in [[f32::MIN, f32::MAX], [-7.0, 7.0]] {
        assert_bound(Unary::Sin, range, f64::sin, |_, _| 2e-7);
        assert_bound(Unary::Cos, range, f64::cos, |_, _| 2e-7);
    }
}
