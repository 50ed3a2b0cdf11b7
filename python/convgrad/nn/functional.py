"""`torch.nn.functional`'s convolutions and norms.

The convolutions also take rules and a queue. The norms also take an activation, and a residual to add before
it. All take `save`.
"""

from typing import TypedDict, Unpack

from torch import Tensor

from convgrad._arrays.flags import flag
from convgrad._torch.activations import Activation
from convgrad._torch.geometry import Axes, Padding
from convgrad._torch.packing import bits_of
from convgrad._torch.rules import LayerRule, Rule
from convgrad.nn import _normalization
from convgrad.nn._convolution import convolution
from convgrad.nn._queue import WeightGradientQueue

__all__ = [
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "group_norm",
    "instance_norm",
]


class Backward(TypedDict, total=False):
    """The keywords that steer a convolution's backward pass."""

    rule: LayerRule | None
    input_rule: Rule | None
    weight_rule: Rule | None
    bias_rule: Rule | None
    queue: WeightGradientQueue | None
    save: str | None


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
    **backward: Unpack[Backward],
) -> Tensor:
    return convolution(
        1, input, weight, bias, (stride, padding, dilation, groups, False, 0), False, **backward
    )


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
    **backward: Unpack[Backward],
) -> Tensor:
    return convolution(
        2, input, weight, bias, (stride, padding, dilation, groups, False, 0), False, **backward
    )


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
    **backward: Unpack[Backward],
) -> Tensor:
    return convolution(
        3, input, weight, bias, (stride, padding, dilation, groups, False, 0), False, **backward
    )


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Padding = 0,
    output_padding: Axes = 0,
    groups: int = 1,
    dilation: Axes = 1,
    **backward: Unpack[Backward],
) -> Tensor:
    settings = (stride, padding, dilation, groups, True, output_padding)
    return convolution(1, input, weight, bias, settings, False, **backward)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Padding = 0,
    output_padding: Axes = 0,
    groups: int = 1,
    dilation: Axes = 1,
    **backward: Unpack[Backward],
) -> Tensor:
    settings = (stride, padding, dilation, groups, True, output_padding)
    return convolution(2, input, weight, bias, settings, False, **backward)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Axes = 1,
    padding: Padding = 0,
    output_padding: Axes = 0,
    groups: int = 1,
    dilation: Axes = 1,
    **backward: Unpack[Backward],
) -> Tensor:
    settings = (stride, padding, dilation, groups, True, output_padding)
    return convolution(3, input, weight, bias, settings, False, **backward)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    save: str | None = None,
) -> Tensor:
    if momentum is None:
        raise TypeError(
            "momentum is None, but should be a number; for a cumulative average, pass 1 / the number of "
            "batches so far"
        )
    if type(training) is not bool:
        training = flag("training", training)
    if getattr(weight, "ndim", 1) > 1 or getattr(bias, "ndim", 1) > 1:  # PyTorch only counts their values
        weight, bias = (each if each is None else each.flatten() for each in (weight, bias))
    vectors = (running_mean, running_var, weight, bias)
    if (
        isinstance(input, Tensor) and input.ndim == 1 and len(input) == 0
    ):  # PyTorch takes it as an empty batch
        channels = next((each.numel() for each in vectors if isinstance(each, Tensor)), 1)
        return batch_norm(input.view(0, channels), *vectors, training, momentum, eps).flatten()
    return _normalization.batch_norm(
        input, *vectors, training, momentum, eps, None, activation, residual, bits_of(save)
    )


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    save: str | None = None,
) -> Tensor:
    return _normalization.group_norm(
        input, num_groups, weight, bias, eps, activation, residual, bits_of(save)
    )


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    save: str | None = None,
) -> Tensor:
    own = flag("use_input_stats", use_input_stats)
    arguments = (input, running_mean, running_var, weight, bias, own, momentum, eps)
    return _normalization.instance_norm(arguments, activation, residual, bits_of(save))
