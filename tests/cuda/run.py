#!/usr/bin/env python3
"""Runs a bundle's tests and its race with PyTorch on a GPU. Start it with the Python that has PyTorch and NVIDIA's wheels.

The work comes in parts, each with a time limit, and a part that fails stops no other. Each part's output is kept in the folder of
results, where `report.md` sums up all that has run there so far.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE / "programs"
WORKLOADS = ["mlp", "gpt2-full", "resnet50-full", "llama-full"]
SMALL_WORKLOADS = ["mlp", "cnn", "gpt"]
PEERS = ["eager", "compile", "reduce-overhead"]
REFERENCE_PARTS = 4


@dataclass
class Outcome:
    result: str
    seconds: float


def parts(threads: int) -> dict[str, list[str]]:
    """The command of each part. Those that tell most in the least time come first."""
    names = ["cuda", "wgpu", "operators", "reference", "bench", "rust-peers"]
    cuda, wgpu, operators, reference, bench, peers = (str(PROGRAMS / name) for name in names)
    listed = subprocess.run([reference, "::cuda", "--list"], capture_output=True, text=True, check=True).stdout
    cases = [line.removesuffix(": test") for line in listed.splitlines() if line.endswith(": test")]
    found = {"libraries": [cuda, "all_libraries_are_loaded", "--nocapture"], "tests/device": [cuda, "--skip", "kernels::"]}
    for part in range(min(REFERENCE_PARTS, len(cases))):
        found[f"tests/reference-{part + 1}"] = [reference, "--quiet", "--exact", *cases[part::REFERENCE_PARTS]]
    found["tests/operators"] = [operators, "--skip", "gradients::", "--skip", "hostile::", "--skip", "exports::"]
    found["tests/hostile"] = [operators, "hostile::"]
    tail = ["bf16", str(threads), "--device", "cuda"]
    for workload in WORKLOADS:
        found[f"benchmark/{workload}/slotgrad"] = [bench, workload, *tail, "--report"]
        for peer in PEERS:
            found[f"benchmark/{workload}/{peer}"] = [sys.executable, str(HERE / "benchmarks" / "torch_step.py"), workload, peer, *tail]
        found[f"benchmark/{workload}/forecast"] = [bench, workload, *tail, "--forecast"]
    found["wgpu/tests/device"] = [wgpu, "--show-output"]
    for part in range(min(REFERENCE_PARTS, len(cases))):
        own = [case.replace("::cuda", "::wgpu") for case in cases[part::REFERENCE_PARTS]]
        found[f"wgpu/tests/reference-{part + 1}"] = [reference, "--quiet", "--exact", *own]
    tail = ["f32", str(threads), "--device", "wgpu"]
    for workload in SMALL_WORKLOADS:
        found[f"wgpu/benchmark/{workload}/slotgrad"] = [bench, workload, *tail, "--report"]
        found[f"wgpu/benchmark/{workload}/burn"] = [peers, "burn", workload, *tail]
    for tool in ["memcheck", "racecheck", "synccheck"]:
        checked = [cuda, "narrow::", "sorting::", "faults::", "--test-threads", "1"]
        found[f"sanitizer/{tool}"] = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *checked]
    return found


def attempt(command: list[str], log: Path, limit: float) -> Outcome:
    log.parent.mkdir(parents=True, exist_ok=True)
    if shutil.which(command[0]) is None:
        log.write_text(f"{command[0]} is not installed\n")
        return Outcome("skipped", 0.0)
    started = time.monotonic()
    # PyTorch's compiler starts processes of its own, which must end with it.
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, start_new_session=True) as process:
        try:
            result = "passed" if process.wait(limit) == 0 else "failed"
        except subprocess.TimeoutExpired:
            result = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return Outcome(result, round(time.monotonic() - started, 1))


def report(folder: Path, outcomes: dict[str, Outcome]) -> str:
    def said(name: str) -> list[str]:
        return (folder / f"{name}.log").read_text(errors="replace").splitlines() if name in outcomes else []

    def quoted(lines: list[str]) -> list[str]:
        return ["", *(f"    {line}" for line in lines), ""]

    def milliseconds(name: str) -> float | None:
        figures = [json.loads(line) for line in said(name) if line.startswith("{") and '"ms_per_step"' in line]
        return figures[-1]["ms_per_step"] if figures else None

    lines = ["# slotgrad's tests for GPUs" + (", with CUDA emulated" if os.environ.get("SLOTGRAD_STAND_IN") else "")]
    named = said("libraries") + said("wgpu/tests/device")
    lines += quoted([found[0] for line in named if (found := re.search(r"(?<!\w)loaded .*", line))])
    lines += ["| Part | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {name} | {outcome.result} | {outcome.seconds} |" for name, outcome in outcomes.items()]
    races = [("CUDA, in bf16", "benchmark", WORKLOADS, PEERS), ("wgpu, in f32", "wgpu/benchmark", SMALL_WORKLOADS, ["burn"])]
    for title, start, workloads, peers in races:
        lines += ["", f"## Milliseconds a step through {title}", ""]
        lines += [f"| Workload | slotgrad | {' | '.join(peers)} | Speed-up over the fastest |", "|---" * (len(peers) + 3) + "|"]
        for workload in workloads:
            ours, *theirs = (milliseconds(f"{start}/{workload}/{name}") for name in ["slotgrad", *peers])
            fastest = min(filter(None, theirs), default=None)
            cells = [ours, *theirs, fastest / ours if fastest and ours else None]
            lines += [f"| {workload} | {' | '.join('-' if cell is None else f'{cell:.3f}' for cell in cells)} |"]
    for name, outcome in outcomes.items():
        if outcome.result != "passed" or name.endswith("forecast"):
            lines += ["", f"## {name}: {outcome.result}", *quoted(said(name)[-40:])]
    return "\n".join(lines).rstrip() + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chosen", nargs="*", metavar="PART", help="how the names of the parts to run begin; the default is all")
    parser.add_argument("--results", type=Path, default=Path("results"), help="the folder for the outputs and the report")
    parser.add_argument("--limit", type=float, default=280, metavar="SECONDS", help="the longest that a part may take")
    parser.add_argument("--list", action="store_true", help="only name the parts")
    options = parser.parse_args()

    if not PROGRAMS.exists():
        with tarfile.open(HERE / "programs.tar.xz") as archive:
            archive.extractall(HERE)
    wheels = [str(folder) for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [*wheels, os.environ.get("LD_LIBRARY_PATH"), str(PROGRAMS)]))
    os.environ["TEST_GPU"] = "cuda"
    os.environ.setdefault("REFERENCE_CASES", str(PROGRAMS / "cases"))

    known = parts(len(os.sched_getaffinity(0)))
    for start in options.chosen:
        if not any(name.startswith(start) for name in known):
            parser.error(f"no part's name begins with `{start}`: they are {', '.join(known)}")
    chosen = [name for name in known if name.startswith(tuple(options.chosen or [""]))]
    if "libraries" not in chosen and not all(name.startswith("wgpu/") for name in chosen):
        chosen.insert(0, "libraries")
    if options.list:
        print("\n".join(chosen))
        return
    record = options.results / "outcomes.json"
    outcomes = {name: Outcome(**fields) for name, fields in json.loads(record.read_text()).items()} if record.exists() else {}
    for name in chosen:
        os.environ["TEST_GPU"] = "wgpu" if name.startswith("wgpu/") else "cuda"
        outcomes[name] = attempt(known[name], options.results / f"{name}.log", options.limit)
        print(f"{name}: {outcomes[name].result}, after {outcomes[name].seconds} s", flush=True)
        record.write_text(json.dumps({name: asdict(outcome) for name, outcome in outcomes.items()}))
        (options.results / "report.md").write_text(report(options.results, outcomes))
    print(report(options.results, outcomes), end="")
    sys.exit(any(outcomes[name].result not in ["passed", "skipped"] for name in chosen))


if __name__ == "__main__":
    main()
