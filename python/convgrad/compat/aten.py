"""Stands in for `torch.ops.aten`. In the `cudnn_*` calls, padding comes before stride."""

from convgrad.compat._aten_conv import (
    convolution,
    convolution_backward,
    cudnn_convolution_backward,
    cudnn_convolution_backward_input,
    cudnn_convolution_backward_weight,
    cudnn_convolution_transpose_backward,
    cudnn_convolution_transpose_backward_input,
    cudnn_convolution_transpose_backward_weight,
)

__all__ = [
    "convolution",
    "convolution_backward",
    "cudnn_convolution_backward",
    "cudnn_convolution_backward_input",
    "cudnn_convolution_backward_weight",
    "cudnn_convolution_transpose_backward",
    "cudnn_convolution_transpose_backward_input",
    "cudnn_convolution_transpose_backward_weight",
]
