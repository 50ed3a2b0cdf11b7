"""Refuses a rule that a model's code would lose by convolving with a layer's weight outside any route.

`convert` cannot read a function that is chosen only when the model runs. So once a layer has a rule,
PyTorch's own convolution reports each of its calls here, both real and traced.
"""

import inspect
import threading
from collections.abc import Iterable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Node

from convgrad._torch import private
from convgrad._torch.graph import is_convolution, nodes_behind, sources_of
from convgrad._torch.modes import is_exporting, records_forward_alone
from convgrad.nn._callers import modules_within, running_modules
from convgrad.nn._layer import Converted
from convgrad.nn._owners import traced_inputs, weights_of
from convgrad.nn._route import CONVOLVING, Route, in_reentrant_checkpoint
from convgrad.nn._settings import RULES, STEERED, has_rules, note_steered, settings_of, steered_layers

_PYTORCHS_LAYERS = vars(nn.modules.conv)

Layers = list[tuple[nn.Module, list[Tensor]]]  # each with its weights


def _refuse(layer: nn.Module, place: str, *_: Any) -> None:
    raise RuntimeError(
        f"{layer} would lose its rule, as code that convert could not find{place} convolves with its "
        "weight, or with a filter that may come from it; run that code within convgrad.nn.route(), or give "
        "the rule to the other layers alone, with where="
    )


# ---- Whose weight it is ----


def _is_among(weight: Tensor, values: Iterable[object]) -> bool:
    return any(isinstance(each, Tensor) and private.lies_in(weight, each) for each in values)


def _is_cast_of(weight: Tensor, values: Iterable[object]) -> bool:
    """Without a graph, only its values can tell that it is autocast's copy."""
    tensors = (each for each in values if isinstance(each, Tensor) and each.shape == weight.shape)
    return private.has_memory(weight) and any(
        torch.equal(each.to(weight), weight) for each in tensors if each.dtype != weight.dtype
    )


def _held_by(modules: list[nn.Module]) -> list[object]:
    names = (private.PARAMETERS, private.BUFFERS)
    tables = [table for own in map(vars, modules) for table in (own, *(own.get(name, {}) for name in names))]
    return [each for table in tables for each in table.values()]


def _is_accounted_for(weight: Tensor, modules: list[nn.Module]) -> bool:
    """Whether it is known what it is computed from. A constant in its graph may be anything."""
    if weight.requires_grad:
        nodes = [each for each in nodes_behind(weight.grad_fn) if not is_convolution(each)]
        return all(operand is not None for each in nodes for operand, _ in each.next_functions)
    held = _held_by(modules)
    return isinstance(weight, nn.Parameter) or _is_among(weight, held) or _is_cast_of(weight, held)


def _with_weights(layers: Iterable[nn.Module]) -> Layers:
    return [(each, list(map(torch.func.debug_unwrap, weights_of(each)))) for each in layers]


def _with_rules(modules: list[nn.Module]) -> Layers:
    return _with_weights(each for each in modules if id(each) in STEERED and has_rules(each))


def _known_owner(weight: Tensor, layers: Layers) -> nn.Module | None:
    """By its graph or its memory."""
    sources = set(map(id, sources_of(weight)))
    for layer, own in layers:
        if not sources.isdisjoint(map(id, own)) or (weight.is_leaf and _is_among(weight, own)):
            return layer
    return None


def _owner_of_cast(weight: Tensor, layers: Layers, modules: list[nn.Module]) -> nn.Module | None:
    """Unless another tensor has the same values, as those of a model's fresh copy do."""
    for layer, own in layers:
        if weight.is_leaf and _is_cast_of(weight, own):
            others = [each for each in _held_by(modules) if not any(each is one for one in own)]
            return None if _is_among(weight, others) or _is_cast_of(weight, others) else layer
    return None


def _are_frozen(weights: list[Tensor]) -> bool:
    return len(weights) > 0 and not any(each.requires_grad for each in weights)


def _has_rule_for(layer: nn.Module, weight: Tensor) -> bool:
    """Whether one could run for that filter."""
    settings = settings_of(layer)
    return weight.requires_grad or any(
        settings.get(name) is not None for name in RULES if name != "weight_rule"
    )


def _owner(weight: Tensor, modules: list[nn.Module], suspects_frozen: bool = True) -> nn.Module | None:
    """The layer with a rule, among these modules, that it comes from. A frozen weight leaves no graph, so
    any filter may come from that, unless it is accounted for."""
    if not (layers := _with_rules(modules)):
        return None
    if (owner := _known_owner(weight, layers)) is not None:
        return owner
    if (owner := _owner_of_cast(weight, layers, modules)) is not None:
        return owner
    frozen = [layer for layer, own in layers if _are_frozen(own) and _has_rule_for(layer, weight)]
    return frozen[0] if suspects_frozen and frozen and not _is_accounted_for(weight, modules) else None


