// What cuDNN's operations mean. Every tensor of a graph is computed in full, as row-major floats.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "descriptors.h"

namespace stand_in::cudnn {
namespace {

enum Mode { Add = 0, Multiply = 1, Divide = 6, Subtract = 9, Exp = 13, Log = 15, GreaterOrEqual = 303, Position = 501, Select = 601 };
constexpr int largest = 3, crossCorrelation = 1;

int64_t countOf(Four sizes) { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
Four sizesOf(const Descriptor& tensor) { return tensor.get<Four>(Dimensions); }
int64_t offsetOf(Four at, Four strides) { return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2] + at[3] * strides[3]; }

template <class Visit> void forEach(Four sizes, Visit visit) {
    for (Four at = {}; at[0] < sizes[0]; at[0]++)
        for (at[1] = 0; at[1] < sizes[1]; at[1]++)
            for (at[2] = 0; at[2] < sizes[2]; at[2]++)
                for (at[3] = 0; at[3] < sizes[3]; at[3]++) visit(at);
}

struct Values {
    Four sizes;
    std::vector<float> all;

    explicit Values(Four sizes = {}, float start = 0) : sizes(sizes), all(countOf(sizes), start) {}

    // Where this is smaller than `whole`, each of its positions serves several neighbours.
    float& at(Four place, const Four& whole) {
        for (int axis = 0; axis < 4; axis++) place[axis] = sizes[axis] == whole[axis] ? place[axis] : place[axis] / (whole[axis] / sizes[axis]);
        return (*this)[place];
    }

    float& operator[](Four at) { return all[((at[0] * sizes[1] + at[1]) * sizes[2] + at[2]) * sizes[3] + at[3]]; }
};

// A convolution's attributes for x, w, y and its window, and which of the three it computes. Its two factors come first.
struct Roles {
    int tensors[3], window, target;
};

Roles rolesOf(int kind) {
    return kind == ConvolutionForward ? Roles{{704, 703, 705}, 702, 2} : kind == ConvolutionData ? Roles{{710, 709, 711}, 708, 0} : Roles{{716, 715, 717}, 714, 1};
}

bool isConvolution(int kind) { return kind >= ConvolutionForward && kind <= ConvolutionData; }

using Two = std::array<int64_t, 2>;

struct Run {
    const Bindings& bindings;
    bool roundsToTf32, wavers;
    std::map<int64_t, Values> known = {};

    static Format formatOf(const Descriptor& tensor) { return tensor.get<int>(ElementType) == Bfloat16 ? Format::Bf16 : Format::F32; }

    Values& read(const Descriptor& tensor) {
        const auto id = tensor.get<int64_t>(Id);
        if (known.count(id)) return known[id];
        if (tensor.get<bool>(IsVirtual)) fault("cuDNN: a virtual tensor is read before it is computed");
        Values& values = known[id] = Values(sizesOf(tensor), tensor.get<bool>(IsByValue) ? bindings.numbers.at(id) : 0);
        if (tensor.get<bool>(IsByValue)) return values;
        const Format format = roundsToTf32 && formatOf(tensor) == Format::F32 ? Format::Tf32 : formatOf(tensor);
        forEach(values.sizes, [&, strides = tensor.get<Four>(Strides), data = bindings.addresses.at(id)](Four at) {
            values[at] = load(format, data, offsetOf(at, strides));
        });
        return values;
    }

    void write(const Descriptor& tensor, Values values) {
        const auto id = tensor.get<int64_t>(Id);
        const Format format = formatOf(tensor);
        for (float& value : values.all) value = format == Format::Bf16 ? __builtin_bit_cast(float, roundedBits(value, 16)) : value;
        if (!tensor.get<bool>(IsVirtual)) {
            forEach(values.sizes, [&, strides = tensor.get<Four>(Strides), data = bindings.addresses.at(id)](Four at) {
                store(format, data, offsetOf(at, strides), values[at]);
            });
        }
        known[id] = std::move(values);
    }

