"""Compiles GPU kernels on other threads before they are needed.

A network's first step would otherwise wait for each of its kernels in turn. A forward pass tells all about
the layer's backward passes, which can then compile while the later layers run. This only ever saves time: a
wrong guess is an unused kernel, and an error shows again in the real call.
"""

import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch.backends import cudnn

from convgrad import _core
from convgrad._arrays.torch import LIBRARY
from convgrad._torch.geometry import Geometry
from convgrad._torch.outline import Outlines, recipe_of

_MOST_THREADS = 16
_REMEMBERED = 512  # as many as the library keeps plans


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))), "convgrad-compile")


@functools.lru_cache(maxsize=_REMEMBERED)
def _submit(*arguments: Any) -> Future[Any]:
    try:
        return _pool().submit(_core.plan_conv, *arguments)
    except RuntimeError:  # no thread is to be had, as after the main one has ended
        cancelled: Future[Any] = Future()
        cancelled.cancel()
        return cancelled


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
