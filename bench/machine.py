"""What the benchmark needs of a device: a timer, and the ceilings that give each row its floor."""

from typing import Protocol

from convgrad._bench.modes import Mode
from convgrad._bench.timer import Timer


class Machine(Timer, Protocol):
    def flops_per_second(self, mode: Mode) -> float: ...

    def bytes_per_second(self) -> float:
        """Of a large copy, reads and writes together."""
