"""Each gradient of a convolution or a norm as a call of its own, for PyTorch and NumPy arrays."""

from convgrad._arrays.explain import Explanation, explain
from convgrad._arrays.lazy import Lazy, lazy
from convgrad._arrays.magnitudes import magnitudes
from convgrad._arrays.packed import Packed, pack
from convgrad._core import (
    InvalidTypeError,
    InvalidValueError,
    PerformanceWarning,
    UnsupportedError,
    batch_norm,
    batch_norm_apply,
    batch_norm_backward,
    batch_norm_backward_apply,
    batch_norm_backward_sums,
    batch_norm_statistics,
    conv,
    conv_backward,
    conv_bias,
    conv_input,
    conv_weight,
    conv_weight_norms,
    group_norm,
    group_norm_backward,
)
from convgrad._core import version as __version__

__all__ = [
    "Explanation",
    "InvalidTypeError",
    "InvalidValueError",
    "Lazy",
    "Packed",
    "PerformanceWarning",
    "UnsupportedError",
    "__version__",
    "batch_norm",
    "batch_norm_apply",
    "batch_norm_backward",
    "batch_norm_backward_apply",
    "batch_norm_backward_sums",
    "batch_norm_statistics",
    "conv",
    "conv_backward",
    "conv_bias",
    "conv_input",
    "conv_weight",
    "conv_weight_norms",
    "explain",
    "group_norm",
    "group_norm_backward",
    "lazy",
    "magnitudes",
    "pack",
]
