// Matrix products. The side 0 is `a` and the side 1 is `b`. A place in one is an offset, and a row and a column of its image.
// Each side has nine rows of `sides`: three digits of its outer index and three of its terms, each a step and a size; the distance
// in the batch and the image's origin; the image's extents and strides; and its spacing.
// Every kernel adds a result's terms in their order, so the tile changes no result.

fn side_row(side: u32, number: u32) -> vec4i { return bitcast<vec4i>(given.sides[9u * side + number]); }

fn of_side(both: vec2<bool>, side: u32) -> bool { return select(both.x, both.y, side == 1u); }

// A place, with the two inner digits of the index that leads to it.
struct Walk {
    place: vec3i,
    digits: vec2i,
}

fn walk_to(side: u32, first_row: u32, has_digits: bool, index: u32) -> Walk {
    @each(n, 3) let digit$n = side_row(side, first_row + $nu);
    if !has_digits { return Walk(i32(index) * digit2.xyz, vec2i()); }
    let rest = index / u32(digit2.w);
    let outermost = i32(rest / u32(digit1.w));
    let digits = vec2i(i32(rest) - outermost * digit1.w, i32(index) - i32(rest) * digit2.w);
    return Walk(outermost * digit0.xyz + digits.x * digit1.xyz + digits.y * digit2.xyz, digits);
}

fn outer_place(side: u32, matrix: u32, index: u32) -> vec3i {
    return side_row(side, 6u).xyz * vec3i(i32(matrix), 1, 1) + walk_to(side, 0u, of_side(HAVE_OUTER_DIGITS, side), index).place;
}

fn term_walk(side: u32, term: u32) -> Walk { return walk_to(side, 3u, of_side(HAVE_DIGITS, side), term); }

// The next term, without a division.
fn walked_on(side: u32, walk: Walk) -> Walk {
    @each(n, 3) let digit$n = side_row(side, 3u + $nu);
    if !of_side(HAVE_DIGITS, side) { return Walk(walk.place + digit2.xyz, walk.digits); }
    let carries = i32(walk.digits.y + 1 == digit2.w);
    let again = carries * i32(walk.digits.x + 1 == digit1.w);
    let moves = vec2i(carries - again * digit1.w, 1 - carries * digit2.w);
    return Walk(walk.place + again * digit0.xyz + moves.x * digit1.xyz + moves.y * digit2.xyz, walk.digits + moves);
}

fn element_at(side: u32, place: vec3i) -> f32 {
    var offset = u32(place.x);
    var is_inside = true;
    if of_side(ARE_IMAGES, side) {
        let image = bitcast<vec4u>(side_row(side, 7u));
        var pixel = bitcast<vec2u>(place.yz);
        is_inside = all(pixel < image.xy);
        if of_side(ARE_SPACED, side) {
            let spacing = bitcast<vec4u>(side_row(side, 8u)).xy;
            is_inside = is_inside & all(pixel % spacing == vec2u());
            pixel /= spacing;
        }
        offset = select(0u, offset + pixel.x * image.z + pixel.y * image.w, is_inside);
    }
    var value = 0.0;
    if side == 0u { value = a(offset); } else { value = b(offset); }
    return select(0.0, ROUNDED(value), is_inside);
}

// `at` has the part, the matrix, the row and the column.
fn store_result(at: vec4u, total: f32) {
    let offset = at.y * given.by_batch + at.z * given.by_row + at.w;
    set_c(offset, activated(total + residual(offset) + bias(at.y * given.columns + at.w)));
}

fn store_partial(at: vec4u, total: f32) { set_partial(((at.x * given.batch + at.y) * given.rows + at.z) * given.columns + at.w, total); }

fn join_parts(i: u32) {
    var total = 0.0;
    for (var part = 0u; part < given.parts; part++) { total += partial(part * given.batch * given.rows * given.columns + i); }
    store_result(vec4u(0u, i / given.columns / given.rows, i / given.columns % given.rows, i % given.columns), total);
}

// The part, the matrix, and the tile's position down and across.
fn tile_of(number: u32) -> vec4u {
    let rest = number / given.tiles_across / given.tiles_down;
    return vec4u(rest / given.batch, rest % given.batch, number / given.tiles_across % given.tiles_down, number % given.tiles_across);
}

// The sums lie `apart` from each other. They are copied, since an array that a loop indexes does not stay in registers.
fn store_tile(first: vec4u, apart: vec2u, sums: array<f32, ROWS * COLUMNS>) {
    var copied = sums;
    for (var own = 0u; own < ROWS * COLUMNS; own++) {
        let at = first + vec4u(0u, 0u, apart * vec2u(own / COLUMNS, own % COLUMNS));
        if at.z < given.rows && at.w < given.columns { STORE(at, copied[own]); }
    }
}

