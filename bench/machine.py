"""What the benchmark needs of a device."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch

from .layers import Mode

Work = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    seconds: float
    host_seconds: float | None = None  # what queueing the work takes; on a GPU only


class Machine(Protocol):
    device: str
    name: str
    default_modes: tuple[str, ...]

    def time(self, works: Sequence[Work], repeats: int) -> list[Timing]:
        """The median of each. All have run before."""

    def scratch(self, work: Work) -> int:
        """The most bytes that PyTorch's allocator holds during `work`, beyond its result."""

    def flops_per_second(self, mode: Mode) -> float: ...

    def bytes_per_second(self) -> float:
        """Of a large copy, reads and writes together."""


def wall_seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextmanager
def torch_flags(
    *, tf32: bool, autotune: bool = False, deterministic: bool = False, cudnn: bool = True
) -> Iterator[None]:
    flags = [
        (torch.backends.cudnn, "allow_tf32", tf32),
        (torch.backends.cuda.matmul, "allow_tf32", tf32),
        (torch.backends.cudnn, "benchmark", autotune),
        (torch.backends.cudnn, "deterministic", deterministic),
        (torch.backends.cudnn, "enabled", cudnn),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in flags]
    try:
        for owner, name, value in flags:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)
