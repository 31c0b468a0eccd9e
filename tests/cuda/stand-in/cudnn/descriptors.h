// A descriptor of cuDNN's graph interface, and the numbers of what is modelled.
#pragma once

#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "../numbers.h"
#include "../stand_in.h"

namespace stand_in::cudnn {

enum Status { Success = 0, NotInitialized = 1001, BadParam = 2000, NotSupported = 3000, ExecutionFailed = 5000 };
enum DataType { Float = 0, Int32 = 4, Bfloat16 = 9, Int64 = 10, Boolean = 11 };
enum AttributeType { HandleType = 0, FlagType = 2, IntegerType = 3, DoubleType = 5, PointerType = 6, DescriptorType = 15 };

enum Kind {
    Engine = 2, Configuration = 3, Heuristic = 4, Plan = 5, ConvolutionForward = 10, ConvolutionFilter = 11, ConvolutionData = 12,
    Pointwise = 13, OperationGraph = 15, VariantPack = 16, Matmul = 19, Reduction = 22, Reshape = 31, Rng = 33,
};

enum Attribute {
    PointwiseMode = 0, PointwiseAxis = 9,
    ConvolutionMode = 101, Dilations = 102, FilterStrides = 103, PostPaddings = 104, PrePaddings = 105,
    HeuristicGraph = 201, HeuristicResults = 202, ConfigurationEngine = 300, PlanConfiguration = 401, PlanWorkspace = 402,
    PointwiseFunction = 750, PointwiseX = 751, PointwiseB = 752, PointwiseY = 753, PointwiseT = 758, Operations = 801,
    Alignment = 900, ElementType = 901, Dimensions = 902, Strides = 903, Id = 906, IsVirtual = 907, IsByValue = 908,
    PackIds = 1000, PackPointers = 1001, PackWorkspace = 1003, NumericalNotes = 1303,
    MatmulA = 1520, MatmulB = 1521, MatmulC = 1522, ReductionOperator = 1600, ReductionX = 1610, ReductionY = 1611, ReductionFunction = 1612,
    ReshapeX = 2200, ReshapeY = 2201, BernoulliProbability = 2305, RngY = 2310, RngSeed = 2311, RngFunction = 2312, RngOffset = 2313,
};

struct Descriptor;
using Shared = std::shared_ptr<Descriptor>;
using Four = std::array<int64_t, 4>;

struct Descriptor {
    struct Value {
        int type;
        int64_t count;
        std::vector<char> bytes;
        std::vector<Shared> parts;
    };

    int kind;
    std::map<int, Value> values = {};
    bool isFinished = false;
    // Of an engine or a configuration: the graph, and which of its engines this is.
    Shared graph = {};
    int engine = 0;

    const Value& at(int attribute) const {
        if (!values.count(attribute)) fault("cuDNN: a descriptor of the kind %d lacks the attribute %d", kind, attribute);
        return values.at(attribute);
    }

    template <class T> T get(int attribute) const {
        if (at(attribute).bytes.size() != sizeof(T)) fault("cuDNN: the attribute %d has another size than %zu", attribute, sizeof(T));
        T value;
        std::memcpy(&value, at(attribute).bytes.data(), sizeof value);
        return value;
    }

    const Descriptor& operator[](int attribute) const { return *at(attribute).parts.at(0); }
};

// The addresses of a run, by their tensors' ids. Those of the host's numbers have been read.
struct Bindings {
    std::map<int64_t, void*> addresses;
    std::map<int64_t, float> numbers;
};

// Aborts unless the operation keeps to cuDNN's rules. A refusal would go unnoticed, since callers fall back.
void checkOperation(const Descriptor& operation);

// Computes a graph's operations by their definitions. It may round operands to TF32, and may sum in changing orders.
void compute(const Descriptor& graph, const Bindings& bindings, bool roundsToTf32, bool wavers);

}  // namespace stand_in::cudnn
