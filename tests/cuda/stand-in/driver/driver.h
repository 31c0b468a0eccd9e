// What the parts of the driver's stand-in share.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "../module/runtime.h"
#include "../stand_in.h"

#define TRY(call) \
    if (CUresult status = (call)) return status

namespace stand_in {

constexpr size_t pageBytes = 4096;
// The limits of compute capability 8.0.
constexpr size_t defaultSharedBytes = 48 << 10, largestSharedBytes = 163 << 10;
constexpr unsigned largestBlock = 1024;

constexpr size_t roundUp(size_t value, size_t step) { return (value + step - 1) / step * step; }

// Objects by handle. No handle is used twice, so a destroyed one is always refused.
template <class Handle, class Object>
class Handles {
    std::mutex mutex;
    std::map<Handle, std::shared_ptr<Object>> objects;

    static Handles& table() {
        // Never destroyed, like all of the driver's state: other threads may still call while the process exits.
        static Handles* table = new Handles;
        return *table;
    }

public:
    static Handle add(std::shared_ptr<Object> object) {
        static std::atomic<uintptr_t> next = 0x1000;
        const auto handle = reinterpret_cast<Handle>(next += 16);
        std::lock_guard lock(table().mutex);
        table().objects[handle] = std::move(object);
        return handle;
    }

    static std::shared_ptr<Object> find(Handle handle) {
        std::lock_guard lock(table().mutex);
        const auto found = table().objects.find(handle);
        return found == table().objects.end() ? nullptr : found->second;
    }

    static CUresult remove(Handle handle) {
        std::lock_guard lock(table().mutex);
        return table().objects.erase(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
    }

    static std::vector<std::shared_ptr<Object>> all() {
        std::lock_guard lock(table().mutex);
        std::vector<std::shared_ptr<Object>> all;
        for (const auto& [handle, object] : table().objects) all.push_back(object);
        return all;
    }
};

// faults.cpp
// The name of the work that this thread is running, if any.
extern thread_local const char* runningWork;
extern thread_local bool runningKernel;
void catchSignals();
// Call it on each thread that runs work. The stack that Rust gives a signal handler is too small to print a fault on.
void widenSignalStack();

// device.cpp
extern std::atomic<uint64_t> counters[CounterCount];
long long setting(const char* variable, long long otherwise);
size_t deviceBytes();
CUresult checkContext();

// streams.cpp
struct Work {
    const char* name;
    std::function<void()> run;
};
// `counter` counts the work unless it is captured.
CUresult submit(CUstream stream, Work work, Counter counter = CounterCount);
// For a call that a capture cannot hold: fails and spoils the capture if `stream` is in one.
CUresult checkNotCaptured(CUstream stream, const char* call);
void finishDevice(int device);

// memory.cpp
// Untouched pages between two guards.
char* mapStack(size_t bytes);

// fibers.cpp
void runGrid(const Entry& entry, void* const* arguments, uint3 grid, uint3 block, size_t sharedBytes, unsigned turn);

// translate.cpp
std::string translate(std::string source);

// compile.cpp
void* compileAndLoad(const std::string& source, const std::vector<std::string>& kernels);

}  // namespace stand_in
