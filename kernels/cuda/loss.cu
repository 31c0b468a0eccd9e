// Cross-entropy, and the losses that compare element by element.

enum Reduction { EACH, SUM, MEAN };

DEVICE float factor(int reduction, float denominator) {
    return reduction != MEAN ? 1.0f : denominator == 0.0f ? 0.0f : 1.0f / denominator;
}

// One of `labels` and `probabilities` is there. The rows of the logits lie `stride` apart.
struct Classification {
    Floats logits;
    const float *probabilities, *weights;
    const Size* labels;
    Size rows, classes, stride, has_ignored, ignored, reduction;
    float smoothing, unused;

    // A label out of range has been reported, and counts for nothing.
    DEVICE bool counts(Size row) const {
        return !labels || (labels[row] >= 0 && labels[row] < classes && !(has_ignored && labels[row] == ignored));
    }

    DEVICE bool has_one_mass() const { return labels && smoothing == 0.0f; }

    DEVICE float mass(Size row, Size label) const {
        float truth = labels ? float(labels[row] == label) : probabilities[row * classes + label];
        return value_or(weights, label, 1.0f) * ((1.0f - smoothing) * truth + smoothing / classes);
    }
};

// What backward needs of a row. The denominator follows the last.
struct Row {
    float largest, log_sum, mass, loss;
};

// With `replaces`, each row of logits then becomes the gradient of that row's loss, with zeros up to the stride.
KERNEL cross_entropy(Classification c, Row* stash, float* losses, int replaces) {
    Line line(c.rows, c.classes);
    Floats logits = c.logits + line.number * c.stride;
    float2 total = log_sum_exp(logits, line.len);
    float mass = 0.0f, loss = 0.0f;
    auto add = [&](Size label) {
        float own = c.mass(line.number, label);
        mass += own;
        if (own != 0.0f) loss += own * (total.x - logits[label] + total.y);
    };
    bool counts = line.exists && c.counts(line.number);
    if (c.has_one_mass()) {
        if (counts) add(c.labels[line.number]);
    } else {
        if (counts) ALONG(label, line) add(label);
        mass = line_sum(mass);
        loss = line_sum(loss);
    }
    if (line.leads()) stash[line.number] = {total.x, total.y, mass, loss};
    if (line.leads() && c.reduction == EACH) losses[line.number] = loss;
    if (!replaces) return;
    __syncthreads();
    Size label = counts ? c.labels[line.number] : 0;
    for (Size i = 8 * threadIdx.x; line.exists && i < c.stride; i += 8 * blockDim.x) {
        Pack pack = load_pack(logits, i, c.stride);
        int left = counts ? max(min(c.classes - i, Size(8)), Size(0)) : 0;
        EIGHT(k) pack.at[k] = k < left ? mass * expf(pack.at[k] - total.x - total.y) : 0.0f;
        if (!c.has_one_mass() || label / 8 * 8 == i) EIGHT(k) if (k < left) pack.at[k] -= c.mass(line.number, i + k);
        store_pack(logits, i, c.stride, pack);
    }
}

// One block.
KERNEL cross_entropy_total(Classification c, Row* stash, float* loss, float* denominator) {
    double sum = 0.0, count = 0.0;
    for (Size row = threadIdx.x; row < c.rows; row += blockDim.x) {
        sum += stash[row].loss;
        if (c.counts(row)) count += c.labels ? value_or(c.weights, c.labels[row], 1.0f) : 1.0f;
    }
    sum = line_sum(sum);
    count = line_sum(count);
    if (threadIdx.x != 0) return;
    *denominator = stash[c.rows].mass = count;
    if (c.reduction != EACH) *loss = sum * factor(c.reduction, count);
}

