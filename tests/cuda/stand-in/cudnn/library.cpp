// libcudnn 9: the graph interface. Whether cuDNN itself has an engine for a graph is for `ask_cudnn.py` to find out.
#include <string>

#include "../records.h"
#include "descriptors.h"

using namespace stand_in;
using namespace stand_in::cudnn;

namespace {

// The heuristics suggest these in this order, so that a caller who takes the first without looking is found out.
enum EngineKind { Wavering, Unfinishable, Greedy, WithTensorCores, Exact, EngineCount };
constexpr int tensorCoreNote = 0, nondeterministicNote = 4;

struct Handle {
    CUstream stream = nullptr;
};

bool isAttention(const Descriptor& graph) { return graph.at(Operations).parts.size() > 1; }

// Attention has no limit on its workspace, since its fallback is far slower.
int64_t workspaceOf(const Descriptor& configuration) {
    return configuration.engine == Greedy && !isAttention(*configuration.graph) ? int64_t(1) << 50 : 1000;
}

template <class Visit> void eachPart(const Descriptor& whole, Visit visit) {
    for (const auto& [attribute, value] : whole.values) {
        for (const Shared& part : value.parts) eachPart(*part, visit);
    }
    visit(whole);
}

// Writes a line for each descriptor, after those that it refers to: its kind, and each attribute's number, type, count and value.
void record(const Descriptor& graph, const std::string& folder) {
    std::map<const Descriptor*, size_t> lines;
    std::string text;
    eachPart(graph, [&](const Descriptor& part) {
        if (!lines.emplace(&part, lines.size()).second) return;
        text += std::to_string(part.kind);
        for (const auto& [attribute, value] : part.values) {
            if (value.type == HandleType) continue;
            text += " " + std::to_string(attribute) + ":" + std::to_string(value.type) + ":" + std::to_string(value.count);
            for (const Shared& other : value.parts) text += ":" + std::to_string(lines.at(other.get()));
            for (unsigned char byte : value.bytes) text += ":" + std::to_string(byte);
        }
        text += "\n";
    });
    writeFile(folder + "/" + hashOf(text) + ".graph", text);
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return 91900; }
size_t cudnnGetCudartVersion() { return isAsked("STAND_IN_CUDNN_OF_CUDA_11") ? 11080 : 13000; }
const char* cudnnGetErrorString(Status status) { return status == NotSupported ? "CUDNN_STATUS_NOT_SUPPORTED" : "the stand-in's refusal"; }
void cudnnGetLastErrorString(char* text, size_t) { *text = 0; }

Status cudnnCreate(Handle** handle) { return checkOutsideCapture(__func__) ? NotInitialized : (*handle = new Handle, Success); }
Status cudnnDestroy(Handle* handle) { return delete handle, Success; }
Status cudnnSetStream(Handle* handle, CUstream stream) { return handle->stream = stream, Success; }
Status cudnnBackendCreateDescriptor(int kind, Shared** made) { return *made = new Shared(new Descriptor{kind}), Success; }
Status cudnnBackendDestroyDescriptor(Shared* own) { return delete own, Success; }

Status cudnnBackendSetAttribute(Shared* own, int attribute, int type, int64_t count, const void* values) {
    if ((*own)->isFinished) fault("cuDNN: a finished descriptor is changed");
    Descriptor::Value& value = (*own)->values[attribute] = {type, count, {}, {}};
    for (int64_t at = 0; type == DescriptorType && at < count; at++) {
        value.parts.push_back(*static_cast<Shared* const*>(values)[at]);
        if (!value.parts.back()->isFinished) fault("cuDNN: the attribute %d is given a descriptor that is not finished", attribute);
    }
    const size_t each = type == FlagType ? 1 : type == HandleType || type == IntegerType || type == DoubleType || type == PointerType ? 8 : 4;
    if (type != DescriptorType) value.bytes.assign(static_cast<const char*>(values), static_cast<const char*>(values) + count * each);
    return Success;
}

Status cudnnBackendFinalize(Shared* handle) {
    Descriptor& own = **handle;
    checkOperation(own);
    if (own.kind == OperationGraph && isAsked("STAND_IN_CUDNN_GRAPHS")) record(own, std::getenv("STAND_IN_CUDNN_GRAPHS"));
    if (own.kind == Plan && (checkOutsideCapture(__func__) || own[PlanConfiguration].engine == Unfinishable)) return NotSupported;
    return own.isFinished = true, Success;
}

Status cudnnBackendGetAttribute(Shared* handle, int attribute, int, int64_t room, int64_t* count, void* values) {
    const Descriptor& own = **handle;
    const auto fill = [&](int64_t at, Shared graph, int engine) {
        Descriptor& blank = **static_cast<Shared**>(values)[at];
        blank.graph = graph, blank.engine = engine, blank.isFinished = true;
    };
    if (!own.isFinished) fault("cuDNN: a descriptor is read before it is finished");
    *count = 1;
    switch (attribute) {
        case HeuristicResults:
            *count = isAsked("STAND_IN_REFUSE_GRAPHS") ? 0 : std::min<int64_t>(room == 0 ? INT64_MAX : room, EngineCount);
            for (int engine = 0; room > 0 && engine < *count; engine++) fill(engine, own.at(HeuristicGraph).parts[0], engine);
            return Success;
        case ConfigurationEngine: return fill(0, own.graph, own.engine), Success;
        case PlanWorkspace: return *static_cast<int64_t*>(values) = workspaceOf(own[PlanConfiguration]), Success;
        case NumericalNotes:
            *count = own.engine == Wavering || own.engine == WithTensorCores;
            return *static_cast<int*>(values) = own.engine == Wavering ? nondeterministicNote : tensorCoreNote, Success;
        default: fault("cuDNN: reading the attribute %d is not modelled", attribute);
    }
}

Status cudnnBackendExecute(Handle* handle, Shared* plan, Shared* packHandle) {
    const Descriptor &configuration = (**plan)[PlanConfiguration], &pack = **packHandle;
    std::map<int64_t, void*> given;
    for (int64_t at = 0; at < pack.at(PackIds).count; at++) {
        given[reinterpret_cast<const int64_t*>(pack.at(PackIds).bytes.data())[at]] = reinterpret_cast<void* const*>(pack.at(PackPointers).bytes.data())[at];
    }
    Bindings bindings;
    eachPart(*configuration.graph, [&](const Descriptor& tensor) {
        if (!tensor.values.count(Id) || tensor.get<bool>(IsVirtual)) return;
        const auto id = tensor.get<int64_t>(Id);
        if (!given.count(id)) fault("cuDNN: no address is given for the tensor %ld", id);
        if (tensor.get<bool>(IsByValue)) {
            if (isDeviceRange(given[id], 0)) fault("cuDNN: a number that is passed by value must be on the host");
            bindings.numbers[id] = *static_cast<float*>(given[id]);
            return;
        }
        int64_t span = 1, type = tensor.get<int>(ElementType);
        for (int axis = 0; axis < 4; axis++) span += (tensor.get<Four>(Dimensions)[axis] - 1) * tensor.get<Four>(Strides)[axis];
        if (!isDeviceRange(given[id], span * (type == Bfloat16 ? 2 : type == Int64 ? 8 : 4)) || !isAligned(given[id], tensor.get<int64_t>(Alignment))) {
            fault("cuDNN: the tensor %ld is not aligned as it was declared, or not inside one device allocation", id);
        }
        bindings.addresses[id] = given[id];
    });
    void* workspace = pack.get<void*>(PackWorkspace);
    const int64_t needed = workspaceOf(configuration);
    if (!isDeviceRange(workspace, needed) || !isAligned(workspace, 16)) return refuse(BadParam, "cuDNN: it needs an aligned workspace of %ld bytes", needed);
    const auto work = [=, graph = configuration.graph, engine = configuration.engine] {
        // Spoiling the workspace before and after shows any operand that shares it.
        std::memset(workspace, 0xff, needed);
        compute(*graph, bindings, engine == WithTensorCores, engine == Wavering);
        std::memset(workspace, 0xff, needed);
    };
    return enqueue(handle->stream, __func__, work) ? ExecutionFailed : Success;
}

}  // extern "C"
