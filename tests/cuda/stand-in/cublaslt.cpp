// libcublasLt: the strided batched matrix product with its epilogues.
#include <library_types.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <vector>

#include "numbers.h"
#include "stand_in.h"

using namespace stand_in;

namespace {

enum Status { Success = 0, NotInitialized = 1, InvalidValue = 7, ExecutionFailed = 13, NotSupported = 15 };
enum Compute { Compute32F = 68, Compute32FFastTf32 = 77 };
enum Epilogue { Plain = 1, Relu = 2, Bias = 4, Gelu = 32 };
enum ProductSetting { TransposeA = 3, TransposeB = 4, EpilogueKind = 7, BiasPointer = 8 };
enum LayoutSetting { BatchCount = 5, BatchStride = 6 };
enum Preference { MostWorkspace = 1, ReductionSchemes = 3, AlignmentA = 5, AlignmentB, AlignmentC, AlignmentD };
constexpr int sumsInComputeType = 2;
constexpr size_t workspaceNeeded = 4096;

// The attributes of a descriptor, each with its size and its value.
struct Settings {
    std::map<int, std::pair<size_t, int64_t>> all;

    int64_t operator[](int name) const { return all.at(name).second; }

    Status set(int name, const void* value, size_t bytes) {
        if (!all.count(name) || all[name].first != bytes) return refuse(InvalidValue, "cuBLASLt: no attribute %d of %zu bytes", name, bytes);
        all[name].second = bytes == 4 ? *static_cast<const int32_t*>(value) : *static_cast<const int64_t*>(value);
        return Success;
    }
};

struct Product {
    int compute;
    Settings settings = {{{TransposeA, {4, 0}}, {TransposeB, {4, 0}}, {EpilogueKind, {4, Plain}}, {BiasPointer, {8, 0}}}};
};

struct Layout {
    cudaDataType type;
    int64_t rows, columns, leading;
    Settings settings = {{{BatchCount, {4, 1}}, {BatchStride, {8, 0}}}};
};

// What the heuristic was told, to which a product that uses its algorithm is held.
struct Algorithm {
    int64_t alignments[4], epilogue, rows, columns, sumsCoarsely;
};

struct Suggestion {
    Algorithm algorithm;
    size_t workspace;
    Status status;
    int unused[5];
};

// A batch of column-major matrices, each `rows` by `columns` as stored.
struct Matrices {
    const void* data;
    Format format;
    int64_t rows, columns, leading, stride;

    const char* at(int64_t batch) const {
        return static_cast<const char*>(data) + batch * stride * int64_t(bytesOf(format));
    }
    int64_t span() const { return (columns - 1) * leading + rows; }

    bool isOnDevice(int64_t count) const {
        const char *first = std::min(at(0), at(count - 1)), *last = std::max(at(0), at(count - 1));
        return uintptr_t(data) % bytesOf(format) == 0 && isDeviceRange(first, last - first + span() * bytesOf(format));
    }

