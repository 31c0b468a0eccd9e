// What WGSL lacks: NaN and infinity, which are known only by their bits, 16-bit floats, and integers of 64 bits.

const LARGEST = 3.4028234e38;

fn is_nan(value: f32) -> bool { return (bitcast<u32>(value) & 0x7fffffffu) > 0x7f800000u; }

fn is_finite(value: f32) -> bool { return (bitcast<u32>(value) & 0x7fffffffu) < 0x7f800000u; }

// A constant may be neither of these two.
fn not_a_number() -> f32 { return bitcast<f32>(0x7fc00000u | given.always_zero); }

fn infinity() -> f32 { return bitcast<f32>(0x7f800000u | given.always_zero); }

// The same numbers, but the compiler cannot rearrange the arithmetic before and after them.
fn opaque(values: vec2f) -> vec2f { return bitcast<vec2f>(bitcast<vec2u>(values) | vec2u(given.always_zero)); }

// Adds to two sums of many terms. Kahan's correction carries along what rounding has lost, which keeps them as exact as the host's.
fn both_sums(total: vec2f, term: vec2f, lost: ptr<function, vec2f>) -> vec2f {
    let corrected = opaque(term - *lost);
    let next = opaque(total + corrected);
    *lost = select(vec2f(), opaque(next - total) - corrected, vec2(is_finite(next.x), is_finite(next.y)));
    return next;
}

// The same for one sum, which is followed by what it has lost.
fn one_sum(total: vec2f, term: f32) -> vec2f {
    var lost = total.yy;
    let next = both_sums(total.xx, vec2f(term), &lost);
    return vec2f(next.x, lost.x);
}

fn with_sign_of(size: f32, signed: f32) -> f32 {
    return bitcast<f32>((bitcast<u32>(size) & 0x7fffffffu) | (bitcast<u32>(signed) & 0x80000000u));
}

// A comparison with NaN may give either answer, but not in these three.
fn is_less(left: f32, right: f32) -> bool { return left < right && !is_nan(left) && !is_nan(right); }

fn is_at_most(left: f32, right: f32) -> bool { return left <= right && !is_nan(left) && !is_nan(right); }

fn is_equal(left: f32, right: f32) -> bool { return left == right && !is_nan(left) && !is_nan(right); }

// It keeps NaN, and lets `high` win if the bounds cross.
fn clamped(value: f32, low: f32, high: f32) -> f32 { return select(min(max(value, low), high), value, is_nan(value)); }

// A number that is the lower the earlier `value` ranks. The two zeros rank alike, and NaN comes first.
fn rank_of(value: f32, is_descending: bool) -> u32 {
    let bits = select(bitcast<u32>(value), 0u, bitcast<u32>(value) == 0x80000000u);
    let rising = select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
    return select(select(rising, ~rising, is_descending), 0u, is_nan(value));
}

// A shift to the right that rounds to the nearest, and ties to even.
fn shifted_evenly(bits: u32, places: u32) -> u32 { return (bits + (1u << (places - 1u)) - 1u + ((bits >> places) & 1u)) >> places; }

fn bf16_bits(value: f32) -> u32 {
    return select(shifted_evenly(bitcast<u32>(value), 16u), (bitcast<u32>(value) >> 16u) | 0x40u, is_nan(value));
}

// WGSL leaves the rounding of its own conversion open, and what becomes of a number that is too large.
fn f16_bits(value: f32) -> u32 {
    let size = bitcast<u32>(value) & 0x7fffffffu;
    let normal = min(shifted_evenly(size - 0x38000000u, 13u), 0x7c00u);
    let small = shifted_evenly((size & 0x7fffffu) | 0x800000u, clamp(126u - (size >> 23u), 14u, 25u));
    return ((bitcast<u32>(value) >> 16u) & 0x8000u) | select(select(normal, small, size < 0x38800000u), 0x7e00u, is_nan(value));
}

fn f16_value(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    return bitcast<f32>(((bits & 0x8000u) << 16u) | select(normal, bitcast<u32>(f32(size) / 16777216.0), size < 0x400u));
}

fn rounded_to_bf16(value: f32) -> f32 { return bitcast<f32>(bf16_bits(value) << 16u); }

fn rounded_to_f16(value: f32) -> f32 { return f16_value(f16_bits(value)); }

