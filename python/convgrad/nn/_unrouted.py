"""Refuses a rule that a model's code would lose by convolving with a layer's weight outside any route.

`convert` cannot read a function that is chosen only when the model runs. But that code has to fetch the
weight from its layer. So a fetch has the resulting graph searched for PyTorch's own convolution with it.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import GraphModule
from torch.nn.utils import parametrize
from torch.utils.hooks import unserializable_hook

from convgrad._torch import private
from convgrad._torch.graph import behind, leaves_behind, operands_of
from convgrad.nn._layer import Converted
from convgrad.nn._owners import traced_sources, weights_of
from convgrad.nn._route import CONVOLVING, Route
from convgrad.nn._settings import STEERED, has_rules


def _refuse(layer: nn.Module) -> None:
    raise RuntimeError(
        f"{layer} would lose its rule, as the model convolves with its weight in code that convert could not "
        "find; run the model within convgrad.nn.route(), or give the rule to the other layers alone, "
        "with where="
    )


@functools.lru_cache(maxsize=1)
def _convolved_in(_backward_pass: int) -> set[int]:
    visited = behind(private.roots_of_backward_pass(), operands_of)
    nodes = [node for node in visited if node.name() == "ConvolutionBackward0"]
    return {id(leaf) for node in nodes for leaf in leaves_behind(node.next_functions[1][0])}


def _check_next_gradient(layer: nn.Module, weight: Tensor) -> None:
    identity = id(weight)

    def check_for_convolution(_: Tensor) -> None:
        handle.remove()
        if has_rules(layer) and identity in _convolved_in(private.backward_pass()):
            _refuse(layer)

    names = [getattr(each, "__name__", "") for each in (private.gradient_hooks(weight) or {}).values()]
    if weight.requires_grad and weight.is_leaf and check_for_convolution.__name__ not in names:
        handle = weight.register_hook(unserializable_hook(check_for_convolution))  # type: ignore[no-untyped-call]


def _check_traced(traced: GraphModule, identity: int) -> None:
    layer: Any = STEERED[identity]()
    graphs = [each.graph for each in traced.modules() if isinstance(each, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if node.op == "call_function" and node.target in CONVOLVING:
            sources = traced_sources(node.args[1] if len(node.args) > 1 else node.kwargs["weight"])
            if any(id(each) in sources for each in weights_of(layer)):
                _refuse(layer)


def _is_fetched_by_parent(layer: nn.Module, frame: Any) -> bool:
    """Code outside the model may well want PyTorch's own gradient."""
    while frame and not frame.f_globals.get("__name__", "").startswith("convgrad."):
        is_method = frame.f_code.co_varnames[:1] == ("self",) and frame.f_globals is not vars(parametrize)
        owner = frame.f_locals.get("self") if is_method else None
        if isinstance(owner, nn.Module) and any(each is layer for each in owner.modules()):
            return owner is not layer
        frame = frame.f_back
    return False


def watching_getattr(layer: Converted, name: str) -> Any:
    value = super(Converted, layer).__getattr__(name)
    if name not in ("weight", "parametrizations") or not (has_rules(layer) and torch.is_grad_enabled()):
        return value
    if is_dynamo_compiling():
        private.check_finished_graph(_check_traced, id(layer))
    elif (
        not is_compiling()
        and _is_fetched_by_parent(layer, inspect.currentframe().f_back)  # type: ignore[union-attr]
        and not any(isinstance(each, Route) for each in private.function_modes())
    ):
        for weight in weights_of(layer):
            _check_next_gradient(layer, weight)
    return value