    void pointwise(const Descriptor& operation) {
        const Descriptor& function = operation[PointwiseFunction];
        const auto operand = [&](int slot) { return &read(operation[operation.values.count(slot) ? slot : PointwiseX]); };
        Values *xs = operand(PointwiseX), *bs = operand(PointwiseB), *ts = operand(PointwiseT), y(sizesOf(operation[PointwiseY]));
        forEach(y.sizes, [&, mode = function.get<int>(PointwiseMode)](Four at) {
            const float x = xs->at(at, y.sizes), b = bs->at(at, y.sizes);
            switch (mode) {
                case Add: return y[at] = x + b;
                case Multiply: return y[at] = x * b;
                case Divide: return y[at] = x / b;
                case Subtract: return y[at] = x - b;
                case Exp: return y[at] = std::exp(x);
                case Log: return y[at] = std::log(x);
                case GreaterOrEqual: return y[at] = x >= b;
                case Position: return y[at] = at[function.get<int64_t>(PointwiseAxis)];
                case Select: return y[at] = ts->at(at, y.sizes) != 0 ? x : b;
                default: fault("cuDNN: the pointwise mode %d is not modelled", mode);
            }
        });
        write(operation[PointwiseY], std::move(y));
    }

    void matmul(const Descriptor& operation) {
        Values &a = read(operation[MatmulA]), &b = read(operation[MatmulB]), c(sizesOf(operation[MatmulC]));
        forEach(a.sizes, [&](Four at) {
            const float factor = a[at], *row = &b[{at[0], at[1] / (a.sizes[1] / b.sizes[1]), at[3], 0}];
            float* sums = &c[{at[0], at[1], at[2], 0}];
            for (int64_t column = 0; column < c.sizes[3]; column++) sums[column] += factor * row[column];
        });
        write(operation[MatmulC], std::move(c));
    }

    void reduce(const Descriptor& operation) {
        const bool isLargest = operation[ReductionFunction].get<int>(ReductionOperator) == largest;
        Values &x = read(operation[ReductionX]), y(sizesOf(operation[ReductionY]), isLargest ? -INFINITY : 0);
        forEach(x.sizes, [&](Four at) {
            float& total = y.at(at, x.sizes);
            total = isLargest ? std::max(total, x[at]) : total + x[at];
        });
        write(operation[ReductionY], std::move(y));
    }

    // Only the reshape that exchanges the last two axes is modelled.
    void reshape(const Descriptor& operation) {
        Values &x = read(operation[ReshapeX]), y(sizesOf(operation[ReshapeY]));
        forEach(y.sizes, [&](Four at) { y[at] = x[{at[0], at[1], at[3], at[2]}]; });
        write(operation[ReshapeY], std::move(y));
    }

    // The numbers depend on the seed, the offset and the position, but are not cuDNN's.
    void draw(const Descriptor& operation) {
        const auto word = [&](int slot) { return *static_cast<uint64_t*>(bindings.addresses.at(operation[slot].get<int64_t>(Id))); };
        Values y(sizesOf(operation[RngY]));
        uint64_t state = word(RngSeed) + 0x632be59bd9b4e019 * word(RngOffset);
        for (float& value : y.all) {
            uint64_t mixed = state += 0x9e3779b97f4a7c15;
            mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9, mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
            value = (mixed >> 11) * 0x1p-53 < operation[RngFunction].get<double>(BernoulliProbability);
        }
        write(operation[RngY], std::move(y));
    }

