"""Lets the values between convolutions have another layout than Dynamo saw, where no reader can tell.

A view or the graph's caller may rely on the traced layout, so those readers get a copy in it. That is needed
after a norm too: convgrad's keep their input's layout, and some of PyTorch's do not.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from convgrad._backend import spellings, steps
from convgrad._backend.graph import (
    LOG,
    Writes,
    can_move,
    example,
    first_argument,
    is_fresh,
    is_in_place,
    is_served,
    name_of,
    traced_elements,
)
from convgrad._torch import private
from convgrad._torch.outline import is_channels_last

# The devices, ranks and bytes of a value for which convolutions and norms are faster in channels-last.
FASTER_LAST = {("cuda", 4, 2), ("cuda", 4, 4), ("cuda", 5, 2)}

# Convolutions must write this many elements for each that is copied between layouts.
_LEAST_WRITTEN_PER_COPIED = 4

_INDIFFERENT = {
    *spellings.ELEMENTWISE,
    *("float", "to", "clone", "mean", "sum", "cat", "concat", "pad", "interpolate"),
}
_SPATIAL = ("dropout", "max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")


def _is_step(node: Node) -> bool:
    return node.target in (
        steps.convolution,
        steps.norm,
        steps.max_pool,
        steps.repeat_pixels,
        steps.upsample_linearly,
    )


def _is_indifferent(reader: Node) -> bool:
    """Whether its values, and what it shares memory with, are the same for any layout of its arguments."""
    name = name_of(reader).removesuffix("_")
    if _is_step(reader) or name in spellings.SIZES:
        return True
    if not is_served(reader) or not reader.kwargs.keys().isdisjoint(("out", "memory_format")):
        return False
    is_known = name in _INDIFFERENT or name.removesuffix(f"{example(reader).ndim - 2}d") in _SPATIAL
    return is_known and (is_fresh(reader) or is_in_place(reader))


def _aliases(value: Node) -> list[Node]:
    """It, and the indifferent operations that give the same tensor."""
    found = [value]
    for each in found:
        found += [
            user
            for user in each.users
            if first_argument(user) is each and is_in_place(user) and _is_indifferent(user)
        ]
    return found


class _Copy(NamedTuple):
    """A value in its traced layout, made after `place`."""

    aliases: list[Node]
    place: Node
    readers: list[Node]


def _plan(graph: Graph, sources: set[Node]) -> tuple[set[Node], list[_Copy]]:
    """If the sources may have any layout: the values that then may too, and the copies that it takes."""
    writes = Writes(graph)
    free: set[Node] = set()
    copies = []
    for node in graph.nodes:
        follows = not free.isdisjoint(node.all_input_nodes) and _is_indifferent(node) and is_served(node)
        if node not in sources and (not follows or is_in_place(node)):
            continue
        aliases = _aliases(node)
        strict = list({user: None for each in aliases for user in each.users if not _is_indifferent(user)})
        place = max(node, writes.last(node) or node)
        if strict and place is not node and (min(strict) <= place or not can_move(node, place)):
            copies.append(_Copy([node], node, list(node.users)))  # all must see the same changes
            continue
        free.update(aliases)
        if strict:
            copies.append(_Copy(aliases, place, strict))
    return free, copies


def _elements(values: Iterable[Node]) -> int:
    """Of those that were traced in channels-first."""
    tensors = [example(each) for each in values if not is_channels_last(example(each))]
    return sum(map(traced_elements, tensors))


def _make_channels_last(graph: Graph, sources: set[Node]) -> list[Node]:
    """Returns the convolutions that it has changed: all that gain by it, or none."""
    chosen = [
        node
        for node in graph.find_nodes(op="call_function", target=steps.convolution)
        if (example(node).device.type, example(node).ndim, node.kwargs["dtype"].itemsize) in FASTER_LAST
        and example(node).ndim == example(node.kwargs["weight"]).ndim
        and not node.kwargs["channels_last"]
    ]
    if not chosen:
        return []
    free, copies = _plan(graph, sources.union(chosen))
    copied = {each.aliases[0] for each in copies} | ({node.kwargs["input"] for node in chosen} - free)
    if _elements(chosen) < _LEAST_WRITTEN_PER_COPIED * _elements(copied):
        LOG.info("the layout stays, as too many values are read in it")
        return []
    LOG.info("%d convolutions run in channels-last", len(chosen))
    for node in chosen:
        node.update_kwarg("channels_last", True)
    return chosen


def drop_idle_copies(graph: Graph) -> None:
    """A copy that had nothing to do would undo a change of layout, or stand between steps to be fused."""
    for node in list(graph.nodes):
        if name_of(node) in ("contiguous", "as_tensor") and is_in_place(node):
            node.replace_all_uses_with(first_argument(node))
            graph.erase_node(node)


def _restore_gradients(graph: Graph, free: set[Node]) -> None:
    """A hook or a custom backward pass may rely on the layout of a gradient that leaves the free values."""
    for reader in sorted(free):
        weight = reader.kwargs.get("weight")
        for value in [each for each in reader.all_input_nodes if each not in free and each is not weight]:
            tensor = example(value)
            if is_served(value) and tensor.ndim > 3 and tensor.requires_grad and not is_channels_last(tensor):
                with graph.inserting_before(reader):
                    view = graph.call_function(steps.with_contiguous_gradient, (value,))
                view.meta = dict(value.meta)
                reader.replace_input_with(value, view)


def _sets_data(node: Node) -> bool:
    """A compiler cannot give a tensor the data of a copy that changes the layout."""
    return node.target is Tensor.set_ or name_of(node) in ("set_", "shallow_copy_data_")


def settle(graph: Graph, may_change: bool) -> None:
    sources = {node for node in graph.nodes if node.target in (steps.norm, steps.repeat_pixels)}
    changed = (
        _make_channels_last(graph, sources) if may_change and not any(map(_sets_data, graph.nodes)) else []
    )
    free, copies = _plan(graph, sources.union(changed))
    for aliases, place, readers in copies:
        value = aliases[0]
        strides = [private.traced_value(each) for each in example(value).stride()]
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        with graph.inserting_after(place):
            copy = graph.call_function(steps.in_order, (value, order))
        copy.meta = dict(value.meta)
        for reader in readers:
            for each in aliases:
                reader.replace_input_with(each, copy)
    if changed:
        _restore_gradients(graph, free.union(changed, (each.aliases[0] for each in copies)))
