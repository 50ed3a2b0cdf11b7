"""Tells when a filter may come from the weight of a layer with a rule, though no graph shows that.

A frozen weight leaves no graph, a reentrant checkpoint repeats its function on detached inputs, and
torch.export replaces a weight but not its aliases. Such a layer is suspected of every filter that is not
accounted for.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from convgrad._torch import private
from convgrad._torch.graph import is_convolution, leaves_behind, nodes_behind, sources_of
from convgrad._torch.modes import is_exporting
from convgrad.nn._callers import modules_within, running_checkpoints, running_modules
from convgrad.nn._dataflow import traced_inputs
from convgrad.nn._held import held_by, is_trained
from convgrad.nn._origins import Origin, Unfollowed, tensor_of
from convgrad.nn._settings import RULES, STEERED, has_rules, settings_of, steered_layers, weights_of

Layers = list[tuple[nn.Module, list[Tensor]]]  # each with its weights


def refuse(layer: nn.Module, place: str, *_: Any) -> None:
    raise RuntimeError(
        f"{layer} would lose its rule, as a convolution{place} has a filter that may come from its weight, "
        "by code that convert could not follow; call the model within convgrad.nn.route(), from outside "
        "all of its methods and with no reentrant checkpoint there, or give the rule to the other layers "
        "alone, with where=; if the filter was only loaded, give the rule again, and give DDP "
        "broadcast_buffers=False"
    )


def with_weights(layers: Iterable[nn.Module]) -> Layers:
    return [(each, list(map(torch.func.debug_unwrap, weights_of(each)))) for each in layers]


def with_rules(modules: Iterable[nn.Module]) -> Layers:
    return with_weights(each for each in modules if id(each) in STEERED and has_rules(each))


def is_among(weight: Tensor, values: Iterable[Tensor]) -> bool:
    return any(private.lies_in(weight, each) for each in values)


def is_cast_of(weight: Tensor, values: Iterable[Tensor]) -> bool:
    """Without a graph, only its values can tell that it is autocast's copy."""
    tensors = (each for each in values if each.shape == weight.shape and each.dtype != weight.dtype)
    return private.has_memory(weight) and any(torch.equal(each.to(weight), weight) for each in tensors)


def known_owner(weight: Tensor, layers: Layers) -> nn.Module | None:
    """By its graph or its memory."""
    sources = set(map(id, sources_of(weight)))
    for layer, own in layers:
        if not sources.isdisjoint(map(id, own)) or (weight.is_leaf and is_among(weight, own)):
            return layer
    return None


def _is_parameter(tensor: Tensor) -> bool:
    """One that its layer, if it has one, would know again."""
    return is_trained(tensor) and not is_exporting()


def is_accounted_for(weight: Tensor, modules: list[nn.Module]) -> bool:
    """Whether it is known what it is computed from. A constant in its graph may be anything, and so may the
    input of a checkpoint's repetition or an export."""
    if not weight.requires_grad:
        held = held_by(modules)
        return _is_parameter(weight) or is_among(weight, held) or is_cast_of(weight, held)
    if is_exporting() or running_checkpoints():
        leaves = {id(each) for each in sources_of(weight) if each.is_leaf and not _is_parameter(each)}
        if not leaves.issubset(map(id, held_by(modules))):
            return False
    nodes = [each for each in nodes_behind(weight.grad_fn) if not is_convolution(each)]
    return all(operand is not None for each in nodes for operand, _ in each.next_functions)


def are_frozen(weights: list[Tensor]) -> bool:
    return len(weights) > 0 and not any(each.requires_grad for each in weights)


def has_rule_for(layer: nn.Module, weight: Tensor) -> bool:
    """Whether one could run for that filter."""
    settings = settings_of(layer)
    return weight.requires_grad or any(
        settings.get(name) is not None for name in RULES if name != "weight_rule"
    )


def suspects_among(layers: Layers) -> Layers:
    if is_exporting():
        return layers
    detached = {id(each) for node in running_checkpoints() for each in leaves_behind(node)}
    return [(layer, own) for layer, own in layers if are_frozen(own) or not detached.isdisjoint(map(id, own))]


def suspects_for(
    weight: Tensor, origins: Iterable[Origin], find_callers: Callable[[], Iterable[object]]
) -> list[nn.Module]:
    """The layers with a rule that a filter with these origins may come from, unseen."""
    unknown = [
        each
        for each in origins
        if not (each.is_data() if isinstance(each, Unfollowed) else _is_parameter(each))
    ]
    if not unknown or not (layers := suspects_among(with_rules(steered_layers()))):
        return []  # before the slower search for the running modules
    if {id(each) for _, own in layers for each in own}.issuperset(map(id, unknown)):
        return []
    modules = modules_within(find_callers())
    held, running = set(map(id, held_by(modules))), set(map(id, modules))

    def is_held(origin: Origin) -> bool:
        tensor = tensor_of(origin)
        return tensor is not None and not held.isdisjoint((id(tensor), id(private.base_of(tensor))))

    if all(is_held(each) or (isinstance(each, Unfollowed) and each.is_data(is_held)) for each in unknown):
        return []
    if weight.requires_grad and is_accounted_for(weight, modules):
        return []
    return [layer for layer, _ in layers if id(layer) in running and has_rule_for(layer, weight)]


def check_traced_filter(weight: Node, differ: tuple[bool, ...]) -> None:
    """`differ` marks the steered layers whose settings it does not get. The graph may later serve other
    blocks of a model, so its inputs are guarded too."""
    if not (ids := set(map(id, itertools.compress(steered_layers(), differ)))):
        return
    traced, inputs = private.traced_callers(), traced_inputs(weight)

    def lost_layers(input: Tensor, find_callers: Callable[[], Iterable[object]]) -> list[nn.Module]:
        layers = with_weights(each for each in steered_layers() if id(each) in ids)
        if (owner := known_owner(input, layers)) is not None:
            return [owner]
        origin = input if isinstance(input, nn.Parameter) else Unfollowed(input)
        return [each for each in suspects_for(input, [origin], find_callers) if id(each) in ids]

    def loses_no_rule(input: Tensor) -> bool:
        return not lost_layers(input, running_modules)

    for input in inputs:
        if lost := lost_layers(input, lambda: [*running_modules(), *traced]):
            raise RuntimeError(
                f"a convolution's weight may be computed from that of {lost[0]}, but torch.compile cannot "
                "take that layer's rules there; compute it in the module that convolves, with no graph "
                "break, custom function or write to a slice; or leave it uncompiled; or give the rule to the "
                "other layers alone, with where="
            )
        if not is_trained(input):
            private.guard_input(input, loses_no_rule)
