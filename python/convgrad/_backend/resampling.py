"""The steps between convolutions that change an image's size, where Inductor's own are costly."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from convgrad._backend import interpolation, steps
from convgrad._backend.graph import (
    LOG,
    bind,
    example,
    first_argument,
    is_served,
    is_visible_outside,
    label,
    name_of,
    substitute,
)
from convgrad._torch import private


def _pool_arguments(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> dict[str, Any]:
    window = (kernel_size, stride or kernel_size, padding, dilation)
    return {"input": input, "window": window, "ceil_mode": ceil_mode}


def replace_pools(graph: Graph) -> None:
    """PyTorch's max pool keeps its input just for the shape. After a norm, nothing else needs that tensor."""
    for node in list(graph.nodes):
        call = bind(node, _pool_arguments) if name_of(node) == "max_pool2d" and is_served(node) else None
        if not call or call["input"].target is not steps.norm or not example(node).requires_grad:
            continue
        sizes = private.flatten([call["window"], tuple(example(call["input"]).shape[-2:])])
        if all(type(each) is int for each in sizes):  # the places' type depends on them
            LOG.info("%s: max pool that keeps only its places", label(node))
            substitute([node], node, steps.max_pool, call)


def _adds_nothing(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> bool:
    return all(type(each) is int and each == 0 for each in private.flatten(pad))


def drop_empty_pads(graph: Graph) -> None:
    """A U-Net pads to its skip path's size, mostly by nothing. Inductor would still copy the image."""
    for node in list(graph.nodes):
        if name_of(node) != "pad" or not is_served(node) or not bind(node, _adds_nothing):
            continue
        source = first_argument(node)
        if is_visible_outside(source):  # the caller may change it before the backward pass
            continue
        input, output = example(source), example(node)
        if input.dtype == output.dtype and private.are_same_sizes(input.stride(), output.stride()):
            LOG.info("%s: padding that adds nothing", label(node))
            substitute([node], node, torch.clone, {"input": source})


Replacement = tuple[Callable[..., Any], dict[str, Any]]


def _is_stretched(length: Any, wide: Any, factor: Any) -> bool:
    """Whether the two sizes are fixed, and alone tell where the output's pixels lie."""
    are_fixed = type(length) is type(wide) is int and type(factor) in (int, float, type(None))
    fits = are_fixed and 0 < length <= wide and length * wide < interpolation.MOST_PAIRS
    return fits and (factor is None or length * factor == wide)


def _upsampling(
    output: Tensor,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Replacement | None:
    """With other factors than powers of two, PyTorch's choice of the nearest pixel depends on rounding."""
    factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * (output.ndim - 2)
    if mode in ("nearest", "nearest-exact") and all(each in (1, 2, 4, 8) for each in factors):
        return steps.repeat_pixels, {"input": input, "counts": [int(each) for each in factors]}
    axes = zip(example(input).shape[2:], output.shape[2:], factors, strict=True)
    is_linear = mode in interpolation.MODES.values() and not antialias and output.requires_grad
    if is_linear and all(_is_stretched(*each) for each in axes):
        settings = {"size": list(output.shape[2:]), "align_corners": bool(align_corners)}
        return steps.upsample_linearly, {"input": input, **settings}
    return None


def replace_upsampling(graph: Graph) -> None:
    """Inductor scatters the gradient with atomics, where a plain sum for each input pixel would do."""
    for node in list(graph.nodes):
        if name_of(node) != "interpolate" or not (is_served(node) and is_served(first_argument(node))):
            continue
        if found := bind(node, partial(_upsampling, example(node))):
            step, call = found
            how = "by repetition" if step is steps.repeat_pixels else "whose gradient is gathered"
            LOG.info("%s: upsampling %s", label(node), how)
            substitute([node], node, step, call | {"dtype": example(node).dtype})