// Each thread reads its operands itself. The last row and column stand in for those beyond them, whose results are dropped.
fn direct_product(number: u32) {
    let first = tile_of(number) * vec4u(1u, 1u, ROWS, COLUMNS);
    @each(r, ROWS) let row$r = outer_place(0u, first.y, min(first.z + $ru, given.rows - 1u));
    @each(n, COLUMNS) let column$n = outer_place(1u, first.y, min(first.w + $nu, given.columns - 1u));
    @each(side, 2) var walk$side = term_walk($sideu, first.x * given.span);
    var sums: array<f32, ROWS * COLUMNS>;
    let end = min((first.x + 1u) * given.span, given.terms);
    for (var term = first.x * given.span; term < end; term++) {
        @each(r, ROWS) let left$r = element_at(0u, row$r + walk0.place);
        @each(n, COLUMNS) let right$n = element_at(1u, column$n + walk1.place);
        @each(r, ROWS) @each(n, COLUMNS) sums[$r * COLUMNS + $n] = fma(left$r, right$n, sums[$r * COLUMNS + $n]);
        @each(side, 2) walk$side = walked_on($sideu, walk$side);
    }
    store_tile(first, vec2u(1u), sums);
}

// The threads of a group have the same rows. In each subgroup, the first `SHARERS` threads read `ROUNDS` of them each, and pass
// them to the others.
fn subgroup_product(number: u32) {
    let first = tile_of(number) * vec4u(1u, 1u, ROWS, LANES * COLUMNS) + vec4u(0u, 0u, 0u, lane);
    @each(r, ROUNDS) let row$r = outer_place(0u, first.y, min(first.z + SHARERS * $ru + subgroup_place.z % SHARERS, given.rows - 1u));
    @each(n, COLUMNS) let column$n = outer_place(1u, first.y, min(first.w + LANES * $nu, given.columns - 1u));
    @each(side, 2) var walk$side = term_walk($sideu, first.x * given.span);
    var sums: array<f32, ROWS * COLUMNS>;
    let end = min((first.x + 1u) * given.span, given.terms);
    for (var term = first.x * given.span; term < end; term++) {
        var own: array<f32, ROUNDS>;
        @each(r, ROUNDS) own[$r] = element_at(0u, row$r + walk0.place);
        @each(n, COLUMNS) let right$n = element_at(1u, column$n + walk1.place);
        @each(r, ROWS) let left$r = subgroupShuffle(own[$ru / SHARERS], $ru % SHARERS);
        @each(r, ROWS) @each(n, COLUMNS) sums[$r * COLUMNS + $n] = fma(left$r, right$n, sums[$r * COLUMNS + $n]);
        @each(side, 2) walk$side = walked_on($sideu, walk$side);
    }
    store_tile(first, vec2u(1u, LANES), sums);
}

// Sixteen terms of each side, with a gap that spreads a term's neighbours over the memory's banks where there is room for it.
var<workgroup> left_tile: array<array<HELD, 16u * ROWS + u32(ROWS + COLUMNS < 16u)>, 16>;

var<workgroup> right_tile: array<array<HELD, 16u * COLUMNS + u32(ROWS + COLUMNS < 16u)>, 16>;

// The term and the outer index of the element that a thread loads for a tile of so many sixteens. Neighbouring threads take neighbours.
fn loaded_cell(side: u32, sixteens: u32, number: u32) -> vec2u {
    let rounds = vec2u(lane / 16u + 16u * number, lane % 16u);
    let wide = vec2u((lane + 256u * number) / (16u * sixteens), lane % (16u * sixteens));
    return select(wide, rounds.yx, of_side(ALONG_TERMS, side));
}

fn tile_element(side: u32, outer: vec3i, term: u32, end: u32) -> HELD {
    return HELD(select(0.0, element_at(side, outer + term_walk(side, min(term, end - 1u)).place), term < end));
}

// 16 × 16 threads share their operands.
fn shared_product(number: u32) {
    let first = tile_of(number) * vec4u(1u, 1u, 16u * ROWS, 16u * COLUMNS);
    @each(r, ROWS) let left_cell$r = loaded_cell(0u, ROWS, $ru);
    @each(n, COLUMNS) let right_cell$n = loaded_cell(1u, COLUMNS, $nu);
    @each(r, ROWS) let row$r = outer_place(0u, first.y, min(first.z + left_cell$r.y, given.rows - 1u));
    @each(n, COLUMNS) let column$n = outer_place(1u, first.y, min(first.w + right_cell$n.y, given.columns - 1u));
    var sums: array<f32, ROWS * COLUMNS>;
    let end = min((first.x + 1u) * given.span, given.terms);
    for (var start = first.x * given.span; start < end; start += 16u) {
        @each(r, ROWS) left_tile[left_cell$r.x][left_cell$r.y] = tile_element(0u, row$r, start + left_cell$r.x, end);
        @each(n, COLUMNS) right_tile[right_cell$n.x][right_cell$n.y] = tile_element(1u, column$n, start + right_cell$n.x, end);
        workgroupBarrier();
        for (var term = 0u; term < 16u; term++) {
            @each(r, ROWS) let left$r = f32(left_tile[term][lane / 16u + 16u * $ru]);
            @each(n, COLUMNS) let right$n = f32(right_tile[term][lane % 16u + 16u * $nu]);
            @each(r, ROWS) @each(n, COLUMNS) sums[$r * COLUMNS + $n] = fma(left$r, right$n, sums[$r * COLUMNS + $n]);
        }
        workgroupBarrier();
    }
    store_tile(first + vec4u(0u, 0u, lane / 16u, lane % 16u), vec2u(16u), sums);
}
