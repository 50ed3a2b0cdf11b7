"""Operators in which a batch norm's map goes with the convolution that reads its result, not with its sums.

Like those of `conv_norm`, they stand in graphs that are differentiated already.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from convgrad import _core
from convgrad._torch import activations, conv, conv_norm, precompile
from convgrad._torch.conv_norm import parameters_of
from convgrad._torch.operation import Operation
from convgrad._torch.outline import Outline, Outlines, outline_of

FORWARD_TENSORS = ("mean", "invstd", "weight", "bias", "residual")
BACKWARD_TENSORS = ("input", "weight", "mean", "invstd", "grad_weight", "grad_bias", "bias")
_OVERWRITES = "bool overwrites=False"


def _schema(inner: type[Operation], tensors: Sequence[str], results: str, *flags: str) -> str:
    own = [f"Tensor? map_{name}=None" for name in tensors]
    settings = ["str? map_activation=None", "float map_slope=0.", *flags]
    return f"({', '.join([*parameters_of(inner), *own, *settings])}) -> {results}"


def _positions(inner: type[Operation], tensors: Sequence[str]) -> Sequence[int | None]:
    first = len(parameters_of(inner))
    return *inner.positions, *range(first, first + len(tensors))


class Forward(Operation):
    """`conv_norm.Forward`, whose input may be that of an earlier norm. It then also gives that norm's output.

    Otherwise that result is empty.
    """

    name = "norm_conv_batch_norm"
    positions = _positions(conv_norm.Forward, FORWARD_TENSORS)
    schema = _schema(conv_norm.Forward, FORWARD_TENSORS, "(Tensor, Tensor, Tensor, Tensor)")
    _INNER = len(conv_norm.Forward.positions)

    def __init__(self, inner: conv_norm.Forward, settings: Sequence[Any]) -> None:
        self.inner, self.activation = inner, activations.spelt(*settings)

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        count = len(parameters_of(conv_norm.Forward))
        return cls(conv_norm.Forward.parse(*arguments[:count]), arguments[count + len(FORWARD_TENSORS) :])

    def outlines(self, *tensors: Any) -> Outlines:
        mapped = Outline((0,), tensors[0].dtype) if tensors[self._INNER] is None else outline_of(tensors[0])
        return *self.inner.outlines(*tensors[: self._INNER]), mapped

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        inner = self.inner.prepared(*tensors[: self._INNER])
        count, activation = self._INNER, self.activation

        def run(input: Any, *rest: Any) -> Any:
            *vectors, residual = rest[count - 1 :]
            if vectors[0] is None:
                operand, mapped = input, input.new_empty(0)
            else:
                mapped = precompile.empty_like(input)
                operand = partial(
                    _core.batch_norm_apply,
                    input,
                    *vectors,
                    residual=residual,
                    activation=activation,
                    out=mapped,
                )
            return *inner(operand, *rest[: count - 1]), mapped

        return run


class _Backward(Operation):
    """The operation `INNER`, whose grad_output is that of a norm which has given its sums.

    If it `overwrites`, nothing else reads that tensor.
    """

    INNER: ClassVar[type[Operation]]

    def __init__(self, inner: Operation, settings: Sequence[Any]) -> None:
        self.inner, self.activation, self.overwrites = (
            inner,
            activations.spelt(*settings[:2]),
            any(settings[2:]),
        )

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        count = len(parameters_of(cls.INNER))
        return cls(cls.INNER.parse(*arguments[:count]), arguments[count + len(BACKWARD_TENSORS) :])

    def outlines(self, *tensors: Any) -> Outlines:
        return self.inner.outlines(*tensors[: -len(BACKWARD_TENSORS)])

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        first = -len(BACKWARD_TENSORS)
        inner, activation, overwrites = (
            self.inner.prepared(*tensors[:first]),
            self.activation,
            self.overwrites,
        )

        def run(grad_output: Any, *rest: Any) -> Any:
            scratch = grad_output if overwrites else precompile.empty_like(grad_output)
            operand = partial(
                _core.batch_norm_backward_apply,
                grad_output,
                *rest[first:-1],
                bias=rest[-1],
                activation=activation,
                scratch=scratch,
            )
            return inner(operand, *rest[:first])

        return run


class Backward(_Backward):
    name, INNER = "norm_conv_backward", conv.Backward
    positions = _positions(INNER, BACKWARD_TENSORS)
    schema = _schema(INNER, BACKWARD_TENSORS, "(Tensor?, Tensor?, Tensor?)", _OVERWRITES)


class BackwardBetween(_Backward):
    name, INNER, returns_list = "norm_conv_norm_backward", conv_norm.Backward, True
    positions = _positions(INNER, BACKWARD_TENSORS)
    schema = _schema(INNER, BACKWARD_TENSORS, "Tensor[]", _OVERWRITES)
