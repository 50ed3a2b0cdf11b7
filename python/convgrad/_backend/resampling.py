"""The steps between convolutions that change an image's size, where Inductor's own are costly."""

from typing import Any

from torch.fx import Graph

from convgrad._backend import steps
from convgrad._backend.graph import LOG, bind, example, is_served, label, name_of, substitute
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


def _repetition(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> dict[str, Any] | None:
    """With other factors than powers of two, PyTorch's choice of the nearest pixel depends on rounding."""
    factors = (
        scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * (example(input).ndim - 2)
    )
    if mode not in ("nearest", "nearest-exact") or not all(each in (1, 2, 4, 8) for each in factors):
        return None
    return {"input": input, "counts": [int(each) for each in factors]}


def replace_upsampling(graph: Graph) -> None:
    """Inductor scatters the gradient of nearest upsampling with atomics. A repetition's is a plain sum."""
    for node in list(graph.nodes):
        call = bind(node, _repetition) if name_of(node) == "interpolate" and is_served(node) else None
        if call and is_served(call["input"]):
            LOG.info("%s: upsampling by repetition", label(node))
            substitute([node], node, steps.repeat_pixels, call | {"dtype": example(node).dtype})
