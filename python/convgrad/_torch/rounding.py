"""The threshold, the grid and the noise of an edit (tensor/rounding.h), in PyTorch's own operations."""

import torch
from torch import Tensor

from convgrad._torch.modes import in_transform

# The least normal value, the spacing of those from 1 to 2, and the largest.
FORMATS = {
    "int8": (128.0, 2.0**-7, 127.0),
    "int4": (8.0, 2.0**-3, 7.0),
    "e4m3": (2.0**-6, 2.0**-3, 448.0),
    "e5m2": (2.0**-14, 2.0**-2, 57344.0),
    "log4": (1.0, 1.0, 64.0),
}

_WORD, _GOLDEN = 2**32 - 1, 0x9E3779B9


def _scramble(bits: Tensor) -> Tensor:
    """The second multiplier is taken modulo 2^32, so that its product fits an int64."""
    bits = bits & _WORD
    bits = ((bits ^ bits >> 16) * 0x7FEB352D) & _WORD
    bits = ((bits ^ bits >> 15) * (0x846CA68B - 2**32)) & _WORD
    return bits ^ bits >> 16


def noise(seed: Tensor, count: int) -> Tensor:
    """The 32 random bits of each index below `count`."""
    index = torch.arange(count, device=seed.device)
    before = _scramble(seed + _GOLDEN)
    between = _scramble(before + (seed >> 32) + _GOLDEN)
    return _scramble(((index & _WORD) * (_GOLDEN - 2**32) + before) ^ (between + (index >> 32)))


def few_draws(seed: Tensor, count: int) -> Tensor:
    """Random bits from a single round, where no kernel has to repeat them. `noise` takes a compiler seconds.

    Successive seeds number their draws on from the last one's.
    """
    first = (seed & _WORD) * count + (seed >> 32) * _GOLDEN
    return _scramble(torch.arange(count, device=seed.device) + first)


def _uniform(bits: Tensor, like: Tensor) -> Tensor:
    return (bits >> 8).to(like.dtype).reshape(like.shape) * 2.0**-24


def _straight_through(result: Tensor, values: Tensor) -> Tensor:
    """A rounding's own derivative is zero, which would cut a gradient penalty off. It gets that of its
    mean."""
    if not (torch.is_grad_enabled() or in_transform()):
        return result
    return result.detach() + torch.where(values.isfinite(), values - values.detach(), 0)


def thresholded(values: Tensor, threshold: Tensor, bits: Tensor | None) -> Tensor:
    size, small = values.abs(), torch.zeros_like(values)
    if bits is not None:
        raised = _uniform(_scramble(bits + _GOLDEN), values) * threshold < size
        small = torch.where(raised, threshold.copysign(values), small)
    result = torch.where(size < threshold, small, values)
    return result if bits is None else _straight_through(result, values)


def on_grid(values: Tensor, grid: str, step: Tensor, bits: Tensor | None) -> Tensor:
    least_normal, spacing, largest = FORMATS[grid]
    size = torch.where(values == 0, 0, values / step).detach().abs().clamp(max=largest)
    normal = size.clamp(min=least_normal)
    unit = normal / normal.frexp().mantissa * (spacing / 2)
    count = size / unit
    rounded = count.round() if bits is None else count.floor() + (_uniform(bits, values) < count.frac())
    return _straight_through((rounded * unit * step).copysign(values), values)
