"""The operations of the norms: each direction whole, and batch norm's stages for sums that span several
processes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from convgrad import _core
from convgrad._torch import norm_formulas as formulas
from convgrad._torch import norm_saving, packing
from convgrad._torch.modes import is_batched
from convgrad._torch.norm_formulas import Kind, output_dtype, sum_dtype
from convgrad._torch.operation import Axes, Operation, Tensors, mapped_first, merge
from convgrad._torch.outline import Outline, Outlines, is_channels_last, outline_of, recipe_of

MOST_AXES = 5  # that C takes

_AFFINE = "Tensor? weight, Tensor? bias"
_ACTIVATION = "str? activation=None, float slope=0."
_BACKWARD_OPERANDS = "Tensor grad_output, Tensor? input, Tensor? weight, Tensor? mean, Tensor invstd"


def _output_outline(kind: Kind, input: Tensor) -> Outline:
    """In the input's layout. As in PyTorch, a batch norm's is never channels-last in 1D."""
    return Outline(
        input.shape,
        output_dtype(kind, input),
        bool(input.ndim > 3 or kind.groups) and is_channels_last(input),
    )


def _uses_input(kind: Kind, needs_input: bool, needs_weight: bool) -> bool:
    """With fixed statistics and no activation, only the weight's gradient does."""
    return needs_weight or (kind.training and needs_input) or kind.activation is not None