KERNEL cross_entropy_backward(Classification c, const Row* stash, const float* dloss, Target dlogits, Target dtruth) {
    Line line(c.rows, c.classes);
    if (!line.exists) return;
    Row row = stash[line.number];
    float seed = dloss[c.reduction == EACH ? line.number : 0] * factor(c.reduction, stash[c.rows].mass);
    bool counts = seed != 0.0f && c.counts(line.number);
    ALONG_QUADS(i, line) {
        Quad quad = load<4>(c.logits + line.start, i, line.len);
        FOUR(k) if (i + k < line.len) {
            float log_probability = quad.at[k] - row.largest - row.log_sum;
            quad.at[k] = counts ? seed * (row.mass * expf(log_probability) - c.mass(line.number, i + k)) : 0.0f;
            float weight = value_or(c.weights, i + k, 1.0f) * (1.0f - c.smoothing);
            if (dtruth.values) dtruth.put(line.start + i + k, counts ? -seed * weight * log_probability : 0.0f);
        }
        if (dlogits.values) store(Target{dlogits.values + line.start, dlogits.adds}, i, line.len, quad);
    }
}

// What multiplies the gradient of each row's loss.
KERNEL row_seeds(Classification c, const Row* stash, const float* dloss, float* seeds) {
    FOR_EACH(row, c.rows) seeds[row] = c.counts(row) ? dloss[c.reduction == EACH ? row : 0] * factor(c.reduction, stash[c.rows].mass) : 0.0f;
}

// A seed of 0 gives zeros, even for NaN.
KERNEL scale_rows(Floats x, const float* seeds, Floats y, Size rows, Size width) {
    Size packs = (width + 7) / 8;
    FOR_EACH(i, rows * packs) {
        Size row = i / packs, column = i % packs * 8;
        Pack pack = load<8>(x + row * width, column, width);
        EIGHT(k) pack.at[k] = seeds[row] == 0.0f ? 0.0f : seeds[row] * pack.at[k];
        store(y + row * width, column, width, pack);
    }
}

enum Pointwise { SQUARED, ABSOLUTE, HUBER, BINARY_LOGITS, BINARY, DIVERGENCE };

struct Comparison {
    float value, by_x, by_truth;
};

DEVICE Comparison compared(int function, float delta, float x, float t) {
    float error = x - t;
    switch (function) {
    case SQUARED: return {error * error, 2.0f * error, -2.0f * error};
    case ABSOLUTE: return {fabsf(error), sign(error), -sign(error)};
    case HUBER: {
        float slope = clamped(error, -delta, delta);
        return {slope * (error - slope / 2.0f), slope, -slope};
    }
    case BINARY_LOGITS: return {t * softplus(-x) + (1.0f - t) * softplus(x), sigmoid(x) - t, -x};
    case BINARY: {
        x = clamped(x, 0.0f, 1.0f);
        // The two floors are PyTorch's.
        float yes = clamped(logf(x), -100.0f, INFINITE), no = clamped(log1pf(-x), -100.0f, INFINITE);
        return {-t * yes - (1.0f - t) * no, (x - t) / fmaxf(x * (1.0f - x), 1e-12f), no - yes};
    }
    default:
        if (t <= 0.0f && !isnan(x)) return {0.0f, -t, 0.0f};
        return {t * (logf(t) - x), -t, logf(t) + 1.0f - x};
    }
}

// It writes each element's loss, or else each block's sum.
KERNEL pointwise_loss(int function, float delta, const float* x, const float* truth, float* each, float* sums, Size count) {
    double sum = 0.0;
    FOR_QUADS(i, count) {
        Quad quad = load(x, i, count), truths = load(truth, i, count);
        FOUR(k) {
            quad.at[k] = compared(function, delta, quad.at[k], truths.at[k]).value;
            if (i + k < count) sum += quad.at[k];
        }
        if (each) store(each, i, count, quad);
    }
    if (each) return;
    sum = line_sum(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

KERNEL pointwise_loss_backward(int function, float delta, const float* x, const float* truth, const float* dloss,
                               int reduction, Target dx, Target dtruth, Size count) {
    FOR_QUADS(i, count) {
        Quad quad = load(x, i, count), truths = load(truth, i, count);
        Quad seeds = load(reduction == EACH ? dloss : nullptr, i, count);
        FOUR(k) {
            Comparison found = compared(function, delta, quad.at[k], truths.at[k]);
            float seed = reduction == EACH ? seeds.at[k] : *dloss * factor(reduction, count);
            quad.at[k] = seed == 0.0f ? 0.0f : seed * found.by_x;
            truths.at[k] = seed == 0.0f ? 0.0f : seed * found.by_truth;
        }
        store(dx, i, count, quad);
        store(dtruth, i, count, truths);
    }
}
