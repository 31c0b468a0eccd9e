// Operators along lines of adjacent elements: softmax, extremes and running sums.

KERNEL softmax(int is_log, const float* x, float* y, Size lines, Size width) {
    Line line(lines, width);
    float2 total = log_sum_exp(wide(x + line.start), line.len);
    ALONG_QUADS(i, line) {
        Quad quad = load(x + line.start, i, width);
        FOUR(k) {
            float log_probability = quad.at[k] - total.x - total.y;
            quad.at[k] = is_log ? log_probability : expf(log_probability);
        }
        store(y + line.start, i, width, quad);
    }
}

KERNEL softmax_backward(int is_log, const float* y, const float* dy, Target dx, Size lines, Size width) {
    Line line(lines, width);
    float sum = 0.0f;
    ALONG_QUADS(i, line) {
        Quad outputs = load(y + line.start, i, width), seeds = load(dy + line.start, i, width);
        FOUR(k) sum += is_log ? seeds.at[k] : seeds.at[k] * outputs.at[k];
    }
    sum = line_sum(sum);
    ALONG_QUADS(i, line) {
        Quad outputs = load(y + line.start, i, width), quad = load(dy + line.start, i, width);
        FOUR(k) quad.at[k] = is_log ? quad.at[k] - expf(outputs.at[k]) * sum : outputs.at[k] * (quad.at[k] - sum);
        store(Target{dx.values + line.start, dx.adds}, i, width, quad);
    }
}

// The first of each line's largest or smallest elements, and its position.
KERNEL extreme(int is_largest, const float* x, float* values, Size* positions, Size lines, Size width) {
    Line line(lines, width);
    unsigned best_rank = 0xffffffff;
    Size best = width;
    ALONG(i, line) {
        unsigned rank = rank_of(x[line.start + i], is_largest);
        if (rank < best_rank) best_rank = rank, best = i;
    }
    best = line_min(best_rank == line_min(best_rank) ? best : width);
    if (line.leads() && values) values[line.number] = x[line.start + best];
    if (line.leads() && positions) positions[line.number] = best;
}

// `dx` holds a partial sum. The positions of a line all differ.
KERNEL rank_backward(const Size* positions, const float* dy, float* dx, Size lines, Size width, Size count) {
    FOR_EACH(i, lines * count) dx[i / count * width + positions[i]] += dy[i];
}

// Equal extremes share the gradient.
KERNEL extreme_backward(const float* x, const float* y, const float* dy, Target dx, Size lines, Size width) {
    Line line(lines, width);
    Size ties = 0;
    ALONG(i, line) ties += x[line.start + i] == y[line.number];
    ties = line_sum(ties);
    ALONG(i, line) dx.put(line.start + i, dy[line.number] / float(ties) * float(x[line.start + i] == y[line.number]));
}

// A warp for each line.
KERNEL scan(int is_reversed, const float* x, Target y, Size lines, Size width) {
    Line line(lines, width);
    double before = 0.0;
    for (Size i = threadIdx.x; i - threadIdx.x < line.len; i += 32) {
        Size at = line.start + (is_reversed ? width - 1 - i : i);
        double sum = i < width ? x[at] : 0.0f;
        for (unsigned distance = 1; distance < 32; distance *= 2) {
            double earlier = __shfl_sync(ALL_LANES, sum, (threadIdx.x - distance) % 32);
            if (threadIdx.x >= distance) sum += earlier;
        }
        sum += before;
        if (i < width) y.put(at, sum);
        before = __shfl_sync(ALL_LANES, sum, 31);
    }
}
