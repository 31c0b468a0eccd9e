// Lazy streams: work runs only when something waits for it, so a missing dependency shows as stale or NaN data.
#include "streams.h"

#include <condition_variable>
#include <utility>

namespace stand_in {

using Streams = Handles<CUstream, Stream>;

std::mutex orderMutex;
thread_local std::vector<std::shared_ptr<Capture>> threadCaptures;
static auto& workFinished = *new std::condition_variable;

CUresult findStream(CUstream handle, std::shared_ptr<Stream>& stream) {
    TRY(checkContext());
    if (!handle) return refuse(CUDA_ERROR_NOT_SUPPORTED, "the default stream is not modelled");
    stream = Streams::find(handle);
    if (!stream) return refuse(CUDA_ERROR_INVALID_HANDLE, "the stream does not exist");
    if (stream->device != currentDevice()) return refuse(CUDA_ERROR_INVALID_HANDLE, "the stream is of another context");
    return CUDA_SUCCESS;
}

Point append(const std::shared_ptr<Stream>& stream, Work work) {
    stream->queue.push_back(std::move(work));
    return {stream, ++stream->submitted};
}

void reach(const Point& point) {
    std::unique_lock lock(orderMutex);
    Stream* stream = point.stream.get();
    while (stream && stream->finished < point.position) {
        if (stream->running) {
            workFinished.wait(lock);
            continue;
        }
        const Work work = std::move(stream->queue.front());
        stream->queue.pop_front();
        stream->running = true;
        lock.unlock();
        widenSignalStack();
        const char* outer = std::exchange(runningWork, work.name);
        work.run();
        runningWork = outer;
        lock.lock();
        stream->running = false;
        stream->finished++;
        workFinished.notify_all();
    }
}

static void finish(const std::shared_ptr<Stream>& stream) {
    std::unique_lock lock(orderMutex);
    const Point end = {stream, stream->submitted};
    lock.unlock();
    reach(end);
}

void finishDevice(int device) {
    for (const auto& stream : Streams::all()) {
        if (stream->device == device) finish(stream);
    }
}

CUresult submit(CUstream handle, Work work, Counter counter) {
    std::shared_ptr<Stream> stream;
    TRY(findStream(handle, stream));
    std::lock_guard lock(orderMutex);
    if (stream->capture) {
        if (stream->capture->spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        stream->capture->nodes.push_back(std::move(work));
        stream->clock[stream.get()]++;
    } else {
        append(stream, std::move(work));
        if (counter != CounterCount) counters[counter]++;
    }
    return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, const char* name, std::function<void()> work) {
    return submit(stream, {name, std::move(work)}, LibraryCalls);
}

bool isCapturing(CUstream handle) {
    const auto stream = Streams::find(handle);
    std::lock_guard lock(orderMutex);
    return stream && stream->capture;
}

CUresult checkNotCaptured(CUstream handle, const char* call) {
    std::shared_ptr<Stream> stream;
    TRY(findStream(handle, stream));
    std::lock_guard lock(orderMutex);
    if (!stream->capture) return CUDA_SUCCESS;
    stream->capture->spoilt = true;
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "%s on a capturing stream", call);
}

CUresult checkOutsideCapture(const char* call) {
    TRY(checkContext());
    if (threadCaptures.empty()) return CUDA_SUCCESS;
    std::lock_guard lock(orderMutex);
    for (const auto& capture : threadCaptures) capture->spoilt = true;
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "%s on a thread that is capturing", call);
}

extern "C" {

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
    TRY(checkContext());
    if (flags > CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    const auto stream = std::make_shared<Stream>();
    stream->device = currentDevice();
    *handle = Streams::add(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
    TRY(checkNotCaptured(handle, __func__));
    // The work of a destroyed stream still completes.
    finish(Streams::find(handle));
    return Streams::remove(handle);
}

CUresult cuStreamSynchronize(CUstream handle) {
    TRY(checkNotCaptured(handle, __func__));
    TRY(checkOutsideCapture(__func__));
    counters[StreamWaits]++;
    finish(Streams::find(handle));
    return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
