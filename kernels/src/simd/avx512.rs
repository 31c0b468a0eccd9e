//! Sixteen lanes on x86-64.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{BitAnd, BitOr, Neg, Not};

use super::dot::Dot;
use super::{MAX_LANES, Mask, Simd, Vector, methods, operators};
use crate::Isa;

#[derive(Clone, Copy)]
pub struct Avx512(());

#[derive(Clone, Copy)]
pub struct Floats(__m512);

/// The result of a comparison: true or false for each lane.
#[derive(Clone, Copy)]
pub struct LaneMask(__mmask16);

impl Avx512 {
    /// Panics on a processor without the instructions.
    #[inline]
    pub fn new() -> Self {
        assert!(Isa::Avx512.is_available());
        Self(())
    }
}

/// The token of AVX-512 BF16.
#[derive(Clone, Copy)]
pub struct Avx512Pairs(Avx512);

impl Avx512Pairs {
    /// Panics on a processor without the instructions.
    #[inline]
    pub fn new() -> Self {
        assert!(is_x86_feature_detected!("avx512bf16"));
        Self(Avx512::new())
    }
}

impl Dot for Avx512Pairs {
    type Simd = Avx512;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn compile<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bf16,avx512f,avx512dq,avx512bw,avx512vl,avx2,fma")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the token proves the features.
        unsafe { enabled(kernel) }
    }

    methods! {
        fn dot(self, a: Floats, b: Floats, sum: Floats) -> Floats {
            Floats(_mm512_dpbf16_ps(sum.0, transmute::<__m512, __m512bh>(a.0), transmute::<__m512, __m512bh>(b.0)))
        }
    }
}

#[inline(always)]
fn low_bits(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

impl Simd for Avx512 {
    type Vector = Floats;
    type Mask = LaneMask;
    type Interleaved = Self;
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn interleaved(self) -> Self {
        self
    }

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the token proves the features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn first_lanes(self, count: usize) -> LaneMask {
        LaneMask(low_bits(count.min(16)))
    }

    #[inline(always)]
    unsafe fn read(self, source: *const f32) -> Floats {
        // SAFETY: the token proves the instruction, and the caller the memory.
        Floats(unsafe { _mm512_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn read_partial(self, source: *const f32, count: usize) -> Floats {
        // SAFETY: as in `read`; masked lanes are not touched.
        Floats(unsafe { _mm512_maskz_loadu_ps(low_bits(count), source) })
    }

    methods! {
        fn splat(self, value: f32) -> Floats { Floats(_mm512_set1_ps(value)) }

        fn load_f32(self, bytes: &[u8]) -> Floats { Floats(_mm512_loadu_ps(bytes[..64].as_ptr().cast())) }
        fn load_bf16(self, bytes: &[u8]) -> Floats {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes[..32].as_ptr().cast()));
            Floats(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)))
        }
        fn load_f16(self, bytes: &[u8]) -> Floats {
            Floats(_mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast())))
        }
        fn load_i8(self, bytes: &[u8]) -> Floats {
            Floats(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()))))
        }
        fn splat_f16(self, bits: u16) -> Floats { Floats(_mm512_cvtph_ps(_mm256_set1_epi16(bits as i16))) }
        fn spread_bits(self, bits: u16) -> [u8; 16] { bytemuck::cast(_mm_maskz_set1_epi8(bits, 1)) }
        fn choose_by_nibbles(self, table: Floats, bytes: &[u8], shift: usize) -> Option<Floats> {
            let indices = _mm512_cvtepu8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()));
            Some(Floats(_mm512_permutexvar_ps(_mm512_srlv_epi32(indices, _mm512_set1_epi32(shift as i32)), table.0)))
        }

        fn transpose(self, rows: &mut [Floats; MAX_LANES]) -> () {
            // First the 4×4 squares inside the 128-bit quarters, then the quarters themselves.
            for i in [0, 4, 8, 12] {
                let (a, b, c, d) = (rows[i].0, rows[i + 1].0, rows[i + 2].0, rows[i + 3].0);
                let (ab_low, ab_high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
                rows[i].0 = _mm512_shuffle_ps::<0x44>(ab_low, cd_low);
                rows[i + 1].0 = _mm512_shuffle_ps::<0xee>(ab_low, cd_low);
                rows[i + 2].0 = _mm512_shuffle_ps::<0x44>(ab_high, cd_high);
                rows[i + 3].0 = _mm512_shuffle_ps::<0xee>(ab_high, cd_high);
            }
            for i in 0..4 {
                let (a, b, c, d) = (rows[i].0, rows[i + 4].0, rows[i + 8].0, rows[i + 12].0);
                let (ab_even, ab_odd) = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
                let (cd_even, cd_odd) = (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
                rows[i].0 = _mm512_shuffle_f32x4::<0x88>(ab_even, cd_even);
                rows[i + 4].0 = _mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd);
                rows[i + 8].0 = _mm512_shuffle_f32x4::<0xdd>(ab_even, cd_even);
                rows[i + 12].0 = _mm512_shuffle_f32x4::<0xdd>(ab_odd, cd_odd);
            }
        }
    }
}

