// Attention in tiles of 64 queries by 64 keys, with no matrix of scores: forward keeps a running softmax, and backward
// computes each tile again. A block has 16 by 16 threads, each with 4 by 4 values in registers. It makes 64 features
// of its result, so the blocks along y share deeper heads.
//
// Where cuDNN has done the work, these kernels follow it, and do nothing unless `attention_doubts` has found that they must.

constexpr int TILE = 64;
// The padding keeps rows aligned for quads, and spreads a column over several banks.
typedef float Tile[TILE][TILE + 4];
typedef float Part[4][4];

// `[batch, heads, positions, features]`, with the features adjacent.
struct Heads {
    Floats values;
    Size batch, head, position;

    DEVICE Floats at(Size sample, Size own_head, Size own_position) const {
        return values + (sample * batch + own_head * head + own_position * position);
    }
};

template <typename T> struct Scores {
    const T* values;
    Size batch, head, query, key;

    DEVICE T at(Size sample, Size own_head, Size own_query, Size own_key) const {
        return values[sample * batch + own_head * head + own_query * query + own_key * key];
    }
};

struct Attention {
    Heads q, k, v;
    Scores<unsigned char> mask;
    Scores<float> bias;
    Random random;
    // If it is there: whether cuDNN's results must be replaced.
    int* is_doubted;
    Size heads, group, queries, keys, depth, value_depth, is_causal;
    float scale, dropout;

    DEVICE bool is_done() const { return is_doubted && !*is_doubted; }
};

#define EACH(i, j) FOUR(i) FOUR(j)
#define ROW(i) (4 * threadIdx.y + (i))
#define COLUMN(j) (4 * threadIdx.x + (j))

// Loads `WIDTH` features of up to 64 positions, with zeros beyond the ends, into `tile[position][feature]` or its
// transpose. It tells whether this thread has met NaN or infinity.
template <int WIDTH, bool IS_TRANSPOSED>
DEVICE bool load_tile(float (*tile)[TILE + 4], Floats first, Size stride, Size positions, Size features) {
    bool is_tainted = false;
    for (int i = threadIdx.y * 16 + threadIdx.x; i < TILE * WIDTH / 4; i += 256) {
        int position = i / (WIDTH / 4), feature = i % (WIDTH / 4) * 4;
        Quad quad = load<4>(first + position * stride, feature, position < positions ? features : 0);
        FOUR(k) (IS_TRANSPOSED ? tile[feature + k][position] : tile[position][feature + k]) = quad.at[k];
        FOUR(k) is_tainted |= !isfinite(quad.at[k]);
    }
    return is_tainted;
}

// `sums[i][j] += a[n][row i] * b[n][column j]` for each `n` below `count`.
DEVICE void multiply(Part& sums, const float (*a)[TILE + 4], const float (*b)[TILE + 4], Size count) {
#pragma unroll 4
    for (int n = 0; n < int(count); n++) {
        float4 left = *reinterpret_cast<const float4*>(&a[n][ROW(0)]), right = *reinterpret_cast<const float4*>(&b[n][COLUMN(0)]);
        float rows[4] = {left.x, left.y, left.z, left.w}, columns[4] = {right.x, right.y, right.z, right.w};
        EACH(i, j) sums[i][j] += rows[i] * columns[j];
    }
}

// A run of positions of one head.
struct Run {
    Floats first;
    Size stride, count;

    DEVICE Run(const Heads& heads, Size sample, Size head, Size start, Size end)
        : first(heads.at(sample, head, start)), stride(heads.position), count(min(end - start, Size(TILE))) {}
};

// The dot product of each of `rows` with each of `columns`.
DEVICE void dot_products(Part& sums, Tile& stage, Run rows, Run columns, Size depth) {
    EACH(i, j) sums[i][j] = 0.0f;
    for (Size feature = 0; feature < depth; feature += 32) {
        __syncthreads();
        load_tile<32, true>(stage, rows.first + feature, rows.stride, rows.count, depth - feature);
        load_tile<32, true>(stage + 32, columns.first + feature, columns.stride, columns.count, depth - feature);
        __syncthreads();
        multiply(sums, stage, stage + 32, min(depth - feature, Size(32)));
    }
}

