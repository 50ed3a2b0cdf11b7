"""Times the forward and backward pass of converted models beside unconverted PyTorch with cudnn.benchmark.

Both are first checked against PyTorch in a finer precision, and each converted layer against its twin. Times
read convgrad/PyTorch; the card's is that for which any kernel runs. `first-step` is what compiling and
loading kernels adds to the first step, and `tiny` the cost of a call with next to no work. `private` needs
Opacus, and times a whole step in each of its modes beside an ordinary one.
"""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Iterator
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any

import torch

import convgrad as cg
from convgrad.bench.compare import WrongResultError
from convgrad.bench.models import first_step, peers, private, steps, tiny
from convgrad.bench.models.networks import DEFAULT_MODELS, MODELS, PRIVATE_MODELS, Workload
from convgrad.bench.modes import MODES
from convgrad.bench.values import choose_device, device_named, names, positive

PARTS = ("steps", "tiny", "first-step", "private")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m convgrad.bench.models", description=__doc__)
    add = parser.add_argument
    add("--device", type=device_named, help="cpu, cuda or cuda:N; default: the GPU if there is one")
    add(
        "--parts",
        **names(PARTS),
        help=f"{', '.join(PARTS)}; default: the first three; on a CPU, which compiles nothing, the first two",
    )
    add(
        "--models",
        **names(MODELS),
        metavar="MODEL",
        help=f"{', '.join(MODELS)}; default: the first four, and the last two for private; "
        "first-step takes the first model and mode",
    )
    add(
        "--modes",
        **names(MODES),
        metavar="MODE",
        help="16-bit ones use autocast; default: tf32-first bf16-last, or fp32-first fp32-last on a CPU",
    )
    add("--batch", type=positive, help="default: the model's own")
    add("--size", type=positive, help="of the images; default: the model's own")
    add("--repeats", type=positive, default=5, help="timed steps, of which the median counts (default: 5)")
    add("--benchmark", action="store_true", help="let convgrad time its candidates too")
    add("--compile", action="store_true", help="also time both under torch.compile, and its backend convgrad")
    add(
        "--compile-mode",
        choices=["reduce-overhead", "max-autotune"],
        help="torch.compile's mode; implies --compile",
    )
    add(
        "--save",
        **names(steps.SAVES),
        default=(),
        help="also time these of int8, int4 and int2, beside a checkpoint on each block",
    )
    add(
        "--rules",
        **names(peers.RULES),
        default=(),
        help="also time int8 (Quantize) or top (TopChannels, keeping a quarter), beside hand-written ones",
    )
    add("--jobs", type=positive, default=1, help="rows that compile side by side, before each is timed alone")
    add("--json", type=Path, metavar="FILE", help="write the results here, anew after each row")
    return parser


def _jobs(args: argparse.Namespace, device: str) -> Iterator[tuple[str, str, partial[dict[str, Any]]]]:
    """The part, a label, and the measurement."""
    modes = args.modes or (["tf32-first", "bf16-last"] if device == "cuda" else ["fp32-first", "fp32-last"])
    gpu = torch.cuda.current_device() if device == "cuda" else 0

    def works_of(models: list[str], modes: list[str]) -> list[Workload]:
        return [
            Workload(model, mode, device, args.batch, args.size, gpu) for model in models for mode in modes
        ]

    works = works_of(args.models or DEFAULT_MODELS, modes)
    parts = args.parts or (PARTS[:3] if device == "cuda" else PARTS[:2])
    if "tiny" in parts:
        for each in dict.fromkeys([device, "cpu"]):
            yield "tiny", f"tiny call, {each}", partial(tiny.measure, each)
    for start in range(0, len(works) if "steps" in parts else 0, args.jobs):
        rows = [
            steps.Row(
                work,
                args.compile or bool(args.compile_mode),
                args.compile_mode,
                args.benchmark,
                args.save,
                args.rules,
            )
            for work in works[start : start + args.jobs]
        ]
        futures.wait([each for row in rows for each in row.prepared])
        for row in rows:
            yield "steps", f"{row.work.model} {row.work.mode}", partial(row.measure, args.repeats)
    if "first-step" in parts:
        yield (
            "first-step",
            f"{works[0].model} {works[0].mode}",
            partial(first_step.measure, works[0], args.benchmark),
        )
    for work in (
        works_of(args.models or PRIVATE_MODELS, args.modes or modes[:1]) if "private" in parts else ()
    ):
        yield "private", f"{work.model} {work.mode}", partial(private.measure, work, args.repeats)


def _describe(part: str, row: dict[str, Any]) -> str:
    if part == "private":
        return private.describe(row)
    if part == "tiny":
        return ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in row["seconds"].items())
    if part == "first-step":
        return (
            f"the first step adds {row['empty_cache_seconds']:.2f} s with an empty cache, and "
            f"{row['full_cache_seconds']:.2f} s with a full one ({row['kernels']} kernels)"
        )
    return steps.describe(row)


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    device = "cuda" if choose_device(parser, args.device) else "cpu"
    setup = {
        "command": shlex.join(["python", "-m", "convgrad.bench.models", *argv]),
        "device": torch.cuda.get_device_name()
        if device == "cuda"
        else f"CPU, {torch.get_num_threads()} threads",
        "versions": f"convgrad {cg.__version__}, PyTorch {torch.__version__}",
    }
    print(f"{setup['device']}; {setup['versions']}")
    results: dict[str, Any] = {"setup": setup, "failed": []} | {part: [] for part in PARTS}
    for part, label, measure in _jobs(args, device):
        start = time.perf_counter()
        try:
            results[part].append(measure())
            text = _describe(part, results[part][-1])
        except (WrongResultError, ImportError, RuntimeError, ValueError) as error:
            text = f"FAILED: {error}"
            results["failed"].append(f"{label}: {error}")
        print(f"{label:25}{text}  [{time.perf_counter() - start:.0f} s]", flush=True)
        torch.cuda.empty_cache()
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    return 1 if results["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
