"""Finds the layer whose weight a functional convolution is given, so that the layer's rule can follow it."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Node
from torch.nn.utils import parametrize

from convgrad._torch import private
from convgrad._torch.graph import behind, sources_of
from convgrad._torch.private import ConvBase
from convgrad._torch.rules import BoundRule
from convgrad.nn._settings import (
    SETTINGS,
    STEERED,
    STEERING,
    any_steered,
    has_rules,
    settings_of,
    steered_layers,
)
from convgrad.nn.functional import Backward

# These take only a type, device or shape from their later arguments, and the others from their first.
_FROM_FIRST = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_FROM_NONE = ("new_", "_like")
# A detached weight is still the weight, also in another type. What is computed from it is not.
_DETACHING = ("detach", "data")
_CASTS = (*_FROM_FIRST, "float", "half", "bfloat16", "double", "contiguous")
_TRACED_LAYERS = ("autograd_function_apply", "flat_apply")  # how a graph holds a layer with rules


def are_alike(one: Backward, other: Backward) -> bool:
    rule, others = cast("Any", one.get("rule")), cast("Any", other.get("rule"))
    if isinstance(rule, BoundRule) and isinstance(others, BoundRule):
        alike = rule.module is others.module
    else:
        alike = rule is None and others is None
    return alike and all(one.get(name) is other.get(name) for name in STEERING if name != "rule")


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


Followed = tuple[Tensor | weakref.ref[Tensor], Backward, bool]  # the last tells whether it is detached


def _held(tensor: Tensor | weakref.ref[Tensor]) -> Tensor | None:
    return tensor if isinstance(tensor, Tensor) else tensor()


def _name_of(func: Any) -> str:
    """Of a function, or of the attribute that it reads."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def weights_of(layer: nn.Module) -> Iterator[Tensor]:
    """Of a module that convolves by itself, its own parameters that could be filters."""
    if not isinstance(layer, ConvBase):
        yield from (each for each in layer.parameters(recurse=False) if each.ndim > 2)
        return
    yield from (
        each for name, each in layer.named_parameters() if "bias" not in name and not name.startswith("rule.")
    )
    if not is_compiling() and private.caches_parametrizations() and parametrize.is_parametrized(layer):
        yield layer.weight
    elif "weight" in vars(layer):  # pruned
        yield vars(layer)["weight"]


def _has_frozen_weight(layer: nn.Module) -> bool:
    return any(each.ndim > 2 and not each.requires_grad for each in layer.parameters())


def has_frozen_rule(module: nn.Module) -> bool:
    """Whether a layer within it has a rule, and a weight that leaves no graph to follow."""
    return any(
        id(each) in STEERED and has_rules(each) and _has_frozen_weight(each) for each in module.modules()
    )


def _value_arguments(name: str, arguments: list[Any]) -> list[Any]:
    """Those whose values reach the result of the function with this name."""
    if name.startswith(_FROM_NONE) or name.endswith(_FROM_NONE):
        return []
    return arguments[:1] if name in _FROM_FIRST else arguments


def _weight_arguments(name: str, arguments: list[Any]) -> list[Any]:
    """The same in a compiler's graph. What a convolution gives is no longer its weight."""
    return [] if "conv" in name or name in _TRACED_LAYERS else _value_arguments(name, arguments)


def _weight_operands(node: Node) -> list[Node]:
    name = getattr(node.target, "__name__", str(node.target))
    earlier = _weight_arguments(name, [*node.args, *node.kwargs.values()])
    return [each for each in private.flatten(earlier) if isinstance(each, Node)] + private.given_for(node)


def traced_inputs(weight: Node) -> list[Tensor]:
    """The real tensors that it is computed from."""
    nodes = behind([weight], _weight_operands)
    return [each for each in map(private.real_input, nodes) if isinstance(each, Tensor)]


def _refuse_weights_behind(weight: Node, differ: tuple[bool, ...]) -> None:
    sources = {id(each) for input in traced_inputs(weight) for each in sources_of(input)}
    for layer in itertools.compress(steered_layers(), differ):
        if any(id(each) in sources for each in weights_of(layer)):
            raise RuntimeError(
                f"a convolution's weight is computed from that of {layer}, but torch.compile cannot take "
                "that layer's rules there; compute it in the module that convolves, or leave it uncompiled"
            )


class Owners:
    """The weights that a module's code may use, and the settings of their layers.

    Autograd's graph tells where a weight comes from. A frozen or traced one has no graph, so what is computed
    from the weights is followed too, where an inner module's settings differ from this one's.
    """

    def __init__(self, module: nn.Module | None, settings: Backward) -> None:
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
        if not all(are_alike(settings, settings_of(each)) for each in others):
            self.followed = [(one, settings_of(each), False) for each in others for one in weights_of(each)]

    def _is_other(self, layer: nn.Module) -> bool:
        """What an adapter adds of its own to a layer's weight goes by the layer's rules."""
        return layer is not self.module or isinstance(layer, ConvBase)

    def _following(self, values: Any) -> list[Followed]:
        return [each for tensor in _tensors_in(values) for each in self.followed if _held(each[0]) is tensor]

    def may_follow(self) -> bool:
        return len(self.followed) > 0 or (self.module is None and not is_compiling() and any_steered())

    def follow(self, func: Any, arguments: list[Any], result: Any) -> None:
        name = _name_of(func)
        sources = self._following(_value_arguments(name, arguments))
        if not sources and self.module is None and name in _DETACHING:  # where a trained weight's graph ends
            sources = [(arguments[0], own, False) for own in self._by_identity(arguments[0])]
        for _, own, was_detached in sources:
            detaches = was_detached or name in _DETACHING or not torch.is_grad_enabled()
            if detaches and name not in (*_DETACHING, *_CASTS):
                continue
            self.followed = [each for each in self.followed if _held(each[0]) is not None] + [
                (each if is_compiling() else weakref.ref(each), own, detaches)
                for each in _tensors_in(result)
                if not any(own is one[1] for one in self._following(each))
            ]

    def _of_owners(self, is_theirs: Callable[[Tensor], bool]) -> list[Backward]:
        layers = [each for each in steered_layers() if self._is_other(each)]
        return [settings_of(each) for each in layers if any(is_theirs(one) for one in weights_of(each))]

    def _from_graph(self, weight: Tensor) -> list[Backward]:
        sources = {id(each) for each in sources_of(weight)}
        if self.module is not None and not self.followed:
            sources -= {id(each) for each in self.module.parameters()}
        if id(weight) in sources and not weight.requires_grad:
            return self._of_owners(lambda each: private.lies_in(weight, each))
        return self._of_owners(lambda each: id(each) in sources) if sources else []

    def _by_identity(self, weight: Tensor) -> list[Backward]:
        """For a route of no module, which does not follow trained weights."""
        return self._of_owners(lambda each: each is weight)

    def _check_unowned(self, weight: Tensor) -> None:
        """It may have been computed from a layer's where no route could follow that."""
        differ = tuple([not are_alike(self.settings, settings_of(each)) for each in steered_layers()])
        private.check_node_of(weight, _refuse_weights_behind, differ)

    def settings_for(self, weight: Any) -> Backward:
        found = [own for _, own, _ in self._following(weight)]
        if not found and any_steered() and isinstance(weight, Tensor):
            if not is_compiling():
                found = self._from_graph(weight)
            elif not (found := self._by_identity(weight)):
                self._check_unowned(weight)
        first, *others = found or [self.settings]
        if not all(are_alike(first, each) for each in others):
            raise ValueError(
                "a convolution's weight is computed from those of layers whose rules or queues differ"
            )
        return first
