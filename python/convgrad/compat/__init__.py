"""The calls of retired PyTorch extensions and operators: code written for them needs only a new import."""

from convgrad.compat import aten, conv2d_backward, cudnn_convolution

__all__ = ["aten", "conv2d_backward", "cudnn_convolution"]
