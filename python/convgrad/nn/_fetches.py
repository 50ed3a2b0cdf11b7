"""Has the search of `_unrouted.py` made where no hook sees the model's code run, as in a method other than
`forward`. If that code fetches a weight from its layer, the next backward pass's graph is searched.
"""

import dis
import functools
import inspect
import weakref
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle, unserializable_hook

from convgrad._torch import private
from convgrad._torch.graph import PYTORCHS_CONVOLUTION, behind, is_convolution, leaves_behind, operands_of
from convgrad._torch.modes import in_transform
from convgrad.nn._layer import Converted
from convgrad.nn._owners import weights_of
from convgrad.nn._route import Route
from convgrad.nn._settings import has_rules
from convgrad.nn._unrouted import is_frozen, is_in_pass, refuse, watch_compiler

_METADATA = ("dtype", "device", "shape", "size", "ndim", "requires_grad")


class _Convolution(NamedTuple):
    number: int  # in the order of the forward pass
    is_pytorchs: bool
    weights: set[int]  # the ids of the leaves that PyTorch's weight comes from


@functools.lru_cache(maxsize=1)
def _convolutions_in(_backward_pass: int) -> list[_Convolution]:
    def describe(node: Any) -> _Convolution:
        is_pytorchs = node.name() == PYTORCHS_CONVOLUTION
        leaves = leaves_behind(node.next_functions[1][0]) if is_pytorchs else []
        return _Convolution(private.number_of(node), is_pytorchs, set(map(id, leaves)))

    nodes = filter(is_convolution, behind(private.roots_of_backward_pass(), operands_of))
    return sorted(map(describe, nodes), key=lambda each: each.number)


def _check_backward_pass(layer: nn.Module, fetched_at: int) -> None:
    """A frozen weight is in no graph, so there the convolution that follows the fetch is taken to have it."""
    later = [each for each in _convolutions_in(private.backward_pass()) if each.number >= fetched_at]
    own = {id(each) for each in weights_of(layer) if each.requires_grad}
    if (
        any(own & each.weights for each in later)
        if own
        else later and later[0].is_pytorchs and not later[0].weights
    ):
        refuse(layer)


def _check_next_gradients(layer: nn.Module, tensors: Iterable[Tensor]) -> None:
    """A parameter outlives a forward pass that has no backward one, and then keeps that pass's hook alone."""
    fetched_at, reference = private.next_node_number(), weakref.ref(layer)
    handles: list[RemovableHandle] = []

    def check_for_convolution(_: Tensor) -> None:
        for handle in handles:
            handle.remove()
        if (own := reference()) is not None and has_rules(own):
            _check_backward_pass(own, fetched_at)

    for tensor in tensors:
        hooks = (private.gradient_hooks(tensor) or {}).values() if isinstance(tensor, nn.Parameter) else ()
        if tensor.requires_grad and all(
            getattr(each, "__code__", None) is not check_for_convolution.__code__ for each in hooks
        ):
            handles.append(tensor.register_hook(unserializable_hook(check_for_convolution)))  # type: ignore[no-untyped-call]


@functools.lru_cache(maxsize=1024)
def _asks_for_metadata(code: CodeType, place: int) -> bool:
    return next(
        (each.argval in _METADATA for each in dis.get_instructions(code) if each.offset > place), False
    )


def _frames_up_to_parent(layer: nn.Module, frame: Any) -> list[FrameType]:
    """No frames if the layer fetches its own weight, or code outside the model does, which may well want
    PyTorch's own gradient. A checkpoint repeats the model's code from within a backward pass."""
    frames = []
    while frame and not frame.f_globals.get("__name__", "").startswith("convgrad."):
        frames.append(frame)
        is_method = frame.f_code.co_varnames[:1] == ("self",) and frame.f_globals is not vars(parametrize)
        owner = frame.f_locals.get("self") if is_method else None
        if isinstance(owner, nn.Module) and any(each is layer for each in owner.modules()):
            return [] if owner is layer else [*frames, frame.f_back]  # it may be a property's
        if frame.f_code.co_name == "backward" and "checkpoint" in frame.f_code.co_qualname.lower():
            return frames
        frame = frame.f_back
    return []


def _watch(layer: nn.Module, fetcher: Any) -> None:
    """The gradient that the rule would edit goes on to the weight, or to a tensor that is at hand."""
    frames = _frames_up_to_parent(layer, fetcher)
    if not frames or _asks_for_metadata(fetcher.f_code, fetcher.f_lasti):
        return
    if not any(isinstance(each, Route) for each in private.function_modes()):
        at_hand = [each for frame in frames for each in frame.f_locals.values() if isinstance(each, Tensor)]
        _check_next_gradients(layer, [*weights_of(layer), *at_hand])


def watching_getattr(layer: Converted, name: str) -> Any:
    value = super(Converted, layer).__getattr__(name)
    if name not in ("weight", "parametrizations") or not (has_rules(layer) and torch.is_grad_enabled()):
        return value
    if is_dynamo_compiling():
        watch_compiler()
    elif not (is_compiling() or in_transform()) and (not is_in_pass(layer) or is_frozen(layer)):
        _watch(layer, inspect.currentframe().f_back)  # type: ignore[union-attr]
    return value
