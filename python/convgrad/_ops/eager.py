"""Layers on plain tensors in eager mode, where a network of small layers is bound by the host's time.

All that follows from the operands' types, shapes and strides is worked out once, as a routine. With that,
each direction of a layer is one call of C (binding/eager.h), which declines whatever needs the general way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Recipe = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class Recorded(torch.autograd.Function):
    """Gives a graph to an output that C has computed from the last three arguments."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Tensor, Any, Any], *sources: Tensor | None) -> Tensor:
        output, ctx.to_save, ctx.state = made
        return output


def shortened(function: type[Recorded], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """Its `apply`, without the Python that PyTorch puts around that and around `backward`.

    The autograd engine then calls the `backward` given here, and compiled autograd the function's own.
    """
    function._backward_cls.apply = backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]
