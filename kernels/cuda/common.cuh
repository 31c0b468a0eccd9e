// What the built-in kernels share. None adds with atomics, so each gives the same bits in every run.

// Every size and offset. The compiler divides in 32 bits where the values allow it.
typedef long long Size;

// Told how many blocks must fit on a processor, the compiler does not spill registers to make room for more.
#define KERNEL_OF(blocks) extern "C" __global__ __launch_bounds__(256, blocks) void
#define KERNEL KERNEL_OF(3)
#define DEVICE __device__ __forceinline__
#define INFINITE __int_as_float(0x7f800000)
#define LOWEST -3.402823466e38f
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define FOUR(k) UNROLLED(k, 4)
#define EIGHT(k) UNROLLED(k, 8)
constexpr unsigned ALL_LANES = 0xffffffffu;

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }
DEVICE float sign(float x) { return float(x > 0.0f) - float(x < 0.0f); }
// It keeps NaN, and lets `high` win if the bounds cross.
DEVICE float clamped(float x, float low, float high) { return isnan(x) ? x : fminf(fmaxf(x, low), high); }
DEVICE float value_or(const float* values, Size at, float otherwise) { return values ? values[at] : otherwise; }

// A number that is the lower the earlier `value` ranks. The two zeros rank alike, and NaN comes first.
DEVICE unsigned rank_of(float value, bool is_descending) {
    if (isnan(value)) return 0;
    unsigned bits = __float_as_uint(value == 0.0f ? 0.0f : value), rising = bits >> 31 ? ~bits : bits | 0x80000000;
    return is_descending ? ~rising : rising;
}

DEVICE bool is_within(Size index, Size bound) { return index >= 0 && index < bound; }

// A sum of many terms. Kahan's correction carries along what rounding has lost, which keeps it as exact as the host's.
struct Total {
    float sum, lost;

    DEVICE void add(float term) {
        float corrected = term - lost, next = sum + corrected;
        lost = isfinite(next) ? next - sum - corrected : 0.0f;
        sum = next;
    }
};

// An element of any type, by its size.
DEVICE unsigned long long read_word(const void* values, Size at, Size bytes) {
    return bytes == 4   ? static_cast<const unsigned*>(values)[at]
           : bytes == 8 ? static_cast<const unsigned long long*>(values)[at]
           : bytes == 2 ? static_cast<const unsigned short*>(values)[at]
                        : static_cast<const unsigned char*>(values)[at];
}

DEVICE void write_word(void* values, Size at, Size bytes, unsigned long long word) {
    if (bytes == 4) static_cast<unsigned*>(values)[at] = word;
    else if (bytes == 8) static_cast<unsigned long long*>(values)[at] = word;
    else if (bytes == 2) static_cast<unsigned short*>(values)[at] = word;
    else static_cast<unsigned char*>(values)[at] = word;
}

// A line is the work of the `blockDim.x` threads that share `threadIdx.y`, which are whole warps. A thread beyond the
// last line must still take part in reductions, so it gets a line of no elements.
struct Line {
    Size number, start, len;
    bool exists;

    DEVICE Line(Size lines, Size width) {
        number = blockIdx.x * Size(blockDim.y) + threadIdx.y;
        exists = number < lines;
        start = exists ? number * width : 0;
        len = exists ? width : 0;
    }

    DEVICE bool leads() const { return exists && threadIdx.x == 0; }
};

#define ALONG(i, line) for (Size i = threadIdx.x; i < (line).len; i += blockDim.x)

// Combines a value of each thread of a line, and gives all of them the result. Every thread of the block must call it.
template <typename T, typename Combine> DEVICE T across_line(T value, Combine combine) {
    __shared__ T warps[8];
    for (int distance = 16; distance > 0; distance /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    unsigned count = blockDim.x / 32, first = threadIdx.y * count;
    if (count == 1) return value;
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[first + threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[first];
    for (unsigned warp = 1; warp < count; warp++) value = combine(value, warps[first + warp]);
    return value;
}

template <typename T> DEVICE T line_sum(T value) {
    return across_line(value, [](T a, T b) { return a + b; });
}

template <typename T> DEVICE T line_min(T value) {
    return across_line(value, [](T a, T b) { return a < b ? a : b; });
}

DEVICE float line_max(float value) {
    return across_line(value, [](float a, float b) { return fmaxf(a, b); });
}

// Adds up each of `values` over the threads with this `threadIdx.x`, in a block of 256 whose sides are powers of two.
template <typename T, int N> DEVICE void column_sums(T (&values)[N]) {
    __shared__ T cells[N][256];
    unsigned own = threadIdx.y * blockDim.x + threadIdx.x;
    __syncthreads();
    UNROLLED(k, N) cells[k][own] = values[k];
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.y < half) UNROLLED(k, N) cells[k][own] += cells[k][own + half * blockDim.x];
    }
    __syncthreads();
    UNROLLED(k, N) values[k] = cells[k][threadIdx.x];
}

// The rows that fall to a thread of such a block. The blocks along y share them.
#define DOWN(row, rows) for (Size row = blockIdx.y * blockDim.y + threadIdx.y; row < (rows); row += gridDim.y * blockDim.y)

// The axes of two strided views of the same sizes. The innermost comes first.
struct Axes {
    Size rank;
    struct {
        Size size, from, to;
    } at[8];
};

struct Offsets {
    Size from, to;
};

DEVICE Offsets offsets(const Axes& axes, Size position) {
    Offsets sum = {0, 0};
    EIGHT(axis) {
        if (axis >= axes.rank) break;
        Size coordinate = axis + 1 == axes.rank ? position : position % axes.at[axis].size;
        sum = {sum.from + coordinate * axes.at[axis].from, sum.to + coordinate * axes.at[axis].to};
        if (axis + 1 < axes.rank) position /= axes.at[axis].size;
    }
    return sum;
}

// One tensor of a launch that serves many. Its blocks take `JOB_BLOCK` elements each.
[[maybe_unused]] constexpr Size JOB_BLOCK = 4096;

template <typename Details> struct Job {
    Size first_block, len;
    Details details;
    Size unused[14 - sizeof(Details) / 8];
};

template <typename Details> DEVICE const Job<Details>& own_job(const Job<Details>* jobs, Size count) {
    Size low = 0;
    while (count > 1) {
        Size half = count / 2;
        if (jobs[low + half].first_block <= blockIdx.x) low += half;
        count -= half;
    }
    return jobs[low];
}

#define JOB_QUADS(i, job)                                                                         \
    for (Size start = (blockIdx.x - (job).first_block) * JOB_BLOCK, i = start + 4 * threadIdx.x; \
         i < min((job).len, start + JOB_BLOCK); i += 4 * blockDim.x)

