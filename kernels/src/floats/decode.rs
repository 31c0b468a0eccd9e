//! How each stored form becomes vectors of `f32`. Widening and the products of a single row both run this code.

use crate::simd::{Simd, Vector};

/// A form whose numbers come in units of one size.
pub trait Decode {
    const COUNT: usize;
    const BYTES: usize;

    /// Calls `each`, an `#[inline(always)]` closure, with every vector of one unit and its position there, in order.
    fn decode<S: Simd>(simd: S, unit: &[u8], each: impl FnMut(usize, S::Vector));
}

/// Evaluates `$body` with `$format` as the [`Decode`] of a `BlockType`.
macro_rules! with_format {
    ($kind:expr, |$format:ident| $body:expr) => {
        with_format!(@each $kind, $format, $body, Q8_0 Q5_0 Q5_1 Q4_0 Q4_1 Q6_K Q5_K Q4_K Q3_K Q2_K IQ4_NL IQ4_XS)
    };
    (@each $kind:expr, $format:ident, $body:expr, $($name:ident)*) => {
        match $kind {
            $($crate::BlockType::$name => {
                type $format = $crate::floats::decode::$name;
                $body
            })*
        }
    };
}
pub(crate) use with_format;

macro_rules! plain_formats {
    ($($name:ident, $bytes:literal, $load:ident;)*) => {$(
        pub struct $name;

        impl Decode for $name {
            const COUNT: usize = 64;
            const BYTES: usize = 64 * $bytes;

            #[inline(always)]
            fn decode<S: Simd>(simd: S, unit: &[u8], mut each: impl FnMut(usize, S::Vector)) {
                for vector in 0..Self::COUNT / S::LANES {
                    each(vector * S::LANES, simd.$load(&unit[vector * S::LANES * $bytes..]));
                }
            }
        }
    )*};
}

plain_formats! {
    F32, 4, load_f32;
    Bf16, 2, load_bf16;
    F16, 2, load_f16;
}

/// 16 weights of a block. Each is `scale × integer + offset`.
struct Run<I, V> {
    integers: I,
    scale: V,
    offset: Option<V>,
}

/// The integers of a [`Run`].
trait Integers: Copy {
    /// A vector of them from `first` on, after `scaled` has made weights of them.
    fn weights<S: Simd>(self, simd: S, first: usize, scaled: impl Fn(S::Vector) -> S::Vector) -> S::Vector;
}

/// Signed.
#[derive(Clone, Copy)]
struct Bytes([u8; 16]);

impl Integers for Bytes {
    #[inline(always)]
    fn weights<S: Simd>(self, simd: S, first: usize, scaled: impl Fn(S::Vector) -> S::Vector) -> S::Vector {
        scaled(simd.load_i8(&self.0[first..]))
    }
}

/// The low or the high halves of some bytes, by their shift, and what their values stand for.
#[derive(Clone, Copy)]
struct Nibbles<'a>(&'a [u8], usize, Levels);

#[derive(Clone, Copy)]
enum Levels {
    From(i8),
    /// Closer together near zero.
    Uneven,
}

impl Integers for Nibbles<'_> {
    #[inline(always)]
    fn weights<S: Simd>(self, simd: S, first: usize, scaled: impl Fn(S::Vector) -> S::Vector) -> S::Vector {
        const UNEVEN: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
        let Self(bytes, shift, levels) = self;
        let (table, integers) = match levels {
            Levels::From(least) => (
                less([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15], -least as u8),
                less(bits(bytes, 0, shift, 4), -least as u8),
            ),
            Levels::Uneven => (bytemuck::cast(UNEVEN), simd.look_up(&UNEVEN, bits(bytes, 0, shift, 4))),
        };
        // Where a vector holds all 16 weights that there can be, they are scaled first and then chosen from.
        match simd.choose_by_nibbles(scaled(simd.load_i8(&table)), bytes, shift) {
            Some(chosen) => chosen,
            None => Bytes(integers).weights(simd, first, scaled),
        }
    }
}

impl<I: Integers, V: Vector> Run<I, V> {
    #[inline(always)]
    fn vector<S: Simd<Vector = V>>(&self, simd: S, first: usize) -> V {
        self.integers.weights(
            simd,
            first,
            #[inline(always)]
            |own| if let Some(offset) = self.offset { own.mul_add(self.scale, offset) } else { own * self.scale },
        )
    }
}

