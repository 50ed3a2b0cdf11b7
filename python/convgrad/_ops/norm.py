"""Batch norm as a differentiable function."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convgrad import _core
from convgrad._ops import norm_stages as stages
from convgrad._ops.eager import Recipe, Recorded, shortened
from convgrad._ops.norm_stages import Vector
from convgrad._ops.tensors import LIBRARY, Outline, check_tensor, in_transform, need_graph, outline_of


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


def _mask(*tensors: Tensor | None) -> list[bool]:
    return [each is not None and each.requires_grad for each in tensors]


def _uses_input(mask: Sequence[bool], training: bool) -> bool:
    """With fixed statistics, only the weight's gradient does."""
    return mask[1] or (training and mask[0])


class NormRoutine(NamedTuple):
    """As a convolution's. C reads the fields up to grad_bias."""

    training: bool
    apply: Callable[..., Tensor] | None
    saves_input: bool
    counts: bool  # whether the kernel can add to the counter of batches
    output: Recipe
    statistics: Recipe
    grad_input: Recipe | None
    grad_weight: Recipe | None
    grad_bias: Recipe | None

    mask: Sequence[bool]


ROUTINES: dict[object, NormRoutine] = {}


def routine_of(training: bool, input: Tensor, weight: Vector, bias: Vector, *rest: Any) -> NormRoutine:
    _, _, batches, _, _ = rest
    mask = [each and torch.is_grad_enabled() for each in _mask(input, weight, bias)]
    channels, dtype = input.shape[1] if input.ndim > 1 else 0, stages.sum_dtype(input)
    parameter = Outline((channels,), dtype if weight is None else weight.dtype, False)
    counter = None if batches is None else (batches.dtype, batches.ndim, batches.device)
    return NormRoutine(
        training,
        _apply if any(mask) else None,
        _uses_input(mask, training),
        counter == (torch.int64, 0, input.device) and input.numel() > 0,
        stages.output_outline(input).recipe(),
        Outline((2, channels), dtype, False).recipe(),
        outline_of(input).recipe() if mask[0] else None,
        parameter.recipe() if mask[1] else None,
        parameter.recipe() if mask[2] else None,
        mask,
    )


def _general_backward(routine: NormRoutine, grad_output: Tensor, *saved: Any) -> tuple[Any, ...]:
    input, weight, (mean, invstd) = saved
    return None, *gradients(grad_output, input, weight, mean, invstd, routine.training, routine.mask)


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    arguments: Any = ctx.state, grad_output, *ctx.saved_tensors
    return _core.eager_batch_norm_backward(*arguments) or _general_backward(*arguments)


class _BatchNorm(Recorded):
    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return _general_backward(ctx.state, grad_output, *ctx.saved_tensors)


_apply = shortened(_BatchNorm, _backward)


def _operator_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, mean, invstd, weight, bias, ctx.training = inputs
    ctx.mask = _mask(input, weight, bias)
    ctx.save_for_backward(input if _uses_input(ctx.mask, ctx.training) else None, weight, mean, invstd)


def _operator_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, mean, invstd = ctx.saved_tensors
    grad_input, grad_weight, grad_bias = gradients(
        grad_output, input, weight, mean, invstd, ctx.training, ctx.mask
    )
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
    batches: Vector = None,
) -> tuple[Tensor, Iterable[Tensor]]:
    """The output, and the mean and 1 / std that it used. It adds 1 to `batches`, which is for training."""
    if not is_dynamo_compiling():
        tensors = input, weight, bias, running_mean, running_var, batches
        results = _core.eager_batch_norm(ROUTINES, routine_of, bool(training), *tensors, momentum, eps)
        if results is not None:
            return results  # type: ignore[no-any-return]
    check_tensor("input", input)
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    for name, vector in vectors.items():
        check_tensor(name, vector, optional=True)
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
