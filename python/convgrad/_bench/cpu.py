"""Timing on a CPU. The contenders take turns, so that other load on the machine slows them alike."""

import itertools
import os
import platform
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

from convgrad._bench.timer import Timing, Work, wall_seconds


class CpuTimer:
    device = "cpu"
    default_modes: tuple[str, ...] = ("fp32-first", "fp32-last")

    def __init__(self) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports its every start and stop
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        self.name = model[1] if model else platform.machine()

    def time(self, works: Sequence[Work], repeats: int) -> list[Timing]:
        rounds = [[wall_seconds(work) for work in works] for _ in range(repeats)]
        return [Timing(statistics.median(seconds)) for seconds in zip(*rounds, strict=True)]

    def scratch(self, work: Work) -> int:
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
            _held = work()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        held = [0, *itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
        return int(max(held) - held[-1])
