// Device and pinned memory, and the copies between them.
#include <sys/mman.h>

#include <cstring>
#include <optional>

#include "driver.h"

namespace stand_in {

// No address is used twice, and all but the live ones trap.
constexpr size_t addressSpaceBytes = size_t(1) << 40;
constexpr size_t guardBytes = 16 * pageBytes;
constexpr int pinned = -1;

struct Allocation {
    char* start;
    size_t bytes;
    // A device, or `pinned`.
    int owner;

    char* firstPage() const { return start - uintptr_t(start) % pageBytes; }
    size_t mappedBytes() const { return roundUp(bytes, pageBytes); }

    void open() const {
        if (mprotect(firstPage(), mappedBytes(), PROT_READ | PROT_WRITE)) fault("the host is out of memory");
        std::memset(firstPage(), 0xff, mappedBytes());
    }

    void close() const {
        for (const char* byte = firstPage(); byte < firstPage() + mappedBytes(); byte++) {
            if (byte == start)
                byte += bytes - 1;
            else if (*byte != char(0xff))
                fault("byte %td of an allocation of %zu bytes was written", byte - start, bytes);
        }
        mmap(firstPage(), mappedBytes(), PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }
};

static std::mutex memoryMutex;
// As the host sees them: an allocation is here from the call that makes it to the call that frees it.
static auto& allocations = *new std::map<const char*, Allocation>;
static auto& usedBytes = *new std::map<int, size_t>;

// A device's pool keeps what is freed, unless it is left at its default threshold.
struct Pool {
    uint64_t threshold = 0, idle = 0;
    int device;
};
static auto& pools = *new std::map<int, Pool>;

// Inaccessible addresses for `bytes`, placed as close to the guard after them as `alignment` allows.
static char* reserve(size_t bytes, size_t alignment) {
    static void* const space =
        mmap(nullptr, addressSpaceBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    static std::atomic<size_t> taken;
    const size_t end = taken += guardBytes + roundUp(bytes, pageBytes);
    if (space == MAP_FAILED || end + guardBytes > addressSpaceBytes) fault("out of address space");
    return static_cast<char*>(space) + end - roundUp(bytes, alignment);
}

char* mapGuarded(size_t bytes, size_t alignment) {
    const Allocation allocation = {reserve(bytes, alignment), bytes, pinned};
    allocation.open();
    return allocation.start;
}

char* mapStack(size_t bytes) {
    char* start = reserve(bytes, pageBytes);
    if (mprotect(start, bytes, PROT_READ | PROT_WRITE)) fault("the host is out of memory");
    return start;
}

static std::optional<Allocation> allocate(size_t bytes, int owner) {
    std::lock_guard lock(memoryMutex);
    const size_t capacity = owner == pinned ? addressSpaceBytes / 16 : deviceBytes();
    if (bytes > capacity || usedBytes[owner] + bytes > capacity) return {};
    const Allocation allocation = {reserve(bytes, 16), bytes, owner};
    usedBytes[owner] += bytes;
    pools[owner].idle -= std::min(pools[owner].idle, bytes);
    counters[owner == pinned ? LivePinnedAllocations : LiveAllocations]++;
    return allocations[allocation.start] = allocation;
}

static std::optional<Allocation> release(const void* start, bool isPinned) {
    std::lock_guard lock(memoryMutex);
    const auto found = allocations.find(static_cast<const char*>(start));
    if (found == allocations.end() || (found->second.owner == pinned) != isPinned) return {};
    const Allocation allocation = found->second;
    allocations.erase(found);
    usedBytes[allocation.owner] -= allocation.bytes;
    Pool& pool = pools[allocation.owner];
    pool.idle = std::min(pool.idle + allocation.bytes, pool.threshold);
    counters[isPinned ? LivePinnedAllocations : LiveAllocations]--;
    return allocation;
}

static std::optional<Allocation> allocationAround(const void* address, size_t bytes) {
    std::lock_guard lock(memoryMutex);
    const auto* start = static_cast<const char*>(address);
    const auto after = allocations.upper_bound(start);
    if (after == allocations.begin()) return {};
    const Allocation& allocation = std::prev(after)->second;
    if (bytes > allocation.bytes || size_t(start - allocation.start) > allocation.bytes - bytes) return {};
    return allocation;
}

bool isDeviceRange(const void* start, size_t bytes) {
    const auto allocation = allocationAround(start, bytes);
    return allocation && allocation->owner != pinned;
}

bool isAligned(const void* address, size_t alignment) {
    const auto allocation = allocationAround(address, 0);
    return allocation && (static_cast<const char*>(address) - allocation->start) % alignment == 0;
}

static char* pointerOf(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

static CUresult checkDeviceRange(CUdeviceptr start, size_t bytes, const char* call) {
    TRY(checkContext());
    if (bytes == 0 || isDeviceRange(pointerOf(start), bytes)) return CUDA_SUCCESS;
    return refuse(CUDA_ERROR_INVALID_VALUE, "%s: the %zu bytes at %#llx are not live device memory", call, bytes,
                  start);
}

static CUresult checkHostRange(const void* start, size_t bytes, const char* call, bool& isPinned) {
    isPinned = allocationAround(start, 0).has_value();
    if (start && !isDeviceRange(start, 0) && (!isPinned || allocationAround(start, bytes))) return CUDA_SUCCESS;
    return refuse(CUDA_ERROR_INVALID_VALUE, "%s: the %zu bytes at %p are not host memory", call, bytes, start);
}

extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    TRY(checkContext());
    std::lock_guard lock(memoryMutex);
    *total = deviceBytes() + setting("STAND_IN_MEMORY_OF_OTHERS", 0);
    *free = deviceBytes() - usedBytes[currentDevice()] - pools[currentDevice()].idle;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
    std::lock_guard lock(memoryMutex);
    pools[device].device = device;
    *pool = reinterpret_cast<CUmemoryPool>(&pools[device]);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return CUDA_ERROR_INVALID_VALUE;
    reinterpret_cast<Pool*>(pool)->threshold = *static_cast<uint64_t*>(value);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
    std::lock_guard lock(memoryMutex);
    const Pool& pool = *reinterpret_cast<Pool*>(handle);
    if (attribute != CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT && attribute != CU_MEMPOOL_ATTR_USED_MEM_CURRENT) return CUDA_ERROR_INVALID_VALUE;
    *static_cast<uint64_t*>(value) = usedBytes[pool.device] + (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT ? pool.idle : 0);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t) {
    std::lock_guard lock(memoryMutex);
    reinterpret_cast<Pool*>(pool)->idle = 0;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    TRY(checkNotCaptured(stream, __func__));
    TRY(checkOutsideCapture(__func__));
    *address = 0;
    if (bytes == 0) return CUDA_SUCCESS;
    const auto allocation = allocate(bytes, currentDevice());
    if (!allocation) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = CUdeviceptr(allocation->start);
    return submit(stream, {__func__, [allocation] { allocation->open(); }});
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    TRY(checkNotCaptured(stream, __func__));
    TRY(checkOutsideCapture(__func__));
    if (!address) return CUDA_SUCCESS;
    const auto allocation = release(pointerOf(address), false);
    if (!allocation) return refuse(CUDA_ERROR_INVALID_VALUE, "%s: %#llx is not a live allocation", __func__, address);
    return submit(stream, {__func__, [allocation] { allocation->close(); }});
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    TRY(checkOutsideCapture(__func__));
    *address = nullptr;
    if (bytes == 0) return CUDA_SUCCESS;
    const auto allocation = allocate(bytes, pinned);
    if (!allocation) return CUDA_ERROR_OUT_OF_MEMORY;
    allocation->open();
    *address = allocation->start;
    return CUDA_SUCCESS;
}

// The documentation promises no wait, so a copy that is still queued traps when it runs.
CUresult cuMemFreeHost(void* address) {
    TRY(checkOutsideCapture(__func__));
    if (!address) return CUDA_SUCCESS;
    const auto allocation = release(address, true);
    if (!allocation) return refuse(CUDA_ERROR_INVALID_VALUE, "%s: %p is not a live allocation", __func__, address);
    allocation->close();
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
    TRY(checkDeviceRange(target, bytes, __func__));
    if (bytes == 0) return CUDA_SUCCESS;
    bool isPinned;
    TRY(checkHostRange(source, bytes, __func__, isPinned));
    if (isPinned) return submit(stream, {__func__, [=] { std::memcpy(pointerOf(target), source, bytes); }});
    TRY(checkNotCaptured(stream, "a copy from pageable memory"));
    // Pageable memory is staged before the call returns.
    const auto staged = std::make_shared<std::string>(static_cast<const char*>(source), bytes);
    return submit(stream, {__func__, [=] { std::memcpy(pointerOf(target), staged->data(), bytes); }});
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
    TRY(checkDeviceRange(source, bytes, __func__));
    if (bytes == 0) return CUDA_SUCCESS;
    bool isPinned;
    TRY(checkHostRange(target, bytes, __func__, isPinned));
    if (!isPinned) {
        TRY(checkNotCaptured(stream, "a copy to pageable memory"));
        TRY(checkOutsideCapture("a copy to pageable memory"));
    }
    TRY(submit(stream, {__func__, [=] { std::memcpy(target, pointerOf(source), bytes); }}, CopiesToHost));
    return isPinned ? CUDA_SUCCESS : cuStreamSynchronize(stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
    TRY(checkDeviceRange(target, bytes, __func__));
    TRY(checkDeviceRange(source, bytes, __func__));
    if (bytes == 0) return CUDA_SUCCESS;
    if (target < source + bytes && source < target + bytes)
        return refuse(CUDA_ERROR_INVALID_VALUE, "%s: the ranges overlap", __func__);
    return submit(stream, {__func__, [=] { std::memcpy(pointerOf(target), pointerOf(source), bytes); }});
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream stream) {
    TRY(checkDeviceRange(target, bytes, __func__));
    if (bytes == 0) return CUDA_SUCCESS;
    return submit(stream, {__func__, [=] { std::memset(pointerOf(target), value, bytes); }});
}

}  // extern "C"
}  // namespace stand_in
