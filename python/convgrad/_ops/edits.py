"""Lazy operands in terms of PyTorch's own operations, for when a compiler or autograd has to follow them."""

from typing import Any

import torch
from torch import Tensor

from convgrad._lazy import Lazy

SCHEMA = "Tensor? scale, Tensor? shift, Tensor? channels, Tensor? samples"


def _factor(value: Any, like: Tensor) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    return like.new_full((), value, dtype=torch.promote_types(like.dtype, torch.float32))


def _choice(choice: Any, like: Tensor, axis: int) -> Tensor | None:
    """A mask or indices."""
    if choice is None or isinstance(choice, Tensor):
        return choice
    if isinstance(choice, slice):
        choice = range(like.shape[axis])[choice]
    if len(choice) == 0:
        return like.new_empty(0, dtype=torch.int64)
    if isinstance(choice, range):  # made on the device, so with no copy to wait for
        return torch.arange(choice.start, choice.stop, choice.step, device=like.device)
    return torch.tensor(list(choice), device=like.device)


def _keep(values: Tensor, choice: Any, axis: int) -> Tensor:
    chosen = _choice(choice, values, axis)
    if chosen is None:
        return values
    chosen = chosen.to(values.device)
    if chosen.dtype != torch.bool:
        nothing = torch.zeros(values.shape[axis], dtype=torch.bool, device=values.device)
        chosen = nothing.index_put((chosen,), torch.ones_like(chosen, dtype=torch.bool))
    return torch.where(chosen.reshape(-1, *[1] * (values.ndim - axis - 1)), values, 0)


def build(operand: Lazy[Tensor]) -> Tensor:
    """What a lazy operand with a batch axis stands for."""
    tensor, scale, shift, channels, samples, window = operand._given
    values = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    values = values if scale is None else values * scale
    values = values if shift is None else values + shift
    values = _keep(_keep(values.to(tensor.dtype), channels, 1), samples, 0)
    for axis, part in enumerate(window or (), 2):
        values = _keep(values, part, axis)
    return values


def split(operand: Lazy[Tensor]) -> tuple[Tensor, list[Tensor | None]]:
    """The tensor, and the edits as an operator takes them (`SCHEMA`)."""
    tensor, scale, shift, channels, samples, window = operand._given
    if window is not None:
        return build(operand), [None] * 4
    factors = [_factor(scale, tensor), _factor(shift, tensor)]
    return tensor, [*factors, _choice(channels, tensor, 1), _choice(samples, tensor, 0)]
