//! Vectors of f32, so that a kernel is written once for every instruction set.
//!
//! A value of a [`Simd`] type is a token: it proves that the processor has the instructions. Vectors come only from
//! tokens, so their arithmetic is safe. A kernel is an `#[inline(always)]` function that is generic over the token,
//! and [`dispatch!`] compiles it once for each:
//!
//! ```text
//! #[inline(always)]
//! fn double<S: Simd>(simd: S, values: &mut [f32]) {
//!     for chunk in values.chunks_mut(S::LANES) {
//!         (simd.load_partial(chunk) * simd.splat(2.0)).store_partial(chunk);
//!     }
//! }
//! engine.parallel_chunks(values, 4096, |_, chunk| dispatch!(engine.isa(), |simd| double(simd, chunk)));
//! ```
//!
//! Everything between `dispatch!` and a vector operation must be inlined, closures too. What is not is compiled
//! without the instruction set: still correct, but each operation becomes a call.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod dot;
#[cfg(target_arch = "x86_64")]
mod doubled;
pub(crate) mod math;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod neon;
mod portable;
pub(crate) mod sweep;

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {
    avx2::Avx2,
    avx512::{Avx512, Avx512Pairs},
};

use crate::precision::widen_f16;

/// The lanes of the widest vector.
pub const MAX_LANES: usize = 16;

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, compiled for that instruction set.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512 => $crate::simd::dispatch!(@with Avx512, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 => $crate::simd::dispatch!(@with Avx2, $simd, $body),
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            $crate::Isa::Neon => $crate::simd::dispatch!(@with Neon, $simd, $body),
            _ => $crate::simd::dispatch!(@with Portable, $simd, $body),
        }
    };
    (@with $token:ident, $simd:ident, $body:expr) => {{
        let $simd = $crate::simd::$token::new();
        $crate::simd::Simd::run($simd, #[inline(always)] || $body)
    }};
}
pub(crate) use dispatch;

/// Implements operators for a wrapper of a register type, each by one intrinsic.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_feature = "neon")))]
macro_rules! operators {
    ($wrapper:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $wrapper {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: the value came from a token, which proves the instruction set.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_feature = "neon")))]
use operators;

/// Defines methods whose bodies are intrinsics that touch no memory but their own, or a slice that they have cut to length.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_feature = "neon")))]
macro_rules! methods {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: `self` is a token or came from one, which proves the instruction set.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_feature = "neon")))]
use methods;

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Likewise, for a line that is not needed soon enough to earn a place in the level 1 cache.
#[inline(always)]
pub fn prefetch_far(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The token of an instruction set, and the source of its vectors.
pub trait Simd: Copy + Send + Sync + 'static {
    type Vector: Vector<Mask = Self::Mask>;
    type Mask: Mask;
    type Interleaved: Simd;
    /// How many elements a vector has.
    const LANES: usize;
    /// How many vectors fit in the registers.
    const REGISTERS: usize;

    /// The token for long chains of arithmetic, such as the elementary functions. Its vectors may be wider.
    fn interleaved(self) -> Self::Interleaved;

    /// Calls `kernel`, an `#[inline(always)]` closure, in a function of its own that has the instruction set enabled.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// `value` in every lane.
    fn splat(self, value: f32) -> Self::Vector;

    /// True in the first `count` lanes, or in all if there are fewer.
    fn first_lanes(self, count: usize) -> Self::Mask;

    /// # Safety
    /// `LANES` elements must be readable at `source`.
    unsafe fn read(self, source: *const f32) -> Self::Vector;

    /// The first `count` lanes from memory, and zero in the others.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many elements must be readable at `source`.
    unsafe fn read_partial(self, source: *const f32, count: usize) -> Self::Vector;

    /// Transposes the square whose rows are the first `LANES` vectors of `rows`.
    fn transpose(self, rows: &mut [Self::Vector; MAX_LANES]);

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    /// Applies a function to each lane, which the compiler vectorises if it has no branches.
    #[inline(always)]
    fn zip(self, a: Self::Vector, b: Self::Vector, lane: impl Fn(f32, f32) -> f32) -> Self::Vector {
        let (mut left, mut right) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
        a.store(&mut left);
        b.store(&mut right);
        for index in 0..Self::LANES {
            left[index] = lane(left[index], right[index]);
        }
        self.load(&left)
    }

    /// The first `LANES` elements. Panics if there are fewer.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Vector {
        assert!(values.len() >= Self::LANES);
        // SAFETY: the length was just checked.
        unsafe { self.read(values.as_ptr()) }
    }

    /// The first `LANES` numbers that some bytes hold as `f32`. This and the next three panic if there are fewer.
    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> Self::Vector {
        self.load_each(bytes, f32::from_ne_bytes)
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> Self::Vector {
        self.load_each(bytes, |bytes| f32::from_bits(u32::from(u16::from_ne_bytes(bytes)) << 16))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Self::Vector {
        self.load_each(bytes, |bytes| widen_f16(u16::from_ne_bytes(bytes)))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8]) -> Self::Vector {
        self.load_each(bytes, |[byte]| (byte as i8).into())
    }

    #[inline(always)]
    fn load_each<const BYTES: usize>(self, bytes: &[u8], widen: impl Fn([u8; BYTES]) -> f32) -> Self::Vector {
        let (each, mut lanes) = (&bytes.as_chunks().0[..Self::LANES], [0.0; MAX_LANES]);
        for lane in 0..Self::LANES {
            lanes[lane] = widen(each[lane]);
        }
        self.load(&lanes)
    }

    /// The `f16` with these bits, in every lane.
    #[inline(always)]
    fn splat_f16(self, bits: u16) -> Self::Vector {
        self.splat(widen_f16(bits))
    }

    /// Bit `i` as byte `i`.
    #[inline(always)]
    fn spread_bits(self, bits: u16) -> [u8; 16] {
        std::array::from_fn(|bit| u8::from(bits & 1 << bit != 0))
    }

    /// For each of 16 bytes, the lane of `table` that its 4 bits from `shift` on name. `None` if a vector has fewer lanes.
    #[inline(always)]
    fn choose_by_nibbles(self, _table: Self::Vector, _bytes: &[u8], _shift: usize) -> Option<Self::Vector> {
        None
    }

    /// The entry of `table` for each index, which is below 16.
    #[inline(always)]
    fn look_up(self, table: &[i8; 16], indices: [u8; 16]) -> [u8; 16] {
        indices.map(|index| table[usize::from(index & 15)] as u8)
    }

    /// Up to `LANES` elements, and zero in the lanes beyond.
    #[inline(always)]
    fn load_partial(self, values: &[f32]) -> Self::Vector {
        // SAFETY: the count is within both the slice and the vector.
        unsafe { self.read_partial(values.as_ptr(), values.len().min(Self::LANES)) }
    }
}

