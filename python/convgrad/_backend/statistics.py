"""Keeps what a graph computes from running statistics, or other inputs, apart from its later update of them.

Inductor may repeat a cheap computation in the backward pass, where it would read the new values.
"""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convgrad._backend import steps
from convgrad._backend.graph import Writes, example, first_argument, name_of, share_memory
from convgrad._torch.graph import behind


@torch.library.custom_op("convgrad::snapshot", mutates_args=())
def _snapshot(tensor: Tensor) -> Tensor:
    """A copy that a compiler can neither remove nor repeat."""
    return tensor.clone()


_snapshot.register_fake(torch.empty_like)


def _updates(node: Node) -> list[Node]:
    """The statistics that it writes. A counter that is also read is not taken in by its norm."""
    if node.target is steps.norm and node.kwargs["training"] is not False:
        given = (node.kwargs[name] for name in ("running_mean", "running_var", "batches"))
        return [each for each in given if isinstance(each, Node)]
    first = first_argument(node) if name_of(node) == "add_" else None
    return (
        [first]
        if isinstance(first, Node) and first.op == "placeholder" and example(first).dtype == torch.int64
        else []
    )


def _is_state(input: Node) -> bool:
    """Whether a norm may update it, which `Writes` does not tell."""
    is_handed_on = any(name_of(each).endswith("_norm") for each in input.users)
    return any(input in _updates(each) for each in input.users) or (
        is_handed_on and not example(input).requires_grad
    )


def _cheap_operands(node: Node) -> list[Node]:
    """Those from which Inductor might compute it again."""
    return [] if node.target in (steps.convolution, steps.norm) else node.all_input_nodes


def can_be_repeated(values: list[Node], writes: Writes) -> bool:
    """Whether they would be the same if the backward pass computed them again."""
    inputs = [each for each in behind(values, _cheap_operands) if each.op in ("placeholder", "get_attr")]
    return not any(each in writes or _is_state(each) for each in inputs)


def _is_plain_read(reader: Node) -> bool:
    name = name_of(reader)
    return bool(name) and not name.endswith("_norm") and isinstance(example(reader), Tensor)


def _snapshot_before(update: Node, value: Node) -> None:
    for reader in [each for each in value.users if each < update]:
        if share_memory(reader, value):
            _snapshot_before(update, reader)
        elif _is_plain_read(reader):
            with reader.graph.inserting_before(reader):
                copy = reader.graph.call_function(torch.ops.convgrad.snapshot.default, (value,))
            reader.replace_input_with(value, copy)


def snapshot_earlier_reads(graph: Graph) -> None:
    for node in list(graph.nodes):
        for statistic in _updates(node):
            _snapshot_before(node, statistic)
