// Tensors that are stored as `f32`, `bf16` or `f16`. Kernels compute in `f32`, and convert as they load and store.
//
// A file is compiled a second time with `PACKED` defined, for launches in which each `Floats` holds `bf16` and each of its
// packs is whole and aligned. A pack is then one access of 16 bytes with no branch around it, so many are under way at once.

enum Element { F32, BF16, F16, I64, I32, U8, BOOL };

#ifdef PACKED
constexpr bool IS_PACKED = true;
// A thread's share of a norm's sums. Single precision is far finer than `bf16`, and most GPUs are slow in double.
typedef float Accumulator;
#else
constexpr bool IS_PACKED = false;
typedef double Accumulator;
#endif

DEVICE unsigned short narrowed(int element, float value) {
    unsigned bits = __float_as_uint(value);
    if (element == BF16) return isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    unsigned short half;
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
#else
    half = __builtin_bit_cast(unsigned short, _Float16(value));
#endif
    return half;
}

// Two neighbours in one word.
DEVICE unsigned narrowed(int element, float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if (element == BF16) {
        unsigned word;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
        return word;
    }
#endif
    return narrowed(element, first) | unsigned(narrowed(element, second)) << 16;
}

DEVICE float widened(int element, unsigned short half) {
    if (element == BF16) return __uint_as_float(unsigned(half) << 16);
    float value;
#ifdef __CUDA_ARCH__
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
#else
    value = __builtin_bit_cast(_Float16, half);
#endif
    return value;
}

// `values` is null for a tensor that is missing, or that nobody needs. With `adds`, what is stored is added to what is there.
struct Floats {
    void* values;
    int adds, element;

    DEVICE explicit operator bool() const { return values != nullptr; }

    DEVICE Floats operator+(Size count) const {
        return {values ? static_cast<char*>(values) + count * (element == F32 ? 4 : 2) : nullptr, adds, element};
    }

    DEVICE float operator[](Size at) const {
        return element == F32 ? static_cast<const float*>(values)[at] : widened(element, static_cast<const unsigned short*>(values)[at]);
    }

    DEVICE void put(Size at, float value) const {
        if (adds) value += (*this)[at];
        if (element == F32) static_cast<float*>(values)[at] = value;
        else static_cast<unsigned short*>(values)[at] = narrowed(element, value);
    }
};

DEVICE Floats wide(const float* values, bool adds = false) { return {const_cast<float*>(values), adds, F32}; }

// Neighbouring elements, which are moved in few accesses where they are whole and aligned.
template <int N> struct Neighbours {
    float at[N];
};

typedef Neighbours<4> Quad;
typedef Neighbours<8> Pack;

template <int N> struct alignas(2 * N) Halves {
    unsigned words[N / 2];
};

template <int N> DEVICE bool is_whole(Floats first, Size left) {
    return left >= N && reinterpret_cast<unsigned long long>(first.values) % (first.element == F32 ? 16 : 2 * N) == 0;
}

template <int N> DEVICE Neighbours<N> load_whole(Floats first) {
    Neighbours<N> all;
    if (first.element == F32) {
        UNROLLED(quad, N / 4) {
            float4 whole = static_cast<const float4*>(first.values)[quad];
            all.at[4 * quad] = whole.x, all.at[4 * quad + 1] = whole.y, all.at[4 * quad + 2] = whole.z, all.at[4 * quad + 3] = whole.w;
        }
    } else {
        Halves<N> whole = *static_cast<const Halves<N>*>(first.values);
        UNROLLED(k, N) all.at[k] = widened(first.element, whole.words[k / 2] >> 16 * (k % 2));
    }
    return all;
}

template <int N> DEVICE void store_whole(Floats first, Neighbours<N> all) {
    if (first.adds) {
        Neighbours<N> old = load_whole<N>(first);
        UNROLLED(k, N) all.at[k] += old.at[k];
    }
    if (first.element == F32) {
        UNROLLED(quad, N / 4) {
            const float* own = all.at + 4 * quad;
            static_cast<float4*>(first.values)[quad] = make_float4(own[0], own[1], own[2], own[3]);
        }
    } else {
        Halves<N> whole;
        UNROLLED(k, N / 2) whole.words[k] = narrowed(first.element, all.at[2 * k], all.at[2 * k + 1]);
        *static_cast<Halves<N>*>(first.values) = whole;
    }
}

// The elements from `i` on, of `count` in all. There are zeros past the end, and for a missing tensor.
template <int N> DEVICE Neighbours<N> load(Floats from, Size i, Size count) {
    Neighbours<N> all = {};
    if (!from) return all;
    if (is_whole<N>(from + i, count - i)) return load_whole<N>(from + i);
    UNROLLED(k, N) if (i + k < count) all.at[k] = from[i + k];
    return all;
}

// It does nothing for a tensor that nobody needs.
template <int N> DEVICE void store(Floats to, Size i, Size count, Neighbours<N> all) {
    if (!to) return;
    if (is_whole<N>(to + i, count - i)) return store_whole(to + i, all);
    UNROLLED(k, N) if (i + k < count) to.put(i + k, all.at[k]);
}

DEVICE Quad load(const float* values, Size i, Size count) { return load<4>(wide(values), i, count); }
DEVICE void store(float* values, Size i, Size count, Quad quad) { store(wide(values), i, count, quad); }
DEVICE void store(Target to, Size i, Size count, Quad quad) { store(wide(to.values, to.adds), i, count, quad); }

// These two are for the tensors that `PACKED` speaks of.
DEVICE Pack load_pack(Floats from, Size i, Size count) {
    if (!IS_PACKED) return load<8>(from, i, count);
    Halves<8> whole = {};
    if (from) whole = *reinterpret_cast<const Halves<8>*>(static_cast<const unsigned short*>(from.values) + i);
    return load_whole<8>({&whole, 0, BF16});
}

DEVICE void store_pack(Floats to, Size i, Size count, Pack pack) {
    if (!IS_PACKED) store(to, i, count, pack);
    else if (to) store_whole(Floats{to.values, to.adds, BF16} + i, pack);
}

#define FOR_NEIGHBOURS(N, i, count) \
    for (Size i = N * (blockIdx.x * Size(blockDim.x) + threadIdx.x); i < (count); i += N * Size(gridDim.x) * blockDim.x)
#define FOR_QUADS(i, count) FOR_NEIGHBOURS(4, i, count)
#define FOR_PACKS(i, count) FOR_NEIGHBOURS(8, i, count)
#define ALONG_QUADS(i, line) for (Size i = 4 * threadIdx.x; i < (line).len; i += 4 * blockDim.x)
#define ALONG_PACKS(i, line) for (Size i = 8 * threadIdx.x; i < (line).len; i += 8 * blockDim.x)

// The largest element of a line that starts at `x`, and the logarithm of the sum of `exp(x - largest)`, from one pass over it.
DEVICE float2 log_sum_exp(Floats x, Size len) {
    float largest = LOWEST, sum = 0.0f;
    for (Size i = 8 * threadIdx.x; i < len; i += 8 * blockDim.x) {
        Pack pack = load_pack(x, i, len);
        int left = min(len - i, Size(8));
        float top = largest;
        EIGHT(k) if (k < left) top = fmaxf(top, pack.at[k]);
        sum *= expf(largest - top);
        EIGHT(k) if (k < left) sum += expf(pack.at[k] - top);
        largest = top;
    }
    float overall = line_max(largest);
    return make_float2(overall, logf(line_sum(sum * expf(largest - overall))));
}

