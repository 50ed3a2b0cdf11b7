"""What the backward pass that is running wants of the autograd graph."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from convgrad._torch import private
from convgrad._torch.outline import Outline


class Use(Enum):
    """What becomes of a gradient that is sent to a node."""

    DROPPED = auto()
    PASSED_ON = auto()  # or for a leaf, added to .grad
    RETURNED = auto()  # a leaf's, by torch.autograd.grad


def use_of(node: Node) -> Use:
    try:
        return Use.PASSED_ON if private.will_execute(node) else Use.DROPPED
    except RuntimeError:
        return Use.RETURNED


def asked_for(ctx: Any, given: Sequence[int], needed: Sequence[Outline | None]) -> list[Outline | None]:
    """Leaves out the gradients that this backward pass would drop, such as the weight's in
    `torch.autograd.grad(loss, input)`. `given` has the slots of the node's last tensors."""
    outlines = list(needed)
    if torch.compiler.is_compiling():  # one graph serves every backward pass
        return outlines
    for slot, (node, _) in zip(given, ctx.next_functions[-len(given) :], strict=True):
        if outlines[slot] is not None and use_of(node) is Use.DROPPED:
            outlines[slot] = None
    return outlines


def behind(nodes: Iterable[Any], operands: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """These nodes and all that they are computed from, nearest first, in autograd's graph or a compiler's."""
    found = list(nodes)
    seen = set(found)
    for node in found:
        for each in operands(node):
            if each not in seen:
                seen.add(each)
                found.append(each)
    return found


def operands_of(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def history_of(tensor: Tensor) -> tuple[list[Tensor], list[Node]]:
    """The leaves that it was computed from, and the nodes between."""
    if tensor.grad_fn is None:
        return [tensor], []
    nodes = behind([tensor.grad_fn], operands_of)
    leaves = [node.variable for node in nodes if not node.next_functions]
    return leaves, [node for node in nodes if node.next_functions]


def is_convolution(node: Node) -> bool:
    return "Convolution" in node.name() or hasattr(getattr(node, "operation", None), "geometry")


def nodes_behind(node: Node | None) -> list[Any]:
    """Those with no convolution between."""
    return behind([node] if node else [], lambda each: () if is_convolution(each) else operands_of(each))


def leaves_behind(node: Node | None) -> list[Tensor]:
    return [each.variable for each in nodes_behind(node) if hasattr(each, "variable")]


def sources_of(tensor: Tensor) -> list[Tensor]:
    """Itself, and those leaves that it was computed from."""
    return [tensor, *leaves_behind(tensor.grad_fn)]
