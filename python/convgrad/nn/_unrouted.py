"""Refuses a rule that a model's code would lose by convolving with a layer's weight outside any route.

`convert` cannot read a function that is chosen only when the model runs. So once a layer has a rule,
PyTorch's own convolution reports each of its calls here, both real and traced.
"""

import inspect
import threading
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Node

from convgrad._torch import private
from convgrad._torch.modes import is_exporting, records_forward_alone
from convgrad.nn._callers import modules_within, running_checkpoints, running_modules
from convgrad.nn._dataflow import traced_inputs
from convgrad.nn._layer import Converted
from convgrad.nn._route import CONVOLVING, Route
from convgrad.nn._settings import STEERED, has_rules, note_steered, steered_layers
from convgrad.nn._suspects import (
    are_frozen,
    has_rule_for,
    is_accounted_for,
    is_cast_of,
    known_owner,
    refuse,
    suspects_among,
    with_rules,
    with_weights,
)

_PYTORCHS_LAYERS = vars(nn.modules.conv)


def _owner(weight: Tensor, modules: list[nn.Module], suspects_frozen: bool = True) -> nn.Module | None:
    """The layer with a rule, among these modules, that it comes from or may come from."""
    if not (layers := with_rules(modules)):
        return None
    if (owner := known_owner(weight, layers)) is not None:
        return owner
    if weight.is_leaf and (alike := [layer for layer, own in layers if is_cast_of(weight, own)]):
        return alike[0]
    suspects = [layer for layer, _ in suspects_among(layers) if has_rule_for(layer, weight)]
    return suspects[0] if suspects_frozen and suspects and not is_accounted_for(weight, modules) else None


def _has_no_rule(weight: Tensor) -> bool:
    return known_owner(weight, with_rules(steered_layers())) is None


def _is_unsuspected(weight: Tensor) -> bool:
    return _owner(weight, steered_layers()) is None


def _has_no_running_owner(weight: Tensor) -> bool:
    return known_owner(weight, with_rules(modules_within(running_modules()))) is None


def _check_traced(node: Node, modules: list[nn.Module]) -> None:
    """Any argument may be the filter of a function that the compiler does not look into. The graph may later
    serve a layer that has a rule, and unless it calls that layer, it has no guard against this."""
    filters: Any = node.all_input_nodes
    if any(node.target is each for each in CONVOLVING):
        filters = [node.args[1] if len(node.args) > 1 else node.kwargs["weight"]]
    kinds = private.ConvBase | Converted if len(modules) > 1 else Converted  # and not a layer's own call
    layers = with_weights(each for each in modules if isinstance(each, kinds))
    for input in (each for weight in filters for each in traced_inputs(weight)):
        if (owner := _owner(input, modules)) is not None:
            refuse(owner, "")
        if known_owner(input, layers) is not None and _has_no_rule(input):
            private.guard_input(input, _has_no_rule)
        elif any(are_frozen(own) for _, own in layers) and not is_accounted_for(input, modules):
            # No guard could tell it from the filter of another frozen layer.
            if (owner := _owner(input, steered_layers())) is not None:
                refuse(owner, "")
            private.guard_input(input, _is_unsuspected)
        elif not modules:
            private.guard_input(input, _has_no_running_owner)


def _check_now(weight: Tensor, place: str, suspects_frozen: bool = True) -> None:
    if (owner := _owner(weight, modules_within(running_modules()), suspects_frozen)) is not None:
        refuse(owner, place)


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
            output.grad_fn.register_prehook(partial(refuse, owner, place))
    elif private.in_autograd_function() and running_checkpoints():
        running_modules()  # for the repetition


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
def _is_watching() -> bool:
    return len(_LIBRARIES) > 0


def _watch_convolutions() -> None:
    """What was compiled before is unchecked."""
    with _LOCK:
        if _LIBRARIES:
            return
        library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for name in private.CONVOLUTION_OPERATORS:
            for key in ("AutogradCPU", "AutogradCUDA"):
                kernel = partial(_convolve, torch.library.get_kernel(name, key))
                library.impl(name, kernel, key, with_keyset=True, allow_override=True)  # type: ignore[no-untyped-call]
            private.forget_dispatch(name)
        _LIBRARIES.append(library)
    private.forget_compiled_code()


def watch(layer: nn.Module) -> None:
    """After its rules or its queue may have changed."""
    note_steered(layer)
    if has_rules(layer) and not _is_watching():
        (torch.compiler.disable(_watch_convolutions) if is_dynamo_compiling() else _watch_convolutions)()  # type: ignore[no-untyped-call]
