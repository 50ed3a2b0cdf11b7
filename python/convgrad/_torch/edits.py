"""Lazy operands in terms of PyTorch's own operations, for when a compiler or autograd has to follow them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convgrad._arrays.lazy import Lazy
from convgrad._arrays.packed import Packed
from convgrad._torch import activations, rounding
from convgrad._torch.modes import are_plain, need_graph

SCHEMA = ", ".join(
    f"Tensor? {name}" for name in ("scale", "shift", "channels", "samples", "threshold", "step", "seed")
)
COUNT = SCHEMA.count("?")
STEPS_SCHEMA = "str? activation, float slope, str? grid"
NO_STEPS = (None, 0.0, None)

Steps = tuple[str | None, float, str | None]
Operand = Tensor | Lazy[Tensor]


def _factor(value: Any, like: Tensor) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    return like.new_full((), value, dtype=torch.promote_types(like.dtype, torch.float32))


def _seed(seed: Any, like: Tensor) -> Tensor | None:
    if seed is None or isinstance(seed, Tensor):
        return seed
    return like.new_full((), (seed + 2**63) % 2**64 - 2**63, dtype=torch.int64)


def _selection(selection: Any, like: Tensor, axis: int) -> Tensor | None:
    """A mask or indices."""
    if selection is None or isinstance(selection, Tensor):
        return selection
    if isinstance(selection, slice):
        selection = range(like.shape[axis])[selection]
    if len(selection) == 0:
        return like.new_empty(0, dtype=torch.int64)
    if isinstance(selection, range):  # made on the device, so with no copy to wait for
        return torch.arange(selection.start, selection.stop, selection.step, device=like.device)
    return torch.tensor(list(selection), device=like.device)


def _keep(values: Tensor, selection: Any, axis: int) -> Tensor:
    chosen = _selection(selection, values, axis)
    if chosen is None:
        return values
    chosen = chosen.to(values.device)
    if chosen.dtype != torch.bool:
        nothing = torch.zeros(values.shape[axis], dtype=torch.bool, device=values.device)
        chosen = nothing.index_put((chosen,), torch.ones_like(chosen, dtype=torch.bool))
    return torch.where(chosen.reshape(-1, *[1] * (values.ndim - axis - 1)), values, 0)


def tensors_of(operand: Operand) -> list[Tensor]:
    """All that it reads, its own tensor first."""
    return (
        [each for each in operand._given if isinstance(each, Tensor)]
        if isinstance(operand, Lazy)
        else [operand]
    )


def dtype_of(operand: Operand) -> torch.dtype:
    if not isinstance(operand, Lazy):
        return operand.dtype
    dtype = operand._tensor.dtype if operand._coded is None else operand._coded.dtype
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype  # type: ignore[no-any-return]


def build(operand: Operand) -> Tensor:
    """What an operand with a batch axis stands for."""
    if not isinstance(operand, Lazy):
        return operand
    if isinstance(operand, Packed):
        return operand.materialize()  # type: ignore[no-any-return]
    tensor, scale, shift, channels, samples, window, activation, threshold, grid, step, seed, _ = (
        operand._given
    )
    if operand._coded is not None:
        tensor = tensor.to(dtype_of(operand))
    values = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    values = values if scale is None else values * scale
    values = values if shift is None else values + shift
    values = activations.forward(*activations.parse(activation), values)
    seed, threshold, step = (
        _seed(seed, tensor),
        _factor(threshold, tensor),
        _factor(1 if step is None else step, tensor),
    )
    bits = None if seed is None else rounding.noise(seed.reshape(()).to(tensor.device), tensor.numel())
    if threshold is not None:
        values = rounding.thresholded(values, threshold.to(values), bits)
    if grid is not None and step is not None:
        values = rounding.on_grid(values, grid, step.to(values), bits)
    values = _keep(_keep(values.to(tensor.dtype), channels, 1), samples, 0)
    for axis, part in enumerate(window or (), 2):
        values = _keep(values, part, axis)
    return values


def value_of(operand: Operand) -> Tensor:
    """The same, by one kernel where nothing has to follow it."""
    read = tensors_of(operand)
    is_plain = isinstance(operand, Lazy) and are_plain(*read) and not need_graph(*read)
    return operand.materialize(batched=True) if is_plain else build(operand)  # type: ignore[union-attr]


def split(operand: Operand) -> tuple[Tensor, list[Tensor | None], Steps]:
    """The tensor, and the edits as an operator takes them (`SCHEMA` and `STEPS_SCHEMA`)."""
    if not isinstance(operand, Lazy) or operand._window is not None or operand._coded is not None:
        return build(operand), [None] * COUNT, NO_STEPS
    tensor, scale, shift, channels, samples, _, activation, threshold, grid, step, seed, _ = operand._given
    changes = [_factor(scale, tensor), _factor(shift, tensor)]
    changes += [_selection(channels, tensor, 1), _selection(samples, tensor, 0)]
    changes += [_factor(threshold, tensor), _factor(step, tensor), _seed(seed, tensor)]
    return tensor, changes, (*activations.parse(activation), grid)


def join(tensor: Operand, changes: Sequence[Any], steps: Steps) -> Operand:
    """The reverse."""
    name, slope, grid = steps
    for each in (*changes, name, grid):
        if each is not None:
            *linear, threshold, step, seed = changes
            activation = activations.spelt(name, slope)
            return Lazy(tensor, *linear, None, activation, threshold, grid, step, seed)  # type: ignore[arg-type,call-arg]
    return tensor
