"""Finds the modules whose code is running, from Python's stack."""

import inspect
import threading
import traceback
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import nn
from torch.autograd.function import FunctionCtx

from convgrad._torch import private
from convgrad.nn._layer import Converted

# What these call is not the model's code: a fallback to PyTorch, a rule, or a parametrization.
_OWN_CODE = ("convgrad._torch.", "convgrad.nn._convolution", "convgrad.nn._settings")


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


def _is_own_code(frame: FrameType) -> bool:
    """The compiler runs its checks through `private`, on behalf of the model."""
    return frame.f_globals is not vars(private) and frame.f_globals.get("__name__", "").startswith(_OWN_CODE)


def _checkpoint_of(frame: FrameType) -> Any:
    """The context of a reentrant checkpoint whose frame it is. Many libraries have an autograd function of
    their own for that, and all of them name it so."""
    is_one = "checkpoint" in frame.f_code.co_qualname.lower() and frame.f_code.co_varnames[:1] == ("ctx",)
    return ctx if is_one and isinstance(ctx := frame.f_locals.get("ctx"), FunctionCtx) else None


def running_checkpoints() -> list[Any]:
    """The nodes of the reentrant ones, in their first pass or their repetition."""
    frames = traceback.walk_stack(inspect.currentframe())
    return [ctx for frame, _ in frames if (ctx := _checkpoint_of(frame)) is not None]


def _callers_from(frame: FrameType | None) -> list[nn.Module] | None:
    """The modules whose methods are running there, or None if there is neither one nor code of convgrad's.
    A reentrant checkpoint makes its graph only in the backward pass, so it is left a note of those that ran
    its forward pass."""
    frames = []
    while frame and not _is_own_code(frame):
        frames.append(frame)
        frame = frame.f_back
    callers: list[Any] = []
    for each in reversed(frames):
        name = private.receiver_of(each.f_code)
        if (ctx := _checkpoint_of(each)) is not None:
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
