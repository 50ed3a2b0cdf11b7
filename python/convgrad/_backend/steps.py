"""What a rewritten graph calls. These run while Inductor traces it, and leave convgrad's operators there.

Each is told its result's type, so none depends on autocast.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgrad._backend import interpolation
from convgrad._torch import (
    activations,
    conv,
    keepers,
    lazy_conv,
    norm_calls,
    norm_formulas,
    norm_saving,
    private,
)
from convgrad._torch.activations import Activation
from convgrad._torch.geometry import geometry_of
from convgrad._torch.norm_formulas import Kind, Vector
from convgrad._torch.operation import Tensors
from convgrad._torch.outline import Outlines, is_channels_last

__all__ = [
    "cast",
    "convolution",
    "in_order",
    "max_pool",
    "norm",
    "repeat_pixels",
    "round_all",
    "upsample_linearly",
    "with_contiguous_gradient",
]


class _Rounded(conv.Forward):
    """Computes with its last two tensors, the rounded weight and bias. The gradients go to those in the
    slots, in their own type, so they need no cast."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_operator_call = False

    def compute(self, *tensors: Any) -> Any:
        return super().compute(tensors[conv.INPUT], tensors[-2], None, tensors[-1])

    def saves(self, needs: Sequence[bool]) -> Sequence[bool]:
        return needs[conv.WEIGHT], False, False, False, needs[conv.INPUT], False

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        return *super().gradients((saved[conv.INPUT], saved[-2]), wanted, *grads), None, None


class _LazyOutput(NamedTuple):
    """A norm's, as activation(input * scale + shift). `output` is left unread, but gets the gradient."""

    output: Tensor
    input: Tensor
    scale: Tensor
    shift: Tensor
    activation: tuple[str | None, float]


class _RoundedLazy(_Rounded):
    """The input, scale and shift of a `_LazyOutput` come before its last two tensors."""

    def __init__(self, activation: tuple[str | None, float], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.activation = activation

    def compute(self, *tensors: Any) -> Any:
        output: Any = self.outlines(tensors[conv.INPUT], tensors[-2], None, tensors[-1])[0]
        return lazy_conv.Forward(self.activation, output, self.geometry).compute(*tensors[conv.BIAS + 1 :])

    def saves(self, needs: Sequence[bool]) -> Sequence[bool]:
        return *[False] * (conv.BIAS + 1), *[needs[conv.WEIGHT]] * 3, needs[conv.INPUT], False

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        of_weight = wanted[conv.WEIGHT]
        others = [None if slot == conv.WEIGHT else each for slot, each in enumerate(wanted)]
        gradients = [*super().gradients(saved, others, *grads), None, None, None]
        if of_weight:
            operation = lazy_conv.WeightGradient(self.activation, of_weight, self.geometry)
            gradients[conv.WEIGHT] = operation.compute(*saved[-5:-2], grads[0])
        return gradients


def round_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    rounded = [torch.empty_like(each, dtype=dtype) for each in tensors]
    private.copy_all(rounded, [each.detach() for each in tensors])
    return rounded


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, rounded: Tensor) -> Tensor:
        ctx.dtype = source.dtype
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0].to(ctx.dtype), None


def cast(weight: Tensor, dtype: torch.dtype, rounded_weight: Vector = None) -> Any:
    return weight.to(dtype) if rounded_weight is None else _Cast.apply(weight, rounded_weight)


