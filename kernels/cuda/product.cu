// The matrix product for what cuBLAS refuses. It takes any sizes and strides, and uses no tensor cores.

struct Matrices {
    Floats first;
    Size row, column, batch;

    DEVICE Size at(Size matrix, Size own_row, Size own_column) const { return matrix * batch + own_row * row + own_column * column; }
};

// A block of 16 by 16 threads makes such a tile of the results at a time.
KERNEL plain_product(Matrices a, Matrices b, Matrices c, Size count, Size rows, Size depth, Size columns) {
    __shared__ float left[16][17], right[16][17];
    Size down = (rows + 15) / 16, across = (columns + 15) / 16;
    for (Size tile = blockIdx.x; tile < count * down * across; tile += gridDim.x) {
        Size matrix = tile / across / down, row = tile / across % down * 16 + threadIdx.y, column = tile % across * 16 + threadIdx.x;
        Total total = {};
        for (Size step = 0; step < depth; step += 16) {
            __syncthreads();
            left[threadIdx.y][threadIdx.x] = row < rows && step + threadIdx.x < depth ? a.first[a.at(matrix, row, step + threadIdx.x)] : 0.0f;
            right[threadIdx.y][threadIdx.x] = column < columns && step + threadIdx.y < depth ? b.first[b.at(matrix, step + threadIdx.y, column)] : 0.0f;
            __syncthreads();
            float sum = 0.0f;
            UNROLLED(k, 16) sum += left[threadIdx.y][k] * right[k][threadIdx.x];
            total.add(sum);
        }
        if (row < rows && column < columns) c.first.put(c.at(matrix, row, column), total.sum);
    }
}
