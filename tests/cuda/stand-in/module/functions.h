// CUDA's mathematical functions and bit intrinsics, over the host's libm. The fast approximations are exact here.
#pragma once

#define STAND_IN_UNARY(name)                  \
    extern "C" float name##f(float) noexcept; \
    extern "C" double name(double) noexcept;  \
    inline float name(float x) { return name##f(x); }
#define STAND_IN_BINARY(name)                        \
    extern "C" float name##f(float, float) noexcept; \
    extern "C" double name(double, double) noexcept; \
    inline float name(float x, float y) { return name##f(x, y); }
STAND_IN_UNARY(exp) STAND_IN_UNARY(exp2) STAND_IN_UNARY(exp10) STAND_IN_UNARY(expm1)
STAND_IN_UNARY(log) STAND_IN_UNARY(log2) STAND_IN_UNARY(log10) STAND_IN_UNARY(log1p)
STAND_IN_UNARY(sin) STAND_IN_UNARY(cos) STAND_IN_UNARY(tan) STAND_IN_UNARY(asin) STAND_IN_UNARY(acos) STAND_IN_UNARY(atan)
STAND_IN_UNARY(sinh) STAND_IN_UNARY(cosh) STAND_IN_UNARY(tanh) STAND_IN_UNARY(asinh) STAND_IN_UNARY(acosh) STAND_IN_UNARY(atanh)
STAND_IN_UNARY(sqrt) STAND_IN_UNARY(cbrt) STAND_IN_UNARY(erf) STAND_IN_UNARY(erfc) STAND_IN_UNARY(lgamma) STAND_IN_UNARY(tgamma)
STAND_IN_UNARY(fabs) STAND_IN_UNARY(floor) STAND_IN_UNARY(ceil) STAND_IN_UNARY(trunc)
STAND_IN_UNARY(round) STAND_IN_UNARY(rint) STAND_IN_UNARY(nearbyint)
STAND_IN_BINARY(pow) STAND_IN_BINARY(fmin) STAND_IN_BINARY(fmax) STAND_IN_BINARY(fmod) STAND_IN_BINARY(remainder)
STAND_IN_BINARY(copysign) STAND_IN_BINARY(atan2) STAND_IN_BINARY(hypot) STAND_IN_BINARY(fdim) STAND_IN_BINARY(nextafter)

extern "C" {
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
long lrintf(float) noexcept;
long long llrintf(float) noexcept;
float ldexpf(float, int) noexcept;
float scalbnf(float, int) noexcept;
float frexpf(float, int*) noexcept;
double frexp(double, int*) noexcept;
void sincosf(float, float*, float*) noexcept;
void* memcpy(void*, const void*, __SIZE_TYPE__) noexcept;
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float sinpif(float x) { return sin(3.14159265358979323846 * fmodf(x, 2)); }
inline float cospif(float x) { return cos(3.14159265358979323846 * fmodf(x, 2)); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }
inline float normcdff(float x) { return 0.5 * erfc(x * -0.70710678118654752440); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

// Conversions to integers saturate, and NaN becomes 0.
inline int __float2int_rn(float x) { return x != x ? 0 : fmin(fmax(rint(double(x)), -0x1p31), 0x1p31 - 1); }
inline unsigned __float2uint_rz(float x) { return fmin(fmax(double(x), 0.0), 0x1p32 - 1); }
inline float __uint2float_rn(unsigned x) { return x; }

template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

// Mixed operands convert as they do in arithmetic, and a NaN loses to a number.
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
inline long long llabs(long long x) { return abs(x); }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// One thread runs at a time.
inline unsigned long long atomicCAS(unsigned long long* place, unsigned long long expected, unsigned long long value) {
    const unsigned long long old = *place;
    return *place = old == expected ? value : old, old;
}

inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) { return (unsigned __int128)x * y >> 64; }

// Nothing is fused here anyway.
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
