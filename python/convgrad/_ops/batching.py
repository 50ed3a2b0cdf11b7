"""The convolution operators under torch.vmap: many calls as one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convgrad._ops import passes
from convgrad._ops.layer import Layer
from convgrad._ops.passes import BIAS, INPUT, OUTPUT, WEIGHT
from convgrad._ops.tensors import LIBRARY, Outline

Axis = int | None  # where a tensor has the mapped axis


def mapped_first(tensor: Tensor, axis: Axis, count: int) -> Tensor:
    return tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def merge(tensor: Tensor, axis: Axis, count: int, into: int) -> Tensor:
    """Makes the mapped axis the outer part of another."""
    return mapped_first(tensor, axis, count).movedim(0, into).flatten(into, into + 1)


def _as_one(
    slot: int, operands: list[Any], axes: Sequence[Axis], count: int, layer: Layer, result: Outline
) -> tuple[Tensor, int]:
    """Calls that share their parameters are one with more samples. Others are one with more groups."""
    shared = slot != WEIGHT and axes[WEIGHT] is None and axes[BIAS] is None
    into = (0, None, 0, None) if shared else (1, 0, 1, 0)
    merged = [
        tensor if tensor is None or target is None else merge(tensor, axis, count, target)
        for tensor, axis, target in zip(operands, axes, into, strict=True)
    ]
    size, axis = list(result.size), into[slot] or 0
    extent = size[axis]
    size[axis] *= count
    layer = layer if shared else layer._replace(groups=layer.groups * count)
    out = passes.dispatch(slot, merged, layer, result._replace(size=size))
    return out.unflatten(axis, (count, extent)), axis  # type: ignore[no-untyped-call]


def _map_pass(slot: int, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    count, leading = info.batch_size, arguments[:3]
    axes = [axis if isinstance(axis, int) else None for axis in in_dims[:3]]
    one_call = [
        value if axis is None else value.new_empty(()).expand(value.movedim(axis, 0).shape[1:])
        for value, axis in zip(leading, axes, strict=True)
    ]
    _, layer, result = passes.parse(slot, [*one_call, *arguments[3:]])
    operands = [value if isinstance(value, Tensor) else None for value in leading]
    operands.insert(OUTPUT if slot == OUTPUT else BIAS, None)
    axes.insert(OUTPUT if slot == OUTPUT else BIAS, None)
    if slot == WEIGHT and one_call[INPUT].shape[0] == 1 and not torch.is_grad_enabled():
        input, grad_output = (merge(operands[each], axes[each], count, 0) for each in (INPUT, OUTPUT))  # type: ignore[arg-type]
        return passes.PER_SAMPLE_OPERATOR(input, result.size, grad_output, *layer), 0
    return _as_one(slot, operands, axes, count, layer, result)


def _map_per_sample(
    info: Any, in_dims: Sequence[Any], input: Tensor, size: Sequence[int], grad_output: Tensor, *layer: Any
) -> tuple[Tensor, int]:
    input = mapped_first(input, in_dims[INPUT], info.batch_size)
    grad_output = merge(grad_output, in_dims[OUTPUT], info.batch_size, 0)
    out = passes.PER_SAMPLE_OPERATOR(input.flatten(0, 1), size, grad_output, *layer)
    return out.unflatten(0, input.shape[:2]), 0


def register() -> None:
    for slot, operator in enumerate(passes.OPERATORS):
        torch.library.register_vmap(operator, partial(_map_pass, slot), lib=LIBRARY)
    torch.library.register_vmap(passes.PER_SAMPLE_OPERATOR, _map_per_sample, lib=LIBRARY)
