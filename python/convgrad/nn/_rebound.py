"""A copy of a method in which torch.nn.functional leads to convgrad.

A route does the same for any code, but each call of PyTorch's within it costs the host 5 to 30 microseconds.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.nn import functional

from convgrad._torch import private
from convgrad.nn._route import SERVED


class _Functional:
    def __getattr__(self, name: str) -> Any:
        found = getattr(functional, name)
        return SERVED.get(found, found)


class _Globals(dict[str, Any]):
    """It reads the method's own on each use, as they may change. Python reads a few names directly."""

    def __init__(self, own: dict[str, Any]) -> None:
        super().__init__({name: each for name, each in own.items() if name.startswith("__")})
        self.own, self.functional = own, _Functional()

    def __missing__(self, name: str) -> Any:
        found = self.own[name]
        return self.functional if found is functional else found


def rebound(method: FunctionType) -> Callable[..., Any]:
    code, names = method.__code__.replace(), _Globals(method.__globals__)
    copy = FunctionType(code, names, method.__name__, method.__defaults__, method.__closure__)
    copy.__kwdefaults__ = method.__kwdefaults__
    private.hide_from_compiler(copy)
    return copy
