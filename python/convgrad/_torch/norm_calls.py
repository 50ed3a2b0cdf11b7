"""The norms as differentiable functions of a caller's tensors."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from convgrad import _core
from convgrad._core import InvalidValueError
from convgrad._torch import activations, autocast, keepers, known_statistics, norm, private
from convgrad._torch.activations import Activation
from convgrad._torch.checks import check_tensor
from convgrad._torch.eager_norm import ROUTINES, profiled_batch_norm, profiled_group_norm, routine_of
from convgrad._torch.modes import dispatches_itself, in_transform, is_exporting, need_graph, widens_group_norm
from convgrad._torch.norm_formulas import Kind, Vector, moved, output_dtype
from convgrad._torch.packing import RECTIFIERS

_PLAIN = Kind(False), Kind(True)  # by training
_HALVES = (torch.bfloat16, torch.float16)


def check_running(running_mean: Vector, running_var: Vector) -> None:
    if running_mean is None or running_var is None:
        raise InvalidValueError(
            "running_mean and running_var are both needed without training, but one is None"
        )


def check_input(input: Tensor) -> None:
    check_tensor("input", input)
    if input.ndim < 2:
        raise InvalidValueError(f"input has shape {tuple(input.shape)}, but needs a batch and channels")


def check_arguments(
    kind: Kind,
    input: Tensor,
    weight: Vector,
    bias: Vector,
    running_mean: Vector,
    running_var: Vector,
    momentum: Any,
    eps: float,
) -> None:
    """What C checks in a whole forward pass, for the ways that reach it later or never."""
    check_input(input)
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    for name, vector in vectors.items():
        check_tensor(name, vector, optional=True)
        if vector is not None and vector.shape != input.shape[1:2]:
            raise InvalidValueError(
                f"{name} has shape {tuple(vector.shape)}, but should have a value for each channel of input, "
                f"of shape {tuple(input.shape)}"
            )
    if not kind.training:
        check_running(running_mean, running_var)
    elif (running_mean is None) != (running_var is None):
        raise InvalidValueError("only one of running_mean and running_var is given; give both or neither")
    if kind.groups and input.shape[1] % kind.groups:
        raise InvalidValueError(
            f"input has {input.shape[1]} channels, which cannot be divided into {kind.groups} groups"
        )
    if not (0 < eps < math.inf or (eps == 0 and not kind.training)):
        raise InvalidValueError(f"eps is {eps}, but must be finite and positive, or 0 without training")
    if not isinstance(momentum, Tensor) and not -math.inf < momentum < math.inf:
        raise InvalidValueError(f"momentum is {momentum}, but must be finite")


def unfused(output: Tensor, activation: Activation, residual: Tensor | None, bits: int = 0) -> Tensor:
    """The same steps after a norm that cannot take them."""
    (name, slope), total = activations.parse(activation), output if residual is None else output + residual
    if bits and name in RECTIFIERS:
        return keepers.rectify(name, total, slope if name == "leaky_relu" else 0.0)
    return activations.forward(name, slope, total)


def _kind_of(
    training: bool,
    groups: int,
    activation: Activation,
    input: Tensor,
    residual: Tensor | None,
    bits: int,
    wide: bool = False,
) -> tuple[Kind, Tensor | None]:
    """With the residual in the output's type, which is float32 if the residual is, as in a sum."""
    if residual is not None:
        check_input(input)
        check_tensor("residual", residual)
        if residual.shape != input.shape:
            raise InvalidValueError(
                f"residual has shape {tuple(residual.shape)}, but should have input's, {tuple(input.shape)}"
            )
        wide = wide or (residual.dtype == torch.float32 and input.dtype in _HALVES)
    kind = Kind(training, groups, *activations.parse(activation), wide, bits)
    if residual is not None and residual.dtype != output_dtype(kind, input):
        residual = residual.to(output_dtype(kind, input))
    return kind, residual


def _move_running(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, count: int, momentum: Any
) -> None:
    running_mean.detach().copy_(moved(running_mean, mean, momentum))
    running_var.detach().copy_(moved(running_var, variance * (count / (count - 1)), momentum))


