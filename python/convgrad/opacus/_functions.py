"""The layers' functions on detached parameters. Their backward passes give the recorder its shares."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convgrad import _core
from convgrad._arrays.torch import LIBRARY
from convgrad._torch import conv_calls
from convgrad._torch.activations import Activation
from convgrad._torch.geometry import Geometry, geometry_of
from convgrad._torch.modes import autocast_dtype, rounded, widens_group_norm
from convgrad._torch.norm_formulas import sum_dtype
from convgrad._torch.private import has_no_history, is_given_gradient
from convgrad.opacus._recorder import Call
from convgrad.opacus._shares import Product, Share, Stored, cheaper_form


def _detached(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach()


@lru_cache(maxsize=1024)
def _with_tf32(geometry: Geometry, allowed: bool) -> Geometry:
    return geometry._replace(allow_tf32=allowed)


def _no_batch(call: Call, input: Tensor) -> ValueError:
    return ValueError(f"{call.name} has an input of shape {tuple(input.shape)}, but clipping needs a batch")


class _Observe(torch.autograd.Function):
    """A hook on the output would be lost if that is a view and is then written to."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, output: Tensor, call: Call, sampler: Any, saved: Any) -> Tensor:
        ctx.call, ctx.sampler = call, sampler
        ctx.save_for_backward(*saved)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = ctx.saved_tensors  # first, as a checkpoint may repeat the model's forward pass
        if ctx.call.is_recorded(ctx, grad):
            # It is kept until the step, and the caller may fill its own buffer again before that.
            ctx.call.add(ctx.sampler(grad.clone() if is_given_gradient(grad) else grad, *saved))
        return None, grad, None, None, None


def observed(call: Call, output: Tensor, sampler: Callable[..., Iterable[Share]], *saved: Tensor) -> Tensor:
    """`sampler` will get the output's gradient and the saved tensors."""
    call.check_rows(output)
    return _Observe.apply(call.recorder.anchor, output, call, sampler, [each.detach() for each in saved])  # type: ignore[no-any-return]


def _conv_shares(
    call: Call, size: Any, geometry: Geometry, borrows: bool, grad: Tensor, input: Tensor
) -> Iterator[Share]:
    """With `borrows`, the input may be the caller's buffer, which NumPy can fill again unnoticed."""
    weight, bias = call.targets
    if weight:
        if geometry.allow_tf32 is None:
            geometry = _with_tf32(geometry, grad.is_cuda and LIBRARY.allows_tf32())
        share = cheaper_form(Product(weight, size, input, grad, geometry), call.batch.copies)
        yield share.with_own_input() if borrows and isinstance(share, Product) else share
    if bias:
        yield Stored(bias, _core.conv_bias(grad, per_sample=True, dtype=sum_dtype(grad)), call.batch.copies)


def conv(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if input.ndim != weight.ndim:
        raise _no_batch(call, input)
    input = rounded(input, autocast_dtype(input))
    output = conv_calls.conv(input, weight.detach(), _detached(bias), geometry)
    sampler = partial(_conv_shares, call, weight.shape, geometry, has_no_history(input))
    return observed(call, output, sampler, input)


def _linear_shares(call: Call, borrows: bool, grad: Tensor, input: Tensor) -> Iterator[Share]:
    """It is a pointwise convolution, in the precision of PyTorch's matrix products."""
    size = grad.shape[-1], input.shape[-1], 1
    tf32 = grad.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    images = (each.reshape(len(each), -1, each.shape[-1]).transpose(1, 2) for each in (grad, input))
    return _conv_shares(call, size, _with_tf32(geometry_of(size, 1, 0, 1, 1), tf32), borrows, *images)


def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if input.ndim < 2 or weight.ndim != 2:
        raise _no_batch(call, input)
    input = rounded(input, autocast_dtype(input))
    output = functional.linear(input, weight.detach(), _detached(bias))
    return observed(call, output, partial(_linear_shares, call, has_no_history(input)), input)


class _GroupNorm(torch.autograd.Function):
    """One backward call gives the input's gradient, and each sample's of the parameters."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, input: Tensor, residual: Any, call: Call, settings: Any) -> Tensor:
        groups, weight, bias, eps, activation, dtype = settings
        out = None if dtype == input.dtype else torch.empty_like(input, dtype=dtype)
        output, mean, invstd = _core.group_norm(
            input, groups, weight, bias, eps, activation=activation, residual=residual, out=out
        )
        ctx.call, ctx.activation = call, activation
        ctx.save_for_backward(input, weight, mean, invstd, bias, residual if activation else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight, mean, invstd, bias, residual = ctx.saved_tensors
        call, (_, of_input, of_residual, _, _) = ctx.call, ctx.needs_input_grad
        recorded = call.is_recorded(ctx, grad)
        mask = [of_input, *(recorded and each is not None for each in call.targets)]
        fused = {"bias": bias, "activation": ctx.activation, "residual": residual}
        dx, dw, db, *dr = _core.group_norm_backward(
            grad, input, weight, mean, invstd, per_sample=True, mask=mask, **fused
        )
        pairs = zip(call.targets, (dw, db), strict=True)
        call.add(Stored(target, rows, call.batch.copies) for target, rows in pairs if rows is not None)
        return None, dx, (*dr, grad)[0] if of_residual else None, None, None


def group_norm(
    call: Call,
    input: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation = None,
    residual: Tensor | None = None,
    widens: bool = True,
) -> Tensor:
    """With `widens`, autocast makes the output float32 on a GPU, as it does for PyTorch's group norm."""
    call.check_rows(input)
    dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    if widens and widens_group_norm(input):
        dtype = torch.promote_types(dtype, torch.float32)
    settings = (groups, _detached(weight), _detached(bias), eps, activation, dtype)
    residual = None if residual is None else residual.to(dtype)
    return _GroupNorm.apply(call.recorder.anchor, input, residual, call, settings)  # type: ignore[no-any-return]
