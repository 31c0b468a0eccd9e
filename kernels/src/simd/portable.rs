//! Four lanes in plain Rust, which the compiler vectorises as far as the target allows.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use super::{MAX_LANES, Mask, Simd, Vector};

#[derive(Clone, Copy)]
pub struct Portable(());

#[derive(Clone, Copy)]
#[repr(align(16))]
pub struct Floats([f32; 4]);

/// The result of a comparison: true or false for each lane.
#[derive(Clone, Copy)]
pub struct LaneMask([bool; 4]);

impl Portable {
    #[inline]
    pub fn new() -> Self {
        Self(())
    }
}

#[inline(always)]
fn lanes<T>(lane: impl Fn(usize) -> T) -> [T; 4] {
    [lane(0), lane(1), lane(2), lane(3)]
}

/// Defines methods by their value in lane `i`.
macro_rules! lanewise {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ident { |$i:pat_param| $lane:expr })*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            $result(lanes(|$i| $lane))
        }
    )*};
}

macro_rules! operators {
    ($wrapper:ident: $($operator:ident $method:ident),*) => {$(
        impl $operator for $wrapper {
            type Output = Self;

            lanewise! { fn $method(self, other: Self) -> $wrapper { |i| self.0[i].$method(other.0[i]) } }
        }
    )*};
}

impl Simd for Portable {
    type Vector = Floats;
    type Mask = LaneMask;
    type Interleaved = Self;
    const LANES: usize = 4;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn interleaved(self) -> Self {
        self
    }

    #[inline(never)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    unsafe fn read(self, source: *const f32) -> Floats {
        // SAFETY: the caller proves the memory.
        Floats(unsafe { source.cast::<[f32; 4]>().read() })
    }

    #[inline(always)]
    unsafe fn read_partial(self, source: *const f32, count: usize) -> Floats {
        // SAFETY: the caller proves `count` elements.
        unsafe {
            if count == 4 { self.read(source) } else { Floats(lanes(|i| if i < count { *source.add(i) } else { 0.0 })) }
        }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [Floats; MAX_LANES]) {
        let columns = lanes(|column| Floats(lanes(|row| rows[row].0[column])));
        rows[..4].copy_from_slice(&columns);
    }

    lanewise! {
        fn splat(self, value: f32) -> Floats { |_| value }
        fn first_lanes(self, count: usize) -> LaneMask { |i| i < count }
    }
}

operators!(Floats: Add add, Sub sub, Mul mul, Div div);
operators!(LaneMask: BitAnd bitand, BitOr bitor);

impl Neg for Floats {
    type Output = Self;

    lanewise! { fn neg(self) -> Floats { |i| -self.0[i] } }
}

/// Two factors, since one normal number does not span the range.
#[inline(always)]
fn scale_by_power_of_two(value: f32, exponent: i32) -> f32 {
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    value * power(exponent >> 1) * power(exponent - (exponent >> 1))
}

/// From 2^23 on every f32 is an integer, so adding that rounds, with no call to the maths library.
#[inline(always)]
fn round(value: f32) -> f32 {
    const INTEGERS: f32 = 8_388_608.0;
    if value.abs() < INTEGERS { (value.abs() + INTEGERS - INTEGERS).copysign(value) } else { value }
}

impl Vector for Floats {
    type Mask = LaneMask;
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn write(self, target: *mut f32) {
        // SAFETY: the caller proves the memory.
        unsafe { target.cast::<[f32; 4]>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn write_partial(self, target: *mut f32, count: usize) {
        // SAFETY: the caller proves `count` elements.
        unsafe { if count == 4 { self.write(target) } else { target.copy_from_nonoverlapping(self.0.as_ptr(), count) } }
    }

    lanewise! {
        fn mul_add(self, factor: Self, addend: Self) -> Floats { |i| self.0[i] * factor.0[i] + addend.0[i] }
        fn sqrt(self) -> Floats { |i| self.0[i].sqrt() }
        fn abs(self) -> Floats { |i| self.0[i].abs() }
        fn copy_sign(self, sign: Self) -> Floats { |i| self.0[i].copysign(sign.0[i]) }
        fn min(self, other: Self) -> Floats { |i| if other.0[i] < self.0[i] { other.0[i] } else { self.0[i] } }
        fn max(self, other: Self) -> Floats { |i| if other.0[i] > self.0[i] { other.0[i] } else { self.0[i] } }
        fn round(self) -> Floats { |i| round(self.0[i]) }
        fn scale_by_power_of_two(self, exponent: Self) -> Floats {
            |i| scale_by_power_of_two(self.0[i], exponent.0[i] as i32)
        }
        fn exponent(self) -> Floats { |i| ((self.0[i].to_bits() >> 23) as i32 - 127) as f32 }
        fn mantissa(self) -> Floats { |i| f32::from_bits(self.0[i].to_bits() & 0x007f_ffff | 1f32.to_bits()) }
        fn less(self, other: Self) -> LaneMask { |i| self.0[i] < other.0[i] }
        fn less_or_equal(self, other: Self) -> LaneMask { |i| self.0[i] <= other.0[i] }
        fn equal(self, other: Self) -> LaneMask { |i| self.0[i] == other.0[i] }
        fn select(mask: LaneMask, if_true: Self, if_false: Self) -> Floats {
            |i| if mask.0[i] { if_true.0[i] } else { if_false.0[i] }
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        self.0[0].max(self.0[2]).max(self.0[1].max(self.0[3]))
    }
}

impl Not for LaneMask {
    type Output = Self;

    lanewise! { fn not(self) -> LaneMask { |i| !self.0[i] } }
}

impl Mask for LaneMask {
    const LANES: usize = 4;

    #[inline(always)]
    fn bits(self) -> u32 {
        lanes(|i| u32::from(self.0[i]) << i).iter().sum()
    }
}
