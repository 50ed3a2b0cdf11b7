"""A group norm's statistics, kept for as long as its input lives. Opacus shows a sampler only that input."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from convgrad import _core
from convgrad._torch import private
from convgrad._torch.modes import are_plain, in_transform

_NONE_YET = Tensor()
_KNOWN: "weakref.WeakKeyDictionary[UntypedStorage, tuple[Any, Tensor]]" = weakref.WeakKeyDictionary()


def _state(input: Tensor, groups: int, eps: float) -> tuple[Any, ...]:
    return input.data_ptr(), input.shape, input.stride(), input.dtype, private.version_of(input), groups, eps


def _is_keepable(input: Tensor) -> bool:
    return isinstance(input, Tensor) and are_plain(input) and not in_transform()


def want(input: Tensor) -> None:
    """Before the norm runs. Those of any other input are not kept."""
    if _is_keepable(input):
        _KNOWN[input.untyped_storage()] = None, _NONE_YET


def keep(input: Tensor, groups: int, eps: float, statistics: Any) -> None:
    if (
        _KNOWN
        and _is_keepable(input)
        and input.untyped_storage() in _KNOWN
        and isinstance(statistics, Tensor)
    ):
        _KNOWN[input.untyped_storage()] = _state(input, groups, eps), statistics


def take(input: Tensor, groups: int, eps: float) -> tuple[Tensor, ...]:
    """The mean and invstd, which are computed anew if need be."""
    state, statistics = _KNOWN.pop(input.untyped_storage(), (None, input))
    if state == _state(input, groups, eps):
        return statistics.unbind()
    return _core.group_norm(input, groups, eps=eps)[1:]
