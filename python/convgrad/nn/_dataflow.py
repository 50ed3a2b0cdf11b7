"""Tells whose values reach which tensors, in a call of PyTorch's or in a compiler's graph."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Node

from convgrad._torch import private
from convgrad._torch.graph import behind

# These take only a type, device or shape from their later arguments, and the others from their first.
_FROM_FIRST = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_FROM_NONE = ("new_", "_like")
_DETACHING = ("detach", "data")
_CASTS = (*_FROM_FIRST, "float", "half", "bfloat16", "double", "contiguous")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def name_of(func: Any) -> str:
    """Of a function, or of the attribute that it reads."""
    name = str(getattr(func, "__name__", ""))
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def _in_function() -> bool:
    return not is_dynamo_compiling() and private.in_autograd_function()


def has_gradient(tensor: Tensor) -> bool:
    """Whether its type could have one. A mask or an index is no longer the weight."""
    return tensor.is_floating_point() or tensor.is_complex()


def value_arguments(name: str, arguments: list[Any]) -> list[Any]:
    """Those whose values reach the result of the function with this name. A custom function may have a
    kernel fill what it allocates."""
    if name == "grad" or ((name.startswith(_FROM_NONE) or name.endswith(_FROM_NONE)) and not _in_function()):
        return []
    return arguments[:1] if name in _FROM_FIRST else arguments


def written_by(name: str, arguments: list[Any], result: Any) -> list[Tensor]:
    """What a call changes in place, and its base."""
    if name == "__setitem__":
        result = arguments[0]
    may_be_written = arguments if name.endswith("_") else arguments[1:]  # the latter for out=
    if not isinstance(result, Tensor) or not any(each is result for each in may_be_written):
        return []
    return [result, private.base_of(result)]


def is_detaching(name: str, was_detached: bool) -> bool:
    """Autograd joins the results of a custom function to its inputs, whatever it does within."""
    return was_detached or (not _in_function() and (name in _DETACHING or not torch.is_grad_enabled()))


def keeps_weight(name: str, was_detached: bool) -> bool:
    """A detached weight is still the weight, also in another type. What is computed from it is not."""
    return not is_detaching(name, was_detached) or name in (*_DETACHING, *_CASTS)


def _name_of_node(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _convolves(node: Node) -> bool:
    """A graph holds a layer with rules as a custom function, or as one that it does not look into."""
    name = _name_of_node(node)
    if name == "autograd_function_apply":
        forward: Any = private.real_input(node.all_input_nodes[0])
        return any(map(_convolves, forward.graph.nodes))
    is_named = name == "flat_apply" or ("conv" in name and "convert" not in name)
    return is_named and node.op.startswith("call")


def _weight_operands(node: Node) -> list[Node]:
    """With its views and assignments, through which values may be written to it. What a convolution gives is
    no longer its weight."""
    example = private.example_of(node)
    if isinstance(example, Tensor) and not has_gradient(example):
        return []
    earlier = (
        [] if _convolves(node) else value_arguments(_name_of_node(node), [*node.args, *node.kwargs.values()])
    )
    writers = [
        each
        for each in node.users
        if private.share_memory(each, node) or (each.target is operator.setitem and each.args[0] is node)
    ]
    operands = [each for each in private.flatten(earlier) if isinstance(each, Node)]
    return operands + writers + private.given_for(node)


def traced_inputs(weight: Node) -> list[Tensor]:
    """The real tensors that it is computed from."""
    nodes = behind([weight], _weight_operands)
    return [each for each in map(private.real_input, nodes) if isinstance(each, Tensor)]