def convolution(
    input: Tensor | _LazyOutput,
    weight: Tensor,
    bias: Vector,
    settings: Sequence[Any],
    bits: int,
    dtype: torch.dtype,
    channels_last: bool,
    rounded_weight: Vector = None,
    rounded_bias: Vector = None,
) -> Tensor:
    if rounded_weight is None:
        rounded_weight = weight.detach().to(dtype)
    if rounded_bias is None and bias is not None:
        rounded_bias = bias.detach().to(dtype)
    geometry, rounded = geometry_of(weight.shape, *settings), (rounded_weight, rounded_bias)
    if isinstance(input, _LazyOutput):
        lazy = _RoundedLazy(input.activation, geometry, channels_last)
        return lazy(input.output, weight, None, bias, *input[1:-1], *rounded)  # type: ignore[no-any-return]
    forward = _Rounded(geometry, channels_last, (), None, bits)
    batched = input.ndim == weight.ndim
    input = input.to(dtype) if batched else input.to(dtype).unsqueeze(0)
    if channels_last and not is_channels_last(input):
        input = in_order(input, [0, *range(2, input.ndim), 1])
    output: Tensor = forward(input, weight, None, bias, *rounded)
    return output if batched else output.squeeze(0)


class _InlinedMap(torch.autograd.Function):
    """Gives a norm's output by its formula, which Inductor fuses with the readers, and repeats for the
    backward pass. The operator's output is left unread, but still gets the gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, formula: Callable[[], Tensor]) -> Tensor:
        return formula().to(output.dtype, copy=True)  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


def norm(
    kind: str,
    input: Tensor,
    weight: Vector,
    bias: Vector,
    eps: float,
    groups: int,
    running_mean: Vector,
    running_var: Vector,
    training: bool,
    momentum: Any,
    batches: Vector,
    activation: Activation,
    residual: Tensor | None,
    bits: int,
    dtype: torch.dtype,
    inlined: bool = False,
    lazy: bool = False,
) -> Tensor | _LazyOutput:
    if residual is not None and activation == "relu":
        bits = bits or norm_saving.WHOLE
    # Inductor would not repeat this step if it came after the operator that reads the same input.
    widened = input.detach().to(norm_formulas.sum_dtype(input)) if inlined else input
    settings = (running_mean, running_var, weight, bias, training, momentum, eps)
    if kind == "group":
        wide = dtype != input.dtype
        output, used = norm_calls.group_norm(
            input, groups, weight, bias, eps, activation, residual, bits, wide
        )
    elif kind == "instance":
        output, used = norm_calls.instance_norm(input, *settings, activation, residual, bits)
    else:
        output, used = norm_calls.batch_norm(input, *settings, batches, activation, residual, bits)
    if lazy:
        with torch.no_grad():
            factors = norm_formulas.factors(input, used[0], used[1], weight, bias)
        return _LazyOutput(output, input.detach(), *factors, activations.parse(activation))
    if inlined:
        mean, invstd = used[0], used[1]
        name, slope = activations.parse(activation)
        given = Kind(False, mean.shape[1] if mean.ndim > 1 else 0, activation=name, slope=slope)
        formula = partial(norm_formulas.output, given, mean, invstd, widened, weight, bias, None)
        output = _InlinedMap.apply(output, formula)
    return output.to(dtype)


def max_pool(input: Tensor, window: Sequence[Any], ceil_mode: bool) -> Any:
    return keepers.pool_keeping_places(2, input, window, ceil_mode, for_inductor=True)


def repeat_pixels(input: Tensor, counts: Sequence[int], dtype: torch.dtype) -> Tensor:
    """It keeps the input's layout."""
    last = is_channels_last(input)
    values, first = (input.movedim(1, -1), 1) if last else (input, 2)
    values = values.to(dtype)
    for axis, count in reversed(list(enumerate(counts, first))):
        values = values.repeat_interleave(count, axis)
    return values.movedim(-1, 1) if last else values


def upsample_linearly(input: Tensor, size: Sequence[int], align_corners: bool, dtype: torch.dtype) -> Any:
    return interpolation.Upsampling.apply(input.to(dtype), size, align_corners)


def in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """With its axes in this order in memory, the slowest first."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class _ContiguousGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0].contiguous()


def with_contiguous_gradient(tensor: Tensor) -> Any:
    return _ContiguousGradient.apply(tensor)
