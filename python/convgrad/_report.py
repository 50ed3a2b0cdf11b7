"""What `python -m convgrad` prints. The C library does the finding."""

import fnmatch
import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from convgrad import _core

Fact = tuple[str, str]

CPU = -1  # in place of a GPU's index
FAILURES = (ValueError, RuntimeError, MemoryError)
OTHER_LIBRARIES = {"NumPy": "numpy", "CuPy": "cupy*", "JAX": "jax"}  # their distributions' names
LABEL_WIDTH = 20


def import_torch() -> str | None:
    """None, or why it cannot be imported."""
    if importlib.util.find_spec("torch") is None:
        return "is not installed"
    try:
        importlib.import_module("torch")
    except Exception as error:  # a broken installation raises all kinds
        return f"fails to import: {error}"
    return None


def _query(name: str, gpu: int = 0) -> str:
    try:
        return _core.query(name, gpu)
    except FAILURES as error:
        return f"none: {error}"


def _engine(name: Literal["reference", "cpu", "cuda", "cudnn"], gpu: int) -> Fact:
    missing = _core.engine_probe(name, gpu)
    return f"engine {name}", f"off: {missing}" if missing else "on"


def _python() -> Iterator[Fact]:
    yield "convgrad", f"{_core.version}, {Path(__file__).parent}"
    yield "Python", f"{platform.python_version()}, {sys.executable}"
    # The libraries that PyTorch loads are the ones that convgrad uses beside it, so it goes first.
    if failure := import_torch():
        yield "PyTorch", failure.removeprefix("is ")
    else:
        torch = sys.modules["torch"]
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        yield "PyTorch", f"{torch.__version__}, {build}, GPUs: {torch.cuda.device_count()}"
    versions = {each.name or "": each.version for each in reversed(list(importlib.metadata.distributions()))}
    for title, pattern in OTHER_LIBRARIES.items():
        yield (
            title,
            ", ".join(versions[name] for name in fnmatch.filter(versions, pattern)) or "not installed",
        )


def _cpu() -> Iterator[Fact]:
    yield "instruction set", f"{_query('isa')} on {platform.machine()}"
    yield "threads", _query("threads")
    yield "OpenMP", _query("openmp")
    yield _engine("reference", CPU)
    yield _engine("cpu", CPU)


def _gpu(index: int) -> Iterator[Fact]:
    yield "card", _query("gpu", index)
    yield "driver's CUDA", _query("driver")
    yield "NVRTC", _query("nvrtc", index)
    yield "cuDNN", _query("cudnn")
    yield "kernel cache", _query("kernel_cache")
    yield _engine("cuda", index)
    yield _engine("cudnn", index)


def _sections() -> Iterator[tuple[str, Iterable[Fact]]]:
    yield "Packages", _python()
    yield "CPU", _cpu()
    try:
        gpus = int(_core.query("gpus"))
    except FAILURES:
        gpus = 0
    for index in range(gpus):
        yield f"GPU {index}", _gpu(index)
    if not gpus:
        yield "No GPU", [_engine("cuda", 0), _engine("cudnn", 0)]
    names = sorted(name for name in os.environ if name.startswith(("CONVGRAD_", "OMP_", "CUDA_VISIBLE_")))
    facts = [(name, os.environ[name]) for name in names]
    try:
        _core.query("switches")
    except ValueError as error:
        facts.append(("wrong value", str(error)))
    if facts:
        yield "Environment", facts


def report() -> str:
    return "\n\n".join(
        "\n".join([title, *(f"  {label:{LABEL_WIDTH}} {value}" for label, value in facts)])
        for title, facts in _sections()
    )
