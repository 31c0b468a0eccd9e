// Batch norm and group norm of `[samples, rows, channels]`, with a residual and a ReLU after them. A set of statistics
// belongs to one sample's `group` adjacent channels. For batch norm the whole batch is one sample, and a group is 1.

// What is known of a sample's channel.
struct Channel {
    Statistics statistics;
    float bias;
};

struct Norm {
    const float* weight;
    Channel* stash;
    Size samples, rows, channels, group;
    // How many parts the rows are summed in.
    Size parts;
    Size is_training, has_relu;
};

// The eight channels of one sample that a thread takes down the rows, so that what is known of them stays in registers.
struct Column {
    Size sample, first, rows;

    DEVICE Column(const Norm& norm) {
        Size tiles = (norm.channels + 8 * blockDim.x - 1) / (8 * blockDim.x);
        sample = blockIdx.x / tiles, first = 8 * (blockIdx.x % tiles * blockDim.x + threadIdx.x);
        rows = first < norm.channels ? norm.rows : 0;
    }

    // The last channel stands in for those beyond it, whose results are dropped.
    DEVICE Size channel(const Norm& norm, int k) const { return min(first + k, norm.channels - 1); }
    DEVICE Size place(const Norm& norm, int k) const { return sample * norm.channels + channel(norm, k); }

    DEVICE Pack load(const Norm& norm, Floats from, Size row) const {
        return load_pack(from + (sample * norm.rows + row) * norm.channels, first, norm.channels);
    }

    DEVICE void store(const Norm& norm, Floats to, Size row, Pack pack) const {
        store_pack(to + (sample * norm.rows + row) * norm.channels, first, norm.channels, pack);
    }

    // `own` has the first sum of each channel, and then the second.
    DEVICE void store_sums(const Norm& norm, Accumulator (&own)[16], Sums* sums) const {
        column_sums(own);
        EIGHT(k) if (threadIdx.y == 0 && first + k < norm.channels) sums[place(norm, k) * norm.parts + blockIdx.y] = {own[k], own[8 + k]};
    }
};

// One channel's norm with its weight and bias.
struct Affine {
    Statistics statistics;
    float gain, shift;

    DEVICE float output(float x) const { return fmaf(x - statistics.mean, gain, shift); }

    // What the ReLU lets through of `dy`. `y` is there if a residual was added before it.
    DEVICE float passed(const Norm& norm, float x, Floats y, float saved, float dy) const {
        return norm.has_relu && (y ? saved : output(x)) <= 0.0f ? 0.0f : dy;
    }
};

DEVICE Affine affine_of(const Norm& norm, const Column& column, int k) {
    Channel own = norm.stash[column.place(norm, k)];
    float weight = value_or(norm.weight, column.channel(norm, k), 1.0f);
    return {own.statistics, own.statistics.inverse * weight, fmaf(own.statistics.offset, weight, own.bias)};
}

// The sums of the distances and of their squares over the rows, as `[samples][channels][parts]`. They are measured from
// the first element of each set, which is left in the stash in place of the mean.
KERNEL_OF(2) channel_sums(Norm norm, Floats input, Sums* sums) {
    Column column(norm);
    Accumulator own[16] = {};
    float origins[8];
    EIGHT(k) {
        Size first = column.sample * norm.rows * norm.channels + column.channel(norm, k) / norm.group * norm.group;
        origins[k] = norm.rows > 0 ? input[first] : 0.0f;
        if (threadIdx.y == 0 && blockIdx.y == 0 && column.first + k < norm.channels) norm.stash[column.place(norm, k)].statistics.mean = origins[k];
    }
#pragma unroll 4
    DOWN(row, column.rows) {
        Pack x = column.load(norm, input, row);
        EIGHT(k) add_distance(own[k], own[8 + k], x.at[k], origins[k]);
    }
    column.store_sums(norm, own, sums);
}

// The same of the passed gradient, and of its product with the normalised input.
KERNEL_OF(IS_PACKED ? 2 : 1) channel_gradient_sums(Norm norm, Floats input, Floats y, Floats dy, Sums* sums) {
    Column column(norm);
    Accumulator own[16] = {};
    Affine affines[8];
    EIGHT(k) affines[k] = affine_of(norm, column, k);
    DOWN(row, column.rows) {
        Pack x = column.load(norm, input, row), saved = column.load(norm, y, row), seeds = column.load(norm, dy, row);
        EIGHT(k) {
            float passed = affines[k].passed(norm, x.at[k], y, saved.at[k], seeds.at[k]);
            own[k] += passed, own[8 + k] += passed * affines[k].statistics.normalised(x.at[k]);
        }
    }
    column.store_sums(norm, own, sums);
}

