"""A convolution's pass and the norm's that reads its result, as one operator for each direction.

The compiler's backend puts them into graphs that are differentiated already, so they have no derivative.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch

from convgrad import _core
from convgrad._arrays.packed import STORAGES
from convgrad._torch import conv, edits, norm, packing
from convgrad._torch.geometry import SCHEMA, Geometry
from convgrad._torch.operation import Operation
from convgrad._torch.outline import Outline, Outlines, recipe_of


def parameters_of(kind: type[Operation]) -> list[str]:
    return kind.schema.partition(") -> ")[0][1:].split(", ")


_CONV_FORWARD = 4 + len(Geometry._fields)  # how many arguments are the convolution's
_CONV_BACKWARD = len(parameters_of(conv.Backward))


def _forward_schema(second: type[norm.Forward]) -> str:
    return (
        f"(Tensor conv_input, Tensor conv_weight, Tensor? conv_bias, {SCHEMA}, bool channels_last, "
        f"{', '.join(parameters_of(second)[1:])}, bool maps=True) -> (Tensor, Tensor, Tensor)"
    )


class Forward(Operation):
    """Gives the batch norm's results, and then the convolution's. The norm's arguments keep their names.

    Unless it `maps`, the norm gives its statistics alone, and its output is empty.
    """

    name = "conv_batch_norm"
    positions: ClassVar[Sequence[int | None]] = (0, 1, 2, *range(_CONV_FORWARD, _CONV_FORWARD + 6))
    NORM: ClassVar[type[norm.Forward]] = norm.Training
    schema = _forward_schema(NORM)

    def __init__(self, first: conv.Forward, second: norm.Forward, maps: bool) -> None:
        self.first, self.second, self.maps = first, second, maps

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        end = _CONV_FORWARD + len(parameters_of(cls.NORM)) - 1
        own, others = arguments[:_CONV_FORWARD], arguments[_CONV_FORWARD:end]
        return cls(conv.Forward.parse(*own), cls.NORM.parse(None, *others), all(arguments[end:]))

    def outlines(self, *tensors: Any) -> Outlines:
        image: Any = self.first.outlines(*tensors[:2], None, tensors[2])[0]
        output, statistics = self.second.outlines(image.empty(tensors[0].new_empty(0, device="meta")))
        return output if self.maps else Outline((0,), image.dtype), statistics, image

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        output, statistics, recipe = map(recipe_of, self.outlines(*tensors)[:3])
        recipes = (output if self.maps else None, statistics)
        before, between = (self.first.geometry, recipe), (recipes, self.second.kind, None)
        numbers = (self.second.momentum, self.second.eps)

        def run(*tensors: Any, saving: Sequence[Any] = ()) -> Any:
            image, (output, statistics) = _core.run_conv_norm(
                *before, *tensors[:3], *between, *tensors[3:], *numbers, *saving
            )
            return image.new_empty(0) if output is None else output, statistics, image

        return run


class Grouped(Forward):
    name, NORM = "conv_group_norm", norm.Grouped
    positions = (*Forward.positions[:6], None, None, None)
    schema = _forward_schema(NORM).replace("residual, SymInt groups", "residual, SymInt norm_groups")


class Saving(Forward):
    """Also gives the codes of the norm's input, of its output, and of the ReLU's mask. Those that are not
    `saved` are empty."""

    name = "conv_batch_norm_saving"
    schema = Forward.schema.partition(") -> ")[0] + f", bool[] saved=[]) -> ({', '.join(['Tensor'] * 6)})"
    saved: Sequence[bool]

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        operation = super().parse(*arguments[:-1])
        operation.saved = arguments[-1]
        return operation

    def outlines(self, *tensors: Any) -> Outlines:
        own: Any = super().outlines(*tensors)
        count = math.prod(own[0].size)
        sizes = [packing.code_bytes(count, self.second.kind.bits)] * 2 + [packing.mask_bytes(count)]
        return *own, *[
            Outline((size if saves else 0,), torch.uint8)
            for size, saves in zip(sizes, self.saved, strict=True)
        ]

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        plain, storage = super().prepared(*tensors), STORAGES[self.second.kind.bits]
        sizes = [each.size for each in self.outlines(*tensors)[3:] if each]

        def run(*tensors: Any) -> Any:
            codes = [tensors[0].new_empty(size, dtype=torch.uint8) for size in sizes]
            wanted = [each if saves else None for each, saves in zip(codes, self.saved, strict=True)]
            return *plain(*tensors, saving=[(storage, *packing.seeds(codes[0]), *wanted)]), *codes

        return run


class Late(Operation):
    """The convolution's part of `Backward`, before a norm whose input is packed. Reading its codes in a
    sweep of its own costs that less than unpacking them for the convolution's store."""

    name = "conv_late_backward"
    positions = (*range(3 + edits.COUNT), _CONV_BACKWARD, _CONV_BACKWARD + 1)
    schema = conv.Backward.schema.replace(") ->", ", Tensor? skip, Tensor? relu_output) ->")

    def __init__(self, plain: conv.Backward) -> None:
        self.plain = plain

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(conv.Backward.parse(*arguments[:_CONV_BACKWARD]))

    def outlines(self, *tensors: Any) -> Outlines:
        return self.plain.outlines(*tensors[:-2])

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        plain, recipes = self.plain, tuple(map(recipe_of, self.plain.wanted))
        return lambda grad_output, input, weight, *rest: _core.run_conv_norm_backward(
            plain.geometry,
            recipes,
            edits.join(grad_output, rest[:-2], plain.steps),
            input,
            weight,
            *rest[-2:],
        )[0]