def _normalize(
    kind: Kind, input: Tensor, weight: Vector, bias: Vector, residual: Tensor | None, *rest: Any
) -> Any:
    """The output, and the mean and invstd that it used. `rest` is the running mean and variance, a counter of
    batches to add 1 to, momentum and eps."""
    if not (is_dynamo_compiling() or kind.bits):
        eager = _core.eager_norm
        if private.is_profiling():
            eager = profiled_group_norm if kind.groups else profiled_batch_norm
        results = eager(ROUTINES, routine_of, kind, input, weight, bias, residual, *rest)
        if results is not None:
            return results
    running_mean, running_var, batches, momentum, eps = rest
    check_arguments(kind, input, weight, bias, running_mean, running_var, momentum, eps)
    if input.ndim > norm.MOST_AXES:
        flat = None if residual is None else residual.flatten(norm.MOST_AXES - 1)
        output, statistics = _normalize(kind, input.flatten(norm.MOST_AXES - 1), weight, bias, flat, *rest)
        return output.reshape(input.shape), statistics
    if kind.training and not kind.groups and input.numel() == input.shape[1] > 0:
        raise InvalidValueError(
            f"input has shape {tuple(input.shape)}, but training needs more than 1 value per channel"
        )

    if kind.bits and kind.activation == "leaky_relu" and kind.slope < 0:  # its output does not tell its mask
        output, statistics = _normalize(kind._replace(activation=None), input, weight, bias, residual, *rest)
        return keepers.rectify("leaky_relu", output, kind.slope), statistics
    if dispatches_itself(input, weight, bias):  # a subclass such as DTensor knows PyTorch's operators
        if kind.groups:
            output, statistics = torch.group_norm(input, kind.groups, weight, bias, eps), ()
        else:
            output, *statistics = torch.native_batch_norm(
                input, weight, bias, running_mean, running_var, kind.training, momentum, eps
            )
    elif kind.training and isinstance(momentum, Tensor):  # in stages, as it stays on the device
        *statistics, variance = norm.own_statistics(input, eps)
        output = norm.Apply(True)(input, *statistics, weight, bias)
        if running_mean is not None and input.numel() > 0:
            _move_running(
                running_mean, running_var, statistics[0], variance, input.numel() // input.shape[1], momentum
            )
    elif not kind.training and (need_graph(running_mean, running_var) or in_transform()):
        forward = norm.forward_of(kind, 0.0, eps)
        return forward.transformed(input, weight, bias, residual, running_mean, running_var, batches)
    else:
        running = [
            each.detach() if each is not None and each.requires_grad else each
            for each in (running_mean, running_var)
        ]
        forward = norm.forward_of(kind, momentum if kind.training else 0.0, eps)
        return forward(input, weight, bias, residual, *running, batches)
    if batches is not None:
        batches.add_(1)
    return activations.forward(
        kind.activation, kind.slope, output if residual is None else output + residual
    ), statistics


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
    activation: Activation = None,
    residual: Tensor | None = None,
    bits: int = 0,
) -> tuple[Tensor, Any]:
    """The output, and the mean and invstd that it used. It adds 1 to `batches`, which is for training."""
    if activation is None and residual is None and not (bits or is_dynamo_compiling()):
        kind = _PLAIN[bool(training)]
    else:
        kind, residual = _kind_of(bool(training), 0, activation, input, residual, bits)
    return _normalize(kind, input, weight, bias, residual, running_mean, running_var, batches, momentum, eps)  # type: ignore[no-any-return]


def _normalize_groups(
    kind: Kind, input: Tensor, weight: Vector, bias: Vector, residual: Tensor | None, eps: float
) -> tuple[Tensor, Any]:
    output, statistics = _normalize(kind, input, weight, bias, residual, None, None, None, 0.0, eps)
    if not is_dynamo_compiling() and output.requires_grad:
        known_statistics.keep(input, kind.groups, eps, statistics)
    return output, statistics


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Vector = None,
    bias: Vector = None,
    eps: float = 1e-5,
    activation: Activation = None,
    residual: Tensor | None = None,
    bits: int = 0,
    wide: bool | None = None,
) -> tuple[Tensor, Any]:
    """Gives what `batch_norm` does. `wide` asks for float32 from a 16-bit input. By default autocast does so
    on a GPU, as for PyTorch's."""
    check_input(input)
    groups = operator.index(num_groups)
    if groups < 1:
        raise InvalidValueError(f"num_groups is {groups}, but should be at least 1")
    if wide is None and is_exporting() and input.is_cuda:
        input, wide = autocast.for_group_norm(input), False
    elif wide is None:
        wide = input.dtype in _HALVES and widens_group_norm(input)
    kind, residual = _kind_of(True, groups, activation, input, residual, bits, wide)
    return _normalize_groups(kind, input, weight, bias, residual, eps)


def instance_norm(
    input: Tensor,
    running_mean: Vector = None,
    running_var: Vector = None,
    weight: Vector = None,
    bias: Vector = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: Activation = None,
    residual: Tensor | None = None,
    bits: int = 0,
) -> tuple[Tensor, Any]:
    if not use_input_stats:
        return batch_norm(
            input, running_mean, running_var, weight, bias, False, 0.0, eps, None, activation, residual, bits
        )
    check_input(input)
    pixels = math.prod(input.shape[2:])
    if pixels == 1:
        raise InvalidValueError(
            f"input has shape {tuple(input.shape)}, but instance norm needs more than 1 pixel"
        )
    kind, residual = _kind_of(True, max(operator.index(input.shape[1]), 1), activation, input, residual, bits)
    if running_mean is not None or running_var is not None:
        check_arguments(kind, input, weight, bias, running_mean, running_var, momentum, eps)
    output, statistics = _normalize_groups(kind, input, weight, bias, residual, eps)
    # Last, as a checkpoint that repeats the call stops once it has what is saved.
    if running_mean is not None and running_var is not None and input.numel() > 0:
        if private.in_functorch():  # where only PyTorch's own operator may write to a buffer
            torch.instance_norm(
                input.detach(), None, None, running_mean, running_var, True, momentum, eps, False
            )
        else:
            mean, _, variance = norm.own_statistics(input, eps, kind.groups)
            _move_running(running_mean, running_var, mean.mean(0), variance.mean(0), pixels, momentum)
    return output, statistics
