"""Times imported ONNX models beside the same ones written by hand, and beside ONNX Runtime, in alternating runs."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
import timm
import torch
from huggingface_hub import hf_hub_download

from running import HERE, table


def runtime_ms(path: Path, batch: int, threads: int, seconds: int) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    pictures = np.sin(np.arange(batch * 3 * 224 * 224, dtype=np.float32)).reshape(batch, 3, 224, 224)
    feed = {own.name: pictures if own.name == "x" else np.ones((batch, 128), np.int64) for own in session.get_inputs()}
    times: list[float] = []
    while len(times) < 5 or sum(times) < seconds:
        before = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - before)
    return 1e3 * median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2, help="how long each model is timed in a round")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--program", default=str(HERE.parent / "target/release/examples/bench_onnx"))
    options = parser.parse_args()

    def rows(files: dict[str, Path]) -> Iterator[list[object]]:
        for (kind, path), batch in [(file, batch) for file in files.items() for batch in [1, 8]]:
            command = [options.program, kind, str(path), str(batch), str(options.threads), str(2 * options.seconds)]
            rounds = []
            for _ in range(options.rounds):
                ours = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                rounds.append(
                    [runtime_ms(path, batch, options.threads, options.seconds), ours["by_hand_ms"], ours["imported_ms"]]
                )
            runtime, by_hand, imported = map(min, zip(*rounds, strict=True))
            yield [f"`{kind}`", batch, runtime, by_hand, imported, imported / by_hand, runtime / imported]

    with tempfile.TemporaryDirectory() as folder:
        resnet = Path(folder) / "resnet18.onnx"
        model, example = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), (torch.zeros(2, 3, 224, 224),)
        torch.onnx.export(model, example, resnet, input_names=["x"], dynamic_shapes=({0: "batch"},), verbose=False)
        files = {"resnet18": resnet, "minilm": Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))}
        header = ["Model", "Batch", "ONNX Runtime, ms", "By hand, ms", "Imported, ms", "Imported / by hand"]
        table("Imported models", [*header, "Speed-up over ONNX Runtime"], rows(files))


if __name__ == "__main__":
    main()
