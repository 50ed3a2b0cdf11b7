"""A CPU's ceilings: the rates of a loop of multiply-adds and of a large copy."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

from convgrad._bench.cpu import CpuTimer
from convgrad._bench.modes import Mode
from convgrad._bench.timer import Work, wall_seconds

COPY_BYTES = 256 << 20
FMA_ROUNDS = 10_000_000
CEILING_REPEATS = 7


class Cpu(CpuTimer):
    def flops_per_second(self, mode: Mode) -> float:
        return _fma_rate(torch.get_num_threads())

    def bytes_per_second(self) -> float:
        return _copy_rate(torch.get_num_threads())


def _best_seconds(work: Work) -> float:
    return min(wall_seconds(work) for _ in range(CEILING_REPEATS))


@cache
def _fma_loop() -> Callable[[int], float]:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "fma.so")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, *flags, Path(__file__).with_name("fma.c"), "-o", library], check=True)
        return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64)(("fma_loop", ctypes.CDLL(str(library))))


@cache
def _fma_rate(threads: int) -> float:
    loop = _fma_loop()
    with ThreadPoolExecutor(threads) as pool:
        seconds = _best_seconds(lambda: list(pool.map(loop, [FMA_ROUNDS] * threads)))
    return threads * FMA_ROUNDS * loop(1) / seconds


@cache
def _copy_rate(_threads: int) -> float:
    source, target = torch.ones(2, COPY_BYTES // 4, dtype=torch.float32)
    return 2 * COPY_BYTES / _best_seconds(lambda: target.copy_(source))
