// Operators that move elements by index. An index out of range has been reported, and is passed over here.

KERNEL count_up(Size first, Size* y, Size count) {
    FOR_EACH(i, count) y[i] = first + i;
}

KERNEL one_hot(const Size* indices, float* y, Size count, Size classes) {
    FOR_EACH(i, count * classes) y[i] = float(indices[i / classes] == i % classes);
}

struct Bags {
    const Size* ids;
    Size bags, bag_len, rows, width;
};

KERNEL embedding(Bags e, float factor, Floats table, Floats y) {
    Size packs = (e.width + 7) / 8;
    FOR_EACH(i, e.bags * packs) {
        Size bag = i / packs, column = i % packs * 8;
        Total totals[8] = {};
        for (Size at = bag * e.bag_len; at < (bag + 1) * e.bag_len; at++) {
            Pack row = load<8>(is_within(e.ids[at], e.rows) ? table + e.ids[at] * e.width : Floats{}, column, e.width);
            EIGHT(k) totals[k].add(row.at[k]);
        }
        Pack sum;
        EIGHT(k) sum.at[k] = factor * totals[k].sum;
        store(y + bag * e.width, column, e.width, sum);
    }
}

// The axes of the indices, the innermost first, with their strides in the source. That of the picked axis is 0 there.
struct Picking {
    const Size* indices;
    Size count, len, inner, source_len, source_stride, rank;
    struct {
        Size size, stride;
    } axes[8];

    DEVICE Size line_start(Size position) const {
        Size offset = 0;
#pragma unroll
        for (int axis = 0; axis < 8; axis++) {
            if (axis >= rank) break;
            offset += position % axes[axis].size * axes[axis].stride;
            position /= axes[axis].size;
        }
        return offset;
    }
};

// With `adds`, the elements are floats.
KERNEL gather(Picking p, const void* x, void* y, Size bytes, int adds) {
    FOR_EACH(i, p.count) {
        Size index = p.indices[i];
        unsigned long long word = is_within(index, p.source_len) ? read_word(x, p.line_start(i) + index * p.source_stride, bytes) : 0;
        if (adds) static_cast<float*>(y)[i] += __uint_as_float(word);
        else write_word(y, i, bytes, word);
    }
}

// A thread for each line along the picked axis, which must be short.
KERNEL scatter_lines(Picking p, const float* values, float* sums) {
    FOR_EACH(line, p.count / p.len) {
        Size first = line / p.inner * p.len * p.inner + line % p.inner, start = p.line_start(first);
        for (Size at = first; at < first + p.len * p.inner; at += p.inner) {
            if (is_within(p.indices[at], p.source_len)) sums[start + p.indices[at] * p.source_stride] += values[at];
        }
    }
}

// The element of the source that each index means, or -1.
KERNEL scatter_places(Picking p, Size* places) {
    FOR_EACH(i, p.count) places[i] = is_within(p.indices[i], p.source_len) ? p.line_start(i) + p.indices[i] * p.source_stride : -1;
}

enum Edge { CONSTANT, REFLECT, REPLICATE, REVERSE };

// What padding or a flip does to one axis.
struct Mapping {
    Size size, before, after, edge;

    DEVICE Size output() const { return before + size + after; }

    // Outside `0..size` for the constant.
    DEVICE Size source(Size position) const {
        Size at = position - before;
        if (edge == REFLECT) return at < 0 ? -at : at >= size ? 2 * (size - 1) - at : at;
        return edge == REPLICATE ? min(max(at, Size(0)), size - 1) : edge == REVERSE ? size - 1 - at : at;
    }

    // How many copies of a position lie before the tensor, and after it.
    DEVICE Size early(Size at) const { return edge == REFLECT ? at > 0 && at <= before : edge == REPLICATE && at == 0 ? before : 0; }
    DEVICE Size late(Size at) const {
        return edge == REFLECT ? at < size - 1 && size - 1 - at <= after : edge == REPLICATE && at == size - 1 ? after : 0;
    }

    DEVICE Size copies(Size at) const { return 1 + early(at) + late(at); }

    DEVICE Size copy(Size at, Size number) const {
        if (number == 0) return before + (edge == REVERSE ? size - 1 - at : at);
        if (number <= early(at)) return edge == REFLECT ? before - at : number - 1;
        return before + (edge == REFLECT ? 2 * (size - 1) - at : at + number - early(at));
    }
};

// The innermost axis comes first.
struct Remap {
    Size rank;
    Mapping axes[8];
};

#define EACH_AXIS(axis, remap) _Pragma("unroll") for (int axis = 0; axis < 8; axis++) if (axis < (remap).rank)

KERNEL remap(Remap r, const void* x, unsigned long long constant, void* y, Size bytes, Size count) {
    FOR_EACH(i, count) {
        Size rest = i, offset = 0, stride = 1;
        bool is_inside = true;
        EACH_AXIS(axis, r) {
            Size at = r.axes[axis].source(rest % r.axes[axis].output());
            is_inside &= is_within(at, r.axes[axis].size);
            offset += at * stride, stride *= r.axes[axis].size, rest /= r.axes[axis].output();
        }
        write_word(y, i, bytes, is_inside ? read_word(x, offset, bytes) : constant);
    }
}

KERNEL remap_backward(Remap r, const float* dy, Target dx, Size count) {
    FOR_EACH(i, count) {
        Total total = {};
        for (Size copy = 0, copies = 1; copy < copies; copy++) {
            Size rest = i, offset = 0, stride = 1;
            copies = 1;
            EACH_AXIS(axis, r) {
                Size at = rest % r.axes[axis].size, own = r.axes[axis].copies(at);
                offset += r.axes[axis].copy(at, copy / copies % own) * stride;
                copies *= own, stride *= r.axes[axis].output(), rest /= r.axes[axis].size;
            }
            total.add(dy[offset]);
        }
        dx.put(i, total.sum);
    }
}
