// Copies between strided views, and the elementwise operators that are no maps of floats.

// Each axis has its size and its strides in `x` and in `y`. The innermost comes first.
fn kept_offsets(position: u32) -> vec2u {
    var rest = position;
    var offsets = vec2u();
    @each(n, KEPT) offsets += select(rest % given.kept[$n].x, rest, $n + 1 == KEPT) * given.kept[$n].yz; rest /= given.kept[$n].x;
    return offsets;
}

fn copy(i: u32) {
    let offsets = kept_offsets(i);
    set_y(offsets.y, converted(x(offsets.x)));
}

fn sum_term(result: u32, position: u32) -> vec2f {
    var rest = position;
    var offset = kept_offsets(result).x;
    @each(n, SUMMED) offset += select(rest % given.summed[$n].x, rest, $n + 1 == SUMMED) * given.summed[$n].y; rest /= given.summed[$n].x;
    return vec2f(converted(x(offset)), 0.0);
}

fn sum_finish(result: u32, total: vec2f) { set_y(kept_offsets(result).y, total.x / given.divisor); }

fn fill_zeros(i: u32) { set_y(i, 0u); }

fn count_up(i: u32) { set_y(i, long_sum(given.first[0].xy, vec2u(i, 0u))); }

// `outcomes` has a bit for each case that is true: less, equal, greater, unordered.
fn compare_floats(i: u32) {
    let outcome = select(select(select(3u, 2u, is_less(b(i), a(i))), 1u, is_equal(a(i), b(i))), 0u, is_less(a(i), b(i)));
    set_y(i, (given.outcomes >> outcome) & 1u);
}

fn compare_integers(i: u32) {
    set_y(i, (given.outcomes >> select(select(2u, 1u, all(a(i) == b(i))), 0u, long_is_less(a(i), b(i)))) & 1u);
}

// `outcomes` has a bit for each of: neither, only `a`, only `b`, both.
fn logic(i: u32) { set_y(i, (given.outcomes >> (a(i) + 2u * b(i))) & 1u); }

fn choose(i: u32) { set_y(i, select(b(i), a(i), mask(i) != 0u)); }

fn choose_backward(i: u32) {
    set_da(i, select(0.0, dy(i), mask(i) != 0u));
    set_db(i, select(dy(i), 0.0, mask(i) != 0u));
}

fn of_two(i: u32) {
    let left = a(i);
    let right = b(i);
    set_y(i, FORMULA);
}

// A thread takes 32 elements that lie 64 apart. Its word of the mask has a bit for each, which is set where the gradient passes.
fn relu(own: u32) {
    var passes = 0u;
    for (var bit = 0u; bit < 32u; bit++) {
        let i = own / 64u * 2048u + bit * 64u + own % 64u;
        if i >= given.y_count { break; }
        let value = x(i);
        passes |= u32(!is_at_most(value, 0.0)) << bit;
        set_y(i, select(value, 0.0, is_less(value, 0.0)));
    }
    set_mask(own, passes);
}

fn relu_backward(i: u32) { set_dx(i, select(0.0, dy(i), ((mask(i / 2048u * 64u + i % 64u) >> (i / 64u % 32u)) & 1u) != 0u)); }
