"""Chooses the norms whose output Inductor computes within its readers, and again for the backward pass.

It does so for its own norms, while an operator's output that the backward pass needs must be kept.
"""

from typing import Any

from torch.fx import Graph, Node

from convgrad._backend import spellings, statistics, steps
from convgrad._backend.graph import LOG, Writes, first_argument, label, name_of, readers

_VIEWS = ("split", "chunk", "reshape", "view")
_AVERAGES = ("mean", *(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)))  # as in squeeze-and-excitation


def _reads_only_sizes(reader: Node, value: Node) -> bool:
    name = name_of(reader)
    return name in spellings.SIZES or (
        name in ("expand_as", "view_as") and first_argument(reader) is not value
    )


def _are_fusible(users: list[Node]) -> bool:
    return all(spellings.is_elementwise(each) or name_of(each) in _AVERAGES for each in users)


def _is_for_inductor(node: Node) -> bool:
    users = [each for each in node.users if not _reads_only_sizes(each, node)]
    if all(name_of(each) in _VIEWS for each in users):
        return bool(users)
    if not node.kwargs["activation"]:
        return _are_fusible(users)
    # Repeating an activation takes time, so it must save an image. Where a gate's product goes straight into
    # a convolution, that product is not kept instead.
    products = [each for each in users if name_of(each) not in _AVERAGES]
    is_convolved = any(user.target is steps.convolution for each in products for user in each.users)
    return _are_fusible(users) and 0 < len(products) < len(users) and not is_convolved


def _following(value: Node) -> tuple[Node, list[Node]]:
    """The value after any dropouts that drop nothing, and its readers."""
    found = readers(value)
    return _following(found[0]) if len(found) == 1 and spellings.is_identity(found[0]) else (value, found)


def suits_sum(total: Node, residual: Node) -> bool:
    """Whether Inductor, and not a norm, should add this residual to the norm's output.

    A norm with a residual is not inlined. It keeps the residual for any derivative but a ReLU's.
    """
    value, users = _following(total)
    if activation := spellings.activation_of(value, users):
        _, users = _following(users[-1])
    if users and all(map(spellings.is_elementwise, users)):
        return True
    is_norm = residual.target is steps.norm or spellings.norm_of(residual) is not None
    is_repeatable = is_norm or spellings.is_elementwise(residual)
    return activation not in (None, "relu") and is_repeatable and readers(residual) == [total]


def inline_maps(graph: Graph) -> None:
    writes = Writes(graph)
    for node in graph.find_nodes(op="call_function", target=steps.norm):
        given: Any = node.kwargs
        if given["residual"] or given["bits"] or not _is_for_inductor(node):
            continue
        if statistics.can_be_repeated([each for each in (given["weight"], given["bias"]) if each], writes):
            LOG.info("%s: its map is inlined into the steps after it", label(node))
            node.update_kwarg("inlined", True)
        else:
            LOG.info("%s: not inlined, as the graph changes its weight or bias", label(node))
