"""Layers on plain tensors in eager mode, where a network of small layers is bound by the host's time.

All that follows from the operands' types, shapes and strides is worked out once, as a routine. With that,
each direction of a layer is one call of C (binding/eager.h), which declines whatever needs the general way.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

Recipe = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

NO_GRADIENTS = (None,) * 4  # a layer's, when none came for its output


class Recorded(torch.autograd.Function):
    """Gives a graph to an output that C has computed from the last three arguments."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Tensor, Any, Any], *sources: Tensor | None) -> Tensor:
        output, ctx.to_save, ctx.state = made
        ctx.materialize_grads = False
        return output


def shortened(function: type[Recorded], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """Its `apply`, without the Python that PyTorch puts around that and around `backward`.

    The autograd engine then calls the `backward` given here, and compiled autograd the function's own.
    """
    with suppress(
        AttributeError
    ):  # torch.compile would try to trace it when a compiled step calls backward()
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(backward.__code__, frames._FrameExecStrategy(skip, skip))
    function._backward_cls.apply = backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def profiled(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A forward call of C's as an event for torch.profiler. Callers take it only while that runs."""

    def call(*arguments: Any) -> Any:
        with torch._C._profiler._RecordFunctionFast(name):
            return function(*arguments)

    return call
