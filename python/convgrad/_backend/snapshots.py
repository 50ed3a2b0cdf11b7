"""Gives the backward pass a copy of each input that it reads and that the forward pass overwrites.

Inductor may repeat a cheap computation in the backward pass, and then saves the buffer that it came from,
such as a running mean. It would read the new values there.
"""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convgrad._backend.joins import add_call, is_call
from convgrad._torch import private


@torch.library.custom_op("convgrad::snapshot", mutates_args=())
def _snapshot(tensor: Tensor) -> Tensor:
    """A copy that a compiler cannot remove."""
    return _alike(tensor).copy_(tensor)


def _alike(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


_snapshot.register_fake(_alike)


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or is_call(node, operator.getitem, private.UNSAFE_VIEW)


def _base(value: Node) -> Node:
    return _base(value.all_input_nodes[0]) if _is_view(value) else value


def _copied(value: Node) -> Node:
    """The same view of a copy of its base."""
    graph = value.graph
    if value.op == "placeholder":
        start = max(graph.find_nodes(op="placeholder")).next
        return add_call(start, torch.ops.convgrad.snapshot.default, (value,), {}, _alike(value.meta["val"]))
    source = value.all_input_nodes[0]
    copy = _copied(source)
    with graph.inserting_after(value):
        return graph.node_copy(value, lambda each: copy if each is source else each)


def keep_old_values(graph: Graph) -> None:
    """The graph is functional but for the copies into its inputs at its end."""
    updates = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    output, overwritten = graph.output_node(), {each.args[0] for each in updates}
    for saved in [each for each in output.all_input_nodes if _base(each) in overwritten]:
        output.replace_input_with(saved, _copied(saved))