/// A truth value for each lane.
pub trait Mask: Copy + BitAnd<Output = Self> + BitOr<Output = Self> + Not<Output = Self> {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only doubled vectors ask"))]
    const LANES: usize;

    /// Bit `i` is lane `i`.
    fn bits(self) -> u32;
}

/// `LANES` values of f32. Comparisons with NaN are false.
pub trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> + Neg<Output = Self>
{
    type Mask: Mask;
    const LANES: usize;

    /// # Safety
    /// `LANES` elements must be writable at `target`.
    unsafe fn write(self, target: *mut f32);

    /// Writes the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many elements must be writable at `target`.
    unsafe fn write_partial(self, target: *mut f32, count: usize);

    /// `self * factor + addend`, rounded once on every instruction set but the portable one.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    fn abs(self) -> Self;
    /// The magnitude of `self` with the sign of `sign`.
    fn copy_sign(self, sign: Self) -> Self;
    /// `if other < self { other } else { self }`: a NaN in `self` is kept, and one in `other` is ignored.
    fn min(self, other: Self) -> Self;
    /// `if other > self { other } else { self }`: a NaN in `self` is kept, and one in `other` is ignored.
    fn max(self, other: Self) -> Self;
    /// The nearest integer, and the even one of two.
    fn round(self) -> Self;
    /// `self * 2^exponent`, for integers from -252 to 254. Overflows to infinity and underflows to zero.
    fn scale_by_power_of_two(self, exponent: Self) -> Self;
    /// `floor(log2(self))`, for positive normal numbers.
    fn exponent(self) -> Self;
    /// `self / 2^exponent`, in `[1, 2)`, for positive normal numbers.
    fn mantissa(self) -> Self;

    fn less(self, other: Self) -> Self::Mask;
    fn less_or_equal(self, other: Self) -> Self::Mask;
    fn equal(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self;

    /// The sum of the lanes.
    fn sum(self) -> f32;
    /// The largest lane. Unspecified if one is NaN.
    fn largest(self) -> f32;

    /// Lanes that hold integers from 0 to 255, as bytes at the start of an array.
    #[inline(always)]
    fn to_bytes(self) -> [u8; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes);
        // Adding 2²³ moves a small integer into the low bits.
        lanes.map(|lane| (lane + 8_388_608.0).to_bits() as u8)
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self::Mask {
        other.less(self)
    }

    #[inline(always)]
    fn is_nan(self) -> Self::Mask {
        !self.equal(self)
    }

    /// Fills the first `LANES` elements. Panics if there are fewer.
    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        assert!(values.len() >= Self::LANES);
        // SAFETY: the length was just checked.
        unsafe { self.write(values.as_mut_ptr()) }
    }

    /// Fills up to `LANES` elements.
    #[inline(always)]
    fn store_partial(self, values: &mut [f32]) {
        // SAFETY: the count is within both the slice and the vector.
        unsafe { self.write_partial(values.as_mut_ptr(), values.len().min(Self::LANES)) }
    }
}
