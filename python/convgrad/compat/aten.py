"""Stands in for `torch.ops.aten`. In the `cudnn_*` calls, padding comes before stride."""

from typing import Any

import torch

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
from convgrad.compat._aten_norm import (
    _batch_norm_impl_index,
    _batch_norm_impl_index_backward,
    batch_norm_backward,
    native_batch_norm,
    native_batch_norm_backward,
)

__all__ = [
    "_batch_norm_impl_index",
    "_batch_norm_impl_index_backward",
    "batch_norm_backward",
    "convolution",
    "convolution_backward",
    "cudnn_convolution_backward",
    "cudnn_convolution_backward_input",
    "cudnn_convolution_backward_weight",
    "cudnn_convolution_transpose_backward",
    "cudnn_convolution_transpose_backward_input",
    "cudnn_convolution_transpose_backward_weight",
    "native_batch_norm",
    "native_batch_norm_backward",
]

for _name in __all__:
    globals()[_name].default = globals()[_name]  # the overload, as in aten.convolution.default


def __getattr__(name: str) -> Any:
    """All other operators are PyTorch's."""
    if name.startswith("__") and not hasattr(torch.Tensor, name):  # such as __path__, but not __and__
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.ops.aten, name)
