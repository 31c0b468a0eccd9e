// Operators that move elements by index. An index out of range has been reported, and is passed over here.

fn embedding_term(i: u32, position: u32) -> vec2f {
    let id = ids(i / given.width * given.bag_len + position);
    if !is_within(id, given.bound) { return vec2f(); }
    return vec2f(table(id.x * given.width + i % given.width), 0.0);
}

fn embedding_finish(i: u32, total: vec2f) { set_y(i, given.factor * total.x); }

fn row_of_id(at: u32) { set_places(at, select(0xffffffffu, ids(at).x, is_within(ids(at), given.bound))); }

// The element of the source that an index means, or all ones. `axes` are those of the indices, the innermost first, with their
// strides in the source. That of the picked axis is 0 there.
fn picked(position: u32) -> u32 {
    var rest = position;
    var offset = indices(position).x * given.stride;
    @each(n, RANK) offset += rest % given.axes[$n].x * given.axes[$n].y; rest /= given.axes[$n].x;
    return select(0xffffffffu, offset, is_within(indices(position), given.bound));
}

fn gather(i: u32) {
    // The first element stands in for one that is out of range.
    set_y(i, x(select(picked(i), 0u, picked(i) == 0xffffffffu)));
}

fn picked_place(i: u32) { set_places(i, picked(i)); }

// A thread for each line along the picked axis, which must be short.
fn scatter_lines(line: u32) {
    for (var position = 0u; position < given.len; position++) {
        let at = (line / given.inner * given.len + position) * given.inner + line % given.inner;
        if picked(at) != 0xffffffffu { set_sums(picked(at), values(at)); }
    }
}
