"""Asks the real cuDNN, with no GPU, whether it has an engine for an H100 for each graph that the stand-in has recorded.

`ask-cudnn` sets this up. cuDNN takes a description of a device in place of one, and then runs its heuristics and builds its plans.
"""

import ctypes
import json
import sys
from pathlib import Path

# From `cudnn_graph.h`: kinds of descriptor, attributes, types and notes.
ENGINE, CONFIGURATION, HEURISTIC, PLAN, DEVICE = 2, 3, 4, 5, 38
HEURISTIC_MODE, HEURISTIC_GRAPH, HEURISTIC_RESULTS, HEURISTIC_DEVICE = 200, 201, 202, 204
CONFIGURATION_ENGINE, PLAN_CONFIGURATION, PLAN_WORKSPACE, PLAN_DEVICE, ENGINE_NOTES, DEVICE_JSON = 300, 401, 402, 407, 1303, 2702
INTEGER, MODE, NOTE, DESCRIPTOR, CHARACTER = 3, 8, 11, 15, 24
MODES, TENSOR_CORES = [3, 2], 0
# An engine that rounds its inputs, sums in less precision or does not repeat is not taken.
REFUSED = {1, 2, 4}

H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "smVersion": 900, "driverVer": 13000, "cudaDeviceId": 0,
    "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132, "warpSize": 32,
    "totalGlobalMem": 80 << 30, "l2CacheSize": 50 << 20, "memoryBusWidth": 5120,
    "smClockRateKHz": 1_980_000, "memClockRateKHz": 2_619_000,
    "maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024,
    "oversizedSharedMemoryPerBlock": 0,
}

# An attribute's number, its type, its count and its bytes.
Setting = tuple[int, int, int, bytes]
cudnn = ctypes.CDLL("libcudnn.so.9")


class RefusalError(Exception):
    pass


def check(status: int) -> None:
    if status:
        text = ctypes.create_string_buffer(1000)
        cudnn.cudnnGetLastErrorString(text, len(text))
        raise RefusalError(f"status {status}: {text.value.decode()}")


def blank(kind: int) -> int:
    handle = ctypes.c_void_p()
    check(cudnn.cudnnBackendCreateDescriptor(kind, ctypes.byref(handle)))
    return handle.value or 0


def parts(attribute: int, *handles: int) -> Setting:
    return attribute, DESCRIPTOR, len(handles), b"".join(handle.to_bytes(8, sys.byteorder) for handle in handles)


def made(kind: int, *settings: Setting) -> int:
    handle = blank(kind)
    for attribute, of, count, values in settings:
        check(cudnn.cudnnBackendSetAttribute(ctypes.c_void_p(handle), attribute, of, ctypes.c_int64(count), values))
    check(cudnn.cudnnBackendFinalize(ctypes.c_void_p(handle)))
    return handle


def read(handle: int, attribute: int, of: int, room: list[int]) -> list[int]:
    count = ctypes.c_int64()
    values = (ctypes.c_int32 * len(room))(*room) if of == NOTE else (ctypes.c_int64 * len(room))(*room)
    check(cudnn.cudnnBackendGetAttribute(ctypes.c_void_p(handle), attribute, of, ctypes.c_int64(len(room)), ctypes.byref(count), values))
    return list(values)[: count.value]


def replayed(file: Path) -> int:
    """The last descriptor of a file, whose format is in the stand-in's `cudnn/library.cpp`."""
    handles: list[int] = []
    for line in file.read_text().splitlines():
        kind, *fields = line.split()
        settings = []
        for attribute, of, count, *values in ([int(word) for word in field.split(":")] for field in fields):
            settings.append(parts(attribute, *(handles[at] for at in values)) if of == DESCRIPTOR else (attribute, of, count, bytes(values)))
        handles.append(made(int(kind), *settings))
    return handles[-1]


def first_engine(graph: int, device: int) -> tuple[bool, int]:
    """Whether it uses the tensor cores, and its workspace."""
    refusal = RefusalError("it has no engine")
    for mode in MODES:
        setting = HEURISTIC_MODE, MODE, 1, mode.to_bytes(4, sys.byteorder)
        heuristic = made(HEURISTIC, parts(HEURISTIC_GRAPH, graph), setting, parts(HEURISTIC_DEVICE, device))
        for configuration in read(heuristic, HEURISTIC_RESULTS, DESCRIPTOR, [blank(CONFIGURATION) for _ in range(32)]):
            [engine] = read(configuration, CONFIGURATION_ENGINE, DESCRIPTOR, [blank(ENGINE)])
            notes = set(read(engine, ENGINE_NOTES, NOTE, [0] * 32))
            try:
                if not notes & REFUSED:
                    plan = made(PLAN, parts(PLAN_CONFIGURATION, configuration), parts(PLAN_DEVICE, device))
                    return TENSOR_CORES in notes, read(plan, PLAN_WORKSPACE, INTEGER, [0])[0]
            except RefusalError as error:
                refusal = error
    raise refusal


def main(folder: str) -> None:
    text = json.dumps(H100).encode()
    device, files, good = made(DEVICE, (DEVICE_JSON, CHARACTER, len(text), text)), sorted(Path(folder).glob("*.graph")), 0
    for file in files:
        try:
            has_tensor_cores, workspace = first_engine(replayed(file), device)
            print(f"{file.name}: {'with' if has_tensor_cores else 'without'} tensor cores, and a workspace of {workspace >> 20} MiB")
            good += has_tensor_cores
        except RefusalError as error:
            print(f"{file.name} is refused: {error}")
    print(f"cuDNN {cudnn.cudnnGetVersion()} has a plan on the tensor cores for {good} of {len(files)} graphs")
    sys.exit(0 if files and good == len(files) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
