"""Timing on a CPU. The contenders take turns, so that other load on the machine slows them alike."""

import itertools
import os
import platform
import re
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from convgrad._bench.timer import Timing, Work, wall_seconds

STEADY_SPREAD = 2  # the most that the upper quartile of steady times is over their lowest tenth
CROWDED_SHARE = 0.25  # of the time, for which threads wait for a core on a busy machine


class CpuTimer:
    device = "cpu"
    default_modes: tuple[str, ...] = ("fp32-first", "fp32-last")

    def __init__(self, least_seconds: float = 0) -> None:
        """It repeats for at least that long, so that one stall of the machine cannot cover every call."""
        self._least_seconds = least_seconds
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports its every start and stop
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        self.name = model[1] if model else platform.machine()

    def time(self, works: Sequence[Work], repeats: int) -> list[Timing]:
        start, waited = time.monotonic(), _seconds_without_a_core()
        rounds: list[list[float]] = []
        while len(rounds) < repeats or time.monotonic() - start < self._least_seconds:
            rounds.append([wall_seconds(work) for work in works])
        crowded = _seconds_without_a_core() - waited > CROWDED_SHARE * (time.monotonic() - start)
        return [_timing_of(sorted(seconds), crowded) for seconds in zip(*rounds, strict=True)]

    def scratch(self, work: Work) -> int:
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
            _held = work()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        held = [0, *itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
        return int(max(held) - held[-1])


def _seconds_without_a_core() -> float:
    """For how long this process's threads have been kept from running, if the kernel counts that."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


def _timing_of(ascending: Sequence[float], crowded: bool) -> Timing:
    low, high = ascending[len(ascending) // 10], ascending[(len(ascending) - 1) * 3 // 4]
    return Timing(statistics.median(ascending), steady=not crowded and high <= STEADY_SPREAD * low)
