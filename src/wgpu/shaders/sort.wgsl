// Sorting, and the sums over equal places that it allows without atomics. A key is a rank and a position in its line, so all keys of a
// line differ. Each thread finds the place of one key by counting those before it.

fn rank_key(i: u32) -> vec2u { return vec2u(rank_of(x(i), given.is_descending != 0u), i % given.width); }

fn place_key(i: u32) -> vec2u { return vec2u(places(i), i); }

// Sorts each run of `run` keys.
fn sort_runs(i: u32) {
    let start = i - i % given.width % given.run;
    let own = KEY(i);
    var before = 0u;
    for (var other = start; other < min(start + given.run, i - i % given.width + given.width); other++) {
        before += u32(is_below(KEY(other).yx, own.yx));
    }
    set_sorted(start + before, own);
}

// Joins four sorted runs into one.
fn merge_runs(i: u32) {
    let position = i % given.width;
    let start = position / given.run / 4u * 4u * given.run;
    var before = 0u;
    for (var part = 0u; part < 4u; part++) {
        let first = i - position + min(start + part * given.run, given.width);
        var range = vec2u(first, min(first + given.run, i - position + given.width));
        while range.x < range.y {
            let middle = range.x + (range.y - range.x) / 2u;
            if is_below(keys(middle).yx, keys(i).yx) { range.x = middle + 1u; } else { range.y = middle; }
        }
        before += range.x - first;
    }
    set_sorted(i - position + start + before, keys(i));
}

fn take_sorted(i: u32) {
    let start = i / given.kept * given.width;
    let position = keys(start + i % given.kept).y;
    set_values(i, x(start + position));
    set_positions(i, vec2u(position, 0u));
}

// The positions of a line all differ.
fn rank_backward(i: u32) { set_dx(i / given.kept * given.width + positions(i).x, dy(i)); }

// The sorted keys are cut into pieces of so many, so that no thread adds more than a piece and the pieces' sums.
const PIECE = 128u;

// The sum in one column over the keys from `first` on that have its place and lie in its piece.
fn segment_sum(first: u32, column: u32) -> f32 {
    var total = vec2f();
    for (var at = first; at < min((first / PIECE + 1u) * PIECE, given.keys_count) && keys(at).x == keys(first).x; at++) {
        total = one_sum(total, values(keys(at).y / given.bag_len * given.width + column));
    }
    return total.x;
}

fn sum_pieces(i: u32) { set_pieces(i, segment_sum(i / given.width * PIECE, i % given.width)); }

fn sum_segments(i: u32) {
    let first = i / given.width;
    let place = keys(first).x;
    if place == 0xffffffffu || (first > 0u && keys(first - 1u).x == place) { return; }
    var total = vec2f(segment_sum(first, i % given.width), 0.0);
    for (var piece = first / PIECE + 1u; piece * PIECE < given.keys_count && keys(piece * PIECE).x == place; piece++) {
        total = one_sum(total, pieces(piece * given.width + i % given.width));
    }
    set_sums(place * given.width + i % given.width, given.factor * total.x);
}
