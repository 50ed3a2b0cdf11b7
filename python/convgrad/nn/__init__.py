"""PyTorch's convolution and norm modules, computed by convgrad."""

from convgrad._torch.rules import Gradients, Layer, LayerRule, Rule
from convgrad.nn import _replacing, functional  # noqa: F401 (the first registers a hook)
from convgrad.nn._batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from convgrad.nn._conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from convgrad.nn._convert import convert, revert
from convgrad.nn._coverage import Coverage, coverage
from convgrad.nn._norm import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from convgrad.nn._queue import WeightGradientQueue
from convgrad.nn._route import route

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Coverage",
    "Gradients",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "Layer",
    "LayerRule",
    "Rule",
    "SyncBatchNorm",
    "WeightGradientQueue",
    "convert",
    "coverage",
    "functional",
    "revert",
    "route",
]
