// Attention that stores no scores. A thread keeps one query or one key in registers, and neighbouring threads read the same others.
// A pair is a sample, a head, a query and a key. The rows of `strides` are those of the queries, keys and values, of their
// gradients, of the output, of the mask and of the bias. The stash has each query's largest score and its logarithm of the sum.

fn start_of(tensor: u32, at: vec3u) -> u32 { return dot(given.strides[tensor].xyz, at); }

fn key_of(pair: vec4u) -> vec3u { return vec3u(pair.x, pair.y / given.group, pair.w); }

fn row_of(pair: vec4u) -> u32 { return (pair.x * given.heads + pair.y) * given.query_count + pair.z; }

fn first_pair(row: u32) -> vec4u {
    return vec4u(row / given.query_count / given.heads, row / given.query_count % given.heads, row % given.query_count, 0u);
}

fn keys_seen(pair: vec4u) -> u32 { return select(given.key_count, min(given.key_count, pair.z + 1u), given.is_causal != 0u); }

// What is hidden is not read, so a NaN in it has no effect.
fn is_shown(pair: vec4u) -> bool { return !has_mask || mask(dot(given.strides[7], pair)) != 0u; }

fn score_of(pair: vec4u, product: f32) -> f32 { return fma(product, given.scale, bias(dot(given.strides[8], pair))); }

fn is_hidden(score: f32) -> bool { return bitcast<u32>(score) == 0xff800000u; }

fn attention_stream() -> vec4u {
    if DROPS { return random_stream(); }
    return vec4u();
}

fn share_of(stream: vec4u, pair: vec4u) -> f32 {
    if DROPS { return kept_share(random_bits(stream, long_sum(whole_product(row_of(pair), given.key_count), vec2u(pair.w, 0u)))); }
    return 1.0;
}

fn probability_of(pair: vec4u, score: f32) -> f32 { return exponential(score - stash(2u * row_of(pair)) - stash(2u * row_of(pair) + 1u)); }

fn attention(row: u32) {
    var pair = first_pair(row);
    let stream = attention_stream();
    var query: array<f32, DEPTH + 1u>;
    var mixed: array<f32, VALUE_DEPTH + 1u>;
    @each(d, DEPTH) query[$d] = queries(start_of(0u, pair.xyz) + $d);
    var largest = -LARGEST;
    var total = 0.0;
    for (; pair.w < keys_seen(pair); pair.w++) {
        if !is_shown(pair) { continue; }
        let starts = vec2u(start_of(1u, key_of(pair)), start_of(2u, key_of(pair)));
        var product = 0.0;
        @each(d, DEPTH) product = fma(query[$d], keys(starts.x + $d), product);
        let score = score_of(pair, product);
        if is_hidden(score) { continue; }
        let next = select(largest, score, is_less(largest, score));
        let shrink = exponential(largest - next);
        let weight = exponential(score - next);
        let kept = weight * share_of(stream, pair);
        @each(d, VALUE_DEPTH) mixed[$d] = fma(kept, values(starts.y + $d), mixed[$d] * shrink);
        total = fma(total, shrink, weight);
        largest = next;
    }
    let factor = select(1.0 / total, 0.0, is_equal(total, 0.0));
    @each(d, VALUE_DEPTH) set_y(start_of(6u, pair.xyz) + $d, mixed[$d] * factor);
    set_stash(2u * row, largest);
    set_stash(2u * row + 1u, logarithm(total));
}

// Each query's product of its output with that output's gradient.
fn attention_means(row: u32) {
    let start = start_of(6u, first_pair(row).xyz);
    var total = 0.0;
    @each(d, VALUE_DEPTH) total = fma(y(start + $d), dy(start + $d), total);
    set_means(row, total);
}

// The gradient of the bias is dense, and holds a partial sum.
fn attention_queries(row: u32) {
    var pair = first_pair(row);
    let stream = attention_stream();
    var query: array<f32, DEPTH + 1u>;
    var seed: array<f32, VALUE_DEPTH + 1u>;
    var gradient: array<f32, DEPTH + 1u>;
    @each(d, DEPTH) query[$d] = queries(start_of(0u, pair.xyz) + $d);
    @each(d, VALUE_DEPTH) seed[$d] = dy(start_of(6u, pair.xyz) + $d);
    for (; pair.w < keys_seen(pair); pair.w++) {
        if !is_shown(pair) { continue; }
        let starts = vec2u(start_of(1u, key_of(pair)), start_of(2u, key_of(pair)));
        var key: array<f32, DEPTH + 1u>;
        var products = vec2f();
        @each(d, DEPTH) key[$d] = keys(starts.x + $d); products.x = fma(query[$d], key[$d], products.x);
        let score = score_of(pair, products.x);
        if is_hidden(score) { continue; }
        @each(d, VALUE_DEPTH) products.y = fma(seed[$d], values(starts.y + $d), products.y);
        let slope = probability_of(pair, score) * (products.y * share_of(stream, pair) - means(row));
        @each(d, DEPTH) gradient[$d] = fma(slope, key[$d], gradient[$d]);
        set_dbias(row * given.key_count + pair.w, slope);
    }
    @each(d, DEPTH) set_dqueries(start_of(3u, pair.xyz) + $d, gradient[$d] * given.scale);
}

fn attention_keys(number: u32) {
    let groups = given.heads / given.group;
    let own = vec3u(number / given.key_count / groups, number / given.key_count % groups, number % given.key_count);
    let stream = attention_stream();
    var key: array<f32, DEPTH + 1u>;
    var value: array<f32, VALUE_DEPTH + 1u>;
    var by_key: array<f32, DEPTH + 1u>;
    var by_value: array<f32, VALUE_DEPTH + 1u>;
    @each(d, DEPTH) key[$d] = keys(start_of(1u, own) + $d);
    @each(d, VALUE_DEPTH) value[$d] = values(start_of(2u, own) + $d);
    for (var head = own.y * given.group; head < (own.y + 1u) * given.group; head++) {
        // From the last query down, so that under a causal mask neighbouring threads stay at the same one.
        for (var end = given.query_count; end > own.z * given.is_causal; end--) {
            let pair = vec4u(own.x, head, end - 1u, own.z);
            if !is_shown(pair) { continue; }
            let starts = vec2u(start_of(0u, pair.xyz), start_of(6u, pair.xyz));
            var query: array<f32, DEPTH + 1u>;
            var products = vec2f();
            @each(d, DEPTH) query[$d] = queries(starts.x + $d); products.x = fma(query[$d], key[$d], products.x);
            let score = score_of(pair, products.x);
            if is_hidden(score) { continue; }
            let probability = probability_of(pair, score);
            let share = share_of(stream, pair);
            @each(d, VALUE_DEPTH) { let seed = dy(starts.y + $d); products.y = fma(seed, value[$d], products.y); by_value[$d] = fma(probability * share, seed, by_value[$d]); }
            let slope = probability * (products.y * share - means(row_of(pair)));
            @each(d, DEPTH) by_key[$d] = fma(slope, query[$d], by_key[$d]);
        }
    }
    @each(d, DEPTH) set_dkeys(start_of(4u, own) + $d, by_key[$d] * given.scale);
    @each(d, VALUE_DEPTH) set_dvalues(start_of(5u, own) + $d, by_value[$d]);
}
