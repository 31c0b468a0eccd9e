"""Runs the programs that `compare.py` compares, and prints their figures as Markdown."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PEERS = {
    "torch-eager": ("torch_step.py", "eager"),
    "torch-compile": ("torch_step.py", "compile"),
    "torch-reduce-overhead": ("torch_step.py", "reduce-overhead"),
    "jax-jit": ("jax_step.py", "jit"),
    "onnxruntime": ("onnx_step.py", "run"),
}
AVX2 = {
    "SLOTGRAD_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}

Figures = dict[str, Any]


class Runner:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.threads: int = options.threads
        self.log: list[Figures] = []
        # The peers run at their best: no fixed BLAS core type, and a malloc that keeps freed pages.
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
        self.environment |= {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
        self.environment |= {"BENCH_SECONDS": str(options.seconds)} | (AVX2 if options.avx2 else {})

    def output(self, command: list[str], **variables: object) -> str:
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        try:
            done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        except OSError as error:
            sys.exit(f"cannot run {command[0]} ({error.strerror}): docs/benchmarks.md says how to build it")
        if done.returncode:
            sys.exit(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
        return done.stdout

    def measure(self, command: list[str], **variables: object) -> Figures:
        """The JSON of the command's last line."""
        launched = time.time()
        figures: Figures = json.loads(self.output(command, **variables).splitlines()[-1])
        figures |= {"command": shlex.join(command), "launched_at": launched}
        self.log.append(figures)
        return figures

    def command(self, runner: str, workload: str, *flags: str, dtype: str = "", threads: int = 0) -> list[str]:
        tail = [dtype or self.options.dtype, str(threads or self.threads), *flags]
        if runner in PEERS:
            script, mode = PEERS[runner]
            return [sys.executable, str(HERE / script), workload, mode, *tail]
        if runner == "slotgrad":
            return [*shlex.split(self.options.program), workload, *tail]
        return [self.options.rust_peers, runner, workload, *tail]

    def race(self, commands: dict[str, list[str]], rounds: int = 1) -> dict[str, float]:
        """Each command's milliseconds a step, in its best of some alternating rounds."""
        best = {name: self.measure(command)["ms_per_step"] for name, command in commands.items()}
        # Another round cannot make up for this much.
        limit = 1.5 * min((best[name] for name in best if name in PEERS), default=float("inf"))
        for _ in range(rounds - 1):
            for name in [name for name in commands if name not in PEERS or best[name] <= limit]:
                best[name] = min(best[name], self.measure(commands[name])["ms_per_step"])
        return best

    def peak(self, threads: int) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            program = str(Path(folder) / "peak")
            target = ["-mavx2", "-mfma"] if self.options.avx2 else ["-march=native"]
            self.output(["cc", "-O2", *target, "-fopenmp", str(HERE / "peak.c"), "-o", program])
            return self.measure([program], OMP_NUM_THREADS=threads)

    @cached_property
    def ceiling(self) -> Figures:
        return self.peak(self.threads)

    @contextmanager
    def beside(self, command: list[str]) -> Iterator[subprocess.Popen[str]]:
        """Keeps another process running."""
        with subprocess.Popen(command, env=self.environment | {"BENCH_SECONDS": "0"}, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()


def cell(value: object) -> str:
    """Numbers get three significant digits, and whole ones all of theirs."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".rstrip(".")
    return str(value)


def table(title: str, header: list[str], rows: Iterable[list[object]]) -> None:
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(cell, row))} |", flush=True)
