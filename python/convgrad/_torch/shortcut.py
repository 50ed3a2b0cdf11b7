"""Lets a compiled program call an operator without PyTorch's dispatcher, which costs more than the call.

The first call with given settings, types, shapes and strides goes through the dispatcher, which checks and
converts its arguments. The kernel leaves its routine behind, and later calls like it run that at once.
"""

import threading
from collections.abc import Callable
from typing import Any

from convgrad import _core
from convgrad._torch import private

Routine = Callable[..., Any]

_MOST_ROUTINES = 2048  # of one operator; a large network has about 100


class _Left(threading.local):
    routine: Routine | None = None


_left = _Left()


def leave(routine: Routine) -> None:
    """For a kernel that has run on plain tensors. The routine takes the operator's arguments, and holds no
    tensor."""
    _left.routine = routine


def add(operator: Any) -> None:
    routines: dict[object, Routine] = {}

    def call(dispatch: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        is_watched = private.in_function_mode() or private.is_profiling()
        key = None if is_watched else _core.call_key(*arguments, *keywords, *keywords.values())
        if key is None or bytes in map(type, key[len(arguments) :]):  # a tensor by keyword
            return dispatch(*arguments, **keywords)
        if routine := routines.get((key, len(arguments))):
            return routine(*arguments)
        _left.routine = None
        results = dispatch(*arguments, **keywords)
        if len(routines) >= _MOST_ROUTINES:
            routines.clear()
        if _left.routine is not None:
            routines[key, len(arguments)] = _left.routine
        return results

    private.wrap_calls(operator, call)
