// cuBLASLt, against its definition and its rules. The reference cases check cuDNN's values against PyTorch's.
#pragma once

#include <library_types.h>

#include "harness.h"

extern "C" {
int cublasLtCreate(void**);
int cublasLtMatmulDescCreate(void**, int, int);
int cublasLtMatrixLayoutCreate(void**, int, uint64_t, uint64_t, int64_t);
int cublasLtMatmulPreferenceCreate(void**);
using Setter = int(void*, int, const void*, size_t);
Setter cublasLtMatmulDescSetAttribute, cublasLtMatrixLayoutSetAttribute, cublasLtMatmulPreferenceSetAttribute;
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int*);
int cublasLtMatmul(void*, void*, const float*, CUdeviceptr, void*, CUdeviceptr, void*, const float*, CUdeviceptr, void*, CUdeviceptr, void*,
                   const void*, CUdeviceptr, size_t, CUstream);
}

// A batch of two products, whose matrices C interleave.
struct Product {
    int transposeA = 0, transposeB = 0, m = 19, n = 6, k = 5, lda = 20, ldb = 7, ldc = 40, strideC = 20;
    int type = CUDA_R_32F, compute = 68, alignment = 4;
    float alpha = 2, beta = 3;
    CUdeviceptr a = upload(pattern(800)), b = upload(pattern(100)), c = upload(pattern(240));

    static void* layout(int type, bool isTransposed, int rows, int columns, int leading, int64_t stride) {
        void* made;
        const int count = 2;
        OK(cublasLtMatrixLayoutCreate(&made, type, isTransposed ? columns : rows, isTransposed ? rows : columns, leading));
        OK(cublasLtMatrixLayoutSetAttribute(made, 5, &count, 4) || cublasLtMatrixLayoutSetAttribute(made, 6, &stride, 8));
        return made;
    }

    int run() {
        void *handle, *product, *wishes, *ofA = layout(type, transposeA, m, k, lda, 400), *ofB = layout(type, transposeB, k, n, ldb, 50);
        void* ofC = layout(CUDA_R_32F, false, m, n, ldc, strideC);
        int64_t suggestion[12];
        int found, schemes = 2;
        OK(cublasLtCreate(&handle) || cublasLtMatmulDescCreate(&product, compute, CUDA_R_32F) || cublasLtMatmulPreferenceCreate(&wishes));
        OK(cublasLtMatmulDescSetAttribute(product, 3, &transposeA, 4) || cublasLtMatmulDescSetAttribute(product, 4, &transposeB, 4));
        OK(cublasLtMatmulPreferenceSetAttribute(wishes, 3, &schemes, 4));
        for (int name = 5; name <= 8; name++) OK(cublasLtMatmulPreferenceSetAttribute(wishes, name, &alignment, 4));
        OK(cublasLtMatmulAlgoGetHeuristic(handle, product, ofA, ofB, ofC, ofC, wishes, 1, suggestion, &found));
        return cublasLtMatmul(handle, product, &alpha, a, ofA, b, ofB, &beta, c, ofC, c, ofC, suggestion, upload(Floats(1024)), 4096, stream);
    }
};

// What a product of one element makes of two operands with these bits, over a NaN.
inline float square(int type, int compute, uint32_t bits) {
    Product product;
    product.m = product.n = product.k = 1, product.alpha = 1, product.beta = 0, product.type = type,
    product.compute = compute;
    OK(cuMemcpyHtoDAsync(product.a, &bits, 4, stream));
    OK(cuMemcpyHtoDAsync(product.b, &bits, 4, stream));
    OK(cuMemsetD8Async(product.c, 0xff, 4, stream));
    OK(product.run());
    return download(product.c)[0];
}

inline void checkLibraries() {
    check("products, with each transposition", [] {
        for (int turn = 0; turn < 4; turn++) {
            Product p = {turn % 2, turn / 2};
            OK(p.run());
            const Floats a = pattern(800), b = pattern(100);
            Floats expected = pattern(240);
            for (int index = 0; index < 240; index++) {
                const int row = index % 20, batch = index / 20 % 2, column = index / 40;
                if (row >= p.m) continue;
                expected[index] *= p.beta;
                for (int step = 0; step < p.k; step++) {
                    expected[index] += p.alpha *
                                       a[batch * 400 + (p.transposeA ? row * p.lda + step : step * p.lda + row)] *
                                       b[batch * 50 + (p.transposeB ? step * p.ldb + column : column * p.ldb + step)];
                }
            }
            EXPECT(download(p.c, 240) == expected);
        }
    });
    check("products in bf16, f16 and TF32", [] {
        EXPECT(square(CUDA_R_16BF, 68, 0x4040) == 9 && square(CUDA_R_16F, 68, 0x4200) == 9);
        EXPECT(square(CUDA_R_32F, 77, 0x40400100) == 9 && square(CUDA_R_32F, 68, 0x40400100) > 9);
    });
    check("a leading dimension that is too small", "a leading dimension of 18", [] {
        Product narrow;
        narrow.lda = 18, narrow.run();
    });
    check("results that overlap", "matrices of D overlap", [] {
        Product overlapping;
        overlapping.strideC = 22, overlapping.run();
    });
    check("wrong addresses are refused", [] {
        Product misaligned, outside;
        misaligned.alignment = 16, outside.ldc = 41;
        EXPECT(misaligned.run() == 7 && outside.run() == 7);
    });
}
