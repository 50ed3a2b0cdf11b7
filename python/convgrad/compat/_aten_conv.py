"""ATen's convolution operators, with the argument names of their schemas."""

from collections.abc import Sequence

from torch import Tensor

from convgrad._torch import conv_calls
from convgrad._torch.checks import check_mask, shape_of
from convgrad._torch.geometry import Axes, geometry_of
from convgrad._torch.modes import without_cpu_autocast
from convgrad.compat import cudnn_convolution

Gradients = tuple[Tensor | None, ...]


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    transposed: bool,
    output_padding: Axes,
    groups: int,
) -> Tensor:
    geometry = geometry_of(
        shape_of("weight", weight), stride, padding, dilation, groups, transposed, output_padding
    )
    with without_cpu_autocast():
        return conv_calls.conv(input, weight, bias, geometry)


def convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    transposed: bool,
    output_padding: Axes,
    groups: int,
    output_mask: Sequence[bool],
) -> Gradients:
    check_mask(output_mask, 3)
    geometry = geometry_of(
        shape_of("weight", weight), stride, padding, dilation, groups, transposed, output_padding
    )
    return conv_calls.conv_backward(input, weight, grad_output, geometry, output_mask)


def cudnn_convolution_backward_input(
    self_size: Sequence[int],
    grad_output: Tensor,
    weight: Tensor,
    padding: Axes,
    stride: Axes,
    dilation: Axes,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool,
) -> Tensor:
    return cudnn_convolution.convolution_backward_input(
        self_size,
        weight,
        grad_output,
        stride,
        padding,
        dilation,
        groups,
        benchmark,
        deterministic,
        allow_tf32,
    )


def cudnn_convolution_backward_weight(
    weight_size: Sequence[int],
    grad_output: Tensor,
    self: Tensor,
    padding: Axes,
    stride: Axes,
    dilation: Axes,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool,
) -> Tensor:
    return cudnn_convolution.convolution_backward_weight(
        self,
        weight_size,
        grad_output,
        stride,
        padding,
        dilation,
        groups,
        benchmark,
        deterministic,
        allow_tf32,
    )


def cudnn_convolution_backward(
    self: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    padding: Axes,
    stride: Axes,
    dilation: Axes,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool,
    output_mask: Sequence[bool],
) -> Gradients:
    check_mask(output_mask, 2)
    geometry = geometry_of(shape_of("weight", weight), stride, padding, dilation, groups)
    geometry = geometry.with_flags(benchmark, deterministic, allow_tf32)
    return conv_calls.conv_backward(self, weight, grad_output, geometry, (*output_mask, False))[:2]


def cudnn_convolution_transpose_backward_input(
    grad_output: Tensor,
    weight: Tensor,
    padding: Axes,
    stride: Axes,
    dilation: Axes,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool,
) -> Tensor:
    """It is told no size, and is the plain convolution of grad_output."""
    geometry = geometry_of(shape_of("weight", weight), stride, padding, dilation, groups)
    return conv_calls.conv(
        grad_output, weight, None, geometry.with_flags(benchmark, deterministic, allow_tf32)
    )


def cudnn_convolution_transpose_backward_weight(
    weight_size: Sequence[int],
    grad_output: Tensor,
    self: Tensor,
    padding: Axes,
    stride: Axes,
    dilation: Axes,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool,
) -> Tensor:
    """It is told no output padding, which follows from grad_output's size."""
    size = conv_calls.size_of("weight_size", weight_size)
    geometry = geometry_of(size, stride, padding, dilation, groups, True)
    if len(shape_of("self", self)) == len(shape_of("grad_output", grad_output)) == len(size):
        least = geometry.output_size(self.shape, size)[2:]
        axes = zip(grad_output.shape[2:], least, geometry.stride, geometry.dilation, strict=True)
        extra = [have - need if 0 <= have - need < max(steps) else 0 for have, need, *steps in axes]
        geometry = geometry._replace(output_padding=tuple(extra))
    return conv_calls.conv_weight(
        self, size, grad_output, geometry.with_flags(benchmark, deterministic, allow_tf32)
    )


def cudnn_convolution_transpose_backward(
    self: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    padding: Axes,
    output_padding: Axes,
    stride: Axes,
    dilation: Axes,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool,
    output_mask: Sequence[bool],
) -> Gradients:
    check_mask(output_mask, 2)
    geometry = geometry_of(
        shape_of("weight", weight), stride, padding, dilation, groups, True, output_padding
    )
    geometry = geometry.with_flags(benchmark, deterministic, allow_tf32)
    return conv_calls.conv_backward(self, weight, grad_output, geometry, (*output_mask, False))[:2]
