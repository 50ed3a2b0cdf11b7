"""The extension of jordan-g/PyTorch-cuDNN-Convolution. Stride comes before padding."""

from collections.abc import Sequence

from torch import Tensor

from convgrad._ops import conv
from convgrad._ops.layer import Axes, layer_of
from convgrad._ops.tensors import shape_of


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool | None = None,
) -> Tensor:
    layer = layer_of(shape_of("weight", weight), stride, padding, dilation, groups)
    return conv.conv(input, weight, bias, layer.with_flags(benchmark, deterministic, allow_tf32))


def convolution_backward_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool | None = None,
) -> Tensor:
    layer = layer_of(shape_of("weight", weight), stride, padding, dilation, groups)
    return conv.conv_input(
        input_size, weight, grad_output, layer.with_flags(benchmark, deterministic, allow_tf32)
    )


def convolution_backward_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool | None = None,
) -> Tensor:
    size = conv.size_of("weight_size", weight_size)
    layer = layer_of(size, stride, padding, dilation, groups)
    return conv.conv_weight(input, size, grad_output, layer.with_flags(benchmark, deterministic, allow_tf32))
