// Reports faults: those that the stand-in finds, those that the processor traps, and those that UBSan's checks find.
#include <signal.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "driver.h"

namespace stand_in {

thread_local const char* runningWork;
thread_local bool runningKernel;

// Formats on the stack and writes once, as it may run in a signal handler.
static void printLine(const char* prefix, const char* format, va_list values) {
    char text[512], line[800];
    std::vsnprintf(text, sizeof text, format, values);
    const int length = std::snprintf(line, sizeof line, "stand-in: %.256s%s\n", prefix, text);
    if (write(STDERR_FILENO, line, length) < 0) std::abort();
}

void explain(const char* format, ...) {
    va_list values;
    va_start(values, format);
    printLine("", format, values);
    va_end(values);
}

void fault(const char* format, ...) {
    char place[256] = "fault: ";
    if (runningKernel) {
        std::snprintf(place, sizeof place, "fault in kernel %s, block (%u, %u, %u), thread (%u, %u, %u): ", runningWork,
                      blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
    } else if (runningWork) {
        std::snprintf(place, sizeof place, "fault in %s: ", runningWork);
    }
    va_list values;
    va_start(values, format);
    printLine(place, format, values);
    va_end(values);
    std::abort();
}

static struct sigaction earlierActions[NSIG];

static void onSignal(int signal, siginfo_t* details, void*) {
    if (!runningWork) {
        // Not ours: the instruction traps again on return, into the earlier handler.
        sigaction(signal, &earlierActions[signal], nullptr);
        return;
    }
    if (signal == SIGFPE) fault("integer division by zero");
    fault("illegal address %p: out of bounds, or not allocated at this point in stream order", details->si_addr);
}

void catchSignals() {
    struct sigaction action = {};
    action.sa_sigaction = onSignal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int signal : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(signal, &action, &earlierActions[signal]);
}

void widenSignalStack() {
    thread_local std::vector<char> memory;
    if (!memory.empty()) return;
    memory.resize(1 << 16);
    const stack_t stack = {memory.data(), 0, memory.size()};
    sigaltstack(&stack, nullptr);
}

// How the description of each of UBSan's checks begins.
struct SourceLocation {
    const char* file;
    unsigned line, column;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* check, void* address) {
    const auto* place = static_cast<SourceLocation*>(check);
    fault("misaligned address %p at %s:%u", address, place->file, place->line);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void* check, void* index) {
    const auto* place = static_cast<SourceLocation*>(check);
    fault("index %d is out of bounds at %s:%u", int(intptr_t(index)), place->file, place->line);
}

}  // namespace stand_in
