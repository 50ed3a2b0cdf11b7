"""`torch.nn.grad`: the same names and keywords, and differentiable as those are."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from convgrad._ops import conv
from convgrad._ops.layer import Axes, Padding, layer_of
from convgrad._ops.tensors import shape_of

__all__ = ["conv1d_input", "conv1d_weight", "conv2d_input", "conv2d_weight", "conv3d_input", "conv3d_weight"]


def _input(
    spatial: int, input_size: Sequence[int], weight: Tensor, grad_output: Tensor, *geometry: Any
) -> Tensor:
    conv.check_rank("weight", shape_of("weight", weight), spatial)
    return conv.conv_input(input_size, weight, grad_output, layer_of(weight.shape, *geometry))


def _weight(
    spatial: int, input: Tensor, weight_size: Sequence[int], grad_output: Tensor, *geometry: Any
) -> Tensor:
    size = conv.size_of("weight_size", weight_size)
    conv.check_rank("weight_size", size, spatial)
    return conv.conv_weight(input, size, grad_output, layer_of(size, *geometry))


def conv1d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of a 1D convolution's input."""
    return _input(1, input_size, weight, grad_output, stride, padding, dilation, groups)


def conv1d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of a 1D convolution's weight."""
    return _weight(1, input, weight_size, grad_output, stride, padding, dilation, groups)


def conv2d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of a 2D convolution's input."""
    return _input(2, input_size, weight, grad_output, stride, padding, dilation, groups)


def conv2d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of a 2D convolution's weight."""
    return _weight(2, input, weight_size, grad_output, stride, padding, dilation, groups)


def conv3d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of a 3D convolution's input."""
    return _input(3, input_size, weight, grad_output, stride, padding, dilation, groups)


def conv3d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of a 3D convolution's weight."""
    return _weight(3, input, weight_size, grad_output, stride, padding, dilation, groups)
