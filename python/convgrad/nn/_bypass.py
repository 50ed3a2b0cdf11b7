"""Refuses a rule on a convolution whose own code uses its weight without convolving, as a matrix product or a
deformable convolution does. It reads autograd's graph or the compiler's, so it keeps no state."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from convgrad._torch import private
from convgrad._torch.graph import behind, operands_of
from convgrad.nn._settings import STEERED, has_rules

# Parts of the names of autograd's nodes that may hold a convolution with its rule.
_HOLDERS = (
    "_Convolution",
    "_QueuedConvolution",
    "_Differentiable",
    "_Transformable",
    "Compiled",
    "Checkpoint",
)


def _own_weights(layer: nn.Module) -> list[Tensor]:
    """Its weight, or what that is computed from, and no child's."""
    tensors = [*layer.named_parameters(), ("weight", vars(layer).get("weight"))]
    names = ("weight", "parametrizations.weight")
    return [each for name, each in tensors if name.startswith(names) and each is not None]


def _refuse(layer: object) -> None:
    raise RuntimeError(
        f"a {type(layer).__name__} would lose its rule, as its code uses its weight without a convolution; "
        "give the rule to the other layers alone, with where="
    )


def _check_traced(output: Node, identity: int) -> None:
    layer: Any = STEERED[identity]()
    own = set(map(id, _own_weights(layer)))
    nodes = behind([output], lambda node: node.all_input_nodes)
    weights = {node for node in nodes if id(private.real_input(node)) in own}
    holders = [
        node for node in nodes if getattr(node.target, "namespace", "") in ("higher_order", "convgrad")
    ]
    if weights and weights.isdisjoint(behind(holders, lambda node: node.all_input_nodes)):
        _refuse(layer)


def _check_recorded(output: Tensor, layer: nn.Module, inputs: list[Tensor]) -> None:
    ends = {None, *(each.grad_fn for each in inputs)}

    def operands(node: Any) -> list[Any]:
        return [each for each in operands_of(node) if each not in ends]

    nodes = behind({output.grad_fn} - ends, operands)
    holders = [node for node in nodes if any(part in node.name() for part in _HOLDERS)]
    own = {id(each) for each in _own_weights(layer) if each.requires_grad}
    weights = {node for node in nodes if id(getattr(node, "variable", None)) in own}
    # A frozen weight has no node, so there any convolution will do.
    if weights.isdisjoint(behind(holders, operands)) if weights else nodes and not (own or holders):
        _refuse(layer)


def check_convolved(layer: nn.Module, given: Any, output: Any) -> None:
    """After code that is not convgrad's has made `output` from the arguments `given`."""
    if not (isinstance(layer, private.ConvBase) and has_rules(layer) and torch.is_grad_enabled()):
        return
    for each in private.flatten(output):
        if isinstance(each, Tensor) and each.requires_grad:
            if torch.compiler.is_dynamo_compiling():
                private.check_node_of(each, _check_traced, id(layer))
            elif each.numel() > 0:
                _check_recorded(
                    each, layer, [one for one in private.flatten(given) if isinstance(one, Tensor)]
                )
