"""Writes the node tests that the package `onnx` generates, in its standard layout: `nodes.py FOLDER`."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests


def message(value: object, stated: onnx.ValueInfoProto) -> bytes:
    """A sequence or an optional is left empty, since no test that has one can be imported."""
    if not stated.type.HasField("tensor_type"):
        return b""
    tensor = value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(np.asarray(value), stated.name)
    return tensor.SerializeToString()


def exact_inverse(x: np.ndarray) -> np.ndarray:
    """The package transforms in float32, and so expects rounding errors larger than its own tolerance where 0 is right."""
    signal = np.fft.ifft(x[..., 0].astype(np.float64) + 1j * x[..., 1].astype(np.float64), axis=1)
    return np.stack([signal.real, signal.imag], axis=-1).astype(np.float32)


def main() -> None:
    warnings.simplefilter("ignore")
    for case in load_model_tests(kind="node"):
        folder = Path(sys.argv[1]) / case.name
        for index, (inputs, outputs) in enumerate(case.data_sets):
            if case.name in ("test_dft_inverse", "test_dft_inverse_opset19"):
                outputs = [exact_inverse(inputs[0])]
            data = folder / f"test_data_set_{index}"
            data.mkdir(parents=True, exist_ok=True)
            for kind, values, stated in [("input", inputs, case.model.graph.input), ("output", outputs, case.model.graph.output)]:
                for position, pair in enumerate(zip(values, stated, strict=True)):
                    (data / f"{kind}_{position}.pb").write_bytes(message(*pair))
        (folder / "model.onnx").write_bytes(case.model.SerializeToString())
        (folder / "data.json").write_text(json.dumps({"rtol": case.rtol, "atol": case.atol}))


if __name__ == "__main__":
    main()
