// Dropout and draws, from the same random bits as on the host. A stream is a key and a tag of Philox-4x32-10.

fn philox(stream: vec4u, counter: vec2u) -> vec4u {
    var state = vec4u(counter, stream.zw);
    var key = stream.xy;
    @each(n, 10) let first$n = whole_product(state.z, 0xcd9e8d57u); let second$n = whole_product(state.x, 0xd2511f53u); state = vec4u(first$n.y ^ state.y ^ key.x, first$n.x, second$n.y ^ state.w ^ key.y, second$n.x); key += vec2u(0x9e3779b9u, 0xbb67ae85u);
    return state;
}

// That of this use of an operator. The pass's stream is in memory, so that a replayed dispatch draws anew.
fn random_stream() -> vec4u {
    return philox(vec4u(~random_pass(0u), ~random_pass(1u), random_pass(2u), random_pass(3u)), given.random_label[0].xy);
}

// A counter serves four positions that lie 16 apart.
fn random_bits(stream: vec4u, position: vec2u) -> u32 {
    let counter = vec2u((((position.x >> 2u) | (position.y << 30u)) & ~15u) | (position.x & 15u), position.y >> 2u);
    return philox(stream, counter)[position.x / 16u % 4u];
}

fn unit_of(bits: u32) -> f32 { return f32(bits >> 8u) / 16777216.0; }

fn random_uniform(position: u32) -> f32 { return unit_of(random_bits(random_stream(), vec2u(position, 0u))); }

// Its own backward.
fn dropout(counter: u32) {
    let bits = philox(random_stream(), vec2u(counter, 0u));
    let first = counter / 16u * 64u + counter % 16u;
    @each(n, 4) if first + 16u * $nu < given.y_count { set_y(first + 16u * $nu, x(first + 16u * $nu) * kept_share(bits[$n])); }
}

fn kept_share(bits: u32) -> f32 { return select(0.0, 1.0 / (1.0 - given.probability), unit_of(bits) >= given.probability); }

// `last` is the largest value that may be drawn.
fn draw_uniform(i: u32) {
    let value = fma(given.high - given.low, random_uniform(i), given.low);
    set_y(i, select(min(value, given.last), given.low, given.low == given.high));
}

fn open_unit(bits: u32) -> f32 { return (f32(bits) + 0.5) / 4294967296.0; }

// The host's fit of the normal quantile, expanded around 1/2 for the sake of `f32`, given the logarithm of a tail's probability.
fn tail_quantile(log_tail: f32) -> f32 {
    let t = sqrt(-2.0 * max(log_tail, -690.0));
    let r = 1.0 / sqrt(t) - 0.5;
    let high = -0.597641526 + r * (0.51190175 + r * (-0.787759696 + r * (1.24394186 + r * (-1.77606655 + r * (1.38436748)))));
    return t - (0.598807365 + r * (1.49433754 + r * (-0.123596751 + r * (-0.655832919 + r * (0.820828118 + r * high)))));
}

// Each row of `tails` has a logarithm, and then the least share of it that the lower or the upper tail has, and the range of that share.
fn draw_normal(i: u32) {
    let bits = random_bits(random_stream(), vec2u(i, 0u));
    @each(n, 2) let tail$n = bitcast<vec4f>(given.tails[$n]);
    let lower = tail0.x + logarithm(tail0.y + tail0.z * open_unit(bits));
    let upper = tail1.x + logarithm(tail1.y + tail1.z * open_unit(~bits));
    let size = tail_quantile(min(lower, upper));
    set_y(i, min(max(given.mean + given.deviation * select(size, -size, lower < upper), given.low), given.high));
}

var<workgroup> run_sums: array<f32, LANES>;

// Each lane takes a run of a row's classes. Where the probabilities are undefined, the class is -1.
fn draw_class(row: u32) {
    let span = (given.width + LANES - 1u) / LANES;
    let range = row * given.width + min(vec2u(lane, lane + 1u) * span, vec2u(given.width));
    var largest = -LARGEST;
    for (var i = range.x; i < range.y; i++) { largest = select(largest, x(i), is_less(largest, x(i))); }
    largest = line_largest(largest);
    var own = 0.0;
    for (var i = range.x; i < range.y; i++) { own += exponential(x(i) - largest); }
    run_sums[lane] = own;
    workgroupBarrier();
    var total = 0.0;
    var before = 0.0;
    var last = 0u;
    for (var other = 0u; other < LANES; other++) {
        if other == lane { before = total; }
        if run_sums[other] > 0.0 { last = other; }
        total += run_sums[other];
    }
    let threshold = total * open_unit(random_bits(random_stream(), vec2u(row, 0u)));
    if !is_finite(total) || total == 0.0 {
        if lane == 0u { set_classes(row, vec2u(0xffffffffu)); }
    } else if own > 0.0 && before <= threshold && (threshold < before + own || lane == last) {
        var choice = range.x;
        var passed = 0.0;
        for (var i = range.x; i < range.y && before + passed <= threshold; i++) {
            if exponential(x(i) - largest) > 0.0 { choice = i; }
            passed += exponential(x(i) - largest);
        }
        set_classes(row, vec2u(choice - row * given.width, 0u));
    }
}
