// libnccl: sums and broadcasts between the processes of one machine, through a file that they all map.
//
// A collective is queued on its stream like any other work, so it shows a missing event as stale data. It aborts if the
// ranks disagree on what it is, or if its memory is not the device's. `.ci/mpi` builds it.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "../stand_in.h"

using namespace stand_in;

namespace {

enum Status { Success = 0, UnhandledCudaError = 1, SystemError = 2, InvalidArgument = 4, InvalidUsage = 5, RemoteError = 6 };
enum Type { Uint8 = 1, Float32 = 7, Float64 = 8 };
constexpr int sum = 0, noRoot = -1, mostRanks = 8;
constexpr size_t chunkBytes = 1 << 16;

struct Name {
    char path[128];
};

struct Call {
    const char* from;
    char* to;
    size_t bytes;
    int type, root;
};

// A new file is all zeros.
struct Shared {
    struct Seat {
        std::atomic<uint64_t> arrivals;
        int device;
        Call call;
        alignas(8) char bytes[chunkBytes];
    } seats[mostRanks];
};

struct Communicator {
    Shared* shared;
    int rank, count, device;
    // The stream of the latest collective, and how many have been queued and have not begun.
    std::atomic<CUstream> stream{nullptr};
    std::atomic<int> queued{0};

    Shared::Seat& seat(int other) const { return shared->seats[other]; }

    void meet() const {
        const uint64_t arrivals = ++seat(rank).arrivals;
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
        for (int other = 0; other < count; other++) {
            while (seat(other).arrivals < arrivals) {
                if (std::chrono::steady_clock::now() > deadline) fault("rank %d never came to a collective", other);
                usleep(20);
            }
        }
    }

    template <class T>
    void add(char* to, size_t bytes) const {
        for (size_t at = 0; at < bytes / sizeof(T); at++) {
            T total = 0;
            for (int other = 0; other < count; other++) total += reinterpret_cast<const T*>(seat(other).bytes)[at];
            reinterpret_cast<T*>(to)[at] = total;
        }
    }

    void run(const Call& call) const {
        const bool receives = call.type == Uint8 || call.root == noRoot || call.root == rank;
        if (!isDeviceRange(call.from, call.bytes) || (receives && !isDeviceRange(call.to, call.bytes))) fault("not device memory");
        seat(rank).call = call;
        for (size_t done = 0; done < call.bytes; done += chunkBytes) {
            const size_t bytes = std::min(chunkBytes, call.bytes - done);
            std::memcpy(seat(rank).bytes, call.from + done, bytes);
            meet();
            for (int other = 0; other < count; other++) {
                const Call& theirs = seat(other).call;
                if (theirs.bytes != call.bytes || theirs.type != call.type || theirs.root != call.root) {
                    fault("the ranks %d and %d are in different collectives", rank, other);
                }
            }
            if (call.type == Uint8) {
                std::memcpy(call.to + done, seat(call.root).bytes, bytes);
            } else if (call.type == Float32) {
                if (receives) add<float>(call.to + done, bytes);
            } else {
                add<double>(call.to + done, bytes);
            }
            meet();
        }
    }

