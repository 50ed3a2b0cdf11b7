"""Has a *head*, a pointwise convolution with few outputs, read the input of the norm before it lazily.

It loads each value once and is bound by memory, so the norm's output need not be stored.
"""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from convgrad._backend import steps
from convgrad._backend.graph import LOG, Writes, example, is_visible_outside, label, traced_elements
from convgrad._torch import activations, packing, private

# What the GPU's family `head` serves. Other kernels take longer to apply a map than it takes to store one.
_MOST_OUTPUTS, _MOST_INPUTS, _PACKET = 4, 128, 8
DTYPES = {torch.bfloat16, torch.float16, torch.float32}

# A smaller image waits in a GPU's cache, and the factors would take a launch of their own.
LEAST_BYTES = {"cuda": 16 << 20}


def _is_large_head(node: Node) -> bool:
    if node.target is not steps.convolution:
        return False
    given: Any = node.kwargs
    input, weight = example(given["input"]), example(given["weight"])
    stride, _, _, groups, transposed, _ = given["settings"]
    ones = private.flatten([stride, groups, *weight.shape[2:]])
    if transposed or input.ndim != weight.ndim or not all(type(each) is int and each == 1 for each in ones):
        return False
    size = traced_elements(input) * given["dtype"].itemsize
    is_large = size >= LEAST_BYTES.get(input.device.type, math.inf)
    return bool(is_large and private.traced_value(weight.shape[0]) <= _MOST_OUTPUTS)


def _is_served(head: Node) -> bool:
    given: Any = head.kwargs
    _, inputs, *image = (private.traced_value(each) or 0 for each in example(given["input"]).shape)
    return bool(
        given["dtype"] in DTYPES
        and inputs <= _MOST_INPUTS
        and inputs % _PACKET == 0
        and (given["channels_last"] or math.prod(image) % _PACKET == 0)
        and image == [private.traced_value(each) for each in example(head).shape[2:]]
    )


def _obstacle(norm: Node, head: Node, writes: Writes) -> str | None:
    given: Any = norm.kwargs
    input, activation = given["input"], given["activation"]
    if len(norm.users) > 1 or norm in (head.kwargs["weight"], head.kwargs["bias"]):
        return "it has another reader"
    if not _is_served(head) or not example(input).dtype == given["dtype"] == head.kwargs["dtype"]:
        return "the head's kernel does not serve these sizes or types"
    is_fixed = not any(isinstance(each, Node) for each in private.flatten(activation))
    if (
        given["residual"]
        or not is_fixed
        or activations.parse(activation)[0] not in (None, *packing.RECTIFIERS)
    ):
        return "the head cannot apply its residual or activation"
    if given["bits"] or head.kwargs["bits"]:
        return "what is saved is packed"
    if given["training"] is not False and input.target is not steps.convolution:
        return "its statistics need a sweep anyway"
    if input in writes or is_visible_outside(input):
        return "its input may change before the backward pass"
    return None


def defer_maps(graph: Graph) -> None:
    writes = Writes(graph)
    for norm in graph.find_nodes(op="call_function", target=steps.norm):
        head = next((each for each in norm.users if _is_large_head(each)), None)
        if head is None:
            continue
        if reason := _obstacle(norm, head, writes):
            LOG.info("%s: its output is stored for the head, as %s", label(norm), reason)
        else:
            LOG.info("%s: its output is lazy, and never stored", label(norm))
            norm.update_kwarg("lazy", True)
