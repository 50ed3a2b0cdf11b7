"""The norms in PyTorch's own operations, for the derivatives that the kernels do not give.

The values of the statistics always come from the kernels. Images are viewed as [batch, set, channel of the
set, ...].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgrad._torch import activations

Vector = Tensor | None
Average = Callable[[Tensor], Tensor]  # the mean over all the values that share statistics


class Kind(NamedTuple):
    """What a norm computes, but for its numbers. C reads the fields up to slope."""

    training: bool  # whether the statistics are the input's own
    groups: int = 0  # none in a batch norm
    activation: str | None = None
    slope: float = 0.0
    wide: bool = False  # the output of a 16-bit input is float32
    bits: int = 0  # in which the input is kept for the backward pass; 0 keeps it as it is


def sum_dtype(like: Tensor) -> torch.dtype:
    return torch.promote_types(like.dtype, torch.float32)


def output_dtype(kind: Kind, input: Tensor) -> torch.dtype:
    return torch.float32 if kind.wide else input.dtype


def sample_axes(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


class _Sets:
    """The normalised input, in which the statistics keep their values, but in training depend on the
    input."""

    def __init__(
        self, kind: Kind, input: Tensor, mean: Tensor, invstd: Tensor, average: Average | None
    ) -> None:
        channels = input.shape[1]
        self.sets = (kind.groups, channels // kind.groups) if kind.groups else (channels, 1)
        self.pixels, self.dtype = [1] * (input.ndim - 2), invstd.dtype
        axes = list(range(2, input.ndim + 1)) if kind.groups else [0, *range(2, input.ndim + 1)]
        self.average: Any = average or (lambda tensor: tensor.mean(axes, keepdim=True))
        mean, invstd = (each.reshape(*each.shape, 1, *self.pixels) for each in (mean, invstd))
        centred = self.image(input) - mean
        if kind.training:
            drift = self.average(centred)
            centred = centred - (drift - drift.detach())
            variance = self.average((centred * invstd).square())
            invstd = invstd * (1 + (variance - variance.detach())).rsqrt()
        self.normalized, self.invstd = centred * invstd, invstd

    def image(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).reshape(tensor.shape[0], *self.sets, *tensor.shape[2:])

    def vector(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(*self.sets, *self.pixels)

    def before_activation(self, weight: Vector, bias: Vector, residual: Tensor | None) -> Tensor:
        z = self.normalized if weight is None else self.normalized * self.vector(weight)
        z = z if bias is None else z + self.vector(bias)
        return z if residual is None else z + self.image(residual)


def output(kind: Kind, mean: Tensor, invstd: Tensor, input: Tensor, *rest: Vector) -> Tensor:
    """`rest` is weight, bias and residual."""
    z = _Sets(kind, input, mean, invstd, None).before_activation(*rest)
    return (
        activations.forward(kind.activation, kind.slope, z).reshape(input.shape).to(output_dtype(kind, input))
    )


def factors(
    input: Tensor, mean: Tensor, invstd: Tensor, weight: Vector, bias: Vector
) -> tuple[Tensor, Tensor]:
    """The scale and shift of each channel, or of each of a sample, in a shape that broadcasts."""
    mean, scale = (each.repeat_interleave(input.shape[1] // each.shape[-1], -1) for each in (mean, invstd))
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    pixels = (..., *[None] * (input.ndim - 2))
    return scale[pixels].to(invstd.dtype), shift[pixels].to(invstd.dtype)


def activation_derivative(kind: Kind, mean: Tensor, invstd: Tensor, input: Tensor, *rest: Vector) -> Tensor:
    z = _Sets(kind._replace(training=False), input, mean, invstd, None).before_activation(*rest)
    derivative = activations.backward(kind.activation, kind.slope, z, z.new_ones(()))
    return derivative.reshape(input.shape).to(output_dtype(kind, input))


def gradients(
    kind: Kind,
    mean: Tensor,
    invstd: Tensor,
    grad_output: Tensor,
    input: Tensor,
    weight: Vector,
    bias: Vector = None,
    residual: Tensor | None = None,
    average: Average | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of input, weight, bias and residual."""
    sets = _Sets(kind, input, mean, invstd, average)
    dz = sets.image(grad_output)
    if kind.activation:
        dz = activations.backward(
            kind.activation, kind.slope, sets.before_activation(weight, bias, residual), dz
        )
    rest = dz if weight is None else dz * sets.vector(weight)
    if kind.training:
        rest = rest - sets.average(rest) - sets.normalized * sets.average(rest * sets.normalized)
    axes, dtype = [0, *range(3, dz.ndim)], sets.dtype if weight is None else weight.dtype
    return (
        (rest * sets.invstd).reshape(input.shape).to(input.dtype),
        (dz * sets.normalized).sum(axes).reshape(input.shape[1]).to(dtype),
        dz.sum(axes).reshape(input.shape[1]).to(dtype),
        dz.reshape(input.shape).to(grad_output.dtype),
    )


def inverse_deviation(variance: Tensor, eps: float, like: Tensor) -> Tensor:
    return (variance + eps).rsqrt().to(sum_dtype(like))


def moved(running: Tensor, value: Tensor, momentum: float | Tensor) -> Tensor:
    """In this form a large old value cannot cancel the new one."""
    dtype = torch.promote_types(running.dtype, value.dtype)
    return (1 - momentum) * running.detach().to(dtype) + momentum * value.to(dtype)
