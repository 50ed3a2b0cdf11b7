"""Programs patch PyTorch's own layers and functions, at any time. convgrad's layers override those, so they
look for a patch on each call, and then run PyTorch's method."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from convgrad._torch.patches import is_patch
from convgrad._torch.private import CONV_FORWARD, INSTANCE_FORWARD, NATIVE
from convgrad.nn._route import run_forward
from convgrad.nn._settings import has_settings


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
        self.native, found = getattr(NATIVE, function), getattr(functional, function)
        self.function = found if getattr(found, "__name__", "") == function and not is_patch(found) else None

    def is_stale(self) -> bool:
        return (
            self.kind.forward is not self.forward
            or getattr(functional, self.name) is not self.function
            or getattr(torch, self.name) is not self.native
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


def run_patched(module: nn.Module, method: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """A compiler cannot enter a route everywhere, so it does that only for the module's settings."""
    if is_compiling() and not has_settings(module):
        return method(*arguments)
    return run_forward(module, method, *arguments)  # type: ignore[no-any-return]
