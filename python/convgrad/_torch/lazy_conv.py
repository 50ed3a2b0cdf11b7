"""The passes of a convolution whose input is scaled, shifted and activated as it is loaded.

The compiler's backend calls them within a derivative of its own, so they have none.
"""

from typing import Any, Self

from torch import Tensor

from convgrad import _core
from convgrad._arrays.lazy import Lazy
from convgrad._torch import activations, precompile
from convgrad._torch.geometry import SCHEMA, Geometry
from convgrad._torch.operation import Operation
from convgrad._torch.outline import Outline, Outlines

_SETTINGS = f"str? activation, float slope, SymInt[] size, ScalarType dtype, bool channels_last, {SCHEMA}"


class _Pass(Operation):
    """Its first tensors are the input, the scale and the shift."""

    def __init__(self, activation: tuple[str | None, float], result: Outline, geometry: Geometry) -> None:
        self.activation, self.result, self.geometry = activation, result, geometry

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        name, slope, size, dtype, channels_last, *settings = arguments[len(cls.positions) :]
        return cls((name, slope), Outline(tuple(size), dtype, channels_last), Geometry(*settings))

    def arguments(self, *tensors: Any) -> list[Any]:
        return [*tensors, *self.activation, *self.result, *self.geometry]

    def outlines(self, *tensors: Any) -> Outlines:
        return [self.result]

    def _input(self, input: Tensor, scale: Tensor, shift: Tensor) -> Lazy[Tensor]:
        return Lazy(input, scale, shift, None, None, None, activations.spelt(*self.activation))


class Forward(_Pass):
    name, positions = "lazy_conv", range(5)
    schema = f"(Tensor input, Tensor scale, Tensor shift, Tensor weight, Tensor? bias, {_SETTINGS}) -> Tensor"

    def run(self, *tensors: Any) -> Any:
        out = precompile.empty(self.result, tensors[0])
        return _core.conv(self._input(*tensors[:3]), *tensors[3:], out=out, **self.geometry.keywords())


class WeightGradient(_Pass):
    name, positions = "lazy_conv_weight", range(4)
    schema = f"(Tensor input, Tensor scale, Tensor shift, Tensor grad_output, {_SETTINGS}) -> Tensor"

    def run(self, *tensors: Any) -> Any:
        input, out = self._input(*tensors[:3]), precompile.empty(self.result, tensors[0])
        return _core.conv_weight(input, self.result.size, tensors[3], out=out, **self.geometry.keywords())
