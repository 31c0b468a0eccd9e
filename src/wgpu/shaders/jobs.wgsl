// The update of all weights in one dispatch, and the checks before it. A fault stops whatever would change a weight.

const BLOCK = 4096u;

const JOB = 20u;

const NOWHERE = 0xffffffffu;

// A job starts with its first block, its length, and whether it is its tensors' last piece. The rest depends on its kind.
fn field(job: u32, number: u32) -> u32 { return jobs(job * JOB + number); }

fn job_of(block: u32) -> u32 {
    var low = 0u;
    for (var count = given.job_count; count > 1u; count -= count / 2u) {
        if field(low + count / 2u, 0u) <= block { low += count / 2u; }
    }
    return low;
}

// The elements of its job that a block takes.
fn block_range(job: u32, block: u32) -> vec2u {
    let start = (block - field(job, 0u)) * BLOCK;
    return vec2u(start, min(start + BLOCK, field(job, 1u)));
}

fn float_at(address: u32, i: u32) -> f32 {
    if address == NOWHERE { return 0.0; }
    return bitcast<f32>(word(address + i));
}

fn set_float_at(address: u32, i: u32, value: f32) {
    if address != NOWHERE { set_word(address + i, bitcast<u32>(value)); }
}

fn copy_unless_faulty(own: u32) {
    let job = job_of(own / 64u);
    let range = block_range(job, own / 64u);
    if is_faulty() { return; }
    for (var i = range.x + own % 64u; i < range.y; i += 64u) { set_word(field(job, 4u) + i, word(field(job, 3u) + i)); }
}

fn next_count(job: u32) -> vec2u {
    let count = vec2u(word(field(job, 8u)), word(field(job, 8u) + 1u));
    if is_negative(count) { return vec2u(1u, 0u); }
    return select(long_sum(count, vec2u(1u, 0u)), count, all(count == vec2u(0xffffffffu, 0x7fffffffu)));
}

// The rules are numbered as in `optim/gpu.rs`. The share of the mean that stays is also SGD's dampening, and Adagrad's decay of the rate.
fn update(own: u32) {
    let job = job_of(own / 64u);
    let range = block_range(job, own / 64u);
    if is_faulty() || range.x + own % 64u >= range.y { return; }
    @each(n, 5) let tensor$n = field(job, 3u + $nu); let setting$n = bitcast<f32>(field(job, 13u + $nu));
    let rule = field(job, 12u);
    let keeps = vec2f(setting3, setting4);
    let number = float_of(next_count(job));
    let is_adam = rule == 2u || rule == 3u;
    let corrections = -vec2f(exponential_less_one(number * logarithm(keeps.x)), exponential_less_one(number * logarithm(keeps.y)));
    let rate = float_at(field(job, 9u), 0u) / select(1.0, 1.0 + (number - 1.0) * keeps.x, rule == 5u);
    let scale = float_at(field(job, 10u), 0u);
    let limit = float_at(field(job, 11u), 0u);
    let uptake = select(1.0, 1.0 - keeps.x, rule == 0u && number > 1.0);
    for (var i = range.x + own % 64u; i < range.y; i += 64u) {
        let weight = float_at(tensor0, i);
        let gradient = clamped(float_at(tensor4, i) * scale, -limit, limit) + select(setting0, 0.0, rule == 3u) * weight;
        var direction = gradient;
        if tensor1 != NOWHERE {
            let shares = select(vec2f(keeps.y, 1.0 - keeps.y), vec2f(1.0), rule == 5u);
            let square = shares.x * float_at(tensor1, i) + shares.y * gradient * gradient;
            let mean = select(keeps.x * float_at(tensor2, i) + (1.0 - keeps.x) * gradient, 0.0, tensor2 == NOWHERE);
            let spread = select(clamped(square - mean * mean, 0.0, infinity()), square / corrections.y, is_adam);
            direction = select(gradient, mean / corrections.x, is_adam) / (sqrt(spread) + setting1);
            set_float_at(tensor1, i, square);
            set_float_at(tensor2, i, mean);
        }
        if tensor3 != NOWHERE {
            let velocity = setting2 * float_at(tensor3, i) + uptake * direction;
            direction = select(velocity, direction + setting2 * velocity, rule == 1u);
            set_float_at(tensor3, i, velocity);
        }
        set_float_at(tensor0, i, weight - rate * (direction + select(0.0, setting0, rule == 3u) * weight));
    }
}

