"""The size of a gradient, as an operation that compilers and transforms can follow."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from convgrad._arrays.magnitudes import SCOPES, magnitudes
from convgrad._torch.modes import dispatches_itself, in_transform, is_batched
from convgrad._torch.norm_formulas import sum_dtype
from convgrad._torch.operation import Operation
from convgrad._torch.outline import Outline, Outlines

_ORDERS = {"sum": 1, "l2": 2, "max": torch.inf}


class Magnitudes(Operation):
    name, positions, schema = "magnitudes", (0,), "(Tensor tensor, str kind, str per) -> Tensor"

    def __init__(self, kind: str, per: str) -> None:
        self.kind, self.per = kind, per

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(*arguments[1:])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return tensors[0], self.kind, self.per

    def outlines(self, *tensors: Any) -> Outlines:
        entries = 1 if self.per == "tensor" else tensors[0].shape[SCOPES[self.per] - 1]
        return [Outline((entries,), sum_dtype(tensors[0]))]

    def run(self, *tensors: Any) -> Any:
        return magnitudes(tensors[0], self.kind, self.per)

    def __call__(self, *tensors: Any) -> Tensor:
        """Without a graph."""
        tensor = tensors[0].detach()
        if not (in_transform() or is_batched(tensor) or dispatches_itself(tensor)):
            return self.compute(tensor)  # type: ignore[no-any-return]
        axes = [axis for axis in range(tensor.ndim) if axis != SCOPES[self.per] - 1]
        return torch.linalg.vector_norm(tensor, _ORDERS[self.kind], axes, dtype=sum_dtype(tensor)).reshape(-1)  # type: ignore[no-any-return]
