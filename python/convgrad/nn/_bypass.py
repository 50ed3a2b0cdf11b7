"""Refuses a rule on a layer whose weight its own code or its parent's uses without convolving, as a matrix
product or a deformable convolution does. It reads autograd's graph or the compiler's, and keeps no state."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from convgrad._torch import private
from convgrad._torch.graph import behind
from convgrad.nn._owners import TRACED_LAYERS
from convgrad.nn._settings import STEERED, has_rules

# Parts of the names of autograd's nodes that may hold a convolution with its rule. A layer's first operand
# is its image.
_LAYERS = ("_Convolution", "_Differentiable", "_Transformable")
_HOLDERS = (*_LAYERS, "_QueuedConvolution", "Compiled", "Checkpoint")


def layers_named(parent: nn.Module, names: Collection[str]) -> list[nn.Module]:
    """The convolutions within it that are attributes of these names. "" stands for any."""
    return [
        each
        for path, each in parent.named_modules(remove_duplicate=False)
        if path and isinstance(each, private.ConvBase) and ("" in names or path.rpartition(".")[2] in names)
    ]


def _weights_of(layer: nn.Module) -> list[Tensor]:
    """Its weight, or what that is computed from, and no child's."""
    own: list[Tensor] = [
        each
        for name, each in layer.named_parameters()
        if name.startswith(("weight", "parametrizations.weight"))
    ]
    return [*own, vars(layer)["weight"]] if "weight" in vars(layer) else own


def _refuse(layer: object) -> None:
    raise RuntimeError(
        f"a {type(layer).__name__} would lose its rule, as its weight is used without a convolution; "
        "give the rule to the other layers alone, with where="
    )


def _traced_filters(node: Node) -> list[Node]:
    """The operands that it may convolve with."""
    if getattr(node.target, "namespace", "") not in ("higher_order", "convgrad"):
        return []
    tensors = [each for each in node.all_input_nodes if isinstance(each.meta.get("example_value"), Tensor)]
    return tensors[1:] if getattr(node.target, "__name__", "") in TRACED_LAYERS else tensors


def _check_traced(outputs: list[Node], identities: tuple[int, ...]) -> None:
    nodes = behind(outputs, lambda node: node.all_input_nodes)
    filters = [each for node in nodes for each in _traced_filters(node)]
    convolved = behind(filters, lambda node: node.all_input_nodes)
    for layer in (STEERED[each]() for each in identities):
        own = set(map(id, _weights_of(layer)))  # type: ignore[arg-type]
        weights = {node for node in nodes if id(private.real_input(node)) in own}
        if weights and weights.isdisjoint(convolved):
            _refuse(layer)


def _check_recorded(
    outputs: list[Tensor], layers: list[nn.Module], caller: nn.Module, inputs: list[Tensor]
) -> None:
    ends = {None, *(each.grad_fn for each in inputs)}

    def operands(node: Any, first: int = 0) -> list[Any]:
        return [each for each, _ in node.next_functions[first:] if each not in ends]

    nodes = behind({each.grad_fn for each in outputs} - ends, operands)
    holders = [node for node in nodes if any(part in node.name() for part in _HOLDERS)]
    filters = [
        each for node in holders for each in operands(node, any(part in node.name() for part in _LAYERS))
    ]
    convolved = behind(filters, operands)
    for layer in layers:
        own = {id(each) for each in _weights_of(layer) if each.requires_grad}
        weights = {node for node in nodes if id(getattr(node, "variable", None)) in own}
        # A frozen weight has no node, so there any convolution will do.
        if weights.isdisjoint(convolved) if weights else layer is caller and nodes and not (own or holders):
            _refuse(layer)


def _gives_filters(layer: Any, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    """Whether an output has the size of the layer's filters, and no input does. It may be convolved later."""

    def fits(tensor: Tensor) -> bool:
        return tuple(tensor.shape[-len(layer.kernel_size) :]) == tuple(layer.kernel_size)

    return any(map(fits, outputs)) and not any(map(fits, inputs))


def check_convolved(module: nn.Module, given: Any, output: Any, lenders: Sequence[nn.Module] = ()) -> None:
    """After code that is not convgrad's has made `output` from the arguments `given`. That code also reads
    the weights of `lenders`, which have rules."""
    own = [module] if isinstance(module, private.ConvBase) and has_rules(module) else []
    if not ((own or lenders) and torch.is_grad_enabled()):
        return
    # A scalar may be a penalty on the weight.
    outputs = [
        each
        for each in private.flatten(output)
        if isinstance(each, Tensor) and each.requires_grad and (own or each.ndim)
    ]
    inputs = [each for each in private.flatten(given) if isinstance(each, Tensor)]
    layers = [*own, *[each for each in lenders if not _gives_filters(each, inputs, outputs)]]
    if torch.compiler.is_dynamo_compiling():
        private.check_nodes_of(outputs, _check_traced, tuple([id(each) for each in layers]))
    else:
        _check_recorded([each for each in outputs if each.numel() > 0], layers, module, inputs)
