"""Has a pointwise convolution with few outputs, such as a segmentation's last, read a norm's input lazily.

It loads each value once and is bound by memory, so the norm's output need not be stored.
"""

import math
from typing import Any

from torch.fx import Graph, Node

from convgrad._backend import statistics, steps
from convgrad._backend.graph import LOG, Writes, example, label
from convgrad._torch import activations, private

# What the GPU's family `head` serves. Other kernels take longer to apply a map than it takes to store one.
_MOST_OUTPUTS, _MOST_INPUTS, _PACKET = 4, 64, 8
_ON_LOAD = (None, "relu", "relu6", "leaky_relu")

# A smaller image waits in a GPU's cache, and the factors would take a launch of their own.
LEAST_BYTES = {"cuda": 16 << 20}


def _is_head(node: Node) -> bool:
    given: Any = node.kwargs
    input, weight, output = example(given["input"]), example(given["weight"]), example(node)
    stride, _, _, groups, transposed, _ = given["settings"]
    if given["bits"] or transposed or input.ndim != weight.ndim or input.dtype != given["dtype"]:
        return False
    if not all(
        type(each) is int and each == 1 for each in private.flatten([stride, groups, *weight.shape[2:]])
    ):
        return False
    batch, inputs, *image = map(private.traced_value, input.shape)
    _, outputs, *padded = map(private.traced_value, output.shape)
    if None in (batch, *image) or padded != image:
        return False
    pixels = math.prod(image)
    return bool(
        outputs <= _MOST_OUTPUTS
        and inputs <= _MOST_INPUTS
        and inputs % _PACKET == 0
        and (given["channels_last"] or pixels % _PACKET == 0)
        and batch * inputs * pixels * input.element_size() >= LEAST_BYTES.get(input.device.type, math.inf)
    )


def _needs_no_sweep(norm: Node) -> bool:
    """Whether it is left with nothing to do once its output is unread."""
    given: Any = norm.kwargs
    return (
        not (given["residual"] or given["bits"])
        and given["dtype"] == example(given["input"]).dtype
        and (given["training"] is False or given["input"].target is steps.convolution)
        and not any(isinstance(each, Node) for each in private.flatten(given["activation"]))
        and activations.parse(given["activation"])[0] in _ON_LOAD
    )


def defer_maps(graph: Graph) -> None:
    writes = Writes(graph)
    for norm in graph.find_nodes(op="call_function", target=steps.norm):
        readers = list(norm.users)
        if len(readers) != 1 or readers[0].target is not steps.convolution:
            continue
        head, given = readers[0], norm.kwargs
        vectors = [each for each in (given["weight"], given["bias"]) if each]
        if (
            norm not in (head.kwargs["weight"], head.kwargs["bias"])
            and _is_head(head)
            and _needs_no_sweep(norm)
            and given["input"] not in writes
            and statistics.can_be_repeated(vectors, writes)
        ):
            LOG.info("%s: its output is lazy, and never stored", label(norm))
            norm.update_kwarg("lazy", True)
