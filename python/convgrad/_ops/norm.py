"""Batch norm as a differentiable function."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convgrad import _core
from convgrad._ops import norm_stages as stages
from convgrad._ops.norm_stages import Vector
from convgrad._ops.tensors import LIBRARY, are_plain, check_tensor, in_transform, need_graph


def _formulas(
    mean: Tensor, invstd: Tensor, training: bool, grad_output: Tensor, input: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients in PyTorch's own operations, for their derivatives' sake."""
    x, dy = input.to(invstd.dtype), grad_output.to(invstd.dtype)
    axes, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    mean, invstd = mean.view(shape), invstd.view(shape)
    if training:  # the values stay as they are, but now depend on the input
        variance, own_mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        mean = mean + (own_mean - own_mean.detach())
        invstd = invstd * (1 + (variance - variance.detach()) * invstd.square()).rsqrt()
    normalized = (x - mean) * invstd
    products = dy * normalized
    rest = (
        dy - dy.mean(axes, keepdim=True) - normalized * products.mean(axes, keepdim=True) if training else dy
    )
    dx = rest * (invstd * weight.view(shape))
    return dx.to(input.dtype), products.sum(axes).to(weight.dtype), dy.sum(axes).to(weight.dtype)


class _Backward(torch.autograd.Function):
    """The backward pass, where a graph of it is wanted."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.save_for_backward(*arguments[:5])
        ctx.training = arguments[5]
        return tuple(stages.backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        grad_output, input, weight, mean, invstd = ctx.saved_tensors
        input = torch.zeros_like(grad_output) if input is None else input  # no wanted gradient uses it
        operands = (grad_output, input, torch.ones_like(invstd) if weight is None else weight)
        results, pull_back, *_ = torch.func.vjp(partial(_formulas, mean, invstd, ctx.training), *operands)
        filled = [
            torch.zeros_like(result) if grad is None else grad
            for result, grad in zip(results, grads, strict=True)
        ]
        pairs = zip(pull_back(tuple(filled)), ctx.needs_input_grad, strict=False)
        return *[each if needed else None for each, needed in pairs], None, None, None, None


def gradients(
    grad_output: Tensor,
    input: Tensor | None,
    weight: Vector,
    mean: Tensor,
    invstd: Tensor,
    training: bool,
    mask: Sequence[bool],
) -> Sequence[Tensor | None]:
    function: Any = _Backward.apply if need_graph(grad_output, input, weight) else stages.backward
    return function(grad_output, input, weight, mean, invstd, training, mask)  # type: ignore[no-any-return]


def _remember(
    ctx: Any, input: Tensor, mean: Tensor, invstd: Tensor, weight: Vector, bias: Vector, training: bool
) -> None:
    """With fixed statistics, only the weight's gradient uses the input."""
    ctx.mask = mask = [each is not None and each.requires_grad for each in (input, weight, bias)]
    ctx.training = training
    ctx.save_for_backward(input if mask[1] or (training and mask[0]) else None, weight, mean, invstd)


def _saved_gradients(ctx: Any, grad_output: Tensor) -> Sequence[Tensor | None]:
    input, weight, mean, invstd = ctx.saved_tensors
    return gradients(grad_output, input, weight, mean, invstd, ctx.training, ctx.mask)


def _forward(
    input: Tensor, weight: Vector, bias: Vector, state: Sequence[Any]
) -> tuple[Tensor, Tensor, Tensor]:
    running_mean, running_var, *settings = state
    out = stages.empty_output(input)
    return _core.batch_norm(input, running_mean, running_var, weight, bias, *settings, out=out)


class _BatchNorm(torch.autograd.Function):
    """For plain tensors. The statistics leave in a list, since each further output would cost host time."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Vector, bias: Vector, state: Sequence[Any], statistics: list[Tensor]
    ) -> Tensor:
        output, mean, invstd = _forward(input, weight, bias, state)
        _remember(ctx, input, mean, invstd, weight, bias, state[2])
        statistics += (mean, invstd)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return *_saved_gradients(ctx, grad_output), None, None


def _operator_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _remember(ctx, *inputs)


def _operator_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    grad_input, grad_weight, grad_bias = _saved_gradients(ctx, grad_output)
    return grad_input, None, None, grad_weight, grad_bias, None


torch.library.register_autograd(
    "convgrad::batch_norm_apply", _operator_backward, setup_context=_operator_context, lib=LIBRARY
)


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
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the mean and 1 / std that it used."""
    if are_plain(input, weight, bias, running_mean, running_var) and not in_transform():
        state = (running_mean, running_var, training, momentum, eps)
        if not need_graph(input, weight, bias):
            return _forward(input, weight, bias, state)
        statistics: list[Tensor] = []
        return _BatchNorm.apply(input, weight, bias, state, statistics), statistics[0], statistics[1]
    check_tensor("input", input)
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    for name, vector in vectors.items():
        check_tensor(name, vector, optional=True)
    if in_transform():  # PyTorch's own kernels, which have the rules for batches and tangents
        return torch.native_batch_norm(
            input, weight, bias, running_mean, running_var, training, momentum, eps
        )
    if training:
        mean, invstd = _own_statistics(input, running_mean, running_var, momentum, eps)
    else:
        mean, invstd = fixed_statistics(input, running_mean, running_var, eps)
    return stages.apply(input, mean, invstd, weight, bias, training), mean, invstd
