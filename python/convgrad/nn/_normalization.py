"""The way from a norm module or function to the operation that suits its operands."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn, strided
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from convgrad._torch import norm_calls, overrides, private, sync_norm
from convgrad._torch.activations import Activation
from convgrad._torch.checks import check_traceable
from convgrad._torch.norm_formulas import Vector


def in_pytorchs_layout(input: Any, is_group_norm: bool) -> Any:
    """Code that was written for PyTorch's group or instance norm may take views of its result, which is
    contiguous but for a group norm of images on the CPU."""
    if not isinstance(input, Tensor) or input.layout != strided:
        return input  # and refused clearly
    return input if is_group_norm and input.is_cpu and input.ndim in (4, 5) else input.contiguous()


def _show_to_overrides(
    shown: Callable[..., Tensor],
    compute: Callable[..., tuple[Tensor, Any]],
    arguments: tuple[Any, ...],
    activation: Activation,
    residual: Tensor | None,
    bits: int,
) -> Tensor:
    """They know no norm with an activation or a residual, so they see those steps apart."""

    def output_of(*given: Any, **keywords: Any) -> Tensor:
        return compute(*given, bits=bits, **keywords)[0]

    check_traceable(arguments[0])
    with private.without_modes(overrides.OwnMode):
        if not has_torch_function_variadic(*arguments[:5], residual):
            return output_of(*arguments, activation=activation, residual=residual)
    return norm_calls.unfused(overrides.call_as(shown, output_of, arguments), activation, residual, bits)


def _batch_norm(
    input: Tensor,
    running_mean: Vector,
    running_var: Vector,
    weight: Vector = None,
    bias: Vector = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
    **fused: Any,
) -> tuple[Tensor, Any]:
    """An override may pass the call on in any spelling that PyTorch's function takes."""
    vectors = (running_mean, running_var, weight, bias)
    return norm_calls.batch_norm(input, *vectors, training, momentum, eps, **fused)


def batch_norm(
    input: Tensor,
    mean: Vector,
    var: Vector,
    weight: Vector,
    bias: Vector,
    training: bool,
    momentum: Any,
    eps: float,
    batches: Vector,
    activation: Activation,
    residual: Tensor | None,
    bits: int,
) -> Tensor:
    """It adds 1 to `batches`, which is for training."""
    arguments = (input, mean, var, weight, bias, training, momentum, eps)
    if not has_torch_function_variadic(input, mean, var, weight, bias, residual) or is_compiling():
        return norm_calls.batch_norm(*arguments, batches, activation, residual, bits)[0]
    output = _show_to_overrides(nn.functional.batch_norm, _batch_norm, arguments, activation, residual, bits)
    if batches is not None:
        batches.add_(1)
    return output


def group_norm(
    input: Tensor,
    groups: int,
    weight: Vector,
    bias: Vector,
    eps: float,
    activation: Activation,
    residual: Tensor | None,
    bits: int,
) -> Tensor:
    arguments = (input, groups, weight, bias, eps)
    if not has_torch_function_variadic(input, weight, bias, residual) or is_compiling():
        return norm_calls.group_norm(*arguments, activation, residual, bits)[0]
    return _show_to_overrides(
        nn.functional.group_norm, norm_calls.group_norm, arguments, activation, residual, bits
    )


def instance_norm(
    arguments: tuple[Any, ...], activation: Activation, residual: Tensor | None, bits: int
) -> Tensor:
    """`arguments` are all those of PyTorch's function."""
    if not has_torch_function_variadic(*arguments[:5], residual) or is_compiling():
        return norm_calls.instance_norm(*arguments, activation=activation, residual=residual, bits=bits)[0]  # type: ignore[misc]
    return _show_to_overrides(
        nn.functional.instance_norm, norm_calls.instance_norm, arguments, activation, residual, bits
    )


def sync_batch_norm(*arguments: Any) -> Tensor:
    if not has_torch_function_variadic(*arguments[:5]) or is_compiling():
        return sync_norm.sync_batch_norm(*arguments)
    return overrides.call_as_itself(sync_norm.sync_batch_norm, arguments)
