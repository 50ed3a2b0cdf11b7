"""Programs patch PyTorch's own layers and functions, at any time. convgrad's layers override those, so they
look for a patch on each call, and then run PyTorch's method."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from convgrad._torch.private import CONV_FORWARD, INSTANCE_FORWARD
from convgrad.nn._route import Route
from convgrad.nn._settings import has_settings, settings_of


def _if_pytorchs(function: Any) -> Any:
    is_pytorchs = getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")
    return function if is_pytorchs else None


class Unpatched:
    """What one of PyTorch's layers runs, as PyTorch wrote it. What was patched already is None."""

    def __init__(self, kind: type[nn.Module], function: str) -> None:
        self.kind, self.name = kind, function
        self.forward = _if_pytorchs(kind.forward)
        self.conv_forward = _if_pytorchs(getattr(kind, CONV_FORWARD, None))
        self.instance_forward = _if_pytorchs(getattr(kind, INSTANCE_FORWARD, None))
        self.function = _if_pytorchs(getattr(functional, function)) or getattr(torch, function)

    def is_stale(self) -> bool:
        return self.kind.forward is not self.forward or getattr(functional, self.name) is not self.function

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
    with Route(settings_of(module), module):
        return method(*arguments)
