"""Tells PyTorch's own functions from a program's patches, which often carry the same names."""

from types import FunctionType
from typing import Any

import torch

from convgrad._torch.private import NATIVE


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
