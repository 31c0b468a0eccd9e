// Functions of floats, exact to a few units in the last place. WGSL promises far less of its own, and nothing beyond their domains.

// `exp(r) - 1` by its series, for `r` up to 0.35.
fn small_expm1(r: f32) -> f32 {
    return r + r * r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0))))));
}

fn exponential(value: f32) -> f32 {
    let bounded = clamp(value, -110.0, 89.0);
    let doublings = round(bounded * 1.442695);
    // The first part of ln 2 has so few bits that its product is exact.
    let rest = fma(doublings, -1.4286068e-6, opaque(vec2f(fma(doublings, -0.69314575, bounded))).x);
    let first = i32(doublings) >> 1u;
    return select((1.0 + small_expm1(rest)) * power_of_two(first) * power_of_two(i32(doublings) - first), value, is_nan(value));
}

fn exponential_less_one(value: f32) -> f32 {
    return select(exponential(value) - 1.0, small_expm1(value), is_less(abs(value), 0.35));
}

// `ln((1 + s) / (1 - s))` by its series, for `s` up to 0.18.
fn log_of_ratio(s: f32) -> f32 {
    let t = s * s;
    return 2.0 * s + s * t * (2.0 / 3.0 + t * (2.0 / 5.0 + t * (2.0 / 7.0 + t * (2.0 / 9.0))));
}

fn logarithm(value: f32) -> f32 {
    let size = bitcast<u32>(value) & 0x7fffffffu;
    let is_tiny = size < 0x800000u;
    let bits = select(size, bitcast<u32>(f32(size)), is_tiny);
    // The mantissa comes to lie between the root of 1/2 and that of 2.
    let exponent = (bitcast<i32>(bits) - 0x3f3504f3) >> 23u;
    let mantissa = bitcast<f32>(bits - (bitcast<u32>(exponent) << 23u));
    let result = fma(f32(exponent - select(0, 149, is_tiny)), 0.6931472, log_of_ratio((mantissa - 1.0) / (mantissa + 1.0)));
    let of_positive = select(select(value, result, is_finite(value)), not_a_number(), bitcast<u32>(value) != size);
    return select(of_positive, -infinity(), size == 0u);
}

fn log_of_one_plus(value: f32) -> f32 {
    return select(logarithm(1.0 + value), log_of_ratio(value / (2.0 + value)), is_less(abs(value), 0.3));
}

fn root(value: f32) -> f32 { return select(sqrt(value), not_a_number(), value < 0.0); }

fn sigmoid(value: f32) -> f32 { return 1.0 / (1.0 + exponential(-value)); }

fn softplus(value: f32) -> f32 { return max(value, 0.0) + log_of_one_plus(exponential(-abs(value))); }

fn hyperbolic_tangent(value: f32) -> f32 {
    let grown = exponential_less_one(2.0 * clamped(abs(value), 0.0, 10.0));
    return with_sign_of(grown / (grown + 2.0), value);
}

fn signum(value: f32) -> f32 { return f32(is_less(0.0, value)) - f32(is_less(value, 0.0)); }

// The tail is the density's exponential times a polynomial that has been fitted to within 5e-9.
fn normal_cdf(value: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3 * abs(value));
    let u = t - 0.5;
    let high = -0.0775473302 + u * (-0.0365020627 + u * (0.0359216753 + u * (0.0198490685 - u * 0.0208726381)));
    let fit = 0.221970613 + u * (0.329158974 + u * (0.346198788 + u * (0.222082406 + u * (0.0290590701 + u * high))));
    let tail = t * fit * exponential(-0.5 * value * value);
    return select(1.0 - tail, tail, value < 0.0);
}

fn gelu_gate(value: f32) -> f32 { return sigmoid(1.59576912 * (value + 0.044715 * value * value * value)); }

// Where the gate is 0 or 1, the cubic's slope may have overflowed.
fn gelu_tanh_slope(value: f32) -> f32 {
    let gate = gelu_gate(value);
    let spread = gate * (1.0 - gate);
    return select(gate + value * spread * 1.59576912 * (1.0 + 0.134145 * value * value), gate, is_equal(spread, 0.0));
}

