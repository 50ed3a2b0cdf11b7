"""A GPU's ceilings: the rates of a large matrix product and of a large copy."""

import torch

from convgrad._bench.gpu import GpuTimer
from convgrad._bench.modes import Mode, torch_flags
from convgrad._bench.timer import Work

COPY_BYTES = 1 << 30
MATRIX_SIDE = 8192
CEILING_REPEATS = 3


class Gpu(GpuTimer):
    def __init__(self) -> None:
        super().__init__()
        self._rates: dict[tuple[torch.dtype, bool], float] = {}
        source, target = torch.zeros(2, COPY_BYTES, dtype=torch.uint8, device="cuda")
        self._bandwidth = 2 * COPY_BYTES / self._time_new(lambda: target.copy_(source))

    def flops_per_second(self, mode: Mode) -> float:
        key = (mode.dtype, mode.tf32)
        if key not in self._rates:
            # Zeros draw the least power, so the card keeps its highest clock and the floor stays a bound.
            matrix = torch.zeros(MATRIX_SIDE, MATRIX_SIDE, dtype=mode.dtype, device="cuda")
            with torch_flags(tf32=mode.tf32):
                self._rates[key] = 2 * MATRIX_SIDE**3 / self._time_new(lambda: matrix @ matrix.T)
        return self._rates[key]

    def bytes_per_second(self) -> float:
        return self._bandwidth

    def _time_new(self, work: Work) -> float:
        work()
        return self._time(work, CEILING_REPEATS).seconds