// A long is an `i64` as a `vec2u`, with the low half first. Its arithmetic wraps.
fn long_of(value: u32) -> vec2u { return vec2u(value, bitcast<u32>(bitcast<i32>(value) >> 31u)); }

fn long_sum(left: vec2u, right: vec2u) -> vec2u { return left + right + vec2u(0u, u32(left.x + right.x < left.x)); }

fn long_difference(left: vec2u, right: vec2u) -> vec2u { return left - right - vec2u(0u, u32(left.x < right.x)); }

fn whole_product(left: u32, right: u32) -> vec2u {
    let parts = vec2u(left & 0xffffu, left >> 16u).xxyy * vec2u(right & 0xffffu, right >> 16u).xyxy;
    let middle = (parts.x >> 16u) + (parts.y & 0xffffu) + (parts.z & 0xffffu);
    return vec2u(left * right, parts.w + (parts.y >> 16u) + (parts.z >> 16u) + (middle >> 16u));
}

fn long_product(left: vec2u, right: vec2u) -> vec2u {
    return whole_product(left.x, right.x) + vec2u(0u, left.x * right.y + left.y * right.x);
}

fn is_negative(value: vec2u) -> bool { return value.y >= 0x80000000u; }

fn negated_if(value: vec2u, is_negated: bool) -> vec2u { return select(value, long_difference(vec2u(), value), is_negated); }

fn is_below(left: vec2u, right: vec2u) -> bool { return left.y < right.y || (left.y == right.y && left.x < right.x); }

fn long_is_less(left: vec2u, right: vec2u) -> bool { return is_below(left ^ vec2u(0u, 0x80000000u), right ^ vec2u(0u, 0x80000000u)); }

fn is_within(index: vec2u, bound: u32) -> bool { return index.y == 0u && index.x < bound; }

// The quotient, rounded towards 0, and then the remainder. Both are 0 for a divisor of 0.
fn long_division(left: vec2u, right: vec2u) -> vec4u {
    let divisor = negated_if(right, is_negative(right));
    var quotient = negated_if(left, is_negative(left));
    var rest = vec2u();
    if all(divisor == vec2u()) { return vec4u(); }
    if (quotient.y | divisor.y) == 0u {
        rest.x = quotient.x % divisor.x;
        quotient.x /= divisor.x;
    } else {
        for (var bit = 0u; bit < 64u; bit++) {
            rest = long_sum(rest, rest) | vec2u(quotient.y >> 31u, 0u);
            let fits = !is_below(rest, divisor);
            quotient = long_sum(quotient, quotient) | vec2u(u32(fits), 0u);
            rest = select(rest, long_difference(rest, divisor), fits);
        }
    }
    return vec4u(negated_if(quotient, is_negative(left) != is_negative(right)), negated_if(rest, is_negative(left)));
}

fn power_of_two(exponent: i32) -> f32 { return bitcast<f32>(u32(exponent + 127) << 23u); }

fn float_of(value: vec2u) -> f32 {
    let size = negated_if(value, is_negative(value));
    let zeros = min(countLeadingZeros(size.y), 31u);
    // The lowest bit says whether anything has been cut off, which is all that rounding needs of it.
    let top = (size.y << zeros) | ((size.x >> 1u) >> (31u - zeros)) | u32((size.x << zeros) != 0u);
    let result = select(f32(top) * power_of_two(32 - i32(zeros)), f32(size.x), size.y == 0u);
    return select(result, -result, is_negative(value));
}

// Rounds towards 0, and saturates. NaN gives 0.
fn truncated(value: f32) -> vec2u {
    if is_nan(value) { return vec2u(); }
    if abs(value) >= 9223372036854775808.0 { return select(vec2u(0xffffffffu, 0x7fffffffu), vec2u(0u, 0x80000000u), value < 0.0); }
    let high = floor(abs(value) / 4294967296.0);
    return negated_if(vec2u(u32(abs(value) - high * 4294967296.0), u32(high)), value < 0.0);
}

fn truncated_between(value: f32, least: f32, most: u32) -> u32 {
    let whole = truncated(clamped(value, least, 4294967296.0));
    return select(whole.x, most, long_is_less(vec2u(most, 0u), whole));
}
