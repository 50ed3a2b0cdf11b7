"""From the layers' shares of a batch to the sum of its clipped gradients."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from convgrad.opacus._shares import EVERY, Product, Share, Stored

SLICE_ELEMENTS = 2**28  # of the samples' gradients that must be built before they can be clipped
SMALL = 4096  # gradients up to this size are joined, to save launches


class Rounding(NamedTuple):
    """The errors are at most these multiples of the product of `Product.bounds()`, or of its square."""

    of_total: float
    of_square: float
    margin: float  # by which a sample may then exceed the bound; docs/private.md states it


DOUBLE, SINGLE, COARSE = Rounding(1e-13, 1e-13, 1e-6), Rounding(2e-5, 2e-5, 0.01), Rounding(4e-3, 1e-4, 0.1)


class _Matrix(NamedTuple):
    """Some parameters' gradients side by side, with a row for each sample."""

    parameters: Sequence[Tensor]
    rows: Tensor

    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.rows, dim=1)  # type: ignore[no-any-return]

    def totals(self, factors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        total = self.rows.t().mv(factors.to(self.rows))
        sizes = [each.numel() for each in self.parameters]
        parts = total.split_with_sizes(sizes) if len(sizes) > 1 else [total]
        return (
            (each, part if each.ndim == 1 else part.view_as(each))
            for each, part in zip(self.parameters, parts, strict=True)
        )


def _matrices(shares: Sequence[Share], samples: slice, wanted: set[Tensor]) -> list[_Matrix]:
    gradients: dict[Tensor, Tensor] = {}
    for share in shares:
        for parameter, each in zip(
            share.target.parameters, share.target.pull_back(share.each(samples)), strict=True
        ):
            if parameter in wanted:
                gradients[parameter] = gradients[parameter] + each if parameter in gradients else each
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for parameter, each in gradients.items():
        groups[(each.device, each.dtype) if parameter.numel() <= SMALL else id(parameter)].append(parameter)
    matrices = []
    for group in groups.values():
        parts = [gradients[each].flatten(1) if each.ndim else gradients[each].unsqueeze(1) for each in group]
        matrices.append(_Matrix(group, torch.cat(parts, 1) if len(parts) > 1 else parts[0]))
    return matrices


def _stacked(vectors: Sequence[Tensor], like: Tensor) -> Tensor:
    """Vectors of one type are stacked in a single launch."""
    return (
        torch.stack([each.to(like.device) for each in vectors]).to(like.dtype)
        if vectors
        else like.new_empty(0, len(like))
    )


def _joined(norms: Tensor) -> Tensor:
    return torch.linalg.vector_norm(norms, dim=0)  # type: ignore[no-any-return]


def _by_dtype(factors: Tensor) -> dict[torch.dtype, Tensor]:
    return {torch.float64: factors, torch.float32: factors.float()}


def _rounding_of(products: Sequence[Product]) -> Rounding:
    if any(each.is_coarse() for each in products):
        return COARSE
    return DOUBLE if all(each.grad.dtype == torch.float64 for each in products) else SINGLE


def clipped_sums(
    shares: Sequence[Share], wanted: set[Tensor], count: int, scale: float, bound: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields parameters with parts of their sums. A sample's gradient is `scale` times its shares.

    A stored gradient is added just as it was measured. A product is computed anew from scaled operands, with
    other roundings. Where its terms cancel, those errors can outgrow the norm itself, so a sample is also
    scaled down until its worst case is within the margin.
    """
    shares = [each for each in shares if not wanted.isdisjoint(each.target.parameters)]
    if not shares:
        return
    uses = Counter(parameter for each in shares for parameter in each.target.parameters)
    products: list[Product] = []
    others: list[Share] = []
    for share in shares:
        if isinstance(share, Product):
            share.check_unchanged()
        if isinstance(share, Product) and uses[share.target.tensor] == 1:
            products.append(share)
        else:
            others.append(share)

    zero = next(iter(uses)).new_zeros(count, dtype=torch.float64)
    of_products = _joined(_stacked([each.norms() for each in products], zero))
    pairs, rounding = [each.bounds() for each in products], _rounding_of(products)
    bounds = _joined(
        _stacked([each[0] for each in pairs], zero) * _stacked([each[1] for each in pairs], zero)
    )
    built = [
        each.target.tensor for each in others if not (isinstance(each, Stored) and each.target.tensor.is_leaf)
    ]
    length = max(SLICE_ELEMENTS // max(sum(each.numel() for each in built), 1), 1)
    factors = []
    for start in range(0, count, length):
        samples = slice(start, start + length) if length < count else EVERY
        matrices = _matrices(others, samples, wanted)
        norms = _joined(_stacked([each.norms() for each in matrices], zero[samples])).hypot(
            of_products[samples]
        )
        worst = norms.hypot(bounds[samples] * rounding.of_square**0.5) + bounds[samples] * rounding.of_total
        sizes = norms.maximum(worst / (1 + rounding.margin)) * scale
        factors.append((bound / (sizes + 1e-6)).clamp(max=1) * scale)  # with Opacus's constant
        own = _by_dtype(factors[-1])
        for matrix in matrices:
            yield from matrix.totals(own[matrix.rows.dtype])
    every = _by_dtype(torch.cat(factors))
    for product in products:
        yield product.target.tensor, product.total(every[product.target.tensor.dtype])
