//! Eight lanes on x86-64.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;
use std::ops::{Neg, Not};

use super::doubled::Doubled;
use super::{MAX_LANES, Mask, Simd, Vector, methods, operators};
use crate::Isa;

#[derive(Clone, Copy)]
pub struct Avx2(());

#[derive(Clone, Copy)]
pub struct Floats(__m256);

/// The result of a comparison: true or false for each lane.
#[derive(Clone, Copy)]
pub struct LaneMask(__m256);

impl Avx2 {
    /// Panics on a processor without the instructions.
    #[inline]
    pub fn new() -> Self {
        assert!(Isa::Avx2.is_available());
        Self(())
    }

    methods! {
        fn low_lanes(self, count: usize) -> __m256i {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        }
    }
}

impl Simd for Avx2 {
    type Vector = Floats;
    type Mask = LaneMask;
    type Interleaved = Doubled<Self>;
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn interleaved(self) -> Doubled<Self> {
        Doubled(self, self)
    }

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            // The compiler spills vectors to a stack that it has not aligned, unless a variable asks for it. A spill
            // across two pages costs as much as a hundred instructions.
            let aligned = MaybeUninit::<__m256>::uninit();
            std::hint::black_box(&aligned);
            kernel()
        }
        // SAFETY: the token proves the features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    unsafe fn read(self, source: *const f32) -> Floats {
        // SAFETY: the token proves the instruction, and the caller the memory.
        Floats(unsafe { _mm256_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn read_partial(self, source: *const f32, count: usize) -> Floats {
        // SAFETY: as in `read`; masked lanes are not touched.
        Floats(unsafe { _mm256_maskload_ps(source, self.low_lanes(count)) })
    }

    methods! {
        fn splat(self, value: f32) -> Floats { Floats(_mm256_set1_ps(value)) }

        fn load_f32(self, bytes: &[u8]) -> Floats { Floats(_mm256_loadu_ps(bytes[..32].as_ptr().cast())) }
        fn load_bf16(self, bytes: &[u8]) -> Floats {
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()));
            Floats(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)))
        }
        fn load_f16(self, bytes: &[u8]) -> Floats { Floats(_mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast()))) }
        fn load_i8(self, bytes: &[u8]) -> Floats {
            Floats(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes[..8].as_ptr().cast()))))
        }
        fn splat_f16(self, bits: u16) -> Floats { Floats(_mm256_cvtph_ps(_mm_set1_epi16(bits as i16))) }
        fn spread_bits(self, bits: u16) -> [u8; 16] {
            let bytes = _mm_shuffle_epi8(_mm_cvtsi32_si128(bits.into()), _mm_set_epi64x(0x0101_0101_0101_0101, 0));
            let chosen = _mm_and_si128(bytes, _mm_set1_epi64x(0x8040_2010_0804_0201u64 as i64));
            bytemuck::cast(_mm_min_epu8(chosen, _mm_set1_epi8(1)))
        }
        fn look_up(self, table: &[i8; 16], indices: [u8; 16]) -> [u8; 16] {
            bytemuck::cast(_mm_shuffle_epi8(bytemuck::cast(*table), bytemuck::cast(indices)))
        }
        fn first_lanes(self, count: usize) -> LaneMask { LaneMask(_mm256_castsi256_ps(self.low_lanes(count.min(8)))) }

        fn transpose(self, rows: &mut [Floats; MAX_LANES]) -> () {
            // First the 4×4 squares inside the 128-bit halves, then the halves themselves.
            for i in [0, 4] {
                let (a, b, c, d) = (rows[i].0, rows[i + 1].0, rows[i + 2].0, rows[i + 3].0);
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                rows[i].0 = _mm256_shuffle_ps::<0x44>(ab_low, cd_low);
                rows[i + 1].0 = _mm256_shuffle_ps::<0xee>(ab_low, cd_low);
                rows[i + 2].0 = _mm256_shuffle_ps::<0x44>(ab_high, cd_high);
                rows[i + 3].0 = _mm256_shuffle_ps::<0xee>(ab_high, cd_high);
            }
            for i in 0..4 {
                let (a, b) = (rows[i].0, rows[i + 4].0);
                rows[i].0 = _mm256_permute2f128_ps::<0x20>(a, b);
                rows[i + 4].0 = _mm256_permute2f128_ps::<0x31>(a, b);
            }
        }
    }
}

