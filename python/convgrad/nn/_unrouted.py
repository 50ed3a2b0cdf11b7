"""Refuses a rule that a model's code would lose by convolving with a layer's weight outside any route.

`convert` cannot read a function that is chosen only when the model runs. So once a layer has a rule,
PyTorch's own convolution reports each of its calls here, both real and traced.
"""

import inspect
import threading
import weakref
from collections.abc import Iterable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_exporting
from torch.fx import Node
from torch.utils.weak import WeakTensorKeyDictionary

from convgrad._torch import private
from convgrad._torch.graph import is_convolution, nodes_behind, sources_of
from convgrad.nn._owners import traced_inputs, weights_of
from convgrad.nn._route import CONVOLVING, Route, in_reentrant_checkpoint, is_checkpoint_frame
from convgrad.nn._settings import STEERED, has_rules, note_steered

# What these call is not the model's code: a fallback to PyTorch, a rule, or a parametrization.
_OWN_CODE = ("convgrad._torch.", "convgrad.nn._convolution", "convgrad.nn._owners")
_PYTORCHS_LAYERS = vars(nn.modules.conv)


def _refuse(layer: nn.Module, *_: Any) -> None:
    raise RuntimeError(
        f"{layer} would lose its rule, as code that convert could not find convolves with its weight, or "
        "with a filter that may come from it; run that code within convgrad.nn.route(), or give the rule "
        "to the other layers alone, with where="
    )


# ---- Who convolves ----


def _modules_of(models: Iterable[object]) -> list[nn.Module]:
    """Several times faster than `modules()`. A model may be within its constructor."""
    modules = list({id(each): each for each in models if isinstance(each, nn.Module)}.values())
    seen = {id(None), *map(id, modules)}
    for module in modules:
        for child in vars(module).get(private.MODULES, {}).values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def _callers_from(frame: FrameType | None) -> list[nn.Module] | None:
    """The modules whose methods are running there, or None if there is neither one nor code of convgrad's.
    A reentrant checkpoint makes its graph only in the backward pass, so it is left a note of those that ran
    its forward pass."""
    frames = []
    while frame and not frame.f_globals.get("__name__", "").startswith(_OWN_CODE):
        frames.append(frame)
        frame = frame.f_back
    callers: list[Any] = []
    for each in reversed(frames):
        if each.f_code.co_varnames[:1] == ("self",):
            if isinstance(caller := each.f_locals.get("self"), nn.Module):
                callers.append(weakref.ref(caller))
        elif is_checkpoint_frame(each) and hasattr(ctx := each.f_locals.get("ctx"), "__dict__"):
            callers = list(vars(ctx).setdefault("_convgrad_callers", callers))
    return [module for each in callers if (module := each()) is not None] if callers or frame else None


def _callers() -> list[nn.Module]:
    """A plain function on a worker's thread may have been handed there by any module that is running."""
    callers = _callers_from(inspect.currentframe())
    if callers is None and threading.current_thread() is not threading.main_thread():
        return [each for frame in private.frames_of_threads() for each in _callers_from(frame) or ()]
    return callers or []


# ---- With whose weight ----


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


def _owner(weight: Tensor, modules: list[nn.Module], suspects_frozen: bool = True) -> nn.Module | None:
    """The layer with a rule, among these modules, that it comes from. A frozen weight leaves no graph, so
    any filter may come from that, unless it is accounted for."""
    layers = [
        (each, list(map(torch.func.debug_unwrap, weights_of(each))))
        for each in modules
        if id(each) in STEERED and has_rules(each)
    ]
    if not layers:
        return None
    sources = set(map(id, sources_of(weight)))
    for layer, own in layers:
        if not sources.isdisjoint(map(id, own)) or (weight.is_leaf and _is_among(weight, own)):
            return layer
    if weight.is_leaf and not _is_among(weight, _held_by(modules)):
        for layer, own in layers:
            if _is_cast_of(weight, own):
                return layer
    frozen = [layer for layer, own in layers if own and not any(each.requires_grad for each in own)]
    return frozen[0] if suspects_frozen and frozen and not _is_accounted_for(weight, modules) else None


# ---- PyTorch's convolution ----

# The tensors from which compiled graphs compute the filters of PyTorch's convolutions.
_COMPILED_FILTERS = WeakTensorKeyDictionary()


def _check_traced(node: Node, modules: list[nn.Module]) -> None:
    """Any argument may be the filter of a function that the compiler does not look into."""
    filters: Any = node.all_input_nodes
    if any(node.target is each for each in CONVOLVING):
        filters = [node.args[1] if len(node.args) > 1 else node.kwargs["weight"]]
    for input in (each for weight in filters for each in traced_inputs(weight)):
        if (owner := _owner(input, modules)) is not None:
            _refuse(owner)
        if modules:
            _COMPILED_FILTERS.update((each, None) for each in sources_of(input))


def _check_now(weight: Tensor, suspects_frozen: bool = True) -> None:
    if (owner := _owner(weight, _modules_of(_callers()), suspects_frozen)) is not None:
        _refuse(owner)


def _check(weight: Tensor, output: Tensor) -> None:
    """A call is refused once a gradient reaches it, or at once if its derivative is found elsewhere."""
    if private.in_fake_mode():
        if (node := private.node_being_traced()) is None:
            _check_now(weight, is_exporting())  # a compiler's second trace has other tensors
        elif output.grad_fn is not None or is_exporting():
            modules = _modules_of([*private.traced_callers(), *_callers()])
            private.when_traced(partial(_check_traced, node, modules))
    elif not STEERED:
        return
    elif private.in_jit_trace() or private.in_make_fx():
        _check_now(weight)
    elif output.grad_fn is not None:
        if (owner := _owner(weight, _modules_of(_callers()))) is not None:
            output.grad_fn.register_prehook(partial(_refuse, owner))
    elif private.in_autograd_function() and in_reentrant_checkpoint():
        if weight.grad_fn is None:
            _callers()
        else:  # the repetition gets it without its graph
            _check_now(weight)


def _convolve(original: Any, keys: Any, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    output: Tensor = original.call_boxed(keys, input, weight, *rest)
    caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
    # A layer that was not converted has weights of its own, even if they are tied to another's. A route
    # has looked for the owner of what it passes on.
    if not (caller and (caller.f_globals is _PYTORCHS_LAYERS or _is_passed_on(caller))):
        with private.without_overrides():
            _check(weight, output)
    return output


def _is_passed_on(caller: FrameType) -> bool:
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
    """After its rules or its queue may have changed. A compiled graph that uses its weight without calling it
    has no guard on those."""
    note_steered(layer)
    if not has_rules(layer):
        return
    is_first = _watch_convolutions()
    if not is_compiling() and (is_first or any(each in _COMPILED_FILTERS for each in weights_of(layer))):
        _COMPILED_FILTERS.clear()
        private.forget_compiled_code()
