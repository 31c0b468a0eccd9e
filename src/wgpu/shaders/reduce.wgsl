// Reductions. `reduce.rs` says how the stages go.

fn least_pair(left: vec2u, right: vec2u, unused: ptr<function, vec2f>) -> vec2u { return select(left, right, is_below(right.yx, left.yx)); }

fn earlier_term(result: u32, position: u32) -> TOTAL {
    return bitcast<TOTAL>(earlier(result * given.earlier_by_result + position * given.earlier_by_part));
}

fn part_of_total(result: u32, part: u32) -> TOTAL {
    var total = NEUTRAL;
    var lost = vec2f();
    for (var position = part; position < given.terms; position += given.parts) { total = COMBINE(total, TERM(result, position), &lost); }
    return total;
}

fn reduce(result: u32) { FINISH(result, part_of_total(result, 0u)); }

fn reduce_partly(i: u32) {
    let own = select(vec2u(i % given.results, i / given.results), vec2u(i / given.parts, i % given.parts), given.are_adjacent != 0u);
    set_later(i, bitcast<vec2u>(part_of_total(own.x, own.y)));
}

// Each `across` gives every lane of a line the sums of the lanes' values, or their largest, which must not be NaN.
fn across_one(own: vec4f, is_largest: bool) -> vec4f { return own; }

var<workgroup> line_cells: array<vec4f, LANES>;

fn across_group(own: vec4f, is_largest: bool) -> vec4f {
    workgroupBarrier();
    line_cells[lane] = own;
    for (var apart = LANES / 2u; apart > 0u; apart /= 2u) {
        workgroupBarrier();
        if lane < apart {
            let other = line_cells[lane + apart];
            line_cells[lane] = select(line_cells[lane] + other, max(line_cells[lane], other), is_largest);
        }
    }
    workgroupBarrier();
    return line_cells[0];
}

// The number of the thread's subgroup, how many there are, and the thread's place in it.
var<private> subgroup_place: vec3u;

fn across_subgroups(own: vec4f, is_largest: bool) -> vec4f {
    let part = select(subgroupAdd(own), subgroupMax(own), is_largest);
    workgroupBarrier();
    if subgroup_place.z == 0u { line_cells[subgroup_place.x] = part; }
    workgroupBarrier();
    var total = line_cells[0];
    for (var other = 1u; other < subgroup_place.y; other++) {
        total = select(total + line_cells[other], max(total, line_cells[other]), is_largest);
    }
    return total;
}

fn line_sums(own: vec4f) -> vec4f { return ACROSS(own, false); }

fn line_sum(own: f32) -> f32 { return ACROSS(vec4f(own), false).x; }

fn line_largest(own: f32) -> f32 { return ACROSS(vec4f(own), true).x; }
