"""Finds the modules whose code is running, from Python's stack."""

import inspect
import threading
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import nn

from convgrad._torch import private
from convgrad.nn._layer import Converted
from convgrad.nn._route import is_checkpoint_frame

# What these call is not the model's code: a fallback to PyTorch, a rule, or a parametrization.
_OWN_CODE = ("convgrad._torch.", "convgrad.nn._convolution", "convgrad.nn._owners")


def modules_within(callers: Iterable[object]) -> list[nn.Module]:
    """Those whose weights they may use; the innermost caller comes last. A layer that was not converted has
    weights of its own, even if they are tied to another's. This is several times faster than `modules()`,
    and a caller may be within its constructor."""
    models = [each for each in callers if isinstance(each, nn.Module)]
    if models and isinstance(models[-1], private.ConvBase) and not isinstance(models[-1], Converted):
        models = models[-1:]
    modules = list({id(each): each for each in models}.values())
    seen = {id(None), *map(id, modules)}
    for module in modules:
        for child in vars(module).get(private.MODULES, {}).values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def _callers_from(frame: FrameType | None) -> list[nn.Module] | None:
    """The modules whose methods are running there, or None if there is neither one nor code of convgrad's.
    A reentrant checkpoint makes its graph only in the backward pass, so it is left a note of those that ran
    its forward pass."""
    frames = []
    while frame and not frame.f_globals.get("__name__", "").startswith(_OWN_CODE):
        frames.append(frame)
        frame = frame.f_back
    callers: list[Any] = []
    for each in reversed(frames):
        name = private.receiver_of(each.f_code)
        if is_checkpoint_frame(each) and hasattr(ctx := each.f_locals.get("ctx"), "__dict__"):
            callers = list(vars(ctx).setdefault("_convgrad_callers", callers))
        elif name and isinstance(caller := each.f_locals.get(name), nn.Module):
            callers.append(weakref.ref(caller))
    return [module for each in callers if (module := each()) is not None] if callers or frame else None


def running_modules() -> list[nn.Module]:
    """A plain function on a worker's thread may have been handed there by any module that is running."""
    callers = _callers_from(inspect.currentframe())
    if callers is None and threading.current_thread() is not threading.main_thread():
        return [each for frame in private.frames_of_threads() for each in _callers_from(frame) or ()]
    return callers or []