    // A GPU runs its work whether or not its host waits, and these streams do not. So this waits in the host's place
    // whenever another rank does.
    void keepUp(CUcontext context) const {
        cuCtxSetCurrent(context);
        for (;; usleep(2000)) {
            const auto isAhead = [&](const Shared::Seat& other) { return other.arrivals > seat(rank).arrivals; };
            if (queued > 0 && std::any_of(shared->seats, shared->seats + count, isAhead)) cuStreamSynchronize(stream);
        }
    }
};

struct Pending {
    Communicator* communicator;
    CUstream stream;
    Call call;
};

// Nothing is queued until the outermost group ends.
thread_local int depth = 0;
thread_local std::vector<Pending> pending;

// Whether this rank's collectives are to behave as if another had been lost: NCCL may know of that, or only wait.
bool isLost(const char* how) {
    const char* asked = std::getenv("STAND_IN_LOST_PEER");
    return asked && std::strcmp(asked, how) == 0;
}

Status flush() {
    for (const Pending& each : std::exchange(pending, {})) {
        const auto work = [each] {
            each.communicator->queued--;
            while (isLost("silent")) sleep(1);
            each.communicator->run(each.call);
        };
        // A look at an event runs one piece of work, so this makes the first look find the collective unfinished.
        for (int piece = 0; piece < 1000 && isLost("reported"); piece++) enqueue(each.stream, "a wait for a lost peer", [] {});
        each.communicator->stream = each.stream;
        if (enqueue(each.stream, "an NCCL collective", work) != CUDA_SUCCESS) return UnhandledCudaError;
        each.communicator->queued++;
    }
    return Success;
}

Status submit(Communicator* communicator, CUstream stream, const Call& call) {
    if (currentDevice() != communicator->device) return refuse(InvalidUsage, "the communicator is of another device");
    // NCCL allows that only if all ranks capture, which nothing here could check.
    if (isCapturing(stream)) return refuse(InvalidUsage, "a collective is being captured");
    pending.push_back({communicator, stream, call});
    return depth > 0 ? Success : flush();
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(int status) { return status == RemoteError ? "remote process exited" : "see the stand-in's message"; }

Status ncclCommGetAsyncError(Communicator*, Status* state) {
    *state = isLost("reported") ? RemoteError : Success;
    return Success;
}

Status ncclCommAbort(Communicator*) { return Success; }

Status ncclGetUniqueId(Name* name) {
    std::snprintf(name->path, sizeof name->path, "/slotgrad-nccl-%d-%u", getpid(), std::random_device()());
    return Success;
}

Status ncclCommInitRank(Communicator** made, int count, Name name, int rank) {
    if (rank < 0 || rank >= count || count > mostRanks) return refuse(InvalidArgument, "rank %d of %d", rank, count);
    CUcontext context = nullptr;
    if (checkOutsideCapture(__func__) != CUDA_SUCCESS || cuCtxGetCurrent(&context) != CUDA_SUCCESS) return UnhandledCudaError;
    const int file = shm_open(name.path, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof(Shared)) != 0) return refuse(SystemError, "that is no name of a group");
    void* shared = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared == MAP_FAILED) return SystemError;
    auto* communicator = new Communicator{static_cast<Shared*>(shared), rank, count, currentDevice()};
    communicator->seat(rank).device = communicator->device;
    communicator->meet();
    if (rank == 0) shm_unlink(name.path);
    for (int first = 0; first < count; first++) {
        for (int second = 0; second < first; second++) {
            if (communicator->seat(first).device == communicator->seat(second).device) {
                return refuse(InvalidUsage, "the ranks %d and %d have the same GPU", second, first);
            }
        }
    }
    std::thread([communicator, context] { communicator->keepUp(context); }).detach();
    *made = communicator;
    return Success;
}

Status ncclGroupStart() {
    depth++;
    return Success;
}

Status ncclGroupEnd() {
    if (depth == 0) return refuse(InvalidUsage, "no group has been started");
    return --depth > 0 ? Success : flush();
}

Status ncclAllReduce(const char* from, char* to, size_t count, int type, int operation, Communicator* communicator,
                     CUstream stream) {
    const size_t each = type == Float32 ? 4 : 8;
    if (operation != sum || (type != Float32 && type != Float64)) return refuse(InvalidArgument, "only floats are summed");
    if (!isAligned(from, each) || !isAligned(to, each)) return refuse(InvalidArgument, "a sum is misaligned");
    return submit(communicator, stream, {from, to, count * each, type, noRoot});
}

Status ncclReduce(const char* from, char* to, size_t count, int type, int operation, int root, Communicator* communicator,
                  CUstream stream) {
    if (operation != sum || type != Float32) return refuse(InvalidArgument, "only floats are summed");
    if (!isAligned(from, 4) || !isAligned(to, 4)) return refuse(InvalidArgument, "a sum is misaligned");
    if (root < 0 || root >= communicator->count) return refuse(InvalidArgument, "there is no rank %d", root);
    return submit(communicator, stream, {from, to, count * 4, type, root});
}

Status ncclBroadcast(const char* from, char* to, size_t count, int type, int root, Communicator* communicator,
                     CUstream stream) {
    if (type != Uint8) return refuse(InvalidArgument, "only bytes are broadcast");
    if (root < 0 || root >= communicator->count) return refuse(InvalidArgument, "there is no rank %d", root);
    return submit(communicator, stream, {from, to, count, type, root});
}

}  // extern "C"
