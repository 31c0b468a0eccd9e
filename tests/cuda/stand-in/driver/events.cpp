// Events: waits between streams, waits by the host, and timing.
#include <chrono>

#include "streams.h"

namespace stand_in {

using Time = std::chrono::steady_clock::time_point;

// The latest record of an event: at a point of a stream, or in a capture.
struct Record {
    Point point;
    std::shared_ptr<Time> time;
    std::shared_ptr<Capture> capture;
    Clock clock;

    bool isComplete() const {
        std::lock_guard lock(orderMutex);
        return !point.stream || point.stream->finished >= point.position;
    }
};

struct Event {
    int device;
    bool timed;
    Record record;
};

using Events = Handles<CUevent, Event>;

// The record of an event that the host asks about.
static CUresult findRecord(CUevent handle, Record& record) {
    const auto event = Events::find(handle);
    if (!event) return CUDA_ERROR_INVALID_HANDLE;
    std::lock_guard lock(orderMutex);
    record = event->record;
    if (!record.capture) return CUDA_SUCCESS;
    record.capture->spoilt = true;
    return refuse(CUDA_ERROR_CAPTURED_EVENT, "the host cannot ask about an event that was recorded in a capture");
}

static CUresult waitInCapture(const std::shared_ptr<Stream>& stream, const Record& record) {
    if (!record.capture) {
        stream->capture->spoilt = true;
        return refuse(CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                      "a capturing stream waits for an event from outside the capture");
    }
    if (record.capture->ended)
        return refuse(CUDA_ERROR_CAPTURED_EVENT, "the event belongs to a capture that has ended");
    if (!stream->capture) {
        stream->capture = record.capture;
        record.capture->streams.push_back(stream);
    } else if (stream->capture != record.capture) {
        stream->capture->spoilt = true;
        return CUDA_ERROR_STREAM_CAPTURE_MERGE;
    }
    for (const auto& [other, count] : record.clock) stream->clock[other] = std::max(stream->clock[other], count);
    return CUDA_SUCCESS;
}

extern "C" {

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
    TRY(checkContext());
    if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) return CUDA_ERROR_INVALID_VALUE;
    *handle = Events::add(std::make_shared<Event>(Event{currentDevice(), !(flags & CU_EVENT_DISABLE_TIMING), {}}));
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
    TRY(checkContext());
    return Events::remove(handle);
}

CUresult cuEventRecord(CUevent handle, CUstream streamHandle) {
    std::shared_ptr<Stream> stream;
    TRY(findStream(streamHandle, stream));
    const auto event = Events::find(handle);
    if (!event || event->device != stream->device) return CUDA_ERROR_INVALID_HANDLE;
    std::lock_guard lock(orderMutex);
    if (stream->capture) {
        event->record = {{}, nullptr, stream->capture, stream->clock};
        return CUDA_SUCCESS;
    }
    const auto time = std::make_shared<Time>();
    const Point point = append(stream, {__func__, [time] { *time = std::chrono::steady_clock::now(); }});
    event->record = {point, event->timed ? time : nullptr, nullptr, {}};
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream streamHandle, CUevent handle, unsigned flags) {
    std::shared_ptr<Stream> stream;
    TRY(findStream(streamHandle, stream));
    if (flags) return refuse(CUDA_ERROR_NOT_SUPPORTED, "external event waits are not modelled");
    const auto event = Events::find(handle);
    if (!event) return CUDA_ERROR_INVALID_HANDLE;
    std::lock_guard lock(orderMutex);
    const Record& record = event->record;
    if (!record.capture && !record.point.stream) return CUDA_SUCCESS;
    if (record.capture || stream->capture) return waitInCapture(stream, record);
    append(stream, {__func__, [point = record.point] { reach(point); }});
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent handle) {
    TRY(checkOutsideCapture(__func__));
    Record record;
    TRY(findRecord(handle, record));
    counters[EventWaits]++;
    reach(record.point);
    return CUDA_SUCCESS;
}

// Each query runs one piece of work, so a host that polls gets there, and one that asks once does not.
CUresult cuEventQuery(CUevent handle) {
    TRY(checkOutsideCapture(__func__));
    Record record;
    TRY(findRecord(handle, record));
    if (Point next = record.point; next.stream) {
        std::unique_lock lock(orderMutex);
        next.position = std::min(next.position, next.stream->finished + 1);
        lock.unlock();
        reach(next);
    }
    return record.isComplete() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// Only the first version of the call, as in a driver for CUDA 12.0.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* milliseconds, CUevent startHandle, CUevent endHandle) {
    TRY(checkContext());
    Record start, end;
    TRY(findRecord(startHandle, start));
    TRY(findRecord(endHandle, end));
    if (!start.time || !end.time)
        return refuse(CUDA_ERROR_INVALID_HANDLE, "an event is unrecorded, or has timing disabled");
    if (!start.isComplete() || !end.isComplete()) return CUDA_ERROR_NOT_READY;
    *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
    return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
