// Copies between strided views, which convert the element type and sum over axes as the host's `Transfer` does.

DEVICE Size bytes_of(int element) { return element == I64 ? 8 : element == I32 ? 4 : 1; }

DEVICE Size read_integer(int element, const void* values, Size at) {
    unsigned long long word = read_word(values, at, bytes_of(element));
    return element == I32 ? Size(int(word)) : element == BOOL ? Size(word != 0) : Size(word);
}

DEVICE float read_float(int element, void* values, Size at) {
    return element <= F16 ? Floats{values, 0, element}[at] : float(read_integer(element, values, at));
}

DEVICE Size saturated(int element, float value) {
    if (element == BOOL) return value != 0.0f;
    Size most = element == I64 ? 0x7fffffffffffffff : element == I32 ? 0x7fffffff : 255;
    Size least = element == U8 ? 0 : -most - 1;
    return isnan(value) ? 0 : value >= float(most) ? most : value <= float(least) ? least : Size(value);
}

KERNEL copy_any(int from, void* source, int to, void* destination, int adds, Axes axes, Size count) {
    FOR_EACH(i, count) {
        Offsets at = offsets(axes, i);
        if (to <= F16) {
            Floats{destination, adds, to}.put(at.to, read_float(from, source, at.from));
            continue;
        }
        unsigned long long value =
            from <= F16 ? saturated(to, read_float(from, source, at.from)) : read_integer(from, source, at.from);
        unsigned long long old = adds ? read_integer(to, destination, at.to) : 0;
        write_word(destination, at.to, bytes_of(to), to == BOOL ? (old | value) != 0 : old + value);
    }
}

// Rows of `width` adjacent floats.
KERNEL copy_rows(Floats source, Floats destination, Axes axes, Size rows, Size width) {
    Size packs = (width + 7) / 8;
    FOR_EACH(i, rows * packs) {
        Size row = rows == 1 ? 0 : i / packs, column = 8 * (i - row * packs);
        Offsets at = offsets(axes, row);
        store_pack(destination + at.to, column, width, load_pack(source + at.from, column, width));
    }
}

// Matrices of floats whose rows are adjacent in the source and whose columns are in the destination, in tiles of 32.
KERNEL copy_transposed(Floats source, Floats destination, Axes axes, Size count, Size rows, Size row_to, Size columns,
                       Size column_from) {
    __shared__ float tile[32][33];
    Size down = (rows + 31) / 32, across = (columns + 31) / 32;
    for (Size number = blockIdx.x; number < count * down * across; number += gridDim.x) {
        Offsets at = offsets(axes, number / across / down);
        Size top = number / across % down * 32, left = number % across * 32;
        __syncthreads();
        for (unsigned column = threadIdx.y; column < 32; column += 8) {
            if (top + threadIdx.x < rows && left + column < columns)
                tile[column][threadIdx.x] = source[at.from + top + threadIdx.x + (left + column) * column_from];
        }
        __syncthreads();
        for (unsigned row = threadIdx.y; row < 32; row += 8) {
            if (top + row < rows && left + threadIdx.x < columns)
                destination.put(at.to + (top + row) * row_to + left + threadIdx.x, tile[threadIdx.x][row]);
        }
    }
}

// Matrices whose rows are adjacent elements.
struct Rows {
    Floats first;
    Size rows, width, row_stride, matrix_stride;
};

// Copies matrices into larger or smaller ones. What the source lacks is filled with zeros.
KERNEL copy_padded(Rows source, Rows destination, Size count) {
    Size packs = (destination.width + 7) / 8;
    FOR_EACH(i, count * destination.rows * packs) {
        Size matrix = i / packs / destination.rows, row = i / packs % destination.rows, column = i % packs * 8;
        Floats from = source.first + (matrix * source.matrix_stride + row * source.row_stride);
        Pack pack = load<8>(from, column, row < source.rows ? source.width : 0);
        store(destination.first + (matrix * destination.matrix_stride + row * destination.row_stride), column, destination.width, pack);
    }
}

// The sums of the rows, each times its factor if there are any. Several blocks along y share the rows, and write partial sums.
KERNEL sum_rows(Floats source, const float* factors, Size rows, Size width, Size row_stride, float divisor, Floats destination) {
    Size column = 8 * (blockIdx.x * Size(blockDim.x) + threadIdx.x);
    Total totals[8] = {};
#pragma unroll 4
    DOWN(row, column < width ? rows : 0) {
        Pack pack = load_pack(source + row * row_stride, column, width);
        float factor = value_or(factors, row, 1.0f);
        EIGHT(k) totals[k].add(factor * pack.at[k]);
    }
    Pack sums;
    EIGHT(k) sums.at[k] = totals[k].sum;
    column_sums(sums.at);
    EIGHT(k) sums.at[k] /= divisor;
    if (threadIdx.y == 0) store(destination + blockIdx.y * width, column, width, sums);
}

// Each result is the sum of `terms` over `divisor`. The threads along x take neighbours in the source: terms if
// `along_lines`, and else results. Several blocks along y share the terms, and write dense partial sums.
KERNEL sum(int from, void* source, Floats destination, Axes kept, Size results, Axes summed,
           Size terms, float divisor, int along_lines) {
    Size result = along_lines ? blockIdx.x * Size(blockDim.y) + threadIdx.y : blockIdx.x * Size(blockDim.x) + threadIdx.x;
    unsigned lane = along_lines ? threadIdx.x : threadIdx.y, lanes = along_lines ? blockDim.x : blockDim.y;
    Offsets at = offsets(kept, result);
    Total own = {};
    for (Size term = blockIdx.y * lanes + lane; result < results && term < terms; term += gridDim.y * lanes)
        own.add(read_float(from, source, at.from + offsets(summed, term).from));
    float total[1] = {own.sum};
    if (along_lines) total[0] = line_sum(own.sum);
    else column_sums(total);
    if (lane != 0 || result >= results) return;
    if (gridDim.y > 1) destination.put(blockIdx.y * results + result, total[0]);
    else destination.put(at.to, total[0] / divisor);
}
