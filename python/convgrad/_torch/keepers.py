"""ReLUs and max pools that keep little for the backward pass. Their results and gradients are PyTorch's."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from convgrad._torch import packing
from convgrad._torch.modes import in_transform, need_graph, records_forward_alone
from convgrad._torch.norm_formulas import sum_dtype
from convgrad._torch.outline import Outline, outline_of

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_MOST_WINDOWS = 4  # over one pixel, for its gradient to be spelt out
_POOLS = {
    2: (torch.ops.aten.max_pool2d_with_indices, torch.ops.aten.max_pool2d_with_indices_backward),
    3: (torch.ops.aten.max_pool3d_with_indices, torch.ops.aten.max_pool3d_with_indices_backward),
}


def _would_keep(input: Any) -> bool:
    if type(input) is not Tensor or not need_graph(input) or in_transform() or records_forward_alone():
        return False
    plain = input.layout == torch.strided and not input.is_nested
    return plain and input.dtype in _FLOATS and (input.is_cuda or input.is_cpu)


def _rectify(activation: str, input: Tensor, slope: float, inplace: bool) -> Tensor:
    if activation == "leaky_relu":
        return functional.leaky_relu(input, slope, inplace)
    return (functional.relu if activation == "relu" else functional.relu6)(input, inplace)


class _Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, activation: str, slope: float, inplace: bool) -> Tensor:
        mask, channels_last = packing.save_mask(input, activation)
        ctx.save_for_backward(mask)
        ctx.backward_of = packing.ApplyMask(channels_last, slope)
        if inplace:
            ctx.mark_dirty(input)
        return _rectify(activation, input, slope, inplace)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.backward_of(grad, *ctx.saved_tensors), None, None, None


def rectify(activation: str, input: Tensor, slope: float = 0.0, inplace: bool = False) -> Tensor:
    """A compiler keeps a mask by itself, and the backend has to see the function to fuse it."""
    if is_compiling() or not _would_keep(input) or (inplace and input.is_leaf):
        return _rectify(activation, input, slope, inplace)
    return _Rectify.apply(input, activation, slope, inplace)  # type: ignore[no-any-return]


def _each_axis(value: int | Sequence[int], spatial: int) -> list[int]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return values * spatial if len(values) == 1 else values  # type: ignore[return-value]


def _starts(
    output: Tensor, image: Sequence[int], stride: list[int], padding: list[int], dilation: Sequence[int] = ()
) -> Tensor:
    """The index of each window's first element. It may lie in the padding, unless the dilation is given."""
    starts: Any = 0
    for axis, size in enumerate(image):
        own = (
            torch.arange(output.shape[axis - len(image)], device=output.device) * stride[axis] - padding[axis]
        )
        own = own.where(own >= 0, own % dilation[axis]) if dilation else own
        starts = starts * size + own.view(-1, *[1] * (len(image) - 1 - axis))
    return starts  # type: ignore[no-any-return]


def _distances(like: Tensor, image: Sequence[int], kernel: list[int], dilation: list[int]) -> Tensor:
    """Those of a window's taps from its start, in order."""
    distances = like.new_zeros(1, dtype=torch.int64)
    for size, taps, gap in zip(image, kernel, dilation, strict=True):
        distances = (distances.unsqueeze(1) * size + torch.arange(taps, device=like.device) * gap).flatten()
    return distances.sort().values


