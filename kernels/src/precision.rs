//! The number formats that products can round their operands to.

use std::borrow::Cow;
use std::fmt;

/// What products round their operands to: matrix products, convolution, attention and recurrences. Their sums stay
/// `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// No rounding.
    #[default]
    F32,
    /// 8 significant bits, with the range of `f32`.
    Bf16,
    /// 11 significant bits. From 65,520 on, a value becomes infinite.
    F16,
}

impl Precision {
    /// The nearest number of the format, and the even one of two.
    #[inline(always)]
    pub(crate) fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::Bf16 => round_to_bf16(value),
            Self::F16 => round_to_f16(value),
        }
    }

    /// The values as the reference loops multiply them.
    pub(crate) fn rounded(self, values: &[f32]) -> Cow<'_, [f32]> {
        if self == Self::F32 { values.into() } else { values.iter().map(|&value| self.round(value)).collect() }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        })
    }
}

// These are free of branches, so that the compiler vectorises them.

#[inline(always)]
pub(crate) fn round_to_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    // The carry could turn a NaN into a zero, and the cut into an infinity.
    f32::from_bits(if value.is_nan() { bits | 0x0040_0000 } else { nearest } & 0xffff_0000)
}

#[inline(always)]
pub(crate) fn narrowed(value: f32) -> half::bf16 {
    half::bf16::from_bits((round_to_bf16(value).to_bits() >> 16) as u16)
}

#[inline(always)]
pub(crate) fn round_to_f16(value: f32) -> f32 {
    const EXPONENT: u32 = 0x7f80_0000;
    const SMALLEST_NORMAL: f32 = 1.0 / 16384.0;
    // Adding a number with 13 more places before the point drops the 13 bits that f16 lacks.
    let power = (value.to_bits() & EXPONENT).clamp(SMALLEST_NORMAL.to_bits(), 65536f32.to_bits());
    let shift = f32::from_bits(power + (13 << 23));
    let nearest = value.abs() + shift - shift;
    if nearest > 65504.0 { f32::INFINITY } else { nearest }.copysign(value)
}

/// It computes with no denormal number, since a step flushes those to zero.
#[inline(always)]
pub(crate) fn widen_f16(bits: u16) -> f32 {
    const REBIAS: u32 = (127 - 15) << 23;
    const SMALLEST_NORMAL: f32 = 1.0 / 16384.0;
    let bits = u32::from(bits);
    let (sign, moved) = ((bits & 0x8000) << 16, (bits & 0x7fff) << 13);
    let subnormal = (f32::from_bits(moved | SMALLEST_NORMAL.to_bits()) - SMALLEST_NORMAL).to_bits();
    let normal = moved + if bits & 0x7c00 == 0x7c00 { 2 * REBIAS } else { REBIAS };
    f32::from_bits(sign | if bits & 0x7c00 == 0 { subnormal } else { normal })
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::{Precision, widen_f16};

    #[test]
    fn every_f16_is_widened_exactly() {
        for bits in 0..=u16::MAX {
            let (own, other) = (widen_f16(bits), f16::from_bits(bits).to_f32());
            assert!(own.to_bits() == other.to_bits() || (own.is_nan() && other.is_nan()));
        }
    }

    #[test]
    fn rounding_is_that_of_the_formats() {
        // Every sign, exponent and kept bit, with the dropped bits at and around a tie.
        let ends = [0, 1, 0xfff];
        for value in (0..1u32 << 20).flat_map(|high| ends.map(|low| f32::from_bits(high << 12 | low))) {
            let formats =
                [(Precision::Bf16, bf16::from_f32(value).to_f32()), (Precision::F16, f16::from_f32(value).into())];
            for (precision, expected) in formats {
                let actual = precision.round(value);
                let is_same = actual.to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan());
                assert!(is_same, "{value:e} in {precision} is {expected:e}, not {actual:e}");
            }
        }
    }
}