// It follows `update`, all of whose threads read the old count.
fn count_updates(job: u32) {
    if is_faulty() || field(job, 2u) == 0u { return; }
    let count = next_count(job);
    set_word(field(job, 8u), count.x);
    set_word(field(job, 8u) + 1u, count.y);
}

// A square in one of three scales, so that no sum overflows or vanishes. The fourth part counts what is not finite.
fn scaled_square(value: f32) -> vec4f {
    if !is_finite(value) { return vec4f(0.0, 0.0, 0.0, 1.0); }
    let is_own = vec3(abs(value) < 0x1p-40f, abs(value) >= 0x1p-40f && abs(value) <= 0x1p40f, abs(value) > 0x1p40f);
    let scaled = select(vec3f(), value * vec3f(0x1p80f, 1.0, 0x1p-84f), is_own);
    return vec4f(scaled * scaled, 0.0);
}

fn norm_of(squares: vec4f) -> f32 {
    let middle = select(sqrt(squares.x) * 0x1p-80f, sqrt(squares.y + squares.x * 0x1p-80f * 0x1p-80f), squares.y > 0.0);
    let norm = select(middle, min(sqrt(squares.z + squares.y * 0x1p-84f * 0x1p-84f) * 0x1p84f, LARGEST), squares.z > 0.0);
    return select(norm, not_a_number(), squares.w > 0.0);
}

fn sum_squares(block: u32) {
    let job = job_of(block);
    let range = block_range(job, block);
    let tensor = field(job, 3u);
    var own = vec4f();
    for (var i = range.x + lane; i < range.y; i += LANES) { own += scaled_square(bitcast<f32>(word(tensor + i))); }
    let total = line_sums(own);
    if lane != 0u { return; }
    @each(n, 4) set_sums(4u * block + $nu, total[$n]);
}

// The last piece of each tensor writes its norm, or NaN for `check_norms` to find.
fn finish_norms(job: u32) {
    var first = job;
    while first > 0u && field(first - 1u, 2u) == 0u { first--; }
    var own = vec4f();
    for (var block = field(first, 0u) + lane; block < field(job, 0u) + (field(job, 1u) + BLOCK - 1u) / BLOCK; block += LANES) {
        own += vec4f(sums(4u * block), sums(4u * block + 1u), sums(4u * block + 2u), sums(4u * block + 3u));
    }
    let total = line_sums(own);
    if lane == 0u && field(job, 2u) != 0u { set_float_at(field(job, 4u), 0u, norm_of(total)); }
}

fn check_norms(i: u32) {
    for (var job = 0u; job < given.job_count; job++) {
        if is_nan(float_at(field(job, 4u), 0u)) { raise_at(vec2u(field(job, 5u), field(job, 6u)), vec2u(), vec2u(), vec2u()); }
    }
}

fn clip_scale(i: u32) {
    var squares = vec4f();
    for (var own = 0u; own < given.scalars_count; own++) { squares += scaled_square(float_at(scalars(own), 0u)); }
    let norm = scale(0u) * norm_of(squares);
    if min(norm, max_norm(0u)) > largest(0u) { raise(vec2u(), vec2u(), vec2u()); }
    set_clipped(0u, scale(0u) * select(1.0, max_norm(0u) / (norm + 1e-6), max_norm(0u) < norm + 1e-6));
    set_joint(0u, norm);
}
