// What the stand-in for libcuda offers to the stand-ins for other libraries, and to tests.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>

namespace stand_in {

// Queues `work`, or adds it to the graph that `stream` is capturing, so it may run late, many times, and on any thread.
// It runs under no lock, so it may wait for another device's work. `name` must live for ever; faults are reported under
// it.
CUresult enqueue(CUstream stream, const char* name, std::function<void()> work);

// Whether the range lies inside one live device allocation.
bool isDeviceRange(const void* start, size_t bytes);

// Whether a device address would be a multiple of `alignment` on hardware, where allocations start at multiples of 256.
bool isAligned(const void* address, size_t alignment);

bool isCapturing(CUstream stream);

// The device of this thread's context, or -1 if it has none.
int currentDevice();

// For a call that allocates or waits: fails without a context, and fails and spoils the capture if this thread has
// begun one.
CUresult checkOutsideCapture(const char* call);

// Whether the environment has this variable.
inline bool isAsked(const char* variable) { return std::getenv(variable) != nullptr; }

// Prints a line on standard error.
[[gnu::format(printf, 1, 2)]] void explain(const char* format, ...);

// Explains why a call is refused, and returns its status.
template <class Status, class... Values>
Status refuse(Status status, const char* format, Values... values) {
    explain(format, values...);
    return status;
}

// Prints what went wrong and in which kernel or call, and aborts the process.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

enum Counter {
    KernelLaunches,  // Made directly: neither captured nor replayed.
    GraphLaunches,
    StreamWaits,   // cuStreamSynchronize, and copies to pageable memory, which wait as well.
    EventWaits,    // cuEventSynchronize.
    CopiesToHost,  // Made directly.
    LiveAllocations,
    LivePinnedAllocations,
    LibraryCalls,  // Work that other libraries queued directly.
    CounterCount,
};

}  // namespace stand_in

// Writes the process's eight counters, in the order of `Counter`.
extern "C" void standInCounters(uint64_t* counters);
