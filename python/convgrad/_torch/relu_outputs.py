"""Under a compiler, a convolution shares what the norm before it has kept of its ReLU's output.

With the exact mask, that output is linear in the norm's input. So unless a residual was added, the input's
codes give it without bias, and it needs none of its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from convgrad._torch import packing, private
from convgrad._torch.operation import Tensors
from convgrad._torch.outline import Outline, outline_of

_KEPT = WeakIdKeyDictionary()


class Kept(NamedTuple):
    """Its mask, and perhaps the codes of a batch norm's input, with all that the norm's map comes from."""

    mask: Tensor
    codes: Tensor | None = None
    statistics: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def _is_traced(tensor: Tensor) -> bool:
    return not torch.compiler.is_dynamo_compiling() and private.is_in_aot_trace(tensor)


def remember(output: Tensor, bits: int, kept: Kept) -> None:
    if _is_traced(output):
        _KEPT[output] = (bits, private.version_of(output), outline_of(output)), kept


def shrink(input: Tensor, bits: int) -> Kept | None:
    """None unless it is such an output still."""
    if not _is_traced(input):
        return None
    state, kept = _KEPT.get(input, (None, None))  # type: ignore[no-untyped-call]
    if kept is None or state != (bits, private.version_of(input), outline_of(input)):
        return None
    if kept.codes is None:
        kept = Kept(kept.mask, packing.pack(input, bits)[0])
        remember(input, bits, kept)
    return kept  # type: ignore[no-any-return]


def restore(tensors: Tensors, outline: Outline, bits: int, grad: Tensor) -> Tensor:
    packing.check_first_order()
    mask, codes, statistics, weight, bias = tensors
    scale = shift = None
    if statistics is not None:
        scale = statistics[1] if weight is None else statistics[1] * weight
        shift = -statistics[0] * scale if bias is None else bias - statistics[0] * scale
        scale, shift = scale.float().contiguous(), shift.float().contiguous()
    return packing.UnpackRelu(outline, bits).compute(codes, grad, mask, scale, shift)  # type: ignore[no-any-return]
