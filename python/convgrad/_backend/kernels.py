"""Has the kernels of a graph's calls compiled side by side, while Inductor writes its own."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from convgrad._backend import concatenation
from convgrad._torch import conv, conv_norm, lazy_conv, norm, norm_conv, precompile, private
from convgrad._torch.operation import Operation

# Their routines draw no seed, and so leave no trace when they are only planned.
_PLANNED: dict[Any, type[Operation]] = {
    each.operator: each
    for each in (
        conv.Forward,
        conv.Backward,
        concatenation.Forward,
        conv_norm.Forward,
        conv_norm.Grouped,
        conv_norm.Backward,
        conv_norm.Late,
        lazy_conv.Forward,
        lazy_conv.WeightGradient,
        norm_conv.Forward,
        norm_conv.Backward,
        norm_conv.BackwardBetween,
        norm.Training,
        norm.Frozen,
        norm.Grouped,
        norm.Backward,
    )
}


def _described(value: Any) -> Any:
    """As it is in the call that is being traced, and with a hash."""
    value = value.meta["val"] if isinstance(value, Node) else value
    if isinstance(value, Tensor):
        return precompile.Operand(
            _described(value.shape), _described(value.stride()), value.dtype, value.device
        )
    return tuple(map(_described, value)) if isinstance(value, tuple | list) else private.traced_value(value)


def _arguments(node: Node, operator: Any) -> list[Any]:
    """A wrapper has other names for those that are written to, on which no kernel depends."""
    own = node if node.target is operator else SimpleNamespace(target=operator, args=(), kwargs=node.kwargs)
    given = private.arguments_of(own)
    return [given[name] for name in private.parameter_names(operator)]


def calls_of(graph: Graph) -> list[tuple[type[Operation], tuple[Any, ...]]]:
    """Each kind of call once, in order."""
    calls = []
    for node in graph.nodes:
        if node.op == "call_function" and (operator := private.operator_of(node)) in _PLANNED:
            calls.append((_PLANNED[operator], _described(_arguments(node, operator))))
    return list(dict.fromkeys(calls))


def precompile_all(graph: Graph) -> None:
    for kind, arguments in calls_of(graph):
        if any(isinstance(each, precompile.Operand) and each.device.type == "cuda" for each in arguments):
            precompile.start_call(kind, arguments)