    void convolve(const Descriptor& operation) {
        static std::atomic<unsigned> turns;
        const auto [slots, window, target] = rolesOf(operation.kind);
        const auto [padding, stride, dilation] = std::array{operation[window].get<Two>(PrePaddings), operation[window].get<Two>(FilterStrides), operation[window].get<Two>(Dilations)};
        // With the channels last, the inner loop runs over adjacent elements.
        Values all[3];
        for (int role = 0; role < 3; role++) {
            const auto [count, channels, height, width] = sizesOf(operation[slots[role]]);
            all[role] = Values({count, height, width, channels});
            if (role != target) forEach(all[role].sizes, [&, &given = read(operation[slots[role]])](Four at) { all[role][at] = given[{at[0], at[3], at[1], at[2]}]; });
        }
        auto& [x, w, y] = all;
        const int64_t depth = w.sizes[3], filters = w.sizes[0] / (x.sizes[3] / depth);
        const bool backwards = wavers && turns++ % 2;
        forEach(y.sizes, [&](Four at) {
            if (backwards) for (int axis = 0; axis < 4; axis++) at[axis] = y.sizes[axis] - 1 - at[axis];
            for (int64_t tap = 0; tap < w.sizes[1] * w.sizes[2]; tap++) {
                const int64_t down = tap / w.sizes[2], across = tap % w.sizes[2];
                const int64_t row = at[1] * stride[0] - padding[0] + down * dilation[0], column = at[2] * stride[1] - padding[1] + across * dilation[1];
                if (row < 0 || row >= x.sizes[1] || column < 0 || column >= x.sizes[2]) continue;
                float *inputs = &x[{at[0], row, column, at[3] / filters * depth}], *weights = &w[{at[3], down, across, 0}], output = y[at];
                if (target == 0) for (int64_t k = 0; k < depth; k++) inputs[k] += output * weights[k];
                if (target == 1) for (int64_t k = 0; k < depth; k++) weights[k] += output * inputs[k];
                if (target == 2) for (int64_t k = 0; k < depth; k++) output += inputs[k] * weights[k];
                y[at] = output;
            }
        });
        Values result(sizesOf(operation[slots[target]]));
        forEach(result.sizes, [&](Four at) { result[at] = all[target][{at[0], at[2], at[3], at[1]}]; });
        write(operation[slots[target]], std::move(result));
    }
};

void checkConvolution(const Descriptor& operation) {
    const auto [slots, slot, target] = rolesOf(operation.kind);
    const Descriptor& window = operation[slot];
    const Four x = sizesOf(operation[slots[0]]), w = sizesOf(operation[slots[1]]), y = sizesOf(operation[slots[2]]);
    if (operation.get<float>(slot - 2) != 1 || operation.get<float>(slot - 1) != 0 || window.get<int>(ConvolutionMode) != crossCorrelation) {
        fault("cuDNN: only a cross-correlation that replaces its result is modelled");
    }
    for (int each : slots) {
        const auto [count, channels, height, width] = sizesOf(operation[each]);
        if (operation[each].get<int>(ElementType) != operation[slots[0]].get<int>(ElementType)) fault("cuDNN: the tensors' types differ");
        if (operation[each].get<Four>(Strides) != Four{height * width * channels, 1, width * channels, channels}) fault("cuDNN: the channels are not last");
    }
    if (x[0] != y[0] || y[1] != w[0] || x[1] % w[1] || w[0] % (x[1] / w[1])) fault("cuDNN: the batch sizes, channels or groups disagree");
    for (int axis : {0, 1}) {
        const int64_t spare = x[2 + axis] + window.get<Two>(PrePaddings)[axis] + window.get<Two>(PostPaddings)[axis] - (w[2 + axis] - 1) * window.get<Two>(Dilations)[axis] - 1;
        if (spare < 0 || y[2 + axis] != spare / window.get<Two>(FilterStrides)[axis] + 1) fault("cuDNN: the output does not follow from the input and the filter");
    }
}

}  // namespace

void checkOperation(const Descriptor& operation) {
    if (isConvolution(operation.kind)) checkConvolution(operation);
    if (operation.kind == Matmul) {
        const Four a = sizesOf(operation[MatmulA]), b = sizesOf(operation[MatmulB]);
        if (a[0] != b[0] || a[1] % b[1] || a[3] != b[2] || sizesOf(operation[MatmulC]) != Four{a[0], a[1], a[2], b[3]}) fault("cuDNN: a product's sizes disagree");
    }
    if (operation.kind == Reshape) {
        for (int attribute : {Dimensions, Strides}) {
            const Four x = operation[ReshapeX].get<Four>(attribute);
            if (operation[ReshapeY].get<Four>(attribute) != Four{x[0], x[1], x[3], x[2]}) fault("cuDNN: a reshape is no transposition");
        }
    }
}

void compute(const Descriptor& graph, const Bindings& bindings, bool roundsToTf32, bool wavers) {
    Run run = {bindings, roundsToTf32, wavers};
    for (const Shared& operation : graph.at(Operations).parts) {
        switch (operation->kind) {
            case Pointwise: run.pointwise(*operation); break;
            case Matmul: run.matmul(*operation); break;
            case Reduction: run.reduce(*operation); break;
            case Reshape: run.reshape(*operation); break;
            case Rng: run.draw(*operation); break;
            default: run.convolve(*operation);
        }
    }
}

}  // namespace stand_in::cudnn
