"""The activations that a norm can apply: their spellings, and their definitions in PyTorch's own
operations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Activation = str | tuple[str, float] | None

_DEFAULT_SLOPE = 0.01  # PyTorch's


def _gelu_backward(z: Tensor, dy: Tensor, _: float) -> Tensor:
    return dy * ((1 + (z / math.sqrt(2)).erf()) / 2 + z * (z * z / -2).exp() / math.sqrt(2 * math.pi))


# Each of z and the slope, and its gradient from z, the output's gradient and the slope.
_DEFINITIONS: dict[str | None, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    None: (lambda z, _: z, lambda z, dy, _: dy),
    "relu": (lambda z, _: z.relu(), lambda z, dy, _: torch.where(z <= 0, 0, dy)),
    "relu6": (lambda z, _: functional.relu6(z), lambda z, dy, _: torch.where((z <= 0) | (z >= 6), 0, dy)),
    "leaky_relu": (functional.leaky_relu, lambda z, dy, slope: torch.where(z > 0, dy, dy * slope)),
    "silu": (lambda z, _: z * z.sigmoid(), lambda z, dy, _: dy * z.sigmoid() * (1 + z * (-z).sigmoid())),
    "gelu": (lambda z, _: z * (1 + (z / math.sqrt(2)).erf()) / 2, _gelu_backward),
    "hardswish": (
        lambda z, _: z * functional.relu6(z + 3) / 6,
        lambda z, dy, _: torch.where(z <= -3, 0, torch.where(z >= 3, dy, dy * (z / 3 + 0.5))),
    ),
}


def parse(activation: Any) -> tuple[str | None, float]:
    """Its name and slope."""
    if activation is None or (isinstance(activation, str) and activation in _DEFINITIONS):
        return activation, _DEFAULT_SLOPE
    if isinstance(activation, (tuple, list)) and len(activation) == 2 and activation[0] == "leaky_relu":
        return "leaky_relu", float(activation[1])
    raise ValueError(
        f"activation is {activation!r}, but should be 'relu', 'relu6', 'silu', 'gelu', 'hardswish' or "
        "('leaky_relu', slope)"
    )


def spelt(name: str | None = None, slope: float = 0.0) -> Any:
    """The reverse."""
    return (name, slope) if name == "leaky_relu" else name


def forward(name: str | None, slope: float, z: Tensor) -> Tensor:
    return _DEFINITIONS[name][0](z, slope)


def backward(name: str | None, slope: float, z: Tensor, grad_output: Tensor) -> Tensor:
    return _DEFINITIONS[name][1](z, grad_output, slope)
