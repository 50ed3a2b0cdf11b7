"""What a norm keeps in few bits: its input, and its activation's derivative."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgrad._torch import norm_formulas as formulas
from convgrad._torch import packing, relu_outputs
from convgrad._torch.modes import in_transform, is_batched
from convgrad._torch.norm_formulas import Kind
from convgrad._torch.operation import Tensors
from convgrad._torch.outline import Outline, is_channels_last, outline_of

# The input's gradient holds each element's rounding error squared, divided by the size of its set. That is a
# bias, so smaller sets are kept whole.
LEAST_SET = 128

# In place of a count of bits, for a norm with a ReLU: it keeps its input and its output as they are. The
# ReLU's derivative is then PyTorch's operation, which a compiler fuses with whatever adds up grad_output.
WHOLE = -1


class Note(NamedTuple):
    input: Outline | None  # if it is packed
    dtype: torch.dtype | None  # the input's, if it was normalised first
    derivative: Any  # the outline of a packed one, or a mask's layout


def _blocks_span_sets(kind: Kind, input: Tensor) -> bool:
    """A quiet set would then get its neighbour's coarse step, which its large invstd would magnify."""
    by_channel = not kind.groups and (input.ndim == 2 or is_channels_last(input))
    return not by_channel and math.prod(input.shape[2:]) % packing.BLOCK != 0


def _mapped(kind: Kind, tensor: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """With a scale and a shift for each set."""
    if kind.groups:
        scale, shift = (each.repeat_interleave(tensor.shape[1] // kind.groups, 1) for each in (scale, shift))
    scale, shift = (each.reshape(*each.shape, *[1] * (tensor.ndim - 2)) for each in (scale, shift))
    return tensor * scale + shift


def shrink(
    kind: Kind, given: Tensors, saved: Tensors, output: Tensor, statistics: Tensor
) -> tuple[Tensors, Note]:
    """A derivative is appended to the operation's tensors."""
    input, weight, bias, residual = saved[:4]
    mean, invstd = statistics[0], statistics[1]
    kept, outline, dtype = [input, weight, *[None] * (len(saved) - 2)], None, None
    of_derivative: Any = None
    if kind.bits == WHOLE:
        return [*kept, output], Note(None, None, None)
    if input is not None and input.numel() >= LEAST_SET * mean.numel() > 0:
        dtype = input.dtype if _blocks_span_sets(kind, input) else None
        values = input if dtype is None else _mapped(kind, input, invstd, -mean * invstd)
        kept[0], outline = packing.pack(values, kind.bits)
    if kind.activation in packing.RECTIFIERS:
        codes, of_derivative = packing.save_mask(output, kind.activation)
        kept.append(codes)
        if kind.activation == "relu":
            is_linear = (
                outline == outline_of(output) and dtype is None and not kind.groups and given[3] is None
            )
            linear = (kept[0], statistics, *given[1:3]) if is_linear else ()
            relu_outputs.remember(output, kind.bits, relu_outputs.Kept(codes, *linear))
    elif kind.activation:
        derivative = formulas.activation_derivative(kind, mean, invstd, input, weight, bias, residual)
        codes, of_derivative = packing.pack(derivative, kind.bits)
        kept.append(codes)
    return kept, Note(outline, dtype, of_derivative)


def restore(kind: Kind, kept: Tensors, note: Note, grad: Tensor) -> Tensors:
    """The derivative's place then holds grad_output as it has passed the activation."""
    saved = list(kept)
    if kind.bits == WHOLE:
        saved[-2] = torch.where(kept[-2] == 0, 0, grad)
    elif kind.activation in packing.RECTIFIERS:
        slope = kind.slope if kind.activation == "leaky_relu" else 0.0
        saved[-2] = grad = packing.ApplyMask(note.derivative, slope)(grad, kept[-2])
    elif kind.activation:
        saved[-2] = grad = grad * packing.unpack(kept[-2], note.derivative, kind.bits, grad)
    if (
        note.input
        and not note.dtype
        and note.input.dtype == grad.dtype
        and not (in_transform() or is_batched(grad))
    ):
        packing.check_first_order()
        saved[0] = packing.Codes(kept[0], kind.bits, note.input.channels_last)
    elif note.input:
        saved[0] = packing.unpack(kept[0], note.input, kind.bits, grad)
    if note.dtype:
        saved[0] = _mapped(kind, saved[0], 1 / kept[-1][1], kept[-1][0]).to(note.dtype)
    return saved
