// Operators along lines of `width` adjacent elements: softmax, extremes and running sums.

// A line's largest element, and the logarithm of the sum of the exponentials of the distances from that. The largest are counted
// apart, so that a logarithm near 0 keeps its digits.
fn log_sum_exp(start: u32) -> vec2f {
    var largest = -LARGEST;
    for (var i = lane; i < given.width; i += LANES) { largest = select(largest, x(start + i), is_less(largest, x(start + i))); }
    largest = line_largest(largest);
    var own = vec4f();
    for (var i = lane; i < given.width; i += LANES) {
        let distance = x(start + i) - largest;
        own += select(vec4f(exponential(distance), 0.0, 0.0, 0.0), vec4f(0.0, 1.0, 0.0, 0.0), is_equal(distance, 0.0));
    }
    let total = line_sums(own);
    return vec2f(largest, log_of_one_plus(total.x + (total.y - 1.0)));
}

fn softmax(line: u32) {
    let start = line * given.width;
    let total = log_sum_exp(start);
    for (var i = start + lane; i < start + given.width; i += LANES) {
        let log_probability = x(i) - total.x - total.y;
        set_y(i, select(exponential(log_probability), log_probability, IS_LOG));
    }
}

fn softmax_backward(line: u32) {
    let start = line * given.width;
    var own = 0.0;
    for (var i = start + lane; i < start + given.width; i += LANES) { own += select(dy(i) * y(i), dy(i), IS_LOG); }
    let total = line_sum(own);
    for (var i = start + lane; i < start + given.width; i += LANES) {
        set_dx(i, select(y(i) * (dy(i) - total), dy(i) - exponential(y(i)) * total, IS_LOG));
    }
}

// The first of each line's largest or smallest elements, and its position.
fn extreme_term(line: u32, position: u32) -> vec2u {
    return vec2u(rank_of(x(line * given.width + position), given.is_descending != 0u), position);
}

fn extreme_finish(line: u32, first: vec2u) {
    set_values(line, x(line * given.width + first.y));
    set_positions(line, vec2u(first.y, 0u));
}

// Equal extremes share the gradient.
fn extreme_backward(line: u32) {
    let start = line * given.width;
    var own = 0.0;
    for (var i = start + lane; i < start + given.width; i += LANES) { own += f32(is_equal(x(i), y(line))); }
    let share = dy(line) / line_sum(own);
    for (var i = start + lane; i < start + given.width; i += LANES) { set_dx(i, share * f32(is_equal(x(i), y(line)))); }
}

// A running sum is cut into `runs` for each line, of `span` elements each.
fn scanned(run: u32, position: u32) -> u32 {
    return run / given.runs * given.width + select(position, given.width - 1u - position, given.is_reversed != 0u);
}

fn run_total(run: u32) {
    let start = run % given.runs * given.span;
    var total = vec2f();
    for (var at = start; at < min(start + given.span, given.width); at++) { total = one_sum(total, x(scanned(run, at))); }
    set_totals(run, total.x);
}

fn running_sum(run: u32) {
    let start = run % given.runs * given.span;
    var total = vec2f();
    for (var other = run - run % given.runs; other < run; other++) { total = one_sum(total, totals(other)); }
    for (var at = start; at < min(start + given.span, given.width); at++) {
        total = one_sum(total, x(scanned(run, at)));
        set_y(scanned(run, at), total.x);
    }
}
