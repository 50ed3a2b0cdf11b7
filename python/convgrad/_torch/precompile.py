"""Compiles GPU kernels on other threads before they are needed.

A network's first step would otherwise wait for each of its kernels in turn. A forward pass tells all about
the layer's backward passes, which can then compile while the later layers run, and a compiler's graph tells
all about its calls. This only ever saves time: a wrong guess is an unused kernel, and an error shows again in
the real call.
"""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cudnn

from convgrad import _core
from convgrad._arrays.torch import LIBRARY
from convgrad._torch.geometry import Geometry
from convgrad._torch.outline import Outline, Outlines, recipe_of

_MOST_THREADS = 16
_REMEMBERED = 512  # as many as the library keeps plans


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))), "convgrad-compile")


def _in_pool(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    try:
        return _pool().submit(function, *arguments)
    except RuntimeError:  # no thread is to be had, as after the main one has ended
        cancelled: Future[Any] = Future()
        cancelled.cancel()
        return cancelled


@functools.lru_cache(maxsize=_REMEMBERED)
def _submit(*arguments: Any) -> Future[Any]:
    return _in_pool(_core.plan_conv, *arguments)


def start(geometry: Geometry, operands: Outlines, results: Outlines, gpu: int) -> Future[Any]:
    """Starts on the passes that give these results, by slot. Once for each kind of call."""
    tf32 = LIBRARY.allows_tf32() if geometry.allow_tf32 is None else geometry.allow_tf32
    benchmark = cudnn.benchmark if geometry.benchmark is None else geometry.benchmark
    settled = geometry._replace(allow_tf32=tf32, benchmark=benchmark)
    return _submit(
        settled, gpu, cudnn.enabled, tuple(map(recipe_of, operands)), tuple(map(recipe_of, results))
    )


def wait(planned: Future[Any]) -> None:
    """Before the real call, which would compile the same kernel again. One not yet begun is left to it."""
    if not planned.done() and not planned.cancel():
        planned.exception()


# ---- The calls of a compiler's graph ----


class Operand(NamedTuple):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


PENDING: list[Future[Any]] = []
os.register_at_fork(after_in_child=PENDING.clear)


def _stand_in(size: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """See binding/stand_ins.h."""
    tensor = torch.empty((), dtype=dtype, device=device).expand(size)
    vars(tensor)["planned_strides"] = strides
    return tensor


def empty_like(tensor: Tensor) -> Tensor:
    """For a routine. A stand-in also stands for a tensor like it."""
    return tensor if hasattr(tensor, "planned_strides") else torch.empty_like(tensor)


def empty(outline: Outline, like: Tensor) -> Tensor:
    """The same for a tensor of that outline."""
    if not hasattr(like, "planned_strides"):
        return outline.empty(like)
    recipe: Any = recipe_of(outline)
    size, strides, dtype = recipe
    return _stand_in(size, strides, dtype, like.device)


def plan_call(kind: Any, arguments: Sequence[Any]) -> None:
    """The arguments are those of the operation's operator, with an Operand for each tensor."""

    def made(make: Callable[[Operand], Tensor]) -> list[Any]:
        return [make(each) if isinstance(each, Operand) else each for each in arguments]

    shapes = made(lambda each: torch.empty_strided(*each[:2], dtype=each.dtype, device="meta"))
    routine = kind.parse(*shapes).prepared(*kind.tensors_among(shapes))
    device = next(each.device for each in arguments if isinstance(each, Operand))
    stand_ins = kind.tensors_among(made(lambda each: _stand_in(*each)))
    _core.plan_with(functools.partial(_stand_in, device=device), functools.partial(routine, *stand_ins))


def start_call(kind: Any, arguments: Sequence[Any]) -> None:
    PENDING.append(_in_pool(plan_call, kind, arguments))


def finish_calls() -> None:
    """Before an operator first runs. So no thread is left to disturb a capture of a CUDA graph."""
    if PENDING:
        started = PENDING.copy()
        futures.wait([each for each in started if not each.cancelled()])
        del PENDING[: len(started)]
