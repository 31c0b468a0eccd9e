// Pooling and resizing of channels-last images. Backward gathers, so that no two threads add to one element.

enum Rule { SLIDING, SLIDING_WITH_PADDING, ADAPTIVE, NEAREST, BILINEAR, BILINEAR_ALIGNED };

// The positions that one output reads along one axis.
struct Taps {
    Size first, count, step;
    float first_weight, other_weight;

    DEVICE float weight(Size tap) const { return tap == 0 ? first_weight : other_weight; }

    // The weight of a position, or 0 if it is not read.
    DEVICE float weight_at(Size position) const {
        Size distance = position - first;
        return distance >= 0 && distance % step == 0 && distance / step < count ? weight(distance / step) : 0.0f;
    }
};

DEVICE Taps even(Size first, Size count, Size step, Size divisor) { return {first, count, step, 1.0f / divisor, 1.0f / divisor}; }

struct Range {
    Size start, end;
};

struct PoolAxis {
    Size rule, input, output, kernel, stride, padding, dilation;

    DEVICE Taps taps(Size index) const {
        if (rule <= SLIDING_WITH_PADDING) {
            // Positions count from the start of the padding here.
            Size start = index * stride;
            auto before = [&](Size end) { return min((max(end - start, Size(0)) + dilation - 1) / dilation, kernel); };
            Size skipped = before(padding), count = before(padding + input) - skipped;
            return even(start + skipped * dilation - padding, count, dilation, rule == SLIDING ? count : before(input + 2 * padding));
        }
        if (rule == ADAPTIVE) {
            Size first = index * input / output, count = ((index + 1) * input + output - 1) / output - first;
            return even(first, count, 1, count);
        }
        if (rule == NEAREST) return even(min(Size(float(index) * (float(input) / float(output))), input - 1), 1, 1, 1);
        double position = rule == BILINEAR_ALIGNED ? double(index * (input - 1)) / max(output - 1, Size(1))
                                                   : fmin(fmax((index + 0.5) * input / output - 0.5, 0.0), input - 1.0);
        float fraction = position - Size(position);
        return {Size(position), fraction > 0.0f ? 2 : 1, 1, 1.0f - fraction, fraction};
    }

    // Outputs among which are all that read a position.
    DEVICE Range readers(Size position) const {
        if (rule <= SLIDING_WITH_PADDING) {
            Size earliest = max(position + padding - (kernel - 1) * dilation, Size(0));
            return {(earliest + stride - 1) / stride, min((position + padding) / stride + 1, output)};
        }
        return {max((position - 1) * output / input - 1, Size(0)), min((position + 2) * output / input + 1, output)};
    }
};

struct Sampling {
    PoolAxis height, width;
    Size images, channels;
};

// Eight channels of one pixel.
struct Pixel {
    Size image, row, column, channel;

    DEVICE Pixel(Size i, Size height, Size width, Size packs)
        : image(i / packs / width / height), row(i / packs / width % height), column(i / packs % width), channel(i % packs * 8) {}
};

// With `winners` the largest of each window and its pixel, and else the weighted sum. The winners are moved as if they were floats.
KERNEL_OF(2) pool(Sampling s, Floats x, Floats y, float* winners) {
    Size packs = (s.channels + 7) / 8;
    FOR_EACH(i, s.images * s.height.output * s.width.output * packs) {
        Pixel at(i, s.height.output, s.width.output, packs);
        Taps rows = s.height.taps(at.row), columns = s.width.taps(at.column);
        Floats image = x + at.image * s.height.input * s.width.input * s.channels;
        Total totals[8] = {};
        Pack best, winner;
        EIGHT(k) best.at[k] = -INFINITE, winner.at[k] = __uint_as_float(0xffffffff);
        for (Size down = 0; down < rows.count; down++) {
            for (Size across = 0; across < columns.count; across++) {
                Size pixel = (rows.first + down * rows.step) * s.width.input + columns.first + across * columns.step;
                Pack values = load_pack(image + pixel * s.channels, at.channel, s.channels);
                EIGHT(k) {
                    float value = values.at[k];
                    if (!winners) totals[k].add(rows.weight(down) * columns.weight(across) * value);
                    else if (value > best.at[k] || isnan(value) || down + across == 0) best.at[k] = value, winner.at[k] = __uint_as_float(pixel);
                }
            }
        }
        if (!winners) EIGHT(k) best.at[k] = totals[k].sum;
        store_pack(y + i / packs * s.channels, at.channel, s.channels, best);
        store(wide(winners) + i / packs * s.channels, at.channel, s.channels, winner);
    }
}

KERNEL_OF(2) pool_backward(Sampling s, const float* winners, Floats dy, Floats dx) {
    Size packs = (s.channels + 7) / 8;
    FOR_EACH(i, s.images * s.height.input * s.width.input * packs) {
        Pixel at(i, s.height.input, s.width.input, packs);
        Range rows = s.height.readers(at.row), columns = s.width.readers(at.column);
        unsigned own = at.row * s.width.input + at.column;
        Total totals[8] = {};
        for (Size row = rows.start; row < rows.end; row++) {
            float down = winners ? 1.0f : s.height.taps(row).weight_at(at.row);
            for (Size column = columns.start; down != 0.0f && column < columns.end; column++) {
                Size output = ((at.image * s.height.output + row) * s.width.output + column) * s.channels;
                float weight = winners ? 1.0f : down * s.width.taps(column).weight_at(at.column);
                if (weight == 0.0f) continue;
                Pack seeds = load_pack(dy + output, at.channel, s.channels), winner = load<8>(wide(winners) + output, at.channel, s.channels);
                EIGHT(k) if (!winners || __float_as_uint(winner.at[k]) == own) totals[k].add(weight * seeds.at[k]);
            }
        }
        Pack sums;
        EIGHT(k) sums.at[k] = totals[k].sum;
        store_pack(dx + i / packs * s.channels, at.channel, s.channels, sums);
    }
}