// A line for each set of statistics.
KERNEL channel_statistics(Norm norm, const Sums* sums, float eps, const float* bias, float momentum, float* running_mean,
                          float* running_variance) {
    Line line(norm.samples * norm.channels / norm.group, norm.is_training ? norm.group * norm.parts : 0);
    Sums own = {};
    ALONG(i, line) own = {own.first + sums[line.start + i].first, own.second + sums[line.start + i].second};
    own = {line_sum(own.first), line_sum(own.second)};
    if (!line.leads()) return;
    Size place = line.number * norm.group, first = place % norm.channels;
    Moments moments = norm.is_training
                          ? moments_of(own, norm.stash[place].statistics.mean, norm.rows * norm.group)
                          : Moments{running_mean[first], running_variance[first]};
    if (running_mean && norm.is_training && norm.rows > 1) {
        double unbiased = moments.variance * norm.rows / (norm.rows - 1);
        running_mean[first] += momentum * (moments.mean - running_mean[first]);
        running_variance[first] += momentum * (unbiased - running_variance[first]);
    }
    Statistics statistics = moments.statistics(eps);
    for (Size i = 0; i < norm.group; i++) norm.stash[place + i] = {statistics, value_or(bias, first + i, 0.0f)};
}

// A thread loads two rows before it stores either, to keep enough loads under way.
KERNEL_OF(2) channel_norm(Norm norm, Floats input, Floats residual, Floats y) {
    Column column(norm);
    Affine affines[8];
    EIGHT(k) affines[k] = affine_of(norm, column, k);
    DOWN(upper, (column.rows + 1) / 2) {
        Size rows[2] = {upper, upper + (column.rows + 1) / 2};
        Pack x[2], added[2];
        UNROLLED(n, 2) {
            Size row = min(rows[n], column.rows - 1);
            x[n] = column.load(norm, input, row), added[n] = column.load(norm, residual, row);
        }
        UNROLLED(n, 2) {
            EIGHT(k) {
                float value = affines[k].output(x[n].at[k]) + added[n].at[k];
                x[n].at[k] = norm.has_relu && value < 0.0f ? 0.0f : value;
            }
            if (rows[n] < column.rows) column.store(norm, y, rows[n], x[n]);
        }
    }
}

// A line for each set of statistics. For each of its channels it writes the means of `g` and `g n` over the set, where
// `g` is the gradient of the normalised input `n`.
KERNEL channel_means(Norm norm, const Sums* sums, float2* means) {
    Line line(norm.samples * norm.channels / norm.group, norm.group * norm.parts);
    Sums own = {};
    ALONG(i, line) {
        float gain = value_or(norm.weight, (line.start + i) / norm.parts % norm.channels, 1.0f);
        own = {own.first + gain * sums[line.start + i].first, own.second + gain * sums[line.start + i].second};
    }
    own = {line_sum(own.first), line_sum(own.second)};
    // Running statistics do not depend on the input.
    double count = max(norm.rows * norm.group, Size(1));
    float2 mean = norm.is_training ? make_float2(own.first / count, own.second / count) : make_float2(0.0f, 0.0f);
    for (Size i = threadIdx.x; line.exists && i < norm.group; i += blockDim.x) means[line.number * norm.group + i] = mean;
}

// A line for each channel.
KERNEL channel_parameters(Norm norm, const Sums* sums, Target dweight, Target dbias) {
    Line line(norm.channels, norm.samples * norm.parts);
    Sums own = {};
    ALONG(i, line) {
        Sums part = sums[(i / norm.parts * norm.channels + line.number) * norm.parts + i % norm.parts];
        own = {own.first + part.first, own.second + part.second};
    }
    own = {line_sum(own.first), line_sum(own.second)};
    if (line.leads() && dbias.values) dbias.put(line.number, own.first);
    if (line.leads() && dweight.values) dweight.put(line.number, own.second);
}

KERNEL_OF(IS_PACKED ? 2 : 1) channel_norm_backward(Norm norm, Floats input, Floats y, Floats dy, const float2* means, Floats dx, Floats dresidual) {
    Column column(norm);
    Affine affines[8];
    float2 through[8];
    EIGHT(k) {
        affines[k] = affine_of(norm, column, k);
        float2 mean = means[column.place(norm, k)];
        through[k] = make_float2(affines[k].statistics.inverse * mean.x, affines[k].statistics.inverse * mean.y);
    }
    DOWN(row, column.rows) {
        Pack x = column.load(norm, input, row), saved = column.load(norm, y, row), passed = column.load(norm, dy, row);
        EIGHT(k) {
            float n = affines[k].statistics.normalised(x.at[k]);
            passed.at[k] = affines[k].passed(norm, x.at[k], y, saved.at[k], passed.at[k]);
            x.at[k] = affines[k].gain * passed.at[k] - (norm.is_training ? through[k].x + n * through[k].y : 0.0f);
        }
        column.store(norm, dx, row, x);
        column.store(norm, dresidual, row, passed);
    }
}