class Backward(Operation):
    """Gives the convolution's three gradients and then the norm's four, without those that are not wanted.

    The input's gradient gets `skip` added, and is taken through the ReLU that gave `relu_output`. Unless the
    call `keeps` it, it is not among the results, and the norm writes over it if that fits.
    """

    name, returns_list = "conv_norm_backward", True
    _OWN = 3 + edits.COUNT  # the convolution's tensors
    positions = (
        *range(_OWN),
        _CONV_BACKWARD,
        _CONV_BACKWARD + 1,
        *[_CONV_BACKWARD + 2 + (each or 0) for each in norm.Backward.positions[1:]],
    )
    schema = "({}, Tensor? skip, Tensor? relu_output, bool keeps, {}) -> Tensor[]".format(
        ", ".join(parameters_of(conv.Backward)),
        ", ".join(re.sub(" ", " norm_", each) for each in parameters_of(norm.Backward)[1:]),
    )

    def __init__(self, first: conv.Backward, keeps: bool, second: norm.Backward) -> None:
        self.first, self.keeps, self.second = first, keeps, second

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        keeps, *others = arguments[_CONV_BACKWARD + 2 :]
        return cls(
            conv.Backward.parse(*arguments[:_CONV_BACKWARD]), keeps, norm.Backward.parse(None, *others)
        )

    def _all_outlines(self, tensors: Sequence[Any]) -> tuple[Any, Outlines]:
        own: Any = self.first.outlines(*tensors[: self._OWN])
        image = own[0].empty(tensors[0].new_empty(0, device="meta"))
        return own, self.second.outlines(image, *tensors[self._OWN + 2 :])

    def outlines(self, *tensors: Any) -> Outlines:
        (image, *own), others = self._all_outlines(tensors)
        return image if self.keeps else None, *own, *others

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        own, others = (tuple(map(recipe_of, each)) for each in self._all_outlines(tensors))
        recipes = (..., *others[1:]) if others[0] == own[0] and not self.keeps else others
        first, between, count = self.first, (recipes, self.second.kind, None), self._OWN

        def run(grad_output: Any, input: Any, weight: Any, *rest: Any) -> Any:
            edited, rest = edits.join(grad_output, rest[: count - 3], first.steps), rest[count - 3 :]
            gradients, of_norm = _core.run_conv_norm_backward(
                first.geometry, own, edited, input, weight, *rest[:2], *between, *rest[2:6], rest[6:]
            )
            return *(gradients if self.keeps else (None, *gradients[1:])), *of_norm

        return run
