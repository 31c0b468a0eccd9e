// Initialisation, devices, contexts and the names of errors.
#include <cstdio>
#include <cstdlib>

#include "driver.h"

namespace stand_in {

std::atomic<uint64_t> counters[CounterCount];

// A context is the count of its retains.
using Context = std::atomic<int>;
constexpr int mostDevices = 16;
static Context primaryContexts[mostDevices];
static thread_local Context* currentContext;
static std::atomic<bool> initialised;

long long setting(const char* variable, long long otherwise) {
    const char* text = std::getenv(variable);
    if (!text) return otherwise;
    char* end;
    const long long value = std::strtoll(text, &end, 10);
    if (end == text || *end || value < 0) fault("%s must be a whole number, not '%s'", variable, text);
    return value;
}

size_t deviceBytes() { return setting("STAND_IN_MEMORY", 4ll << 30); }
static int deviceCount() { return std::min<long long>(setting("STAND_IN_DEVICES", 1), mostDevices); }
int currentDevice() { return currentContext ? currentContext - primaryContexts : -1; }
static CUresult checkInitialised() { return initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }

static CUresult checkDevice(CUdevice device) {
    TRY(checkInitialised());
    return device >= 0 && device < deviceCount() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult checkContext() {
    TRY(checkInitialised());
    if (!currentContext) return refuse(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    return *currentContext > 0 ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult describeError(CUresult error, bool asName, const char** text) {
#define ERROR(name, description)                      \
    case CUDA_##name:                                 \
        *text = asName ? "CUDA_" #name : description; \
        return CUDA_SUCCESS;
    switch (error) {
        ERROR(SUCCESS, "no error")
        ERROR(ERROR_INVALID_VALUE, "invalid argument")
        ERROR(ERROR_OUT_OF_MEMORY, "out of memory")
        ERROR(ERROR_NOT_INITIALIZED, "the driver is not initialised")
        ERROR(ERROR_STUB_LIBRARY, "the driver is a stub")
        ERROR(ERROR_NO_DEVICE, "there is no CUDA device")
        ERROR(ERROR_INVALID_DEVICE, "invalid device ordinal")
        ERROR(ERROR_INVALID_IMAGE, "invalid kernel image")
        ERROR(ERROR_INVALID_CONTEXT, "invalid context")
        ERROR(ERROR_NO_BINARY_FOR_GPU, "the image is for another architecture")
        ERROR(ERROR_INVALID_HANDLE, "invalid handle")
        ERROR(ERROR_ILLEGAL_STATE, "not allowed in this state")
        ERROR(ERROR_NOT_FOUND, "no such symbol")
        ERROR(ERROR_NOT_READY, "not ready")
        ERROR(ERROR_CONTEXT_IS_DESTROYED, "the context is destroyed")
        ERROR(ERROR_NOT_SUPPORTED, "not supported")
        ERROR(ERROR_SYSTEM_DRIVER_MISMATCH, "the driver's parts are of different versions")
        ERROR(ERROR_STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture")
        ERROR(ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error spoilt the capture")
        ERROR(ERROR_STREAM_CAPTURE_MERGE, "two captures would merge")
        ERROR(ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream")
        ERROR(ERROR_STREAM_CAPTURE_UNJOINED, "a forked stream did not join the capture again")
        ERROR(ERROR_STREAM_CAPTURE_ISOLATION, "a capture would depend on work outside it")
        ERROR(ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread")
        ERROR(ERROR_CAPTURED_EVENT, "the event was last recorded in a capture")
        ERROR(ERROR_UNKNOWN, "unknown error")
        default:
            *text = nullptr;
            return CUDA_ERROR_INVALID_VALUE;
    }
#undef ERROR
}

extern "C" {

void standInCounters(uint64_t* values) {
    for (int index = 0; index < CounterCount; index++) values[index] = counters[index];
}

CUresult cuGetErrorName(CUresult error, const char** name) { return describeError(error, true, name); }
CUresult cuGetErrorString(CUresult error, const char** text) { return describeError(error, false, text); }

CUresult cuInit(unsigned flags) {
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    TRY(CUresult(setting("STAND_IN_INIT_ERROR", 0)));
    if (deviceCount() == 0) return CUDA_ERROR_NO_DEVICE;
    if (!initialised.exchange(true)) catchSignals();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = setting("STAND_IN_DRIVER_VERSION", 13000);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    TRY(checkInitialised());
    *count = deviceCount();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    TRY(checkDevice(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
    TRY(checkDevice(device));
    std::snprintf(name, capacity, "Host stand-in (not a GPU)");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    TRY(checkDevice(device));
#define ATTRIBUTE(name, answer)      \
    case CU_DEVICE_ATTRIBUTE_##name: \
        *value = answer;             \
        return CUDA_SUCCESS;
    switch (attribute) {
        ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, 8)
        ATTRIBUTE(COMPUTE_CAPABILITY_MINOR, 0)
        ATTRIBUTE(MULTIPROCESSOR_COUNT, 4)
        ATTRIBUTE(MEMORY_POOLS_SUPPORTED, 1)
        ATTRIBUTE(WARP_SIZE, 32)
        ATTRIBUTE(MAX_THREADS_PER_BLOCK, largestBlock)
        ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR, 2048)
        ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK, defaultSharedBytes)
        ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, largestSharedBytes)
        ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, largestSharedBytes + 1024)
        ATTRIBUTE(L2_CACHE_SIZE, 40 << 20)
        ATTRIBUTE(CLOCK_RATE, 1000000)
        ATTRIBUTE(MEMORY_CLOCK_RATE, 1000000)
        ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH, 128)
        default:
            return refuse(CUDA_ERROR_INVALID_VALUE, "device attribute %d is not modelled", int(attribute));
    }
#undef ATTRIBUTE
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    TRY(checkDevice(device));
    primaryContexts[device]++;
    *context = reinterpret_cast<CUcontext>(&primaryContexts[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    TRY(checkDevice(device));
    if (primaryContexts[device] == 0) return CUDA_ERROR_INVALID_CONTEXT;
    primaryContexts[device]--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    TRY(checkInitialised());
    auto* context = reinterpret_cast<Context*>(handle);
    if (context && (context < primaryContexts || context >= primaryContexts + mostDevices))
        return CUDA_ERROR_INVALID_CONTEXT;
    currentContext = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    TRY(checkInitialised());
    *context = reinterpret_cast<CUcontext>(currentContext);
    return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