operators!(Floats: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(LaneMask: BitAnd bitand _mm256_and_ps, BitOr bitor _mm256_or_ps);

impl Neg for Floats {
    type Output = Self;

    methods! {
        fn neg(self) -> Self { Self(_mm256_xor_ps(self.0, _mm256_set1_ps(-0.0))) }
    }
}

impl Vector for Floats {
    type Mask = LaneMask;
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn write(self, target: *mut f32) {
        // SAFETY: the vector proves the instruction, and the caller the memory.
        unsafe { _mm256_storeu_ps(target, self.0) }
    }

    #[inline(always)]
    unsafe fn write_partial(self, target: *mut f32, count: usize) {
        // SAFETY: as in `write`; the stores of 4, 2 and 1 lanes add up to `count`.
        unsafe {
            if count == 8 {
                return self.write(target);
            }
            // A masked store takes tens of cycles on AMD's processors.
            let (mut rest, mut target) = (_mm256_castps256_ps128(self.0), target);
            if count & 4 != 0 {
                _mm_storeu_ps(target, rest);
                (rest, target) = (_mm256_extractf128_ps::<1>(self.0), target.add(4));
            }
            if count & 2 != 0 {
                _mm_storeu_si64(target.cast(), _mm_castps_si128(rest));
                (rest, target) = (_mm_movehl_ps(rest, rest), target.add(2));
            }
            if count & 1 != 0 {
                _mm_store_ss(target, rest);
            }
        }
    }

    methods! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn abs(self) -> Self { Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)) }
        fn copy_sign(self, sign: Self) -> Self {
            Self(_mm256_or_ps(self.abs().0, _mm256_and_ps(sign.0, _mm256_set1_ps(-0.0))))
        }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(other.0, self.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(other.0, self.0)) }
        fn round(self) -> Self { Self(_mm256_round_ps::<_MM_FROUND_NO_EXC>(self.0)) }
        fn scale_by_power_of_two(self, exponent: Self) -> Self {
            // Two factors, since one normal number does not span the range.
            let whole = _mm256_cvtps_epi32(exponent.0);
            let half = _mm256_srai_epi32::<1>(whole);
            let bias = _mm256_set1_epi32(127);
            let first = _mm256_slli_epi32::<23>(_mm256_add_epi32(half, bias));
            let second = _mm256_slli_epi32::<23>(_mm256_add_epi32(_mm256_sub_epi32(whole, half), bias));
            self * Self(_mm256_castsi256_ps(first)) * Self(_mm256_castsi256_ps(second))
        }
        fn exponent(self) -> Self {
            let biased = _mm256_srli_epi32::<23>(_mm256_castps_si256(self.0));
            Self(_mm256_cvtepi32_ps(_mm256_sub_epi32(biased, _mm256_set1_epi32(127))))
        }
        fn mantissa(self) -> Self {
            let fraction = _mm256_and_ps(self.0, _mm256_castsi256_ps(_mm256_set1_epi32(0x007f_ffff)));
            Self(_mm256_or_ps(fraction, _mm256_set1_ps(1.0)))
        }
        fn less(self, other: Self) -> LaneMask { LaneMask(_mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)) }
        fn less_or_equal(self, other: Self) -> LaneMask { LaneMask(_mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0)) }
        fn equal(self, other: Self) -> LaneMask { LaneMask(_mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0)) }
        fn select(mask: LaneMask, if_true: Self, if_false: Self) -> Self {
            Self(_mm256_blendv_ps(if_false.0, if_true.0, mask.0))
        }
        fn to_bytes(self) -> [u8; MAX_LANES] {
            let integers = _mm256_cvttps_epi32(self.0);
            let words = _mm_packus_epi32(_mm256_castsi256_si128(integers), _mm256_extracti128_si256::<1>(integers));
            bytemuck::cast(_mm_packus_epi16(words, words))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

impl Not for LaneMask {
    type Output = Self;

    methods! {
        fn not(self) -> Self { Self(_mm256_xor_ps(self.0, _mm256_castsi256_ps(_mm256_set1_epi32(-1)))) }
    }
}

impl Mask for LaneMask {
    const LANES: usize = 8;

    methods! {
        fn bits(self) -> u32 { _mm256_movemask_ps(self.0) as u32 }
    }
}
