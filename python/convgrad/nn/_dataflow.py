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
_TRACED_LAYERS = ("autograd_function_apply", "flat_apply")  # how a graph holds a layer with rules


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def bases_of(values: Any) -> list[Tensor]:
    """Of the views among them. A compiler's graph is checked instead."""
    if is_dynamo_compiling():
        return []
    return [private.base_of(each) for each in tensors_in(values) if private.base_of(each) is not each]


def name_of(func: Any) -> str:
    """Of a function, or of the attribute that it reads."""
    name = str(getattr(func, "__name__", ""))
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def value_arguments(name: str, arguments: list[Any]) -> list[Any]:
    """Those whose values reach the result of the function with this name."""
    if name.startswith(_FROM_NONE) or name.endswith(_FROM_NONE):
        return []
    return arguments[:1] if name in _FROM_FIRST else arguments


def written_by(name: str, arguments: list[Any], result: Any) -> list[Tensor]:
    """What a call changes in place, with its base if that is a view."""
    if name == "__setitem__":
        result = arguments[0]
    may_be_written = arguments if name.endswith("_") else arguments[1:]  # the latter for out=
    return tensors_in([result, bases_of(result)]) if any(each is result for each in may_be_written) else []


def is_detaching(name: str, was_detached: bool) -> bool:
    return was_detached or name in _DETACHING or not torch.is_grad_enabled()


def keeps_weight(name: str, was_detached: bool) -> bool:
    """A detached weight is still the weight, also in another type. What is computed from it is not."""
    return not is_detaching(name, was_detached) or name in (*_DETACHING, *_CASTS)


def _weight_arguments(name: str, arguments: list[Any]) -> list[Any]:
    """The same in a compiler's graph. What a convolution gives is no longer its weight."""
    return [] if "conv" in name or name in _TRACED_LAYERS else value_arguments(name, arguments)


def _weight_operands(node: Node) -> list[Node]:
    """With its views and assignments, through which values may be written to it."""
    name = getattr(node.target, "__name__", str(node.target))
    earlier = _weight_arguments(name, [*node.args, *node.kwargs.values()])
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
