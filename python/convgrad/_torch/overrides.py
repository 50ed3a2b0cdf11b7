"""Tensor subclasses and torch function modes, which know a layer only as PyTorch's own function.

They are shown a call of that function. When they pass it on, a mode beneath all others computes it with
convgrad. So they can change its operands and its result, or replace it, exactly as they do PyTorch's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from convgrad._torch import private


def _unwrapped(value: Any) -> Any:
    """A subclass that has had its turn is a plain tensor, unless it also takes part in the dispatcher."""
    kind = type(value)
    if (
        isinstance(value, Tensor)
        and kind is not Tensor
        and kind.__torch_function__ is not torch.nn.Parameter.__torch_function__
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    ):
        return value.as_subclass(Tensor)
    return value


class OwnMode(TorchFunctionMode):
    """A mode of convgrad's, which has no more to do once a call has reached convgrad."""


class _Redirect(TorchFunctionMode):
    def __init__(self, shown: Callable[..., Tensor], compute: Callable[..., Tensor]) -> None:
        super().__init__()
        self.shown, self.compute = shown, compute

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not self.shown:
            return func(*args, **kwargs)
        subclasses = [kind for kind in types if kind is not Tensor]
        if not subclasses:
            return self.compute(*map(_unwrapped, args), **{k: _unwrapped(v) for k, v in kwargs.items()})
        with self:  # modes come before subclasses, so this one has to give them their turn
            for kind in subclasses:
                result = kind.__torch_function__(func, types, args, kwargs)
                if result is not NotImplemented:
                    return result
        raise TypeError(f"no implementation of {func.__name__} was found for the types {subclasses}")


def call_as(shown: Callable[..., Tensor], compute: Callable[..., Tensor], arguments: Sequence[Any]) -> Tensor:
    """Calls `compute`, which takes the parameters of PyTorch's function `shown`."""
    with private.without_modes(OwnMode, _Redirect(shown, compute)):
        return shown(*arguments)


def call_as_itself(compute: Callable[..., Tensor], arguments: Sequence[Any]) -> Tensor:
    """For a call that no function of PyTorch's could make."""

    def layer(*arguments: Any) -> Tensor:
        return compute(*map(_unwrapped, arguments))

    return handle_torch_function(layer, [each for each in arguments if isinstance(each, Tensor)], *arguments)
