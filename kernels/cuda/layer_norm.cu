// Layer norm and RMS norm. The second pass over a line finds it in the cache.

KERNEL layer_norm(int is_centered, float eps, Floats x, const float* weight, const float* bias, Floats y, Statistics* stash,
                  Size rows, Size width) {
    Line line(rows, width);
    float origin = is_centered && line.len > 0 ? x[line.start] : 0.0f;
    Accumulator sum = 0, squares = 0;
    ALONG_PACKS(i, line) {
        Pack pack = load_pack(x + line.start, i, width);
        EIGHT(k) if (IS_PACKED || i + k < width) add_distance(sum, squares, pack.at[k], origin);
    }
    Sums sums = {is_centered ? line_sum(sum) : 0.0, line_sum(squares)};
    Statistics own = moments_of(sums, origin, width).statistics(eps);
    if (line.leads()) stash[line.number] = own;
    ALONG_PACKS(i, line) {
        Pack pack = load_pack(x + line.start, i, width), gains = load<8>(wide(weight), i, width), shifts = load<8>(wide(bias), i, width);
        EIGHT(k) pack.at[k] = own.normalised(pack.at[k]) * (weight ? gains.at[k] : 1.0f) + shifts.at[k];
        store_pack(y + line.start, i, width, pack);
    }
}

KERNEL layer_norm_backward(int is_centered, Floats x, const float* weight, const Statistics* stash, Floats dy, Floats dx,
                           Size rows, Size width) {
    Line line(rows, width);
    Statistics own = stash[line.exists ? line.number : 0];
    auto read = [&](Size i, Pack& n, Pack& g) {
        n = load_pack(x + line.start, i, width);
        g = load_pack(dy + line.start, i, width);
        Pack gains = load<8>(wide(weight), i, width);
        EIGHT(k) {
            n.at[k] = IS_PACKED || i + k < width ? own.normalised(n.at[k]) : 0.0f;
            g.at[k] *= weight ? gains.at[k] : 1.0f;
        }
    };
    float mean_g = 0.0f, mean_gn = 0.0f;
    Pack n, g;
    ALONG_PACKS(i, line) {
        read(i, n, g);
        EIGHT(k) mean_g += g.at[k], mean_gn += g.at[k] * n.at[k];
    }
    mean_g = is_centered ? line_sum(mean_g) / width : 0.0f;
    mean_gn = line_sum(mean_gn) / width;
    ALONG_PACKS(i, line) {
        read(i, n, g);
        EIGHT(k) g.at[k] = own.inverse * (g.at[k] - mean_g - n.at[k] * mean_gn);
        store_pack(dx + line.start, i, width, g);
    }
}

// Partial sums of the gradients of the weight and the bias, as `[gridDim.y][2][width]`.
KERNEL_OF(2) layer_norm_columns(Floats x, const Statistics* stash, Floats dy, float* sums, Size rows, Size width) {
    Size column = 8 * (blockIdx.x * Size(blockDim.x) + threadIdx.x);
    Accumulator own[16] = {};
#pragma unroll 2
    DOWN(row, column < width ? rows : 0) {
        Pack values = load_pack(x + row * width, column, width), seeds = load_pack(dy + row * width, column, width);
        Statistics known = stash[row];
        EIGHT(k) own[k] += seeds.at[k] * known.normalised(values.at[k]), own[8 + k] += seeds.at[k];
    }
    column_sums(own);
    UNROLLED(k, 16) {
        if (threadIdx.y == 0 && column + k % 8 < width) sums[(2 * blockIdx.y + k / 8) * width + column + k % 8] = own[k];
    }
}
