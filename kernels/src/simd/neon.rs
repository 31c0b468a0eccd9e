//! Four lanes on AArch64, where NEON is part of the target.

use std::arch::aarch64::*;
use std::ops::{Neg, Not};

use super::{MAX_LANES, Mask, Simd, Vector, methods, operators};

#[derive(Clone, Copy)]
pub struct Neon(());

#[derive(Clone, Copy)]
pub struct Floats(float32x4_t);

/// The result of a comparison: true or false for each lane.
#[derive(Clone, Copy)]
pub struct LaneMask(uint32x4_t);

impl Neon {
    #[inline]
    pub fn new() -> Self {
        Self(())
    }
}

impl Simd for Neon {
    type Vector = Floats;
    type Mask = LaneMask;
    type Interleaved = Self;
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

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
        Floats(unsafe { vld1q_f32(source) })
    }

    #[inline(always)]
    unsafe fn read_partial(self, source: *const f32, count: usize) -> Floats {
        // SAFETY: each arm reads `count` elements, which the caller proves.
        unsafe {
            let zero = vdup_n_f32(0.0);
            Floats(match count {
                0 => vcombine_f32(zero, zero),
                1 => vcombine_f32(vld1_lane_f32::<0>(source, zero), zero),
                2 => vcombine_f32(vld1_f32(source), zero),
                3 => vcombine_f32(vld1_f32(source), vld1_lane_f32::<0>(source.add(2), zero)),
                _ => vld1q_f32(source),
            })
        }
    }

    methods! {
        fn splat(self, value: f32) -> Floats { Floats(vdupq_n_f32(value)) }
        fn first_lanes(self, count: usize) -> LaneMask {
            LaneMask(vcltq_u32(vld1q_u32([0, 1, 2, 3].as_ptr()), vdupq_n_u32(count.min(4) as u32)))
        }

        fn transpose(self, rows: &mut [Floats; MAX_LANES]) -> () {
            let (a, b, c, d) = (rows[0].0, rows[1].0, rows[2].0, rows[3].0);
            let (ac_low, ac_high) = (vzip1q_f32(a, c), vzip2q_f32(a, c));
            let (bd_low, bd_high) = (vzip1q_f32(b, d), vzip2q_f32(b, d));
            rows[0].0 = vzip1q_f32(ac_low, bd_low);
            rows[1].0 = vzip2q_f32(ac_low, bd_low);
            rows[2].0 = vzip1q_f32(ac_high, bd_high);
            rows[3].0 = vzip2q_f32(ac_high, bd_high);
        }
    }
}

operators!(Floats: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);
operators!(LaneMask: BitAnd bitand vandq_u32, BitOr bitor vorrq_u32);

impl Neg for Floats {
    type Output = Self;

    methods! {
        fn neg(self) -> Self { Self(vnegq_f32(self.0)) }
    }
}

impl Vector for Floats {
    type Mask = LaneMask;
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn write(self, target: *mut f32) {
        // SAFETY: the caller proves the memory.
        unsafe { vst1q_f32(target, self.0) }
    }

    #[inline(always)]
    unsafe fn write_partial(self, target: *mut f32, count: usize) {
        // SAFETY: each arm writes `count` elements, which the caller proves.
        unsafe {
            match count {
                0 => {}
                1 => vst1q_lane_f32::<0>(target, self.0),
                2 => vst1_f32(target, vget_low_f32(self.0)),
                3 => {
                    vst1_f32(target, vget_low_f32(self.0));
                    vst1q_lane_f32::<2>(target.add(2), self.0);
                }
                _ => vst1q_f32(target, self.0),
            }
        }
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self::select(other.less(self), other, self)
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self::select(self.less(other), other, self)
    }

    methods! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn abs(self) -> Self { Self(vabsq_f32(self.0)) }
        fn copy_sign(self, sign: Self) -> Self { Self(vbslq_f32(vdupq_n_u32(1 << 31), sign.0, self.0)) }
        fn round(self) -> Self { Self(vrndnq_f32(self.0)) }
        fn scale_by_power_of_two(self, exponent: Self) -> Self {
            // Two factors, since one normal number does not span the range.
            let whole = vcvtnq_s32_f32(exponent.0);
            let half = vshrq_n_s32::<1>(whole);
            let bias = vdupq_n_s32(127);
            let first = vshlq_n_s32::<23>(vaddq_s32(half, bias));
            let second = vshlq_n_s32::<23>(vaddq_s32(vsubq_s32(whole, half), bias));
            self * Self(vreinterpretq_f32_s32(first)) * Self(vreinterpretq_f32_s32(second))
        }
        fn exponent(self) -> Self {
            Self(vcvtq_f32_s32(vsubq_s32(vshrq_n_s32::<23>(vreinterpretq_s32_f32(self.0)), vdupq_n_s32(127))))
        }
        fn mantissa(self) -> Self { Self(vbslq_f32(vdupq_n_u32(0x007f_ffff), self.0, vdupq_n_f32(1.0))) }
        fn less(self, other: Self) -> LaneMask { LaneMask(vcltq_f32(self.0, other.0)) }
        fn less_or_equal(self, other: Self) -> LaneMask { LaneMask(vcleq_f32(self.0, other.0)) }
        fn equal(self, other: Self) -> LaneMask { LaneMask(vceqq_f32(self.0, other.0)) }
        fn select(mask: LaneMask, if_true: Self, if_false: Self) -> Self { Self(vbslq_f32(mask.0, if_true.0, if_false.0)) }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }
        fn largest(self) -> f32 { vmaxvq_f32(self.0) }
    }
}

impl Not for LaneMask {
    type Output = Self;

    methods! {
        fn not(self) -> Self { Self(vmvnq_u32(self.0)) }
    }
}

impl Mask for LaneMask {
    const LANES: usize = 4;

    methods! {
        fn bits(self) -> u32 { vaddvq_u32(vandq_u32(self.0, vld1q_u32([1, 2, 4, 8].as_ptr()))) }
    }
}