// 32 bits of 2 / π, from `place - 31` places behind the point on.
fn bits_of_two_over_pi(place: u32) -> u32 {
    var known = array<u32, 9>(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu, 0u);
    return (known[place / 32u] << (place % 32u)) | ((known[place / 32u + 1u] >> 1u) >> (31u - place % 32u));
}

// The sine of an angle's size plus so many quarter turns. Whole turns are taken off in integers, which is exact for any angle.
fn turned_sine(angle: f32, turns: u32) -> f32 {
    let size = bitcast<u32>(angle) & 0x7fffffffu;
    var quarters = turns;
    var rest = abs(angle);
    if size > 0x3f490fdbu {
        let mantissa = (size & 0x7fffffu) | 0x800000u;
        let place = (size >> 23u) - 120u;
        let low = vec2u(whole_product(mantissa, bits_of_two_over_pi(place + 64u)).y, mantissa * bits_of_two_over_pi(place));
        let fixed = long_sum(whole_product(mantissa, bits_of_two_over_pi(place + 32u)), low);
        quarters += (fixed.y + 0x20000000u) >> 30u;
        rest = float_of(vec2u(fixed.x << 2u, (fixed.y << 2u) | (fixed.x >> 30u))) * 8.5153040e-20;
    }
    let t = rest * rest;
    let odd = rest + rest * t * (-1.0 / 6.0 + t * (1.0 / 120.0 + t * (-1.0 / 5040.0 + t * (1.0 / 362880.0))));
    let even = 1.0 + t * (-0.5 + t * (1.0 / 24.0 + t * (-1.0 / 720.0 + t * (1.0 / 40320.0 - t * (1.0 / 3628800.0)))));
    let result = select(odd, even, quarters % 2u == 1u);
    return select(not_a_number(), select(result, -result, quarters % 4u >= 2u), is_finite(angle));
}

fn sine(angle: f32) -> f32 { return turned_sine(angle, 2u * (bitcast<u32>(angle) >> 31u)); }

fn cosine(angle: f32) -> f32 { return turned_sine(angle, 1u); }

// As C's `powf`. Small whole exponents are done by products, so that squares are exact.
fn power(base: f32, exponent: f32) -> f32 {
    let is_whole = is_equal(floor(exponent), exponent);
    var result = select(exponential(exponent * logarithm(abs(base))), 1.0, is_equal(abs(base), 1.0));
    if is_whole && abs(exponent) < 16.0 {
        var square = abs(base);
        result = 1.0;
        @each(bit, 4) result *= select(1.0, square, ((u32(abs(exponent)) >> $bit) & 1u) == 1u); square *= square;
        result = select(result, 1.0 / result, exponent < 0.0);
    }
    let is_odd = is_whole && floor(0.5 * exponent) != 0.5 * exponent;
    let is_undefined = !is_whole && is_finite(base) && base < 0.0;
    return select(select(result, with_sign_of(result, base), is_odd), not_a_number(), is_undefined);
}

// As C's `fmodf`, by long division of the mantissas.
fn remainder(left: f32, right: f32) -> f32 {
    let sizes = bitcast<vec2u>(vec2f(left, right)) & vec2u(0x7fffffffu);
    if !is_finite(left) || is_nan(right) || sizes.y == 0u { return not_a_number(); }
    if sizes.x < sizes.y { return left; }
    let exponents = max(sizes >> vec2u(23u), vec2u(1u));
    let mantissas = sizes - ((exponents - 1u) << vec2u(23u));
    var rest = mantissas.x % mantissas.y;
    for (var places = exponents.x - exponents.y; places > 0u; places -= min(places, 8u)) {
        rest = (rest << min(places, 8u)) % mantissas.y;
    }
    let scale = i32(exponents.y) - 150;
    return with_sign_of(f32(rest) * power_of_two(scale >> 1u) * power_of_two(scale - (scale >> 1u)), left);
}
