"""Finds the layer whose weight a functional convolution is given, so that the layer's rule can follow it."""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from convgrad._torch import private
from convgrad._torch.graph import sources_of
from convgrad._torch.modes import records_forward_alone
from convgrad._torch.private import ConvBase
from convgrad._torch.rules import BoundRule
from convgrad.nn._callers import running_checkpoints, running_modules
from convgrad.nn._dataflow import (
    has_gradient,
    is_detaching,
    keeps_weight,
    name_of,
    tensors_in,
    value_arguments,
    written_by,
)
from convgrad.nn._origins import Records, tensor_of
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
from convgrad.nn._suspects import check_traced_filter, refuse, suspects_for
from convgrad.nn.functional import Backward


def are_alike(one: Backward, other: Backward) -> bool:
    rule, others = cast("Any", one.get("rule")), cast("Any", other.get("rule"))
    if isinstance(rule, BoundRule) and isinstance(others, BoundRule):
        alike = rule.module is others.module
    else:
        alike = rule is None and others is None
    return alike and all(one.get(name) is other.get(name) for name in STEERING if name != "rule")


# A tensor or a weak reference to it, and whether it is the latter. PyTorch 2.11 cannot trace a test of that.
Held = tuple[Any, bool]
Followed = tuple[Held, Backward, bool]  # the last tells whether it is detached


def _hold(tensor: Tensor) -> Held:
    return (tensor, False) if is_compiling() else (weakref.ref(tensor), True)


def _held(held: Held) -> Any:
    return held[0]() if held[1] else held[0]


def _has_frozen_weight(layer: nn.Module) -> bool:
    return any(each.ndim > 2 and not each.requires_grad for each in weights_of(layer))


def has_frozen_rule(module: nn.Module) -> bool:
    """Whether a layer within it has a rule, and a weight that leaves no graph to follow."""
    return any(
        id(each) in STEERED and has_rules(each) and _has_frozen_weight(each) for each in module.modules()
    )


