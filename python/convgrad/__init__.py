"""Each gradient of a convolution as a call of its own, for PyTorch and NumPy arrays."""

from convgrad._core import (
    UnsupportedError,
    conv,
    conv_backward,
    conv_bias,
    conv_input,
    conv_weight,
    conv_weight_norms,
)
from convgrad._core import version as __version__
from convgrad._explain import Explanation, explain
from convgrad._lazy import Lazy, lazy

__all__ = [
    "Explanation",
    "Lazy",
    "UnsupportedError",
    "__version__",
    "conv",
    "conv_backward",
    "conv_bias",
    "conv_input",
    "conv_weight",
    "conv_weight_norms",
    "explain",
    "lazy",
]
