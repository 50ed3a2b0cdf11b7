"""Finds the layer whose weight a functional convolution is given, so that the layer's rule can follow it."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from convgrad._torch import private
from convgrad._torch.graph import sources_of
from convgrad._torch.modes import is_exporting, records_forward_alone
from convgrad._torch.private import ConvBase
from convgrad._torch.rules import BoundRule
from convgrad.nn._callers import running_modules
from convgrad.nn._dataflow import FROM_FIRST, bases_of, name_of, results_of, tensors_in, value_arguments
from convgrad.nn._settings import (
    SETTINGS,
    STEERED,
    STEERING,
    any_steered,
    has_rules,
    settings_of,
    steered_layers,
    weights_of,
)
from convgrad.nn._suspects import Origins, check_traced_filter, refuse
from convgrad.nn.functional import Backward

# A detached weight is still the weight, also in another type. What is computed from it is not.
_DETACHING = ("detach", "data")
_CASTS = (*FROM_FIRST, "float", "half", "bfloat16", "double", "contiguous")


def are_alike(one: Backward, other: Backward) -> bool:
    rule, others = cast("Any", one.get("rule")), cast("Any", other.get("rule"))
    if isinstance(rule, BoundRule) and isinstance(others, BoundRule):
        alike = rule.module is others.module
    else:
        alike = rule is None and others is None
    return alike and all(one.get(name) is other.get(name) for name in STEERING if name != "rule")


Followed = tuple[Tensor | weakref.ref[Tensor], Backward, bool]  # the last tells whether it is detached


def _held(tensor: Tensor | weakref.ref[Tensor]) -> Tensor | None:
    return tensor if isinstance(tensor, Tensor) else tensor()


def _has_frozen_weight(layer: nn.Module) -> bool:
    return any(each.ndim > 2 and not each.requires_grad for each in weights_of(layer))


def has_frozen_rule(module: nn.Module) -> bool:
    """Whether a layer within it has a rule, and a weight that leaves no graph to follow."""
    return any(
        id(each) in STEERED and has_rules(each) and _has_frozen_weight(each) for each in module.modules()
    )


class Owners:
    """The weights that a module's code may use, and the settings of their layers.

    Autograd's graph tells where a weight comes from. A frozen or traced one has no graph, so what is computed
    from the weights is followed too, where a layer's settings differ from this one's.
    `outer` are those of the routes around this one.
    """

    def __init__(self, module: nn.Module | None, settings: Backward, outer: list["Owners"]) -> None:
        self.module, self.settings = module, settings
        self.followed: list[Followed] = []
        self.weights: dict[int, list[Followed]] = {}  # by id, which a compiler cannot trace
        self.origins: Origins | None = None
        inner: list[nn.Module] = [] if module is None else list(module.modules())
        layers: list[nn.Module] = [each for each in inner if isinstance(each, ConvBase)]
        callers = [
            each for each in inner[1:] if hasattr(each, SETTINGS) and not isinstance(each, private.NORM_BASES)
        ]
        if is_compiling() and not isinstance(module, private.NORM_BASES):
            layers += steered_layers()
        others = [each for each in layers + callers if self._is_other(each)]
        self.follows_own = not all(are_alike(settings, settings_of(each)) for each in others)
        if self.follows_own:
            for layer in others:
                self._start_following(layer, weights_of(layer))
        for each in outer:
            self.followed += each.followed
            self.weights = each.weights | self.weights
        if not is_dynamo_compiling() and any_steered():
            with private.without_overrides():
                self._watch_weights_without_graph(inner, outer)

    def _start_following(self, layer: nn.Module, weights: Iterable[Tensor]) -> None:
        settings = settings_of(layer)
        for each in weights:
            known = self.followed if is_dynamo_compiling() else self.weights.setdefault(id(each), [])
            known.append((each, settings, False))

    def _watch_weights_without_graph(self, inner: list[nn.Module], outer: list["Owners"]) -> None:
        """The module may have an alias of any frozen weight, or be handed what was computed from one.
        One that is tied to its own goes by its own settings."""
        if private.in_autograd_function():
            running_modules()  # for a checkpoint's repetition
        if outer:
            self.origins = outer[0].origins
            return
        frozen = [each for each in steered_layers() if _has_frozen_weight(each) and self._is_other(each)]
        if frozen or is_exporting() or private.backward_pass() >= 0:
            self.origins = Origins(running_modules())
        own = set() if self.module is None else set(map(id, self.module.parameters()))
        for layer in frozen:
            self._start_following(
                layer, [each for each in weights_of(layer) if id(each) not in own or layer in inner]
            )

    def _is_other(self, layer: nn.Module) -> bool:
        """What an adapter adds of its own to a layer's weight goes by the layer's rules."""
        return layer is not self.module or isinstance(layer, ConvBase)

    def _following(self, values: Any) -> list[Followed]:
        tensors = tensors_in(values)
        found = [each for tensor in tensors for each in self.followed if _held(each[0]) is tensor]
        if is_dynamo_compiling():
            return found
        return found + [each for tensor in tensors for each in self.weights.get(id(tensor), ())]

    def _following_memory(self, values: Any) -> list[Followed]:
        """A view holds what has been written to its base."""
        return self._following([values, bases_of(values)])

    def may_follow(self) -> bool:
        return len(self.followed) > 0 or (
            not is_dynamo_compiling()
            and (len(self.weights) > 0 or self.origins is not None or (self.module is None and any_steered()))
        )

    def follow(self, func: Any, arguments: list[Any], result: Any) -> None:
        name = name_of(func)
        operands, results = value_arguments(name, arguments), results_of(name, arguments, result)
        if not results:
            return
        if not is_dynamo_compiling() and self.origins is not None:
            self.origins.follow(tensors_in(operands), results)
        sources = self._following_memory(operands)
        if not sources and self.module is None and name in _DETACHING:  # where a trained weight's graph ends
            sources = [(arguments[0], own, False) for own in self._by_identity(arguments[0])]
        for _, own, was_detached in sources:
            detaches = was_detached or name in _DETACHING or not torch.is_grad_enabled()
            if detaches and name not in (*_DETACHING, *_CASTS):
                continue
            self.followed = [each for each in self.followed if _held(each[0]) is not None] + [
                (each if is_compiling() else weakref.ref(each), own, detaches)
                for each in results
                if not any(own is one[1] for one in self._following(each))
            ]

    def _of_owners(self, is_theirs: Callable[[Tensor], bool]) -> list[Backward]:
        layers = [each for each in steered_layers() if self._is_other(each)]
        return [settings_of(each) for each in layers if any(is_theirs(one) for one in weights_of(each))]

    def _from_graph(self, weight: Tensor, is_followed: bool) -> list[Backward]:
        sources = {id(each) for each in sources_of(weight)}
        if self.module is not None and not self.follows_own:
            sources -= {id(each) for each in self.module.parameters()}
        sources -= self.weights.keys() if is_followed else set()
        if is_followed and sources <= {id(weight)}:
            return []
        if id(weight) in sources and weight.is_leaf:
            return self._of_owners(lambda each: private.lies_in(weight, each))
        return self._of_owners(lambda each: id(each) in sources) if sources else []

    def _by_identity(self, weight: Tensor) -> list[Backward]:
        """For a route of no module, which does not follow trained weights."""
        return self._of_owners(lambda each: each is weight)

    def _check_traced(self, weight: Tensor, settings: Backward) -> None:
        """It may have been computed from a layer's where no route could follow that."""
        differ = [
            self._is_other(each) and not are_alike(settings, settings_of(each)) for each in steered_layers()
        ]
        private.check_node_of(weight, check_traced_filter, tuple(differ))

    def settings_for(self, weight: Any) -> Backward:
        found = [own for _, own, _ in self._following_memory(weight)]
        may_be_steered = any_steered() and isinstance(weight, Tensor)
        if may_be_steered:
            found += (
                self._by_identity(weight)
                if is_dynamo_compiling()
                else self._from_graph(weight, len(found) > 0)
            )
        first, *others = found or [self.settings]
        if not all(are_alike(first, each) for each in others):
            raise ValueError(
                "a convolution's weight is computed from those of layers whose rules or queues differ"
            )
        if may_be_steered and is_dynamo_compiling():
            self._check_traced(weight, first)
        return first

    def check_convolution(self, weight: Tensor, output: Tensor, settings: Backward) -> None:
        """One that may have lost a rule is refused once a gradient reaches it."""
        if is_dynamo_compiling() or self.origins is None:
            return
        self.origins.follow([], [output])
        for layer in self.origins.suspects_for(weight, self.origins.of(weight)):
            if are_alike(settings, settings_of(layer)):
                continue
            if records_forward_alone() or private.in_make_fx():
                refuse(layer, "")
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(partial(refuse, layer, ""))
