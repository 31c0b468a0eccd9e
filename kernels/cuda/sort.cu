// Sorting, and the sums over equal ids that it allows without atomics.
//
// A key is what an element is sorted by, above its position in its line. So no two keys are equal, and equal elements keep their
// order. Lines are cut into runs, each run is sorted, and then eight runs at a time are merged. In both steps each key works out
// its own place. Only the first `kept` keys of a run go on, so the largest few of a line take one pass over it.

typedef unsigned long long Key;

// Sorted runs that each stand for `run` elements. Each has room for `room` keys.
struct Runs {
    Key* keys;
    Size lines, width, kept, run;

    DEVICE Size in_line() const { return (width + run - 1) / run; }
    DEVICE Size room() const { return min(min(run, width), kept); }
    DEVICE Size len(Size number) const { return min(min(run, width - number * run), kept); }
    DEVICE Key* at(Size line, Size number) const { return keys + (line * in_line() + number) * room(); }
};

// A thread for each element. `to.run` is a power of two, and at most the block's 256.
template <typename Rank> DEVICE void sort_runs(const Runs& to, int shift, Rank rank_at) {
    __shared__ Key keys[256];
    Size run = (blockIdx.x * Size(256) + threadIdx.x) / to.run, line = run / to.in_line(), number = run % to.in_line();
    Size position = number * to.run + threadIdx.x % to.run;
    bool exists = line < to.lines && position < to.width;
    Key own = keys[threadIdx.x] = exists ? Key(rank_at(line * to.width + position)) << shift | position : ~Key(0);
    __syncthreads();
    if (!exists) return;
    unsigned place = 0, len = to.run, first = threadIdx.x / len * len;
    for (unsigned other = first; other < first + len; other++) place += keys[other] < own;
    if (place < to.kept) to.at(line, number)[place] = own;
}

KERNEL sort_values(const float* x, int is_descending, Runs to, int shift) {
    sort_runs(to, shift, [&](Size at) { return rank_of(x[at], is_descending); });
}

// Ids that are out of range come last.
KERNEL sort_ids(const Size* ids, Size bound, Runs to, int shift) {
    sort_runs(to, shift, [&](Size at) { return is_within(ids[at], bound) ? ids[at] : bound; });
}

// `to.run` is eight times `from.run`.
KERNEL merge_runs(Runs from, Runs to) {
    FOR_EACH(i, from.lines * from.in_line() * from.room()) {
        Size line = i / from.room() / from.in_line(), number = i / from.room() % from.in_line(), place = i % from.room();
        if (place >= from.len(number)) continue;
        Key own = from.keys[i];
        for (Size other = number / 8 * 8; other < min(number / 8 * 8 + 8, from.in_line()) && place < to.kept; other++) {
            const Key* keys = from.at(line, other);
            Size low = 0, high = other == number ? 0 : from.len(other);
            while (low < high) {
                Size middle = (low + high) / 2;
                if (keys[middle] < own) low = middle + 1;
                else high = middle;
            }
            place += low;
        }
        if (place < to.kept) to.at(line, number / 8)[place] = own;
    }
}

// The elements that sorted keys stand for, and their positions.
KERNEL take_sorted(const Key* keys, int shift, const float* x, float* values, Size* positions, Size lines, Size width, Size kept) {
    FOR_EACH(i, lines * kept) {
        positions[i] = keys[i] & ((Key(1) << shift) - 1);
        values[i] = x[i / kept * width + positions[i]];
    }
}

// A segment is the keys of one id. A long one is summed in pieces, which end at the multiples of `CHUNK`.
constexpr Size CHUNK = 128;

// The key at the position `n` stands for the row `n / bag_len` of `rows`.
struct Segments {
    const Key* keys;
    Floats rows;
    Size count, shift, bound, bag_len, width;

    DEVICE Size id(Size at) const { return keys[at] >> shift; }
    DEVICE bool goes_on(Size at) const { return at > 0 && at < count && id(at) == id(at - 1); }

    // Adds the piece that starts at `at`, and gives its end.
    DEVICE Size add_piece(Total (&totals)[8], Size at, Size column) const {
        do {
            Size position = keys[at] & ((Key(1) << shift) - 1);
            Pack row = load<8>(rows + position / bag_len * width, column, width);
            EIGHT(k) totals[k].add(row.at[k]);
        } while (++at % CHUNK != 0 && goes_on(at));
        return at;
    }
};

// For each chunk that begins in the middle of a segment, the sum of that piece.
KERNEL sum_pieces(Segments s, float* pieces) {
    Size packs = (s.width + 7) / 8;
    FOR_EACH(i, (s.count + CHUNK - 1) / CHUNK * packs) {
        Size chunk = i / packs, column = i % packs * 8;
        if (!s.goes_on(chunk * CHUNK)) continue;
        Total totals[8] = {};
        s.add_piece(totals, chunk * CHUNK, column);
        EIGHT(k) if (column + k < s.width) pieces[chunk * s.width + column + k] = totals[k].sum;
    }
}

// Adds each segment's sum, times `factor`, to the row of `sums` that its id names.
KERNEL sum_segments(Segments s, const float* pieces, float factor, float* sums) {
    Size packs = (s.width + 7) / 8;
    FOR_EACH(i, s.count * packs) {
        Size first = i / packs, column = i % packs * 8, id = s.id(first);
        if (s.goes_on(first) || id == s.bound) continue;
        Total totals[8] = {};
        for (Size at = s.add_piece(totals, first, column); at < s.count && s.id(at) == id; at += CHUNK) {
            Pack piece = load<8>(wide(pieces + at / CHUNK * s.width), column, s.width);
            EIGHT(k) totals[k].add(piece.at[k]);
        }
        Pack sum;
        EIGHT(k) sum.at[k] = factor * totals[k].sum;
        store(wide(sums + id * s.width, true), column, s.width, sum);
    }
}
