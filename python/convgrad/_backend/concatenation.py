"""Has a convolution write its output straight into a concatenation, as after the upsampling of a U-Net."""

import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.fx import Graph, Node

from convgrad import _core
from convgrad._backend.graph import LOG, label
from convgrad._backend.joins import add_call, can_join, is_call
from convgrad._torch import conv, private
from convgrad._torch.conv_norm import parameters_of
from convgrad._torch.operation import Operation
from convgrad._torch.outline import Outline, Outlines, is_channels_last, recipe_of

_OWN = parameters_of(conv.Forward)[:-1]  # without the bits in which it saved


class Forward(Operation):
    """Joins the output and `other` along the channels, with the output first if it `leads`."""

    name, positions = "conv_cat", (*conv.Forward.positions, len(_OWN))
    schema = f"({', '.join(_OWN)}, Tensor other, bool leads) -> Tensor"

    def __init__(self, plain: conv.Forward, leads: bool) -> None:
        self.plain, self.leads = plain, leads

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(conv.Forward.parse(*arguments[:-2]), arguments[-1])

    def outlines(self, *tensors: Any) -> Outlines:
        own: Any = self.plain.outlines(*tensors[:-1])[0]
        batch, channels, *image = own.size
        return [Outline((batch, channels + tensors[-1].shape[1], *image), own.dtype, own.channels_last)]

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        before, leads = (self.plain.geometry, recipe_of(self.outlines(*tensors)[0])), self.leads
        return lambda input, weight, _, bias, other: _core.run_conv_cat(
            *before, input, weight, bias, other, leads
        )


def _is_in_memory(value: Node) -> bool:
    """Inductor would compute most other values in their place, with no copy."""
    call = value.all_input_nodes[0] if is_call(value, operator.getitem) else value
    return value.op == "placeholder" or getattr(private.operator_of(call), "namespace", None) == "convgrad"


def _join(node: Node) -> None:
    given, whole = private.arguments_of(node), node.meta["val"]
    parts = list(given["tensors"])
    if len(set(parts)) != 2 or len(parts) != 2 or given["dim"] % whole.ndim != 1:
        return
    outputs = [each for each in parts if is_call(each, conv.Forward.operator) and len(each.users) == 1]
    if not outputs or any(
        (each.meta["val"].dtype, each.meta["val"].ndim) != (whole.dtype, whole.ndim) for each in parts
    ):
        return
    output = max(outputs)
    other, arguments = parts[parts[0] is output], private.arguments_of(output)
    is_alike = all(is_channels_last(each.meta["val"]) == arguments["channels_last"] for each in (node, other))
    if not (is_alike and _is_in_memory(other)):
        LOG.info(
            "%s: not written into its concatenation, whose other part is Inductor's or in another layout",
            label(output),
        )
    elif can_join([output, node]):
        LOG.info("%s: convolution + concatenation", label(output))
        own = [*list(arguments.values())[:-1], other, parts[0] is output]
        node.replace_all_uses_with(add_call(node, Forward.operator, own, {}, whole))
        node.graph.erase_node(node)
        node.graph.erase_node(output)


def join(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        _join(node)
