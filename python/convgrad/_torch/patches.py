"""Programs patch PyTorch's own layers and functions, at any time, and often under the same names. convgrad's
layers override those, so they look for a patch on each call, and then run PyTorch's method."""

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from convgrad._torch.private import CONV_FORWARD, INSTANCE_FORWARD, NATIVE


def is_patch(function: Any) -> bool:
    """A decorator of PyTorch's gives a function PyTorch's globals, but says what it has wrapped."""
    if not isinstance(function, FunctionType):
        return type(function).__module__ not in ("builtins", "torch._ops")
    return hasattr(function, "__wrapped__") or not function.__globals__.get("__name__", "").startswith(
        "torch."
    )


def has_native_patch(name: str) -> bool:
    """A function of torch.nn.functional looks up the one of its name in torch on each call."""
    return getattr(torch, name, None) is not getattr(NATIVE, name, None)


_ORIGINALS = {
    each.__code__: each
    for each in vars(functional).values()
    if inspect.isfunction(each) and not is_patch(each)
}


def behind_patch(function: Any) -> Any:
    """For a function mode. PyTorch's functions hand it whatever has their name by now, although that patch
    has already run. So this finds the function that handed it on."""
    frame = inspect.currentframe()
    for _ in range(3):  # the mode, handle_torch_function and its caller
        frame = frame and frame.f_back
    if frame is None or frame.f_globals is not vars(functional):
        return function
    return _ORIGINALS.get(frame.f_code) or FunctionType(frame.f_code, frame.f_globals)


def _own_method(kind: type, name: str) -> Any:
    method = getattr(kind, name, None)
    is_named = getattr(method, "__qualname__", "") in [f"{base.__name__}.{name}" for base in kind.__mro__]
    return method if is_named and not is_patch(method) else None


class Unpatched:
    """What one of PyTorch's layers runs, as PyTorch wrote it. What was patched already is None."""

    def __init__(self, kind: type[nn.Module], function: str) -> None:
        self.kind, self.name = kind, function
        self.forward = _own_method(kind, "forward")
        self.conv_forward = _own_method(kind, CONV_FORWARD)
        self.instance_forward = _own_method(kind, INSTANCE_FORWARD)
        self.native, found = getattr(NATIVE, function, None), getattr(functional, function)
        self.function = found if getattr(found, "__name__", "") == function and not is_patch(found) else None

    def is_stale(self) -> bool:
        return (
            self.kind.forward is not self.forward
            or getattr(functional, self.name) is not self.function
            or getattr(torch, self.name, None) is not self.native
        )

    def has_stale_instance_forward(self) -> bool:
        return getattr(self.kind, INSTANCE_FORWARD) is not self.instance_forward

    def takes_more(self) -> bool:
        """Whether a patch of `forward` names arguments that PyTorch's does not."""
        usual = 3 if "transpose" in self.name else 2
        more = list(inspect.signature(self.kind.forward).parameters.values())[usual:]
        return any(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in more)

    def has_stale_conv_forward(self) -> bool:
        return (
            getattr(self.kind, CONV_FORWARD) is not self.conv_forward
            or getattr(functional, self.name) is not self.function
        )
