//! Fourier transforms and their windows. A last axis of size 2 has the real and the imaginary part.

use std::f32::consts::TAU;

use super::padding::PadValue;
use super::support::*;
use crate::ops::fourier::Complex;

pub(super) const RULES: Rules = &[
    ("DFT", One(transform)),
    ("STFT", One(short_time)),
    ("HannWindow", One(|n| window(n, [0.5, 0.5, 0.0]))),
    ("HammingWindow", One(hamming)),
    ("BlackmanWindow", One(|n| window(n, [0.42, 0.5, 0.08]))),
];

fn complex(x: Value<'_>) -> Result<Complex<'_>> {
    let last = x.rank() - 1;
    match x.fixed(last)? {
        1 => Ok(Complex::of_real(x.at(last, 0).floats())),
        2 => Ok(Complex([0, 1].map(|part| x.at(last, part).floats()))),
        parts => bail!(Size, "its last axis has {parts} positions, but a number has one part or two"),
    }
}

/// The spectrum of `x` along `axis`, or its first half.
fn spectrum(x: Value<'_>, axis: usize, is_halved: bool, is_inverse: bool) -> Result<Value<'_>> {
    let (last, own) = (x.rank() - 1, complex(x)?);
    let parts = if is_inverse { own.restored(axis) } else { own.transformed(axis) }.0;
    let whole = Value::concat(&parts.map(|part| x.shaped(part, x.shape()[..last].to_vec()).with_axis(last)), last);
    Ok(if is_halved { whole.slice(axis, 0, x.size(axis).over(2) + 1, 1) } else { whole })
}

fn one_size(n: &Node<'_, '_>, slot: usize) -> Result<Option<Formula>> {
    n.optional(slot)?.map(|own| Ok(own.scalar()?.formulas()?.remove(0))).transpose()
}

fn transform<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, is_halved, is_inverse) = (n.ranked(0, 2..)?, n.flag("onesided"), n.flag("inverse"));
    let axis = n.optional(2)?.map_or(Ok(n.int("axis", if n.opset < 20 { 1 } else { -2 })), |own| {
        own.scalar()?.known_integers().map(|own| own[0])
    })?;
    let (axis, last) = (position(position(axis, x.rank())? as i64, x.rank() - 1)?, x.rank() - 1);
    if is_halved && is_inverse {
        let length = one_size(n, 1)?.unwrap_or((x.size(axis) - 1) * 2);
        let signal = complex(x)?.mirrored(axis, n.context.dim(&length)).restored(axis).0[0];
        return Ok(x.shaped(signal, x.shape_with(axis..axis + 1, [length])[..last].to_vec()).with_axis(last));
    }
    let more = one_size(n, 1)?.map_or(0.into(), |length| length - x.size(axis));
    spectrum(x.pad(axis, [0.into(), more], PadValue::Constant(x.number(0.0))), axis, is_halved, is_inverse)
}

fn short_time<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let (x, window) = (n.ranked(0, 2..=3)?, n.optional(2)?.map(|_| n.ranked(2, 1..=1)).transpose()?);
    let x = if x.rank() == 2 { x.with_axis(2) } else { x };
    let size = one_size(n, 3)?.or(window.map(|own| own.size(0))).unwrap_or(x.size(1)).number().unwrap_or(0);
    let (size, hop) =
        (bounded("frame_length", size, 1)?, bounded("frame_step", n.input(1)?.scalar()?.known_integers()?[0], 1)?);
    let count = (x.size(1) - size as i64).over(hop as i64) + 1;
    let frames = x.shaped(
        x.tensor().windows(1, n.context.dim(&count), [size, hop, 1]),
        x.shape_with(1..2, [count, (size as i64).into()]),
    );
    spectrum(window.map_or(frames, |own| frames * own.along(2, frames)), 2, n.int("onesided", 1) != 0, false)
}

fn hamming<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let [a, b] = if n.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
    window(n, [n.float("alpha", a), n.float("beta", b), 0.0])
}

/// `a - b cos(t) + c cos(2 t)`, where `t` goes once around the circle.
fn window<'g>(n: &Node<'_, 'g>, [a, b, c]: [f32; 3]) -> Result<Value<'g>> {
    let size = n.input(0)?.scalar()?.formulas()?.remove(0);
    let period = n.context.integer((&size - i64::from(n.int("periodic", 1) == 0)).at_least(1)).cast(Kind::FLOAT);
    let angles = (n.context.range(&size).cast(Kind::FLOAT) / period).scaled(TAU);
    Ok(angles.map(|t| (t * 2.0).cos() * c - t.cos() * b + a).cast(n.kind("output_datatype")?.unwrap_or(Kind::FLOAT)))
}
