"""What one use of a layer adds to each sample's gradient of a weight or bias."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convgrad import _core
from convgrad._arrays.lazy import lazy
from convgrad._torch import private
from convgrad._torch.geometry import Geometry
from convgrad._torch.graph import history_of
from convgrad._torch.norm_formulas import sum_dtype

# Above so many pixels, a second weight gradient takes longer than writing and reading each sample's.
MANY_PIXELS = 256
EVERY = slice(None)

_keywords_of = functools.lru_cache(maxsize=1024)(Geometry.keywords)


class Target:
    """A parameter, or a tensor that was computed from some, such as a standardised weight."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.parameters = tensor, history_of(tensor)[0]

    def pull_back(self, gradients: Tensor) -> Sequence[Tensor]:
        """From its gradients, along a first axis, to its parameters'."""
        if self.tensor.is_leaf:
            return [gradients]
        gradients = gradients.to(self.tensor.dtype)
        return torch.autograd.grad(
            self.tensor, self.parameters, gradients, retain_graph=True, is_grads_batched=True
        )


class Stored:
    """The gradients themselves. `rows` has one for each copy of each sample."""

    def __init__(self, target: Target, rows: Tensor, copies: int) -> None:
        if rows.dtype.itemsize < 4:
            rows = rows.float()
        if copies > 1 or rows.ndim != target.tensor.ndim + 1:
            rows = rows.reshape(-1, copies, *target.tensor.shape).sum(1)
        self.target, self.gradients = target, rows

    def each(self, samples: slice) -> Tensor:
        return self.gradients if samples is EVERY else self.gradients[samples]


class Product:
    """The operands of a weight gradient."""

    def __init__(
        self, target: Target, size: Sequence[int], input: Tensor, grad: Tensor, geometry: Geometry
    ) -> None:
        self.target, self.size, self.input, self.grad, self.geometry = target, size, input, grad, geometry
        self.versions = private.version_of(input), private.version_of(grad)

    def with_own_input(self) -> "Product":
        return Product(self.target, self.size, self.input.clone(), self.grad, self.geometry)

    def check_unchanged(self) -> None:
        if self.versions != (private.version_of(self.input), private.version_of(self.grad)):
            raise RuntimeError("a layer's input or grad_output was written to before optimizer.step()")

    def _call(self, function: Any, input: Tensor, grad: Any, **options: Any) -> Tensor:
        return function(input, self.size, grad, **_keywords_of(self.geometry), **options)  # type: ignore[no-any-return]

    def _as_target(self, gradient: Tensor) -> Tensor:
        """Without the axes that were added to make it a convolution's."""
        shape = self.target.tensor.shape
        return gradient if self.size == shape else gradient.view(*gradient.shape[: -len(self.size)], *shape)

    def each(self, samples: slice) -> Tensor:
        input, grad = (
            (self.input, self.grad) if samples is EVERY else (self.input[samples], self.grad[samples])
        )
        out = grad.new_empty((grad.size(0), *self.size), dtype=sum_dtype(grad))
        self._call(_core.conv_weight, input, grad, per_sample=True, out=out)
        return self._as_target(out)

    def norms(self) -> Tensor:
        return self._call(_core.conv_weight_norms, self.input, self.grad, dtype=sum_dtype(self.grad))

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Their product is at least what the norms would be if no terms cancelled. Rounding errors are in
        proportion to it."""
        input, grad = (
            torch.linalg.vector_norm(each, dim=list(range(1, each.ndim)), dtype=sum_dtype(each))
            for each in (self.input, self.grad)
        )
        axes = zip(self.size[2:], self.geometry.stride, self.geometry.dilation, strict=True)
        meetings = math.prod(taps if gap > 1 else math.ceil(taps / stride) for taps, stride, gap in axes)
        return input if meetings == 1 else input * math.sqrt(meetings), grad

    def is_coarse(self) -> bool:
        """Whether its operands may be rounded to TF32 or 16 bits."""
        return self.grad.dtype.itemsize == 2 or (
            self.grad.dtype == torch.float32 and bool(self.geometry.allow_tf32)
        )

    def total(self, factors: Tensor) -> Tensor:
        input, grad = self.input, self.grad
        if grad.dtype == torch.float16:  # in which the scaled values would underflow
            input, grad = input.float(), grad.float()
        scale = factors.to(grad.device).view(-1, *[1] * (grad.ndim - 1))
        return self._as_target(
            self._call(_core.conv_weight, input, lazy(grad, scale=scale), dtype=sum_dtype(grad))
        )


Share = Stored | Product


def _with_copies_as_depth(share: Product, copies: int) -> Product:
    """A sample's copies become an axis of its image, so that their gradients add up."""
    own = share.geometry
    leading = {"stride": 1, "before": 0, "after": 0, "dilation": 1, "output_padding": 0}
    geometry = own._replace(**{name: (first, *getattr(own, name)) for name, first in leading.items()})  # type: ignore[arg-type]
    input, grad = (
        torch.unflatten(each, 0, (-1, copies)).transpose(1, 2) for each in (share.input, share.grad)
    )
    return Product(share.target, (*share.size[:2], 1, *share.size[2:]), input, grad, geometry)


@functools.lru_cache(maxsize=1024)
def _is_small(weight: Sequence[int], input: Sequence[int], output: Sequence[int], transposed: bool) -> bool:
    pixels = math.prod((input if transposed else output)[2:])
    most = (math.prod(input[1:]) + math.prod(output[1:])) * (4 if pixels > MANY_PIXELS else 0.5)
    return math.prod(weight) <= most


def cheaper_form(share: Product, copies: int) -> Share:
    """Small gradients are stored, which also frees the operands."""
    if copies > 1 and len(share.size) == 5:
        return Stored(share.target, share.each(EVERY), copies)
    if copies > 1:
        share = _with_copies_as_depth(share, copies)
    sizes = share.size, share.input.shape, share.grad.shape
    if share.target.tensor.is_leaf and _is_small(*sizes, share.geometry.transposed):
        return Stored(share.target, share.each(EVERY), 1)
    return share
