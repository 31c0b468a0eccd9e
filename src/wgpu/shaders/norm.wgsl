// Layer norms of rows, and batch norm of `[rows, width]` with a residual and a ReLU after it. Statistics take two passes, the second
// of which sums the distances from the first one's mean, so a large mean costs no accuracy. The stash has four numbers for each set:
// that mean, the inverse deviation, what makes up for the mean's rounding, and the bias.

fn statistics_of(mean: f32, distances: vec2f, count: f32) -> vec4f {
    let variance = clamped(distances.y / count - distances.x / count * (distances.x / count), 0.0, infinity());
    let inverse = 1.0 / sqrt(variance + given.eps);
    return vec4f(mean, inverse, -distances.x / count * inverse, variance);
}

fn stashed(set_number: u32) -> vec3f { return vec3f(stash(4u * set_number), stash(4u * set_number + 1u), stash(4u * set_number + 2u)); }

fn normalised(value: f32, statistics: vec3f) -> f32 { return (value - statistics.x) * statistics.y + statistics.z; }

fn gain(column: u32) -> f32 { return select(1.0, weight(column), has_weight); }

fn layer_norm(row: u32) {
    let start = row * given.width;
    var mean = 0.0;
    if IS_CENTERED {
        for (var i = lane; i < given.width; i += LANES) { mean += x(start + i); }
        mean = line_sum(mean) / f32(given.width);
    }
    var own = vec4f();
    for (var i = lane; i < given.width; i += LANES) {
        let distance = x(start + i) - mean;
        own += vec4f(select(0.0, distance, IS_CENTERED), distance * distance, 0.0, 0.0);
    }
    let statistics = statistics_of(mean, line_sums(own).xy, f32(given.width)).xyz;
    for (var i = lane; i < given.width; i += LANES) { set_y(start + i, normalised(x(start + i), statistics) * gain(i) + bias(i)); }
    if lane != 0u { return; }
    @each(n, 3) set_stash(4u * row + $nu, statistics[$n]);
}

fn layer_norm_backward(row: u32) {
    let start = row * given.width;
    let statistics = stashed(row);
    var own = vec4f();
    for (var i = lane; i < given.width; i += LANES) {
        own += dy(start + i) * gain(i) * vec4f(1.0, normalised(x(start + i), statistics), 0.0, 0.0);
    }
    let means = line_sums(own) / f32(given.width);
    for (var i = lane; i < given.width; i += LANES) {
        let through = select(0.0, means.x, IS_CENTERED) + normalised(x(start + i), statistics) * means.y;
        set_dx(start + i, statistics.y * (dy(start + i) * gain(i) - through));
    }
}

fn layer_parameters_term(column: u32, row: u32) -> vec2f {
    let i = row * given.width + column;
    return dy(i) * vec2f(1.0, normalised(x(i), stashed(row)));
}

fn layer_parameters_finish(column: u32, total: vec2f) {
    set_dbias(column, total.x);
    set_dweight(column, total.y);
}

fn channel_mean_term(column: u32, row: u32) -> vec2f { return vec2f(x(row * given.width + column), 0.0); }

fn channel_mean_finish(column: u32, total: vec2f) { set_stash(4u * column, total.x / f32(max(given.rows, 1u))); }

fn channel_variance_term(column: u32, row: u32) -> vec2f {
    let distance = x(row * given.width + column) - stash(4u * column);
    return vec2f(distance, distance * distance);
}

fn stash_channel(column: u32, statistics: vec4f) {
    @each(n, 3) set_stash(4u * column + $nu, statistics[$n]);
    set_stash(4u * column + 3u, bias(column));
}

fn channel_variance_finish(column: u32, total: vec2f) {
    let count = f32(max(given.rows, 1u));
    let statistics = statistics_of(stash(4u * column), total, count);
    stash_channel(column, statistics);
    if given.rows < 2u { return; }
    let own = vec2f(statistics.x + total.x / count, statistics.w * (count / (count - 1.0)));
    set_running_mean(column, running_mean(column) + given.momentum * (own.x - running_mean(column)));
    set_running_variance(column, running_variance(column) + given.momentum * (own.y - running_variance(column)));
}

fn running_statistics(column: u32) {
    stash_channel(column, vec4f(running_mean(column), 1.0 / root(running_variance(column) + given.eps), 0.0, 0.0));
}

fn channel_output(i: u32, column: u32) -> f32 { return fma(normalised(x(i), stashed(column)), gain(column), stash(4u * column + 3u)); }

fn batch_norm(i: u32) {
    let value = channel_output(i, i % given.width) + residual(i);
    set_y(i, select(value, 0.0, HAS_RELU && is_less(value, 0.0)));
}

// What the ReLU lets through of `dy`. `y` is there if a residual was added before it.
fn channel_seed(i: u32, column: u32) -> f32 {
    return select(dy(i), 0.0, HAS_RELU && is_at_most(select(channel_output(i, column), y(i), has_y), 0.0));
}

fn channel_parameters_term(column: u32, row: u32) -> vec2f {
    let i = row * given.width + column;
    return channel_seed(i, column) * vec2f(1.0, normalised(x(i), stashed(column)));
}

fn channel_parameters_finish(column: u32, total: vec2f) {
    layer_parameters_finish(column, total);
    @each(n, 2) set_means(2u * column + $nu, total[$n] / f32(max(given.rows, 1u)));
}

// Running statistics do not depend on the input, so there are no `means` then.
fn batch_norm_backward(i: u32) {
    let column = i % given.width;
    let seed = channel_seed(i, column);
    let through = select(0.0, means(2u * column) + normalised(x(i), stashed(column)) * means(2u * column + 1u), has_means);
    set_dx(i, stashed(column).y * gain(column) * (seed - through));
    set_dresidual(i, seed);
}
