"""Linear upsampling, whose gradient each input pixel gathers from the output pixels near it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convgrad._torch.norm_formulas import sum_dtype
from convgrad._torch.outline import is_channels_last

MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}  # by the rank
MOST_PAIRS = 1 << 29  # of input and output pixels along an axis, as Inductor may compute indices in 32 bits


def _gather(grad: Tensor, axis: int, length: int, align_corners: bool) -> Tensor:
    """Output pixel j lies at (j * step + shift) / unit of the input, and reaches those less than 1 away."""
    wide = grad.shape[axis]
    if wide == length:
        return grad
    if length == 1:
        return grad.sum(axis, keepdim=True)
    step, shift, unit = (length - 1, 0, wide - 1) if align_corners else (2 * length, length - wide, 2 * wide)
    count = min((2 * unit + step - 1) // step, wide)
    own = torch.arange(length, device=grad.device)[:, None] * unit
    first = ((own - unit - shift + step).clamp(min=0) // step).clamp(max=wide - count)
    near = first + torch.arange(count, device=grad.device)
    distance = ((near * step + shift).clamp(0, (length - 1) * unit) - own).abs()
    share = (unit - distance).to(grad.dtype).reshape(length, count, *[1] * (grad.ndim - axis - 1)) / unit
    index: Any = (*[slice(None)] * axis, near)
    return torch.where(share > 0, grad[index] * share, 0).sum(axis + 1)


class Upsampling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, size: Sequence[int], align_corners: bool) -> Any:
        ctx.lengths, ctx.align_corners, ctx.last = input.shape[2:], align_corners, is_channels_last(input)
        return functional.interpolate(input, tuple(size), mode=MODES[input.ndim], align_corners=align_corners)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        values = grads[0].to(sum_dtype(grads[0]))
        values, first = (values.movedim(1, -1), 1) if ctx.last else (values, 2)
        for axis, length in enumerate(ctx.lengths, first):
            values = _gather(values, axis, length, ctx.align_corners)
        return values.movedim(-1, 1) if ctx.last else values, None, None
