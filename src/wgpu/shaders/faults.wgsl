// A session's fault record, and the checks that write to it. It holds a site, which is 0 until something goes wrong, and three details.

fn is_faulty() -> bool { return any(record(0u) != vec2u()); }

fn raise_at(site: vec2u, first: vec2u, second: vec2u, third: vec2u) {
    if is_faulty() { return; }
    set_record(0u, site);
    set_record(1u, first);
    set_record(2u, second);
    set_record(3u, third);
}

fn raise(first: vec2u, second: vec2u, third: vec2u) { raise_at(given.site[0].xy, first, second, third); }

// lavapipe ends all of a thread's loops once they have gone round 65,535 times together, and says nothing. This loop then ends early.
// It starts from the record, since the compiler can know what is in `given`.
fn check_loops() {
    var rounds = 0u;
    var mixed = min(record(0u).x, 1u);
    loop {
        rounds++;
        mixed = mixed * mixed + 1u;
        if mixed == 26u { break; }
    }
    if rounds != 4u { raise_at(given.loop_site[0].xy, vec2u(), vec2u(), vec2u()); }
}

// The mean of no samples may be NaN.
fn check_loss(i: u32) {
    let is_empty = has_denominator && is_equal(denominator(0u), 0.0);
    if !is_finite(loss(0u)) && !(is_empty && is_nan(loss(0u))) { raise(vec2u(bitcast<u32>(loss(0u)), 0u), vec2u(), vec2u()); }
}

fn skip_if_empty(i: u32) {
    if is_equal(denominator(0u), 0.0) { raise(vec2u(), vec2u(), vec2u()); }
}

// The site is that of no samples.
fn gather_figures(i: u32) {
    if all(record(0u) == given.site[0].xy) { set_record(0u, vec2u()); }
    @each(n, 4) set_figures(2u * $nu, record($nu).x); set_figures(2u * $nu + 1u, record($nu).y);
    set_figures(8u, bitcast<u32>(first_figure(0u)));
    set_figures(9u, bitcast<u32>(second_figure(0u)));
    set_figures(10u, bitcast<u32>(third_figure(0u)));
}

// The first index outside `0..bound`, as on the host.
fn check_indices_term(result: u32, position: u32) -> vec2u {
    let is_exempt = given.has_exempt != 0u && all(indices(position) == given.exempt[0].xy);
    return vec2u(select(position, 0xffffffffu, is_exempt || is_within(indices(position), given.bound)), 0u);
}

fn check_indices_finish(result: u32, first: vec2u) {
    if first.x != 0xffffffffu { raise(first, indices(first.x), vec2u(given.bound, 0u)); }
}

// `x` lies in memory as `(outer, inner, len)`, while its positions count as if it lay as `(outer, len, inner)`.
fn check_values_term(result: u32, at: u32) -> vec2u {
    let is_outside = is_less(x(at), given.low) || is_less(given.high, x(at)) || (is_nan(x(at)) && given.allows_nan == 0u);
    let position = (at / given.len / given.inner * given.len + at % given.len) * given.inner + at / given.len % given.inner;
    return vec2u(select(0xffffffffu, position, is_outside), bitcast<u32>(x(at)));
}

fn check_values_finish(result: u32, first: vec2u) {
    if first.x != 0xffffffffu { raise(vec2u(first.x, 0u), vec2u(first.y, 0u), vec2u(given.domain, 0u)); }
}
