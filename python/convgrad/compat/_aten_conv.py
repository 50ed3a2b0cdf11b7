"""ATen's convolution operators, with the argument names of their schemas."""

from collections.abc import Sequence

from torch import Tensor

from convgrad._ops import conv
from convgrad._ops.autograd import bias_gradient
from convgrad._ops.layer import Axes, Layer, layer_of
from convgrad._ops.tensors import check_mask, shape_of
from convgrad.compat import cudnn_convolution

Pair = tuple[Tensor | None, Tensor | None]


def _pair(input: Tensor, weight: Tensor, grad_output: Tensor, layer: Layer, mask: Sequence[bool]) -> Pair:
    """Of an operand that no wanted gradient needs, only the shape and strides are read."""
    return (
        conv.conv_input(shape_of("input", input), weight, grad_output, layer, input) if mask[0] else None,
        conv.conv_weight(input, weight.shape, grad_output, layer, weight) if mask[1] else None,
    )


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
    layer = layer_of(
        shape_of("weight", weight), stride, padding, dilation, groups, transposed, output_padding
    )
    return conv.conv(input, weight, bias, layer)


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
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    check_mask(output_mask, 3)
    layer = layer_of(
        shape_of("weight", weight), stride, padding, dilation, groups, transposed, output_padding
    )
    batched = conv.has_batch("grad_output", shape_of("grad_output", grad_output), layer)
    pair = _pair(input, weight, grad_output, layer, output_mask)
    if not output_mask[2]:
        return *pair, None
    return *pair, bias_gradient(grad_output if batched else grad_output[None], grad_output.dtype)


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
) -> Pair:
    check_mask(output_mask, 2)
    layer = layer_of(shape_of("weight", weight), stride, padding, dilation, groups)
    return _pair(
        self, weight, grad_output, layer.with_flags(benchmark, deterministic, allow_tf32), output_mask
    )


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
    layer = layer_of(shape_of("weight", weight), stride, padding, dilation, groups)
    return conv.conv(grad_output, weight, None, layer.with_flags(benchmark, deterministic, allow_tf32))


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
    size = conv.size_of("weight_size", weight_size)
    layer = layer_of(size, stride, padding, dilation, groups, True)
    if len(shape_of("self", self)) == len(shape_of("grad_output", grad_output)) == len(size):
        least = layer.output_size(self.shape, size)[2:]
        axes = zip(grad_output.shape[2:], least, layer.stride, layer.dilation, strict=True)
        extra = [have - need if 0 <= have - need < max(steps) else 0 for have, need, *steps in axes]
        layer = layer._replace(output_padding=tuple(extra))
    return conv.conv_weight(self, size, grad_output, layer.with_flags(benchmark, deterministic, allow_tf32))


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
) -> Pair:
    check_mask(output_mask, 2)
    layer = layer_of(shape_of("weight", weight), stride, padding, dilation, groups, True, output_padding)
    return _pair(
        self, weight, grad_output, layer.with_flags(benchmark, deterministic, allow_tf32), output_mask
    )
