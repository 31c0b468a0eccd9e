// Stream order, capture and contexts.
#pragma once

#include <thread>

#include "harness.h"

// The header's name means a later call, which older drivers lack.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end);

inline CUevent recordOn(CUstream on) {
    CUevent event;
    OK(cuEventCreate(&event, 0));
    OK(cuEventRecord(event, on));
    return event;
}

inline CUdeviceptr zeros() {
    const CUdeviceptr data = upload(Floats(64));
    OK(cuStreamSynchronize(stream));
    return data;
}

inline void beginCapture() { OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)); }

inline CUgraphExec endCapture() {
    CUgraph graph;
    CUgraphExec executable;
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    return executable;
}

template <class Call>
void expectForbiddenInCapture(Call call) {
    CUgraph graph;
    beginCapture();
    EXPECT(call() == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    EXPECT(cuStreamEndCapture(stream, &graph) == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

inline void checkStreams() {
    check("another stream sees work only through an event", [] {
        const CUdeviceptr data = launch("increment", zeros());
        const CUevent event = recordOn(stream);
        launch("increment", data);
        EXPECT(download(data, 1, otherStream)[0] == 0);
        OK(cuStreamWaitEvent(otherStream, event, 0));
        EXPECT(download(data, 1, otherStream)[0] == 1);
    });
    check("pinned memory is read when the copy runs", [] {
        float* pinned;
        OK(cuMemHostAlloc(reinterpret_cast<void**>(&pinned), 4, 0));
        const CUdeviceptr data = zeros();
        *pinned = 1;
        OK(cuMemcpyHtoDAsync(data, pinned, 4, stream));
        *pinned = 2;
        EXPECT(download(data)[0] == 2);
    });
    check("events are polled and timed", [] {
        const CUevent start = recordOn(stream);
        launch("increment", upload(pattern()));
        const CUevent end = recordOn(stream);
        float milliseconds;
        EXPECT(cuEventElapsedTime(&milliseconds, start, end) == CUDA_ERROR_NOT_READY);
        EXPECT(cuEventQuery(end) == CUDA_ERROR_NOT_READY);
        for (int poll = 0; poll < 10; poll++) cuEventQuery(end);
        OK(cuEventElapsedTime(&milliseconds, start, end));
    });
    check("a graph is replayed on another stream, and counted", [] {
        const CUdeviceptr data = zeros();
        beginCapture();
        launch("increment", launch("increment", data));
        const CUgraphExec graph = endCapture();
        for (int step = 0; step < 3; step++) OK(cuGraphLaunch(graph, otherStream));
        EXPECT(counted(stand_in::KernelLaunches) == 0 && counted(stand_in::GraphLaunches) == 3);
        EXPECT(counted(stand_in::StreamWaits) == 1 && counted(stand_in::LiveAllocations) == 1);
        EXPECT(download(data, 64, otherStream) == Floats(64, 6));
    });
    check("a capture forbids waits, pageable copies and allocation", [] {
        const CUdeviceptr data = zeros();
        float value = 0;
        void* pinned;
        expectForbiddenInCapture([] { return cuStreamSynchronize(stream); });
        expectForbiddenInCapture([] { return cuStreamSynchronize(otherStream); });
        expectForbiddenInCapture([&] { return cuMemcpyHtoDAsync(data, &value, 4, stream); });
        expectForbiddenInCapture([&] { return cuMemcpyDtoHAsync(&value, data, 4, stream); });
        expectForbiddenInCapture([&] { return cuMemHostAlloc(&pinned, 4, 0); });
    });
    check("a fork in a capture must be joined", [] {
        const CUdeviceptr data = zeros();
        for (bool join : {false, true}) {
            CUgraph graph;
            beginCapture();
            OK(cuStreamWaitEvent(otherStream, recordOn(stream), 0));
            OK(cuMemsetD8Async(data, 0, 4, otherStream));
            if (join) OK(cuStreamWaitEvent(stream, recordOn(otherStream), 0));
            EXPECT(cuStreamEndCapture(stream, &graph) == (join ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED));
        }
    });
    check("a graph outlives its memory", "fault in kernel increment", [] {
        const CUdeviceptr data = zeros();
        beginCapture();
        launch("increment", data);
        const CUgraphExec graph = endCapture();
        OK(cuMemFreeAsync(data, stream));
        OK(cuGraphLaunch(graph, stream));
        OK(cuStreamSynchronize(stream));
    });
    check("copies and allocations out of range are refused", [] {
        Floats host(65);
        CUdeviceptr data = zeros();
        EXPECT(cuMemcpyHtoDAsync(data, host.data(), 260, stream) == CUDA_ERROR_INVALID_VALUE);
        EXPECT(cuMemcpyDtoDAsync(data, CUdeviceptr(host.data()), 4, stream) == CUDA_ERROR_INVALID_VALUE);
        EXPECT(cuMemAllocAsync(&data, size_t(1) << 50, stream) == CUDA_ERROR_OUT_OF_MEMORY);
    });
    check("the environment sets the driver's answers", [] {
        int version, count;
        size_t free, total;
        setenv("STAND_IN_DRIVER_VERSION", "11080", 1);
        setenv("STAND_IN_DEVICES", "2", 1);
        setenv("STAND_IN_MEMORY", "1000", 1);
        setenv("STAND_IN_INIT_ERROR", "34", 1);
        setenv("STAND_IN_LAUNCH_ERRORS", "1", 1);
        zeros();
        OK(cuDriverGetVersion(&version) || cuDeviceGetCount(&count) || cuMemGetInfo(&free, &total));
        EXPECT(version == 11080 && count == 2 && free == 744 && total == 1000);
        EXPECT(cuInit(0) == CUDA_ERROR_STUB_LIBRARY);
        EXPECT(cuLaunchKernel(kernel("increment"), 0, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr) ==
               CUDA_ERROR_INVALID_VALUE);
    });
    check("threads need a context, and may share a stream", [] {
        CUcontext context;
        OK(cuCtxGetCurrent(&context));
        const CUdeviceptr data = zeros();
        const auto work = [&] {
            EXPECT(cuStreamSynchronize(stream) == CUDA_ERROR_INVALID_CONTEXT);
            OK(cuCtxSetCurrent(context));
            for (int step = 0; step < 500; step++) download(launch("increment", data));
        };
        std::thread first(work), second(work);
        first.join();
        second.join();
        EXPECT(download(data) == Floats(64, 1000));
    });
}