// Adds `weights` times the block's features of `run`. The sum is over the columns of `weights`, or else over its rows.
template <bool OVER_COLUMNS> DEVICE void mix(Part& sums, const Part& weights, Tile& stage, Tile& other, Run run, Size depth) {
    Size feature = blockIdx.y * TILE;
    if (feature >= depth) return;
    __syncthreads();
    EACH(i, j) (OVER_COLUMNS ? other[COLUMN(j)][ROW(i)] : other[ROW(i)][COLUMN(j)]) = weights[i][j];
    bool is_tainted = load_tile<TILE, false>(stage, run.first + feature, run.stride, run.count, depth - feature);
    if (!__syncthreads_or(is_tainted)) return multiply(sums, other, stage, run.count);
    // The weight 0 of a hidden key would not hide NaN or infinity, so its terms are left out.
#pragma unroll 1
    for (int n = 0; n < int(run.count); n++) {
        EACH(i, j) if (other[n][ROW(i)] != 0.0f) sums[i][j] += other[n][ROW(i)] * stage[n][COLUMN(j)];
    }
}

// Stores the block's features of the positions from `start` on.
DEVICE void store_part(const Part& part, float factor, Heads to, Size sample, Size head, Size start, Size end, Size depth) {
    FOUR(i) if (to.values && start + ROW(i) < end) {
        Quad quad;
        FOUR(j) quad.at[j] = factor * part[i][j];
        store(to.at(sample, head, start + ROW(i)), blockIdx.y * TILE + COLUMN(0), depth, quad);
    }
}

// One tile of one head's scores.
struct Place {
    Size sample, head, query, key;

    DEVICE Size row(const Attention& a, int i) const { return (sample * a.heads + head) * a.queries + query + ROW(i); }

    DEVICE bool has(const Attention& a, int i, int j) const {
        return query + ROW(i) < a.queries && key + COLUMN(j) < a.keys && !(a.is_causal && key + COLUMN(j) > query + ROW(i));
    }

    template <typename T> DEVICE T of(const Scores<T>& s, int i, int j) const { return s.at(sample, head, query + ROW(i), key + COLUMN(j)); }

    // Minus infinity where a key is hidden.
    DEVICE void score(const Attention& a, Part& scores, Tile& stage) const {
        dot_products(scores, stage, Run(a.q, sample, head, query, a.queries), Run(a.k, sample, head / a.group, key, a.keys), a.depth);
        EACH(i, j) {
            bool is_seen = has(a, i, j) && !(a.mask.values && of(a.mask, i, j) == 0);
            scores[i][j] = is_seen ? a.scale * scores[i][j] + (a.bias.values ? of(a.bias, i, j) : 0.0f) : -INFINITE;
        }
    }

    // A bit for each of the thread's probabilities that dropout keeps.
    DEVICE unsigned kept(const Attention& a) const {
        if (a.dropout == 0.0f) return 0xffff;
        RandomStream stream = a.random.stream();
        unsigned bits = 0;
#pragma unroll 1
        for (int n = 0; n < 16; n++) bits |= unsigned(stream.uniform(row(a, n / 4) * a.keys + key + COLUMN(n % 4)) >= a.dropout) << n;
        return bits;
    }
};

DEVICE float dropout_factor(const Attention& a, unsigned kept, int i, int j) {
    return kept >> (4 * i + j) & 1 ? 1.0f / (1.0f - a.dropout) : 0.0f;
}

// The block's tile of queries, the later ones first since a causal mask gives them the most work.
DEVICE Place own_queries(const Attention& a) {
    Size tiles = (a.queries + TILE - 1) / TILE, head = blockIdx.x / tiles;
    return {head / a.heads, head % a.heads, (tiles - 1 - blockIdx.x % tiles) * TILE, 0};
}