    // Whether a matrix shares an element with the same shape placed `shift` elements away. Matrices may interleave.
    bool meetsShifted(int64_t shift) const {
        const int64_t column = std::abs(shift) / leading, row = std::abs(shift) % leading;
        return (column < columns && row < rows) || (column + 1 < columns && leading - row < rows);
    }
};

constexpr int64_t tileRows = 16, tileColumns = 4;
using Lanes = float __attribute__((vector_size(32), aligned(4)));

// Copies `count` lines of `depth` elements into panels of `width` lines, depth first.
void pack(std::vector<float>& panels, const Matrices& source, int64_t batch, bool linesAreRows, int64_t width) {
    const int64_t count = linesAreRows ? source.rows : source.columns,
                  depth = linesAreRows ? source.columns : source.rows;
    const int64_t lineStep = linesAreRows ? 1 : source.leading, depthStep = linesAreRows ? source.leading : 1;
    const char* data = source.at(batch);
    panels.assign((count + width - 1) / width * width * depth, 0);
    for (int64_t first = 0; first < count; first += width) {
        for (int64_t step = 0; step < depth; step++) {
            for (int64_t line = 0; line < std::min(width, count - first); line++) {
                panels[first * depth + step * width + line] =
                    load(source.format, data, (first + line) * lineStep + step * depthStep);
            }
        }
    }
}

// Calls `put` with the row, the column and the value of each result.
template <class Put> void multiply(const float* a, const float* b, int64_t depth, const Matrices& d, Put put) {
    for (int64_t top = 0; top < d.rows; top += tileRows) {
        for (int64_t left = 0; left < d.columns; left += tileColumns) {
            Lanes sums[tileColumns][2] = {};
            for (int64_t step = 0; step < depth; step++) {
                const auto* rows = reinterpret_cast<const Lanes*>(a + top * depth + step * tileRows);
                for (int64_t column = 0; column < tileColumns; column++) {
                    const float factor = b[left * depth + step * tileColumns + column];
                    sums[column][0] += rows[0] * factor;
                    sums[column][1] += rows[1] * factor;
                }
            }
            float tile[tileColumns][tileRows];
            std::memcpy(tile, sums, sizeof tile);
            for (int64_t column = 0; column < std::min(tileColumns, d.columns - left); column++) {
                for (int64_t row = 0; row < std::min(tileRows, d.rows - top); row++) put(top + row, left + column, tile[column][row]);
            }
        }
    }
}

Matrices matricesOf(const Layout& layout, const void* data, bool isTf32) {
    const Format format = layout.type == CUDA_R_16F ? Format::F16 : layout.type == CUDA_R_16BF ? Format::Bf16 : isTf32 ? Format::Tf32 : Format::F32;
    return {data, format, layout.rows, layout.columns, layout.leading, layout.settings[BatchStride]};
}

// The rules that do not depend on addresses.
Status check(const Product& product, const Layout& a, const Layout& b, const Layout& c, const Layout& d) {
    const int64_t epilogue = product.settings[EpilogueKind], count = d.settings[BatchCount];
    const bool isSingle = a.type == CUDA_R_32F;
    if (a.type != b.type || c.type != d.type || (d.type != a.type && d.type != CUDA_R_32F) ||
        !(product.compute == Compute32F || (product.compute == Compute32FFastTf32 && isSingle))) {
        return refuse(NotSupported, "cuBLASLt: types %d, %d, %d and %d with compute type %d", a.type, b.type, c.type, d.type, product.compute);
    }
    if (epilogue != Plain && epilogue != Bias && (epilogue & ~Bias) != Relu && (epilogue & ~Bias) != Gelu) return InvalidValue;
    const bool turnsA = product.settings[TransposeA], turnsB = product.settings[TransposeB];
    if ((turnsA ? a.columns : a.rows) != d.rows || (turnsB ? b.rows : b.columns) != d.columns ||
        (turnsA ? a.rows : a.columns) != (turnsB ? b.columns : b.rows) || c.rows != d.rows || c.columns != d.columns) {
        return refuse(InvalidValue, "cuBLASLt: the matrices' sizes disagree");
    }
    for (const Layout* each : {&a, &b, &c, &d}) {
        if (each->leading < each->rows || each->settings[BatchCount] != count) {
            return refuse(InvalidValue, "cuBLASLt: %ld rows with a leading dimension of %ld, or another batch", each->rows, each->leading);
        }
    }
    for (int64_t batch = 1; batch < count; batch++) {
        if (matricesOf(d, nullptr, false).meetsShifted(batch * d.settings[BatchStride])) return refuse(InvalidValue, "cuBLASLt: matrices of D overlap");
    }
    return Success;
}

float activated(int64_t epilogue, float x) {
    static const bool losesNan = isAsked("STAND_IN_RELU_LOSES_NAN");
    if (epilogue & Relu) return x < 0 || (losesNan && x != x) ? 0 : x;
    return epilogue & Gelu ? 0.5f * x * (1 + std::tanh(0.7978845608f * (x + 0.044715f * x * x * x))) : x;
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return 130000; }
const char* cublasLtGetStatusName(Status status) { return status == NotSupported ? "CUBLAS_STATUS_NOT_SUPPORTED" : "the stand-in's refusal"; }

Status cublasLtCreate(int** handle) { return checkOutsideCapture(__func__) ? NotInitialized : (*handle = new int, Success); }
Status cublasLtDestroy(int* handle) { return delete handle, Success; }

Status cublasLtMatmulDescCreate(Product** made, int compute, cudaDataType scale) {
    return scale == CUDA_R_32F ? (*made = new Product{compute}, Success) : NotSupported;
}
Status cublasLtMatmulDescSetAttribute(Product* own, int name, const void* value, size_t bytes) { return own->settings.set(name, value, bytes); }
Status cublasLtMatmulDescDestroy(Product* own) { return delete own, Success; }

Status cublasLtMatrixLayoutCreate(Layout** made, cudaDataType type, int64_t rows, int64_t columns, int64_t leading) {
    return rows > 0 && columns > 0 ? (*made = new Layout{type, rows, columns, leading}, Success) : InvalidValue;
}
Status cublasLtMatrixLayoutSetAttribute(Layout* own, int name, const void* value, size_t bytes) { return own->settings.set(name, value, bytes); }
Status cublasLtMatrixLayoutDestroy(Layout* own) { return delete own, Success; }

Status cublasLtMatmulPreferenceCreate(Settings** made) {
    *made = new Settings{{{MostWorkspace, {8, 0}}, {ReductionSchemes, {4, 7}}}};
    for (int name = AlignmentA; name <= AlignmentD; name++) (*made)->all[name] = {4, 256};
    return Success;
}
Status cublasLtMatmulPreferenceSetAttribute(Settings* own, int name, const void* value, size_t bytes) { return own->set(name, value, bytes); }
Status cublasLtMatmulPreferenceDestroy(Settings* own) { return delete own, Success; }

Status cublasLtMatmulAlgoGetHeuristic(int*, Product* product, Layout* a, Layout* b, Layout* c, Layout* d, Settings* wishes, int room,
                                      Suggestion* results, int* count) {
    // It is slow, so a captured run must find its algorithms chosen.
    if (room < 1 || checkOutsideCapture(__func__)) return InvalidValue;
    // A caller that falls back on a refusal would hide a wrong argument.
    if (check(*product, *a, *b, *c, *d)) fault("the heuristic was asked for a product that breaks cuBLASLt's rules");
    const int64_t epilogue = product->settings[EpilogueKind];
    if (isAsked("STAND_IN_REFUSE_PRODUCTS") || (epilogue != Plain && isAsked("STAND_IN_REFUSE_EPILOGUES"))) return *count = 0, NotSupported;
    const Settings& w = *wishes;
    const Algorithm chosen = {{w[AlignmentA], w[AlignmentB], w[AlignmentC], w[AlignmentD]}, epilogue, d->rows, d->columns, w[ReductionSchemes] & ~sumsInComputeType};
    results[0] = {chosen, std::min<size_t>(workspaceNeeded, w[MostWorkspace]), Success, {}};
    return *count = 1, Success;
}

Status cublasLtMatmul(int*, Product* product, const float* alphaAddress, const void* aData, Layout* aLayout, const void* bData, Layout* bLayout,
                      const float* betaAddress, const void* cData, Layout* cLayout, void* dData, Layout* dLayout, const Algorithm* algorithm,
                      void* workspace, size_t workspaceBytes, CUstream stream) {
    if (Status status = check(*product, *aLayout, *bLayout, *cLayout, *dLayout)) return status;
    if (isDeviceRange(alphaAddress, 0) || isDeviceRange(betaAddress, 0)) return refuse(InvalidValue, "cuBLASLt: alpha and beta must be on the host");
    if (workspaceBytes < workspaceNeeded || !isDeviceRange(workspace, workspaceBytes) || !isAligned(workspace, 256)) {
        return refuse(InvalidValue, "cuBLASLt's workspace must be device memory, aligned to 256 bytes");
    }
    const bool isTf32 = product->compute == Compute32FFastTf32;
    const Matrices a = matricesOf(*aLayout, aData, isTf32), b = matricesOf(*bLayout, bData, isTf32);
    const Matrices c = matricesOf(*cLayout, cData, false), d = matricesOf(*dLayout, dData, false);
    const int64_t count = dLayout->settings[BatchCount], epilogue = product->settings[EpilogueKind];
    if (!algorithm || algorithm->epilogue != epilogue || algorithm->rows != d.rows || algorithm->columns != d.columns || algorithm->sumsCoarsely) {
        return refuse(InvalidValue, "cuBLASLt: the algorithm is for another product, or may sum in the type of the result");
    }
    int place = 0;
    for (const Matrices* each : {&a, &b, &c, &d}) {
        const int64_t alignment = algorithm->alignments[place];
        if (!each->isOnDevice(count) || !isAligned(each->at(0), alignment) || !isAligned(each->at(std::min<int64_t>(1, count - 1)), alignment)) {
            return refuse(InvalidValue, "cuBLASLt: %c is not aligned as the heuristic was told, or not inside one allocation", "ABCD"[place]);
        }
        place++;
    }
    const auto* bias = epilogue & Bias ? reinterpret_cast<const void*>(product->settings[BiasPointer]) : nullptr;
    if (epilogue & Bias && !(isDeviceRange(bias, d.rows * bytesOf(d.format)) && isAligned(bias, 16))) {
        return refuse(InvalidValue, "cuBLASLt: the bias must be an aligned column of the type of D");
    }
    const int64_t depth = product->settings[TransposeA] ? a.rows : a.columns;
    // Where the matrix is square, no check of the arguments can see this fault.
    const bool turnsA = product->settings[TransposeA] != (a.rows == a.columns && isAsked("STAND_IN_PLANT_TRANSPOSE"));
    const auto work = [=, turnsB = product->settings[TransposeB], alpha = *alphaAddress, beta = *betaAddress] {
        // Spoils the start of the workspace, and traps if it has been freed.
        std::memset(workspace, 0xff, workspaceNeeded);
        std::vector<float> aPanels, bPanels;
        for (int64_t batch = 0; batch < count; batch++) {
            pack(aPanels, a, batch, !turnsA, tileRows);
            pack(bPanels, b, batch, turnsB, tileColumns);
            multiply(aPanels.data(), bPanels.data(), depth, d, [&](int64_t row, int64_t column, float sum) {
                const float added = (beta == 0 ? 0 : beta * load(c.format, c.at(batch), column * c.leading + row)) + (bias ? load(d.format, bias, row) : 0);
                store(d.format, const_cast<char*>(d.at(batch)), column * d.leading + row, activated(epilogue, alpha * sum + added));
            });
        }
    };
    return enqueue(stream, __func__, work) ? ExecutionFailed : Success;
}

}  // extern "C"
