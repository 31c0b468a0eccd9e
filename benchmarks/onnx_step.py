"""Times the workload `predict` in ONNX Runtime: `onnx_step.py predict MODE DTYPE THREADS`."""

import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch

from timing import report
from torch_real import workload


def main(name: str, _mode: str, dtype: str, threads: str) -> None:
    started = time.perf_counter()
    model, _, draw = workload(name)
    batches = [draw()[0].contiguous() for _ in range(8)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(model.eval(), (batches[0],), path, input_names=["x"], verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def predict(index: int) -> float:
        return float(session.run(None, {"x": batches[index % 8].numpy()})[0][0, 0])

    report("onnxruntime", onnxruntime.__version__, name, dtype, threads, predict, started)


if __name__ == "__main__":
    main(*sys.argv[1:])