DEVICE Size visible_keys(const Attention& a, Size query) { return a.is_causal ? min(a.keys, query + TILE) : a.keys; }

// The stash has each query's largest score, and one over its sum of exponentials.
KERNEL_OF(2) attention(Attention a, Heads y, float2* stash) {
    __shared__ __align__(16) Tile stage, other;
    if (a.is_done()) return;
    Place at = own_queries(a);
    Part output = {}, p;
    float largest[4] = {LOWEST, LOWEST, LOWEST, LOWEST}, sums[4] = {};
    for (; at.key < visible_keys(a, at.query); at.key += TILE) {
        at.score(a, p, stage);
        unsigned kept = at.kept(a);
        FOUR(i) {
            float top = fmaxf(fmaxf(fmaxf(p[i][0], p[i][1]), fmaxf(p[i][2], p[i][3])), largest[i]);
            FOUR(bit) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1 << bit));
            float shrink = expf(largest[i] - top);
            largest[i] = top, sums[i] *= shrink;
            FOUR(j) {
                float weight = expf(p[i][j] - top);
                sums[i] += weight, output[i][j] *= shrink, p[i][j] = weight * dropout_factor(a, kept, i, j);
            }
        }
        mix<true>(output, p, stage, other, Run(a.v, at.sample, at.head / a.group, at.key, a.keys), a.value_depth);
    }
    FOUR(i) {
        FOUR(bit) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], 1 << bit);
        float inverse = sums[i] == 0.0f ? 0.0f : 1.0f / sums[i];
        FOUR(j) output[i][j] *= inverse;
        if (blockIdx.y == 0 && threadIdx.x == 0 && at.query + ROW(i) < a.queries) stash[at.row(a, i)] = make_float2(largest[i], inverse);
    }
    store_part(output, 1.0f, y, at.sample, at.head, at.query, a.queries, a.value_depth);
}

// A line for each query: the dot product of its output with that output's gradient.
KERNEL attention_means(Attention a, Heads y, Heads dy, float* means, Size rows) {
    if (a.is_done()) return;
    Line line(rows, a.value_depth);
    Size head = line.number / a.queries, query = line.number % a.queries;
    float sum = 0.0f;
    ALONG(i, line) sum += y.at(head / a.heads, head % a.heads, query)[i] * dy.at(head / a.heads, head % a.heads, query)[i];
    sum = line_sum(sum);
    if (line.leads()) means[line.number] = sum;
}

// A tile's probabilities after dropout, and the gradient of its scores.
DEVICE void differentiate(const Attention& a, const Place& at, const Heads& dy, const float2* stash, const float* means,
                          Tile& stage, Part& p, Part& ds) {
    at.score(a, p, stage);
    dot_products(ds, stage, Run(dy, at.sample, at.head, at.query, a.queries), Run(a.v, at.sample, at.head / a.group, at.key, a.keys), a.value_depth);
    unsigned kept = at.kept(a);
    FOUR(i) {
        bool exists = at.query + ROW(i) < a.queries;
        float2 total = exists ? stash[at.row(a, i)] : make_float2(0.0f, 0.0f);
        float mean = exists ? means[at.row(a, i)] : 0.0f;
        FOUR(j) {
            float probability = expf(p[i][j] - total.x) * total.y, factor = dropout_factor(a, kept, i, j);
            ds[i][j] = p[i][j] == -INFINITE ? 0.0f : probability * (factor * ds[i][j] - mean);
            p[i][j] = probability * factor;
        }
    }
}

