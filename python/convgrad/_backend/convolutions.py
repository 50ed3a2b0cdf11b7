"""Gives a graph's convolutions to convgrad, with the rounding that comes before them."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from convgrad._backend import steps
from convgrad._backend.graph import (
    LOG,
    Writes,
    bind,
    can_move,
    example,
    is_served,
    label,
    name_of,
    substitute,
)
from convgrad._torch.geometry import Geometry
from convgrad._torch.outline import is_channels_last

Call = tuple[Any, Any, Any, tuple[Any, ...]]  # input, weight, bias and the settings of geometry_of


def _plain(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Call:
    return input, weight, bias, (stride, padding, dilation, groups, False, 0)


def _transposed(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Call:
    return input, weight, bias, (stride, padding, dilation, groups, True, output_padding)


def _general(
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Call:
    return input, weight, bias, (stride, padding, dilation, groups, transposed, output_padding)


def _converted(input: Any, weight: Any, bias: Any, *settings: Any) -> Call | None:
    """None if it has flags of its own."""
    own = Geometry(*settings[:-2])
    if (own.benchmark, own.deterministic, own.allow_tf32) != (None, None, None):
        return None
    padding = tuple(zip(own.before, own.after, strict=True))
    return _general(
        input, weight, bias, own.stride, padding, own.dilation, own.transposed, own.output_padding, own.groups
    )


_SIGNATURES: dict[str, Any] = {"convolution": _general, "convgrad.conv": _converted}
for _rank in (1, 2, 3):
    _SIGNATURES |= {f"conv{_rank}d": _plain, f"conv_transpose{_rank}d": _transposed}


def _before_cast(value: Any, reader: Node) -> Any:
    """A converted layer's graph spells out autocast's roundings, which the step does itself."""
    if not isinstance(value, Node) or name_of(value) != "to" or len(value.users) > 1 or value.kwargs:
        return value
    source, *arguments = value.args
    is_cast = arguments == [example(reader).dtype] and is_served(source)
    return source if is_cast and can_move(value, reader, [source]) else value


def replace(graph: Graph) -> None:
    for node in list(graph.nodes):
        if name_of(node) not in _SIGNATURES:
            continue
        call = bind(node, _SIGNATURES[name_of(node)])
        if call is None or not all(is_served(each) for each in (node, *call[:3]) if each is not None):
            LOG.info("%s: left as it is, for its arguments' types", label(node))
            continue
        *given, settings = call
        distinct = len(set(given)) == len(given)
        input, weight, bias = (_before_cast(each, node) if distinct else each for each in given)
        rank, output = example(weight).ndim, example(node)
        LOG.info("%s: convolution", label(node))
        arguments = {"input": input, "weight": weight, "bias": bias, "settings": settings}
        result = {"dtype": output.dtype, "channels_last": output.ndim == rank and is_channels_last(output)}
        bits = node.args[-1] if name_of(node) == "convgrad.conv" else 0
        substitute([node], node, steps.convolution, arguments | result | {"bits": bits})
        for value, source in zip(given, (input, weight, bias), strict=True):
            if value is not source:
                graph.erase_node(value)


def _is_gate(factor: Any, product: Node) -> bool:
    """A factor for each channel of a sample, whose own gradient needs the other operand."""
    gate, rank = example(factor), example(product).ndim
    shape = gate.shape if is_served(factor) and gate.requires_grad else ()
    return len(shape) == rank > 2 and all(type(each) is int and each == 1 for each in shape[2:])


def is_gated_input(product: Node) -> bool:
    """Whether it is an image times a gate, which only a convolution reads and would keep as it is."""
    if name_of(product) != "mul" or len(product.users) != 1 or "recompute" in product.meta:
        return False
    (reader,) = product.users
    is_kept = (
        reader.target is steps.convolution and reader.kwargs["input"] is product and not reader.kwargs["bits"]
    )
    return is_kept and sum(_is_gate(each, product) for each in product.all_input_nodes) == 1


def repeat_gates(graph: Graph) -> None:
    """Of a squeeze-and-excitation block, the backward pass would keep both the image and its product with the
    gate, as Inductor recomputes nothing for an operator that it cannot fuse with."""
    for product in filter(is_gated_input, graph.nodes):
        LOG.info("%s: its gated input is computed again for the backward pass", label(*product.users))
        product.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def _replace_casts_of_ruled_layers(graph: Graph) -> None:
    """A layer with a rule stays an autograd function, which is handed its rounded parameters."""
    for node in graph.find_nodes(op="call_method", target="to"):
        source, users = node.all_input_nodes[0], [str(each.target) for each in node.users]
        if (
            users == ["autograd_function_apply"]
            and (node.args[1:], node.kwargs) == ((example(node).dtype,), {})
            and isinstance(example(source), torch.nn.Parameter)
            and is_served(source)
            and len(source.users) == 1
        ):
            substitute([node], node, steps.cast, {"weight": source, "dtype": example(node).dtype})


def round_together(graph: Graph) -> None:
    """Rounds the weights and biases that are the graph's own inputs at its start, in few launches."""
    _replace_casts_of_ruled_layers(graph)
    writes = Writes(graph)
    readers: dict[tuple[torch.dtype, torch.device], dict[Node, list[tuple[Node, str]]]] = {}
    for node in [each for each in graph.nodes if each.target in (steps.convolution, steps.cast)]:
        for name in ("weight", "bias"):
            source, dtype = node.kwargs.get(name), node.kwargs["dtype"]
            if (
                source
                and source.op == "placeholder"
                and example(source).dtype != dtype
                and source not in writes
            ):
                group = readers.setdefault((dtype, example(source).device), {})
                group.setdefault(source, []).append((node, f"rounded_{name}"))
    for (dtype, _), group in readers.items():
        LOG.info("%d parameters are rounded together", len(group))
        with graph.inserting_before(max(graph.find_nodes(op="placeholder")).next):
            rounded = graph.call_function(steps.round_all, (list(group), dtype))
            for index, uses in enumerate(group.values()):
                part = graph.call_function(operator.getitem, (rounded, index))
                for node, name in uses:
                    node.update_kwarg(name, part)
