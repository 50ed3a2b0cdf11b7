"""Batch norm as a differentiable function."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling

from convgrad import _core
from convgrad._ops import norm_stages as stages
from convgrad._ops.eager_norm import ROUTINES, profiled_batch_norm, routine_of
from convgrad._ops.norm_stages import Vector
from convgrad._ops.tensors import check_tensor, in_transform


def track(running: Vector, value: Tensor, momentum: float | Tensor) -> None:
    if running is not None:
        running.copy_(running + (value - running) * momentum)


def fixed_statistics(
    like: Tensor, running_mean: Vector, running_var: Vector, eps: float
) -> tuple[Tensor, Tensor]:
    if running_mean is None or running_var is None:
        raise ValueError("running_mean and running_var are both needed without training, but one is None")
    dtype = stages.sum_dtype(like)
    return running_mean.detach().to(dtype, copy=True), (running_var.detach().to(dtype) + eps).rsqrt()


def _own_statistics(
    input: Tensor, running_mean: Vector, running_var: Vector, momentum: float | Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The operators write to none of their arguments, which compilers prefer."""
    count = input.numel() // max(input.shape[1], 1)
    if count == 1:
        raise ValueError(
            f"input has shape {tuple(input.shape)}, but training needs more than 1 value per channel"
        )
    mean, variance = stages.statistics(input.detach())
    if count > 0:
        track(running_mean, mean, momentum)
        track(running_var, variance * (count / (count - 1)), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm(
    input: Tensor,
    running_mean: Vector,
    running_var: Vector,
    weight: Vector,
    bias: Vector,
    training: bool,
    momentum: Any,
    eps: float,
    batches: Vector = None,
) -> tuple[Tensor, Iterable[Tensor]]:
    """The output, and the mean and 1 / std that it used. It adds 1 to `batches`, which is for training."""
    if not is_dynamo_compiling():
        eager = profiled_batch_norm if profiler._is_profiler_enabled else _core.eager_batch_norm
        mean, var, mode = running_mean, running_var, bool(training)
        results = eager(ROUTINES, routine_of, mode, input, weight, bias, mean, var, batches, momentum, eps)
        if results is not None:
            return results  # type: ignore[no-any-return]
    check_tensor("input", input)
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    for name, vector in vectors.items():
        check_tensor(name, vector, optional=True)
        if vector is not None and input.is_meta and vector.shape != input.shape[1:2]:  # C checks all others
            raise ValueError(
                f"{name} has shape {tuple(vector.shape)}, but should have a value for each channel of input, "
                f"of shape {tuple(input.shape)}"
            )
    if in_transform():  # PyTorch's own kernels, which have the rules for batches and tangents
        output, mean, invstd = torch.native_batch_norm(
            input, weight, bias, running_mean, running_var, training, momentum, eps
        )
    else:
        if training:
            mean, invstd = _own_statistics(input, running_mean, running_var, momentum, eps)
        else:
            mean, invstd = fixed_statistics(input, running_mean, running_var, eps)
        output = torch.ops.convgrad.batch_norm_apply.default(input, mean, invstd, weight, bias, training)
    if batches is not None:
        batches.add_(1)
    return output, (mean, invstd)
