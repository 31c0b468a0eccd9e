"""Times generation in slotgrad, `transformers` and llama.cpp at several widths of weights, in alternating runs."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from running import HERE, Runner, table

EXAMPLES = HERE.parent / "target" / "release" / "examples"
PROMPT = "Once upon a time there was"
# With each of llama.cpp's types: the one of `transformers`, and the option that rounds to it in slotgrad.
WIDTHS = {"F32": ("float32", ""), "BF16": ("bfloat16", ""), "Q8_0": ("", "8"), "Q4_0": ("", "4"), "Q4_K_M": ("", "")}


def peer(options: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(options.threads)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.peer))
    tokens, cache, times = torch.tensor([AutoTokenizer.from_pretrained(options.model).encode(PROMPT)]), None, []
    with torch.inference_mode():
        for _ in range(options.tokens):
            result = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
            times.append(time.perf_counter())
    print(json.dumps({"tokens_per_second": (len(times) - 1) / (times[-1] - times[0])}))


def rows(run: Runner, folder: Path) -> Iterator[list[object]]:
    options, threads, count = run.options, str(run.threads), str(run.options.tokens)
    whole = str(folder / "whole.gguf")
    run.output([sys.executable, str(HERE / "to_gguf.py"), options.model, whole, "F32", options.splitting])
    for width in options.widths:
        (dtype, bits), file = WIDTHS[width], str(folder / "narrow.gguf")
        run.output(["llama-quantize", *["--pure"] * bool(bits), whole, file, width])
        ours = [options.generate, "--model", file, "--prompt", PROMPT, "--tokens", count, "--temperature", "0", "--threads", threads, "--json"]
        theirs = ["llama-bench", "-m", file, "-p", "0", "-n", count, "-r", "1", "-t", threads, "-ngl", "0", "-o", "jsonl"]
        rounds = []
        for _ in range(options.rounds):
            python = run.measure([sys.executable, *sys.argv, "--peer", dtype])["tokens_per_second"] if dtype else 0.0
            rounds.append([python, run.measure(theirs)["avg_ts"], run.measure(ours)["tokens_per_second"]])
        python, llama, own = map(max, zip(*rounds, strict=True))
        bandwidth, scoring = run.peak(run.threads)["bandwidth"], [options.perplexity, "--text", options.text, "--model"]
        figures = run.measure([*scoring, file])
        rounded = f"{run.measure([*scoring, whole, '--compress', bits])['perplexity']:.2f}" if bits else ""
        share = f"{own * figures['weight_bytes'] / 1e9 / bandwidth:.0%} of {bandwidth:.0f}"
        yield [f"`{width}`", figures["weight_bytes"] >> 20, python or "", llama, own, own / llama, share, f"{figures['perplexity']:.2f}", rounded]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="the file on which perplexity is measured")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--splitting", default="smollm", help="llama.cpp's name for how its tokenizer finds words")
    parser.add_argument("--widths", nargs="+", default=list(WIDTHS), choices=list(WIDTHS))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--generate", default=str(EXAMPLES / "generate"))
    parser.add_argument("--perplexity", default=str(EXAMPLES / "perplexity"))
    parser.add_argument("--peer", choices=["float32", "bfloat16"], help="run only `transformers`, in this process")
    parser.set_defaults(seconds=0, avx2=False)
    options = parser.parse_args()
    if options.peer:
        return peer(options)
    header = ["Weights", "MiB", "`transformers`", "llama.cpp", "slotgrad", "Over llama.cpp", "Share of the bandwidth, GB/s", "Perplexity", "With `compress`"]
    with tempfile.TemporaryDirectory() as folder:
        table("Generation, in tokens a second", header, rows(Runner(options), Path(folder)))


if __name__ == "__main__":
    main()