// `dbias` is dense, and holds a partial sum.
KERNEL_OF(2) attention_queries(Attention a, Heads dy, const float2* stash, const float* means, Heads dq, float* dbias) {
    __shared__ __align__(16) Tile stage, other;
    if (a.is_done()) return;
    Place at = own_queries(a);
    Part sums = {}, p, ds;
    for (; at.key < visible_keys(a, at.query); at.key += TILE) {
        differentiate(a, at, dy, stash, means, stage, p, ds);
        if (dbias && blockIdx.y == 0) EACH(i, j) if (at.has(a, i, j)) dbias[at.row(a, i) * a.keys + at.key + COLUMN(j)] += ds[i][j];
        mix<true>(sums, ds, stage, other, Run(a.k, at.sample, at.head / a.group, at.key, a.keys), a.depth);
    }
    store_part(sums, a.scale, dq, at.sample, at.head, at.query, a.queries, a.depth);
}

// A block for each tile of keys, which gathers from all the heads that share them.
KERNEL_OF(1) attention_keys(Attention a, Heads dy, const float2* stash, const float* means, Heads dk, Heads dv, Size key_heads) {
    __shared__ __align__(16) Tile stage, other;
    if (a.is_done()) return;
    Size tiles = (a.keys + TILE - 1) / TILE, sample = blockIdx.x / tiles / key_heads, head = blockIdx.x / tiles % key_heads;
    Place at = {sample, head * a.group, 0, blockIdx.x % tiles * TILE};
    Part k_sums = {}, v_sums = {}, p, ds;
    for (; at.head < (head + 1) * a.group; at.head++) {
        for (at.query = a.is_causal ? at.key : 0; at.query < a.queries; at.query += TILE) {
            differentiate(a, at, dy, stash, means, stage, p, ds);
            mix<false>(v_sums, p, stage, other, Run(dy, sample, at.head, at.query, a.queries), a.value_depth);
            mix<false>(k_sums, ds, stage, other, Run(a.q, sample, at.head, at.query, a.queries), a.depth);
        }
    }
    store_part(k_sums, a.scale, dk, sample, head, at.key, a.keys, a.depth);
    store_part(v_sums, 1.0f, dv, sample, head, at.key, a.keys, a.value_depth);
}

// What cuDNN is given beside the heads: the seed and the offset of its dropout, and the mask and the bias as one dense bias
// of `[.., heads, queries, keys]`. Those two sizes are 1 where nothing changes along them.
KERNEL attention_prepare(Attention a, unsigned long long* seed, Floats bias, Size heads, Size queries, Size count) {
    if (seed && blockIdx.x == 0 && threadIdx.x == 0) {
        uint4 words = a.random.stream().words(0);
        seed[0] = (words.x | (unsigned long long)words.y << 32) >> 1;
        seed[2] = 0;
        *a.is_doubted = 0;
    }
    FOR_EACH(i, count) {
        Size key = i % a.keys, query = i / a.keys % queries, head = i / a.keys / queries % heads, sample = i / a.keys / queries / heads;
        bool is_seen = !a.mask.values || a.mask.at(sample, head, query, key) != 0;
        bias.put(i, !is_seen ? -INFINITE : a.bias.values ? a.bias.at(sample, head, query, key) : 0.0f);
    }
}

DEVICE bool is_finite(const Heads& heads, Size samples, Size count, Size positions, Size depth) {
    bool all = true;
    FOR_EACH(i, samples * positions * count * (depth / 8)) {
        Size row = i / (depth / 8);
        Pack pack = load<8>(heads.at(row / count / positions, row % count, row / count % positions), i % (depth / 8) * 8, depth);
        EIGHT(k) all &= isfinite(pack.at[k]);
    }
    return all;
}

// cuDNN lets a hidden NaN or infinity spoil the queries that it is hidden from, and leaves open what a query gets that sees
// no key. Either shows as a number that is not finite.
KERNEL attention_doubts(Attention a, Heads y, const float* log_sums, Size samples) {
    bool all = is_finite(a.k, samples, a.heads / a.group, a.keys, a.depth);
    all &= is_finite(a.v, samples, a.heads / a.group, a.keys, a.value_depth);
    all &= is_finite(y, samples, a.heads, a.queries, a.value_depth);
    FOR_EACH(i, samples * a.heads * a.queries) all &= isfinite(log_sums[i]);
    if (!all) *a.is_doubted = 1;
}
