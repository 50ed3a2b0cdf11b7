"""PyTorch's max pool keeps its input just for the shape. After a norm, nothing else needs that tensor."""

from typing import Any

from torch.fx import Graph

from convgrad._backend import steps
from convgrad._backend.graph import LOG, bind, example, is_served, label, name_of, substitute
from convgrad._torch import private


def _arguments(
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


def replace(graph: Graph) -> None:
    for node in list(graph.nodes):
        call = bind(node, _arguments) if name_of(node) == "max_pool2d" and is_served(node) else None
        if not call or call["input"].target is not steps.norm or not example(node).requires_grad:
            continue
        sizes = private.flatten([call["window"], tuple(example(call["input"]).shape[-2:])])
        if all(type(each) is int for each in sizes):  # the places' type depends on them
            LOG.info("%s: max pool that keeps only its places", label(node))
            substitute([node], node, steps.max_pool, call)
