"""How calls are joined in the graphs that Inductor gets for each direction. Those are functional, and it
sorts them afterwards."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from convgrad._torch import private
from convgrad._torch.graph import behind


def is_call(value: Any, *targets: Any) -> bool:
    return isinstance(value, Node) and value.op == "call_function" and value.target in targets


def are_alike(one: Any, other: Node) -> bool:
    tensor, model = one.meta.get("val") if isinstance(one, Node) else None, other.meta["val"]
    return (
        isinstance(tensor, torch.Tensor)
        and (tensor.dtype, tensor.device) == (model.dtype, model.device)
        and private.are_same_sizes(tensor.shape, model.shape)
    )


def can_join(chain: list[Node]) -> bool:
    """Whether they run on one stream, and none reads what comes of the first by a way outside the chain.

    Earlier joins have put the nodes out of order, so the search cannot stop at the first one's place.
    """
    outside = [each for node in chain[1:] for each in node.all_input_nodes if each not in chain]
    if not set(chain).isdisjoint(behind(outside, lambda node: node.all_input_nodes)):
        return False
    return len({node.meta.get("custom", {}).get("stream") for node in chain}) == 1


def own_notes(node: Node) -> dict[str, Any]:
    """Those that still hold with other arguments."""
    return {name: each for name, each in node.meta.items() if name not in private.OPERAND_NOTES}


def add_call(place: Node, target: Any, arguments: Iterable[Any], keywords: Any, results: Any) -> Node:
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, tuple(arguments), keywords)
    node.meta = own_notes(place)
    node.meta["val"] = results
    return node


def replace_by_result(value: Node, call: Node, index: int) -> None:
    with call.graph.inserting_after(call):
        result = call.graph.call_function(operator.getitem, (call, index))
    result.meta = own_notes(value)
    result.meta["val"] = call.meta["val"][index]
    value.replace_all_uses_with(result)
    value.graph.erase_node(value)


def results_of(node: Node) -> list[tuple[Any, Node]]:
    return [(each.args[1], each) for each in node.users]


def source_of(value: Any, *operators: Any) -> Node | None:
    """The call of one of them, if this is the one node for a result of it."""
    if not is_call(value, operator.getitem) or private.operator_of(value.args[0]) not in operators:
        return None
    call: Node = value.args[0]
    return call if [index for index, _ in results_of(call)].count(value.args[1]) == 1 else None


def is_wrapped(node: Node) -> bool:
    """As the call of an operator that writes to an argument is, to make it functional."""
    return node.target is not private.operator_of(node)


def arguments_by_name(node: Node) -> dict[str, Any]:
    return dict(node.kwargs) if is_wrapped(node) else private.arguments_of(node)