class Owners:
    """The weights that a module's code may use, and the settings of their layers.

    In eager mode, autograd's graph and the route's records tell where a weight comes from. Compiled code has
    neither, and may start or end anywhere. So what is computed from the weights is followed too, where a
    layer's settings differ from this one's. `outer` are those of the routes around this one.
    """

    def __init__(self, module: nn.Module | None, settings: Backward, outer: list["Owners"]) -> None:
        self.module, self.settings = module, settings
        self.followed: list[Followed] = []
        inner: list[nn.Module] = [] if module is None else list(module.modules())
        layers: list[nn.Module] = [each for each in inner if isinstance(each, ConvBase)]
        callers = [
            each for each in inner[1:] if hasattr(each, SETTINGS) and not isinstance(each, private.NORM_BASES)
        ]
        if is_compiling() and not isinstance(module, private.NORM_BASES):
            layers += steered_layers()
        elif module is None:
            layers += [each for each in steered_layers() if _has_frozen_weight(each)]
        others = [each for each in layers + callers if self._is_other(each)]
        self.follows_own = not all(are_alike(settings, settings_of(each)) for each in others)
        if self.follows_own:
            self.followed = [
                ((one, False), settings_of(each), False) for each in others for one in weights_of(each)
            ]
        for each in outer:
            self.followed += each.followed
        self.outermost: Owners | None = None  # unless that is this one
        self.sees_all: bool = False  # whether none of a model's code has run before the outermost route
        if not is_dynamo_compiling():
            self.outermost = outer[0] if outer else None
            self.sees_all = outer[0].sees_all if outer else module is None and not running_modules()
            if private.in_autograd_function() and any_steered():
                running_modules()  # for a checkpoint's repetition

    @cached_property
    def _records(self) -> Records:
        """Made on first use, so a process with no rule has none."""
        return Records() if self.outermost is None else self.outermost._records

    def _is_other(self, layer: nn.Module) -> bool:
        """What an adapter adds of its own to a layer's weight goes by the layer's rules."""
        return layer is not self.module or isinstance(layer, ConvBase)

    def _following(self, values: Any) -> list[Followed]:
        return [each for tensor in tensors_in(values) for each in self.followed if _held(each[0]) is tensor]

    def may_follow(self) -> bool:
        """A compiler lets no tensor out of a custom function's graph."""
        if is_dynamo_compiling():
            return len(self.followed) > 0 and (torch.is_grad_enabled() or not private.in_traced_subgraph())
        return len(self.followed) > 0 or (any_steered() and not isinstance(self.module, private.NORM_BASES))

    def follow(self, func: Any, arguments: list[Any], result: Any) -> None:
        name = name_of(func)
        operands = value_arguments(name, arguments)
        if is_dynamo_compiling():
            results = tensors_in(result)
        else:
            with private.without_overrides():
                written = written_by(name, arguments, result)
                if results := written or tensors_in(result):
                    self._records.note_call(name, operands, results, len(written) > 0)
        if len(results) == 0:  # such as the sizes that Dynamo reads while it makes guards on `followed`
            return
        for _, own, was_detached in self._following(operands):
            if keeps_weight(name, was_detached):
                self.followed = [each for each in self.followed if _held(each[0]) is not None] + [
                    (_hold(each), own, is_detaching(name, was_detached))
                    for each in results
                    if has_gradient(each) and not any(own is one[1] for one in self._following(each))
                ]

    def _of_owners(self, is_theirs: Callable[[Tensor], bool]) -> list[Backward]:
        layers = [each for each in steered_layers() if self._is_other(each)]
        return [settings_of(each) for each in layers if any(is_theirs(one) for one in weights_of(each))]

    def _by_origin(self, weight: Tensor) -> list[Backward]:
        """The graph decides for what it can show. A view, or a checkpoint's input, is known by its memory."""
        record = self._records.of(weight)
        origins = tensors_in(list(map(tensor_of, record.origins)))
        origins = [each for each in origins if record.is_detached or not each.requires_grad]
        tensors = {id(each): each for each in (*sources_of(weight), *origins, *map(private.base_of, origins))}
        if self.module is not None and not self.follows_own:
            for each in self.module.parameters():
                tensors.pop(id(each), None)
        leaves = [each for each in tensors.values() if each.is_leaf and not isinstance(each, nn.Parameter)]
        aliases = [each for each in leaves if each is weight or each.requires_grad]
        if id(weight) in tensors and isinstance(weight, nn.Parameter) and not weight.requires_grad:
            aliases.append(weight)
        if not tensors:
            return []
        return self._of_owners(
            lambda one: id(one) in tensors or any(private.lies_in(each, one) for each in aliases)
        )

    def _check_traced(self, weight: Tensor, settings: Backward) -> None:
        """It may have been computed from a layer's where no route could follow that."""
        differ = [
            self._is_other(each) and not are_alike(settings, settings_of(each)) for each in steered_layers()
        ]
        private.check_node_of(weight, check_traced_filter, tuple(differ))

    def settings_for(self, weight: Any) -> Backward:
        found = [own for _, own, _ in self._following(weight)]
        may_be_steered = any_steered() and isinstance(weight, Tensor)
        if may_be_steered and is_dynamo_compiling():
            found += self._of_owners(lambda each: each is weight)
        elif may_be_steered:
            with private.without_overrides():
                found += self._by_origin(weight)
        first, *others = found or [self.settings]
        if not all(are_alike(first, each) for each in others):
            raise ValueError(
                "a convolution's weight is computed from those of layers whose rules or queues differ; a "
                "module that convolves with its own parameters counts as one. Detach all weights but one"
            )
        if may_be_steered and is_dynamo_compiling():
            self._check_traced(weight, first)
        return first

    def check_convolution(self, input: Tensor, weight: Tensor, output: Tensor, settings: Backward) -> None:
        """One that may have lost a rule is refused once a gradient reaches it."""
        if is_dynamo_compiling() or not any_steered():
            return
        with private.without_overrides():
            self._records.note_convolution(input, output)
            at_once = records_forward_alone() or private.in_make_fx()
            node: Any = output.grad_fn
            if (node is None and not at_once) or (self.sees_all and not running_checkpoints()):
                return
            suspects = suspects_for(weight, self._records.of(weight).origins, running_modules)
            if lost := [each for each in suspects if not are_alike(settings, settings_of(each))]:
                place = "" if self.module is None else f" (in a {type(self.module).__name__})"
                if at_once:
                    refuse(lost[0], place)
                node.register_prehook(partial(refuse, lost[0], place))
