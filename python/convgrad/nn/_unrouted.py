"""Refuses a rule that a model's code would lose by convolving with a layer's weight outside any route.

`convert` cannot read a function that is chosen only when the model runs. So once a layer has a rule,
PyTorch's own convolution reports each of its calls here, both real and traced.
"""

import inspect
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from convgrad._torch import private
from convgrad._torch.graph import nodes_behind, sources_of
from convgrad.nn._owners import traced_inputs, weights_of
from convgrad.nn._route import CONVOLVING, in_reentrant_checkpoint, is_checkpoint_frame
from convgrad.nn._settings import STEERED, has_rules, note_steered

# What these call is not the model's code: a fallback to PyTorch, a rule, or a parametrization.
_OWN_CODE = ("convgrad._torch.", "convgrad.nn._convolution", "convgrad.nn._owners")
_PYTORCHS_LAYERS = vars(nn.modules.conv)


def _refuse(layer: nn.Module, *_: Any) -> None:
    raise RuntimeError(
        f"{layer} would lose its rule, as the model convolves with its weight in code that convert could not "
        "find; run the model within convgrad.nn.route(), or give the rule to the other layers alone, "
        "with where="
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


def _callers() -> list[nn.Module]:
    """The modules whose methods are running. A reentrant checkpoint makes its graph only in the backward
    pass, so it is left a note of those that ran its forward pass."""
    frames = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(_OWN_CODE):
            break
        frames.append(frame)
    callers: list[Any] = []
    for frame in reversed(frames):
        if frame.f_code.co_varnames[:1] == ("self",):
            if isinstance(caller := frame.f_locals.get("self"), nn.Module):
                callers.append(weakref.ref(caller))
        elif is_checkpoint_frame(frame) and hasattr(ctx := frame.f_locals.get("ctx"), "__dict__"):
            callers = list(vars(ctx).setdefault("_convgrad_callers", callers))
    return [module for each in callers if (module := each()) is not None]


# ---- With whose weight ----


def _has_sizes(weight: Tensor, others: Iterable[Tensor]) -> bool:
    """Where no graph tells what a weight was computed from, its sizes stand in for that."""
    sizes = [sorted(size for size in each.shape if size != 1) for each in (weight, *others)]
    return sizes[0] in sizes[1:]


def _is_among(weight: Tensor, values: Iterable[object]) -> bool:
    return any(isinstance(each, Tensor) and private.lies_in(weight, each) for each in values)


def _held_by(modules: list[nn.Module]) -> Iterator[object]:
    for own in map(vars, modules):
        for table in (own, own.get(private.PARAMETERS, {}), own.get(private.BUFFERS, {})):
            yield from table.values()


def _is_rounded_other(
    weight: Tensor, layers: list[tuple[nn.Module, list[Tensor]]], modules: list[nn.Module]
) -> bool:
    """Whether it is autocast's copy of another tensor of the model, which only its values can tell."""

    def includes_it(values: Iterable[object]) -> bool:
        alike = [each for each in values if isinstance(each, Tensor) and each.shape == weight.shape]
        return any(torch.equal(each.to(weight), weight) for each in alike)

    own = [each for _, weights in layers for each in weights]
    return weight.dtype.itemsize == 2 and not includes_it(own) and includes_it(_held_by(modules))


def _owner(weight: Tensor, modules: list[nn.Module]) -> nn.Module | None:
    """The layer with a rule, among these modules, that it comes from."""
    layers = [
        (each, list(map(torch.func.debug_unwrap, weights_of(each))))
        for each in modules
        if id(each) in STEERED and has_rules(each)
    ]
    if not layers:
        return None
    sources = sources_of(weight)
    identities = set(map(id, sources))
    # Each result of a compiled graph leads to all of its inputs.
    is_exact = not any("Compiled" in each.name() for each in nodes_behind(weight.grad_fn))
    for layer, own in layers:
        if not identities.isdisjoint(map(id, own)) and (is_exact or _has_sizes(weight, own)):
            return layer
        if weight.is_leaf and _is_among(weight, own):
            return layer
    for layer, own in layers:
        if not any(each.requires_grad for each in own) and _has_sizes(weight, own):
            is_another = _has_sizes(weight, sources[1:]) or _is_among(weight, _held_by(modules))
            return None if is_another or _is_rounded_other(weight, layers, modules) else layer
    return None


# ---- PyTorch's convolution ----


def _check_traced(node: Node, modules: list[nn.Module]) -> None:
    weight: Any = node.args[1] if len(node.args) > 1 else node.kwargs["weight"]
    for input in traced_inputs(weight):
        if (owner := _owner(input, modules)) is not None:
            _refuse(owner)


def _check(weight: Tensor, output: Tensor) -> None:
    """A real call is refused only once a gradient reaches it."""
    if output.grad_fn is None:
        if private.in_autograd_function() and in_reentrant_checkpoint():
            _callers()
    elif private.in_fake_mode():
        node = private.node_being_traced()
        if node is not None and any(node.target is each for each in CONVOLVING):
            modules = _modules_of([*private.traced_callers(), *_callers()])
            private.when_traced(partial(_check_traced, node, modules))
    else:
        owner = _owner(weight, _modules_of(_callers()))
        if owner is not None:
            output.grad_fn.register_prehook(partial(_refuse, owner))


def _convolve(original: Any, keys: Any, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    output: Tensor = original.call_boxed(keys, input, weight, *rest)
    caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
    # A layer that was not converted has weights of its own, even if they are tied to another's.
    if STEERED and not (caller and caller.f_globals is _PYTORCHS_LAYERS):
        with private.without_overrides():
            _check(weight, output)
    return output


private.hide_from_compiler(_convolve)

_LIBRARIES: list[torch.library.Library] = []  # a kernel lives as long as its library
_LOCK = threading.Lock()


@private.constant
def _watch_convolutions() -> None:
    with _LOCK:
        if _LIBRARIES:
            return
        _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))  # type: ignore[no-untyped-call]
        for name in private.CONVOLUTION_OPERATORS:
            for key in ("AutogradCPU", "AutogradCUDA"):
                kernel = partial(_convolve, torch.library.get_kernel(name, key))
                library.impl(name, kernel, key, with_keyset=True, allow_override=True)  # type: ignore[no-untyped-call]
            private.forget_dispatch(name)


def watch(layer: nn.Module) -> None:
    """After its rules or its queue may have changed."""
    note_steered(layer)
    if has_rules(layer):
        _watch_convolutions()