operators!(Floats: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Neg for Floats {
    type Output = Self;

    methods! {
        fn neg(self) -> Self { Self(_mm512_xor_ps(self.0, _mm512_set1_ps(-0.0))) }
    }
}

impl Vector for Floats {
    type Mask = LaneMask;
    const LANES: usize = 16;

    #[inline(always)]
    unsafe fn write(self, target: *mut f32) {
        // SAFETY: the vector proves the instruction, and the caller the memory.
        unsafe { _mm512_storeu_ps(target, self.0) }
    }

    #[inline(always)]
    unsafe fn write_partial(self, target: *mut f32, count: usize) {
        // SAFETY: as in `write`; masked lanes are not touched.
        unsafe { _mm512_mask_storeu_ps(target, low_bits(count), self.0) }
    }

    methods! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn abs(self) -> Self { Self(_mm512_abs_ps(self.0)) }
        fn copy_sign(self, sign: Self) -> Self {
            Self(_mm512_or_ps(self.abs().0, _mm512_and_ps(sign.0, _mm512_set1_ps(-0.0))))
        }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(other.0, self.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(other.0, self.0)) }
        fn round(self) -> Self { Self(_mm512_roundscale_ps::<_MM_FROUND_NO_EXC>(self.0)) }
        fn scale_by_power_of_two(self, exponent: Self) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }
        fn exponent(self) -> Self { Self(_mm512_getexp_ps(self.0)) }
        fn mantissa(self) -> Self { Self(_mm512_getmant_ps::<_MM_MANT_NORM_1_2, _MM_MANT_SIGN_ZERO>(self.0)) }
        fn less(self, other: Self) -> LaneMask { LaneMask(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0)) }
        fn less_or_equal(self, other: Self) -> LaneMask { LaneMask(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0)) }
        fn equal(self, other: Self) -> LaneMask { LaneMask(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0)) }
        fn select(mask: LaneMask, if_true: Self, if_false: Self) -> Self {
            Self(_mm512_mask_blend_ps(mask.0, if_false.0, if_true.0))
        }
        fn to_bytes(self) -> [u8; MAX_LANES] { bytemuck::cast(_mm512_cvtepi32_epi8(_mm512_cvttps_epi32(self.0))) }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn largest(self) -> f32 { _mm512_reduce_max_ps(self.0) }
    }
}

impl BitAnd for LaneMask {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for LaneMask {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Not for LaneMask {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self(!self.0)
    }
}

impl Mask for LaneMask {
    const LANES: usize = 16;

    #[inline(always)]
    fn bits(self) -> u32 {
        self.0.into()
    }
}
