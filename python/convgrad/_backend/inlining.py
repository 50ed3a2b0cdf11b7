"""Chooses the norms whose output Inductor computes within its readers, and again for the backward pass.

It does so for its own norms, while an operator's output that the backward pass needs must be kept.
"""

import operator

from torch.fx import Graph, Node

from convgrad._backend import convolutions, spellings, steps
from convgrad._backend.graph import LOG, example, first_argument, is_served, label, name_of
from convgrad._backend.spellings import Norm
from convgrad._torch.graph import behind

_VIEWS = ("split", "chunk", "reshape", "view")
_AVERAGES = ("mean", *(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)))  # as in squeeze-and-excitation


def _reads_only_sizes(reader: Node, value: Node) -> bool:
    name = name_of(reader)
    return name in spellings.SIZES or (
        name in ("expand_as", "view_as") and first_argument(reader) is not value
    )


def _is_for_inductor(node: Node) -> bool:
    users = [each for each in node.users if not _reads_only_sizes(each, node)]
    if all(name_of(each) in _VIEWS for each in users):
        return bool(users)
    others = [each for each in users if name_of(each) not in _AVERAGES]
    if not all(map(spellings.is_elementwise, others)):
        return False
    # Repeating an activation takes longer than repeating a gate's product, which saves as much.
    is_excited = 0 < len(others) < len(users) and not any(map(convolutions.is_gated_input, others))
    return is_excited or not node.kwargs["activation"]


def _norm_behind(value: object) -> Norm | None:
    """The norm that gives it, whether or not that has become a step."""
    if not isinstance(value, Node):
        return None
    if value.target is steps.norm:
        return Norm(**{name: each for name, each in value.kwargs.items() if name != "dtype"})  # type: ignore[arg-type]
    return spellings.norm_of(first_argument(value) if value.target is operator.getitem else value)


def _is_repeatable(value: Node) -> bool:
    """Whether Inductor will compute it, as no norm has taken it in or is going to."""
    if norm := _norm_behind(value):
        return not (norm.activation or norm.residual or norm.bits)
    source = first_argument(value)
    is_taken_in = _norm_behind(source) and spellings.activation_of(source, [value])
    return spellings.is_elementwise(value) and not is_taken_in


def _comes_from_a_buffer(value: Node) -> bool:
    """Inductor would save that buffer, and autograd refuse the step if code after the graph changed it."""
    sources = behind([value], lambda each: each.all_input_nodes if spellings.is_elementwise(each) else ())
    return any(
        each.op == "placeholder" and is_served(each) and not example(each).requires_grad for each in sources
    )


def _past_idle_dropouts(value: Node) -> Node:
    is_idle = len(value.users) == 1 and spellings.is_identity(*value.users)
    return _past_idle_dropouts(*value.users) if is_idle else value


def suits_sum(total: Node, residual: Node) -> bool:
    """Whether Inductor, and not a norm, should add this residual to the norm's output.

    A norm with a residual is not inlined. It keeps the residual for any derivative but a ReLU's.
    """
    if _comes_from_a_buffer(residual):
        return False
    value = _past_idle_dropouts(total)
    if activation := spellings.activation_of(value, sorted(value.users)):
        value = _past_idle_dropouts(max(value.users))
    if value.users and all(map(spellings.is_elementwise, value.users)):
        return True
    return activation not in (None, "relu") and len(residual.users) == 1 and _is_repeatable(residual)


def inline_maps(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=steps.norm):
        if not (node.kwargs["residual"] or node.kwargs["bits"]) and _is_for_inductor(node):
            LOG.info("%s: its map is inlined into the steps after it", label(node))
            node.update_kwarg("inlined", True)