# ---- PyTorch's convolution ----


def _has_no_rule(weight: Tensor) -> bool:
    return _known_owner(weight, _with_rules(steered_layers())) is None


def _is_unsuspected(weight: Tensor) -> bool:
    return _owner(weight, steered_layers()) is None


def _has_no_running_owner(weight: Tensor) -> bool:
    return _known_owner(weight, _with_rules(modules_within(running_modules()))) is None


def _check_traced(node: Node, modules: list[nn.Module]) -> None:
    """Any argument may be the filter of a function that the compiler does not look into. The graph may later
    serve a layer that has a rule, and unless it calls that layer, it has no guard against this."""
    filters: Any = node.all_input_nodes
    if any(node.target is each for each in CONVOLVING):
        filters = [node.args[1] if len(node.args) > 1 else node.kwargs["weight"]]
    kinds = private.ConvBase | Converted if len(modules) > 1 else Converted  # and not a layer's own call
    layers = _with_weights(each for each in modules if isinstance(each, kinds))
    for input in (each for weight in filters for each in traced_inputs(weight)):
        if (owner := _owner(input, modules)) is not None:
            _refuse(owner, "")
        if _known_owner(input, layers) is not None and _has_no_rule(input):
            private.guard_input(input, _has_no_rule)
        elif any(_are_frozen(own) for _, own in layers) and not _is_accounted_for(input, modules):
            # No guard could tell it from the filter of another frozen layer.
            if (owner := _owner(input, steered_layers())) is not None:
                _refuse(owner, "")
            private.guard_input(input, _is_unsuspected)
        elif not modules:
            private.guard_input(input, _has_no_running_owner)


def _check_now(weight: Tensor, place: str, suspects_frozen: bool = True) -> None:
    if (owner := _owner(weight, modules_within(running_modules()), suspects_frozen)) is not None:
        _refuse(owner, place)


def _check(weight: Tensor, output: Tensor, place: str) -> None:
    """A call is refused once a gradient reaches it, or at once if its derivative is found elsewhere."""
    if private.in_fake_mode():
        if (node := private.node_being_traced()) is None:
            _check_now(weight, "", is_exporting())  # a compiler's second trace has other tensors
        elif output.grad_fn is not None or is_exporting():
            modules = modules_within([*running_modules(), *private.traced_callers()])
            private.when_traced(partial(_check_traced, node, modules))
    elif not STEERED:
        return
    elif records_forward_alone() or private.in_make_fx():
        _check_now(weight, place)
    elif output.grad_fn is not None:
        if (owner := _owner(weight, modules_within(running_modules()))) is not None:
            output.grad_fn.register_prehook(partial(_refuse, owner, place))
    elif private.in_autograd_function() and in_reentrant_checkpoint():
        if weight.grad_fn is None:
            running_modules()
        else:  # the repetition gets it without its graph
            _check_now(weight, place)


def _convolve(original: Any, keys: Any, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    output: Tensor = original.call_boxed(keys, input, weight, *rest)
    caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
    if not (caller and (caller.f_globals is _PYTORCHS_LAYERS or _is_passed_on(caller))):
        with private.without_overrides():
            _check(weight, output, f" ({caller.f_code.co_filename}:{caller.f_lineno})" if caller else "")
    return output


def _is_passed_on(caller: FrameType) -> bool:
    """By a route, which has looked for the weight's owner."""
    return caller.f_code is Route.__torch_function__.__code__ and caller.f_locals["func"] in CONVOLVING


private.hide_from_compiler(_convolve)

_LIBRARIES: list[torch.library.Library] = []  # a kernel lives as long as its library
_LOCK = threading.Lock()


@private.constant
def _watch_convolutions() -> bool:
    """Whether that starts now."""
    with _LOCK:
        if _LIBRARIES:
            return False
        _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))  # type: ignore[no-untyped-call]
        for name in private.CONVOLUTION_OPERATORS:
            for key in ("AutogradCPU", "AutogradCUDA"):
                kernel = partial(_convolve, torch.library.get_kernel(name, key))
                library.impl(name, kernel, key, with_keyset=True, allow_override=True)  # type: ignore[no-untyped-call]
            private.forget_dispatch(name)
        return True


def watch(layer: nn.Module) -> None:
    """After its rules or its queue may have changed. What was compiled before the first rule is unchecked."""
    note_steered(layer)
    if has_rules(layer) and _watch_convolutions() and not is_compiling():
        private.forget_compiled_code()
