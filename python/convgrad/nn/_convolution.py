"""The way from a convolution module or function to the operation that suits its operands."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from convgrad._torch import conv_calls, overrides, private
from convgrad._torch.checks import check_traceable, shape_of
from convgrad._torch.geometry import geometry_of
from convgrad._torch.modes import dispatches_itself
from convgrad._torch.packing import bits_of
from convgrad._torch.rules import BoundRule, LayerRule, Rule, Rules, rules_of
from convgrad.nn._queue import WeightGradientQueue, check_queue
from convgrad.nn._queued_conv import queued_conv

NOT_WITH_QUEUE = "a layer with a queue keeps its whole input, so it cannot have save too"

# By whether it is transposed, and by the number of spatial axes less one.
_PYTORCHS = tuple(
    tuple(getattr(private.NATIVE, f"{name}{rank}d") for rank in (1, 2, 3))
    for name in ("conv", "conv_transpose")
)


def _pytorchs_arguments(settings: tuple[Any, ...]) -> tuple[Any, ...]:
    stride, padding, dilation, groups, transposed, output_padding = settings
    return (stride, padding, output_padding, groups, dilation) if transposed else settings[:4]


def _pytorch_takes(padding: Any, transposed: bool) -> bool:
    if isinstance(padding, tuple | list):
        return not any(isinstance(each, tuple | list) for each in padding)
    return not (transposed and isinstance(padding, str))


def convolution(
    spatial: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
    private_weight: bool,
    /,
    input_rule: Rule | None = None,
    weight_rule: Rule | None = None,
    bias_rule: Rule | None = None,
    queue: WeightGradientQueue | None = None,
    rule: LayerRule | BoundRule | None = None,
    save: str | None = None,
) -> Tensor:
    """`settings` are stride, padding, dilation, groups, transposed and output_padding."""
    steering = (
        rules_of(input_rule, weight_rule, bias_rule, rule),
        queue,
        private_weight,
        0 if save is None else bits_of(save),
    )
    if torch.compiler.is_compiling() and private.function_modes():
        with private.without_modes(overrides.OwnMode):
            return _compute(spatial, input, weight, bias, settings, *steering)
    if torch.compiler.is_compiling() or not has_torch_function_variadic(input, weight, bias):
        return _compute(spatial, input, weight, bias, settings, *steering)
    return _show_to_overrides(spatial, input, weight, bias, settings, steering)


def _show_to_overrides(
    spatial: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
    steering: tuple[Any, ...],
) -> Tensor:
    """An override may pass the call on in any spelling that PyTorch's function takes."""

    served = []

    def serve(*operands: Any) -> Tensor:
        served.append(torch.is_grad_enabled())
        return _compute(spatial, *operands, *steering)

    def plain(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        return serve(input, weight, bias, (stride, padding, dilation, groups, False, 0))

    def transposed(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        return serve(input, weight, bias, (stride, padding, dilation, groups, True, output_padding))

    check_traceable(input)
    _, padding, _, _, is_transposed, _ = settings
    compute: Any = transposed if is_transposed else plain
    arguments = (input, weight, bias, *_pytorchs_arguments(settings))
    if _pytorch_takes(padding, is_transposed):
        output = overrides.call_as(_PYTORCHS[is_transposed][spatial - 1], compute, arguments)
    else:
        output = overrides.call_as_itself(compute, arguments)
    if not any(served) and steering[0] is not None and getattr(output, "requires_grad", False):
        raise RuntimeError(
            "a convolution would lose its rule, as a tensor subclass or a mode has replaced the call"
        )
    return output


def _compute(
    spatial: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
    rules: Rules | None,
    queue: WeightGradientQueue | None,
    private_weight: bool,
    bits: int,
) -> Tensor:
    size = shape_of("weight", weight)
    conv_calls.check_rank("weight", size, spatial)
    geometry = geometry_of(size, *settings)
    if queue is not None:
        check_queue(queue)
        if bits:
            raise ValueError(NOT_WITH_QUEUE)
        return queued_conv(input, weight, bias, geometry, rules, queue, private_weight)
    if (
        rules is None
        and dispatches_itself(input, weight, bias)
        and _pytorch_takes(settings[1], geometry.transposed)
    ):
        function: Any = _PYTORCHS[geometry.transposed][spatial - 1]
        return function(input, weight, bias, *_pytorchs_arguments(settings))  # type: ignore[no-any-return]
    return conv_calls.conv(input, weight, bias, geometry, rules, bits)
