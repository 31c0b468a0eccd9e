// The elementwise operators that are no maps of floats.

// Each byte of the mask has a bit for each of eight elements, which is set where the gradient passes.
KERNEL relu(Floats x, Floats y, unsigned char* mask, Size count) {
    FOR_PACKS(i, count) {
        Pack pack = load_pack(x, i, count);
        unsigned bits = 0;
        EIGHT(k) {
            bits |= unsigned(!(pack.at[k] <= 0.0f)) << k;
            pack.at[k] = pack.at[k] < 0.0f ? 0.0f : pack.at[k];
        }
        store_pack(y, i, count, pack);
        if (mask) mask[i / 8] = bits;
    }
}

KERNEL relu_backward(const unsigned char* mask, Floats dy, Floats dx, Size count) {
    FOR_PACKS(i, count) {
        Pack pack = load_pack(dy, i, count);
        unsigned bits = mask[i / 8];
        EIGHT(k) pack.at[k] = bits >> k & 1 ? pack.at[k] : 0.0f;
        store_pack(dx, i, count, pack);
    }
}

// Turns each element of the first half of a row with the one of the second half that has the same place. `rows` has the
// strides of `x` and `y`, and `angles` those of `cosines` and `sines`. A `direction` of -1 gives the gradient.
KERNEL rotate(Floats x, Floats y, Axes rows, const float* cosines, const float* sines, Axes angles, Size count, Size half,
              float direction) {
    Size packs = (half + 7) / 8;
    FOR_EACH(i, count * packs) {
        Size column = i % packs * 8;
        Offsets at = offsets(rows, i / packs), angle = offsets(angles, i / packs);
        Pack first = load_pack(x + at.from, column, half), second = load_pack(x + (at.from + half), column, half);
        Pack cosine = load<8>(wide(cosines + angle.from), column, half), sine = load<8>(wide(sines + angle.to), column, half);
        EIGHT(k) {
            float a = first.at[k], b = second.at[k], turn = direction * sine.at[k];
            first.at[k] = a * cosine.at[k] - b * turn, second.at[k] = b * cosine.at[k] + a * turn;
        }
        store_pack(y + at.to, column, half, first);
        store_pack(y + (at.to + half), column, half, second);
    }
}

// Unsigned, so that it wraps.
KERNEL binary_integers(int code, const unsigned long long* a, const unsigned long long* b, unsigned long long* y, Size count) {
    FOR_EACH(i, count) {
        unsigned long long left = a[i];
        y[i] = code == ADD ? left + b[i] : code == SUB ? left - b[i] : left * b[i];
    }
}

enum ExactCode { REMAINDER, QUOTIENT, BIT_AND, BIT_OR, BIT_XOR };

DEVICE Size exact_integers(int code, Size a, Size b) {
    if (code >= BIT_AND) return code == BIT_AND ? a & b : code == BIT_OR ? a | b : a ^ b;
    // The smallest integer divided by -1 would overflow.
    if (b == 0 || b == -1) return code == QUOTIENT && b != 0 ? static_cast<Size>(0ull - a) : 0;
    return code == QUOTIENT ? a / b : a % b;
}

KERNEL exact(int code, int are_floats, const void* a, const void* b, void* y, Size count) {
    FOR_EACH(i, count) {
        if (are_floats) static_cast<float*>(y)[i] = fmodf(static_cast<const float*>(a)[i], static_cast<const float*>(b)[i]);
        else static_cast<Size*>(y)[i] = exact_integers(code, static_cast<const Size*>(a)[i], static_cast<const Size*>(b)[i]);
    }
}

template <typename T> DEVICE int outcome(T left, T right) { return left < right ? 0 : left == right ? 1 : left > right ? 2 : 3; }

// `outcomes` has a bit for each case that is true: less, equal, greater, unordered.
KERNEL compare(int outcomes, int are_floats, const void* a, const void* b, unsigned char* y, Size count) {
    FOR_EACH(i, count) {
        int found = are_floats ? outcome(static_cast<const float*>(a)[i], static_cast<const float*>(b)[i])
                               : outcome(static_cast<const Size*>(a)[i], static_cast<const Size*>(b)[i]);
        y[i] = outcomes >> found & 1;
    }
}

// `table` has a bit for each of: neither, only `a`, only `b`, both.
KERNEL logic(int table, const unsigned char* a, const unsigned char* b, unsigned char* y, Size count) {
    FOR_EACH(i, count) y[i] = table >> ((a[i] != 0) + 2 * (b[i] != 0)) & 1;
}

KERNEL choose(const unsigned char* mask, const void* a, const void* b, void* y, Size bytes, Size count) {
    FOR_EACH(i, count) write_word(y, i, bytes, read_word(mask[i] ? a : b, i, bytes));
}

KERNEL choose_backward(const unsigned char* mask, const float* dy, Target da, Target db, Size count) {
    FOR_EACH(i, count) {
        if (da.values) da.put(i, mask[i] ? dy[i] : 0.0f);
        if (db.values) db.put(i, mask[i] ? 0.0f : dy[i]);
    }
}
