"""Has ONNX's checker and ONNX Runtime judge exported models: `verify.py EXPORTS [CASES]`.

Each folder of EXPORTS has a `model.onnx`. Its data is there too, or in the folder of the same name in CASES.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime


def tensors(folder: Path, kind: str, values: list[onnx.ValueInfoProto]) -> dict[str, np.ndarray]:
    paths = {value.name: folder / f"{kind}_{position}.pb" for position, value in enumerate(values)}
    return {name: onnx.numpy_helper.to_array(onnx.load_tensor(path)) for name, path in paths.items()}


def verify(model: Path, case: Path) -> None:
    onnx.checker.check_model(model, full_check=True)
    original = onnx.load(case / "model.onnx", load_external_data=False).graph
    inputs = [value for value in original.input if all(own.name != value.name for own in original.initializer)]
    stated = onnx.load(model, load_external_data=False).graph
    types = {value.name: value.type.tensor_type.elem_type for value in [*stated.input, *stated.output]}
    # ONNX Runtime's Python interface takes no bf16.
    if onnx.TensorProto.BFLOAT16 in types.values():
        return
    session = onnxruntime.InferenceSession(model)
    settings = json.loads(path.read_text()) if (path := case / "data.json").exists() else {}
    for data in sorted(case.glob("test_data_set_*")):
        given = tensors(data, "input", inputs)
        feed = {
            own.name: given[own.name].astype(onnx.helper.tensor_dtype_to_np_dtype(types[own.name]))
            for own in session.get_inputs()
        }
        wanted = tensors(data, "output", [own for own in original.output if not own.name.endswith(".next")])
        for name, found in zip(wanted, session.run(list(wanted), feed), strict=True):
            assert found.shape == wanted[name].shape, f"{name} has the shape {found.shape}, not {wanted[name].shape}"
            if found.dtype.kind != "f":
                np.testing.assert_array_equal(found, wanted[name], name)
                continue
            largest = np.abs(wanted[name][np.isfinite(wanted[name])].astype(np.float64)).max(initial=0)
            # Another runtime rounds in its own way, so only its distance from the largest value counts.
            np.testing.assert_allclose(found, wanted[name], settings.get("rtol", 0), 1e-4 * largest + 1e-6, err_msg=name)


def main() -> None:
    onnxruntime.set_default_logger_severity(4)
    models, failed = sorted(Path(sys.argv[1]).glob("*/model.onnx")), 0
    for model in models:
        try:
            verify(model, Path(sys.argv[-1]) / model.parent.name)
        except Exception as error:  # noqa: BLE001 (each library has errors of its own)
            failed += 1
            print(f"FAILED {model.parent.name}: {' '.join(str(error).split())[:400]}")
    print(f"{len(models) - failed} exports passed, {failed} failed")
    sys.exit(failed > 0 or not models)


if __name__ == "__main__":
    main()