/// Declares each type of block, with the code that gives its `$run`th [`Run`].
macro_rules! block_formats {
    ($($name:ident, $count:literal, $bytes:literal, |$simd:ident, $block:ident, $run:ident| $body:block)*) => {$(
        #[allow(non_camel_case_types)]
        pub struct $name;

        impl Decode for $name {
            const COUNT: usize = $count;
            const BYTES: usize = $bytes;

            #[inline(always)]
            fn decode<S: Simd>($simd: S, unit: &[u8], mut each: impl FnMut(usize, S::Vector)) {
                let $block: &[u8; $bytes] = unit.first_chunk().expect("the unit is a whole block");
                // Spelled out, so that every shift and position is a constant.
                block_formats!(@runs $count, $run, {
                    let own: Run<_, S::Vector> = $body;
                    for vector in 0..16 / S::LANES {
                        each(16 * $run + vector * S::LANES, own.vector($simd, vector * S::LANES));
                    }
                });
            }
        }
    )*};
    (@runs $count:literal, $run:ident, $body:block) => {
        block_formats!(@each $count, $run, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@each $count:literal, $run:ident, $body:block, $($number:literal)*) => {$(
        if const { 16 * $number < $count } {
            let $run: usize = $number % ($count / 16);
            $body
        }
    )*};
}

block_formats! {
    Q8_0, 32, 34, |simd, block, run| {
        Run { integers: Bytes(bits(block, 2 + 16 * run, 0, 8)), scale: half(simd, block, 0), offset: None }
    }
    Q4_0, 32, 18, |simd, block, run| {
        Run { integers: Nibbles(&block[2..], 4 * run, Levels::From(-8)), scale: half(simd, block, 0), offset: None }
    }
    Q4_1, 32, 20, |simd, block, run| {
        Run { integers: Nibbles(&block[4..], 4 * run, Levels::From(0)), scale: half(simd, block, 0), offset: Some(half(simd, block, 2)) }
    }
    Q5_0, 32, 22, |simd, block, run| {
        let integers = joined(bits(block, 6, 4 * run, 4), simd.spread_bits(word(block, 2 + 2 * run)), 4);
        Run { integers: Bytes(less(integers, 16)), scale: half(simd, block, 0), offset: None }
    }
    Q5_1, 32, 24, |simd, block, run| {
        let integers = Bytes(joined(bits(block, 8, 4 * run, 4), simd.spread_bits(word(block, 4 + 2 * run)), 4));
        Run { integers, scale: half(simd, block, 0), offset: Some(half(simd, block, 2)) }
    }
    Q2_K, 256, 84, |simd, block, run| {
        let integers = Bytes(bits(block, 16 + 32 * (run / 8) + 16 * (run % 2), run % 8 / 2 * 2, 2));
        let offset = -half(simd, block, 82) * simd.splat((block[run] >> 4).into());
        Run { integers, scale: half(simd, block, 80) * simd.splat((block[run] & 15).into()), offset: Some(offset) }
    }
    Q3_K, 256, 110, |simd, block, run| {
        let low = bits(block, 32 + 32 * (run / 8) + 16 * (run % 2), run % 8 / 2 * 2, 2);
        let integers = Bytes(less(joined(low, bits(block, 16 * (run % 2), run / 2, 1), 2), 4));
        let factor = block[96 + run % 8] >> (run / 8 * 4) & 15 | (block[104 + run % 4] >> (run / 4 * 2) & 3) << 4;
        Run { integers, scale: half(simd, block, 108) * simd.splat((factor as i8 - 32).into()), offset: None }
    }
    Q4_K, 256, 144, |simd, block, run| {
        let integers = Nibbles(&block[16 + 32 * (run / 4) + 16 * (run % 2)..], run / 2 % 2 * 4, Levels::From(0));
        with_six_bit_scales(simd, block, run / 2, integers)
    }
    Q5_K, 256, 176, |simd, block, run| {
        let low = bits(block, 48 + 32 * (run / 4) + 16 * (run % 2), run / 2 % 2 * 4, 4);
        with_six_bit_scales(simd, block, run / 2, Bytes(joined(low, bits(block, 16 + 16 * (run % 2), run / 2, 1), 4)))
    }
    Q6_K, 256, 210, |simd, block, run| {
        let low = bits(block, 64 * (run / 8) + 16 * (run % 4), run % 8 / 4 * 4, 4);
        let high = bits(block, 128 + 32 * (run / 8) + 16 * (run % 2), run % 8 / 2 * 2, 2);
        let scale = half(simd, block, 208) * simd.splat((block[192 + run] as i8).into());
        Run { integers: Bytes(less(joined(low, high, 4), 32)), scale, offset: None }
    }
    IQ4_NL, 32, 18, |simd, block, run| {
        Run { integers: Nibbles(&block[2..], 4 * run, Levels::Uneven), scale: half(simd, block, 0), offset: None }
    }
    IQ4_XS, 256, 136, |simd, block, run| {
        let factor = block[4 + run / 4] >> (run / 2 % 2 * 4) & 15 | ((word(block, 2) >> (run / 2 * 2) & 3) as u8) << 4;
        let integers = Nibbles(&block[8 + 16 * (run / 2)..], run % 2 * 4, Levels::Uneven);
        Run { integers, scale: half(simd, block, 0) * simd.splat((factor as i8 - 32).into()), offset: None }
    }
}

#[inline(always)]
fn word(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

#[inline(always)]
fn half<S: Simd>(simd: S, block: &[u8], at: usize) -> S::Vector {
    simd.splat_f16(word(block, at))
}

/// A field of `width` bits, from each of 16 bytes.
#[inline(always)]
fn bits(block: &[u8], at: usize, shift: usize, width: u32) -> [u8; 16] {
    let mut fields = [0; 16];
    for index in 0..16 {
        fields[index] = block[at + index] >> shift & u8::MAX >> (8 - width);
    }
    fields
}

#[inline(always)]
fn joined(mut low: [u8; 16], high: [u8; 16], shift: u32) -> [u8; 16] {
    for index in 0..16 {
        low[index] |= high[index] << shift;
    }
    low
}

#[inline(always)]
fn less(mut integers: [u8; 16], amount: u8) -> [u8; 16] {
    for integer in &mut integers {
        *integer = integer.wrapping_sub(amount);
    }
    integers
}

/// Eight groups of 32 weights each have a factor of the block's scale and one of its offset, packed into 12 bytes.
#[inline(always)]
fn with_six_bit_scales<S: Simd, I>(simd: S, block: &[u8], group: usize, integers: I) -> Run<I, S::Vector> {
    let packed = &block[4..16];
    let (scale, offset) = match group {
        ..4 => (packed[group] & 63, packed[group + 4] & 63),
        _ => (packed[group + 4] & 15 | packed[group - 4] >> 6 << 4, packed[group + 4] >> 4 | packed[group] >> 6 << 4),
    };
    let offset = -half(simd, block, 2) * simd.splat(offset.into());
    Run { integers, scale: half(simd, block, 0) * simd.splat(scale.into()), offset: Some(offset) }
}