def _reach(settings: tuple[Any, ...]) -> list[int]:
    """How many windows may cover one pixel, along each axis."""
    return [(taps - 1) * gap // step + 1 for taps, step, _, gap in zip(*settings[:4], strict=True)]


def _gathered_gradient(grad: Tensor, places: Tensor, outline: Outline, settings: tuple[Any, ...]) -> Tensor:
    """Each pixel asks the windows that cover it. Made of views alone, it compiles to whole packets."""
    _, stride, padding, _, _ = settings
    spatial, reach = len(stride), _reach(settings)
    image, first = outline.size[-spatial:], grad.ndim - spatial - outline.channels_last

    def at_pixels(windows: Tensor, shifts: Sequence[int]) -> Tensor:
        values = windows.movedim(1, -1) if outline.channels_last else windows
        for axis, size, step, before, shift in zip(itertools.count(first), image, stride, padding, shifts):
            after = (before + size - 1) // step + 1 - shift - values.shape[axis]
            values = functional.pad(values, [0, 0] * (values.ndim - 1 - axis) + [shift, max(after, 0)])
            values = values.repeat_interleave(step, axis).narrow(axis, before, size)
        return values

    total: Any = 0
    for shifts in itertools.product(*map(range, reach)):
        distances: Any = 0
        for axis, size, step, before, shift in zip(itertools.count(first), image, stride, padding, shifts):
            taps = (torch.arange(size, dtype=torch.int32, device=grad.device) + before) % step + shift * step
            distances = distances * size + taps.view(-1, *[1] * (grad.ndim - 1 - axis))
        terms = at_pixels(grad, shifts).to(sum_dtype(grad))
        total = total + terms.where(at_pixels(places, shifts) == distances, 0)
    return (total.movedim(-1, 1) if outline.channels_last else total).to(grad.dtype)  # type: ignore[no-any-return]


class _MaxPool(torch.autograd.Function):
    """Keeps each maximum's distance from its window's start or, where that is large, its tap's number."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, settings: tuple[Any, ...], for_inductor: bool) -> Tensor:
        kernel, stride, padding, dilation, _ = settings
        output, indices = _POOLS[len(kernel)][0](input, *settings)
        if len(kernel) == 3 and input.is_cpu:  # in channels-last, a window of -inf may point outside itself
            indices = indices.maximum(_starts(output, input.shape[-3:], *settings[1:4]))
        image, most = input.shape[-len(kernel) :], 0
        for axis, size in enumerate(image):
            most = most * size + (kernel[axis] - 1) * dilation[axis]
        places, ctx.by_tap = indices - _starts(output, image, stride, padding), bool(most >= 2**15)
        if ctx.by_tap:
            places = torch.bucketize(places.contiguous(), _distances(input, image, kernel, dilation))
            most = math.prod(kernel) - 1
        ctx.save_for_backward(
            places.to(torch.uint8 if most < 2**8 else torch.int16 if most < 2**15 else torch.int64)
        )
        ctx.settings, ctx.outline = settings, outline_of(input)
        few = math.prod(_reach(settings)) <= _MOST_WINDOWS and input.ndim == len(kernel) + 2
        ctx.gathers = for_inductor and few and not ctx.by_tap
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        kernel, stride, padding, dilation, _ = ctx.settings
        (places,), image = ctx.saved_tensors, ctx.outline.size[-len(kernel) :]
        if ctx.gathers:
            return _gathered_gradient(grad, places, ctx.outline, ctx.settings), None, None
        if ctx.by_tap:
            places = _distances(grad, image, kernel, dilation)[places.long()]
        indices = places + _starts(grad, image, stride, padding)
        return _POOLS[len(kernel)][1](grad, ctx.outline.empty(grad), *ctx.settings, indices), None, None


def max_pool(
    spatial: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    widens = spatial == 3 and input.is_cpu and torch.is_autocast_enabled("cpu")  # as PyTorch's function does
    if return_indices or widens or not _would_keep(input) or input.ndim not in (spatial + 1, spatial + 2):
        theirs: Any = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)[spatial - 1]
        return theirs(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    window = (kernel_size, stride or kernel_size, padding, dilation)
    return pool_keeping_places(spatial, input, window, ceil_mode, is_compiling())


def pool_keeping_places(
    spatial: int, input: Tensor, window: Sequence[Any], ceil_mode: bool, for_inductor: bool = False
) -> Any:
    """`window` is the kernel's size, the stride, the padding and the dilation."""
    sizes = [_each_axis(each, spatial) for each in window]
    if spatial > 1:
        return _MaxPool.apply(input, (*sizes, ceil_mode), for_inductor)
    sizes = [[first, *rest] for first, rest in zip((1, 1, 0, 1), sizes, strict=True)]
    return _MaxPool.apply(input.unsqueeze(-2), (*sizes, ceil_mode), for_inductor).squeeze(-2)
