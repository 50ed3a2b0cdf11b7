"""Tells when a filter may come from the weight of a layer with a rule, though no graph shows that.

A frozen weight leaves no graph, a reentrant checkpoint repeats its function on detached inputs, and
torch.export replaces a weight but not its aliases. Such a layer is suspected of every filter that is not
accounted for.
"""

import itertools
from collections.abc import Iterable
from enum import Flag, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from convgrad._torch import private
from convgrad._torch.graph import is_convolution, leaves_behind, nodes_behind, sources_of
from convgrad._torch.modes import is_exporting
from convgrad.nn._callers import modules_within, running_checkpoints, running_modules
from convgrad.nn._dataflow import traced_inputs
from convgrad.nn._settings import RULES, STEERED, has_rules, settings_of, steered_layers, weights_of

Layers = list[tuple[nn.Module, list[Tensor]]]  # each with its weights


def refuse(layer: nn.Module, place: str, *_: Any) -> None:
    raise RuntimeError(
        f"{layer} would lose its rule, as code that convert could not follow{place} convolves with its "
        "weight, or with a filter that may come from it; run the model within convgrad.nn.route() and with "
        "no reentrant checkpoint there, or give the rule to the other layers alone, with where="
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


def held_by(modules: list[nn.Module]) -> list[Tensor]:
    """Parameters, buffers and pruned weights. Another attribute may have been computed in this pass."""
    names = (private.PARAMETERS, private.BUFFERS)
    held = [each for own in map(vars, modules) for name in names for each in own.get(name, {}).values()]
    return [each for each in held + [vars(one).get("weight") for one in modules] if isinstance(each, Tensor)]


def _is_parameter(tensor: Tensor) -> bool:
    """One that its layer, if it has one, would know again."""
    return isinstance(tensor, nn.Parameter) and not is_exporting()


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


class Origin(Flag):
    """What a tensor is computed from."""

    KNOWN = 0
    PARAMETER = auto()  # one with several axes
    MATRIX = auto()  # or a vector, of unknown origin
    FILTER = auto()  # of unknown origin

    def is_suspected(self) -> bool:
        """A matrix beside parameters only modulates them, as StyleGAN's style does."""
        return Origin.FILTER in self or self is Origin.MATRIX


class Origins:
    """Of the tensors within a route. `callers` were running before it, and their work was not followed."""

    def __init__(self, callers: Iterable[object]) -> None:
        self._callers = callers
        self._seen = WeakIdKeyDictionary()

    @cached_property
    def modules(self) -> list[nn.Module]:
        return modules_within(self._callers)

    @cached_property
    def suspects(self) -> Layers:
        return suspects_among(with_rules(self.modules))

    @cached_property
    def _held(self) -> set[int]:
        return set(map(id, held_by(self.modules)))

    @cached_property
    def _filter_sizes(self) -> set[int]:
        """Of a weight as a matrix, whole or with one tap."""
        shapes = [each.shape for _, own in self.suspects for each in own]
        return {size for each in shapes for size in (each.numel(), each[:2].numel())}

    def of(self, tensor: Tensor) -> Origin:
        base = private.base_of(tensor)
        seen: Origin | None = self._seen.get(base)  # type: ignore[no-untyped-call]
        if seen is not None:
            return seen
        if _is_parameter(tensor) or (base.is_leaf and not self._held.isdisjoint((id(tensor), id(base)))):
            return Origin.PARAMETER if tensor.ndim > 1 else Origin.KNOWN
        return Origin.FILTER if tensor.ndim > 2 or tensor.numel() in self._filter_sizes else Origin.MATRIX

    def follow(self, operands: list[Tensor], results: list[Tensor]) -> None:
        """Views share one origin, as a write to one changes all."""
        origin = Origin.KNOWN
        with private.without_overrides():
            for each in operands:
                origin |= self.of(each)
            for each in results:
                self._seen[private.base_of(each)] = origin

    def suspects_for(self, weight: Tensor, origin: Origin) -> list[nn.Module]:
        if not origin.is_suspected():
            return []
        layers = [layer for layer, _ in self.suspects if has_rule_for(layer, weight)]
        return [] if not layers or is_accounted_for(weight, self.modules) else layers


def _lost_layer(input: Tensor, layers: set[int], origins: Origins, beside: Origin) -> nn.Module | None:
    """One of those with these ids, from whose weight a compiled graph's input comes or may come."""
    owner = known_owner(input, with_weights(each for each in steered_layers() if id(each) in layers))
    suspects = origins.suspects_for(input, origins.of(input) | beside) if owner is None else [owner]
    return next((each for each in suspects if id(each) in layers), None)


def check_traced_filter(weight: Node, differ: tuple[bool, ...]) -> None:
    """`differ` marks the steered layers whose settings it does not get. The graph may later serve other
    blocks of a model, so its inputs are guarded too."""
    if not (layers := set(map(id, itertools.compress(steered_layers(), differ)))):
        return
    callers = private.traced_callers()
    inputs, origins = traced_inputs(weight), Origins([*running_modules(), *callers])
    beside = Origin.PARAMETER if Origin.PARAMETER in map(origins.of, inputs) else Origin.KNOWN
    own = set(map(id, held_by(modules_within(callers))))

    def loses_no_rule(input: Tensor) -> bool:
        return _lost_layer(input, layers, Origins(running_modules()), beside) is None

    for input in inputs:
        if (layer := _lost_layer(input, layers, origins, beside)) is not None:
            raise RuntimeError(
                f"a convolution's weight may be computed from that of {layer}, but torch.compile cannot take "
                "that layer's rules there; compute it in the module that convolves, with no assignment to a "
                "slice, or leave it uncompiled"
            )
        if id(input) not in own and not isinstance(input, nn.Parameter):
            private.guard_input(input, loses_no_rule)
