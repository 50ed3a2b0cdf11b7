"""A group norm's statistics, kept for as long as its input lives. Opacus shows a sampler only that input."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from convgrad import _core
from convgrad._torch import private
from convgrad._torch.modes import are_plain, in_transform

are_wanted = False
_KNOWN: "weakref.WeakKeyDictionary[UntypedStorage, tuple[Any, Tensor]]" = weakref.WeakKeyDictionary()


def _state(input: Tensor, groups: int, eps: float) -> tuple[Any, ...]:
    return input.data_ptr(), input.shape, input.stride(), input.dtype, private.version_of(input), groups, eps


def keep(input: Tensor, groups: int, eps: float, statistics: Any) -> None:
    if are_plain(input) and not in_transform() and isinstance(statistics, Tensor):
        _KNOWN[input.untyped_storage()] = _state(input, groups, eps), statistics


def take(input: Tensor, groups: int, eps: float) -> tuple[Tensor, ...]:
    """The mean and invstd, which are computed anew if need be."""
    state, statistics = _KNOWN.pop(input.untyped_storage(), (None, input))
    if state == _state(input, groups, eps):
        return statistics.unbind()
    return _core.group_norm(input, groups, eps=eps)[1:]