def fixed_statistics(
    like: Tensor, running_mean: Tensor, running_var: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    dtype = sum_dtype(like)
    invstd = formulas.inverse_deviation(running_var.to(dtype), eps, like)
    return running_mean.to(dtype, copy=True), invstd


def own_statistics(input: Tensor, eps: float, groups: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Mean, invstd and the biased variance, with no graph."""
    values = input.detach()
    if groups:
        values = values.reshape(1, input.shape[0] * groups, math.prod(input.shape[1:]) // groups)
    mean, variance = Statistics(torch.float64).compute(values)
    if groups:
        mean, variance = mean.reshape(input.shape[0], groups), variance.reshape(input.shape[0], groups)
    return mean.to(sum_dtype(input)), formulas.inverse_deviation(variance, eps, input), variance


class Forward(Operation):
    """Gives the output, and the mean and invstd that it used as the two parts of one tensor.

    Its tensors are input, weight, bias, residual, the running mean and variance, and the counter of batches.
    """

    positions: ClassVar[Sequence[int | None]] = range(7)
    statistics = 1

    def __init__(self, kind: Kind, momentum: Any, eps: float) -> None:
        self.kind, self.momentum, self.eps = kind, momentum, eps

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(Kind(cls is Training, 0, *arguments[9:]), *arguments[7:9])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return *tensors, self.momentum, self.eps, *self.kind[2:]

    def outlines(self, *tensors: Any) -> Outlines:
        input, groups = tensors[0], self.kind.groups
        sets = (input.shape[0], groups) if groups else input.shape[1:2]
        return _output_outline(self.kind, input), Outline((2, *sets), sum_dtype(input))

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        recipes = tuple(map(recipe_of, self.outlines(*tensors)))
        return lambda *tensors: _core.run_norm(recipes, self.kind, *(*tensors, self.momentum, self.eps))

    def saves(self, needs: Sequence[bool]) -> Sequence[bool]:
        """The activation's input is not among them, as it is worked out again."""
        kind = self.kind
        if kind.bits and kind.activation in packing.RECTIFIERS:  # the output tells their derivative
            kind = self._recomputed()
        activated = kind.activation is not None
        return _uses_input(kind, needs[0], needs[1]), True, activated, activated, False, False, False

    def _recomputed(self) -> Kind:
        """Without an activation whose derivative is kept. One from a rounded input would be biased."""
        return Kind(self.kind.training, self.kind.groups) if self.kind.bits else self.kind

    def shrink(self, given: Tensors, saved: Tensors, results: Any) -> tuple[Tensors, Any]:
        return norm_saving.shrink(self.kind, given, saved, *results) if self.kind.bits else (saved, None)

    def restore(self, kept: Tensors, note: Any, grad: Tensor) -> Tensors:
        return norm_saving.restore(self.kind, kept, note, grad)

    def computed(self, wanted: Outlines) -> Outlines:
        """The gradients that take a kernel. Without an activation, the residual's is grad_output itself."""
        return *wanted[:3], wanted[3] if self._recomputed().activation else None

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        if any(wanted[4:6]):
            raise RuntimeError(f"convgrad::{self.name} has no derivative by the running statistics")
        kind = self._recomputed()
        grad = grads[0] if kind.activation == self.kind.activation else saved[-2]
        backward = Backward(kind, [each is not None for each in self.computed(wanted)])
        dx, dw, db, dr = backward(grad, *saved[:4], saved[-1][0], saved[-1][1])
        return dx, dw, db, grad if wanted[3] and dr is None else dr, None, None, None

    def transformed(self, *tensors: Any) -> Any:
        input, _, _, _, running_mean, running_var, batches = tensors
        if not self.kind.training:
            mean, invstd = fixed_statistics(input, running_mean, running_var, self.eps)
        else:
            mean, invstd, _ = own_statistics(input, self.eps, self.kind.groups)
            if running_mean is not None:  # only this call may write to a buffer that a transform has captured
                torch.native_batch_norm(
                    input.detach(), None, None, running_mean, running_var, True, self.momentum, self.eps
                )
        if batches is not None:
            batches.add_(1)
        return formulas.output(self.kind, mean, invstd, *tensors[:4]), torch.stack((mean, invstd))

    def batched(self, count: int, axes: Axes, *tensors: Any) -> tuple[Any, Any]:
        return torch.vmap(self.transformed, tuple(axes))(*tensors), (0, 0)


_OPERANDS = f"Tensor input, {_AFFINE}, Tensor? residual"
_REST = f"float eps, {_ACTIVATION}, bool wide=False, int bits=0) -> (Tensor, Tensor)"


class Training(Forward):
    name = "batch_norm"
    schema = (
        f"({_OPERANDS}, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches, "
        f"float momentum, {_REST}"
    )


class Frozen(Forward):
    name = "frozen_batch_norm"
    schema = (
        f"({_OPERANDS}, Tensor running_mean, Tensor running_var, Tensor? batches, float momentum, {_REST}"
    )


class Grouped(Forward):
    name, positions = "group_norm", (0, 1, 2, 3, None, None, None)
    schema = f"({_OPERANDS}, SymInt groups, {_REST}"

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(Kind(True, arguments[4], *arguments[6:]), 0.0, arguments[5])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return *tensors[:4], self.kind.groups, self.eps, *self.kind[2:]


def forward_of(kind: Kind, momentum: Any, eps: float) -> Forward:
    return (Grouped if kind.groups else Training if kind.training else Frozen)(kind, momentum, eps)


class Backward(Operation):
    """Of any norm: the gradients of input, weight, bias and residual, with None where the mask is false.

    Its tensors are grad_output, those four, mean and invstd. With `bits`, the input is its codes.
    """

    name, positions, returns_list = "batch_norm_backward", (0, 1, 2, 7, 8, 3, 4), True
    schema = (
        f"({_BACKWARD_OPERANDS}, bool training, bool[] mask, Tensor? bias=None, Tensor? residual=None, "
        f"SymInt groups=0, {_ACTIVATION}, int bits=0, bool channels_last=False) -> Tensor[]"
    )

    def __init__(self, kind: Kind, mask: Sequence[bool], bits: int = 0, channels_last: bool = False) -> None:
        self.kind, self.mask = kind, [*mask, False][:4]
        self.bits, self.channels_last = bits, channels_last

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(Kind(arguments[5], *arguments[9:12]), arguments[6], *arguments[12:])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        settings = (*self.kind[1:4], self.bits, self.channels_last)
        return *tensors[:3], *tensors[5:], self.kind.training, self.mask, *tensors[3:5], *settings

    def dispatch(self, *tensors: Any) -> Any:
        results = list(super().dispatch(*tensors))
        return tuple([results.pop(0) if each else None for each in self.mask])

    def _outline_of_input(self, grad_output: Tensor, input: Tensor | None) -> Outline:
        if self.bits:
            return Outline(grad_output.shape, grad_output.dtype, self.channels_last)
        return outline_of(grad_output if input is None else input)

    def outlines(self, *tensors: Any) -> Outlines:
        grad_output, input, weight, _, residual = tensors[:5]
        vector = Outline(grad_output.shape[1:2], sum_dtype(grad_output) if weight is None else weight.dtype)
        return (
            self._outline_of_input(grad_output, input) if self.mask[0] else None,
            vector if self.mask[1] else None,
            vector if self.mask[2] else None,
            outline_of(residual) if self.mask[3] else None,
        )

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        recipes = tuple(map(recipe_of, self.outlines(*tensors)))
        outline = self._outline_of_input(*tensors[:2])

        def run(grad_output: Tensor, input: Any, *rest: Any) -> Any:
            if self.bits:  # the CPU would unpack it in the workspace, which has a limit
                packed = packing.as_operand(input, outline, self.bits)
                input = packed if grad_output.is_cuda else packed.materialize()
            return _core.run_norm_backward(recipes, self.kind, grad_output, input, *(*rest[:3], rest[3:]))

        return run

    def saves(self, needs: Sequence[bool]) -> Sequence[bool]:
        return [True] * len(needs)

    def _formulas(self, grad_output: Tensor, input: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
        """No wanted gradient uses an input that is missing."""
        *others, mean, invstd = rest
        input = invstd.new_zeros(grad_output.shape, dtype=grad_output.dtype) if input is None else input
        return formulas.gradients(self.kind, mean, invstd, grad_output, input, *others)

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        def function(*varying: Tensor) -> list[Tensor]:
            others = iter(varying)
            results = self._formulas(
                *[next(others) if need else each for each, need in zip(saved, wanted, strict=True)]
            )
            return [each for each, grad in zip(results, grads, strict=True) if grad is not None]

        _, pull_back, *_ = torch.func.vjp(
            function, *[each for each, need in zip(saved, wanted, strict=True) if need]
        )
        found = iter(pull_back([each for each in grads if each is not None]))
        return [need and next(found) for need in wanted]

    def transformed(self, *tensors: Any) -> Any:
        return [
            each if wanted else None for each, wanted in zip(self._formulas(*tensors), self.mask, strict=True)
        ]

    def __call__(self, *tensors: Any) -> Any:
        if not any(self.mask):
            return None, None, None, None
        if isinstance(codes := tensors[1], packing.Codes):
            reading = Backward(self.kind, self.mask, codes.bits, codes.channels_last)
            return reading.compute(tensors[0], codes.tensor, *tensors[2:])
        return self.transformed(*tensors) if is_batched(tensors[0]) else super().__call__(*tensors)


class Statistics(Operation):
    """Each channel's mean and biased variance. That of float32 data may need float64's range."""

    name, positions = "batch_norm_statistics", (0,)
    schema = "(Tensor input, ScalarType? dtype=None) -> (Tensor, Tensor)"

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(*arguments[1:])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return tensors[0], self.dtype

    def outlines(self, *tensors: Any) -> Sequence[Outline]:
        return [Outline(tensors[0].shape[1:2], self.dtype or sum_dtype(tensors[0]))] * 2

    def run(self, *tensors: Any) -> Any:
        out = [each.empty(tensors[0]) for each in self.outlines(*tensors)]
        return _core.batch_norm_statistics(tensors[0], out=out)

    def batched(self, count: int, axes: Axes, *tensors: Any) -> tuple[Any, Any]:
        results = self.dispatch(merge(tensors[0], axes[0], count, 1))
        channels = mapped_first(tensors[0], axes[0], count).shape[2]
        return tuple(each.unflatten(0, (count, channels)) for each in results), (0, 0)


class Apply(Operation):
    """The output from given statistics. `training` tells the derivative that they are the input's own."""

    name, positions = "batch_norm_apply", range(5)
    schema = f"(Tensor input, Tensor mean, Tensor invstd, {_AFFINE}, bool training) -> Tensor"

    def __init__(self, training: bool) -> None:
        self.kind = Kind(training)

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(arguments[5])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return *tensors, self.kind.training

    def outlines(self, *tensors: Any) -> Outlines:
        return [_output_outline(self.kind, tensors[0])]

    def run(self, *tensors: Any) -> Any:
        return _core.batch_norm_apply(*tensors, out=_output_outline(self.kind, tensors[0]).empty(tensors[0]))

    def saves(self, needs: Sequence[bool]) -> Sequence[bool]:
        return _uses_input(self.kind, needs[0], needs[3]), True, True, True, False

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        input, mean, invstd, weight, _ = saved
        backward = Backward(self.kind, [wanted[each] is not None for each in (0, 3, 4)])
        dx, dw, db, _ = backward(grads[0], input, weight, None, None, mean, invstd)
        return dx, None, None, dw, db

    def transformed(self, *tensors: Any) -> Any:
        input, mean, invstd, weight, bias = tensors
        return formulas.output(self.kind, mean, invstd, input, weight, bias, None)


class BackwardSums(Operation):
    name, positions = "batch_norm_backward_sums", range(5)
    schema = f"({_BACKWARD_OPERANDS}) -> (Tensor, Tensor)"

    def outlines(self, *tensors: Any) -> Outlines:
        return Statistics().outlines(*tensors)

    def run(self, *tensors: Any) -> Any:
        return _core.batch_norm_backward_sums(*tensors)


class BackwardApply(Operation):
    """grad_input, from the means of the two sums' terms, so that the count can stay on the device."""

    name, positions = "batch_norm_backward_apply", range(7)
    schema = f"({_BACKWARD_OPERANDS}, Tensor weight_term, Tensor bias_term) -> Tensor"

    def outlines(self, *tensors: Any) -> Outlines:
        return [outline_of(tensors[1])]

    def run(self, *tensors: Any) -> Any:
        return _core.batch_norm_backward_apply(*(*tensors, 1), out=outline_of(tensors[1]).empty(tensors[1]))
