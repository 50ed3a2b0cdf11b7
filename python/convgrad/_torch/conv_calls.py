"""Convolutions and their gradients as differentiable functions of a caller's tensors."""

import operator
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convgrad import _core
from convgrad._core import InvalidValueError
from convgrad._torch import autocast, private
from convgrad._torch.checks import check_tensor, shape_of
from convgrad._torch.conv import Backward, Forward, InputGradient, WeightGradient, wants_channels_last
from convgrad._torch.eager_conv import ROUTINES, SHOWING_ROUTINES, profiled_conv, routine_of
from convgrad._torch.geometry import Geometry
from convgrad._torch.modes import autocast_dtype, is_exporting, rounded
from convgrad._torch.outline import Outline
from convgrad._torch.rules import LAYER, Rules, check_kept


def check_rank(name: str, weight_size: Sequence[int], spatial: int) -> None:
    if len(weight_size) != spatial + 2:
        raise InvalidValueError(
            f"{name} has shape {tuple(weight_size)}, but a {spatial}D convolution's has {spatial + 2} axes"
        )


def has_batch(name: str, size: Sequence[int], geometry: Geometry) -> bool:
    spatial = len(geometry.stride)
    if len(size) not in (spatial + 1, spatial + 2):
        raise InvalidValueError(
            f"{name} has shape {tuple(size)}, but a {spatial}D convolution needs {spatial + 2} axes, or "
            f"{spatial + 1} without a batch"
        )
    return len(size) == spatial + 2


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    rules: Rules | None = None,
    bits: int = 0,
) -> Tensor:
    if not (is_dynamo_compiling() or (bits and torch.is_grad_enabled())):
        eager = profiled_conv if private.is_profiling() else _core.eager_conv
        routines = ROUTINES if rules is None or rules[LAYER] is None else SHOWING_ROUTINES
        output: Tensor | None = eager(routines, routine_of, geometry, rules, input, weight, bias)
        if output is not None:
            return output
    check_kept(rules)
    check_tensor("input", input)
    check_tensor("bias", bias, optional=True)
    if not has_batch("input", input.shape, geometry):
        return conv(input.unsqueeze(0), weight, bias, geometry, rules, bits).squeeze(0)
    cast = autocast.for_convolution if is_exporting() else partial(rounded, dtype=autocast_dtype(input))
    input, weight, bias = cast(input), cast(weight), None if bias is None else cast(bias)
    forward = Forward(geometry, wants_channels_last(input, weight), (), rules, bits)
    return forward(input, weight, None, bias)  # type: ignore[no-any-return]


def size_of(name: str, size: object) -> tuple[int, ...]:
    if not isinstance(size, (tuple, list)) or not all(
        isinstance(each, (int, torch.SymInt)) or hasattr(each, "__index__") for each in size
    ):
        raise TypeError(f"{name} should be a tuple or list of ints, such as a tensor's .shape")
    size = [each if isinstance(each, (int, torch.SymInt)) else operator.index(each) for each in size]
    if any(each < 0 for each in size):
        raise InvalidValueError(f"{name} is {tuple(size)}, but should have no negative entry")
    return tuple(size)  # type: ignore[arg-type]


def conv_input(input_size: Sequence[int], weight: Tensor, grad_output: Tensor, geometry: Geometry) -> Tensor:
    check_tensor("grad_output", grad_output)
    size = size_of("input_size", input_size)
    if not has_batch("input_size", size, geometry):
        return conv_input((1, *size), weight, grad_output.unsqueeze(0), geometry).squeeze(0)
    gradient = InputGradient(geometry, wants_channels_last(weight, grad_output), size)
    return gradient(None, weight, grad_output, None)  # type: ignore[no-any-return]


def conv_weight(input: Tensor, weight_size: Sequence[int], grad_output: Tensor, geometry: Geometry) -> Tensor:
    check_tensor("input", input)
    check_tensor("grad_output", grad_output)
    if not has_batch("input", input.shape, geometry):
        input, grad_output = input.unsqueeze(0), grad_output.unsqueeze(0)
    gradient = WeightGradient(geometry, wants_channels_last(input, grad_output), tuple(weight_size))
    return gradient(input, None, grad_output, None)  # type: ignore[no-any-return]


def conv_backward(
    input: Tensor, weight: Tensor, grad_output: Tensor, geometry: Geometry, mask: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Of an operand that no wanted gradient needs, only the shape and strides are read."""
    check_tensor("grad_output", grad_output)
    if not has_batch("input", shape_of("input", input), geometry):
        dx, dw, db = conv_backward(input.unsqueeze(0), weight, grad_output.unsqueeze(0), geometry, mask)
        return None if dx is None else dx.squeeze(0), dw, db
    dtype, last = grad_output.dtype, wants_channels_last(input, weight)
    outlines = (
        Outline(input.shape, dtype, last),
        Outline(weight.shape, dtype, last),
        Outline(grad_output.shape[1:2], dtype),
    )
    wanted = [each if mask[index] else None for index, each in enumerate(outlines)]
    return tuple(
        Backward(geometry, wanted)(grad_output, input if mask[1] else None, weight if mask[0] else None)
    )
