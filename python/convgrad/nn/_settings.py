"""Where a module keeps its rules, its queue and `save`.

They are plain attributes of a convolution. A module that only calls PyTorch's functions has them in one
dictionary, as it may use those names itself. A `rule` that is a module is also a child, for its state's sake.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.utils import parametrize

from convgrad._torch.packing import bits_of
from convgrad._torch.private import (
    MODULES,
    PARAMETERS,
    ConvBase,
    caches_parametrizations,
    constant,
    hold_while_compiling,
)
from convgrad._torch.rules import BoundRule, LayerRule, Rule, rules_of
from convgrad.nn._convolution import NOT_WITH_QUEUE
from convgrad.nn._queue import WeightGradientQueue, check_queue
from convgrad.nn.functional import Backward

RULES = ("rule", "input_rule", "weight_rule", "bias_rule")
STEERING = (*RULES, "queue")
SETTINGS, NAME, SAVE = "_convgrad_settings", "_convgrad_name", "_convgrad_save"
_CALLERS_RULE = "convgrad_rule"

# The living layers that have had a rule or a queue, by id. torch.compile cannot read a WeakSet. Code
# that it may trace reads them through `steered_layers` and `any_steered`.
STEERED: dict[int, weakref.ref[nn.Module]] = {}


def checked_backward(
    rule: LayerRule | None = None,
    input_rule: Rule | None = None,
    weight_rule: Rule | None = None,
    bias_rule: Rule | None = None,
    queue: WeightGradientQueue | None = None,
    save: str | None = None,
    **unknown: object,
) -> Backward:
    if unknown:
        raise TypeError(
            f"unexpected keyword argument {next(iter(unknown))!r}; the backward pass takes rule, input_rule, "
            "weight_rule, bias_rule, queue and save"
        )
    rules_of(input_rule, weight_rule, bias_rule, rule)
    check_queue(queue)
    if bits_of(save) and queue is not None:
        raise ValueError(NOT_WITH_QUEUE)
    return {
        "rule": rule,
        "input_rule": input_rule,
        "weight_rule": weight_rule,
        "bias_rule": bias_rule,
        "queue": queue,
        "save": save,
    }


def _own(module: nn.Module) -> dict[str, Any]:
    return (
        vars(module)
        if isinstance(module, ConvBase) and "queue" in vars(module)
        else vars(module).get(SETTINGS, {})
    )


def bound_rule(module: nn.Module) -> BoundRule | None:
    rule = _own(module).get("rule")
    return None if rule is None else BoundRule(rule, vars(module).get(NAME, ""), module)


def settings_of(module: nn.Module) -> Backward:
    own = _own(module)
    return cast(
        "Backward",
        {name: own.get(name) for name in STEERING}
        | {"rule": bound_rule(module), "save": vars(module).get(SAVE)},
    )


def _has_any(module: nn.Module, names: tuple[str, ...]) -> bool:
    own = _own(module)
    return any(own.get(name) is not None for name in names)


def has_settings(module: nn.Module) -> bool:
    return SAVE in vars(module) or _has_any(module, STEERING)


def has_rules(module: nn.Module) -> bool:
    return _has_any(module, RULES)


def _named_parameters(layer: nn.Module, recurse: bool) -> Iterable[tuple[str, Tensor]]:
    """PyTorch's method is slow, and a route may ask every layer."""
    if is_compiling() or (recurse and vars(layer)[MODULES].keys() - {"rule"}):
        return layer.named_parameters(recurse=recurse)
    return [each for each in vars(layer)[PARAMETERS].items() if each[1] is not None]


def weights_of(layer: nn.Module) -> Iterator[Tensor]:
    """Of a module that convolves by itself, its own parameters that could be filters."""
    if not isinstance(layer, ConvBase):
        yield from (each for _, each in _named_parameters(layer, False) if each.ndim > 2)
        return
    yield from (
        each
        for name, each in _named_parameters(layer, True)
        if "bias" not in name and not name.startswith("rule.")
    )
    if not is_compiling() and caches_parametrizations() and parametrize.is_parametrized(layer):
        yield layer.weight
    elif "weight" in vars(layer):  # pruned
        yield vars(layer)["weight"]


def own_copy(rule: Any, module: nn.Module) -> Any:
    """What a layer gets of a rule that is given to many."""
    if not isinstance(rule, nn.Module):
        return rule
    own = rule.for_layer() if hasattr(rule, "for_layer") else copy.deepcopy(rule)  # type: ignore[operator]
    weight = next(module.parameters(), None)
    return (own if weight is None else own.to(weight.device)).train(module.training)


def set_save(module: nn.Module, save: str | None) -> None:
    vars(module).pop(SAVE, None)
    if bits_of(save):
        vars(module)[SAVE] = save


def update(module: nn.Module, is_convolution: bool, settings: Backward) -> None:
    """Those that are not given stay."""
    own = vars(module) if is_convolution else vars(module).setdefault(SETTINGS, {})
    own.update({name: settings.get(name, own.get(name)) for name in STEERING})
    if "save" in settings:
        set_save(module, settings["save"])
    child = "rule" if is_convolution else _CALLERS_RULE
    vars(module)[MODULES].pop(child, None)
    if isinstance(own["rule"], nn.Module):
        vars(module)[MODULES][child] = own["rule"]


def note_steered(module: nn.Module) -> None:
    if (key := id(module)) not in STEERED and _has_any(module, STEERING):
        STEERED[key] = weakref.ref(module, partial(STEERED.pop, key))


@constant
def _hold_steered() -> None:
    """The compiler reads each layer again to build its guards, so none may be collected before that."""
    hold_while_compiling(steered_layers())


def steered_layers() -> list[nn.Module]:
    if is_dynamo_compiling():
        _hold_steered()
    return [layer for layer in [each() for each in list(STEERED.values())] if layer is not None]


def any_steered() -> bool:
    if is_dynamo_compiling():
        _hold_steered()
    return len(STEERED) > 0


def forget(module: nn.Module, is_convolution: bool) -> None:
    update(module, is_convolution, {"rule": None, "save": None})
    STEERED.pop(id(module), None)
    for name in (NAME, *(STEERING if is_convolution else [SETTINGS])):
        vars(module).pop(name, None)
