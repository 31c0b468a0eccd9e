// Dropout and draws, from the same random bits as on the host.

// Its own backward. A counter serves four positions that lie 16 apart, so a thread takes eight counters and four packs.
KERNEL_OF(2) dropout(Random random, float probability, Floats x, Floats y, Size count) {
    RandomStream stream = random.stream();
    float scale = 1.0f / (1.0f - probability);
    FOR_PACKS(counter, (count + 63) / 64 * 16) {
        unsigned kept = 0;
        EIGHT(k) {
            uint4 words = stream.words(counter + k);
            unsigned bits[4] = {words.x, words.y, words.z, words.w};
            FOUR(word) kept |= unsigned(float(bits[word] >> 8) / 16777216.0f >= probability) << (8 * word + k);
        }
        Size first = counter / 16 * 64 + counter % 16;
        Pack packs[4] = {};
        FOUR(word) if (first + 16 * word < count) packs[word] = load_pack(x, first + 16 * word, count);
        FOUR(word) if (first + 16 * word < count) {
            EIGHT(k) packs[word].at[k] *= kept >> (8 * word + k) & 1 ? scale : 0.0f;
            store_pack(y, first + 16 * word, count, packs[word]);
        }
    }
}

DEVICE double open_unit(unsigned bits) { return (bits + 0.5) / 4294967296.0; }

// `a b + c`, rounded twice as on the host.
DEVICE double unfused(double a, double b, double c) { return __dadd_rn(__dmul_rn(a, b), c); }

template <int N> DEVICE double polynomial(double x, const double (&coefficients)[N]) {
    double sum = 0.0;
#pragma unroll
    for (int power = N - 1; power >= 0; power--) sum = unfused(sum, x, coefficients[power]);
    return sum;
}

// The host's logarithm and its fit of the quantile, operation for operation.
DEVICE double logarithm(double x) {
    int exponent;
    double mantissa = 2.0 * frexp(x, &exponent), root = 1.4142135623730951, s = (mantissa - root) / (mantissa + root);
    double series = polynomial(__dmul_rn(s, s), {2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0});
    return unfused(exponent - 0.5, 0.6931471805599453, __dmul_rn(s, series));
}

DEVICE double normal_quantile(double probability) {
    double t = sqrt(-2.0 * logarithm(fmax(fmin(probability, 1.0 - probability), 1e-300)));
    double excess = polynomial(1.0 / sqrt(t), {-0.0034706336911, 0.17951513327, 5.1224110289, -12.600401788, 24.65897562,
                                               -39.865096153, 48.795175611, -42.513638243, 24.810375457, -8.6979039388,
                                               1.3843674779});
    return copysign(t - excess, probability - 0.5);
}

// `last` is the largest value that may be drawn.
KERNEL draw_uniform(Random random, float low, float high, float last, float* y, Size count) {
    RandomStream stream = random.stream();
    FOR_EACH(i, count) y[i] = low == high ? low : fminf(unfused(double(high) - low, stream.uniform(i), low), last);
}

struct Probabilities {
    double first, last;
};

KERNEL draw_normal(Random random, float mean, float deviation, Probabilities p, float low, float high, float* y, Size count) {
    RandomStream stream = random.stream();
    FOR_EACH(i, count) {
        float value = unfused(deviation, normal_quantile(unfused(p.last - p.first, open_unit(stream.bits(i)), p.first)), mean);
        y[i] = fminf(fmaxf(value, low), high);
    }
}

// A block of 256 for each row, each thread of which takes a run of classes. Where the probabilities are undefined, the
// class is -1.
KERNEL sample(Random random, const float* logits, Size* drawn, Size classes) {
    __shared__ double sums[256];
    const float* row = logits + blockIdx.x * classes;
    Size run = (classes + 255) / 256, start = min(threadIdx.x * run, classes), end = min(start + run, classes);
    float largest = -INFINITE;
    for (Size i = start; i < end; i++) largest = fmaxf(largest, row[i]);
    largest = line_max(largest);
    double sum = 0.0, total = 0.0;
    for (Size i = start; i < end; i++) sum += exp(double(row[i]) - largest);
    sums[threadIdx.x] = sum;
    __syncthreads();
    for (unsigned thread = 0; thread < 256; thread++) {
        if (thread == threadIdx.x) sum = total;
        total += sums[thread];
    }
    double threshold = total * open_unit(random.stream().bits(blockIdx.x));
    Size choice = classes;
    for (Size i = start; i < end; i++) {
        sum += exp(double(row[i]) - largest);
        if (sum > threshold) choice = min(choice, i);
    }
    choice = line_min(choice);
    if (threadIdx.x == 0) drawn[blockIdx.x] = choice < classes ? choice : -1;
}
